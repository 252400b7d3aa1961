//! Which of the tunnel bridge's learned flows have gone stale. They are never read: the changes to
//! the segments and the tunnel ports say which to delete.

use std::collections::{BTreeMap, BTreeSet};

use agent_pipeline::Ledger;
use agent_pipeline::tables::{COOKIE, tun};
use agent_pipeline::tunnel::{self, TunnelSegment};
use net_support::Gather;
use neutron_types::LocalVlan;
use ovs_lib::Purge;
use ovs_lib::flow::{Flow, OfPort};

use super::{Switching, is_unicast};
use crate::database::Peer;
use crate::host::View;

#[derive(Debug, Default)]
pub(crate) struct StaleLearning {
    /// VLANs that stand for another segment than before, or for none.
    vlans: BTreeSet<LocalVlan>,
    /// Tunnel ports that lead to another host than before, or to none.
    ports: BTreeSet<OfPort>,
    /// Neutron's agent gives a VLAN to a new segment without deleting what was learned on it.
    everything: bool,
    /// The tunnel segments that the switch had, until the first plan.
    inherited: BTreeMap<LocalVlan, TunnelSegment>,
    /// The tunnel ports as of the last plan.
    tunnels: BTreeMap<Peer, OfPort>,
}

/// What a write to the tunnel bridge must do besides.
#[derive(Debug)]
pub(crate) struct Unlearning {
    /// The tunnel ports whose learned flows to delete.
    pub(crate) ports: BTreeSet<OfPort>,
    pub(crate) purge: Purge,
    /// How many flows of ours the learning table must have room for.
    pub(crate) own_flows: u32,
}

impl StaleLearning {
    /// Takes note of what the tunnel bridge was learning for before the first sync. What it learned
    /// for a segment stays, if the first plan has that segment too.
    pub(crate) fn inherit(&mut self, view: &View, tunnel_flows: &[Flow]) {
        for segment in tunnel_flows.iter().filter_map(tunnel::recover_segment) {
            if self.inherited.insert(segment.vlan(), segment).is_some() {
                self.vlans.insert(segment.vlan());
            }
        }
        let in_table = |table| tunnel_flows.iter().filter(move |flow| flow.key.table == table);
        let link = view.layout.overlay.as_ref().and_then(|it| view.links()[it.bridge].outer);
        let live: BTreeSet<_> = view.tunnels.all().values().copied().chain(link).gather();
        let entries = in_table(tun::CLASSIFY).filter_map(|flow| flow.key.matches.get_in_port());
        self.ports.extend(entries.filter(|port| !live.contains(port)));
        self.everything = in_table(tun::LEARN).any(|flow| flow.cookie != COOKIE);
    }

    pub(super) fn replace_segment(&mut self, vlan: LocalVlan, segment: Option<TunnelSegment>) {
        if segment.is_none() || self.inherited.remove(&vlan) != segment {
            self.vlans.insert(vlan);
        }
    }

    pub(super) fn end_plan(&mut self, view: &View) {
        self.vlans.extend(std::mem::take(&mut self.inherited).into_keys());
        self.vlans.extend(view.vlans.fresh.get());
        let tunnels = view.tunnels.all();
        if self.tunnels != *tunnels {
            let before = std::mem::replace(&mut self.tunnels, tunnels.clone());
            let moved = before.iter().filter(|(peer, port)| tunnels.get(peer) != Some(port));
            self.ports.extend(moved.map(|(_, port)| port));
        }
    }

    /// Says that the tunnel bridge has deleted what was stale.
    pub(crate) fn clear(&mut self) {
        self.vlans.clear();
        self.ports.clear();
        self.everything = false;
    }
}

impl Switching {
    /// `ledger` is the tunnel bridge's.
    pub(crate) fn unlearning(&self, ledger: &Ledger) -> Unlearning {
        let purge = if self.stale.everything {
            let mut spared = ledger.flows();
            spared.retain(|flow| flow.key.table == tun::UNICAST);
            Purge { filters: vec![tunnel::maybe_learned()], spared }
        } else {
            let segments =
                self.stale.vlans.iter().filter_map(|vlan| self.tunnel_segments.get(vlan));
            let spared = segments.flat_map(|it| {
                let routes = it.routes.iter().filter(is_unicast);
                routes.map(|route| route.flow(it.segment).with_cookie(COOKIE))
            });
            let filters = self.stale.vlans.iter().copied().map(tunnel::learned_on).collect();
            Purge { filters, spared: spared.collect() }
        };
        Unlearning { ports: self.stale.ports.clone(), purge, own_flows: self.unicast_flow_count() }
    }
}
