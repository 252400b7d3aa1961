//! The QoS rules that flows enforce: DSCP marks, meters, and the choice of an uplink's queue.

use neutron_types::{LocalVlan, MacAddr};
use ovs_lib::flow::{Action, Field, Flow, Match, MeterId, OfPort, Subfield, TableId, eth_type};

use crate::common::{any, from};
use crate::firewall::Direction;
use crate::tables::{REG_PORT, REG_QOS, REG_VLAN, int};

/// The local VLAN of the VIF that sent the packet, which has no tag to tell it by.
const SENDER_VLAN: Subfield = Subfield::new(REG_QOS, 0, 12);
const IS_MARKED: Subfield = Subfield::new(REG_QOS, 12, 1);
/// Set while [`REG_PORT`] holds the port where the destination was last heard, or 0.
const IS_LOCATED: Subfield = Subfield::new(REG_QOS, 17, 1);

/// What a meter counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rate {
    /// Packets a second.
    Packets,
    /// Bits a second.
    Bits,
}

impl Rate {
    /// Its table, and the bit that says that the sender's or the receiver's meter has been applied.
    fn stage(self, direction: Direction) -> (TableId, Subfield) {
        let (table, bit) = match (self, direction) {
            (Self::Packets, Direction::Egress) => (int::PACKET_RATE, 13),
            (Self::Bits, Direction::Egress) => (int::BANDWIDTH, 14),
            (Self::Packets, Direction::Ingress) => (int::PACKET_RATE, 15),
            (Self::Bits, Direction::Ingress) => (int::BANDWIDTH, 16),
        };
        (table, Subfield::new(REG_QOS, bit, 1))
    }
}

/// Notes the segment that a VIF sends on, and perhaps the uplink's queue for what it sends.
/// Every VIF needs this, so that its packets count against a local receiver's limits.
pub fn sender(vif: OfPort, vlan: LocalVlan, queue: Option<u32>) -> Flow {
    let again = [Action::load(SENDER_VLAN, vlan.get()), Action::resubmit(int::CLASSIFY)];
    let actions = queue.map(Action::SetQueue).into_iter().chain(again);
    Flow::new(int::CLASSIFY, 201, from(vif).bits(SENDER_VLAN, 0), actions)
}

/// Gives the IP packets that a VIF sends this DSCP.
pub fn mark(vif: OfPort, dscp: u8) -> [Flow; 2] {
    [eth_type::IPV4, eth_type::IPV6].map(|family| {
        let actions = [
            Action::set(Field::IP_DSCP, dscp),
            Action::load(IS_MARKED, 1),
            Action::resubmit(int::CLASSIFY),
        ];
        Flow::new(int::CLASSIFY, 202, from(vif).eth_type(family).bits(IS_MARKED, 0), actions)
    })
}

/// A VIF's meter. It follows from the OpenFlow port, so there is nothing to allocate or restore.
pub fn meter_id(vif: OfPort, rate: Rate, direction: Direction) -> MeterId {
    let kind = 2 * u32::from(rate == Rate::Bits) + u32::from(direction == Direction::Ingress);
    MeterId(vif.get().saturating_mul(4).saturating_add(kind))
}

/// The VIF and the direction that a meter would be for, if it were one of [`meter_id`]'s.
pub fn meter_subject(MeterId(id): MeterId) -> (OfPort, Direction) {
    (OfPort::new(id / 4), if id % 2 == 1 { Direction::Ingress } else { Direction::Egress })
}

/// Meters what a VIF sends. The packet then meets its receiver's meter in the same table.
pub fn limit_sent(vif: OfPort, rate: Rate) -> Flow {
    meter(vif, rate, Direction::Egress, 101, from(vif))
}

/// Meters what is sent to a VIF. Only its own segment counts, so no other tenant can use up its limit.
pub fn limit_received(
    vif: OfPort,
    mac: MacAddr,
    vlan: LocalVlan,
    uplink: Option<OfPort>,
    rate: Rate,
) -> Vec<Flow> {
    let senders = senders(vlan, uplink);
    senders.map(|sent| meter(vif, rate, Direction::Ingress, 100, sent.eth_dst(mac))).collect()
}

/// Meters what is sent to an address pair's MAC address, while that was last heard from this VIF.
/// With `takes_unheard`, it also meters while the address has been heard from nowhere.
pub fn limit_received_by_pair(
    vif: OfPort,
    mac: MacAddr,
    vlan: LocalVlan,
    uplink: Option<OfPort>,
    rate: Rate,
    takes_unheard: bool,
) -> Vec<Flow> {
    let (table, is_metered) = rate.stage(Direction::Ingress);
    let locate = [
        Action::set(REG_VLAN, vlan),
        Action::resubmit(int::LEARNED),
        Action::load(IS_LOCATED, 1),
        Action::resubmit(table),
    ];
    let resume = [
        Action::set(REG_VLAN, 0),
        Action::set(REG_PORT, 0),
        Action::load(IS_LOCATED, 0),
        Action::load(is_metered, 1),
        Action::resubmit(table),
    ];
    let located = || any().bits(IS_LOCATED, 1);
    let mut flows = vec![Flow::new(table, 98, located(), resume.clone())];
    flows.extend(
        senders(vlan, uplink).map(|sent| {
            Flow::new(table, 97, sent.eth_dst(mac).bits(is_metered, 0), locate.clone())
        }),
    );
    let places = [vif.get()].into_iter().chain(takes_unheard.then_some(0));
    flows.extend(places.map(|place| {
        let matches = located().with(REG_VLAN, vlan).with(REG_PORT, place).eth_dst(mac);
        let meter = Action::Meter(meter_id(vif, rate, Direction::Ingress));
        Flow::new(table, 99, matches, [meter].into_iter().chain(resume.clone()))
    }));
    flows
}

/// What comes from a segment's local ports, and from its uplink.
fn senders(vlan: LocalVlan, uplink: Option<OfPort>) -> impl Iterator<Item = Match> {
    let remote = uplink.map(|link| from(link).vlan(vlan.get()));
    [any().bits(SENDER_VLAN, vlan.get())].into_iter().chain(remote)
}

fn meter(vif: OfPort, rate: Rate, direction: Direction, priority: u16, packets: Match) -> Flow {
    let (table, is_metered) = rate.stage(direction);
    let meter = Action::Meter(meter_id(vif, rate, direction));
    let actions = [meter, Action::load(is_metered, 1), Action::resubmit(table)];
    Flow::new(table, priority, packets.bits(is_metered, 0), actions)
}
