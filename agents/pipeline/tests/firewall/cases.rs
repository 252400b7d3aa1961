//! Random policies and packets, and what the reference evaluator expects of them.
//!
//! The world is small, so that rules, members and packets often meet. The lab runs the same cases
//! against a real switch and a real kernel.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use agent_pipeline::firewall::log::{Event, RateLimit};
use agent_pipeline::firewall::{
    AddressPair, Datagram, Direction, Driver, FilteredPort, Frame, Group, Member, Payload, Policy,
    RawRule, Settings, Transport, Verdict,
};
use fastrand::Rng;
use ipnet::IpNet;
use neutron_types::{AddressGroupId, LocalVlan, MacAddr, PortId, RuleId, SecurityGroupId};
use ovs_lib::flow::OfPort;

/// Ends 1 to 4 are ports of one network. Each end's number is its OpenFlow port's.
pub(crate) const PORTS: [u8; 5] = [1, 2, 3, 4, STRANGER];
/// A port of another network, which must never hear anything.
pub(crate) const STRANGER: u8 = 5;
/// The way to every other host.
pub(crate) const UPLINK: u8 = 6;

const PERMITTED_TYPE: u16 = 0x88b5;
const SERVICE_PORTS: [u16; 8] = [1, 67, 1000, 1001, 1023, 1024, 1500, 65535];
const ICMP_TYPES: [[u8; 3]; 2] = [[8, 13, 3], [128, 1, 200]];

pub(crate) fn port_id(end: u8) -> PortId {
    PortId::from_u128(u128::from(end) << 120 | 0xabc << 96)
}

pub(crate) fn group_id(number: u8) -> SecurityGroupId {
    SecurityGroupId::from_u128(u128::from(number) << 120 | 0x5eed)
}

pub(crate) fn address_group_id(number: u8) -> AddressGroupId {
    AddressGroupId::from_u128(u128::from(number) << 112 | 0xadd)
}

pub(crate) fn mac(end: u8) -> MacAddr {
    MacAddr::new([0xfa, 0x16, 0x3e, 0, 0, end])
}

pub(crate) fn ip(v6: bool, end: u8) -> IpAddr {
    if v6 { [0xfd00, 0, 0, 0, 0, 0, 0, end.into()].into() } else { [10, 0, 0, end].into() }
}

