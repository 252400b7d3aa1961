//! A guest on a Neutron port, plugged as Nova would plug it.

use std::ops::Deref;

use serde_json::Value;

use super::{Host, id};
use crate::guest::Guest;
use crate::node::Node;

/// A [`Guest`], to which it dereferences, with a port's MAC address.
pub struct Vm {
    guest: Guest,
    port: Value,
    addresses: Vec<String>,
    ovs_port: String,
    host: Node,
}

impl Vm {
    /// Makes the guest of an existing port on `host`, with no address configured. If the binding
    /// asks for a hybrid plug, a Linux bridge is put between the guest and the switch.
    #[track_caller]
    pub fn new(host: &Host, port: Value) -> Self {
        let mac = port["mac_address"].as_str().expect("a port with a MAC address");
        let guest = Guest::new(host, &format!("tap{}", &id(&port)[..11]), mac);
        let mut addresses = Vec::new();
        for fixed in port["fixed_ips"].as_array().into_iter().flatten() {
            let ip = fixed["ip_address"].as_str().expect("an address");
            // The id prints with its quotes.
            let query = format!("select cidr from subnets where id = {}", fixed["subnet_id"]);
            let cidr = host.cloud().sql(&query);
            addresses.push(format!("{ip}/{}", cidr.split_once('/').expect("a subnet").1));
            guest.expect_address(ip.parse().expect("an address"));
        }
        let is_hybrid = port["binding:vif_details"]["ovs_hybrid_plug"] == true;
        let ovs_port = if is_hybrid { guest.behind_linux_bridge() } else { guest.tap().to_owned() };
        Self { guest, port, addresses, ovs_port, host: Node::clone(host) }
    }

    /// Gives the guest its port's fixed addresses.
    pub fn configure_addresses(&self) {
        for address in &self.addresses {
            self.add_address(address);
        }
    }

    /// The port's id.
    pub fn id(&self) -> &str {
        id(&self.port)
    }

    /// The port as the API showed it when the guest was made.
    pub fn port(&self) -> &Value {
        &self.port
    }

    /// The name of its port on the switch.
    pub fn ovs_port(&self) -> &str {
        &self.ovs_port
    }

    /// The `ovs-vsctl` commands that plug it into `bridge`, for use in a larger transaction.
    pub fn plug_commands(&self, bridge: &str) -> String {
        plug_commands(bridge, &self.ovs_port, &self.port)
    }

    /// Plugs it into `br-int` with no tag, as os-vif does by default.
    #[track_caller]
    pub fn plug(&self) {
        self.vsctl(&self.plug_commands("br-int"));
    }

    /// Plugs it into `br-int` on the dead VLAN, as os-vif does with `isolate_vif`.
    #[track_caller]
    pub fn plug_isolated(&self) {
        let dead = isolate_commands(&self.ovs_port);
        self.vsctl(&format!("{} {dead}", self.plug_commands("br-int")));
    }

    /// Takes it off the switch.
    #[track_caller]
    pub fn unplug(&self) {
        self.vsctl(&format!("del-port {}", self.ovs_port));
    }

    #[track_caller]
    fn vsctl(&self, commands: &str) {
        self.host.sh(&format!("ovs-vsctl --timeout=60 {commands}"));
    }
}

pub(super) fn plug_commands(bridge: &str, name: &str, port: &Value) -> String {
    let (id, mac) = (id(port), &port["mac_address"]);
    let mac = mac.as_str().expect("a port with a MAC address");
    format!(
        "-- add-port {bridge} {name} -- set Interface {name} external_ids:iface-id={id} \
         external_ids:attached-mac={mac} external_ids:iface-status=active"
    )
}

pub(super) fn isolate_commands(name: &str) -> String {
    format!("-- set Port {name} tag=4095 vlan_mode=trunk trunks=4095")
}

impl Deref for Vm {
    type Target = Guest;

    fn deref(&self) -> &Guest {
        &self.guest
    }
}
