//! As much of nftables as the agent uses, over netlink. Hosts need no `nft` program for it.
//!
//! An attribute's number is its place in the kernel's list for that object, in
//! linux/netfilter/nf_tables.h. Every expression works on one register.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use agent_pipeline::firewall::iptables::Allowance;
use agent_pipeline::firewall::log::RateLimit;
use nix::libc::{self, c_int};

use super::netlink::{Netlink, PREAMBLE, attribute, find, find_all, fixed, for_resource, message};

const TABLE: &str = "neutron-ovs-agent";
const SUBSYSTEM: u16 = libc::NFNL_SUBSYS_NFTABLES as u16;
const MSG_NEWOBJ: c_int = 18;
const MSG_DELOBJ: c_int = 20;
const MSG_GETOBJ_RESET: c_int = 21;
const OBJECT_COUNTER: c_int = 1;
const REGISTER: c_int = libc::NFT_REG_1;
/// How `nft` knows to print a set's keys as the names of links.
const TYPE_IFNAME: c_int = 41;
/// An attribute holds less than 64 KiB.
const ELEMENTS_PER_MESSAGE: usize = 256;

fn number(kind: u16, value: c_int) -> Vec<u8> {
    attribute(kind, &value.to_be_bytes())
}

fn wide(kind: u16, value: u64) -> Vec<u8> {
    attribute(kind, &value.to_be_bytes())
}

fn text(kind: u16, value: &str) -> Vec<u8> {
    attribute(kind, &[value.as_bytes(), &[0]].concat())
}

fn nested(kind: u16, parts: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | libc::NLA_F_NESTED as u16, &parts.concat())
}

fn data(kind: u16, value: &[u8]) -> Vec<u8> {
    nested(kind, &[attribute(1, value)])
}

fn link_name(name: &str) -> Vec<u8> {
    let mut bytes = name.as_bytes().to_vec();
    bytes.resize(libc::IFNAMSIZ, 0);
    bytes
}

fn request(kind: c_int, flags: c_int, family: c_int, attributes: &[u8]) -> Vec<u8> {
    message(SUBSYSTEM << 8 | kind as u16, flags, family as u8, attributes)
}

/// One condition or action of a rule.
#[derive(Clone)]
pub(super) struct Statement(Vec<u8>);

