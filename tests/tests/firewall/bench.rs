//! A real switch and kernel under one driver, with guests and no Neutron.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::time::Duration;

use agent_pipeline::firewall::{
    AntiSpoofing, Driver, FilteredPort, Frame, Group, Member, OpenFlowFirewall, Payload, Policy,
    RawRule, Settings,
};
use agent_pipeline::tables::int;
use agent_pipeline::{Ledger, Owner, integration};
use neutron_lab::wire::{Wire, contains};
use neutron_lab::{Guest, PATIENCE, Switch};
use neutron_ovs_agent::hybrid::Hybrid;
use neutron_types::{MacAddr, RuleId};
use ovs_lib::flow::{FlowFilter, FlowMod, TableId};
use ovs_lib::openflow::{Connection, Scope};
use tokio::runtime::{Builder, Runtime};

use crate::cases::{PORTS, STRANGER, Trial, UPLINK, group_id, ip, mac, plain_port, port_id};
use crate::frames::encode;

/// The ends of the `cases` module, for real. Behind the uplink is one unfiltered guest. Ordinary
/// switching learns nothing on either bridge, so whatever is left to it is flooded.
pub(crate) struct Bench {
    pub(crate) policy: Policy,
    pub(crate) hybrid: Hybrid,
    firewall: OpenFlowFirewall,
    ledger: Ledger,
    connection: Connection,
    runtime: Runtime,
    ends: BTreeMap<u8, (Guest, Wire)>,
    pub(crate) switch: Switch,
}

impl Bench {
    pub(crate) fn new(driver: Driver) -> Self {
        let switch = Switch::boot();
        switch.add_bridge("br-int");
        switch.add_bridge("br-far");
        let mut plugs = format!(
            "set Bridge br-int flood_vlans=1 fail_mode=secure -- set Bridge br-far flood_vlans=1 \
             -- add-port br-int near -- set Interface near type=patch options:peer=far ofport_request={UPLINK} \
             -- add-port br-far far -- set Interface far type=patch options:peer=near"
        );
        for (TableId(table), settings) in int::settings(1000) {
            let prefixes: Vec<_> =
                settings.prefixes.iter().map(|field| field.to_string()).collect();
            plugs += &format!(
                " -- --id=@{table} create Flow_Table prefixes=[{}] -- set Bridge br-int flow_tables:{table}=@{table}",
                prefixes.join(",")
            );
        }
        let mut ends = BTreeMap::new();
        for end in PORTS.into_iter().chain([UPLINK]) {
            let short = port_id(end).prefix(11);
            let guest = Guest::new(&switch, &format!("tap{short}"), &mac(end).to_string());
            guest.sh("echo 1 > /proc/sys/net/ipv6/conf/eth0/disable_ipv6");
            let hybrid = driver == Driver::Hybrid && end != UPLINK;
            let name = if hybrid { guest.behind_linux_bridge() } else { guest.tap().into() };
            let bridge = if end == UPLINK { "br-far" } else { "br-int" };
            let tag = plain_port(end).vlan;
            plugs += &format!(
                " -- add-port {bridge} {name} tag={tag} -- set Interface {name} ofport_request={end}"
            );
            let wire = guest.wire();
            ends.insert(end, (guest, wire));
        }
        switch.vsctl(&plugs);
        if driver == Driver::Hybrid {
            switch.sh("iptables -P FORWARD DROP; ip6tables -P FORWARD DROP");
        }
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let connection = connect(&runtime, &switch);
        let (hybrid, firewall, ledger) = Default::default();
        let policy = Policy::new(Settings::new(driver));
        let mut bench =
            Self { policy, hybrid, firewall, ledger, connection, runtime, ends, switch };
        bench.set_base();
        bench
    }

    fn set_base(&mut self) {
        let is_closed = self.policy.settings().flows_switch_everything();
        let base = if is_closed { integration::closed_base() } else { integration::base() };
        self.ledger.set(Owner::Base, base);
    }

    /// Group 1 allows nothing and group 2 allows everything. Port 1 is in the first, ports 2 and 3
    /// are in the second, and port 4 has no port security.
    pub(crate) fn populated(driver: Driver) -> Self {
        let mut bench = Self::new(driver);
        let everything = ["ingress", "egress"].map(|way| ["IPv4", "IPv6"].map(|ip| rule(way, ip)));
        bench.group(1, vec![]);
        bench.group(2, everything.concat());
        for (end, group) in [(1, 1), (2, 2), (3, 2), (STRANGER, 2)] {
            bench.port(end, |port| port.groups = [group_id(group)].into());
        }
        bench.port(4, |port| port.port_security = false);
        bench.sync();
        bench
    }

