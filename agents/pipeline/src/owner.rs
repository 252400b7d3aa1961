//! What each flow is there for.

use neutron_types::{LocalVlan, PortId, SecurityGroupId};

use crate::firewall::Remote;
use crate::tunnel::Route;

/// The feature and the object that a group of flows is there for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Owner {
    /// What every packet on the bridge relies on.
    Base,
    /// The entry from each link and tunnel port.
    Links,
    /// The ports that may send tagged frames, and the drops for all others.
    Trunks,
    /// A segment's translation to and from its local VLAN.
    Segment(LocalVlan),
    /// The hosts that get a tunnel segment's broadcasts.
    Flood(LocalVlan),
    /// The way to one of a tunnel segment's remote addresses.
    Route(LocalVlan, Route),
    /// What the built-in feature at this place in the agent's list wants.
    Feature(usize, Subject),
    /// A part of the OpenFlow firewall.
    Firewall(crate::firewall::Part),
    /// The count of a conntrack zone's new connections.
    Zone(LocalVlan),
    /// The count of those that it refuses, while it is near its limit.
    Probe(LocalVlan),
    /// The checks on what a port claims to be, where the firewall is not in the switch.
    AntiSpoofing(PortId),
    /// What the extension at this place in the agent's list wants. It comes last, so that it never
    /// displaces a flow of the agent's own.
    Extension(usize, Subject),
}

/// The Neutron object behind a flow.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Subject {
    /// None in particular.
    Host,
    /// A port.
    Port(PortId),
    /// The network segment with this local VLAN.
    Segment(LocalVlan),
    /// A security group's rules.
    Rules(SecurityGroupId),
    /// The addresses of a group that rules name as their remote.
    Members(Remote),
}

impl Owner {
    /// A short, stable name for its feature.
    pub fn feature(self) -> &'static str {
        match self {
            Self::Base => "base",
            Self::Links | Self::Trunks => "links",
            Self::Segment(_) => "segment",
            Self::Flood(_) | Self::Route(..) => "tunnels",
            Self::Feature(..) => "feature",
            Self::Firewall(_) => "firewall",
            Self::Zone(_) | Self::Probe(_) => "conntrack",
            Self::AntiSpoofing(_) => "anti-spoofing",
            Self::Extension(..) => "extension",
        }
    }

    /// Its object.
    pub fn subject(self) -> Subject {
        match self {
            Self::Base | Self::Links | Self::Trunks => Subject::Host,
            Self::Segment(vlan)
            | Self::Flood(vlan)
            | Self::Route(vlan, _)
            | Self::Zone(vlan)
            | Self::Probe(vlan) => Subject::Segment(vlan),
            Self::AntiSpoofing(id) => Subject::Port(id),
            Self::Feature(_, subject) | Self::Extension(_, subject) => subject,
            Self::Firewall(part) => part.subject(),
        }
    }
}
