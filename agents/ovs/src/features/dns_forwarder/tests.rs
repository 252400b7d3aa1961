use std::net::SocketAddr;
use std::time::{Duration, Instant};

use hickory_proto::op::{Edns, Message, OpCode, Query, ResponseCode};
use hickory_proto::rr::rdata::opt::EdnsOption;
use hickory_proto::rr::rdata::{CNAME, SOA};
use hickory_proto::rr::{DNSClass, Name, RData, Record, RecordType};
use neutron_types::MacAddr;
use proptest::prelude::*;
use tokio::net::UdpSocket;

use super::cache::Cache;
use super::lookups::is_within_share;
use super::question::{Question, framed};
use super::sample;
use super::tcp::{Connection, IDLE_TIMEOUT};
use super::upstream::Resolvers;
use crate::features::responder::frame::{self, Body, Endpoint, Envelope};

fn query(name: &str, kind: RecordType) -> Message {
    let mut message = Message::query();
    message.add_query(Query::query(Name::from_ascii(name).unwrap(), kind));
    message
}

fn question(message: &Message) -> Question {
    Question::parse(&message.to_vec().unwrap()).unwrap()
}

fn answer(query: Message, ttl: u32, address: [u8; 4]) -> Vec<u8> {
    let data = RData::from(std::net::IpAddr::from(address));
    let mut message = query.into_response();
    message.add_answer(Record::from_rdata(message.queries[0].name.clone(), ttl, data));
    message.to_vec().unwrap()
}

#[test]
fn ports_have_their_own_names_and_can_take_no_others() {
    use RecordType::{A, AAAA, MX, PTR};
    let cases = [
        ("WEB.Cloud.test.", A, Some("10.0.0.5 10.0.0.6")),
        ("web.own.test.", AAAA, Some("2001:db8::5")),
        ("web.", AAAA, Some("2001:db8::5")),
        ("host-2001-db8--5.cloud.test.", AAAA, Some("2001:db8::5")),
        ("host-10-0-0-7.cloud.test.", A, Some("10.0.0.7")),
        ("host-10-0-0-7.", AAAA, Some("")),
        ("6.0.0.10.in-addr.arpa.", PTR, Some("web.own.test.")),
        ("7.0.0.10.in-addr.arpa.", PTR, Some("host-10-0-0-7.own.test.")),
        ("www.example.org.cloud.test.", A, Some("10.0.0.9")),
        ("www.example.org.", A, None),
        ("host-10-0-0-99.cloud.test.", A, None),
        ("99.0.0.10.in-addr.arpa.", PTR, None),
        ("webcloud.test.", A, None),
        ("web.cloud.test.", MX, None),
        (".", A, None),
        ("localhost.", A, None),
    ];
    for (name, kind, expected) in cases {
        let answer = sample::answer_locally(&question(&query(name, kind)));
        let texts =
            answer.map(|it| Vec::from_iter(it.answers.iter().map(|it| it.data.to_string())));
        assert_eq!(texts.map(|it| it.join(" ")).as_deref(), expected, "{name} {kind}");
    }
}

#[test]
fn a_ports_name_and_the_domains_above_it_exist_for_every_type() {
    let has_name = |name: &&str| sample::has_name(&question(&query(name, RecordType::HTTPS)));
    let existing = [
        "Web.own.test.",
        "web.",
        "cloud.test.",
        "example.org.cloud.test.",
        "7.0.0.10.in-addr.arpa.",
    ];
    let others = ["db.own.test.", "org.", "ample.org.cloud.test.", "99.0.0.10.in-addr.arpa.", "."];
    assert!(existing.iter().all(has_name) && !others.iter().any(has_name));

    let empty = sample::answer_locally(&question(&query("host-10-0-0-7.", RecordType::AAAA)));
    let [soa] = &empty.unwrap().authorities[..] else { panic!("no SOA record") };
    assert_eq!((soa.record_type(), soa.ttl), (RecordType::SOA, 0));
}

