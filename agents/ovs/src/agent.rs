//! The daemon: connects to the broker and the switch, and runs the loop until it is told to stop.

use std::cell::RefCell;

use agent_rpc::Transport;
use agent_runtime::admin::Admin;
use agent_runtime::{Capability, Daemon};
use futures_util::FutureExt;

use crate::Error;
use crate::config::Settings;
use crate::host::Host;
use crate::operator::Operator;
use crate::reconciler::{EventLoop, Keeper, Reconciler, now};
use crate::server::{Broker, Session};
use crate::switch::Switch;
use crate::tools::metrics::Instruments;

/// Runs the agent until `daemon` is told to stop. Stopping removes no flow, port or rule.
///
/// It fails only at the start, if the host or the switch cannot do what the settings ask. A broker,
/// server or switch that is away is waited for.
pub async fn run(settings: Settings, daemon: Daemon) -> Result<(), Error> {
    Capability::require(&settings.capabilities())?;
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
    let (instruments, mut metrics) = Instruments::new();
    let mut host = Host::new(settings, now());
    host.declare_metrics(&mut metrics);
    let mut operator =
        Operator::new(Admin::start(&settings.admin, metrics), instruments.clone(), settings);
    let (wait_reason, mut watchdog) = (RefCell::new(String::new()), daemon.watchdog());
    let start = async {
        let listener = Switch::claim(settings, &wait_reason).await;
        let database = settings.ovsdb.connect();
        let read_seal = async || Switch::read_seal(&database, &settings.layout, &wait_reason).await;
        let keeper = Keeper::start(settings.state_file.clone(), &mut host, read_seal).await;
        // Subscribing any sooner would take another agent's messages.
        let broker = Broker::subscribe(transport, settings, &host, &instruments);
        let mut session = Session::new(broker, settings, instruments.clone());
        let connect = Switch::connect(
            settings,
            (listener, database),
            host.wants_packets(),
            &instruments,
            &wait_reason,
        );
        let switch = tokio::select! {
            switch = connect => switch?,
            never = session.attend(&mut host) => match never {},
        };
        Ok::<_, Error>((switch, session, keeper))
    };
    let (switch, session, keeper) = tokio::select! {
        started = start => started?,
        never = operator.stand_by(|| wait_reason.borrow().clone()) => never,
        never = async { loop { watchdog.feed().await } } => never,
        () = daemon.shutdown().cancelled() => return Ok(()),
    };

    let reconciler = Reconciler::new(settings, switch, host, instruments);
    let mut agent = EventLoop::new(reconciler, session, keeper);
    let mut is_ready = false;
    while !daemon.shutdown().is_cancelled() {
        agent.work().await?;
        if agent.reconciler.host.is_synced() && !std::mem::replace(&mut is_ready, true) {
            daemon.ready();
        }
        // The watchdog is fed between waits too, so that no flood of events can starve it.
        watchdog.feed().now_or_never();
        let other = async {
            tokio::select! {
                () = daemon.shutdown().cancelled() => None,
                () = watchdog.feed() => None,
                request = operator.next() => Some(request),
            }
        };
        if let Some(request) = agent.wait(other).await.flatten() {
            operator.answer(request, &agent).await;
        }
    }
    agent.stop().await;
    agent.reconciler.dataplane.stop().await;
    Ok(())
}
