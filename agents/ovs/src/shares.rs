//! Divides one rate equally among those that use it.
//!
//! Each has a token bucket, and the rate refills the buckets that are not full, in equal parts. So
//! one that is alone has the whole rate, and one that stays within its part never loses a turn.

use std::collections::BTreeMap;
use std::time::Instant;

use agent_pipeline::firewall::log::RateLimit;

#[derive(Debug)]
pub(crate) struct Shares<K> {
    limit: RateLimit,
    /// The tokens that each bucket lacks. A full one has no entry.
    spent: BTreeMap<K, f64>,
    refilled_at: Option<Instant>,
}

impl<K: Ord> Shares<K> {
    pub(crate) fn new(limit: RateLimit) -> Self {
        Self { limit, spent: BTreeMap::new(), refilled_at: None }
    }

    pub(crate) fn refill(&mut self, now: Instant) {
        let elapsed = now.saturating_duration_since(self.refilled_at.replace(now).unwrap_or(now));
        let mut tokens = elapsed.as_secs_f64() * f64::from(self.limit.rate);
        // What the fuller buckets have no room for goes to the others.
        let mut buckets: Vec<_> = self.spent.values_mut().collect();
        buckets.sort_unstable_by(|a, b| b.total_cmp(a));
        while let Some(spent) = buckets.pop() {
            let part = spent.min(tokens / (buckets.len() + 1) as f64);
            (*spent, tokens) = (*spent - part, tokens - part);
        }
        self.spent.retain(|_, spent| *spent > 0.0);
    }

    /// Takes a token, if the bucket has one.
    pub(crate) fn take(&mut self, key: K) -> bool {
        let spent = self.spent.entry(key).or_default();
        let has_one = *spent + 1.0 <= f64::from(self.limit.burst);
        if has_one {
            *spent += 1.0;
        }
        has_one
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// What each sender gets in ten seconds, if it offers so many a second.
    fn granted<const N: usize>(offers: [u64; N]) -> [u64; N] {
        let start = Instant::now();
        let mut shares = Shares::new(RateLimit { rate: 100, burst: 25 });
        let mut granted = [0; N];
        for millisecond in 0..10_000 {
            shares.refill(start + Duration::from_millis(millisecond));
            for (sender, offer) in offers.into_iter().enumerate() {
                if millisecond % (1000 / offer) == 0 {
                    granted[sender] += u64::from(shares.take(sender));
                }
            }
        }
        granted
    }

    #[test]
    fn one_sender_has_the_whole_rate_and_its_burst() {
        assert!(granted([1000])[0].abs_diff(1025) <= 1);
    }

    #[test]
    fn a_flood_takes_only_what_the_others_leave() {
        let [flood, other_flood, modest] = granted([1000, 500, 20]);
        assert_eq!(modest, 200);
        assert!(
            flood.abs_diff(425) <= 2 && other_flood.abs_diff(425) <= 2,
            "{flood} {other_flood}"
        );
    }
}
