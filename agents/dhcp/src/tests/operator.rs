//! What the operator is told.

use super::fakes::{Bench, pass};
use crate::health;
use crate::neutron::Event;
use crate::state::State;

#[tokio::test(start_paused = true)]
async fn the_admin_state_comes_from_the_latest_event_or_answer() {
    let mut bench = Bench::default();
    bench.world().is_enabled = Some(false);
    bench.world().delays.insert("admin", 5.0);
    bench.start();
    pass(6.0).await;
    assert!(bench.look(State::is_disabled).await);

    // An answer that is under way is older than the event, and an older server gives none.
    bench.send(Event::Resync);
    pass(1.0).await;
    bench.world().is_enabled = None;
    bench.send(Event::AdminStateChanged(true));
    pass(20.0).await;
    assert!(!bench.look(State::is_disabled).await);
}

#[tokio::test(start_paused = true)]
async fn a_port_that_the_driver_was_not_given_has_a_reason() {
    let (bench, network) = Bench::serving().await;
    bench.boot(network, 5);
    let full = bench.world().add_subnet(network);
    bench.world().exhausted.insert(full);
    bench.world().add_port(network, 5);
    bench.world().add_subnet(network);
    bench.world().subnets(network)[2].enable_dhcp = false;
    bench.world().add_port(network, 5);
    bench.send(Event::NetworkChanged(network));
    pass(1.0).await;

    let reasons = |state: &State| {
        let ports = state.ports(|_, _| true).remove(0).ports.into_iter();
        Vec::from_iter(ports.map(|port| String::from_iter(port.refusals.into_values())))
    };
    let expected = [
        "a network:dhcp port gets no lease",
        "",
        "this host's DHCP port has no address in its subnet: cannot set up its DHCP port: no addresses",
        "its subnet has DHCP off",
    ];
    assert_eq!(bench.look(reasons).await, expected);

    bench.world().network(network).info.admin_state_up = false;
    bench.send(Event::NetworkChanged(network));
    pass(1.0).await;
    assert_eq!(bench.look(reasons).await, ["its network is administratively down"; 3]);
}

#[test]
fn a_disabled_agent_is_ready_only_if_the_server_leaves_it_its_networks() {
    assert!(health::admin_state(false, 0).is_ok() && health::admin_state(true, 1).is_ok());
    assert!(health::admin_state(true, 0).is_err());
}

#[tokio::test(start_paused = true)]
async fn a_host_that_can_serve_no_network_is_not_ready_but_one_network_cannot_cause_that() {
    let mut bench = Bench::default();
    let [one, other] = [(); 2].map(|()| bench.world().add_network());
    bench.world().failing.extend([("write", None), ("enable", Some(one)), ("enable", Some(other))]);
    bench.start();
    let check = |state: &State| health::daemons(&state.summaries(), &[]);
    pass(200.0).await;
    assert!(bench.look(check).await.is_ok(), "the server's refusals are not the host's fault");

    bench.world().failing.remove(&("write", None));
    pass(200.0).await;
    assert!(bench.look(check).await.unwrap_err().contains("dnsmasq failed"));
    bench.world().failing.remove(&("enable", Some(other)));
    pass(200.0).await;
    assert!(bench.look(check).await.is_ok());
}