#[test]
fn an_error_has_an_opt_record_if_its_query_had_one() {
    for has_edns in [false, true] {
        let mut message = Message::query();
        message.metadata.recursion_desired = true;
        message.edns = has_edns.then(Edns::new);
        let error = Question::parse(&message.to_vec().unwrap()).unwrap_err().unwrap();
        let error = Message::from_vec(&error).unwrap();
        assert_eq!((error.edns.is_some(), error.metadata.recursion_desired), (has_edns, true));
    }
}

#[test]
fn a_forwarded_answer_has_our_opt_record_and_claims_no_authority() {
    let mut asked = query("example.test.", RecordType::A);
    asked.edns.insert(Edns::new()).set_dnssec_ok(true);
    let adopt = |edit: fn(&mut Message)| {
        let mut theirs = Message::from_vec(&answer(asked.clone(), 9, [1; 4])).unwrap();
        theirs.metadata.authoritative = true;
        let edns = theirs.edns.insert(Edns::new()).set_max_payload(4096);
        edns.options_mut().insert(EdnsOption::Unknown(3, b"resolver7".into()));
        edit(&mut theirs);
        Some(Message::from_vec(&question(&asked).adopt(theirs.to_vec().unwrap())?).unwrap())
    };
    for ours in [adopt(|_| ()).unwrap(), adopt(|it| it.edns = None).unwrap()] {
        let edns = ours.edns.unwrap();
        assert_eq!((edns.max_payload(), edns.flags().dnssec_ok), (1232, true));
        assert!(edns.options().as_ref().is_empty());
        assert_eq!((ours.answers.len(), ours.metadata.authoritative), (1, false));
    }
    assert!(adopt(|it| it.metadata.response_code = ResponseCode::BADVERS).is_none());
    let old = adopt(|it| (it.edns, it.metadata.response_code) = (None, ResponseCode::FormErr));
    assert!(old.unwrap().edns.is_none());
}

#[test]
fn a_denial_is_cached_only_for_as_long_as_its_soa_record_says() {
    let (asked, start) = (query("example.test.", RecordType::A), Instant::now());
    let record = |data| Record::from_rdata(asked.queries[0].name.clone(), 200, data);
    for code in [ResponseCode::NXDomain, ResponseCode::NoError] {
        let mut denial = asked.clone().into_response();
        denial.metadata.response_code = code;
        denial.add_answer(record(RData::CNAME(CNAME(Name::root()))));
        let is_kept = |denial: &Message, seconds| {
            let (mut cache, ours) =
                (Cache::default(), question(&asked).adopt(denial.to_vec().unwrap()));
            cache.put(Vec::new(), &ours.unwrap(), start);
            cache.get(&[], start + Duration::from_secs(seconds)).is_some()
        };
        assert!(!is_kept(&denial, 0));
        denial.add_authority(record(RData::SOA(SOA::new(
            Name::root(),
            Name::root(),
            1,
            1,
            1,
            1,
            30,
        ))));
        assert!(is_kept(&denial, 29) && !is_kept(&denial, 30));
    }
}

#[test]
fn only_plain_queries_reach_a_resolver() {
    let error = |edit: fn(&mut Message)| {
        let mut message = query("example.test.", RecordType::A);
        edit(&mut message);
        let error = Question::parse(&message.to_vec().unwrap()).unwrap_err()?;
        Some(u16::from(Message::from_vec(&error).unwrap().metadata.response_code))
    };
    let code = |code: ResponseCode| Some(code.into());
    assert_eq!(error(|it| *it = it.clone().into_response()), None);
    assert_eq!(error(|it| it.metadata.op_code = OpCode::Update), code(ResponseCode::NotImp));
    assert_eq!(error(|it| it.queries.clear()), code(ResponseCode::FormErr));
    assert_eq!(
        error(|it| it.queries[0].query_type = RecordType::AXFR),
        code(ResponseCode::Refused)
    );
    assert_eq!(error(|it| it.queries[0].query_class = DNSClass::CH), code(ResponseCode::Refused));
    assert_eq!(
        error(|it| _ = it.edns.insert(Edns::new()).set_version(1)),
        code(ResponseCode::BADVERS)
    );
}

