//! A bridge's ports, as OpenFlow describes them.

use std::collections::BTreeMap;

use crate::flow::OfPort;

/// One port of a bridge.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortDescription {
    /// Its number.
    pub port: OfPort,
    /// Its name, cut to 15 bytes.
    pub name: String,
    /// Its own hardware address, which a change to it must repeat.
    pub address: [u8; 6],
    /// Whether the switch sends anything out of it.
    pub forwards: bool,
}

impl PortDescription {
    /// The bytes of a port's name that OpenFlow has room for.
    pub const NAME_LENGTH: usize = 15;
}

/// The ports that a bridge has announced over one connection, and still has.
///
/// The switch announces a new port at once, but writes its number to the database only when it has
/// gone over all the others.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AnnouncedPorts(BTreeMap<String, OfPort>);

impl AnnouncedPorts {
    /// The number of the port with this name. A name that may have been cut short has none.
    pub fn get(&self, name: &str) -> Option<OfPort> {
        self.0.get(name).copied()
    }

    /// Returns whether that is news.
    #[cfg(feature = "client")]
    pub(super) fn insert(&mut self, PortDescription { name, port, .. }: PortDescription) -> bool {
        name.len() < PortDescription::NAME_LENGTH && self.0.insert(name, port) != Some(port)
    }

    #[cfg(feature = "client")]
    pub(super) fn remove(&mut self, gone: &PortDescription) {
        if self.get(&gone.name) == Some(gone.port) {
            self.0.remove(&gone.name);
        }
    }
}
