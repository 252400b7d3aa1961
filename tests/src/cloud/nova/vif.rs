//! What os-vif and libvirt do for one port on one host.

use serde_json::Value;

use crate::cloud::vm::plug_commands;
use crate::cloud::{Host, Vm, id};

pub(super) struct Vif<'a> {
    pub(super) host: &'a Host,
    port: Value,
    /// It exists once the tap does.
    pub(super) guest: Option<Vm>,
}

impl<'a> Vif<'a> {
    /// os-vif's part. Unless the binding asks for a Linux bridge or a tap, that is only a row.
    pub(super) fn plug(host: &'a Host, port: Value) -> Self {
        let mut vif = Self { host, port, guest: None };
        let details = &vif.port["binding:vif_details"];
        if details["ovs_hybrid_plug"] == true || details["ovs_create_tap"] == true {
            let guest = vif.guest.insert(Vm::new(host, vif.port.clone()));
            // It is not running yet, and must not show the switch its address.
            guest.sh("ip link set eth0 down");
            guest.plug();
        } else {
            // The switch complains that there is no such device.
            let commands = plug_commands("br-int", &format!("tap{}", vif.stem()), &vif.port);
            host.sh(&format!("ovs-vsctl --timeout=60 {commands} 2>&1"));
        }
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
    }

    fn stem(&self) -> &str {
        &id(&self.port)[..11]
    }
}
