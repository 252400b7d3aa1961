//! What a flow does to a packet.

use derive_more::From;

use super::matches::VLAN_PRESENT;
use super::value::ones;
use super::{
    Bundle, Controller, Ct, Encap, Field, GroupId, Learn, MeterId, Multipath, Nat, OfPort, Sample,
    Subfield, TableId, Value,
};

/// An action or an instruction. A flow lists them as `ovs-ofctl` does: a [`Meter`](Self::Meter)
/// first, then the actions, then [`ClearActions`](Self::ClearActions),
/// [`WriteActions`](Self::WriteActions), [`WriteMetadata`](Self::WriteMetadata) and
/// [`GotoTable`](Self::GotoTable). An empty list drops the packet.
///
/// Each effect has one form: `load`, `set_field`, `set_tunnel` and `mod_dl_src` are all
/// [`SetField`](Self::SetField).
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, From)]
#[non_exhaustive]
pub enum Action {
    /// Sends the packet out of a port.
    Output(OfPort),
    /// Sends the packet out of the port whose number is in these bits.
    OutputFrom(Subfield),
    /// Sends the start of the packet to the controller; see [`Action::controller`].
    #[non_exhaustive]
    Controller {
        /// How many bytes are sent.
        max_len: u16,
    },
    /// Sends the packet to the controller with userdata, a meter or another argument. Make it
    /// from a [`Controller`], which has the plainer form if that suffices.
    ToController(Box<Controller>),
    /// Adds a VLAN tag with this Ethernet type; see [`Action::push_vlan`].
    PushVlan(u16),
    /// Removes the outer VLAN tag. The switch insists that the flow match or push one.
    PopVlan,
    /// Writes a constant; see [`Action::set`] and [`Action::load`].
    SetField(SetField),
    /// Copies bits between two runs of one width; see [`Action::copy`].
    Move {
        /// The bits that are read.
        src: Subfield,
        /// The bits that are written.
        dst: Subfield,
    },
    /// Saves bits on the packet's stack; see [`Action::push`].
    Push(Subfield),
    /// Writes the top of the stack to these bits, and takes it off; see [`Action::pop`].
    Pop(Subfield),
    /// Runs a table, then goes on with the next action; see [`Action::resubmit`].
    Resubmit {
        /// The input port for the look-up; [`OfPort::IN_PORT`] keeps the real one.
        port: OfPort,
        /// The table, or `None` for the current one.
        table: Option<TableId>,
    },
    /// Passes the packet through the connection tracker; see [`Ct`].
    #[from(Ct)]
    Ct(Box<Ct>),
    /// Forgets what the connection tracker said about the packet.
    CtClear,
    /// Translates addresses. Valid only inside a [`Ct`].
    Nat(Box<Nat>),
    /// Satisfies one clause of a conjunctive match; see [`Action::conjunction`].
    Conjunction {
        /// The `conj_id` that is matched once every clause is satisfied.
        id: u32,
        /// This clause, counted from 1.
        clause: u8,
        /// The number of clauses, from 2 to 64.
        clauses: u8,
    },
    /// Adds a flow built from the packet; see [`Learn`].
    #[from(Learn)]
    Learn(Box<Learn>),
    /// Chooses the queue for later outputs.
    SetQueue(u32),
    /// Undoes [`SetQueue`](Self::SetQueue).
    PopQueue,
    /// Lowers the TTL, and stops if it runs out.
    DecTtl,
    /// Does nothing; see [`Action::note`].
    #[non_exhaustive]
    Note {
        /// The note, with its padding.
        bytes: Box<[u8]>,
    },
    /// Runs actions on a copy of the packet and its state.
    Clone(Box<[Action]>),
    /// Runs a [`Group`](super::Group), which must exist.
    Group(GroupId),
    /// Sends the start of the packet out of a port.
    OutputTruncated {
        /// The port.
        port: OfPort,
        /// How many bytes are sent.
        max_len: u32,
    },
    /// As [`Resubmit`](Self::Resubmit), but the look-up uses the addresses and ports of the packet
    /// that began the connection.
    ResubmitOriginal {
        /// The input port for the look-up.
        port: OfPort,
        /// The table, or `None` for the current one.
        table: Option<TableId>,
    },
    /// Ends the pipeline, including the flows that resubmitted the packet.
    Exit,
    /// As [`DecTtl`](Self::DecTtl), and tells the controllers with these ids if the TTL runs out.
    DecTtlTelling(Box<[u16]>),
    /// Adds an MPLS label with this Ethernet type.
    PushMpls(u16),
    /// Removes the outer MPLS label, and leaves this Ethernet type.
    PopMpls(u16),
    /// Lowers the TTL of the outer MPLS label.
    DecMplsTtl,
    /// Lowers the TTL of the network service header.
    DecNshTtl,
    /// Adds a header; see [`Encap`].
    #[from(Encap)]
    Encap(Box<Encap>),
    /// Removes the outer header, and leaves this [packet type](Field::PACKET_TYPE).
    /// [`Action::DECAP`] leaves the type that the header names.
    Decap(u32),
    /// Removes a [tunnel option](Field::tun_metadata).
    DeleteField(Field),
    /// Shortens the flow's own timeouts once a TCP FIN or RST is seen.
    FinTimeout {
        /// The new idle timeout in seconds, or 0 for no change.
        idle: u16,
        /// The new hard timeout in seconds, or 0 for no change.
        hard: u16,
    },
    /// Sets a bit if the packet is longer than so many bytes, and otherwise clears it.
    CheckLarger {
        /// The length.
        length: u16,
        /// The bit.
        result: Subfield,
    },
    /// Chooses a link by a hash; see [`Multipath`].
    #[from(Multipath)]
    Multipath(Box<Multipath>),
    /// Chooses a live port; see [`Bundle`].
    #[from(Bundle)]
    Bundle(Box<Bundle>),
    /// Reports some packets to a collector; see [`Sample`].
    Sample(Box<Sample>),
    /// Empties the action set, after every action.
    ClearActions,
    /// Adds to the action set, which runs when the pipeline ends.
    WriteActions(Box<[Action]>),
    /// Passes the packet through a meter, before any action.
    Meter(MeterId),
    /// Writes bits of [`Field::METADATA`], after every action.
    WriteMetadata {
        /// The new bits.
        value: u64,
        /// Which bits are written.
        mask: u64,
    },
    /// Goes on in a later table, last of all.
    GotoTable(TableId),
    /// An action that has no name here. It is sent back exactly as it came.
    #[non_exhaustive]
    Unknown {
        /// The whole action, from its type on.
        bytes: Box<[u8]>,
    },
    /// An instruction that has no name here. It is sent back exactly as it came.
    #[non_exhaustive]
    UnknownInstruction {
        /// The whole instruction, from its type on.
        bytes: Box<[u8]>,
    },
}

