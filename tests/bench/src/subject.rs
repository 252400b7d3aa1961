//! The agent under measurement, alone on a cloud of its own.

use std::time::{Duration, Instant};

use clap::value_parser;
use neutron_lab::{Agent, Cloud, Controller, Host, Ini, Signal};

use crate::report::{Side, progress};
use crate::usage;

/// Upstream's OVS agent looks for work this often.
pub(crate) const POLLING_INTERVAL: Duration = Duration::from_secs(2);
/// An agent that has been idle for this long has finished.
pub(crate) const SETTLED: Duration = Duration::from_millis(2500);
/// Long enough to see a process that works without pauses stop.
pub(crate) const BRIEFLY: Duration = Duration::from_millis(600);

/// How to compare two agents.
#[derive(Clone, Copy, clap::Args)]
pub(crate) struct Comparison {
    /// Measure only our agent, which gives no ratios.
    #[arg(long)]
    pub(crate) no_upstream: bool,
    /// How often to repeat each quick measurement. Its median is reported.
    #[arg(long, default_value_t = 7, value_parser = value_parser!(u16).range(1..=100))]
    pub(crate) samples: u16,
}

impl Comparison {
    /// The agents to measure, in order.
    pub(crate) fn sides(self, ours: Agent, upstream: Agent) -> impl Iterator<Item = (Side, Agent)> {
        sides(ours, upstream, self.no_upstream)
    }
}

pub(crate) fn sides(
    ours: Agent,
    upstream: Agent,
    no_upstream: bool,
) -> impl Iterator<Item = (Side, Agent)> {
    [(Side::Ours, ours)].into_iter().chain((!no_upstream).then_some((Side::Upstream, upstream)))
}

pub(crate) struct Subject {
    pub(crate) host: Host,
    agent: Agent,
    options: Ini,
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
        let this = Self { options: options(&host), host, agent };
        this.start();
        this.host.wait_registered(agent);
        this
    }

    pub(crate) fn cloud(&self) -> &Cloud {
        self.host.cloud()
    }

    /// Starts the agent, and returns when that was.
    pub(crate) fn start(&self) -> Instant {
        let start = Instant::now();
        self.host.start_agent(self.agent, &self.options);
        start
    }

    /// Kills the agent and its helpers.
    pub(crate) fn kill(&self) {
        self.host.signal_group(self.agent.name(), Signal::SIGKILL);
        self.host.wait_exit(self.agent.name());
    }

    /// The agent's CPU time since it last started.
    pub(crate) fn cpu(&self) -> Duration {
        usage::cpu(&self.host, self.agent.name())
    }

    /// The agent's memory, in MiB.
    pub(crate) fn memory(&self) -> f64 {
        usage::memory(&self.host, self.agent.name())
    }

    /// The CPU time of Neutron's RPC server. One Python process serves every call, so what it
    /// spends during a measurement is the floor of one that waits for it.
    pub(crate) fn server_cpu(&self) -> Duration {
        usage::cpu(self.cloud().controller(), Controller::RPC)
    }

    /// Waits until the agent and the server have been idle for `period`.
    pub(crate) fn settle(&self, period: Duration) {
        let server = self.cloud().controller();
        usage::wait_quiet(period, &[(&self.host, self.agent.name()), (server, Controller::RPC)]);
    }

    /// Waits until the agent has finished, whatever the server still has to do.
    pub(crate) fn settle_agent(&self) {
        usage::wait_quiet(SETTLED, &[(&self.host, self.agent.name())]);
    }

    /// Waits until the server has answered the calls of an agent that was killed.
    pub(crate) fn settle_server(&self) {
        usage::wait_quiet(BRIEFLY, &[(self.cloud().controller(), Controller::RPC)]);
    }
}
