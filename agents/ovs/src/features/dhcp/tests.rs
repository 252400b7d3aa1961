use std::collections::BTreeMap;
use std::net::{Ipv4Addr, Ipv6Addr};

use agent_rpc::api::Ipv6Mode;
use dhcproto::v4::MessageType::{Ack, Discover, Inform, Nak, Offer, Request};
use dhcproto::{Decodable, Encodable, v4, v6};
use neutron_types::MacAddr;
use proptest::prelude::*;
use serde_json::json;

use super::flows::Services;
use super::sample::{self, MAC, Sample};
use super::settings::{FOREVER, Times};
use super::{Answer, Outcome, advertisement, extra};
use crate::features::responder::frame::{self, Body, Endpoint, Envelope};

const OWN: [u8; 4] = [10, 0, 0, 5];
const GATEWAY: [u8; 4] = [10, 0, 0, 1];
const NONE: [u8; 4] = [0; 4];
const OWN_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 5);

fn frame4(kind: v4::MessageType, ciaddr: [u8; 4], options: &[(u8, &[u8])]) -> Vec<u8> {
    let none = Ipv4Addr::UNSPECIFIED;
    let header = v4::Message::new_with_id(7, ciaddr.into(), none, none, none, &MAC.octets());
    let mut message = [header.to_vec().unwrap(), vec![53, 1, kind.into()]].concat();
    for (code, value) in options {
        message.extend([*code, value.len() as u8].iter().chain(*value));
    }
    let to = Endpoint::new(MacAddr::BROADCAST, Ipv4Addr::BROADCAST, 67);
    Envelope { from: Endpoint::new(MAC, ciaddr, 68), to }.udp(&message)
}

fn frame6(kind: u8, options: &[(u16, &[u8])]) -> Vec<u8> {
    let mut message = vec![kind, 1, 2, 3];
    for (code, value) in [(1, &b"duid"[..])].iter().chain(options) {
        message.extend([&code.to_be_bytes(), &(value.len() as u16).to_be_bytes(), *value].concat());
    }
    let servers = super::v6::ALL_SERVERS;
    let to = Endpoint::new(advertisement::multicast_mac(servers), servers, 547);
    Envelope { from: Endpoint::new(MAC, MAC.link_local(), 546), to }.udp(&message)
}

fn exchange(sample: &Sample, request: &[u8]) -> Option<(Envelope, Vec<u8>)> {
    let reply = Answer::to(&sample.client(), request).frame?;
    let Some((envelope, Body::Udp(message))) = frame::parse(&reply) else { panic!("no datagram") };
    Some((envelope, message.into()))
}

struct Reply4 {
    to: Endpoint,
    length: usize,
    header: v4::Message,
    options: BTreeMap<u8, Vec<u8>>,
    instances: Vec<(u8, Vec<u8>)>,
}

fn ask4(sample: &Sample, request: &[u8]) -> Option<Reply4> {
    let (envelope, message) = exchange(sample, request)?;
    let (mut options, mut instances) = (BTreeMap::<u8, Vec<u8>>::new(), Vec::new());
    for (bit, mut rest) in [(0, &message[240..]), (1, &message[108..236]), (2, &message[44..108])] {
        while let [code @ 1..=254, length, tail @ ..] = rest
            && (bit == 0 || options.get(&52).is_some_and(|it| it[0] & bit != 0))
        {
            let value;
            (value, rest) = tail.split_at((*length).into());
            options.entry(*code).or_default().extend(value);
            instances.push((*code, value.to_vec()));
        }
    }
    let header = v4::Message::from_bytes(&message).unwrap();
    Some(Reply4 { to: envelope.to, length: message.len(), header, options, instances })
}

fn offer(sample: &Sample, options: &[(u8, &[u8])]) -> Reply4 {
    ask4(sample, &frame4(Discover, NONE, options)).unwrap()
}

fn ask6(sample: &Sample, kind: u8, options: &[(u16, &[u8])]) -> Option<v6::Message> {
    Some(v6::Message::from_bytes(&exchange(sample, &frame6(kind, options))?.1).unwrap())
}

