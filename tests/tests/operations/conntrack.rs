//! Networks share the connection tracker, and the operator is told of refusals.

use std::collections::BTreeMap;
use std::net::UdpSocket;
use std::ops::Range;
use std::time::Duration;

use neutron_lab::{Agent, Cloud, Datapath, Host, Network, Signal, Vm, eventually, settled};
use serde_json::json;

use crate::{Tool, firewall, mentions};

const AGENT: &str = "ovs-agent";
const CAPACITY: u32 = 1600;
const LONE_SHARE: u32 = CAPACITY / 32 * 31;

/// Shows a host another value of a netfilter setting, since the real one may be the whole machine's.
fn show_sysctl(host: &Host, name: &str, value: u32) {
    let shown = host.write(&format!("{name}-{value}"), value.to_string());
    host.sh(&format!("mount --bind {} /proc/sys/net/netfilter/{name}", shown.display()));
}

fn set_capacity(host: &Host, capacity: u32) {
    match Datapath::current() {
        Datapath::Userspace => drop(host.appctl(&format!("dpctl/ct-set-maxconns {capacity}"))),
        Datapath::Kernel => show_sysctl(host, "nf_conntrack_max", capacity),
    }
}

/// The limit and the count of each zone that has a limit.
fn limits(host: &Host) -> BTreeMap<u32, (u32, u32)> {
    let numbers = |line: &str| {
        let [zone, limit, count] =
            line.split([',', '=']).flat_map(str::parse).collect::<Vec<_>>()[..]
        else {
            return None;
        };
        Some((zone, (limit, count)))
    };
    host.appctl("dpctl/ct-get-limits").lines().filter_map(numbers).collect()
}

/// Two guests of a network of their own.
struct Tenant<'a> {
    host: &'a Host,
    network: Network,
    client: Vm,
    server: Vm,
    zone: u32,
}

impl<'a> Tenant<'a> {
    fn boot(host: &'a Host) -> Self {
        let network = host.cloud().network("local", "10.0.0.0/24");
        let [client, server] = [(); 2].map(|()| host.vm(&network, json!({})));
        host.cloud().boot([&client, &server]);
        client.sh("ip neigh replace 10.0.0.1 lladdr 02:00:00:00:00:77 dev eth0");
        let zone = host.tag(client.ovs_port()).unwrap().into();
        let tenant = Self { host, network, client, server, zone };
        eventually("a limit", || tenant.usage());
        tenant
    }

    fn usage(&self) -> Option<(u32, u32)> {
        limits(self.host).get(&self.zone).copied()
    }

    fn limit(&self) -> Option<u32> {
        self.usage().map(|(limit, _)| limit)
    }

    /// Sends one datagram, which nobody answers, to each of these ports.
    fn open(&self, ports: Range<u16>) {
        self.client.netns().enter(|| {
            let socket = UdpSocket::bind("0.0.0.0:4000").unwrap();
            ports.for_each(|port| assert_eq!(socket.send_to(b"x", ("10.0.0.1", port)).unwrap(), 1));
        });
    }

    /// Opens the connections of the next few ports. Returns whether the zone is full.
    fn flood(&self, next: &mut u16) -> bool {
        *next = *next % 60_000 + 400;
        self.open(*next..*next + 400);
        self.usage().is_some_and(|(limit, count)| count >= limit)
    }

    fn connects(&self) -> bool {
        self.client.probe(&self.server).tcp().is_some()
    }
}

fn start(host: &Host) -> Tool<'_> {
    let tool = Tool::ready(host, Agent::Ovs, &firewall("openvswitch"));
    set_capacity(host, CAPACITY);
    tool
}

