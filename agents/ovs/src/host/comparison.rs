//! Comparing the host's state with the server's, to find what no notification has told of.

use std::collections::BTreeSet;
use std::time::Duration;

use agent_rpc::api;
use agent_rpc::cache::{Depth, Subject};
use agent_rpc::resources::PortStatus;

use super::port::REPLICATED;
use super::reports::is_an_ovs_agents;
use super::world::{Neighbour, Remote, Whereabouts};
use super::{Host, Request};

/// Something that had changed unannounced, and is being put right.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Missed {
    Push(Subject),
    /// The way to a port on another host.
    Forwarding(neutron_types::PortId),
    /// The end of a port on another host.
    Removal(Remote),
}

impl Host {
    /// The calls of one comparison. Its questions about recent changes look further back by `period`.
    pub(crate) fn start_comparison(&mut self, depth: Depth, period: Duration) -> Vec<Request> {
        let comparison = self.view.world.cache.comparison(depth).further_back(period);
        let mut requests = vec![Request::Compare(comparison)];
        if depth == Depth::Whole {
            // These cost as little to fetch as to compare.
            self.features.each(|feature| feature.refresh());
            self.review_absentees(true);
            let networks = self.view.world.peers.networks();
            if !networks.is_empty() {
                let remotes = self.view.world.peers.roll_call();
                requests.push(Request::Neighbours(networks, period, remotes));
            }
        }
        requests
    }

    pub(super) fn remove_vanished(&mut self, remotes: BTreeSet<Remote>) {
        let known = remotes.into_iter().filter(|&it| self.view.world.peers.remove_vanished(it));
        self.missed.extend(known.map(Missed::Removal));
    }

    /// Notes the ports that the forwarding entries disagree with. Either may just be the newer, since
    /// the server's list and its announcements overtake each other.
    pub(super) fn compare_neighbours(&mut self, mut ports: Vec<api::Port>) {
        ports.retain(|it| !self.view.world.peers.agrees_with(&neighbour(it, &self.view.host)));
        self.suspects = ports;
    }

    /// Asks whether the ports that disagreed stay as they were, while their announcements arrive.
    pub(super) fn recheck_neighbours(&mut self) -> Option<Request> {
        (!self.suspects.is_empty()).then(|| Request::Recheck(std::mem::take(&mut self.suspects)))
    }

    /// Asking for a network's forwarding entries makes the server notify every host, so it is done
    /// only where a port that has settled shows them to be wrong.
    pub(super) fn correct_neighbours(&mut self, settled: &[api::Port]) {
        let (host, peers) = (&self.view.host, &mut self.view.world.peers);
        let wrong = settled.iter().filter(|port| peers.correct(&neighbour(port, host)));
        self.missed.extend(wrong.map(|port| Missed::Forwarding(port.id)));
    }

    pub(crate) fn take_missed(&mut self) -> Vec<Missed> {
        self.missed
            .drain(..)
            .chain(self.view.world.cache.take_missed().into_iter().map(Missed::Push))
            .collect()
    }

    /// Whether a network has been cut off from its peers since the start, and the server is about
    /// to name them. It does so in answer to a port's report, which follows the endpoint's registration.
    pub(crate) fn awaits_peers(&self) -> bool {
        let peers = &self.view.world.peers;
        peers.unknown().any(|(vlan, kind)| {
            let mut ports = self.view.vlans.ports_on(vlan);
            !peers.is_registered(kind) || ports.any(|id| self.reports.queue.is_expected(id))
        })
    }

    /// Whether every pull that a resync or a comparison called for has been answered.
    pub(crate) fn is_in_step(&self) -> bool {
        self.is_synced && !self.is_provisional() && self.view.world.cache.is_settled()
    }
}

fn neighbour<'a>(port: &'a api::Port, own_host: &str) -> Neighbour<'a> {
    let is_remote = port.host != own_host
        && is_an_ovs_agents(port)
        && !REPLICATED.contains(&port.device_owner.as_str());
    let whereabouts = match port.status {
        PortStatus::Active => Some(Whereabouts::At(&port.host)),
        // l2population withdraws nothing while upstream's agent wires a port again.
        PortStatus::Build => None,
        _ => Some(Whereabouts::Nowhere),
    };
    Neighbour {
        network: port.network_id,
        mac: port.mac_address,
        addresses: port.fixed_ips.iter().map(|fixed| fixed.ip_address).collect(),
        whereabouts: whereabouts.filter(|_| is_remote),
    }
}
