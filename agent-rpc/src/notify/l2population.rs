//! l2population's news of which addresses are behind which tunnel endpoint.

use std::collections::BTreeMap;
use std::net::IpAddr;

use neutron_types::{MacAddr, NetworkId, NetworkType, SegmentationId};
use serde::Deserialize;

use crate::lenient::readable;

/// Forwarding entries to add or to remove.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Fdb {
    /// Whether they were sent to this host alone. The server does that with a network's whole
    /// table, when the host's first port there comes up or asks for a refresh.
    pub direct: bool,
    /// The entries, by network.
    pub networks: Vec<FdbNetwork>,
}

/// The entries of one network.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FdbNetwork {
    /// The network.
    pub id: NetworkId,
    /// Its segment's type.
    pub network_type: NetworkType,
    /// Its segment's VNI or key.
    pub segmentation_id: Option<SegmentationId>,
    /// The entries, by endpoint. This host's own endpoint may be among them.
    pub peers: Vec<FdbPeer>,
}

/// The entries behind one tunnel endpoint.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FdbPeer {
    /// The endpoint.
    pub endpoint: IpAddr,
    /// Whether the endpoint joins, or leaves, those that get the network's floods.
    pub flood: bool,
    /// The ports' addresses.
    pub entries: Vec<FdbEntry>,
}

/// One address of a port.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub struct FdbEntry {
    /// Its MAC address.
    pub mac: MacAddr,
    /// Its IP address.
    pub ip: IpAddr,
}

/// A change of a port's IP addresses. The port stays where it is.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FdbChange {
    /// The network.
    pub network: NetworkId,
    /// The endpoint that the port is behind.
    pub endpoint: IpAddr,
    /// The addresses that it has lost.
    pub before: Vec<FdbEntry>,
    /// The addresses that it has gained.
    pub after: Vec<FdbEntry>,
}

#[derive(Default, Deserialize)]
#[serde(transparent)]
struct Entries(#[serde(deserialize_with = "readable")] Vec<FdbEntry>);

/// An agent without tunnels has no endpoint, and is listed under `null`.
fn by_endpoint<T>(map: BTreeMap<String, T>) -> impl Iterator<Item = (IpAddr, T)> {
    map.into_iter().filter_map(|(endpoint, value)| Some((endpoint.parse().ok()?, value)))
}

#[derive(Deserialize)]
pub(super) struct TableArgs {
    fdb_entries: BTreeMap<NetworkId, NetworkFields>,
}

#[derive(Deserialize)]
struct NetworkFields {
    segment_id: Option<SegmentationId>,
    network_type: NetworkType,
    ports: BTreeMap<String, Entries>,
}

impl TableArgs {
    pub(super) fn into_fdb(self, direct: bool) -> Fdb {
        let peer = |(endpoint, Entries(mut entries))| {
            let is_flood = |entry: &mut FdbEntry| entry.mac == MacAddr::ZERO;
            let flood = entries.extract_if(.., is_flood).count() > 0;
            FdbPeer { endpoint, flood, entries }
        };
        let network = |(id, fields): (NetworkId, NetworkFields)| FdbNetwork {
            id,
            network_type: fields.network_type,
            segmentation_id: fields.segment_id,
            peers: by_endpoint(fields.ports).map(peer).collect(),
        };
        Fdb { direct, networks: self.fdb_entries.into_iter().map(network).collect() }
    }
}

#[derive(Deserialize)]
pub(super) struct ChangeArgs {
    fdb_entries: ChangeKinds,
}

#[derive(Deserialize)]
struct ChangeKinds {
    #[serde(default)]
    chg_ip: BTreeMap<NetworkId, BTreeMap<String, ChangeFields>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ChangeFields {
    before: Entries,
    after: Entries,
}

impl ChangeArgs {
    pub(super) fn into_changes(self) -> Vec<FdbChange> {
        let mut changes = Vec::new();
        for (network, endpoints) in self.fdb_entries.chg_ip {
            for (endpoint, ChangeFields { before, after }) in by_endpoint(endpoints) {
                changes.push(FdbChange { network, endpoint, before: before.0, after: after.0 });
            }
        }
        changes
    }
}
