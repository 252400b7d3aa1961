//! The commands of `docs/migration.md`, on a host that runs upstream's agents.

use std::fs;

use neutron_lab::{Agent, Cloud, Host, Ini, eventually, venv};
use serde_json::json;

use crate::machine::{beside_packages, configured_host, is_active};
use crate::probes::is_connected;
use crate::{DHCP, OVS, dhcp_network, serve_dhcp};

const GUIDE: &str = include_str!("../../../docs/migration.md");
const UPSTREAM: [(&str, &str); 2] = [
    ("neutron-openvswitch-agent", "plugins/ml2/openvswitch_agent.ini"),
    ("neutron-dhcp-agent", "dhcp_agent.ini"),
];

/// The guide's `sh` blocks, in order. There must be exactly `N`.
fn blocks<const N: usize>() -> [&'static str; N] {
    let blocks = GUIDE.split("```sh\n").skip(1).map(|rest| rest.split_once("```").unwrap().0);
    Vec::from_iter(blocks).try_into().expect("a block that no test runs")
}

fn start_upstream(host: &Host) {
    let bin = venv().join("bin");
    let bin = bin.display();
    for (name, file) in UPSTREAM {
        let unit = format!(
            "Environment=PATH={bin}:/usr/sbin:/usr/bin\nKillSignal=KILL\n\
             ExecStart={bin}/{name} --config-file /etc/neutron/neutron.conf \
             --config-file /etc/neutron/{file}\n"
        );
        fs::write(host.path(&format!("/usr/lib/systemd/system/{name}.service")), unit).unwrap();
        host.sh(&format!("mkdir -p /var/lib/neutron; systemctl enable --now {name}"));
    }
}

#[test]
fn a_host_is_swapped_checked_and_rolled_back_under_traffic() {
    let [install, swap, check, roll_back, _, _] = blocks();
    let cloud = Cloud::attach();
    let host = configured_host(&cloud, &Ini::new());
    start_upstream(&host);
    let network = dhcp_network(&cloud);
    serve_dhcp(&host, &network);
    // A new port is active only once both agents have done their part.
    let newcomer = || {
        let vm = host.boot_vm(&network, json!({}));
        assert_eq!(vm.lease()["ip"], vm.ip().to_string());
        vm
    };
    let (a, b) = (newcomer(), newcomer());
    let stream = a.probe(&b).stream();
    stream.wait_flowing();

    beside_packages(&host, install);
    assert!(UPSTREAM.iter().all(|(name, _)| is_active(&host, name)));
    assert!(!host.succeeds(check));

    host.sh(swap);
    eventually("the checks to pass", || host.succeeds(check));
    assert!(!UPSTREAM.iter().any(|(name, _)| is_active(&host, name)));
    let c = newcomer();
    assert_eq!(stream.finish().lost, 0);

    host.sh(roll_back);
    assert!(!is_active(&host, OVS) && !is_active(&host, DHCP));
    let d = newcomer();
    eventually("pings after the roll-back", || d.pings(a.ip()) && d.pings(c.ip()));
}

#[test]
fn the_container_commands_run_the_daemons_without_root() {
    let [.., ovs, dhcp] = blocks::<6>();
    let cloud = Cloud::attach();
    let options = Ini::new().set("securitygroup", "firewall_driver", "iptables_hybrid");
    let host = configured_host(&cloud, &options);
    crate::machine::install(&host);
    let path = GUIDE.lines().find_map(|line| line.strip_prefix("ENV ")).unwrap();
    for (agent, script) in [(Agent::Ovs, ovs), (Agent::Dhcp, dhcp)] {
        let script = host.write(&format!("{}.sh", agent.name()), script);
        host.start(agent.name(), &format!("env {path} sh {}", script.display()));
    }
    let network = dhcp_network(&cloud);
    serve_dhcp(&host, &network);
    host.boot_vm(&network, json!({})).lease();
    for (name, _) in UPSTREAM {
        assert!(is_connected(&host, name));
        assert_eq!(host.sh(&format!("ps -o user= -C {}", &name[..15])), "neutron");
    }
}
