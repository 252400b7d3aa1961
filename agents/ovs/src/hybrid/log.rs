//! The kernel's reports and counts of netfilter's verdicts.
//!
//! The numbers are those of linux/netfilter/nfnetlink_log.h.

use std::io;

use agent_pipeline::firewall::Direction;
use agent_pipeline::firewall::iptables::Device;
use agent_pipeline::firewall::iptables::log::{Counts, read_prefix};
use agent_pipeline::firewall::log::{Event, Reason, Report};
use net_support::netlink::Reply;
use nix::libc;
use nix::net::if_::if_indextoname;

use super::chains::{DROPPED, UNLOGGED};
use super::kernel::{Kernel, within_deadline};
use super::netlink::{Netlink, PREAMBLE, attribute, find, fixed, for_resource, message};
use super::{Error, nftables};

const SUBSYSTEM: u16 = (libc::NFNL_SUBSYS_ULOG as u16) << 8;
const BACKLOG: usize = 2 << 20;
/// How long the kernel gathers reports into one datagram, in hundredths of a second.
const BATCH_TIME: u32 = 2;
/// The attribute that holds a bridged frame's tag: its type, and then its control information.
const NFULA_VLAN: libc::c_int = 20;

/// The socket that has one of the agent's NFLOG groups.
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
    pub(crate) frames: Vec<(Device, Report, Vec<u8>)>,
    /// How many before them were lost.
    pub(crate) lost: u64,
}

impl Listener {
    /// Asks for the first `length` bytes of each IP packet. It fails if another socket has the group.
    pub(crate) async fn open(group: u16, length: u32) -> io::Result<Self> {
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
        let request = for_resource(message(kind, libc::NLM_F_ACK, 0, &settings.concat()), group);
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

fn read(attributes: &[u8]) -> Option<(Device, Report, Vec<u8>)> {
    let get = |kind: libc::c_int| find(attributes, kind as u16);
    let prefix = str::from_utf8(get(libc::NFULA_PREFIX)?).ok()?.trim_end_matches('\0');
    let (device, report) = if prefix == Reason::EtherType.name() {
        let index = fixed(attributes, libc::NFULA_IFINDEX_PHYSINDEV as u16)?;
        let link = if_indextoname(u32::from_be_bytes(index)).ok()?;
        let (device, direction) = side(link.to_str().ok()?)?;
        (device, Report { event: Event::Drop, direction, reason: Some(Reason::EtherType) })
    } else {
        read_prefix(prefix)?
    };
    let (addresses, kind) = get(libc::NFULA_HWHEADER)?.split_at_checked(12)?;
    let tag = get(NFULA_VLAN).and_then(|tag| Some([find(tag, 1)?, find(tag, 2)?].concat()));
    let frame = [addresses, &tag.unwrap_or_default(), kind, get(libc::NFULA_PAYLOAD)?].concat();
    Some((device, report, frame))
}

/// The port and the direction of the frames that come in on a link of a VIF's bridge.
fn side(link: &str) -> Option<(Device, Direction)> {
    let direction = if link.starts_with("tap") { Direction::Egress } else { Direction::Ingress };
    Some((Device::of_link(link)?, direction))
}

/// What the rules of iptables and of nftables have counted.
pub(crate) async fn counts() -> Result<Counts, Error> {
    let mut counts = Counts::default();
    Kernel::default().counters().await?.iter().for_each(|listing| counts.add(listing));
    let read = async |set| {
        let links = within_deadline(nftables::link_counters(set)).await.map_err(Error::Counters)?;
        Ok(links.into_iter().filter_map(|(link, packets)| Some((side(&link)?, packets))))
    };
    for ((device, direction), packets) in read(DROPPED).await? {
        counts.drops.insert((device, (direction, Reason::EtherType)), packets);
    }
    for ((device, _), packets) in read(UNLOGGED).await? {
        *counts.unlogged.entry((device, Event::Drop)).or_default() += packets;
    }
    Ok(counts)
}
