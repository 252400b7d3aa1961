//! The connection-tracking action.

use std::net::IpAddr;

use derive_more::From;

use super::{Action, Field, Subfield, TableId};

/// The arguments of `ct(...)`. The flow must match IPv4 or IPv6.
///
/// ```
/// use ovs_lib::flow::{Action, Ct, Field, Subfield};
///
/// let zone = Subfield::new(Field::reg(6), 0, 16);
/// let revoke: Action = Ct::new().commit().zone(zone).exec([Action::set(Field::CT_MARK, 1)]).into();
/// assert_eq!(revoke.nested().len(), 1);
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct Ct {
    /// Whether the connection is recorded.
    pub commit: bool,
    /// Whether a connection that runs the other way is replaced. Needs `commit`.
    pub force: bool,
    /// The table in which a copy of the packet goes on, with its state filled in.
    pub table: Option<TableId>,
    /// The zone.
    pub zone: CtZone,
    /// The control port of a protocol helper (21 for FTP, 69 for TFTP), or 0 for none.
    pub alg: u16,
    /// Writes to the connection's mark and label, and any [`Action::Nat`].
    pub exec: Vec<Action>,
}

impl Ct {
    /// A look-up in zone 0 that changes nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Records the connection.
    #[must_use]
    pub fn commit(self) -> Self {
        Self { commit: true, ..self }
    }

    /// Records the connection, replacing one that runs the other way.
    #[must_use]
    pub fn force(self) -> Self {
        Self { commit: true, force: true, ..self }
    }

    /// Goes on in a table.
    #[must_use]
    pub fn table(self, table: TableId) -> Self {
        Self { table: Some(table), ..self }
    }

    /// Uses a zone: a number, or 16 bits of a field.
    #[must_use]
    pub fn zone(self, zone: impl Into<CtZone>) -> Self {
        Self { zone: zone.into(), ..self }
    }

    /// Uses the helper for the protocol with this control port.
    #[must_use]
    pub fn alg(self, alg: u16) -> Self {
        Self { alg, ..self }
    }

    /// Adds actions on the connection.
    #[must_use]
    pub fn exec(mut self, actions: impl IntoIterator<Item = Action>) -> Self {
        self.exec.extend(actions);
        self.exec.shrink_to_fit();
        self
    }

    /// Translates addresses.
    #[must_use]
    pub fn nat(self, nat: Nat) -> Self {
        self.exec([Action::Nat(Box::new(nat))])
    }
}

/// Which of the tracker's separate tables of connections is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, From)]
pub enum CtZone {
    /// The zone with this number.
    #[from]
    Fixed(u16),
    /// The zone whose number is in these 16 bits.
    #[from(Subfield, Field)]
    From(Subfield),
}

impl Default for CtZone {
    fn default() -> Self {
        Self::Fixed(0)
    }
}

/// The arguments of `nat(...)`. The default applies the translation that a connection has.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct Nat {
    /// Which end of a new connection is translated.
    pub side: Option<NatSide>,
    /// The first and last address to choose from.
    pub addresses: Option<(IpAddr, IpAddr)>,
    /// The first and last port to choose from. Needs `addresses`.
    pub ports: Option<(u16, u16)>,
    /// Whether a client keeps its address across reboots of the host.
    pub persistent: bool,
    /// Whether ports are chosen by a hash.
    pub hash: bool,
    /// Whether ports are chosen at random.
    pub random: bool,
}

/// An end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum NatSide {
    /// The end that began it.
    Source,
    /// The other end.
    Destination,
}

impl Nat {
    /// Translates one end of new connections to an address.
    pub fn to(side: NatSide, address: IpAddr) -> Self {
        Self { side: Some(side), addresses: Some((address, address)), ..Self::default() }
    }
}
