//! Which packets a flow applies to.

use ipnet::IpNet;
use net_support::MacAddr;

use super::{CtState, Field, OfPort, Subfield, Value};

/// The bit of `vlan_tci` that says that a packet has a tag.
pub(crate) const VLAN_PRESENT: u128 = 0x1000;
/// The priority bits of `vlan_tci`.
pub(crate) const VLAN_PRIORITY: u128 = 0xe000;

/// How many fields with no name here a match may have. Open vSwitch 3.7 knows far fewer.
pub(crate) const MAX_UNKNOWN_FIELDS: usize = 256;

/// With the mask bit, the payload length that marks a value too wide for its field. No real
/// masked entry has an odd length.
const OVERSIZED: usize = 17;

/// The most bytes in a Geneve option.
pub(crate) const MAX_OPTION: usize = 124;

/// A set of conditions on a packet, all of which must hold.
///
/// A match has one form, however it was built or encoded, so `==` tells whether the switch would
/// take two matches for the same. Conditions on one field add up; where they overlap, the later
/// wins. The switch refuses a field without its prerequisites, such as a TCP port without
/// [`ip_proto`](Self::ip_proto) and an IP [`eth_type`](Self::eth_type).
///
/// ```
/// use ovs_lib::flow::{Field, Match};
///
/// let ssh = Match::new().ip_dst("10.0.0.0/24".parse()?).ip_proto(6).with(Field::TCP_DST, 22);
/// assert_eq!(ssh.get(Field::ETH_TYPE), Some(0x0800));
/// # Ok::<(), ipnet::AddrParseError>(())
/// ```
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Match {
    /// Wire entries, ready to send: known fields in the order of [`Field`], then unknown ones.
    entries: Box<[u8]>,
}

/// One condition of a match.
#[derive(Clone, Copy)]
pub(crate) enum Term<'a> {
    Known {
        field: Field,
        value: u128,
        mask: u128,
    },
    Oversized {
        field: Field,
        value: u128,
    },
    /// A tunnel option that is wider than 128 bits or, with a mask of zero, merely present.
    Option {
        field: Field,
        value: &'a [u8],
        mask: Option<&'a [u8]>,
    },
    /// A whole wire entry.
    Unknown(&'a [u8]),
}

impl Match {
    /// The match that every packet satisfies.
    pub fn new() -> Self {
        Self::default()
    }

    /// Requires a field to have a value.
    #[must_use]
    pub fn with(self, field: Field, value: impl Into<Value>) -> Self {
        self.require(field, value.into().0, u128::MAX)
    }

    /// Requires the bits of a field that are set in `mask` to be as they are in `value`.
    #[must_use]
    pub fn masked(self, field: Field, value: impl Into<Value>, mask: impl Into<Value>) -> Self {
        self.require(field, value.into().0, mask.into().0)
    }

    /// Requires part of a field to have a value.
    #[must_use]
    pub fn bits(self, bits: Subfield, value: impl Into<Value>) -> Self {
        let value = value.into().0;
        match bits.place(value) {
            Some((value, mask)) => self.require(bits.field(), value, mask),
            None => self.oversized(bits.field(), value),
        }
    }

    /// Requires an input port.
    #[must_use]
    pub fn in_port(self, port: OfPort) -> Self {
        self.with(Field::IN_PORT, port)
    }

    /// Requires a VLAN tag with this id: `dl_vlan=N`.
    #[must_use]
    pub fn vlan(self, id: impl Into<Value>) -> Self {
        self.tagged().bits(Subfield::new(Field::VLAN_TCI, 0, 12), id)
    }

    /// Requires a VLAN tag with any id: `vlan_tci=0x1000/0x1000`.
    #[must_use]
    pub fn tagged(self) -> Self {
        self.masked(Field::VLAN_TCI, VLAN_PRESENT, VLAN_PRESENT)
    }

    /// Requires that there be no VLAN tag: `vlan_tci=0x0000/0x1fff`.
    #[must_use]
    pub fn untagged(self) -> Self {
        self.with(Field::VLAN_TCI, 0)
    }

    /// Requires an Ethernet source.
    #[must_use]
    pub fn eth_src(self, mac: MacAddr) -> Self {
        self.with(Field::ETH_SRC, mac)
    }

    /// Requires an Ethernet destination.
    #[must_use]
    pub fn eth_dst(self, mac: MacAddr) -> Self {
        self.with(Field::ETH_DST, mac)
    }

    /// Requires an Ethernet type; see [`eth_type`](super::eth_type).
    #[must_use]
    pub fn eth_type(self, eth_type: u16) -> Self {
        self.with(Field::ETH_TYPE, eth_type)
    }

    /// Requires an IP protocol; see [`ip_proto`](super::ip_proto).
    #[must_use]
    pub fn ip_proto(self, protocol: u8) -> Self {
        self.with(Field::IP_PROTO, protocol)
    }

