//! Migration targets whose device does not exist yet.
//!
//! Nova waits for the target's report before it has libvirt make the tap, so until then os-vif has
//! made only the switch's row. Such a port is reported as soon as it could be wired at once.

use std::collections::BTreeSet;

use neutron_types::PortId;
use ovs_lib::ovsdb::{InterfaceRow, RowId};

use super::Host;
use super::binding::{Path, Presence, presence_of, segment_of};

/// The ports that have been reported so, each with the row that it was reported for.
pub(super) type Announced = BTreeSet<(PortId, RowId<InterfaceRow>)>;

impl Host {
    pub(super) fn announce_arrivals(&mut self) {
        let is_expected = |id| {
            presence_of(&self.cache, id, &self.name) == Ok(Presence::Arriving)
                && self.cache.is_complete(id)
                && segment_of(&self.cache, id).is_some_and(|it| Path::of(&it, &self.layout).is_ok())
        };
        let deviceless = self.vifs.deviceless().filter(|_| self.is_synced);
        let expected =
            deviceless.filter(|&(id, _)| !self.ports.contains_key(&id) && is_expected(id));
        let expected: Announced = expected.map(|(id, vif)| (id, vif.interface)).collect();
        for &(id, _) in self.announced.difference(&expected) {
            if !self.ports.contains_key(&id) {
                self.status.withdraw(id);
            }
        }
        expected.difference(&self.announced).for_each(|&(id, _)| self.status.up(id));
        self.announced = expected;
    }
}
