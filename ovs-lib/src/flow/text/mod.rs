//! The syntax of `ovs-ofctl`.

mod arguments;
mod group;
mod naming;
mod parse;
mod parse_actions;
mod print;
mod print_actions;
mod words;

pub(crate) use group::read_group;
pub(crate) use naming::{Named, Resolver};
pub(crate) use parse::{read_flow, read_flow_with};
pub use parse_actions::parse_actions;
pub use print_actions::DisplayActions;
pub(crate) use words::number;
#[cfg(feature = "client")]
pub(crate) use words::split_list;

use super::eth_type::{ARP, IPV4, IPV6, MPLS, MPLS_MULTICAST, RARP};
use super::ip_proto::{ICMP, ICMPV6, SCTP, TCP, UDP};

/// The most bytes in a match, or in a list of actions. Any flow that can be sent prints in less.
pub(super) const MAX_TEXT: usize = 1 << 20;

/// Words that stand for an Ethernet type and perhaps an IP protocol, the more exact ones first.
const PROTOCOLS: [(&str, u16, Option<u8>); 14] = [
    ("icmp", IPV4, Some(ICMP)),
    ("tcp", IPV4, Some(TCP)),
    ("udp", IPV4, Some(UDP)),
    ("sctp", IPV4, Some(SCTP)),
    ("icmp6", IPV6, Some(ICMPV6)),
    ("tcp6", IPV6, Some(TCP)),
    ("udp6", IPV6, Some(UDP)),
    ("sctp6", IPV6, Some(SCTP)),
    ("ip", IPV4, None),
    ("ipv6", IPV6, None),
    ("arp", ARP, None),
    ("rarp", RARP, None),
    ("mpls", MPLS, None),
    ("mplsm", MPLS_MULTICAST, None),
];

/// The names of flags, from bit 0 up.
pub(crate) const CT_STATES: &[&str] = &["new", "est", "rel", "rpl", "inv", "trk", "snat", "dnat"];
const TUNNEL_FLAGS: &[&str] = &["oam"];
const TCP_FLAGS: &[&str] =
    &["fin", "syn", "rst", "psh", "ack", "urg", "ece", "cwr", "ns", "[200]", "[400]", "[800]"];

/// The names of conditions on `ip_frag`, with their values and masks.
const FRAGMENTS: [(&str, u128, u128); 5] =
    [("no", 0, 3), ("yes", 1, 1), ("first", 1, 3), ("later", 3, 3), ("not_later", 0, 2)];

/// Connection-tracking helpers, with their control ports.
const ALGS: [(&str, u16); 2] = [("ftp", 21), ("tftp", 69)];
