//! The `qos` extension.

use neutron_lab::wire::arp_request;
use neutron_lab::{Cloud, Datapath, Guest, Host, Ini, Network, Vm, eventually};
use serde_json::json;

use crate::policy::{Policy, meters, records};
use crate::traffic::{Flood, OPEN, dscp};
use crate::{CIDR, firewall, group_allowing, restart};

/// A flat network with the guest under test, a neighbour on its host, and a machine on the wire.
struct Bench {
    cloud: Cloud,
    host: Host,
    network: Network,
    vm: Vm,
    neighbour: Vm,
    outsider: Guest,
}

impl Bench {
    fn new(options: &Ini) -> Self {
        let cloud = Cloud::attach();
        let [host] = cloud.ovs_hosts(options);
        let network = cloud.network("flat", CIDR);
        cloud.subnet(&network.id, "fd00::/64", json!({}));
        // The server leaves an instance's guarantees to Placement, which the lab does not have.
        let port =
            json!({"security_groups": [group_allowing(&cloud, OPEN)], "device_owner": "lab:guest"});
        let [vm, neighbour] = [(); 2].map(|()| host.vm(&network, port.clone()));
        cloud.boot([&vm, &neighbour]);
        let outsider = cloud.outsider(1);
        outsider.add_address("10.0.0.1/24");
        Self { cloud, host, network, vm, neighbour, outsider }
    }

    #[track_caller]
    fn wait_mark(&self, mark: u8) {
        for ip in [self.neighbour.ip(), self.neighbour.ip6()] {
            let what = format!("DSCP {mark} towards {ip}");
            eventually(&what, || dscp(&self.vm, &self.neighbour, ip) == Some(mark));
        }
        assert_eq!(dscp(&self.vm, &self.outsider, self.outsider.ip()), Some(mark));
    }

    /// Waits until this many meters are in force.
    #[track_caller]
    fn wait_meters(&self, count: usize) {
        eventually(&format!("{count} meters"), || {
            let flows = self.host.flows("br-int", "");
            let is_used = |meter: &String| {
                let action = format!("meter:{},", meter.split(' ').next().unwrap());
                flows.iter().any(|flow| flow.contains(&action))
            };
            let meters = meters(&self.host);
            meters.len() == count && meters.iter().all(is_used)
        });
        self.host.appctl("revalidator/wait");
    }

    /// Waits until the kernel has a traffic class that shows this text.
    #[track_caller]
    fn wait_class(&self, device: &str, text: &str) {
        let classes = || self.host.sh(&format!("tc class show dev {device}"));
        eventually(&format!("{text:?} on {device}"), || classes().contains(text));
    }

    /// The guest's ingress limit holds for a MAC address that it shares with its neighbour, but
    /// only while it has that address. Naming the neighbour's own MAC address limits nothing.
    #[track_caller]
    fn assert_limit_follows_a_pair(&self, rate: u32, burst: u32) {
        const SHARED: &str = "02:00:00:00:00:77";
        let Self { cloud, vm, neighbour, outsider, .. } = self;
        let pair = |vm: &Vm, mac| json!({"ip_address": vm.ip(), "mac_address": mac});
        let pairs = [pair(vm, SHARED), pair(vm, neighbour.mac())];
        cloud.update("port", vm.id(), json!({"allowed_address_pairs": pairs}));
        let pairs = [pair(neighbour, SHARED)];
        cloud.update("port", neighbour.id(), json!({"allowed_address_pairs": pairs}));
        let take = |vm: &Vm| {
            // With no address of its own, the device takes in frames and sends none.
            vm.sh(&format!(
                "ip link add shared link eth0 address {SHARED} type macvlan
                 ip link set shared addrgenmode none; ip link set shared arp off up"
            ));
            let claim = arp_request((SHARED, vm.ip()), outsider.ip());
            eventually("the address to be heard", || vm.frame_reaches(outsider, &claim));
            self.host.appctl("revalidator/wait");
        };

        take(vm);
        Flood::BITS.via(SHARED).assert_limited(outsider, vm, rate, burst);
        Flood::BITS.assert_passes(outsider, neighbour);
        take(neighbour);
        Flood::BITS.via(SHARED).assert_passes(outsider, neighbour);
        [vm, neighbour].iter().for_each(|vm| drop(vm.sh("ip link delete shared")));
    }

    fn policing(&self) -> String {
        let columns = "ingress_policing_rate ingress_policing_burst";
        self.host.vsctl(&format!("get Interface {} {columns}", self.vm.tap())).replace('\n', " ")
    }

    fn set_rate(&self, rule: &str, frames: u32) {
        let body = json!({"bandwidth_limit_rule": {"max_kbps": frames * 8}});
        self.cloud.request("PUT", rule, Some(body));
    }
}

