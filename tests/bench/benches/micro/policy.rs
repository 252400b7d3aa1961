//! From security groups to each driver's changes.
//!
//! Every port is in one group, which admits its own members and has 100 rules for TCP ports.

use std::net::{IpAddr, Ipv4Addr};

use agent_pipeline::Ledger;
use agent_pipeline::firewall::iptables::Netfilter;
use agent_pipeline::firewall::{
    Driver, Family, FilteredPort, Group, Member, OpenFlowFirewall, Policy, RawRule, Settings,
};
use criterion::{BenchmarkId, Criterion};
use neutron_types::{LocalVlan, MacAddr, PortId, RuleId, SecurityGroupId};
use ovs_lib::flow::{Flow, OfPort};

use crate::SIZES;

const GROUP: SecurityGroupId = SecurityGroupId::from_u128(1);
const RULES: u16 = 100;

pub(crate) fn bench(criterion: &mut Criterion) {
    bench_driver::<(OpenFlowFirewall, Ledger)>(criterion, "policy/openvswitch");
    bench_driver::<Netfilter>(criterion, "policy/iptables_hybrid");
}

fn bench_driver<C: Compiler>(criterion: &mut Criterion, name: &str) {
    let mut group = criterion.benchmark_group(name);
    group.sample_size(20);
    for size in SIZES {
        let id = |name| BenchmarkId::new(name, size);
        group
            .bench_function(id("whole host"), |b| b.iter_with_large_drop(|| Host::<C>::full(size)));

        let mut host = Host::<C>::full(size);
        let mut toggle = |name, change: fn(&mut Policy, u32, bool)| {
            group.bench_function(id(name), |b| {
                b.iter(|| {
                    for is_there in [true, false] {
                        change(&mut host.policy, size, is_there);
                        host.compile();
                    }
                });
            });
        };
        toggle("a port comes and goes", set_port);
        toggle("a member comes and goes", set_member);
        toggle("a rule comes and goes", |policy, _, more| {
            set_rules(policy, RULES + u16::from(more))
        });
    }
}

/// The OpenFlow firewall's flows for a host with this many ports.
pub(crate) fn flows(size: u32) -> Vec<Flow> {
    Host::<(OpenFlowFirewall, Ledger)>::full(size).compiler.1.flows()
}

/// Device names come from the start of the id, so that is where ids differ.
pub(crate) fn port_id(number: u32) -> PortId {
    PortId::from_u128(u128::from(number) << 96)
}

pub(crate) fn mac(number: u32) -> MacAddr {
    let [_, a, b, c] = number.to_be_bytes();
    MacAddr::new([0xfa, 0x16, 0x3e, a, b, c])
}

pub(crate) fn ip(number: u32) -> IpAddr {
    Ipv4Addr::from_bits(0x0a00_0002 + number).into()
}

trait Compiler {
    const DRIVER: Driver;

    fn empty() -> Self;

    /// Takes in what has changed, and says whether there is anything to send.
    fn compile(&mut self, policy: &mut Policy) -> bool;
}

impl Compiler for (OpenFlowFirewall, Ledger) {
    const DRIVER: Driver = Driver::OpenFlow;

    fn empty() -> Self {
        Self::default()
    }

    fn compile(&mut self, policy: &mut Policy) -> bool {
        let (firewall, ledger) = self;
        let changes = policy.take_changes();
        firewall.update(policy, &changes, ledger);
        !ledger.take_changes().is_empty()
    }
}

impl Compiler for Netfilter {
    const DRIVER: Driver = Driver::Hybrid;

    fn empty() -> Self {
        Self::read(&Family::BOTH.map(|family| (family, String::new())), "", "")
    }

    fn compile(&mut self, policy: &mut Policy) -> bool {
        let changes = policy.take_changes();
        let ports = self.touched(policy, &changes);
        // The chains of a port that has gone are left to the sweep.
        !self.plan(policy, &ports, &changes).steps.is_empty()
            || !self.sweep(policy).steps.is_empty()
    }
}

struct Host<C> {
    policy: Policy,
    compiler: C,
}

impl<C: Compiler> Host<C> {
    fn full(size: u32) -> Self {
        let mut this = Self { policy: Policy::new(Settings::new(C::DRIVER)), compiler: C::empty() };
        set_rules(&mut this.policy, RULES);
        for number in 0..size {
            set_port(&mut this.policy, number, true);
            set_member(&mut this.policy, number, true);
        }
        this.compile();
        this
    }

    fn compile(&mut self) {
        assert!(self.compiler.compile(&mut self.policy), "a change had no effect");
    }
}

fn set_port(policy: &mut Policy, number: u32, is_there: bool) {
    let mut port = FilteredPort::new(OfPort::new(number + 1), LocalVlan::MIN, mac(number));
    port.fixed_ips.push(ip(number));
    port.groups.insert(GROUP);
    policy.set_port(port_id(number), is_there.then_some(port));
}

fn set_member(policy: &mut Policy, number: u32, is_there: bool) {
    policy.set_member(GROUP, port_id(number), is_there.then(|| Member::new([ip(number)], [])));
}

fn set_rules(policy: &mut Policy, ranges: u16) {
    let rule =
        |number: u16, direction| RawRule::new(RuleId::from_u128(number.into()), direction, "IPv4");
    let mut members = rule(0, "ingress");
    members.remote_group = Some(GROUP);
    let mut rules = vec![members, rule(1, "egress")];
    rules.extend((0..ranges).map(|number| {
        let (mut range, first) = (rule(number + 2, "ingress"), 100 * i64::from(number) + 1);
        (range.protocol, range.remote_ip_prefix) = (Some("tcp"), Some("192.0.2.0/24"));
        (range.port_range_min, range.port_range_max) = (Some(first), Some(first + 49));
        range
    }));
    assert!(policy.set_group(GROUP, Some(Group::new(true, rules))).is_empty());
}
