//! A guest hears no unicast that is meant for another. This is judged all the time.
//!
//! A switch floods a frame for an address that it has yet to learn. Every guest broadcasts in each
//! sweep, so once the cloud has settled that can happen only after a port or a switch is disturbed.
//! Even then [`super::isolation`] holds the copy to its network and to the hearer's rules.

use std::collections::BTreeSet;
use std::fmt;

use super::{Invariant, Verdict, Violation};
use crate::clock::Moment;
use crate::model::GuestId;

/// A frame that reached a guest other than its addressee, who is enabled.
pub(crate) struct Stray {
    pub(crate) what: String,
    /// Its sender, if that is a guest, and its addressee.
    pub(crate) ends: Vec<GuestId>,
    /// Whether it went from one guest's own address to another's.
    pub(crate) is_direct: bool,
    pub(crate) sent: Moment,
    pub(crate) hearer: GuestId,
}

#[derive(Default)]
pub(crate) struct Privacy {
    /// When the cloud settled, unless a switch may have forgotten addresses since.
    settled: Option<Moment>,
    /// The guests that have been disturbed since, if there has been any change.
    disturbed: Option<BTreeSet<GuestId>>,
    violation: Option<Violation>,
    excused: u64,
}

impl Privacy {
    pub(crate) fn change(&mut self, disturbed: &[GuestId]) {
        self.disturbed.get_or_insert_default().extend(disturbed);
    }

    /// A switch or the fabric may have forgotten where addresses are.
    pub(crate) fn forget(&mut self) {
        self.settled = None;
    }

    pub(crate) fn settle(&mut self, now: Moment) {
        (self.settled, self.disturbed) = (Some(now), None);
    }

    pub(crate) fn judge(&mut self, Stray { what, ends, is_direct, sent, hearer }: Stray) {
        let is_spared = |it: &BTreeSet<_>| is_direct && !ends.iter().any(|end| it.contains(end));
        if self.settled.is_some_and(|settled| settled < sent)
            && self.disturbed.as_ref().is_none_or(is_spared)
        {
            let evidence = format!("{what}, sent at {sent}, reached {hearer:?}");
            self.violation.get_or_insert(Invariant::Privacy.broken(evidence));
        } else {
            self.excused += 1;
        }
    }

    pub(crate) fn verdict(&mut self) -> Verdict {
        self.violation.take().map_or(Ok(()), Err)
    }
}

impl fmt::Display for Privacy {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "strays: {} copies flooded while addresses were being learned", self.excused)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_tolerated(is_direct: bool, sent: u64, meanwhile: impl FnOnce(&mut Privacy)) -> bool {
        let mut privacy = Privacy::default();
        privacy.settle(Moment(10));
        meanwhile(&mut privacy);
        let (ends, hearer) = (vec![GuestId(1), GuestId(2)], GuestId(3));
        privacy.judge(Stray { what: String::new(), ends, is_direct, sent: Moment(sent), hearer });
        privacy.verdict().is_ok()
    }

    #[test]
    fn a_copy_is_excused_only_while_its_addresses_may_be_unknown() {
        assert!(!is_tolerated(true, 11, |_| {}) && is_tolerated(true, 9, |_| {}));
        assert!(is_tolerated(true, 11, Privacy::forget));
        let after = |guest| is_tolerated(true, 11, |it| it.change(&[GuestId(guest)]));
        assert_eq!([1, 2, 3].map(after), [true, true, false]);
        assert!(!is_tolerated(false, 11, |_| {}) && is_tolerated(false, 11, |it| it.change(&[])));
    }
}
