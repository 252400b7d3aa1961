//! Printing actions as `ovs-ofctl add-flow` reads them.

use std::fmt::{self, Display, Formatter};
use std::net::IpAddr;

use super::naming::NO_NAMES;
use super::print::{List, condition, constant, hex};
use super::{ALGS, Named};
use crate::flow::matches::VLAN_PRESENT;
use crate::flow::{
    Action, Controller, Ct, CtZone, Field, Learn, LearnSource, LearnSpec, Names, Nat, NatSide,
    OfPort, PacketInReason, SetField,
};

/// Prints a list of actions, or `drop` for an empty one.
#[derive(Clone, Copy, Debug)]
pub struct DisplayActions<'a>(pub &'a [Action]);

impl Display for DisplayActions<'_> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        Named(self.0, &NO_NAMES).fmt(out)
    }
}

impl Display for Named<'_, [Action]> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let mut list = List::new(out);
        list.flag("drop", self.0.is_empty())?;
        self.0.iter().try_for_each(|action| list.item(Named(action, self.1)))
    }
}

/// What has no name here has no `ovs-ofctl` syntax either. It prints as hex, in a form that only
/// this library parses.
impl Display for Named<'_, Action> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let names = self.1;
        match self.0 {
            Action::Output(OfPort::CONTROLLER) => write!(out, "CONTROLLER:{}", u16::MAX),
            Action::Output(port) if *port >= OfPort::IN_PORT && *port != OfPort::ANY => {
                port.fmt(out)
            }
            Action::Output(port) => write!(out, "output:{}", Named(port, names)),
            Action::OutputFrom(bits) => write!(out, "output:{bits}"),
            Action::Controller { max_len } => write!(out, "CONTROLLER:{max_len}"),
            Action::ToController(to) => {
                write!(out, "controller({})", fmt::from_fn(|out| controller_arguments(to, out)))
            }
            Action::PushVlan(eth_type) => write!(out, "push_vlan:{eth_type:#06x}"),
            Action::PopVlan => out.write_str("pop_vlan"),
            Action::SetField(set) => Named(set, names).fmt(out),
            Action::Move { src, dst } => write!(out, "move:{src}->{dst}"),
            Action::Resubmit { port: OfPort::IN_PORT, table: Some(table) } => {
                write!(out, "resubmit(,{})", Named(table, names))
            }
            Action::Resubmit { port, table: Some(table) } => {
                write!(out, "resubmit({},{})", Named(port, names), Named(table, names))
            }
            Action::Resubmit { port, table: None } => {
                write!(out, "resubmit:{}", Named(port, names))
            }
            Action::Ct(ct) => {
                write!(out, "ct({})", fmt::from_fn(|out| ct_arguments(ct, names, out)))
            }
            Action::Push(bits) => write!(out, "push:{bits}"),
            Action::Pop(bits) => write!(out, "pop:{bits}"),
            Action::CtClear => out.write_str("ct_clear"),
            Action::Nat(nat) if **nat == Nat::default() => out.write_str("nat"),
            Action::Nat(nat) => write!(out, "nat({})", fmt::from_fn(|out| nat_arguments(nat, out))),
            Action::Conjunction { id, clause, clauses } => {
                write!(out, "conjunction({id},{clause}/{clauses})")
            }
            Action::Learn(learn) => {
                write!(out, "learn({})", fmt::from_fn(|out| learn_arguments(learn, names, out)))
            }
            Action::SetQueue(queue) => write!(out, "set_queue:{queue}"),
            Action::PopQueue => out.write_str("pop_queue"),
            Action::DecTtl => out.write_str("dec_ttl"),
            Action::Note { bytes } => write!(out, "note:{}", hex(bytes, ".")),
            Action::Clone(actions) => write!(out, "clone({})", Named(&**actions, names)),
            Action::Group(group) => write!(out, "group:{group}"),
            Action::OutputTruncated { port, max_len } => {
                write!(out, "output(port={},max_len={max_len})", Named(port, names))
            }
            Action::ResubmitOriginal { port, table } => {
                write!(out, "resubmit({},", Named(port, names))?;
                table.iter().try_for_each(|table| Named(table, names).fmt(out))?;
                out.write_str(",ct)")
            }
            Action::Exit => out.write_str("exit"),
            Action::DecTtlTelling(ids) => {
                out.write_str("dec_ttl(")?;
                let mut list = List::new(out);
                ids.iter().try_for_each(|id| list.item(id))?;
                out.write_str(")")
            }
            Action::PushMpls(eth_type) => write!(out, "push_mpls:{eth_type:#06x}"),
            Action::PopMpls(eth_type) => write!(out, "pop_mpls:{eth_type:#06x}"),
            Action::DecMplsTtl => out.write_str("dec_mpls_ttl"),
            Action::DecNshTtl => out.write_str("dec_nsh_ttl"),
            Action::Encap(encap) => encap.fmt(out),
            Action::Decap(_) if *self.0 == Action::DECAP => out.write_str("decap()"),
            Action::Decap(kind) => {
                write!(out, "decap(packet_type(ns={},type={:#x}))", kind >> 16, *kind as u16)
            }
            Action::DeleteField(field) => write!(out, "delete_field:{field}"),
            Action::FinTimeout { idle, hard } => {
                write!(out, "fin_timeout(idle_timeout={idle},hard_timeout={hard})")
            }
            Action::CheckLarger { length, result } => {
                write!(out, "check_pkt_larger({length})->{result}")
            }
            Action::Multipath(multipath) => multipath.fmt(out),
            Action::Bundle(bundle) => Named(&**bundle, names).fmt(out),
            Action::Sample(sample) => Named(&**sample, names).fmt(out),
            Action::ClearActions => out.write_str("clear_actions"),
            Action::WriteActions(actions) => {
                write!(out, "write_actions({})", Named(&**actions, names))
            }
            Action::Meter(meter) => write!(out, "meter:{meter}"),
            Action::WriteMetadata { value, mask: u64::MAX } => {
                write!(out, "write_metadata:{value:#x}")
            }
            Action::WriteMetadata { value, mask } => {
                write!(out, "write_metadata:{value:#x}/{mask:#x}")
            }
            Action::GotoTable(table) => write!(out, "goto_table:{}", Named(table, names)),
            Action::Unknown { bytes } => write!(out, "unknown_action({})", hex(bytes, "")),
            Action::UnknownInstruction { bytes } => {
                write!(out, "unknown_instruction({})", hex(bytes, ""))
            }
        }
    }
}

