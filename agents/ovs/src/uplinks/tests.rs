use net_support::netlink::Link;
use neutron_types::SegmentationId;
use ovs_lib::ovsdb::Uuid;

use super::*;
use crate::config::tests::settings;

const NETWORK: NetworkId = NetworkId::from_u128(1);

/// A host with `br-ex` mapped, and with tunnels.
struct Host {
    layout: Layout,
    /// The integration bridge's `external_ids`.
    record: BTreeMap<String, String>,
    endpoint: Endpoint,
    segments: Vec<Carried>,
}

fn device(name: &str, mtu: u32, has_carrier: bool) -> Endpoint {
    let mut device = Link::default();
    (device.name, device.mtu, device.up, device.has_carrier) =
        (name.into(), mtu, true, has_carrier);
    Endpoint::On { device, lower: Vec::new() }
}

fn nic(name: &str, state: &str) -> Value {
    json!({"name": name, "link_state": state, "mtu": 1500})
}

fn internal(name: &str, state: &str) -> Value {
    json!({"name": name, "type": "internal", "link_state": state})
}

fn patch(name: &str, peer: &str) -> Value {
    json!({"name": name, "type": "patch", "options": ["map", [["peer", peer]]]})
}

/// Each interface is a port of its own.
fn replica(bridges: &[(&str, &[Value])], record: &BTreeMap<String, String>) -> Replica {
    let (mut tables, mut count) = (json!({}), 0);
    let mut insert = |table: &str, row: Value| {
        count += 1;
        let id = Uuid::from_u128(count).to_string();
        tables[table][&id] = json!({"insert": row});
        json!(["uuid", id])
    };
    let integration = bridges.iter().all(|it| it.0 != "br-int").then_some(("br-int", &[][..]));
    for (name, interfaces) in bridges.iter().chain(&integration) {
        let ports = interfaces.iter().map(|interface| {
            let id = insert("Interface", interface.clone());
            insert("Port", json!({"name": interface["name"], "interfaces": id}))
        });
        let ports: Vec<_> = ports.collect();
        let ids = Vec::from_iter(record.iter().filter(|_| *name == "br-int"));
        insert(
            "Bridge",
            json!({"name": name, "ports": ["set", ports], "external_ids": ["map", ids]}),
        );
    }
    let mut replica = Replica::default();
    replica.apply(&tables.to_string()).unwrap();
    replica
}

impl Host {
    fn new() -> Self {
        let options = "[ovs]\nbridge_mappings = public:br-ex\nlocal_ip = 192.0.2.1\n\
                       [agent]\ntunnel_types = vxlan";
        let layout = settings(options).unwrap().layout;
        let path = Path::Provider(layout.physical_bridge("public").unwrap(), None);
        let segments = vec![Carried { network: NETWORK, path, mtu: Some(1500) }];
        Self { layout, record: BTreeMap::new(), endpoint: device("eth0", 1500, true), segments }
    }

    fn survey(&mut self, bridges: &[(&str, &[Value])]) -> Uplinks {
        for (key, names) in record::changes(&self.layout, &replica(bridges, &self.record)) {
            self.record.remove(&key);
            self.record.extend(names.map(|names| (key, names)));
        }
        let replica = replica(bridges, &self.record);
        assert_eq!(record::changes(&self.layout, &replica), BTreeMap::new());
        Uplinks::of(&self.layout, &replica, &self.endpoint, &self.segments)
    }

    /// Why `br-ex` fails readiness with these interfaces.
    fn loss(&mut self, interfaces: &[Value]) -> Option<String> {
        self.survey(&[("br-ex", interfaces)]).physical.values().find_map(Physical::loss)
    }
}

#[test]
fn an_uplink_is_lost_when_it_is_down_gone_or_removed() {
    let mut host = Host::new();
    assert_eq!(host.loss(&[nic("eth1", "up")]), None);
    assert!(host.loss(&[nic("eth1", "down")]).unwrap().contains("eth1 of br-ex is down"));
    let deleted = json!({"name": "eth1", "error": "No such device"});
    assert!(host.loss(&[deleted]).unwrap().contains("No such device"));
    let vif = json!({"name": "tap0", "external_ids": ["map", [["iface-id", "x"]]]});
    let rest = [internal("br-ex", "up"), nic("phy-br-ex", "up"), vif];
    assert!(host.loss(&rest).unwrap().contains("eth1 is gone from br-ex"));
    assert_eq!(host.loss(&[nic("eth2", "up")]), None);
}

