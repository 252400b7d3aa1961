//! Hosts on which both drivers are at work, through Neutron.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use agent_pipeline::firewall::Driver;
use neutron_lab::{Agent, Cloud, Host, Network, PATIENCE, Signal, Vm, eventually, id, once_free};
use serde_json::json;

use crate::agent::{allow, group, options};

/// A guest that is plugged as asked, whatever its binding says.
fn guest(host: &Host, network: &Network, group: &str, has_linux_bridge: bool) -> Vm {
    let mut port = host.port(network, json!({"security_groups": [group]}));
    port["binding:vif_details"]["ovs_hybrid_plug"] = has_linux_bridge.into();
    let vm = Vm::new(host, port);
    vm.configure_addresses();
    vm
}

/// The client's end of a new connection to port 80, and the server's.
fn connect(client: &Vm, server: &Vm) -> (TcpStream, TcpStream) {
    let listener = server.netns().enter(|| once_free(|| TcpListener::bind((server.ip(), 80))));
    let stream = client.netns().enter(|| TcpStream::connect((server.ip(), 80)).unwrap());
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    (stream, listener.accept().unwrap().0)
}

fn has_chains(host: &Host, vm: &Vm) -> bool {
    host.sh("iptables-save").contains(&format!(":neutron-openvswi-i{}", &vm.id()[..10]))
}

/// Every pair of a VIF behind a Linux bridge and one without is tried in both directions. Each
/// server speaks first after the change, which a tracker that had not seen its client would refuse.
#[test]
fn a_host_changes_driver_either_way_with_no_loss_and_no_leak() {
    for (first, second) in [(Driver::Hybrid, Driver::OpenFlow), (Driver::OpenFlow, Driver::Hybrid)]
    {
        let cloud = Cloud::attach();
        let host = cloud.host();
        // As Docker sets it.
        host.sh("iptables -P FORWARD DROP; ip6tables -P FORWARD DROP");
        host.start_agent(Agent::Ovs, &options(first));
        host.wait_registered(Agent::Ovs);
        let (network, servers) = (cloud.network("local", "10.0.0.0/24"), group(&cloud, true));
        allow(&cloud, &servers, "udp", 53, None);
        allow(&cloud, &servers, "tcp", 80, None);
        let revocable = allow(&cloud, &servers, "udp", 55, None);
        let [bridged, bare] = [true, false].map(|bridge| guest(&host, &network, &servers, bridge));
        cloud.boot([&bridged, &bare]);
        assert_eq!(has_chains(&host, &bridged), first == Driver::Hybrid);

        let paths = [(&bridged, &bare), (&bare, &bridged)];
        let streams = |port| paths.map(|(from, to)| from.probe(to).port(port).stream());
        let [allowed, denied, revoked] = [53, 54, 55].map(streams);
        allowed.iter().chain(&revoked).for_each(|stream| stream.wait_flowing());
        let connections = paths.map(|(from, to)| connect(from, to));

        // The second start finds what the first kept.
        for _ in 0..2 {
            host.replace_agent(Signal::SIGKILL, Agent::Ovs, &options(second));
            host.wait_log(Agent::Ovs.name(), "until it is plugged again");
            host.wait_log(Agent::Ovs.name(), "pass 1:");
        }
        for (mut client, mut server) in connections {
            server.write_all(b"!").unwrap();
            client.read_exact(&mut [0]).unwrap_or_else(|error| panic!("{second:?}: {error}"));
        }
        cloud.delete("security_group_rule", id(&revocable));
        revoked.iter().for_each(|stream| stream.wait_cut());
        assert_eq!(allowed.map(|stream| stream.finish().lost), [0; 2], "{second:?}");

        assert_eq!(has_chains(&host, &bridged), first == Driver::Hybrid);
        bridged.unplug();
        cloud.wait_status(bridged.id(), "DOWN");
        cloud.boot([&bridged]);
        eventually("the host's driver to take over", || {
            has_chains(&host, &bridged) == (second == Driver::Hybrid)
        });
        assert!(paths.iter().all(|(from, to)| from.probe(to).port(53).udp()), "{second:?}");
        assert_eq!(denied.map(|stream| stream.finish().received), [0; 2], "{second:?}");
    }
}

#[test]
fn under_hybrid_a_vif_with_no_linux_bridge_is_filtered_to_its_last_moment() {
    let cloud = Cloud::attach();
    let [host] = cloud.ovs_hosts(&options(Driver::Hybrid));
    let (network, servers) = (cloud.network("local", "10.0.0.0/24"), group(&cloud, true));
    allow(&cloud, &servers, "udp", 53, None);
    let [client, bare] = [true, false].map(|bridge| guest(&host, &network, &servers, bridge));
    cloud.boot([&client]);
    let denied = client.probe(&bare).port(54).stream_every(Duration::from_millis(1));
    bare.plug_isolated();
    cloud.wait_status(bare.id(), "ACTIVE");
    assert!(client.probe(&bare).port(53).udp() && bare.probe(&client).port(53).udp());
    assert!(!bare.probe(&client).port(53).source([10, 0, 0, 1].into()).udp());

    let allowed = client.probe(&bare).port(53).stream();
    allowed.wait_flowing();
    cloud.update("port", bare.id(), json!({"admin_state_up": false}));
    allowed.wait_cut();
    cloud.wait_status(bare.id(), "DOWN");
    assert_eq!(denied.finish().received, 0);
}
