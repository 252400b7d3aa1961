//! The kernel's connection tracker, over netlink: count, dump, delete and mark.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;

use agent_pipeline::firewall::{Datagram, Transport};
use nix::libc;

use super::netlink::{Netlink, PREAMBLE, attribute, find, fixed, message};

// From linux/netfilter/nfnetlink_conntrack.h.
const MSG_NEW: u16 = 0x100;
const MSG_GET: u16 = 0x101;
const MSG_DELETE: u16 = 0x102;
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_MARK: u16 = 8;
const CTA_TUPLE_MASTER: u16 = 14;
const CTA_ZONE: u16 = 18;
const CTA_MARK_MASK: u16 = 21;
const CTA_TUPLE_IP: u16 = 1;
const CTA_TUPLE_PROTO: u16 = 2;
const CTA_IP_V4: [u16; 2] = [1, 2];
const CTA_IP_V6: [u16; 2] = [3, 4];
const CTA_PROTO_NUM: u16 = 1;
const CTA_PROTO_PORTS: [u16; 2] = [2, 3];
const CTA_PROTO_ICMP: [u16; 2] = [5, 6];
const CTA_PROTO_ICMPV6: [u16; 2] = [8, 9];

/// One tracked connection.
pub(super) struct Entry {
    pub(super) zone: u16,
    pub(super) mark: u32,
    /// The packet that opened the connection, or opened its master connection.
    pub(super) request: Datagram,
}

/// What to do to an entry.
pub(super) enum Edit {
    Delete,
    /// Writes the bits of `mask` in its mark.
    Mark {
        value: u32,
        mask: u32,
    },
}

/// Shows `decide` every entry in `zones`, and makes the edits that it returns.
pub(super) async fn revise(
    zones: &BTreeSet<u16>,
    mut decide: impl FnMut(&Entry) -> Option<Edit>,
) -> io::Result<()> {
    let mut netlink = Netlink::open()?;
    // Linux 6.8 and later can leave other zones out. Earlier kernels ignore the request.
    let only = zones.first().filter(|_| zones.len() == 1);
    let filter = only.map(|zone| attribute(CTA_ZONE, &zone.to_be_bytes())).unwrap_or_default();
    let dump = message(MSG_GET, libc::NLM_F_DUMP, 0, &filter);
    let collect =
        |edits: &mut Vec<_>, body: &[u8]| edits.extend(consider(body, zones, &mut decide));
    for edit in netlink.dump(&dump, collect).await? {
        match netlink.exchange(&edit, |_| {}).await {
            // The entry has expired since the dump.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            result => result?,
        }
    }
    Ok(())
}

/// How many entries each zone has.
pub(super) async fn count_by_zone() -> io::Result<BTreeMap<u16, u64>> {
    let count = |counts: &mut BTreeMap<_, _>, body: &[u8]| {
        if let Some(zone) = body.get(PREAMBLE..).and_then(|entry| fixed(entry, CTA_ZONE)) {
            *counts.entry(u16::from_be_bytes(zone)).or_default() += 1;
        }
    };
    Netlink::open()?.dump(&message(MSG_GET, libc::NLM_F_DUMP, 0, &[]), count).await
}

/// The message that edits one dumped entry, if it needs one.
fn consider(
    body: &[u8],
    zones: &BTreeSet<u16>,
    decide: &mut impl FnMut(&Entry) -> Option<Edit>,
) -> Option<Vec<u8>> {
    let (family, attributes) = (*body.first()?, body.get(PREAMBLE..)?);
    let zone = u16::from_be_bytes(fixed(attributes, CTA_ZONE)?);
    let tuple = find(attributes, CTA_TUPLE_ORIG).filter(|_| zones.contains(&zone))?;
    let request = datagram(find(attributes, CTA_TUPLE_MASTER).unwrap_or(tuple))?;
    let mark = fixed(attributes, CTA_MARK).map_or(0, u32::from_be_bytes);
    let edit = decide(&Entry { zone, mark, request })?;

    let mut named = attribute(CTA_TUPLE_ORIG | libc::NLA_F_NESTED as u16, tuple);
    named.extend(attribute(CTA_ZONE, &zone.to_be_bytes()));
    let kind = match edit {
        Edit::Delete => MSG_DELETE,
        Edit::Mark { value, mask } => {
            named.extend(attribute(CTA_MARK, &value.to_be_bytes()));
            named.extend(attribute(CTA_MARK_MASK, &mask.to_be_bytes()));
            MSG_NEW
        }
    };
    Some(message(kind, libc::NLM_F_ACK, family, &named))
}

fn datagram(tuple: &[u8]) -> Option<Datagram> {
    let (ip, proto) = (find(tuple, CTA_TUPLE_IP)?, find(tuple, CTA_TUPLE_PROTO)?);
    let v4 = pair::<4>(ip, CTA_IP_V4).map(|both| both.map(IpAddr::from));
    let [src, dst] = v4.or_else(|| pair::<16>(ip, CTA_IP_V6).map(|both| both.map(IpAddr::from)))?;
    let ports = pair(proto, CTA_PROTO_PORTS).map(|both| both.map(u16::from_be_bytes));
    let icmp = pair(proto, CTA_PROTO_ICMP).or_else(|| pair(proto, CTA_PROTO_ICMPV6));
    let transport = match (ports, icmp) {
        (Some([src, dst]), _) => Transport::Ports(src, dst),
        (None, Some([[kind], [code]])) => Transport::Icmp(kind, code),
        (None, None) => Transport::Opaque,
    };
    let [protocol] = fixed(proto, CTA_PROTO_NUM)?;
    Some(Datagram::new(src, dst, protocol, transport))
}

fn pair<const N: usize>(attributes: &[u8], [a, b]: [u16; 2]) -> Option<[[u8; N]; 2]> {
    Some([fixed(attributes, a)?, fixed(attributes, b)?])
}
