//! The main loop: takes in all that is waiting, and then runs one pass.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use agent_rpc::Transport;
use agent_runtime::admin::Admin;
use agent_runtime::{Capability, Causes, Daemon};
use ovs_polling::{AlwaysPoll, MonitorPolling, PollingManager};
use tokio::time::MissedTickBehavior;
use tracing::warn;

use crate::Error;
use crate::backoff::Backoff;
use crate::config::Settings;
use crate::host::Host;
use crate::hybrid;
use crate::operator::Operator;
use crate::pass::{Progress, Reconciler};
use crate::server::Server;
use crate::switch::Switch;
use crate::tools::metrics::Instruments;

/// Not every change to iptables or its sets is announced, and reading them takes several subprocesses.
const IPTABLES_CHECK_INTERVAL: Duration = Duration::from_secs(60);

/// Runs the agent until `daemon` is told to stop. Stopping removes no flow, port or rule.
///
/// It fails only at the start, if the host or the switch cannot do what the settings ask. A broker,
/// server or switch that is away is waited for.
pub async fn run(settings: Settings, daemon: Daemon) -> Result<(), Error> {
    Capability::require(settings.capabilities())?;
    let transport = Transport::connect(settings.broker.clone())?;
    // A pass that is cut short leaves nothing half done: each of its steps is atomic, and safe alone.
    let overdue = async {
        daemon.shutdown().cancelled().await;
        tokio::time::sleep(settings.quit_timeout / 2).await;
    };
    let outcome = tokio::select! {
        outcome = serve(&settings, &daemon, transport.clone()) => outcome,
        () = overdue => Ok(()),
    };
    let _ = tokio::time::timeout(settings.quit_timeout / 3, transport.close()).await;
    outcome
}

async fn serve(settings: &Settings, daemon: &Daemon, transport: Transport) -> Result<(), Error> {
    let (instruments, metrics) = Instruments::new();
    let mut operator = Operator::new(Admin::start(&settings.admin, metrics), instruments.clone());
    let (obstacle, mut watchdog) = (RefCell::new(String::new()), daemon.watchdog());
    let mut host = Host::new(settings);
    let start = async {
        let listener = Switch::claim(settings, &obstacle).await;
        // Subscribing any sooner would take another agent's messages.
        let mut server = Server::new(transport, settings, &host, instruments.clone());
        let switch = tokio::select! {
            switch = Switch::connect(settings, listener, &instruments, &obstacle) => switch?,
            never = server.attend(&mut host) => match never {},
        };
        Ok::<_, Error>((switch, server))
    };
    let (switch, server) = tokio::select! {
        started = start => started?,
        never = operator.stand_by(|| obstacle.borrow().clone()) => never,
        never = async { loop { watchdog.feed().await } } => never,
        () = daemon.shutdown().cancelled() => return Ok(()),
    };
    let polling: Box<dyn PollingManager> = match settings.minimize_polling {
        true => Box::new(MonitorPolling::new(
            switch.database.clone(),
            settings.polling_interval,
            settings.respawn_interval,
        )),
        false => Box::new(AlwaysPoll::new(settings.polling_interval)),
    };
    let agent = Agent {
        reconciler: Reconciler::new(settings, switch, host, instruments),
        server,
        operator,
        polling,
        is_due: true,
        retry: Backoff::default(),
        failure: None,
        is_stalled: false,
    };
    agent.run(daemon).await
}

struct Agent {
    reconciler: Reconciler,
    server: Server,
    operator: Operator,
    polling: Box<dyn PollingManager>,
    /// Whether something has happened that calls for a pass.
    is_due: bool,
    retry: Backoff,
    /// Why the last pass failed, so that a lasting failure is logged once.
    failure: Option<String>,
    /// Whether that failure holds up every port, rather than one physical or tunnel bridge's.
    is_stalled: bool,
}

