//! What os-vif and libvirt do for one port on one host.

use serde_json::Value;

use crate::cloud::vm::{isolate_commands, plug_commands};
use crate::cloud::{Host, Vm, id};
use crate::datapath::Datapath;

pub(super) struct Vif<'a> {
    pub(super) host: &'a Host,
    port: Value,
    /// It exists once the tap does.
    pub(super) guest: Option<Vm>,
}

impl<'a> Vif<'a> {
    /// os-vif's part. Unless the binding asks for a Linux bridge or a tap, that is only a row.
    pub(super) fn plug(host: &'a Host, port: Value, is_isolated: bool) -> Self {
        let mut vif = Self { host, port, guest: None };
        let details = &vif.port["binding:vif_details"];
        let name = if details["ovs_hybrid_plug"] == true || details["ovs_create_tap"] == true {
            let guest = vif.guest.insert(Vm::new(host, vif.port.clone()));
            // It is not running yet, and must not show the switch its address.
            guest.sh("ip link set eth0 down");
            guest.ovs_port().to_owned()
        } else {
            format!("tap{}", vif.stem())
        };
        let plug = |bridge| plug_commands(bridge, &name, &vif.port);
        let commands = match vif.trunk_bridge() {
            Some(bridge) => format!(
                "--may-exist add-br {bridge} -- set Bridge {bridge} datapath_type={} {}",
                Datapath::current(),
                plug(bridge)
            ),
            None if is_isolated => format!("{} {}", plug("br-int"), isolate_commands(&name)),
            None => plug("br-int"),
        };
        // The switch complains if there is no such device.
        host.sh(&format!("ovs-vsctl --timeout=60 {commands} 2>&1"));
        vif
    }

    /// libvirt's part: it makes the tap, and the guest runs.
    pub(super) fn run(&mut self) {
        let guest = self.guest.get_or_insert_with(|| Vm::new(self.host, self.port.clone()));
        // libvirt raises the tap. The userspace datapath can lower one whose name it has just had.
        self.host.sh(&format!("ip link set {} up", guest.tap()));
        guest.sh("ip link set eth0 up");
        guest.configure_addresses();
        // A migrated guest announces itself, and a booted one soon sends something too.
        guest.wire().send(&guest.broadcast());
    }

    /// The tap goes with the guest. The switch's row stays.
    pub(super) fn power_off(&mut self) {
        if let Some(guest) = self.guest.take() {
            self.host.sh(&format!("ip link delete {0}; ip netns delete guest-{0}", guest.tap()));
        }
    }

    pub(super) fn unplug(mut self) {
        self.power_off();
        let x = self.stem();
        self.host.sh(&format!(
            "ovs-vsctl --timeout=60 --if-exists del-port tap{x} -- --if-exists del-port qvo{x}
             for device in qbr{x} qvb{x}; do
                 if [ -e /sys/class/net/$device ]; then ip link delete $device; fi
             done"
        ));
        if let Some(bridge) = self.trunk_bridge() {
            self.host.vsctl(&format!("--if-exists del-br {bridge}"));
        }
    }

    fn trunk_bridge(&self) -> Option<&str> {
        let bridge = self.port["binding:vif_details"]["bridge_name"].as_str();
        bridge.filter(|name| name.starts_with("tbr-"))
    }

    fn stem(&self) -> &str {
        &id(&self.port)[..11]
    }
}
