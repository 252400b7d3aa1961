//! Reading matches and flows.

use std::str::FromStr;

use super::parse_actions::read_actions;
use super::words::{self, Item, Items, number};
use super::{PROTOCOLS, Resolver};
use crate::flow::error::excerpt;
use crate::flow::eth_type::{ARP, IPV4, RARP};
use crate::flow::ip_proto::{ICMPV6, IGMP, SCTP, UDP};
use crate::flow::{Cookie, Field, Flow, FlowKey, Match, ParseFlowError, TableId};

/// The priority of a flow that names none.
pub(super) const DEFAULT_PRIORITY: u16 = 0x8000;

/// Words in a dump that tell a flow's history, not what it is.
const HISTORY: [&str; 6] =
    ["duration", "n_packets", "n_bytes", "idle_age", "hard_age", "reset_counts"];

/// Reads conditions such as `tcp,nw_dst=10.0.0.0/8,tp_dst=22`.
///
/// Unlike `ovs-ofctl`, this keeps a field that lacks its prerequisites, so that the switch refuses
/// the flow instead of matching more than was written.
impl FromStr for Match {
    type Err = ParseFlowError;

    fn from_str(text: &str) -> Result<Self, ParseFlowError> {
        read_match(text, &Resolver::numeric(), |_| Ok(false))
    }
}

/// Reads a match with its `table` and `priority`.
impl FromStr for FlowKey {
    type Err = ParseFlowError;

    fn from_str(text: &str) -> Result<Self, ParseFlowError> {
        read_key(text, &Resolver::numeric(), |_| Ok(false))
    }
}

/// Reads what `ovs-ofctl add-flow` takes, or a line of `ovs-ofctl --no-names dump-flows`.
impl FromStr for Flow {
    type Err = ParseFlowError;

    fn from_str(text: &str) -> Result<Self, ParseFlowError> {
        read_flow(text, &Resolver::numeric())
    }
}

pub(crate) fn read_flow(text: &str, resolver: &Resolver<'_>) -> Result<Flow, ParseFlowError> {
    read_flow_with(text, resolver, |_| Ok(false))
}

/// Reads a flow from the items that `claim` does not take for itself.
pub(crate) fn read_flow_with<'a>(
    text: &'a str,
    resolver: &Resolver<'_>,
    mut claim: impl FnMut(Item<'a>) -> Result<bool, ParseFlowError>,
) -> Result<Flow, ParseFlowError> {
    let (head, actions) = words::split_once(text, "actions=")
        .or_else(|| words::split_once(text, "action="))
        .ok_or(ParseFlowError::MissingActions)?;
    let (mut cookie, mut idle_timeout, mut hard_timeout) = (0, 0, 0);
    let key = read_key(head, resolver, |item| {
        match item.name {
            "cookie" => cookie = item.read(number)?,
            "idle_timeout" => idle_timeout = item.read(number)?,
            "hard_timeout" => hard_timeout = item.read(number)?,
            name => return Ok(claim(item)? || HISTORY.contains(&name)),
        }
        Ok(true)
    })?;
    let actions = read_actions(actions, &key.matches, resolver)?;
    let flow = Flow::from_key(key, actions);
    Ok(Flow { cookie: Cookie(cookie), idle_timeout, hard_timeout, ..flow })
}

fn read_key<'a>(
    text: &'a str,
    resolver: &Resolver<'_>,
    mut claim: impl FnMut(Item<'a>) -> Result<bool, ParseFlowError>,
) -> Result<FlowKey, ParseFlowError> {
    let (mut table, mut priority) = (TableId(0), DEFAULT_PRIORITY);
    let matches = read_match(text, resolver, |item| {
        match item.name {
            "table" => table = item.read(|text| resolver.table(text))?,
            "priority" => priority = item.read(number)?,
            _ => return claim(item),
        }
        Ok(true)
    })?;
    Ok(FlowKey { table, priority, matches })
}

/// Reads as conditions the items that `claim` does not take for itself.
fn read_match<'a>(
    text: &'a str,
    resolver: &Resolver<'_>,
    mut claim: impl FnMut(Item<'a>) -> Result<bool, ParseFlowError>,
) -> Result<Match, ParseFlowError> {
    let mut items = Items(text);
    let mut conditions = Vec::new();
    while let Some(item) = items.next()? {
        if !claim(item)? {
            conditions.push(item);
        }
    }
    // Some names depend on the protocol, which may be written after them.
    conditions.sort_by_key(|item| match item.name {
        "nw_proto" => 1,
        "nw_src" | "nw_dst" | "tp_src" | "tp_dst" | "icmp_type" | "icmp_code" => 2,
        _ => 0,
    });
    conditions
        .into_iter()
        .try_fold(Match::new(), |matches, item| add_condition(matches, item, resolver))
}

