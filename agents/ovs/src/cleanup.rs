//! Removes the ports that a reboot has left on the switch. It never talks to the server.

use agent_runtime::{Config, ConfigError, Options, OvsdbOptions, OvsdbSettings, Program};
use ovs_lib::ovsdb::{Batch, BridgeRow, PortRow, Replica};
use tracing::info;

use crate::Error;
use crate::switch::veth;

/// The clean-up's name and options, for [`agent_runtime::run`].
pub const PROGRAM: Program = Program::new("neutron-ovs-cleanup", &[CleanupOptions::DECLARED]);

agent_runtime::options! {
    struct CleanupOptions {
        DEFAULT {
            /// Remove every port of every bridge, not only the integration bridge's VIFs.
            ovs_all_ports: bool = false,
        }
    }
}

/// What to clean.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Settings {
    /// Whether to remove every port of every bridge, whatever its `skip_cleanup`.
    pub all_ports: bool,
    integration_bridge: String,
    ovsdb: OvsdbSettings,
}

impl Settings {
    /// Reads the settings from a configuration that was loaded for [`PROGRAM`].
    pub fn read(config: &Config) -> Result<Self, ConfigError> {
        Ok(Self {
            all_ports: config.read::<CleanupOptions>()?.ovs_all_ports,
            integration_bridge: config.read::<OvsdbOptions>()?.integration_bridge,
            ovsdb: OvsdbSettings::read(config)?,
        })
    }
}

/// Removes the ports in one transaction, and then the veth devices of those that were VIFs.
pub async fn run(settings: Settings) -> Result<(), Error> {
    let database = settings.ovsdb.connect();
    let replica = database.connected().await?;

    let mut batch = Batch::new();
    let mut devices = Vec::new();
    for bridge in replica
        .bridges()
        .filter(|bridge| settings.all_ports || bridge.name == settings.integration_bridge)
    {
        let ports = doomed_ports(&replica, bridge, settings.all_ports);
        ports.iter().for_each(|port| batch.delete_port(port.id));
        info!("removing {} ports from {}", ports.len(), bridge.name);
        // An uplink may be a veth too, and is nobody's to delete.
        let vifs = replica.vifs(bridge).filter(|vif| ports.iter().any(|port| port.id == vif.port));
        devices.extend(
            vifs.filter_map(|vif| replica.interface(vif.interface)).map(|row| row.name.clone()),
        );
    }
    if !batch.is_empty() {
        database.commit(batch).await?;
    }

    let mut outcome = Ok(());
    for name in devices {
        match veth::delete(&name).await {
            Ok(true) => info!("deleted the veth device {name}"),
            Ok(false) => {}
            Err(source) => outcome = outcome.and(Err(Error::Veth { name, source })),
        }
    }
    outcome
}

fn doomed_ports<'a>(replica: &'a Replica, bridge: &BridgeRow, all_ports: bool) -> Vec<&'a PortRow> {
    if all_ports {
        // The port with the bridge's own name is part of the bridge.
        return replica.ports_of(bridge).filter(|port| port.name != bridge.name).collect();
    }
    let vifs = replica.vifs(bridge).filter(|vif| !vif.external_ids.contains_key("skip_cleanup"));
    vifs.filter_map(|vif| replica.port(vif.port)).collect()
}
