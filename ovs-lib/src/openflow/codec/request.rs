//! What a controller sends.

use bytes::BufMut;

use super::{NO_FORWARD, VERSION, VERSION_BITMAP, band, kind, multipart, nx};
use crate::flow::wire::{self, NICIRA, pack_flags};
use crate::flow::{
    Action, Flow, FlowFilter, FlowMod, InvalidFlow, Match, MeterId, OfPort, TableId,
};
use crate::openflow::{Meter, MeterUnit, PortDescription};

type Result = std::result::Result<(), InvalidFlow>;

/// "No buffer", "any port", "any group" and "all meters".
const ANY: u32 = u32::MAX;
const ALL_GROUPS: u32 = 0xffff_fffc;
/// Every bundle is atomic and ordered.
const BUNDLE_FLAGS: u16 = 0b11;

const ADD: u8 = 0;
const DELETE: u8 = 3;
const DELETE_STRICT: u8 = 4;

/// A message to a switch.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Request<'a> {
    /// Offers OpenFlow 1.4, and nothing else.
    Hello,
    /// Asks for these bytes back.
    Echo(&'a [u8]),
    /// Answers the switch's echo.
    EchoReply(&'a [u8]),
    /// Asks for the datapath id.
    Features,
    /// Asks to be told when everything before it has been done.
    Barrier,
    /// Opens or ends the atomic, ordered bundle with this id.
    Bundle(u32, BundleStep),
    /// Adds a change to the bundle with this id.
    ///
    /// OpenFlow 1.0 has a second way to match untagged packets, which 1.4 reports as the first.
    /// So that one key stays one flow, a change to such a key deletes that twin too, in an extra
    /// message with the same xid.
    BundleAdd(u32, &'a FlowMod),
    /// Asks for flows and their counters.
    DumpFlows(&'a FlowFilter),
    /// Starts a monitor, with this id, on every table.
    MonitorFlows(u32),
    /// Starts a monitor, with this id, on the flows that a filter chooses, whatever their cookie.
    MonitorSomeFlows(u32, &'a FlowFilter),
    /// Asks for the counters of every table, which say how many flows it holds.
    CountFlows,
    /// Deletes the flows of a table that output to a port.
    DeleteFlowsTo(TableId, OfPort),
    /// Adds a meter.
    AddMeter(&'a Meter),
    /// Changes a meter.
    ModifyMeter(&'a Meter),
    /// Deletes a meter.
    DeleteMeter(MeterId),
    /// Asks for every meter.
    DumpMeters,
    /// Asks for every group.
    DumpGroups,
    /// Asks for the counters of every port.
    PortStats,
    /// Asks for the counters of every meter.
    MeterStats,
    /// Asks for the counters of every group.
    GroupStats,
    /// Asks for the features of every table, for the sake of their names.
    NameTables,
    /// Asks for every port.
    DumpPorts,
    /// Says whether to send anything out of these ports, in one message for each.
    SetForwarding(&'a [PortDescription], bool),
    /// Forgets the connections of a zone.
    FlushConntrackZone(u16),
    /// Asks for the packets that are sent to the controller, with their userdata, in two messages.
    SendPackets,
    /// Runs actions on a frame, as if it had come in on a port.
    PacketOut(OfPort, &'a [Action], &'a [u8]),
}

/// A step in the life of a bundle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BundleStep {
    /// Starts it.
    Open = 0,
    /// Applies the changes that the switch accepted into it.
    Commit = 4,
    /// Throws it away.
    Discard = 6,
}

impl Request<'_> {
    /// Appends the message to `out`, which an error leaves as it was.
    pub fn encode(self, xid: u32, out: &mut Vec<u8>) -> Result {
        let start = out.len();
        self.put(xid, out).inspect_err(|_| out.truncate(start))
    }

    fn put(self, xid: u32, out: &mut Vec<u8>) -> Result {
        let mut plain = |kind, body: &[&[u8]]| {
            message(out, kind, xid, |out| {
                body.iter().for_each(|part| out.put_slice(part));
                Ok(())
            })
        };
        match self {
            Self::Hello => plain(
                kind::HELLO,
                &[&VERSION_BITMAP.to_be_bytes(), &[0, 8], &(1u32 << VERSION).to_be_bytes()],
            ),
            Self::Echo(payload) => plain(kind::ECHO_REQUEST, &[payload]),
            Self::EchoReply(payload) => plain(kind::ECHO_REPLY, &[payload]),
            Self::Features => plain(kind::FEATURES_REQUEST, &[]),
            Self::Barrier => plain(kind::BARRIER_REQUEST, &[]),
            Self::Bundle(id, step) => plain(
                kind::BUNDLE_CONTROL,
                &[&id.to_be_bytes(), &(step as u16).to_be_bytes(), &BUNDLE_FLAGS.to_be_bytes()],
            ),
            Self::FlushConntrackZone(zone) => plain(
                kind::EXPERIMENTER,
                &[
                    &NICIRA.to_be_bytes(),
                    &nx::FLUSH_ZONE.to_be_bytes(),
                    &[0; 6],
                    &zone.to_be_bytes(),
                ],
            ),
            Self::SendPackets => {
                const WITH_PROPERTIES: u32 = 2;
                let words = [NICIRA, nx::SET_PACKET_IN_FORMAT, WITH_PROPERTIES];
                plain(kind::EXPERIMENTER, &[words.map(u32::to_be_bytes).as_flattened()])?;
                // A management connection gets no packets until it has sent this, even empty. The
                // other way to ask, a switch configuration, also resets the handling of fragments.
                plain(kind::SET_ASYNC, &[])
            }
            Self::SetForwarding(ports, forwards) => ports.iter().try_for_each(|port| {
                let config = if forwards { 0 } else { NO_FORWARD };
                let [number, config, mask] =
                    [port.port.get(), config, NO_FORWARD].map(u32::to_be_bytes);
                plain(kind::PORT_MOD, &[&number, &[0; 4], &port.address, &[0; 2], &config, &mask])
            }),
            Self::DumpPorts => multipart_request(out, xid, multipart::PORTS, |_| Ok(())),
            Self::BundleAdd(id, change) => put_change(out, xid, id, change),
            Self::DumpFlows(filter) => multipart_request(out, xid, multipart::FLOWS, |out| {
                out.put_slice(&[wire::table_number(filter.table)?, 0, 0, 0]);
                [ANY, ANY, 0].into_iter().for_each(|word| out.put_u32(word));
                out.put_u64(filter.cookie.0);
                out.put_u64(filter.cookie_mask);
                wire::put_match(out, &filter.matches)
            }),
            Self::CountFlows => multipart_request(out, xid, multipart::TABLES, |_| Ok(())),
            Self::DeleteFlowsTo(table, port) => {
                let table = wire::table_number(Some(table))?;
                let header = FlowModHeader {
                    command: DELETE,
                    table,
                    out_port: Some(port),
                    ..<_>::default()
                };
                put_flow_mod(out, xid, header, &|out| wire::put_match(out, &Match::new()))
            }
            Self::MonitorFlows(id) => {
                Request::MonitorSomeFlows(id, &FlowFilter::all()).put(xid, out)
            }
            Self::MonitorSomeFlows(id, filter) => {
                multipart_request(out, xid, multipart::FLOW_MONITOR, |out| {
                    const ADDED_REMOVED_MODIFIED: u16 = 0b1110;
                    const START: u8 = 0;
                    [id, ANY, ANY].into_iter().for_each(|word| out.put_u32(word));
                    out.put_u16(ADDED_REMOVED_MODIFIED);
                    out.put_slice(&[wire::table_number(filter.table)?, START]);
                    wire::put_match(out, &filter.matches)
                })
            }
            Self::AddMeter(meter) => put_meter(out, xid, 0, meter),
            Self::ModifyMeter(meter) => put_meter(out, xid, 1, meter),
            Self::DeleteMeter(id) => plain(kind::METER_MOD, &[&[0, 2, 0, 0], &id.0.to_be_bytes()]),
            Self::DumpMeters => request_all(out, xid, multipart::METERS, ANY),
            Self::PortStats => request_all(out, xid, multipart::PORT_STATS, ANY),
            Self::MeterStats => request_all(out, xid, multipart::METER_STATS, ANY),
            Self::GroupStats => request_all(out, xid, multipart::GROUP_STATS, ALL_GROUPS),
            Self::DumpGroups => multipart_request(out, xid, multipart::GROUPS, |_| Ok(())),
            Self::NameTables => multipart_request(out, xid, multipart::TABLE_FEATURES, |_| Ok(())),
            Self::PacketOut(port, actions, frame) => message(out, kind::PACKET_OUT, xid, |out| {
                let mut encoded = Vec::new();
                wire::put_actions(&mut encoded, actions, 0)?;
                out.put_u32(ANY);
                out.put_u32(port.get());
                out.put_u16(encoded.len().try_into().map_err(|_| InvalidFlow::TooLong)?);
                out.put_bytes(0, 6);
                out.put_slice(&encoded);
                out.put_slice(frame);
                Ok(())
            }),
        }
    }
}

/// The fixed part of a flow modification.
#[derive(Default)]
struct FlowModHeader {
    command: u8,
    table: u8,
    priority: u16,
    cookie: u64,
    cookie_mask: u64,
    idle_timeout: u16,
    hard_timeout: u16,
    out_port: Option<OfPort>,
}

fn put_flow_mod(
    out: &mut Vec<u8>,
    xid: u32,
    header: FlowModHeader,
    body: &dyn Fn(&mut Vec<u8>) -> Result,
) -> Result {
    message(out, kind::FLOW_MOD, xid, |out| {
        out.put_u64(header.cookie);
        out.put_u64(header.cookie_mask);
        out.put_slice(&[header.table, header.command]);
        out.put_u16(header.idle_timeout);
        out.put_u16(header.hard_timeout);
        out.put_u16(header.priority);
        // The buffer, output port and output group; then no flags and no importance.
        let out_port = header.out_port.map_or(ANY, OfPort::get);
        [ANY, out_port, ANY, 0].into_iter().for_each(|word| out.put_u32(word));
        body(out)
    })
}

fn put_change(out: &mut Vec<u8>, xid: u32, bundle: u32, change: &FlowMod) -> Result {
    let mut put = |header: FlowModHeader, body: &dyn Fn(&mut Vec<u8>) -> Result| {
        put_in_bundle(out, xid, bundle, |out| put_flow_mod(out, xid, header, body))
    };
    let key = match change {
        FlowMod::Add(Flow { key, .. }) | FlowMod::DeleteStrict(key) => key,
        FlowMod::SetGroup(group) => {
            const ADD_OR_MODIFY: u16 = 0x8000;
            return put_group_mod(out, xid, bundle, ADD_OR_MODIFY, |out| {
                wire::put_group(out, group)
            });
        }
        FlowMod::DeleteGroup(id) => {
            const DELETE_GROUP: u16 = 2;
            return put_group_mod(out, xid, bundle, DELETE_GROUP, |out| {
                out.put_u16(0);
                wire::group_number(*id).map(|number| out.put_u32(number))
            });
        }
        FlowMod::Delete(filter) => {
            let header = FlowModHeader {
                command: DELETE,
                table: wire::table_number(filter.table)?,
                cookie: filter.cookie.0,
                cookie_mask: filter.cookie_mask,
                ..FlowModHeader::default()
            };
            return put(header, &|out| wire::put_match(out, &filter.matches));
        }
    };
    let table = wire::table_number(Some(key.table))?;
    let keyed =
        |command| FlowModHeader { command, table, priority: key.priority, ..<_>::default() };
    if let Some(twin) = key.matches.untagged_twin() {
        put(keyed(DELETE_STRICT), &|out| wire::put_match(out, &twin))?;
    }
    match change {
        FlowMod::Add(flow) => {
            let Flow { cookie, idle_timeout, hard_timeout, .. } = *flow;
            let header =
                FlowModHeader { cookie: cookie.0, idle_timeout, hard_timeout, ..keyed(ADD) };
            put(header, &|out| wire::put_flow(out, flow))
        }
        _ => put(keyed(DELETE_STRICT), &|out| wire::put_match(out, &key.matches)),
    }
}

fn put_group_mod(
    out: &mut Vec<u8>,
    xid: u32,
    bundle: u32,
    command: u16,
    body: impl FnOnce(&mut Vec<u8>) -> Result,
) -> Result {
    put_in_bundle(out, xid, bundle, |out| {
        message(out, kind::GROUP_MOD, xid, |out| {
            out.put_u16(command);
            body(out)
        })
    })
}

fn put_in_bundle(
    out: &mut Vec<u8>,
    xid: u32,
    bundle: u32,
    inner: impl FnOnce(&mut Vec<u8>) -> Result,
) -> Result {
    message(out, kind::BUNDLE_ADD, xid, |out| {
        out.put_u32(bundle);
        out.put_u16(0);
        out.put_u16(BUNDLE_FLAGS);
        inner(out)
    })
}

fn put_meter(out: &mut Vec<u8>, xid: u32, command: u16, meter: &Meter) -> Result {
    message(out, kind::METER_MOD, xid, |out| {
        let packets = meter.unit == MeterUnit::Packets;
        out.put_u16(command);
        out.put_u16(pack_flags([!packets, packets, meter.burst, meter.stats]));
        out.put_u32(meter.id.0);
        for limit in &meter.bands {
            out.put_u16(if limit.remark.is_some() { band::REMARK } else { band::DROP });
            out.put_u16(16);
            out.put_u32(limit.rate);
            out.put_u32(limit.burst);
            out.put_slice(&[limit.remark.unwrap_or(0), 0, 0, 0]);
        }
        Ok(())
    })
}

/// Asks about every port, meter or group.
fn request_all(out: &mut Vec<u8>, xid: u32, kind: u16, wildcard: u32) -> Result {
    multipart_request(out, xid, kind, |out| {
        out.put_u32(wildcard);
        out.put_u32(0);
        Ok(())
    })
}

fn multipart_request(
    out: &mut Vec<u8>,
    xid: u32,
    kind: u16,
    body: impl FnOnce(&mut Vec<u8>) -> Result,
) -> Result {
    message(out, kind::MULTIPART_REQUEST, xid, |out| {
        out.put_u16(kind);
        out.put_bytes(0, 6);
        body(out)
    })
}

fn message(
    out: &mut Vec<u8>,
    kind: u8,
    xid: u32,
    body: impl FnOnce(&mut Vec<u8>) -> Result,
) -> Result {
    let start = out.len();
    out.put_slice(&[VERSION, kind, 0, 0]);
    out.put_u32(xid);
    body(out)?;
    let length = u16::try_from(out.len() - start).map_err(|_| InvalidFlow::TooLong)?;
    out[start + 2..start + 4].copy_from_slice(&length.to_be_bytes());
    Ok(())
}
