//! Printing flows as `ovs-ofctl add-flow` reads them.

use std::fmt::{self, Display, Formatter};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use neutron_types::MacAddr;

use super::parse::field_named;
use super::{ALGS, CT_STATES, FRAGMENTS, PROTOCOLS, TCP_FLAGS};
use crate::flow::field::Style;
use crate::flow::matches::{Term, VLAN_PRESENT};
use crate::flow::value::ones;
use crate::flow::{
    Action, Controller, Ct, CtZone, Field, Flow, FlowFilter, FlowKey, FlowMod, Learn, LearnSource,
    LearnSpec, Match, Nat, NatSide, OfPort, PacketInReason, SetField, Subfield,
};

/// Writes items with commas between them.
struct List<'a, 'f> {
    out: &'a mut Formatter<'f>,
    separator: &'static str,
}

impl<'a, 'f> List<'a, 'f> {
    fn new(out: &'a mut Formatter<'f>) -> Self {
        Self { out, separator: "" }
    }

    fn item(&mut self, item: impl Display) -> fmt::Result {
        write!(self.out, "{}{item}", std::mem::replace(&mut self.separator, ","))
    }

    fn flag(&mut self, name: &str, set: bool) -> fmt::Result {
        if set { self.item(name) } else { Ok(()) }
    }

    /// Writes `name=value`, unless the value is zero.
    fn setting<T: Display + Default + PartialEq>(&mut self, name: &str, value: T) -> fmt::Result {
        if value == T::default() { Ok(()) } else { self.item(format_args!("{name}={value}")) }
    }

    /// Writes a condition as one item for each run of bits in its mask.
    fn bits(&mut self, field: Field, value: u128, mut mask: u128) -> fmt::Result {
        while mask != 0 {
            let offset = mask.trailing_zeros() as u8;
            let bits = Subfield::new(field, offset, (mask >> offset).trailing_ones() as u8);
            let run = ones(bits.width());
            self.item(format_args!("{bits}={:#x}", value >> offset & run))?;
            mask ^= run << offset;
        }
        Ok(())
    }

    fn matches(&mut self, matches: &Match) -> fmt::Result {
        let is = |field, value: u16| matches.get(field) == Some(value.into());
        let protocol = PROTOCOLS.iter().find(|(_, eth_type, ip_proto)| {
            is(Field::ETH_TYPE, *eth_type) && ip_proto.is_none_or(|p| is(Field::IP_PROTO, p.into()))
        });
        if let Some((name, ..)) = protocol {
            self.item(name)?;
        }
        for term in matches.terms() {
            match (term, protocol) {
                (Term::Known { field: Field::ETH_TYPE, .. }, Some(_))
                | (Term::Known { field: Field::IP_PROTO, .. }, Some((_, _, Some(_)))) => {}
                (Term::Known { field: Field::VLAN_TCI, value, mask: 0x1fff }, _)
                    if value & VLAN_PRESENT != 0 =>
                {
                    self.item(format_args!("dl_vlan={}", value & !VLAN_PRESENT))?;
                }
                // The usual spelling has no mask, or under this protocol names another field.
                (Term::Known { field, value, mask }, _)
                    if field == Field::PACKET_TYPE && mask != field.exact_mask()
                        || field_named(field.name(), matches) != Some(field) =>
                {
                    self.bits(field, value, mask)?;
                }
                (Term::Known { field: Field::PACKET_TYPE, value, .. }, _) => {
                    self.item(format_args!("packet_type=({},{:#x})", value >> 16, value as u16))?;
                }
                // `ovs-ofctl` reads no numbers for this field, and these have no names.
                (Term::Known { field: Field::IP_FRAG, value, mask }, _)
                    if matches!((value, mask), (0, 1) | (2, 2)) =>
                {
                    self.item(format_args!("ip_frag[{}]={}", mask >> 1, value >> 1))?;
                }
                (Term::Known { field, value, mask }, _) => {
                    let mask = (mask != field.exact_mask()).then_some(mask);
                    self.item(format_args!("{field}={}", condition(field, value, mask)))?;
                }
                (Term::Oversized { field, value }, _) => {
                    self.item(format_args!("{field}=oversized({value:#x})"))?;
                }
                (Term::Unknown(entry), _) => {
                    self.item(format_args!("unknown_field({})", hex(entry, "")))?;
                }
            }
        }
        Ok(())
    }
}

