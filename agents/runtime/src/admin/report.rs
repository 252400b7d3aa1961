//! Answers, in the two forms that an operator can ask for: text and JSON.

use std::fmt::{self, Display, Write};
use std::time::Duration;

use net_support::Gather;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::display::OneLine;

const IN_STEP: &str = "in_step";
/// What a comparison and its pulls may take on a busy server.
const COMPARISON_SLACK: Duration = Duration::from_secs(120);

/// The answer to a subcommand.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Reply {
    pub(super) text: String,
    pub(super) json: Value,
    pub(super) is_success: bool,
    /// The query that gets the next part, if this is one part of a stream.
    pub(super) next: Option<Value>,
}

impl Reply {
    /// An answer that prints as `text`, or with `--json` as `json`.
    pub fn new(text: impl Display, json: Value) -> Self {
        Self { text: text.to_string(), json, is_success: true, next: None }
    }

    /// One part of a stream. Its `events` print as JSON one to a line, and the client then asks `next`.
    /// The daemon may keep that query waiting for up to ten seconds.
    pub fn part(text: impl Display, events: Vec<Value>, next: impl Serialize) -> Self {
        Self { next: serde_json::to_value(next).ok(), ..Self::new(text, events.into()) }
    }
}

/// A daemon's condition. It is ready if every check passes.
#[derive(Debug, Clone, Default)]
pub struct Status {
    checks: Vec<(&'static str, Result<String, String>)>,
    failing: Vec<(String, String)>,
}

impl Status {
    /// Adds something that readiness depends on, with its state or the cause of its failure.
    pub fn check(mut self, name: &'static str, outcome: Result<String, String>) -> Self {
        self.checks.push((name, outcome));
        self
    }

    /// Adds the `broker` check. A subscription can be down while the connection is up.
    pub fn broker(
        self,
        transport: &agent_rpc::Transport,
        subscription: Result<(), String>,
    ) -> Self {
        let subscription = transport.fault().map_or(subscription, Err);
        let outcome = match (transport.state(), subscription) {
            (agent_rpc::ConnectionState::Blocked, _) => {
                Err("it is short of memory or disk, and takes no messages".into())
            }
            (_, Err(cause)) => Err(cause),
            (agent_rpc::ConnectionState::Connected, Ok(())) => Ok("connected".into()),
            (_, Ok(())) => Err("not connected".into()),
        };
        self.check("broker", outcome)
    }

    /// Adds the `server` check, by the last heartbeat.
    pub fn server(self, heartbeat: Option<&agent_rpc::Heartbeat>) -> Self {
        let outcome =
            match heartbeat.map(|heartbeat| (heartbeat.failure(), heartbeat.is_registered())) {
                Some((Some(cause), _)) => Err(cause),
                Some((None, true)) => Ok("it takes our heartbeats".into()),
                _ => Err("it has yet to answer".into()),
            };
        self.check("server", outcome)
    }

    /// Adds the `in_step` check, from the time since the agent last had all of the server's state.
    /// The check fails once two comparisons in a row are long overdue.
    pub fn in_step(self, age: Option<Duration>, interval: Duration) -> Self {
        let outcome = match age.map(|age| (age, format!("{} s ago", age.as_secs()))) {
            Some((age, detail)) if age > 2 * interval + COMPARISON_SLACK => Err(detail),
            Some((_, detail)) => Ok(detail),
            None => Ok("not yet".into()),
        };
        self.check(IN_STEP, outcome)
    }

    /// What `/readyz` says. Anyone may ask, so the causes, which name tenants' ports, are left out.
    pub(super) fn readiness(&self) -> (bool, String) {
        let failed = self.failed_checks();
        let mut text = match failed.is_empty() {
            true => "ready\n".into(),
            false => format!("not ready: {}\n", failed.join(", ")),
        };
        if let Some((_, Ok(age) | Err(age))) = self.checks.iter().find(|it| it.0 == IN_STEP) {
            text += &format!("in step: {age}\n");
        }
        (failed.is_empty(), text)
    }

    /// Adds things that fail alone, such as ports, each with its cause. They leave the daemon ready.
    pub fn failing(mut self, failures: impl IntoIterator<Item = (String, String)>) -> Self {
        self.failing.extend(failures);
        self
    }

    /// Each check, and whether it passes.
    pub(super) fn outcomes(&self) -> impl Iterator<Item = (&'static str, bool)> {
        self.checks.iter().map(|(name, outcome)| (*name, outcome.is_ok()))
    }

    pub(super) fn failed_checks(&self) -> Vec<&'static str> {
        self.checks.iter().filter(|(_, outcome)| outcome.is_err()).map(|&(name, _)| name).collect()
    }

