//! Turns the text of an extra option into its bytes.

use std::net::{IpAddr, Ipv4Addr};

use super::Family;
use super::catalogue::Kind;
use crate::features::dhcp::client::{octets, route_octets};
use crate::features::responder::naming;

/// The bytes of a value, unless it is not of its kind.
pub(super) fn encode(kind: Kind, family: Family, text: &str) -> Option<Vec<u8>> {
    let items = split(text)?;
    let whole = items.join(",");
    if whole.is_empty() {
        return Some(Vec::new());
    }
    let domains = || concat(&items, naming::encode);
    match kind {
        Kind::Addresses => addresses(family, &items).map(octets),
        Kind::Text => Some(whole.into()),
        Kind::Texts => concat(&items, |item| with_length(item.as_bytes())),
        Kind::Domains => domains(),
        Kind::Integer(width) => integer(whole.parse().ok()?, width),
        Kind::Seconds => integer(seconds(&whole)?, 4),
        Kind::Routes => routes(&items).or_else(|| hex(&whole)),
        Kind::SipServers => match addresses(family, &items) {
            Some(servers) => Some([vec![1], octets(servers)].concat()),
            None => Some([vec![0], domains()?].concat()),
        },
        Kind::NtpServers => concat(&items, ntp_server),
        Kind::Guess if text.contains('"') => Some(whole.into()),
        Kind::Guess => number(&whole)
            .or_else(|| addresses(family, &items).map(octets))
            .or_else(|| routes(&items))
            .or_else(|| hex(&whole))
            .or_else(|| Some(whole.into())),
    }
}

/// The items between commas. Quotes protect commas and spaces, and allow escapes.
fn split(text: &str) -> Option<Vec<String>> {
    let (mut items, mut item, mut is_quoted) = (Vec::new(), String::new(), false);
    // Spaces count only between other characters of an item.
    let mut spaces = 0;
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        match character {
            _ if character.is_control() => return None,
            ' ' if !is_quoted => spaces += usize::from(!item.is_empty()),
            ',' if !is_quoted => {
                items.push(std::mem::take(&mut item));
                spaces = 0;
            }
            _ => {
                item.extend(std::iter::repeat_n(' ', std::mem::take(&mut spaces)));
                match character {
                    '"' => is_quoted = !is_quoted,
                    '\\' if is_quoted => item.push(unescape(characters.next()?)),
                    _ => item.push(character),
                }
            }
        }
    }
    items.push(item);
    (!is_quoted).then_some(items)
}

fn unescape(character: char) -> char {
    match character {
        'n' => '\n',
        'r' => '\r',
        't' => '\t',
        other => other,
    }
}

fn concat(items: &[String], encode: impl Fn(&str) -> Option<Vec<u8>>) -> Option<Vec<u8>> {
    Some(items.iter().map(|item| encode(item)).collect::<Option<Vec<_>>>()?.concat())
}

fn address(family: Family, text: &str) -> Option<IpAddr> {
    let address: IpAddr = text.trim_matches(['[', ']']).parse().ok()?;
    (address.is_ipv4() == (family == Family::V4)).then_some(address)
}

fn addresses(family: Family, items: &[String]) -> Option<Vec<IpAddr>> {
    items.iter().map(|item| address(family, item)).collect()
}

/// Destinations and next hops, in turn.
fn routes(items: &[String]) -> Option<Vec<u8>> {
    let route = |pair: &[String]| match pair {
        [destination, hop] => {
            Some(route_octets((destination.parse().ok()?, hop.parse::<Ipv4Addr>().ok()?)))
        }
        _ => None,
    };
    Some(items.chunks(2).map(route).collect::<Option<Vec<_>>>()?.concat())
}

/// A suboption of RFC 5908.
fn ntp_server(text: &str) -> Option<Vec<u8>> {
    let (code, value) = match address(Family::V6, text) {
        Some(address) => (if address.is_multicast() { 2 } else { 1 }, octets([address])),
        None => (3, naming::encode(text)?),
    };
    Some([vec![0, code], with_length(&value)?].concat())
}

fn with_length(bytes: &[u8]) -> Option<Vec<u8>> {
    Some([&u16::try_from(bytes.len()).ok()?.to_be_bytes(), bytes].concat())
}

/// Bytes such as `01:a:ff`.
fn hex(text: &str) -> Option<Vec<u8>> {
    let byte = |digits: &str| {
        let is_plain = digits.len() <= 2 && !digits.starts_with('+');
        u8::from_str_radix(digits, 16).ok().filter(|_| is_plain)
    };
    text.contains(':').then(|| text.split(':').map(byte).collect())?
}

/// A number in as few bytes as hold it, or in the one, two or four that `b`, `s` or `i` asks for.
fn number(text: &str) -> Option<Vec<u8>> {
    let widths = [('b', 1), ('s', 2), ('i', 4)];
    match widths.iter().find_map(|&(suffix, width)| Some((text.strip_suffix(suffix)?, width))) {
        Some((digits, width)) => integer(digits.parse().ok()?, width),
        None => {
            let value: u32 = text.parse().ok()?;
            widths.iter().find_map(|&(_, width)| integer(value.into(), width))
        }
    }
}

fn integer(value: i64, width: usize) -> Option<Vec<u8>> {
    let limit = 1i64 << (8 * width);
    (-limit / 2..limit).contains(&value).then(|| value.to_be_bytes()[8 - width..].into())
}

fn seconds(text: &str) -> Option<i64> {
    let units = [('s', 1), ('m', 60), ('h', 3600), ('d', 86_400), ('w', 604_800)];
    let unit = units.iter().find_map(|&(suffix, unit)| Some((text.strip_suffix(suffix)?, unit)));
    let (count, unit) = unit.unwrap_or((text, 1));
    Some(i64::from(count.parse::<u32>().ok()?) * unit)
}
