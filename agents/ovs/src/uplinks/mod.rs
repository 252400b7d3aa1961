//! The ways out of this host: each physical bridge's uplink, and the underlay that carries tunnels.
//!
//! The agent makes neither, so it can only tell when one fails. Losing a way out that is in use
//! makes the agent unready. A network that is too large for one is only named, since its small
//! packets still pass, and since one tenant's MTU must not condemn a host.

mod carrier;
mod endpoint;
pub(crate) mod record;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use agent_runtime::admin::{Gauge, Metrics, Status};
use net_support::Gather;
use neutron_types::{NetworkId, TunnelType};
use ovs_lib::ovsdb::Replica;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tracing::{info, warn};

use self::carrier::{Carrier, Survey};
pub(crate) use self::endpoint::{Endpoint, EndpointWatch};
use crate::config::{BridgeId, Layout, Role};
use crate::host::Path;

/// The key of a heartbeat's `configurations` that holds the [`LinkFaults`], while there are any.
const FAULTS_KEY: &str = "link_faults";
/// The server has 4,095 characters for all of an agent's `configurations`.
const MAX_REPORTED_CAUSE: usize = 100;
const MAX_REPORTED_UPLINKS: usize = 8;

/// A segment that has ports on this host.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Carried {
    pub(crate) network: NetworkId,
    pub(crate) path: Path,
    pub(crate) mtu: Option<u32>,
}

/// The state of every way out, at one moment.
#[derive(Debug, Default)]
pub(crate) struct Uplinks {
    physical: BTreeMap<BridgeId, Physical>,
    underlay: Option<Carrier>,
    misfits: Vec<Misfit>,
}

#[derive(Debug)]
struct Physical {
    bridge: String,
    network: String,
    is_in_use: bool,
    carrier: Carrier,
}

/// A network whose largest packets cannot leave the host.
#[derive(Debug)]
struct Misfit {
    network: NetworkId,
    excess: u32,
    cause: String,
}

/// The ways out that a host has lost, as it tells the server so that `explain` sees them from afar.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct LinkFaults {
    pub(crate) underlay: Option<String>,
    /// By physical network.
    pub(crate) uplinks: BTreeMap<String, String>,
}

/// The faults that the log has been told of.
#[derive(Debug, Default)]
pub(crate) struct FaultLog {
    logged: BTreeSet<String>,
}

#[derive(Debug, Clone)]
pub(crate) struct Gauges {
    uplink_lost: Gauge,
    underlay_lost: Gauge,
    oversized: Gauge,
    shortfall: Gauge,
}

impl Uplinks {
    pub(crate) fn of(
        layout: &Layout,
        replica: &Replica,
        endpoint: &Endpoint,
        segments: &[Carried],
    ) -> Self {
        let survey = Survey { replica, integration: layout.integration_bridge() };
        let mut uplinks = Self::default();
        for (id, bridge) in layout.bridges.iter() {
            let Role::Physical(network) = &bridge.role else { continue };
            let physical = Physical {
                bridge: bridge.name.clone(),
                network: network.clone(),
                is_in_use: segments.iter().any(|segment| segment.path.bridge() == Some(id)),
                carrier: survey.bridge(&bridge.name),
            };
            uplinks.physical.insert(id, physical);
        }
        let local_ip = layout.overlay.as_ref().map(|overlay| overlay.local_ip);
        uplinks.underlay = local_ip.map(|address| survey.underlay(address, endpoint));
        uplinks.misfits = segments.iter().filter_map(|it| uplinks.misfit(it, local_ip)).collect();
        uplinks
    }

    /// Why nothing can leave or enter the host by this path.
    pub(crate) fn obstacle(&self, path: Path) -> Option<String> {
        let carrier = self.carrier(path)?;
        carrier.loss().or_else(|| carrier.dead_end.clone())
    }

    /// Why a network's largest packets cannot leave the host.
    pub(crate) fn misfit_of(&self, network: NetworkId) -> Option<&str> {
        self.misfits.iter().find(|it| it.network == network).map(|it| it.cause.as_str())
    }

    /// Adds the checks `uplinks` and `underlay`, each only if the host has such a thing.
    pub(crate) fn status(&self, mut status: Status) -> Status {
        if !self.physical.is_empty() {
            let lost: Vec<_> = self.physical.values().filter_map(Physical::loss).collect();
            let summary = || Vec::from_iter(self.physical.values().map(Physical::summary));
            let outcome =
                if lost.is_empty() { Ok(summary().join("; ")) } else { Err(lost.join("; ")) };
            status = status.check("uplinks", outcome);
        }
        if let Some(carrier) = &self.underlay {
            let outcome = carrier.loss_with_advice().map_or(Ok(carrier.summary()), Err);
            status = status.check("underlay", outcome);
        }
        let in_use = self.physical.values().filter(|it| it.is_in_use);
        let bridges = in_use.map(|it| (format!("bridge {}", it.bridge), &it.carrier));
        let carriers = bridges.chain(self.underlay.iter().map(|it| ("underlay".to_owned(), it)));
        let misfits =
            self.misfits.iter().map(|it| (format!("network {}", it.network), it.cause.clone()));
        status.failing(carriers.filter_map(|(what, it)| Some((what, it.flaw()?)))).failing(misfits)
    }

