//! Carries out actions through Neutron's API, and through the lab's Nova.

mod guests;

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use neutron_lab::{Agent, Vm, id};
use serde_json::{Value, json};

use self::guests::Port;
use crate::model::{
    Action, Family, GroupId, GuestId, Model, Network, NetworkId, Peer, QosId, Role, Router, Rule,
    beside,
};
use crate::site::{ROUTER_HOSTS, Site};
use crate::traffic::Mac;

/// A subport's network may have no higher MTU than its parent's.
const MTU: u16 = 1400;

pub(crate) struct Tenant<'a> {
    site: &'a Site,
    pub(crate) model: Model,
    networks: BTreeMap<NetworkId, neutron_lab::Network>,
    groups: BTreeMap<GroupId, String>,
    rules: BTreeMap<Rule, String>,
    ports: BTreeMap<GuestId, Port<'a>>,
    floating_ips: BTreeMap<GuestId, String>,
    /// The path of each one.
    local_ips: BTreeMap<GuestId, String>,
    /// Each QoS policy's id, and the path of its marking rule.
    policies: BTreeMap<QosId, (String, String)>,
    log: Option<String>,
}

impl<'a> Tenant<'a> {
    pub(crate) fn new(site: &'a Site) -> Self {
        let (model, networks, groups, rules, ports, policies, log) = Default::default();
        let (floating_ips, local_ips) = Default::default();
        Self { site, model, networks, groups, rules, ports, floating_ips, local_ips, policies, log }
    }

    /// A subport has none.
    pub(crate) fn vm(&self, guest: GuestId) -> &Vm {
        self.ports[&guest].instance.as_ref().expect("a guest that is no subport").guest()
    }

    pub(crate) fn port_id(&self, guest: GuestId) -> &str {
        &self.ports[&guest].id
    }

    pub(crate) fn network_id(&self, network: NetworkId) -> &str {
        &self.networks[&network].id
    }

    /// Returns when the API has answered, which is as a rule before the agents have acted.
    pub(crate) fn perform(&mut self, action: &Action) {
        let (cloud, old) = (&self.site.cloud, self.model.clone());
        self.model.apply(action);
        self.site.traffic.change(&self.model, &old.disturbed_by(action));
        match *action {
            Action::AddGroup(group) => self.add_group(group),
            Action::AddNetwork(id, ref network) => self.add_network(id, network),
            Action::RemoveNetwork(id) => {
                cloud.delete("network", &self.networks.remove(&id).expect("a known network").id);
            }
            Action::SetNameserver(id, ip) => {
                let fields = json!({"dns_nameservers": [ip]});
                cloud.update("subnet", &self.networks[&id].subnet_id, fields);
            }
            Action::AddGuest(id, ref guest) => self.add_guest(id, guest),
            Action::RemoveGuest { guest, unplug_first } => {
                self.remove_guest(guest, &old.guests[&guest], unplug_first)
            }
            Action::SetEnabled(id, is_up) => self.update(id, json!({"admin_state_up": is_up})),
            Action::SetGroups(id, ref groups) => {
                self.update(id, self.security(groups.as_ref()));
            }
            Action::SetBootFile(id, ref name) => {
                let option = json!({"opt_name": "bootfile-name", "opt_value": name});
                self.update(id, json!({"extra_dhcp_opts": [option]}));
            }
            Action::SetPair(id, has_pair) => {
                let guest = &self.model.guests[&id];
                let (mac, ip) = (Mac::shared(guest.network).text(), guest.shared_ip());
                let pair = has_pair.then(|| json!({"mac_address": mac, "ip_address": ip}));
                self.update(id, json!({"allowed_address_pairs": pair.as_slice()}));
            }
            Action::Claim(_) => {}
            Action::SetFloatingIp(id, true) => self.add_floating_ip(id),
            Action::SetFloatingIp(id, false) => {
                cloud.delete("floatingip", &self.floating_ips.remove(&id).expect("a floating IP"));
            }
            Action::SetLocalIp(id, true) => self.add_local_ip(id),
            Action::SetLocalIp(id, false) => {
                let path = self.local_ips.remove(&id).expect("a local IP");
                let association = format!("{path}/port_associations/{}", self.port_id(id));
                [association, path].iter().for_each(|it| drop(cloud.request("DELETE", it, None)));
            }
            Action::SetQos(id, qos) => {
                self.update(id, json!({"qos_policy_id": qos.map(|it| &self.policies[&it].0)}));
            }
            Action::SetMark(qos, mark) => self.set_mark(qos, mark),
            Action::SetLogging(_) => self.toggle_log(),
            Action::Nova(id, operation) => self.operate(id, &old.guests[&id], operation),
            Action::AddRouter(kind) => self.add_router(kind),
            Action::AddRule(rule) => self.add_rule(rule),
            Action::RemoveRule(rule) => {
                let id = self.rules.remove(&rule).expect("a known rule");
                cloud.delete("security_group_rule", &id);
            }
        }
    }

