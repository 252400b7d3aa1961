//! The lookups that are under way, and each port's share of them.

use std::collections::BTreeMap;
use std::task::{Context, Poll};
use std::time::Instant;

use futures_util::future::LocalBoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use neutron_types::PortId;

use super::question::Question;
use super::settings::Settings;
use super::upstream::Resolvers;
use crate::features::responder::frame::Envelope;

/// The sockets of all lookups together. It leaves half of the usual limit of open files.
const MOST_SOCKETS: usize = 512;
const MOST_PER_PORT: usize = 64;

/// Where an answer is to go.
#[derive(Debug, Clone, Copy)]
pub(super) struct Asker {
    pub(super) port: PortId,
    /// The addresses of the query.
    pub(super) envelope: Envelope,
    /// When its TCP connection was opened, which tells that from a later one between the same ends.
    pub(super) connection: Option<Instant>,
}

#[derive(Debug)]
pub(super) struct Lookup {
    pub(super) asker: Asker,
    pub(super) question: Question,
    /// What the resolvers are asked.
    pub(super) query: Vec<u8>,
}

type Ended = (Lookup, Option<(Vec<u8>, usize)>);

#[derive(Debug)]
pub(super) struct Lookups {
    resolvers: Resolvers,
    running: FuturesUnordered<LocalBoxFuture<'static, Ended>>,
    by_port: BTreeMap<PortId, usize>,
}

impl Lookups {
    pub(super) fn new(settings: &Settings) -> Self {
        let (addresses, timeout) = (settings.resolvers.clone(), settings.timeout);
        Self {
            resolvers: Resolvers { addresses, timeout, preferred: 0 },
            running: FuturesUnordered::new(),
            by_port: BTreeMap::new(),
        }
    }

    pub(super) fn has_room_for(&self, port: PortId) -> bool {
        let own = self.by_port.get(&port).copied().unwrap_or(0);
        // One lookup may come to ask every resolver at once.
        let capacity = MOST_SOCKETS / self.resolvers.addresses.len().max(1);
        own < MOST_PER_PORT && is_within_share(own, self.running.len(), capacity)
    }

    pub(super) fn start(&mut self, lookup: Lookup) {
        *self.by_port.entry(lookup.asker.port).or_default() += 1;
        let resolvers = self.resolvers.clone();
        let run = async move {
            let answer = resolvers.ask(&lookup.question, &lookup.query).await;
            (lookup, answer)
        };
        self.running.push(run.boxed_local());
    }

    /// A lookup that has ended, with its answer unless every resolver failed.
    pub(super) fn next(&mut self, context: &mut Context<'_>) -> Option<(Lookup, Option<Vec<u8>>)> {
        let Poll::Ready(ended) = self.running.poll_next_unpin(context) else { return None };
        let (lookup, answer) = ended?;
        match self.by_port.get_mut(&lookup.asker.port) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(self.by_port.remove(&lookup.asker.port)),
        }
        let answer = answer.map(|(answer, place)| {
            self.resolvers.preferred = place;
            answer
        });
        Some((lookup, answer))
    }
}

/// Whether a port that holds `own` of the `used` places may take another.
///
/// It may hold no more than remain free. So however greedy some ports are, they leave room for
/// a modest one.
pub(super) fn is_within_share(own: usize, used: usize, capacity: usize) -> bool {
    own < capacity.saturating_sub(used)
}
