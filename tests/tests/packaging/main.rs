//! The Debian packages, installed with dpkg on hosts whose `/etc`, `/usr` and `/var` are overlays.

mod contents;
mod examples;
mod machine;
mod migration;
mod probes;
mod services;

use neutron_lab::{Agent, Cloud, Host, Network, eventually};
use serde_json::json;

const OVS: &str = "ovs-agent";
const DHCP: &str = "dhcp-agent";

fn dhcp_network(cloud: &Cloud) -> Network {
    cloud.network_with("vxlan", "10.0.0.0/24", json!({}), json!({"enable_dhcp": true}))
}

/// Waits until both of the host's agents have registered, and schedules the network to it.
fn serve_dhcp(host: &Host, network: &Network) {
    let agent = eventually("both agents to register", || {
        host.agent_row(Agent::Ovs, "id").and(host.agent_row(Agent::Dhcp, "id"))
    });
    let path = format!("agents/{agent}/dhcp-networks");
    host.cloud().request("POST", &path, Some(json!({"network_id": network.id})));
}