    pub(crate) fn faults(&self) -> LinkFaults {
        let brief = |cause: String| cause.chars().take(MAX_REPORTED_CAUSE).collect::<String>();
        let in_use = self.physical.iter().filter(|(_, it)| it.is_in_use);
        let uplinks = in_use.filter_map(|(&id, it)| {
            Some((it.network.clone(), brief(self.obstacle(Path::Provider(id, None))?)))
        });
        LinkFaults {
            underlay: self.underlay.as_ref().and_then(Carrier::loss).map(brief),
            uplinks: uplinks.take(MAX_REPORTED_UPLINKS).gather(),
        }
    }

    pub(crate) fn measure(&self, gauges: &Gauges) {
        for physical in self.physical.values() {
            gauges.uplink_lost.set(&physical.bridge, physical.loss().is_some().into());
        }
        if let Some(carrier) = &self.underlay {
            gauges.underlay_lost.set("", carrier.loss().is_some().into());
        }
        gauges.oversized.set("", self.misfits.len());
        let shortfall = self.misfits.iter().map(|misfit| misfit.excess as usize).max();
        gauges.shortfall.set("", shortfall.unwrap_or_default());
    }

    fn carrier(&self, path: Path) -> Option<&Carrier> {
        match path {
            Path::Local => None,
            Path::Provider(bridge, _) => self.physical.get(&bridge).map(|it| &it.carrier),
            Path::Tunnel(..) => self.underlay.as_ref(),
        }
    }

    fn misfit(&self, segment: &Carried, local_ip: Option<IpAddr>) -> Option<Misfit> {
        let (mtu, (limit, device)) = (segment.mtu?, self.carrier(segment.path)?.mtu.as_ref()?);
        let (needed, headers) = match segment.path {
            Path::Tunnel(_, kind, _) => {
                let headers = encapsulation(kind, local_ip?);
                (mtu.saturating_add(headers), format!(" with {headers} bytes of {kind} headers"))
            }
            _ => (mtu, String::new()),
        };
        let excess = needed.checked_sub(*limit).filter(|&excess| excess > 0)?;
        let cause = format!(
            "its MTU of {mtu}{headers} is {excess} bytes too large for {device}, whose MTU is {limit}"
        );
        Some(Misfit { network: segment.network, excess, cause })
    }
}

impl Physical {
    /// Many hosts map a bridge that they have no cable for, and never use.
    fn loss(&self) -> Option<String> {
        let cause = self.carrier.loss_with_advice().filter(|_| self.is_in_use)?;
        Some(format!("physical network {} is cut off: {cause}", self.network))
    }

    fn summary(&self) -> String {
        match self.carrier.loss() {
            Some(cause) => format!("{cause}, but no network uses it"),
            None => format!("{}: {}", self.bridge, self.carrier.summary()),
        }
    }
}

impl LinkFaults {
    /// What an agent has reported. Upstream's never reports any.
    pub(crate) fn reported_in(configurations: &Value) -> Self {
        Self::deserialize(&configurations[FAULTS_KEY]).unwrap_or_default()
    }

    /// What to add to a heartbeat. A healthy host's stays the same as upstream's.
    pub(crate) fn to_alarms(&self) -> Map<String, Value> {
        Map::from_iter((*self != Self::default()).then(|| (FAULTS_KEY.into(), json!(self))))
    }
}

impl FaultLog {
    /// Logs each fault once as it begins, and once as it ends.
    pub(crate) fn log_changes(&mut self, faults: LinkFaults) {
        let causes: BTreeSet<_> = faults.uplinks.into_values().chain(faults.underlay).gather();
        causes.difference(&self.logged).for_each(|it| warn!("traffic cannot leave the host: {it}"));
        self.logged.difference(&causes).for_each(|it| info!("no longer so: {it}"));
        self.logged = causes;
    }
}

impl Gauges {
    pub(crate) fn new(metrics: &mut Metrics) -> Self {
        let mut gauge = |name, help, label| metrics.gauge(name, help, label);
        Self {
            uplink_lost: gauge(
                "uplink_lost",
                "Whether a physical bridge that is in use has lost its uplink",
                "bridge",
            ),
            underlay_lost: gauge("underlay_lost", "Whether tunnels cannot leave the host", ""),
            oversized: gauge(
                "oversized_networks",
                "The networks whose MTU is too large for the underlay or their uplink",
                "",
            ),
            shortfall: gauge("mtu_shortfall_bytes", "The most by which any of them is", ""),
        }
    }
}

/// What a tunnel adds to an IP packet: the inner Ethernet header, its own, and the outer IP header.
fn encapsulation(kind: TunnelType, local_ip: IpAddr) -> u32 {
    const ETHERNET: u32 = 14;
    // GRE has a key. VXLAN and Geneve, which has no options here, also have UDP.
    let own = if kind == TunnelType::Gre { 8 } else { 16 };
    ETHERNET + own + if local_ip.is_ipv4() { 20 } else { 40 }
}
