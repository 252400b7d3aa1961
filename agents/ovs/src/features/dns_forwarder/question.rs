//! A guest's query, and the messages that are made from it.

use hickory_proto::op::{
    Edns, Header, Message, MessageType, Metadata, OpCode, Query, ResponseCode,
};
use hickory_proto::rr::rdata::SOA;
use hickory_proto::rr::{DNSClass, Name, RData, Record, RecordType};
use hickory_proto::serialize::binary::{BinDecodable, BinDecoder, BinEncodable};

use super::outline::{Outline, Section};

/// The longest answer over UDP. It fits the least MTU of IPv6, so that none is ever fragmented.
pub(super) const LONGEST_DATAGRAM: u16 = 1232;
/// The time to live of the records of ports. An address can pass to another port at any time.
const PORT_TTL: u32 = 0;

/// A standard query with one question.
#[derive(Debug, Clone)]
pub(super) struct Question {
    metadata: Metadata,
    pub(super) query: Query,
    edns: Option<Edns>,
}

impl Question {
    /// Reads a query. One that is not served gives the error to answer with, and what is no query
    /// at all gives none.
    pub(super) fn parse(bytes: &[u8]) -> Result<Self, Option<Vec<u8>>> {
        let Header { metadata, counts } = Header::from_bytes(bytes).map_err(|_| None)?;
        if metadata.message_type != MessageType::Query {
            return Err(None);
        }
        // An error without an OPT record would say that EDNS is not understood (RFC 6891).
        let outline = Outline::of(bytes);
        let opt = outline.as_ref().and_then(Outline::opt);
        let has_edns = opt.is_some();
        let bare_error = |code| {
            let mut message = Message::error_msg(metadata.id, metadata.op_code, code);
            message.metadata.recursion_desired = metadata.recursion_desired;
            message.edns = has_edns.then(|| own_edns(false));
            message.to_vec().ok()
        };
        if metadata.op_code != OpCode::Query {
            return Err(bare_error(ResponseCode::NotImp));
        }
        let is_plain = (counts.queries, counts.answers, counts.authorities) == (1, 0, 0)
            && counts.additionals == u16::from(has_edns);
        // No option is used, and one that is not understood must be ignored (RFC 6891).
        let plain = is_plain.then(|| opt.map_or_else(|| bytes.to_vec(), |opt| opt.emptied(bytes)));
        let message = plain.and_then(|bytes| Message::from_vec(&bytes).ok());
        let parts = message.and_then(|mut message| Some((message.queries.pop()?, message.edns)));
        let (query, edns) = parts.ok_or_else(|| bare_error(ResponseCode::FormErr))?;

        let question = Self { metadata, query, edns };
        // A resolver may trust the host with its zones or its version, but not every tenant.
        let is_privileged = question.query.query_class != DNSClass::IN
            || matches!(question.query.query_type, RecordType::AXFR | RecordType::IXFR);
        match question.edns.as_ref().map_or(0, Edns::version) {
            0 if is_privileged => Err(question.error(ResponseCode::Refused)),
            0 => Ok(question),
            _ => Err(question.error(ResponseCode::BADVERS)),
        }
    }

    /// The query for a resolver, with id 0. It has none of the guest's EDNS options, by which one
    /// could pose as another client or taint the resolver's cache for others.
    pub(super) fn for_resolver(&self) -> Option<Vec<u8>> {
        let mut message = self.message(Metadata::new(0, MessageType::Query, OpCode::Query));
        message.metadata.recursion_desired = self.metadata.recursion_desired;
        message.metadata.authentic_data = self.metadata.authentic_data;
        message.metadata.checking_disabled = self.metadata.checking_disabled;
        message.to_vec().ok()
    }

    /// The header of a resolver's message, if that answers this question under this id.
    pub(super) fn check_answer(&self, bytes: &[u8], id: u16) -> Option<Metadata> {
        let mut decoder = BinDecoder::new(bytes);
        let Header { metadata, counts } = Header::read(&mut decoder).ok()?;
        let is_answer = (metadata.id, metadata.message_type, counts.queries)
            == (id, MessageType::Response, 1)
            && Query::read(&mut decoder).is_ok_and(|query| query == self.query);
        is_answer.then_some(metadata)
    }

