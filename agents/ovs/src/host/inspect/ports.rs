//! The `ports` subcommand, and the names by which the other subcommands find a port.

use std::fmt::Display;

use agent_rpc::resources::Port;
use agent_runtime::admin::{PortNames, PortSelector, Reply, Table, by_prefix};
use neutron_types::{LocalVlan, MacAddr, PortId};
use ovs_lib::ovsdb::Vif;
use serde_json::{Value, json};

use super::or_dash;
use crate::host::vifs::port_id;
use crate::host::{Host, PortState};
use crate::tools::PortFilter;

/// How much of a group's id the table shows. Any subcommand takes such a prefix.
const SHORT_ID: usize = 8;

/// A VIF, with what Neutron and the agent say of it.
struct Row<'a> {
    vif: &'a Vif,
    record: Option<&'a Port>,
    vlan: Option<LocalVlan>,
    state: &'static str,
    reason: Option<String>,
}

impl Host {
    /// The names of each port that is plugged here, for a [`PortSelector`] to choose from.
    pub(crate) fn port_names(&self) -> impl Iterator<Item = PortNames> {
        let plugs = self.view.vifs.plugs().iter();
        plugs.map(|(&id, plug)| names(id, &plug.vif, self.view.record(id).found()))
    }

    pub(crate) fn list_ports(&self, filter: &PortFilter) -> Result<Reply, String> {
        let mut table = Table::new([
            "PORT",
            "INTERFACE",
            "MAC",
            "ADDRESSES",
            "OWNER",
            "GROUPS",
            "NETWORK",
            "VLAN",
            "STATE",
            "WHY",
        ]);
        let rows = select(self.port_rows().collect(), filter)?;
        for row @ Row { vif, record, .. } in &rows {
            let addresses = record.iter().flat_map(|port| &port.fixed_ips).map(|fixed| fixed.ip);
            let groups = match record {
                Some(port) if !port.port_security => "unfiltered".into(),
                _ => list(
                    record.iter().flat_map(|it| &it.security_groups).map(|id| id.prefix(SHORT_ID)),
                ),
            };
            table.row([
                &vif.id,
                &vif.name,
                &or_dash(row.mac()),
                &list(addresses),
                &or_dash(record.map(|port| &port.device_owner).filter(|it| !it.is_empty())),
                &groups,
                &or_dash(record.map(|port| port.network_id)),
                &or_dash(row.vlan),
                &row.state,
                &row.reason.as_deref().unwrap_or_default(),
            ]);
        }
        Ok(Reply::new(table, json!({"ports": rows.iter().map(Row::json).collect::<Vec<_>>()})))
    }

    fn port_rows(&self) -> impl Iterator<Item = Row<'_>> {
        let plugged = self.view.vifs.plugs().iter().map(|(&id, plug)| {
            let (state, reason) = self.state_of(id);
            let vlan = self.view.state(id).and_then(PortState::vlan);
            Row { vif: &plug.vif, record: self.view.record(id).found(), vlan, state, reason }
        });
        let unwired = self.view.vifs.unwired().map(|(vif, state, why)| {
            let record = port_id(vif).and_then(|id| self.view.record(id).found());
            Row { vif, record, vlan: None, state, reason: Some(why.into()) }
        });
        plugged.chain(unwired)
    }
}

/// A port, network or group that is not on this host is an error, so that a typo is not taken for
/// an empty list.
fn select<'a>(mut rows: Vec<Row<'a>>, filter: &PortFilter) -> Result<Vec<Row<'a>>, String> {
    let records = || rows.iter().filter_map(|row| row.record);
    let network = filter
        .network
        .as_ref()
        .map(|prefix| by_prefix("network", prefix, records().map(|port| port.network_id)));
    let group = filter.group.as_ref().map(|prefix| {
        by_prefix("security group", prefix, records().flat_map(|it| it.security_groups.clone()))
    });
    let (network, group) = (network.transpose()?, group.transpose()?);
    if let Some(selector) = filter.named.as_ref().or(filter.port.as_ref()) {
        rows.retain(|row| row.is_named(selector));
        if rows.is_empty() {
            return Err(selector.unknown().into());
        }
    }
    rows.retain(|Row { record, state, .. }| {
        let begins = |prefix: &Option<String>, field: fn(&Port) -> &str| {
            prefix.as_ref().is_none_or(|it| record.is_some_and(|port| field(port).starts_with(it)))
        };
        network.is_none_or(|id| record.is_some_and(|port| port.network_id == id))
            && group.is_none_or(|id| record.is_some_and(|port| port.security_groups.contains(&id)))
            && begins(&filter.owner, |port| &port.device_owner)
            && begins(&filter.device, |port| &port.device_id)
            && (filter.state.is_empty() || filter.state.iter().any(|wanted| wanted == state))
    });
    Ok(rows)
}

impl Row<'_> {
    fn is_named(&self, selector: &PortSelector) -> bool {
        match port_id(self.vif) {
            Some(id) => selector.matches(&names(id, self.vif, self.record)),
            None => {
                selector.matches_vif(&self.vif.id, Some(&self.vif.name))
                    || selector.mac().is_some_and(|mac| self.vif.mac == Some(mac))
            }
        }
    }

    fn mac(&self) -> Option<MacAddr> {
        self.record.map(|port| port.mac).or(self.vif.mac)
    }

    fn json(&self) -> Value {
        let Self { vif, record, .. } = self;
        let addresses = record.iter().flat_map(|port| &port.fixed_ips).map(|fixed| fixed.ip);
        let pairs = record.iter().flat_map(|port| &port.address_pairs);
        let pairs = pairs.map(|pair| json!({"mac": pair.mac, "address": pair.prefix.to_string()}));
        json!({
            "id": vif.id,
            "interface": vif.name,
            "mac": self.mac(),
            "addresses": addresses.collect::<Vec<_>>(),
            "address_pairs": pairs.collect::<Vec<_>>(),
            "device_owner": record.map(|port| &port.device_owner),
            "device_id": record.map(|port| &port.device_id),
            "port_security": record.map(|port| port.port_security),
            "security_groups": record.map_or(&[][..], |port| &port.security_groups),
            "network": record.map(|port| port.network_id),
            "local_vlan": self.vlan.map(LocalVlan::get),
            "state": self.state,
            "reason": self.reason,
        })
    }
}

fn names(id: PortId, vif: &Vif, record: Option<&Port>) -> PortNames {
    record.map_or(PortNames::new(id), PortNames::from).interface(&vif.name).macs(vif.mac)
}

fn list(items: impl Iterator<Item = impl Display>) -> String {
    let items: Vec<_> = items.map(|item| item.to_string()).collect();
    if items.is_empty() { "-".into() } else { items.join(",") }
}
