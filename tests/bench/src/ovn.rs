//! The same cloud with ML2/OVN in place of the agents, which is what an operator would pick instead.

use neutron_lab::{Cloud, Controller, Datapath, Host, Ini, Node, eventually};

use crate::report::{Setup, progress};

/// What does an agent's work on a host.
pub(crate) const AGENT: &str = "ovn-controller";
/// What stands between the API and that. OVN's driver runs in Neutron's own processes.
pub(crate) const SERVERS: [&str; 5] = [Controller::API, Controller::RPC, "nb", "sb", NORTHD];
pub(crate) const OVERLAY: &str = "geneve";

const NORTHD: &str = "ovn-northd";
const NORTHBOUND_PORT: u16 = 6641;
const SOUTHBOUND_PORT: u16 = 6642;

/// Neutron's options that choose OVN, as section, name and value.
const SERVER_OPTIONS: [(&str, &str, &str); 4] = [
    ("DEFAULT", "service_plugins", "ovn-router"),
    ("ml2", "mechanism_drivers", "ovn"),
    ("ml2", "tenant_network_types", OVERLAY),
    ("ml2", "extension_drivers", "port_security"),
];

/// Starts a controller and a host, and waits until Neutron knows the host's chassis.
pub(crate) fn boot() -> Host {
    progress("  starting a controller and a host");
    let databases = Ini::new().set("ovn", "ovn_nb_connection", remote(NORTHBOUND_PORT)).set(
        "ovn",
        "ovn_sb_connection",
        remote(SOUTHBOUND_PORT),
    );
    let set = |options: Ini, (section, name, value)| options.set(section, name, value);
    let server = SERVER_OPTIONS.into_iter().fold(databases, set);
    let host = Cloud::private_after(&server, start_central).host();

    let name = host.name();
    let identity = [
        format!("system-id={name}"),
        format!("hostname={name}"),
        format!("ovn-remote={}", remote(SOUTHBOUND_PORT)),
        format!("ovn-encap-ip={}", host.local_ip()),
    ];
    for id in identity.into_iter().chain(host_settings()) {
        host.vsctl(&format!("set Open_vSwitch . external_ids:{id}"));
    }
    host.sh("mkdir /run/ovn");
    host.start(AGENT, "ovn-controller unix:/run/openvswitch/db.sock");
    eventually("a chassis", || {
        assert!(host.is_running(AGENT), "{AGENT} ended: {}", host.log(AGENT));
        host.cloud().get(&format!("agents?host={name}")).get(0).is_some()
    });
    host
}

/// The version that runs on `host`, and every setting that is neither an address nor a default.
pub(crate) fn setup(host: &Host) -> Setup {
    let banner = host.sh("ovn-controller --version");
    let version = banner.split_whitespace().nth(1).expect("a version").to_owned();
    let server = SERVER_OPTIONS.map(|(section, name, value)| format!("[{section}] {name}={value}"));
    let chassis = host_settings().map(|id| format!("external_ids:{id}"));
    Setup { version, settings: server.into_iter().chain(chassis).collect() }
}

fn host_settings() -> [String; 2] {
    [
        format!("ovn-encap-type={OVERLAY}"),
        format!("ovn-bridge-datapath-type={}", Datapath::current()),
    ]
}

/// Starts two standalone databases, and `ovn-northd` between them.
fn start_central(node: &Node) {
    node.sh("mkdir /run/ovn");
    for (name, port) in [("nb", NORTHBOUND_PORT), ("sb", SOUTHBOUND_PORT)] {
        // In memory, as Neutron's own database is.
        let file = format!("/run/ovn/{name}.db");
        node.sh(&format!("ovsdb-tool create {file} /usr/share/ovn/ovn-{name}.ovsschema"));
        node.start(name, &format!("ovsdb-server {file} --remote=ptcp:{port}:{}", Controller::IP));
    }
    let [north, south] = [NORTHBOUND_PORT, SOUTHBOUND_PORT].map(remote);
    node.start(NORTHD, &format!("ovn-northd --ovnnb-db={north} --ovnsb-db={south}"));
}

fn remote(port: u16) -> String {
    format!("tcp:{}:{port}", Controller::IP)
}
