//! From matches and actions to bytes, refusing what would not be read back unchanged.

use std::net::IpAddr;

use bytes::BufMut;

use super::arguments::{put_bundle, put_encap, put_multipath, put_sample};
use super::{
    MATCH_OXM, MAX_DEPTH, NICIRA, NO_TABLE, action, controller, instruction, nx, pack_flags, spec,
};
use crate::flow::matches::{Term, VLAN_PRESENT, VLAN_PRIORITY};
use crate::flow::{
    Action, Controller, Ct, CtZone, Encap, Field, Flow, InvalidFlow, Learn, LearnSource, LearnSpec,
    Match, Nat, NatSide, NshProperty, OfPort, SetField, Subfield, TableId,
};

type Result<T = ()> = std::result::Result<T, InvalidFlow>;

/// A flow's match and instructions.
pub(crate) fn put_flow(out: &mut Vec<u8>, flow: &Flow) -> Result {
    table_number(Some(flow.key.table))?;
    check_reportable(&flow.key.matches)?;
    let start = out.len();
    put_match(out, &flow.key.matches)?;
    put_instructions(out, &flow.actions)?;
    checked_length(out.len() - start).map(drop)
}

/// A match, with its header and padding.
pub(crate) fn put_match(out: &mut Vec<u8>, matches: &Match) -> Result {
    for term in matches.terms() {
        if let Term::Oversized { field, value } = term {
            return Err(InvalidFlow::ValueTooWide { field, value });
        }
    }
    put_property(out, MATCH_OXM, matches.as_bytes())
}

/// The switch accepts these conditions but leaves them out of a dump, so that a flow with one could
/// never be recognised or deleted by its dumped key.
fn check_reportable(matches: &Match) -> Result {
    if let Some((value, mask)) = matches.get_masked(Field::VLAN_TCI) {
        let priority = mask & VLAN_PRIORITY;
        if priority != 0 && (priority != VLAN_PRIORITY || value & !VLAN_PRIORITY == 0) {
            return Err(InvalidFlow::Unreportable { field: Field::VLAN_TCI });
        }
    }
    if matches.get(Field::CT_NW_PROTO).unwrap_or(0) == 0 {
        let fields = [Field::CT_NW_PROTO, Field::CT_TP_SRC, Field::CT_TP_DST];
        if let Some(field) = fields.into_iter().find(|&field| matches.get_masked(field).is_some()) {
            return Err(InvalidFlow::Unreportable { field });
        }
    }
    Ok(())
}

fn put_instructions(out: &mut Vec<u8>, mut list: &[Action]) -> Result {
    if let [Action::Meter(meter), rest @ ..] = list {
        record(out, instruction::METER, |out| out.put_u32(meter.0))?;
        list = rest;
    }
    let applied = list.iter().take_while(|action| !is_instruction(action)).count();
    let (applied, mut list) = list.split_at(applied);
    if !applied.is_empty() {
        try_record(out, instruction::APPLY_ACTIONS, |out| {
            out.put_u32(0);
            put_actions(out, applied, 0)
        })?;
    }
    if let [Action::ClearActions, rest @ ..] = list {
        record(out, instruction::CLEAR_ACTIONS, |_| ())?;
        list = rest;
    }
    if let [Action::WriteActions(actions), rest @ ..] = list {
        try_record(out, instruction::WRITE_ACTIONS, |out| {
            out.put_u32(0);
            put_actions(out, actions, 1)
        })?;
        list = rest;
    }
    while let [Action::UnknownInstruction { bytes }, rest @ ..] = list {
        out.put_slice(bytes);
        list = rest;
    }
    if let [Action::WriteMetadata { value, mask }, rest @ ..] = list {
        record(out, instruction::WRITE_METADATA, |out| {
            out.put_u32(0);
            out.put_u64(*value);
            out.put_u64(*mask);
        })?;
        list = rest;
    }
    match list {
        [] => Ok(()),
        [Action::GotoTable(table)] => {
            record(out, instruction::GOTO_TABLE, |out| out.put_u8(table.0))
        }
        [misplaced, ..] => Err(misplaced_error(misplaced)),
    }
}

