//! The host's state, told in Neutron's terms for the operator's subcommands.

mod differences;
mod explain;
mod flows;
mod ports;

use std::fmt::Display;

use agent_runtime::admin::{Findings, Metrics, Reply, Status, Table};
use neutron_types::PortId;
use serde_json::json;
use vlan_manager::LocalVlanMapping;

use super::Host;
use super::port::{Path, PortState};
use super::vifs::access_vlan;
use crate::config::BridgeId;
use crate::tools::PORT_STATES;
use crate::tools::metrics::Instruments;

impl Host {
    pub(crate) fn list_networks(&self) -> Reply {
        let mut table =
            Table::new(["NETWORK", "TYPE", "PHYSNET", "SEGMENT", "VLAN", "PORTS", "PEERS"]);
        let mut rows = Vec::new();
        for LocalVlanMapping { vlan, segment, vif_ports, .. } in self.view.vlans.manager.iter() {
            let peers: Vec<_> = self
                .view
                .world
                .peers
                .of(*vlan)
                .iter()
                .map(|(_, endpoint)| endpoint.to_string())
                .collect();
            let (physical, id) = (segment.physical_network.as_deref(), segment.segmentation_id);
            table.row([
                &segment.network,
                &segment.network_type,
                &or_dash(physical),
                &or_dash(id),
                vlan,
                &vif_ports.len(),
                &peers.join(","),
            ]);
            rows.push(json!({
                "id": segment.network,
                "network_type": segment.network_type,
                "physical_network": physical,
                "segmentation_id": id,
                "local_vlan": vlan.get(),
                "ports": vif_ports.len(),
                "tunnel_peers": peers,
            }));
        }
        Reply::new(table, json!({"networks": rows}))
    }

    /// Whether some port cannot be decided on until the server answers.
    pub(crate) fn waits_for_server(&self) -> bool {
        self.view
            .vifs
            .plugs()
            .keys()
            .any(|&id| self.view.state(id).is_none_or(|it| *it == PortState::Waiting))
    }

    /// The ports that should work and do not, each with its cause.
    pub(crate) fn failures(&self) -> impl Iterator<Item = (String, String)> {
        self.view.vifs.plugs().keys().filter_map(|id| match self.state_of(*id) {
            ("failed", Some(why)) => Some((format!("port {id}"), why)),
            _ => self
                .reports
                .queue
                .is_failing(*id)
                .then(|| (format!("port {id}"), "its status cannot be reported".into())),
        })
    }

    pub(crate) fn declare_metrics(&mut self, metrics: &mut Metrics) {
        self.features.each(|feature| feature.declare_metrics(metrics));
    }

    /// Adds what the features say of themselves.
    pub(crate) fn feature_status(&self, status: Status) -> Status {
        self.features.iter().fold(status, |status, feature| feature.status(&self.view, status))
    }

    /// `is_usable` says whether a bridge is carrying traffic.
    pub(crate) fn measure(&self, instruments: &Instruments, is_usable: impl Fn(BridgeId) -> bool) {
        let states = self.view.vifs.plugs().keys().map(|&id| self.state_of(id).0);
        let states: Vec<_> =
            states.chain(self.view.vifs.unwired().map(|(_, state, _)| state)).collect();
        for state in PORT_STATES {
            instruments.ports.set(state, states.iter().filter(|&&other| other == state).count());
        }
        let paths = self
            .view
            .vlans
            .manager
            .iter()
            .filter_map(|mapping| Path::of(&mapping.segment, &self.view.layout).ok());
        let (up, cut_off): (Vec<_>, Vec<_>) =
            paths.partition(|path| path.bridge().is_none_or(&is_usable));
        instruments.networks.set("up", up.len());
        instruments.networks.set("cut_off", cut_off.len());
        for (id, bridge) in self.view.layout.bridges.iter() {
            instruments.flows.set(&bridge.name, self.ledgers[id].len());
        }
        instruments.queue_depth.set("status_reports", self.reports.queue.len());
    }

    /// What the first pass would do to each VIF. Cutting one that works now is a problem, unless that
    /// is what Neutron asks for.
    pub(crate) fn preview(&self, findings: &mut Findings) {
        for (&id, state) in self.port_states() {
            let Some(vif) = self.view.vif(id) else { continue };
            let (port, present) = (format!("port {id} ({})", vif.name), access_vlan(&vif.vlan));
            match (state, state.vlan()) {
                (PortState::Dead(dead), _) if dead.is_failure() => {
                    findings.problems.push(format!("{port} would be dead: {dead}"))
                }
                (_, None) if present.is_some() => {
                    let why = self.state_of(id).1.unwrap_or_default();
                    findings.changes.push(format!("{port} would be cut: {why}"))
                }
                (_, Some(vlan)) if present != Some(vlan) => {
                    findings.changes.push(format!("{port} would be put on local VLAN {vlan}"))
                }
                _ => {}
            }
        }
        self.features.iter().for_each(|feature| feature.preview(findings));
    }

    /// One of [`PORT_STATES`], and the reason unless the port works.
    fn state_of(&self, id: PortId) -> (&'static str, Option<String>) {
        let waiting = |why: &str| ("waiting", Some(why.into()));
        match self.view.state(id) {
            _ if !self.is_synced => waiting("the first sync is not complete"),
            None | Some(PortState::Waiting) => {
                waiting("its details have yet to come from the server")
            }
            Some(PortState::Dead(dead)) => {
                (if dead.is_failure() { "failed" } else { "dead" }, Some(dead.to_string()))
            }
            Some(PortState::Ancillary(_)) => ("ancillary", None),
            Some(PortState::Loading(_)) => waiting("the switch is still taking in its addresses"),
            Some(PortState::Unprotected(_)) => {
                ("failed", Some("its iptables rules are not in place".into()))
            }
            Some(PortState::Filtered(_) | PortState::Untagged(_)) => {
                waiting("the switch has yet to confirm its tag")
            }
            Some(PortState::Open(_)) => ("up", None),
        }
    }
}

fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}
