//! What `ovs-ofctl dump-flows` prints of other controllers' live bridges.

use std::collections::BTreeSet;

use neutron_lab::{Agent, Cloud, Datapath, Ini, Signal, Switch, eventually};
use ovs_lib::flow::{Flow, FlowFilter, Group, OfPort, TableId};
use ovs_lib::openflow::{Connection, FlowDump};
use serde_json::json;

use crate::bench::{Bench, assert_same};

fn flows_of(dump: &FlowDump) -> Vec<Flow> {
    dump.flows.iter().map(|stats| stats.flow.clone()).collect()
}

/// Checks a bridge whose controller has stopped, and returns the dump that has names.
async fn check_dumps(switch: &Switch, bridge: &str) -> String {
    let ofctl = |options: &str, command: &str, file: &str| {
        switch.sh(&format!("ovs-ofctl {options} {command} {bridge} {file}"))
    };
    let connection = Connection::connect_unix(switch.run_dir().join(format!("{bridge}.mgmt")));
    let connection = connection.await.unwrap();
    let names = connection.names().await.unwrap();
    let parse = |options: &str| {
        let text = ofctl(options, "dump-flows", "");
        let dump = FlowDump::parse_with(&text, &names).unwrap_or_else(|error| {
            panic!("{options}: {error}: {}", text.lines().nth(error.line - 1).unwrap())
        });
        assert_eq!(dump.flows.len(), text.matches("actions=").count(), "{options}");
        dump
    };

    let expected = flows_of(&parse("-O OpenFlow15 --no-names"));
    for options in ["-O OpenFlow15 --names --color=always", "-O OpenFlow15 --no-stats --rsort"] {
        assert_same(&flows_of(&parse(options)), &expected, options);
    }
    let dumped = connection.dump_flows(&FlowFilter::all()).await.unwrap();
    assert_same(&dumped, &flows_of(&parse("-O OpenFlow14 --names")), "as the library dumps it");
    // Older versions lose detail, so their text need only be taken back.
    for options in ["-O OpenFlow10", "-O OpenFlow13 --names"] {
        let file = switch
            .write("flows.txt", FlowDump { names: <_>::default(), ..parse(options) }.to_string());
        switch.sh(&format!("ovs-ofctl -O OpenFlow15 parse-flows {} >/dev/null", file.display()));
    }

    // The switch itself says that what is printed, with no help from it, means the same.
    let as_told = || {
        let text = ofctl("-O OpenFlow15 --no-stats", "dump-flows", "");
        // OVN has spellings of its own for two actions.
        let text = text.replace("dec_ttl()", "dec_ttl").replace("/0x3f->ip_dscp", "->ip_dscp");
        BTreeSet::from_iter(text.lines().map(|line| line.trim().to_owned()))
    };
    let (before, named) = (as_told(), ofctl("-O OpenFlow15 --names", "dump-flows", ""));
    let file = switch.write("flows.txt", named.parse::<FlowDump>().unwrap().to_string());
    ofctl("-O OpenFlow15", "del-flows", "");
    ofctl("-O OpenFlow15", "add-flows", &file.to_string_lossy());
    assert_eq!(Vec::from_iter(as_told().symmetric_difference(&before)), [""; 0]);
    named
}

#[track_caller]
fn assert_has(dump: &str, words: &[&str]) {
    for word in words {
        assert!(dump.contains(word), "the dump has no {word}");
    }
}

#[tokio::test]
async fn names_of_ports_and_tables_are_read_and_printed() {
    let bench = Bench::new().await;
    for (number, name) in
        (1..).zip(["eth0", "tap-1", "normal", "long-and-the-same-1", "long-and-the-same-2"])
    {
        bench.switch.vsctl(&format!(
            "add-port br0 {name} -- set Interface {name} type=patch options:peer=none{number} \
             ofport_request={number}"
        ));
    }
    bench
        .switch
        .vsctl("-- --id=@t create Flow_Table name=my-acl -- set Bridge br0 flow_tables:4=@t");
    let lines = [
        "in_port=1,send_flow_rem,importance=3 actions=output:2,output:3,4,resubmit(2,4),goto_table:4",
        "table=4,ip actions=set_field:2->in_port,ct(table=4),learn(table=4,in_port=1)",
    ];
    bench.ofctl_add("-O OpenFlow14", lines);
    let names = bench.bridge.names().await.unwrap();
    assert_eq!(
        (names.port("tap-1"), names.table("my-acl")),
        (Some(OfPort::new(2)), Some(TableId(4)))
    );

    let text = bench.switch.sh("ovs-ofctl -O OpenFlow14 --names dump-flows br0");
    assert_has(&text, &["in_port=eth0", "output:\"tap-1\"", "table=\"my-acl\""]);
    // `ovs-ofctl` prints this name bare, which it would itself read as the reserved port.
    let dump = FlowDump::parse_with(&text.replace(":normal", ":\"normal\""), &names).unwrap();
    assert_same(&flows_of(&dump), &bench.dump().await, "with names");
    assert_has(&dump.to_string(), &["in_port=eth0", "output:\"normal\"", "goto_table:\"my-acl\""]);

    let before = bench.switch.flows("br0", "");
    bench.clear().await;
    bench.ofctl_add("-O OpenFlow14", [dump]);
    assert_eq!(bench.switch.flows("br0", ""), before);
}

