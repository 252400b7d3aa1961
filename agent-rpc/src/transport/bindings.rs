//! Keeping a subscription's bindings, whose loss the broker tells no one of.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Mutex;
use std::time::Duration;

use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use super::declare::Declarer;
use super::link::Link;
use super::topology::Route;
use super::{Source, Target, lock};
use crate::{Error, Settings};

const LOOK_EVERY: Duration = Duration::from_secs(5);
const DEADLINE: Duration = Duration::from_secs(10);
/// No endpoint has it, so the subscription itself answers.
const PROBE: &str = "is_bound";

/// When each source's binding was last known to exist.
pub(super) struct Proofs(Mutex<HashMap<Source, Instant>>);

impl Proofs {
    pub(super) fn new(routes: &[Route]) -> Self {
        Self(Mutex::new(routes.iter().map(|it| (it.source.clone(), Instant::now())).collect()))
    }

    /// Any message proves its binding, so a busy topic costs the broker nothing.
    pub(super) fn note(&self, source: &Source) {
        if let Some(proven) = lock(&self.0).get_mut(source) {
            *proven = Instant::now();
        }
    }

    fn is_older_than(&self, source: &Source, limit: Duration) -> bool {
        lock(&self.0).get(source).is_some_and(|proven| proven.elapsed() >= limit)
    }
}

/// Checks each source that has been silent for a while, until it finds that one has had a gap.
pub(super) async fn keep(
    link: &Link,
    settings: &Settings,
    routes: &[Route],
    proofs: &Proofs,
) -> Result<Infallible, Error> {
    let silence = settings.binding_check_interval;
    loop {
        sleep(LOOK_EVERY.min(silence)).await;
        for route in routes.iter().filter(|route| proofs.is_older_than(&route.source, silence)) {
            // A broker that is slow or blocked has lost nothing by that.
            timeout(DEADLINE, check(link, settings, route)).await.unwrap_or(Ok(()))?;
            proofs.note(&route.source);
        }
    }
}

async fn check(link: &Link, settings: &Settings, route: &Route) -> Result<(), Error> {
    let Route { source, exchange, key, queue } = route;
    let is_lost = match source {
        Source::Host { topic, host } => {
            let target = Target::new(topic).host(host);
            let reply = link.call(settings, &target, PROBE, &json!({}), DEADLINE).await;
            matches!(reply, Err(Error::NoServer(_)))
        }
        // A probe would reach other listeners, and AMQP cannot ask about a binding. Making it again
        // mends it, but tells only whether the exchange is missing still.
        Source::Fanout(_) | Source::Shared(_) => {
            Declarer::new(&link.connection).try_bind(exchange, queue, key).await?.is_err()
        }
    };
    match is_lost {
        true => Err(Error::Broker(format!("{} no longer feeds {}", exchange.name, queue.name))),
        false => Ok(()),
    }
}
