//! Comparing the host's state with the server's, to find what no notification has told of.

use std::collections::BTreeSet;
use std::time::Duration;

use agent_rpc::api;
use agent_rpc::cache::{Depth, Subject};
use agent_rpc::resources::PortStatus;

use super::port::REPLICATED;
use super::reports::is_an_ovs_agents;
use super::world::Remote;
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

    /// Asking for a network's forwarding entries makes the server notify every host, so it is done
    /// only where a port that changed lately shows them to be wrong.
    pub(super) fn compare_neighbours(&mut self, ports: &[api::Port]) {
        let (host, peers) = (&self.view.host, &mut self.view.world.peers);
        let is_remote = |port: &&api::Port| {
            port.host != *host
                && is_an_ovs_agents(port)
                && !REPLICATED.contains(&port.device_owner.as_str())
        };
        // An address that is used again cannot wait for its last port's turn in the roll call.
        for port in ports {
            let mut addresses = port.fixed_ips.iter().map(|fixed| fixed.ip_address);
            if addresses.any(|it| peers.is_usurped(port.network_id, port.mac_address, it)) {
                self.missed.push(Missed::Forwarding(port.id));
            }
        }
        for port in ports.iter().filter(is_remote) {
            let addresses = Vec::from_iter(port.fixed_ips.iter().map(|fixed| fixed.ip_address));
            let host = (port.status == PortStatus::Active).then_some(port.host.as_str());
            if peers.is_misrouted(port.network_id, port.mac_address, &addresses, host) == Some(true)
            {
                self.missed.push(Missed::Forwarding(port.id));
            }
        }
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