fn is_instruction(action: &Action) -> bool {
    matches!(
        action,
        Action::Meter(_)
            | Action::ClearActions
            | Action::WriteActions(_)
            | Action::WriteMetadata { .. }
            | Action::GotoTable(_)
            | Action::UnknownInstruction { .. }
    )
}

fn misplaced_error(action: &Action) -> InvalidFlow {
    bad(action, "is out of order: meter comes first, and write_metadata and goto_table last")
}

fn bad(action: &Action, problem: &'static str) -> InvalidFlow {
    InvalidFlow::Action { action: action.to_string(), problem }
}

/// Actions that are nested `depth` deep.
pub(crate) fn put_actions(out: &mut Vec<u8>, actions: &[Action], depth: usize) -> Result {
    if depth > MAX_DEPTH {
        return Err(InvalidFlow::TooDeep);
    }
    actions.iter().try_for_each(|action| match problem(action) {
        Some(problem) => Err(bad(action, problem)),
        None => put_action(out, action, depth),
    })
}

/// Why an action has no encoding, if it has none.
fn problem(action: &Action) -> Option<&'static str> {
    const WIDTHS: &str = "joins runs of bits that differ in width";
    const TOO_WIDE: &str = "has a value that is too wide for its bits";
    const UNSPANNABLE: &str = "cannot write to those bits";
    const HIGH_PORT: &str = "names a port above 65279";
    const LONG_HEADER: &str = "has no room for the name of that field";

    let is_high = |port: &OfPort| port.short().is_none();
    // Whether bits do not fit an action that names them in a header of four bytes and a span.
    let is_unspannable = |bits: &Subfield| bits.field().has_long_header() || bits.width() > 64;
    match action {
        Action::Output(port)
        | Action::OutputTruncated { port, .. }
        | Action::Resubmit { port, .. }
        | Action::ResubmitOriginal { port, .. }
            if is_high(port) =>
        {
            Some(HIGH_PORT)
        }
        Action::Bundle(bundle) if bundle.members.iter().any(is_high) => Some(HIGH_PORT),
        Action::Sample(sample) if sample.port.iter().any(is_high) => Some(HIGH_PORT),
        Action::Sample(sample) if sample.port == Some(OfPort::ANY) => Some("names no real port"),
        Action::Bundle(bundle) if bundle.dst.iter().any(is_unspannable) => Some(UNSPANNABLE),
        Action::Multipath(multipath) if is_unspannable(&multipath.dst) => Some(UNSPANNABLE),
        Action::CheckLarger { result, .. } if result.width() != 1 => {
            Some("needs a result of one bit")
        }
        Action::DecTtlTelling(ids) if ids.is_empty() => Some("names no controller"),
        Action::Encap(encap) => {
            let Encap::Nsh(properties) = &**encap else { return None };
            let is_bad = |property: &NshProperty| matches!(property, NshProperty::Context { value, .. } if !(1..128).contains(&value.len()));
            properties.iter().any(is_bad).then_some("needs values of 1 to 127 bytes")
        }
        Action::Ct(ct) if matches!(ct.zone, CtZone::From(bits) if bits.field().has_long_header()) => {
            Some(LONG_HEADER)
        }
        Action::Learn(learn) if learn.fields().any(Field::has_long_header) => Some(LONG_HEADER),
        Action::OutputFrom(bits) if bits.width() > 64 => Some("reads more than 64 bits"),
        Action::SetField(set) if set.value() & !set.mask() != 0 => Some(TOO_WIDE),
        Action::SetField(set) if set.mask() == 0 => Some("writes no bits"),
        Action::ToController(arguments) if Action::from((**arguments).clone()) != *action => {
            Some("has a plainer form, which `Action::from` gives")
        }
        Action::Move { src, dst } if src.width() != dst.width() => Some(WIDTHS),
        Action::Conjunction { clause, clauses, .. }
            if !(2..=64).contains(clauses) || !(1..=*clauses).contains(clause) =>
        {
            Some("needs 2 to 64 clauses, counted from 1")
        }
        Action::Ct(ct) if matches!(ct.zone, CtZone::From(bits) if bits.width() != 16) => {
            Some("needs a zone of 16 bits")
        }
        Action::Nat(nat) => match (nat.side, nat.addresses, nat.ports) {
            (None, ..) if **nat != Nat::default() => Some("needs src or dst"),
            (_, None, Some(_)) => Some("has ports but no address"),
            (_, Some((first, last)), _)
                if first.is_unspecified() || first > last || first.is_ipv4() != last.is_ipv4() =>
            {
                Some("has an impossible range of addresses")
            }
            (.., Some((first, last))) if first == 0 || first > last => {
                Some("has an impossible range of ports")
            }
            _ => None,
        },
        Action::Learn(learn) if learn.result.is_some_and(|bit| bit.width() != 1) => {
            Some("needs a result of one bit")
        }
        Action::Learn(learn) => learn.specs.iter().find_map(|spec| match *spec {
            LearnSpec::Match(dst, source) | LearnSpec::Load(dst, source) => match source {
                LearnSource::Packet(src) => (src.width() != dst.width()).then_some(WIDTHS),
                LearnSource::Constant(value) => dst.place(value).is_none().then_some(TOO_WIDE),
            },
            LearnSpec::Output(_) => None,
        }),
        _ => None,
    }
}

