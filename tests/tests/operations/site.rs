//! What the tests of `explain` build their clouds from.

use std::net::IpAddr;

use neutron_lab::{Agent, Cloud, Host, Ini, Network, PATIENCE, Vm, eventually, id, poll};
use serde_json::{Value, json};

use crate::Tool;

/// The UDP port that [`group`]s let in, and one that they do not.
pub(crate) const OPEN: u16 = 7000;
pub(crate) const CLOSED: u16 = 7001;

pub(crate) fn group(cloud: &Cloud) -> String {
    let group = id(&cloud.create("security_group", json!({"name": "g"}))).to_owned();
    allow(cloud, &group, OPEN, json!({}));
    group
}

/// Lets UDP in, from the peers that `rule` names. Returns the rule's id.
pub(crate) fn allow(cloud: &Cloud, group: &str, port: u16, mut rule: Value) -> String {
    (rule["security_group_id"], rule["direction"]) = (group.into(), "ingress".into());
    (rule["port_range_min"], rule["port_range_max"]) = (port.into(), port.into());
    rule["protocol"] = "udp".into();
    id(&cloud.create("security_group_rule", rule)).to_owned()
}

/// A guest, not yet plugged, whose default route is its subnet's gateway.
pub(crate) fn guest(host: &Host, network: &Network, group: &str) -> Vm {
    let vm = host.vm(network, json!({"security_groups": [group]}));
    let address = vm.ip().to_string();
    vm.sh(&format!("ip route add default via {}.1", address.rsplit_once('.').unwrap().0));
    vm
}

pub(crate) fn start_l3_agent(host: &Host, mode: &str) {
    let options = Ini::new()
        .set("DEFAULT", "agent_mode", mode)
        .set("DEFAULT", "ovs_use_veth", true)
        .set("DEFAULT", "enable_metadata_proxy", false);
    host.start_agent(Agent::UpstreamL3, &options);
}

pub(crate) fn external_network(cloud: &Cloud, cidr: &str) -> Network {
    let fields = json!({"provider:physical_network": cloud.physnet(2), "router:external": true});
    cloud.network_with("flat", cidr, fields, json!({}))
}

/// A router that has the gateway address of each of `networks`.
pub(crate) fn router(cloud: &Cloud, fields: Value, networks: &[&Network]) -> String {
    let router = id(&cloud.create("router", fields)).to_owned();
    networks.iter().for_each(|it| attach(cloud, &router, json!({"subnet_id": it.subnet_id})));
    router
}

/// A legacy router on `host`. It is put there before it has a port, since the server then gives it
/// to any live L3 agent, which may be another test's.
pub(crate) fn router_on(host: &Host, networks: &[&Network]) -> String {
    let (cloud, router) = (host.cloud(), router(host.cloud(), json!({}), &[]));
    schedule(host, &router);
    networks.iter().for_each(|it| attach(cloud, &router, json!({"subnet_id": it.subnet_id})));
    router
}

pub(crate) fn attach(cloud: &Cloud, router: &str, interface: Value) {
    cloud.request("PUT", &format!("routers/{router}/add_router_interface"), Some(interface));
}

pub(crate) fn schedule(host: &Host, router: &str) {
    let path = format!("agents/{}/l3-routers", host.wait_registered(Agent::UpstreamL3));
    host.cloud().request("POST", &path, Some(json!({"router_id": router})));
}

pub(crate) fn floating_ip(cloud: &Cloud, external: &Network, vm: &Vm) -> IpAddr {
    let fields = json!({"floating_network_id": external.id, "port_id": vm.id()});
    cloud.create("floatingip", fields)["floating_ip_address"].as_str().unwrap().parse().unwrap()
}

pub(crate) fn udp(from: impl ToString, to: impl ToString, port: u16) -> String {
    let (from, to) = (from.to_string(), to.to_string());
    format!("explain --from {from} --to {to} --proto udp --port {port}")
}

impl Tool<'_> {
    /// Waits for a verdict, given as `allow`, `unknown` or a drop's stage, and returns the answer.
    /// A busy server makes any of them `unknown` for a while.
    #[track_caller]
    pub(crate) fn wait_verdict(&self, question: &str, wanted: &str) -> Value {
        let fits = |answer: &Value| {
            answer["stage"].as_str().or(answer["verdict"].as_str()) == Some(wanted)
        };
        let answer = poll(PATIENCE, || Some(self.json(question)).filter(fits));
        answer.unwrap_or_else(|| panic!("not {wanted}:\n{}", self.text(question)))
    }

    /// Waits until `status` fails by one check alone, and returns that one's detail.
    #[track_caller]
    pub(crate) fn wait_failing(&self, check: &str) -> String {
        eventually(&format!("the check {check} to fail"), || {
            let (code, status) = self.run("status");
            let checks = status["checks"].as_object()?;
            let failing = checks.iter().filter(|(_, it)| it["ok"] == false).map(|(name, _)| name);
            (code == 1 && failing.eq([check])).then(|| checks[check]["detail"].to_string())
        })
    }
}