impl Display for Named<'_, SetField> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let Self(set, names) = *self;
        let (field, value) = (set.field(), set.value());
        match set.subfield() {
            Some(bits) if bits != field.whole() || field == Field::IN_PORT_OXM => {
                write!(out, "load:{:#x}->{bits}", value >> bits.offset())
            }
            Some(_) if field == Field::VLAN_VID => {
                write!(out, "set_field:{}->{field}", value | VLAN_PRESENT)
            }
            Some(_) => write!(out, "set_field:{}->{field}", constant(field, value, names)),
            None => {
                write!(
                    out,
                    "set_field:{}->{field}",
                    condition(field, value, Some(set.mask()), names)
                )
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

fn ct_arguments(ct: &Ct, names: &Names, out: &mut Formatter<'_>) -> fmt::Result {
    let mut list = List::new(out);
    list.flag("commit", ct.commit)?;
    list.flag("force", ct.force)?;
    if let Some(table) = ct.table {
        list.item(format_args!("table={}", Named(&table, names)))?;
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
        list.item(format_args!("exec({})", Named(exec, names)))?;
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

fn learn_arguments(learn: &Learn, names: &Names, out: &mut Formatter<'_>) -> fmt::Result {
    use LearnSource::{Constant, Packet};

    let mut list = List::new(out);
    list.item(format_args!("table={},priority={}", Named(&learn.table, names), learn.priority))?;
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
            list.item(format_args!("{}={}", dst.field(), constant(dst.field(), value, names)))
        }
        LearnSpec::Match(dst, Constant(value)) => list.item(format_args!("{dst}={value:#x}")),
        LearnSpec::Load(dst, Packet(src)) => list.item(format_args!("load:{src}->{dst}")),
        LearnSpec::Load(dst, Constant(value)) => list.item(format_args!("load:{value:#x}->{dst}")),
        LearnSpec::Output(src) => list.item(format_args!("output:{src}")),
    })
}
