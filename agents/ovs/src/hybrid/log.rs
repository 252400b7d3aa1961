//! The kernel's reports of iptables' verdicts.
//!
//! The numbers are those of linux/netfilter/nfnetlink_log.h.

use std::collections::BTreeMap;
use std::io;

use agent_pipeline::firewall::iptables::log::{GROUP, read_excess, read_prefix};
use agent_pipeline::firewall::log::{Event, Report};
use net_support::netlink::Reply;
use neutron_types::PortId;
use nix::libc;

use super::Error;
use super::kernel::{Kernel, within_deadline};
use super::netlink::{Netlink, PREAMBLE, attribute, find, fixed, for_resource, message};

const SUBSYSTEM: u16 = (libc::NFNL_SUBSYS_ULOG as u16) << 8;
const BACKLOG: usize = 2 << 20;
/// How long the kernel gathers reports into one datagram, in hundredths of a second.
const BATCH_TIME: u32 = 2;

/// The socket that has the agent's NFLOG group.
#[derive(Debug)]
pub(crate) struct Listener {
    netlink: Netlink,
    /// The kernel numbers a group's reports from zero, so a gap is what it had no room for.
    expected: u32,
}

/// The reports of one datagram.
#[derive(Debug, Default)]
pub(crate) struct Reports {
    /// Each with its port, and the start of its frame.
    pub(crate) frames: Vec<(PortId, Report, Vec<u8>)>,
    /// How many before them were lost.
    pub(crate) lost: u64,
}

impl Listener {
    /// Asks for the first `length` bytes of each IP packet. It fails if another socket has the group.
    pub(crate) async fn open(length: u32) -> io::Result<Self> {
        let mut netlink = Netlink::open()?;
        netlink.set_backlog(BACKLOG);
        let mode = [&length.to_be_bytes()[..], &[libc::NFULNL_COPY_PACKET as u8, 0]].concat();
        let settings = [
            (libc::NFULA_CFG_CMD, &[libc::NFULNL_CFG_CMD_BIND as u8][..]),
            (libc::NFULA_CFG_MODE, &mode),
            (libc::NFULA_CFG_TIMEOUT, &BATCH_TIME.to_be_bytes()),
            (libc::NFULA_CFG_FLAGS, &(libc::NFULNL_CFG_F_SEQ as u16).to_be_bytes()),
        ]
        .map(|(kind, value)| attribute(kind as u16, value));
        let kind = SUBSYSTEM | libc::NFULNL_MSG_CONFIG as u16;
        let request = for_resource(message(kind, libc::NLM_F_ACK, 0, &settings.concat()), GROUP);
        within_deadline(netlink.exchange(&request, |_| {})).await?;
        Ok(Self { netlink, expected: 0 })
    }

    pub(crate) async fn next(&mut self) -> io::Result<Reports> {
        let datagram = match self.netlink.receive().await {
            // The next report's number tells how many were lost.
            Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => &[],
            other => other?,
        };
        let mut reports = Reports::default();
        // A batch ends like a dump, but with no status to read.
        let _ = Reply::default().read(datagram, |message| {
            let attributes = message.payload().get(PREAMBLE..).unwrap_or_default();
            if let Some(number) = fixed(attributes, libc::NFULA_SEQ as u16).map(u32::from_be_bytes)
            {
                reports.lost += u64::from(number.wrapping_sub(self.expected));
                self.expected = number.wrapping_add(1);
            }
            reports.frames.extend(read(attributes));
        });
        Ok(reports)
    }
}

fn read(attributes: &[u8]) -> Option<(PortId, Report, Vec<u8>)> {
    let get = |kind: libc::c_int| find(attributes, kind as u16);
    let prefix = str::from_utf8(get(libc::NFULA_PREFIX)?).ok()?;
    let (port, report) = read_prefix(prefix.trim_end_matches('\0'))?;
    Some((port, report, [get(libc::NFULA_HWHEADER)?, get(libc::NFULA_PAYLOAD)?].concat()))
}

/// How many packets each of the rules' rate limits has kept from being reported, since it was made.
pub(crate) async fn excess() -> Result<BTreeMap<(PortId, Event), u64>, Error> {
    let mut sums = BTreeMap::new();
    for listing in Kernel::default().counters().await? {
        for (stream, packets) in read_excess(&listing) {
            *sums.entry(stream).or_default() += packets;
        }
    }
    Ok(sums)
}