    fn add_group(&mut self, group: GroupId) {
        let body = self.site.cloud.create("security_group", json!({"name": format!("{group:?}")}));
        for rule in body["security_group_rules"].as_array().into_iter().flatten() {
            self.site.cloud.delete("security_group_rule", id(rule));
        }
        self.site.journal.note(format_args!("    {group:?} is {}", id(&body)));
        self.groups.insert(group, id(&body).into());
    }

    fn add_rule(&mut self, rule: Rule) {
        let mut fields = json!({
            "security_group_id": self.groups[&rule.group],
            "direction": format!("{:?}", rule.direction).to_lowercase(),
            "ethertype": if rule.family == Family::V4 { "IPv4" } else { "IPv6" },
            "protocol": format!("{:?}", rule.protocol).to_lowercase(),
            "port_range_min": rule.ports.0,
            "port_range_max": rule.ports.1,
        });
        match rule.peer {
            Peer::Any => {}
            Peer::Prefix(ip, length) => {
                fields["remote_ip_prefix"] = json!(prefix(rule.family, ip, length))
            }
            Peer::Group(group) => fields["remote_group_id"] = json!(self.groups[&group]),
        }
        self.rules.insert(rule, id(&self.site.cloud.create("security_group_rule", fields)).into());
    }

    fn add_network(&mut self, id: NetworkId, network: &Network) {
        let kind = format!("{:?}", network.kind).to_lowercase();
        let (cloud, base) = (&self.site.cloud, network.subnet);
        let mut fields = json!({"mtu": MTU});
        if network.role == Role::External {
            fields["router:external"] = true.into();
            fields["provider:physical_network"] = cloud.physnet(2).into();
        }
        // The pools are for Neutron's own ports, since the plan chooses the guests' addresses.
        let pool = |family: Family| json!([{"start": family.address(beside(base, 2)), "end": family.address(beside(base, 15))}]);
        let subnet = json!({
            "enable_dhcp": !network.dhcp_hosts.is_empty(),
            "dns_nameservers": [network.nameserver],
            "allocation_pools": pool(Family::V4),
        });
        let made = cloud.network_with(&kind, &prefix(Family::V4, base, 24), fields, subnet);
        let subnet = json!({"allocation_pools": pool(Family::V6), "gateway_ip": null});
        cloud.subnet(&made.id, &format!("{}/64", Family::V6.address(base)), subnet);
        self.site.journal.note(format_args!("    {id:?} is {}", made.id));
        for &host in &network.dhcp_hosts {
            // A fault may have stopped the agent, which `Host::serve_dhcp` would not accept.
            let agent = self.site[host].agent_row(Agent::Dhcp, "id").expect("a registered agent");
            let path = format!("agents/{agent}/dhcp-networks");
            self.site.cloud.request("POST", &path, Some(json!({"network_id": made.id})));
        }
        self.networks.insert(id, made);
    }

    fn add_router(&self, kind: Router) {
        let cloud = &self.site.cloud;
        let outside = self.external();
        let gateway = json!({
            "network_id": outside.id, "external_fixed_ips": [{"subnet_id": outside.subnet_id}],
        });
        let fields = json!({
            "ha": kind == Router::Ha, "distributed": kind == Router::Distributed,
            "external_gateway_info": gateway,
        });
        let router = id(&cloud.create("router", fields)).to_owned();
        for (&number, network) in self.model.networks.iter().filter(|it| it.1.role == Role::Routed)
        {
            let fields = json!({
                "network_id": self.network_id(number), "port_security_enabled": false,
                "mac_address": Mac::gateway(number).text(),
                "fixed_ips": [{"ip_address": beside(network.subnet, 1)}],
            });
            let interface = json!({"port_id": id(&cloud.create("port", fields))});
            cloud.request(
                "PUT",
                &format!("routers/{router}/add_router_interface"),
                Some(interface),
            );
        }
        for &host in &ROUTER_HOSTS[..if kind == Router::Ha { 2 } else { 1 }] {
            let agent = self.site[host].wait_registered(Agent::UpstreamL3);
            let path = format!("agents/{agent}/l3-routers");
            cloud.request("POST", &path, Some(json!({"router_id": router})));
        }
    }