fn hex(bytes: &[u8], separator: &str) -> impl Display {
    fmt::from_fn(move |out| {
        bytes.iter().enumerate().try_for_each(|(index, byte)| {
            write!(out, "{}{byte:02x}", if index == 0 { "" } else { separator })
        })
    })
}

/// A whole value of a field.
fn constant(field: Field, value: u128) -> impl Display {
    fmt::from_fn(move |out| match field.style() {
        _ if value > field.exact_mask() => write!(out, "{value:#x}"),
        Style::Decimal => value.fmt(out),
        Style::Port if field == Field::IN_PORT_OXM => value.fmt(out),
        Style::Port => OfPort::new(value as u32).fmt(out),
        Style::Mac => {
            let [.., a, b, c, d, e, f] = value.to_be_bytes();
            MacAddr::new([a, b, c, d, e, f]).fmt(out)
        }
        Style::Ipv4 => Ipv4Addr::from_bits(value as u32).fmt(out),
        Style::Ipv6 => Ipv6Addr::from_bits(value).fmt(out),
        Style::Hex | Style::CtState | Style::TcpFlags | Style::Fragment => {
            write!(out, "{value:#x}")
        }
    })
}

/// A value of a field, with its mask if it has one.
fn condition(field: Field, value: u128, mask: Option<u128>) -> impl Display {
    fmt::from_fn(move |out| {
        let bits = mask.unwrap_or(field.exact_mask());
        let flags = if field.style() == Style::CtState { CT_STATES } else { TCP_FLAGS };
        let fragment = FRAGMENTS.iter().find(|(_, v, m)| (*v, *m) == (value, bits));
        match (field.style(), mask, fragment) {
            (Style::Fragment, _, Some((name, ..))) => out.write_str(name),
            (Style::CtState | Style::TcpFlags, ..) if bits != 0 && bits >> flags.len() == 0 => {
                let mut named = flags.iter().enumerate().filter(|(bit, _)| bits >> bit & 1 == 1);
                named.try_for_each(|(bit, name)| {
                    write!(out, "{}{name}", if value >> bit & 1 == 1 { '+' } else { '-' })
                })
            }
            (_, None, _) => constant(field, value).fmt(out),
            (Style::Ipv4 | Style::Ipv6, ..)
                if bits.count_ones() + bits.trailing_zeros() == u32::from(field.width()) =>
            {
                write!(out, "{}/{}", constant(field, value), bits.count_ones())
            }
            (Style::Mac | Style::Ipv4 | Style::Ipv6, ..) => {
                write!(out, "{}/{}", constant(field, value), constant(field, bits))
            }
            _ => write!(out, "{value:#x}/{bits:#x}"),
        }
    })
}

impl Display for Match {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        List::new(out).matches(self)
    }
}

impl Display for FlowKey {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let mut list = List::new(out);
        list.item(format_args!("table={},priority={}", self.table, self.priority))?;
        list.matches(&self.matches)
    }
}

impl Display for Flow {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let mut list = List::new(out);
        list.setting("cookie", self.cookie)?;
        list.setting("idle_timeout", self.idle_timeout)?;
        list.setting("hard_timeout", self.hard_timeout)?;
        list.item(format_args!("{} actions={}", self.key, DisplayActions(&self.actions)))
    }
}

impl Display for FlowFilter {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let mut list = List::new(out);
        if let Some(table) = self.table {
            list.item(format_args!("table={table}"))?;
        }
        if self.cookie_mask != 0 {
            list.item(format_args!("cookie={}/{:#x}", self.cookie, self.cookie_mask))?;
        }
        list.matches(&self.matches)
    }
}

/// Prints a line for `ovs-ofctl add-flows`.
impl Display for FlowMod {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Add(flow) => write!(out, "add {flow}"),
            Self::DeleteStrict(key) => write!(out, "delete_strict {key}"),
            Self::Delete(filter) => write!(out, "delete {filter}"),
        }
    }
}

debug_as_display!(Match, FlowKey, Flow);

/// Prints a list of actions, or `drop` for an empty one.
#[derive(Clone, Copy, Debug)]
pub struct DisplayActions<'a>(pub &'a [Action]);

impl Display for DisplayActions<'_> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let mut list = List::new(out);
        list.flag("drop", self.0.is_empty())?;
        self.0.iter().try_for_each(|action| list.item(action))
    }
}

