//! Each program's flags. Their comments are the text of `--help` and of the manuals.

use agent_runtime::Args;
use clap::Parser;

/// Wires Neutron's ports on this host's Open vSwitch.
#[derive(Parser)]
#[command(name = "ovs-agent", version)]
pub struct OvsAgent {
    #[command(flatten)]
    pub args: Args,

    #[command(flatten)]
    pub tools: neutron_ovs_agent::Tools,
}

/// Serves DHCP, DNS and metadata for the Neutron networks that are scheduled to this host.
#[derive(Parser)]
#[command(name = "dhcp-agent", version)]
pub struct DhcpAgent {
    #[command(flatten)]
    pub args: Args,

    #[command(flatten)]
    pub tools: neutron_dhcp_agent::Tools,
}

/// Removes Neutron's VIFs from the integration bridge, and deletes their veth devices.
///
/// A VIF with `skip_cleanup` in its `external_ids` stays.
#[derive(Parser)]
#[command(name = "ovs-cleanup", version)]
pub struct OvsCleanup {
    #[command(flatten)]
    pub args: Args,

    /// Remove every port of every bridge, uplinks included
    #[arg(long = "ovs_all_ports", overrides_with = "only_vifs")]
    pub all_ports: bool,

    /// Remove only VIFs, whatever the files say
    #[arg(long = "noovs_all_ports")]
    pub only_vifs: bool,
}
