//! What the bridges learn is bounded, and the agent never reads it.

use neutron_lab::wire::{BROADCAST, ethernet};
use neutron_lab::{Agent, Cloud, Host, Ini, Signal, Vm, eventually, is_learned};
use serde_json::{Value, json};

use crate::{AGENT, CIDR, firewall};

/// What a bridge may learn under [`small`].
const ADDRESSES: usize = 100;
/// The room that the tunnel bridge keeps beyond that, for the agent's own flows.
const ROOM: usize = 4096;

fn small() -> Ini {
    firewall("noop").set("ovs", "bridge_mac_table_size", ADDRESSES)
}

fn open_port() -> Value {
    json!({"port_security_enabled": false, "security_groups": []})
}

fn mac(number: usize) -> String {
    format!("02:00:00:00:{:02x}:{:02x}", number >> 8, number & 0xff)
}

fn learned(host: &Host, filter: &str) -> Vec<String> {
    let flows = host.flows("br-tun", &format!("table=20,{filter}"));
    flows.into_iter().filter(|flow| is_learned(flow)).collect()
}

/// Sends from an address until `host` has learned it, and returns that flow.
fn announce(vm: &Vm, source: &str, host: &Host, is_new: impl Fn(&String) -> bool) -> String {
    let wire = vm.wire();
    eventually(&format!("{source} to be learned"), || {
        wire.send(&ethernet(source, BROADCAST, 0x88b5, &[0; 46]));
        learned(host, &format!("dl_dst={source}")).into_iter().find(&is_new)
    })
}

/// Adds copies of a flow that was really learned, since a real flood of that size is slow.
fn crowd(host: &Host, loud: &Vm, count: usize) {
    let model = announce(loud, &mac(0), host, |_| true);
    let copies: Vec<_> = (1..count).map(|number| model.replace(&mac(0), &mac(number))).collect();
    let file = host.write("copies", copies.join("\n"));
    host.ofctl(&format!("--bundle add-flows br-tun {}", file.display()));
}

fn table_settings(host: &Host) -> String {
    host.vsctl("list Flow_Table -- get Bridge br-int flow_tables -- get Bridge br-tun flow_tables")
}

/// Restarts the agent, and waits for a whole pass after its first sync.
fn restart(host: &Host, vm: &Vm) {
    let tag = host.tag(vm.ovs_port());
    host.restart(AGENT, Signal::SIGKILL);
    host.wait_log(AGENT, "the first sync is complete");
    host.vsctl(&format!("set Port {} tag=999", vm.ovs_port()));
    eventually("a pass", || host.tag(vm.ovs_port()) == tag);
}

#[test]
fn a_flood_displaces_only_its_own_networks_addresses() {
    let cloud = Cloud::attach();
    let [host, peer, third] = cloud.ovs_hosts(&small());
    let [noisy, quiet] = [(); 2].map(|()| cloud.network("vxlan", CIDR));
    let [heard, loud, mover] = [&host, &peer, &third].map(|host| host.vm(&noisy, open_port()));
    let [near, far] = [&host, &peer].map(|host| host.vm(&quiet, open_port()));
    cloud.boot([&heard, &loud, &mover, &near, &far]);
    eventually("traffic", || near.reaches(&far) && heard.reaches(&loud) && heard.reaches(&mover));
    let neighbour = announce(&far, "02:aa:00:00:00:01", &host, |_| true);
    let populated = || host.flows("br-tun", "table=20,vlan_tci=0x1000/0x1000");
    eventually("l2population's entries", || populated().len() == 4);

    crowd(&host, &loud, 2 * ROOM);
    assert_eq!(host.flows("br-tun", "table=20").len(), ADDRESSES + ROOM);
    assert!(learned(&host, "").contains(&neighbour));
    assert_eq!(populated().len(), 4);

    // At the bound, new addresses and moved ones are learned, and announced ones installed.
    announce(&far, "02:aa:00:00:00:02", &host, |_| true);
    let before = announce(&loud, "02:bb:00:00:00:01", &host, |_| true);
    announce(&mover, "02:bb:00:00:00:01", &host, |flow| *flow != before);
    let late = peer.boot_vm(&noisy, open_port());
    eventually("the new entry", || populated().iter().any(|flow| flow.contains(late.mac())));
    assert!(host.flows("br-tun", "table=20").len() <= ADDRESSES + ROOM);
}

#[test]
fn a_bound_gives_way_to_announced_addresses() {
    let cloud = Cloud::attach();
    let [host, peer] = cloud.ovs_hosts(&small());
    let network = cloud.network("vxlan", CIDR);
    let near = host.boot_vm(&network, json!({}));
    host.vsctl(
        "set Bridge br-tun flow_tables:20=@t \
         -- --id=@t create Flow_Table flow_limit=2 overflow_policy=evict",
    );
    let far = [(); 3].map(|()| peer.vm(&network, json!({})));
    cloud.boot(&far);
    for vm in &far {
        let entry = format!("table=20,vlan_tci=0x1000/0x1000,dl_dst={}", vm.mac());
        eventually("its entry", || !host.flows("br-tun", &entry).is_empty());
        eventually("traffic", || near.reaches(vm));
    }
    assert!(!host.log(AGENT).contains("a pass failed"));
}

