//! Carries out actions through Neutron's API, and plugs guests as Nova would.

use std::collections::{BTreeMap, BTreeSet};

use neutron_lab::{Agent, Host, Vm, id};
use serde_json::{Value, json};

use crate::invariant::{Invariant, Verdict};
use crate::model::{
    Action, GroupId, Guest, GuestId, HostId, Model, Network, NetworkId, Peer, Rule, SUBNET, address,
};
use crate::site::Site;
use crate::traffic::{Endpoint, Listener};

const DEAD_VLAN: u16 = 4095;

pub(crate) struct Tenant<'a> {
    site: &'a Site,
    pub(crate) model: Model,
    networks: BTreeMap<NetworkId, neutron_lab::Network>,
    groups: BTreeMap<GroupId, String>,
    rules: BTreeMap<Rule, String>,
    instances: BTreeMap<GuestId, Instance<'a>>,
}

/// A guest on one host. A migrating guest has two.
struct Instance<'a> {
    host: &'a Host,
    vm: Vm,
    listener: Listener,
}

impl<'a> Tenant<'a> {
    pub(crate) fn new(site: &'a Site) -> Self {
        let (model, networks, groups, rules, instances) = Default::default();
        Self { site, model, networks, groups, rules, instances }
    }

    pub(crate) fn vm(&self, guest: GuestId) -> &Vm {
        &self.instances[&guest].vm
    }

    pub(crate) fn network_id(&self, network: NetworkId) -> &str {
        &self.networks[&network].id
    }

    /// Returns when the API has answered, which is as a rule before the agents have acted.
    pub(crate) fn perform(&mut self, action: &Action) -> Verdict {
        let cloud = &self.site.cloud;
        self.model.apply(action);
        self.site.traffic.change(&self.model);
        match *action {
            Action::AddGroup(group) => self.add_group(group),
            Action::AddNetwork(id, network) => self.add_network(id, network),
            Action::RemoveNetwork(id) => {
                cloud.delete("network", &self.networks.remove(&id).expect("a known network").id);
            }
            Action::SetNameserver(id, ip) => {
                let fields = json!({"dns_nameservers": [ip]});
                cloud.update("subnet", &self.networks[&id].subnet_id, fields);
            }
            Action::AddGuest(id, ref guest) => self.add_guest(id, guest),
            Action::RemoveGuest { guest, unplug_first } => self.remove_guest(guest, unplug_first),
            Action::SetEnabled(id, is_up) => self.update(id, json!({"admin_state_up": is_up})),
            Action::SetGroups(id, ref groups) => {
                self.update(id, json!({"security_groups": self.group_ids(groups)}));
            }
            Action::SetBootFile(id, ref name) => {
                let option = json!({"opt_name": "bootfile-name", "opt_value": name});
                self.update(id, json!({"extra_dhcp_opts": [option]}));
            }
            Action::Migrate(id, host) => self.migrate(id, host)?,
            Action::AddRule(rule) => self.add_rule(rule),
            Action::RemoveRule(rule) => {
                let id = self.rules.remove(&rule).expect("a known rule");
                cloud.delete("security_group_rule", &id);
            }
        }
        self.site.traffic.verdict()
    }

    /// The model has no IPv6, so the rule that lets that out may stay.
    fn add_group(&mut self, group: GroupId) {
        let body = self.site.cloud.create("security_group", json!({"name": format!("{group:?}")}));
        let defaults = body["security_group_rules"].as_array().into_iter().flatten();
        for rule in defaults.filter(|rule| rule["ethertype"] == "IPv4") {
            self.site.cloud.delete("security_group_rule", id(rule));
        }
        self.site.journal.note(format_args!("    {group:?} is {}", id(&body)));
        self.groups.insert(group, id(&body).into());
    }

    fn add_rule(&mut self, rule: Rule) {
        let mut fields = json!({
            "security_group_id": self.groups[&rule.group],
            "direction": format!("{:?}", rule.direction).to_lowercase(),
            "protocol": format!("{:?}", rule.protocol).to_lowercase(),
            "port_range_min": rule.ports.0,
            "port_range_max": rule.ports.1,
        });
        match rule.peer {
            Peer::Any => {}
            Peer::Prefix(ip, length) => {
                fields["remote_ip_prefix"] = json!(format!("{ip}/{length}"))
            }
            Peer::Group(group) => fields["remote_group_id"] = json!(self.groups[&group]),
        }
        self.rules.insert(rule, id(&self.site.cloud.create("security_group_rule", fields)).into());
    }

