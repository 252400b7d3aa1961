//! What the running daemon says.

use std::time::Duration;

use serde::Serialize;

use super::Contents;
use crate::admin::call::{CLIENT_DEADLINE, Request};
use crate::admin::client::{Client, Failure};
use crate::config::Listing;

/// A little more than the daemon waits for its own main loop.
const STATUS_DEADLINE: Duration = Duration::from_secs(8);

/// Its answers, and the settings that it runs with.
pub(super) async fn gather<Q: clap::Subcommand + Serialize>(
    client: Result<Client, Failure>,
) -> (Contents, Option<Listing>) {
    const ANSWERS: &str = "the agent's status and listings";
    let mut contents = Contents::default();
    let Some(client) = contents.keep(ANSWERS, client) else { return (contents, None) };
    let (listing, status) =
        tokio::join!(client.listing(), client.ask(&Request::<Q>::Status, STATUS_DEADLINE));
    let Some(status) = contents.keep(ANSWERS, status) else { return (contents, listing.ok()) };
    let is_stuck = status.json["checks"].get("loop").is_some();
    contents.add_reply("status", Ok::<_, Failure>(status));
    let metrics = client.ask(&Request::<Q>::Metrics, STATUS_DEADLINE).await;
    contents.add("metrics.txt", metrics.map(|reply| reply.text));

    for (name, query) in listings::<Q>() {
        let reply = match is_stuck {
            true => Err(Failure::Refused("the agent's main loop does not answer".into())),
            false => client.ask(&Request::Query(query), CLIENT_DEADLINE).await,
        };
        contents.add_reply(&name, reply);
    }
    let listing = contents.keep("the settings that the agent runs with", listing);
    (contents, listing)
}

/// Each of the daemon's own subcommands that needs no argument, by its name.
fn listings<Q: clap::Subcommand>() -> Vec<(String, Q)> {
    let command = Q::augment_subcommands(clap::Command::new("agent").no_binary_name(true));
    let parse = |subcommand: &clap::Command| {
        let matches = command.clone().try_get_matches_from([subcommand.get_name()]).ok()?;
        Some((subcommand.get_name().to_owned(), Q::from_arg_matches(&matches).ok()?))
    };
    command.get_subcommands().filter_map(parse).collect()
}