/// What has no name here has no `ovs-ofctl` syntax either. It prints as hex, in a form that only
/// this library parses.
impl Display for Action {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Output(OfPort::CONTROLLER) => write!(out, "CONTROLLER:{}", u16::MAX),
            Self::Output(port) if *port >= OfPort::IN_PORT && *port != OfPort::ANY => port.fmt(out),
            Self::Output(port) => write!(out, "output:{port}"),
            Self::OutputFrom(bits) => write!(out, "output:{bits}"),
            Self::Controller { max_len } => write!(out, "CONTROLLER:{max_len}"),
            Self::ToController(to) => {
                write!(out, "controller({})", fmt::from_fn(|out| controller_arguments(to, out)))
            }
            Self::PushVlan(eth_type) => write!(out, "push_vlan:{eth_type:#06x}"),
            Self::PopVlan => out.write_str("pop_vlan"),
            Self::SetField(set) => set.fmt(out),
            Self::Move { src, dst } => write!(out, "move:{src}->{dst}"),
            Self::Resubmit { port: OfPort::IN_PORT, table: Some(table) } => {
                write!(out, "resubmit(,{table})")
            }
            Self::Resubmit { port, table: Some(table) } => write!(out, "resubmit({port},{table})"),
            Self::Resubmit { port, table: None } => write!(out, "resubmit:{port}"),
            Self::Ct(ct) => write!(out, "ct({})", fmt::from_fn(|out| ct_arguments(ct, out))),
            Self::Push(bits) => write!(out, "push:{bits}"),
            Self::Pop(bits) => write!(out, "pop:{bits}"),
            Self::CtClear => out.write_str("ct_clear"),
            Self::Nat(nat) if **nat == Nat::default() => out.write_str("nat"),
            Self::Nat(nat) => write!(out, "nat({})", fmt::from_fn(|out| nat_arguments(nat, out))),
            Self::Conjunction { id, clause, clauses } => {
                write!(out, "conjunction({id},{clause}/{clauses})")
            }
            Self::Learn(learn) => {
                write!(out, "learn({})", fmt::from_fn(|out| learn_arguments(learn, out)))
            }
            Self::SetQueue(queue) => write!(out, "set_queue:{queue}"),
            Self::PopQueue => out.write_str("pop_queue"),
            Self::DecTtl => out.write_str("dec_ttl"),
            Self::Note { bytes } => write!(out, "note:{}", hex(bytes, ".")),
            Self::Clone(actions) => write!(out, "clone({})", DisplayActions(actions)),
            Self::Meter(meter) => write!(out, "meter:{meter}"),
            Self::WriteMetadata { value, mask: u64::MAX } => {
                write!(out, "write_metadata:{value:#x}")
            }
            Self::WriteMetadata { value, mask } => {
                write!(out, "write_metadata:{value:#x}/{mask:#x}")
            }
            Self::GotoTable(table) => write!(out, "goto_table:{table}"),
            Self::Unknown { bytes } => write!(out, "unknown_action({})", hex(bytes, "")),
            Self::UnknownInstruction { bytes } => {
                write!(out, "unknown_instruction({})", hex(bytes, ""))
            }
        }
    }
}

impl Display for SetField {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let (field, value) = (self.field(), self.value());
        match self.subfield() {
            Some(bits) if bits != field.whole() || field == Field::IN_PORT_OXM => {
                write!(out, "load:{:#x}->{bits}", value >> bits.offset())
            }
            Some(_) if field == Field::VLAN_VID => {
                write!(out, "set_field:{}->{field}", value | VLAN_PRESENT)
            }
            Some(_) => write!(out, "set_field:{}->{field}", constant(field, value)),
            None => {
                write!(out, "set_field:{}->{field}", condition(field, value, Some(self.mask())))
            }
        }
    }
}

fn controller_arguments(controller: &Controller, out: &mut Formatter<'_>) -> fmt::Result {
    let mut list = List::new(out);
    if controller.reason != PacketInReason::Action {
        list.item(format_args!("reason={}", controller.reason))?;
    }
    if controller.max_len != u16::MAX {
        list.item(format_args!("max_len={}", controller.max_len))?;
    }
    list.setting("id", controller.id)?;
    if !controller.userdata.is_empty() {
        list.item(format_args!("userdata={}", hex(&controller.userdata, ".")))?;
    }
    list.flag("pause", controller.pause)?;
    list.setting("meter_id", controller.meter.map_or(0, |meter| meter.0))
}

