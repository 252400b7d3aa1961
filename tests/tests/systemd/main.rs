//! The packages' units, under systemd as a host's first process.

mod migration;
mod services;

use std::fs;

use neutron_lab::{Agent, Cloud, Host, Ini, Network, Node, quote};
use serde_json::json;

const OVS: &str = "ovs-agent";
const DHCP: &str = "dhcp-agent";

fn booted_host(cloud: &Cloud, options: &Ini) -> Host {
    let host = cloud.configured_host(options);
    host.boot_systemd();
    host
}

/// A new network, scheduled to the host once both of its agents have registered.
fn dhcp_network(host: &Host) -> Network {
    let subnet = json!({"enable_dhcp": true});
    let network = host.cloud().network_with("vxlan", "10.0.0.0/24", json!({}), subnet);
    neutron_lab::eventually("both agents to register", || {
        host.agent_row(Agent::Ovs, "id").and(host.agent_row(Agent::Dhcp, "id"))
    });
    host.schedule(&network);
    network
}

/// Overrides settings of a unit, with a drop-in that replaces the last.
fn override_unit(node: &Node, unit: &str, settings: &str) {
    let (folder, text) = (format!("/etc/systemd/system/{unit}.service.d"), quote(settings));
    node.sh(&format!(
        "mkdir -p {folder}; printf '[Service]\\n%s\\n' {text} > {folder}/test.conf
         systemctl daemon-reload"
    ));
}

/// One setting of an installed unit, as its file has it.
fn unit_setting(node: &Node, unit: &str, key: &str) -> String {
    node.sh(&format!("sed -n s/^{key}=//p /lib/systemd/system/{unit}.service"))
}

fn property(node: &Node, unit: &str, name: &str) -> String {
    node.sh(&format!("systemctl show --value --property {name} {unit}"))
}

fn is_active(node: &Node, unit: &str) -> bool {
    node.succeeds(&format!("systemctl is-active {unit}"))
}

/// All that the unit has printed.
fn log(node: &Node, unit: &str) -> String {
    fs::read_to_string(node.dir().join(format!("{unit}.log"))).unwrap_or_default()
}

/// The ids of the node's dnsmasq and haproxy processes.
fn children(node: &Node) -> String {
    node.sh("pgrep -x 'dnsmasq|haproxy' || true")
}
