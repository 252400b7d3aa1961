//! Each library's examples, run as its README says.

use neutron_lab::{Agent, Cloud, Ini, Signal, binary};
use serde_json::json;

const DATABASE: &str = "unix:/run/openvswitch/db.sock";

fn example(name: &str, arguments: &str) -> String {
    format!("{} {arguments}", binary(&format!("examples/{name}")).display())
}

#[test]
fn the_examples_do_what_they_say() {
    let cloud = Cloud::attach();
    let [host] = cloud.ovs_hosts(&Ini::new());
    let vm = host.boot_vm(&cloud.network("vxlan", "10.0.0.0/24"), json!({}));
    let dhcp_files = host.configure(Agent::Dhcp, &Ini::new()).replace("--config-file", "");
    let serve = format!("{DATABASE} br-int {}", host.state_path().display());
    for (name, arguments, expected) in [
        ("link_local", "fa:16:3e:00:00:01", "fe80::f816:3eff:fe00:1"),
        ("restart", "", "had tag"),
        ("provider_vlan", "", "takes 2 changes"),
        ("bridge", DATABASE, "example-left"),
        ("serve", &serve, "with a guest: Reloaded"),
        ("hello", "--config-file /dev/null", &format!("hello, {}", host.name())),
        ("check_config", &dhcp_files, "usable"),
    ] {
        let said = host.sh(&example(name, arguments));
        assert!(said.contains(expected), "{name}: {said}");
    }

    for (name, arguments) in [
        ("watch_ports", format!("{DATABASE} br-int")),
        ("watch_host", format!("{} {}", cloud.transport_url(), host.name())),
    ] {
        host.start(name, &example(name, &arguments));
        host.wait_log(name, vm.id());
        host.stop(name, Signal::SIGTERM);
    }
}