fn association(address: Option<Ipv6Addr>) -> Vec<u8> {
    let held = address.map(|it| [&[0, 5, 0, 24], &it.octets()[..], &[9; 8]].concat());
    [vec![0, 0, 0, 7], vec![9; 8], held.unwrap_or_default()].concat()
}

/// The timers of a reply's association, and its addresses with their lifetimes.
fn leases(reply: &v6::Message) -> ((u32, u32), BTreeMap<Ipv6Addr, u32>) {
    let Some(v6::DhcpOption::IANA(ia)) = reply.opts().get(v6::OptionCode::IANA) else { panic!() };
    let addresses = ia.opts.iter().filter_map(|option| match option {
        v6::DhcpOption::IAAddr(it) => Some((it.addr, it.valid_life)),
        _ => None,
    });
    ((ia.t1, ia.t2), addresses.collect())
}

fn status(reply: &v6::Message) -> Option<v6::Status> {
    match reply.opts().get(v6::OptionCode::StatusCode)? {
        v6::DhcpOption::StatusCode(code) => Some(code.status),
        _ => None,
    }
}

#[test]
fn each_state_of_a_client_gets_the_answer_of_rfc_2131() {
    let (sample, other) = (Sample::new(), [10, 0, 0, 6]);
    let ask = |kind, ciaddr, options: &[(u8, &[u8])]| {
        let reply = ask4(&sample, &frame4(kind, ciaddr, options))?;
        let (yiaddr, has_time) = (reply.header.yiaddr().octets(), reply.options.contains_key(&51));
        Some((reply.options[&53][0].into(), yiaddr, has_time, reply.to.mac == MAC))
    };
    let (granted, refused) = (Some((Ack, OWN, true, true)), Some((Nak, NONE, false, false)));
    assert_eq!(ask(Discover, NONE, &[(50, &other)]), Some((Offer, OWN, true, true)));
    assert_eq!(ask(Request, NONE, &[(50, &OWN), (54, &GATEWAY)]), granted);
    assert_eq!(ask(Request, NONE, &[(50, &OWN)]), granted);
    assert_eq!(ask(Request, OWN, &[]), granted);
    assert_eq!(ask(Request, NONE, &[(50, &other), (54, &GATEWAY)]), refused);
    assert_eq!(ask(Request, NONE, &[(50, &other)]), refused);
    assert_eq!(ask(Request, other, &[]), refused);
    assert_eq!(ask(Request, NONE, &[(50, &OWN), (54, &other)]), None);
    assert_eq!(ask(Inform, OWN, &[]), Some((Ack, NONE, false, true)));
    assert_eq!(ask(Inform, other, &[]), Some((Ack, NONE, false, true)));
    assert_eq!(ask(Inform, [10, 9, 0, 5], &[]), None);
    assert_eq!(ask(Offer, NONE, &[]), None);

    let decline = |server: [u8; 4]| {
        let request = frame4(v4::MessageType::Decline, NONE, &[(50, &OWN), (54, &server)]);
        Answer::to(&sample.client(), &request).outcome
    };
    assert_eq!([GATEWAY, other].map(decline), [Outcome::Declined, Outcome::Ignored]);
}

#[test]
fn every_reply_returns_the_client_identifier() {
    for id in [&[1, 2, 3][..], &[7; 255]] {
        for (kind, wanted) in [(Discover, OWN), (Request, OWN), (Request, GATEWAY)] {
            let request = frame4(kind, NONE, &[(50, &wanted), (61, id)]);
            let reply = ask4(&Sample::new(), &request).unwrap();
            assert!(reply.options[&61] == id && reply.length <= 548);
            assert_eq!(reply.options.contains_key(&3), wanted == OWN);
            assert!(reply.options.get(&121).is_none_or(|it| it.ends_with(&[0, 10, 0, 0, 1])));
        }
    }
    assert!(!offer(&Sample::new(), &[]).options.contains_key(&61));
}

