//! The registers that carry a packet through the filter. Neutron's agent uses none of them.
//!
//! Every flow that Neutron's agent would not overwrite requires a [`Stage`], and only flows in
//! table 60 load the first one. So when it takes a port back, ours go inert for that port. The flows
//! of a [take-over](super::takeover) are the exception, and lie below all of that agent's.
//!
//! A packet that is in the tracker while the flows are replaced comes back with its old registers.
//! [`Stage::Rules`], [`STATELESS`] and [`TRACKED`] must therefore keep their values between releases.

use ovs_lib::flow::{Action, Ct, Field, Match, Subfield, TableId};

use crate::firewall::{Direction, Family};
use crate::tables::{REG_VLAN, int};

/// Its bits from 24 up say why a packet is [dropped](super::drops).
pub(super) const STATE: Field = Field::reg(0);
const STAGE: Subfield = Subfield::new(STATE, 0, 8);
/// The top bit of the stage, which is set while rules are being searched.
pub(super) const SEARCHING: Subfield = Subfield::new(STATE, 7, 1);
/// The stage, and the flags that begin afresh at each port.
const PER_PORT: Subfield = Subfield::new(STATE, 0, 11);
/// The [`View`] of the search in progress.
const VIEW: Subfield = Subfield::new(STATE, 20, 2);
/// The kind of audience that copies are being made for.
pub(super) const AUDIENCE: Subfield = Subfield::new(STATE, 22, 2);

/// The id of the group whose rules are being searched. Using ids whole leaves nothing to allocate,
/// so the flows depend on the policy alone and a restart has nothing to recover.
pub(super) const GROUP: Field = Field::xxreg(2);
/// The id of the remote whose members are being searched.
pub(super) const REMOTE: Field = Field::xxreg(3);

/// One bit of what is known about a packet.
#[derive(Debug, Clone, Copy)]
pub(super) struct Flag(u8);

/// The port that is judging it has only stateless groups.
pub(super) const STATELESS: Flag = Flag(8);
/// That port's search is so long that it needs an allowance of look-ups to itself.
pub(super) const COSTLY: Flag = Flag(9);
/// A rule of that port has matched.
pub(super) const GRANTED: Flag = Flag(10);
/// This pipeline has tracked it. `ct_state` alone may be another zone's.
pub(super) const TRACKED: Flag = Flag(11);
/// Its source address is still to be learned.
pub(super) const LEARNS: Flag = Flag(12);
/// It is known to hide no control traffic in fragments.
pub(super) const INSPECTED: Flag = Flag(13);
/// A stateful port has judged it, so its connection belongs on record.
pub(super) const RECORDS: Flag = Flag(14);
/// It came from another bridge, and its tag was removed.
pub(super) const FROM_LINK: Flag = Flag(15);
/// It came from a port that has port security, or is Neutron's own.
pub(super) const FROM_MANAGED: Flag = Flag(16);
/// It is going to several places, so nothing done for one may change it for the next.
pub(super) const COPIED: Flag = Flag(17);
/// Its connection has been recorded for an earlier copy.
pub(super) const RECORDED: Flag = Flag(18);
/// Its addresses are, for the moment, those of its connection.
pub(super) const SUBSTITUTED: Flag = Flag(19);

impl Flag {
    pub(super) fn set(self) -> Action {
        Action::load(self.bit(), 1)
    }

    pub(super) fn clear(self) -> Action {
        Action::load(self.bit(), 0)
    }

    pub(super) fn when(self, condition: bool) -> Option<Self> {
        condition.then_some(self)
    }

    fn bit(self) -> Subfield {
        Subfield::new(STATE, self.0, 1)
    }
}

/// Conditions on the registers, and on what every stage asks of a packet.
pub(super) trait Conditions {
    fn is(self, flag: Flag) -> Match;
    fn unless(self, flag: Flag) -> Match;
    fn view(self, view: View) -> Match;
    fn family(self, family: Family) -> Match;
    /// Any fragment of an IP packet.
    fn fragment(self) -> Match;
}

impl Conditions for Match {
    fn is(self, flag: Flag) -> Match {
        self.bits(flag.bit(), 1)
    }

    fn unless(self, flag: Flag) -> Match {
        self.bits(flag.bit(), 0)
    }

    fn view(self, view: View) -> Match {
        self.bits(VIEW, view as u8)
    }

    fn family(self, family: Family) -> Match {
        self.eth_type(family.eth_type())
    }

    fn fragment(self) -> Match {
        self.masked(Field::IP_FRAG, 1, 1)
    }
}

// Priorities within a stage. All are above any that Neutron's agent uses in these tables.
pub(super) const EXCEPTION: u16 = 230;
pub(super) const SPECIFIC: u16 = 220;
pub(super) const GENERAL: u16 = 210;
pub(super) const OTHERWISE: u16 = 200;
// A cached flow gives up the wildcards of every kind of match that a look-up passes on its way down.
// So the next kinds lie below `OTHERWISE`, where the look-ups that do not need them have ended.
/// For flows that match a connection's mark, which an untracked packet does not have.
pub(super) const BY_MARK: u16 = 180;
/// For flows that match the tracker's record of addresses, protocol or ports. These have no prefix
/// trie, and tc can offload no flow that names them.
pub(super) const BY_RECORD: u16 = 150;
/// What is left of a stage that has flows at [`BY_RECORD`].
pub(super) const NOT_BY_RECORD: u16 = 140;

