//! What can go wrong.

use fastrand::Rng;

use super::{Layout, pick};
use crate::model::{HOSTS, HostId, Router};

/// The hosts whose agents may be restarted. A restart hides a leak, so the first host's agents
/// live through the whole run, and every other fault.
pub(super) const RESTARTABLE: [HostId; 2] = [HOSTS[1], HOSTS[2]];

/// The host whose agents reach a lone broker through a proxy, which can lose their pushes.
pub(crate) const PROXIED: HostId = HOSTS[2];
/// The server uses the cluster's first node. Its own failover is not under test.
const BROKER_NODES: [usize; 2] = [1, 2];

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
    /// One node of a broker cluster.
    BrokerNode(usize),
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
    /// Pushes to the OVS agent of [`PROXIED`] vanish, with no sign.
    LosePushes,
    /// Both agents are killed and started while the host is cut off from the broker.
    RestartInOutage(HostId),
    /// The OVS agent is restarted with the other driver, which it then keeps.
    ChangeFirewall(HostId),
    /// Upstream's agent takes the place of ours, and gives it back.
    SwapOvsAgent(HostId),
    SwapDhcpAgent(HostId),
    /// A broker node is cut off from the other two.
    Partition(usize),
    /// The HA router's master loses its VRRP link.
    FailOver,
}

/// One fault of each kind that the layout allows, shuffled.
pub(super) fn deck(rng: &mut Rng, layout: Layout) -> Vec<Fault> {
    let mut deck = Vec::new();
    for agent in [Process::OvsAgent, Process::DhcpAgent] {
        deck.push(Fault::Kill(agent(pick(rng, RESTARTABLE))));
        deck.push(Fault::Freeze(agent(pick(rng, HOSTS))));
    }
    for harm in [Fault::Kill, Fault::Freeze] {
        let others = [Process::Switch, Process::Database, Process::Dnsmasq];
        deck.extend(others.map(|process| harm(process(pick(rng, HOSTS)))));
        if layout.owns_controller {
            let node = Process::BrokerNode(pick(rng, BROKER_NODES));
            let broker = if layout.has_cluster { node } else { Process::Broker };
            deck.extend([broker, Process::Server].map(harm));
        }
    }
    let links = [Link::Management, Link::Underlay, Link::Physical];
    deck.extend(links.map(|link| Fault::Cut(pick(rng, HOSTS), link)));
    deck.push(Fault::DeleteFlows(pick(rng, HOSTS), pick(rng, SELECTIONS)));
    deck.push(Fault::FillDisk(pick(rng, HOSTS)));
    let restarts =
        [Fault::RestartInOutage, Fault::ChangeFirewall, Fault::SwapOvsAgent, Fault::SwapDhcpAgent];
    deck.extend(restarts.map(|fault| fault(pick(rng, RESTARTABLE))));
    deck.push(match layout.has_cluster {
        true => Fault::Partition(pick(rng, BROKER_NODES)),
        false => Fault::LosePushes,
    });
    deck.extend((layout.router == Some(Router::Ha)).then_some(Fault::FailOver));
    rng.shuffle(&mut deck);
    deck
}

impl Fault {
    pub(crate) fn kind(self) -> String {
        match self {
            Self::Kill(process) => format!("kill-{}", process.name()),
            Self::Freeze(process) => format!("freeze-{}", process.name()),
            Self::Cut(_, link) => format!("cut-{link:?}").to_lowercase(),
            Self::DeleteFlows(..) => "delete-flows".into(),
            Self::FillDisk(_) => "fill-disk".into(),
            Self::LosePushes => "lose-pushes".into(),
            Self::RestartInOutage(_) => "restart-in-outage".into(),
            Self::ChangeFirewall(_) => "change-firewall".into(),
            Self::SwapOvsAgent(_) => "swap-ovs-agent".into(),
            Self::SwapDhcpAgent(_) => "swap-dhcp-agent".into(),
            Self::Partition(_) => "partition".into(),
            Self::FailOver => "fail-over".into(),
        }
    }

    /// Whether one would keep the other from being caused or ended.
    pub(super) fn clashes_with(self, other: Self) -> bool {
        self.kind() == other.kind() || self.needs().iter().any(|it| other.needs().contains(it))
    }

    fn needs(self) -> Vec<Need> {
        use Process::{Broker, BrokerNode, Database, DhcpAgent, Dnsmasq, OvsAgent, Switch};
        let processes = |all: &[Process]| Vec::from_iter(all.iter().copied().map(Need::Process));
        match self {
            Self::Kill(Database(host)) | Self::Freeze(Database(host)) => processes(&[Switch(host)]),
            // A cluster survives the loss of one node only.
            Self::Kill(BrokerNode(_)) | Self::Freeze(BrokerNode(_)) | Self::Partition(_) => {
                processes(&[Broker])
            }
            Self::Kill(process) | Self::Freeze(process) => processes(&[process]),
            Self::DeleteFlows(host, _) => processes(&[Switch(host)]),
            Self::Cut(host, Link::Management) => vec![Need::Management(host)],
            Self::LosePushes => vec![Need::Management(PROXIED)],
            Self::RestartInOutage(host) => {
                let agents = processes(&[OvsAgent(host), DhcpAgent(host)]);
                [agents, vec![Need::Management(host)]].concat()
            }
            Self::ChangeFirewall(host) => processes(&[OvsAgent(host)]),
            // Upstream's agent repairs no flows, and may end when it loses the switch.
            Self::SwapOvsAgent(host) => processes(&[OvsAgent(host), Switch(host)]),
            Self::SwapDhcpAgent(host) => processes(&[DhcpAgent(host), Dnsmasq(host), Switch(host)]),
            Self::Cut(..) | Self::FillDisk(_) | Self::FailOver => Vec::new(),
        }
    }
}

/// What a fault must have to itself.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Need {
    Process(Process),
    Management(HostId),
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
            Self::BrokerNode(_) => "broker-node",
            Self::Server => "server",
        }
    }
}
