//! A model of iptables and ipset, which is as strict as the kernel about what must exist.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use agent_pipeline::firewall::iptables::{Netfilter, Step};
use agent_pipeline::firewall::{Datagram, Direction, Family, Frame, Payload, Transport};
use ipnet::IpNet;
use neutron_types::MacAddr;

use crate::cases::port_id;
use crate::tracker::{Connection, State, Tracker};

const BUILT_IN: [(&str, &str); 6] = [
    ("filter", "FORWARD"),
    ("filter", "INPUT"),
    ("raw", "PREROUTING"),
    ("nat", "PREROUTING"),
    ("mangle", "PREROUTING"),
    ("mangle", "FORWARD"),
];

#[derive(Clone)]
pub(crate) struct Kernel {
    /// Rules, by family, table and chain.
    pub(crate) chains: BTreeMap<(Family, String, String), Vec<String>>,
    pub(crate) sets: BTreeMap<String, BTreeSet<IpNet>>,
    pub(crate) tracker: Tracker,
}

/// A packet on its way across one port's Linux bridge.
struct Crossing {
    input: String,
    output: String,
    mac: MacAddr,
    dst_mac: MacAddr,
    packet: Datagram,
    zone: Option<u16>,
    tracked: Option<(State, Connection)>,
}

impl Kernel {
    pub(crate) fn new() -> Self {
        let built_in =
            |family| BUILT_IN.map(|(table, chain)| ((family, table.into(), chain.into()), vec![]));
        let chains = Family::BOTH.into_iter().flat_map(built_in).collect();
        Self { chains, sets: BTreeMap::new(), tracker: Tracker::default() }
    }

    /// What a new process would find.
    pub(crate) fn read(&self) -> Netfilter {
        let mut rules = Family::BOTH.map(|family| (family, String::new()));
        for ((family, table, chain), lines) in &self.chains {
            let text = &mut rules[family.pick(0, 1)].1;
            *text += &format!("*{table}\n:{chain} - [0:0]\n");
            text.extend(lines.iter().map(|rule| format!("-A {chain} {rule}\n")));
        }
        let mut sets = String::new();
        for (name, entries) in &self.sets {
            sets += &format!("create {name} hash:net\n");
            sets.extend(entries.iter().map(|entry| format!("add {name} {entry}\n")));
        }
        Netfilter::read(&rules, &sets, "")
    }

    /// Carries out a step, and calls `after_commit` at each state that a packet could meet.
    pub(crate) fn run(&mut self, step: &Step, mut after_commit: impl FnMut(&Self)) {
        match step {
            Step::FlushZones(zones) => self.tracker.0.retain(|entry| !zones.contains(&entry.zone)),
            Step::Sets(script) => script.lines().for_each(|line| {
                self.edit_set(line);
                if line.starts_with("destroy") {
                    self.check_references();
                }
                after_commit(self);
            }),
            Step::Rules(family, script) => script.split_terminator("COMMIT\n").for_each(|commit| {
                let mut lines = commit.lines();
                let table = &lines.next().unwrap()[1..];
                lines.for_each(|line| self.edit_table(*family, table, line));
                self.check_references();
                after_commit(self);
            }),
        }
    }

    fn edit_set(&mut self, line: &str) {
        let done = match line.split(' ').collect::<Vec<_>>()[..] {
            ["create", name, ..] => {
                name.len() < 32 && self.sets.insert(name.into(), [].into()).is_none()
            }
            ["destroy", name] => self.sets.remove(name).is_some(),
            ["add", name, entry] => {
                !entry.ends_with("/0")
                    && self.sets.get_mut(name).unwrap().insert(entry.parse().unwrap())
            }
            ["del", name, entry] => {
                self.sets.get_mut(name).unwrap().remove(&entry.parse().unwrap())
            }
            _ => false,
        };
        assert!(done, "ipset would refuse: {line}");
    }