    /// Requires IPv4 or IPv6, as the network is, and a source inside it.
    #[must_use]
    pub fn ip_src(self, network: IpNet) -> Self {
        self.network(network, Field::IPV4_SRC, Field::IPV6_SRC)
    }

    /// Requires IPv4 or IPv6, as the network is, and a destination inside it.
    #[must_use]
    pub fn ip_dst(self, network: IpNet) -> Self {
        self.network(network, Field::IPV4_DST, Field::IPV6_DST)
    }

    /// Requires some connection-tracking flags to be set and others not to be.
    #[must_use]
    pub fn ct_state(self, set: CtState, unset: CtState) -> Self {
        self.masked(Field::CT_STATE, set, set | unset)
    }

    /// Drops the condition on a field, if there is one.
    #[must_use]
    pub fn without(self, field: Field) -> Self {
        self.replace(field, &[])
    }

    /// The value that a field must have, if all its bits are matched.
    pub fn get(&self, field: Field) -> Option<u128> {
        let (value, mask) = self.get_masked(field)?;
        (mask == field.exact_mask()).then_some(value)
    }

    /// The value and mask of the condition on a field, if there is one.
    pub fn get_masked(&self, wanted: Field) -> Option<(u128, u128)> {
        self.terms().find_map(|term| match term {
            Term::Known { field, value, mask } if field == wanted => Some((value, mask)),
            _ => None,
        })
    }

    /// The input port that is required, if one is.
    pub fn get_in_port(&self) -> Option<OfPort> {
        self.get(Field::IN_PORT).map(|port| OfPort::new(port as u32))
    }

    /// The VLAN id that is required, if one is.
    pub fn get_vlan(&self) -> Option<u16> {
        let (value, mask) = self.get_masked(Field::VLAN_TCI)?;
        (mask & 0x1fff == 0x1fff && value & VLAN_PRESENT != 0).then_some(value as u16 & 0xfff)
    }

