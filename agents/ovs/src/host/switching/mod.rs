//! The flows that take each segment to and from its uplink.

mod learned;
mod links;

use std::collections::{BTreeMap, BTreeSet};

use agent_pipeline::physical::ProviderSegment;
use agent_pipeline::tunnel::{Route, TunnelSegment};
use agent_pipeline::{Ledger, Owner, Subject, integration, physical, tunnel};
use net_support::Gather;
use neutron_types::LocalVlan;
use vlan_manager::TunnelPort;

use self::learned::StaleLearning;
pub(crate) use self::learned::Unlearning;
use super::View;
use super::port::Path;
use super::tracker::Step;
use super::world::TunnelNetwork;
use crate::config::{BridgeId, PerBridge};
use crate::database::Peer;

#[derive(Debug, Default)]
pub(super) struct Switching {
    tunnel_segments: BTreeMap<LocalVlan, Routes>,
    pub(super) stale: StaleLearning,
}

/// What a tunnel segment's flows for remote addresses were written from.
#[derive(Debug)]
struct Routes {
    segment: TunnelSegment,
    routes: BTreeSet<Route>,
    unicast_count: usize,
    /// Its peers that have no tunnel port yet.
    unreached: Vec<Peer>,
}

impl Switching {
    /// Writes the flows of the links and segments whose inputs have changed.
    pub(super) fn write(&mut self, view: &mut View, ledgers: &mut PerBridge<Ledger>) {
        let tracker = view.tracker.clone();
        for subject in tracker.take(Step::Switch) {
            let task = (Step::Switch, subject);
            match subject {
                Subject::Host => tracker.run(task, || links::write(view, ledgers)),
                Subject::Segment(vlan) => {
                    tracker.run(task, || self.write_segment(view, vlan, ledgers));
                    if view.vlans.segment(vlan).is_none() {
                        tracker.forget(task);
                    }
                }
                _ => {}
            }
        }
        self.stale.end_plan(view);
    }

    /// Forgets the flows that it wrote, so that it can write them all into new ledgers.
    pub(super) fn reset(&mut self) {
        self.tunnel_segments.clear();
    }

    fn write_segment(&mut self, view: &mut View, vlan: LocalVlan, ledgers: &mut PerBridge<Ledger>) {
        let (owner, path, routing) = (Owner::Segment(vlan), view.path(vlan), view.layout.routing);
        let network = match (path, view.vlans.segment(vlan)) {
            (Some(Path::Tunnel(_, kind, key)), Some(segment)) => {
                Some(TunnelNetwork { id: segment.network, kind, key })
            }
            _ => None,
        };
        let before = view.world.peers.join(vlan, network);
        let segment = network.map(|network| TunnelSegment::new(vlan, network.kind, network.key));
        let mut old_routes = BTreeSet::new();
        for (_, ledger) in ledgers.iter_mut() {
            ledger.remove(owner);
            ledger.remove(Owner::Flood(vlan));
        }
        match self.tunnel_segments.remove(&vlan) {
            Some(old) if before == network => old_routes = old.routes,
            Some(old) => ledgers.iter_mut().for_each(|(_, ledger)| {
                old.routes.iter().for_each(|&route| ledger.remove(Owner::Route(vlan, route)))
            }),
            None => {}
        }
        if before != network {
            self.stale.replace_segment(vlan, segment);
        }

        match (path, segment) {
            (Some(Path::Provider(bridge, tag)), _) => {
                let (link, segment) = (view.links()[bridge], ProviderSegment::new(vlan, tag));
                let inbound = link.inner.map(|end| integration::segment(end, segment));
                ledgers[BridgeId::INTEGRATION].set(owner, inbound);
                let outbound = link.outer.map(|end| physical::segment(end, segment, routing));
                ledgers[bridge].set(owner, outbound);
            }
            (Some(Path::Tunnel(bridge, ..)), Some(segment)) => {
                ledgers[bridge].set(owner, tunnel::segment(segment, routing));
                let routes = write_routes(view, segment, &old_routes, &mut ledgers[bridge]);
                self.tunnel_segments.extend(routes.map(|routes| (vlan, routes)));
            }
            _ => {}
        }
    }

    /// The peers that need a tunnel port. None loses its port on saved state's word.
    pub(super) fn wanted_tunnels(&self, view: &View) -> BTreeSet<Peer> {
        let mappings = view.vlans.manager.iter();
        let in_use: BTreeSet<_> = mappings.flat_map(|mapping| &mapping.tunnel_ports).gather();
        let tunnels = view.tunnels.all().iter();
        let keeps_all = view.is_provisional();
        let kept =
            tunnels.filter(|(_, port)| keeps_all || in_use.contains(&TunnelPort(port.get())));
        let unreached = self.tunnel_segments.values().flat_map(|segment| &segment.unreached);
        kept.map(|(peer, _)| peer)
            .chain(unreached)
            .copied()
            .chain(view.world.peers.full_mesh())
            .gather()
    }

    /// How many flows of ours share a table with those that the tunnel bridge learns.
    pub(super) fn unicast_flow_count(&self) -> u32 {
        let routes: usize = self.tunnel_segments.values().map(|it| it.unicast_count).sum();
        // One more is the table's default.
        u32::try_from(routes + 1).unwrap_or(u32::MAX)
    }
}

/// Writes only the routes that differ from `old`, since a large network has thousands.
fn write_routes(
    view: &mut View,
    segment: TunnelSegment,
    old: &BTreeSet<Route>,
    ledger: &mut Ledger,
) -> Option<Routes> {
    let vlan = segment.vlan();
    let (mut tunnels, mut unreached) = (BTreeMap::new(), Vec::new());
    for peer @ (_, endpoint) in view.world.peers.of(vlan) {
        match view.tunnels.get(peer) {
            Some(&port) => _ = tunnels.insert(endpoint, port),
            None => unreached.push(peer),
        }
    }
    let (fdb, tunnel_to) =
        (view.world.peers.fdb(vlan)?, |endpoint| tunnels.get(&endpoint).copied());
    ledger.set(Owner::Flood(vlan), tunnel::flood(segment, fdb, tunnel_to));
    let routes = Route::all(fdb, view.layout.has_arp_responder(), tunnel_to);
    for &route in old.symmetric_difference(&routes) {
        ledger.set(Owner::Route(vlan, route), routes.contains(&route).then(|| route.flow(segment)));
    }
    view.vlans.set_tunnel_ports(vlan, tunnels.values().map(|it| TunnelPort(it.get())).gather());
    let unicast_count = routes.iter().filter(is_unicast).count();
    Some(Routes { segment, routes, unicast_count, unreached })
}

fn is_unicast(route: &&Route) -> bool {
    matches!(route, Route::Unicast(..))
}
