//! Lists of actions that flows can share, choose among, or fail over between.

use strum::{Display, EnumString, FromRepr};

use super::{Action, Field, GroupId, InvalidFlow, OfPort, wire};

/// An entry of the group table, which [`Action::Group`] runs. It prints and parses as the text of
/// `ovs-ofctl add-group` and `dump-groups`.
///
/// ```
/// use ovs_lib::flow::{Action, Bucket, Group, GroupId, GroupKind, OfPort};
///
/// let to = |port| Bucket::new([Action::output(OfPort::new(port))]);
/// let group = Group::new(GroupId(1), GroupKind::Select, [to(1), to(2).weight(3)]);
/// assert_eq!(group, "group_id=1,type=select,bucket=output:1,bucket=weight:3,output:2".parse()?);
/// # Ok::<(), ovs_lib::flow::ParseFlowError>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Group {
    /// Its number.
    pub id: GroupId,
    /// Which of its buckets a packet goes through.
    pub kind: GroupKind,
    /// Its buckets.
    pub buckets: Vec<Bucket>,
    /// How a select group chooses, if its text said so. Only OpenFlow 1.5 can carry this, so a
    /// group that has it cannot be sent, and a dump from a `Connection` never shows it.
    pub selection: Option<Selection>,
}

/// Which of a group's buckets a packet goes through.
///
/// It prints and parses as its name in `ovs-ofctl`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumString, FromRepr)]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
pub enum GroupKind {
    /// Each bucket gets a copy.
    All = 0,
    /// One live bucket, chosen by weight and by a hash of the packet.
    Select = 1,
    /// The only bucket.
    Indirect = 2,
    /// The first live bucket. Each must watch a port or a group.
    #[strum(serialize = "ff")]
    FastFailover = 3,
}

/// One list of actions in a group.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Bucket {
    /// Its share of a select group's packets. It is 1 in any other group.
    pub weight: u16,
    /// The port that must be up for the bucket to be live.
    pub watch_port: Option<OfPort>,
    /// The group that must have a live bucket for this one to be live.
    pub watch_group: Option<GroupId>,
    /// Its actions. The switch runs them as an action set, whose order is fixed.
    pub actions: Vec<Action>,
}

/// How a select group chooses a bucket; see [`Group::selection`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Selection {
    /// `hash` or `dp_hash`.
    pub method: String,
    /// The method's parameter.
    pub parameter: u64,
    /// The fields that `hash` reads, each with its mask if it has one.
    pub fields: Vec<(Field, Option<u128>)>,
}

impl Group {
    /// The group with these parts.
    pub fn new(id: GroupId, kind: GroupKind, buckets: impl IntoIterator<Item = Bucket>) -> Self {
        Self { id, kind, buckets: buckets.into_iter().collect(), selection: None }
    }

    /// Checks that the group can be sent and read back unchanged, as every commit does.
    pub fn check(&self) -> Result<(), InvalidFlow> {
        wire::put_group(&mut Vec::new(), self)
    }
}

impl Bucket {
    /// A bucket of weight 1 that is always live.
    pub fn new(actions: impl IntoIterator<Item = Action>) -> Self {
        let actions = actions.into_iter().collect();
        Self { weight: 1, watch_port: None, watch_group: None, actions }
    }

    /// Sets its share of a select group's packets.
    #[must_use]
    pub fn weight(self, weight: u16) -> Self {
        Self { weight, ..self }
    }

    /// Makes it live only while a port is up.
    #[must_use]
    pub fn watch_port(self, port: OfPort) -> Self {
        Self { watch_port: Some(port).filter(|&port| port != OfPort::ANY), ..self }
    }

    /// Makes it live only while a group has a live bucket.
    #[must_use]
    pub fn watch_group(self, group: GroupId) -> Self {
        Self { watch_group: Some(group).filter(|group| group.0 != u32::MAX), ..self }
    }
}
