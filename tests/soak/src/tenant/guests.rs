//! Guests' ports, and their lives under Nova.

use neutron_lab::{Instance, id};
use serde_json::{Value, json};

use super::{Tenant, fixed_ips};
use crate::model::{Attachment, Guest, GuestId, Operation};
use crate::traffic::{Listener, Mac};

/// What a guest has in the cloud.
pub(super) struct Port<'a> {
    pub(super) id: String,
    /// It comes before the instance, so that it stops sending before its device goes.
    listener: Option<Listener>,
    /// A subport has none of its own.
    pub(super) instance: Option<Instance<'a>>,
    trunk: Option<String>,
}

impl<'a> Tenant<'a> {
    pub(super) fn add_guest(&mut self, guest_id: GuestId, guest: &Guest) {
        let (cloud, host) = (&self.site.cloud, &self.site[guest.host]);
        let mut fields = self.security(guest.groups.as_ref());
        fields["network_id"] = json!(self.networks[&guest.network].id);
        fields["mac_address"] = json!(Mac::of(guest.network, guest_id).text());
        fields["fixed_ips"] = fixed_ips(guest.ip);
        if guest.parent().is_none() {
            (fields["device_owner"], fields["device_id"]) = ("compute:nova".into(), "vm".into());
        }
        let id = id(&cloud.create("port", fields)).to_owned();
        self.site.journal.note(format_args!("    {guest_id:?} is {id}"));

        let mut port = Port { id, listener: None, instance: None, trunk: None };
        if guest.attachment == Attachment::TrunkParent {
            let trunk = cloud.create("trunk", json!({"port_id": port.id}));
            port.trunk = Some(neutron_lab::id(&trunk).into());
        }
        if let Some(parent) = guest.parent() {
            let subport = json!({
                "port_id": port.id, "segmentation_type": "vlan", "segmentation_id": tag(guest_id),
            });
            self.edit_trunk(parent, "add_subports", subport);
        } else {
            host.wait_database();
            port.instance.insert(self.site.nova.instance(&port.id)).spawn_on(host);
        }
        self.ports.insert(guest_id, port);
        self.listen(guest_id);
    }

    /// `guest` is what the model had.
    pub(super) fn remove_guest(&mut self, id: GuestId, guest: &Guest, unplug_first: bool) {
        let cloud = &self.site.cloud;
        let Port { id, listener, instance, trunk } = self.ports.remove(&id).expect("a known guest");
        drop(listener);
        if let Some(parent) = guest.parent() {
            self.edit_trunk(parent, "remove_subports", json!({"port_id": id}));
        }
        let Some(mut instance) = instance else { return cloud.delete("port", &id) };
        self.site[guest.host].wait_database();
        if let Some(trunk) = trunk {
            // The server deletes no trunk that is bound, and no port that has a trunk.
            instance.detach();
            cloud.delete("trunk", &trunk);
            cloud.delete("port", &id);
        } else if unplug_first {
            instance.destroy();
            cloud.delete("port", &id);
        } else {
            cloud.delete("port", &id);
            instance.destroy();
        }
    }

    /// `guest` is what the model had.
    pub(super) fn operate(&mut self, id: GuestId, guest: &Guest, operation: Operation) {
        let from = &self.site[guest.host];
        let to = &self.site[operation.target().unwrap_or(guest.host)];
        from.wait_database();
        to.wait_database();
        // Unless the migration is aborted, the guest gets a new device.
        let mut members = [self.model.subports(id), vec![id]].concat();
        members.retain(|_| !matches!(operation, Operation::AbortMigration(_)));
        members.iter().for_each(|&member| self.port(member).listener = None);

        let instance = self.port(id).instance.as_mut().expect("a guest that is no subport");
        match operation {
            Operation::HardReboot => instance.hard_reboot(),
            Operation::StopAndStart => {
                instance.stop();
                instance.hard_reboot();
            }
            Operation::Reattach => {
                instance.detach();
                instance.attach(to);
            }
            Operation::AbortMigration(_) => instance.abort_live_migration(to),
            Operation::Migrate(_) => instance.live_migrate(to),
            Operation::Resize(_) => instance.resize(to),
            Operation::Evacuate(_) => instance.evacuate(to)(),
            Operation::ShelveAndUnshelve(_) => {
                instance.shelve();
                instance.spawn_on(to);
            }
        }
        members.into_iter().for_each(|member| self.listen(member));
    }

    fn listen(&mut self, id: GuestId) {
        let guest = &self.model.guests[&id];
        let vm = self.vm(guest.parent().unwrap_or(id));
        // Its kernel would answer probes with resets and errors.
        vm.sh("ip address flush dev eth0");
        let (wire, vlan) = (vm.wire(), guest.parent().map(|_| tag(id)));
        if guest.attachment != Attachment::Plain {
            wire.keep_to_vlan(vlan.unwrap_or(0));
        }
        self.port(id).listener = Some(self.site.traffic.listen(id, guest, vlan, wire));
    }

    fn edit_trunk(&self, parent: GuestId, action: &str, subport: Value) {
        let trunk = self.ports[&parent].trunk.as_ref().expect("a trunk's parent");
        let path = format!("trunks/{trunk}/{action}");
        self.site.cloud.request("PUT", &path, Some(json!({"sub_ports": [subport]})));
    }

    fn port(&mut self, id: GuestId) -> &mut Port<'a> {
        self.ports.get_mut(&id).expect("a known guest")
    }
}

fn tag(subport: GuestId) -> u16 {
    1 + subport.0 % 4094
}
