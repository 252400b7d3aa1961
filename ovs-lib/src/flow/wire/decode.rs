//! From bytes to the one form of each match and action.
//!
//! Only broken framing, or an absurd match, is an error. A well-framed action that cannot be
//! represented exactly is kept as bytes, which is what `None` from the functions here means.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::arguments::{self, short_port};
use super::{
    DecodeError, MATCH_OXM, MAX_DEPTH, NICIRA, NO_TABLE, Reader, action, controller, instruction,
    nx, spec, unpack_flags,
};
use crate::flow::matches::{MAX_OPTION, big_endian};
use crate::flow::{
    Action, Controller, Cookie, Ct, CtZone, Field, GroupId, Learn, LearnSource, LearnSpec, Match,
    MeterId, Nat, NatSide, OfPort, PacketInReason, Subfield, TableId,
};

/// A match, with its header and padding.
pub(crate) fn matches(input: &mut Reader<'_>) -> Result<Match, DecodeError> {
    match input.property()? {
        (MATCH_OXM, body) => entries(body),
        (kind, _) => Err(DecodeError::impossible("match type", kind)),
    }
}

/// A match with no header and no padding.
pub(crate) fn entries(mut entries: Reader<'_>) -> Result<Match, DecodeError> {
    let mut matches = Match::new();
    while !entries.is_empty() {
        matches = match entry(&mut entries)? {
            Entry::Known { field, value, mask } => matches.masked(field, value, mask),
            Entry::Option { field, value, mask } => {
                matches.with_option(field, value, mask).ok_or(DecodeError::TooManyFields)?
            }
            Entry::Unknown(bytes) => {
                matches.with_unknown(bytes).ok_or(DecodeError::TooManyFields)?
            }
        };
    }
    Ok(matches)
}

enum Entry<'a> {
    Known {
        field: Field,
        value: u128,
        mask: u128,
    },
    /// A tunnel option, whose length varies.
    Option {
        field: Field,
        value: &'a [u8],
        mask: Option<&'a [u8]>,
    },
    Unknown(&'a [u8]),
}

/// One OXM or NXM entry.
fn entry<'a>(input: &mut Reader<'a>) -> Result<Entry<'a>, DecodeError> {
    let header = Reader(input.0).u32()?;
    let bytes = input.take(4 + usize::from(header as u8))?;
    let Some((field, payload)) = Field::split_header(bytes) else {
        return Ok(Entry::Unknown(bytes));
    };
    let masked = header & 0x100 != 0;
    let size =
        if field.is_tunnel_option() { payload.len() >> u8::from(masked) } else { field.size() };
    if payload.len() != size << u8::from(masked) || size > MAX_OPTION {
        return Err(DecodeError::impossible("field length", header as u8));
    }
    let (value, mask) = payload.split_at(size);
    let mask = masked.then_some(mask);
    Ok(if field.is_tunnel_option() {
        Entry::Option { field, value, mask }
    } else {
        Entry::Known { field, value: big_endian(value), mask: mask.map_or(u128::MAX, big_endian) }
    })
}

/// All the instructions of a flow, as one list.
pub(crate) fn instructions(mut input: Reader<'_>) -> Result<Vec<Action>, DecodeError> {
    let mut list = Vec::new();
    while !input.is_empty() {
        let mut body = input.record(2)?;
        let bytes = body.0;
        let kind = body.u16()?;
        body.skip(2)?;
        match kind {
            instruction::METER => list.push(Action::Meter(MeterId(body.u32()?))),
            instruction::APPLY_ACTIONS => {
                body.skip(4)?;
                list.extend(actions(body, 0)?);
            }
            instruction::CLEAR_ACTIONS => list.push(Action::ClearActions),
            instruction::WRITE_ACTIONS => {
                body.skip(4)?;
                list.push(Action::WriteActions(actions(body, 1)?.into()));
            }
            instruction::WRITE_METADATA => {
                body.skip(4)?;
                list.push(Action::WriteMetadata { value: body.u64()?, mask: body.u64()? });
            }
            instruction::GOTO_TABLE => list.push(Action::GotoTable(TableId(body.u8()?))),
            _ => list.push(Action::UnknownInstruction { bytes: bytes.into() }),
        }
    }
    list.shrink_to_fit();
    Ok(list)
}

