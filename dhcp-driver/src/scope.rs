//! A network as one of its servers sees it.

use std::fmt;

use neutron_types::{NetworkId, PortId, SegmentationId, SubnetId};

use crate::{Error, Network, Port, Server, Subnet};

/// Which of a network's DHCP servers is meant. It names the server's directory.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SegmentSlot {
    /// The one server of a network that is not routed.
    Whole,
    /// The server of the segment with this key.
    Segment(Option<SegmentationId>),
}

impl SegmentSlot {
    /// The slot whose networks are kept in a directory of this name.
    pub(crate) fn from_directory(name: &str) -> Option<Self> {
        match name {
            "None" => Some(Self::Segment(None)),
            _ => name.parse().ok().map(|id| Self::Segment(Some(SegmentationId(id)))),
        }
    }

    /// The directory under `dhcp_confs` that holds the slot's networks.
    pub(crate) fn directory(self) -> String {
        match self {
            Self::Whole => String::new(),
            Self::Segment(None) => "None/".into(),
            Self::Segment(Some(id)) => format!("{id}/"),
        }
    }

    /// One network's directory under `dhcp_confs`, which also names its process.
    pub(crate) fn key(self, network: NetworkId) -> String {
        format!("{}{network}", self.directory())
    }
}

/// One server's share of a network. Its lists are in id order.
pub(crate) struct ServerScope<'a> {
    pub(crate) network: &'a Network,
    pub(crate) slot: SegmentSlot,
    pub(crate) own_port: &'a Port,
    pub(crate) ports: Vec<&'a Port>,
    /// The subnets on the server's own link.
    pub(crate) local: Vec<&'a Subnet>,
    non_local: Vec<&'a Subnet>,
}

impl<'a> ServerScope<'a> {
    /// The scope of each server, in slot order.
    pub(crate) fn all(network: &'a Network) -> Result<Vec<Self>, Error> {
        let scopes = network.servers.iter().map(|server| Self::new(network, server));
        let mut scopes = scopes.collect::<Result<Vec<_>, _>>()?;
        scopes.sort_by_key(|scope| scope.slot);
        for (index, scope) in scopes.iter().enumerate() {
            let port = scope.own_port.id;
            if scopes[..index].iter().any(|it| it.slot == scope.slot || it.own_port.id == port) {
                let reason = "another server has the same port or segmentation id";
                return Err(Error::Server { port, reason });
            }
        }
        Ok(scopes)
    }

    fn new(network: &'a Network, server: &Server) -> Result<Self, Error> {
        let invalid = |reason| Error::Server { port: server.port, reason };
        let own_port = network.ports.iter().find(|port| port.id == server.port);
        let own_port = own_port.ok_or_else(|| invalid("it is not among the network's ports"))?;

        let mut local = Vec::from_iter(&network.subnets);
        local.retain(|it| server.segment.is_none_or(|segment| it.segment_id == Some(segment.id)));
        if !local.iter().any(|subnet| subnet.enable_dhcp) {
            return Err(invalid("none of its subnets has DHCP"));
        }
        let mut non_local = Vec::from_iter(&network.non_local_subnets);
        let mut ports = Vec::from_iter(&network.ports);
        local.sort_by_key(|subnet| subnet.id);
        non_local.sort_by_key(|subnet| subnet.id);
        ports.sort_by_key(|port| port.id);

        let slot = server
            .segment
            .map_or(SegmentSlot::Whole, |it| SegmentSlot::Segment(it.segmentation_id));
        Ok(Self { network, slot, own_port, ports, local, non_local })
    }

    /// The local subnets, then those that reach the server through a relay.
    pub(crate) fn subnets(&self) -> impl DoubleEndedIterator<Item = &'a Subnet> {
        self.local.iter().chain(&self.non_local).copied()
    }

    pub(crate) fn subnet(&self, id: SubnetId) -> Option<&'a Subnet> {
        self.subnets().find(|subnet| subnet.id == id)
    }

    /// The local subnets with DHCP.
    pub(crate) fn served(&self) -> impl Iterator<Item = &'a Subnet> {
        self.local.iter().copied().filter(|subnet| subnet.enable_dhcp)
    }
}

impl Port {
    pub(crate) fn is_router_interface(&self) -> bool {
        matches!(
            self.device_owner.strip_prefix("network:"),
            Some(
                "router_interface"
                    | "router_interface_distributed"
                    | "ha_router_replicated_interface"
            )
        )
    }
}

impl Subnet {
    pub(crate) fn is_ipv6(&self) -> bool {
        self.cidr.addr().is_ipv6()
    }
}

impl Network {
    /// Whether no Neutron router is the subnet's gateway.
    pub(crate) fn isolates(&self, subnet: &Subnet) -> bool {
        let routers = self.ports.iter().filter(|port| port.is_router_interface());
        !routers
            .flat_map(|port| port.addresses_in(subnet.id))
            .any(|ip| subnet.gateway_ip == Some(ip))
    }

    /// The port through which OVN serves metadata, if it does.
    pub(crate) fn ovn_metadata_port(&self) -> Option<&Port> {
        self.ports.iter().find(|port| {
            port.device_owner == "network:distributed" && port.device_id.starts_with("ovnmeta-")
        })
    }
}

/// A tenant's value that was left out, because it could not be written safely.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Omission {
    owner: Owner,
    what: String,
    reason: &'static str,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Owner {
    Port(PortId),
    Subnet(SubnetId),
}

impl Omission {
    pub(crate) fn of_port(port: PortId, what: &str, reason: &'static str) -> Self {
        Self { owner: Owner::Port(port), what: what.chars().take(64).collect(), reason }
    }

    pub(crate) fn of_subnet(subnet: SubnetId, what: &str, reason: &'static str) -> Self {
        Self { owner: Owner::Subnet(subnet), what: what.into(), reason }
    }

    /// Whether the value is the port's own, or one of its subnets'.
    pub(crate) fn concerns(&self, port: &Port) -> bool {
        match self.owner {
            Owner::Port(id) => id == port.id,
            Owner::Subnet(id) => port.addresses_in(id).next().is_some(),
        }
    }
}

impl fmt::Display for Omission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { owner, what, reason } = self;
        match owner {
            Owner::Port(id) => write!(f, "left out {what:?} of port {id}: {reason}"),
            Owner::Subnet(id) => write!(f, "left out {what:?} of subnet {id}: {reason}"),
        }
    }
}
