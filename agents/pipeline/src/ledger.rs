//! The ledger of the agent's flows.

use ovs_lib::flow::{Cookie, FlowOwner};

use crate::Owner;
use crate::tables::COOKIE;

/// One bridge's desired flows, by [`Owner`]. Every flow gets the agent's [`COOKIE`].
pub type Ledger = ovs_lib::flow::Ledger<Owner>;

impl FlowOwner for Owner {
    const COOKIE: Cookie = COOKIE;
}