fn put_action(out: &mut Vec<u8>, action: &Action, depth: usize) -> Result {
    let output = |out: &mut Vec<u8>, port: OfPort, max_len| {
        record(out, action::OUTPUT, |out| {
            out.put_u32(port.get());
            out.put_u16(max_len);
        })
    };
    match action {
        Action::Output(OfPort::CONTROLLER) => output(out, OfPort::CONTROLLER, u16::MAX),
        Action::Output(port) => output(out, *port, 0),
        Action::Controller { max_len } => output(out, OfPort::CONTROLLER, *max_len),
        Action::ToController(arguments) => {
            try_nicira(out, nx::CONTROLLER_PROPERTIES, |out| put_controller(out, arguments))
        }
        Action::OutputFrom(bits) if bits.field().has_long_header() => {
            nicira(out, nx::OUTPUT_FROM_LONG, |out| {
                out.put_u16(span(*bits));
                out.put_u16(u16::MAX);
                put_header(out, bits.field());
            })
        }
        Action::OutputFrom(bits) => nicira(out, nx::OUTPUT_FROM, |out| {
            out.put_u16(span(*bits));
            put_header(out, bits.field());
            out.put_u16(u16::MAX);
        }),
        Action::PushVlan(eth_type) => record(out, action::PUSH_VLAN, |out| out.put_u16(*eth_type)),
        Action::PopVlan => record(out, action::POP_VLAN, |_| ()),
        Action::SetField(set) => put_set_field(out, set),
        Action::Move { src, dst } => nicira(out, nx::MOVE, |out| {
            out.put_u16(src.width().into());
            out.put_u16(src.offset().into());
            out.put_u16(dst.offset().into());
            put_header(out, src.field());
            put_header(out, dst.field());
        }),
        Action::Push(bits) => nicira(out, nx::PUSH, |out| put_stacked(out, *bits)),
        Action::Pop(bits) => nicira(out, nx::POP, |out| put_stacked(out, *bits)),
        Action::Resubmit { port, table } | Action::ResubmitOriginal { port, table } => {
            let table = table_number(*table)?;
            let is_plain = matches!(action, Action::Resubmit { .. });
            nicira(out, if is_plain { nx::RESUBMIT_TABLE } else { nx::RESUBMIT_ORIGINAL }, |out| {
                out.put_u16(port.get() as u16);
                out.put_u8(table);
            })
        }
        Action::Ct(ct) => try_nicira(out, nx::CT, |out| put_ct(out, ct, depth)),
        Action::CtClear => nicira(out, nx::CT_CLEAR, |_| ()),
        Action::Nat(nat) => nicira(out, nx::NAT, |out| put_nat(out, nat)),
        Action::Conjunction { id, clause, clauses } => nicira(out, nx::CONJUNCTION, |out| {
            out.put_slice(&[clause - 1, *clauses]);
            out.put_u32(*id);
        }),
        Action::Learn(learn) => {
            let limited = learn.limit != 0 || learn.result.is_some();
            let kind = if limited { nx::LEARN_LIMITED } else { nx::LEARN };
            nicira(out, kind, |out| put_learn(out, learn, limited))
        }
        Action::SetQueue(queue) => record(out, action::SET_QUEUE, |out| out.put_u32(*queue)),
        Action::PopQueue => nicira(out, nx::POP_QUEUE, |_| ()),
        Action::DecTtl => record(out, action::DEC_TTL, |_| ()),
        Action::Note { bytes } => nicira(out, nx::NOTE, |out| out.put_slice(bytes)),
        Action::Clone(actions) => try_nicira(out, nx::CLONE, |out| {
            out.put_bytes(0, 6);
            put_actions(out, actions, depth + 1)
        }),
        Action::Group(group) => record(out, action::GROUP, |out| out.put_u32(group.0)),
        Action::OutputTruncated { port, max_len } => nicira(out, nx::OUTPUT_TRUNCATED, |out| {
            out.put_u16(port.get() as u16);
            out.put_u32(*max_len);
        }),
        Action::Exit => nicira(out, nx::EXIT, |_| ()),
        Action::DecTtlTelling(ids) => nicira(out, nx::DEC_TTL_TELLING, |out| {
            out.put_u16(ids.len() as u16);
            out.put_u32(0);
            ids.iter().for_each(|&id| out.put_u16(id));
        }),
        Action::PushMpls(eth_type) => record(out, action::PUSH_MPLS, |out| out.put_u16(*eth_type)),
        Action::PopMpls(eth_type) => record(out, action::POP_MPLS, |out| out.put_u16(*eth_type)),
        Action::DecMplsTtl => record(out, action::DEC_MPLS_TTL, |_| ()),
        Action::DecNshTtl => nicira(out, nx::DEC_NSH_TTL, |_| ()),
        Action::Encap(encap) => nicira(out, nx::ENCAP, |out| put_encap(out, encap)),
        Action::Decap(packet_type) => nicira(out, nx::DECAP, |out| {
            out.put_u16(0);
            out.put_u32(*packet_type);
        }),
        Action::DeleteField(field) => nicira(out, nx::DELETE_FIELD, |out| {
            put_header(out, *field);
            // The action takes 24 bytes with either size of header.
            out.put_bytes(0, 6);
        }),
        Action::FinTimeout { idle, hard } => nicira(out, nx::FIN_TIMEOUT, |out| {
            out.put_u16(*idle);
            out.put_u16(*hard);
        }),
        Action::CheckLarger { length, result } => nicira(out, nx::CHECK_LARGER, |out| {
            out.put_u16(*length);
            out.put_u16(result.offset().into());
            put_header(out, result.field());
        }),
        Action::Multipath(choice) => nicira(out, nx::MULTIPATH, |out| put_multipath(out, choice)),
        Action::Bundle(bundle) => {
            let kind = if bundle.dst.is_some() { nx::BUNDLE_LOAD } else { nx::BUNDLE };
            nicira(out, kind, |out| put_bundle(out, bundle))
        }
        Action::Sample(sample) => {
            nicira(out, nx::SAMPLE_WITH_DIRECTION, |out| put_sample(out, sample))
        }
        Action::Unknown { bytes } => {
            out.put_slice(bytes);
            Ok(())
        }
        Action::Meter(_)
        | Action::ClearActions
        | Action::WriteActions(_)
        | Action::WriteMetadata { .. }
        | Action::GotoTable(_)
        | Action::UnknownInstruction { .. } => Err(misplaced_error(action)),
    }
}