    fn edit_table(&mut self, family: Family, table: &str, line: &str) {
        let key = |chain: &str| (family, table.to_owned(), chain.to_owned());
        let mut words = line.splitn(3, ' ');
        let (command, chain, rule) = (words.next().unwrap(), words.next().unwrap(), words.next());
        if let Some(chain) = command.strip_prefix(':') {
            assert!(chain.len() < 29, "{line}");
            self.chains.insert(key(chain), Vec::new());
            return;
        }
        let rules = self.chains.get_mut(&key(chain)).expect(line);
        match (command, rule) {
            ("-A", Some(rule)) => rules.push(rule.into()),
            ("-I", Some(rule)) => rules.insert(0, rule.into()),
            ("-D", Some(rule)) => {
                drop(rules.remove(rules.iter().position(|other| other == rule).expect(line)))
            }
            ("-X", None) => assert_eq!(self.chains.remove(&key(chain)), Some(vec![])),
            _ => panic!("iptables would refuse: {line}"),
        }
    }

    fn check_references(&self) {
        for ((family, table, _), rules) in &self.chains {
            for rule in rules {
                if let Some((_, chain)) = rule.replace("-g ", "-j ").split_once("-j neutron") {
                    assert!(
                        self.chains.contains_key(&(
                            *family,
                            table.clone(),
                            format!("neutron{chain}")
                        )),
                        "{rule}"
                    );
                }
                if let Some((_, rest)) = rule.split_once("--match-set ") {
                    assert!(self.sets.contains_key(rest.split(' ').next().unwrap()), "{rule}");
                }
            }
        }
    }

    /// Whether a frame crosses a port's bridge, on a host whose `FORWARD` policy is to drop.
    pub(crate) fn passes(&mut self, end: u8, direction: Direction, frame: &Frame) -> bool {
        let Payload::Ip(packet) = frame.payload else { return true };
        let [tap, qvb] = ["tap", "qvb"].map(|kind| format!("{kind}{}", port_id(end).prefix(11)));
        let (input, output) = if direction == Direction::Egress { (tap, qvb) } else { (qvb, tap) };
        let mut crossing = Crossing {
            input,
            output,
            mac: frame.src,
            dst_mac: frame.dst,
            packet,
            zone: Some(0),
            tracked: None,
        };
        self.walk("raw", "PREROUTING", &mut crossing);
        crossing.tracked = crossing.zone.map(|zone| self.tracker.look_up(zone, &packet));
        let passes = self.walk("mangle", "FORWARD", &mut crossing).is_none()
            && self.walk("filter", "FORWARD", &mut crossing) == Some(true);
        if let Some((State::New, connection)) = crossing.tracked.filter(|_| passes) {
            self.tracker.commit(connection);
        }
        passes
    }

    fn walk(&self, table: &str, chain: &str, crossing: &mut Crossing) -> Option<bool> {
        for rule in &self.chains[&(Family::of(crossing.packet.src), table.into(), chain.into())] {
            let (conditions, target) = rule.split_once("-j ").or(rule.split_once("-g ")).unwrap();
            if target.starts_with("NFLOG") || !self.holds(conditions, crossing) {
                continue;
            }
            match target.split(' ').collect::<Vec<_>>()[..] {
                ["RETURN"] => return None,
                ["ACCEPT"] => return Some(true),
                ["DROP"] => return Some(false),
                ["CT", "--notrack"] => crossing.zone = None,
                ["CT", "--zone", zone] => crossing.zone = Some(zone.parse().unwrap()),
                ["CONNMARK", "--set-xmark", mark] => {
                    crossing.tracked.as_mut().unwrap().1.mark |= bit(mark)
                }
                [chain] if rule.contains("-g ") => return self.walk(table, chain, crossing),
                [chain] => match self.walk(table, chain, crossing) {
                    None => {}
                    verdict => return verdict,
                },
                _ => panic!("no model of {rule}"),
            }
        }
        None
    }

