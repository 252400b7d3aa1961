//! What both drivers need in order to report their verdicts. A report never changes a verdict.

use std::fmt;

use super::Direction;
pub use super::drops::Reason;
pub use super::openflow::log::{port_flows, read_report};

/// What a port's filter did with a packet.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Event {
    /// A rule let it open a connection or, if it has no connection, let it pass.
    Accept,
    /// It was dropped.
    Drop,
}

impl Event {
    /// Both events.
    pub const BOTH: [Self; 2] = [Self::Accept, Self::Drop];

    /// Its name in Neutron's API.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Accept => "ACCEPT",
            Self::Drop => "DROP",
        }
    }
}

impl fmt::Display for Event {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(self.name())
    }
}

/// The events that are reported for a port.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Events([bool; 2]);

impl Events {
    /// Whether this event is among them.
    pub fn contains(self, event: Event) -> bool {
        self.0[event as usize]
    }

    /// Whether there are none.
    pub fn is_empty(self) -> bool {
        self == Self::default()
    }

    /// Each of them.
    pub fn iter(self) -> impl Iterator<Item = Event> {
        Event::BOTH.into_iter().filter(move |&event| self.contains(event))
    }
}

impl FromIterator<Event> for Events {
    fn from_iter<I: IntoIterator<Item = Event>>(events: I) -> Self {
        let mut all = Self::default();
        events.into_iter().for_each(|event| all.0[event as usize] = true);
        all
    }
}

/// How many packets the datapath reports for one event of one port.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RateLimit {
    /// Packets a second.
    pub rate: u32,
    /// Packets at once.
    pub burst: u32,
}

/// Where a reported packet was judged, and with what outcome.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Report {
    /// The outcome.
    pub event: Event,
    /// The side of the port's filter.
    pub direction: Direction,
    /// The reason, if it is a drop.
    pub reason: Option<Reason>,
}
