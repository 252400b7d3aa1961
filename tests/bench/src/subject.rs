//! The agent under measurement, alone on a cloud of its own.

use std::time::{Duration, Instant};

use clap::value_parser;
use neutron_lab::{Agent, Cloud, Controller, Host, Ini, Node, Signal};

use crate::report::{Sheet, Side, progress};
use crate::{ovn, usage};

/// Upstream's OVS agent looks for work this often.
pub(crate) const POLLING_INTERVAL: Duration = Duration::from_secs(2);
/// An agent that has been idle for this long has finished.
pub(crate) const SETTLED: Duration = Duration::from_millis(2500);
/// Long enough to see a process that works without pauses stop.
pub(crate) const BRIEFLY: Duration = Duration::from_millis(600);

/// Whose agents to measure.
#[derive(Clone, clap::Args)]
pub(crate) struct Sides {
    /// Measure only these sides. Only `ovs` and `throughput` have OVN's. `show` merges runs.
    #[arg(long, value_delimiter = ',', default_value = "ours,ovn,upstream")]
    sides: Vec<Side>,
    /// The same as `--sides ours`.
    #[arg(long, conflicts_with = "sides")]
    no_upstream: bool,
}

impl Sides {
    /// The chosen sides, in the order that they are measured.
    pub(crate) fn all(&self) -> impl Iterator<Item = Side> {
        let is_chosen =
            |side: &Side| self.sides.contains(side) && (*side == Side::Ours || !self.no_upstream);
        Side::ALL.into_iter().rev().filter(is_chosen)
    }

    /// The same, for a benchmark that has no side of OVN.
    pub(crate) fn agents(
        &self,
        ours: Agent,
        upstream: Agent,
    ) -> impl Iterator<Item = (Side, Agent)> {
        self.all().filter_map(move |side| match side {
            Side::Ours => Some((side, ours)),
            Side::Upstream => Some((side, upstream)),
            Side::Ovn => None,
        })
    }

    /// The flag that chooses the same sides.
    pub(crate) fn flag(&self) -> String {
        let names = Vec::from_iter(self.all().map(|side| side.to_string().to_lowercase()));
        format!("--sides={}", names.join(","))
    }
}

/// How to compare the agents.
#[derive(Clone, clap::Args)]
pub(crate) struct Comparison {
    #[command(flatten)]
    pub(crate) sides: Sides,
    /// How often to repeat each quick measurement. Its median is reported.
    #[arg(long, default_value_t = 7, value_parser = value_parser!(u16).range(1..=100))]
    pub(crate) samples: u16,
}

pub(crate) struct Subject {
    pub(crate) host: Host,
    /// The agent's daemon on the host.
    daemon: &'static str,
    /// The controller's daemons that answer the agent.
    servers: &'static [&'static str],
    /// The type of its tenants' networks.
    pub(crate) overlay: &'static str,
}

impl Subject {
    /// Starts a controller, a host and the agent, and waits until it has registered.
    pub(crate) fn boot(agent: Agent, options: Ini) -> Self {
        Self::boot_with(agent, &Ini::new(), |_| options)
    }

    /// The same, with more options for the server, and with options that depend on the host.
    pub(crate) fn boot_with(agent: Agent, more: &Ini, options: impl FnOnce(&Host) -> Ini) -> Self {
        progress("  starting a controller and a host");
        // Neutron's defaults, which the lab changes so that tests can share a controller.
        let server = Ini::new().set("DEFAULT", "network_auto_schedule", true).set(
            "DEFAULT",
            "rpc_state_report_workers",
            1,
        );
        let host = Cloud::private(&Ini::new(), &server.with(more)).host();
        host.start_agent(agent, &options(&host));
        host.wait_registered(agent);
        Self { host, daemon: agent.name(), servers: &[Controller::RPC], overlay: "vxlan" }
    }

    /// Boots the sheet's side with its firewall in OpenFlow.
    pub(crate) fn boot_firewall(sheet: &mut Sheet<'_>) -> Self {
        let options = Ini::new().set("securitygroup", "firewall_driver", "openvswitch");
        match sheet.side() {
            Side::Ours => Self::boot(Agent::Ovs, options),
            Side::Upstream => Self::boot(Agent::UpstreamOvs, options),
            Side::Ovn => {
                let host = ovn::boot();
                sheet.describe_ovn(ovn::setup(&host));
                Self { host, daemon: ovn::AGENT, servers: &ovn::SERVERS, overlay: ovn::OVERLAY }
            }
        }
    }

    pub(crate) fn cloud(&self) -> &Cloud {
        self.host.cloud()
    }

    /// Starts the agent again, and returns when that was.
    pub(crate) fn start(&self) -> Instant {
        let start = Instant::now();
        self.host.start_again(self.daemon);
        start
    }

    /// Kills the agent and its helpers.
    pub(crate) fn kill(&self) {
        self.host.signal_group(self.daemon, Signal::SIGKILL);
        self.host.wait_exit(self.daemon);
    }

    /// The agent's CPU time since it last started.
    pub(crate) fn cpu(&self) -> Duration {
        usage::cpu(&self.host, self.daemon)
    }

    /// The agent's memory, in MiB.
    pub(crate) fn memory(&self) -> f64 {
        usage::memory(&self.host, self.daemon)
    }

    /// The CPU time of what answers the agent. For Neutron's agents one Python process serves every
    /// call, so what it spends during a measurement is the floor of one that waits for it.
    pub(crate) fn server_cpu(&self) -> Duration {
        self.servers().map(|(node, daemon)| usage::cpu(node, daemon)).sum()
    }

    fn servers(&self) -> impl Iterator<Item = (&Node, &str)> {
        self.servers.iter().map(|&daemon| (&**self.cloud().controller(), daemon))
    }

    /// Waits until the agent and the server have been idle for `period`.
    pub(crate) fn settle(&self, period: Duration) {
        let mut daemons = Vec::from_iter(self.servers());
        daemons.push((&self.host, self.daemon));
        usage::wait_quiet(period, &daemons);
    }

    /// Waits until the agent has finished, whatever the server still has to do.
    pub(crate) fn settle_agent(&self) {
        usage::wait_quiet(SETTLED, &[(&self.host, self.daemon)]);
    }

    /// Waits until the server has answered the calls of an agent that was killed.
    pub(crate) fn settle_server(&self) {
        usage::wait_quiet(BRIEFLY, &Vec::from_iter(self.servers()));
    }
}