/// A secured port with one address of each family, and no group.
pub(crate) fn plain_port(end: u8) -> FilteredPort {
    let vlan = LocalVlan::new(if end == STRANGER { 2 } else { 1 }).unwrap();
    let mut port = FilteredPort::new(OfPort::new(end.into()), vlan, mac(end));
    port.uplink = Some(OfPort::new(UPLINK.into()));
    port.fixed_ips = vec![ip(false, end), ip(true, end)];
    port
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn prefix(rng: &mut Rng, v6: bool) -> IpNet {
    let width: u8 = if v6 { 128 } else { 32 };
    let length = pick(rng, &[width, width, width - 1, width - 2, 1, 0]);
    IpNet::new(ip(v6, rng.u8(1..9)), length).unwrap()
}

fn pairs(rng: &mut Rng, end: u8) -> Vec<AddressPair> {
    let pair = |rng: &mut Rng| {
        let (owner, v6) = (pick(rng, &[end, end, 7, 7, 2]), rng.bool());
        AddressPair::new(mac(owner), prefix(rng, v6))
    };
    (0..pick(rng, &[0, 0, 1, 2])).map(|_| pair(rng)).collect()
}

#[derive(Debug, Clone)]
struct Rule {
    raw: RawRule<'static>,
    prefix: Option<String>,
}

fn rule(rng: &mut Rng) -> Rule {
    let v6 = rng.bool();
    let (id, direction) = (RuleId::from_u128(rng.u128(..)), pick(rng, &["ingress", "egress"]));
    let mut raw = RawRule::new(id, direction, if v6 { "IPv6" } else { "IPv4" });
    let protocols = ["any", "any", "tcp", "udp", "17", "sctp", "icmp", "vrrp", "nonsense"];
    raw.protocol = Some(pick(rng, &protocols));
    (raw.port_range_min, raw.port_range_max) = match raw.protocol {
        Some("any") => (None, None),
        _ if rng.u8(..3) == 0 => (None, None),
        Some("icmp") => (
            Some(pick(rng, &ICMP_TYPES[usize::from(v6)]).into()),
            pick(rng, &[None, Some(0), Some(4)]),
        ),
        _ => {
            let (a, b) = (pick(rng, &SERVICE_PORTS), pick(rng, &SERVICE_PORTS));
            (Some(a.min(b).into()), Some(a.max(b).into()))
        }
    };
    let mut text = None;
    match rng.u8(..6) {
        0 => text = Some(prefix(rng, v6).to_string()),
        1 | 2 => raw.remote_group = Some(group_id(rng.u8(1..4))),
        3 => raw.remote_address_group = Some(address_group_id(rng.u8(1..3))),
        _ => {}
    }
    Rule { raw, prefix: text }
}

/// The inputs of a policy, changed at random. The policy itself is only ever edited.
pub(crate) struct World {
    rng: Rng,
    pub(crate) settings: Settings,
    ports: BTreeMap<u8, Option<FilteredPort>>,
    groups: BTreeMap<u8, Option<(bool, Vec<Rule>)>>,
    members: BTreeMap<(u8, u8), Option<Member>>,
    address_groups: BTreeMap<u8, Option<Vec<IpNet>>>,
}

impl World {
    pub(crate) fn new(driver: Driver, seed: u64) -> Self {
        let mut settings = Settings::new(driver);
        settings.permitted_ethertypes.extend([PERMITTED_TYPE, 0x0800]);
        settings.enable_ipset = seed % 4 != 1;
        settings.explicitly_egress_direct = seed % 3 == 1;
        settings.igmp_snooping = seed % 7 < 3;
        settings.enable_security_group = seed % 32 != 31;
        // Logging must change no verdict.
        settings.logging = (seed % 5 < 2).then_some(RateLimit { rate: 100, burst: 25 });
        // `scripts/properties` gives every property test a fresh seed through this variable.
        let fresh = std::env::var("PROPTEST_RNG_SEED").map_or(0, |text| text.parse().unwrap());
        let rng = Rng::with_seed(seed ^ fresh);
        let (ports, groups, members, address_groups) = Default::default();
        let mut world = Self { rng, settings, ports, groups, members, address_groups };
        PORTS.into_iter().for_each(|end| world.change_port(end));
        (1..4).for_each(|group| world.change_group(group, false));
        (0..12).for_each(|_| world.change_remote());
        world
    }

    /// Makes a few changes of any kind.
    pub(crate) fn change(&mut self) {
        for _ in 0..self.rng.u8(1..4) {
            let (end, group) = (pick(&mut self.rng, &PORTS), self.rng.u8(1..4));
            match self.rng.u8(..4) {
                0 => self.change_port(end),
                1 => self.change_group(group, false),
                _ => self.change_remote(),
            }
        }
    }

    /// Changes rules and members, but not what is tracked.
    pub(crate) fn edit(&mut self) {
        for group in 1..4 {
            if self.rng.bool() {
                self.change_group(group, true);
            }
            (0..3).for_each(|_| self.change_remote());
        }
    }

    fn change_port(&mut self, end: u8) {
        let rng = &mut self.rng;
        let mut port = plain_port(end);
        port.address_pairs = pairs(rng, end);
        port.groups =
            (0..pick(rng, &[0, 1, 1, 1, 2, 2, 3])).map(|_| group_id(rng.u8(1..4))).collect();
        (port.port_security, port.trusted) = (rng.u8(..8) > 0, rng.u8(..10) == 0);
        port.logged = Event::BOTH.into_iter().skip(port.groups.len() % 3).collect();
        self.ports.insert(end, (rng.u8(..10) > 0).then_some(port));
    }

    fn change_group(&mut self, group: u8, rules_only: bool) {
        let rng = &mut self.rng;
        let rules = (0..rng.u8(2..14)).map(|_| rule(rng)).collect();
        let slot = self.groups.entry(group).or_default();
        if !rules_only {
            *slot = (rng.u8(..10) > 0).then(|| (rng.u8(..3) > 0, rules));
        } else if let Some((_, old)) = slot {
            *old = rules;
        }
    }

    fn change_remote(&mut self) {
        let rng = &mut self.rng;
        if rng.u8(..4) == 0 {
            let prefixes = [false, true, false, true].map(|v6| prefix(rng, v6));
            let prefixes = prefixes[rng.usize(..3)..].to_vec();
            self.address_groups.insert(rng.u8(1..3), (rng.u8(..6) > 0).then_some(prefixes));
        } else {
            let end = rng.u8(1..7);
            let member = Member::new([ip(false, end), ip(true, end)], pairs(rng, end));
            self.members.insert((rng.u8(1..4), end), (rng.u8(..4) > 0).then_some(member));
        }
    }

    /// Sets every input of `policy`, changed or not.
    pub(crate) fn apply(&self, policy: &mut Policy) {
        for (&end, port) in &self.ports {
            policy.set_port(port_id(end), port.clone());
        }
        for (&number, group) in &self.groups {
            let group = group.as_ref().map(|(stateful, rules)| {
                let raw = rules.iter().map(|rule| {
                    let mut raw: RawRule<'_> = rule.raw.clone();
                    raw.remote_ip_prefix = rule.prefix.as_deref();
                    raw
                });
                Group::new(*stateful, raw.collect())
            });
            policy.set_group(group_id(number), group);
        }
        for (&(group, end), member) in &self.members {
            policy.set_member(group_id(group), port_id(end), member.clone());
        }
        for (&number, prefixes) in &self.address_groups {
            policy.set_address_group(address_group_id(number), prefixes.clone());
        }
    }

    pub(crate) fn policy(&self) -> Policy {
        let mut policy = Policy::new(self.settings.clone());
        self.apply(&mut policy);
        policy
    }

    /// A packet from a live end. Most are honest, so that they get as far as the rules.
    pub(crate) fn trial(&mut self) -> Trial {
        let live = self.ports.iter().filter(|(end, port)| port.is_some() && **end != STRANGER);
        let senders: Vec<_> = live.map(|(&end, _)| end).chain([UPLINK]).collect();
        let rng = &mut self.rng;
        let (from, to, v6) =
            (pick(rng, &senders), pick(rng, &[1, 2, 3, 4, 5, 6, 6, 7]), rng.bool());
        let mut either = |end| if rng.u8(..8) > 0 { end } else { rng.u8(1..9) };
        let (src_mac, src, dst) = (mac(either(from)), ip(v6, either(from)), ip(v6, either(to)));
        let nowhere = if v6 { IpAddr::from([0u8; 16]) } else { IpAddr::from([0u8; 4]) };
        let src = if rng.u8(..16) == 0 { nowhere } else { src };
        let icmp = if v6 { 58 } else { 1 };
        let ip = |protocol, transport| Payload::Ip(Datagram::new(src, dst, protocol, transport));
        let payload = match (rng.u8(..20), src, pick(rng, &[src, src, dst])) {
            (0, ..) => Payload::Other(pick(rng, &[PERMITTED_TYPE, 0x88b6, 0x8035])),
            (1 | 2, IpAddr::V4(sender), _) => Payload::Arp(sender),
            (1, _, IpAddr::V6(target)) => ip(icmp, Transport::Advertisement(target)),
            (2, ..) => ip(icmp, Transport::Icmp(pick(rng, &[130, 133, 134, 135, 143]), 0)),
            (3 | 4, ..) => {
                let (src, dst) = pick(rng, &[(68, 67), (67, 68), (546, 547), (547, 546)]);
                ip(17, Transport::Ports(src, dst))
            }
            (5..=8, ..) => match pick(rng, &ICMP_TYPES[usize::from(v6)]) {
                error @ (1 | 3) => ip(icmp, Transport::Icmp(error, pick(rng, &[0, 4]))),
                query => ip(icmp, Transport::Icmp(query, 0)),
            },
            (9, ..) => ip(pick(rng, &[112, 253, if v6 { 253 } else { 0 }]), Transport::Opaque),
            _ => {
                let port = pick(rng, &SERVICE_PORTS).saturating_add_signed(rng.i16(-1..2)).max(1);
                ip(pick(rng, &[6, 6, 17, 17, 132]), Transport::Ports(40_000, port))
            }
        };
        let dst_mac = if rng.u8(..12) == 0 { MacAddr::BROADCAST } else { mac(to) };
        Trial { from, frame: Frame::new(src_mac, dst_mac, payload), answers: None }
    }
}

/// One packet, and the end that sends it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Trial {
    pub(crate) from: u8,
    pub(crate) frame: Frame,
    /// The end that sent the request that this answers, and that request.
    pub(crate) answers: Option<(u8, Datagram)>,
}

