//! The task that keeps a transport connected.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use super::link::{Link, Replies};
use super::topology::{Queue, QueueKind};
use super::{ConnectionState, Shared, dial, lock, quorum};
use crate::settings::Broker;
use crate::throttle::LogThrottle;
use crate::{Error, RabbitOptions};

/// For reaching one broker and logging in.
const DIAL_TIMEOUT: Duration = Duration::from_secs(10);
/// For the reply queue. A new quorum queue waits for a silent node, for 7 s at a time.
const OPEN_TIMEOUT: Duration = Duration::from_secs(20);
/// For deleting our queues and closing the connection.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);
/// A connection that ends sooner counts as a failed attempt, so that a broker which accepts
/// and drops us is not hammered.
const STABLE_AFTER: Duration = Duration::from_secs(5);

pub(super) async fn run(shared: Arc<Shared>) {
    shared.closing.run_until_cancelled(stay_connected(&shared)).await;
    let link = lock(&shared.link).take();
    if let Some(link) = link {
        if timeout(CLOSE_TIMEOUT, close_link(&shared, &link)).await.is_err() {
            warn!("the broker does not answer; leaving our queues to expire");
        }
        link.fail(Error::Closed);
    }
    shared.state.send_replace(ConnectionState::Closed);
}

async fn stay_connected(shared: &Shared) {
    let mut brokers: Vec<_> =
        shared.settings.url.brokers.iter().map(|broker| (broker, LogThrottle::default())).collect();
    // Spreads a cloud's agents over the cluster.
    fastrand::shuffle(&mut brokers);
    let mut brokers = VecDeque::from(brokers);
    let mut reply_queues = Vec::new();
    let (mut attempts, mut failed_rounds) = (0, 0);
    while let Some((broker, mut throttle)) = brokers.pop_front() {
        let mut next = None;
        match connect(shared, broker, &mut reply_queues).await {
            Ok((link, replies)) => {
                let since = Instant::now();
                next = use_link(shared, broker, link, replies).await;
                throttle = LogThrottle::default();
                if since.elapsed() >= STABLE_AFTER {
                    failed_rounds = 0;
                }
            }
            Err(error) => {
                let fault = format!("cannot connect to {broker}: {}", reason(&error));
                if throttle.admits(&fault) {
                    warn!("broker unavailable, will keep trying: {fault}");
                }
                *lock(&shared.fault) = fault;
            }
        }
        brokers.push_back((broker, throttle));
        let place = brokers.iter().position(|&(broker, _)| Some(broker) == next);
        brokers.rotate_left(place.unwrap_or_default());
        attempts = (attempts + 1) % brokers.len();
        if attempts == 0 {
            shared.round_failed.notify_waiters();
            sleep(pause(&shared.settings.rabbit, failed_rounds)).await;
            failed_rounds = failed_rounds.saturating_add(1);
        }
    }
}

/// The wait after a round over all brokers, shortened at random by up to a half.
fn pause(options: &RabbitOptions, failed_rounds: u32) -> Duration {
    let growth = options.rabbit_retry_backoff.saturating_mul(failed_rounds);
    let seconds = options.rabbit_retry_interval.saturating_add(growth);
    let seconds = seconds.min(options.rabbit_interval_max).max(1);
    Duration::from_secs(seconds.into()).mul_f64(1.0 - fastrand::f64() / 2.0)
}

fn reason(error: &Error) -> String {
    match error {
        Error::Broker(reason) => reason.clone(),
        other => other.to_string(),
    }
}

async fn within<T>(
    limit: Duration,
    step: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let silence = |_| Err(Error::Broker(format!("no answer within {limit:?}")));
    timeout(limit, step).await.unwrap_or_else(silence)
}

async fn connect(
    shared: &Shared,
    broker: &Broker,
    reply_queues: &mut Vec<String>,
) -> Result<(Arc<Link>, Replies), Error> {
    let connection = within(DIAL_TIMEOUT, dial::dial(&shared.settings, broker)).await?;
    let queue = Queue::reply(&shared.settings.rabbit);
    let (link, replies) =
        within(OPEN_TIMEOUT, Link::open(&shared.settings, connection, &queue)).await?;
    if queue.kind == QueueKind::Random {
        // The last connection's queue stays for now: a server that finds a reply queue gone
        // spends a worker on retrying for a minute.
        let older: Vec<_> = reply_queues.drain(..reply_queues.len().saturating_sub(1)).collect();
        lock(&shared.random_queues).insert(queue.name.clone());
        reply_queues.push(queue.name);
        // A queue that is not deleted expires by itself.
        let _ = timeout(CLOSE_TIMEOUT, shared.delete_queues(&link.connection, older)).await;
    }
    Ok((Arc::new(link), replies))
}

/// Offers a link to callers until it fails. Returns the broker to try next, if one is known to work.
async fn use_link<'a>(
    shared: &'a Shared,
    broker: &Broker,
    link: Arc<Link>,
    mut replies: Replies,
) -> Option<&'a Broker> {
    let (mut better, mut next) = (pin!(quorum::better_broker(shared, &link)), None);
    let mut events = pin!(link.connection.events_listener());
    info!("connected to the broker at {broker}");
    *lock(&shared.link) = Some(link.clone());
    shared.state.send_replace(ConnectionState::Connected);
    let cause = loop {
        tokio::select! {
            reply = replies.consumer.next() => match reply {
                Some(Ok(reply)) => link.deliver_reply(reply.data, shared.settings.max_reply_size),
                Some(Err(error)) => break error.to_string(),
                None => break "it closed the connection or deleted the reply queue".into(),
            },
            better = &mut better => {
                next = Some(better);
                break format!("it is cut off from its cluster, and {better} is not");
            }
            Some(event) = events.next() => match event {
                lapin::Event::ConnectionBlocked(why) => {
                    warn!("the broker at {broker} takes no messages for now: {why}");
                    *lock(&shared.fault) = format!("{broker} is blocked: {why}");
                    shared.state.send_replace(ConnectionState::Blocked);
                }
                lapin::Event::ConnectionUnblocked => {
                    info!("the broker at {broker} takes messages again");
                    shared.state.send_replace(ConnectionState::Connected);
                }
                lapin::Event::Error(error) if !link.is_up() => break error.to_string(),
                _ => {}
            },
        }
    };
    warn!("lost the broker at {broker}, reconnecting: {cause}");
    *lock(&shared.link) = None;
    *lock(&shared.fault) = format!("lost {broker}: {cause}");
    shared.state.send_replace(ConnectionState::Connecting);
    link.fail(Error::Broker(cause));
    next
}

async fn close_link(shared: &Shared, link: &Link) {
    // A subscription that is being set up could otherwise declare a queue after this.
    shared.subscriptions.closed().await;
    let queues: Vec<_> = lock(&shared.random_queues).iter().cloned().collect();
    shared.delete_queues(&link.connection, queues).await;
    // The socket is shut down next, whatever the broker says.
    let _ = link.connection.close(lapin::protocol::constants::REPLY_SUCCESS, "OK".into()).await;
}
