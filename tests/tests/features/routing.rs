//! Distributed routing, beside upstream's L3 agent.

use std::net::IpAddr;
use std::time::Duration;

use neutron_lab::{
    Agent, Cloud, Direction, Host, Ini, Network, Proxy, Signal, Vm, eventually, id, stretched,
    throughout, within,
};
use serde_json::json;

use crate::policy::{Policy, meters, records};
use crate::traffic::{CLOSED, OPEN, arrives, exchange};
use crate::trunks::Instance;
use crate::{AGENT, CIDR, NOTHING, firewall, group_allowing, restart, settled};

const KINDS: [&str; 3] = ["vxlan", "vlan", "flat"];
/// Upstream's L3 agents run hundreds of commands to build these routers.
const ROUTER_PATIENCE: Duration = Duration::from_secs(120);

fn distributed() -> Ini {
    Ini::new().set("agent", "enable_distributed_routing", true)
}

fn dvr_mac(host: &Host) -> String {
    let query = format!("select mac_address from dvr_host_macs where host = '{}'", host.name());
    host.cloud().sql(&query).to_lowercase().replace('-', ":")
}

fn add_routes(vm: &Vm, network: usize) {
    vm.sh(&format!(
        "ip route add default via 10.{network}.0.1; ip route add default via fd0{network}::1"
    ));
}

/// One router between networks of each kind. Each has a guest on the host with our OVS agent, which
/// also does SNAT, and one on the host with upstream's.
struct Site {
    cloud: Cloud,
    ours: Host,
    theirs: Host,
    proxy: Proxy,
    group: String,
    router: String,
    networks: [Network; 3],
    external: Network,
    near: [Vm; 3],
    far: [Vm; 3],
}

impl Site {
    fn new() -> Self {
        let cloud = Cloud::attach();
        let (ours, theirs) = (cloud.host(), cloud.host());
        theirs.start_agent(Agent::UpstreamOvs, &distributed());
        // Guests that are plugged for this driver work with the others too.
        let proxy = ours.start_proxied(&distributed().with(&firewall("iptables_hybrid")));
        let group = group_allowing(&cloud, OPEN);
        let router = id(&cloud.create("router", json!({"distributed": true}))).to_owned();
        let networks = [0, 1, 2].map(|n| {
            let network = cloud.network(KINDS[n], &format!("10.{n}.0.0/24"));
            let six = cloud.subnet(
                &network.id,
                &format!("fd0{n}::/64"),
                json!({"gateway_ip": format!("fd0{n}::1")}),
            );
            for subnet in [&network.subnet_id, id(&six)] {
                let path = format!("routers/{router}/add_router_interface");
                cloud.request("PUT", &path, Some(json!({"subnet_id": subnet})));
            }
            network
        });
        let outside =
            json!({"provider:physical_network": cloud.physnet(2), "router:external": true});
        let external = cloud.network_with("flat", "203.0.113.0/24", outside, json!({}));
        let gateway = json!({"external_gateway_info": {"network_id": external.id}});
        cloud.update("router", &router, gateway);

        theirs.wait_registered(Agent::UpstreamOvs);
        let [near, far] = [&ours, &theirs].map(|host| {
            [0, 1, 2].map(|n| {
                let vm = host.vm(&networks[n], json!({"security_groups": [group]}));
                add_routes(&vm, n);
                vm
            })
        });
        for (host, mode) in [(&ours, "dvr_snat"), (&theirs, "dvr")] {
            // Unlike an internal port, a veth pair outlives a restart of the userspace datapath.
            let options = Ini::new()
                .set("DEFAULT", "agent_mode", mode)
                .set("DEFAULT", "ovs_use_veth", true)
                .set("DEFAULT", "enable_metadata_proxy", false);
            host.start_agent(Agent::UpstreamL3, &options);
        }
        cloud.boot(near.iter().chain(&far));
        let path = format!("agents/{}/l3-routers", ours.wait_registered(Agent::UpstreamL3));
        cloud.request("POST", &path, Some(json!({"router_id": router})));
        Self { cloud, ours, theirs, proxy, group, router, networks, external, near, far }
    }

