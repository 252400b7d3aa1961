//! The commands of `docs/migration.md` for a host with packages.

use std::fs;

use neutron_lab::{Cloud, Host, Ini, binary, eventually, guide_commands};
use serde_json::json;

use crate::{DHCP, OVS, booted_host, dhcp_network, is_active};

/// Each of upstream's units, the one that replaces it, and its file.
const UPSTREAM: [(&str, &str, &str); 2] = [
    ("neutron-openvswitch-agent", OVS, "plugins/ml2/openvswitch_agent.ini"),
    ("neutron-dhcp-agent", DHCP, "dhcp_agent.ini"),
];

/// Upstream's agents take minutes to start under emulation, and the `packaging` suite swaps with
/// them. So here their units run our programs, as root, whose files are the hardest to take over.
fn start_upstreams_units(host: &Host) {
    for (name, program, file) in UPSTREAM {
        let unit = format!(
            "[Service]\nKillMode=process\nExecStart={} --config-file /etc/neutron/neutron.conf \
             --config-file /etc/neutron/{file}\n[Install]\nWantedBy=multi-user.target\n",
            binary(program).display()
        );
        fs::write(host.path(&format!("/usr/lib/systemd/system/{name}.service")), unit).unwrap();
        host.sh(&format!("mkdir -p /var/lib/neutron; systemctl enable --now {name}"));
    }
}

#[test]
fn a_host_is_swapped_checked_and_rolled_back_under_traffic() {
    let [install, swap, check, roll_back] = guide_commands("Packages");
    let cloud = Cloud::attach();
    let host = booted_host(&cloud, &Ini::new().set("DEFAULT", "force_metadata", true));
    start_upstreams_units(&host);
    let network = dhcp_network(&host);
    // A new port is active only once both agents have done their part.
    let newcomer = || {
        let vm = host.boot_vm(&network, json!({}));
        assert_eq!(vm.lease()["ip"], vm.ip().to_string());
        vm
    };
    let (a, b) = (newcomer(), newcomer());
    let stream = a.probe(&b).stream();
    stream.wait_flowing();

    host.beside_packages(install);
    assert!(UPSTREAM.iter().all(|(name, ..)| is_active(&host, name)));
    assert!(!host.succeeds(check));

    host.sh(swap);
    eventually("the checks to pass", || host.succeeds(check));
    assert!(!UPSTREAM.iter().any(|(name, ..)| is_active(&host, name)));
    eventually("a proxy of our user's", || host.succeeds("pgrep -x -u neutron haproxy"));
    let c = newcomer();
    assert_eq!(stream.finish().lost, 0);

    host.sh("systemctl start neutron-dhcp-agent");
    assert!(!is_active(&host, DHCP), "two agents of one kind run");
    host.sh(roll_back);
    assert!(!is_active(&host, OVS));
    let d = newcomer();
    eventually("pings after the roll-back", || d.pings(a.ip()) && d.pings(c.ip()));
}