    fn holds(&self, conditions: &str, crossing: &Crossing) -> bool {
        let Crossing { packet, tracked, .. } = crossing;
        let state = tracked.as_ref().map(|(state, _)| *state);
        let within = |text: &str, ip: IpAddr| text.parse::<IpNet>().unwrap().contains(&ip);
        let range = |text: &str, port: u16| {
            let (first, last) = text.split_once(':').unwrap_or((text, text));
            (first.parse().unwrap()..=last.parse().unwrap()).contains(&port)
        };
        // A quoted value is one word.
        let parts = conditions.split('"').enumerate();
        let parts = parts.map(|(index, part)| part.replace(' ', [" ", "_"][index % 2]));
        let conditions: String = parts.collect();
        let conditions = conditions.replace("! --", "!--");
        let mut words =
            conditions.split_whitespace().filter(|word| *word != "--physdev-is-bridged");
        while let (Some(flag), Some(value)) = (words.next(), words.next()) {
            let holds = match (flag, packet.transport) {
                ("-m", _) => true,
                ("-i", _) => false,
                ("--physdev-in", _) => crossing.input.starts_with(value.trim_end_matches('+')),
                ("!--physdev-in", _) => crossing.input != value,
                ("--physdev-out", _) => crossing.output.starts_with(value.trim_end_matches('+')),
                ("--mac-source", _) => value == crossing.mac.to_string(),
                ("-s", _) => within(value, packet.src),
                ("-d", _) => within(value, packet.dst),
                ("-p", _) => value == packet.protocol.to_string(),
                ("--sport" | "--sports", Transport::Ports(port, _)) => range(value, port),
                ("--dport" | "--dports", Transport::Ports(_, port)) => range(value, port),
                ("--icmp-type" | "--icmpv6-type", Transport::Icmp(kind, code)) => {
                    value == kind.to_string() || value == format!("{kind}/{code}")
                }
                ("--icmpv6-type", Transport::Advertisement(_)) => value == "136",
                ("--match-set", _) => {
                    let ip = if words.next() == Some("src") { packet.src } else { packet.dst };
                    self.sets[value].iter().any(|entry| entry.contains(&ip))
                }
                ("--mark", _) => tracked.as_ref().is_some_and(|(_, entry)| {
                    (entry.mark & bit(value) == 0) == value.starts_with("0x0/")
                }),
                ("--bytecode", _) => run_bpf(&value.replace('_', " "), crossing.dst_mac),
                ("--ctdir", _) => (value == "REPLY") == (state == Some(State::Reply)),
                ("--ctstate", _) => match state {
                    Some(State::New) => value.contains("NEW"),
                    Some(State::Established | State::Reply) => value.contains("ESTABLISHED"),
                    Some(State::Invalid) => value.contains("INVALID"),
                    None => false,
                },
                _ => panic!("no model of {conditions}"),
            };
            if !holds {
                return false;
            }
        }
        true
    }
}

/// Runs a classic BPF program that reads no more than a frame's destination.
fn run_bpf(text: &str, destination: MacAddr) -> bool {
    let (mut program, mut value) = (text.split(',').skip(1), 0);
    let load = |offset: u32, length| {
        let bytes = &destination.octets()[offset.wrapping_add(0x20_0000) as usize..][..length];
        bytes.iter().fold(0, |value, &byte| value << 8 | u32::from(byte))
    };
    loop {
        let numbers = program.next().unwrap().split(' ').map(|word| word.parse().unwrap());
        match numbers.collect::<Vec<u32>>()[..] {
            [0x20, _, _, offset] => value = load(offset, 4),
            [0x28, _, _, offset] => value = load(offset, 2),
            [0x30, _, _, offset] => value = load(offset, 1),
            [0x45, 0, 1, bits] => program.by_ref().take((value & bits == 0).into()).for_each(drop),
            [0x15, equal, other, wanted] => program
                .by_ref()
                .take(if value == wanted { equal } else { other } as usize)
                .for_each(drop),
            [0x06, _, _, verdict] => return verdict != 0,
            _ => panic!("no model of {text}"),
        }
    }
}

/// The bit in `0x8/0x8`.
fn bit(text: &str) -> u32 {
    u32::from_str_radix(text.split_once("/0x").unwrap().1, 16).unwrap()
}
