//! The host's state, told in Neutron's terms for the operator's subcommands.

mod differences;
mod explain;
mod flows;

use std::fmt::Display;

use agent_runtime::admin::{Findings, Reply, Table};
use serde_json::json;
use vlan_manager::LocalVlanMapping;

pub(crate) use self::explain::{Fetched, Unknowns};
use super::Host;
use super::binding::{Dead, Path};
use super::port::{LocalPort, access_vlan};
use crate::config::BridgeId;
use crate::tools::metrics::Instruments;

const PORT_STATES: [&str; 5] = ["up", "waiting", "dead", "failed", "ancillary"];

impl Host {
    pub(crate) fn list_ports(&self) -> Reply {
        let mut table = Table::new(["PORT", "INTERFACE", "NETWORK", "VLAN", "STATE", "WHY"]);
        let mut rows = Vec::new();
        let mut add = |id: &str,
                       name: &str,
                       network: Option<_>,
                       vlan: Option<u16>,
                       (state, why): (&str, Option<String>)| {
            table.row([
                &id,
                &name,
                &or_dash(network),
                &or_dash(vlan),
                &state,
                &why.as_deref().unwrap_or_default(),
            ]);
            rows.push(json!({"id": id, "interface": name, "network": network, "local_vlan": vlan, "state": state, "reason": why}));
        };
        for (&id, port) in &self.ports {
            let network = self.cache.port(id).found().map(|record| record.network_id);
            add(
                &port.vif.id,
                &port.vif.name,
                network,
                port.wiring().map(|wiring| wiring.vlan.get()),
                self.state_of(port),
            );
        }
        for (vif, state, why) in self.vifs.unwired() {
            add(&vif.id, &vif.name, None, None, (state, Some(why.into())));
        }
        Reply::new(table, json!({"ports": rows}))
    }

    pub(crate) fn list_networks(&self) -> Reply {
        let mut table =
            Table::new(["NETWORK", "TYPE", "PHYSNET", "SEGMENT", "VLAN", "PORTS", "PEERS"]);
        let mut rows = Vec::new();
        for LocalVlanMapping { vlan, segment, vif_ports, .. } in self.vlans.iter() {
            let peers: Vec<_> =
                self.segments.peers_of(*vlan).map(|(_, endpoint)| endpoint.to_string()).collect();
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
        self.ports.values().any(|port| matches!(port.state, Err(Dead::Waiting)))
    }

    /// The ports that should work and do not, each with its cause.
    pub(crate) fn failures(&self) -> impl Iterator<Item = (String, String)> {
        self.ports.iter().filter_map(|(id, port)| match self.state_of(port) {
            ("failed", Some(why)) => Some((format!("port {id}"), why)),
            _ => self
                .status
                .is_failing(*id)
                .then(|| (format!("port {id}"), "its status cannot be reported".into())),
        })
    }

    /// `is_usable` says whether a bridge is carrying traffic.
    pub(crate) fn measure(&self, instruments: &Instruments, is_usable: impl Fn(BridgeId) -> bool) {
        let states = self.ports.values().map(|port| self.state_of(port).0);
        let states: Vec<_> = states.chain(self.vifs.unwired().map(|(_, state, _)| state)).collect();
        for state in PORT_STATES {
            instruments.ports.set(state, states.iter().filter(|&&other| other == state).count());
        }
        let paths =
            self.vlans.iter().filter_map(|mapping| Path::of(&mapping.segment, &self.layout).ok());
        let (up, cut_off): (Vec<_>, Vec<_>) =
            paths.partition(|path| path.bridge().is_none_or(&is_usable));
        instruments.networks.set("up", up.len());
        instruments.networks.set("cut_off", cut_off.len());
        for (id, bridge) in self.layout.bridges.iter() {
            instruments.flows.set(&bridge.name, self.ledgers[id].len());
        }
        instruments.queue_depth.set("status_reports", self.status.len());
    }

    /// What the first pass would do to each VIF. Cutting one that works now is a problem, unless that
    /// is what Neutron asks for.
    pub(crate) fn preview_ports(&self, findings: &mut Findings) {
        for (&id, port) in self.ports.iter().filter(|(_, port)| !port.is_ancillary) {
            let (name, present) = (&port.vif.name, access_vlan(&port.vif));
            match (&port.state, port.wiring()) {
                (Err(dead), _) if dead.is_failure() => {
                    findings.problems.push(format!("port {id} ({name}) would be dead: {dead}"))
                }
                (Err(dead), _) if present.is_some() => {
                    findings.changes.push(format!("port {id} ({name}) would be cut: {dead}"))
                }
                (_, Some(wiring)) if present != Some(wiring.vlan) => {
                    findings.changes.push(format!(
                        "port {id} ({name}) would be put on local VLAN {}",
                        wiring.vlan
                    ));
                }
                _ => {}
            }
        }
    }

    /// One of [`PORT_STATES`], and the reason unless the port works.
    fn state_of(&self, port: &LocalPort) -> (&'static str, Option<String>) {
        let waiting = |why: &str| ("waiting", Some(why.into()));
        match &port.state {
            _ if !self.is_synced => waiting("the first sync is not complete"),
            Err(dead @ Dead::Waiting) => waiting(&dead.to_string()),
            Err(dead) => {
                (if dead.is_failure() { "failed" } else { "dead" }, Some(dead.to_string()))
            }
            Ok(_) if port.is_ancillary => ("ancillary", None),
            Ok(_) if port.is_open => ("up", None),
            Ok(_) if port.is_partial => waiting("the switch is still taking in its addresses"),
            Ok(_) if port.is_protected => waiting("the switch has yet to confirm its tag"),
            Ok(_) => ("failed", Some("its iptables rules are not in place".into())),
        }
    }
}

fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}