#[test]
fn floods_leave_room_for_other_networks_and_are_counted() {
    let host = Cloud::attach().host();
    let tool = start(&host);
    let [first, second, quiet] = [(); 3].map(|()| Tenant::boot(&host));
    let refused = || tool.metric("refused_connections_total");
    let is_named = |tenant: &Tenant| mentions(&tool.json("status")["failing"], &tenant.network.id);
    eventually("a connection", || first.connects());
    assert_eq!(refused(), 0.0);
    assert!(!host.flows("br-int", "table=77").iter().any(|flow| flow.contains("ct(")));

    let (mut one, mut two) = (0, 0);
    eventually("both floods to be refused", || {
        first.flood(&mut one) & second.flood(&mut two) && is_named(&first) && is_named(&second)
    });
    assert!(limits(&host).values().map(|(_, count)| count).sum::<u32>() < CAPACITY / 8 * 7);
    assert!(quiet.connects() && !is_named(&quiet));
    assert!(refused() > 0.0);
    host.wait_log(AGENT, &format!("network {}: ", first.network.id));
}

#[test]
fn a_lone_network_has_nearly_all_and_a_latecomer_still_connects() {
    let host = Cloud::attach().host();
    let _tool = start(&host);
    let lone = Tenant::boot(&host);
    let mut next = 0;
    eventually("the tracker to fill", || lone.flood(&mut next) && lone.limit() == Some(LONE_SHARE));

    let late = Tenant::boot(&host);
    eventually("the flood's limit to fall", || {
        lone.flood(&mut next);
        lone.limit().is_some_and(|limit| limit < CAPACITY / 5 * 4)
    });
    eventually("a connection", || late.connects());
}

#[test]
fn near_its_limit_a_zone_counts_just_what_it_refuses() {
    let host = Cloud::attach().host();
    let tool = start(&host);
    let tenant = Tenant::boot(&host);
    let has_counted = |table, packets| {
        host.ofctl(&format!("dump-flows br-int table={table}"))
            .contains(&format!("n_packets={packets},"))
    };
    tenant.open(1..33);
    eventually("the connections", || has_counted(77, 32));
    host.appctl(&format!("dpctl/ct-set-limits zone={},limit=40", tenant.zone));
    eventually("the probe", || !host.flows("br-int", "table=78").is_empty());

    // A stream that gets no answer is new to the tracker with every packet, but is not refused.
    eventually("recorded packets", || {
        tenant.open(1..2);
        !has_counted(78, 0)
    });
    let refused = || tool.metric("refused_connections_total");
    assert_eq!(refused(), 0.0);
    tenant.open(1..33);
    tenant.open(100..150);
    tenant.open(1..33);
    eventually("the refusals", || refused() >= 42.0);
    assert_eq!(settled(Duration::from_secs(3), refused), 42.0);
}

#[test]
fn the_kernel_pays_for_limits_only_while_a_large_tracker_is_filling() {
    let host = Cloud::attach().host();
    let _tool = start(&host);
    let tenant = Tenant::boot(&host);
    set_capacity(&host, 320_000);
    if Datapath::current() == Datapath::Userspace {
        return eventually("the larger limit", || tenant.limit() == Some(310_000));
    }
    eventually("no limits", || limits(&host).is_empty());
    show_sysctl(&host, "nf_conntrack_count", 100_000);
    eventually("a share of the rest", || tenant.limit() == Some(210_000));
}

#[test]
fn limits_follow_the_switch_and_yield_to_the_operator() {
    let host = Cloud::attach().host();
    let tool = start(&host);
    let [ours, theirs] = [(); 2].map(|()| Tenant::boot(&host));
    eventually("equal shares", || [ours.limit(), theirs.limit()] == [Some(LONE_SHARE / 2); 2]);

    host.restart_vswitchd(Signal::SIGKILL);
    set_capacity(&host, 2 * CAPACITY);
    eventually("larger shares", || [ours.limit(), theirs.limit()] == [Some(LONE_SHARE); 2]);

    host.appctl(&format!("dpctl/ct-set-limits zone={},limit=77", theirs.zone));
    eventually("the rest to go to one", || ours.limit() == Some(2 * LONE_SHARE));
    host.stop(AGENT, Signal::SIGKILL);
    let watch = host.watch_flows();
    set_capacity(&host, CAPACITY);
    tool.start();
    eventually("a restarted agent to know its own", || ours.limit() == Some(LONE_SHARE));
    assert_eq!(watch.changes(), [""; 0]);

    host.stop(AGENT, Signal::SIGTERM);
    assert_eq!((limits(&host).len(), theirs.limit()), (1, Some(77)));
}
