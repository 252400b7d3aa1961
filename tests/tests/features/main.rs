//! Distributed routing, extensions, QoS and trunks.

mod extensions;
mod fdb;
mod outages;
mod policy;
mod qos;
mod routing;
mod traffic;
mod trunks;

use std::time::Duration;

use neutron_lab::{Agent, Cloud, Host, Ini, Signal, id};
use serde_json::json;

const AGENT: &str = "ovs-agent";
const CIDR: &str = "10.0.0.0/24";
const NOTHING: [&str; 0] = [];

fn firewall(driver: &str) -> Ini {
    Ini::new().set("securitygroup", "firewall_driver", driver)
}

/// A new security group, which lets everything out, and one UDP port in.
fn group_allowing(cloud: &Cloud, port: u16) -> String {
    let group = id(&cloud.create("security_group", json!({"name": "test"}))).to_owned();
    for family in ["IPv4", "IPv6"] {
        let rule = json!({
            "security_group_id": group, "direction": "ingress", "ethertype": family,
            "protocol": "udp", "port_range_min": port, "port_range_max": port,
        });
        cloud.create("security_group_rule", rule);
    }
    group
}

/// Restarts our agent with these options, and waits until it has taken the switch over.
fn restart(host: &Host, options: &Ini) {
    host.replace_agent(Signal::SIGKILL, Agent::Ovs, options);
    host.wait_log(AGENT, "the first sync is complete");
    host.wait_log(AGENT, "pass 1:");
}

/// What `read` gives, once it has been the same for a second.
fn settled<T: PartialEq>(read: impl Fn() -> T) -> T {
    neutron_lab::settled(Duration::from_secs(1), read)
}
