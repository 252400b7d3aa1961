//! The `explain` subcommand: follows the first packet of a connection across the cloud.
//!
//! ```text
//!               ┌──── facts ◄──── pulls ◄──── needs ────┐
//!               ▼                                       │
//! question ─► judge, in the loop, on this host's state ─┴─► account ─► the switch's trace ─► reply
//! ```
//!
//! The [judge] is pure. When it lacks a fact it names that and stops, and is run again from the
//! start once the fact has been [pulled](pulls). So a question costs the server only what its own
//! path needs, and nothing is kept once the reply has gone. The loop never waits: not for the server,
//! nor for the listing of iptables, nor for the trace.

pub(crate) mod judge;
mod pulls;
mod reply;
mod trace;

use std::time::Duration;

use agent_pipeline::firewall::Policy;
use agent_rpc::PluginClient;
use agent_runtime::Causes;
use agent_runtime::admin::{Reply, Responder};
use ovs_lib::control::Control;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

use self::judge::{Account, Facts, Local, Outcome};
use crate::hybrid::{Hybrid, Listing};
use crate::tools::Explain;

const MAX_INQUIRIES: usize = 8;
/// How long after a question iptables may still be listed. With the switch's trace, this stays within
/// the time that a client waits.
const LISTING_DEADLINE: Duration = Duration::from_secs(12);

/// A question, and what the server has said for it so far.
pub(crate) struct Inquiry {
    question: Explain,
    facts: Facts,
    asked_at: Instant,
    responder: Responder<Result<Reply, String>>,
}

/// An inquiry whose packet has been followed as far as it can be.
pub(crate) struct Judged {
    account: Account,
    responder: Responder<Result<Reply, String>>,
    deadline: Instant,
    /// The rules of iptables, or why they could not be listed.
    listing: Option<Result<Listing, String>>,
}

/// An inquiry that needs the loop for its next step.
pub(crate) enum Pending {
    Unjudged(Box<Inquiry>),
    Judged(Box<Judged>),
}

/// The inquiries that are waiting for the server, iptables or the switch.
#[derive(Default)]
pub(crate) struct Inquiries(JoinSet<Option<Pending>>);

impl Inquiry {
    pub(crate) fn new(question: Explain, responder: Responder<Result<Reply, String>>) -> Box<Self> {
        Box::new(Self { question, facts: Facts::default(), asked_at: Instant::now(), responder })
    }
}

impl Inquiries {
    /// An inquiry that has what it waited for. It is cancel safe.
    pub(crate) async fn next(&mut self) -> Pending {
        while let Some(finished) = self.0.join_next().await {
            if let Ok(Some(inquiry)) = finished {
                return inquiry;
            }
        }
        std::future::pending().await
    }

    /// Judges an inquiry. One that needs more facts comes back from [`next`](Self::next).
    pub(crate) fn advance(
        &mut self,
        mut inquiry: Box<Inquiry>,
        local: &dyn Local,
        plugin: PluginClient,
    ) -> Option<Box<Judged>> {
        if self.0.len() >= MAX_INQUIRIES {
            inquiry.responder.send(Err("too many questions are waiting".into()));
            return None;
        }
        match judge::follow(&inquiry.question, local, &inquiry.facts) {
            Outcome::Judged(account) => {
                let (responder, deadline) =
                    (inquiry.responder, inquiry.asked_at + LISTING_DEADLINE);
                return Some(Box::new(Judged { account, responder, deadline, listing: None }));
            }
            Outcome::Invalid(error) => inquiry.responder.send(Err(error)),
            Outcome::Needs(needs) => {
                self.0.spawn(async move {
                    pulls::fetch(&plugin, needs, &mut inquiry.facts, inquiry.asked_at).await;
                    Some(Pending::Unjudged(inquiry))
                });
            }
        }
        None
    }

    /// Holds iptables against the policy, and says how it differs, if it does. An inquiry that needs
    /// a listing for that comes back from [`next`](Self::next).
    pub(crate) fn inspect(
        &mut self,
        mut judged: Box<Judged>,
        iptables: Option<&Hybrid>,
        policy: &Policy,
    ) -> Option<(Box<Judged>, Option<String>)> {
        let Some(driver) = iptables else { return Some((judged, None)) };
        match judged.listing.take().map(|listing| listing.map(|it| driver.differs(policy, it))) {
            Some(Err(cause)) => {
                return Some((judged, Some(format!("cannot check iptables: {cause}"))));
            }
            Some(Ok(Some(differs))) => {
                let difference = "iptables rules or ipsets were deleted or altered";
                return Some((judged, differs.then(|| difference.into())));
            }
            Some(Ok(None)) | None => {}
        }
        let Some(listing) = driver.listing(policy) else { return Some((judged, None)) };
        self.0.spawn(async move {
            judged.listing = Some(match timeout_at(judged.deadline, listing).await {
                Ok(listing) => listing.map_err(|error| Causes(&error).to_string()),
                Err(_) => Err("it is too slow to list, or keeps changing".into()),
            });
            Some(Pending::Judged(judged))
        });
        None
    }

    /// Has the switch trace this host's part of the path, and replies. `differences` are the ways
    /// in which the switch is already known not to be as the agent wants.
    pub(crate) fn conclude(&mut self, judged: Judged, differences: Vec<String>, switch: Control) {
        let Judged { account, responder, .. } = judged;
        self.0.spawn(async move {
            let traced = trace::run(switch, &account.legs).await;
            responder.send(Ok(reply::compose(account, &traced, differences)));
            None
        });
    }
}
