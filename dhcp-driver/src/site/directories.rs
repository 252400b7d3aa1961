//! The servers' directories under `dhcp_confs`.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use neutron_types::NetworkId;

use crate::Error;
use crate::host::files;
use crate::scope::Slot;

pub(crate) struct Directories {
    root: PathBuf,
    /// Those that were found at the first question, and those made since. Only one agent runs at
    /// a time, and listing them anew for each network would cost the square of their number.
    known: Mutex<Option<Servers>>,
}

type Servers = BTreeSet<(NetworkId, Slot)>;

impl Directories {
    pub(crate) fn new(root: PathBuf) -> Self {
        Self { root, known: Mutex::default() }
    }

    pub(crate) fn path(&self, network: NetworkId, slot: Slot) -> PathBuf {
        self.root.join(slot.key(network))
    }

    /// Each server that has a directory now.
    pub(crate) fn list(&self) -> Result<Servers, Error> {
        let mut servers = Servers::new();
        for name in files::list(&self.root)? {
            if let Some(slot) = Slot::from_directory(&name) {
                let names = files::list(&self.root.join(slot.directory()))?;
                servers.extend(names.iter().filter_map(|name| Some((name.parse().ok()?, slot))));
            } else if let Ok(network) = name.parse() {
                servers.insert((network, Slot::Whole));
            }
        }
        Ok(servers)
    }

    fn known(&self) -> MutexGuard<'_, Option<Servers>> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The slots in which a network has a directory.
    pub(super) fn slots(&self, network: NetworkId) -> Result<Vec<Slot>, Error> {
        let mut known = self.known();
        let known = match &mut *known {
            Some(known) => known,
            None => known.insert(self.list()?),
        };
        let own = known.range((network, Slot::Whole)..).take_while(|(id, _)| *id == network);
        Ok(own.map(|&(_, slot)| slot).filter(|&slot| self.path(network, slot).exists()).collect())
    }

    pub(super) fn make(&self, network: NetworkId, slot: Slot) -> Result<(), Error> {
        let mut known = self.known();
        if let Some(known) = &mut *known {
            known.insert((network, slot));
        }
        files::make_directory(&self.path(network, slot))
    }

    pub(super) fn remove(&self, network: NetworkId, slot: Slot) -> Result<(), Error> {
        files::remove_directory(&self.path(network, slot))?;
        if let Some(known) = &mut *self.known() {
            known.remove(&(network, slot));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use neutron_types::SegmentationId;

    use super::*;

    #[test]
    fn a_networks_slots_are_those_found_or_made_and_not_yet_gone() {
        let root = tempfile::tempdir().unwrap();
        let [one, other] = [1, 2].map(NetworkId::from_u128);
        let (flat, vlan) = (Slot::Segment(None), Slot::Segment(Some(SegmentationId(7))));
        let earlier = Directories::new(root.path().into());
        for (network, slot) in [(one, Slot::Whole), (one, vlan), (other, Slot::Whole)] {
            earlier.make(network, slot).unwrap();
        }

        let directories = Directories::new(root.path().into());
        assert_eq!(directories.slots(one).unwrap(), [Slot::Whole, vlan]);
        directories.make(one, flat).unwrap();
        assert_eq!(directories.slots(one).unwrap(), [Slot::Whole, flat, vlan]);
        directories.remove(one, vlan).unwrap();
        earlier.remove(one, Slot::Whole).unwrap();
        assert_eq!(directories.slots(one).unwrap(), [flat]);
        assert_eq!(directories.list().unwrap(), [(one, flat), (other, Slot::Whole)].into());
    }
}
