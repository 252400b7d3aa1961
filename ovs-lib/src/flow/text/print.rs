//! Printing matches and flows as `ovs-ofctl add-flow` reads them.

use std::fmt::{self, Display, Formatter};
use std::net::{Ipv4Addr, Ipv6Addr};

use net_support::MacAddr;

use super::naming::NO_NAMES;
use super::parse::field_named;
use super::{CT_STATES, FRAGMENTS, Named, PROTOCOLS, TCP_FLAGS, TUNNEL_FLAGS};
use crate::flow::field::Style;
use crate::flow::matches::{Term, VLAN_PRESENT};
use crate::flow::value::ones;
use crate::flow::{
    Action, Field, Flow, FlowFilter, FlowKey, FlowMod, Group, Match, Names, OfPort, SetField,
    Subfield,
};

/// Writes items with commas between them.
pub(super) struct List<'a, 'f> {
    pub(super) out: &'a mut Formatter<'f>,
    separator: &'static str,
}

impl<'a, 'f> List<'a, 'f> {
    pub(super) fn new(out: &'a mut Formatter<'f>) -> Self {
        Self { out, separator: "" }
    }

    pub(super) fn item(&mut self, item: impl Display) -> fmt::Result {
        write!(self.out, "{}{item}", std::mem::replace(&mut self.separator, ","))
    }

    pub(super) fn flag(&mut self, name: &str, set: bool) -> fmt::Result {
        if set { self.item(name) } else { Ok(()) }
    }

    /// Writes `name=value`, unless the value is zero.
    pub(super) fn setting<T: Display + Default + PartialEq>(
        &mut self,
        name: &str,
        value: T,
    ) -> fmt::Result {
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

    fn matches(&mut self, matches: &Match, names: &Names) -> fmt::Result {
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
                    self.item(format_args!("{field}={}", condition(field, value, mask, names)))?;
                }
                (Term::Option { field, mask: Some([0]), .. }, _) => self.item(field)?,
                (Term::Option { field, value, mask }, _) => {
                    self.item(format_args!("{field}=0x{}", hex(value, "")))?;
                    mask.iter().try_for_each(|mask| write!(self.out, "/0x{}", hex(mask, "")))?;
                }
                (Term::Oversized { field, value }, _)
                    if named_port(field, value, names).is_some() =>
                {
                    self.item(format_args!("{field}={}", constant(field, value, names)))?;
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

pub(super) fn hex(bytes: &[u8], separator: &str) -> impl Display {
    fmt::from_fn(move |out| {
        bytes.iter().enumerate().try_for_each(|(index, byte)| {
            write!(out, "{}{byte:02x}", if index == 0 { "" } else { separator })
        })
    })
}

/// The port that a value of a field is, if that port has a name.
fn named_port(field: Field, value: u128, names: &Names) -> Option<OfPort> {
    let port = OfPort::new(value.try_into().ok().filter(|_| field.style() == Style::Port)?);
    // In a field of 32 bits, a 16-bit reserved number is not that reserved port.
    let is_same = field == Field::IN_PORT || u128::from(port.get()) == value;
    names.port_name(port).filter(|_| is_same).map(|_| port)
}

/// A whole value of a field.
pub(super) fn constant(field: Field, value: u128, names: &Names) -> impl Display {
    fmt::from_fn(move |out| match field.style() {
        _ if let Some(port) = named_port(field, value, names) => Named(&port, names).fmt(out),
        _ if value > field.exact_mask() => write!(out, "{value:#x}"),
        Style::Decimal => value.fmt(out),
        Style::Port if field != Field::IN_PORT => value.fmt(out),
        Style::Port => OfPort::new(value as u32).fmt(out),
        Style::Mac => {
            let [.., a, b, c, d, e, f] = value.to_be_bytes();
            MacAddr::new([a, b, c, d, e, f]).fmt(out)
        }
        Style::Ipv4 => Ipv4Addr::from_bits(value as u32).fmt(out),
        Style::Ipv6 => Ipv6Addr::from_bits(value).fmt(out),
        Style::Hex | Style::CtState | Style::TcpFlags | Style::TunnelFlags | Style::Fragment => {
            write!(out, "{value:#x}")
        }
    })
}

/// A value of a field, with its mask if it has one.
pub(super) fn condition(
    field: Field,
    value: u128,
    mask: Option<u128>,
    names: &Names,
) -> impl Display {
    fmt::from_fn(move |out| {
        let bits = mask.unwrap_or(field.exact_mask());
        let flags = match field.style() {
            Style::CtState => CT_STATES,
            Style::TunnelFlags => TUNNEL_FLAGS,
            _ => TCP_FLAGS,
        };
        let fragment = FRAGMENTS.iter().find(|(_, v, m)| (*v, *m) == (value, bits));
        match (field.style(), mask, fragment) {
            (Style::Fragment, _, Some((name, ..))) => out.write_str(name),
            (Style::CtState | Style::TcpFlags | Style::TunnelFlags, ..)
                if bits != 0 && bits >> flags.len() == 0 =>
            {
                let mut named = flags.iter().enumerate().filter(|(bit, _)| bits >> bit & 1 == 1);
                named.try_for_each(|(bit, name)| {
                    write!(out, "{}{name}", if value >> bit & 1 == 1 { '+' } else { '-' })
                })
            }
            (_, None, _) => constant(field, value, names).fmt(out),
            (Style::Ipv4 | Style::Ipv6, ..)
                if bits.count_ones() + bits.trailing_zeros() == u32::from(field.width()) =>
            {
                write!(out, "{}/{}", constant(field, value, names), bits.count_ones())
            }
            (Style::Mac | Style::Ipv4 | Style::Ipv6, ..) => {
                write!(out, "{}/{}", constant(field, value, names), constant(field, bits, names))
            }
            _ => write!(out, "{value:#x}/{bits:#x}"),
        }
    })
}

impl Display for Match {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        List::new(out).matches(self, &NO_NAMES)
    }
}

impl Display for Named<'_, FlowKey> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let Self(key, names) = *self;
        let mut list = List::new(out);
        list.item(format_args!("table={},priority={}", Named(&key.table, names), key.priority))?;
        list.matches(&key.matches, names)
    }
}

impl Display for Named<'_, Flow> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let Self(flow, names) = *self;
        let mut list = List::new(out);
        list.setting("cookie", flow.cookie)?;
        list.setting("idle_timeout", flow.idle_timeout)?;
        list.setting("hard_timeout", flow.hard_timeout)?;
        let (key, actions) = (Named(&flow.key, names), Named(&flow.actions[..], names));
        list.item(format_args!("{key} actions={actions}"))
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
        list.matches(&self.matches, &NO_NAMES)
    }
}

/// Prints a line for `ovs-ofctl add-flows` or, for a group, for `ovs-ofctl bundle`.
impl Display for FlowMod {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Add(flow) => write!(out, "add {flow}"),
            Self::DeleteStrict(key) => write!(out, "delete_strict {key}"),
            Self::Delete(filter) => write!(out, "delete {filter}"),
            Self::SetGroup(group) => write!(out, "group add_or_mod {group}"),
            Self::DeleteGroup(id) => write!(out, "group delete group_id={id}"),
        }
    }
}

/// Prints each type as [`Named`] does, with every port and table as its number.
macro_rules! display_without_names {
    ($($type:ty),+) => {$(
        impl Display for $type {
            fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
                Named(self, &NO_NAMES).fmt(out)
            }
        }
    )+};
}

display_without_names!(Action, SetField, FlowKey, Flow, Group);
debug_as_display!(Match, FlowKey, Flow, Group);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::flow::Action;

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