    /// A resolver's answer as the agent is to pass it on, unless it is malformed or has an error
    /// that only EDNS can express.
    pub(super) fn adopt(&self, mut answer: Vec<u8>) -> Option<Vec<u8>> {
        let outline = Outline::of(&answer)?;
        let opt = outline.opt();
        if opt.is_some_and(|opt| opt.ttl >> 24 != 0) {
            return None;
        }
        // A denial holds no longer than the last field of its SOA record says (RFC 2308).
        if let Some(soa) = outline.soa().filter(|_| outline.is_negative()) {
            let minimum = u32::from_be_bytes(*answer[soa.bytes.clone()].last_chunk()?);
            soa.set_ttl(&mut answer, soa.ttl.min(minimum));
        }

        // An OPT record is for one hop (RFC 6891). What follows it is optional, and cannot be
        // moved, because names point to each other.
        let end = opt.map_or(outline.end, |opt| opt.bytes.start);
        let kept = outline.section(Section::Additional).filter(|it| it.bytes.end <= end).count();
        answer.truncate(end);
        // This is how a resolver that lacks EDNS has the guest ask again without it.
        let lacks_edns = opt.is_none() && outline.metadata.response_code == ResponseCode::FormErr;
        let edns = self.edns().filter(|_| !lacks_edns);
        if let Some(edns) = &edns {
            answer.extend(edns.to_bytes().ok()?);
        }

        let mut header = Header::from_bytes(&answer).ok()?;
        header.counts.additionals = u16::try_from(kept + usize::from(edns.is_some())).ok()?;
        (header.metadata.authoritative, header.metadata.recursion_available) = (false, true);
        let header = header.to_bytes().ok()?;
        answer[..header.len()].copy_from_slice(&header);
        u16::try_from(answer.len()).is_ok().then_some(answer)
    }

    /// An answer of the agent's own. One without records has the SOA record that RFC 2308 requires.
    pub(super) fn answer(&self, records: Vec<RData>) -> Option<Vec<u8>> {
        let mut message = self.response();
        message.metadata.authoritative = true;
        let record = |data| Record::from_rdata(self.query.name.clone(), PORT_TTL, data);
        if records.is_empty() {
            let soa = SOA::new(Name::root(), Name::root(), 0, 0, 0, 0, PORT_TTL);
            message.add_authority(record(RData::SOA(soa)));
        }
        message.add_answers(records.into_iter().map(record));
        message.to_vec().ok()
    }

    pub(super) fn error(&self, code: ResponseCode) -> Option<Vec<u8>> {
        let mut message = self.response();
        message.metadata.response_code = code;
        message.to_vec().ok()
    }

    /// Gives an answer the guest's id.
    pub(super) fn address(&self, answer: &mut [u8]) {
        set_id(answer, self.metadata.id);
    }

    /// Whether an answer fits what the guest takes over UDP, and the `room` in one frame.
    pub(super) fn fits(&self, answer: &[u8], room: usize) -> bool {
        const WITHOUT_EDNS: u16 = 512;
        let offered = self.edns.as_ref().map_or(WITHOUT_EDNS, Edns::max_payload);
        answer.len() <= room.min(offered.clamp(WITHOUT_EDNS, LONGEST_DATAGRAM).into())
    }

    /// The answer that has no records, and tells the guest to ask again over TCP.
    pub(super) fn truncated(&self) -> Option<Vec<u8>> {
        self.response().truncate().to_vec().ok()
    }

    fn response(&self) -> Message {
        let mut message = self.message(Metadata::response_from_request(&self.metadata));
        message.metadata.recursion_available = true;
        message
    }

    fn message(&self, metadata: Metadata) -> Message {
        let mut message = Message::new(metadata.id, metadata.message_type, metadata.op_code);
        message.metadata = metadata;
        message.add_query(self.query.clone());
        message.edns = self.edns();
        message
    }

    fn edns(&self) -> Option<Edns> {
        self.edns.as_ref().map(|theirs| own_edns(theirs.flags().dnssec_ok))
    }
}

fn own_edns(dnssec_ok: bool) -> Edns {
    let mut edns = Edns::new();
    edns.set_max_payload(LONGEST_DATAGRAM).set_dnssec_ok(dnssec_ok);
    edns
}

pub(super) fn set_id(message: &mut [u8], id: u16) {
    if let Some(field) = message.first_chunk_mut() {
        *field = id.to_be_bytes();
    }
}

/// A message as TCP carries it, after its length.
pub(super) fn framed(message: &[u8]) -> Vec<u8> {
    [&(message.len() as u16).to_be_bytes(), message].concat()
}
