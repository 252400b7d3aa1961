//! Gives a packet to several filtered ports, each through its own rules.
//!
//! Ports with the same groups give the same verdict, so each such *class* is searched once, in the
//! name of its first port. The packet is tracked once for all, as the kernel reassembles only once.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use neutron_types::{LocalVlan, MacAddr};
use ovs_lib::flow::{Action, Flow, Match};

use super::outputs::PAGE;
use super::search::{self, OWN_LOOK_UPS, SHARED_LOOK_UPS};
use super::state::{
    AUDIENCE, Conditions, EXCEPTION, GENERAL, OTHERWISE, SPECIFIC, Stage, TRACKED, conntrack, track,
};
use super::verdict::{arrive, output, record};
use crate::common::drop;
use crate::firewall::essential::{MULTICAST, UNTRACKABLE};
use crate::firewall::{Family, FilteredPort, Policy};
use crate::tables::{REG_PORT, REG_VLAN, int};

/// The ports of a segment that a packet is for.
#[derive(Debug, Clone, Copy)]
pub(super) enum Audience {
    Everyone,
    /// Those that may have this address.
    Holders(MacAddr),
    /// Those that want this multicast group.
    Listeners(IpAddr),
    /// Those that want multicast that no one has asked for.
    Routers,
}

impl Audience {
    /// The packets for it.
    pub(super) fn select(self, base: Match) -> Match {
        match self {
            Self::Everyone | Self::Routers => base,
            Self::Holders(mac) => base.eth_dst(mac),
            Self::Listeners(group) => base.ip_dst(group.into()),
        }
    }

    /// The actions that copy a packet to `ports`. The flows that they need are added to `flows`.
    pub(super) fn copy(
        self,
        policy: &Policy,
        vlan: LocalVlan,
        ports: &[&FilteredPort],
        flows: &mut Vec<Flow>,
    ) -> Vec<Action> {
        if ports.is_empty() {
            return Vec::new();
        }
        let table = int::INGRESS_BASE;
        let at = |stage: Stage| {
            self.select(stage.matches().with(REG_VLAN, vlan).bits(AUDIENCE, self.number()))
        };
        let mut by_groups = BTreeMap::<_, Vec<_>>::new();
        ports.iter().for_each(|&port| by_groups.entry(&port.groups).or_default().push(port));
        // What is addressed to a port is counted and logged in that port's own name.
        let largest = if matches!(self, Self::Holders(_)) { 1 } else { PAGE };

        let mut batches: Vec<(usize, Vec<Action>)> = Vec::new();
        for class in by_groups.values().flat_map(|alike| alike.chunks(largest)) {
            let (first, cost) = (class[0], search::cost(policy, class[0]));
            match batches.last_mut().filter(|(spent, _)| spent + cost <= OWN_LOOK_UPS) {
                Some((spent, actions)) => {
                    *spent += cost;
                    actions.extend(arrive(policy, first));
                }
                None => batches.push((cost, arrive(policy, first).into())),
            }
            if class.len() > 1 {
                let outputs = class.iter().map(|port| Action::output(port.ofport));
                let matches = at(Stage::Class).with(REG_PORT, first.ofport);
                flows.push(Flow::new(
                    table,
                    SPECIFIC,
                    matches,
                    record().into_iter().chain(outputs),
                ));
            }
        }

        if let [(..=SHARED_LOOK_UPS, actions)] = &batches[..] {
            flows.push(Flow::new(table, GENERAL, at(Stage::Copies), actions.clone()));
        } else {
            let numbers = 0..batches.len() as u32;
            let each = |onward: Action| {
                let run = move |number| {
                    [Action::set(REG_PORT, number), Stage::Batch.load(), onward.clone()]
                };
                numbers.clone().flat_map(run)
            };
            // The switch counts look-ups afresh behind the tracker, so each batch goes that way.
            flows.extend(self.families().map(|family| {
                let forks = each(conntrack().table(table).into());
                Flow::new(table, SPECIFIC, at(Stage::Copies).family(family), forks)
            }));
            // What is not IP cannot, but needs no search either.
            flows.push(Flow::new(table, GENERAL, at(Stage::Copies), each(Action::resubmit(table))));
            flows.extend(numbers.clone().zip(batches).map(|(number, (_, actions))| {
                Flow::new(table, SPECIFIC, at(Stage::Batch).with(REG_PORT, number), actions)
            }));
        }
        [Action::load(AUDIENCE, self.number())].into_iter().chain(Stage::Track.run(table)).collect()
    }

    /// The copies that are for the holders of an address.
    pub(super) fn holders(copies: Match) -> Match {
        copies.bits(AUDIENCE, Self::Holders(MacAddr::ZERO).number())
    }

    /// All other copies.
    pub(super) fn crowds(copies: Match) -> [Match; 3] {
        let crowds = [Self::Everyone, Self::Listeners([0u8; 4].into()), Self::Routers];
        crowds.map(|crowd| copies.clone().bits(AUDIENCE, crowd.number()))
    }

    pub(super) fn number(self) -> u8 {
        match self {
            Self::Everyone => 0,
            Self::Holders(_) => 1,
            Self::Listeners(_) => 2,
            Self::Routers => 3,
        }
    }

    fn families(self) -> impl Iterator<Item = Family> {
        let fits =
            move |family: &_| !matches!(self, Self::Listeners(ip) if Family::of(ip) != *family);
        Family::BOTH.into_iter().filter(fits)
    }
}

pub(super) fn base() -> Vec<Flow> {
    let table = int::INGRESS_BASE;
    let at = || Stage::Track.matches();
    let untracked =
        |priority, matches| Flow::new(table, priority, matches, Stage::Copies.run(table));
    let tracked =
        |priority, matches| Flow::new(table, priority, matches, track(Stage::Copies, table));
    let alone = record().into_iter().chain([output()]);
    let mut flows = vec![
        untracked(EXCEPTION, at().is(TRACKED)),
        untracked(OTHERWISE, at()),
        Flow::new(table, OTHERWISE, Stage::Class.matches(), alone),
        drop(table, OTHERWISE, Stage::Copies.matches()),
    ];
    for family in Family::BOTH {
        let ip = || at().family(family);
        flows.extend([
            untracked(EXCEPTION, ip().ip_proto(UNTRACKABLE)),
            tracked(SPECIFIC + 1, ip().fragment()),
            // These are no replies and get none, so the tracker would only cost them a look-up.
            untracked(SPECIFIC, ip().eth_dst(MacAddr::BROADCAST)),
            untracked(SPECIFIC, at().ip_dst(multicast_addresses(family))),
            tracked(GENERAL, ip()),
        ]);
    }
    flows
}

fn multicast_addresses(family: Family) -> IpNet {
    family.pick(MULTICAST, IpNet::new_assert([0xff00, 0, 0, 0, 0, 0, 0, 0].into(), 8))
}
