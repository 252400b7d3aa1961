//! The `flows` subcommand.

use std::collections::BTreeSet;
use std::fmt::Write;

use agent_pipeline::firewall::Remote;
use agent_pipeline::{Owner, Subject};
use agent_runtime::admin::{PortSelector, Reply, by_prefix};
use net_support::Gather;
use neutron_types::PortId;
use ovs_lib::flow::{Field, Flow};
use serde_json::json;

use crate::config::BridgeId;
use crate::host::{Host, PortState};

impl Host {
    /// The desired flows, all of them or those for one port or one network.
    pub(crate) fn list_flows(
        &self,
        port: Option<&PortSelector>,
        network: Option<&str>,
    ) -> Result<Reply, String> {
        let mut ports = BTreeSet::new();
        let mut subjects = BTreeSet::new();
        if let Some(port) = port {
            ports.insert(port.one(self.port_names())?);
        }
        if let Some(prefix) = network {
            let id = by_prefix(
                "network",
                prefix,
                self.view.vlans.manager.iter().map(|mapping| mapping.segment.network),
            )?;
            for mapping in self.view.vlans.manager.by_network(id) {
                subjects.insert(Subject::Segment(mapping.vlan));
                ports.extend(&mapping.vif_ports);
            }
        }
        subjects.extend(ports.iter().flat_map(|&id| self.subjects_of(id)));

        let (mut text, mut rows) = (String::new(), Vec::new());
        for (id, bridge) in self.view.layout.bridges.iter() {
            for flow in self.ledgers[id].flows() {
                let owners: BTreeSet<_> = self.ledgers[id].owners(&flow.key).gather();
                // Of a flow that several objects share, name the one that was asked about.
                let asked = owners.iter().find(|owner| subjects.contains(&owner.subject()));
                let is_wanted = (port, network) == (None, None)
                    || asked.is_some()
                    || id == BridgeId::INTEGRATION
                        && ports.iter().any(|&port| self.names(&flow, &owners, port));
                let Some(owner) = asked.or(owners.first()).filter(|_| is_wanted) else { continue };
                let (feature, object) = (self.feature_of(*owner), self.name_of(owner.subject()));
                let _ = writeln!(text, "{flow}  # {}: {feature}, {object}", bridge.name);
                rows.push(json!({"bridge": bridge.name, "flow": flow.to_string(), "feature": feature, "object": object}));
            }
        }
        Ok(Reply::new(text, json!({"flows": rows})))
    }

    /// A port, its groups, and the remotes that their rules name.
    fn subjects_of(&self, id: PortId) -> Vec<Subject> {
        let mut subjects = vec![Subject::Port(id)];
        for &group in self.firewall.policy().port(id).iter().flat_map(|port| &port.groups) {
            subjects.push(Subject::Rules(group));
            for rule in
                self.view.security_group(group).found().iter().flat_map(|group| &group.rules)
            {
                let remote = rule
                    .remote_group
                    .map(Remote::Group)
                    .or(rule.remote_address_group.map(Remote::Addresses));
                subjects.extend(remote.map(Subject::Members));
            }
        }
        subjects
    }

    /// Whether a flow that is not a port's own picks that port out, as a gate or a delivery does.
    fn names(&self, flow: &Flow, owners: &BTreeSet<Owner>, id: PortId) -> bool {
        let Some(port) = self.view.vifs.plug(id) else { return false };
        let is_on_segment = self.view.state(id).and_then(PortState::vlan).is_some_and(|vlan| {
            owners.iter().any(|owner| owner.subject() == Subject::Segment(vlan))
        });
        let is_addressed = port
            .vif
            .mac
            .is_some_and(|mac| flow.key.matches.get(Field::ETH_DST) == Some(mac.to_u64().into()));
        flow.key.matches.get_in_port() == port.vif.ofport || is_on_segment && is_addressed
    }

    fn feature_of(&self, owner: Owner) -> &'static str {
        match owner {
            Owner::Feature(index, _) | Owner::Extension(index, _) => self.features.name(index),
            _ => owner.feature(),
        }
    }

    fn name_of(&self, subject: Subject) -> String {
        match subject {
            Subject::Port(id) => format!("port {id}"),
            Subject::Segment(vlan) => match self.view.vlans.manager.by_vlan(vlan) {
                Some(mapping) => format!("network {}", mapping.segment.network),
                None => format!("local VLAN {vlan}"),
            },
            Subject::Rules(id) | Subject::Members(Remote::Group(id)) => {
                format!("security group {id}")
            }
            Subject::Members(Remote::Addresses(id)) => format!("address group {id}"),
            _ => "this host".into(),
        }
    }
}