#[test]
fn a_resolver_sees_the_dnssec_flag_but_no_option_of_the_guests() {
    let mut message = query("example.test.", RecordType::A);
    let edns = message.edns.insert(Edns::new()).set_dnssec_ok(true).set_max_payload(4096);
    edns.options_mut().insert(EdnsOption::Unknown(10, vec![7; 8]));
    let question = question(&message);
    let edns = Message::from_vec(&question.for_resolver().unwrap()).unwrap().edns.unwrap();
    assert!(edns.flags().dnssec_ok && edns.options().as_ref().is_empty());
    assert!(question.fits(&[0; 1232], 1400) && !question.fits(&[0; 1233], 1400));
    assert!(!question.fits(&[0; 1001], 1000));
}

#[test]
fn an_option_that_cannot_be_read_is_ignored() {
    // What `dig +subnet=0` sends: a client subnet of no family.
    let (mut message, mut edns) = (query("example.org.", RecordType::A), Edns::new());
    edns.options_mut().insert(EdnsOption::Unknown(8, vec![0; 4]));
    message.set_edns(edns);
    assert!(question(&message).for_resolver().is_some());
}

#[test]
fn a_cached_answer_ages_and_the_cache_stays_small() {
    let (mut cache, start) = (Cache::default(), Instant::now());
    let answer = |ttl| answer(query("example.test.", RecordType::A), ttl, [192, 0, 2, 1]);
    let ttl = |cache: &Cache, seconds| {
        let answer = cache.get(b"first", start + Duration::from_secs(seconds))?;
        Some(Message::from_vec(&answer).unwrap().answers[0].ttl)
    };
    cache.put(b"first".into(), &answer(0), start);
    assert_eq!(ttl(&cache, 0), None);
    cache.put(b"first".into(), &answer(60), start);
    assert_eq!((ttl(&cache, 10), ttl(&cache, 60)), (Some(50), None));
    (0..200).for_each(|n| cache.put(vec![n], &answer(60), start));
    assert_eq!(ttl(&cache, 0), None);
}

#[test]
fn greedy_ports_leave_room_for_a_modest_one() {
    let mut held = [0; 20];
    for port in (0..held.len()).cycle().take(10_000) {
        held[port] += usize::from(is_within_share(held[port], held.iter().sum(), 512));
    }
    assert!(is_within_share(4, held.iter().sum::<usize>() + 4, 512));
}

#[tokio::test]
async fn a_silent_resolver_and_a_wrong_answer_are_passed_over() {
    let bind = async || UdpSocket::bind("127.0.0.1:0").await.unwrap();
    let (silent, sound) = (bind().await, bind().await);
    let addresses: [SocketAddr; 2] = [&silent, &sound].map(|it| it.local_addr().unwrap());
    let resolvers =
        Resolvers { addresses: addresses.into(), timeout: Duration::from_secs(600), preferred: 0 };
    let serve = async {
        let mut buffer = [0; 512];
        let (length, peer) = sound.recv_from(&mut buffer).await.unwrap();
        let asked = Message::from_vec(&buffer[..length]).unwrap();
        let (mut other_id, mut other_name) = (asked.clone(), asked.clone());
        other_id.metadata.id ^= 1;
        other_name.queries[0].name = Name::root();
        silent.send_to(&answer(asked.clone(), 1, [6; 4]), peer).await.unwrap();
        for (message, address) in [(other_id, [6; 4]), (other_name, [6; 4]), (asked, [1; 4])] {
            sound.send_to(&answer(message, 1, address), peer).await.unwrap();
        }
    };
    let question = question(&query("example.test.", RecordType::A));
    let query = question.for_resolver().unwrap();
    let (found, ()) = tokio::join!(resolvers.ask(&question, &query), serve);
    let (answer, place) = found.unwrap();
    assert!(answer.ends_with(&[1; 4]) && place == 1);
}