/// Each of the three encodings is one that the switch reports back as a single action.
fn put_set_field(out: &mut Vec<u8>, set: &SetField) -> Result {
    let field = set.field();
    match set.subfield() {
        // OpenFlow forbids the standard action on its own input port field.
        Some(bits) if bits == field.whole() && field != Field::IN_PORT_OXM => {
            let present = if field == Field::VLAN_VID { VLAN_PRESENT } else { 0 };
            record(out, action::SET_FIELD, |out| {
                let size = field.size_of(set.value());
                out.put_slice(&field.header(false, size));
                put_number(out, set.value() | present, size);
            })
        }
        Some(bits) if bits.width() <= 64 && !field.has_long_header() => {
            nicira(out, nx::LOAD, |out| {
                out.put_u16(span(bits));
                put_header(out, field);
                put_number(out, set.value() >> bits.offset(), 8);
            })
        }
        _ => nicira(out, nx::LOAD_MASKED, |out| {
            let size = field.size_of(set.mask());
            out.put_slice(&field.header(true, 2 * size));
            put_number(out, set.value(), size);
            put_number(out, set.mask(), size);
        }),
    }
}

fn put_controller(out: &mut Vec<u8>, action: &Controller) -> Result {
    out.put_bytes(0, 6);
    put_property(out, controller::MAX_LEN, &action.max_len.to_be_bytes())?;
    put_property(out, controller::ID, &action.id.to_be_bytes())?;
    put_property(out, controller::REASON, &[action.reason as u8])?;
    if !action.userdata.is_empty() {
        put_property(out, controller::USERDATA, &action.userdata)?;
    }
    if action.pause {
        put_property(out, controller::PAUSE, &[])?;
    }
    action.meter.map_or(Ok(()), |id| put_property(out, controller::METER, &id.0.to_be_bytes()))
}

