//! The VIFs of some bridges at one moment.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use ovs_lib::ovsdb::{Replica, Vif};

/// VIFs, sorted by whether they can be wired. Each interface is in exactly one of the three parts.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Scan {
    /// Those that have an OpenFlow port, by `iface-id`.
    pub ready: BTreeMap<String, Vif>,
    /// Those that have none, by `iface-id`.
    pub not_ready: BTreeMap<String, Vif>,
    /// Those that lost to another with the same `iface-id`, by [`Vif::precedence`]. They are still
    /// on the bridge, with whatever tag they had, so the caller should park them.
    pub duplicates: Vec<Vif>,
}

impl Scan {
    /// The VIFs on the bridges with these names. A bridge that does not exist has none.
    pub fn of(replica: &Replica, bridges: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let mut seen = BTreeSet::new();
        bridges
            .into_iter()
            .filter_map(|name| replica.bridge_named(name.as_ref()))
            .filter(|bridge| seen.insert(bridge.id))
            .flat_map(|bridge| replica.vifs(bridge))
            .collect()
    }
}

/// The result does not depend on the order of the VIFs.
impl FromIterator<Vif> for Scan {
    fn from_iter<I: IntoIterator<Item = Vif>>(vifs: I) -> Self {
        let mut vifs = Vec::from_iter(vifs);
        vifs.sort_by_cached_key(|vif| Reverse(vif.precedence()));
        let mut scan = Self::default();
        for vif in vifs {
            if scan.ready.contains_key(&vif.id) || scan.not_ready.contains_key(&vif.id) {
                scan.duplicates.push(vif);
            } else if vif.ofport.is_some() {
                scan.ready.insert(vif.id.clone(), vif);
            } else {
                scan.not_ready.insert(vif.id.clone(), vif);
            }
        }
        scan
    }
}
