//! What the judge may read of the host that it runs on.

use std::net::IpAddr;

use agent_pipeline::firewall::{Datagram, Policy};
use agent_rpc::resources::{Port, SecurityGroup};
use agent_runtime::admin::{PortSelector, SelectorError};
use neutron_types::{NetworkId, PortId, SecurityGroupId};
use ovs_lib::flow::Match;

use crate::extension::Handling;

pub(crate) trait Local {
    /// The host's name in Neutron.
    fn name(&self) -> &str;

    fn policy(&self) -> &Policy;

    /// Every port that has a VIF here.
    fn plugged(&self) -> Vec<Plugged<'_>>;

    /// The port that goes by a name, of those that are plugged here or else of all that are known.
    fn select(&self, name: &PortSelector) -> Result<PortId, SelectorError>;

    /// The addresses of a port elsewhere, if it is a member of a group that a rule here names.
    fn member_addresses(&self, port: PortId) -> Vec<IpAddr>;

    /// A group of a port that is plugged here.
    fn group(&self, id: SecurityGroupId) -> Option<&SecurityGroup>;

    /// What each extension does with a packet, in their order.
    fn extensions(&self, sender: Option<PortId>, packet: &Datagram) -> Vec<(&str, Handling)>;

    /// How a network leaves the host, if it has ports here.
    fn exit(&self, network: NetworkId) -> Option<Exit>;

    /// Where a network's frames enter the switch, from the wire or from a tunnel's far end.
    fn inlet(&self, network: NetworkId, peer: Option<IpAddr>) -> Option<Entry>;
}

#[derive(Debug, Clone)]
pub(crate) struct Plugged<'a> {
    pub(crate) id: PortId,
    pub(crate) interface: &'a str,
    pub(crate) record: Option<&'a Port>,
    /// Its state and the reason, unless it works.
    pub(crate) fault: Option<String>,
    /// Where what it sends enters the switch. A port on a bridge that is not ours has none.
    pub(crate) entry: Option<Entry>,
}

/// A place at which a frame enters the switch.
#[derive(Debug, Clone)]
pub(crate) struct Entry {
    pub(crate) bridge: String,
    /// The port, and the tag or tunnel key.
    pub(crate) matches: Match,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Exit {
    /// The bridge that it leaves by. A local network has none.
    pub(crate) bridge: Option<String>,
    /// As in "local VLAN 3 is vxlan 418".
    pub(crate) description: String,
    /// For a tunnel network, the endpoints that it may go to.
    pub(crate) peers: Option<Vec<IpAddr>>,
    /// Why nothing can pass.
    pub(crate) obstacle: Option<String>,
    /// Why the largest packets cannot.
    pub(crate) misfit: Option<String>,
}