    fn add_floating_ip(&mut self, guest: GuestId) {
        let fields = json!({
            "floating_network_id": self.external().id, "port_id": self.port_id(guest),
            "floating_ip_address": self.model.guests[&guest].floating_ip(),
        });
        self.floating_ips.insert(guest, id(&self.site.cloud.create("floatingip", fields)).into());
    }

    fn add_local_ip(&mut self, guest_id: GuestId) {
        let (cloud, guest) = (&self.site.cloud, &self.model.guests[&guest_id]);
        let fields = json!({
            "network_id": self.network_id(guest.network), "local_ip_address": guest.local_ip(),
            "project_id": cloud.project_id(),
        });
        let made = cloud.request("POST", "local_ips", Some(json!({"local_ip": fields})));
        let path = format!("local_ips/{}", id(&made));
        let fields = json!({"fixed_port_id": self.port_id(guest_id), "fixed_ip": guest.ip});
        let association = Some(json!({"port_association": fields}));
        cloud.request("POST", &format!("{path}/port_associations"), association);
        self.local_ips.insert(guest_id, path);
    }

    fn external(&self) -> &neutron_lab::Network {
        let found = self.model.networks.iter().find(|(_, network)| network.role == Role::External);
        &self.networks[found.expect("an external network").0]
    }

    /// A new policy also gets limits, which are too high for any probe to meet.
    fn set_mark(&mut self, qos: QosId, mark: u8) {
        let cloud = &self.site.cloud;
        let marking = Some(json!({"dscp_marking_rule": {"dscp_mark": mark}}));
        if let Some((_, rule)) = self.policies.get(&qos) {
            cloud.request("PUT", rule, marking);
            return;
        }
        let policy = id(&cloud.create("policy", json!({"name": format!("{qos:?}")}))).to_owned();
        let rules = |kind| format!("qos/policies/{policy}/{kind}_rules");
        let rule = cloud.request("POST", &rules("dscp_marking"), marking);
        for direction in ["ingress", "egress"] {
            let limit =
                json!({"bandwidth_limit_rule": {"direction": direction, "max_kbps": 100_000}});
            cloud.request("POST", &rules("bandwidth_limit"), Some(limit));
        }
        let rule = format!("{}/{}", rules("dscp_marking"), id(&rule));
        self.policies.insert(qos, (policy, rule));
    }

    /// The log covers every port of the project.
    fn toggle_log(&mut self) {
        let cloud = &self.site.cloud;
        if let Some(log) = self.log.take() {
            cloud.request("DELETE", &format!("log/logs/{log}"), None);
        } else {
            let log = json!({"resource_type": "security_group", "project_id": cloud.project_id()});
            self.log =
                Some(id(&cloud.request("POST", "log/logs", Some(json!({"log": log})))).into());
        }
    }

    fn update(&self, guest: GuestId, fields: Value) {
        self.site.cloud.update("port", self.port_id(guest), fields);
    }

    fn security(&self, groups: Option<&BTreeSet<GroupId>>) -> Value {
        let ids = Vec::from_iter(groups.into_iter().flatten().map(|group| &self.groups[group]));
        json!({"port_security_enabled": groups.is_some(), "security_groups": ids})
    }
}

fn fixed_ips(ip: Ipv4Addr) -> Value {
    json!([Family::V4, Family::V6].map(|family| json!({"ip_address": family.address(ip)})))
}

/// `length` is the IPv4 prefix's, and at least 24.
fn prefix(family: Family, ip: Ipv4Addr, length: u8) -> String {
    format!("{}/{}", family.address(ip), if family == Family::V4 { length } else { length + 96 })
}
