//! Rate limits that flows can share.

use crate::flow::MeterId;

/// A rate limit, applied by [`Action::Meter`](crate::flow::Action::Meter).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Meter {
    /// Its number.
    pub id: MeterId,
    /// What its rates and bursts count.
    pub unit: MeterUnit,
    /// Whether its bands' burst sizes are used.
    pub burst: bool,
    /// Whether the switch keeps statistics for it.
    pub stats: bool,
    /// Its thresholds.
    pub bands: Vec<MeterBand>,
}

/// What a meter counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MeterUnit {
    /// Kilobits.
    Kilobits,
    /// Packets.
    Packets,
}

/// A threshold of a meter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct MeterBand {
    /// Units per second.
    pub rate: u32,
    /// Units that may pass at once.
    pub burst: u32,
    /// By how much the drop precedence of the excess is raised, or `None` to drop it.
    pub remark: Option<u8>,
}

impl Meter {
    /// A meter that drops what exceeds `rate` units per second.
    pub fn new(id: MeterId, unit: MeterUnit, rate: u32) -> Self {
        let bands = vec![MeterBand { rate, burst: 0, remark: None }];
        Self { id, unit, burst: false, stats: false, bands }
    }

    /// Has the switch keep [statistics](super::MeterStats) for it.
    #[must_use]
    pub fn with_stats(self) -> Self {
        Self { stats: true, ..self }
    }

    /// Lets so many units pass at once. Zero leaves that to the switch.
    #[must_use]
    pub fn with_burst(mut self, burst: u32) -> Self {
        self.burst = burst != 0;
        self.bands.iter_mut().for_each(|band| band.burst = burst);
        self
    }
}
