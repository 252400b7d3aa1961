//! The `Bridge` wrapper.

use std::time::Duration;

use neutron_lab::{Guest, Signal, Switch, eventually};
use neutron_types::TunnelType;
use ovs_lib::flow::{Flow, FlowFilter, TableId};
use ovs_lib::openflow::Scope;
use ovs_lib::ovsdb::{Client, FailMode, PortSpec, Tos, Tunnel, Vlan};
use ovs_lib::{Bridge, BridgeError, BridgeSpec};

use crate::{connect, patient, with_switch};

fn netdev() -> BridgeSpec {
    BridgeSpec::default().datapath_type("netdev")
}

async fn create(client: &Client, name: &str, spec: BridgeSpec) -> Bridge {
    let bridge = Bridge::new(client.clone(), name);
    bridge.create(&spec).await.unwrap();
    bridge
}

fn flows<const N: usize>(texts: [&str; N]) -> [Flow; N] {
    texts.map(|text| text.parse().unwrap())
}

fn guest(switch: &Switch, number: u8) -> Guest {
    let guest = Guest::new(switch, &format!("tap{number}"), &format!("02:00:00:00:00:0{number}"));
    guest.add_address(&format!("10.0.0.{number}/24"));
    guest
}

#[test]
fn patch_ports_and_tags_decide_who_reaches_whom() {
    with_switch(async |switch, client| {
        let left = create(&client, "left", netdev()).await;
        let right = create(&client, "right", netdev()).await;
        let (a, b) = (guest(switch, 1), guest(switch, 2));
        left.add_port(PortSpec::system(a.tap()).vlan(Vlan::access(7))).await.unwrap();
        right.add_port(PortSpec::system(b.tap()).vlan(Vlan::trunk_only(4095))).await.unwrap();
        let patch = left.add_patch_port("to-right", "to-left").await.unwrap();
        right.add_patch_port("to-left", "to-right").await.unwrap();
        assert_eq!(left.add_patch_port("to-right", "to-left").await.unwrap(), patch);
        assert_eq!(left.ofport("to-right").await.unwrap(), Some(patch));
        assert_eq!(switch.ofport("to-right"), Some(patch.get()));
        assert_eq!(left.port_names().await.unwrap(), ["tap1", "to-right"]);
        assert!(!a.reaches(&b));

        right.set_tag(b.tap(), 7).await.unwrap();
        assert_eq!(right.port(b.tap()).await.unwrap().unwrap().tag, Some(7));
        eventually("one VLAN to join them", || a.reaches(&b));
        right.set_tag(b.tap(), 8).await.unwrap();
        eventually("two VLANs to part them", || !a.reaches(&b));

        assert!(!left.delete_port(b.tap()).await.unwrap(), "it is another bridge's");
        assert!(right.delete_port(b.tap()).await.unwrap());
        assert_eq!(switch.ports("right"), ["to-left"]);
        for _ in 0..2 {
            right.delete().await.unwrap();
        }
        assert!(left.exists().await.unwrap() && !right.exists().await.unwrap());
        assert_eq!(switch.vsctl("list-br"), "left");
    });
}

#[test]
fn the_switch_accepts_every_kind_of_tunnel() {
    with_switch(async |switch, client| {
        let bridge = create(&client, "br0", netdev()).await;
        let tunnel = |kind, [local, remote]: [&str; 2]| {
            Tunnel::new(kind, local.parse().unwrap(), remote.parse().unwrap())
        };
        let (v4, v6) = (["192.0.2.1", "192.0.2.2"], ["2001:db8::1", "2001:db8::2"]);
        let mut tuned = tunnel(TunnelType::Vxlan, v4);
        (tuned.udp_port, tuned.tos) = (Some(8472), Some(Tos::Inherit));
        (tuned.checksum, tuned.dont_fragment) = (true, false);
        for (number, (tunnel, expected)) in [
            (
                tunnel(TunnelType::Gre, v4),
                "(gre: key=flow, local_ip=192.0.2.1, remote_ip=192.0.2.2)",
            ),
            (tunnel(TunnelType::Gre, v6), "(ip6gre: key=flow, local_ip=2001:db8::1"),
            (tunnel(TunnelType::Geneve, v6), "(geneve: key=flow, local_ip=2001:db8::1"),
            (
                tuned,
                "(vxlan: csum=true, df_default=false, dst_port=8472, key=flow, \
                 local_ip=192.0.2.1, remote_ip=192.0.2.2, tos=inherit)",
            ),
        ]
        .into_iter()
        .enumerate()
        {
            bridge.add_tunnel_port(&format!("tun{number}"), &tunnel).await.unwrap();
            let ports = switch.appctl("dpif/show");
            assert!(ports.contains(expected), "{ports}");
        }
        assert_eq!(switch.vsctl("get Interface tun1 options:packet_type"), "legacy_l2");
    });
}