#[test]
fn a_requests_options_may_be_split_and_may_spill_into_the_fixed_fields() {
    let mut request = frame4(Discover, NONE, &[(61, b"a"), (52, &[3]), (61, b"b")]);
    request[42 + 108..][..4].copy_from_slice(&[61, 1, b'c', 255]);
    request[42 + 44..][..4].copy_from_slice(&[61, 1, b'd', 255]);
    assert_eq!(ask4(&Sample::new(), &request).unwrap().options[&61], b"abcd");
}

#[test]
fn options_come_in_the_order_asked_for_but_the_mask_before_the_router() {
    let asked = [15, 3, 121, 12, 1, 26];
    let codes = offer(&Sample::new(), &[(55, &asked)]).instances.into_iter().map(|it| it.0);
    assert_eq!(Vec::from_iter(codes.take(8)), [53, 54, 15, 1, 3, 121, 12, 26]);
}

#[test]
fn a_long_option_comes_in_several_instances() {
    let mut sample = Sample::new();
    sample.add_option(4, "domain-search", &["a"; 100].join(","));
    let reply = offer(&sample, &[(55, &[119]), (57, &[5, 220])]);
    assert_eq!(reply.options[&119], b"\x01a\0".repeat(100));
}

#[test]
fn a_message_in_another_clients_name_gets_no_answer() {
    // The last bytes of the frame's source and of `chaddr`, then `hlen` and `giaddr`.
    for offset in [11, 42 + 33, 42 + 2, 42 + 24] {
        let mut request = frame4(Discover, NONE, &[]);
        request[offset] ^= 0x40;
        assert!(ask4(&Sample::new(), &request).is_none(), "{offset}");
    }
}

#[test]
fn an_option_that_the_library_dislikes_hides_no_later_one() {
    let reply = offer(&Sample::new(), &[(12, &[0xff]), (81, &[]), (55, &[15])]);
    assert_eq!(reply.options[&15], b"cloud.test");
    assert!(!reply.options.contains_key(&121));
}

#[test]
fn metadata_is_on_the_link_unless_a_router_must_carry_it() {
    let mut sample = Sample::new();
    let routes = |sample: &Sample| offer(sample, &[]).options[&121].clone();
    let metadata = |hop: [u8; 4]| [&[32, 169, 254, 169, 254], &hop[..]].concat();
    let default = [0, 10, 0, 0, 1];
    assert_eq!(routes(&sample), [&metadata(GATEWAY)[..], &default].concat());
    sample.settings.has_metadata = true;
    assert_eq!(routes(&sample), [&metadata(NONE)[..], &default].concat());
    (sample.settings.has_metadata, sample.subnets[1].gateway_ip) = (false, None);
    assert_eq!(routes(&sample), metadata(NONE));
    let options = offer(&sample, &[]).options;
    assert_eq!((&options[&54][..], options.get(&3)), (&[169, 254, 169, 254][..], None));
}

#[test]
fn the_default_route_follows_a_ports_own_router() {
    for (router, last) in [("10.0.0.9", &[0, 10, 0, 0, 9][..]), ("", &[254, 10, 0, 0, 1])] {
        let mut sample = Sample::new();
        sample.add_option(4, "router", router);
        assert!(offer(&sample, &[]).options[&121].ends_with(last));
    }
}

#[test]
fn a_long_reply_spills_into_the_fixed_fields_and_keeps_the_default_route() {
    let mut sample = Sample::new();
    let route = |n| json!({"destination": format!("10.{n}.0.0/24"), "nexthop": "10.0.0.9"});
    sample.subnets[1].host_routes =
        (1..60).map(|n| serde_json::from_value(route(n)).unwrap()).collect();
    sample.add_option(4, "root-path", &"x".repeat(100));
    let reply = offer(&sample, &[(55, &[17, 15, 121])]);
    let first = &reply.instances.iter().find(|it| it.0 == 121).unwrap().1;
    assert!(reply.length <= 548 && first.ends_with(&[0, 10, 0, 0, 1]));
    assert_eq!((reply.options[&17].len(), &reply.options[&15][..]), (100, &b"cloud.test"[..]));
    let roomy = offer(&sample, &[(55, &[121, 249, 17]), (57, &[5, 220])]);
    assert!(roomy.options.contains_key(&249) && !roomy.options.contains_key(&52));
    assert_eq!(roomy.options[&121].len(), 59 * 8 + 9 + 5, "every route has come");
    let windows = offer(&sample, &[(55, &[121, 249]), (57, &[5, 220]), (60, b"MSFT 5.0")]).options;
    assert_eq!(windows[&121], windows[&249]);
}

