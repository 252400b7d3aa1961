//! From a row to a struct. The wire does not tell a scalar from a set of one, so the type that is
//! asked for decides.

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{self, DeserializeOwned, DeserializeSeed, IntoDeserializer, MapAccess, Visitor};
use serde::{Deserializer, forward_to_deserialize_any};

use super::Fault;
use crate::ovsdb::{Atom, Datum, Row};

pub(super) fn row<T: DeserializeOwned>(row: &Row) -> Result<T, Fault> {
    T::deserialize(de::value::MapAccessDeserializer::new(Columns {
        rest: row.0.iter(),
        next: None,
    }))
}

/// The names of a struct's fields, or `None` for a type that takes any, such as a map.
pub(in crate::ovsdb) fn columns_of<T: DeserializeOwned>() -> Option<&'static [&'static str]> {
    let mut fields = None;
    // The probe always fails, once it has been told the fields.
    _ = T::deserialize(Probe(&mut fields));
    fields
}

struct Probe<'a>(&'a mut Option<&'static [&'static str]>);

impl<'de> Deserializer<'de> for Probe<'_> {
    type Error = Fault;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Fault> {
        Err(Fault(String::new()))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Fault> {
        *self.0 = Some(fields);
        self.deserialize_any(visitor)
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}

struct Columns<'a> {
    rest: std::collections::btree_map::Iter<'a, String, Datum>,
    next: Option<(&'a String, &'a Datum)>,
}

impl<'de> MapAccess<'de> for Columns<'_> {
    type Error = Fault;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, Fault> {
        self.next = self.rest.next();
        self.next.map(|(name, _)| seed.deserialize(name.as_str().into_deserializer())).transpose()
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, Fault> {
        let (name, datum) = self.next.take().ok_or_else(|| Fault("no column is next".into()))?;
        let column = match datum {
            Datum::Set(atoms) => Column::Set(atoms),
            Datum::Map(pairs) => Column::Map(pairs),
        };
        seed.deserialize(column).map_err(|fault| fault.in_column(name))
    }
}

/// A column's value, or one atom of it as a set of one.
#[derive(Clone, Copy)]
enum Column<'a> {
    Set(&'a [Atom]),
    Map(&'a [(Atom, Atom)]),
    /// A member of a set, which is no set itself. A recursive type would otherwise never end.
    Member(&'a Atom),
}

impl<'de> IntoDeserializer<'de, Fault> for Column<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> Deserializer<'de> for Column<'_> {
    type Error = Fault;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        match self {
            Self::Set([atom]) | Self::Member(atom) => match atom {
                Atom::Integer(value) => visitor.visit_i64(*value),
                Atom::Real(value) => visitor.visit_f64(*value),
                Atom::Boolean(value) => visitor.visit_bool(*value),
                Atom::String(text) => visitor.visit_str(text),
                Atom::Uuid(id) => visitor.visit_string(id.to_string()),
            },
            Self::Set(_) => self.deserialize_seq(visitor),
            Self::Map(pairs) => {
                let pairs =
                    pairs.iter().map(|(key, value)| (Self::Member(key), Self::Member(value)));
                MapDeserializer::new(pairs).deserialize_any(visitor)
            }
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let Self::Set(atoms) = self else { return self.deserialize_any(visitor) };
        SeqDeserializer::new(atoms.iter().map(Self::Member)).deserialize_any(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        if matches!(self, Self::Set([])) { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Fault> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Fault> {
        match self {
            Self::Set([Atom::String(name)]) | Self::Member(Atom::String(name)) => {
                visitor.visit_enum(name.as_str().into_deserializer())
            }
            _ => self.deserialize_any(visitor),
        }
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf unit
        unit_struct tuple tuple_struct map struct identifier ignored_any
    }
}
