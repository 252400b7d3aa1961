//! When a port's status is news to the server.

use agent_rpc::resources::{Port, PortStatus};
use neutron_types::LocalVlan;

use super::Status;
use crate::host::port::{Path, Presence, is_active_on};

/// Whether a port does what the server expects of this host.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Health {
    Working(Placement),
    /// It is on its way to working.
    Pending,
    /// The server expects it to work, or to be shut, and it carries nothing.
    Broken,
    /// Its status is not this host's to report.
    NotOurs,
}

/// What an "up" stands for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Placement {
    pub(super) presence: Presence,
    /// A VIF on an ancillary bridge has none.
    pub(super) wiring: Option<(LocalVlan, Path)>,
}

/// The last report of a port. Nothing more was due at `revision` of Neutron's record.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Reported {
    #[default]
    Nothing,
    /// Nothing by this process, but the port was already wired as it should be.
    Adopted,
    Down {
        revision: Option<u64>,
    },
    Up {
        placement: Placement,
        revision: Option<u64>,
    },
}

impl Reported {
    /// The same, but worth repeating unless the server agrees.
    pub(super) fn doubted(mut self) -> Self {
        if let Self::Up { revision, .. } | Self::Down { revision } = &mut self {
            *revision = None;
        }
        self
    }

    /// What the port will have been reported as, and the report to send for that, if any.
    pub(super) fn next(
        self,
        health: Health,
        record: Option<&Port>,
        host: &str,
    ) -> (Self, Option<Status>) {
        let revision = record.map(|record| record.revision);
        match (health, record) {
            (Health::NotOurs, _) | (_, None) => (Self::Nothing, None),
            (Health::Pending, _) => (self, None),
            (Health::Broken, Some(record)) => {
                (Self::Down { revision }, self.is_down_news(record, host).then_some(Status::Down))
            }
            (Health::Working(placement), Some(record)) => {
                let status = self.is_up_news(placement, record).then_some(Status::Up);
                (Self::Up { placement, revision }, status)
            }
        }
    }

    /// Each report costs the server a good part of a second, so a port that the server has active,
    /// and that has not changed, is not reported again.
    fn is_up_news(self, placement: Placement, record: &Port) -> bool {
        let is_active = record.status == PortStatus::Active;
        let (before, revision) = match (self, placement.presence) {
            (Self::Nothing | Self::Down { .. }, _) => return true,
            (Self::Adopted, Presence::Leaving) => return false,
            (Self::Adopted, presence) => return !(is_active && presence == Presence::Bound),
            (Self::Up { placement, revision }, _) => (placement, revision),
        };
        match (before.presence, placement.presence) {
            _ if before.wiring != placement.wiring => true,
            // Nova would take a report from a migration's source for one from its target.
            (before, Presence::Leaving) => before == Presence::Arriving,
            (Presence::Leaving, Presence::Bound) => !is_active,
            (before, now) if before != now => true,
            (_, Presence::Arriving) => false,
            // The server resets a status by itself, for one when an L3 agent restarts.
            _ => !is_active && revision < Some(record.revision),
        }
    }

    fn is_down_news(self, record: &Port, host: &str) -> bool {
        match self {
            // The server may act on an earlier "up", or on the DHCP agent's report, after a "down".
            Self::Down { revision } => {
                is_active_on(record, host) && revision < Some(record.revision)
            }
            Self::Up { .. } => true,
            Self::Nothing | Self::Adopted => record.status != PortStatus::Down,
        }
    }
}
