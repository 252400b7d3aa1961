//! Every change takes effect: of all the probes, exactly those that the oracle allows arrive.

use super::{Invariant, Verdict, compare};
use crate::model::Model;
use crate::oracle::Policy;
use crate::site::Site;

/// Returns how many passages are open, and how many closed.
pub(crate) fn check(site: &Site, model: &Model) -> Verdict<(usize, usize)> {
    let policy = Policy::of(model);
    site.expect(Invariant::Policy, || {
        let (tried, passed) = site.traffic.survey();
        let allowed = tried.iter().copied().filter(|&passage| policy.allows(passage)).collect();
        compare("the wrong probes arrive", &passed, &allowed)?;
        Ok((passed.len(), tried.len() - passed.len()))
    })
}
