//! Heartbeats and status reports when things go wrong.

use std::time::Duration;

use neutron_lab::{Agent, Cloud, Direction, Ini, Proxy, Signal, Switch, eventually, poll, settled};
use serde_json::{Value, json};

use crate::{CIDR, misreport_switch};

/// The `devices_up` of each report that has any.
fn reports(proxy: &Proxy) -> Vec<Vec<Value>> {
    let calls = proxy.requests(Direction::Out, "update_device_list");
    let devices = calls.iter().filter_map(|call| call["devices_up"].as_array().cloned());
    devices.filter(|devices| !devices.is_empty()).collect()
}

#[test]
fn a_failed_device_is_retried_alone_and_ever_more_slowly() {
    let cloud = Cloud::attach();
    let host = cloud.host();
    let proxy = host.start_proxied(&Ini::new());
    let network = cloud.network("local", CIDR);
    let [sound, failing] = [(); 2].map(|()| host.vm(&network, json!({})));
    cloud.boot([&sound]);
    let pulls = || ["get_ports", "bulk_pull"].map(|method| proxy.answered(method)).concat();
    eventually("the first port's pulls to end", || {
        !settled(Duration::from_secs(1), pulls).contains(&false)
    });

    let listed = format!(r#"[\"{}\"]"#, failing.id());
    proxy.tamper(
        Direction::In,
        &format!(r#"\"devices_up\": {listed}, \"failed_devices_up\": []"#),
        &format!(r#"\"devices_up\": [], \"failed_devices_up\": {listed}"#),
    );
    cloud.boot([&failing]);
    proxy.forget();
    eventually("retries", || reports(&proxy).len() >= 2);
    eventually("a pause of 2 s between retries", || {
        let before = reports(&proxy).len();
        poll(Duration::from_secs(2), || reports(&proxy).len() > before).is_none()
    });
    assert!(reports(&proxy).iter().all(|devices| devices == &[failing.id()]));
    assert_eq!(proxy.requests(Direction::Out, "bulk_pull"), [(); 0].map(|()| Value::Null));
    assert!(failing.reaches(&sound));
}

/// Launchpad bugs 1813704, 1813706 and 1813707.
#[test]
fn reports_are_bounded_and_only_those_that_failed_are_repeated() {
    let cloud = Cloud::attach();
    let host = cloud.host();
    let proxy = host.start_proxied(&Ini::new().set("DEFAULT", "rpc_resources_processing_step", 2));
    let network = cloud.network("local", CIDR);
    let first = host.boot_vm(&network, json!({}));
    let crowd = [(); 5].map(|()| host.vm(&network, json!({})));

    proxy.tamper(Direction::Out, "update_device_list", "update_device_lost");
    proxy.forget();
    host.vsctl(&crowd.each_ref().map(|vm| vm.plug_commands("br-int")).join(" "));
    eventually("reports to fail", || reports(&proxy).len() >= 3);
    eventually("wiring to go on regardless", || crowd.iter().all(|vm| vm.reaches(&first)));
    assert_eq!(cloud.status(crowd[0].id()), "DOWN");

    proxy.restore();
    for vm in &crowd {
        cloud.wait_status(vm.id(), "ACTIVE");
    }
    assert_eq!(reports(&proxy).iter().map(Vec::len).max(), Some(2));
    assert!(!proxy.transcript(Direction::Out).contains(first.id()), "a settled port was revisited");
}

/// Launchpad bug 1910946.
#[test]
fn heartbeats_stop_while_the_switch_is_down() {
    let host = Cloud::attach().host();
    let proxy = host.start_proxied(&Ini::new().set("agent", "report_interval", 0.5));
    let beats = || proxy.requests(Direction::Out, "report_state").len();
    let wait_beat = |what: &str| {
        let before = beats();
        eventually(what, || beats() > before);
    };
    // No beat is due while the last awaits its reply, which a busy server holds back until the
    // call's deadline. Only the time after that is silence.
    let is_silent = || {
        let before = beats();
        let is_answered = || proxy.answered("report_state").last() == Some(&true);
        poll(Duration::from_secs(10), || is_answered() || beats() > before);
        poll(Duration::from_secs(3), || beats() > before).is_none()
    };
    for daemon in [Switch::VSWITCHD, Switch::OVSDB] {
        wait_beat("heartbeats");
        host.stop(daemon, Signal::SIGKILL);
        eventually(&format!("silence without {daemon}"), is_silent);
        host.start_again(daemon);
    }
    wait_beat("heartbeats again");
}

#[test]
fn the_report_lets_the_server_bind_vhost_user_ports() {
    let cloud = Cloud::attach();
    let host = cloud.host();
    // Only a DPDK build has this type of interface.
    let (_proxy, options) =
        misreport_switch(&host, r#""ip6erspan","ip6gre""#, r#""dpdkvhostuser"     "#);
    let options = options.set("ovs", "datapath_type", "netdev");
    host.start_agent(Agent::Ovs, &options.set("ovs", "vhostuser_socket_dir", "/run/vhost"));
    host.wait_registered(Agent::Ovs);
    let port = host.port(&cloud.network("local", CIDR), json!({}));
    assert_eq!(port["binding:vif_type"], "vhostuser");
    let socket = format!("/run/vhost/vhu{}", &neutron_lab::id(&port)[..11]);
    assert_eq!(port["binding:vif_details"]["vhostuser_socket"], socket);
}

#[test]
fn a_port_that_left_while_no_agent_ran_goes_down_unless_it_is_another_agents() {
    let cloud = Cloud::attach();
    let [host] = cloud.ovs_hosts(&Ini::new());
    let network = cloud.network("local", CIDR);
    let [gone, foreign, staying] = [(); 3].map(|()| host.vm(&network, json!({})));
    cloud.boot([&gone, &foreign, &staying]);
    host.stop(crate::AGENT, neutron_lab::Signal::SIGKILL);
    gone.unplug();
    foreign.unplug();
    let rebind = "update ml2_port_binding_levels set driver = 'ovn'";
    cloud.sql(&format!("{rebind} where port_id = '{}'", foreign.id()));

    host.start_again(crate::AGENT);
    cloud.wait_status(gone.id(), "DOWN");
    host.boot_vm(&network, json!({}));
    assert_eq!([&foreign, &staying].map(|vm| cloud.status(vm.id())), ["ACTIVE"; 2]);
}
