//! The main loop: takes in all that is waiting, and then runs one pass.

use std::future::poll_fn;
use std::pin::pin;
use std::time::Instant;

use agent_runtime::Causes;
use futures_util::FutureExt;
use net_support::Backoff;
use tracing::warn;

use super::{DataplaneEvent, Keeper, LiveDataplane, Progress, Reconciler, now};
use crate::Error;
use crate::server::{Server, Session};

/// Call [`work`](Self::work) and [`wait`](Self::wait) in turn.
pub(crate) struct EventLoop<D, S> {
    pub(crate) reconciler: Reconciler<D>,
    pub(crate) session: Session<S>,
    pub(crate) keeper: Keeper,
    /// Whether something has happened, other than a change to the host's inputs, that calls for a pass.
    is_due: bool,
    retry: Backoff,
    /// Why the last pass failed, and whether that holds up every port and not just one bridge's.
    failure: Option<(String, bool)>,
}

impl<D: LiveDataplane, S: Server> EventLoop<D, S> {
    pub(crate) fn new(reconciler: Reconciler<D>, session: Session<S>, keeper: Keeper) -> Self {
        Self { reconciler, session, keeper, is_due: true, retry: Backoff::default(), failure: None }
    }

    /// Why the last pass failed.
    pub(crate) fn failure(&self) -> Option<&str> {
        self.failure.as_ref().map(|(cause, _)| cause.as_str())
    }

    /// Starts the calls that are due, and runs a pass if one is. It fails only if the agent must not go on.
    pub(crate) async fn work(&mut self) -> Result<(), Error> {
        self.is_due |= self.absorb().await || self.retry.has_failed() && self.retry.is_ready(now());
        self.session.start_calls(&mut self.reconciler.host);
        if std::mem::take(&mut self.is_due) {
            self.pass().await?;
            self.session.start_calls(&mut self.reconciler.host);
            self.unseal().await;
        }
        let Reconciler { dataplane, host, .. } = &mut self.reconciler;
        self.keeper.save(host, dataplane, self.session.is_current(host)).await;
        let stall = self.failure.as_ref().filter(|(_, stalls_all)| *stalls_all);
        self.session.report_obstacle(&self.reconciler.host, stall.map(|(cause, _)| cause.as_str()));
        Ok(())
    }

    /// Leaves the switch fit for whichever agent starts next.
    pub(crate) async fn stop(&mut self) {
        if let Some(due) = self.reconciler.host.tags_due() {
            sleep_until(Some(due)).await;
            _ = self.work().await;
        }
        self.reconciler.stop().await;
        self.absorb().await;
        self.keeper.flush(&self.reconciler.host, &mut self.reconciler.dataplane).await;
    }

    /// Digests the server's news, none of which may reach the switch before this. Returns whether a
    /// round is due.
    async fn absorb(&mut self) -> bool {
        let is_due = self.reconciler.host.absorb(now());
        self.unseal().await;
        is_due
    }

    /// A host that has heard nothing wires nothing new, so it leaves the file to a later start.
    async fn unseal(&mut self) {
        let Reconciler { dataplane, host, .. } = &mut self.reconciler;
        if self.session.has_answered() || host.is_synced() || host.is_provisional() {
            self.keeper.unseal(host, dataplane).await;
        }
    }

    /// Waits for anything to happen. Returns the output of `other`, if that is what did.
    pub(crate) async fn wait<T>(&mut self, other: impl Future<Output = T>) -> Option<T> {
        let (deadline, has_answered) = (self.next_deadline(), self.session.has_answered());
        let Reconciler { dataplane, host, .. } = &mut self.reconciler;
        let head_start = self.session.head_start(host);
        let (mut other, mut output, mut packets) = (pin!(other), None, Vec::new());
        // The switch comes before the server, so that a flood of pushes holds up no plug.
        tokio::select! {
            biased;
            event = dataplane.next_event() => match event {
                DataplaneEvent::Changed => self.is_due = true,
                DataplaneEvent::MaintenanceDue => self.is_due |= dataplane.maintain(host).await,
                DataplaneEvent::Packets(turn) => {
                    packets.extend(turn.into_iter().flat_map(|it| host.receive(it, now())));
                }
            },
            value = &mut other => output = Some(value),
            news = self.session.next(head_start) => {
                news.into_iter().for_each(|news| self.session.take_in(news, host));
            }
            sent = poll_fn(|context| host.poll(context, now())) => packets = sent,
            () = self.keeper.finish_save() => {}
            () = sleep_until(deadline) => {}
        }
        // Whatever woke the loop, the later sources get a turn too, so that no flood starves them.
        self.session.drain(host);
        packets.extend(poll_fn(|it| host.poll(it, now())).now_or_never().into_iter().flatten());
        if !packets.is_empty() {
            dataplane.send(packets).await;
        }
        output = output.or_else(|| other.now_or_never());
        self.is_due |= self.session.has_answered() != has_answered;
        output
    }

    fn next_deadline(&self) -> Option<Instant> {
        let now = now();
        let retry = self.retry.has_failed().then(|| self.retry.pending(now).unwrap_or(now));
        let host = &self.reconciler.host;
        let others = [
            retry,
            host.next_deadline(now),
            self.session.next_deadline(),
            self.keeper.next_deadline(host),
        ];
        others.into_iter().flatten().chain(self.is_due.then_some(now)).min()
    }

    async fn pass(&mut self) -> Result<(), Error> {
        self.report_state();
        // The loop takes this back, unless the pass hangs.
        self.session
            .report_obstacle(&self.reconciler.host, Some("waits for the switch or iptables"));
        let pass = async {
            self.prefetch().await?;
            self.reconciler.pass(self.session.has_answered()).await
        };
        match pass.await {
            Ok(progress) => {
                self.is_due = progress == Progress::More;
                self.retry.reset();
                self.failure = None;
            }
            Err(error @ Error::WouldUnfilter { .. }) => return Err(error),
            Err(error) => {
                let cause = Causes(&error).to_string();
                if self.failure() != Some(&cause) {
                    warn!("a pass failed, and will be repeated: {cause}");
                }
                self.retry.failed(now());
                self.failure = Some((cause, self.reconciler.stalls_every_port(&error)));
            }
        }
        self.report_state();
        Ok(())
    }

    /// Before the first sync, keeps the server at work while the switch is waited for.
    async fn prefetch(&mut self) -> Result<(), Error> {
        let Reconciler { dataplane, host, .. } = &mut self.reconciler;
        if !host.is_synced() {
            host.observe(&dataplane.replica(), now());
            tokio::select! {
                biased;
                never = self.session.attend(host) => match never {},
                surveyed = dataplane.survey() => drop(surveyed?),
            }
            self.absorb().await;
        }
        Ok(())
    }

    fn report_state(&mut self) {
        let Reconciler { dataplane, host, .. } = &self.reconciler;
        self.session.server.report_state(dataplane.is_up(), &dataplane.replica(), host);
    }
}

async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) if deadline <= now() => {}
        Some(deadline) => tokio::time::sleep_until(deadline.into()).await,
        None => std::future::pending().await,
    }
}
