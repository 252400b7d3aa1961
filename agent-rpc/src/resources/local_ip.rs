//! Associations of local IPs with ports, from the server's `local_ip` plugin.

use std::net::IpAddr;

use neutron_types::{LocalIpId, NetworkId, PortId};
use serde::{Deserialize, Serialize};

use super::Child;

/// A port that answers for a local IP, to the guests of the same host and network. An association
/// is created and deleted, but never changed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LocalIpAssociation {
    /// The local IP.
    pub local_ip: LocalIp,
    /// The port that answers.
    pub fixed_port_id: PortId,
    /// The address of that port to which traffic is translated.
    pub fixed_ip: IpAddr,
}

/// An address that a different port may answer for on each host.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LocalIp {
    /// Its id.
    pub id: LocalIpId,
    /// The address that guests send to.
    #[serde(rename = "local_ip_address")]
    pub address: IpAddr,
    /// The address's network.
    pub network_id: NetworkId,
    /// The port that owns the address.
    pub local_port_id: PortId,
    /// `translate` or `passthrough`.
    pub ip_mode: String,
}

impl LocalIpAssociation {
    /// The association of a local IP with one address of a port.
    pub fn new(local_ip: LocalIp, fixed_port_id: PortId, fixed_ip: IpAddr) -> Self {
        Self { local_ip, fixed_port_id, fixed_ip }
    }
}

impl LocalIp {
    /// A local IP in `translate` mode.
    pub fn new(
        id: LocalIpId,
        address: IpAddr,
        network_id: NetworkId,
        local_port_id: PortId,
    ) -> Self {
        Self { id, address, network_id, local_port_id, ip_mode: "translate".into() }
    }
}

/// The fields that identify an association, which even a deleted association has.
#[derive(Deserialize)]
pub(super) struct AssociationKey {
    pub(super) local_ip_id: LocalIpId,
    pub(super) fixed_port_id: PortId,
}

#[derive(Deserialize)]
pub(super) struct AssociationFields {
    local_ip: Child<LocalIp>,
    fixed_port_id: PortId,
    fixed_ip: IpAddr,
}

impl From<AssociationFields> for LocalIpAssociation {
    fn from(fields: AssociationFields) -> Self {
        Self::new(fields.local_ip.data, fields.fixed_port_id, fields.fixed_ip)
    }
}
