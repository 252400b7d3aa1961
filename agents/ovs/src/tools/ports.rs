//! The flags of the `ports` subcommand.

use agent_runtime::admin::PortSelector;
use serde::{Deserialize, Serialize};

/// The states that the operator is told of.
pub(crate) const PORT_STATES: [&str; 5] = ["up", "waiting", "dead", "failed", "ancillary"];

/// A port is listed if it passes every filter that is given.
#[derive(Debug, Default, clap::Args, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct PortFilter {
    /// Only the ports with this id or a prefix of it, interface, MAC address or IP address
    #[arg(value_name = "PORT", conflicts_with = "port")]
    pub(crate) named: Option<PortSelector>,
    /// The same, as a flag
    #[arg(long)]
    pub(crate) port: Option<PortSelector>,
    /// Only those on this network: its id, or a prefix of it
    #[arg(long)]
    pub(crate) network: Option<String>,
    /// Only those in this security group: its id, or a prefix of it
    #[arg(long, visible_alias = "security-group")]
    pub(crate) group: Option<String>,
    /// Only those whose device owner begins with this, such as compute or network:dhcp
    #[arg(long, visible_alias = "device-owner")]
    pub(crate) owner: Option<String>,
    /// Only those of this instance or router: its id, or a prefix of it
    #[arg(long, visible_alias = "device-id")]
    pub(crate) device: Option<String>,
    /// Only those in one of these states
    #[arg(long, value_delimiter = ',', value_parser = PORT_STATES)]
    pub(crate) state: Vec<String>,
}
