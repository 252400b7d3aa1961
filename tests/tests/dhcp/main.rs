//! The DHCP agent in a real cloud.

mod drivers;
mod events;
mod failures;
mod outages;
mod restarts;
mod scheduling;
mod upstream;

use std::fs;

use neutron_lab::{Agent, Cloud, Host, Ini, Network, eventually, id};
use serde_json::{Value, json};

const AGENT: &str = "dhcp-agent";

/// Short waits, so that retries and heartbeats can be seen.
fn options() -> Ini {
    Ini::new().set("DEFAULT", "debug", true).set("DEFAULT", "resync_interval", 2).set(
        "agent",
        "report_interval",
        2,
    )
}

/// A host with our DHCP agent and no OVS agent, so its DHCP ports carry no traffic.
fn unwired_host(cloud: &Cloud, options: &Ini) -> Host {
    let host = bare_host(cloud);
    start(&host, options);
    host
}

fn bare_host(cloud: &Cloud) -> Host {
    let host = cloud.host();
    host.add_bridge("br-int");
    host
}

/// Starts the agent, and waits until it has worked through its first sync.
fn start(host: &Host, options: &Ini) {
    host.start_agent(Agent::Dhcp, options);
    host.wait_log(AGENT, "in sync:");
}

fn dhcp_network(cloud: &Cloud, cidr: &str) -> Network {
    cloud.network_with("vxlan", cidr, json!({}), json!({"enable_dhcp": true}))
}

/// A new network, once `host` serves it.
fn served_network(host: &Host, cidr: &str) -> Network {
    let network = dhcp_network(host.cloud(), cidr);
    host.serve_dhcp(&network);
    wait_dnsmasq(host, &network.id);
    network
}

/// One of dnsmasq's files, or nothing. `server` is the name of its directory.
fn file(host: &Host, server: &str, name: &str) -> String {
    fs::read_to_string(host.state_path().join("dhcp").join(server).join(name)).unwrap_or_default()
}

/// Leaves the next agent with no saved state.
fn remove_saved_state(host: &Host) {
    // A killed agent may not have saved yet.
    let _ = fs::remove_file(host.state_path().join("dhcp-agent.state"));
}

/// The pid and arguments of each `program` whose arguments mention `text`.
fn processes(host: &Host, program: &str, text: &str) -> Vec<String> {
    let listed = host.sh(&format!("pgrep -ax {program} || true"));
    listed.lines().filter(|line| line.contains(text)).map(str::to_owned).collect()
}

/// The server's pid and arguments, once exactly one process runs for it.
fn dnsmasq(host: &Host, server: &str) -> Option<String> {
    let [process] = processes(host, "dnsmasq", &format!("{server}/pid")).try_into().ok()?;
    let process: String = process;
    (process.split(' ').next() == Some(file(host, server, "pid").trim())).then_some(process)
}

#[track_caller]
fn wait_dnsmasq(host: &Host, server: &str) -> String {
    eventually("dnsmasq to run", || dnsmasq(host, server))
}

/// Waits until the host has no process, namespace, directory or switch port for the network.
#[track_caller]
fn wait_removed(host: &Host, network: &Network, device: &str) {
    assert!(device.starts_with("tap"), "{device:?} is not a DHCP device");
    let state = host.state_path();
    let list = format!(
        "pgrep -a 'dnsmasq|haproxy' || true; ip netns; find {}; ovs-vsctl list-ports br-int",
        state.display()
    );
    eventually("the network to leave the host", || {
        // `find` fails if a directory goes while it is being read.
        let listing = host.output(&list);
        let left = String::from_utf8_lossy(&listing.stdout);
        listing.status.success() && !left.contains(&network.id) && !left.contains(device)
    });
}

/// The network's DHCP ports, as `id device_id`.
fn dhcp_ports(cloud: &Cloud, network: &Network) -> Vec<String> {
    let rows = cloud.sql(&format!(
        "select concat(id, ' ', device_id) from ports
         where network_id = '{}' and device_owner = 'network:dhcp' order by id",
        network.id
    ));
    rows.lines().map(str::to_owned).collect()
}

/// Whether the server still waits for a DHCP agent to report the port.
fn is_blocked(cloud: &Cloud, port: &Value) -> bool {
    let blocks = cloud.sql(&format!(
        "select count(*) from provisioningblocks join ports using (standard_attr_id)
         where entity = 'DHCP' and id = '{}'",
        id(port)
    ));
    blocks != "0"
}

fn mac(port: &Value) -> &str {
    port["mac_address"].as_str().unwrap()
}

/// Waits for the port's ready report, and checks that it was served by then.
#[track_caller]
fn wait_ready(host: &Host, server: &str, port: &Value) {
    eventually("the port's ready report", || !is_blocked(host.cloud(), port));
    assert!(file(host, server, "host").contains(mac(port)), "reported, but not served");
}

fn at(ip: &str) -> Value {
    json!({"fixed_ips": [{"ip_address": ip}]})
}
