//! What a switch sends.

use super::{
    DecodeError, HEADER_SIZE, NO_FORWARD, VERSION, VERSION_BITMAP, band, kind, multipart, nx, stats,
};
use crate::flow::wire::{self, NICIRA, Reader};
use crate::flow::{Cookie, Flow, FlowKey, Group, MeterId, OfPort, PacketInReason, TableId};
use crate::openflow::{
    FlowEvent, FlowStats, GroupStats, Meter, MeterBand, MeterStats, MeterUnit, PacketIn,
    PortDescription, PortStats, SwitchError, TableStats,
};

type Result<T> = std::result::Result<T, DecodeError>;

/// A message from a switch.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reply {
    /// The first message.
    #[non_exhaustive]
    Hello {
        /// Whether OpenFlow 1.4 is on offer.
        compatible: bool,
    },
    /// The request with this xid failed.
    Error(SwitchError),
    /// The switch wants these bytes back.
    Echo(Vec<u8>),
    /// The bridge's identity.
    #[non_exhaustive]
    Features {
        /// Its datapath id.
        datapath_id: u64,
    },
    /// Everything before the barrier with this xid has been done.
    Barrier,
    /// Part of a dump of flows.
    Flows(Vec<FlowStats>),
    /// The counters of some tables.
    TableStats(Vec<TableStats>),
    /// The counters of some ports.
    PortStats(Vec<PortStats>),
    /// The counters of some meters.
    MeterStats(Vec<MeterStats>),
    /// The counters of some groups.
    GroupStats(Vec<GroupStats>),
    /// The names of those among some tables that have one.
    TableNames(Vec<(TableId, String)>),
    /// Part of a dump of groups.
    Groups(Vec<Group>),
    /// Part of a dump of meters.
    Meters(Vec<Meter>),
    /// Part of a dump of ports.
    Ports(Vec<PortDescription>),
    /// A port has been added, or has changed.
    PortPresent(PortDescription),
    /// A port has been deleted.
    PortGone(PortDescription),
    /// What a flow monitor saw others do.
    FlowEvents(Vec<FlowEvent>),
    /// A packet for the controller, in the form that [`SendPackets`](super::Request::SendPackets)
    /// asks for.
    PacketIn(PacketIn),
    /// Anything else. Its body is not examined.
    Other,
}

/// The length of the message at the start of `bytes`, once its header is there.
pub fn message_length(bytes: &[u8]) -> Result<Option<usize>> {
    let Some(&[_, _, high, low, ..]) = bytes.first_chunk::<HEADER_SIZE>() else { return Ok(None) };
    match u16::from_be_bytes([high, low]) {
        length if usize::from(length) >= HEADER_SIZE => Ok(Some(length.into())),
        length => Err(DecodeError::impossible("length", length)),
    }
}

impl Reply {
    /// Decodes the message at the start of `bytes`, and gives its xid too.
    pub fn decode(bytes: &[u8]) -> Result<(u32, Self)> {
        let length = message_length(bytes)?.ok_or(DecodeError::Truncated)?;
        let mut body = Reader(Reader(bytes).take(length)?);
        let (version, kind, _, xid) = (body.u8()?, body.u8()?, body.u16()?, body.u32()?);
        let reply = match kind {
            kind::HELLO => Self::Hello { compatible: offers_our_version(version, body)? },
            _ if version != VERSION => return Err(DecodeError::impossible("version", version)),
            kind::ERROR => Self::Error(SwitchError { kind: body.u16()?, code: body.u16()? }),
            kind::ECHO_REQUEST => Self::Echo(body.0.to_vec()),
            kind::FEATURES_REPLY => Self::Features { datapath_id: body.u64()? },
            kind::BARRIER_REPLY => Self::Barrier,
            kind::PORT_STATUS => port_status(body)?,
            kind::EXPERIMENTER if (body.u32(), body.u32()) == (Ok(NICIRA), Ok(nx::PACKET_IN)) => {
                Self::PacketIn(packet_in(body)?)
            }
            kind::MULTIPART_REPLY => {
                let kind = body.u16()?;
                body.skip(6)?;
                match kind {
                    multipart::FLOWS => Self::Flows(records(body, |r| flow(r).map(Some))?),
                    multipart::TABLES => Self::TableStats(stats::all(body, stats::table)?),
                    multipart::PORT_STATS => Self::PortStats(stats::all(body, stats::port)?),
                    multipart::METER_STATS => Self::MeterStats(stats::all(body, stats::meter)?),
                    multipart::GROUP_STATS => Self::GroupStats(stats::all(body, stats::group)?),
                    multipart::TABLE_FEATURES => Self::TableNames(records(body, table_name)?),
                    multipart::GROUPS => Self::Groups(records(body, |r| wire::group(r).map(Some))?),
                    multipart::METERS => Self::Meters(records(body, |r| meter(r).map(Some))?),
                    multipart::PORTS => Self::Ports(stats::all(body, port)?),
                    multipart::FLOW_MONITOR => Self::FlowEvents(records(body, flow_event)?),
                    _ => Self::Other,
                }
            }
            _ => Self::Other,
        };
        Ok((xid, reply))
    }
}

/// A hello without a list of versions offers every one up to its own.
fn offers_our_version(version: u8, mut elements: Reader<'_>) -> Result<bool> {
    while !elements.is_empty() {
        let (kind, length) = (elements.u16()?, elements.u16()?);
        if kind == VERSION_BITMAP {
            return Ok(elements.u32()? >> VERSION & 1 == 1);
        }
        elements.skip(usize::from(length).next_multiple_of(8).saturating_sub(4))?;
    }
    Ok(version >= VERSION)
}

