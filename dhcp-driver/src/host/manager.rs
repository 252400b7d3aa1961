//! Namespaces and devices for a driver that brings its own DHCP server.

use neutron_types::NetworkId;
use ovs_lib::ovsdb::Client;

use super::{NamespaceSpec, Switch, Wiring, has_ipv6};
use crate::netns::Namespace;
use crate::scope::ServerScope;
use crate::{Error, Network, Settings};

/// Gives a network the namespace, devices, addresses, routes and iptables rules that
/// [`Dnsmasq`](crate::Dnsmasq) would, and runs no daemon. Calls for one network must not overlap.
#[derive(Debug)]
pub struct DeviceManager {
    settings: Settings,
    switch: Switch,
}

impl DeviceManager {
    /// Touches nothing on the host.
    pub fn new(settings: Settings, switch: Client) -> Self {
        Self { switch: Switch::new(switch, settings.integration_bridge.clone()), settings }
    }

    /// Makes the namespace hold a device for each of [`Network::servers`], changing only what
    /// differs. Returns the namespace and the devices' names, by segmentation id.
    ///
    /// A device that is not right is replaced, which breaks the sockets that were bound to it.
    pub async fn setup(&self, network: &Network) -> Result<(Namespace, Vec<String>), Error> {
        let spec = NamespaceSpec::new(&ServerScope::all(network)?, &self.settings, has_ipv6());
        let namespace = match Namespace::open(network.id)? {
            Some(namespace) => namespace,
            None => Namespace::create(network.id).await?,
        };
        let wiring = Wiring { switch: &self.switch, namespace: Some(&namespace) };
        let found = wiring.found_devices().await?;
        let names = Vec::from_iter(spec.devices.iter().map(|device| device.name.clone()));
        let foreign_devices = NamespaceSpec::foreign_devices(network, &self.settings);
        wiring
            .unplug_stale(&found, |name| names.iter().chain(&foreign_devices).any(|it| it == name))
            .await;
        wiring.filter(&spec, &found).await?;
        for device in &spec.devices {
            if !wiring.is_plugged(device, &found).await? {
                wiring.plug(device, &namespace).await?;
            }
            wiring.configure(device, spec.mtu, self.settings.userspace_datapath).await?;
        }
        Ok((namespace, names))
    }

    /// Removes the network's devices and its namespace, if it has any. Stop its daemons first.
    pub async fn destroy(&self, network: NetworkId) -> Result<(), Error> {
        let namespace = Namespace::open(network)?;
        let wiring = Wiring { switch: &self.switch, namespace: namespace.as_ref() };
        wiring.unplug_stale(&wiring.found_devices().await?, |_| false).await;
        Namespace::delete(network)
    }
}
