//! The ports that are served but not yet reported ready.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use net_support::Backoff;
use neutron_types::PortId;

use crate::neutron::PortRecord;

const FIRST_RETRY: Duration = Duration::from_secs(1);
/// Every back-off stops growing here, unless it starts higher.
pub(super) const LONGEST_RETRY: Duration = Duration::from_secs(60);

/// The priority class of a ready report. Each lane has calls of its own, so that a slow call in one
/// lane never holds up another lane.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Lane {
    /// An event named the port, so somebody is probably waiting for it now.
    New,
    /// An event named an instance's port that has no host yet. The server may spend 4.5 s on each.
    NewUnbound,
    /// A fetch found the port, and it is not ACTIVE.
    Waiting,
    /// A fetch found an instance's port with no host.
    Unbound,
    /// An ACTIVE port. It needs a report only if its address changed with no event, and only before
    /// it is next bound, so these reports are sent slowly.
    Active,
}

struct Limits {
    batch: usize,
    calls: usize,
    pause: Duration,
}

impl Lane {
    const ALL: [Self; 5] =
        [Self::New, Self::NewUnbound, Self::Waiting, Self::Unbound, Self::Active];

    /// The lane for a port, or `None` for Neutron's own ports, which never wait for DHCP.
    pub(super) fn of(record: &PortRecord, announced: bool) -> Option<Self> {
        let owner = record.port.device_owner.as_str();
        let never_blocked = matches!(
            owner.strip_prefix("network:"),
            Some("dhcp" | "floatingip" | "router_interface" | "router_gateway")
        );
        let unbound = owner.starts_with("compute:") && record.port.host.is_empty();
        let lane = match (announced, unbound) {
            (true, false) => Self::New,
            (true, true) => Self::NewUnbound,
            (false, true) => Self::Unbound,
            (false, false) if record.active => Self::Active,
            (false, false) => Self::Waiting,
        };
        (!never_blocked).then_some(lane)
    }

    const fn limits(self) -> Limits {
        let (batch, calls, pause) = match self {
            Self::New => (64, 4, 0),
            Self::Waiting => (64, 2, 0),
            Self::NewUnbound | Self::Unbound => (8, 4, 0),
            Self::Active => (32, 1, 2),
        };
        Limits { batch, calls, pause: Duration::from_secs(pause) }
    }
}

/// The ports of one call.
#[derive(Debug)]
pub(crate) struct Batch {
    lane: Lane,
    tickets: Vec<u64>,
    pub(crate) ports: Vec<PortId>,
}

struct Queue {
    /// By ticket, so oldest first.
    ports: BTreeMap<u64, PortId>,
    calls: usize,
    /// Each failure halves the batch, in case it was too big for the server's deadline.
    halvings: u32,
    retry: Backoff,
    paused_until: Option<Instant>,
}

impl Default for Queue {
    fn default() -> Self {
        let retry = Backoff::new(FIRST_RETRY, LONGEST_RETRY);
        Self { ports: BTreeMap::new(), calls: 0, halvings: 0, retry, paused_until: None }
    }
}

/// Holds each port at most once.
#[derive(Default)]
pub(super) struct ReadyQueue {
    queues: [Queue; Lane::ALL.len()],
    /// Every port that is queued or in a call.
    pending: HashMap<PortId, (Lane, u64)>,
    tickets: u64,
}

impl ReadyQueue {
    pub(super) fn len(&self) -> usize {
        self.pending.len()
    }

    pub(super) fn contains(&self, port: PortId) -> bool {
        self.pending.contains_key(&port)
    }

    pub(super) fn push(&mut self, port: PortId, lane: Lane, now: Instant) {
        let lane = self.forget(port).map_or(lane, |earlier| earlier.min(lane));
        self.tickets += 1;
        self.pending.insert(port, (lane, self.tickets));
        let queue = &mut self.queues[lane as usize];
        if queue.ports.is_empty() {
            queue.paused_until = Some(now + lane.limits().pause);
        }
        queue.ports.insert(self.tickets, port);
    }

    /// Withdraws a port's report, because what was served is no longer what the port has.
    pub(super) fn forget(&mut self, port: PortId) -> Option<Lane> {
        let (lane, ticket) = self.pending.remove(&port)?;
        self.queues[lane as usize].ports.remove(&ticket);
        Some(lane)
    }

    pub(super) fn next_batch(&mut self, now: Instant) -> Option<Batch> {
        let lane = Lane::ALL.into_iter().find(|&lane| self.due(lane, now) == Some(now))?;
        let queue = &mut self.queues[lane as usize];
        let size = (lane.limits().batch >> queue.halvings).max(1);
        let (tickets, ports) = std::iter::from_fn(|| queue.ports.pop_first()).take(size).unzip();
        queue.calls += 1;
        Some(Batch { lane, tickets, ports })
    }

    pub(super) fn wakes_at(&self, now: Instant) -> Option<Instant> {
        Lane::ALL.into_iter().filter_map(|lane| self.due(lane, now)).min()
    }

    pub(super) fn delivered(&mut self, batch: Batch, now: Instant) {
        let queue = &mut self.queues[batch.lane as usize];
        queue.halvings = queue.halvings.saturating_sub(1);
        queue.retry.reset();
        self.close(batch, now);
    }

    /// Queues the batch's ports again, last, and returns how long the lane will wait.
    pub(super) fn failed(&mut self, batch: Batch, now: Instant) -> Duration {
        let lane = batch.lane;
        for port in self.close(batch, now) {
            self.push(port, lane, now);
        }
        let queue = &mut self.queues[lane as usize];
        queue.halvings = (queue.halvings + 1).min(lane.limits().batch.ilog2());
        let wait = queue.retry.failed(now);
        if lane <= Lane::NewUnbound {
            queue.retry.hasten();
            return wait.min(FIRST_RETRY);
        }
        wait
    }

    /// Ends a call. Returns its ports that were not withdrawn or queued anew meanwhile.
    fn close(&mut self, batch: Batch, now: Instant) -> Vec<PortId> {
        let Batch { lane, tickets, mut ports } = batch;
        let queue = &mut self.queues[lane as usize];
        queue.calls -= 1;
        queue.paused_until = Some(now + lane.limits().pause);
        let mut tickets = tickets.into_iter();
        ports.retain(|port| {
            let current = self.pending.get(port).map(|&(_, ticket)| ticket) == tickets.next();
            current && self.pending.remove(port).is_some()
        });
        ports
    }

    /// When the lane can make a call, if it has ports and a call to spare.
    fn due(&self, lane: Lane, now: Instant) -> Option<Instant> {
        let queue = &self.queues[lane as usize];
        if queue.ports.is_empty() || queue.calls >= lane.limits().calls {
            return None;
        }
        [Some(now), queue.paused_until, queue.retry.pending(now)].into_iter().max().flatten()
    }
}
