//! The counters of ports, tables, meters and groups.

use std::time::Duration;

use crate::flow::{GroupId, MeterId, OfPort, TableId};

/// A count of packets and of their bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// The packets.
    pub packets: u64,
    /// Their bytes.
    pub bytes: u64,
}

/// The counters of a port.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortStats {
    /// The port.
    pub port: OfPort,
    /// How long ago it was added.
    pub age: Duration,
    /// What came into the switch through it.
    pub received: PortCounters,
    /// What the switch sent out of it.
    pub sent: PortCounters,
}

/// The counters of one direction of a port. One that the device does not keep is `None`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortCounters {
    /// The packets.
    pub packets: Option<u64>,
    /// Their bytes.
    pub bytes: Option<u64>,
    /// The packets that were dropped.
    pub dropped: Option<u64>,
    /// The errors.
    pub errors: Option<u64>,
}

/// The counters of a flow table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TableStats {
    /// The table.
    pub table: TableId,
    /// How many flows it holds.
    pub flows: u32,
    /// How many packets were looked up in it.
    pub lookups: u64,
    /// How many of them matched a flow.
    pub matches: u64,
}

/// The counters of a meter. They count only if it [keeps statistics](super::Meter::with_stats).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MeterStats {
    /// The meter.
    pub meter: MeterId,
    /// How many flows use it.
    pub flows: u32,
    /// How long ago it was added.
    pub age: Duration,
    /// All that came to it.
    pub offered: Traffic,
    /// What each of its bands dropped or marked.
    pub exceeded: Vec<Traffic>,
}

/// The counters of a group.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupStats {
    /// The group.
    pub group: GroupId,
    /// How many flows use it.
    pub flows: u32,
    /// How long ago it was added.
    pub age: Duration,
    /// All that came to it.
    pub traffic: Traffic,
    /// What went through each of its buckets.
    pub buckets: Vec<Traffic>,
}
