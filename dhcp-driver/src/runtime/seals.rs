//! A network's seal, which each of its servers' directories must have.

use std::collections::BTreeMap;
use std::path::PathBuf;

use net_support::Gather;
use neutron_types::NetworkId;

use super::Directories;
use crate::dnsmasq::Seal;
use crate::netns::on_own_thread;
use crate::{Error, files};

impl Directories {
    fn of(&self, network: NetworkId) -> Result<Vec<PathBuf>, Error> {
        Ok(self.slots(network)?.into_iter().map(|slot| self.path(network, slot)).collect())
    }

    pub(crate) fn seal(&self, network: NetworkId, word: &str) -> Result<(), Error> {
        let directories = self.of(network)?;
        let seal = Seal { word: word.into(), servers: directories.len() };
        directories.iter().try_for_each(|directory| seal.store(directory))
    }

    pub(crate) async fn unseal(&self, network: NetworkId, is_durable: bool) -> Result<(), Error> {
        let mut directories = self.of(network)?;
        // A file that stands in a directory's place holds no seal, and the pass reports it.
        directories.retain(|directory| directory.is_dir());
        directories.iter().try_for_each(|directory| Seal::withdraw(directory))?;
        if is_durable {
            on_own_thread(move || directories.iter().try_for_each(|it| files::sync_directory(it)))
                .await?;
        }
        Ok(())
    }

    pub(crate) fn seals(&self) -> Result<BTreeMap<NetworkId, String>, Error> {
        let mut found = BTreeMap::<_, Vec<_>>::new();
        for (network, slot) in self.list()? {
            found.entry(network).or_default().push(Seal::read(&self.path(network, slot)));
        }
        let agreed = |(network, seals): (_, Vec<Option<Seal>>)| {
            let seal = seals[0].as_ref().filter(|seal| seal.servers == seals.len())?;
            seals.iter().all(|other| *other == seals[0]).then(|| (network, seal.word.clone()))
        };
        Ok(found.into_iter().filter_map(agreed).gather())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scope::SegmentSlot;

    #[test]
    fn a_segment_that_comes_or_goes_breaks_its_networks_seal_and_no_others() {
        let root = tempfile::tempdir().unwrap();
        let directories = Directories::new(root.path().into());
        let ([one, other], flat) = ([1, 2].map(NetworkId::from_u128), SegmentSlot::Segment(None));
        let sealed = || Vec::from_iter(directories.seals().unwrap().into_values());
        for (network, word) in [(one, "a"), (other, "b")] {
            directories.make(network, SegmentSlot::Whole).unwrap();
            directories.seal(network, word).unwrap();
        }
        directories.make(one, flat).unwrap();
        assert_eq!(sealed(), ["b"]);
        directories.seal(one, "c").unwrap();
        assert_eq!(sealed(), ["c", "b"]);
        directories.remove(one, flat).unwrap();
        assert_eq!(sealed(), ["b"]);
    }
}
