//! The OpenFlow tables and registers, declared once.
//!
//! The numbers are those of Neutron's own agent, so that either agent can replace the other
//! under traffic and an operator's knowledge of the tables carries over.

use ovs_lib::flow::{Cookie, Field, FlowKey, OfPort, Subfield, TableId};
use ovs_lib::openflow::TableSettings;

/// Marks every flow of ours. It never changes, so a restart has nothing to rewrite.
pub const COOKIE: Cookie = Cookie(0x6e65_7574_726f_6e01);

/// How far a packet is through QoS.
pub(crate) const REG_QOS: Field = Field::reg(1);
/// Set once the agent has its copy of a router solicitation. QoS leaves this bit free.
pub const SOLICITATION_COPIED: Subfield = Subfield::new(REG_QOS, 31, 1);
/// Set once the agent has been told where a source address is. QoS leaves this bit free too.
pub const SOURCE_REPORTED: Subfield = Subfield::new(REG_QOS, 30, 1);
/// Set by the default flow of [`int::BANDWIDTH`], until Neutron's agent starts and overwrites that.
pub(crate) const STILL_OURS: Subfield = Subfield::new(REG_QOS, 29, 1);
/// The OpenFlow port of the VIF whose filter a packet is in.
pub const REG_PORT: Field = Field::reg(5);
/// The packet's local VLAN, which is also its conntrack zone.
pub const REG_VLAN: Field = Field::reg(6);
/// The VLAN in a packet's tag, without the bit that says that there is a tag.
pub(crate) const VLAN_ID: Subfield = Subfield::new(Field::VLAN_TCI, 0, 12);
/// The bit of a connection's label that tells a recorded connection from a refused one.
pub const LABEL_RECORDED: Subfield = Subfield::new(Field::CT_LABEL, 127, 1);

/// How long a learned flow lasts after its address was last heard from.
pub const LEARNED_SECONDS: u16 = 300;