fn add_condition(
    matches: Match,
    item: Item<'_>,
    resolver: &Resolver<'_>,
) -> Result<Match, ParseFlowError> {
    if let Some(&(_, eth_type, ip_proto)) = PROTOCOLS.iter().find(|(name, ..)| *name == item.name) {
        return item.bare(ip_proto.into_iter().fold(matches.eth_type(eth_type), Match::ip_proto));
    }
    match item.name {
        "eth" => item.bare(matches.with(Field::PACKET_TYPE, 0)),
        "igmp" => item.bare(matches.eth_type(IPV4).ip_proto(IGMP)),
        "dl_vlan" => item.read(|text| match number::<u16>(text)? {
            0xffff => Some(matches.untagged()),
            id => (id <= 0xfff).then(|| matches.vlan(id)),
        }),
        "dl_vlan_pcp" | "vlan_pcp" => {
            let priority = item.read(|text| words::constant(Field::VLAN_PCP, text, resolver))?;
            Ok(matches.tagged().with(Field::VLAN_PCP, priority))
        }
        "packet_type" => item.read(|text| {
            let (namespace, kind) = text.strip_prefix('(')?.strip_suffix(')')?.split_once(',')?;
            let [namespace, kind] = [number::<u16>(namespace)?, number(kind)?].map(u32::from);
            Some(matches.with(Field::PACKET_TYPE, namespace << 16 | kind))
        }),
        "unknown_field" => {
            matches.with_unknown(&item.read(unknown_entry)?).ok_or(ParseFlowError::TooManyFields)
        }
        name if name.contains('[') => {
            let bits = words::subfield(name).ok_or_else(|| unknown_field(name))?;
            Ok(matches.bits(bits, item.read(|text| words::fitting(bits, text))?))
        }
        name => {
            let field = field_named(name, &matches).ok_or_else(|| unknown_field(name))?;
            if field.is_tunnel_option() && item.value != "*" {
                return item.read(|text| tunnel_option(matches, field, text));
            }
            let (value, mask) = item.read(|text| words::condition(field, text, resolver))?;
            Ok(matches.masked(field, value, mask))
        }
    }
}

/// A condition of any length. With no value, the option need only be present.
fn tunnel_option(matches: Match, field: Field, text: &str) -> Option<Match> {
    match text.split_once('/') {
        None if text.is_empty() => matches.with_option(field, &[], Some(&[])),
        None => matches.with_option(field, &words::long_number(text)?, None),
        Some((value, mask)) => matches.with_option(
            field,
            &words::long_number(value)?,
            Some(&words::long_number(mask)?),
        ),
    }
}

/// One whole wire entry, in hex, whose field has no name here.
fn unknown_entry(text: &str) -> Option<Vec<u8>> {
    let entry = words::bytes(text)?;
    let (header, payload) = entry.split_first_chunk::<4>()?;
    let unknown = Field::split_header(&entry).is_none();
    (unknown && payload.len() == usize::from(header[3])).then_some(entry)
}

pub(super) fn unknown_field(name: &str) -> ParseFlowError {
    ParseFlowError::UnknownField(excerpt(name))
}

/// The field that a name means for the protocol in `matches`.
pub(super) fn field_named(name: &str, matches: &Match) -> Option<Field> {
    let eth_type = matches.get(Field::ETH_TYPE).map(|eth_type| eth_type as u16);
    let ip_proto = matches.get(Field::IP_PROTO).map(|ip_proto| ip_proto as u8);
    Some(match (name, eth_type, ip_proto) {
        ("nw_src", Some(ARP | RARP), _) => Field::ARP_SPA,
        ("nw_dst", Some(ARP | RARP), _) => Field::ARP_TPA,
        ("nw_proto", Some(ARP | RARP), _) => Field::ARP_OP,
        ("tp_src", _, Some(UDP)) => Field::UDP_SRC,
        ("tp_dst", _, Some(UDP)) => Field::UDP_DST,
        ("tp_src", _, Some(SCTP)) => Field::SCTP_SRC,
        ("tp_dst", _, Some(SCTP)) => Field::SCTP_DST,
        ("icmp_type", _, Some(ICMPV6)) => Field::ICMPV6_TYPE,
        ("icmp_code", _, Some(ICMPV6)) => Field::ICMPV6_CODE,
        _ => return Field::from_name(name),
    })
}