impl Trial {
    pub(crate) fn verdict(&self, policy: &Policy, end: u8, direction: Direction) -> Verdict {
        match &self.answers {
            _ if end == UPLINK => Verdict::Unfiltered,
            None => policy.judge(port_id(end), direction, &self.frame),
            Some((_, request)) => policy.judge_reply(port_id(end), direction, &self.frame, request),
        }
    }

    /// The ends that the frame is sent towards, by a switch that has learned nothing.
    fn addressees(&self, policy: &Policy) -> BTreeSet<u8> {
        let (dst, settings) = (self.frame.dst, policy.settings());
        let those = |wanted: &dyn Fn(&FilteredPort) -> bool| -> BTreeSet<u8> {
            let local = PORTS.into_iter().filter(|&end| end != STRANGER);
            local.filter(|&end| policy.port(port_id(end)).is_some_and(wanted)).collect()
        };
        let is_direct = settings.explicitly_egress_direct;
        let filtered = those(&|port| policy.filters_with(port, Driver::OpenFlow));
        let has_flows = settings.driver == Driver::OpenFlow && settings.enable_security_group;
        let open = those(&|port| !port.port_security && !port.trusted && !is_direct);
        let elsewhere = &open | &[UPLINK].into();
        let everyone = &those(&|_| true) | &[UPLINK].into();
        // What flows leave to the switch is flooded, as these tests keep it from learning.
        let switches_all = has_flows && is_direct || !settings.igmp_snooping;
        let managed = those(&|port| port.port_security || port.trusted);
        if dst.is_multicast() || filtered.is_empty() && !switches_all {
            return everyone;
        }
        let owners = those(&|port| port.mac == dst);
        let holders = those(&|port| port.address_pairs.iter().any(|pair| pair.mac() == dst));
        match self.from {
            _ if !owners.is_empty() => owners,
            _ if !holders.is_empty() => &holders | &elsewhere,
            UPLINK => everyone,
            from if is_direct || managed.contains(&from) => elsewhere,
            _ => everyone,
        }
    }