pub(super) fn actions(mut input: Reader<'_>, depth: usize) -> Result<Vec<Action>, DecodeError> {
    let mut list = Vec::new();
    while !input.is_empty() {
        let bytes = input.record(2)?.0;
        let known = standard(&mut Reader(bytes), depth);
        list.push(known.unwrap_or_else(|| Action::Unknown { bytes: bytes.into() }));
    }
    Ok(list)
}

fn nested(body: &Reader<'_>, depth: usize) -> Option<Vec<Action>> {
    let mut list = (depth < MAX_DEPTH).then(|| actions(Reader(body.0), depth + 1))?.ok()?;
    list.shrink_to_fit();
    Some(list)
}

fn standard(body: &mut Reader<'_>, depth: usize) -> Option<Action> {
    let kind = body.u16().ok()?;
    body.skip(2).ok()?;
    Some(match kind {
        action::OUTPUT => match OfPort::new(body.u32().ok()?) {
            OfPort::CONTROLLER => Action::controller(body.u16().ok()?),
            port => Action::Output(port),
        },
        action::PUSH_VLAN => Action::PushVlan(body.u16().ok()?),
        action::POP_VLAN => Action::PopVlan,
        action::SET_QUEUE => Action::SetQueue(body.u32().ok()?),
        action::SET_TTL => Action::set(Field::IP_TTL, body.u8().ok()?),
        action::DEC_TTL => Action::DecTtl,
        action::GROUP => Action::Group(GroupId(body.u32().ok()?)),
        action::PUSH_MPLS => Action::PushMpls(body.u16().ok()?),
        action::POP_MPLS => Action::PopMpls(body.u16().ok()?),
        action::SET_MPLS_TTL => Action::set(Field::MPLS_TTL, body.u8().ok()?),
        action::DEC_MPLS_TTL => Action::DecMplsTtl,
        action::SET_FIELD => set_field(body)?,
        action::EXPERIMENTER if body.u32() == Ok(NICIRA) => nicira(body, depth)?,
        _ => return None,
    })
}

