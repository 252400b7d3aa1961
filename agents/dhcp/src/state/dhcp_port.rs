//! Which DHCP ports this host should have on a network, and how to get them.

use dhcp_driver::{Port, Segment, Subnet};
use neutron_types::{NetworkId, SegmentationId, SubnetId};
use uuid::Uuid;

use super::cache::{Cache, is_in};
use crate::neutron::{NetworkInfo, PortRequest, WantedAddress};

/// The device id of a DHCP port that waits for an agent.
const RESERVED: &str = "reserved_dhcp_port";
/// The suffix of the device id of a duplicate port, which waits to be released.
const SPARE: &str = "-spare";

/// Makes this host's device ids. The server computes the same ones.
#[derive(Debug, Clone, Copy)]
pub(crate) struct HostIdentity(Uuid);

impl HostIdentity {
    pub(crate) fn new(host: &str) -> Self {
        let short = host.split('.').next().unwrap_or(host);
        Self(Uuid::new_v5(&Uuid::NAMESPACE_DNS, short.as_bytes()))
    }

    pub(crate) fn device_id(self, network: NetworkId, segment: Option<SegmentationId>) -> String {
        match segment {
            None | Some(SegmentationId(0)) => format!("dhcp{}-{network}", self.0),
            Some(segment) => format!("dhcp{}-{network}-{segment}", self.0),
        }
    }

    /// The device ids of this host's DHCP ports among `cache`.
    pub(super) fn owned(self, network: NetworkId, cache: &Cache) -> impl Iterator<Item = String> {
        let stem = self.device_id(network, None);
        let ours = move |port: &&Port| port.is_dhcp() && port.device_id.starts_with(&stem);
        cache.ports().filter(ours).map(|port| port.device_id.clone())
    }
}

/// A DHCP port that this host should have. Each has one DHCP server behind it.
#[derive(Debug)]
pub(super) struct DhcpPortSpec {
    pub(super) device_id: String,
    pub(super) segment: Option<Segment>,
    /// The server updates only the port with the plain device id, not a segment's.
    updatable: bool,
    subnets: Vec<Subnet>,
}

/// One request that brings a DHCP port closer to its spec.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct PortChange {
    pub(crate) device_id: String,
    /// Set if the present port must be deleted first. It recreates that port should `request` fail.
    pub(crate) undo: Option<PortRequest>,
    pub(crate) request: PortRequest,
}

impl PortChange {
    pub(super) fn is_renaming(&self) -> bool {
        matches!(self.request, PortRequest::Rename { .. })
    }

    /// Whether `port` has an address in every subnet that was asked for.
    pub(super) fn is_met_by(&self, port: &Port) -> bool {
        match &self.request {
            PortRequest::Create { addresses, .. } | PortRequest::Readdress { addresses, .. } => {
                addresses.iter().all(|&(subnet, _)| is_in(port, subnet))
            }
            PortRequest::Rename { .. } => true,
        }
    }

    pub(crate) fn verb(&self) -> &'static str {
        match self.request {
            PortRequest::Create { .. } if self.undo.is_some() => "replaced",
            PortRequest::Create { .. } => "created",
            PortRequest::Rename { .. } if self.device_id.ends_with(SPARE) => "set aside a copy of",
            PortRequest::Rename { .. } => "claimed",
            PortRequest::Readdress { .. } => "updated",
        }
    }
}

/// One spec for the network, or for each local segment, that has a subnet with DHCP.
pub(super) fn port_specs(
    info: &NetworkInfo,
    identity: HostIdentity,
    cache: &Cache,
) -> Vec<DhcpPortSpec> {
    let network = &info.network;
    let mut all: Vec<DhcpPortSpec> = Vec::new();
    for subnet in network.subnets.iter().filter(|s| s.enable_dhcp && info.admin_state_up) {
        let segment = info.segments.iter().find(|s| Some(s.id) == subnet.segment_id).copied();
        match all.iter_mut().find(|spec| spec.segment == segment) {
            Some(spec) => spec.subnets.push(subnet.clone()),
            None => {
                let key = segment.and_then(|segment| segment.segmentation_id);
                let device_id = identity.device_id(network.id, key);
                let updatable = device_id == identity.device_id(network.id, None);
                let subnets = vec![subnet.clone()];
                all.push(DhcpPortSpec { device_id, segment, updatable, subnets });
            }
        }
    }

    // Two segments with one segmentation id would share a port, a directory and a local VLAN. The
    // one that has the port keeps it, in whatever order the server lists their subnets.
    let mut specs: Vec<DhcpPortSpec> = Vec::new();
    for spec in all {
        let has_port = || spec.port(cache).is_some_and(|port| spec.covered(port).next().is_some());
        match specs.iter_mut().find(|twin| twin.device_id == spec.device_id) {
            Some(twin) if has_port() => *twin = spec,
            Some(_) => {}
            None => specs.push(spec),
        }
    }
    specs
}