    /// Panics unless `heard` are the ends that the packet should reach. Returns the verdicts.
    #[track_caller]
    pub(crate) fn check(&self, policy: &Policy, heard: &BTreeSet<u8>) -> Vec<Verdict> {
        let addressees = self.addressees(policy);
        let mut verdicts = vec![self.verdict(policy, self.from, Direction::Egress)];
        let sent = verdicts[0].allows();
        for end in PORTS.into_iter().chain([UPLINK]).filter(|&end| end != self.from) {
            let expected = if end == STRANGER || !sent {
                false
            } else if self.answers.is_some_and(|(asker, _)| asker != end) {
                continue;
            } else if addressees.contains(&end) {
                verdicts.push(self.verdict(policy, end, Direction::Ingress));
                verdicts[verdicts.len() - 1].allows()
            } else if policy.port(port_id(end)).is_none() && end != UPLINK {
                // The agent, not the firewall, takes a dead port off its VLAN.
                continue;
            } else {
                false
            };
            assert_eq!(
                heard.contains(&end),
                expected,
                "end {end}, {verdicts:?}\n{self:?}\n{policy:?}"
            );
        }
        verdicts
    }

    /// Whether a reply's fate is the same without the peer's MAC address, which the hybrid driver
    /// does not have when it reviews a connection.
    pub(crate) fn is_settled_by_a_tracker(&self, policy: &Policy) -> bool {
        let Some((asker, request)) = self.answers else { return true };
        [(self.from, Direction::Egress), (asker, Direction::Ingress)].into_iter().all(
            |(end, way)| {
                let keeps = |port| policy.keeps(port, Some(way.opposite()), &request);
                self.verdict(policy, end, way).allows()
                    || !policy.port(port_id(end)).is_some_and(keeps)
            },
        )
    }

    /// The reply, if this packet opened a connection between just two ends.
    pub(crate) fn reply(&self, policy: &Policy, heard: &BTreeSet<u8>) -> Option<Self> {
        let Payload::Ip(request) = self.frame.payload else { return None };
        let transport = match (request.protocol, request.transport) {
            (6 | 17, Transport::Ports(src @ 40_000, dst)) => Transport::Ports(dst, src),
            (_, Transport::Icmp(8, 0)) => Transport::Icmp(0, 0),
            (_, Transport::Icmp(128, 0)) => Transport::Icmp(129, 0),
            (_, Transport::Opaque) => Transport::Opaque,
            _ => return None,
        };
        let from = *heard.iter().find(|&&end| mac(end) == self.frame.dst)?;
        let answer = Datagram::new(request.dst, request.src, request.protocol, transport);
        let frame = Frame::new(self.frame.dst, self.frame.src, Payload::Ip(answer));
        let reply = Self { from, frame, answers: Some((self.from, request)) };
        let honest = self.frame.src == mac(self.from) && !request.src.is_unspecified();
        let mutual = self.addressees(policy).contains(&from)
            && reply.addressees(policy).contains(&self.from);
        (honest && mutual && request.src != request.dst).then_some(reply)
    }
}

/// Counts verdicts by kind, to show that a run met them all.
#[derive(Debug, Default)]
pub(crate) struct Coverage(BTreeMap<String, usize>);

impl Coverage {
    pub(crate) fn add(&mut self, trial: &Trial, verdicts: Vec<Verdict>) {
        for verdict in verdicts {
            let text = format!("{verdict:?}");
            let leg = if trial.answers.is_some() { "reply " } else { "" };
            *self.0.entry(format!("{leg}{}", text.split('(').next().unwrap())).or_default() += 1;
        }
    }

    #[track_caller]
    pub(crate) fn assert_at_least(&self, count: usize) {
        let kinds = ["Unfiltered", "Essential", "Granted", "NoRule", "Spoofed", "Forbidden"];
        for kind in kinds.into_iter().chain(["reply Granted", "reply NoRule"]) {
            assert!(self.0.get(kind) >= Some(&count), "too few {kind}: {self:?}");
        }
    }
}