#[tokio::test]
async fn the_flows_of_upstreams_agent_are_read_and_printed() {
    let cloud = Cloud::attach();
    let host = cloud.host();
    let options = Ini::new().set("securitygroup", "firewall_driver", "openvswitch");
    host.start_agent(Agent::UpstreamOvs, &options);
    host.wait_registered(Agent::UpstreamOvs);
    let [overlay, vlan] = ["vxlan", "vlan"].map(|kind| cloud.network(kind, "10.0.0.0/24"));
    let vms = [&overlay, &vlan].map(|network| host.vm(network, json!({})));
    cloud.boot(&vms);
    host.stop(Agent::UpstreamOvs.name(), Signal::SIGKILL);
    host.vsctl("clear Bridge br-int protocols -- clear Bridge br-tun protocols");

    let integration = check_dumps(&host, "br-int").await;
    assert_has(&integration, &["ct(commit", "conjunction(", "in_port=\"", "nd_target="]);
    assert_has(&check_dumps(&host, "br-tun").await, &["learn(", "output:\"patch-int\""]);
}

/// A switch with two guests' ports, a router, a gateway and most of OVN's features.
const NORTHBOUND: &str = "
    ls-add sw -- ls-add public -- lr-add r -- set Logical_Router r options:chassis=here
    lsp-add sw a -- lsp-set-addresses a '02:00:00:00:00:01 10.0.0.2 fd00::2'
    lsp-set-port-security a '02:00:00:00:00:01 10.0.0.2 fd00::2'
    lsp-add sw b -- lsp-set-addresses b '02:00:00:00:00:02 10.0.0.3'
    lrp-add r r-sw 02:00:00:00:01:01 10.0.0.1/24 fd00::1/64
    lrp-add r r-public 02:00:00:00:01:02 192.0.2.1/24 -- lrp-set-options r-public gateway_mtu=1400
    lsp-add sw sw-r -- lsp-set-type sw-r router -- lsp-set-addresses sw-r router
    lsp-set-options sw-r router-port=r-sw
    lsp-add public public-r -- lsp-set-type public-r router -- lsp-set-addresses public-r router
    lsp-set-options public-r router-port=r-public
    lr-nat-add r snat 192.0.2.1 10.0.0.0/24 -- lr-nat-add r dnat_and_snat 192.0.2.9 10.0.0.2
    --ecmp lr-route-add r 0.0.0.0/0 192.0.2.253
    --ecmp lr-route-add r 0.0.0.0/0 192.0.2.254
    lb-add web 10.0.0.80:80 10.0.0.2:8080,10.0.0.3:8080 tcp -- ls-lb-add sw web -- lr-lb-add r web
    set Load_Balancer web selection_fields=ip_src,tp_src options:affinity_timeout=60
    meter-add logs drop 10 pktps
    --log --meter=logs acl-add sw to-lport 9 'ip4.src == {1.0.0.1,2.0.0.2} && tcp.dst == {22,443}' allow-related
    acl-add sw to-lport 1 ip4 reject
    qos-add sw from-lport 1 'inport == \"a\"' rate=1000 dscp=12
    --wait=hv sync";

#[tokio::test]
async fn the_flows_and_groups_of_ovn_controller_are_read_and_printed() {
    let switch = Switch::boot();
    let dir = switch.dir().display().to_string();
    switch.sh("mkdir /run/ovn");
    for side in ["nb", "sb"] {
        switch
            .sh(&format!("ovsdb-tool create {dir}/{side}.db /usr/share/ovn/ovn-{side}.ovsschema"));
        let socket = format!("/run/ovn/ovn{side}_db.sock");
        switch.start(side, &format!("ovsdb-server {dir}/{side}.db --remote=punix:{socket}"));
        eventually("a database", || {
            switch.succeeds(&format!("ovn-{side}ctl --no-leader-only init"))
        });
    }
    switch.vsctl(&format!(
        "set Open_vSwitch . external_ids:system-id=here external_ids:ovn-encap-type=geneve \
         external_ids:ovn-encap-ip=127.0.0.1 external_ids:ovn-remote=unix:/run/ovn/ovnsb_db.sock \
         external_ids:ovn-bridge-datapath-type={}",
        Datapath::current()
    ));
    switch.start("northd", "ovn-northd");
    switch.start("controller", "ovn-controller");
    eventually("the chassis", || switch.sh("ovn-sbctl show").contains("here"));
    switch.vsctl(
        "add-port br-int tap-a -- set Interface tap-a type=internal external_ids:iface-id=a",
    );
    let commands = NORTHBOUND.trim().lines().map(|line| format!("ovn-nbctl --timeout=60 {line}\n"));
    switch.sh(&String::from_iter(commands));
    switch.sh("ovn-sbctl chassis-add there geneve 127.0.0.2 -- lsp-bind b there");
    eventually("the flows of both ports and of every feature", || {
        let text = switch.sh("ovs-ofctl -O OpenFlow15 --names dump-flows br-int");
        let words = "in_port=\"tap-a\" ->tun_metadata0 group: controller(userdata= meter_id= meter: \
            check_pkt_larger( nat( learn( conjunction(";
        words.split(' ').all(|word| text.contains(word))
    });
    switch.stop("controller", Signal::SIGKILL);

    check_dumps(&switch, "br-int").await;

    let groups = || {
        let text = switch.sh("ovs-ofctl -O OpenFlow15 dump-groups br-int");
        BTreeSet::from_iter(text.lines().skip(1).map(String::from))
    };
    let before = groups();
    assert_has(&String::from_iter(before.clone()), &["selection_method=dp_hash", "fields("]);
    let printed = before.iter().map(|line| format!("{}\n", line.parse::<Group>().unwrap()));
    let file = switch.write("groups.txt", String::from_iter(printed));
    switch.sh("ovs-ofctl -O OpenFlow15 del-groups br-int");
    switch.sh(&format!("ovs-ofctl -O OpenFlow15 add-groups br-int {}", file.display()));
    assert_eq!(groups(), before);
}
