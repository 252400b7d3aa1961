//! What the judge may ask of the server, and the answers.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;

use agent_rpc::plugin::AgentRecord;
use agent_rpc::plugin::routers::{PortForwarding, Router};
use agent_rpc::resources::{LocalIpAssociation, Membership, Port, SecurityGroup, Segment, Subnet};
use ipnet::IpNet;
use neutron_types::{AddressGroupId, MacAddr, NetworkId, PortId, RouterId, SecurityGroupId};

/// A question for the server. Each names the fields of [`Pulled`] that answer it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Need {
    /// `ports`: the one with this id.
    Port(PortId),
    /// `ports`: those whose id begins so.
    Prefix(String),
    /// `ports`: those with this MAC address.
    Mac(MacAddr),
    /// `ports`: those with this fixed address, on one network or on any.
    Owners(Option<NetworkId>, IpAddr),
    /// `ports`: those with a pair that covers this address; and `unsecured`.
    Users(NetworkId, IpAddr),
    /// `segments` and `subnets`.
    Network(NetworkId),
    /// `groups`.
    Groups(Vec<SecurityGroupId>),
    /// `members`.
    Members(SecurityGroupId),
    /// `prefixes`.
    AddressGroup(AddressGroupId),
    /// `agent`: this host's OVS agent.
    Agent(String),
    /// `local_ips`: the associations of this address; and their `ports`.
    LocalIps(IpAddr),
    /// `routers`: those that join any of these networks.
    RoutersOn(Vec<NetworkId>),
    /// `ports`: a router's interfaces and gateway; and their networks' `subnets`.
    RouterPorts(RouterId),
    /// `router`, as this host has it.
    Router(RouterId, String),
    /// `forwardings`: those of the floating IP with this id.
    Forwardings(String),
}

/// The answer to one [`Need`].
#[derive(Debug, Default)]
pub(crate) struct Pulled {
    pub(crate) ports: Vec<Port>,
    /// The guests that have no port security.
    pub(crate) unsecured: Vec<PortId>,
    pub(crate) segments: Vec<Segment>,
    pub(crate) subnets: Vec<Subnet>,
    pub(crate) groups: Vec<SecurityGroup>,
    pub(crate) members: Vec<Membership>,
    pub(crate) prefixes: Vec<IpNet>,
    pub(crate) agent: Option<AgentRecord>,
    pub(crate) local_ips: Vec<LocalIpAssociation>,
    pub(crate) routers: BTreeSet<RouterId>,
    pub(crate) router: Option<Router>,
    pub(crate) forwardings: Vec<PortForwarding>,
}

/// All that the server has said for one question.
#[derive(Debug, Default)]
pub(crate) struct Facts {
    answers: BTreeMap<Need, Result<Pulled, String>>,
    /// Why no more will come.
    closed: Option<&'static str>,
}

impl Facts {
    pub(crate) fn len(&self) -> usize {
        self.answers.len()
    }

    pub(crate) fn insert(&mut self, need: Need, answer: Result<Pulled, String>) {
        self.answers.insert(need, answer);
    }

    /// Fails every need that has no answer yet.
    pub(crate) fn close(&mut self, cause: &'static str) {
        self.closed = Some(cause);
    }

    /// The answer or the cause of its failure, unless it is still to be asked for.
    pub(super) fn get(&self, need: &Need) -> Option<Result<&Pulled, &str>> {
        let answer = self.answers.get(need).map(|it| it.as_ref().map_err(String::as_str));
        answer.or(self.closed.map(Err))
    }
}

/// It completes "not seen from here:".
impl fmt::Display for Need {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Port(id) => write!(out, "port {id}"),
            Self::Prefix(prefix) => write!(out, "the port whose id begins with {prefix}"),
            Self::Mac(mac) => write!(out, "the port that has {mac}"),
            Self::Owners(_, address) => write!(out, "the port that has {address}"),
            Self::Users(_, address) => write!(out, "the ports that have {address} as a pair"),
            Self::Network(id) => write!(out, "the subnets and routers of network {id}"),
            Self::Groups(_) => write!(out, "the security groups of a port on another host"),
            Self::Members(id) => write!(out, "the members of security group {id}"),
            Self::AddressGroup(id) => write!(out, "address group {id}"),
            Self::Agent(host) => write!(out, "the state of host {host}"),
            Self::LocalIps(address) => write!(out, "whether {address} is a local IP"),
            Self::RoutersOn(_) => write!(out, "the routers on the way"),
            Self::RouterPorts(id) => write!(out, "the ports of router {id}"),
            Self::Router(id, _) => write!(out, "the routes and floating IPs of router {id}"),
            Self::Forwardings(id) => write!(out, "the port forwardings of floating IP {id}"),
        }
    }
}
