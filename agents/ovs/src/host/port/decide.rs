//! What should become of a port. These functions only read.

use std::time::{Duration, Instant};

use agent_pipeline::firewall::{Driver, FilteredPort};
use agent_rpc::cache::Lookup;
use agent_rpc::resources::{Port, QosPolicy};
use net_support::Gather;
use neutron_types::{LocalVlan, MacAddr, PortId};
use ovs_lib::flow::OfPort;
use ovs_lib::ovsdb::Vif;
use vlan_manager::Segment;

use super::binding::{is_being_bound, moves_with_its_router, presence_of};
use super::{Dead, Path, PortState, Presence, Wiring};
use crate::extension::Attachment;
use crate::host::View;
use crate::host::firewall::address_pair;
use crate::host::vifs::{Plug, access_vlan};

/// How long a wired port keeps its old groups while a new one is fetched. After that it is filtered
/// by what is known, so that a server that does not answer cannot put off a revocation for good.
const GRACE: Duration = Duration::from_secs(10);
/// os-vif gives this name to the switch's end of the link to a VIF's Linux bridge.
const BRIDGED_PREFIX: &str = "qvo";

/// What the agent remembers of a VIF, from when it is plugged until it is replaced.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct History {
    /// The driver that was filtering it when the agent started, if that is not the host's.
    pub(super) kept_driver: Option<Driver>,
    /// Whether its port has been bound here.
    pub(super) was_bound: bool,
    /// Whether it was carrying traffic, when its port was last placed.
    pub(super) was_open: bool,
    /// Whether it had no filter to lose, when it was last wired.
    pub(super) was_unfiltered: bool,
    /// Until when it may keep its old groups.
    pub(super) grace_until: Option<Instant>,
}

#[derive(Debug)]
pub(super) enum Decision {
    Wait,
    Ancillary(Presence),
    Wire(PortPlan),
}

/// How to wire a port, but for its local VLAN.
#[derive(Debug)]
pub(super) struct PortPlan {
    presence: Presence,
    pub(super) segment: Segment,
    path: Path,
    /// Whether all of its VLAN's ports get this segmentation id, and so keep their connections.
    pub(super) keeps_vlan: bool,
    /// If its new groups are on their way, how long it keeps the old ones.
    pub(super) grace_until: Option<Instant>,
    qos_policy: Option<QosPolicy>,
}

/// `before` is how the port was last placed.
pub(super) fn decide(
    view: &View,
    id: PortId,
    plug: &Plug,
    before: Option<&PortState>,
    history: History,
) -> Result<Decision, Dead> {
    let record = match view.record(id) {
        Lookup::Found(record) => record,
        Lookup::Absent => return Err(Dead::Unknown),
        Lookup::Unknown => return Ok(Decision::Wait),
    };
    let wired = before.and_then(PortState::wiring);
    let (presence, segment) = match (view.world.segment(id), wired) {
        (Some(segment), _) => (bound_presence(view, record, history)?, segment),
        // The server unbinds a router's ports on their way to its new host, where they are in use.
        (None, Some(old)) if moves_with_its_router(record) && record.admin_state_up => {
            (old.presence, old.segment.clone())
        }
        // To bind a port anew, the server first unbinds it, and pushes that.
        (None, Some(old)) if is_being_bound(record) => {
            (bound_presence(view, record, history)?, old.segment.clone())
        }
        (None, _) => return Err(Dead::Unbound),
    };
    if plug.is_ancillary {
        return Ok(Decision::Ancillary(presence));
    }
    let path = Path::of(&segment, &view.layout)?;
    let is_complete = view.world.is_complete(id);
    // The state was saved while the port's new groups were on their way. Its old ones are not known.
    let is_resumed =
        before.is_none() && view.is_provisional() && access_vlan(&plug.vif.vlan).is_some();
    if !(is_complete || is_resumed || matches!(before, Some(PortState::Unprotected(_)))) {
        return Ok(Decision::Wait);
    }
    let grace = if is_resumed { Duration::ZERO } else { GRACE };
    let deadline = history.grace_until.unwrap_or(view.now() + grace);
    let network = view.network(record.network_id).found();
    let qos_policy = record.qos_policy_id.or(network.and_then(|network| network.qos_policy_id));
    Ok(Decision::Wire(PortPlan {
        presence,
        keeps_vlan: wired.is_some_and(|old| is_renumbered(view, old.vlan, &segment)),
        segment,
        path,
        grace_until: (!is_complete && !view.has_passed(deadline)).then_some(deadline),
        qos_policy: match qos_policy.map_or(Lookup::Absent, |id| view.world.qos_policy(id)) {
            Lookup::Unknown => wired.and_then(|old| old.qos_policy.clone()),
            known => known.found().map(without_revision),
        },
    }))
}

