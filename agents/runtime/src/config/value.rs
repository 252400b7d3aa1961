//! From an option's text to its type.

use std::any::{TypeId, type_name};
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

/// A type that an option can have.
///
/// | Type | Text |
/// |---|---|
/// | `bool` | `true`, `yes`, `on`, `1` or their opposites, in any case |
/// | [`Duration`] | seconds, which may have a fraction |
/// | `Option<T>` | unset or empty for `None` |
/// | `Vec<T>` | `a, b, c` |
/// | `BTreeMap<K, V>` | `key:value, key:value`, with no key twice |
/// | any other [`FromStr`] type | whatever it parses |
///
/// `Via` only keeps those implementations from overlapping, and is always inferred.
pub trait Value<Via>: Sized {
    /// Parses the text, or says what is wrong with it.
    fn parse(text: &str) -> Result<Self, String>;

    /// What the reference manual calls this type.
    fn kind() -> String;
}

/// Marks the implementation of [`Value`] for types that have [`FromStr`].
#[derive(Debug)]
pub enum ViaFromStr {}

impl<T: FromStr<Err: fmt::Display> + 'static> Value<ViaFromStr> for T {
    fn parse(text: &str) -> Result<Self, String> {
        let parsed: Result<T, _> = if TypeId::of::<T>() == TypeId::of::<bool>() {
            boolean(text)?.to_string().parse()
        } else if is_number::<T>() {
            digits(text).parse()
        } else {
            text.parse()
        };
        parsed.map_err(|error| match error.to_string() {
            cause if cause.contains(&format!("{text:?}")) => cause,
            cause => format!("{text:?} is not valid: {cause}"),
        })
    }

    fn kind() -> String {
        let kind = match type_name::<T>().rsplit("::").next() {
            Some("bool") => "boolean",
            Some("PathBuf") => "path",
            Some("IpAddr" | "Ipv4Addr" | "Ipv6Addr") => "IP address",
            Some("f32" | "f64") => "number",
            _ if is_number::<T>() => "integer",
            _ => "string",
        };
        kind.to_owned()
    }
}

/// Far above any useful time, and far below what would overflow a deadline.
const MAX_SECONDS: f64 = u32::MAX as f64;

impl Value<Duration> for Duration {
    fn parse(text: &str) -> Result<Self, String> {
        match digits(text).parse() {
            Ok(seconds @ 0.0..=MAX_SECONDS) => Ok(Self::from_secs_f64(seconds)),
            _ => Err(format!("{text:?} is not a number of seconds from 0 to {MAX_SECONDS}")),
        }
    }

    fn kind() -> String {
        "seconds".to_owned()
    }
}

impl<T: Value<Via>, Via> Value<Option<Via>> for Option<T> {
    fn parse(text: &str) -> Result<Self, String> {
        if text.trim().is_empty() { Ok(None) } else { T::parse(text).map(Some) }
    }

    fn kind() -> String {
        T::kind()
    }
}

impl<T: Value<Via>, Via> Value<Vec<Via>> for Vec<T> {
    fn parse(text: &str) -> Result<Self, String> {
        items(text).map(T::parse).collect()
    }

    fn kind() -> String {
        "list".to_owned()
    }
}

impl<K: Value<A> + Ord, V: Value<B>, A, B> Value<(A, B)> for BTreeMap<K, V> {
    fn parse(text: &str) -> Result<Self, String> {
        let mut map = Self::new();
        for item in items(text).filter(|item| !item.is_empty()) {
            let pair = item.split_once(':').filter(|(key, _)| !key.is_empty());
            let (key, value) = pair.ok_or_else(|| format!("{item:?} is not key:value"))?;
            if map.insert(K::parse(key.trim())?, V::parse(value.trim())?).is_some() {
                return Err(format!("the key {:?} is given twice", key.trim()));
            }
        }
        Ok(map)
    }

    fn kind() -> String {
        "dictionary".to_owned()
    }
}

pub(super) fn boolean(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err(format!("{text:?} is not true or false")),
    }
}

fn is_number<T>() -> bool {
    let name = type_name::<T>();
    let sized = name.strip_prefix(['u', 'i', 'f']);
    sized.is_some_and(|bits| bits == "size" || bits.parse::<u8>().is_ok())
        || name.contains("::NonZero<")
}

/// Python's numbers may be padded, and grouped as in `16_777_216`.
fn digits(text: &str) -> String {
    let groups: Vec<&str> = text.trim().split('_').collect();
    let digit = |c: char| c.is_ascii_digit();
    let grouped = groups.windows(2).all(|two| two[0].ends_with(digit) && two[1].starts_with(digit));
    if grouped { groups.concat() } else { text.to_owned() }
}

fn items(text: &str) -> impl Iterator<Item = &str> {
    text.trim().trim_end_matches(',').split_terminator(',').map(str::trim)
}

/// Text that must never be logged. An option of this type should also be marked `secret`.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    /// The text itself.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl FromStr for Secret {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(Self(text.to_owned()))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("****")
    }
}
