//! What a network should have.

use std::sync::Arc;

use neutron_types::NetworkId;

use super::Host;
use crate::dnsmasq::Server;
use crate::host::{Device, Layout, Survey};
use crate::metadata::Proxy;
use crate::scope::{Omission, Scope};
use crate::{Error, Network, Settings};

pub(crate) struct Plan {
    pub(super) network: NetworkId,
    pub(crate) layout: Layout,
    /// Other devices that may stay in the namespace.
    pub(super) guests: Vec<String>,
    pub(crate) servers: Vec<Server>,
    pub(crate) proxy: Option<Proxy>,
    /// The network, if it has several servers, of which only some might get their device.
    divisible: Option<Network>,
}

impl Plan {
    pub(crate) fn new(
        settings: &Arc<Settings>,
        has_ipv6: bool,
        network: &Network,
        omissions: &mut Vec<Omission>,
    ) -> Result<Self, Error> {
        let scopes = Scope::all(network)?;
        let layout = Layout::new(&scopes, settings, has_ipv6);
        let proxy = Proxy::wanted(&scopes, &layout, &settings.metadata, omissions);
        let servers = (scopes.iter().zip(&layout.devices).enumerate())
            .map(|(nth, (scope, device))| {
                Server::plan(scope, device, nth == 0, settings, omissions)
            })
            .collect::<Result<_, _>>()?;
        let guests = Layout::guests(network, settings);
        let divisible = (network.servers.len() > 1).then(|| network.clone());
        Ok(Self { network: network.id, layout, guests, servers, proxy, divisible })
    }

    /// Whether a device may stay in the namespace.
    pub(crate) fn keeps(&self, name: &str) -> bool {
        self.layout.devices.iter().map(|it| &it.name).chain(&self.guests).any(|it| it == name)
    }

    /// The plan for just the servers whose device is there, if any is. It is made anew, because
    /// one of them may have to answer DNS in the place of a missing one.
    pub(super) fn within(self, host: &Host, survey: &Survey) -> Result<Option<Self>, Error> {
        let present = |device: &&Device| survey.names().any(|name| name == device.name);
        let ports = Vec::from_iter(self.layout.devices.iter().filter(present).map(|it| it.port));
        if ports.is_empty() {
            return Ok(None);
        }
        let Some(mut network) = self.divisible else { return Ok(Some(self)) };
        network.servers.retain(|server| ports.contains(&server.port));
        Self::new(&host.settings, host.has_ipv6, &network, &mut Vec::new()).map(Some)
    }
}