    /// Pairs of a guest of ours and one of theirs, between which packets both enter and leave our
    /// host on every kind of network.
    fn pairs(&self) -> impl Iterator<Item = (&Vm, &Vm)> {
        (0..3).map(|n| (&self.near[n], &self.far[(n + 1) % 3]))
    }

    #[track_caller]
    fn wait_routed(&self, stage: &str) {
        let local = (&self.near[0], &self.near[1]);
        for (sender, target) in self.pairs().flat_map(|(a, b)| [(a, b), (b, a)]).chain([local]) {
            for ip in [target.ip(), target.ip6()] {
                let what = format!("{} to reach {ip} ({stage})", sender.ip());
                eventually(&what, || exchange(sender, target, (ip, OPEN)).is_some());
            }
        }
    }

    fn each_firewall_judges_routed_traffic(&self) {
        for driver in ["iptables_hybrid", "noop", "openvswitch"] {
            for direct in [false, true] {
                let options = firewall(driver).set("agent", "explicitly_egress_direct", direct);
                restart(&self.ours, &distributed().with(&options));
                let stage = format!("{driver}, direct: {direct}");
                self.wait_routed(&stage);
                for (vm, peer) in self.pairs() {
                    for ip in [vm.ip(), vm.ip6()] {
                        let passes = || arrives(peer, vm, (ip, CLOSED));
                        match driver {
                            "noop" => eventually(&format!("{ip} to be open ({stage})"), passes),
                            _ => assert!(!passes(), "{ip} is not filtered ({stage})"),
                        }
                    }
                }
            }
        }
    }

    fn the_routers_addresses_stay_on_our_host(&self) {
        let link = self.ours.name().replace("host", "phys1-");
        let learned = self.cloud.fabric().sh(&format!("bridge fdb show dev {link}"));
        assert!(learned.contains(&dvr_mac(&self.ours)), "{learned}");
        let gateways = self.cloud.sql(&format!(
            "select mac_address from ports where device_id = '{}' \
             and device_owner = 'network:router_interface_distributed'",
            self.router
        ));
        assert_eq!(gateways.lines().count(), 6);
        assert!(!gateways.lines().any(|mac| learned.contains(mac)), "{gateways} in {learned}");

        // Without the L3 agent's entry the router must ask, and is answered at the DVR MAC.
        let (router, target) = (format!("qrouter-{}", self.router), &self.far[0]);
        let forget = format!("ip neighbour flush to {} nud all", target.ip());
        self.ours.in_netns(&router).sh(&forget);
        eventually("an answer to the router", || {
            arrives(&self.near[1], target, (target.ip(), OPEN))
        });
    }

    fn guests_reach_the_outside(&self) {
        let outside = self.cloud.outsider(2);
        outside.add_address("203.0.113.1/24");
        let seen_from = |vm: &Vm| exchange(vm, &outside, (outside.ip(), OPEN));
        let address = |text: &serde_json::Value| text.as_str().unwrap().parse::<IpAddr>().unwrap();
        let router = self.cloud.get(&format!("routers/{}", self.router));
        let shared =
            address(&router["external_gateway_info"]["external_fixed_ips"][0]["ip_address"]);
        for vm in self.far.iter().chain(&self.near) {
            let what = format!("SNAT for {}", vm.ip());
            within(stretched(ROUTER_PATIENCE), &what, || seen_from(vm) == Some(shared));
        }

        let vm = &self.near[0];
        let request = json!({"floating_network_id": self.external.id, "port_id": vm.id()});
        let floating = address(&self.cloud.create("floatingip", request)["floating_ip_address"]);
        within(stretched(ROUTER_PATIENCE), "the floating IP", || seen_from(vm) == Some(floating));
        eventually("a way in", || exchange(&outside, vm, (floating, OPEN)) == Some(outside.ip()));
        assert!(!arrives(&outside, vm, (floating, CLOSED)));
    }

