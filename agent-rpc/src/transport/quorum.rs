//! Noticing that the node in use is cut off from its cluster.
//!
//! Such a node goes on answering heartbeats, but delivers nothing, and may stay deaf after the
//! partition has healed. The node cannot change the cluster's records, which takes a majority.
//! A node that has gone on as a cluster of its own can change records, but no server reads its queues.

use std::pin::pin;
use std::time::Duration;

use futures_util::future::select_ok;
use futures_util::{Stream, StreamExt, stream};
use lapin::protocol::constants::REPLY_SUCCESS;
use net_support::Backoff;
use tokio::time::{Instant, sleep, timeout};

use super::declare::{Declarer, short};
use super::link::Link;
use super::{ConnectionState, Shared, dial};
use crate::Error;
use crate::settings::Broker;

const INTERVAL: Duration = Duration::from_secs(20);
/// A sound node answers in milliseconds, or in seconds while its cluster elects a leader.
const PROBE_TIMEOUT: Duration = Duration::from_secs(6);
/// A node that was slow last time is given this many times as long, up to a limit. Otherwise all the
/// hosts of an overloaded broker would burden it further with trial connections.
const SLOWDOWN: u32 = 8;
const LONGEST_PROBE: Duration = Duration::from_secs(24);
const RETRY: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(120));
/// A quorum queue whose leader is slow reports no consumers, so one such count proves nothing.
const COUNTS: usize = 4;
const COUNT_INTERVAL: Duration = Duration::from_millis(500);
/// Every broker has this exchange, and oslo.messaging sends nothing there.
const EXCHANGE: &str = "amq.direct";

/// Waits until the link's node is stuck while another broker works, and returns that broker.
///
/// In a cluster that is slow or has no majority, every node is stuck. Moving would gain nothing then,
/// and would have a whole cloud's agents pull their state at once.
pub(super) async fn better_broker<'a>(shared: &'a Shared, link: &Link) -> &'a Broker {
    let probes = stream::unfold(Declarer::new(&link.connection), async |mut declarer| {
        Some((probe(&mut declarer, link).await.is_ok(), declarer))
    });
    // A broker that has blocked us reads nothing from us. One that is crowded has no need of trials.
    let is_excused = || link.is_crowded() || *shared.state.borrow() == ConnectionState::Blocked;
    // The address in use is tried too, as it may be a load balancer's.
    let try_all = || {
        let trials = shared.settings.url.brokers.iter().map(|broker| {
            Box::pin(async move {
                let (connection, _socket) = dial::dial(&shared.settings, broker).await?;
                let outcome = probe(&mut Declarer::new(&connection), link).await;
                let _ = connection.close(REPLY_SUCCESS, "OK".into()).await;
                outcome.map(|()| broker)
            })
        });
        let first = select_ok(trials);
        async { Some(first.await.ok()?.0) }
    };
    watch(probes, is_excused, try_all).await
}

/// Returns what a trial found, once the node in use has failed a probe both before and after it.
///
/// A probe that times out stays open. A node that is only slow answers it before any later trial.
async fn watch<T, F: Future<Output = Option<T>>>(
    probes: impl Stream<Item = bool>,
    is_excused: impl Fn() -> bool,
    trial: impl Fn() -> F,
) -> T {
    let (mut probes, mut patience) = (pin!(probes), PROBE_TIMEOUT);
    loop {
        sleep(INTERVAL.mul_f64(1.0 - fastrand::f64() / 4.0)).await;
        let (asked, mut found, mut rounds) = (Instant::now(), None, 0);
        while !is_excused() {
            let limit = if rounds == 0 { patience } else { PROBE_TIMEOUT };
            if timeout(limit, probes.next()).await == Ok(Some(true)) {
                patience = (SLOWDOWN * asked.elapsed()).clamp(PROBE_TIMEOUT, LONGEST_PROBE);
                break;
            }
            match found {
                _ if is_excused() => break,
                Some(found) => return found,
                None => found = timeout(PROBE_TIMEOUT, trial()).await.ok().flatten(),
            }
            rounds += 1;
            if found.is_none() {
                sleep(PROBE_TIMEOUT + RETRY.delay(rounds)).await;
            }
        }
    }
}

/// Checks that a connection's node takes changes, and has a server for the link's unanswered call.
async fn probe(declarer: &mut Declarer<'_>, link: &Link) -> Result<(), Error> {
    change_records(declarer, link).await?;
    let Some(topic) = link.unanswered() else { return declarer.channel().await.map(drop) };
    for _ in 0..COUNTS {
        if declarer.consumers(&topic).await? > 0 {
            return Ok(());
        }
        sleep(COUNT_INTERVAL).await;
    }
    Err(Error::NoServer(topic))
}

/// Has the broker do what waits behind every other change of its records, and has no effect.
pub(super) async fn change_records(declarer: &mut Declarer<'_>, link: &Link) -> Result<(), Error> {
    let (queue, (options, arguments)) = (short(link.reply_queue())?, Default::default());
    let (asked, channel) = (Instant::now(), declarer.channel().await?);
    // The binding carries nothing, and goes when the queue does. A prompt refusal is an answer too,
    // but a late one is from a node that has given up on its cluster.
    match channel.queue_bind(queue.clone(), EXCHANGE.into(), queue, options, arguments).await {
        Err(refusal) if asked.elapsed() > PROBE_TIMEOUT => Err(Error::broker(refusal)),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// Watches for an hour a node that answers its nth probe after `delay(n)` seconds, while a trial
    /// takes `trial` seconds. Returns when it moved, if it did, and how many trials it made.
    async fn watch_node(delay: fn(u64) -> u64, trial: u64) -> (Option<Duration>, u32) {
        fastrand::seed(1);
        let (start, trials) = (Instant::now(), Cell::new(0));
        let probes = stream::iter(0..).then(async |nth| {
            sleep(Duration::from_secs(delay(nth))).await;
            true
        });
        let try_all = || async {
            trials.set(trials.get() + 1);
            sleep(Duration::from_secs(trial)).await;
            Some(start.elapsed())
        };
        let moved = timeout(Duration::from_secs(3600), watch(probes, || false, try_all)).await;
        (moved.ok().map(|_| start.elapsed()), trials.get())
    }

    const NEVER: u64 = 100_000;

    #[tokio::test(start_paused = true)]
    async fn a_stuck_node_is_left_within_a_minute_but_only_for_one_that_works() {
        let (moved, trials) = watch_node(|_| NEVER, 1).await;
        assert!(moved.is_some_and(|time| time.as_secs() < 35) && trials == 1, "{moved:?}");
        let (moved, _) = watch_node(|nth| if nth == 0 { 5 } else { NEVER }, 1).await;
        assert!(moved.is_some_and(|time| time.as_secs() < 25 + 60), "{moved:?}");
        assert_eq!(watch_node(|_| NEVER, NEVER).await.0, None);
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_node_is_not_left_and_is_spared_trials() {
        assert_eq!(watch_node(|_| 0, 0).await, (None, 0));
        assert_eq!(watch_node(|nth| [2, 9, 20, 4][nth as usize % 4], 5).await, (None, 0));
        // A trial that gets through after one slow answer proves nothing against the node.
        assert_eq!(watch_node(|_| 9, 4).await, (None, 1));
    }
}
