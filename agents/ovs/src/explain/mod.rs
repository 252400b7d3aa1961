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
//! path needs, the loop never waits, and nothing is kept once the reply has gone.

pub(crate) mod judge;
mod pulls;
mod reply;
mod trace;

use agent_rpc::PluginClient;
use agent_runtime::admin::{Reply, Responder};
use ovs_lib::control::Control;
use tokio::task::JoinSet;
use tokio::time::Instant;

use self::judge::{Account, Facts, Local, Outcome};
use crate::tools::Explain;

const MAX_INQUIRIES: usize = 8;

/// A question, and what the server has said for it so far.
pub(crate) struct Inquiry {
    question: Explain,
    facts: Facts,
    asked_at: Instant,
    responder: Responder<Result<Reply, String>>,
}

/// An inquiry whose packet has been followed as far as it can be.
pub(crate) struct Judged(Account, Responder<Result<Reply, String>>);

/// The inquiries that are waiting for the server or the switch.
#[derive(Default)]
pub(crate) struct Inquiries(JoinSet<Option<Box<Inquiry>>>);

impl Inquiry {
    pub(crate) fn new(question: Explain, responder: Responder<Result<Reply, String>>) -> Box<Self> {
        Box::new(Self { question, facts: Facts::default(), asked_at: Instant::now(), responder })
    }
}

impl Inquiries {
    /// An inquiry that has more facts. It is cancel safe.
    pub(crate) async fn next(&mut self) -> Box<Inquiry> {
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
    ) -> Option<Judged> {
        if self.0.len() >= MAX_INQUIRIES {
            inquiry.responder.send(Err("too many questions are waiting".into()));
            return None;
        }
        match judge::follow(&inquiry.question, local, &inquiry.facts) {
            Outcome::Judged(account) => return Some(Judged(account, inquiry.responder)),
            Outcome::Invalid(error) => inquiry.responder.send(Err(error)),
            Outcome::Needs(needs) => {
                self.0.spawn(async move {
                    pulls::fetch(&plugin, needs, &mut inquiry.facts, inquiry.asked_at).await;
                    Some(inquiry)
                });
            }
        }
        None
    }

    /// Has the switch trace this host's part of the path, and replies. `differences` are the ways
    /// in which the switch is already known not to be as the agent wants.
    pub(crate) fn conclude(&mut self, judged: Judged, differences: Vec<String>, switch: Control) {
        let Judged(account, responder) = judged;
        self.0.spawn(async move {
            let traced = trace::run(switch, &account.legs).await;
            responder.send(Ok(reply::compose(account, &traced, differences)));
            None
        });
    }
}
