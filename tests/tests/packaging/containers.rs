//! The daemons with no more than a container gives them.

use neutron_lab::{Agent, Cloud, Ini, Signal, eventually};
use serde_json::json;

use crate::probes::is_connected;
use crate::{DHCP, OVS, served_network, start_unprivileged};

fn hybrid() -> Ini {
    Ini::new().set("securitygroup", "firewall_driver", "iptables_hybrid")
}

#[test]
fn without_root_the_daemons_take_over_what_root_left() {
    let cloud = Cloud::attach();
    let options = hybrid()
        .set("DEFAULT", "force_metadata", true)
        .set("DEFAULT", "dnsmasq_base_log_dir", "/var/log/networks")
        .set("DEFAULT", "dnsmasq_config_file", "/etc/neutron/dnsmasq.conf");
    let host = cloud.configured_host(&options);
    host.install_packages();
    host.sh("echo log-facility=/var/log/dnsmasq.log > /etc/neutron/dnsmasq.conf");
    host.start(DHCP, "dhcp-agent --config-file /etc/neutron/neutron.conf --config-file /etc/neutron/dhcp_agent.ini");
    host.start(OVS, "ovs-agent --config-file /etc/neutron/neutron.conf --config-file /etc/neutron/plugins/ml2/openvswitch_agent.ini");
    let network = served_network(&host, "10.0.0.0/24");
    let vm = host.boot_vm(&network, json!({}));
    vm.lease();
    let logs = "cat /var/log/dnsmasq.log* /var/log/networks/*/* | grep -c DHCPACK";
    let count = || host.output(logs).stdout;
    assert_ne!(host.sh("find /var/log/dnsmasq.log /var/log/networks -user nobody"), "");

    [OVS, DHCP].into_iter().for_each(|name| _ = host.stop(name, Signal::SIGTERM));
    host.sh("pkill -x dnsmasq");
    let before = count();
    start_unprivileged(&host);
    host.wait_log(DHCP, "which is another user's");
    host.sh("chown -R neutron: /var/lib/neutron");
    for program in ["dnsmasq", "haproxy"] {
        eventually(program, || host.succeeds(&format!("pgrep -x -u neutron {program}")));
    }
    assert_eq!(count(), before, "the old log is lost");
    host.boot_vm(&network, json!({})).lease();
    eventually("the new log", || count() != before);
    for name in ["neutron-openvswitch-agent", "neutron-dhcp-agent"] {
        assert!(is_connected(&host, name));
        assert_eq!(host.sh(&format!("ps -o user= -C {}", &name[..15])), "neutron");
    }
    // Without the daemon's capabilities, its own user cannot look into its process.
    for user in ["", "setpriv --reuid neutron --regid neutron --init-groups"] {
        for program in [OVS, DHCP] {
            assert!(host.sh(&format!("{user} {program} networks")).contains(&network.id));
        }
    }
}

/// A container that is not privileged has it mounted that way.
#[test]
fn only_the_dhcp_agent_needs_to_write_in_proc_sys() {
    let cloud = Cloud::attach();
    let host = cloud.configured_host(&hybrid());
    host.install_packages();
    host.sh("sysctl -w net.bridge.bridge-nf-call-ip{,6}tables=1");
    start_unprivileged(&host);
    host.wait_registered(Agent::Ovs);
    let plain = cloud.network("local", "10.1.0.0/24");
    let [a, b] = [(); 2].map(|()| host.vm(&plain, json!({})));
    host.sh("mount --bind -o ro /proc/sys /proc/sys");
    cloud.boot([&a, &b]);
    eventually("traffic", || a.reaches(&b));

    let network = served_network(&host, "10.0.0.0/24");
    host.wait_log(DHCP, "Read-only file system");
    host.sh("umount /proc/sys");
    host.boot_vm(&network, json!({})).lease();
}
