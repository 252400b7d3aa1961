//! From a struct to a row.

use serde::ser::{Impossible, SerializeMap, SerializeSeq, SerializeStruct};
use serde::{Serialize, Serializer};

use super::{Fault, ROW_ID};
use crate::ovsdb::{Atom, Datum, Row};

pub(super) fn row(value: &impl Serialize) -> Result<Row, Fault> {
    let not_a_row = || Fault("a row must be a struct, or a map with text for keys".into());
    let Tree::Map(fields) = value.serialize(Builder)? else { return Err(not_a_row()) };
    let mut row = Row::new();
    for (name, value) in fields {
        let Atom::String(name) = name else { return Err(not_a_row()) };
        if name != "_uuid" && name != "_version" {
            let datum = value.into_datum().map_err(|fault| fault.in_column(&name))?;
            row.0.insert(name, datum);
        }
    }
    Ok(row)
}

/// A value, before it is known whether it is a row or a column.
enum Tree {
    Atom(Atom),
    Set(Vec<Atom>),
    Map(Vec<(Atom, Tree)>),
}

impl Tree {
    fn into_atom(self) -> Result<Atom, Fault> {
        let Self::Atom(atom) = self else { return Err(unsupported("a collection in another")) };
        Ok(atom)
    }

    fn into_datum(self) -> Result<Datum, Fault> {
        match self {
            Self::Atom(atom) => Ok(atom.into()),
            Self::Set(atoms) => Ok(Datum::Set(atoms)),
            Self::Map(pairs) => {
                let pairs = pairs.into_iter().map(|(key, value)| Ok((key, value.into_atom()?)));
                pairs.collect::<Result<_, _>>().map(Datum::Map)
            }
        }
    }
}

fn unsupported(what: &str) -> Fault {
    Fault(format!("OVSDB cannot store {what}"))
}

struct Builder;

macro_rules! atoms {
    ($($method:ident: $type:ty as $wide:ty,)+) => {$(
        fn $method(self, value: $type) -> Result<Tree, Fault> {
            Ok(Tree::Atom(<$wide>::from(value).into()))
        }
    )+};
}

macro_rules! refuse {
    ($($method:ident($($argument:ty),*) -> $output:ty: $what:literal,)+) => {$(
        fn $method(self, $(_: $argument),*) -> Result<$output, Fault> {
            Err(unsupported($what))
        }
    )+};
}

type Name = &'static str;
type Never = Impossible<Tree, Fault>;

impl Serializer for Builder {
    type Ok = Tree;
    type Error = Fault;
    type SerializeSeq = Members;
    type SerializeMap = Pairs;
    type SerializeStruct = Pairs;
    type SerializeTuple = Never;
    type SerializeTupleStruct = Never;
    type SerializeTupleVariant = Never;
    type SerializeStructVariant = Never;

    atoms! {
        serialize_bool: bool as bool,
        serialize_i8: i8 as i64,
        serialize_i16: i16 as i64,
        serialize_i32: i32 as i64,
        serialize_i64: i64 as i64,
        serialize_u8: u8 as i64,
        serialize_u16: u16 as i64,
        serialize_u32: u32 as i64,
        serialize_f32: f32 as f64,
        serialize_f64: f64 as f64,
        serialize_char: char as String,
        serialize_str: &str as String,
    }

    refuse! {
        serialize_bytes(&[u8]) -> Tree: "bytes",
        serialize_unit_struct(Name) -> Tree: "a unit struct",
        serialize_tuple(usize) -> Never: "a tuple or an array",
        serialize_tuple_struct(Name, usize) -> Never: "a tuple struct",
        serialize_tuple_variant(Name, u32, Name, usize) -> Never: "a variant with fields",
        serialize_struct_variant(Name, u32, Name, usize) -> Never: "a variant with fields",
    }

    fn serialize_u64(self, value: u64) -> Result<Tree, Fault> {
        self.serialize_i64(value.try_into().map_err(|_| unsupported("an integer of 64 bits"))?)
    }

    fn serialize_none(self) -> Result<Tree, Fault> {
        Ok(Tree::Set(Vec::new()))
    }

    fn serialize_unit(self) -> Result<Tree, Fault> {
        self.serialize_none()
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<Tree, Fault> {
        value.serialize(self)
    }

    fn serialize_unit_variant(self, _: Name, _: u32, variant: Name) -> Result<Tree, Fault> {
        self.serialize_str(variant)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        name: Name,
        value: &T,
    ) -> Result<Tree, Fault> {
        match value.serialize(self)? {
            Tree::Atom(Atom::String(text)) if name == ROW_ID => {
                Ok(Tree::Atom(Atom::Uuid(text.parse().map_err(|_| unsupported("that row id"))?)))
            }
            other => Ok(other),
        }
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: Name,
        _: u32,
        _: Name,
        _: &T,
    ) -> Result<Tree, Fault> {
        Err(unsupported("a variant with fields"))
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Members, Fault> {
        Ok(Members(Vec::new()))
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Pairs, Fault> {
        Ok(Pairs { pairs: Vec::new(), key: None })
    }

    fn serialize_struct(self, _: Name, _: usize) -> Result<Pairs, Fault> {
        self.serialize_map(None)
    }
}

struct Members(Vec<Atom>);

impl SerializeSeq for Members {
    type Ok = Tree;
    type Error = Fault;

    fn serialize_element<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Fault> {
        self.0.push(value.serialize(Builder)?.into_atom()?);
        Ok(())
    }

    fn end(self) -> Result<Tree, Fault> {
        Ok(Tree::Set(self.0))
    }
}

struct Pairs {
    pairs: Vec<(Atom, Tree)>,
    /// The key whose value comes next.
    key: Option<Atom>,
}

impl SerializeMap for Pairs {
    type Ok = Tree;
    type Error = Fault;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<(), Fault> {
        self.key = Some(key.serialize(Builder)?.into_atom()?);
        Ok(())
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Fault> {
        let key = self.key.take().ok_or_else(|| unsupported("a value without a key"))?;
        let value = value.serialize(Builder).map_err(|fault| match &key {
            Atom::String(name) => fault.in_column(name),
            _ => fault,
        })?;
        self.pairs.push((key, value));
        Ok(())
    }

    fn end(self) -> Result<Tree, Fault> {
        Ok(Tree::Map(self.pairs))
    }
}

impl SerializeStruct for Pairs {
    type Ok = Tree;
    type Error = Fault;

    fn serialize_field<T: Serialize + ?Sized>(
        &mut self,
        name: Name,
        value: &T,
    ) -> Result<(), Fault> {
        self.serialize_entry(name, value)
    }

    fn end(self) -> Result<Tree, Fault> {
        SerializeMap::end(self)
    }
}