fn nicira(body: &mut Reader<'_>, depth: usize) -> Option<Action> {
    Some(match body.u16().ok()? {
        kind @ (nx::RESUBMIT | nx::RESUBMIT_TABLE) => Action::Resubmit {
            port: short_port(body)?,
            table: table(body)?.filter(|_| kind == nx::RESUBMIT_TABLE),
        },
        nx::RESUBMIT_ORIGINAL => {
            Action::ResubmitOriginal { port: short_port(body)?, table: table(body)? }
        }
        nx::CONTROLLER => Controller {
            max_len: body.u16().ok()?,
            id: body.u16().ok()?,
            reason: PacketInReason::from_repr(body.u8().ok()?.into())?,
            ..Controller::new()
        }
        .into(),
        nx::CONTROLLER_PROPERTIES => to_controller(body)?.into(),
        nx::POP_QUEUE => Action::PopQueue,
        nx::MOVE => {
            let (width, src, dst) = (body.u16().ok()?, body.u16().ok()?, body.u16().ok()?);
            Action::Move {
                src: Subfield::try_new(field(body)?, src, width)?,
                dst: Subfield::try_new(field(body)?, dst, width)?,
            }
        }
        nx::PUSH => Action::Push(stacked(body)?),
        nx::POP => Action::Pop(stacked(body)?),
        nx::LOAD => {
            let span = body.u16().ok()?;
            Action::load(spanned(field(body)?, span)?, body.u64().ok()?)
        }
        nx::LOAD_MASKED => set_field(body)?,
        nx::NOTE => Action::note(body.0),
        nx::OUTPUT_FROM => {
            let span = body.u16().ok()?;
            let bits = spanned(field(body)?, span)?;
            (body.u16() == Ok(u16::MAX)).then_some(Action::OutputFrom(bits))?
        }
        nx::OUTPUT_FROM_LONG => {
            let (span, max_len) = (body.u16().ok()?, body.u16().ok()?);
            (max_len == u16::MAX).then_some(Action::OutputFrom(spanned(field(body)?, span)?))?
        }
        nx::OUTPUT_TRUNCATED => {
            Action::OutputTruncated { port: short_port(body)?, max_len: body.u32().ok()? }
        }
        nx::EXIT => Action::Exit,
        nx::DEC_NSH_TTL => Action::DecNshTtl,
        nx::DEC_TTL_TELLING => {
            // OVN names no controller, which `ovs-ofctl` prints as something that it reads as this.
            let count @ 1.. = body.u16().ok()? else { return Some(Action::DecTtl) };
            body.skip(4).ok()?;
            Action::DecTtlTelling((0..count).map(|_| body.u16().ok()).collect::<Option<_>>()?)
        }
        nx::FIN_TIMEOUT => Action::FinTimeout { idle: body.u16().ok()?, hard: body.u16().ok()? },
        nx::CHECK_LARGER => {
            let (length, offset) = (body.u16().ok()?, body.u16().ok()?);
            Action::CheckLarger { length, result: Subfield::try_new(field(body)?, offset, 1)? }
        }
        nx::DELETE_FIELD => Action::DeleteField(field(body)?),
        nx::ENCAP => arguments::encap(body)?.into(),
        nx::DECAP => {
            body.skip(2).ok()?;
            Action::Decap(body.u32().ok()?)
        }
        nx::MULTIPATH => arguments::multipath(body)?.into(),
        nx::BUNDLE => arguments::bundle(body, false)?.into(),
        nx::BUNDLE_LOAD => arguments::bundle(body, true)?.into(),
        nx::SAMPLE | nx::SAMPLE_WITH_PORT | nx::SAMPLE_WITH_DIRECTION => {
            arguments::sample(body)?.into()
        }
        nx::LEARN => learn(body, false)?.into(),
        nx::LEARN_LIMITED => learn(body, true)?.into(),
        nx::CONJUNCTION => Action::Conjunction {
            clause: body.u8().ok()?.checked_add(1)?,
            clauses: body.u8().ok()?,
            id: body.u32().ok()?,
        },
        nx::CT => ct(body, depth)?.into(),
        nx::NAT => Action::Nat(Box::new(nat(body)?)),
        nx::CT_CLEAR => Action::CtClear,
        nx::CLONE => {
            body.skip(6).ok()?;
            Action::Clone(nested(body, depth)?.into())
        }
        _ => return None,
    })
}

fn set_field(body: &mut Reader<'_>) -> Option<Action> {
    match entry(body).ok()? {
        Entry::Known { field, value, mask } => Some(Action::set_masked(field, value, mask)),
        Entry::Option { field, value, mask } if mask.unwrap_or(value).len() <= 16 => {
            Some(Action::set_masked(field, big_endian(value), mask.map_or(u128::MAX, big_endian)))
        }
        Entry::Option { .. } | Entry::Unknown(_) => None,
    }
}

pub(super) fn field(body: &mut Reader<'_>) -> Option<Field> {
    let field;
    (field, body.0) = Field::split_header(body.0)?;
    Some(field)
}

fn table(body: &mut Reader<'_>) -> Option<Option<TableId>> {
    body.u8().ok().map(|table| (table != NO_TABLE).then_some(TableId(table)))
}

/// A subfield whose offset and width share one word.
pub(super) fn spanned(field: Field, span: u16) -> Option<Subfield> {
    Subfield::try_new(field, span >> 6, (span & 0x3f) + 1)
}

/// A field, then an offset.
fn subfield(body: &mut Reader<'_>, width: u16) -> Option<Subfield> {
    Subfield::try_new(field(body)?, body.u16().ok()?, width)
}

/// An offset, a field, then a width.
fn stacked(body: &mut Reader<'_>) -> Option<Subfield> {
    let offset = body.u16().ok()?;
    Subfield::try_new(field(body)?, offset, body.u16().ok()?)
}

fn to_controller(body: &mut Reader<'_>) -> Option<Controller> {
    let mut action = Controller::new();
    body.skip(6).ok()?;
    while !body.is_empty() {
        let (kind, mut value) = body.property().ok()?;
        match kind {
            controller::MAX_LEN => action.max_len = value.u16().ok()?,
            controller::ID => action.id = value.u16().ok()?,
            controller::REASON => {
                action.reason = PacketInReason::from_repr(value.u8().ok()?.into())?
            }
            controller::USERDATA => action.userdata = value.0.to_vec(),
            controller::PAUSE => action.pause = true,
            controller::METER => action.meter = Some(MeterId(value.u32().ok()?)),
            _ => return None,
        }
    }
    Some(action)
}

