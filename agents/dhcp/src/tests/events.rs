//! Events that are late, repeated, lost, or race with a fetch.

use super::fakes::{Bench, address, pass};
use crate::neutron::{Event, Load};

#[tokio::test(start_paused = true)]
async fn port_events_reload_without_a_fetch() {
    let (bench, network) = Bench::serving().await;
    let port = bench.boot(network, 5);
    pass(0.1).await;
    assert!(bench.world().served_port(network, port).is_some());
    assert_eq!(bench.world().reported, [port]);
    assert_eq!(*bench.world().load.borrow(), Load { networks: 1, subnets: 1, ports: 2 });

    bench.send(Event::PortDeleted(network, port));
    pass(0.1).await;
    let world = bench.world();
    assert!(world.served_port(network, port).is_none());
    assert_eq!([world.count("reload"), world.count("enable"), world.count("fetch")], [2, 0, 0]);
}

#[tokio::test(start_paused = true)]
async fn an_older_revision_is_ignored_and_a_deleted_port_stays_deleted() {
    let (bench, network) = Bench::serving().await;
    let old = bench.world().add_port(network, 5);
    let mut new = old.clone();
    new.port.fixed_ips = vec![address(old.port.fixed_ips[0].subnet_id, 6)];
    let new = bench.world().store(network, new);
    bench.announce(network, &new);
    let port = bench.announce(network, &old);
    pass(1.0).await;
    assert_eq!(bench.world().served_port(network, port), Some(&new.port));

    bench.send(Event::PortDeleted(network, port));
    bench.announce(network, &new);
    pass(1.0).await;
    assert_eq!(bench.world().served_port(network, port), None);
}

#[tokio::test(start_paused = true)]
async fn a_slow_fetch_undoes_no_event_that_came_meanwhile() {
    for fetch in [Event::NetworkChanged as fn(_) -> _, |_| Event::Resync] {
        let (bench, network) = Bench::serving().await;
        let (doomed, mut moved) = (bench.boot(network, 5), bench.world().add_port(network, 6));
        bench.world().delays.extend([("fetch", 3.0), ("sync", 3.0)]);
        bench.send(fetch(network));
        pass(1.0).await;

        let added = bench.boot(network, 7);
        bench.world().network(network).ports.remove(&doomed);
        bench.send(Event::PortDeleted(network, doomed));
        moved.port.fixed_ips = vec![address(moved.port.fixed_ips[0].subnet_id, 8)];
        let moved = bench.world().store(network, moved);
        bench.announce(network, &moved);
        pass(20.0).await;

        let world = bench.world();
        assert!(world.served_port(network, added).is_some());
        assert_eq!(world.served_port(network, doomed), None);
        assert_eq!(world.served_port(network, moved.port.id), Some(&moved.port));
        assert_eq!(world.count("fetch") + world.count("sync"), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_reused_address_goes_to_its_new_port_whatever_becomes_of_the_delete() {
    for order in ["delete create", "create delete", "create", "create late-update"] {
        let (bench, network) = Bench::serving().await;
        let old = bench.world().add_port(network, 5);
        bench.announce(network, &old);
        pass(1.0).await;
        bench.world().network(network).ports.remove(&old.port.id);
        let new = bench.world().add_port(network, 5);

        for event in order.split(' ') {
            match event {
                "delete" => bench.send(Event::PortDeleted(network, old.port.id)),
                "create" => drop(bench.announce(network, &new)),
                _ => drop(bench.announce(network, &old)),
            }
            pass(0.1).await;
        }
        let world = bench.world();
        assert_eq!(world.served_port(network, new.port.id), Some(&new.port), "{order}");
        assert_eq!(world.served_port(network, old.port.id), None, "{order}");
        assert!(world.reported.contains(&new.port.id), "{order}");
        assert_eq!(world.count("sync"), 0, "{order}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_port_in_an_unknown_subnet_brings_a_fetch() {
    let (bench, network) = Bench::serving().await;
    bench.world().add_subnet(network);
    let port = bench.boot(network, 5);
    pass(1.0).await;
    assert_eq!(bench.world().served[&network].subnets.len(), 2);
    assert_eq!(bench.world().reported, [port]);
}

#[tokio::test(start_paused = true)]
async fn a_peers_dhcp_port_reaches_the_driver_and_is_not_reported() {
    let (bench, network) = Bench::serving().await;
    let peer = bench.world().add_dhcp_port(network, 5, "dhcp-of-another-host");
    let peer = bench.announce(network, &peer);
    pass(10.0).await;
    let world = bench.world();
    assert!(world.served_port(network, peer).is_some());
    assert_eq!((world.served[&network].servers.len(), world.reported.len()), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_network_with_nothing_to_serve_is_torn_down_and_comes_back() {
    for admin_state in [true, false] {
        let (bench, network) = Bench::serving().await;
        for on in [false, true] {
            if admin_state {
                bench.world().network(network).info.admin_state_up = on;
            } else {
                bench.world().subnets(network)[0].enable_dhcp = on;
            }
            bench.send(Event::NetworkChanged(network));
            pass(1.0).await;
            let mut world = bench.world();
            assert_eq!(world.served.contains_key(&network), on);
            assert_eq!(world.dhcp_ports(network).len(), usize::from(on));
            assert_eq!(world.load.borrow().networks, usize::from(on));
        }
    }
}
