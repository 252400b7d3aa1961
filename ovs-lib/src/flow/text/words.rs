//! Splitting text into `name=value` items, and reading the values of fields.

use std::net::{Ipv4Addr, Ipv6Addr};

use net_support::MacAddr;

use super::{CT_STATES, FRAGMENTS, MAX_TEXT, Resolver, TCP_FLAGS, TUNNEL_FLAGS};
use crate::flow::field::Style;
use crate::flow::value::ones;
use crate::flow::{Field, OfPort, ParseFlowError, Subfield, Value};

/// `name`, `name=value`, `name:value` or `name(value)`.
#[derive(Clone, Copy)]
pub(crate) struct Item<'a> {
    pub(crate) name: &'a str,
    pub(super) value: &'a str,
}

impl<'a> Item<'a> {
    /// Takes a word apart. The value of `name(a)->b` is `a)->b`.
    pub(super) fn split(word: &'a str) -> Result<Self, ParseFlowError> {
        let (name, rest) = word.split_at(word.find(['=', ':', '(']).unwrap_or(word.len()));
        let value = match rest.strip_prefix('(') {
            Some(inner) => (inner.strip_suffix(')'))
                .or_else(|| inner.contains(")->").then_some(inner))
                .ok_or(ParseFlowError::Unbalanced)?,
            None => rest.get(1..).unwrap_or_default(),
        };
        Ok(Self { name, value: value.trim() })
    }

    /// Reads the value, or says that it is bad.
    pub(crate) fn read<T>(
        self,
        read: impl FnOnce(&'a str) -> Option<T>,
    ) -> Result<T, ParseFlowError> {
        read(self.value).ok_or_else(|| self.bad())
    }

    /// Checks that there is no value, and gives `meaning`.
    pub(crate) fn bare<T>(self, meaning: T) -> Result<T, ParseFlowError> {
        self.read(|value| value.is_empty().then_some(meaning))
    }

    pub(super) fn bad(self) -> ParseFlowError {
        ParseFlowError::bad(self.name, self.value)
    }
}

/// Text that is consumed one item at a time.
pub(super) struct Items<'a>(pub(super) &'a str);

impl<'a> Items<'a> {
    pub(super) fn next(&mut self) -> Result<Option<Item<'a>>, ParseFlowError> {
        self.word()?.map(Item::split).transpose()
    }

    /// The next item's text. Commas and white space end it, except inside parentheses or quotes.
    pub(super) fn word(&mut self) -> Result<Option<&'a str>, ParseFlowError> {
        if self.0.len() > MAX_TEXT {
            return Err(ParseFlowError::TooLong);
        }
        let separates = |c: char| c == ',' || c.is_whitespace();
        let text = self.0.trim_start_matches(separates);
        let mut depth = 0usize;
        let mut end = text.len();
        for (at, c) in unquoted(text) {
            match c {
                '(' => depth += 1,
                ')' => depth = depth.checked_sub(1).ok_or(ParseFlowError::Unbalanced)?,
                _ if depth == 0 && separates(c) => {
                    end = at;
                    break;
                }
                _ => {}
            }
        }
        if depth != 0 {
            return Err(ParseFlowError::Unbalanced);
        }
        let word;
        (word, self.0) = text.split_at(end);
        Ok((!word.is_empty()).then_some(word))
    }
}

/// The items of a list, whole.
#[cfg(feature = "client")]
pub(crate) fn split_list(text: &str) -> Result<Vec<&str>, ParseFlowError> {
    let mut items = Items(text);
    std::iter::from_fn(|| items.word().transpose()).collect()
}

/// A number in C's notation, as `ovs-ofctl` reads it: a leading zero means octal.
pub(crate) fn number<T: TryFrom<u128>>(text: &str) -> Option<T> {
    let (digits, radix) = match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(digits) => (digits, 16),
        None => (text, if text.starts_with('0') { 8 } else { 10 }),
    };
    let number = u128::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with('+'))?;
    number.try_into().ok()
}

/// The characters that are not part of a quoted name, with their places.
fn unquoted(text: &str) -> impl Iterator<Item = (usize, char)> {
    let (mut is_quoted, mut is_escaped) = (false, false);
    text.char_indices().filter(move |&(_, c)| {
        is_quoted ^= c == '"' && !is_escaped;
        is_escaped = is_quoted && c == '\\' && !is_escaped;
        !is_quoted
    })
}

/// Splits at the first `separator` that is not part of a quoted name.
pub(super) fn split_once<'a>(text: &'a str, separator: &str) -> Option<(&'a str, &'a str)> {
    unquoted(text).find_map(|(at, _)| Some((&text[..at], text[at..].strip_prefix(separator)?)))
}

/// What stands between commas, even if that is nothing.
pub(super) fn arguments(mut text: &str) -> Vec<&str> {
    let mut arguments = Vec::new();
    while let Some((first, rest)) = split_once(text, ",") {
        arguments.push(first.trim());
        text = rest;
    }
    arguments.push(text.trim());
    arguments
}