/// A type, a length that leaves the padding out, a payload and padding.
fn put_property(out: &mut Vec<u8>, kind: u16, payload: &[u8]) -> Result {
    let start = out.len();
    out.put_u16(kind);
    out.put_u16(checked_length(4 + payload.len())?);
    out.put_slice(payload);
    pad(out, start);
    Ok(())
}

fn put_ct(out: &mut Vec<u8>, ct: &Ct, depth: usize) -> Result {
    out.put_u16(pack_flags([ct.commit, ct.force]));
    match ct.zone {
        CtZone::Fixed(zone) => {
            out.put_u32(0);
            out.put_u16(zone);
        }
        CtZone::From(bits) => {
            put_header(out, bits.field());
            out.put_u16(span(bits));
        }
    }
    out.put_slice(&[table_number(ct.table)?, 0, 0, 0]);
    out.put_u16(ct.alg);
    put_actions(out, &ct.exec, depth + 1)
}

fn put_nat(out: &mut Vec<u8>, nat: &Nat) {
    /// A range of one is sent without its end.
    fn ends<T: PartialEq + Copy>(range: Option<(T, T)>) -> [Option<T>; 2] {
        range.map_or([None; 2], |(first, last)| [Some(first), (last != first).then_some(last)])
    }

    let (addresses, ports) = (ends(nat.addresses), ends(nat.ports));
    let [v4_min, v4_max] = addresses.map(|end| end.is_some_and(|address| address.is_ipv4()));
    let [v6_min, v6_max] = addresses.map(|end| end.is_some_and(|address| address.is_ipv6()));
    let [port_min, port_max] = ports.map(|end| end.is_some());
    let [source, destination] =
        [NatSide::Source, NatSide::Destination].map(|s| nat.side == Some(s));
    out.put_u16(0);
    out.put_u16(pack_flags([source, destination, nat.persistent, nat.hash, nat.random]));
    out.put_u16(pack_flags([v4_min, v4_max, v6_min, v6_max, port_min, port_max]));
    for address in addresses.into_iter().flatten() {
        match address {
            IpAddr::V4(address) => out.put_u32(address.to_bits()),
            IpAddr::V6(address) => out.put_u128(address.to_bits()),
        }
    }
    ports.into_iter().flatten().for_each(|port| out.put_u16(port));
}