/// Reads records that start with their length. `read` gets what follows that.
fn records<T>(mut body: Reader<'_>, read: fn(Reader<'_>) -> Result<Option<T>>) -> Result<Vec<T>> {
    let mut list = Vec::new();
    while !body.is_empty() {
        let mut record = body.record(0)?;
        record.skip(2)?;
        list.extend(read(record)?);
    }
    Ok(list)
}

fn flow(mut record: Reader<'_>) -> Result<FlowStats> {
    let table = TableId(record.u8()?);
    record.skip(1)?;
    let age = stats::age(&mut record)?;
    let (priority, idle_timeout, hard_timeout) = (record.u16()?, record.u16()?, record.u16()?);
    let (flags, importance) = (record.u16()?, record.u16()?);
    record.skip(2)?;
    let (cookie, packets, bytes) = (Cookie(record.u64()?), record.u64()?, record.u64()?);
    let key = FlowKey { table, priority, matches: wire::matches(&mut record)? };
    let flow =
        Flow { key, actions: wire::instructions(record)?, cookie, idle_timeout, hard_timeout };
    Ok(FlowStats { flow, packets, bytes, age, flags, importance })
}

fn packet_in(mut body: Reader<'_>) -> Result<PacketIn> {
    const FRAME: u16 = 0;
    const TABLE: u16 = 3;
    const COOKIE: u16 = 4;
    const REASON: u16 = 5;
    const METADATA: u16 = 6;
    const USERDATA: u16 = 7;

    let mut packet = PacketIn { cookie: Cookie(u64::MAX), ..PacketIn::new(OfPort::ANY, []) };
    while !body.is_empty() {
        let (kind, mut value) = body.property()?;
        match kind {
            FRAME => packet.frame = value.0.to_vec(),
            TABLE => packet.table = TableId(value.u8()?),
            COOKIE => {
                value.skip(4)?;
                packet.cookie = Cookie(value.u64()?);
            }
            REASON => {
                // OpenFlow adds reasons by dividing up this one.
                let reason = PacketInReason::from_repr(value.u8()?.into());
                packet.reason = reason.unwrap_or(PacketInReason::Action);
            }
            METADATA => packet.metadata = wire::entries(value)?,
            USERDATA => packet.userdata = value.0.to_vec(),
            _ => {}
        }
    }
    packet.in_port = packet.metadata.get_in_port().unwrap_or(OfPort::ANY);
    Ok(packet)
}

fn table_name(mut record: Reader<'_>) -> Result<Option<(TableId, String)>> {
    let table = TableId(record.u8()?);
    record.skip(5)?;
    Ok(Some((table, name(record.take(32)?))).filter(|(_, name)| !name.is_empty()))
}

/// Text that ends at a NUL.
fn name(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into()
}

fn meter(mut record: Reader<'_>) -> Result<Meter> {
    let (flags, id) = (record.u16()?, MeterId(record.u32()?));
    let [_kilobits, packets, burst, stats] = std::array::from_fn(|bit| flags >> bit & 1 == 1);
    let mut bands = Vec::new();
    while !record.is_empty() {
        let mut limit = record.record(2)?;
        let (kind, _, rate, size) = (limit.u16()?, limit.u16()?, limit.u32()?, limit.u32()?);
        let remark = match kind {
            band::DROP => None,
            band::REMARK => Some(limit.u8()?),
            _ => return Err(DecodeError::impossible("meter band type", kind)),
        };
        // The userspace datapath makes up a burst size where none was asked for.
        bands.push(MeterBand { rate, burst: if burst { size } else { 0 }, remark });
    }
    let unit = if packets { MeterUnit::Packets } else { MeterUnit::Kilobits };
    Ok(Meter { id, unit, burst, stats, bands })
}

fn port(body: &mut Reader<'_>) -> Result<PortDescription> {
    const NAME_SIZE: usize = 16;

    let mut record = body.record(4)?;
    let port = OfPort::new(record.u32()?);
    record.skip(4)?;
    let [address @ .., _, _] = record.u64()?.to_be_bytes();
    let name = name(record.take(NAME_SIZE)?);
    Ok(PortDescription { port, name, address, forwards: record.u32()? & NO_FORWARD == 0 })
}

fn port_status(mut body: Reader<'_>) -> Result<Reply> {
    const DELETED: u8 = 1;

    let reason = body.u8()?;
    body.skip(7)?;
    let port = port(&mut body)?;
    Ok(if reason == DELETED { Reply::PortGone(port) } else { Reply::PortPresent(port) })
}

fn flow_event(mut record: Reader<'_>) -> Result<Option<FlowEvent>> {
    const INITIAL: u16 = 0;
    const ADDED: u16 = 1;
    const REMOVED: u16 = 2;
    const MODIFIED: u16 = 3;
    const OWN_CHANGE: u16 = 4;
    const RESUMED: u16 = 6;

    let event = match record.u16()? {
        INITIAL | ADDED => FlowEvent::Added,
        REMOVED => FlowEvent::Deleted,
        MODIFIED => FlowEvent::Modified,
        OWN_CHANGE | RESUMED => return Ok(None),
        // A pause, or something newer than this code. The switch may also pause after a write of
        // tens of thousands of flows through this connection.
        _ => return Ok(Some(FlowEvent::Lost)),
    };
    let table = TableId(record.u8()?);
    record.skip(5)?;
    let priority = record.u16()?;
    record.skip(12)?;
    Ok(Some(event(FlowKey { table, priority, matches: wire::matches(&mut record)? })))
}
