//! What a network should have.

use std::sync::Arc;

use neutron_types::NetworkId;

use super::Host;
use crate::dnsmasq::DnsmasqPlan;
use crate::host::{Device, FoundDevices, NamespaceSpec};
use crate::metadata::Proxy;
use crate::scope::{Omission, ServerScope};
use crate::{Error, Network, Settings};

pub(crate) struct NetworkPlan {
    pub(super) network: NetworkId,
    pub(crate) spec: NamespaceSpec,
    /// The devices of others, such as an operator's probe, that may stay in the namespace.
    pub(super) foreign_devices: Vec<String>,
    /// Whether any other device may stay too, since the network may be out of date.
    pub(crate) keeps_strangers: bool,
    pub(crate) servers: Vec<DnsmasqPlan>,
    pub(crate) proxy: Option<Proxy>,
    /// A copy of a network with several servers, to plan again if only some get their device.
    divisible: Option<Network>,
}

impl NetworkPlan {
    pub(crate) fn new(
        settings: &Arc<Settings>,
        has_ipv6: bool,
        network: &Network,
        omissions: &mut Vec<Omission>,
    ) -> Result<Self, Error> {
        let scopes = ServerScope::all(network)?;
        let spec = NamespaceSpec::new(&scopes, settings, has_ipv6);
        let proxy = Proxy::wanted(&scopes, &spec, &settings.metadata, omissions);
        let servers = (scopes.iter().zip(&spec.devices).enumerate())
            .map(|(nth, (scope, device))| {
                DnsmasqPlan::plan(scope, device, nth == 0, settings, omissions)
            })
            .collect::<Result<_, _>>()?;
        let foreign_devices = NamespaceSpec::foreign_devices(network, settings);
        let divisible = (network.servers.len() > 1).then(|| network.clone());
        Ok(Self {
            network: network.id,
            spec,
            foreign_devices,
            keeps_strangers: false,
            servers,
            proxy,
            divisible,
        })
    }

    /// Whether a device may stay in the namespace.
    pub(crate) fn keeps(&self, name: &str) -> bool {
        self.keeps_strangers
            || self
                .spec
                .devices
                .iter()
                .map(|it| &it.name)
                .chain(&self.foreign_devices)
                .any(|it| it == name)
    }

    /// The plan for only the servers whose device exists, if there are any. The plan is made again,
    /// because one of those servers may have to answer DNS in place of a missing first server.
    pub(super) fn within(self, host: &Host, found: &FoundDevices) -> Result<Option<Self>, Error> {
        let present = |device: &&Device| found.names().any(|name| name == device.name);
        let ports = Vec::from_iter(self.spec.devices.iter().filter(present).map(|it| it.port));
        if ports.is_empty() {
            return Ok(None);
        }
        let Some(mut network) = self.divisible else { return Ok(Some(self)) };
        network.servers.retain(|server| ports.contains(&server.port));
        Self::new(&host.settings, host.has_ipv6, &network, &mut Vec::new()).map(Some)
    }
}
