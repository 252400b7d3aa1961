//! The arguments of the hashing, sampling and encapsulating actions, in both directions.

use std::fmt::{self, Display, Formatter};

use super::print::{List, hex};
use super::words::{self, Item, Items, number};
use super::{Named, Resolver};
use crate::flow::{Bundle, Encap, Multipath, NshProperty, ParseFlowError, Sample, SampleDirection};

type Result<T> = std::result::Result<T, ParseFlowError>;

pub(super) fn multipath(text: &str) -> Option<Multipath> {
    let [fields, basis, algorithm, links, argument, dst] = words::arguments(text)[..] else {
        return None;
    };
    Some(Multipath {
        fields: fields.parse().ok()?,
        basis: number(basis)?,
        algorithm: algorithm.parse().ok()?,
        max_link: number::<u32>(links)?.checked_sub(1)?.try_into().ok()?,
        argument: number(argument)?,
        dst: words::subfield(dst)?,
    })
}

impl Display for Multipath {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let Self { fields, basis, algorithm, argument, dst, .. } = self;
        let links = u32::from(self.max_link) + 1;
        write!(out, "multipath({fields},{basis},{algorithm},{links},{argument},{dst})")
    }
}

pub(super) fn bundle(text: &str, loads: bool, resolver: &Resolver<'_>) -> Option<Bundle> {
    let arguments = words::arguments(text);
    let [fields, basis, algorithm, "ofport", ref rest @ ..] = arguments[..] else { return None };
    let (dst, first, others) = match (loads, rest) {
        (true, [dst, first, others @ ..]) => (Some(words::subfield(dst)?), first, others),
        (false, [first, others @ ..]) => (None, first, others),
        _ => return None,
    };
    let first = first.strip_prefix("members:").or(first.strip_prefix("slaves:"))?;
    let members = Some(first).filter(|first| !first.is_empty()).into_iter().chain(others.to_vec());
    Some(Bundle {
        fields: fields.parse().ok()?,
        basis: number(basis)?,
        algorithm: algorithm.parse().ok()?,
        dst,
        members: members.map(|port| resolver.port(port)).collect::<Option<_>>()?,
    })
}

impl Display for Named<'_, Bundle> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let Self(bundle @ Bundle { fields, basis, algorithm, .. }, names) = *self;
        let name = if bundle.dst.is_some() { "bundle_load" } else { "bundle" };
        write!(out, "{name}({fields},{basis},{algorithm},ofport,")?;
        bundle.dst.iter().try_for_each(|dst| write!(out, "{dst},"))?;
        out.write_str("members:")?;
        let mut list = List::new(out);
        bundle.members.iter().try_for_each(|port| list.item(Named(port, names)))?;
        out.write_str(")")
    }
}

pub(super) fn sample(text: &str, resolver: &Resolver<'_>) -> Result<Sample> {
    let mut sample = Sample::default();
    let mut items = Items(text);
    while let Some(item) = items.next()? {
        match item.name {
            "probability" => sample.probability = item.read(number)?,
            "collector_set_id" => sample.collector_set = item.read(number)?,
            "obs_domain_id" => sample.observation_domain = item.read(number)?,
            "obs_point_id" => sample.observation_point = item.read(number)?,
            "sampling_port" => sample.port = Some(item.read(|text| resolver.port(text))?),
            "ingress" => sample.direction = item.bare(Some(SampleDirection::Ingress))?,
            "egress" => sample.direction = item.bare(Some(SampleDirection::Egress))?,
            _ => return Err(ParseFlowError::bad("sample", item.name)),
        }
    }
    Ok(sample)
}

impl Display for Named<'_, Sample> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let Self(sample, names) = *self;
        out.write_str("sample(")?;
        let mut list = List::new(out);
        list.setting("probability", sample.probability)?;
        list.setting("collector_set_id", sample.collector_set)?;
        list.setting("obs_domain_id", sample.observation_domain)?;
        list.setting("obs_point_id", sample.observation_point)?;
        if let Some(port) = &sample.port {
            list.item(format_args!("sampling_port={}", Named(port, names)))?;
        }
        list.flag("ingress", sample.direction == Some(SampleDirection::Ingress))?;
        list.flag("egress", sample.direction == Some(SampleDirection::Egress))?;
        out.write_str(")")
    }
}

pub(super) fn encap(text: &str) -> Result<Encap> {
    let mut items = Items(text);
    let (Some(header), None) = (items.next()?, items.next()?) else {
        return Err(ParseFlowError::bad("encap", text));
    };
    match header.name {
        "ethernet" => header.bare(Encap::Ethernet),
        "mpls" => header.bare(Encap::Mpls),
        "mpls_mc" => header.bare(Encap::MplsMulticast),
        "nsh" => {
            let (mut items, mut properties) = (Items(header.value), Vec::new());
            while let Some(item) = items.next()? {
                properties.push(item.read(|_| nsh_property(item))?);
            }
            Ok(Encap::Nsh(properties))
        }
        _ => Err(ParseFlowError::bad("encap", text)),
    }
}

fn nsh_property(item: Item<'_>) -> Option<NshProperty> {
    match (item.name, &words::arguments(item.value)[..]) {
        ("md_type", [kind]) => number(kind).map(NshProperty::MetadataType),
        ("tlv", [class, kind, value]) => Some(NshProperty::Context {
            class: number(class)?,
            kind: number(kind)?,
            value: words::long_number(value)?,
        }),
        _ => None,
    }
}

impl Display for Encap {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ethernet => out.write_str("encap(ethernet)"),
            Self::Mpls => out.write_str("encap(mpls)"),
            Self::MplsMulticast => out.write_str("encap(mpls_mc)"),
            Self::Nsh(properties) if properties.is_empty() => out.write_str("encap(nsh)"),
            Self::Nsh(properties) => {
                out.write_str("encap(nsh(")?;
                let mut list = List::new(out);
                properties.iter().try_for_each(|property| match property {
                    NshProperty::MetadataType(kind) => list.item(format_args!("md_type={kind}")),
                    NshProperty::Context { class, kind, value } => {
                        list.item(format_args!("tlv({class:#06x},{kind},0x{})", hex(value, "")))
                    }
                })?;
                out.write_str("))")
            }
        }
    }
}

/// What `decap(...)` leaves: `packet_type(ns=N,type=N)`.
pub(super) fn packet_type(text: &str) -> Option<u32> {
    let inner = text.strip_prefix("packet_type(")?.strip_suffix(')')?;
    let [namespace, kind] = words::arguments(inner)[..] else { return None };
    let namespace: u16 = number(namespace.strip_prefix("ns=")?)?;
    let kind: u16 = number(kind.strip_prefix("type=")?)?;
    Some(u32::from(namespace) << 16 | u32::from(kind))
}
