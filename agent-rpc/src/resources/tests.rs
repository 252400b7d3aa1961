use serde_json::{Value, json};

use super::*;

fn id(n: u128) -> String {
    PortId::from_u128(n).to_string()
}

fn object(name: &str, data: Value) -> Value {
    json!({"versioned_object.name": name, "versioned_object.version": "1.0", "versioned_object.data": data})
}

fn push(name: &str, data: Value) -> Push {
    let text = object(name, data).to_string();
    serde_json::from_str::<Primitive<'_>>(&text).unwrap().to_push(false).unwrap()
}

fn port(extra: Value) -> Port {
    let mut data = json!({"id": id(1), "network_id": id(2), "mac_address": "FA-16-3E-00-00-01",
        "admin_state_up": true, "device_owner": "compute:nova", "security": null, "from_the_future": 1});
    data.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    let Push::Updated(Resource::Port(port)) = push("Port", data) else { panic!("unreadable") };
    *port
}

#[test]
fn an_odd_address_pair_is_left_out_alone() {
    let pair =
        |ip| object("AllowedAddressPair", json!({"mac_address": "fa163e000002", "ip_address": ip}));
    let port =
        port(json!({"allowed_address_pairs": [pair("10/8"), pair("10.0.0.9"), pair("::/0")]}));
    let prefixes: Vec<_> = port.address_pairs.iter().map(|pair| pair.prefix.to_string()).collect();
    assert_eq!(prefixes, ["10.0.0.9/32", "::/0"]);
    assert_eq!(port.ignored, ["pair fa163e000002 10/8"]);
    assert!(port.port_security, "null means enabled");
}

#[test]
fn a_migrating_port_has_each_hosts_own_segment() {
    let binding = |host, status, profile| {
        object("PortBinding", json!({"host": host, "status": status, "profile": profile}))
    };
    let level = |host, level, vlan| {
        let segment = json!({"id": id(vlan), "network_type": "vlan", "segmentation_id": vlan});
        let data =
            json!({"host": host, "level": level, "segment": object("NetworkSegment", segment)});
        object("PortBindingLevel", data)
    };
    let port = port(json!({
        "bindings": [binding("b", "INACTIVE", "not json"), binding("a", "ACTIVE", r#"{"migrating_to": "c"}"#)],
        "binding_levels": [level("a", 1, 11), level("b", 0, 20), level("a", 0, 10)],
        "hints": object("PortHints", json!({"hints": r#"{"openvswitch": {"other_config": {"k": "v"}}}"#})),
    }));
    let vlan = |host| port.segment(host).unwrap().segmentation_id.unwrap().0;
    assert_eq!([vlan("a"), vlan("b"), vlan("c")], [11, 20, 11]);
    assert_eq!(["a", "b", "c", "d"].map(|host| port.concerns(host)), [true, true, true, false]);
    assert_eq!(port.migration_target(), Some("c"));
    assert_eq!(port.other_config["k"], "v");
}

#[test]
fn an_odd_rule_stays_text_or_goes_but_never_widens() {
    let rule = |n, key: &str, value: Value| {
        let data = json!({"id": id(n), "security_group_id": id(1), "direction": "ingress",
            "ethertype": "IPv4", key: value});
        object("SecurityGroupRule", data)
    };
    let rules = [
        rule(2, "protocol", json!("carrier-pigeon")),
        rule(3, "remote_ip_prefix", json!("10.0.0.0/99")),
        rule(4, "remote_group_id", json!("nonsense")),
        rule(5, "port_range_min", json!(70000)),
    ];
    let Push::Updated(Resource::SecurityGroup(group)) =
        push("SecurityGroup", json!({"id": id(1), "stateful": false, "rules": rules}))
    else {
        panic!("unreadable")
    };
    let [protocol, prefix] = &group.rules[..] else { panic!("{group:?}") };
    assert_eq!(protocol.protocol.as_deref(), Some("carrier-pigeon"));
    assert_eq!(prefix.remote_prefix.as_deref(), Some("10.0.0.0/99"));
    assert!(!group.stateful);
}

#[test]
fn an_unreadable_object_is_named() {
    let unreadable = Push::Unreadable(ResourceId::Port(PortId::from_u128(1)));
    assert_eq!(push("Port", json!({"id": id(1), "mac_address": 7})), unreadable);
}

#[test]
fn no_depth_of_nesting_overflows_the_stack() {
    const DEPTH: usize = 20_000;
    let hollow = object("SecurityGroup", json!({"rules": ["@"]})).to_string();
    let (open, close) = hollow.split_once(r#""@""#).unwrap();
    let groups = open.repeat(DEPTH) + &close.repeat(DEPTH);
    let group: Primitive<'_> = serde_json::from_str(&groups).unwrap();
    let versions = ResourceVersions::default();
    group.note_versions(&versions);
    assert!(versions.known().contains_key(&ResourceType::SecurityGroup) && group.read().is_err());

    let data = json!({"id": id(1), "network_id": id(2), "mac_address": "fa163e000001",
    "admin_state_up": true, "device_owner": "", "bindings": [object("PortBinding", json!({"profile": "@"}))]});
    let read = |depth| {
        let profile = "[".repeat(depth) + &"]".repeat(depth);
        let text = object("Port", data.clone()).to_string().replace(r#""@""#, &profile);
        serde_json::from_str::<Primitive<'_>>(&text).unwrap().read().map(drop)
    };
    assert_eq!(read(100), Ok(()));
    assert!(read(DEPTH).unwrap_err().reason.contains("recursion"));
}

#[test]
fn odd_details_are_left_out_and_the_port_stays_readable() {
    let option = |name: Value| object("ExtraDhcpOpt", json!({"opt_name": name, "opt_value": "v"}));
    let binding = |status, links: Value| {
        let profile = json!({"local_link_information": links}).to_string();
        object("PortBinding", json!({"status": status, "profile": profile}))
    };
    let details = port(json!({
        "project_id": 7, "dns": [], "dhcp_options": [option(json!("mtu")), option(json!(1)), 2],
        "bindings": [binding("INACTIVE", json!([{"port_id": "old"}])),
            binding("ACTIVE", json!([{"port_id": 1}, {"port_id": "rep0"}, "x"]))],
    }))
    .details
    .unwrap();
    assert_eq!((&*details.project_id, &*details.dns_name), ("", ""));
    assert_eq!(Vec::from_iter(details.dhcp_options.iter().map(|it| &*it.opt_name)), ["mtu"]);
    assert_eq!(
        details.local_links,
        [LocalLink { port_id: Some("rep0".into()), ..Default::default() }]
    );
    assert_eq!(port(json!({"dhcp_options": "none"})).details, Some(Box::default()));
}

#[test]
fn a_subnets_name_servers_keep_their_order_and_an_odd_one_goes_alone() {
    let server =
        |address, order| object("DNSNameServer", json!({"address": address, "order": order}));
    let data = json!({"id": id(1), "network_id": id(2), "cidr": "10.0.0.0/24", "host_routes": null,
        "dns_nameservers": [server("1.1.1.1", 2), server("fe80::1%eth0", 1), server("9.9.9.9", 0)]});
    let Push::Updated(Resource::Subnet(subnet)) = push("Subnet", data) else {
        panic!("unreadable")
    };
    assert_eq!(format!("{:?}", subnet.dns_nameservers), "[9.9.9.9, 1.1.1.1]");
}
