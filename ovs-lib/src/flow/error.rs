//! What can be wrong with a flow, or with its text.

use super::matches::MAX_UNKNOWN_FIELDS;
use super::text::MAX_TEXT;
use super::wire::MAX_DEPTH;
use super::{Field, Flow};

/// Why a flow or a group cannot be sent.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum InvalidFlow {
    /// A match has a value that does not fit its field.
    #[error("{value:#x} is too wide for {field}")]
    #[non_exhaustive]
    ValueTooWide {
        /// The field.
        field: Field,
        /// The value.
        value: u128,
    },
    /// A match has a condition that the switch would leave out of a dump: on part of the VLAN
    /// priority, on the priority without a tag, or on `ct_tp_src` or `ct_tp_dst` without a
    /// `ct_nw_proto` above zero.
    #[error("OpenFlow 1.4 cannot report this condition on {field}")]
    #[non_exhaustive]
    Unreportable {
        /// The field.
        field: Field,
    },
    /// An action has impossible arguments, or is in the wrong place.
    #[error("{action} {problem}")]
    #[non_exhaustive]
    Action {
        /// The action, as text.
        action: String,
        /// What is wrong with it.
        problem: &'static str,
    },
    /// A group cannot be sent, for this reason.
    #[error("the group {0}")]
    Group(&'static str),
    /// A ledger has dropped a meter or a group, and has kept this flow, which uses it.
    #[error("it uses a meter or a group that is to be deleted")]
    Dangling,
    /// The flow names table 255.
    #[error("table 255 is reserved")]
    ReservedTable,
    /// Actions are nested too deep.
    #[error("actions are nested more than {MAX_DEPTH} deep")]
    TooDeep,
    /// The flow does not fit a message.
    #[error("it takes more than {} bytes", Flow::MAX_SIZE)]
    TooLong,
}

/// Why text is not a match, an action, a flow or a group. It quotes only the start of a long word.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ParseFlowError {
    /// A word is not the name of a field or of a protocol.
    #[error("{0:?} is not a known field")]
    UnknownField(String),
    /// A word is not the name of an action.
    #[error("{0:?} is not a known action")]
    UnknownAction(String),
    /// A value is malformed or out of range.
    #[error("{text:?} is not valid for {what}")]
    #[non_exhaustive]
    BadValue {
        /// The field, action or setting that the value is for.
        what: String,
        /// The value.
        text: String,
    },
    /// A parenthesis has no partner.
    #[error("parentheses do not balance")]
    Unbalanced,
    /// Actions are nested too deep.
    #[error("actions are nested more than {MAX_DEPTH} deep")]
    TooDeep,
    /// The match, or the list of actions, is longer than any that fits a message.
    #[error("the text is longer than {MAX_TEXT} bytes")]
    TooLong,
    /// A match has more fields than any switch knows.
    #[error("a match has more than {MAX_UNKNOWN_FIELDS} unknown fields")]
    TooManyFields,
    /// A flow has no `actions=`.
    #[error("a flow needs \"actions=\"")]
    MissingActions,
    /// A group has no `group_id` or no `type`.
    #[error("a group needs \"group_id=\" and \"type=\"")]
    IncompleteGroup,
}

impl ParseFlowError {
    pub(super) fn bad(what: &str, text: &str) -> Self {
        Self::BadValue { what: excerpt(what), text: excerpt(text) }
    }
}

pub(super) fn excerpt(text: &str) -> String {
    text.chars().take(100).collect()
}
