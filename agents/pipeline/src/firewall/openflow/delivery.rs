//! Where a frame goes, worked out from the ports rather than learned.
//!
//! A learning switch floods what it cannot place, and a flood passes no ingress filter. So frames
//! for a filtered port are always picked out first, and a filtered port's unicast is not flooded.

use std::net::IpAddr;

use neutron_types::{LocalVlan, MacAddr};
use ovs_lib::flow::{Action, Flow, Match};

use super::state::{COPIED, SECOND, Stage, THIRD, TRACKED, View, fragment, track};
use crate::common::{any, multicast, unicast};
use crate::firewall::{Family, FilteredPort, Policy};
use crate::tables::{REG_PORT, REG_VLAN, int};

/// How many ports on one host are sent the frames for an address that they share.
const MAX_SHARERS: usize = 32;

/// What picks out the frames for a local port.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Destination {
    Mac(MacAddr),
    /// Its IP address under a group MAC address, which would otherwise be flooded to it.
    Disguised(IpAddr),
}

impl Destination {
    pub(super) fn of(policy: &Policy, port: &FilteredPort) -> Vec<Self> {
        let macs = port.macs().into_iter().filter(|mac| !mac.is_multicast()).map(Self::Mac);
        let ips = port.fixed_ips.iter().filter(|_| policy.filters(port));
        macs.chain(ips.map(|&ip| Self::Disguised(ip))).collect()
    }

    fn matches(self, base: Match) -> Match {
        match self {
            Self::Mac(mac) => base.eth_dst(mac),
            Self::Disguised(ip) => multicast(base).ip_dst(ip.into()),
        }
    }
}

/// Delivers to the ports that have a destination, each through its own filter.
pub(super) fn destination(
    policy: &Policy,
    vlan: LocalVlan,
    destination: Destination,
    mut ports: Vec<&FilteredPort>,
) -> Vec<Flow> {
    // An address pair cannot draw away the traffic of the port whose own address it names.
    let owns = |port: &&FilteredPort| Destination::Mac(port.mac) == destination;
    if ports.iter().any(owns) {
        ports.retain(owns);
    }
    ports.truncate(MAX_SHARERS);
    if ports.is_empty() {
        return Vec::new();
    }

    let from_vif = destination.matches(any()).with(REG_VLAN, vlan);
    let from_link = destination.matches(any()).vlan(vlan);
    let outputs = || ports.iter().map(|port| Action::output(port.ofport));
    let direct = policy.settings().explicitly_egress_direct;
    let mut flows = Vec::new();
    if ports.iter().any(|port| policy.filters(port)) {
        let enter = if let [port] = ports[..] {
            enter(policy, port)
        } else {
            flows.extend(share(policy, vlan, destination, &ports));
            Stage::Shared.run(int::INGRESS_BASE).into()
        };
        let untag = [Action::PopVlan, Action::set(REG_VLAN, vlan)];
        flows.push(Flow::new(int::DISPATCH, 90, from_link, untag.into_iter().chain(enter.clone())));
        flows.push(Flow::new(int::EGRESS_ACCEPTED, 100, from_vif.clone(), enter));
        if direct && ports.iter().all(owns) {
            // No flow of ours leads here. During a hand-back, Neutron's agent sends replies and
            // ARP from its ports this way, and without this they would leave by the uplink.
            flows.push(Flow::new(int::EGRESS_OUTPUT, 12, from_vif, outputs()));
        }
        return flows;
    }

    let (untagged, tagged): (Vec<_>, Vec<_>) = if ports.iter().any(|port| port.replicated) {
        (vec![Action::NORMAL], vec![Action::NORMAL])
    } else {
        (outputs().collect(), [Action::PopVlan].into_iter().chain(outputs()).collect())
    };
    if let Destination::Mac(mac) = destination {
        flows.push(Flow::new(int::EGRESS_HOOK, 12, accepted(vlan).eth_dst(mac), untagged.clone()));
    }
    if direct {
        flows.push(Flow::new(int::EGRESS_OUTPUT, 12, from_vif, untagged));
        flows.push(Flow::new(int::EGRESS_OUTPUT, 12, from_link, tagged));
    }
    flows
}

/// Sends a filtered port's unicast for any other address wherever that address could be: towards
/// other hosts, and to the local ports that may use any address.
pub(super) fn segment(policy: &Policy, vlan: LocalVlan, ports: &[&FilteredPort]) -> Option<Flow> {
    let uplink = ports.iter().find(|port| policy.filters(port))?.uplink;
    let direct = policy.settings().explicitly_egress_direct && uplink.is_some();
    let open = ports.iter().filter(|port| !direct && !port.port_security && !port.trusted);
    let mut actions: Vec<_> = open.map(|port| Action::output(port.ofport)).collect();
    if let Some(uplink) = uplink {
        actions.extend([Action::push_vlan(), Action::set_vlan(vlan), Action::output(uplink)]);
    }
    Some(Flow::new(int::EGRESS_HOOK, 10, unicast(accepted(vlan)), actions))
}

fn accepted(vlan: LocalVlan) -> Match {
    Stage::Accepted.matches().with(REG_VLAN, vlan)
}

fn enter(policy: &Policy, port: &FilteredPort) -> Vec<Action> {
    if !policy.filters(port) {
        return vec![Action::output(port.ofport)];
    }
    let begin = Stage::Arriving.begin(View::of_port(policy.is_stateless(port)));
    vec![Action::set(REG_PORT, port.ofport), begin, Action::resubmit(int::INGRESS_BASE)]
}

/// Gives each of several ports a copy, as one's filter changes the registers and tracking state
/// that the next one needs. Fragments are tracked first: the kernel datapath reassembles them only
/// once, so every copy but one would be lost.
fn share(
    policy: &Policy,
    vlan: LocalVlan,
    destination: Destination,
    ports: &[&FilteredPort],
) -> Vec<Flow> {
    let table = int::INGRESS_BASE;
    let shared = || destination.matches(Stage::Shared.matches()).with(REG_VLAN, vlan);
    let copies = ports.iter().map(|port| Action::Clone(enter(policy, port).into()));
    let copies = [Action::load(COPIED, 1)].into_iter().chain(copies);
    let mut flows = vec![Flow::new(table, THIRD, shared(), copies)];
    for family in Family::BOTH {
        if !matches!(destination, Destination::Disguised(ip) if Family::of(ip) != family) {
            let untracked = shared().eth_type(family.eth_type()).bits(TRACKED, 0);
            flows.push(Flow::new(table, SECOND, fragment(untracked), track(table)));
        }
    }
    flows
}
