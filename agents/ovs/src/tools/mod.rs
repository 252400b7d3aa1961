//! The operator's subcommands.

mod check;
mod dry_run;
pub(crate) mod metrics;
mod ports;

use std::process::ExitCode;

use agent_runtime::{Args, Config, ConfigError, Program, admin};
use serde::{Deserialize, Serialize};

pub(crate) use self::ports::{PORT_STATES, PortFilter};
use crate::Settings;

/// The subcommands and their flags. Flatten this into a program's `clap` parser.
#[derive(Debug, clap::Args)]
pub struct Tools {
    #[command(flatten)]
    subcommands: admin::Subcommands<Query>,
}

/// A question for the running agent.
#[derive(Debug, clap::Subcommand, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Query {
    /// List the ports on this host, and why any is dead
    Ports(PortFilter),
    /// List the network segments on this host
    Networks,
    /// Say whether a packet would pass, and which rules decide
    Explain(Explain),
    /// List the packets that were dropped at each port, why, and the latest few
    Drops(crate::features::drops::Question),
    /// List the agent's flows, and what each is there for
    Flows {
        /// Only those for this port: its id, interface, MAC address or IP address
        #[arg(long, conflicts_with = "network")]
        port: Option<admin::PortSelector>,
        /// Only those for this network and its ports
        #[arg(long)]
        network: Option<String>,
    },
}

#[derive(Debug, Clone, clap::Args, Serialize, Deserialize)]
pub(crate) struct Explain {
    /// The sender, on any host: a port's id or a prefix of it, its interface, a MAC or an IP address
    #[arg(long)]
    pub(crate) from: admin::PortSelector,
    /// The receiver, likewise
    #[arg(long)]
    pub(crate) to: admin::PortSelector,
    /// A protocol's number, or any name that Neutron's API takes, such as tcp, udp or vrrp
    #[arg(long, default_value = "icmp")]
    pub(crate) proto: String,
    /// The destination port
    #[arg(long)]
    pub(crate) port: Option<u16>,
    /// The source port
    #[arg(long, default_value_t = 49152)]
    pub(crate) source_port: u16,
    /// The ICMP type, if not an echo request
    #[arg(long)]
    pub(crate) icmp_type: Option<u8>,
    /// The ICMP code
    #[arg(long, default_value_t = 0)]
    pub(crate) icmp_code: u8,
    /// Use IPv6 between ports that have both kinds of address
    #[arg(long)]
    pub(crate) ipv6: bool,
}

impl Tools {
    /// Runs the subcommand that was given, or else the agent itself.
    pub fn run(
        self,
        program: &Program,
        args: &Args,
        settings: impl FnOnce(&Config) -> Result<Settings, ConfigError>,
    ) -> ExitCode {
        self.subcommands.run(program, args, settings, crate::run, check::check)
    }
}
