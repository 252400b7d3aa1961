//! Database values, and their JSON notation (RFC 7047, section 5.1).

use std::collections::BTreeMap;

use derive_more::From;
use serde::de::DeserializeOwned;
use serde::ser::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;
use serde_json::value::RawValue;
use uuid::Uuid;

/// The most bytes of JSON that become a tree at once, which takes many times their size. The
/// longest real row is that of a bridge with every port number in use, at 3 MiB.
const MAX_ROW: usize = 4 << 20;

/// Parses a row, or some other small part of a message.
pub(super) fn parse_part<T: DeserializeOwned>(json: &RawValue) -> Result<T, String> {
    if json.get().len() > MAX_ROW {
        return Err(format!("longer than {MAX_ROW} bytes"));
    }
    serde_json::from_str(json.get()).map_err(|cause| cause.to_string())
}

/// A single value.
#[derive(Debug, Clone, PartialEq, From)]
#[non_exhaustive]
pub enum Atom {
    /// A 64-bit integer.
    #[from(i64, i32, u32, u16)]
    Integer(i64),
    /// A floating-point number.
    #[from]
    Real(f64),
    /// True or false.
    #[from]
    Boolean(bool),
    /// Text, which must not hold a NUL.
    #[from(String, &String, &str)]
    String(String),
    /// A reference to a row.
    #[from]
    Uuid(Uuid),
}

impl Atom {
    fn from_json(json: Value) -> Option<Self> {
        match json {
            Value::Bool(value) => Some(Self::Boolean(value)),
            Value::Number(n) => n.as_i64().map(Self::Integer).or(n.as_f64().map(Self::Real)),
            Value::String(text) => Some(Self::String(text)),
            Value::Array(_) => match pair(json)? {
                [kind, Value::String(id)] if kind == "uuid" => id.parse().ok().map(Self::Uuid),
                _ => None,
            },
            Value::Null | Value::Object(_) => None,
        }
    }
}

impl Serialize for Atom {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Integer(value) => value.serialize(serializer),
            Self::Real(value) => value.serialize(serializer),
            Self::Boolean(value) => value.serialize(serializer),
            // The server would hang up, failing every other transaction on the connection.
            Self::String(text) if text.contains('\0') => {
                Err(S::Error::custom("text holds a NUL character"))
            }
            Self::String(text) => text.serialize(serializer),
            Self::Uuid(id) => ("uuid", id).serialize(serializer),
        }
    }
}

/// The value of a column. A scalar is a set of one, and an optional value a set of at most one.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Datum {
    /// Distinct atoms.
    Set(Vec<Atom>),
    /// Pairs with distinct keys.
    Map(Vec<(Atom, Atom)>),
}

impl Datum {
    /// A set. An `Option` makes an optional value.
    pub fn set(items: impl IntoIterator<Item = impl Into<Atom>>) -> Self {
        Self::Set(items.into_iter().map(Into::into).collect())
    }

    /// A map.
    pub fn map(pairs: impl IntoIterator<Item = (impl Into<Atom>, impl Into<Atom>)>) -> Self {
        Self::Map(pairs.into_iter().map(|(key, value)| (key.into(), value.into())).collect())
    }

    /// The only member of a set of one.
    pub fn scalar(&self) -> Option<&Atom> {
        match self {
            Self::Set(atoms) if atoms.len() == 1 => atoms.first(),
            _ => None,
        }
    }

    fn from_json(json: Value) -> Option<Self> {
        if json[0] != "set" && json[0] != "map" {
            return Atom::from_json(json).map(Self::from);
        }
        let [kind, Value::Array(items)] = pair(json)? else { return None };
        if kind == "set" {
            return items.into_iter().map(Atom::from_json).collect::<Option<_>>().map(Self::Set);
        }
        let entry = |item| {
            let [key, value] = pair(item)?;
            Atom::from_json(key).zip(Atom::from_json(value))
        };
        items.into_iter().map(entry).collect::<Option<_>>().map(Self::Map)
    }
}

fn pair(json: Value) -> Option<[Value; 2]> {
    let Value::Array(items) = json else { return None };
    items.try_into().ok()
}

impl<T: Into<Atom>> From<T> for Datum {
    fn from(value: T) -> Self {
        Self::Set(vec![value.into()])
    }
}

impl Serialize for Datum {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Set(atoms) if atoms.len() == 1 => atoms[0].serialize(serializer),
            Self::Set(atoms) => ("set", atoms).serialize(serializer),
            Self::Map(pairs) => ("map", pairs).serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Datum {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_json(Value::deserialize(deserializer)?)
            .ok_or_else(|| serde::de::Error::custom("expected an OVSDB atom, set or map"))
    }
}

/// Some columns of a row, by name.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Row(pub(super) BTreeMap<String, Datum>);

impl Row {
    /// A row with no columns.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets a column.
    #[must_use]
    pub fn with(mut self, column: &'static str, value: impl Into<Datum>) -> Self {
        self.0.insert(column.into(), value.into());
        self
    }

    /// The value of a column.
    pub fn get(&self, column: &str) -> Option<&Datum> {
        self.0.get(column)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_use_the_notation_of_the_rfc() {
        let id = Uuid::from_u128(7);
        for (datum, json) in [
            (Datum::from(-1), "-1"),
            (Datum::from(0.5), "0.5"),
            (Datum::from("set"), r#""set""#),
            (Datum::from(id), r#"["uuid","00000000-0000-0000-0000-000000000007"]"#),
            (Datum::set(None::<u16>), r#"["set",[]]"#),
            (Datum::set([true, false]), r#"["set",[true,false]]"#),
            (Datum::map([("a", 1)]), r#"["map",[["a",1]]]"#),
        ] {
            assert_eq!(serde_json::to_string(&datum).unwrap(), json);
            assert_eq!(serde_json::from_str::<Datum>(json).unwrap(), datum);
        }
    }

    #[test]
    fn malformed_values_are_errors() {
        for json in ["null", "{}", "[]", r#"["set"]"#, r#"["map",[[1]]]"#, r#"["uuid","x"]"#] {
            assert!(serde_json::from_str::<Datum>(json).is_err(), "{json}");
        }
    }
}
