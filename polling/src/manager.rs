//! Deciding when the next pass is due.

use std::time::Duration;

use async_trait::async_trait;
use ovs_lib::ovsdb::{Client, Replica};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tracing::debug;

/// Why a pass is due.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// It is the first, or [`force_polling`](PollingManager::force_polling) was called.
    Forced,
    /// The polling interval has passed.
    Interval,
    /// The switch's configuration changed, or the monitor came up or went down.
    Changed,
    /// The last pass was not completed.
    Unfinished,
    /// The monitor is down, so a change could go unseen.
    MonitorDown,
}

/// Paces an agent's loop: [`wait`](Self::wait), look at the switch, act, and if all went well call
/// [`polling_completed`](Self::polling_completed).
#[async_trait]
pub trait PollingManager: Send {
    /// Waits until a pass is due, and starts it. Whatever changes from then on calls for another.
    ///
    /// It is cancel-safe: dropping it, as `select!` does, loses nothing and delays nothing.
    async fn wait(&mut self) -> Reason;

    /// Whether there is a reason to poll, now or at the next interval.
    fn is_polling_required(&self) -> bool;

    /// Makes the next [`wait`](Self::wait) return at once.
    fn force_polling(&mut self);

    /// Marks the pass as finished. One that is not gets repeated after the polling interval.
    fn polling_completed(&mut self);
}

/// Comes due a fixed period after it was last restarted.
#[derive(Debug)]
struct Timer {
    period: Duration,
    started: Instant,
}

impl Timer {
    fn new(period: Duration) -> Self {
        Self { period, started: Instant::now() }
    }

    fn restart(&mut self) {
        self.started = Instant::now();
    }

    async fn due(&self) {
        sleep(self.period.saturating_sub(self.started.elapsed())).await;
    }
}

/// Polls at a fixed interval, whether or not anything has changed.
#[derive(Debug)]
pub struct AlwaysPoll {
    interval: Timer,
    forced: bool,
}

impl AlwaysPoll {
    /// Starts a pass at once, and then `interval` after the start of each.
    pub fn new(interval: Duration) -> Self {
        Self { interval: Timer::new(interval), forced: true }
    }
}

#[async_trait]
impl PollingManager for AlwaysPoll {
    async fn wait(&mut self) -> Reason {
        let reason = if std::mem::take(&mut self.forced) {
            Reason::Forced
        } else {
            self.interval.due().await;
            Reason::Interval
        };
        self.interval.restart();
        reason
    }

    fn is_polling_required(&self) -> bool {
        true
    }

    fn force_polling(&mut self) {
        self.forced = true;
    }

    fn polling_completed(&mut self) {}
}

/// Polls as soon as anything in the [`Replica`] changes, and otherwise not at all.
///
/// It fails open: while the monitor is down, it polls like [`AlwaysPoll`]. Such a pass sees the
/// last replica known, which before the first connection is empty.
#[derive(Debug)]
pub struct MonitorPolling {
    client: Client,
    changes: watch::Receiver<Replica>,
    interval: Timer,
    respawn: Timer,
    forced: bool,
    unfinished: bool,
}

impl MonitorPolling {
    /// The shortest respawn interval, so that a setting of zero cannot make a busy loop.
    const MIN_RESPAWN: Duration = Duration::from_millis(100);

    /// Starts a pass at once, and then as needed.
    ///
    /// `respawn_interval` is Neutron's `ovsdb_monitor_respawn_interval`. It is the longest that a
    /// lost monitor goes without an attempt to restart it, whatever the client's own back-off. By
    /// default the client tries every second, which is usually sooner.
    pub fn new(client: Client, interval: Duration, respawn_interval: Duration) -> Self {
        Self {
            changes: client.subscribe(),
            client,
            interval: Timer::new(interval),
            respawn: Timer::new(respawn_interval.max(Self::MIN_RESPAWN)),
            forced: true,
            unfinished: false,
        }
    }

    fn is_down(&self) -> bool {
        !self.changes.borrow().is_connected()
    }

    async fn next_reason(&mut self) -> Reason {
        while !self.forced {
            let is_down = self.is_down();
            tokio::select! {
                biased;
                Ok(()) = self.changes.changed() => return Reason::Changed,
                () = self.respawn.due(), if is_down => {
                    debug!("restarting the monitor of {}", self.client.endpoint());
                    self.client.retry_now();
                    self.respawn.restart();
                }
                () = self.interval.due(), if is_down || self.unfinished => {
                    return if is_down { Reason::MonitorDown } else { Reason::Unfinished };
                }
                // The channel closes only with the client, and this manager holds one.
                else => std::future::pending().await,
            }
        }
        Reason::Forced
    }
}

#[async_trait]
impl PollingManager for MonitorPolling {
    async fn wait(&mut self) -> Reason {
        let reason = self.next_reason().await;
        if reason == Reason::Changed {
            self.respawn.restart();
        }
        self.changes.mark_unchanged();
        self.interval.restart();
        (self.forced, self.unfinished) = (false, true);
        reason
    }

    fn is_polling_required(&self) -> bool {
        let changed = self.changes.has_changed().unwrap_or(true);
        self.forced || self.unfinished || changed || self.is_down()
    }

    fn force_polling(&mut self) {
        self.forced = true;
    }

    fn polling_completed(&mut self) {
        self.unfinished = false;
    }
}