    /// Whether every packet satisfies the match.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The conditions as OXM entries.
    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.entries
    }

    pub(crate) fn terms(&self) -> impl Iterator<Item = Term<'_>> {
        self.split().map(|(_, entry)| term(entry))
    }

    /// Adds a whole wire entry whose field has no name here, unless there are too many.
    pub(crate) fn with_unknown(self, entry: &[u8]) -> Option<Self> {
        let count = self.split().filter(|(field, _)| field.is_none()).count();
        (count < MAX_UNKNOWN_FIELDS)
            .then(|| Self { entries: [&self.entries, entry].concat().into() })
    }

    /// Adds a condition of any length on a tunnel option, unless it is too long or there are too
    /// many. A mask of zero requires only that the option be present.
    pub(crate) fn with_option(
        self,
        field: Field,
        value: &[u8],
        mask: Option<&[u8]>,
    ) -> Option<Self> {
        let widen = |bytes: &[u8]| {
            let mut wide = vec![0; MAX_OPTION.checked_sub(bytes.len())?];
            wide.extend(bytes);
            Some(wide)
        };
        let (mut value, mask) = (widen(value)?, mask.map_or(Some(Vec::new()), widen)?);
        value.iter_mut().zip(&mask).for_each(|(byte, mask)| *byte &= mask);
        let is_masked = !mask.is_empty();
        let first = if is_masked { &mask } else { &value }.iter().position(|&byte| byte != 0);
        let start = first.unwrap_or(MAX_OPTION - 1);
        let (value, mask) = (&value[start..], mask.get(start..).unwrap_or_default());
        if value.len() > 16 || mask == [0] {
            let header = field.header(is_masked, value.len() + mask.len());
            return self.with_unknown(&[&header, value, mask].concat());
        }
        let mask = if is_masked { big_endian(mask) } else { u128::MAX };
        Some(self.require(field, big_endian(value), mask))
    }

    /// For a match on untagged packets, the one that also matches their absent priority, as
    /// `dl_vlan=0xffff` does in OpenFlow 1.0. The switch holds the two apart, but dumps them alike.
    pub(crate) fn untagged_twin(&self) -> Option<Self> {
        let (value, mask) = self.get_masked(Field::VLAN_TCI)?;
        (value == 0 && mask & VLAN_PRESENT != 0)
            .then(|| self.clone().store(Field::VLAN_TCI, 0, mask | VLAN_PRIORITY))
    }

    fn network(self, network: IpNet, v4: Field, v6: Field) -> Self {
        let (eth_type, field) = match network {
            IpNet::V4(_) => (super::eth_type::IPV4, v4),
            IpNet::V6(_) => (super::eth_type::IPV6, v6),
        };
        self.eth_type(eth_type).without(field).masked(field, network.addr(), network.netmask())
    }

    /// Turns a condition on a field that is a view of another into one on that other.
    fn require(self, field: Field, value: u128, mask: u128) -> Self {
        let value = value & mask;
        if value > field.exact_mask() {
            return self.oversized(field, value);
        }
        let mask = mask & field.exact_mask();
        if let Some(parts) = field.parts() {
            return parts.zip((0..).step_by(32)).fold(self, |matches, (part, shift)| {
                matches.require(part, value >> shift, mask >> shift & part.exact_mask())
            });
        }
        match field {
            Field::IN_PORT_OXM => self.masked(Field::IN_PORT, OfPort::new(value as u32), mask),
            Field::ACTSET_OUTPUT if mask == field.exact_mask() => {
                self.merge(field, OfPort::new(value as u32).get().into(), mask)
            }
            Field::VLAN_VID => self.merge(Field::VLAN_TCI, value, mask),
            Field::VLAN_PCP => self.merge(Field::VLAN_TCI, value << 13, mask << 13),
            Field::IP_TOS => self.merge(Field::IP_DSCP, value >> 2, mask >> 2),
            _ => self.merge(field, value, mask),
        }
    }

    fn merge(self, field: Field, value: u128, mask: u128) -> Self {
        let old = self.split().find(|(other, _)| *other == Some(field));
        let (old_value, old_mask) = match old.map(|(_, entry)| term(entry)) {
            Some(Term::Known { value, mask, .. }) => (value, mask),
            Some(_) => return self,
            None => (0, 0),
        };
        let value = old_value & !mask | value;
        let mut mask = old_mask | mask;
        if field == Field::VLAN_TCI && value == 0 && mask & VLAN_PRESENT != 0 {
            // A packet with no tag has no priority, and OpenFlow 1.4 cannot report a match on it.
            mask &= !VLAN_PRIORITY;
        }
        if mask == 0 { self } else { self.store(field, value, mask) }
    }

    fn store(self, field: Field, value: u128, mask: u128) -> Self {
        let masked = mask != field.exact_mask();
        let size = field.size_of(if masked { mask } else { value });
        let header = field.header(masked, if masked { 2 * size } else { size });
        let mask = mask.to_be_bytes();
        let mask = if masked { &mask[16 - size..] } else { &[] };
        self.replace(field, &[&header, &value.to_be_bytes()[16 - size..], mask])
    }

    fn oversized(self, field: Field, value: u128) -> Self {
        let header = field.header(true, OVERSIZED);
        self.replace(field, &[&header, &[0], &value.to_be_bytes()])
    }

    /// Puts the concatenation of `pieces` where the entry for `field` is or belongs.
    fn replace(self, field: Field, pieces: &[&[u8]]) -> Self {
        let (mut start, mut end) = (0, 0);
        for (other, entry) in self.split() {
            match other {
                Some(other) if other < field => start += entry.len(),
                Some(other) if other == field => {}
                _ => break,
            }
            end += entry.len();
        }
        let added: usize = pieces.iter().map(|piece| piece.len()).sum();
        let mut entries = Vec::with_capacity(self.entries.len() - (end - start) + added);
        entries.extend_from_slice(&self.entries[..start]);
        pieces.iter().for_each(|piece| entries.extend_from_slice(piece));
        entries.extend_from_slice(&self.entries[end..]);
        Self { entries: entries.into() }
    }

    fn split(&self) -> impl Iterator<Item = (Option<Field>, &[u8])> {
        let mut rest = &*self.entries;
        std::iter::from_fn(move || {
            let header = *rest.first_chunk::<4>()?;
            let entry = rest.split_off(..4 + usize::from(header[3]))?;
            let field = Field::split_header(entry).map(|(field, _)| field);
            let is_ordinary = |field: &Field| {
                !field.is_tunnel_option() || !matches!(term(entry), Term::Option { .. })
            };
            Some((field.filter(is_ordinary), entry))
        })
    }
}

fn term(entry: &[u8]) -> Term<'_> {
    let Some((field, payload)) = Field::split_header(entry) else { return Term::Unknown(entry) };
    let is_masked = entry[2] & 1 == 1;
    if is_masked && payload.len() == OVERSIZED {
        return Term::Oversized { field, value: big_endian(payload) };
    }
    let (value, mask) = payload.split_at(payload.len() >> u8::from(is_masked));
    if value.len() > 16 || field.is_tunnel_option() && mask == [0] {
        return Term::Option { field, value, mask: is_masked.then_some(mask) };
    }
    let mask = if is_masked { big_endian(mask) } else { field.exact_mask() };
    Term::Known { field, value: big_endian(value), mask }
}

/// The number in the last sixteen bytes, or fewer, of `bytes`.
pub(crate) fn big_endian(bytes: &[u8]) -> u128 {
    bytes.iter().fold(0, |number, &byte| number << 8 | u128::from(byte))
}