    /// Edits a port, which starts out plain.
    pub(crate) fn port(&mut self, end: u8, edit: impl FnOnce(&mut FilteredPort)) {
        let mut port = self.policy.port(port_id(end)).cloned().unwrap_or_else(|| plain_port(end));
        edit(&mut port);
        self.policy.check(&port).unwrap();
        self.policy.set_port(port_id(end), Some(port));
    }

    /// Sets a stateful group, all of whose rules must be good.
    pub(crate) fn group(&mut self, number: u8, rules: Vec<RawRule<'_>>) {
        assert_eq!(self.policy.set_group(group_id(number), Some(Group::new(true, rules))), []);
    }

    pub(crate) fn member(&mut self, group: u8, end: u8, is_member: bool) {
        let member = Member::new([ip(false, end), ip(true, end)], []);
        self.policy.set_member(group_id(group), port_id(end), is_member.then_some(member));
    }

    /// Runs part of the hybrid driver in the host's network namespace.
    pub(crate) fn drive<T: Send>(
        &mut self,
        work: impl AsyncFnOnce(&mut Hybrid, &Policy) -> T + Send,
    ) -> T {
        let Self { switch, runtime, hybrid, policy, .. } = self;
        switch.netns().enter(|| runtime.block_on(work(hybrid, policy)))
    }

    /// One pass of an agent.
    pub(crate) fn sync(&mut self) {
        let changes = self.policy.take_changes();
        self.firewall.update(&self.policy, &changes, &mut self.ledger);
        AntiSpoofing::default().update(&self.policy, &changes, &mut self.ledger);
        if self.policy.settings().driver == Driver::Hybrid {
            self.drive(async |hybrid, policy| {
                hybrid.apply(policy, &changes).await.unwrap();
                hybrid.sweep(policy).await.unwrap();
            });
        }
        self.runtime.block_on(self.connection.commit(self.ledger.take_changes())).unwrap();
        // Otherwise the datapath's cached flows would follow a moment later.
        self.switch.appctl("revalidator/purge");
        // No one listens at a dead port, and a full socket would lose its first frames once live.
        for id in changes.ports() {
            for (_, (guest, wire)) in self.ends.iter_mut().filter(|(end, _)| port_id(**end) == id) {
                *wire = guest.wire();
            }
        }
    }

    /// Starts afresh from `policy`, as a new agent does, over whatever is installed.
    pub(crate) fn restart(&mut self, policy: Policy) {
        (self.policy, self.hybrid, self.firewall, self.ledger) =
            (policy, Hybrid::new(), OpenFlowFirewall::default(), Ledger::default());
        self.set_base();
        self.switch.ofctl("del-flows br-int");
        self.sync();
    }

    /// Kills the switch, which forgets its flows and connections, and gives it the flows again.
    pub(crate) fn restart_switch(&mut self) {
        self.switch.restart_vswitchd(neutron_lab::Signal::SIGKILL);
        self.connection = connect(&self.runtime, &self.switch);
        assert!(self.put_flows_right() > 0);
    }

    /// Panics unless what is installed reads back as what is wanted.
    #[track_caller]
    pub(crate) fn assert_settled(&mut self) {
        assert_eq!(self.put_flows_right(), 0, "the switch's flows differ");
        if self.policy.settings().driver == Driver::Hybrid {
            let repaired = self.drive(async |hybrid, policy| hybrid.recheck(policy).await.unwrap());
            assert!(!repaired, "the kernel's rules differ");
        }
    }

    fn put_flows_right(&self) -> usize {
        let all = Scope::tables(int::OWNED.iter().copied());
        self.runtime.block_on(self.connection.sync_flows(&all, self.ledger.flows())).unwrap().len()
    }

    pub(crate) fn forget_connections(&self) {
        if self.policy.settings().driver == Driver::Hybrid {
            self.switch.sh("conntrack -F");
        }
        self.runtime.block_on(self.connection.flush_conntrack_zone(1)).unwrap();
    }

    /// Empties the datapath's cache, and has the flows forget where each address was heard.
    pub(crate) fn forget_places(&self) {
        // This comes first, as what a cached flow has carried is learned when that flow goes.
        self.switch.appctl("revalidator/purge");
        let learned = FlowMod::Delete(FlowFilter::all().table(int::LEARNED));
        self.runtime.block_on(self.connection.commit([learned])).unwrap();
    }

