//! The action by which the switch adds flows itself.

use super::{Cookie, Field, Subfield, TableId, Value};

/// The arguments of `learn(...)`: a template for a flow, filled in from the packet.
///
/// ```
/// use ovs_lib::flow::{Action, Field, Learn, TableId};
///
/// let learn: Action = Learn::new(TableId(20), 1)
///     .hard_timeout(300)
///     .match_field(Field::ETH_DST, Field::ETH_SRC)
///     .output(Field::IN_PORT)
///     .into();
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct Learn {
    /// The table of the new flows.
    pub table: TableId,
    /// Their priority.
    pub priority: u16,
    /// Their cookie.
    pub cookie: Cookie,
    /// Their idle timeout in seconds, or 0.
    pub idle_timeout: u16,
    /// Their hard timeout in seconds, or 0.
    pub hard_timeout: u16,
    /// Their idle timeout once a TCP FIN or RST is seen, or 0.
    pub fin_idle_timeout: u16,
    /// Their hard timeout once a TCP FIN or RST is seen, or 0.
    pub fin_hard_timeout: u16,
    /// Whether the controller is told when one is removed.
    pub send_flow_removed: bool,
    /// Whether they are deleted with the last flow that learns into this table with this cookie.
    pub delete_learned: bool,
    /// How many flows with this cookie the table may hold, or 0 for any number.
    pub limit: u32,
    /// One bit that is set if the flow was learned, and cleared if the limit forbade it.
    pub result: Option<Subfield>,
    /// Their matches and actions.
    pub specs: Vec<LearnSpec>,
}

/// One match or action of a learned flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum LearnSpec {
    /// The flow matches these bits against the source.
    Match(Subfield, LearnSource),
    /// The flow loads these bits from the source.
    Load(Subfield, LearnSource),
    /// The flow outputs to the port that these bits of the present packet name.
    Output(Subfield),
}

/// Where a learned flow gets a constant from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum LearnSource {
    /// The packet that it is learned from.
    Packet(Subfield),
    /// The template.
    Constant(u128),
}

impl Learn {
    /// A template for flows in a table, at a priority.
    pub fn new(table: TableId, priority: u16) -> Self {
        Self { table, priority, ..Self::default() }
    }

    /// Gives the flows a cookie.
    #[must_use]
    pub fn cookie(self, cookie: Cookie) -> Self {
        Self { cookie, ..self }
    }

    /// Removes a flow that has been unused for so many seconds.
    #[must_use]
    pub fn idle_timeout(self, idle_timeout: u16) -> Self {
        Self { idle_timeout, ..self }
    }

    /// Removes a flow so many seconds after it was last learned.
    #[must_use]
    pub fn hard_timeout(self, hard_timeout: u16) -> Self {
        Self { hard_timeout, ..self }
    }

    /// Learns no more than so many flows.
    #[must_use]
    pub fn limit(self, limit: u32) -> Self {
        Self { limit, ..self }
    }

    /// The flows match `dst` against what `src` holds now.
    #[must_use]
    pub fn match_field(self, dst: impl Into<Subfield>, src: impl Into<Subfield>) -> Self {
        self.spec(LearnSpec::Match(dst.into(), LearnSource::Packet(src.into())))
    }

    /// The flows match `dst` against a constant.
    #[must_use]
    pub fn match_value(self, dst: impl Into<Subfield>, value: impl Into<Value>) -> Self {
        self.spec(LearnSpec::Match(dst.into(), LearnSource::Constant(value.into().0)))
    }

    /// The flows load `dst` with what `src` holds now.
    #[must_use]
    pub fn load_field(self, dst: impl Into<Subfield>, src: impl Into<Subfield>) -> Self {
        self.spec(LearnSpec::Load(dst.into(), LearnSource::Packet(src.into())))
    }

    /// The flows load `dst` with a constant.
    #[must_use]
    pub fn load_value(self, dst: impl Into<Subfield>, value: impl Into<Value>) -> Self {
        self.spec(LearnSpec::Load(dst.into(), LearnSource::Constant(value.into().0)))
    }

    /// The flows output to the port that `src` names now.
    #[must_use]
    pub fn output(self, src: impl Into<Subfield>) -> Self {
        self.spec(LearnSpec::Output(src.into()))
    }

    /// Every field that the template names.
    pub(crate) fn fields(&self) -> impl Iterator<Item = Field> {
        let of_spec = |spec: &LearnSpec| match *spec {
            LearnSpec::Match(dst, source) | LearnSpec::Load(dst, source) => match source {
                LearnSource::Packet(src) => [dst, src],
                LearnSource::Constant(_) => [dst; 2],
            },
            LearnSpec::Output(src) => [src; 2],
        };
        self.specs.iter().flat_map(of_spec).chain(self.result).map(Subfield::field)
    }

    fn spec(mut self, spec: LearnSpec) -> Self {
        self.specs.push(spec);
        self
    }
}