impl DhcpPortSpec {
    /// The port that has this spec's device id. A creation that timed out can leave two such ports,
    /// and the choice between them must be stable.
    pub(super) fn port<'a>(&self, cache: &'a Cache) -> Option<&'a Port> {
        let ours = cache.ports().filter(|port| port.device_id == self.device_id);
        ours.min_by_key(|port| (!port.is_dhcp(), port.id))
    }

    /// The spec's subnets in which `port` has an address.
    pub(super) fn covered(&self, port: &Port) -> impl Iterator<Item = SubnetId> {
        self.subnets.iter().map(|subnet| subnet.id).filter(|&id| is_in(port, id))
    }

    /// The next step, if the port is not right yet. `tried` has the steps taken since the
    /// last fetch: a reserved port that was refused has gone to another agent.
    pub(super) fn next_change(
        &self,
        cache: &Cache,
        project_id: &str,
        tried: &[PortChange],
    ) -> Option<PortChange> {
        let device_id = || self.device_id.clone();
        let change = |undo, request| PortChange { device_id: device_id(), undo, request };
        let create = |addresses, mac| PortRequest::Create {
            device_id: device_id(),
            project_id: project_id.to_owned(),
            addresses,
            mac,
        };

        let Some(port) = self.port(cache) else {
            let mut reserved: Vec<&Port> = cache.ports().filter(|p| self.can_claim(p)).collect();
            reserved.sort_by_key(|port| !port.is_dhcp());
            let claim = |port: &Port| PortRequest::Rename { port: port.id, device_id: device_id() };
            let mut claims = reserved.into_iter().map(|port| change(None, claim(port)));
            let claim = claims.find(|claim| !tried.contains(claim));
            return Some(claim.unwrap_or_else(|| change(None, create(self.addresses(None), None))));
        };

        let lacking = self.covered(port).count() < self.subnets.len();
        let addresses = self.addresses(Some(port));
        if !self.updatable {
            let held = addresses.iter().copied().filter(|&(subnet, _)| is_in(port, subnet));
            // Guests have its MAC address in their neighbour caches.
            let mac = Some(port.mac_address);
            let replace = change(Some(create(held.collect(), mac)), create(addresses, mac));
            // A release takes any duplicates too, and the server binds the port that it creates.
            let is_flawed = cache.is_unbound(port.id) || self.spares(cache, port).next().is_some();
            return (lacking || is_flawed && !tried.contains(&replace)).then_some(replace);
        }
        let surplus = port.fixed_ips.iter().any(|ip| !self.has_subnet(ip.subnet_id));
        let readdress = change(None, PortRequest::Readdress { port: port.id, addresses });
        // A server that died while creating the port has not bound it, and binds it on any update.
        // Binding, and dropping a surplus address, each get one attempt for each fetch.
        if lacking || (surplus || cache.is_unbound(port.id)) && !tried.contains(&readdress) {
            return Some(readdress);
        }
        self.spares(cache, port).find(|change| !tried.contains(change))
    }

    /// Renames duplicate ports, which guests would be given as name servers that never answer. The
    /// server deletes ports only by device id, so each duplicate first needs an id that `kept`
    /// lacks.
    fn spares(&self, cache: &Cache, kept: &Port) -> impl Iterator<Item = PortChange> {
        let is_spare = move |port: &&Port| {
            port.device_id == self.device_id && port.is_dhcp() && port.id != kept.id
        };
        cache.ports().filter(is_spare).map(|port| {
            let device_id = format!("{}{SPARE}", self.device_id);
            let request = PortRequest::Rename { port: port.id, device_id: device_id.clone() };
            PortChange { device_id, undo: None, request }
        })
    }

    fn has_subnet(&self, id: SubnetId) -> bool {
        self.subnets.iter().any(|subnet| subnet.id == id)
    }

    /// On a routed network, a port with addresses belongs to their segment.
    fn can_claim(&self, port: &Port) -> bool {
        let fits = self.segment.is_none()
            || port.fixed_ips.is_empty()
            || port.fixed_ips.iter().any(|ip| self.has_subnet(ip.subnet_id));
        port.device_id == RESERVED && fits
    }

    /// Keeps the addresses that `old` has, since guests know them as their DNS server.
    fn addresses(&self, old: Option<&Port>) -> Vec<WantedAddress> {
        let mut wanted = Vec::new();
        for subnet in &self.subnets {
            // A new port cannot choose an address that derives from its MAC.
            let old = old.filter(|_| self.updatable || !subnet.derives_addresses());
            let held = old.into_iter().flat_map(|port| port.addresses_in(subnet.id));
            let before = wanted.len();
            wanted.extend(held.map(|ip| (subnet.id, Some(ip))));
            if wanted.len() == before {
                wanted.push((subnet.id, None));
            }
        }
        wanted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn device_ids_are_the_ones_that_the_server_computes() {
        let network = NetworkId::from_u128(1);
        let plain = format!("dhcp8461c769-9756-5dd2-a662-868702182d0e-{network}");
        let id = |segment| HostIdentity::new("node1.example.org").device_id(network, segment);
        assert_eq!(id(None), plain);
        assert_eq!(id(Some(SegmentationId(0))), plain);
        assert_eq!(id(Some(SegmentationId(7))), format!("{plain}-7"));
    }
}