#[test]
fn firmware_and_ipxe_each_get_their_own_boot_file() {
    let mut sample = Sample::new();
    sample.add_option(4, "tag:!ipxe,67", "undionly.kpxe");
    sample.add_option(4, "tag:ipxe,bootfile-name", "http://10.0.0.9/boot.ipxe");
    sample.add_option(4, "server-ip-address", "10.0.0.9");
    sample.add_option(4, "tag:ipxe,encap:175,190", "user");
    let firmware = offer(&sample, &[(55, &[1])]);
    assert_eq!(firmware.header.fname(), Some(&b"undionly.kpxe\0"[..]));
    assert_eq!(firmware.header.siaddr().octets(), [10, 0, 0, 9]);
    let ipxe = offer(&sample, &[(55, &[67, 175]), (175, &[1])]).options;
    assert_eq!(ipxe[&67], b"http://10.0.0.9/boot.ipxe");
    assert_eq!(ipxe[&175], b"\xbe\x04user\xff");
}

#[test]
fn values_are_read_as_dnsmasq_reads_them() {
    let cases: [(&str, u8, &str, &[u8]); 11] = [
        ("ntp-server", 42, "10.0.0.8, 10.0.0.9", &[10, 0, 0, 8, 10, 0, 0, 9]),
        ("mtu", 26, "1300", &[5, 20]),
        ("time-offset", 2, "-1", &[255; 4]),
        ("T1", 58, "2m", &[0, 0, 0, 120]),
        ("66", 66, "10.0.0.9", b"10.0.0.9"),
        ("domain-search", 119, "a.b,c", b"\x01a\x01b\0\x01c\0"),
        ("121", 121, "10.1.0.0/16,10.0.0.9", &[16, 10, 1, 10, 0, 0, 9]),
        ("224", 224, "300", &[1, 44]),
        ("224", 224, "1i", &[0, 0, 0, 1]),
        ("224", 224, "01:a:ff", &[1, 10, 255]),
        ("224", 224, r#""1, \"2\"\n""#, b"1, \"2\"\n"),
    ];
    for (name, code, text, bytes) in cases {
        let mut sample = Sample::new();
        sample.add_option(4, name, text);
        assert_eq!(offer(&sample, &[]).options[&code], bytes, "{name}={text}");
    }
}

#[test]
fn the_unspecified_address_stands_for_the_servers_own() {
    let mut sample = Sample::new();
    sample.add_option(4, "dns-server", "0.0.0.0,10.0.0.53");
    sample.add_option(4, "ntp-server", "0.0.0.0");
    sample.add_option(6, "dns-server", "[::]");
    let name_servers = |sample: &Sample| {
        ask6(sample, 11, &[(6, &[0, 23])])
            .unwrap()
            .opts()
            .get(v6::OptionCode::DomainNameServers)
            .cloned()
    };
    let options = offer(&sample, &[]).options;
    assert_eq!((&options[&6][..], &options[&42][..]), (&[10, 0, 0, 53][..], &GATEWAY[..]));
    assert_eq!(name_servers(&sample), None);

    let forwarder: Ipv6Addr = "fd00::254".parse().unwrap();
    sample.settings.name_servers = vec![[169, 254, 0, 53].into(), forwarder.into()];
    assert_eq!(offer(&sample, &[]).options[&6], [169, 254, 0, 53, 10, 0, 0, 53]);
    assert_eq!(name_servers(&sample), Some(v6::DhcpOption::DomainNameServers(vec![forwarder])));
}

#[test]
fn a_bad_extra_option_is_named_and_changes_nothing() {
    let (plain, long) = (offer(&Sample::new(), &[]).options, "x".repeat(1025));
    let names = ["54", "0", "256", "nonsense", "3,tag:a", "encap:255,1", "vendor:a,255"];
    let values =
        [("router", "x"), ("router", "::1"), ("mtu", "70000"), ("67", "a\nb"), ("67", &long)];
    for (name, value) in names.map(|name| (name, "1")).into_iter().chain(values) {
        let mut sample = Sample::new();
        sample.add_option(4, name, value);
        assert_eq!(extra::refusals(sample.client().extra_options()).count(), 1, "{name}={value}");
        assert_eq!(offer(&sample, &[]).options, plain);
    }
}

#[test]
fn dhcpv6_gives_our_own_times_and_withdraws_a_wrong_address() {
    let (sample, wrong) = (Sample::new(), Ipv6Addr::LOCALHOST);
    let advertise = ask6(&sample, 1, &[(3, &association(None)), (6, &[0, 24])]).unwrap();
    assert_eq!(advertise.msg_type(), v6::MessageType::Advertise);
    assert_eq!(leases(&advertise), ((43200, 75600), [(OWN_V6, 86400)].into()));
    let search = v6::DhcpOption::DomainSearchList(vec!["cloud.test.".parse().unwrap()]);
    assert_eq!(advertise.opts().get(v6::OptionCode::DomainSearchList), Some(&search));
    let rapid = ask6(&sample, 1, &[(3, &association(None)), (14, &[])]).unwrap();
    assert_eq!(rapid.msg_type(), v6::MessageType::Reply);
    let rebound = ask6(&sample, 6, &[(3, &association(Some(wrong)))]).unwrap();
    assert_eq!(leases(&rebound).1, [(OWN_V6, 86400), (wrong, 0)].into());

    let confirm = |address| status(&ask6(&sample, 4, &[(3, &association(address))])?);
    assert_eq!(confirm(Some(OWN_V6)), Some(v6::Status::Success));
    assert_eq!((confirm(Some(wrong)), confirm(None)), (Some(v6::Status::NotOnLink), None));
    assert_eq!(status(&ask6(&sample, 1, &[]).unwrap()), Some(v6::Status::NoAddrsAvail));
}

/// Each association of a reply: its option's code, its T1, and its status unless that is success.
fn associations(reply: &v6::Message) -> Vec<(u16, Option<u32>, Option<v6::Status>)> {
    let each = reply.opts().iter().filter_map(|option| {
        let (code, t1, inside) = match option {
            v6::DhcpOption::IANA(ia) => (3, Some(ia.t1), &ia.opts),
            v6::DhcpOption::IATA(ia) => (4, None, &ia.opts),
            v6::DhcpOption::IAPD(ia) => (25, Some(ia.t1), &ia.opts),
            _ => return None,
        };
        let status = inside.iter().find_map(|option| match option {
            v6::DhcpOption::StatusCode(code) => Some(code.status),
            _ => None,
        });
        Some((code, t1, status))
    });
    each.collect()
}

#[test]
fn each_association_gets_the_answer_of_rfc_8415() {
    use v6::Status::{NoAddrsAvail, NoBinding, NoPrefixAvail, NotOnLink};
    let (sample, t1) = (Sample::new(), Some(43200));
    let server = [&[0, 3, 0, 1], &sample.settings.mac.octets()[..]].concat();
    let ask = |kind, options: &[(u16, &[u8])]| {
        associations(&ask6(&sample, kind, &[&[(2, &server[..])], options].concat()).unwrap())
    };
    let holding = |address: &str| association(address.parse().ok());
    assert_eq!(
        ask(3, &[(3, &holding("2001:db8::9")), (4, &[0; 4]), (25, &[0; 12])]),
        [(3, t1, None), (4, None, Some(NoAddrsAvail)), (25, t1, Some(NoPrefixAvail))]
    );
    assert_eq!(ask(3, &[(3, &holding("::"))]), [(3, t1, None)]);
    assert_eq!(ask(3, &[(3, &holding("2001:db9::5"))]), [(3, Some(0), Some(NotOnLink))]);
    for release_or_decline in [8, 9] {
        assert_eq!(ask(release_or_decline, &[(3, &holding("2001:db8::5"))]), []);
        let unknown = ask(release_or_decline, &[(3, &holding("2001:db8::9"))]);
        assert_eq!(unknown, [(3, Some(0), Some(NoBinding))]);
    }

    // An address stays in the association that has it.
    let rebound = ask6(&sample, 6, &[(3, &[0; 12]), (3, &holding("2001:db8::5"))]).unwrap();
    let is_holder = |option: &v6::DhcpOption| matches!(option, v6::DhcpOption::IANA(it) if it.id == 7 && it.opts.get(v6::OptionCode::StatusCode).is_none());
    assert!(rebound.opts().iter().any(is_holder));

    for (kind, options) in [(6, &[][..]), (11, &[(4, &[0; 4][..])]), (11, &[(25, &[0; 12][..])])] {
        assert_eq!(ask6(&sample, kind, options), None, "{kind} {options:?}");
    }
}

#[test]
fn dhcpv6_options_are_those_asked_for_in_the_forms_of_their_rfcs() {
    let mut sample = Sample::new();
    (sample.settings.times, sample.settings.domain) = (Times::new(120, 0, 0), Default::default());
    sample.add_option(6, "ntp-server", "[2001:db8::1],[2001:db8::2]");
    let values = |kind, asked: &[u8], code: u16| {
        let (_, reply) = exchange(&sample, &frame6(kind, &[(6, asked)])).unwrap();
        let (mut values, mut rest) = (Vec::new(), &reply[4..]);
        while let [high, low, _, length, tail @ ..] = rest {
            let value;
            (value, rest) = tail.split_at((*length).into());
            values.extend((u16::from_be_bytes([*high, *low]) == code).then(|| value.to_vec()));
        }
        values
    };
    assert_eq!(values(11, &[0, 32], 32), [600u32.to_be_bytes()]);
    assert!(values(1, &[0, 32], 32).is_empty() && values(11, &[], 56).is_empty());
    assert_eq!(Vec::from_iter(values(11, &[0, 56], 56).iter().map(Vec::len)), [20, 20]);
    assert_eq!(values(1, &[0, 39], 39), [b"\x01\x10host-2001-db8--5"]);
}

#[test]
fn only_a_valid_solicitation_is_answered_and_at_its_own_address() {
    const HOP_LIMIT: usize = 14 + 7;
    let solicit = |from: Ipv6Addr, rest: &[u8]| {
        let routers = advertisement::ALL_ROUTERS;
        let to = Endpoint::new(advertisement::multicast_mac(routers), routers, 0);
        Envelope { from: Endpoint::new(MAC, from, 0), to }.icmpv6(&[&[133], rest].concat())
    };
    let answered_at = |request: Vec<u8>| {
        let reply = Answer::to(&Sample::new().client(), &request).frame?;
        Some(frame::parse(&reply).unwrap().0.to.ip().to_string())
    };
    let (own, none) = (MAC.link_local(), Ipv6Addr::UNSPECIFIED);
    let with_source = |length| [&[0; 7][..], &[1, length], &MAC.octets()].concat();
    assert_eq!(answered_at(solicit(own, &with_source(1))), Some(own.to_string()));
    assert_eq!(answered_at(solicit(none, &[0; 7])).as_deref(), Some("ff02::1"));

    let mut routed = solicit(own, &[0; 7]);
    routed[HOP_LIMIT] -= 1;
    let malformed =
        [&[0; 6][..], &[1; 7], &with_source(0), &with_source(2)].map(|it| solicit(own, it));
    for request in malformed.into_iter().chain([routed, solicit(none, &with_source(1))]) {
        assert_eq!(answered_at(request), None);
    }
}

#[test]
fn a_subnet_that_awaits_its_prefix_is_not_advertised() {
    let mut sample = Sample::new();
    assert!(advertisement::frame(&sample.client()).is_some());
    sample.subnets[0].cidr = "::/64".parse().unwrap();
    sample.port.fixed_ips[0].ip = "::5".parse().unwrap();
    assert_eq!(advertisement::frame(&sample.client()), None);
}

#[test]
fn dhcpv6_renews_what_either_agent_gave_and_nothing_else() {
    let (sample, held) = (Sample::new(), association(Some(OWN_V6)));
    let renews = |head: &[u8], mac: MacAddr| {
        ask6(&sample, 5, &[(2, &[head, &mac.octets()].concat()), (3, &held)]).is_some()
    };
    assert!(renews(&[0, 3, 0, 1], sample.settings.mac));
    assert!(renews(&[0, 1, 0, 1, 9, 9, 9, 9], sample.settings.mac));
    assert!(!renews(&[0, 3, 0, 1], MAC));
}

#[test]
fn only_what_the_subnets_ask_for_is_served() {
    let mut sample = Sample::new();
    sample.subnets[0].ipv6_address_mode = Some(Ipv6Mode::Stateless);
    assert!(ask6(&sample, 11, &[]).is_some());
    assert_eq!(leases(&ask6(&sample, 1, &[(3, &association(None))]).unwrap()).1, [].into());
    sample.subnets[0].ipv6_address_mode = Some(Ipv6Mode::Slaac);
    (sample.subnets[0].ipv6_ra_mode, sample.subnets[1].enable_dhcp) = (None, false);
    let services = Services::of(&sample.client());
    assert!(services.v4.is_empty() && !services.has_v6);
    assert_eq!(advertisement::frame(&sample.client()), None);
}

#[test]
fn timers_always_come_in_order() {
    let times = |lease, renewal, rebinding| {
        let times = Times::new(lease, renewal, rebinding);
        (times.renewal, times.rebinding, times.lease)
    };
    assert_eq!(times(0, 0, 0), (60, 105, 120));
    assert_eq!(times(800, 900, 900), (400, 700, 800));
    assert_eq!(times(800, 0, 100), (50, 100, 800));
    assert_eq!(times(FOREVER, 5, 6), (FOREVER, FOREVER, FOREVER));
}

#[test]
fn a_ports_own_timers_are_put_in_order_too() {
    let timers = |name, value| {
        let mut sample = Sample::new();
        sample.add_option(4, name, value);
        let options = offer(&sample, &[]).options;
        [58, 59, 51].map(|code| u32::from_be_bytes(*options[&code].first_chunk().unwrap()))
    };
    assert_eq!(timers("T2", "100")[..2], [50, 100]);
    assert!(timers("T1", "2d").is_sorted_by(|earlier, later| earlier < later));
}

#[test]
fn a_guest_that_is_the_gateway_is_not_named_as_its_own_server() {
    let mut sample = Sample::new();
    assert_eq!(offer(&sample, &[]).options[&54], GATEWAY);
    sample.subnets[1].gateway_ip = Some(OWN.into());
    assert_eq!(offer(&sample, &[]).options[&54], [169, 254, 169, 254]);
}

#[test]
fn the_route_to_a_next_hop_comes_before_the_many_that_need_it() {
    let mut sample = Sample::new();
    let route = |to: &str, hop| json!({"destination": to, "nexthop": hop});
    let others = (0..59).map(|n| route(&format!("172.16.{n}.0/24"), "10.200.0.9"));
    let routes = [route("10.200.0.0/24", "0.0.0.0")].into_iter().chain(others);
    sample.subnets[1].host_routes = serde_json::from_value(routes.collect()).unwrap();
    let routes = &offer(&sample, &[(55, &[121])]).options[&121];
    assert!(routes.starts_with(&[24, 10, 200, 0, 0, 0, 0, 0]), "{routes:?}");
}

proptest! {
    #[test]
    fn no_damage_to_a_request_or_an_option_gives_a_bad_frame(
        is_v6: bool,
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..4),
        name in "(tag:!?ipxe,|encap:43,|vi-encap:9,)?[0-9]{1,3}",
        value in r#"[0-9a-f:./,"\\ bsi-]{0,12}"#,
    ) {
        let mut request = match is_v6 {
            true => frame6(6, &[(3, &association(Some(OWN_V6))), (16, &[]), (25, &[0; 12])]),
            false => frame4(Request, NONE, &[(50, &OWN), (57, &[2, 64]), (175, &[])]),
        };
        for (place, byte) in &damage {
            *place.get_mut(&mut request) = *byte;
        }
        prop_assert!(sample::answer(&request, &[(&name, &value)]) || !damage.is_empty());
    }
}
