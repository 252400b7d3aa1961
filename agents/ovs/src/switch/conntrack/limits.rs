//! Tells the agent's zone limits from the operator's, and plans the changes to them. Pure.
//!
//! The datapath keeps nothing with a limit but its number. So each of ours has a twin in a zone
//! that no flow uses, which lasts exactly as long. A limit that equals its twin is ours.

use std::collections::{BTreeMap, BTreeSet};

use agent_pipeline::conntrack::shares;
use net_support::Gather;
use neutron_types::LocalVlan;
use ovs_lib::control::{ZoneLimit, ZoneLimits};

const TWINS: u16 = 0xf000;
/// A tracker of up to so many connections could fill before anyone noticed it starting to.
const SMALL: u32 = 65_536;

/// Whether the kernel's tracker is empty enough to do without limits, which are costly there: for
/// a new connection, it looks up every other one that was recorded under the zone's limit.
pub(super) fn is_roomy(capacity: u32, total: u32, is_limited: bool) -> bool {
    capacity > SMALL && total < capacity / if is_limited { 8 } else { 4 }
}

/// A zone, and its twin.
pub(super) fn pair(zone: LocalVlan) -> [u16; 2] {
    [zone.get(), TWINS + zone.get()]
}

/// The zones that have a twin among these.
pub(super) fn twinned(limits: &ZoneLimits) -> impl Iterator<Item = LocalVlan> {
    limits.zones.keys().filter_map(|twin| LocalVlan::new(twin.checked_sub(TWINS)?))
}

/// What the tracker said at one time.
#[derive(Debug, Default)]
pub(super) struct Reading {
    /// How many connections it can hold, or 0 for any number.
    pub(super) capacity: u32,
    pub(super) total: u32,
    /// Whether it needs no limits for now.
    pub(super) is_roomy: bool,
    pub(super) limits: ZoneLimits,
    /// The zones that were given a limit of 0, which otherwise reads as having none.
    pub(super) zeroed: BTreeSet<u16>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Edits {
    pub(super) set: Vec<(u16, u32)>,
    pub(super) delete: Vec<u16>,
}

impl Reading {
    pub(super) fn zone(&self, zone: LocalVlan) -> ZoneLimit {
        self.limits.zones.get(&zone.get()).copied().unwrap_or_default()
    }

    /// Whether a zone reads as having no limit.
    pub(super) fn is_unlimited(&self, zone: LocalVlan) -> bool {
        self.zone(zone).limit == 0
    }

    fn twin(&self, zone: LocalVlan) -> Option<u32> {
        let twin = self.limits.zones.get(&pair(zone)[1])?;
        (twin.limit != self.limits.default).then_some(twin.limit)
    }

    fn is_ours(&self, zone: LocalVlan) -> bool {
        self.twin(zone) == Some(self.zone(zone).limit)
    }

    pub(super) fn has_ours(&self) -> bool {
        twinned(&self.limits).any(|zone| self.is_ours(zone))
    }

    /// A default limit is the operator's word on every zone.
    fn may_limit(&self, zone: LocalVlan) -> bool {
        let is_free = self.is_unlimited(zone) && !self.zeroed.contains(&zone.get());
        self.capacity > 0
            && !self.is_roomy
            && self.limits.default == 0
            && (is_free || self.is_ours(zone))
    }

    /// Gives the zones that are `in_use` their shares, and lifts our limits from all others.
    pub(super) fn share(&self, in_use: impl Iterator<Item = LocalVlan>) -> Edits {
        let ours = in_use.filter(|&zone| self.may_limit(zone));
        let held = ours.map(|zone| (zone, self.zone(zone).count)).gather();
        self.edits(&shares(self.capacity, self.total, &held))
    }

    /// Lifts our limits, except from a zone that is filling a large one. That zone would take the
    /// whole tracker while the agent restarts, and so large a limit harms no later user of it.
    pub(super) fn release(&self, crowded: &BTreeSet<LocalVlan>) -> Edits {
        let limits = crowded.iter().filter(|&&zone| self.is_ours(zone));
        let limits = limits.map(|&zone| (zone, self.zone(zone).limit));
        self.edits(&limits.filter(|&(_, limit)| limit >= self.capacity / 4).gather())
    }

    fn edits(&self, wanted: &BTreeMap<LocalVlan, u32>) -> Edits {
        let mut edits = Edits::default();
        for (&zone, &limit) in wanted {
            if self.zone(zone).limit != limit {
                edits.set.extend(pair(zone).map(|zone| (zone, limit)));
            }
        }
        let unwanted = twinned(&self.limits).filter(|zone| !wanted.contains_key(zone));
        for zone in unwanted.filter(|&zone| self.twin(zone).is_some()) {
            edits.delete.extend(&pair(zone)[usize::from(!self.is_ours(zone))..]);
        }
        edits
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn vlans(numbers: &[u16]) -> BTreeSet<LocalVlan> {
        numbers.iter().map(|&number| LocalVlan::new(number).unwrap()).collect()
    }

    /// Each zone is given with its limit and its twin's.
    fn reading(default: u32, zones: &[(u16, u32, u32)]) -> Reading {
        let mut reading = Reading { capacity: 3200, ..Reading::default() };
        reading.limits.default = default;
        for &(zone, limit, twin) in zones {
            reading.limits.zones.entry(zone).or_default().limit = limit;
            reading.limits.zones.entry(TWINS + zone).or_default().limit = twin;
        }
        reading
    }

    #[test]
    fn only_free_zones_and_our_own_are_touched() {
        let mut reading =
            reading(0, &[(1, 0, 0), (2, 9, 9), (3, 50, 9), (4, 0, 0), (5, 9, 9), (6, 50, 0)]);
        reading.zeroed.insert(4);
        let expected = Edits {
            set: [1, TWINS + 1, 2, TWINS + 2].map(|zone| (zone, 1550)).into(),
            delete: vec![TWINS + 3, 5, TWINS + 5],
        };
        assert_eq!(reading.share(vlans(&[1, 2, 3, 4, 6]).into_iter()), expected);
    }

    #[test]
    fn a_roomy_tracker_has_no_limits_of_ours() {
        let roomy = |total| [false, true].map(|is_limited| is_roomy(262_144, total, is_limited));
        assert_eq!([1000, 40_000, 65_536].map(roomy), [[true; 2], [true, false], [false; 2]]);
        assert!(!is_roomy(SMALL, 0, false));
        let reading = Reading { is_roomy: true, ..reading(0, &[(1, 0, 0), (2, 9, 9)]) };
        let edits = reading.share(vlans(&[1, 2]).into_iter());
        assert_eq!(edits, Edits { set: Vec::new(), delete: vec![2, TWINS + 2] });
    }

    #[test]
    fn a_default_limit_takes_the_place_of_ours() {
        let edits = reading(70, &[(1, 70, 70), (2, 9, 9)]).share(vlans(&[1, 2]).into_iter());
        assert_eq!(edits, Edits { set: Vec::new(), delete: vec![2, TWINS + 2] });
    }

    #[test]
    fn only_a_large_limit_that_is_being_filled_outlasts_the_agent() {
        let reading = reading(0, &[(1, 2000, 2000), (2, 9, 9), (3, 2000, 2000), (4, 50, 0)]);
        let delete = vec![2, TWINS + 2, 3, TWINS + 3];
        assert_eq!(reading.release(&vlans(&[1, 2, 4])), Edits { set: Vec::new(), delete });
    }
}
