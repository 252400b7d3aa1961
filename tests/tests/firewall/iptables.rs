//! How the hybrid driver treats the kernel that it shares with other programs.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use agent_pipeline::firewall::iptables::MAX_SET_ENTRIES;
use agent_pipeline::firewall::{
    AddressPair, Driver, FilteredPort, Member, Payload, Policy, Settings, Transport,
};
use ipnet::IpNet;
use neutron_ovs_agent::hybrid::{Error, Hybrid, Protection};

use crate::bench::{Bench, allow_udp, rule};
use crate::cases::{Trial, UPLINK, address_group_id, group_id, ip, mac, plain_port, port_id};
use crate::frames::{encode, packet, summed, udp, udp_reply};

/// Stands between the driver and the real programs: records each run, and can make it fail.
struct Programs(PathBuf);

impl Programs {
    fn install(bench: &mut Bench) -> Self {
        let dir = bench.switch.dir().join("programs");
        fs::create_dir(&dir).unwrap();
        let script = r#"#!/bin/bash
cd "${0%/*}"; name=${0##*/}; input=$(cat)
echo "$name $1" >> runs
[[ -e "break-$name" ]] && kill -9 $$
[[ -e "say-$name" ]] && exec cat "say-$name"
[[ -e refuse ]] && input=${input//$(cat refuse)/--no-such-option}
exec "/usr/sbin/$name" "$@" <<< "$input"
"#;
        for name in
            ["ipset", "iptables-save", "iptables-restore", "ip6tables-save", "ip6tables-restore"]
        {
            fs::write(dir.join(name), script).unwrap();
            fs::set_permissions(dir.join(name), fs::Permissions::from_mode(0o755)).unwrap();
        }
        bench.hybrid = Hybrid::with_programs_in(&dir);
        bench.sync();
        Self(dir)
    }

    /// The runs since the last call.
    fn runs(&self) -> Vec<String> {
        let runs = fs::read_to_string(self.0.join("runs")).unwrap();
        fs::write(self.0.join("runs"), "").unwrap();
        runs.lines().map(|line| line.split(" --").next().unwrap().trim().to_owned()).collect()
    }
}

fn apply(bench: &mut Bench) -> Result<(), Error> {
    let changes = bench.policy.take_changes();
    bench.drive(async |hybrid, policy| hybrid.apply(policy, &changes).await)
}

fn recheck(bench: &mut Bench) -> bool {
    bench.drive(async |hybrid, policy| hybrid.recheck(policy).await.unwrap())
}

#[test]
fn a_pass_costs_a_few_runs_however_much_it_changes() {
    let mut bench = Bench::populated(Driver::Hybrid);
    let programs = Programs::install(&mut bench);
    assert_eq!(programs.runs(), ["iptables-save", "ip6tables-save", "ipset save"], "a restart");
    bench.sync();
    assert_eq!(programs.runs(), [""; 0]);

    bench.group(1, vec![allow_udp(53, 53, Some(9))]);
    (10..60).for_each(|end| bench.port(end, |port| port.groups = [group_id(1)].into()));
    bench.sync();
    assert_eq!(programs.runs(), ["ipset restore", "iptables-restore", "ip6tables-restore"]);
    (10..60).for_each(|end| bench.member(9, end, true));
    bench.sync();
    assert_eq!(programs.runs(), ["ipset restore"]);
    (10..60).for_each(|end| bench.policy.set_port(port_id(end), None));
    bench.sync();
    assert_eq!(programs.runs(), ["iptables-restore", "ip6tables-restore"]);
}

#[test]
fn other_programs_rules_and_other_ports_counters_are_left_alone() {
    let mut bench = Bench::populated(Driver::Hybrid);
    bench.switch.sh(
        "ipset create theirs hash:ip; ipset create NIPv4borrowed hash:net; iptables -N THEIRS
         iptables -A THEIRS -m set --match-set NIPv4borrowed src -j DROP; iptables -A FORWARD -j THEIRS
         iptables -t raw -A PREROUTING -i tap01000abc-00 -p 99 -j ACCEPT",
    );
    assert!(bench.delivers(udp(2, 3, 53)));
    let others = |bench: &Bench| {
        bench.switch.sh("iptables-save -c | grep 'A neutron-openvswi-o02000abc-0 '
             iptables-save | grep -e THEIRS -e 'p 99'; ipset list -n | grep -e theirs -e borrowed")
    };
    let before = others(&bench);
    assert!(before.contains("[1:"), "{before}");
    bench.hybrid = Hybrid::new();
    bench.group(1, vec![allow_udp(53, 53, Some(9))]);
    bench.sync();
    bench.policy.set_port(port_id(1), None);
    bench.sync();
    assert_eq!(others(&bench), before);
}

#[test]
fn drift_is_found_and_put_right() {
    let mut bench = Bench::populated(Driver::Hybrid);
    bench.group(1, vec![allow_udp(53, 53, Some(9))]);
    bench.member(9, 2, true);
    bench.sync();
    for damage in [
        "iptables -F neutron-openvswi-i01000abc-0",
        "iptables -I neutron-openvswi-sg-chain -j ACCEPT",
        "iptables -F neutron-openvswi-sg-fallback",
        "iptables -F FORWARD",
        "iptables -F; iptables -X; iptables -t raw -F",
        "iptables -t mangle -F",
        "ipset flush",
        "ipset add $(ipset list -n) 10.0.0.3",
        "echo 0 > /proc/sys/net/bridge/bridge-nf-call-iptables",
    ] {
        bench.switch.sh(damage);
        assert_eq!([recheck(&mut bench), recheck(&mut bench)], [true, false], "{damage}");
        assert!(bench.delivers(udp(2, 1, 53)) && !bench.delivers(udp(3, 1, 53)), "{damage}");
        bench.forget_connections();
    }

    // A pass that trips over drift mends it too.
    bench.switch.sh("iptables -F; iptables -X");
    bench.group(1, vec![allow_udp(54, 54, None)]);
    bench.sync();
    assert!(bench.delivers(udp(3, 1, 54)) && !bench.delivers(udp(2, 1, 53)));
}

#[test]
fn a_port_whose_rules_the_kernel_refuses_fails_alone() {
    let mut bench = Bench::populated(Driver::Hybrid);
    let programs = Programs::install(&mut bench);
    fs::write(programs.0.join("refuse"), "--dport 666").unwrap();
    bench.group(1, vec![allow_udp(666, 666, None)]);
    bench.group(2, vec![rule("egress", "IPv4"), allow_udp(53, 53, Some(9))]);
    bench.sync();
    let protection = bench.hybrid.protection(port_id(1));
    assert!(
        matches!(protection, Protection::Refused(why) if why.contains("no-such-option")),
        "{protection:?}"
    );
    assert!(
        [2, 3, 4]
            .into_iter()
            .all(|end| bench.hybrid.protection(port_id(end)) == Protection::Current)
    );
    assert!(!bench.delivers(udp(2, 3, 53)));
    bench.member(9, 2, true);
    bench.sync();
    assert!(bench.delivers(udp(2, 3, 53)));

    bench.group(1, vec![allow_udp(667, 667, None)]);
    bench.sync();
    assert_eq!(bench.hybrid.protection(port_id(1)), Protection::Current);
    assert!(bench.delivers(udp(2, 1, 667)));
}

#[test]
fn work_that_a_failure_cut_short_is_finished_later() {
    let mut bench = Bench::populated(Driver::Hybrid);
    let programs = Programs::install(&mut bench);
    assert!(bench.delivers(udp(UPLINK, 2, 53)) && bench.delivers(udp_reply(2, UPLINK, 53)));
    let fault = programs.0.join("break-ip6tables-restore");
    fs::write(&fault, "").unwrap();
    bench.group(2, vec![rule("egress", "IPv4")]);
    bench.port(4, |port| port.port_security = true);
    let error = apply(&mut bench).unwrap_err();
    assert_eq!(error.to_string(), "cannot run ip6tables-restore");
    let protection = [2, 4].map(|end| bench.hybrid.protection(port_id(end)));
    assert_eq!(protection, [Protection::Outdated, Protection::Missing]);

    fs::remove_file(fault).unwrap();
    apply(&mut bench).unwrap();
    assert_eq!(bench.hybrid.protection(port_id(4)), Protection::Current);
    assert!(!bench.delivers(udp_reply(2, UPLINK, 53)), "the connection was not cut");
    assert!(!recheck(&mut bench));
}

#[test]
fn nothing_is_written_over_a_table_that_cannot_be_listed() {
    let mut bench = Bench::populated(Driver::Hybrid);
    let programs = Programs::install(&mut bench);
    programs.runs();
    let fault = programs.0.join("say-iptables-save");
    fs::write(&fault, "# Table `filter' is incompatible, use 'nft' tool.\n").unwrap();
    let error = bench.drive(async |hybrid, policy| hybrid.recheck(policy).await).unwrap_err();
    assert!(matches!(error, Error::Unreadable { table: "filter", .. }), "{error}");
    assert_eq!(programs.runs(), ["iptables-save"]);
    assert!(bench.hybrid.protection(port_id(1)).is_safe());

    fs::remove_file(fault).unwrap();
    assert!(!recheck(&mut bench));
}

#[test]
fn a_port_that_is_not_known_keeps_its_rules_and_zone_until_the_sweep() {
    let mut bench = Bench::populated(Driver::Hybrid);
    let rules_of = |bench: &Bench, end| {
        bench.switch.sh(&format!(
            "(iptables-save; ip6tables-save) | grep {} || true",
            port_id(end).prefix(10)
        ))
    };
    let before = [1, 2].map(|end| rules_of(&bench, end));
    (bench.hybrid, bench.policy) = (Hybrid::new(), Policy::new(bench.policy.settings().clone()));
    bench.policy.set_port(port_id(1), Some(plain_port(1)));
    apply(&mut bench).unwrap();
    assert_eq!([1, 2].map(|end| rules_of(&bench, end)), before);
    assert!(before[1].contains("--zone 4098"));
    bench.sync();
    assert_eq!([1, 2].map(|end| rules_of(&bench, end)), [before[0].clone(), String::new()]);
}

#[test]
fn a_cut_connection_stays_cut_under_upstreams_chains() {
    let mut bench = Bench::populated(Driver::Hybrid);
    let exchange = |bench: &Bench, port| {
        [udp(UPLINK, 1, port), udp_reply(1, UPLINK, port)].map(|packet| bench.delivers(packet))
    };
    bench.group(1, vec![allow_udp(53, 54, None)]);
    bench.sync();
    assert_eq!([53, 54].map(|port| exchange(&bench, port)), [[true; 2]; 2]);
    bench.group(1, vec![allow_udp(53, 53, None)]);
    bench.sync();
    bench.switch.sh("for chain in neutron-openvswi-{i,o}01000abc-0; do
             iptables -I $chain -m state --state RELATED,ESTABLISHED -j RETURN
         done");
    assert_eq!([53, 54].map(|port| exchange(&bench, port)), [[true; 2], [false; 2]]);
}

#[test]
fn a_reused_zone_starts_empty() {
    let mut bench = Bench::populated(Driver::Hybrid);
    let entries =
        |bench: &Bench, zone| bench.switch.sh(&format!("conntrack -L -w {zone}")).lines().count();
    assert!(bench.delivers(udp(2, 3, 53)));
    for end in [3, 5] {
        bench.policy.set_port(port_id(end), None);
    }
    bench.sync();
    assert_eq!([4098, 4099].map(|zone| entries(&bench, zone)), [1, 1]);
    bench.port(3, |_| {});
    bench.sync();
    assert_eq!([4098, 4099].map(|zone| entries(&bench, zone)), [1, 0]);
    assert!(!bench.delivers(udp(2, 3, 53)));
}

/// The policy of a host that has moved to `openvswitch`, with port 1 as `edit` leaves it.
fn moved(bench: &mut Bench, edit: impl FnOnce(&mut FilteredPort)) {
    bench.policy = Policy::new(Settings::new(Driver::OpenFlow));
    bench.port(1, edit);
}

fn whole_pass(bench: &mut Bench) {
    apply(bench).unwrap();
    bench.drive(async |hybrid, policy| hybrid.sweep(policy).await).unwrap();
    assert!(!recheck(bench));
    assert_eq!(bench.hybrid.protection(port_id(1)), Protection::Current);
}

#[test]
fn a_host_that_moves_to_flows_runs_iptables_only_while_it_has_linux_bridges() {
    let mut bench = Bench::populated(Driver::Hybrid);
    let programs = Programs::install(&mut bench);
    let restart = |bench: &mut Bench| {
        bench.hybrid = Hybrid::with_programs_in(&programs.0);
        let found = bench.drive(async |hybrid, policy| hybrid.look(policy.settings()).await);
        [1, 4].map(|end| found.as_ref().unwrap().contains(port_id(end)))
    };
    moved(&mut bench, |port| port.driver = Some(Driver::Hybrid));
    assert_eq!(restart(&mut bench), [true, false]);
    whole_pass(&mut bench);
    assert!(!bench.delivers(udp(UPLINK, 1, 53)));

    // The bench's flows filter nothing, and its `FORWARD` policy is to drop.
    bench.port(1, |port| port.driver = None);
    whole_pass(&mut bench);
    assert!(bench.delivers(udp(UPLINK, 1, 53)) && bench.delivers(udp(1, UPLINK, 54)));

    bench.port(1, |port| port.has_linux_bridge = false);
    whole_pass(&mut bench);
    let left = bench.switch.sh("iptables-save; ip6tables-save");
    assert!(!left.contains("neutron-openvswi") && !left.contains("qvb"), "{left}");
    programs.runs();
    moved(&mut bench, |port| port.has_linux_bridge = false);
    assert_eq!(restart(&mut bench), [false; 2]);
    whole_pass(&mut bench);
    assert_eq!(programs.runs(), ["iptables-save", "ip6tables-save", "ipset save"]);

    bench.port(1, |port| (port.has_linux_bridge, port.driver) = (true, Some(Driver::Hybrid)));
    bench.port(1, |port| port.groups = [group_id(1)].into());
    bench.group(1, vec![allow_udp(55, 55, None)]);
    whole_pass(&mut bench);
    assert_eq!([55, 56].map(|port| bench.delivers(udp(UPLINK, 1, port))), [true, false]);
}

#[test]
fn shared_chains_that_another_programs_rule_leads_to_outlast_the_last_port() {
    let mut bench = Bench::populated(Driver::Hybrid);
    bench.switch.sh("iptables -N theirs; iptables -A theirs -j neutron-openvswi-sg-fallback");
    bench.hybrid = Hybrid::new();
    moved(&mut bench, |port| port.has_linux_bridge = false);
    whole_pass(&mut bench);
    let [v4, v6] = ["iptables-save", "ip6tables-save"].map(|save| bench.switch.sh(save));
    assert!(v4.contains("-A neutron-openvswi-sg-fallback -j DROP"), "{v4}");
    assert!(!v4.contains("000abc") && !v6.contains("neutron-openvswi"), "{v4}{v6}");
}

#[test]
fn only_a_port_that_iptables_filters_waits_for_it() {
    let mut bench = Bench::populated(Driver::Hybrid);
    let programs = Programs::install(&mut bench);
    let fault = programs.0.join("break-iptables-save");
    fs::write(&fault, "").unwrap();
    for directory in [programs.0.join("nowhere"), programs.0.clone()] {
        bench.hybrid = Hybrid::with_programs_in(directory);
        moved(&mut bench, |_| {});
        whole_pass(&mut bench);
    }
    assert!(!bench.delivers(udp(UPLINK, 1, 53)));
    fs::remove_file(&fault).unwrap();
    assert!(recheck(&mut bench) && bench.delivers(udp(UPLINK, 1, 53)));

    bench.hybrid = Hybrid::with_programs_in(programs.0.join("nowhere"));
    moved(&mut bench, |port| port.has_linux_bridge = false);
    bench.port(2, |port| port.driver = Some(Driver::Hybrid));
    apply(&mut bench).unwrap_err();
    let protection = [1, 2].map(|end| bench.hybrid.protection(port_id(end)));
    assert_eq!(protection, [Protection::Current, Protection::Missing]);
}

#[test]
fn icmp_type_255_is_one_type_like_any_other() {
    let mut bench = Bench::populated(Driver::Hybrid);
    for (code, expected) in [(None, [true, true, false]), (Some(4), [false, true, false])] {
        let mut last = rule("ingress", "IPv4");
        (last.protocol, last.port_range_min, last.port_range_max) = (Some("icmp"), Some(255), code);
        bench.group(1, vec![last]);
        bench.sync();
        bench.assert_settled();
        let icmp = |(kind, code)| packet(UPLINK, 1, false, 1, Transport::Icmp(kind, code));
        assert_eq!([(255, 0), (255, 4), (8, 4)].map(|it| bench.delivers(icmp(it))), expected);
    }
}

#[test]
fn igmp_to_a_multicast_address_needs_no_ingress_rule() {
    let bench = Bench::populated(Driver::Hybrid);
    for (protocol, dst, passes) in
        [(2, [224, 0, 0, 1], true), (2, [10, 0, 0, 1], false), (253, [224, 0, 0, 1], false)]
    {
        let mut trial = packet(UPLINK, 1, false, protocol, Transport::Opaque);
        let Payload::Ip(packet) = &mut trial.frame.payload else { unreachable!() };
        packet.dst = dst.into();
        let heard = bench.heard(&trial);
        trial.check(&bench.policy, &heard);
        assert_eq!(heard.contains(&1), passes, "{trial:?}");
    }
}

#[test]
fn a_remote_may_have_more_addresses_than_a_set_of_the_default_size() {
    let mut bench = Bench::populated(Driver::Hybrid);
    let mut listed = rule("ingress", "IPv4");
    listed.remote_address_group = Some(address_group_id(1));
    bench.group(1, vec![listed]);
    let peer = |number: u32| std::net::IpAddr::from((0x0b00_0000 + number).to_be_bytes());
    for count in [2, MAX_SET_ENTRIES as u32 + 1] {
        let peers = (1..=count).map(|number| peer(number).into()).collect();
        bench.policy.set_address_group(address_group_id(1), Some(peers));
        bench.sync();
        let from = |number| udp(UPLINK, 1, 53).with_source(peer(number));
        assert_eq!([1, count, count + 1].map(|it| bench.delivers(from(it))), [true, true, false]);
    }
    bench.assert_settled();
}

/// Port 1 talks only with group 9. Ports 2 and 3 allow everything, so port 1's rules decide.
#[test]
fn members_with_default_route_pairs_talk_from_any_address_until_they_leave() {
    let mut bench = Bench::populated(Driver::Hybrid);
    for (ipset, v6) in [(true, false), (true, true), (false, false), (false, true)] {
        let mut settings = Settings::new(Driver::Hybrid);
        settings.enable_ipset = ipset;
        bench.policy = Policy::new(settings);
        let family = if v6 { "IPv6" } else { "IPv4" };
        let anywhere = |end| AddressPair::new(mac(end), IpNet::new(ip(v6, 0), 0).unwrap());
        let rules = ["ingress", "egress"].map(|way| rule(way, family));
        bench.group(2, rules.to_vec());
        let among_members = rules.map(|mut rule| {
            (rule.protocol, rule.remote_group) = (Some("udp"), Some(group_id(9)));
            (rule.port_range_min, rule.port_range_max) = (Some(53), Some(53));
            rule
        });
        bench.group(1, among_members.to_vec());
        for (end, group) in [(1, 1), (2, 2), (3, 2)] {
            bench.port(end, |port| {
                (port.groups, port.address_pairs) = ([group_id(group)].into(), vec![anywhere(end)]);
            });
        }
        let between_pods = |from: u8, to: u8, protocol, transport| {
            let mut trial = packet(100 + from, 100 + to, v6, protocol, transport);
            trial.from = from;
            trial.with_macs(mac(from), mac(to))
        };
        let udp = |from, to, src, dst| between_pods(from, to, 17, Transport::Ports(src, dst));
        let talks = |bench: &Bench, peer| {
            let (out, back) = (udp(1, peer, 40_000, 53), udp(peer, 1, 53, 40_000));
            let error = between_pods(peer, 1, if v6 { 58 } else { 1 }, Transport::Opaque);
            let passed = [out, back, udp(peer, 1, 40_001, 53), udp(1, peer, 53, 40_001)];
            let mut passed = passed.map(|trial| bench.delivers(trial)).to_vec();
            passed.push(bench.heard_altered(&error, |frame| unreachable(frame, &out)).contains(&1));
            passed
        };
        for members in [&[2][..], &[2, 3], &[3], &[2, 3], &[]] {
            for end in [2, 3] {
                let member = members.contains(&end).then(|| Member::new([], [anywhere(end)]));
                bench.policy.set_member(group_id(9), port_id(end), member);
            }
            bench.sync();
            for peer in [2, 3] {
                let case = format!("{peer} of {members:?}, ipset: {ipset}, {family}");
                assert_eq!(talks(&bench, peer), [members.contains(&peer); 5], "{case}");
            }
            assert!(!bench.delivers(udp(1, 2, 40_000, 54)));
            bench.assert_settled();
        }
        bench.forget_connections();
    }
}

/// Makes an encoded ICMP packet say that the port of `about` is closed. Its token stays at the end.
fn unreachable(frame: Vec<u8>, about: &Trial) -> Vec<u8> {
    let quoted = &encode(about, [0; 8])[14..];
    let v6 = quoted[0] >> 4 == 6;
    let kind = if v6 { [1, 4] } else { [3, 3] };
    let mut body = [&kind[..], &[0; 6], quoted, &frame[frame.len() - 8..]].concat();
    let (link, mut header) = (&frame[..14], frame[14..if v6 { 54 } else { 34 }].to_vec());
    let mut pseudo_header = Vec::new();
    if v6 {
        header[5] = body.len() as u8;
        pseudo_header = [&header[8..], &[0, 58, 0, header[5]]].concat();
    } else {
        (header[3], header[10], header[11]) = (20 + body.len() as u8, 0, 0);
        header = summed(header, 10, &[]);
    }
    body = summed(body, 2, &pseudo_header);
    [link, &header, &body].concat()
}