#[test]
fn a_removed_uplink_is_missed_until_it_is_struck_from_the_record() {
    let mut host = Host { endpoint: device("br-under", 1500, true), ..Host::new() };
    let own = || internal("br-under", "up");
    host.survey(&[
        ("br-ex", &[nic("eth1", "up"), nic("eth2", "up")]),
        ("br-under", &[own(), nic("eth0", "up")]),
        ("br-tun", &[internal("br-tun", "up"), nic("vxlan-1", "up")]),
    ]);
    assert_eq!(Vec::from_iter(host.record.values()), ["eth1,eth2", "eth0"]);
    let faults = host.survey(&[("br-under", &[own()])]).faults();
    assert_eq!(faults.underlay.unwrap(), "uplink eth0 is gone from br-under");

    // The mapped bridge has been deleted and made again meanwhile.
    let loss = host.loss(&[]).unwrap();
    assert!(loss.contains("eth2 is gone") && loss.ends_with("neutron-uplinks-br-ex`"), "{loss}");
    host.record.remove("neutron-uplinks-br-ex");
    assert_eq!((host.loss(&[]), host.record.len()), (None, 0));
}

#[test]
fn healthy_hosts_of_every_build_stay_ready() {
    assert_eq!(Host::new().loss(&[nic("eth1", "up"), nic("eth2", "down")]), None);
    for state in ["up", "down"] {
        let uplinks = Host::new().survey(&[("br-ex", &[internal("br-ex", state)])]);
        assert!(uplinks.physical.values().all(|it| it.loss().is_none()));
        assert_eq!(uplinks.faults().uplinks.contains_key("public"), state == "down");
    }
    let mut unused = Host { segments: Vec::new(), ..Host::new() };
    assert_eq!(unused.loss(&[nic("eth1", "down")]), None);
    assert!(unused.survey(&[("br-ex", &[nic("eth1", "down")])]).faults().to_alarms().is_empty());
}

#[test]
fn patches_lead_to_another_bridges_uplink_but_not_into_the_integration_bridge() {
    for (state, is_lost) in [("up", false), ("down", true)] {
        let uplinks = Host::new().survey(&[
            ("br-ex", &[patch("to-bond", "to-ex"), patch("to-int", "from-ex")]),
            ("br-bond", &[patch("to-ex", "to-bond"), nic("bond0", state)]),
            ("br-int", &[patch("from-ex", "to-int"), nic("stray", "up")]),
        ]);
        assert_eq!(uplinks.faults().uplinks.contains_key("public"), is_lost);
    }
}

#[test]
fn the_underlay_needs_its_address_its_carrier_and_its_bridges_uplink() {
    let loss = |endpoint, state| {
        let bridge = [internal("vlan40", "up"), nic("eth1", state)];
        let faults = Host { endpoint, ..Host::new() }.survey(&[("br-ex", &bridge)]).faults();
        assert_eq!(LinkFaults::reported_in(&faults.to_alarms().into()), faults);
        faults.underlay
    };
    assert_eq!(loss(device("eth0", 1500, true), "down"), None);
    assert_eq!(loss(device("vlan40", 1500, true), "up"), None);
    assert_eq!(loss(Endpoint::Unread("no permission".into()), "up"), None);
    assert!(loss(device("vlan40", 1500, true), "down").unwrap().contains("eth1"));
    assert!(loss(device("eth0", 1500, false), "up").unwrap().contains("no carrier"));
    assert!(loss(Endpoint::Missing, "up").unwrap().contains("192.0.2.1"));
}

#[test]
fn a_network_must_fit_the_narrowest_device_with_its_headers() {
    let excess = |kind: Option<TunnelType>, mtu| {
        let mut host = Host { endpoint: device("br-ex", 9000, true), ..Host::new() };
        let bridge = host.layout.overlay.as_ref().unwrap().bridge;
        let tunnel = kind.map(|kind| Path::Tunnel(bridge, kind, SegmentationId(1)));
        host.segments[0].path = tunnel.unwrap_or(host.segments[0].path);
        host.segments[0].mtu = Some(mtu);
        let uplinks = host.survey(&[("br-ex", &[internal("br-ex", "up"), nic("eth1", "up")])]);
        uplinks.misfits.first().map(|misfit| misfit.excess)
    };
    for (kind, fits) in
        [(None, 1500), (Some(TunnelType::Vxlan), 1450), (Some(TunnelType::Gre), 1458)]
    {
        assert_eq!([excess(kind, fits), excess(kind, fits + 7)], [None, Some(7)]);
    }
    assert_eq!(encapsulation(TunnelType::Vxlan, "2001:db8::1".parse().unwrap()), 70);
}
