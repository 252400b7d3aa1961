//! The resolvers' recent answers to one port.
//!
//! Each port has its own, so that no guest can empty another's, or tell by it what another asked.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use hickory_proto::op::{Metadata, ResponseCode};
use hickory_proto::rr::RecordType;

use super::outline::{Outline, Place};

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
        for record in lasting_records(&entry.answer)? {
            record.set_ttl(&mut answer, record.ttl.saturating_sub(age));
        }
        Some(answer)
    }

    /// Keeps an answer for as long as all of its records live.
    pub(super) fn put(&mut self, query: Vec<u8>, answer: &[u8], now: Instant) {
        let ttl = lasting_records(answer).iter().flatten().map(|it| it.ttl).min().unwrap_or(0);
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

/// The records that have a time to live, if the answer may be kept.
fn lasting_records(answer: &[u8]) -> Option<Vec<Place>> {
    let outline = Outline::of(answer)?;
    let Metadata { response_code, truncation, .. } = outline.metadata;
    let is_final = matches!(response_code, ResponseCode::NoError | ResponseCode::NXDomain);
    // Without an SOA record, nothing says how long a denial holds (RFC 2308).
    if !is_final || truncation || outline.is_negative() && outline.soa().is_none() {
        return None;
    }
    Some(outline.records.into_iter().filter(|record| record.kind != RecordType::OPT).collect())
}
