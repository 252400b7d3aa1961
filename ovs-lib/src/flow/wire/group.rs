//! A group, which has the same form in a change and in a dump.

use bytes::BufMut;

use super::decode::actions;
use super::encode::checked_length;
use super::{DecodeError, Reader, put_actions};
use crate::flow::{Bucket, Group, GroupId, GroupKind, InvalidFlow, OfPort};

/// Higher numbers stand for every group, or for none.
const MAX_ID: u32 = 0xffff_ff00;

pub(crate) fn group_number(id: GroupId) -> Result<u32, InvalidFlow> {
    Some(id.0).filter(|&id| id <= MAX_ID).ok_or(InvalidFlow::Group("has a reserved number"))
}

/// A group from its type on.
pub(crate) fn put_group(out: &mut Vec<u8>, group: &Group) -> Result<(), InvalidFlow> {
    if group.selection.is_some() {
        return Err(InvalidFlow::Group("has a selection method, which needs OpenFlow 1.5"));
    }
    let start = out.len();
    out.put_slice(&[group.kind as u8, 0]);
    out.put_u32(group_number(group.id)?);
    for bucket in &group.buckets {
        let weight = match (group.kind, bucket.weight) {
            (GroupKind::Select, weight) => weight,
            (_, 1) => 0,
            _ => return Err(InvalidFlow::Group("has weights, but is not a select group")),
        };
        if bucket.watch_port.is_some_and(|port| port.short().is_none()) {
            return Err(InvalidFlow::Group("watches a port above 65279"));
        }
        let mut encoded = Vec::new();
        put_actions(&mut encoded, &bucket.actions, 0)?;
        out.put_u16(checked_length(16 + encoded.len())?);
        out.put_u16(weight);
        out.put_u32(bucket.watch_port.unwrap_or(OfPort::ANY).get());
        out.put_u32(bucket.watch_group.map_or(Ok(u32::MAX), group_number)?);
        out.put_u32(0);
        out.put_slice(&encoded);
    }
    checked_length(out.len() - start).map(drop)
}

/// A group from its type on.
pub(crate) fn group(mut input: Reader<'_>) -> Result<Group, DecodeError> {
    let number = input.u8()?;
    let kind = GroupKind::from_repr(number.into());
    let kind = kind.ok_or(DecodeError::impossible("group type", number))?;
    input.skip(1)?;
    let mut group = Group::new(GroupId(input.u32()?), kind, []);
    while !input.is_empty() {
        let mut body = input.record(0)?;
        body.skip(2)?;
        let (weight, port, watched) = (body.u16()?, body.u32()?, body.u32()?);
        body.skip(4)?;
        let bucket = Bucket::new(actions(body, 0)?)
            .weight(if kind == GroupKind::Select { weight } else { 1 })
            .watch_port(OfPort::new(port))
            .watch_group(GroupId(watched));
        group.buckets.push(bucket);
    }
    Ok(group)
}
