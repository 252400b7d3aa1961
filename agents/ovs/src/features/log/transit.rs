//! Finds the reports that a meter passed and that never came. The switch drops those that a stalled
//! agent has no room for, and counts them nowhere.

use std::collections::BTreeMap;

use super::Stream;

#[derive(Debug, Default)]
pub(super) struct Transit {
    /// What each stream's meter had passed at the last reading.
    passed: BTreeMap<Stream, u64>,
    /// That less what has come, which is negative for reports that are newer than the reading.
    owed: BTreeMap<Stream, i64>,
}

impl Transit {
    pub(super) fn arrive(&mut self, stream: Stream) {
        *self.owed.entry(stream).or_default() -= 1;
    }

    /// Takes in the meters' totals. Returns whether any report is outstanding. What was passed before
    /// a baseline was an earlier agent's.
    pub(super) fn read(&mut self, passed: BTreeMap<Stream, u64>, is_baseline: bool) -> bool {
        for (stream, &total) in passed.iter().filter(|_| !is_baseline) {
            let gain = total.checked_sub(self.passed.get(stream).copied().unwrap_or_default());
            match gain.and_then(|gain| i64::try_from(gain).ok()) {
                Some(gain) => *self.owed.entry(*stream).or_default() += gain,
                // The switch has restarted, and its old total is lost.
                None => drop(self.owed.remove(stream)),
            }
        }
        self.passed = passed;
        self.owed.values().any(|&owed| owed > 0)
    }

    /// Gives up on the outstanding reports. Call it well after the reading that found them.
    pub(super) fn take_lost(&mut self) -> Vec<(Stream, u64)> {
        let lost = self.owed.extract_if(.., |_, owed| *owed > 0);
        lost.map(|(stream, owed)| (stream, owed.unsigned_abs())).collect()
    }

    pub(super) fn retain(&mut self, is_kept: impl Fn(&Stream) -> bool) {
        self.passed.retain(|stream, _| is_kept(stream));
        self.owed.retain(|stream, _| is_kept(stream));
    }
}
