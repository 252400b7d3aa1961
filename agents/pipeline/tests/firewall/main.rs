//! The firewall's compilers against its reference evaluator, and their costs and limits.

mod cases;
mod hybrid;
mod kernel;
mod limits;
mod openflow;
mod switch;
mod switching;
mod tracker;

use agent_pipeline::firewall::Policy;
use agent_pipeline::{Ledger, Owner, integration};

/// An integration bridge with no firewall yet.
fn bridge(policy: &Policy) -> Ledger {
    let mut ledger = Ledger::default();
    let is_closed = policy.settings().flows_switch_everything();
    ledger
        .set(Owner::Base, if is_closed { integration::closed_base() } else { integration::base() });
    ledger
}
