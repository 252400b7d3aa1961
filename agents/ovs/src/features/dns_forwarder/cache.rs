//! The resolvers' recent answers to one port.
//!
//! Each port has its own, so that no guest can empty another's, or tell by it what another asked.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use hickory_proto::op::{Header, Query, ResponseCode};
use hickory_proto::rr::{Name, RecordType};
use hickory_proto::serialize::binary::{BinDecodable, BinDecoder};

/// The most bytes of queries and answers that are kept.
const CAPACITY: usize = 8 * 1024;
const LONGEST_STAY: Duration = Duration::from_secs(300);

#[derive(Debug, Default)]
pub(super) struct Cache {
    /// From the oldest to the newest.
    entries: VecDeque<Entry>,
}

#[derive(Debug)]
struct Entry {
    query: Vec<u8>,
    answer: Vec<u8>,
    stored: Instant,
    expires: Instant,
}

impl Cache {
    /// The answer to a query, with each record's time to live reduced by its stay here.
    pub(super) fn get(&self, query: &[u8], now: Instant) -> Option<Vec<u8>> {
        let entry =
            self.entries.iter().find(|entry| entry.query == query && now < entry.expires)?;
        let (mut answer, age) = (entry.answer.clone(), (now - entry.stored).as_secs() as u32);
        for (offset, ttl) in lifetimes(&entry.answer)? {
            answer[offset..][..4].copy_from_slice(&ttl.saturating_sub(age).to_be_bytes());
        }
        Some(answer)
    }

    /// Keeps an answer for as long as all of its records live.
    pub(super) fn put(&mut self, query: Vec<u8>, answer: &[u8], now: Instant) {
        let ttl = lifetimes(answer).into_iter().flatten().map(|(_, ttl)| ttl).min().unwrap_or(0);
        let expires = now + LONGEST_STAY.min(Duration::from_secs(ttl.into()));
        let entry = Entry { query, answer: answer.into(), stored: now, expires };
        if ttl == 0 || entry.size() > CAPACITY {
            return;
        }
        self.entries.retain(|old| now < old.expires && old.query != entry.query);
        self.entries.push_back(entry);
        let mut size: usize = self.entries.iter().map(Entry::size).sum();
        while size > CAPACITY {
            size -= self.entries.pop_front().map_or(size, |oldest| oldest.size());
        }
    }
}

impl Entry {
    fn size(&self) -> usize {
        size_of::<Self>() + self.query.len() + self.answer.len()
    }
}

/// Where each record's time to live is, and its value, if the answer is whole and final.
///
/// Records' data is skipped and not decoded, so that every type passes through byte for byte.
fn lifetimes(answer: &[u8]) -> Option<Vec<(usize, u32)>> {
    let mut decoder = BinDecoder::new(answer);
    let Header { metadata, counts } = Header::read(&mut decoder).ok()?;
    let is_final = matches!(metadata.response_code, ResponseCode::NoError | ResponseCode::NXDomain);
    if !is_final || metadata.truncation || counts.queries != 1 {
        return None;
    }
    Query::read(&mut decoder).ok()?;
    let mut lifetimes = Vec::new();
    for _ in [counts.answers, counts.authorities, counts.additionals].into_iter().flat_map(|n| 0..n)
    {
        Name::read(&mut decoder).ok()?;
        let kind = RecordType::read(&mut decoder).ok()?;
        let _class = decoder.read_u16().ok()?;
        let (offset, ttl) = (decoder.index(), decoder.read_u32().ok()?.unverified());
        let length = decoder.read_u16().ok()?.unverified();
        decoder.read_slice(length.into()).ok()?;
        // The OPT record keeps flags there.
        lifetimes.extend((kind != RecordType::OPT).then_some((offset, ttl)));
    }
    Some(lifetimes)
}
