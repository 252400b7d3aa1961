//! Every change takes effect: each probe has exactly the effects that the oracle gives it.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::{Invariant, Verdict, compare};
use crate::model::{HOSTS, Model};
use crate::oracle::Policy;
use crate::site::Site;
use crate::traffic::effects;

/// About how long a guest takes to ask again for a gateway that has fallen silent.
const GATEWAY_TIMEOUT: Duration = Duration::from_secs(45);

/// Returns how many probes are allowed, and how many denied.
pub(crate) fn check(site: &Site, model: &Model) -> Verdict<(usize, usize)> {
    let policy = Policy::of(model);
    let mut silent_since = Some(Instant::now());
    let mut check = || {
        if silent_since.take_if(|since| since.elapsed() > GATEWAY_TIMEOUT).is_some() {
            site.announce_master();
        }
        site.forget_stale_translations(model);
        let survey = site.traffic.survey();
        let (mut found, mut wanted) = (BTreeSet::new(), BTreeSet::new());
        for (&probe, seen) in &survey {
            found.extend(seen.iter().map(|&effect| (probe, effect)));
            wanted.extend(effects(&policy, probe).into_iter().map(|effect| (probe, effect)));
        }
        compare("probes have the wrong effects", &found, &wanted)?;
        let denied = survey.values().filter(|seen| seen.is_empty()).count();
        Ok((survey.len() - denied, denied))
    };
    site.expect(Invariant::Policy, &mut check).map_err(|mut violation| {
        // If the tables are right and only a cached flow is wrong, the fault is the switch's.
        site.save_switches("switch-before-purge.txt");
        site.traffic.expect_flooding();
        HOSTS.into_iter().for_each(|host| drop(site[host].output("ovs-appctl revalidator/purge")));
        violation.evidence += match check().or_else(|_| check()) {
            Ok(_) => "\n  Every probe was right once the datapaths' caches had been emptied.",
            Err(_) => "\n  Emptying the datapaths' caches did not put every probe right.",
        };
        violation
    })
}
