//! Virtual interfaces: the ports that a cloud has plugged.

use net_support::MacAddr;

use super::{BridgeRow, InterfaceRow, PortRow, Replica, RowId, StringMap, Vlan};
use crate::flow::OfPort;

pub(super) const IFACE_ID: &str = "iface-id";
pub(super) const IFACE_STATUS: &str = "iface-status";
pub(super) const ATTACHED_MAC: &str = "attached-mac";

/// An interface that has both `iface-id` and `attached-mac` in its `external_ids`.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Vif {
    /// The `iface-id`: whatever the plugger wrote, usually a Neutron port's id.
    pub id: String,
    /// The `attached-mac`, or `None` if it is not an Ethernet address.
    pub mac: Option<MacAddr>,
    /// The name of its port.
    pub name: String,
    /// Its bridge.
    pub bridge: RowId<BridgeRow>,
    /// Its row in the Port table.
    pub port: RowId<PortRow>,
    /// Its row in the Interface table.
    pub interface: RowId<InterfaceRow>,
    /// Its OpenFlow port. `None` until the switch has opened the device, and if that failed.
    pub ofport: Option<OfPort>,
    /// Its port's tag, VLAN mode and trunks.
    pub vlan: Vlan,
    /// Its port's `other_config`.
    pub other_config: StringMap,
    /// Its interface's `external_ids`.
    pub external_ids: StringMap,
}

impl Vif {
    /// Decides between interfaces with one `iface-id`: the greatest is the one in use.
    ///
    /// An open device beats one that is not, and then any other beats one whose `iface-status` is
    /// `inactive`. Next comes the higher OpenFlow port, which as a rule was plugged later, and
    /// last the row id. Tags play no part, so parking the loser cannot change the outcome.
    pub fn precedence(&self) -> impl Ord + use<> {
        let active = self.external_ids.get(IFACE_STATUS) != Some("inactive");
        (self.ofport.is_some(), active, self.ofport, self.interface, self.port, self.bridge)
    }
}

impl Replica {
    /// The VIFs on a bridge, whether or not they are ready.
    pub fn vifs<'a>(&'a self, bridge: &BridgeRow) -> impl Iterator<Item = Vif> + use<'a> {
        let bridge_id = bridge.id;
        self.ports_of(bridge).flat_map(move |port| {
            self.interfaces_of(port).filter_map(move |interface| {
                Some(Vif {
                    id: interface.external_ids.get(IFACE_ID)?.into(),
                    mac: interface.external_ids.get(ATTACHED_MAC)?.parse().ok(),
                    name: port.name.clone(),
                    bridge: bridge_id,
                    port: port.id,
                    interface: interface.id,
                    ofport: interface.ofport,
                    vlan: port.vlan(),
                    other_config: port.other_config.clone(),
                    external_ids: interface.external_ids.clone(),
                })
            })
        })
    }
}