impl Action {
    /// Hands the packet to the bridge's MAC-learning switch.
    pub const NORMAL: Self = Self::Output(OfPort::NORMAL);

    /// `decap()`.
    pub const DECAP: Self = Self::Decap(0xfffe);

    /// `output:PORT`.
    pub const fn output(port: OfPort) -> Self {
        Self::Output(port)
    }

    /// `output:FIELD[]`.
    pub fn output_from(bits: impl Into<Subfield>) -> Self {
        Self::OutputFrom(bits.into())
    }

    /// Sends up to `max_len` bytes of the packet to the controller; `u16::MAX` sends it all.
    pub const fn controller(max_len: u16) -> Self {
        match max_len {
            u16::MAX => Self::Output(OfPort::CONTROLLER),
            _ => Self::Controller { max_len },
        }
    }

    /// `resubmit(,TABLE)`.
    pub const fn resubmit(table: TableId) -> Self {
        Self::Resubmit { port: OfPort::IN_PORT, table: Some(table) }
    }

    /// Adds an 802.1Q tag.
    pub const fn push_vlan() -> Self {
        Self::PushVlan(super::eth_type::VLAN)
    }

    /// Changes the id in a VLAN tag. The switch insists that the flow match or push one.
    pub fn set_vlan(id: impl Into<Value>) -> Self {
        Self::load(Field::VLAN_VID, id)
    }

    /// Sets the tunnel key.
    pub fn set_tunnel(key: impl Into<Value>) -> Self {
        Self::set(Field::TUN_ID, key)
    }

    /// `set_field:VALUE->FIELD`.
    pub fn set(field: Field, value: impl Into<Value>) -> Self {
        Self::set_masked(field, value, u128::MAX)
    }

