//! "Down" reports whose calls failed, and which the server may still be working on.
//!
//! A server thread that loses the broker in the middle of such a report announces the port's removal
//! to l2population only when it has reconnected. By then other threads may have announced that the
//! port is up again, and every other host would drop its way to a live port. Each "up" announces the
//! port anew, so it is repeated until no such thread can be left.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use neutron_types::PortId;

/// Counted from when the server answers again. oslo.messaging waits up to 30 s between attempts to
/// reconnect, and less after a short outage.
const REPEAT_AFTER: [Duration; 3] =
    [Duration::from_secs(10), Duration::from_secs(20), Duration::from_secs(40)];

#[derive(Debug, Default)]
pub(super) struct Stragglers {
    /// The ports whose "down" has failed, until a later attempt succeeds.
    unanswered: BTreeSet<PortId>,
    repeats: BTreeSet<(Instant, PortId)>,
}

impl Stragglers {
    /// Notes the end of one attempt to report a port down.
    pub(super) fn down_ended(&mut self, port: PortId, has_failed: bool, now: Instant) {
        if has_failed {
            self.unanswered.insert(port);
        } else if self.unanswered.remove(&port) {
            self.repeats.extend(REPEAT_AFTER.map(|pause| (now + pause, port)));
        }
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.repeats.first().map(|&(due, _)| due)
    }

    /// The next port to report again, if it is up.
    pub(super) fn take_due(&mut self, now: Instant) -> Option<PortId> {
        self.next_deadline().filter(|due| *due <= now)?;
        self.repeats.pop_first().map(|(_, port)| port)
    }
}
