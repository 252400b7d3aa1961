//! Checking a subscription's bindings. The broker gives no notice when a binding is deleted.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Mutex;
use std::time::Duration;

use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use super::declare::Declarer;
use super::link::Link;
use super::topology::{Exchange, Queue, Route};
use super::{Source, Target, lock};
use crate::{Error, RequestContext, Settings};

const SCAN_INTERVAL: Duration = Duration::from_secs(5);
const DEADLINE: Duration = Duration::from_secs(10);
/// No endpoint has this method, so the subscription itself answers with a refusal.
const PROBE: &str = "is_bound";

/// When each source's binding was last known to exist.
pub(super) struct LastSeen(Mutex<HashMap<Source, Instant>>);

impl LastSeen {
    pub(super) fn new(routes: &[Route]) -> Self {
        Self(Mutex::new(routes.iter().map(|it| (it.source.clone(), Instant::now())).collect()))
    }

    /// Any message proves its binding, so a busy topic costs the broker nothing.
    pub(super) fn note(&self, source: &Source) {
        if let Some(seen) = lock(&self.0).get_mut(source) {
            *seen = Instant::now();
        }
    }

    fn is_older_than(&self, source: &Source, limit: Duration) -> bool {
        lock(&self.0).get(source).is_some_and(|seen| seen.elapsed() >= limit)
    }
}

/// Checks each source that has been silent for a while, and returns once a binding is missing.
pub(super) async fn keep(
    link: &Link,
    settings: &Settings,
    routes: &[Route],
    last_seen: &LastSeen,
) -> Result<Infallible, Error> {
    let silence = settings.binding_check_interval;
    loop {
        sleep(SCAN_INTERVAL.min(silence)).await;
        // Closing a channel costs some brokers a search through all of theirs.
        let mut declarer = Declarer::new(&link.connection);
        for route in routes.iter().filter(|route| last_seen.is_older_than(&route.source, silence)) {
            check(link, &mut declarer, settings, route).await?;
            last_seen.note(&route.source);
        }
    }
}

async fn check(
    link: &Link,
    declarer: &mut Declarer<'_>,
    settings: &Settings,
    route: &Route,
) -> Result<(), Error> {
    let Route { source, exchange, key, queue } = route;
    // A probe of any other source would reach other listeners.
    let Source::Host { topic, host } = source else {
        return rebind(declarer, exchange, queue, key).await;
    };
    let target = Target::new(topic).host(host).exchange(&exchange.name);
    let (context, args) = (RequestContext::admin(), json!({}));
    let probe = link.call(settings, &context, &target, PROBE, &args, DEADLINE);
    match timeout(DEADLINE, probe).await {
        Ok(Err(Error::NoServer(_))) => Err(unbound(exchange, queue)),
        _ => Ok(()),
    }
}

/// Makes a binding again, since AMQP cannot ask whether a binding exists. This mends a deleted
/// binding unnoticed, and fails only if the exchange or the queue is missing.
pub(super) async fn rebind(
    declarer: &mut Declarer<'_>,
    exchange: &Exchange,
    queue: &Queue,
    key: &str,
) -> Result<(), Error> {
    // A timeout shows only that the broker is slow or blocked.
    let Ok(bound) = timeout(DEADLINE, declarer.try_bind(exchange, queue, key)).await else {
        return Ok(());
    };
    bound?.map_err(|_| unbound(exchange, queue))
}

fn unbound(exchange: &Exchange, queue: &Queue) -> Error {
    Error::Broker(format!("{} no longer feeds {}", exchange.name, queue.name))
}