/// A statement that has state: its name, its settings, and whether using it renews its lease.
pub(super) struct Stateful(&'static str, Vec<Vec<u8>>, c_int);

impl Statement {
    fn new(name: &str, attributes: &[Vec<u8>]) -> Self {
        Self(nested(1, &[text(1, name), nested(2, attributes)]))
    }

    fn then(self, next: Self) -> Self {
        Self([self.0, next.0].concat())
    }

    /// Loads a property of the packet, by its `NFT_META_*` key.
    pub(super) fn meta(key: c_int) -> Self {
        Self::new("meta", &[number(1, REGISTER), number(2, key)])
    }

    /// Loads two bytes of one of the packet's `NFT_PAYLOAD_*` headers.
    pub(super) fn payload(header: c_int, offset: c_int) -> Self {
        Self::new(
            "payload",
            &[number(1, REGISTER), number(2, header), number(3, offset), number(4, 2)],
        )
    }

    /// Writes two bytes back as they are, which gives a packet headers of its own.
    pub(super) fn unshare() -> Self {
        let header = libc::NFT_PAYLOAD_NETWORK_HEADER;
        let store = [number(5, REGISTER), number(2, header), number(3, 0), number(4, 2)];
        Self::payload(header, 0).then(Self::new("payload", &store))
    }

    /// Loads the status bits of the packet's connection. Without one, the rule does not match.
    pub(super) fn status() -> Self {
        Self::new("ct", &[number(1, REGISTER), number(2, libc::NFT_CT_STATUS)])
    }

    pub(super) fn has_ipv6_header(kind: u8) -> Self {
        let (offset, length, is_present) = (number(3, 0), number(4, 1), number(5, 1));
        let attributes = [number(1, REGISTER), attribute(2, &[kind]), offset, length, is_present];
        Self::new("exthdr", &attributes).equals(&[1])
    }

    pub(super) fn masked(self, mask: &[u8]) -> Self {
        let (length, xor) = (number(3, mask.len() as c_int), data(5, &vec![0; mask.len()]));
        let attributes = [number(1, REGISTER), number(2, REGISTER), length, data(4, mask), xor];
        self.then(Self::new("bitwise", &attributes))
    }

    fn compared(self, operator: c_int, value: &[u8]) -> Self {
        self.then(Self::new("cmp", &[number(1, REGISTER), number(2, operator), data(3, value)]))
    }

    pub(super) fn equals(self, value: &[u8]) -> Self {
        self.compared(libc::NFT_CMP_EQ, value)
    }

    pub(super) fn differs_from(self, value: &[u8]) -> Self {
        self.compared(libc::NFT_CMP_NEQ, value)
    }

    pub(super) fn names(self, name: &str) -> Self {
        self.equals(&link_name(name))
    }

    pub(super) fn among(self, set: &str) -> Self {
        self.then(Self::new("lookup", &[text(1, set), number(2, REGISTER)]))
    }

    pub(super) fn not_among(self, set: &str) -> Self {
        let inverted = number(5, libc::NFT_LOOKUP_F_INV);
        self.then(Self::new("lookup", &[text(1, set), number(2, REGISTER), inverted]))
    }

    /// Adds the loaded link to a set of [links](Batch::links).
    pub(super) fn add_to(self, set: &str) -> Self {
        let operation = number(3, libc::NFT_DYNSET_OP_ADD);
        self.then(Self::new("dynset", &[text(1, set), operation, number(4, REGISTER)]))
    }

    /// Writes what is loaded to a property of the packet.
    pub(super) fn store_in(self, key: c_int) -> Self {
        self.then(Self::new("meta", &[number(2, key), number(3, REGISTER)]))
    }

    /// Matches while a bucket lasts. It starts full, and neither number may be 0.
    pub(super) fn bucket(Allowance { burst, per_minute }: Allowance) -> Self {
        let burst = number(3, burst.try_into().unwrap_or(c_int::MAX));
        Self::new("limit", &[wide(1, per_minute), wide(2, 60), burst])
    }

    /// Matches `burst` packets at once, and `rate` a second.
    pub(super) fn limit(RateLimit { rate, burst }: RateLimit) -> Stateful {
        let burst = number(3, burst.try_into().unwrap_or(c_int::MAX));
        Stateful("limit", vec![wide(1, rate.into()), wide(2, 1), burst], libc::NFT_DYNSET_OP_ADD)
    }

    pub(super) fn counter() -> Stateful {
        Stateful("counter", Vec::new(), libc::NFT_DYNSET_OP_UPDATE)
    }

    /// Runs the loaded link's own copy of `each`, which a [register](Batch::register) keeps.
    pub(super) fn per_link(self, set: &str, Stateful(name, settings, operation): Stateful) -> Self {
        let each = nested(7, &[text(1, name), nested(2, &settings)]);
        self.then(Self::new(
            "dynset",
            &[text(1, set), number(3, operation), number(4, REGISTER), each],
        ))
    }

    pub(super) fn log(group: u16, prefix: &str) -> Self {
        Self::new("log", &[attribute(1, &group.to_be_bytes()), text(2, prefix)])
    }

    pub(super) fn count(counter: &str) -> Self {
        Self::new("objref", &[number(1, OBJECT_COUNTER), text(2, counter)])
    }

    pub(super) fn set_zone(zone: u16) -> Self {
        let load = Self::new("immediate", &[number(1, REGISTER), data(2, &zone.to_ne_bytes())]);
        load.then(Self::new("ct", &[number(2, libc::NFT_CT_ZONE), number(4, REGISTER)]))
    }

    pub(super) fn notrack() -> Self {
        Self::new("notrack", &[])
    }

    fn verdict(parts: &[Vec<u8>]) -> Self {
        Self::new("immediate", &[number(1, libc::NFT_REG_VERDICT), nested(2, &[nested(2, parts)])])
    }

    pub(super) fn accept() -> Self {
        Self::verdict(&[number(1, libc::NF_ACCEPT)])
    }

    pub(super) fn drop() -> Self {
        Self::verdict(&[number(1, libc::NF_DROP)])
    }

    pub(super) fn jump(chain: &str) -> Self {
        Self::verdict(&[number(1, libc::NFT_JUMP), text(2, chain)])
    }

    pub(super) fn goto(chain: &str) -> Self {
        Self::verdict(&[number(1, libc::NFT_GOTO), text(2, chain)])
    }
}

/// Changes to the agent's tables, which take effect all at once.
#[derive(Default)]
pub(super) struct Batch {
    family: c_int,
    messages: Vec<(c_int, c_int, Vec<u8>)>,
}

impl Batch {
    fn push(&mut self, kind: c_int, attributes: &[Vec<u8>]) {
        self.messages.push((kind, self.family, [text(1, TABLE), attributes.concat()].concat()));
    }

    /// Turns to the table of an `NFPROTO_*` family, and leaves it with no rules.
    pub(super) fn table(&mut self, family: c_int) {
        self.family = family;
        self.push(libc::NFT_MSG_NEWTABLE, &[]);
        self.push(libc::NFT_MSG_DELRULE, &[]);
    }

    pub(super) fn delete_table(&mut self, family: c_int) {
        self.family = family;
        self.push(libc::NFT_MSG_NEWTABLE, &[]);
        self.push(libc::NFT_MSG_DELTABLE, &[]);
    }

    pub(super) fn chain(&mut self, name: &str) {
        self.push(libc::NFT_MSG_NEWCHAIN, &[text(3, name)]);
    }

    pub(super) fn delete_chain(&mut self, name: &str) {
        self.chain(name);
        self.push(libc::NFT_MSG_DELCHAIN, &[text(3, name)]);
    }

    pub(super) fn hook(&mut self, name: &str, hook: c_int, priority: c_int) {
        let hook = nested(4, &[number(1, hook), number(2, priority)]);
        let policy = number(5, libc::NF_ACCEPT);
        self.push(libc::NFT_MSG_NEWCHAIN, &[text(3, name), hook, policy, text(7, "filter")]);
    }

    pub(super) fn rule(&mut self, chain: &str, statements: impl IntoIterator<Item = Statement>) {
        let list: Vec<_> = statements.into_iter().map(|statement| statement.0).collect();
        self.push(libc::NFT_MSG_NEWRULE, &[text(2, chain), nested(4, &list)]);
    }

    /// Makes a set hold exactly these links, each until any `lease` runs out.
    pub(super) fn links(&mut self, set: &str, names: &[String], lease: Option<Duration>) {
        self.link_set(set, number(3, libc::NFT_SET_TIMEOUT));
        self.push(libc::NFT_MSG_DELSETELEM, &[text(2, set)]);
        let element = |name: &String| {
            let timeout = lease.map(|lease| wide(4, lease.as_millis() as u64));
            nested(1, &[data(1, &link_name(name)), timeout.unwrap_or_default()])
        };
        for names in names.chunks(ELEMENTS_PER_MESSAGE) {
            let elements: Vec<_> = names.iter().map(element).collect();
            self.push(libc::NFT_MSG_NEWSETELEM, &[text(2, set), nested(3, &elements)]);
        }
    }

    /// Makes a set that rules add links to, each for a `lease`. One that exists keeps its links.
    pub(super) fn register(&mut self, set: &str, lease: Duration) {
        let flags = number(3, libc::NFT_SET_TIMEOUT | libc::NFT_SET_EVAL);
        self.link_set(set, [flags, wide(11, lease.as_millis() as u64)].concat());
    }

    fn link_set(&mut self, set: &str, settings: Vec<u8>) {
        let id = number(10, self.messages.len() as c_int);
        let key = [number(4, TYPE_IFNAME), number(5, libc::IFNAMSIZ as c_int)].concat();
        // This is the note by which `nft` knows that the keys are in the host's byte order.
        let order = attribute(13, &[&[0, 4][..], &1u32.to_ne_bytes()].concat());
        self.push(libc::NFT_MSG_NEWSET, &[text(2, set), settings, key, id, order]);
    }

    pub(super) fn counter(&mut self, name: &str) {
        self.push(MSG_NEWOBJ, &[text(2, name), number(3, OBJECT_COUNTER), nested(4, &[])]);
    }

    pub(super) fn delete_counter(&mut self, name: &str) {
        self.push(MSG_DELOBJ, &[text(2, name), number(3, OBJECT_COUNTER)]);
    }

    /// After an error, more answers may follow on the socket.
    pub(super) async fn commit(self, netlink: &mut Netlink) -> io::Result<()> {
        let edge = |kind: c_int| for_resource(message(kind as u16, 0, 0, &[]), SUBSYSTEM);
        let mut bytes = edge(libc::NFNL_MSG_BATCH_BEGIN);
        for (index, (kind, family, attributes)) in self.messages.iter().enumerate() {
            // Every error is reported, so only the last message needs an acknowledgement.
            let ack = if index + 1 == self.messages.len() { libc::NLM_F_ACK } else { 0 };
            let create = match *kind {
                libc::NFT_MSG_NEWRULE => libc::NLM_F_CREATE | libc::NLM_F_APPEND,
                libc::NFT_MSG_NEWTABLE
                | libc::NFT_MSG_NEWCHAIN
                | libc::NFT_MSG_NEWSET
                | libc::NFT_MSG_NEWSETELEM
                | MSG_NEWOBJ => libc::NLM_F_CREATE,
                _ => 0,
            };
            bytes.extend(request(*kind, create | ack, *family, attributes));
        }
        bytes.extend(edge(libc::NFNL_MSG_BATCH_END));
        netlink.exchange(&bytes, |_| {}).await
    }
}

/// The packets that each counter of the `inet` table has seen since the last call.
pub(super) async fn take_counters(netlink: &mut Netlink) -> io::Result<BTreeMap<String, u64>> {
    let filter = [text(1, TABLE), number(3, OBJECT_COUNTER)].concat();
    let dump = request(MSG_GETOBJ_RESET, libc::NLM_F_DUMP, libc::NFPROTO_INET, &filter);
    let read = |body: &[u8]| {
        let attributes = body.get(PREAMBLE..)?;
        let name = str::from_utf8(find(attributes, 2)?).ok()?.trim_end_matches('\0');
        Some((name.to_owned(), u64::from_be_bytes(fixed(find(attributes, 4)?, 2)?)))
    };
    let mut counters = BTreeMap::new();
    // An interrupted dump has reset the counters that it reached, so the attempts add up.
    let add = |(): &mut (), body: &[u8]| {
        if let Some((name, packets)) = read(body) {
            *counters.entry(name).or_default() += packets;
        }
    };
    netlink.dump(&dump, add).await?;
    Ok(counters)
}

/// The packets that each link in a register of the `bridge` table has counted, if there is that register.
pub(super) async fn link_counters(set: &str) -> io::Result<BTreeMap<String, u64>> {
    let filter = [text(1, TABLE), text(2, set)].concat();
    let dump = request(libc::NFT_MSG_GETSETELEM, libc::NLM_F_DUMP, libc::NFPROTO_BRIDGE, &filter);
    let read = |element: &[u8]| {
        let name = str::from_utf8(find(find(element, 1)?, 1)?).ok()?.split('\0').next()?;
        Some((name.to_owned(), u64::from_be_bytes(fixed(find(find(element, 7)?, 2)?, 2)?)))
    };
    let add = |links: &mut BTreeMap<_, _>, body: &[u8]| {
        let elements = body.get(PREAMBLE..).and_then(|attributes| find(attributes, 3));
        links.extend(find_all(elements.unwrap_or_default(), 1).filter_map(read));
    };
    match Netlink::open()?.dump(&dump, add).await {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(BTreeMap::new()),
        outcome => outcome,
    }
}

/// A number that goes up by one with each commit to any table, by any program.
pub(super) async fn generation(netlink: &mut Netlink) -> io::Result<u32> {
    let mut found = None;
    let ask = request(libc::NFT_MSG_GETGEN, libc::NLM_F_ACK, 0, &[]);
    netlink.exchange(&ask, |body| found = body.get(PREAMBLE..).and_then(|it| fixed(it, 1))).await?;
    found.map(u32::from_be_bytes).ok_or(io::ErrorKind::InvalidData.into())
}