fn ct_arguments(ct: &Ct, out: &mut Formatter<'_>) -> fmt::Result {
    let mut list = List::new(out);
    list.flag("commit", ct.commit)?;
    list.flag("force", ct.force)?;
    if let Some(table) = ct.table {
        list.item(format_args!("table={table}"))?;
    }
    match ct.zone {
        CtZone::Fixed(zone) => list.setting("zone", zone)?,
        CtZone::From(bits) => list.item(format_args!("zone={bits}"))?,
    }
    let mut exec = ct.exec.as_slice();
    if let [nat @ Action::Nat(_), rest @ ..] = exec {
        list.item(nat)?;
        exec = rest;
    }
    if !exec.is_empty() {
        list.item(format_args!("exec({})", DisplayActions(exec)))?;
    }
    match ALGS.iter().find(|(_, port)| *port == ct.alg) {
        Some((name, _)) => list.setting("alg", *name),
        None => list.setting("alg", ct.alg),
    }
}

fn nat_arguments(nat: &Nat, out: &mut Formatter<'_>) -> fmt::Result {
    fn range<T: Display>(out: &mut Formatter<'_>, first: T, last: Option<T>) -> fmt::Result {
        first.fmt(out)?;
        last.map_or(Ok(()), |last| write!(out, "-{last}"))
    }
    let address = |address: IpAddr| {
        fmt::from_fn(move |out| match address {
            IpAddr::V4(address) => address.fmt(out),
            IpAddr::V6(address) => write!(out, "[{address}]"),
        })
    };
    let mut list = List::new(out);
    list.flag("src", nat.side == Some(NatSide::Source))?;
    list.flag("dst", nat.side == Some(NatSide::Destination))?;
    if let Some((first, last)) = nat.addresses {
        list.out.write_str("=")?;
        range(list.out, address(first), (last != first).then(|| address(last)))?;
    }
    if let Some((first, last)) = nat.ports {
        list.out.write_str(":")?;
        range(list.out, first, (last != first).then_some(last))?;
    }
    list.flag("persistent", nat.persistent)?;
    list.flag("hash", nat.hash)?;
    list.flag("random", nat.random)
}

fn learn_arguments(learn: &Learn, out: &mut Formatter<'_>) -> fmt::Result {
    use LearnSource::{Constant, Packet};

    let mut list = List::new(out);
    list.item(format_args!("table={},priority={}", learn.table, learn.priority))?;
    list.setting("idle_timeout", learn.idle_timeout)?;
    list.setting("hard_timeout", learn.hard_timeout)?;
    list.setting("fin_idle_timeout", learn.fin_idle_timeout)?;
    list.setting("fin_hard_timeout", learn.fin_hard_timeout)?;
    list.flag("send_flow_rem", learn.send_flow_removed)?;
    list.flag("delete_learned", learn.delete_learned)?;
    list.setting("cookie", learn.cookie)?;
    list.setting("limit", learn.limit)?;
    if let Some(bit) = learn.result {
        list.item(format_args!("result_dst={bit}"))?;
    }
    learn.specs.iter().try_for_each(|spec| match *spec {
        LearnSpec::Match(dst, Packet(src)) if src == dst => list.item(dst),
        LearnSpec::Match(dst, Packet(src)) => list.item(format_args!("{dst}={src}")),
        LearnSpec::Match(dst, Constant(value)) if dst == dst.field().whole() => {
            list.item(format_args!("{}={}", dst.field(), constant(dst.field(), value)))
        }
        LearnSpec::Match(dst, Constant(value)) => list.item(format_args!("{dst}={value:#x}")),
        LearnSpec::Load(dst, Packet(src)) => list.item(format_args!("load:{src}->{dst}")),
        LearnSpec::Load(dst, Constant(value)) => list.item(format_args!("load:{value:#x}->{dst}")),
        LearnSpec::Output(src) => list.item(format_args!("output:{src}")),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_field_prints_as_itself_under_every_protocol() {
        for (protocol, ..) in PROTOCOLS {
            for field in Field::known() {
                for mask in [u128::MAX, 0b1101] {
                    let matches = protocol.parse::<Match>().unwrap().masked(field, 1, mask);
                    assert_eq!(matches.to_string().parse(), Ok(matches));
                }
            }
        }
    }

    #[test]
    fn a_masked_port_is_as_wide_as_its_field() {
        let set = Action::set_masked(Field::IN_PORT_OXM, 0x1_0000, 0x5_0000);
        assert_eq!(set.to_string().parse(), Ok(set));
        assert!("in_port=0x10000/0x50000".parse::<Match>().is_err());
    }
}
