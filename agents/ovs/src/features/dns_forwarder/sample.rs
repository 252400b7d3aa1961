//! A network to answer for, in tests and fuzzers.

use std::time::{Duration, Instant};

use hickory_proto::op::Message;

use super::cache::Cache;
use super::names::{Host, Zone};
use super::question::Question;
use super::settings::is_unicast;
use super::tcp::Connection;
use crate::features::responder::frame::{self, Body};
use crate::features::responder::naming::CloudDomain;

/// The answer that the network's ports give, if they give any.
pub(super) fn answer_locally(question: &Question) -> Option<Message> {
    let records =
        with_zone(|zone, hosts| zone.look_up(&zone.subject(&question.query)?, hosts.iter()))?;
    Some(Message::from_vec(&question.answer(records)?).unwrap())
}

pub(super) fn has_name(question: &Question) -> bool {
    with_zone(|zone, hosts| zone.has_name(&question.query.name, hosts.iter()))
}

fn with_zone<T>(look: impl FnOnce(&Zone<'_>, &[Host]) -> T) -> T {
    let host = |name: &str, addresses: &[&str]| Host {
        dns_name: name.into(),
        addresses: addresses.iter().map(|address| address.parse().unwrap()).collect(),
    };
    let hosts = [
        host("web", &["10.0.0.5", "2001:db8::5"]),
        host("web.cloud.test.", &["10.0.0.6"]),
        host("", &["10.0.0.7"]),
        host("host-10-0-0-7", &["10.0.0.8"]),
        host("www.example.org", &["10.0.0.9"]),
        host("localhost", &["10.0.0.10"]),
    ];
    let cloud = CloudDomain::new("cloud.test.").unwrap();
    let zone = Zone { cloud: &cloud, domains: vec!["own.test".into(), "cloud.test".into()] };
    look(&zone, &hosts)
}

/// Takes some bytes for a guest's query and for a resolver's answer. Returns whether they are the
/// former.
#[cfg_attr(not(fuzzing), allow(unreachable_pub))]
pub fn read_message(bytes: &[u8]) -> bool {
    let (mut cache, now) = (Cache::default(), Instant::now());
    cache.put(Vec::new(), bytes, now);
    assert!(cache.get(&[], now).is_none_or(|answer| answer == bytes));
    let Ok(question) = Question::parse(bytes) else { return false };
    answer_locally(&question);
    has_name(&question);
    question.check_answer(bytes, 0);
    question.adopt(bytes.into());
    assert!(question.truncated().is_none_or(|answer| question.fits(&answer, 512)));
    assert!(question.for_resolver().is_none_or(|query| Question::parse(&query).is_ok()));
    true
}

/// Gives frames to one connection, which echoes its queries. Returns whether it sent anything.
#[cfg_attr(not(fuzzing), allow(unreachable_pub))]
pub fn read_segments<'a>(frames: impl IntoIterator<Item = &'a [u8]>) -> bool {
    let (mut connection, mut now, mut has_sent) = (None, Instant::now(), false);
    for frame in frames {
        let Some((envelope, Body::Tcp(packet))) = frame::parse(frame) else { continue };
        // The settings allow no other.
        if !is_unicast(envelope.to.ip()) {
            continue;
        }
        let connection =
            connection.get_or_insert_with(|| Connection::new(envelope, 1280, true, now));
        connection.receive(packet, now);
        while let Some(query) = connection.advance(now) {
            connection.answer(Some(query), now);
        }
        has_sent |= !connection.take_frames().is_empty();
        now += Duration::from_millis(300);
    }
    has_sent
}
