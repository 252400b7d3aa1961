//! The integration bridge: VIFs are access ports, and each segment is one local VLAN.

use neutron_types::LocalVlan;
use ovs_lib::flow::{Action, Field, Flow, OfPort, Subfield, eth_type};

use crate::common::{any, drop, from, goto, normal};
use crate::firewall::drops::{Reason, refuse_sent};
use crate::physical::ProviderSegment;
use crate::tables::{STILL_OURS, int};

/// The priority of a [`gate`]: above all that could carry a VIF's packets.
pub const GATE_PRIORITY: u16 = u16::MAX - 1;
const HIDDEN_TAG: u16 = GATE_PRIORITY - 1;

/// The path of a packet that no feature claims, down to ordinary switching.
pub fn base() -> Vec<Flow> {
    base_ending_in([goto(int::BANDWIDTH, 0, any(), int::DISPATCH), normal(int::DISPATCH, 1, any())])
}

/// The same path where [flows switch everything](crate::firewall::Settings::flows_switch_everything).
/// It ends in a drop, so a VIF that the agent has not seen reaches nothing.
pub fn closed_base() -> Vec<Flow> {
    let onward = [Action::load(STILL_OURS, 1), Action::GotoTable(int::DISPATCH)];
    base_ending_in([Flow::new(int::BANDWIDTH, 0, any(), onward), drop(int::DISPATCH, 1, any())])
}

/// Past a [`closed_base`], leaves a port that is not Neutron's to ordinary switching, unless it is on
/// a segment.
pub fn foreign_port(port: OfPort) -> Flow {
    normal(int::DISPATCH, 2, from(port))
}

fn base_ending_in([onward, last]: [Flow; 2]) -> Vec<Flow> {
    // The switch reads one tag, and shows a second as the Ethernet type. Behind a priority tag, the
    // second would pass for payload here, and name another VLAN to a switch that removes the first.
    let hidden =
        |tag| refuse_sent(int::CLASSIFY, HIDDEN_TAG, any().eth_type(tag), Reason::EtherType);
    vec![
        drop(int::CLASSIFY, u16::MAX, any().vlan(LocalVlan::DEAD_TAG)),
        hidden(eth_type::VLAN),
        hidden(eth_type::SERVICE_VLAN),
        goto(int::CLASSIFY, 0, any(), int::PACKET_RATE),
        drop(int::CANARY, 0, any()),
        refuse_sent(int::ARP_SPOOF, 0, any(), Reason::Spoofed),
        refuse_sent(int::MAC_SPOOF, 0, any(), Reason::Spoofed),
        goto(int::LOCAL_EGRESS, 0, any(), int::PACKET_RATE),
        goto(int::LOCAL_IP, 0, any(), int::PACKET_RATE),
        goto(int::PACKET_RATE, 0, any(), int::BANDWIDTH),
        onward,
        last,
        normal(int::DIRECT_UPLINK, 3, any()),
    ]
}

/// Drops all that a VIF sends. Where a VIF's tag matters, it stands until the switch has confirmed
/// that tag, so a VIF never sends with a filter and a tag that do not belong together.
pub fn gate(vif: OfPort) -> Flow {
    refuse_sent(int::CLASSIFY, GATE_PRIORITY, from(vif), Reason::DeadPort)
}

/// Drops the tagged frames of every port that has no flow to pass them, as a [`trunk`] has. A VIF is
/// a trunk for all local VLANs until the agent has seen it, and could otherwise send into any.
///
/// There is one flow for each bit of the VLAN, so that priority tags pass.
pub fn unknown_trunks() -> Vec<Flow> {
    let with_bit = |bit| any().tagged().bits(Subfield::new(Field::VLAN_TCI, bit, 1), 1);
    (0..12).map(|bit| refuse_sent(int::CLASSIFY, 1, with_bit(bit), Reason::EtherType)).collect()
}

/// Passes the tagged frames of a port that is meant to carry local VLANs.
pub fn trunk(port: OfPort) -> Flow {
    goto(int::CLASSIFY, 2, from(port), int::PACKET_RATE)
}

/// Drops what comes from a physical bridge, unless a [`segment`] claims it. This keeps provider
/// VLANs from being taken for local ones, and one uplink from reaching another.
pub fn physical_link(link: OfPort) -> Flow {
    drop(int::CLASSIFY, 2, from(link))
}

/// Moves what comes from a physical bridge on `segment` to its local VLAN.
pub fn segment(link: OfPort, segment: ProviderSegment) -> Flow {
    let actions = segment.localize().chain([Action::GotoTable(int::PACKET_RATE)]);
    Flow::new(int::CLASSIFY, 3, segment.arriving(link), actions)
}