/// A guest's SYN.
fn syn() -> Vec<u8> {
    let end =
        |last, port| Endpoint::new(MacAddr::new([2, 0, 0, 0, 0, last]), [10, 0, 0, last], port);
    let envelope = Envelope { from: end(5, 4000), to: end(1, 53) };
    let mut packet = vec![0x45, 0, 0, 40, 0, 0, 0, 0, 64, 6, 0, 0, 10, 0, 0, 5, 10, 0, 0, 1];
    packet.extend([15, 160, 0, 53, 0, 0, 0, 1, 0, 0, 0, 0, 0x50, 2, 16, 0, 0, 0, 0, 0]);
    smoltcp::wire::Ipv4Packet::new_unchecked(&mut packet).fill_checksum();
    envelope.ethernet(&packet)
}

#[test]
fn a_connection_is_reset_if_there_is_no_room_or_once_it_is_idle() {
    const FLAGS: usize = 14 + 20 + 13;
    let (syn, now) = (syn(), Instant::now());
    let Some((envelope, Body::Tcp(packet))) = frame::parse(&syn) else { panic!("no segment") };
    let state = |connection: &mut Connection| {
        let is_reset = connection.take_frames().pop().unwrap()[FLAGS] & 4 != 0;
        (is_reset, connection.is_open())
    };
    let [mut welcome, mut surplus] =
        [true, false].map(|it| Connection::new(envelope, 1280, it, now));
    welcome.receive(packet, now);
    surplus.receive(packet, now);
    assert_eq!((state(&mut welcome), state(&mut surplus)), ((false, true), (true, false)));
    welcome.advance(now + IDLE_TIMEOUT);
    assert_eq!(state(&mut welcome), (true, false));
}

#[test]
fn a_connections_queries_are_answered_in_any_order_and_before_it_closes() {
    const TCP: usize = 14 + 20;
    const FIN: u8 = 1;
    let (syn, now) = (syn(), Instant::now());
    let Some((envelope, Body::Tcp(packet))) = frame::parse(&syn) else { panic!("no segment") };
    let mut connection = Connection::new(envelope, 1280, true, now);
    connection.receive(packet, now);
    let theirs =
        smoltcp::wire::TcpPacket::new_unchecked(connection.take_frames()[0].split_off(TCP));

    // One segment ends the handshake, has two queries, and closes the guest's side.
    let mut segment = [packet, &framed(b"slow"), &framed(b"quick")].concat();
    let mut tcp = smoltcp::wire::TcpPacket::new_unchecked(&mut segment[20..]);
    tcp.clear_flags();
    tcp.set_ack(true);
    tcp.set_fin(true);
    tcp.set_seq_number(theirs.ack_number());
    tcp.set_ack_number(theirs.seq_number() + 1);
    let length = segment.len() as u16;
    let mut ip = smoltcp::wire::Ipv4Packet::new_unchecked(&mut segment);
    ip.set_total_len(length);
    ip.fill_checksum();
    connection.receive(&segment, now);

    let queries = Vec::from_iter(std::iter::from_fn(|| connection.advance(now)));
    assert_eq!(queries, [&b"slow"[..], b"quick"]);
    for (answer, is_last) in [(&b"quick"[..], false), (b"slow", true)] {
        connection.answer(Some(answer.into()), now);
        connection.advance(now);
        let frames = connection.take_frames();
        assert!(frames.iter().any(|frame| frame.ends_with(&framed(answer))));
        assert_eq!(frames.iter().any(|frame| frame[TCP + 13] & FIN != 0), is_last);
    }
}

proptest! {
    #[test]
    fn no_damage_to_a_message_causes_a_panic(
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..4),
    ) {
        let mut asked = query("web.cloud.test.", RecordType::A);
        asked.set_edns(Edns::new());
        let damaged = |mut bytes: Vec<u8>| {
            damage.iter().for_each(|(place, byte)| *place.get_mut(&mut bytes) = *byte);
            bytes
        };
        sample::read_message(&damaged(asked.to_vec().unwrap()));
        sample::read_message(&damaged(answer(asked, 9, [1; 4])));
        sample::read_segments([&syn()[..], &damaged(syn())]);
    }
}