    fn add_network(&mut self, id: NetworkId, network: Network) {
        let kind = format!("{:?}", network.kind).to_lowercase();
        // The pool is for DHCP ports alone, since the plan chooses the guests' addresses.
        let subnet = json!({
            "enable_dhcp": true,
            "dns_nameservers": [network.nameserver],
            "allocation_pools": [{"start": address(2), "end": address(15)}],
        });
        let made = self.site.cloud.network_with(&kind, SUBNET, json!({}), subnet);
        self.site.journal.note(format_args!("    {id:?} is {}", made.id));
        for host in network.dhcp_hosts {
            // A fault may have stopped the agent, which `Host::serve_dhcp` would not accept.
            let agent = self.site[host].agent_row(Agent::Dhcp, "id").expect("a registered agent");
            let path = format!("agents/{agent}/dhcp-networks");
            self.site.cloud.request("POST", &path, Some(json!({"network_id": made.id})));
        }
        self.networks.insert(id, made);
    }

    fn add_guest(&mut self, id: GuestId, guest: &Guest) {
        let fields = json!({
            "mac_address": Endpoint::of(id, guest).mac_text(),
            "fixed_ips": [{"ip_address": guest.ip}],
            "security_groups": self.group_ids(&guest.groups),
        });
        let port = self.site[guest.host].port(&self.networks[&guest.network], fields);
        assert_eq!(port["binding:vif_type"], "ovs", "the server did not bind {id:?}");
        self.site.journal.note(format_args!("    {id:?} is {}", neutron_lab::id(&port)));
        let instance = self.plug(id, port);
        instance.listener.speak();
        self.instances.insert(id, instance);
    }

    fn remove_guest(&mut self, guest: GuestId, unplug_first: bool) {
        let instance = self.instances.remove(&guest).expect("a known guest");
        let port = instance.vm.id().to_owned();
        if unplug_first {
            instance.destroy();
            self.site.cloud.delete("port", &port);
        } else {
            self.site.cloud.delete("port", &port);
            instance.destroy();
        }
    }

    fn migrate(&mut self, guest: GuestId, to: HostId) -> Verdict {
        let (cloud, to) = (&self.site.cloud, &self.site[to]);
        let port = self.vm(guest).port().clone();
        let bindings = format!("ports/{}/bindings", id(&port));
        cloud.request("POST", &bindings, Some(json!({"binding": {"host": to.name()}})));
        self.update(guest, json!({"binding:profile": {"migrating_to": to.name()}}));
        let target = self.plug(guest, port);
        self.site.expect(Invariant::Status, || match to.tag(target.vm.ovs_port()) {
            None | Some(DEAD_VLAN) => Err(format!("{guest:?} is not wired on {}", to.name())),
            Some(_) => Ok(()),
        })?;

        target.listener.speak();
        let source = self.instances.insert(guest, target).expect("a known guest");
        cloud.request("PUT", &format!("{bindings}/{}/activate", to.name()), None);
        let old_binding = format!("{bindings}/{}", source.host.name());
        source.destroy();
        cloud.request("DELETE", &old_binding, None);
        self.update(guest, json!({"binding:host_id": to.name(), "binding:profile": {}}));
        Ok(())
    }

    /// Makes the guest on the host where the model has it.
    fn plug(&self, id: GuestId, port: Value) -> Instance<'a> {
        let guest = &self.model.guests[&id];
        let host = &self.site[guest.host];
        let vm = Vm::new(host, port);
        let listener = self.site.traffic.listen(Endpoint::of(id, guest), guest.host, vm.wire());
        host.wait_database();
        vm.plug_isolated();
        Instance { host, vm, listener }
    }

    fn update(&self, guest: GuestId, fields: Value) {
        self.site.cloud.update("port", self.vm(guest).id(), fields);
    }

    fn group_ids(&self, groups: &BTreeSet<GroupId>) -> Vec<&String> {
        groups.iter().map(|group| &self.groups[group]).collect()
    }
}

impl Instance<'_> {
    fn destroy(self) {
        let Self { host, vm, listener } = self;
        drop(listener);
        host.wait_database();
        // The agent itself unplugs the source of a migration.
        host.vsctl(&format!("--if-exists del-port {}", vm.ovs_port()));
        let tap = vm.tap();
        host.sh(&format!("ip link delete {tap}; ip netns delete guest-{tap}"));
        if let Some(x) = vm.ovs_port().strip_prefix("qvo") {
            host.sh(&format!("ip link delete qvo{x}; ip link delete qbr{x}"));
        }
    }
}
