//! Which version of each object type the server speaks.

use std::collections::BTreeMap;

use tokio::sync::watch;

use super::ResourceType;
use crate::Version;

type Known = BTreeMap<ResourceType, Version>;

/// The server's object versions, as far as they are known. Clones share what they learn.
///
/// An object's version is part of the topic that it is pushed on, and no call lists the
/// versions. But every pulled object states its own, so they are learned from pulls. Until a
/// type's is known, subscriptions listen on every version that a supported server may have, and
/// state reports leave the type out: reporting a version newer than the server's would disturb
/// the pushes of the whole cloud.
#[derive(Debug, Clone, Default)]
pub struct ResourceVersions(watch::Sender<Known>);

impl ResourceVersions {
    /// The versions that are known now.
    pub fn known(&self) -> BTreeMap<ResourceType, Version> {
        self.0.borrow().clone()
    }

    /// The lowest version seen is kept. While servers are being upgraded it is the one that all
    /// of them can push, and they go on pushing it for as long as it is reported.
    pub(crate) fn learn(&self, kind: ResourceType, version: Version) {
        self.0.send_if_modified(|known| {
            let news = known.get(&kind).is_none_or(|known| version < *known);
            if news {
                known.insert(kind, version);
            }
            news
        });
    }

    pub(crate) fn changes(&self) -> watch::Receiver<Known> {
        self.0.subscribe()
    }

    /// The fanouts that a type's pushes may come on.
    pub(crate) fn topics(&self, kind: ResourceType) -> Vec<String> {
        let versions: Vec<Version> = match self.0.borrow().get(&kind) {
            Some(&version) => vec![version],
            None => kind.supported_minor_versions().map(|minor| Version::new(1, minor)).collect(),
        };
        versions.iter().map(|version| format!("neutron-vo-{kind}-{version}")).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_version_seen_replaces_the_candidates() {
        let (versions, kind) = (ResourceVersions::default(), ResourceType::SecurityGroup);
        let topic = |version| format!("neutron-vo-SecurityGroup-{version}");
        assert_eq!(versions.topics(kind), [topic("1.5"), topic("1.6")]);
        assert!(versions.known().is_empty());
        for minor in [10, 9, 11] {
            versions.learn(kind, Version::new(1, minor));
        }
        assert_eq!(versions.topics(kind), [topic("1.9")]);
    }
}
