//! The records of a switch's replies about counters.

use std::time::Duration;

use super::DecodeError;
use crate::flow::wire::Reader;
use crate::flow::{GroupId, MeterId, OfPort, TableId};
use crate::openflow::{GroupStats, MeterStats, PortCounters, PortStats, TableStats, Traffic};

type Result<T> = std::result::Result<T, DecodeError>;

/// Reads items until nothing is left.
pub(super) fn all<T>(
    mut body: Reader<'_>,
    read: fn(&mut Reader<'_>) -> Result<T>,
) -> Result<Vec<T>> {
    std::iter::from_fn(|| (!body.is_empty()).then(|| read(&mut body))).collect()
}

pub(super) fn age(body: &mut Reader<'_>) -> Result<Duration> {
    Ok(Duration::new(body.u32()?.into(), body.u32()?))
}

fn traffic(body: &mut Reader<'_>) -> Result<Traffic> {
    Ok(Traffic { packets: body.u64()?, bytes: body.u64()? })
}

pub(super) fn table(body: &mut Reader<'_>) -> Result<TableStats> {
    let table = TableId(body.u8()?);
    body.skip(3)?;
    Ok(TableStats { table, flows: body.u32()?, lookups: body.u64()?, matches: body.u64()? })
}

pub(super) fn port(body: &mut Reader<'_>) -> Result<PortStats> {
    let mut record = body.record(0)?;
    record.skip(4)?;
    let (port, age) = (OfPort::new(record.u32()?), age(&mut record)?);
    // Each counter of what was received is followed by its twin for what was sent.
    let mut pair = || Ok([record.u64()?, record.u64()?].map(|n| (n != u64::MAX).then_some(n)));
    let (packets, bytes, dropped, errors) = (pair()?, pair()?, pair()?, pair()?);
    let [received, sent] = [0, 1].map(|way| PortCounters {
        packets: packets[way],
        bytes: bytes[way],
        dropped: dropped[way],
        errors: errors[way],
    });
    Ok(PortStats { port, age, received, sent })
}

pub(super) fn meter(body: &mut Reader<'_>) -> Result<MeterStats> {
    let mut record = body.record(4)?;
    let meter = MeterId(record.u32()?);
    record.skip(8)?;
    let (flows, offered, age) = (record.u32()?, traffic(&mut record)?, age(&mut record)?);
    Ok(MeterStats { meter, flows, age, offered, exceeded: all(record, traffic)? })
}

pub(super) fn group(body: &mut Reader<'_>) -> Result<GroupStats> {
    let mut record = body.record(0)?;
    record.skip(4)?;
    let (group, flows) = (GroupId(record.u32()?), record.u32()?);
    record.skip(4)?;
    let (total, age) = (traffic(&mut record)?, age(&mut record)?);
    Ok(GroupStats { group, flows, age, traffic: total, buckets: all(record, traffic)? })
}