/// The step that a packet is at. A table holds several, as Neutron's agent sweeps only its own.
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
    /// Through the sender's filter, if it has one, and ready to be switched.
    Accepted = 0x07,
    /// Sent by a port with no filter.
    Unfiltered = 0x08,
    /// On its way to a filtered port.
    Arriving = 0x09,
    /// Sent in fragments by a filtered port, and back from the tracker.
    Reassembled = 0x0b,
    /// Telling the tracker of a packet that has been passed.
    Record = 0x0c,
    /// Back from the rules, and perhaps to be logged.
    Searched = 0x0d,
    /// Allowed by no rule, and about to be dropped for a reason that its connection gives.
    Refused = 0x0e,
    /// Unicast, with the place that its destination was last heard from, or 0, in the port register.
    Located = 0x10,
    /// Going to every place that could have an unknown address.
    Elsewhere = 0x11,
    /// Broadcast or multicast.
    Multicast = 0x12,
    /// Going to the whole segment.
    Flood = 0x13,
    /// Going to the whole segment, past every filter.
    Unchecked = 0x14,
    /// Going to a part of a long list of ports, whose number is in the port register.
    Page = 0x15,
    /// About to be copied to filtered ports, and perhaps to be tracked first.
    Track = 0x20,
    /// Being copied to filtered ports.
    Copies = 0x21,
    /// Being copied to one batch of them, whose number is in the port register.
    Batch = 0x22,
    /// Passed by the rules of one class of them.
    Class = 0x23,
    /// Searching a group's rules for any peer.
    AnyPeer = 0x81,
    /// Searching a group's rules for a prefix.
    Prefix = 0x82,
    /// Searching the remotes that a group names.
    Remotes = 0x83,
    /// Searching a remote for the peer.
    Member = 0x84,
    /// Searching a group's rules for a remote that includes the peer.
    RemoteRule = 0x85,
    /// Searching a port's groups. A list too long for one flow goes on in the next three.
    Groups = 0x90,
    Groups2 = 0x91,
    Groups3 = 0x92,
    Groups4 = 0x93,
}

impl Stage {
    pub(super) fn matches(self) -> Match {
        self.among(Match::new())
    }

    pub(super) fn among(self, packets: Match) -> Match {
        packets.bits(STAGE, self as u8)
    }

    /// Runs this stage in `table`.
    pub(super) fn run(self, table: TableId) -> [Action; 2] {
        [self.load(), Action::resubmit(table)]
    }

    pub(super) fn load(self) -> Action {
        Action::load(STAGE, self as u8)
    }

    /// Begins the pipeline at this stage, with only these flags set.
    pub(super) fn enter(self, flags: impl IntoIterator<Item = Flag>) -> Action {
        Action::set(STATE, self.with(flags))
    }

    /// Begins one port's filter at this stage, with only these of its flags set.
    pub(super) fn begin(self, flags: impl IntoIterator<Item = Flag>) -> Action {
        Action::load(PER_PORT, self.with(flags))
    }

    fn with(self, flags: impl IntoIterator<Item = Flag>) -> u32 {
        flags.into_iter().fold(self as u32, |state, flag| state | 1 << flag.0)
    }
}

/// How a rule is matched against a packet.
///
/// Each view asks the same question, whether the rule allows the packet that opened the connection.
/// So a connection is cut both ways the moment that no rule allows it, with nothing to delete.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum View {
    /// By the packet's own headers: it goes the way of the first, or has no connection.
    Request = 1,
    /// By its own headers read backwards, against the rules of the other direction.
    Reply = 2,
    /// By the tracker's record, for a packet that does not show its connection's headers: an ICMP
    /// error, or a fragment on the userspace datapath.
    Record = 3,
}

impl View {
    pub(super) const ALL: [Self; 3] = [Self::Request, Self::Reply, Self::Record];

    pub(super) fn load(self) -> Action {
        Action::load(VIEW, self as u8)
    }

    /// The side whose table holds this view of a rule. In each table the peer is always the same
    /// field, so one prefix trie serves it, and both directions share a member's flow.
    pub(super) fn side(self, rule: Direction) -> Direction {
        if self == Self::Reply { rule.opposite() } else { rule }
    }
}

pub(super) fn rules_table(side: Direction) -> TableId {
    match side {
        Direction::Ingress => int::INGRESS_RULES,
        Direction::Egress => int::EGRESS_RULES,
    }
}

/// The connection tracker, in the zone of the packet's local VLAN.
pub(super) fn conntrack() -> Ct {
    Ct::new().zone(Subfield::new(REG_VLAN, 0, 16))
}

/// Tracks the packet, and goes on at `stage` in `table`.
pub(super) fn track(stage: Stage, table: TableId) -> [Action; 3] {
    [stage.load(), TRACKED.set(), conntrack().table(table).into()]
}
