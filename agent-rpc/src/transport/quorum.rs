//! Noticing that the node in use is cut off from its cluster.
//!
//! Such a node goes on answering heartbeats, but delivers nothing, and may stay deaf after the
//! partition has healed. The node cannot change the cluster's records, which takes a majority.
//! A node that has gone on as a cluster of its own can change records, but no server reads its queues.

use std::time::Duration;

use futures_util::future::select_ok;
use lapin::protocol::constants::REPLY_SUCCESS;
use net_support::Backoff;
use tokio::time::{sleep, timeout};

use super::declare::{Declarer, short};
use super::link::Link;
use super::{ConnectionState, Shared, dial};
use crate::Error;
use crate::settings::Broker;

const INTERVAL: Duration = Duration::from_secs(20);
/// A sound node answers in milliseconds, or in seconds while its cluster elects a leader.
const PROBE_TIMEOUT: Duration = Duration::from_secs(6);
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
    let mut own = Declarer::new(&link.connection);
    // A broker that has blocked us reads nothing from us. One that is crowded has no need of trials.
    let mut is_stuck = async || {
        !link.is_crowded()
            && !matches!(timeout(PROBE_TIMEOUT, probe(&mut own, link)).await, Ok(Ok(())))
            && *shared.state.borrow() != ConnectionState::Blocked
            && !link.is_crowded()
    };
    loop {
        sleep(INTERVAL.mul_f64(1.0 - fastrand::f64() / 4.0)).await;
        let mut rounds = 0;
        while is_stuck().await {
            // The address in use is tried too, as it may be a load balancer's.
            let trials = shared.settings.url.brokers.iter().map(|broker| {
                Box::pin(async move {
                    let (connection, _socket) = dial::dial(&shared.settings, broker).await?;
                    let outcome = probe(&mut Declarer::new(&connection), link).await;
                    let _ = connection.close(REPLY_SUCCESS, "OK".into()).await;
                    outcome.map(|()| broker)
                })
            });
            if let Ok(Ok((broker, _))) = timeout(PROBE_TIMEOUT, select_ok(trials)).await
                && is_stuck().await
            {
                return broker;
            }
            rounds += 1;
            sleep(PROBE_TIMEOUT + RETRY.delay(rounds)).await;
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
    // The binding carries nothing, and goes when the queue does. A refusal is an answer too.
    let channel = declarer.channel().await?;
    let _ = channel.queue_bind(queue.clone(), EXCHANGE.into(), queue, options, arguments).await;
    Ok(())
}