    /// An end's guest, with its addresses configured. From now on it answers what it receives.
    pub(crate) fn guest(&self, end: u8) -> &Guest {
        let (guest, _) = &self.ends[&end];
        if !guest.sh("ip address show eth0").contains("inet ") {
            guest.sh("echo 0 > /proc/sys/net/ipv6/conf/eth0/disable_ipv6");
            guest.add_address(&format!("{}/24", ip(false, end)));
            guest.add_address(&format!("{}/64", ip(true, end)));
        }
        guest
    }

    /// The live ends that a packet reaches.
    pub(crate) fn heard(&self, trial: &Trial) -> BTreeSet<u8> {
        self.heard_altered(trial, |frame| frame)
    }

    /// As [`Bench::heard`], with the frame's bytes altered on the way.
    ///
    /// Nothing is waited out: broadcasts that no filter stops follow the packet, and whatever has
    /// not come before them is not coming. The first could overtake it within one batch.
    pub(crate) fn heard_altered(
        &self,
        trial: &Trial,
        alter: impl FnOnce(Vec<u8>) -> Vec<u8>,
    ) -> BTreeSet<u8> {
        let token = || fastrand::u64(..).to_be_bytes();
        let (wanted, sender) = (token(), &self.ends[&trial.from].1);
        sender.send(&alter(encode(trial, wanted)));
        let frame =
            Frame::new(mac(trial.from), MacAddr::BROADCAST, Payload::Arp(Ipv4Addr::UNSPECIFIED));
        let is_live = |end| end == UPLINK || self.policy.port(port_id(end)).is_some();
        let mut heard = BTreeSet::new();
        for marker in [token(), token()] {
            sender.send(&encode(&Trial { frame, ..*trial }, marker));
            for (&end, (_, wire)) in
                self.ends.iter().filter(|(end, _)| **end != trial.from && is_live(**end))
            {
                let limit = if end == STRANGER { Duration::from_millis(1) } else { PATIENCE };
                // An ICMP error would quote the token, but under its sender's address.
                let is_it = |frame: &[u8]| {
                    contains(frame, &wanted) && frame[6..12] == trial.frame.src.octets()
                };
                let next = || wire.receive(limit, |frame| is_it(frame) || contains(frame, &marker));
                let followed = std::iter::from_fn(next).find(|frame| {
                    heard.extend(is_it(frame).then_some(end));
                    !is_it(frame)
                });
                assert_eq!(followed.is_some(), end != STRANGER, "a broadcast at end {end}");
            }
        }
        heard
    }

    /// Sends a packet, and does not wait for it.
    pub(crate) fn send(&self, trial: &Trial) -> [u8; 8] {
        let token = fastrand::u64(..).to_be_bytes();
        self.send_frame(trial.from, &encode(trial, token));
        token
    }

    pub(crate) fn send_frame(&self, from: u8, frame: &[u8]) {
        self.ends[&from].1.send(frame);
    }

    /// Sends a packet and nothing else, and waits for it at the end whose MAC address it is sent to.
    #[track_caller]
    pub(crate) fn carry(&self, trial: &Trial) {
        let (token, (_, wire)) = (self.send(trial), &self.ends[&trial.frame.dst.octets()[5]]);
        assert!(wire.receive(PATIENCE, |frame| contains(frame, &token)).is_some(), "{trial:?}");
    }

    /// Whether a packet reaches the end whose MAC address it is sent to.
    pub(crate) fn delivers(&self, trial: Trial) -> bool {
        self.heard(&trial).contains(&trial.frame.dst.octets()[5])
    }
}

fn connect(runtime: &Runtime, switch: &Switch) -> Connection {
    runtime.block_on(Connection::connect_unix(switch.run_dir().join("br-int.mgmt"))).unwrap()
}

/// A rule for every protocol and peer.
pub(crate) fn rule(direction: &'static str, ethertype: &'static str) -> RawRule<'static> {
    RawRule::new(RuleId::from_u128(fastrand::u128(..)), direction, ethertype)
}

/// An ingress rule for IPv4 UDP, from a group's members or else from anywhere.
pub(crate) fn allow_udp(first: u16, last: u16, from_group: Option<u8>) -> RawRule<'static> {
    let mut rule = rule("ingress", "IPv4");
    (rule.protocol, rule.remote_group) = (Some("udp"), from_group.map(group_id));
    (rule.port_range_min, rule.port_range_max) = (Some(first.into()), Some(last.into()));
    rule
}
