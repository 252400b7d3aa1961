//! The daemons in a real cloud: the main path.

mod dead_ports;
mod lab;
mod mesh;
mod networks;
mod start_up;
mod status;
mod upstream;

use neutron_lab::Ini;

const AGENT: &str = "ovs-agent";
const CIDR: &str = "10.0.0.0/24";

/// Tunnels to every host that the server knows, in place of l2population.
fn full_mesh() -> Ini {
    Ini::new().set("agent", "l2_population", false).set("agent", "arp_responder", false)
}
