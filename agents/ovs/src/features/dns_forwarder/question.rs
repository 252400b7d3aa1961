//! A guest's query, and the messages that are made from it.

use hickory_proto::op::{
    Edns, Header, Message, MessageType, Metadata, OpCode, Query, ResponseCode,
};
use hickory_proto::rr::{DNSClass, RData, Record, RecordType};
use hickory_proto::serialize::binary::{BinDecodable, BinDecoder};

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
        let bare_error =
            |code| Message::error_msg(metadata.id, metadata.op_code, code).to_vec().ok();
        if metadata.message_type != MessageType::Query {
            return Err(None);
        } else if metadata.op_code != OpCode::Query {
            return Err(bare_error(ResponseCode::NotImp));
        }
        let is_plain = (counts.queries, counts.answers, counts.authorities) == (1, 0, 0)
            && counts.additionals <= 1;
        let message = is_plain.then(|| Message::from_vec(bytes).ok()).flatten();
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

    /// An answer of the agent's own.
    pub(super) fn answer(&self, records: Vec<RData>) -> Option<Vec<u8>> {
        let mut message = self.response();
        message.metadata.authoritative = true;
        let record = |data| Record::from_rdata(self.query.name.clone(), PORT_TTL, data);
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
        if let Some(theirs) = &self.edns {
            let mut edns = Edns::new();
            edns.set_max_payload(LONGEST_DATAGRAM).set_dnssec_ok(theirs.flags().dnssec_ok);
            message.set_edns(edns);
        }
        message
    }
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
