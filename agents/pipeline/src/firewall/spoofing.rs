//! Anti-spoofing below IP, for the drivers that do not filter in the switch.

use ipnet::IpNet;
use neutron_types::MacAddr;
use ovs_lib::flow::{Field, Flow, Match, eth_type};

use super::drops::{Reason, refuse_sent};
use super::{AddressPair, Changes, Driver, Family, FilteredPort, Policy};
use crate::common::{ARP_REQUEST, NEIGHBOUR_ADVERTISEMENT, any, from, goto, icmpv6};
use crate::tables::int;
use crate::{Ledger, Owner};

/// Holds each secured port to its own MAC addresses, and to its own IP addresses in ARP and
/// neighbour advertisements. It leaves out the ports that the `openvswitch` driver filters.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct AntiSpoofing;

impl AntiSpoofing {
    /// Brings the integration bridge's `ledger` up to date with `changes`.
    pub fn update(&mut self, policy: &Policy, changes: &Changes, ledger: &mut Ledger) {
        for &id in &changes.ports {
            let port = policy.port(id).filter(|port| covers(policy, port));
            ledger.set(Owner::AntiSpoofing(id), port.map(flows).unwrap_or_default());
        }
    }
}

/// Whether a port gets these flows.
fn covers(policy: &Policy, port: &FilteredPort) -> bool {
    port.is_secured() && !policy.filters_with(port, Driver::OpenFlow)
}

fn flows(port: &FilteredPort) -> Vec<Flow> {
    let sent = || from(port.ofport);
    let mut flows = vec![
        goto(int::CLASSIFY, 10, sent().eth_type(eth_type::ARP), int::ARP_SPOOF),
        goto(int::CLASSIFY, 11, advertisement(sent()), int::ARP_SPOOF),
        refuse_sent(int::CLASSIFY, 10, icmpv6(sent(), NEIGHBOUR_ADVERTISEMENT), Reason::Forbidden),
        goto(int::CLASSIFY, 9, sent(), int::MAC_SPOOF),
        // iptables does not see a frame with a priority tag, yet an access port would take it in.
        refuse_sent(int::MAC_SPOOF, 3, any().tagged().in_port(port.ofport), Reason::EtherType),
    ];
    let sources = port.sources().into_iter().chain(port.macs().into_iter().map(probe));
    let claims = sources.map(|source| claim(sent(), source));
    flows.extend(claims.map(|claim| goto(int::ARP_SPOOF, 2, claim, int::MAC_SPOOF)));
    let macs = port.macs().into_iter();
    flows.extend(macs.map(|mac| goto(int::MAC_SPOOF, 2, sent().eth_src(mac), int::LOCAL_EGRESS)));
    flows
}

/// The ARP or the neighbour advertisements by which a port may lay claim to one of its sources.
pub(super) fn claim(base: Match, source: AddressPair) -> Match {
    let AddressPair { mac, network } = source;
    let arp =
        |base: Match| within(base.eth_type(eth_type::ARP).eth_src(mac), Field::ARP_SPA, network);
    match network {
        // The switch reads every field of an ARP packet as zero unless its hardware type is
        // Ethernet, yet Linux heeds IEEE 802 too. Only the operation tells that from a probe.
        _ if source == probe(mac) => arp(base).with(Field::ARP_OP, ARP_REQUEST),
        IpNet::V4(_) => arp(base),
        IpNet::V6(_) => within(advertisement(base), Field::ND_TARGET, network),
    }
}

/// A valid neighbour advertisement. The kernel datapath caches a flow that ignores the target,
/// unless both the type and the code were matched on the way to looking at it.
pub(super) fn advertisement(base: Match) -> Match {
    icmpv6(base, NEIGHBOUR_ADVERTISEMENT).with(Field::ICMPV6_CODE, 0u8)
}

/// What a probe for a duplicate address claims: it has no sender address.
pub(super) fn probe(mac: MacAddr) -> AddressPair {
    AddressPair::new(mac, Family::V4.unspecified())
}

/// Requires an address field to lie in a prefix.
pub(super) fn within(base: Match, field: Field, network: IpNet) -> Match {
    base.masked(field, network.addr(), network.netmask())
}
