//! The servers' directories under `dhcp_confs`.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use neutron_types::NetworkId;

use crate::Error;
use crate::files;
use crate::scope::SegmentSlot;

pub(crate) struct Directories {
    root: PathBuf,
    /// The directories that were found by the first lookup, and those created since. Only one agent
    /// runs at a time, and a new listing for each network would take quadratic time.
    known: Mutex<Option<Servers>>,
}

type Servers = BTreeSet<(NetworkId, SegmentSlot)>;

impl Directories {
    pub(crate) fn new(root: PathBuf) -> Self {
        Self { root, known: Mutex::default() }
    }

    pub(crate) fn path(&self, network: NetworkId, slot: SegmentSlot) -> PathBuf {
        self.root.join(slot.key(network))
    }

    /// Each server that has a directory now.
    pub(crate) fn list(&self) -> Result<Servers, Error> {
        let mut servers = Servers::new();
        for name in files::list(&self.root)? {
            if let Some(slot) = SegmentSlot::from_directory(&name) {
                let names = files::list(&self.root.join(slot.directory()))?;
                servers.extend(names.iter().filter_map(|name| Some((name.parse().ok()?, slot))));
            } else if let Ok(network) = name.parse() {
                servers.insert((network, SegmentSlot::Whole));
            }
        }
        Ok(servers)
    }

    fn known(&self) -> MutexGuard<'_, Option<Servers>> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The slots in which a network has a directory.
    pub(super) fn slots(&self, network: NetworkId) -> Result<Vec<SegmentSlot>, Error> {
        let mut known = self.known();
        let known = match &mut *known {
            Some(known) => known,
            None => known.insert(self.list()?),
        };
        let own = known.range((network, SegmentSlot::Whole)..).take_while(|(id, _)| *id == network);
        Ok(own.map(|&(_, slot)| slot).filter(|&slot| self.path(network, slot).exists()).collect())
    }

    pub(super) fn make(&self, network: NetworkId, slot: SegmentSlot) -> Result<(), Error> {
        let mut known = self.known();
        if let Some(known) = &mut *known {
            known.insert((network, slot));
        }
        files::make_directory(&self.path(network, slot))
    }

    pub(super) fn remove(&self, network: NetworkId, slot: SegmentSlot) -> Result<(), Error> {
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
        let (flat, vlan) =
            (SegmentSlot::Segment(None), SegmentSlot::Segment(Some(SegmentationId(7))));
        let earlier = Directories::new(root.path().into());
        for (network, slot) in [(one, SegmentSlot::Whole), (one, vlan), (other, SegmentSlot::Whole)]
        {
            earlier.make(network, slot).unwrap();
        }

        let directories = Directories::new(root.path().into());
        assert_eq!(directories.slots(one).unwrap(), [SegmentSlot::Whole, vlan]);
        directories.make(one, flat).unwrap();
        assert_eq!(directories.slots(one).unwrap(), [SegmentSlot::Whole, flat, vlan]);
        directories.remove(one, vlan).unwrap();
        earlier.remove(one, SegmentSlot::Whole).unwrap();
        assert_eq!(directories.slots(one).unwrap(), [flat]);
        assert_eq!(directories.list().unwrap(), [(one, flat), (other, SegmentSlot::Whole)].into());
    }
}
