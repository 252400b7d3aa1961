//! The mappings of one host.

use std::collections::{BTreeMap, BTreeSet};

use neutron_types::{LocalVlan, NetworkId, PortId, SegmentationId};

use crate::pool::Pool;
use crate::{LocalVlanMapping, Segment, SegmentKey, TunnelPort};

/// A request that would share a tag, or that there is no tag for. Other segments are unaffected.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Every tag is in use, reserved or waiting to be purged.
    #[error("no local VLAN is free for {0}")]
    Exhausted(SegmentKey),
    /// Two segments claim one tag.
    #[error("local VLAN {vlan} belongs to {owner}")]
    #[non_exhaustive]
    TagTaken {
        /// The tag.
        vlan: LocalVlan,
        /// The segment that keeps it.
        owner: SegmentKey,
    },
    /// One segment would have two tags.
    #[error("{segment} already has local VLAN {vlan}")]
    #[non_exhaustive]
    AlreadyMapped {
        /// The segment.
        segment: SegmentKey,
        /// The tag that it keeps.
        vlan: LocalVlan,
    },
    /// The tag may still have its last owner's learned flows and connections.
    #[error("local VLAN {0} has not been purged since it was last used")]
    Unpurged(LocalVlan),
    /// Two segments of a network have the same segmentation id, so they cannot both be on a host.
    #[error("{0} is in use with another network type or physical network")]
    Mismatch(SegmentKey),
    /// The segment has no mapping.
    #[error("{0} has no local VLAN")]
    Unknown(SegmentKey),
}

/// The outcome of [`VlanManager::attach`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Attached {
    /// The port's tag.
    pub vlan: LocalVlan,
    /// Whether the tag was allocated for this port.
    pub is_new: bool,
    /// The mapping that the port moved from, if it was the last there.
    pub reclaimed: Option<LocalVlanMapping>,
}

/// A host's local VLANs. No tag ever belongs to two segments, nor a port to two mappings.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct VlanManager {
    mappings: BTreeMap<SegmentKey, LocalVlanMapping>,
    ports: BTreeMap<PortId, SegmentKey>,
    pool: Pool,
}

impl VlanManager {
    /// A manager with every tag free.
    pub fn new() -> Self {
        Self::default()
    }

    /// Every mapping, in order of key.
    pub fn iter(&self) -> impl Iterator<Item = &LocalVlanMapping> {
        self.mappings.values()
    }

    /// The mapping of a segment.
    pub fn get(&self, key: SegmentKey) -> Option<&LocalVlanMapping> {
        self.mappings.get(&key)
    }

    /// The mappings of a network, one for each of its segments on this host.
    pub fn by_network(&self, network: NetworkId) -> impl Iterator<Item = &LocalVlanMapping> {
        let key = |segmentation_id| SegmentKey { network, segmentation_id };
        let segments = key(None)..=key(Some(SegmentationId(u32::MAX)));
        self.mappings.range(segments).map(|(_, mapping)| mapping)
    }

    /// The mapping that a VIF is attached to.
    pub fn by_port(&self, port: PortId) -> Option<&LocalVlanMapping> {
        self.get(*self.ports.get(&port)?)
    }

    /// The mapping that has a tag.
    pub fn by_vlan(&self, vlan: LocalVlan) -> Option<&LocalVlanMapping> {
        self.get(self.pool.owner(vlan)?)
    }

    /// How many tags could be allocated now.
    pub fn available(&self) -> usize {
        self.pool.available()
    }

    /// The tag of a segment, which is allocated if it has none.
    pub fn allocate(&mut self, segment: &Segment) -> Result<LocalVlan, Error> {
        self.mapping_for(segment, None).map(|mapping| mapping.vlan)
    }

    /// Puts a VIF on a segment, taking it off any other. On an error, nothing changes.
    pub fn attach(&mut self, port: PortId, segment: &Segment) -> Result<Attached, Error> {
        let key = segment.key();
        let is_new = !self.mappings.contains_key(&key);
        let mapping = self.mapping_for(segment, Some(port))?;
        let vlan = mapping.vlan;
        let reclaimed = if mapping.vif_ports.insert(port) { self.detach(port) } else { None };
        self.ports.insert(port, key);
        Ok(Attached { vlan, is_new, reclaimed })
    }

    /// Takes a VIF off its segment. If it was the last, the mapping is reclaimed and returned.
    pub fn detach(&mut self, port: PortId) -> Option<LocalVlanMapping> {
        let key = self.ports.remove(&port)?;
        let ports = &mut self.mappings.get_mut(&key)?.vif_ports;
        ports.remove(&port);
        if ports.is_empty() { self.release(key) } else { None }
    }

    /// Reclaims a segment's mapping, and detaches whatever ports it has.
    pub fn release(&mut self, key: SegmentKey) -> Option<LocalVlanMapping> {
        let mapping = self.mappings.remove(&key)?;
        for port in &mapping.vif_ports {
            self.ports.remove(port);
        }
        self.pool.reclaim(mapping.vlan);
        Some(mapping)
    }