macro_rules! tables {
    ($($(#[$doc:meta])* $name:ident = $number:literal,)*) => {
        $($(#[$doc])* pub const $name: super::TableId = super::TableId($number);)*

        /// The tables that the agent owns on this bridge. It leaves all others alone.
        pub const OWNED: &[super::TableId] = &[$($name),*];
    };
}

/// The integration bridge, where VIFs are plugged.
pub mod int {
    use super::{Field, FlowKey, OfPort, REG_PORT, REG_VLAN, TableId, TableSettings};

    tables! {
        /// Sorts packets by the port that they came in on.
        CLASSIFY = 0,
        /// Gives a routed packet from a tunnel its gateway's source address.
        DVR_FROM_TUNNEL = 1,
        /// Gives a routed packet from a physical network its gateway's source address.
        DVR_FROM_PHYSICAL = 2,
        /// Hands an ARP reply from a tunnel to the distributed router that asked.
        DVR_ARP_FROM_TUNNEL = 3,
        /// Hands an ARP reply from a physical network to the distributed router that asked.
        DVR_ARP_FROM_PHYSICAL = 4,
        /// Holds one flow, whose absence tells Neutron's agent that the switch restarted.
        CANARY = 23,
        /// Checks the addresses claimed in ARP and neighbour advertisements.
        ARP_SPOOF = 24,
        /// Checks source MAC addresses.
        MAC_SPOOF = 25,
        /// Where a VIF's packets go once their source has been checked.
        LOCAL_EGRESS = 30,
        /// Neutron's local IP extension.
        LOCAL_IP = 31,
        /// Packet rate meters.
        PACKET_RATE = 58,
        /// Bandwidth meters.
        BANDWIDTH = 59,
        /// Enters a port's filter, or else switches the packet.
        DISPATCH = 60,
        /// Delivers to a local MAC address without flooding.
        DIRECT_LOCAL = 61,
        /// Delivers to a network's uplink without flooding.
        DIRECT_UPLINK = 62,
        /// Checks the source of what a VIF sends.
        EGRESS_BASE = 71,
        /// Egress security group rules.
        EGRESS_RULES = 72,
        /// Sends accepted egress on, through the ingress filter of a local destination.
        EGRESS_ACCEPTED = 73,
        /// Sees each packet whose connection is about to be recorded, with its zone in
        /// [`REG_VLAN`].
        ///
        /// It and [`RECORDED`] share the DHCP responder's tables, because Neutron's agent sweeps
        /// only tables that it knows. Packets for the responder have no zone.
        NEW_CONNECTION = 77,
        /// Counts the connections that were recorded in a zone that is near its limit.
        RECORDED = 78,
        /// What a VIF may always receive.
        INGRESS_BASE = 81,
        /// Ingress security group rules.
        INGRESS_RULES = 82,
        /// Sees accepted egress.
        EGRESS_HOOK = 91,
        /// Sees accepted ingress.
        INGRESS_HOOK = 92,
        /// Sees what the filters, the gates and anti-spoofing drop.
        DROP_HOOK = 93,
        /// Switches accepted egress.
        EGRESS_OUTPUT = 94,
    }

    /// Holds only what the bridge learns, by [`REG_VLAN`] and destination address. It is not among
    /// [`OWNED`], so it is never dumped or monitored, and no desired flow may be in it.
    pub const LEARNED: TableId = TableId(63);

    /// Holds only the learned flows that [count drops](crate::firewall::drops), and is not owned either.
    pub const DROP_COUNTERS: TableId = TableId(64);

    /// The port that a flow is private to, so that it can be loaded ahead of the port's other flows.
    ///
    /// A packet meets these flows only inside the port's filter, whose ways in are in other tables,
    /// or once it has been dropped.
    pub fn private_to(key: &FlowKey) -> Option<OfPort> {
        match key.table {
            EGRESS_BASE => key.matches.get_in_port(),
            EGRESS_RULES | INGRESS_RULES | DROP_HOOK => {
                key.matches.get(REG_PORT)?.try_into().ok().map(OfPort::new)
            }
            _ => None,
        }
    }

    /// The tables that need settings, on a bridge that may learn so many addresses.
    pub fn settings(addresses: u32) -> Vec<(TableId, TableSettings)> {
        let prefixes =
            |ipv6| TableSettings::default().prefixes([Field::IPV4_SRC, Field::IPV4_DST, ipv6]);
        vec![
            (LEARNED, TableSettings::default().evicting(addresses, REG_VLAN.into())),
            (EGRESS_BASE, prefixes(Field::IPV6_SRC)),
            (EGRESS_RULES, prefixes(Field::IPV6_DST)),
            (INGRESS_RULES, prefixes(Field::IPV6_SRC)),
        ]
    }
}

/// The tunnel bridge.
pub mod tun {
    use super::{TableId, TableSettings, VLAN_ID};

    tables! {
        /// Sorts packets by the port that they came in on.
        CLASSIFY = 0,
        /// Hides a distributed router's address behind the host's.
        DVR_OUT = 1,
        /// Sorts what the integration bridge sends, by destination.
        FROM_LOCAL = 2,
        /// Maps a GRE key to a local VLAN.
        FROM_GRE = 3,
        /// Maps a VXLAN VNI to a local VLAN.
        FROM_VXLAN = 4,
        /// Maps a Geneve VNI to a local VLAN.
        FROM_GENEVE = 6,
        /// Keeps other hosts' router addresses from being learned.
        DVR_IN = 9,
        /// Learns where a source address lives.
        LEARN = 10,
        /// Sends to the one host that has the destination.
        UNICAST = 20,
        /// Answers ARP for remote ports.
        ARP_RESPONDER = 21,
        /// Sends to every host on the network.
        FLOOD = 22,
    }

    /// The priority of the flows that the switch learns into [`UNICAST`]. They are not ours.
    pub const LEARNED_PRIORITY: u16 = 1;

    /// The tables that need settings, on a bridge that may learn so many addresses. The agent's own
    /// flows in a table come on top of its limit.
    ///
    /// The `learn` action's own limit would not do: the switch counts the table for each new address,
    /// and at the limit no network could learn that an address has moved.
    pub fn settings(addresses: u32) -> Vec<(TableId, TableSettings)> {
        vec![(UNICAST, TableSettings::default().evicting(addresses, VLAN_ID))]
    }
}

/// A physical bridge.
pub mod phys {
    tables! {
        /// Sorts packets by the port that they came in on, and translates local VLANs.
        CLASSIFY = 0,
        /// Hides a distributed router's address behind the host's.
        DVR_OUT = 1,
        /// Translates local VLANs, where routing is distributed.
        DVR_TRANSLATE = 2,
        /// Keeps other hosts' router addresses from being learned.
        DVR_IN = 3,
    }
}
