//! The switch's side of a device.

use neutron_types::LocalVlan;
use ovs_lib::Bridge;
use ovs_lib::ovsdb::{Batch, Client, PortSpec, Replica, Vlan};

use super::spec::{Device, switch_name};
use crate::Error;

/// The integration bridge.
#[derive(Debug)]
pub(crate) struct Switch(Bridge);

fn failure(
    action: &'static str,
    device: &str,
    cause: impl Into<Box<dyn std::error::Error + Send + Sync>>,
) -> Error {
    Error::Switch { action, device: device.into(), cause: cause.into() }
}

impl Switch {
    pub(crate) fn new(client: Client, bridge: String) -> Self {
        Self(Bridge::new(client, bridge))
    }

    async fn replica(&self, name: &str) -> Result<Replica, Error> {
        self.0.client().connected().await.map_err(|cause| failure("look up", name, cause))
    }

    fn is_on_bridge(&self, replica: &Replica, name: &str) -> bool {
        let bridge = replica.port_named(name).and_then(|port| replica.bridge_of(port.id));
        bridge.is_some_and(|bridge| bridge.name == self.0.name())
    }

    /// Whether the bridge has a port for this device. The VLAN is not checked: the L2 agent sets
    /// it.
    pub(super) async fn has(&self, device: &Device) -> Result<bool, Error> {
        let name = switch_name(&device.name);
        let shows_it = |replica: &Replica| {
            let described = replica.interface_named(&name).is_some_and(|row| {
                let id = |key| row.external_ids.get(key).unwrap_or_default();
                (row.kind == "internal") != device.is_veth()
                    && id("iface-id").parse() == Ok(device.port)
                    && id("attached-mac").parse() == Ok(device.mac)
            });
            described && self.is_on_bridge(replica, &name)
        };
        // An outage of the database removes no port, so the last replica is good enough.
        Ok(shows_it(&self.0.client().replica()) || shows_it(&self.replica(&name).await?))
    }

    /// Whether the device's port is on the dead VLAN, where no guest reaches it.
    pub(crate) fn is_dead(&self, device: &Device) -> bool {
        let replica = self.0.client().replica();
        let port = replica.port_named(&switch_name(&device.name));
        port.is_some_and(|port| port.tag == Some(LocalVlan::DEAD_TAG))
    }

    /// Adds the port on the dead VLAN, where it stays until the L2 agent knows its network.
    /// On return an internal port's device exists.
    pub(super) async fn add(&self, device: &Device) -> Result<(), Error> {
        let name = switch_name(&device.name);
        let port =
            if device.is_veth() { PortSpec::system(&name) } else { PortSpec::internal(&name) };
        let port = port.vif(device.port, device.mac).vlan(Vlan::trunk_only(LocalVlan::DEAD_TAG));
        self.0.add_port(port).await.map(drop).map_err(|cause| failure("add", &name, cause))
    }

    /// Removes the device's port, if it has one, and waits until the switch has let go of it.
    pub(super) async fn remove(&self, device: &str) -> Result<(), Error> {
        let name = switch_name(device);
        let replica = self.replica(&name).await?;
        // Names repeat between namespaces: a stray `eth0` must not cost the host its uplink.
        let is_internal = replica.interface_named(&name).is_some_and(|row| row.kind == "internal");
        let ours = name.starts_with("tap") || (is_internal && self.is_on_bridge(&replica, &name));
        let Some(port) = replica.port_named(&name).filter(|_| ours).map(|port| port.id) else {
            return Ok(());
        };
        let mut batch = Batch::new();
        batch.delete_port(port);
        self.0
            .client()
            .apply(batch)
            .await
            .map(drop)
            .map_err(|cause| failure("remove", &name, cause))
    }
}
