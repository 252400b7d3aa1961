//! What can go wrong.

use fastrand::Rng;

use super::pick;
use crate::model::{HOSTS, HostId};

/// The hosts whose agents may be restarted. A restart hides a leak, so the first host's agents
/// live through the whole run, and every other fault.
pub(super) const RESTARTABLE: [HostId; 2] = [HOSTS[1], HOSTS[2]];

/// A bridge and which of its flows to delete. Each selection has a flow that is always there.
const SELECTIONS: [(&str, &str); 8] = [
    ("br-int", ""),
    ("br-int", "table=0"),
    ("br-int", "table=24"),
    ("br-int", "table=60"),
    ("br-tun", ""),
    ("br-tun", "table=20"),
    ("br-tun", "table=22"),
    ("br-phys1", ""),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Process {
    OvsAgent(HostId),
    DhcpAgent(HostId),
    Switch(HostId),
    Database(HostId),
    /// Every dnsmasq of the host.
    Dnsmasq(HostId),
    Broker,
    /// The RPC server, which is all of Neutron that the agents call.
    Server,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Link {
    Management,
    Underlay,
    Physical,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    Kill(Process),
    Freeze(Process),
    Cut(HostId, Link),
    DeleteFlows(HostId, (&'static str, &'static str)),
    FillDisk(HostId),
}

/// One fault of each kind, shuffled.
pub(super) fn deck(rng: &mut Rng) -> Vec<Fault> {
    let mut deck = Vec::new();
    for agent in [Process::OvsAgent, Process::DhcpAgent] {
        deck.push(Fault::Kill(agent(pick(rng, RESTARTABLE))));
        deck.push(Fault::Freeze(agent(pick(rng, HOSTS))));
    }
    for harm in [Fault::Kill, Fault::Freeze] {
        let others = [Process::Switch, Process::Database, Process::Dnsmasq];
        deck.extend(others.map(|process| harm(process(pick(rng, HOSTS)))));
        deck.extend([Process::Broker, Process::Server].map(harm));
    }
    let links = [Link::Management, Link::Underlay, Link::Physical];
    deck.extend(links.map(|link| Fault::Cut(pick(rng, HOSTS), link)));
    deck.push(Fault::DeleteFlows(pick(rng, HOSTS), pick(rng, SELECTIONS)));
    deck.push(Fault::FillDisk(pick(rng, HOSTS)));
    rng.shuffle(&mut deck);
    deck
}

impl Fault {
    pub(super) fn kind(self) -> String {
        match self {
            Self::Kill(process) => format!("kill {}", process.name()),
            Self::Freeze(process) => format!("freeze {}", process.name()),
            Self::Cut(_, link) => format!("cut {link:?} link").to_lowercase(),
            Self::DeleteFlows(..) => "delete flows".into(),
            Self::FillDisk(_) => "fill disk".into(),
        }
    }

    /// Whether one would keep the other from being caused or ended.
    pub(super) fn clashes_with(self, other: Self) -> bool {
        self.kind() == other.kind() || self.needs().is_some_and(|it| Some(it) == other.needs())
    }

    fn needs(self) -> Option<Process> {
        match self {
            Self::Kill(Process::Database(host))
            | Self::Freeze(Process::Database(host))
            | Self::DeleteFlows(host, _) => Some(Process::Switch(host)),
            Self::Kill(process) | Self::Freeze(process) => Some(process),
            Self::Cut(..) | Self::FillDisk(_) => None,
        }
    }
}

impl Process {
    fn name(self) -> &'static str {
        match self {
            Self::OvsAgent(_) => "ovs-agent",
            Self::DhcpAgent(_) => "dhcp-agent",
            Self::Switch(_) => "switch",
            Self::Database(_) => "database",
            Self::Dnsmasq(_) => "dnsmasq",
            Self::Broker => "broker",
            Self::Server => "server",
        }
    }
}
