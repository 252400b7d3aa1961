//! Where a DHCPv4 message keeps its options (RFC 2131, section 4.1, and RFC 3396).

use std::collections::BTreeMap;
use std::ops::Range;

use dhcproto::v4::{Message, OptionCode as Code, UnknownOption};
use dhcproto::{Decodable, Decoder, Encodable};

/// The length of the fixed fields, with the magic cookie.
pub(super) const HEADER: usize = 240;
/// The fields that options can spill into.
pub(super) const FILE: Range<usize> = 108..236;
pub(super) const SNAME: Range<usize> = 44..108;
/// The most that one instance of an option holds.
pub(super) const LONGEST_PART: usize = 255;
/// BOOTP's length, below which some clients drop a message.
const SHORTEST_MESSAGE: usize = 300;
/// The length of the option that announces a spill, and its bits.
const OVERLOAD: usize = 3;
const IN_FILE: u8 = 1;
const IN_SNAME: u8 = 2;

/// A message's options, each with its instances joined.
///
/// They are kept as bytes. The library's typed ones end, without a word, at the first value that it
/// dislikes, such as a host name that is not UTF-8.
pub(super) fn read(message: &[u8]) -> Option<BTreeMap<u8, Vec<u8>>> {
    let mut options = BTreeMap::new();
    read_area(message.get(HEADER..)?, &mut options)?;
    let overload = options.get(&Code::OptionOverload.into()).and_then(|it| it.first().copied());
    for (bit, field) in [(IN_FILE, FILE), (IN_SNAME, SNAME)] {
        if overload.is_some_and(|bits| bits & bit != 0) {
            read_area(&message[field], &mut options)?;
        }
    }
    Some(options)
}

fn read_area(bytes: &[u8], options: &mut BTreeMap<u8, Vec<u8>>) -> Option<()> {
    let mut decoder = Decoder::new(bytes);
    loop {
        match decoder.peek_u8().map_or(Code::End, Code::from) {
            Code::End => return Some(()),
            Code::Pad => drop(decoder.read_u8()),
            _ => {
                let (code, part) = UnknownOption::decode(&mut decoder).ok()?.into_parts();
                options.entry(code.into()).or_default().extend(part);
            }
        }
    }
}

/// A message that is being filled. Options get room in the order in which they are added.
pub(super) struct Layout {
    header: Message,
    /// The options field, `file` and `sname`.
    areas: [Area; 3],
}

struct Area {
    free: usize,
    options: Vec<(Code, Vec<u8>)>,
}

impl Layout {
    /// A message of at most `room` bytes.
    pub(super) fn new(header: Message, room: usize) -> Self {
        let if_free = |field: Option<&[u8]>, length| if field.is_none() { length } else { 0 };
        let lengths = [
            room - HEADER - OVERLOAD,
            if_free(header.fname(), FILE.len()),
            if_free(header.sname(), SNAME.len()),
        ];
        // Each area keeps a byte for its end mark.
        let area = |length: usize| Area { free: length.saturating_sub(1), options: Vec::new() };
        Self { header, areas: lengths.map(area) }
    }

    /// Adds an option, in several instances if it is long. Returns whether there was room for it.
    pub(super) fn add(&mut self, code: Code, value: &[u8]) -> bool {
        let instance = |part: &[u8]| [&[code.into(), part.len() as u8], part].concat();
        let bytes = Vec::from_iter(value.chunks(LONGEST_PART).flat_map(instance));
        let Some(area) = self.areas.iter_mut().find(|area| bytes.len() <= area.free) else {
            return false;
        };
        area.free -= bytes.len();
        area.options.push((code, bytes));
        true
    }

    /// The message, with its options in the order that the client has `asked` for (RFC 2132).
    pub(super) fn finish(mut self, asked: &[u8]) -> Option<Vec<u8>> {
        let place =
            |code: Code| asked.iter().position(|&it| it == u8::from(code)).unwrap_or(usize::MAX);
        let rank = |code| match code {
            Code::MessageType | Code::ServerIdentifier => None,
            // The mask must come before the router in any case.
            Code::SubnetMask => Some(place(code).min(place(Code::Router))),
            _ => Some(place(code)),
        };
        let [mut main, file, sname] = self.areas.map(|mut area| {
            area.options.sort_by_key(|&(code, _)| rank(code));
            Vec::from_iter(area.options.into_iter().flat_map(|(_, bytes)| bytes))
        });

        let (end, mut overload) = (u8::from(Code::End), 0);
        if !file.is_empty() {
            self.header.set_fname(&[file, vec![end]].concat());
            overload |= IN_FILE;
        }
        if !sname.is_empty() {
            self.header.set_sname(&[sname, vec![end]].concat());
            overload |= IN_SNAME;
        }
        if overload != 0 {
            main.extend([Code::OptionOverload.into(), 1, overload]);
        }
        let mut message = [self.header.to_vec().ok()?, main, vec![end]].concat();
        message.resize(message.len().max(SHORTEST_MESSAGE), 0);
        Some(message)
    }
}