/// A number as big-endian bytes. In hex it may have any length.
pub(super) fn long_number(text: &str) -> Option<Vec<u8>> {
    let Some(digits) = text.strip_prefix("0x") else {
        let number: u128 = number(text)?;
        return Some(number.to_be_bytes()[15 - (number | 1).ilog2() as usize / 8..].into());
    };
    let padding = if digits.len() % 2 == 1 { "0" } else { "" };
    bytes(&format!("{padding}{digits}")).filter(|bytes| !bytes.is_empty())
}

/// Pairs of hex digits, with any dots between the pairs.
pub(super) fn bytes(text: &str) -> Option<Vec<u8>> {
    let pairs = text.split('.').flat_map(|group| group.as_bytes().chunks(2));
    let digit = |byte: u8| char::from(byte).to_digit(16);
    pairs.map(|pair| Some((digit(pair[0])? << 4 | digit(*pair.get(1)?)?) as u8)).collect()
}

/// `field`, `field[]`, `field[bit]` or `field[first..last]`.
pub(super) fn subfield(text: &str) -> Option<Subfield> {
    let (name, range) = text.split_once('[').unwrap_or((text, "]"));
    let field = Field::from_name(name)?;
    let range = range.strip_suffix(']')?;
    if range.is_empty() {
        return Some(field.whole());
    }
    let (first, last) = range.split_once("..").unwrap_or((range, range));
    let (first, last): (u8, u8) = (first.parse().ok()?, last.parse().ok()?);
    Subfield::try_new(field, first.into(), u16::from(last.checked_sub(first)?) + 1)
}

/// A number that fits a run of bits.
pub(super) fn fitting(bits: Subfield, text: &str) -> Option<u128> {
    number(text).filter(|&value| bits.place(value).is_some())
}

/// A whole value of a field.
pub(super) fn constant(field: Field, text: &str, resolver: &Resolver<'_>) -> Option<u128> {
    let value: Value = match field.style() {
        // The number that stands in for an unknown name is too wide, and must stay so.
        Style::Port if field == Field::IN_PORT => return Some(Value::from(resolver.port(text)?).0),
        Style::Port => number(text).or_else(|| resolver.port(text).map(OfPort::get))?.into(),
        // `MacAddr` also reads spellings that would be taken for numbers here.
        Style::Mac if text.contains(':') => text.parse::<MacAddr>().ok()?.into(),
        Style::Mac => return None,
        Style::Ipv4 => text.parse::<Ipv4Addr>().ok()?.into(),
        Style::Ipv6 => text.parse::<Ipv6Addr>().ok()?.into(),
        _ => Value(number(text)?),
    };
    (value.0 <= field.exact_mask() | ones(field.width())).then_some(value.0)
}

/// A value of a field, and its mask.
pub(super) fn condition(field: Field, text: &str, resolver: &Resolver<'_>) -> Option<(u128, u128)> {
    let numeric = text.starts_with(|c: char| c.is_ascii_digit());
    match (field.style(), split_once(text, "/")) {
        _ if text == "*" => Some((0, 0)),
        (Style::CtState, _) if !numeric => flags(CT_STATES, text),
        (Style::TcpFlags, _) if !numeric => flags(TCP_FLAGS, text),
        (Style::TunnelFlags, _) if !numeric => flags(TUNNEL_FLAGS, text),
        (Style::Fragment, _) if !numeric => {
            FRAGMENTS.iter().find(|(name, ..)| *name == text).map(|&(_, value, mask)| (value, mask))
        }
        (_, None) => Some((constant(field, text, resolver)?, u128::MAX)),
        (Style::Port, Some((value, mask))) => Some((fitting(field.whole(), value)?, number(mask)?)),
        (style, Some((value, mask))) => {
            let mask = match (style, mask.parse()) {
                (Style::Ipv4 | Style::Ipv6, Ok(prefix)) => {
                    ones(field.width()) ^ ones(field.width().checked_sub(prefix)?)
                }
                _ => constant(field, mask, resolver)?,
            };
            Some((constant(field, value, resolver)?, mask))
        }
    }
}

/// `+a-b`, which leaves other flags free, or `a|b`, which requires them to be clear.
fn flags(names: &[&str], text: &str) -> Option<(u128, u128)> {
    let bit = |name: &str| names.iter().position(|known| *known == name).map(|bit| 1u128 << bit);
    if !text.starts_with(['+', '-']) {
        return Some((text.split('|').try_fold(0, |all, name| Some(all | bit(name)?))?, u128::MAX));
    }
    let mut signed = text.matches(['+', '-']).zip(text[1..].split(['+', '-']));
    signed.try_fold((0, 0), |(value, mask), (sign, name)| {
        let bit = bit(name).filter(|bit| mask & bit == 0)?;
        Some((if sign == "+" { value | bit } else { value }, mask | bit))
    })
}
