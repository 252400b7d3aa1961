//! The bodies of the hashing, sampling and encapsulating actions, in both directions.

use bytes::BufMut;

use super::Reader;
use super::decode::{field, spanned};
use super::encode::{put_header, span};
use crate::flow::{
    Bundle, BundleAlgorithm, Encap, Field, HashFields, Multipath, MultipathAlgorithm, NshProperty,
    OfPort, Sample, SampleDirection,
};

const ETHERNET: u32 = 0;
const MPLS: u32 = 0x1_8847;
const MPLS_MULTICAST: u32 = 0x1_8848;
const NSH: u32 = 0x1_894f;
/// The class and type of each property of an NSH header.
const METADATA_TYPE: [u8; 3] = [0, 4, 1];
const CONTEXT: [u8; 3] = [0, 4, 2];

/// The value whose number is next.
fn numbered<T>(from_repr: fn(usize) -> Option<T>, body: &mut Reader<'_>) -> Option<T> {
    from_repr(body.u16().ok()?.into())
}

pub(super) fn short_port(body: &mut Reader<'_>) -> Option<OfPort> {
    Some(OfPort::new(body.u16().ok()?.into()))
}

pub(super) fn put_multipath(out: &mut Vec<u8>, action: &Multipath) {
    let words = [action.fields as u16, action.basis, 0, action.algorithm as u16, action.max_link];
    words.into_iter().for_each(|word| out.put_u16(word));
    out.put_u32(action.argument);
    out.put_u16(0);
    out.put_u16(span(action.dst));
    put_header(out, action.dst.field());
}

pub(super) fn multipath(body: &mut Reader<'_>) -> Option<Multipath> {
    let (fields, basis) = (numbered(HashFields::from_repr, body)?, body.u16().ok()?);
    body.skip(2).ok()?;
    let algorithm = numbered(MultipathAlgorithm::from_repr, body)?;
    let (max_link, argument) = (body.u16().ok()?, body.u32().ok()?);
    body.skip(2).ok()?;
    let span = body.u16().ok()?;
    let dst = spanned(field(body)?, span)?;
    Some(Multipath { fields, basis, algorithm, max_link, argument, dst })
}

pub(super) fn put_bundle(out: &mut Vec<u8>, action: &Bundle) {
    let words = [action.algorithm as u16, action.fields as u16, action.basis];
    words.into_iter().for_each(|word| out.put_u16(word));
    put_header(out, Field::IN_PORT);
    // A count that overflows makes the action too long as well.
    out.put_u16(action.members.len() as u16);
    out.put_u16(action.dst.map_or(0, span));
    match action.dst {
        Some(dst) => put_header(out, dst.field()),
        None => out.put_u32(0),
    }
    out.put_u32(0);
    action.members.iter().for_each(|port| out.put_u16(port.get() as u16));
}

pub(super) fn bundle(body: &mut Reader<'_>, loads: bool) -> Option<Bundle> {
    let algorithm = numbered(BundleAlgorithm::from_repr, body)?;
    let (fields, basis) = (numbered(HashFields::from_repr, body)?, body.u16().ok()?);
    field(body).filter(|&kind| kind == Field::IN_PORT)?;
    let (count, span, header) = (body.u16().ok()?, body.u16().ok()?, body.u32().ok()?);
    let dst = if loads { Some(spanned(Field::from_header(header)?, span)?) } else { None };
    body.skip(4).ok()?;
    let members = (0..count).map(|_| short_port(body)).collect::<Option<_>>()?;
    Some(Bundle { fields, basis, algorithm, dst, members })
}

pub(super) fn put_sample(out: &mut Vec<u8>, action: &Sample) {
    out.put_u16(action.probability);
    out.put_u32(action.collector_set);
    out.put_u32(action.observation_domain);
    out.put_u32(action.observation_point);
    out.put_u16(action.port.unwrap_or(OfPort::ANY).get() as u16);
    out.put_u8(action.direction.map_or(0, |direction| direction as u8));
}

/// The oldest form ends before the port, and the next has zero in place of a direction.
pub(super) fn sample(body: &mut Reader<'_>) -> Option<Sample> {
    Some(Sample {
        probability: body.u16().ok()?,
        collector_set: body.u32().ok()?,
        observation_domain: body.u32().ok()?,
        observation_point: body.u32().ok()?,
        port: short_port(body),
        direction: match body.u8().unwrap_or(0) {
            0 => None,
            1 => Some(SampleDirection::Ingress),
            2 => Some(SampleDirection::Egress),
            _ => return None,
        },
    })
}

pub(super) fn put_encap(out: &mut Vec<u8>, action: &Encap) {
    let (packet_type, properties) = match action {
        Encap::Ethernet => (ETHERNET, &[][..]),
        Encap::Mpls => (MPLS, &[][..]),
        Encap::MplsMulticast => (MPLS_MULTICAST, &[][..]),
        Encap::Nsh(properties) => (NSH, &properties[..]),
    };
    out.put_u16(0);
    out.put_u32(packet_type);
    for property in properties {
        match property {
            NshProperty::MetadataType(kind) => {
                out.put_slice(&METADATA_TYPE);
                out.put_slice(&[5, *kind, 0, 0, 0]);
            }
            NshProperty::Context { class, kind, value } => {
                let padded = value.len().next_multiple_of(8);
                out.put_slice(&CONTEXT);
                out.put_u8((8 + padded) as u8);
                out.put_u16(*class);
                out.put_slice(&[*kind, value.len() as u8]);
                out.put_slice(value);
                out.put_bytes(0, padded - value.len());
            }
        }
    }
}

pub(super) fn encap(body: &mut Reader<'_>) -> Option<Encap> {
    body.u16().ok().filter(|&header_size| header_size == 0)?;
    let packet_type = body.u32().ok()?;
    let mut properties = Vec::new();
    while let Ok(&[class @ .., length]) = <&[u8; 4]>::try_from(body.take(4).unwrap_or_default()) {
        let size = usize::from(length).next_multiple_of(8).checked_sub(4)?;
        let mut property = Reader(body.take(size).ok()?);
        properties.push(match class {
            METADATA_TYPE => NshProperty::MetadataType(property.u8().ok()?),
            CONTEXT => {
                let (class, kind) = (property.u16().ok()?, property.u8().ok()?);
                let length = property.u8().ok()?;
                NshProperty::Context {
                    class,
                    kind,
                    value: property.take(length.into()).ok()?.into(),
                }
            }
            _ => return None,
        });
    }
    match (packet_type, properties.is_empty()) {
        (NSH, _) => Some(Encap::Nsh(properties)),
        (ETHERNET, true) => Some(Encap::Ethernet),
        (MPLS, true) => Some(Encap::Mpls),
        (MPLS_MULTICAST, true) => Some(Encap::MplsMulticast),
        _ => None,
    }
}