#[test]
fn marks_and_records_follow_the_policy() {
    let options = firewall("noop").set("agent", "extensions", "qos");
    let bench = Bench::new(&options);
    let Bench { cloud, host, network, vm, neighbour, outsider } = &bench;
    // Nova gives each VIF such a record, and an operator may have one on an uplink.
    for port in [vm.tap(), "phys2"] {
        host.vsctl(&format!("set Port {port} qos=@q -- --id=@q create QoS type=linux-noop"));
    }
    let foreign = records(host);
    Flood::BITS.assert_passes(neighbour, vm);

    Policy::marking(cloud, 10).apply_to("network", &network.id);
    bench.wait_mark(10);
    let own = Policy::marking(cloud, 26);
    let ingress = own.limit_bandwidth("ingress", 200, 20);
    let egress = own.limit_bandwidth("egress", 100, 0);
    let guarantee = own.add("minimum_bandwidth", json!({"direction": "egress", "min_kbps": 400}));
    own.apply_to("port", vm.id());
    bench.wait_mark(26);
    assert_eq!(dscp(neighbour, vm, vm.ip()), Some(10));

    // Not every kernel has a policer, and the userspace datapath uses no queue but the first.
    // The `kernel` suite measures these two.
    eventually("policing", || bench.policing() == "800 640");
    bench.wait_class("phys1", "rate 400Kbit");
    let ofport = host.ofport(vm.tap()).unwrap();
    let packet = format!("in_port={ofport},dl_src={},dl_dst={}", vm.mac(), outsider.mac());
    let trace = host.appctl(&format!("ofproto/trace br-int {packet}"));
    // The kernel's name for a queue is its traffic class, and queue 0 is class 1:1.
    let priority = match Datapath::current() {
        Datapath::Userspace => ofport,
        Datapath::Kernel => 0x1_0001 + ofport,
    };
    assert!(trace.contains(&format!("skb_priority({priority:#x})")), "{trace}");
    bench.wait_class(vm.tap(), "ceil 1600Kbit");
    Flood::BITS.assert_limited(neighbour, vm, 200, 20);

    bench.set_rate(&ingress, 50);
    bench.wait_class(vm.tap(), "ceil 400Kbit");
    Flood::BITS.assert_limited(outsider, vm, 50, 20);
    eventually("a QoS and a queue for each rule", || records(host).len() == foreign.len() + 4);
    let before = records(host);
    restart(host, &options);
    assert_eq!(records(host), before);

    for rule in [&ingress, &egress, &guarantee] {
        cloud.request("DELETE", rule, None);
    }
    eventually("the records to go", || records(host) == foreign && bench.policing() == "0 0");
    assert_ne!(host.vsctl("get Port phys2 qos"), "[]");
    Flood::BITS.assert_passes(neighbour, vm);
    cloud.update("port", vm.id(), json!({"qos_policy_id": null}));
    bench.wait_mark(10);
    cloud.update("network", &network.id, json!({"qos_policy_id": null}));
    bench.wait_mark(0);

    own.limit_bandwidth("ingress", 200, 20);
    own.apply_to("port", vm.id());
    bench.wait_class(vm.tap(), "ceil 1600Kbit");

    own.limit_bandwidth("egress", 100, 0);
    eventually("policing", || bench.policing() == "800 640");
    host.stop("ovs-agent", neutron_lab::Signal::SIGTERM);
    let by_hand = format!("Interface {} ingress_policing_rate", neighbour.tap());
    host.vsctl(&format!("set {by_hand}=90000"));
    host.start_agent(neutron_lab::Agent::Ovs, &firewall("noop"));
    eventually("the limits to go with the extension", || {
        records(host) == foreign && bench.policing() == "0 0"
    });
    assert_eq!(host.vsctl(&format!("get {by_hand}")), "90000");

    restart(host, &options);
    bench.wait_class(vm.tap(), "ceil 1600Kbit");
    vm.unplug();
    eventually("the records to go with their VIF", || records(host) == foreign);
}

#[test]
fn meters_limit_bits_and_packets() {
    let options = firewall("openvswitch").set("agent", "extensions", "qos");
    let bench = Bench::new(&options.set("ovs", "qos_meter_bandwidth", true));
    let Bench { cloud, host, vm, neighbour, outsider, .. } = &bench;
    let policy = Policy::new(cloud);
    policy.apply_to("port", vm.id());

    let egress = policy.limit_bandwidth("egress", 100, 20);
    bench.wait_meters(1);
    Flood::BITS.assert_limited(vm, outsider, 100, 20);
    Flood::BITS.assert_passes(outsider, vm);
    let ingress = policy.limit_bandwidth("ingress", 200, 20);
    bench.wait_meters(2);
    Flood::BITS.assert_limited(outsider, vm, 200, 20);
    Flood::BITS.assert_limited(neighbour, vm, 200, 20);
    Flood::BITS.assert_passes(neighbour, outsider);
    assert_eq!((records(host).len(), bench.policing().as_str()), (0, "0 0"));
    bench.assert_limit_follows_a_pair(200, 20);

    bench.set_rate(&egress, 400);
    eventually("the new rate", || meters(host).iter().any(|meter| meter.contains("rate=3200")));
    Flood::BITS.assert_limited(vm, neighbour, 400, 20);
    for rule in [&ingress, &egress] {
        cloud.request("DELETE", rule, None);
    }
    bench.wait_meters(0);
    Flood::PACKETS.assert_passes(vm, neighbour);

    for direction in ["egress", "ingress"] {
        policy.limit_packets(direction);
    }
    bench.wait_meters(2);
    Flood::PACKETS.assert_limited(vm, neighbour, 1000, 1000);
    Flood::PACKETS.assert_limited(outsider, vm, 1000, 1000);
    host.ofctl("del-meters br-int");
    bench.wait_meters(2);
    vm.unplug();
    bench.wait_meters(0);
}
