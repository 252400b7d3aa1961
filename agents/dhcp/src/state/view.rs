//! What the driver was last given for one network, which is also what is saved of that network.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;

use dhcp_driver::Network;
use neutron_types::PortId;
use uuid::Uuid;

/// Names one version of one network. The driver keeps it for as long as the host has nothing newer.
///
/// Each network has its own, so a change just before a crash costs no other network its saved state.
pub(crate) type Seal = Uuid;

/// The ACTIVE ports that the server knows to be served, each with its revision.
pub(crate) type Reported = BTreeMap<PortId, u64>;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct SavedNetwork {
    pub(crate) network: Arc<Network>,
    pub(crate) seal: Seal,
    pub(crate) reported: Reported,
}

/// One call of the driver that serves a network.
#[derive(Debug)]
pub(crate) struct Service {
    pub(crate) network: Arc<Network>,
    pub(crate) depth: Depth,
    /// To be stored after the call.
    pub(crate) seal: Seal,
    /// Whether the host may have another seal, which must be withdrawn before the call.
    pub(crate) is_newer: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Depth {
    Reload,
    /// The driver checks the namespace and devices too.
    Inspect,
    /// The same, from saved state.
    Restore,
}

pub(super) struct View {
    pub(super) network: Arc<Network>,
    seal: Seal,
    /// Whether the host may still have the seal of an older view.
    pub(super) is_newer: bool,
    /// Whether it came from the file, and not from the server.
    pub(super) is_saved: bool,
}

impl View {
    /// The host has this network's seal.
    pub(super) fn restored(network: Arc<Network>, seal: Seal) -> Self {
        Self { network, seal, is_newer: false, is_saved: true }
    }

    /// The view that follows `old`. It keeps the seal if the server has said nothing new.
    pub(super) fn after(old: Option<Self>, network: Network) -> Self {
        match old {
            Some(same) if *same.network == network => Self { is_saved: false, ..same },
            _ => Self {
                network: network.into(),
                seal: Seal::new_v4(),
                is_newer: true,
                is_saved: false,
            },
        }
    }

    /// Takes out a guest's port. Returns whether there was one.
    pub(super) fn remove_port(&mut self, id: PortId) -> bool {
        let is_guests = self.network.servers.iter().all(|server| server.port != id)
            && self.network.ports.iter().any(|port| port.id == id);
        if is_guests {
            Arc::make_mut(&mut self.network).ports.retain(|port| port.id != id);
            (self.seal, self.is_newer) = (Seal::new_v4(), true);
        }
        is_guests
    }

    pub(super) fn serve(&mut self, depth: Depth) -> Service {
        let is_newer = mem::take(&mut self.is_newer);
        Service { network: self.network.clone(), depth, seal: self.seal, is_newer }
    }

    pub(super) fn save(&self, reported: Reported) -> SavedNetwork {
        SavedNetwork { network: self.network.clone(), seal: self.seal, reported }
    }
}