    pub(super) fn into_reply(self) -> Reply {
        let is_ready = self.failed_checks().is_empty();
        let mut table = Table::new(["CHECK", "STATE", "DETAIL"]);
        let mut checks = serde_json::Map::new();
        for (name, outcome) in &self.checks {
            let (Ok(detail) | Err(detail)) = outcome;
            table.row([name, &if outcome.is_ok() { "ok" } else { "FAILING" }, detail]);
            checks.insert((*name).into(), json!({"ok": outcome.is_ok(), "detail": detail}));
        }
        self.failing.iter().for_each(|(what, cause)| table.row([what, &"failing", cause]));
        let failing: Vec<_> = self
            .failing
            .iter()
            .map(|(what, cause)| json!({"what": what, "cause": cause}))
            .collect();
        Reply {
            text: format!("{}\n{table}", if is_ready { "ready" } else { "not ready" }),
            json: json!({"ready": is_ready, "checks": checks, "failing": failing}),
            is_success: is_ready,
            next: None,
        }
    }
}

/// What a dry run found. It is safe to start the daemon if there are no problems.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct Findings {
    /// What is broken or unsupported.
    pub problems: Vec<String>,
    /// What would be treated otherwise than by upstream's agent, and what to do about it. A
    /// difference that would cut traffic is a problem instead.
    pub differences: Vec<String>,
    /// What the daemon would change.
    pub changes: Vec<String>,
    /// What cannot be known without starting it.
    pub unpredictable: Vec<String>,
    /// What the daemon would log about its configuration.
    pub(super) warnings: Vec<String>,
}

impl Findings {
    pub(super) fn into_reply(self) -> Reply {
        let is_safe = self.problems.is_empty();
        let mut text = String::new();
        // A problem may have cut the dry run short, and then an empty list does not mean "nothing".
        let sections = [
            ("Warnings", &self.warnings, false),
            ("Problems", &self.problems, true),
            ("Differs from upstream's agent", &self.differences, false),
            ("Would change", &self.changes, is_safe),
            ("Cannot predict", &self.unpredictable, is_safe),
        ];
        for (title, lines, is_shown_empty) in sections {
            if lines.is_empty() && !is_shown_empty {
                continue;
            }
            let _ = writeln!(text, "{title}:{}", if lines.is_empty() { " nothing" } else { "" });
            lines.iter().for_each(|line| _ = writeln!(text, "  {}", OneLine(line)));
        }
        text += if is_safe { "It is safe to start.\n" } else { "It is NOT safe to start.\n" };
        let mut json = json!(self);
        json["safe"] = is_safe.into();
        Reply { text, json, is_success: is_safe, next: None }
    }
}

/// Text in aligned columns. A cell's control characters are escaped, since it may hold a tenant's text.
#[derive(Debug, Clone)]
pub struct Table<const N: usize>(Vec<[String; N]>);

impl<const N: usize> Table<N> {
    /// A table with these headings.
    pub fn new(headings: [&str; N]) -> Self {
        Self(vec![headings.map(String::from)])
    }

    /// Adds a row.
    pub fn row(&mut self, cells: [&dyn Display; N]) {
        self.0.push(cells.map(|cell| OneLine(&cell.to_string()).to_string()));
    }
}

impl<const N: usize> Display for Table<N> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width =
            |column: usize| self.0.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        let widths: [usize; N] = std::array::from_fn(width);
        for row in &self.0 {
            let pad = |(cell, width): (&String, usize)| {
                format!("{cell}{}", " ".repeat(width - cell.chars().count()))
            };
            writeln!(
                out,
                "{}",
                row.iter().zip(widths).map(pad).collect::<Vec<_>>().join("  ").trim_end()
            )?;
        }
        Ok(())
    }
}

/// The one id among `ids` that begins with `prefix`. `kind` names them in the error.
pub fn by_prefix<T: Display + Ord>(
    kind: &str,
    prefix: &str,
    ids: impl IntoIterator<Item = T>,
) -> Result<T, String> {
    let lower = prefix.to_ascii_lowercase();
    let mut found: std::collections::BTreeSet<_> =
        ids.into_iter().filter(|id| id.to_string().starts_with(&lower)).gather();
    match (found.pop_first(), found.first()) {
        (Some(only), None) => Ok(only),
        (Some(one), Some(other)) => Err(format!("{prefix:?} could be {kind} {one} or {other}")),
        (None, _) => Err(format!("this host knows no {kind} whose id begins with {prefix:?}")),
    }
}
