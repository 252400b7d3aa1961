//! The packages and images, on hosts whose `/etc`, `/usr` and `/var` are overlays.

mod containers;
mod contents;
mod examples;
mod kolla;
mod probes;

use neutron_lab::{Agent, Cloud, Host, Network, eventually, guide_commands};
use serde_json::json;

const OVS: &str = "ovs-agent";
const DHCP: &str = "dhcp-agent";
const PATH: &str = "PATH=/usr/lib/neutron-agents/bin:$PATH";

/// Starts the installed daemons as the guide has a container do it, without root.
fn start_unprivileged(host: &Host) {
    for (name, script) in [OVS, DHCP].into_iter().zip(guide_commands::<2>("Other containers")) {
        let script = host.write(&format!("{name}.sh"), script);
        host.start(name, &format!("env {PATH} sh {}", script.display()));
    }
}

fn dhcp_network(cloud: &Cloud, cidr: &str) -> Network {
    cloud.network_with("vxlan", cidr, json!({}), json!({"enable_dhcp": true}))
}

/// A new network, scheduled to the host once both of its agents have registered.
fn served_network(host: &Host, cidr: &str) -> Network {
    let network = dhcp_network(host.cloud(), cidr);
    eventually("an OVS agent", || host.agent_row(Agent::Ovs, "id"));
    host.schedule(&network);
    network
}
