//! Every change takes effect: each probe has exactly the effects that the oracle gives it.

use std::collections::BTreeSet;

use super::{Invariant, Verdict, compare};
use crate::model::Model;
use crate::oracle::Policy;
use crate::site::Site;
use crate::traffic::effects;

/// Returns how many probes are allowed, and how many denied.
pub(crate) fn check(site: &Site, model: &Model) -> Verdict<(usize, usize)> {
    let policy = Policy::of(model);
    site.expect(Invariant::Policy, || {
        let survey = site.traffic.survey();
        let (mut found, mut wanted) = (BTreeSet::new(), BTreeSet::new());
        for (&probe, seen) in &survey {
            found.extend(seen.iter().map(|&effect| (probe, effect)));
            wanted.extend(effects(&policy, probe).into_iter().map(|effect| (probe, effect)));
        }
        compare("probes have the wrong effects", &found, &wanted)?;
        let denied = survey.values().filter(|seen| seen.is_empty()).count();
        Ok((survey.len() - denied, denied))
    })
}