    /// Reclaims every mapping that has no VIF, such as those restored for ports that have gone.
    pub fn release_unused(&mut self) -> Vec<LocalVlanMapping> {
        let unused = self.iter().filter(|mapping| mapping.vif_ports.is_empty());
        let keys: Vec<_> = unused.map(|mapping| mapping.segment.key()).collect();
        keys.into_iter().filter_map(|key| self.release(key)).collect()
    }

    /// Adopts a tag found on the switch, ending its reservation if it has one.
    ///
    /// Where claims conflict, the first stands. A segment's second tag is an error, and is also
    /// [reserved](Self::reserve), since ports still carry it.
    pub fn restore(&mut self, segment: &Segment, vlan: LocalVlan) -> Result<(), Error> {
        let key = segment.key();
        match (self.pool.owner(vlan), self.get(key)) {
            (Some(owner), _) if owner != key => return Err(Error::TagTaken { vlan, owner }),
            (Some(_), _) => {}
            (None, Some(mapping)) => {
                let error = Error::AlreadyMapped { segment: key, vlan: mapping.vlan };
                self.pool.reserve(vlan);
                return Err(error);
            }
            (None, None) if self.pool.unpurged().contains(&vlan) => {
                return Err(Error::Unpurged(vlan));
            }
            (None, None) => self.insert(segment, vlan),
        }
        self.pool.unreserve(vlan);
        Ok(())
    }

    /// Keeps a tag from being allocated, because a port of unknown network carries it. The
    /// reservation outlasts any mapping that has the tag now.
    pub fn reserve(&mut self, vlan: LocalVlan) {
        self.pool.reserve(vlan);
    }

    /// Ends a reservation. Unless a segment has the tag, it must then be purged.
    pub fn unreserve(&mut self, vlan: LocalVlan) {
        self.pool.unreserve(vlan);
    }

    /// The reserved tags.
    pub fn reserved(&self) -> impl Iterator<Item = LocalVlan> {
        self.pool.reserved().iter().copied()
    }

    /// The reclaimed tags that wait for [`confirm_purged`](Self::confirm_purged).
    pub fn unpurged(&self) -> impl Iterator<Item = LocalVlan> {
        self.pool.unpurged().iter().copied()
    }

    /// Says that a reclaimed tag's learned flows and conntrack entries are gone, so that it may be
    /// used again. It does nothing to any other tag.
    pub fn confirm_purged(&mut self, vlan: LocalVlan) {
        self.pool.confirm_purged(vlan);
    }

    /// Gives a segment another segmentation id. It keeps its tag and its ports.
    pub fn change_segmentation_id(
        &mut self,
        old: SegmentKey,
        segmentation_id: Option<SegmentationId>,
    ) -> Result<LocalVlan, Error> {
        let new = SegmentKey { segmentation_id, ..old };
        if let Some(other) = self.get(new).filter(|_| new != old) {
            return Err(Error::AlreadyMapped { segment: new, vlan: other.vlan });
        }
        let mut mapping = self.mappings.remove(&old).ok_or(Error::Unknown(old))?;
        let vlan = mapping.vlan;
        mapping.segment.segmentation_id = segmentation_id;
        self.ports.extend(mapping.vif_ports.iter().map(|&port| (port, new)));
        self.pool.assign(vlan, new);
        self.mappings.insert(new, mapping);
        Ok(vlan)
    }

    /// The tunnel ports of a segment, to add to or remove from.
    pub fn tunnel_ports_mut(&mut self, key: SegmentKey) -> Option<&mut BTreeSet<TunnelPort>> {
        self.mappings.get_mut(&key).map(|mapping| &mut mapping.tunnel_ports)
    }

    fn mapping_for(
        &mut self,
        segment: &Segment,
        asker: Option<PortId>,
    ) -> Result<&mut LocalVlanMapping, Error> {
        let key = segment.key();
        if !self.mappings.contains_key(&key) {
            self.insert(segment, self.pool.next_free().ok_or(Error::Exhausted(key))?);
        }
        let mapping = self.mappings.get_mut(&key).ok_or(Error::Unknown(key))?;
        if mapping.segment != *segment {
            // What was restored from the switch yields to the caller, until a port relies on it.
            if mapping.vif_ports.iter().any(|&port| Some(port) != asker) {
                return Err(Error::Mismatch(key));
            }
            mapping.segment = segment.clone();
        }
        Ok(mapping)
    }

    fn insert(&mut self, segment: &Segment, vlan: LocalVlan) {
        self.pool.assign(vlan, segment.key());
        let (vif_ports, tunnel_ports) = Default::default();
        let mapping = LocalVlanMapping { vlan, segment: segment.clone(), vif_ports, tunnel_ports };
        self.mappings.insert(segment.key(), mapping);
    }
}