fn ct(body: &mut Reader<'_>, depth: usize) -> Option<Ct> {
    let [commit, force] = unpack_flags(body.u16().ok()?)?;
    let zone = match (body.u32().ok()?, body.u16().ok()?) {
        (0, zone) => CtZone::Fixed(zone),
        (header, span) => CtZone::From(spanned(Field::from_header(header)?, span)?),
    };
    let table = table(body)?;
    body.skip(3).ok()?;
    let alg = body.u16().ok()?;
    Some(Ct { commit, force, table, zone, alg, exec: nested(body, depth)? })
}

fn nat(body: &mut Reader<'_>) -> Option<Nat> {
    /// The ends of a range, each of which may be absent.
    fn range<T: Copy>(
        present: [bool; 2],
        mut read: impl FnMut() -> Result<T, DecodeError>,
    ) -> Option<Option<(T, T)>> {
        match present {
            [false, false] => Some(None),
            [true, false] => read().ok().map(|only| Some((only, only))),
            [true, true] => Some(Some((read().ok()?, read().ok()?))),
            [false, true] => None,
        }
    }

    body.skip(2).ok()?;
    let [source, destination, persistent, hash, random] = unpack_flags(body.u16().ok()?)?;
    let side = match (source, destination) {
        (false, false) => None,
        (true, false) => Some(NatSide::Source),
        (false, true) => Some(NatSide::Destination),
        (true, true) => return None,
    };
    let [v4_min, v4_max, v6_min, v6_max, port_min, port_max] = unpack_flags(body.u16().ok()?)?;
    let v4 = range([v4_min, v4_max], || body.u32().map(Ipv4Addr::from_bits).map(IpAddr::V4))?;
    let v6 = range([v6_min, v6_max], || body.u128().map(Ipv6Addr::from_bits).map(IpAddr::V6))?;
    let ports = range([port_min, port_max], || body.u16())?;
    let addresses = v4.xor(v6);
    let complete = addresses.is_some() || v4.is_none() && ports.is_none();
    complete.then_some(Nat { side, addresses, ports, persistent, hash, random })
}

fn learn(body: &mut Reader<'_>, limited: bool) -> Option<Learn> {
    let mut learn = Learn {
        idle_timeout: body.u16().ok()?,
        hard_timeout: body.u16().ok()?,
        priority: body.u16().ok()?,
        cookie: Cookie(body.u64().ok()?),
        ..Learn::default()
    };
    let [send_flow_removed, delete_learned, has_result] = unpack_flags(body.u16().ok()?)?;
    learn.send_flow_removed = send_flow_removed;
    learn.delete_learned = delete_learned;
    learn.table = TableId(body.u8().ok()?);
    body.skip(1).ok()?;
    learn.fin_idle_timeout = body.u16().ok()?;
    learn.fin_hard_timeout = body.u16().ok()?;
    if limited {
        learn.limit = body.u32().ok()?;
        let offset = body.u16().ok()?;
        body.skip(2).ok()?;
        if has_result {
            learn.result = Some(Subfield::try_new(field(body)?, offset, 1)?);
        }
    }
    // A zero word is the start of the padding.
    while let Ok(word @ 1..) = body.u16() {
        let width = word & spec::WIDTH;
        let source = match word & spec::CONSTANT {
            0 => LearnSource::Packet(subfield(body, width)?),
            _ => LearnSource::Constant(big_endian(
                body.take(2 * usize::from(width.div_ceil(16))).ok()?,
            )),
        };
        learn.specs.push(match (word & !(spec::WIDTH | spec::CONSTANT), source) {
            (spec::MATCH, _) => LearnSpec::Match(subfield(body, width)?, source),
            (spec::LOAD, _) => LearnSpec::Load(subfield(body, width)?, source),
            (spec::OUTPUT, LearnSource::Packet(bits)) => LearnSpec::Output(bits),
            _ => return None,
        });
    }
    Some(learn)
}
