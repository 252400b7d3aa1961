//! Finding, claiming, updating, creating and releasing the agent's own ports.

use super::fakes::{Bench, RESERVED, device_id, pass};
use crate::neutron::Event;

#[tokio::test(start_paused = true)]
async fn a_restart_finds_its_port_and_writes_nothing() {
    let (mut bench, _) = Bench::serving().await;
    bench.stop().await;
    bench.start();
    pass(100.0).await;
    let calls: Vec<_> = bench.world().calls.iter().map(|(name, ..)| *name).collect();
    assert_eq!(calls, ["sync", "enable"]);
}

#[tokio::test(start_paused = true)]
async fn a_reserved_port_that_another_agent_wins_is_passed_over() {
    let mut bench = Bench::default();
    let network = bench.world().add_network();
    let [mut first, second] =
        [2, 3].map(|host| bench.world().add_dhcp_port(network, host, RESERVED));
    bench.world().delays.insert("sync", 1.0);
    bench.start();
    pass(0.5).await;
    first.port.device_id = "dhcp-of-another-host".into();
    bench.world().store(network, first);
    pass(1.0).await;

    let mut world = bench.world();
    assert_eq!(world.served[&network].servers[0].port, second.port.id);
    assert_eq!(world.dhcp_ports(network).len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_creation_that_timed_out_is_not_repeated() {
    let mut bench = Bench::default();
    let network = bench.world().add_network();
    bench.world().replies_lost = true;
    bench.start();
    pass(6.0).await;
    assert!(bench.world().served.contains_key(&network));
    assert_eq!(bench.world().dhcp_ports(network).len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_creation_that_takes_effect_after_its_repetition_leaves_one_port() {
    let (bench, network) = Bench::serving().await;
    let late = bench.world().add_dhcp_port(network, 9, &device_id(network, None));
    bench.announce(network, &late);
    pass(10.0).await;
    let mut world = bench.world();
    let [port] = world.dhcp_ports(network).try_into().unwrap();
    assert_eq!(port.device_id, device_id(network, None));
    assert_eq!(world.served[&network].servers[0].port, port.id);
    assert_eq!(world.served[&network].ports, [port]);
}

#[tokio::test(start_paused = true)]
async fn a_full_subnet_holds_up_only_its_own_ports() {
    let (bench, network) = Bench::serving().await;
    let before = bench.world().dhcp_ports(network)[0].fixed_ips[0];
    let outside = bench.world().add_port(network, 5);
    let full = bench.world().add_subnet(network);
    bench.world().exhausted.insert(full);
    bench.send(Event::NetworkChanged(network));
    let inside = bench.boot(network, 5);
    pass(1.0).await;
    let outside = bench.announce(network, &outside);
    pass(1.0).await;
    assert!(bench.world().reported.contains(&outside) && !bench.world().reported.contains(&inside));

    bench.world().exhausted.clear();
    pass(5.0).await;
    let mut world = bench.world();
    assert!(world.reported.contains(&inside));
    let addresses = world.dhcp_ports(network).remove(0).fixed_ips;
    assert_eq!((addresses.len(), addresses[0]), (2, before));
}

#[tokio::test(start_paused = true)]
async fn a_deleted_port_is_replaced_unless_its_network_is_going_too() {
    for network_goes in [false, true] {
        let (bench, network) = Bench::serving().await;
        let (old, _) = bench.world().network(network).ports.pop_first().unwrap();
        bench.send(Event::PortDeleted(network, old));
        bench.send(Event::SubnetDeleted(network));
        pass(2.0).await;
        if network_goes {
            bench.world().networks.remove(&network);
            bench.send(Event::NetworkRemoved(network));
        }
        pass(4.0).await;
        let world = bench.world();
        assert_eq!(world.count("write"), usize::from(!network_goes));
        let server = world.served.get(&network).map(|served| served.servers[0].port);
        assert_eq!(server.is_some_and(|new| new != old), !network_goes);
        assert_eq!(world.count("sync"), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn an_address_that_the_server_strips_is_restored_unless_its_subnet_is_going() {
    for subnet_goes in [false, true] {
        let (bench, network) = Bench::serving().await;
        bench.world().add_subnet(network);
        bench.send(Event::NetworkChanged(network));
        pass(1.0).await;

        let mut ours = bench.world().network(network).ports.values().next().unwrap().clone();
        ours.port.fixed_ips.pop();
        let ours = bench.world().store(network, ours);
        bench.announce(network, &ours);
        pass(2.0).await;
        assert_eq!(bench.world().count("write"), 1);
        if subnet_goes {
            bench.world().subnets(network).pop();
            bench.send(Event::SubnetDeleted(network));
        }
        pass(4.0).await;
        let mut world = bench.world();
        let subnets = world.subnets(network).len();
        assert_eq!(world.dhcp_ports(network)[0].fixed_ips.len(), subnets);
        assert_eq!(world.served[&network].subnets.len(), subnets);
    }
}

#[tokio::test(start_paused = true)]
async fn each_local_segment_has_its_own_port_for_as_long_as_it_is_local() {
    let mut bench = Bench::default();
    let network = bench.world().add_network();
    bench.world().add_segment(network, None);
    bench.world().add_subnet(network);
    bench.world().add_segment(network, Some(7));
    let reserved = bench.world().add_dhcp_port(network, 2, RESERVED);
    bench.start();
    pass(1.0).await;
    let ports = bench.world().dhcp_ports(network);
    let devices: Vec<_> = ports.iter().map(|port| port.device_id.clone()).collect();
    assert_eq!(devices, [device_id(network, Some(7)), device_id(network, None)]);
    assert_eq!(ports[0].id, reserved.port.id);
    assert_eq!(bench.world().served[&network].servers.len(), 2);

    // The server cannot update a segment's port, so it is made again with the same addresses.
    let segment = bench.world().subnets(network)[1].segment_id;
    bench.world().add_subnet(network);
    bench.world().subnets(network)[2].segment_id = segment;
    bench.send(Event::NetworkChanged(network));
    pass(1.0).await;
    let remade = bench.world().dhcp_ports(network).remove(1);
    assert_eq!((remade.fixed_ips.len(), remade.fixed_ips[0]), (2, reserved.port.fixed_ips[0]));
    assert_eq!(remade.mac_address, reserved.port.mac_address);

    let far = bench.world().add_port(network, 9);
    let mut rival = bench.world().add_port(network, 8);
    rival.port.device_owner = "network:dhcp".into();
    let rival = bench.world().store(network, rival).port;
    let gone = bench.world().subnets(network).split_off(1);
    bench.world().network(network).info.network.non_local_subnets = gone;
    bench.send(Event::NetworkChanged(network));
    bench.announce(network, &far);
    pass(10.0).await;
    assert_eq!(bench.world().dhcp_ports(network), [ports[1].clone(), rival.clone()]);
    assert_eq!(bench.world().served[&network].servers.len(), 1);
    assert_eq!(bench.world().reported, [], "it is for the agent on its own segment to report");

    bench.send(Event::PortDeleted(network, rival.id));
    pass(10.0).await;
    assert_eq!(bench.world().reported, [far.port.id], "with no agent there, it is relayed");
}

#[tokio::test(start_paused = true)]
async fn a_port_is_released_only_after_teardown_and_until_it_works() {
    let (bench, network) = Bench::serving().await;
    bench.world().failing.extend([("disable", None), ("release", None)]);
    bench.send(Event::NetworkRemoved(network));
    pass(20.0).await;
    assert_eq!(bench.world().count("release"), 0);
    for cured in ["disable", "release"] {
        assert_eq!(bench.world().dhcp_ports(network).len(), 1);
        bench.world().failing.remove(&(cured, None));
        pass(61.0).await;
        assert!(bench.world().served.is_empty());
    }
    assert!(bench.world().dhcp_ports(network).is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_full_subnet_costs_a_segment_neither_its_address_nor_its_service() {
    let mut bench = Bench::default();
    let network = bench.world().add_network();
    bench.world().add_segment(network, Some(7));
    bench.start();
    pass(1.0).await;
    let addresses = bench.world().dhcp_ports(network).remove(0).fixed_ips;

    let segment = bench.world().subnets(network)[0].segment_id;
    let full = bench.world().add_subnet(network);
    bench.world().subnets(network)[1].segment_id = segment;
    bench.world().exhausted.insert(full);
    let squatter = bench.world().add_port(network, 5).port.id;
    bench.send(Event::NetworkChanged(network));
    pass(600.0).await;
    let [port] = bench.world().dhcp_ports(network).try_into().unwrap();
    assert_eq!(port.fixed_ips, addresses);
    assert_eq!(bench.world().served[&network].servers[0].port, port.id);
    assert_eq!(bench.world().count("release"), 1);

    bench.world().exhausted.clear();
    bench.world().network(network).ports.remove(&squatter);
    bench.send(Event::PortDeleted(network, squatter));
    pass(10.0).await;
    assert_eq!(bench.world().dhcp_ports(network)[0].fixed_ips.len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_segments_port_that_is_unbound_or_has_a_duplicate_is_made_again_once() {
    for is_unbound in [true, false] {
        let mut bench = Bench::default();
        let network = bench.world().add_network();
        bench.world().add_segment(network, Some(7));
        let mut old = bench.world().add_dhcp_port(network, 2, &device_id(network, Some(7)));
        old.unbound = is_unbound;
        let old = bench.world().store(network, old).port;
        if !is_unbound {
            bench.world().add_dhcp_port(network, 3, &old.device_id);
        }
        bench.start();
        pass(1000.0).await;
        let mut world = bench.world();
        let [new] = world.dhcp_ports(network).try_into().unwrap();
        assert!(new.id != old.id && world.served[&network].servers[0].port == new.id);
        assert_eq!((new.mac_address, new.fixed_ips), (old.mac_address, old.fixed_ips));
        assert_eq!(world.count("write"), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_segment_with_the_same_segmentation_id_takes_nothing_from_the_served_one() {
    let mut bench = Bench::default();
    let network = bench.world().add_network();
    bench.world().add_segment(network, None);
    bench.start();
    pass(1.0).await;
    let before = bench.world().dhcp_ports(network);

    bench.world().add_subnet(network);
    bench.world().add_segment(network, None);
    bench.world().add_port(network, 5);
    bench.world().subnets(network).reverse();
    bench.send(Event::NetworkChanged(network));
    pass(10.0).await;
    assert_eq!(bench.world().dhcp_ports(network), before);
    assert_eq!(bench.world().reported, [], "a port that gets no lease is not ready");
}
