//! Migration targets whose device does not exist yet.
//!
//! Nova waits for the target's report before it has libvirt make the tap, so until then os-vif has
//! made only the switch's row. Such a port is reported as soon as it could be wired at once.

use std::collections::BTreeSet;

use net_support::Gather;
use neutron_types::PortId;
use ovs_lib::ovsdb::{InterfaceRow, RowId};

use super::Reports;
use crate::host::View;
use crate::host::port::{Path, Presence, presence_of};
use crate::host::vifs::port_id;

/// The ports that have been reported so, each with the row that it was reported for.
pub(super) type Announced = BTreeSet<(PortId, RowId<InterfaceRow>)>;

impl Reports {
    pub(crate) fn announce_arrivals(&mut self, view: &View) {
        if view.is_provisional() {
            return;
        }
        let is_expected = |id| {
            let presence = view.record(id).found().map(|record| presence_of(record, &view.host));
            presence == Some(Ok(Presence::Arriving))
                && view.world.is_complete(id)
                && view.world.segment(id).is_some_and(|it| Path::of(&it, &view.layout).is_ok())
        };
        let rows =
            view.vifs.without_device().filter_map(|vif| Some((port_id(vif)?, vif.interface)));
        let expected: Announced = rows.filter(|&(id, _)| is_expected(id)).gather();
        for &(id, _) in self.announced.difference(&expected) {
            if view.vifs.plug(id).is_none() {
                self.queue.withdraw(id);
            }
        }
        expected.difference(&self.announced).for_each(|&(id, _)| self.queue.up(id));
        self.announced = expected;
    }
}