impl Agent {
    async fn run(mut self, daemon: &Daemon) -> Result<(), Error> {
        let mut watchdog = daemon.watchdog();
        let mut iptables_check = tokio::time::interval(IPTABLES_CHECK_INTERVAL);
        iptables_check.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut iptables_tending = tokio::time::interval(hybrid::TEND_INTERVAL);
        iptables_tending.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut is_ready = false;
        loop {
            let now = Instant::now();
            let host = &mut self.reconciler.host;
            self.is_due |= host.absorb(now) || self.retry.has_failed() && self.retry.is_ready(now);
            self.server.start_calls(host);
            if std::mem::take(&mut self.is_due) {
                self.pass().await?;
                self.server.start_calls(&mut self.reconciler.host);
            }
            if self.reconciler.host.is_synced() && !std::mem::replace(&mut is_ready, true) {
                daemon.ready();
            }

            let now = Instant::now();
            let needs_tending = self.reconciler.needs_tending();
            let Reconciler { switch, host, .. } = &mut self.reconciler;
            let has_answered = self.server.has_answered();
            let retry = self.retry.has_failed().then(|| self.retry.pending(now).unwrap_or(now));
            let others = [retry, host.next_deadline(now), self.server.next_deadline()];
            let deadline = others.into_iter().flatten().chain(self.is_due.then_some(now)).min();
            self.server.report_obstacle(host, self.failure.as_deref().filter(|_| self.is_stalled));
            // The switch comes before the server, so that a flood of pushes holds up no plug.
            tokio::select! {
                biased;
                () = daemon.shutdown().cancelled() => break,
                () = watchdog.feed() => {}
                _ = self.polling.wait() => self.is_due = true,
                () = switch.changed() => self.is_due = true,
                _ = iptables_check.tick() => self.is_due |= self.reconciler.recheck_iptables().await,
                _ = iptables_tending.tick(), if needs_tending => self.is_due |= self.reconciler.tend_iptables().await,
                errand = self.operator.next() => {
                    let failure = self.failure.as_deref();
                    self.operator.answer(errand, &self.reconciler, &self.server, failure).await;
                }
                () = self.server.listen(host) => {}
                () = sleep_until(deadline) => {}
            }
            self.server.drain(&mut self.reconciler.host);
            self.is_due |= self.server.has_answered() != has_answered;
        }
        self.reconciler.stop().await;
        Ok(())
    }

    /// It fails only if the agent must not go on.
    async fn pass(&mut self) -> Result<(), Error> {
        self.report_state();
        // The loop takes this back, unless the pass hangs.
        self.server
            .report_obstacle(&self.reconciler.host, Some("waits for the switch or iptables"));
        let pass = async {
            self.prefetch().await?;
            self.reconciler.pass(self.server.has_answered()).await
        };
        match pass.await {
            Ok(progress) => {
                self.is_due = progress == Progress::More;
                self.polling.polling_completed();
                self.retry.reset();
                self.failure = None;
            }
            Err(error @ Error::WouldUnfilter { .. }) => return Err(error),
            Err(error) => {
                let cause = Causes(&error).to_string();
                if self.failure.as_ref() != Some(&cause) {
                    warn!("a pass failed, and will be repeated: {cause}");
                }
                self.retry.failed(Instant::now());
                self.is_stalled = self.reconciler.stalls_every_port(&error);
                self.failure = Some(cause);
            }
        }
        self.report_state();
        Ok(())
    }

    /// Before the first sync, keeps the server at work while the switch is waited for.
    async fn prefetch(&mut self) -> Result<(), Error> {
        let Reconciler { switch, host, .. } = &mut self.reconciler;
        if !host.is_synced() {
            host.observe(&switch.database.replica(), Instant::now());
            tokio::select! {
                surveyed = switch.survey() => drop(surveyed?),
                never = self.server.attend(host) => match never {},
            }
        }
        Ok(())
    }

    fn report_state(&mut self) {
        let Reconciler { switch, host, .. } = &self.reconciler;
        self.server.report_state(switch.is_up(), &switch.database.replica(), host);
    }
}

async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) if deadline <= Instant::now() => {}
        Some(deadline) => tokio::time::sleep_until(deadline.into()).await,
        None => std::future::pending().await,
    }
}
