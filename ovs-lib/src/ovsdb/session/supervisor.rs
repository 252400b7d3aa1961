//! Keeping a session going: which server to try next, when, and what to log.

use std::sync::Arc;
use std::time::Duration;

use net_support::Backoff;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout};
use tracing::{debug, warn};

use super::cluster::Progress;
use super::{Mirror, Request, Session, Shared};

const FIRST_BACKOFF: Duration = Duration::from_millis(50);
/// A connection that lasted this long was a good one, and the back-off starts over.
const STABLE: Duration = Duration::from_secs(1);
/// How often the log repeats that the servers are still away.
const REMINDER: Duration = Duration::from_secs(60);

/// Tries the servers in turn, and pauses after each round, until the task is aborted.
pub(in crate::ovsdb) async fn supervise<M: Mirror>(
    shared: Arc<Shared<M>>,
    mut requests: mpsc::Receiver<Request>,
) {
    let servers = &shared.target.servers;
    let backoff = Backoff::new(FIRST_BACKOFF, shared.options.max_backoff);
    let mut progress = Progress::default();
    let (mut rounds, mut warned) = (0u32, Instant::now());
    loop {
        let (mut is_news, mut was_connected) = (false, false);
        for (index, endpoint) in servers.iter().enumerate() {
            let started = Instant::now();
            let mut session = Session::new(&shared, endpoint, &mut progress);
            let Err(cause) = session.run(&mut requests).await;
            let was_monitoring = session.monitoring;
            drop(session);

            is_news |= shared.note_failure(index, cause.to_string());
            was_connected |= was_monitoring;
            if was_monitoring {
                warn!("lost OVSDB at {endpoint}: {cause}; reconnecting");
                rounds = if started.elapsed() >= STABLE { 0 } else { rounds };
            }
        }
        if !was_connected {
            let cause = shared.cause();
            if is_news || warned.elapsed() >= REMINDER {
                warn!("cannot reach OVSDB at {servers}: {cause}; retrying");
                warned = Instant::now();
            } else {
                debug!("still cannot reach OVSDB at {servers}: {cause}");
            }
        }
        rounds = rounds.saturating_add(1);
        let _ = timeout(backoff.delay(rounds), shared.retry.notified()).await;
    }
}
