//! What a filtered port sends, up to its rules: the checks of its source, and control traffic.

use neutron_types::MacAddr;
use ovs_lib::flow::{Action, CtState, Field, Flow, OfPort, eth_type, ip_proto};

use super::drops::refuse;
use super::state::{
    BY_RECORD, Conditions, EXCEPTION, FROM_MANAGED, GENERAL, INSPECTED, LEARNS, NOT_BY_RECORD,
    OTHERWISE, SPECIFIC, STATELESS, Stage, TRACKED,
};
use super::switching::{HandBack, accept, access_port, dispatch};
use super::verdict::{matching, reply, request, to_rules};
use crate::common::{NEIGHBOUR_ADVERTISEMENT, icmpv6};
use crate::firewall::drops::Reason;
use crate::firewall::essential::{self, Control};
use crate::firewall::spoofing::{advertisement, claim, probe};
use crate::firewall::{AddressPair, Direction, Family, FilteredPort, Policy, Settings};
use crate::tables::int;

/// Leads what a filtered port sends into its filter.
pub(super) fn entry(policy: &Policy, port: &FilteredPort) -> Flow {
    let may_move = port.replicated || port.address_pairs.iter().any(|pair| pair.mac != port.mac);
    let flags =
        [Some(FROM_MANAGED), STATELESS.when(policy.is_stateless(port)), LEARNS.when(may_move)];
    let begin = Stage::Source.enter(flags.into_iter().flatten());
    dispatch(port.ofport, port.vlan, begin, int::EGRESS_BASE, HandBack::PortByPort)
}

/// One thing that a filtered port may send as.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Source {
    Mac(MacAddr),
    Address(AddressPair),
}

impl Source {
    /// In ascending order.
    pub(super) fn of(port: &FilteredPort) -> Box<[Self]> {
        let macs = port.macs().into_iter().map(Self::Mac);
        macs.chain(port.sources().into_iter().map(Self::Address)).collect()
    }

    pub(super) fn flows(self, ofport: OfPort) -> [Flow; 2] {
        let table = int::EGRESS_BASE;
        let at = |stage: Stage| stage.matches().in_port(ofport);
        let (sent, claimed) = match self {
            Self::Mac(mac) => {
                let own = at(Stage::Source).eth_src(mac);
                (Flow::new(table, GENERAL, own, Stage::OwnMac.run(table)), probe(mac))
            }
            Self::Address(pair) => {
                let own = at(Stage::Source).eth_src(pair.mac).ip_src(pair.network);
                (Flow::new(table, SPECIFIC, own, Stage::OwnAddress.run(table)), pair)
            }
        };
        let stage = Family::of(claimed.network).pick(Stage::Source, Stage::Target);
        [sent, Flow::new(table, SPECIFIC, claim(at(stage), claimed), accept())]
    }
}

/// The flows around those of each [`Source`].
pub(super) fn base(settings: &Settings) -> Vec<Flow> {
    let table = int::EGRESS_BASE;
    let accept = |matches| Flow::new(table, SPECIFIC, matches, accept());
    let forbid = |matches| refuse(table, SPECIFIC, matches, Reason::Forbidden);
    let mut flows = vec![
        refuse(table, OTHERWISE, Stage::Source.matches(), Reason::Spoofed),
        refuse(table, OTHERWISE, Stage::OwnMac.matches(), Reason::EtherType),
        refuse(table, OTHERWISE, Stage::OwnAddress.matches(), Reason::Forbidden),
        refuse(table, OTHERWISE, Stage::Target.matches(), Reason::Spoofed),
    ];
    flows.extend([eth_type::IPV4, eth_type::IPV6, eth_type::ARP].map(|kind| {
        refuse(table, OTHERWISE + 1, Stage::OwnMac.matches().eth_type(kind), Reason::Spoofed)
    }));
    flows.extend(access_port(table, Stage::Source));

    let other_types = settings.permitted_ethertypes.iter().chain([&eth_type::RARP]);
    flows.extend(other_types.map(|&kind| accept(Stage::OwnMac.matches().eth_type(kind))));
    for family in Family::BOTH {
        let unaddressed = Stage::OwnMac.matches().ip_src(family.unspecified());
        let starting = essential::unaddressed(family).iter();
        flows.extend(starting.map(|&control| accept(matching(unaddressed.clone(), control))));

        let own = || Stage::OwnAddress.matches().family(family);
        for &control in essential::allowed(Direction::Egress, family) {
            let matches = matching(own(), control);
            if control == Control::Icmpv6(NEIGHBOUR_ADVERTISEMENT) {
                let target = Stage::Target.run(table);
                flows.push(Flow::new(table, SPECIFIC + 1, advertisement(own()), target));
                flows.push(forbid(matches));
            } else {
                flows.push(accept(matches));
            }
        }
        let forbidden = essential::forbidden(family).iter();
        flows.extend(forbidden.map(|&control| forbid(matching(own(), control))));
        flows.extend(to_rules(table, own(), Direction::Egress));
    }
    flows.extend(fragments());
    flows
}

/// A fragment hides its transport header from the flows of [`base`], so what they would have
/// stopped is looked for again behind the tracker.
///
/// The kernel datapath shows the whole packet there, and sends it on whole if it is no longer than
/// its longest fragment. The userspace datapath forwards the fragments and shows only their
/// connection. It finds none for neighbour discovery, or for fragments too small to reassemble.
fn fragments() -> Vec<Flow> {
    let table = int::EGRESS_RULES;
    let at = || Stage::Reassembled.matches();
    let mut refused = vec![icmpv6(at(), NEIGHBOUR_ADVERTISEMENT)];
    for family in Family::BOTH {
        let ip = || at().family(family);
        for &control in essential::forbidden(family) {
            let unreadable = ip().ip_proto(control.protocol()).fragment();
            let unreadable =
                unreadable.ct_state(CtState::TRACKED | CtState::INVALID, CtState::NONE);
            refused.extend([matching(ip(), control), unreadable]);
            let Control::Udp { src, dst } = control else { continue };
            for (leg, src, dst) in [(request(ip()), src, dst), (reply(ip()), dst, src)] {
                let udp = leg.with(Field::CT_NW_PROTO, ip_proto::UDP);
                refused.push(udp.with(Field::CT_TP_SRC, src).with(Field::CT_TP_DST, dst));
            }
        }
    }
    let doubtful = Stage::Rules.matches().is(TRACKED).unless(INSPECTED);
    let cleared: Vec<Action> =
        [INSPECTED.set()].into_iter().chain(Stage::Rules.run(table)).collect();
    let mut flows = vec![
        Flow::new(table, EXCEPTION + 1, doubtful, Stage::Reassembled.run(table)),
        Flow::new(table, NOT_BY_RECORD, at(), cleared),
    ];
    flows.extend(
        refused.into_iter().map(|matches| refuse(table, BY_RECORD, matches, Reason::Forbidden)),
    );
    flows
}