/// A new revision alone is no change to a policy, so a copy of one must not depend on it.
fn without_revision(policy: &QosPolicy) -> QosPolicy {
    let mut copy = policy.clone();
    copy.revision = 0;
    copy
}

fn bound_presence(view: &View, record: &Port, history: History) -> Result<Presence, Dead> {
    let is_inactive_here = || record.bindings.iter().any(|it| it.host == view.host && !it.active);
    match presence_of(record, &view.host) {
        Err(Dead::Elsewhere) if history.was_bound && is_inactive_here() => Err(Dead::Evicted),
        other => other,
    }
}

/// Nova tells the server only of the parent's migration.
fn leaves_with_its_parent(view: &View, attachment: Option<&Attachment>) -> bool {
    let Some(&Attachment::Parent(parent)) = attachment else { return false };
    view.record(parent)
        .found()
        .is_some_and(|it| presence_of(it, &view.host) == Ok(Presence::Leaving))
}

/// Whether `wanted` is a VLAN's segment with another segmentation id, for all of that VLAN's ports.
fn is_renumbered(view: &View, vlan: LocalVlan, wanted: &Segment) -> bool {
    view.vlans.manager.by_vlan(vlan).is_some_and(|mapping| {
        let mut renumbered = mapping.segment.clone();
        renumbered.segmentation_id = wanted.segmentation_id;
        let moves = |&port| view.world.segment(port).as_ref() == Some(wanted);
        mapping.segment != *wanted && renumbered == *wanted && mapping.vif_ports.iter().all(moves)
    })
}

impl PortPlan {
    /// The port's wiring on a VLAN, and what the firewall needs to know of it.
    pub(super) fn on(
        self,
        vlan: LocalVlan,
        view: &View,
        id: PortId,
        attachment: Option<&Attachment>,
    ) -> Option<(Wiring, FilteredPort)> {
        let (vif, record) = (view.vif(id)?, view.record(id).found()?);
        let Self { presence, segment, path, qos_policy, .. } = self;
        let is_leaving = presence == Presence::Leaving || leaves_with_its_parent(view, attachment);
        let wiring = Wiring {
            presence,
            segment,
            path,
            vlan,
            interface: vif.interface,
            ofport: vif.ofport?,
            mac: vif.mac.unwrap_or(record.mac),
            uplink: path.bridge().and_then(|bridge| view.links()[bridge].inner),
            is_on_several_hosts: moves_with_its_router(record)
                || is_leaving
                || matches!(presence, Presence::Arriving | Presence::Visiting),
            filter: None,
            qos_policy,
        };
        let mut filtered = filtered_port(record, wiring.ofport, vlan, wiring.mac);
        filtered.uplink = wiring.uplink;
        filtered.replicated = wiring.is_on_several_hosts;
        filtered.leaving = is_leaving;
        Some((wiring, filtered))
    }
}

/// What the firewall needs to know of Neutron's record of a port.
pub(crate) fn filtered_port(
    record: &Port,
    ofport: OfPort,
    vlan: LocalVlan,
    mac: MacAddr,
) -> FilteredPort {
    let mut filtered = FilteredPort::new(ofport, vlan, mac);
    filtered.fixed_ips = record.fixed_ips.iter().map(|fixed| fixed.ip).collect();
    filtered.address_pairs = record.address_pairs.iter().map(address_pair).collect();
    filtered.groups = record.security_groups.iter().copied().gather();
    filtered.port_security = record.port_security;
    filtered.trusted = record.device_owner.starts_with("network:");
    filtered
}

pub(crate) fn has_linux_bridge(vif: &Vif) -> bool {
    vif.name.starts_with(BRIDGED_PREFIX)
}
