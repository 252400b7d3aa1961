//! The registers that carry a packet through the filter. Neutron's agent uses none of them.
//!
//! Every flow that Neutron's agent would not overwrite requires a [`Stage`], and only flows that
//! it does overwrite load the first one. So when it takes a port back, ours go inert for that port.

use ovs_lib::flow::{Action, Ct, Field, Match, Subfield, TableId};

use crate::firewall::Direction;
use crate::tables::{REG_VLAN, int};

const STATE: Field = Field::reg(0);
const STAGE: Subfield = Subfield::new(STATE, 0, 8);
/// The top bit of the stage, which is set while rules are being searched.
pub(super) const SEARCHING: Subfield = Subfield::new(STATE, 7, 1);
pub(super) const VIEW: Subfield = Subfield::new(STATE, 8, 2);
/// Set once a rule of the present port has matched.
pub(super) const GRANTED: Subfield = Subfield::new(STATE, 10, 1);
/// All of the above: what begins afresh at each port.
const PER_PORT: Subfield = Subfield::new(STATE, 0, 11);
/// Set once this pipeline has tracked the packet. `ct_state` alone may be another zone's.
pub(super) const TRACKED: Subfield = Subfield::new(STATE, 11, 1);
/// Set on each copy of a packet that goes to several ports.
pub(super) const COPIED: Subfield = Subfield::new(STATE, 12, 1);

/// The id of the group whose rules are being searched. Using ids whole leaves nothing to allocate,
/// so the flows depend on the policy alone and a restart has nothing to recover.
pub(super) const GROUP: Field = Field::xxreg(2);
/// The id of the remote whose members are being searched.
pub(super) const REMOTE: Field = Field::xxreg(3);

/// The conntrack mark of a connection that the rules no longer allow. No verdict here depends on
/// it, but Neutron's agent relies on it after a hand-back.
pub(super) const MARK_REVOKED: u32 = 1;

// Within a stage. All are above any priority that Neutron's agent uses in these tables.
pub(super) const FIRST: u16 = 230;
pub(super) const SECOND: u16 = 220;
pub(super) const THIRD: u16 = 210;
pub(super) const OTHERWISE: u16 = 200;

/// The step that a packet is at. A table holds several, as only the usual tables may be used.
#[derive(Debug, Clone, Copy)]
pub(super) enum Stage {
    /// Sent by a filtered port, and not yet checked.
    Source = 0x01,
    /// From one of the port's MAC addresses, but not one of its IP addresses.
    OwnMac = 0x02,
    /// From one of the port's address pairs.
    OwnAddress = 0x03,
    /// A neighbour advertisement whose target is still to be checked.
    Target = 0x04,
    /// Ready for the rules.
    Rules = 0x05,
    /// Back from the rules.
    Verdict = 0x06,
    /// Through the sender's filter.
    Accepted = 0x07,
    /// Sent by a port with no filter.
    Unfiltered = 0x08,
    /// On its way to a filtered port.
    Arriving = 0x09,
    /// On its way to several ports that share its destination.
    Shared = 0x0a,
    /// Searching a port's groups.
    Port = 0x80,
    /// Searching a group's rules.
    Group = 0x81,
    /// Searching a remote for the peer.
    Member = 0x82,
    /// Searching a group's rules for a remote that includes the peer.
    RemoteRule = 0x83,
}

impl Stage {
    pub(super) fn matches(self) -> Match {
        Match::new().bits(STAGE, self as u8)
    }

    /// Runs this stage in `table`.
    pub(super) fn run(self, table: TableId) -> [Action; 2] {
        [self.load(), Action::resubmit(table)]
    }

    pub(super) fn load(self) -> Action {
        Action::load(STAGE, self as u8)
    }

    /// Begins a port's filter at this stage.
    pub(super) fn begin(self, view: View) -> Action {
        Action::load(PER_PORT, self as u16 | (view as u16) << VIEW.offset())
    }
}

/// The headers that rules are matched against.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum View {
    /// Those of the packet that opened the connection, whichever way this one goes. So a
    /// connection is cut both ways the moment that no rule allows it, with nothing to delete.
    Connection = 0,
    /// The packet's own, at a stateless port.
    Packet = 1,
    /// The packet's own, for ICMP that belongs to no connection and can open none.
    StrayIcmp = 2,
}

impl View {
    pub(super) const ALL: [Self; 3] = [Self::Connection, Self::Packet, Self::StrayIcmp];

    pub(super) fn of_port(stateless: bool) -> Self {
        if stateless { Self::Packet } else { Self::Connection }
    }

    pub(super) fn at(self, stage: Stage) -> Match {
        stage.matches().bits(VIEW, self as u8)
    }
}

pub(super) fn rules_table(direction: Direction) -> TableId {
    match direction {
        Direction::Ingress => int::INGRESS_RULES,
        Direction::Egress => int::EGRESS_RULES,
    }
}

/// The connection tracker, in the zone of the packet's local VLAN.
pub(super) fn conntrack() -> Ct {
    Ct::new().zone(Subfield::new(REG_VLAN, 0, 16))
}

/// Tracks the packet, and goes on in `table`.
pub(super) fn track(table: TableId) -> [Action; 2] {
    [Action::load(TRACKED, 1), conntrack().table(table).into()]
}

/// Any fragment of an IP packet.
pub(super) fn fragment(ip: Match) -> Match {
    ip.masked(Field::IP_FRAG, 1, 1)
}
