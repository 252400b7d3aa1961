//! Anti-spoofing below IP, for the drivers that do not filter in the switch.

use std::collections::BTreeSet;

use ipnet::IpNet;
use ovs_lib::flow::{Field, Flow, Match, eth_type};

use super::{Changes, Family, FilteredPort, Policy};
use crate::common::{NEIGHBOUR_ADVERTISEMENT, any, drop, from, goto, icmpv6};
use crate::tables::int;
use crate::{Ledger, Owner};

/// Holds each secured port to its own MAC addresses, and to its own IP addresses in ARP and
/// neighbour advertisements. The `noop` and `iptables_hybrid` drivers both use it.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct AntiSpoofing;

impl AntiSpoofing {
    /// Brings the integration bridge's `ledger` up to date with `changes`.
    pub fn update(&mut self, policy: &Policy, changes: &Changes, ledger: &mut Ledger) {
        for &id in &changes.ports {
            let port = policy.port(id).filter(|port| port.is_secured());
            ledger.set(Owner::AntiSpoofing(id), port.map(flows).unwrap_or_default());
        }
    }
}

fn flows(port: &FilteredPort) -> Vec<Flow> {
    let sent = || from(port.ofport);
    let mut flows = vec![
        goto(int::CLASSIFY, 10, sent().eth_type(eth_type::ARP), int::ARP_SPOOF),
        goto(int::CLASSIFY, 10, icmpv6(sent(), NEIGHBOUR_ADVERTISEMENT), int::ARP_SPOOF),
        goto(int::CLASSIFY, 9, sent(), int::MAC_SPOOF),
        // iptables does not see a frame with a priority tag, yet an access port would take it in.
        drop(int::MAC_SPOOF, 3, any().tagged().in_port(port.ofport)),
    ];
    let claims = arp_senders(port, &sent()).chain(advertised_targets(port, &sent()));
    flows.extend(claims.map(|claim| goto(int::ARP_SPOOF, 2, claim, int::MAC_SPOOF)));
    let macs = port.macs().into_iter();
    flows.extend(macs.map(|mac| goto(int::MAC_SPOOF, 2, sent().eth_src(mac), int::LOCAL_EGRESS)));
    flows
}

/// The ARP that a port may send. A probe for a duplicate address has no sender address.
pub(super) fn arp_senders(
    port: &FilteredPort,
    base: &Match,
) -> impl Iterator<Item = Match> + use<> {
    let own = port.sources().into_iter().map(|pair| (pair.mac, pair.network));
    let probes = port.macs().into_iter().map(|mac| (mac, Family::V4.unspecified()));
    let arp = base.clone().eth_type(eth_type::ARP);
    let senders = own.filter(|(_, network)| matches!(network, IpNet::V4(_))).chain(probes);
    senders.map(move |(mac, network)| within(arp.clone().eth_src(mac), Field::ARP_SPA, network))
}

/// The neighbour advertisements that a port may send.
pub(super) fn advertised_targets(
    port: &FilteredPort,
    base: &Match,
) -> impl Iterator<Item = Match> + use<> {
    let networks: BTreeSet<_> = port.sources().into_iter().map(|pair| pair.network).collect();
    let advertisement = icmpv6(base.clone(), NEIGHBOUR_ADVERTISEMENT);
    let targets = networks.into_iter().filter(|network| matches!(network, IpNet::V6(_)));
    targets.map(move |network| within(advertisement.clone(), Field::ND_TARGET, network))
}

/// Requires an address field to lie in a prefix.
pub(super) fn within(base: Match, field: Field, network: IpNet) -> Match {
    base.masked(field, network.addr(), network.netmask())
}