    /// Launchpad bugs 1804842, 2004041, 1805808 and 2131666.
    fn restarts_change_nothing(&self) {
        let (host, proxy) = (&self.ours, &self.proxy);
        let options = distributed()
            .with(&firewall("openvswitch"))
            .set("agent", "explicitly_egress_direct", true)
            .set("agent", "extensions", "qos")
            .set("ovs", "qos_meter_bandwidth", true)
            .through(proxy);
        restart(host, &options);
        let policy = Policy::marking(&self.cloud, 26);
        for direction in ["egress", "ingress"] {
            policy.limit_bandwidth(direction, 1000, 1000);
            policy.limit_packets(direction);
        }
        policy.apply_to("port", self.near[1].id());
        let instance = Instance::new(host, &self.networks[1], &self.group);
        let subport = instance.add_new(&self.networks[0], &self.group, 7);
        add_routes(&subport, 0);
        instance.plug();
        instance.wait_status("ACTIVE");
        let wait_working = |stage| {
            self.wait_routed(stage);
            let address = (subport.ip(), OPEN);
            eventually("routing to a subport", || {
                exchange(&self.far[1], &subport, address).is_some()
            });
        };
        wait_working("every feature");
        eventually("a meter for each limit", || meters(host).len() == 4);

        // Other tests' hosts come and go.
        let peer = dvr_mac(&self.theirs);
        let without_strangers = |mut flows: Vec<String>| {
            flows.retain(|flow| !flow.contains("dl_src=fa:16:3f:") || flow.contains(&peer));
            flows
        };
        let state = || (without_strangers(host.all_flows()), meters(host), records(host));
        let (before, watch) = (settled(state), host.watch_flows());
        proxy.forget();
        restart(host, &options);
        eventually("the server to send forwarding entries", || {
            let casts = proxy.requests(Direction::In, "add_fdb_entries");
            casts.iter().any(|cast| cast.to_string().contains(self.far[0].mac()))
        });
        assert_eq!(settled(state), before);
        assert_eq!(without_strangers(watch.changes()), NOTHING);
        drop(watch);

        proxy.cut();
        host.restart_vswitchd(Signal::SIGKILL);
        eventually("every flow and meter to be back", || state() == before);
        wait_working("after the switch restarted");
    }
}

/// The stages share one test because building the routers takes most of its time.
#[test]
fn hosts_of_both_kinds_route_to_each_other_and_to_the_outside() {
    let site = Site::new();
    site.guests_reach_the_outside();
    site.wait_routed("at first");
    site.the_routers_addresses_stay_on_our_host();
    site.each_firewall_judges_routed_traffic();
    site.restarts_change_nothing();
}

/// Launchpad bug 1887148.
#[test]
fn a_cold_boot_with_no_server_never_joins_the_uplinks() {
    let cloud = Cloud::attach();
    let host = &cloud.host();
    let proxy = host.start_proxied(&distributed());
    let guests = [1, 2].map(|n| {
        let physnet = json!({"provider:physical_network": cloud.physnet(n)});
        let network = cloud.network_with("flat", CIDR, physnet, json!({}));
        (host.boot_vm(&network, json!({})), cloud.outsider(n))
    });
    let [(_, one), (_, two)] = &guests;
    let is_apart = || !one.floods_to(two) && !two.floods_to(one);
    let is_carried = || guests.iter().all(|(vm, outsider)| outsider.floods_to(vm));
    eventually("both uplinks to work", is_carried);

    host.stop(AGENT, Signal::SIGKILL);
    proxy.cut();
    host.restart_vswitchd(Signal::SIGKILL);
    host.change_boot_id();
    host.start_again(AGENT);
    eventually("the physical bridges to switch", || {
        assert!(is_apart());
        ["br-phys1", "br-phys2"].iter().all(|bridge| !host.flows(bridge, "").is_empty())
    });
    throughout(Duration::from_secs(2), "the uplinks to stay apart", is_apart);
    proxy.restore();
    eventually("both uplinks to work again", || {
        assert!(is_apart());
        is_carried()
    });
    assert!(is_apart());
}
