//! Groups as text, in both directions.

use std::fmt::{self, Display, Formatter};
use std::str::FromStr;

use super::parse::unknown_field;
use super::parse_actions::read_actions;
use super::print::{List, constant};
use super::words::{self, Item, Items, number};
use super::{Named, Resolver};
use crate::flow::{Bucket, Field, Group, GroupId, GroupKind, Match, ParseFlowError, Selection};

type Result<T> = std::result::Result<T, ParseFlowError>;

/// Reads what `ovs-ofctl add-group` takes, or a line of `ovs-ofctl --no-names dump-groups`.
/// Bucket ids are dropped: the switch numbers a group's buckets in order.
impl FromStr for Group {
    type Err = ParseFlowError;

    fn from_str(text: &str) -> Result<Self> {
        read_group(text, &Resolver::numeric())
    }
}

pub(crate) fn read_group(text: &str, resolver: &Resolver<'_>) -> Result<Group> {
    // The words before the first bucket, and then those of each bucket.
    let (mut head, mut buckets) = (Vec::new(), Vec::<Vec<&str>>::new());
    let mut items = Items(text);
    while let Some(word) = items.word()? {
        match word.strip_prefix("bucket=") {
            Some(first) => buckets.push(vec![first]),
            None => buckets.last_mut().unwrap_or(&mut head).push(word),
        }
    }
    let (mut id, mut kind, mut selection) = (None, None, Selection::default());
    for word in head {
        let item = Item::split(word)?;
        match item.name {
            "group_id" => id = Some(GroupId(item.read(number)?)),
            "type" if item.value == "fast_failover" => kind = Some(GroupKind::FastFailover),
            "type" => kind = Some(item.read(|text| text.parse().ok())?),
            "selection_method" => selection.method = item.read(method)?.into(),
            "selection_method_param" => selection.parameter = item.read(number)?,
            "fields" => selection.fields = hashed_fields(item.value, resolver)?,
            _ => return Err(ParseFlowError::bad("a group", item.name)),
        }
    }
    let (id, kind) = id.zip(kind).ok_or(ParseFlowError::IncompleteGroup)?;
    let buckets = buckets.iter().map(|words| bucket(words, kind, resolver));
    let selection = (selection != Selection::default()).then_some(selection);
    Ok(Group { id, kind, buckets: buckets.collect::<Result<_>>()?, selection })
}

fn method(text: &str) -> Option<&str> {
    text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_').then_some(text)
}

fn hashed_fields(text: &str, resolver: &Resolver<'_>) -> Result<Vec<(Field, Option<u128>)>> {
    let (mut items, mut fields) = (Items(text), Vec::new());
    while let Some(item) = items.next()? {
        let field = Field::from_name(item.name).ok_or_else(|| unknown_field(item.name))?;
        let mask = || item.read(|text| words::constant(field, text, resolver));
        fields.push((field, (!item.value.is_empty()).then(mask).transpose()?));
    }
    Ok(fields)
}

fn bucket(words: &[&str], kind: GroupKind, resolver: &Resolver<'_>) -> Result<Bucket> {
    let (mut bucket, mut actions) = (Bucket::new([]), Vec::new());
    for &word in words {
        let item = Item::split(word)?;
        match item.name {
            "bucket_id" => _ = item.read(number::<u32>)?,
            "weight" if kind != GroupKind::Select && item.value == "0" => {}
            "weight" => bucket.weight = item.read(number)?,
            "watch_port" => bucket = bucket.watch_port(item.read(|text| resolver.port(text))?),
            "watch_group" => bucket = bucket.watch_group(GroupId(item.read(number)?)),
            "actions" | "action" => actions.push(item.value),
            _ => actions.push(word),
        }
    }
    Ok(Bucket { actions: read_actions(&actions.join(","), &Match::new(), resolver)?, ..bucket })
}

impl Display for Named<'_, Group> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let Self(group, names) = *self;
        write!(out, "group_id={},type={}", group.id, group.kind)?;
        if let Some(Selection { method, parameter, fields }) = &group.selection {
            write!(out, ",selection_method={method}")?;
            if *parameter != 0 {
                write!(out, ",selection_method_param={parameter}")?;
            }
            if !fields.is_empty() {
                out.write_str(",fields(")?;
                let mut list = List::new(out);
                fields.iter().try_for_each(|&(field, mask)| match mask {
                    Some(mask) => {
                        list.item(format_args!("{field}={}", constant(field, mask, names)))
                    }
                    None => list.item(field),
                })?;
                out.write_str(")")?;
            }
        }
        for bucket in &group.buckets {
            out.write_str(",bucket=")?;
            let mut list = List::new(out);
            if bucket.weight != 1 {
                list.item(format_args!("weight:{}", bucket.weight))?;
            }
            if let Some(port) = &bucket.watch_port {
                list.item(format_args!("watch_port:{}", Named(port, names)))?;
            }
            if let Some(watched) = bucket.watch_group {
                list.item(format_args!("watch_group:{watched}"))?;
            }
            list.item(format_args!("actions={}", Named(&bucket.actions[..], names)))?;
        }
        Ok(())
    }
}
