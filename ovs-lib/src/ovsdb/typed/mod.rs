//! Rows as the caller's own serde types.

mod de;
mod ser;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub(super) use self::de::columns_of;
use super::{Error, Row, RowId, StringMap, Uuid};

/// The name of the newtype by which a [`RowId`] tells a row's serializer that it is no string.
const ROW_ID: &str = "$ovsdb::RowId";

impl Row {
    /// The row that has a column for each field of a struct, or for each key of a map.
    ///
    /// An `Option` or a sequence becomes a set, and a unit variant of an enum becomes its name. A
    /// reference to a row must be a [`RowId`]. The read-only `_uuid` and `_version` are left out.
    pub fn encode(value: &impl Serialize) -> Result<Self, Error> {
        ser::row(value).map_err(|fault| Error::Invalid(fault.0))
    }

    /// Reads the row as a struct. Columns that the struct does not name are ignored.
    pub fn decode<T: DeserializeOwned>(&self) -> Result<T, Error> {
        de::row(self).map_err(|fault| Error::Mismatch(fault.0))
    }
}

/// Why a value and a row do not fit each other.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Fault(String);

impl Fault {
    fn in_column(self, column: &str) -> Self {
        Self(format!("column {column}: {self}"))
    }
}

impl serde::de::Error for Fault {
    fn custom<T: std::fmt::Display>(message: T) -> Self {
        Self(message.to_string())
    }
}

impl serde::ser::Error for Fault {
    fn custom<T: std::fmt::Display>(message: T) -> Self {
        Self(message.to_string())
    }
}

impl<T> Serialize for RowId<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_newtype_struct(ROW_ID, &self.uuid())
    }
}

impl<'de, T> Deserialize<'de> for RowId<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Uuid::deserialize(deserializer).map(Self::from)
    }
}

impl Serialize for StringMap {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

impl<'de> Deserialize<'de> for StringMap {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        std::collections::BTreeMap::<String, String>::deserialize(deserializer).map(Self::from_iter)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};
    use std::net::IpAddr;

    use serde_json::json;

    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(rename_all = "kebab-case")]
    enum Direction {
        FromLport,
    }

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Everything {
        #[serde(rename = "type")]
        kind: Direction,
        absent: Option<u16>,
        present: Option<bool>,
        one: Vec<IpAddr>,
        many: BTreeSet<String>,
        ratio: f64,
        owner: RowId<()>,
        queues: BTreeMap<u32, RowId<()>>,
        external_ids: StringMap,
    }

    #[test]
    fn every_shape_of_column_is_read_and_written() {
        let id = json!(["uuid", Uuid::from_u128(7)]);
        let columns = json!({
            "type": "from-lport", "absent": ["set", []], "present": true, "one": "10.0.0.1",
            "many": ["set", ["a", "uuid"]], "ratio": 0.5, "owner": id,
            "queues": ["map", [[3, id]]], "external_ids": ["map", []],
        });
        let row: Row = serde_json::from_value(columns.clone()).unwrap();
        let value: Everything = row.decode().unwrap();
        assert_eq!((value.absent, value.present, value.one.len()), (None, Some(true), 1));
        assert_eq!(value.queues[&3].uuid(), Uuid::from_u128(7));
        assert_eq!(serde_json::to_value(Row::encode(&value).unwrap()).unwrap(), columns);
        assert_eq!(columns_of::<Everything>().unwrap()[..2], ["type", "absent"]);
        assert_eq!(columns_of::<BTreeMap<String, String>>(), None);
    }

    #[test]
    fn a_misfit_names_its_column() {
        #[derive(Debug, Deserialize)]
        struct Tagged {
            #[serde(rename = "tag")]
            _tag: Option<u8>,
        }
        for datum in [json!(256), json!("x"), json!(["set", [1, 2]]), json!(["map", [[1, 2]]])] {
            let row: Row = serde_json::from_value(json!({"tag": datum})).unwrap();
            let error = row.decode::<Tagged>().unwrap_err().to_string();
            assert!(error.contains("column tag: "), "{error}");
        }
        for value in
            [json!({"tag": [[1, 2]]}), json!({"tag": u64::MAX}), json!({"tag": {"a": [1]}})]
        {
            let error = Row::encode(&value).unwrap_err().to_string();
            assert!(error.contains("column tag: "), "{error}");
        }
        assert!(Row::encode(&1).is_err());
    }
}