#[test]
fn vifs_are_found_by_id() {
    with_switch(async |_, client| {
        let bridge = create(&client, "br0", netdev()).await;
        let mac = "fa:16:3e:00:00:01".parse().unwrap();
        let spec = PortSpec::internal("vif").vif("one", mac);
        let ofport = bridge.add_port(spec.clone()).await.unwrap();
        bridge.add_port(PortSpec::internal("plain")).await.unwrap();
        bridge.add_port(PortSpec::system("stale").vif("one", mac)).await.unwrap_err();

        assert_eq!(bridge.vifs().await.unwrap().len(), 2);
        let vif = bridge.vif("one").await.unwrap().unwrap();
        assert_eq!((vif.name.as_str(), vif.mac, vif.ofport), ("vif", Some(mac), Some(ofport)));
        assert_eq!(bridge.vif("two").await.unwrap(), None);

        bridge.replace_port(spec).await.unwrap();
        assert_ne!(bridge.vif("one").await.unwrap().unwrap().port, vif.port);
    });
}

#[test]
fn mistakes_are_named() {
    with_switch(async |_, client| {
        let bridge = create(&client, "br0", netdev()).await;
        let other = create(&client, "br1", netdev()).await;
        other.add_port(PortSpec::internal("theirs")).await.unwrap();
        let named = |name| Bridge::new(client.clone(), name);
        let message = |error: Option<BridgeError>| error.expect("an error").to_string();
        for (error, expected) in [
            (named("br9").port_names().await.err(), "bridge br9 does not exist"),
            (named("br9").dump_flows(&FlowFilter::all()).await.err(), "br9.mgmt"),
            (named("a/b").create(&netdev()).await.err(), "not a bridge name"),
            (named("a/b").connection().await.err(), "not a bridge name"),
            (named("br2").create(&netdev().datapath_type("odd")).await.err(), "not set up br2"),
            (bridge.add_port(PortSpec::system("absent")).await.err(), "No such device"),
            (bridge.add_port(PortSpec::internal("theirs")).await.err(), "already on bridge br1"),
            (bridge.set_tag("theirs", 1).await.err(), "bridge br0 has no port theirs"),
            (other.set_tag("theirs", 4096).await.err(), "constraint violation"),
        ] {
            let message = message(error);
            assert!(message.contains(expected), "{message}");
        }
    });
}

#[test]
fn flows_are_added_dumped_synced_and_deleted() {
    with_switch(async |switch, _| {
        let client = connect("tcp:127.0.0.1".parse().unwrap(), patient()).await;
        let bridge = create(&client, "br0", netdev().fail_mode(FailMode::Secure)).await;
        let bridge = bridge.with_run_dir(switch.run_dir());
        let [stale, kept, new, foreign] = flows([
            "table=1,priority=1,actions=drop",
            "table=1,priority=2,arp,actions=NORMAL",
            "table=1,priority=3,ip,actions=drop",
            "table=2,priority=1,actions=drop",
        ]);
        let table = |number| FlowFilter::all().table(TableId(number));

        bridge.add_flows([stale, kept.clone(), foreign.clone()]).await.unwrap();
        bridge.sync_flows(&Scope::tables([TableId(1)]), [kept, new]).await.unwrap();
        assert_eq!(
            switch.flows("br0", "table=1"),
            ["table=1, priority=2,arp actions=NORMAL", "table=1, priority=3,ip actions=drop"]
        );
        bridge.delete_flows(table(1)).await.unwrap();
        let left = bridge.dump_flows(&FlowFilter::all()).await.unwrap();
        assert_eq!(left, std::slice::from_ref(&foreign));

        let connection = bridge.connection().await.unwrap();
        switch.restart_vswitchd(Signal::SIGKILL);
        connection.closed().await;
        bridge.add_flows([foreign]).await.unwrap();
        assert_eq!(switch.flows("br0", "").len(), 1);
    });
}

#[test]
fn create_waits_out_a_wipe_and_causes_no_needless_one() {
    with_switch(async |switch, client| {
        switch.add_bridge("br0");
        switch.ofctl("add-flow br0 table=5,actions=drop");
        switch.vsctl("set Bridge br0 protocols=OpenFlow10");
        let secure = || netdev().fail_mode(FailMode::Secure);
        let probe = Duration::from_secs(10);

        let spec = secure().controller("tcp:127.0.0.1:6633", probe);
        let bridge = create(&client, "br0", spec.clone()).await;
        assert_eq!(bridge.dump_flows(&FlowFilter::all()).await.unwrap(), []);
        let ours = flows(["table=1,priority=1,actions=drop"]);
        bridge.add_flows(ours.clone()).await.unwrap();

        let controller = || switch.vsctl("get Bridge br0 controller");
        let first = controller();
        for (spec, same) in
            [(spec, true), (secure(), true), (secure().controller("tcp:127.0.0.1:1", probe), false)]
        {
            bridge.create(&spec).await.unwrap();
            assert_eq!(controller() == first, same);
            assert_eq!(bridge.dump_flows(&FlowFilter::all()).await.unwrap(), ours);
        }
    });
}
