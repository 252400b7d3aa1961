//! Decoding that lets one odd value fail alone.

use std::fmt;
use std::marker::PhantomData;
use std::net::IpAddr;

use ipnet::IpNet;
use serde::de::{DeserializeOwned, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use tracing::warn;

use crate::error::excerpt;

/// A list with more unreadable items than this fails whole. Each costs more to keep than to send.
const MAX_MALFORMED: usize = 10_000;

/// A list from the server. What could not be read is set apart, so that it neither fails the
/// rest nor passes for deleted.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Listing<T> {
    /// The items that could be read.
    pub items: Vec<T>,
    /// The others.
    pub malformed: Vec<Malformed>,
}

/// An item that exists, but could not be read.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{} is malformed: {reason}", .id.as_deref().unwrap_or("an item"))]
#[non_exhaustive]
pub struct Malformed {
    /// Its `id`, if it has one.
    pub id: Option<String>,
    /// What is wrong with it.
    pub reason: String,
}

impl Malformed {
    pub(crate) fn new(item: &RawValue, error: &serde_json::Error) -> Self {
        #[derive(Deserialize)]
        struct Named {
            id: String,
        }
        let id = serde_json::from_str::<Named>(item.get()).ok().map(|named| excerpt(&named.id));
        Self { id, reason: excerpt(&error.to_string()) }
    }
}

impl<T> Default for Listing<T> {
    fn default() -> Self {
        Vec::new().into()
    }
}

impl<T> From<Vec<T>> for Listing<T> {
    fn from(items: Vec<T>) -> Self {
        Self { items, malformed: Vec::new() }
    }
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for Listing<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Items<T>(PhantomData<T>);

        impl<'de, T: DeserializeOwned> Visitor<'de> for Items<T> {
            type Value = Listing<T>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a list")
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Listing<T>, A::Error> {
                let mut listing = Listing::default();
                while let Some(item) = list.next_element::<Box<RawValue>>()? {
                    match serde_json::from_str(item.get()) {
                        Ok(item) => listing.items.push(item),
                        Err(error) => listing.malformed.push(Malformed::new(&item, &error)),
                    }
                    if listing.malformed.len() > MAX_MALFORMED {
                        let reason = format!("over {MAX_MALFORMED} items of a list are malformed");
                        return Err(serde::de::Error::custom(reason));
                    }
                }
                Ok(listing)
            }
        }

        deserializer.deserialize_seq(Items(PhantomData))
    }
}

/// Reads null as the type's default.
pub(crate) fn or_default<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

/// Reads a list, which may be null, and logs and leaves out the items that it cannot read.
pub(crate) fn readable<'de, D, T>(deserializer: D) -> Result<Vec<T>, D::Error>
where
    D: Deserializer<'de>,
    T: DeserializeOwned,
{
    let Listing { items, malformed } = or_default(deserializer)?;
    if let Some(first) = malformed.first() {
        warn!("left {} of a list's items out: {first}", malformed.len());
    }
    Ok(items)
}

/// Reads a prefix, or an address as the prefix that holds it alone.
pub(crate) fn parse_prefix(text: &str) -> Option<IpNet> {
    text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from))
}

/// A prefix that may be written as a bare address.
pub(crate) fn prefix<'de, D: Deserializer<'de>>(deserializer: D) -> Result<IpNet, D::Error> {
    let text = String::deserialize(deserializer)?;
    parse_prefix(&text).ok_or_else(|| serde::de::Error::custom(format!("{text:?} is not a prefix")))
}

pub(crate) fn yes() -> bool {
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_little_but_malformed_items_fails_whole() {
        let read =
            |bad| serde_json::from_str::<Listing<bool>>(&format!("[{}true]", "0,".repeat(bad)));
        assert_eq!(read(MAX_MALFORMED).unwrap().items, [true]);
        assert!(read(MAX_MALFORMED + 1).unwrap_err().to_string().contains("over 10000 items"));
    }
}
