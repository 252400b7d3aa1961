//! Restarts and gaps: what was missed is made up for, and what runs keeps running.

use neutron_lab::{Direction, Signal};

use super::*;

#[test]
fn a_restart_catches_up_and_replaces_no_process() {
    let cloud = Cloud::attach();
    let options = options().set("DEFAULT", "enable_isolated_metadata", true);
    let host = unwired_host(&cloud, &options);
    let network = served_network(&host, "10.0.0.0/24");
    let mut old = host.port(&network, json!({}));
    wait_ready(&host, &network.id, &old);
    let running = || ["dnsmasq", "haproxy"].map(|program| processes(&host, program, &network.id));
    let before = running();
    assert!(before.iter().all(|processes| processes.len() == 1), "{before:?}");

    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let doomed = served_network(&host, "10.0.1.0/24");
        let device = file(&host, &doomed.id, "interface");
        assert_eq!(host.stop(AGENT, signal).success(), signal == Signal::SIGTERM);
        assert!(dnsmasq(&host, &doomed.id).is_some(), "stopping removes nothing");

        cloud.delete("network", &doomed.id);
        cloud.delete("port", id(&old));
        let new = host.port(&network, json!({}));
        assert!(is_blocked(&cloud, &new));

        start(&host, &options);
        wait_ready(&host, &network.id, &new);
        assert!(!file(&host, &network.id, "host").contains(mac(&old)));
        wait_removed(&host, &doomed, &device);
        assert_eq!(running(), before);
        old = new;
    }
}

#[test]
fn lost_events_are_made_up_for_after_a_broker_gap_or_a_revival() {
    let cloud = Cloud::attach();
    let host = bare_host(&cloud);
    let proxy = host.broker_proxy();
    start(&host, &options().through(&proxy));
    let network = served_network(&host, "10.0.0.0/24");
    let process = wait_dnsmasq(&host, &network.id);
    let unannounced_port = || {
        proxy.tamper(Direction::In, "port_create_end", "port_create_enX");
        // A sync that was still to come may find the first.
        eventually("a port that the agent has not heard of", || {
            let port = host.port(&network, json!({}));
            eventually("the event to pass", || proxy.transcript(Direction::In).contains(id(&port)));
            host.wait_log(AGENT, "port_create_enX");
            is_blocked(&cloud, &port).then_some(port)
        })
    };

    let port = unannounced_port();
    proxy.cut();
    proxy.restore();
    wait_ready(&host, &network.id, &port);

    let port = unannounced_port();
    let name = host.name();
    // A heartbeat that the server is just recording would undo a single update.
    eventually("the revival", || {
        cloud.sql(&format!(
            "update agents set heartbeat_timestamp = '2020-01-01' where host = '{name}'"
        ));
        !is_blocked(&cloud, &port)
    });
    wait_ready(&host, &network.id, &port);
    assert_eq!(dnsmasq(&host, &network.id), Some(process));
}

#[test]
fn a_dnsmasq_that_dies_before_the_broker_is_reached_comes_back() {
    let cloud = Cloud::attach();
    let host = bare_host(&cloud);
    let proxy = host.broker_proxy();
    start(&host, &options().through(&proxy));
    let network = served_network(&host, "10.0.0.0/24");
    host.stop(AGENT, Signal::SIGTERM);
    remove_saved_state(&host);
    let old = wait_dnsmasq(&host, &network.id);
    let (pid, arguments) = old.split_once(' ').unwrap();

    proxy.cut();
    host.start_again(AGENT);
    host.wait_log(AGENT, "found 1 networks");
    host.sh(&format!("kill -KILL {pid}"));
    host.wait_log(AGENT, "is back as");
    let new = wait_dnsmasq(&host, &network.id);
    assert!(new != old && new.ends_with(arguments), "{new}");

    proxy.restore();
    host.wait_log(AGENT, "in sync:");
    assert_eq!(dnsmasq(&host, &network.id), Some(new));
}

#[test]
fn a_device_that_the_switch_remakes_or_loses_is_plugged_again() {
    let cloud = Cloud::attach();
    let [host] = cloud.ovs_hosts(&Ini::new());
    start(&host, &options());
    let network = served_network(&host, "10.0.0.0/24");
    let vm = host.boot_vm(&network, json!({}));
    vm.lease();

    host.restart_vswitchd(Signal::SIGKILL);
    vm.lease();
    host.vsctl(&format!("del-port {}", file(&host, &network.id, "interface")));
    vm.lease();
    assert_eq!(host.log(AGENT).matches("the server lists").count(), 1);
}

/// Launchpad bug 1891469: a container takes its children with it.
#[test]
fn a_restart_that_kills_the_children_too_brings_them_back_before_it_is_in_sync() {
    let cloud = Cloud::attach();
    let options = options().set("DEFAULT", "enable_isolated_metadata", true);
    let host = unwired_host(&cloud, &options);
    let network = served_network(&host, "10.0.0.0/24");
    wait_ready(&host, &network.id, &host.port(&network, json!({})));
    let running = || ["dnsmasq", "haproxy"].map(|program| processes(&host, program, &network.id));
    let (before, ports) = (running(), dhcp_ports(&cloud, &network));

    host.stop(AGENT, Signal::SIGKILL);
    remove_saved_state(&host);
    for process in before.concat() {
        host.sh(&format!("kill -KILL {}", process.split(' ').next().unwrap()));
    }
    eventually("the children to die", || running().iter().all(Vec::is_empty));

    start(&host, &options);
    assert_eq!(running().map(|processes| processes.len()), [1, 1]);
    assert_eq!(dhcp_ports(&cloud, &network), ports);
}
