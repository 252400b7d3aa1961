//! Follows a packet from one end to the other, by this host's state and the server's facts. Pure.
//!
//! ```text
//! ends ─► sender ─► filter ─► segment ─┬─► filter ─► receiver
//!                                ▲     ├─► router ───────────────┐
//!                                │     └─► floating IP ─► router ┤
//!                                └───────────────────────────────┘
//! ```
//!
//! A guest is taken to route as its subnet says, and to answer for its port's addresses.

mod account;
mod ends;
mod facts;
mod filter;
mod floating;
mod hosts;
mod local;
mod router;
mod segment;
mod sender;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use agent_rpc::resources::Port;
use neutron_types::MacAddr;

pub(crate) use self::account::{Account, Goal, Leg, Stage, Step, Verdict};
pub(crate) use self::facts::{Facts, Need, Pulled};
pub(crate) use self::filter::rule_text;
pub(crate) use self::local::{Entry, Exit, Local, Plugged};
use crate::tools::Explain;

/// Stands for the MAC address of a machine that Neutron does not know.
const STRANGER: MacAddr = MacAddr::new([2, 0, 0, 0, 0, 1]);

#[derive(Debug)]
pub(crate) enum Outcome {
    Judged(Account),
    /// It must be run again with these facts.
    Needs(BTreeSet<Need>),
    /// The question is at fault.
    Invalid(String),
}

/// Why the packet is followed no further.
#[derive(Debug)]
enum Stop {
    Drop(Stage, Step),
    /// This cannot be seen.
    Unknown(String),
    /// A fact has been asked for.
    Pending,
    Invalid(String),
}

/// Where a frame is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Place<'a> {
    Host(&'a str),
    /// On a physical network, beyond the hosts.
    Wire,
    Unknown,
}

/// Who puts a frame on a network.
#[derive(Debug, Clone, Copy)]
struct Origin<'a> {
    place: Place<'a>,
    port: Option<&'a Port>,
    mac: MacAddr,
}

/// One attempt to follow the packet.
struct Walk<'a> {
    local: &'a dyn Local,
    plugged: Vec<Plugged<'a>>,
    facts: &'a Facts,
    needs: BTreeSet<Need>,
    account: Account,
    sender: Option<&'a Port>,
    /// The port that the question names as the receiver.
    receiver: Option<&'a Port>,
    routers_passed: usize,
    has_met_extensions: bool,
    /// Whether the packet went somewhere that may give it another source.
    may_be_translated: bool,
}

pub(crate) fn follow(question: &Explain, local: &dyn Local, facts: &Facts) -> Outcome {
    let mut walk = Walk {
        local,
        plugged: local.plugged(),
        facts,
        needs: BTreeSet::new(),
        account: Account::default(),
        sender: None,
        receiver: None,
        routers_passed: 0,
        has_met_extensions: false,
        may_be_translated: false,
    };
    match walk.answer(question) {
        Ok(()) => {}
        Err(Stop::Drop(stage, step)) => {
            walk.account.steps.push(step);
            walk.account.dropped_at = Some(stage);
        }
        Err(Stop::Unknown(what)) => walk.account.miss(what),
        Err(Stop::Pending) => return Outcome::Needs(walk.needs),
        Err(Stop::Invalid(error)) => return Outcome::Invalid(error),
    }
    Outcome::Judged(walk.account)
}

impl Stop {
    fn drop(stage: Stage, text: String) -> Self {
        Self::Drop(stage, Step { text, ..Step::default() })
    }
}

impl<'a> Origin<'a> {
    fn stranger(place: Place<'a>) -> Self {
        Self { place, port: None, mac: STRANGER }
    }
}

impl<'a> Walk<'a> {
    fn ask(&mut self, need: Need) -> Result<&'a Pulled, Stop> {
        match self.facts.get(&need) {
            Some(answer) => answer.map_err(|cause| Stop::Unknown(format!("{need}: {cause}"))),
            None => {
                self.needs.insert(need);
                Err(Stop::Pending)
            }
        }
    }

    /// Notes what cannot be seen, where the packet can be followed without it.
    fn tolerate<T>(&mut self, outcome: Result<T, Stop>) -> Result<Option<T>, Stop> {
        match outcome {
            Err(Stop::Unknown(what)) => {
                self.account.miss(what);
                Ok(None)
            }
            other => other.map(Some),
        }
    }
}