#[test]
fn the_agent_is_told_nothing_of_learned_flows() {
    let cloud = Cloud::attach();
    let [host, peer] = cloud.ovs_hosts(&firewall("noop").set("agent", "l2_population", false));
    let network = cloud.network("vxlan", CIDR);
    let [near, loud] = [&host, &peer].map(|host| host.vm(&network, open_port()));
    cloud.boot([&near, &loud]);
    eventually("traffic", || near.reaches(&loud));

    // The switch logs each OpenFlow message that it sends.
    host.appctl("vlog/set vconn:dbg");
    host.appctl("vlog/disable-rate-limit vconn");
    crowd(&host, &loud, 2000);
    host.ofctl(&format!(
        "add-flow br-int table=63,hard_timeout=300,reg6=4000,dl_dst={},actions=",
        mac(1999)
    ));
    host.boot_vm(&cloud.network("vxlan", CIDR), json!({}));
    restart(&host, &near);
    host.ofctl("--strict del-flows br-tun table=20,priority=0,vlan_tci=0x1000/0x1000");
    host.wait_log(AGENT, "repaired the flows of br-tun");

    let log = host.log(neutron_lab::Switch::VSWITCHD);
    assert!(log.contains("OFPST_FLOW reply") && log.contains("event=DELETED"));
    let is_report = |line: &&str| line.contains("duration=") || line.contains("event=");
    assert_eq!(log.lines().filter(is_report).find(|line| line.contains(&mac(1999))), None);
    assert_eq!(learned(&host, "dl_dst=02:00:00:00:00:00/ff:ff:ff:ff:00:00").len(), 2000);
}

#[test]
fn what_was_learned_goes_with_its_vlan_or_its_tunnel() {
    let cloud = Cloud::attach();
    let [host, peer, third] = cloud.ovs_hosts(&firewall("noop"));
    let [staying, leaving] = [(); 2].map(|()| cloud.network("vxlan", CIDR));
    let [near, far, other] = [&host, &peer, &third].map(|host| host.vm(&staying, open_port()));
    let [last, remote] = [&host, &peer].map(|host| host.vm(&leaving, open_port()));
    cloud.boot([&near, &far, &other, &last, &remote]);
    for (number, vm) in [&far, &other, &remote].into_iter().enumerate() {
        announce(vm, &mac(number), &host, |_| true);
    }
    let vlans = [&near, &last].map(|vm| host.tag(vm.ovs_port()).unwrap());
    let place = |vlan| format!("table=63,reg6={vlan},dl_dst={}", mac(3));
    for vlan in vlans {
        host.ofctl(&format!("add-flow br-int {},hard_timeout=300,actions=", place(vlan)));
    }
    let known =
        || [0, 1, 2].map(|number| !learned(&host, &format!("dl_dst={}", mac(number))).is_empty());

    other.unplug();
    eventually("the tunnel's flows to go", || known() == [true, false, true]);

    host.stop(AGENT, Signal::SIGKILL);
    last.unplug();
    host.start_again(AGENT);
    eventually("the network's flows to go", || known() == [true, false, false]);
    let left = || vlans.map(|vlan| host.flows("br-int", &place(vlan)).len());
    eventually("its addresses to go", || left() == [1, 0]);
}

#[test]
fn table_settings_are_kept_right_and_an_operators_bound_stands() {
    let cloud = Cloud::attach();
    let host = cloud.host();
    // Open vSwitch 3.5 names a table's prefix fields only at this level.
    host.appctl("vlog/set bridge:dbg");
    host.add_bridge("br-tun");
    host.vsctl(
        "set Bridge br-tun flow_tables:20=@t \
         -- --id=@t create Flow_Table flow_limit=500000 overflow_policy=evict",
    );
    host.start_agent(Agent::Ovs, &small());
    host.wait_registered(Agent::Ovs);
    let vm = host.boot_vm(&cloud.network("vxlan", CIDR), json!({}));
    let row =
        |bridge, table| host.vsctl(&format!("--if-exists get Bridge {bridge} flow_tables:{table}"));
    let get = |bridge, table, column| {
        host.vsctl(&format!("--if-exists get Flow_Table '{}' {column}", row(bridge, table)))
    };
    assert_eq!(get("br-tun", 20, "flow_limit"), "500000");
    assert_eq!(get("br-int", 72, "prefixes"), "[ip_dst, ip_src, ipv6_dst]");
    host.wait_log(neutron_lab::Switch::VSWITCHD, "82: Prefix lookup with: ip_dst,ip_src,ipv6_src");

    let settings = table_settings(&host);
    restart(&host, &vm);
    assert_eq!(table_settings(&host), settings);

    host.vsctl(&format!("set Flow_Table {} flow_limit=7", row("br-int", 63)));
    eventually("the limit", || get("br-int", 63, "flow_limit") == ADDRESSES.to_string());
    host.vsctl("clear Bridge br-tun flow_tables");
    eventually("the bound", || get("br-tun", 20, "flow_limit") == (ADDRESSES + ROOM).to_string());

    let flow = |vlan, number| {
        format!("table=63,hard_timeout=300,reg6={vlan},dl_dst={},actions=\n", mac(number))
    };
    let flood = (0..2 * ADDRESSES).map(|number| flow(9, number));
    let file = host.write("flows", [flow(8, 0)].into_iter().chain(flood).collect::<String>());
    host.ofctl(&format!("add-flows br-int {}", file.display()));
    let counts = ["table=63,reg6=8", "table=63"].map(|filter| host.flows("br-int", filter).len());
    assert_eq!(counts, [1, ADDRESSES]);
}
