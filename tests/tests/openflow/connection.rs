//! Making, keeping and losing connections.

use std::collections::BTreeSet;
use std::time::Duration;

use neutron_lab::{Switch, eventually};
use nix::sys::signal::Signal;
use ovs_lib::openflow::{Connection, Error, Listener, Options};

use crate::bench::{Bench, adds, flow, socket};

/// Runs a test in the switch's network namespace, whose loopback is private.
fn beside(switch: &Switch, test: impl AsyncFnOnce() + Send) {
    switch.netns().enter(|| {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let test = async { tokio::time::timeout(Duration::from_secs(120), test()).await };
        runtime.block_on(test).expect("the test to end in time");
    });
}

fn datapath_id(switch: &Switch, bridge: &str) -> u64 {
    let hex = switch.vsctl(&format!("get Bridge {bridge} datapath_id"));
    u64::from_str_radix(hex.trim().trim_matches('"'), 16).unwrap()
}

#[test]
fn a_listener_holds_its_port_tells_bridges_apart_and_answers_their_echoes() {
    let switch = Switch::boot();
    beside(&switch, async || {
        let mut listener = Listener::bind("127.0.0.1:0".parse().unwrap()).await.unwrap();
        let address = listener.local_addr();
        let taken = Listener::bind(address).await.unwrap_err().to_string();
        assert!(taken.contains(&address.to_string()) && taken.contains("in use"), "{taken}");

        for bridge in ["br0", "br1"] {
            switch.add_bridge(bridge);
            switch.vsctl(&format!(
                "set-fail-mode {bridge} secure -- set-controller {bridge} tcp:{address} \
                 -- set Controller {bridge} inactivity_probe=5000 connection_mode=out-of-band"
            ));
        }
        let both = [listener.accept().await, listener.accept().await];
        assert_eq!(
            BTreeSet::from(both.each_ref().map(Connection::datapath_id)),
            BTreeSet::from(["br0", "br1"].map(|bridge| datapath_id(&switch, bridge))),
        );

        switch.appctl("vlog/set vconn:console:dbg");
        eventually("the switch's probes to be answered", || {
            switch.log(Switch::VSWITCHD).matches("received: OFPT_ECHO_REPLY").count() >= 2
        });
        let br1 = both.iter().find(|c| c.datapath_id() == datapath_id(&switch, "br1")).unwrap();
        br1.commit(adds([flow("table=4 actions=drop")])).await.unwrap();
        assert_eq!(["br0", "br1"].map(|bridge| switch.flows(bridge, "").len()), [0, 1]);
    });
}

#[test]
fn a_passive_bridge_is_reached_over_tcp_if_it_offers_openflow_1_4() {
    let switch = Switch::boot();
    switch.add_bridge("br0");
    switch.vsctl("set-controller br0 ptcp:6653:127.0.0.1");
    beside(&switch, async || {
        let connect = || Connection::connect_tcp("127.0.0.1:6653".parse().unwrap());
        assert_eq!(connect().await.unwrap().datapath_id(), datapath_id(&switch, "br0"));

        switch.vsctl("set Bridge br0 protocols=OpenFlow10,OpenFlow13,OpenFlow15");
        assert!(matches!(connect().await, Err(Error::Version)));
        assert!(matches!(Connection::connect_unix(socket(&switch)).await, Err(Error::Version)));
    });
}

#[tokio::test]
async fn the_death_of_the_switch_ends_requests_and_monitors() {
    let bench = Bench::new().await;
    let mut monitor = bench.bridge.monitor_flows().await.unwrap();
    bench.switch.signal(Switch::VSWITCHD, Signal::SIGSTOP);
    let kill = async {
        tokio::task::yield_now().await;
        bench.switch.restart_vswitchd(Signal::SIGKILL);
    };
    let (outcome, ()) = tokio::join!(bench.bridge.commit(adds([flow("actions=drop")])), kill);
    assert!(matches!(outcome, Err(Error::Closed)), "{outcome:?}");
    assert!(bench.bridge.closed().await.is_disconnect());
    assert_eq!(monitor.next().await, None);

    assert!(matches!(bench.bridge.barrier().await, Err(Error::Closed)));
    bench.connect().await.barrier().await.unwrap();
}

#[tokio::test]
async fn a_frozen_switch_times_out_and_applies_nothing_when_it_wakes() {
    let bench = Bench::new().await;
    let options = Options::default().timeout(Duration::from_secs(3));
    let impatient = options.connect_unix(socket(&bench.switch)).await.unwrap();
    bench.switch.signal(Switch::VSWITCHD, Signal::SIGSTOP);
    let outcome = impatient.commit(adds([flow("actions=drop")])).await;
    bench.switch.signal(Switch::VSWITCHD, Signal::SIGCONT);
    assert!(matches!(outcome, Err(Error::Timeout(_))), "{outcome:?}");
    assert_eq!(bench.dump().await, []);
}

#[tokio::test]
async fn a_deleted_bridge_closes_its_connection_and_cannot_be_reached() {
    let Bench { switch, bridge } = Bench::new().await;
    switch.vsctl("del-br br0");
    assert!(matches!(bridge.closed().await, Error::Closed));
    let error = Connection::connect_unix(socket(&switch)).await.unwrap_err().to_string();
    assert!(error.contains("br0.mgmt: No such file"), "{error}");
}
