//! Where a message's records are. Their data is skipped and not decoded, so that every type passes
//! through byte for byte.

use std::ops::Range;

use hickory_proto::op::{Header, Metadata, Query, ResponseCode};
use hickory_proto::rr::{Name, RecordType};
use hickory_proto::serialize::binary::{BinDecodable, BinDecoder};

pub(super) struct Outline {
    pub(super) metadata: Metadata,
    queries: Vec<Query>,
    pub(super) records: Vec<Place>,
    /// Where the last record ends.
    pub(super) end: usize,
}

/// One record.
pub(super) struct Place {
    pub(super) section: Section,
    pub(super) kind: RecordType,
    pub(super) bytes: Range<usize>,
    /// Its time to live. The OPT record keeps flags there.
    pub(super) ttl: u32,
    ttl_offset: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Section {
    Answer,
    Authority,
    Additional,
}

impl Outline {
    pub(super) fn of(message: &[u8]) -> Option<Self> {
        let mut decoder = BinDecoder::new(message);
        let Header { metadata, counts } = Header::read(&mut decoder).ok()?;
        let queries = (0..counts.queries).map(|_| Query::read(&mut decoder).ok());
        let (queries, mut records) = (queries.collect::<Option<_>>()?, Vec::new());
        for (section, count) in [
            (Section::Answer, counts.answers),
            (Section::Authority, counts.authorities),
            (Section::Additional, counts.additionals),
        ] {
            for _ in 0..count {
                let start = decoder.index();
                Name::read(&mut decoder).ok()?;
                let kind = RecordType::read(&mut decoder).ok()?;
                let _class = decoder.read_u16().ok()?;
                let (ttl_offset, ttl) = (decoder.index(), decoder.read_u32().ok()?.unverified());
                let length = decoder.read_u16().ok()?.unverified();
                decoder.read_slice(length.into()).ok()?;
                records.push(Place {
                    section,
                    kind,
                    bytes: start..decoder.index(),
                    ttl,
                    ttl_offset,
                });
            }
        }
        Some(Self { metadata, queries, records, end: decoder.index() })
    }

    pub(super) fn section(&self, section: Section) -> impl Iterator<Item = &Place> {
        self.records.iter().filter(move |record| record.section == section)
    }

    pub(super) fn opt(&self) -> Option<&Place> {
        self.section(Section::Additional).find(|record| record.kind == RecordType::OPT)
    }

    /// Whether it says that there is no such name, or no such record (RFC 2308).
    pub(super) fn is_negative(&self) -> bool {
        let is_asked = |record: &Place| {
            self.queries.iter().any(|it| [record.kind, RecordType::ANY].contains(&it.query_type))
        };
        self.metadata.response_code == ResponseCode::NXDomain
            || !self.section(Section::Answer).any(is_asked)
    }

    /// The record that says how long a negative answer holds.
    pub(super) fn soa(&self) -> Option<&Place> {
        self.section(Section::Authority).find(|record| record.kind == RecordType::SOA)
    }

    /// Whether it says that the very name that was asked for does not exist.
    pub(super) fn denies_name(&self) -> bool {
        self.metadata.response_code == ResponseCode::NXDomain
            && self.section(Section::Answer).next().is_none()
    }
}

impl Place {
    /// The message up to this record, which is left with no data.
    pub(super) fn emptied(&self, message: &[u8]) -> Vec<u8> {
        [&message[..self.ttl_offset + 4], &[0, 0]].concat()
    }

    pub(super) fn set_ttl(&self, message: &mut [u8], ttl: u32) {
        message[self.ttl_offset..][..4].copy_from_slice(&ttl.to_be_bytes());
    }
}
