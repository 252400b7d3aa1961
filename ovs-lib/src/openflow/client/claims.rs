//! Flows that one program adds through one connection, and must not hear of on another.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::flow::FlowKey;
use crate::openflow::FlowEvent;

/// The additions that a connection's monitors are not told of, by the hashes of their keys.
///
/// Each claim hides one event. So if another program adds the same flow, or one with the same hash,
/// the monitors still hear of one of the two.
#[derive(Debug, Clone, Default)]
pub(super) struct Claims(Arc<Mutex<HashSet<u64>>>);

/// Dropping it gives up the claims that are left.
#[derive(Debug)]
pub(crate) struct ClaimGuard(Claims);

impl Claims {
    pub(super) fn claim<'a>(&self, keys: impl Iterator<Item = &'a FlowKey>) -> ClaimGuard {
        self.lock().extend(keys.map(hash));
        ClaimGuard(self.clone())
    }

    /// Uses up the claim to an event, if there is one.
    pub(super) fn redeem(&self, event: &FlowEvent) -> bool {
        matches!(event, FlowEvent::Added(key) if self.lock().remove(&hash(key)))
    }

    fn lock(&self) -> MutexGuard<'_, HashSet<u64>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for ClaimGuard {
    fn drop(&mut self) {
        *self.0.lock() = HashSet::new();
    }
}

fn hash(key: &FlowKey) -> u64 {
    let mut hasher = DefaultHasher::new();
    key.hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::flow::Flow;

    #[test]
    fn a_claim_hides_one_addition_while_it_lasts() {
        let key = |text: &str| text.parse::<Flow>().unwrap().key;
        let (ours, late) = (key("ip,actions=drop"), key("arp,actions=drop"));
        let claims = Claims::default();
        let guard = claims.claim([&ours, &late].into_iter());
        assert!(!claims.redeem(&FlowEvent::Deleted(ours.clone())));
        assert!(claims.redeem(&FlowEvent::Added(ours.clone())));
        assert!(!claims.redeem(&FlowEvent::Added(ours)));
        drop(guard);
        assert!(!claims.redeem(&FlowEvent::Added(late)));
    }
}