    /// `set_field:VALUE/MASK->FIELD`: writes the bits that are set in `mask`.
    pub fn set_masked(field: Field, value: impl Into<Value>, mask: impl Into<Value>) -> Self {
        let mask = mask.into().0;
        let mut value = value.into().0 & mask;
        if field == Field::VLAN_VID {
            value &= !VLAN_PRESENT;
        }
        let full = ones(field.width());
        Self::SetField(match (field, mask & full) {
            (Field::IP_TOS, 0xff) if value & 3 == 0 => {
                SetField::new(Field::IP_DSCP, value >> 2, ones(6))
            }
            (_, mask) => SetField::new(field, value, mask),
        })
    }

    /// `load:VALUE->FIELD[A..B]`.
    pub fn load(bits: impl Into<Subfield>, value: impl Into<Value>) -> Self {
        let (bits, value) = (bits.into(), value.into().0);
        match bits.place(value) {
            Some((value, mask)) => Self::set_masked(bits.field(), value, mask),
            // A value that lies outside its mask is refused when the flow is checked.
            None => Self::SetField(SetField::new(bits.field(), value, 0)),
        }
    }

    /// `move:SRC->DST`.
    pub fn copy(src: impl Into<Subfield>, dst: impl Into<Subfield>) -> Self {
        Self::Move { src: src.into(), dst: dst.into() }
    }

    /// `push:FIELD[]`.
    pub fn push(bits: impl Into<Subfield>) -> Self {
        Self::Push(bits.into())
    }

    /// `pop:FIELD[]`.
    pub fn pop(bits: impl Into<Subfield>) -> Self {
        Self::Pop(bits.into())
    }

    /// `conjunction(ID,CLAUSE/CLAUSES)`, with clauses counted from 1.
    pub const fn conjunction(id: u32, clause: u8, clauses: u8) -> Self {
        Self::Conjunction { id, clause, clauses }
    }

    /// A note. The wire has no length for it, so it is padded with zeros to 6, 14, 22... bytes.
    pub fn note(note: &[u8]) -> Self {
        let mut bytes = note.to_vec();
        bytes.resize((note.len() + 10).next_multiple_of(8) - 10, 0);
        Self::Note { bytes: bytes.into() }
    }

    /// The actions that this one holds: those of a `clone`, a `write_actions` or a `ct`'s `exec`.
    pub fn nested(&self) -> &[Self] {
        match self {
            Self::Clone(actions) | Self::WriteActions(actions) => actions,
            Self::Ct(ct) => &ct.exec,
            _ => &[],
        }
    }

    /// Visits every `learn` in a list, nested ones too.
    pub(crate) fn each_learn(actions: &[Self], visit: &mut impl FnMut(&Learn)) {
        for action in actions {
            match action {
                Self::Learn(learn) => visit(learn),
                _ => Self::each_learn(action.nested(), visit),
            }
        }
    }
}

/// A constant, and the bits of a field that it is written to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SetField(Bits);

/// Nearly every write fits 64 bits, and only the rest pay for more.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Bits {
    Narrow(Field, u64, u64),
    Wide(Field, Box<(u128, u128)>),
}

impl SetField {
    fn new(field: Field, value: u128, mask: u128) -> Self {
        Self(match (value.try_into(), mask.try_into()) {
            (Ok(value), Ok(mask)) => Bits::Narrow(field, value, mask),
            _ => Bits::Wide(field, Box::new((value, mask))),
        })
    }

    /// The field that is written.
    pub fn field(&self) -> Field {
        let (Bits::Narrow(field, ..) | Bits::Wide(field, _)) = self.0;
        field
    }

    /// The new bits, in their place in the field.
    pub fn value(&self) -> u128 {
        match &self.0 {
            Bits::Narrow(_, value, _) => (*value).into(),
            Bits::Wide(_, wide) => wide.0,
        }
    }

    /// Which bits are written.
    pub fn mask(&self) -> u128 {
        match &self.0 {
            Bits::Narrow(_, _, mask) => (*mask).into(),
            Bits::Wide(_, wide) => wide.1,
        }
    }

    /// The bits that are written, if they are one run.
    pub(super) fn subfield(&self) -> Option<Subfield> {
        let mask = self.mask();
        let (offset, width) = (mask.trailing_zeros(), mask.count_ones());
        let bits = Subfield::try_new(self.field(), offset as u16, width as u16)?;
        (mask >> offset == ones(bits.width())).then_some(bits)
    }
}