fn put_learn(out: &mut Vec<u8>, learn: &Learn, limited: bool) {
    out.put_u16(learn.idle_timeout);
    out.put_u16(learn.hard_timeout);
    out.put_u16(learn.priority);
    out.put_u64(learn.cookie.0);
    out.put_u16(pack_flags([
        learn.send_flow_removed,
        learn.delete_learned,
        learn.result.is_some(),
    ]));
    out.put_slice(&[learn.table.0, 0]);
    out.put_u16(learn.fin_idle_timeout);
    out.put_u16(learn.fin_hard_timeout);
    if limited {
        out.put_u32(learn.limit);
        out.put_u16(learn.result.map_or(0, |bit| bit.offset().into()));
        out.put_u16(0);
        if let Some(bit) = learn.result {
            put_header(out, bit.field());
        }
    }
    for &part in &learn.specs {
        let (kind, bits, source) = match part {
            LearnSpec::Match(dst, source) => (spec::MATCH, dst, source),
            LearnSpec::Load(dst, source) => (spec::LOAD, dst, source),
            LearnSpec::Output(src) => (spec::OUTPUT, src, LearnSource::Packet(src)),
        };
        let word = kind | u16::from(bits.width());
        match source {
            LearnSource::Packet(src) => {
                out.put_u16(word);
                put_subfield(out, src);
            }
            LearnSource::Constant(value) => {
                out.put_u16(word | spec::CONSTANT);
                put_number(out, value, 2 * usize::from(bits.width().div_ceil(16)));
            }
        }
        if kind != spec::OUTPUT {
            put_subfield(out, bits);
        }
    }
}

pub(super) fn put_header(out: &mut Vec<u8>, field: Field) {
    out.put_slice(&field.header(false, field.size()));
}

fn put_subfield(out: &mut Vec<u8>, bits: Subfield) {
    put_header(out, bits.field());
    out.put_u16(bits.offset().into());
}

fn put_stacked(out: &mut Vec<u8>, bits: Subfield) {
    out.put_u16(bits.offset().into());
    put_header(out, bits.field());
    out.put_u16(bits.width().into());
}

fn put_number(out: &mut Vec<u8>, number: u128, size: usize) {
    out.put_slice(&number.to_be_bytes()[16 - size..]);
}

/// The offset and width, up to 64, of a subfield in one word.
pub(super) fn span(bits: Subfield) -> u16 {
    u16::from(bits.offset()) << 6 | u16::from(bits.width() - 1)
}

pub(crate) fn table_number(table: Option<TableId>) -> Result<u8> {
    match table {
        Some(TableId(NO_TABLE)) => Err(InvalidFlow::ReservedTable),
        _ => Ok(table.map_or(NO_TABLE, |table| table.0)),
    }
}

pub(super) fn checked_length(length: usize) -> Result<u16> {
    if length > Flow::MAX_SIZE { Err(InvalidFlow::TooLong) } else { Ok(length as u16) }
}

fn pad(out: &mut Vec<u8>, start: usize) {
    out.resize(start + (out.len() - start).next_multiple_of(8), 0);
}

/// A type, a length, a body and padding.
fn try_record(out: &mut Vec<u8>, kind: u16, body: impl FnOnce(&mut Vec<u8>) -> Result) -> Result {
    let start = out.len();
    out.put_u16(kind);
    out.put_u16(0);
    body(out)?;
    pad(out, start);
    let length = checked_length(out.len() - start)?;
    out[start + 2..start + 4].copy_from_slice(&length.to_be_bytes());
    Ok(())
}

fn try_nicira(out: &mut Vec<u8>, kind: u16, body: impl FnOnce(&mut Vec<u8>) -> Result) -> Result {
    try_record(out, action::EXPERIMENTER, |out| {
        out.put_u32(NICIRA);
        out.put_u16(kind);
        body(out)
    })
}

fn record(out: &mut Vec<u8>, kind: u16, body: impl FnOnce(&mut Vec<u8>)) -> Result {
    try_record(out, kind, infallible(body))
}

fn nicira(out: &mut Vec<u8>, kind: u16, body: impl FnOnce(&mut Vec<u8>)) -> Result {
    try_nicira(out, kind, infallible(body))
}

fn infallible(body: impl FnOnce(&mut Vec<u8>)) -> impl FnOnce(&mut Vec<u8>) -> Result {
    |out| {
        body(out);
        Ok(())
    }
}
