//! The path of an imagined packet through the flow tables.

use super::{Control, Error};
use crate::flow::text::split_list;
use crate::flow::{Action, Cookie, CtState, FlowKey, Match, TableId, parse_actions};

const COMMAND: &str = "ofproto/trace";
/// Beyond a patch port, the switch reports a miss as a match of the hidden flow that handles it.
const HIDDEN_MISSES: [&str; 2] = ["reg0=0x1, priority 0", "reg0=0x2, priority 0"];

/// What a bridge would do with a packet. It prints as the switch's own account.
#[derive(Debug, Clone, PartialEq, Eq, derive_more::Display)]
#[display("{text}")]
#[non_exhaustive]
pub struct Trace {
    /// The first pass through the tables, and one for each recirculation, as by `ct(table=N)`.
    pub passes: Vec<TracePass>,
    /// All that `ovs-appctl ofproto/trace` would print.
    pub text: String,
}

/// One pass of a packet through the tables.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TracePass {
    /// The look-ups, in order, on every bridge that patch ports lead to.
    pub steps: Vec<TraceStep>,
    /// The match of the flow that the datapath would cache, in the switch's words.
    pub megaflow: String,
    /// That flow's actions, in the datapath's words. A number is an output to that datapath port.
    /// There are none if the packet is dropped.
    pub datapath_actions: Vec<String>,
    /// What else the switch says of the pass, such as why it failed.
    pub notes: Vec<String>,
}

/// One look-up in a table.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct TraceStep {
    /// The bridge.
    pub bridge: String,
    /// The table.
    pub table: TableId,
    /// The key and the cookie of the flow that matched, if one did.
    pub flow: Option<(FlowKey, Cookie)>,
    /// The actions that ran, those of groups and clones included.
    pub actions: Vec<Action>,
    /// What the switch says of them, such as `no learned MAC for destination, flooding`.
    pub notes: Vec<String>,
}

impl Trace {
    /// The steps of every pass.
    pub fn steps(&self) -> impl Iterator<Item = &TraceStep> {
        self.passes.iter().flat_map(|pass| &pass.steps)
    }
}

impl Control {
    /// Traces a packet that has the values of `packet`, and zero in every other field. It sends
    /// nothing and changes nothing. The switch refuses a match that has a mask.
    ///
    /// Each pass through the connection tracker gets the next of `ct_states`, and after the last
    /// of them a new, tracked connection.
    pub async fn trace(
        &self,
        bridge: &str,
        packet: &Match,
        ct_states: &[CtState],
    ) -> Result<Trace, Error> {
        let mut arguments = vec![bridge.to_owned(), packet.to_string()];
        arguments
            .extend(ct_states.iter().flat_map(|state| ["--ct-next".into(), state.to_string()]));
        let arguments = Vec::from_iter(arguments.iter().map(String::as_str));
        parse(self.call(COMMAND, &arguments).await?)
    }
}

pub(super) fn parse(text: String) -> Result<Trace, Error> {
    let mut reader = Reader::default();
    for line in text.lines() {
        reader.read(line).ok_or_else(|| Error::unexpected(COMMAND, line))?;
    }
    if reader.passes.is_empty() {
        return Err(Error::malformed(COMMAND, "it is empty"));
    }
    Ok(Trace { passes: reader.passes, text })
}

/// What the lines below an earlier line belong to.
enum Parent {
    Bridge(String),
    /// The place of a step in its pass.
    Step(usize),
}

#[derive(Default)]
struct Reader {
    passes: Vec<TracePass>,
    /// The open parents, each with the level of its children.
    parents: Vec<(usize, Parent)>,
    /// Whether the lines are those of the banner between two passes.
    is_in_banner: bool,
}

impl Reader {
    fn read(&mut self, line: &str) -> Option<()> {
        self.is_in_banner ^= line.starts_with("====");
        let text = line.trim();
        if self.is_in_banner || text.chars().all(|c| c == '-' || c == '=') {
            return Some(());
        }
        if line.starts_with("Flow: ") {
            self.passes.push(TracePass::default());
            self.parents.clear();
            return Some(());
        }
        let pass = self.passes.last_mut()?;
        if line.starts_with("Final flow: ") {
            self.parents.clear();
        } else if let Some(megaflow) = line.strip_prefix("Megaflow: ") {
            pass.megaflow = megaflow.into();
        } else if let Some(actions) = line.strip_prefix("Datapath actions: ") {
            let actions = split_list(actions).ok()?.into_iter().filter(|action| *action != "drop");
            pass.datapath_actions = actions.map(String::from).collect();
        } else {
            return self.read_node((line.len() - line.trim_start().len()) / 4, text);
        }
        Some(())
    }

    /// Levels are even. A line that has later siblings is indented one more than its level, and
    /// its children are two levels deeper. The last line's children stay at its own level.
    fn read_node(&mut self, indent: usize, text: &str) -> Option<()> {
        let (level, children) = (indent - indent % 2, indent + indent % 2);
        self.parents.retain(|(theirs, _)| *theirs <= level);
        let pass = self.passes.last_mut()?;
        let parents = || self.parents.iter().rev().map(|(_, parent)| parent);
        let numbered = text.split_once(". ").and_then(|(n, rest)| Some((n.parse().ok()?, rest)));
        if let Some(name) = text.strip_prefix("bridge(\"") {
            self.parents.push((children, Parent::Bridge(name.strip_suffix("\")")?.into())));
        } else if let Some((table, outcome)) = numbered {
            let bridge = parents().find_map(|parent| match parent {
                Parent::Bridge(name) => Some(name.clone()),
                Parent::Step(_) => None,
            })?;
            self.parents.push((children, Parent::Step(pass.steps.len())));
            let is_patched = pass.steps.first().is_some_and(|first| first.bridge != bridge);
            let is_miss = is_patched && HIDDEN_MISSES.contains(&outcome);
            pass.steps.push(step(
                bridge,
                TableId(table),
                if is_miss { "No match." } else { outcome },
            )?);
        } else if let Some(&Parent::Step(index)) = parents().next() {
            let step = &mut pass.steps[index];
            let matches = step.flow.as_ref().map(|(key, _)| key.matches.clone());
            match parse_actions(text, &matches.unwrap_or_default()) {
                Ok(actions) => step.actions.extend(actions),
                Err(_) => step.notes.push(note(text)),
            }
        } else {
            pass.notes.push(note(text));
        }
        Some(())
    }
}

/// A remark, without the marks that say how grave it is.
fn note(text: &str) -> String {
    text.trim_start_matches(['-', '>', ' ']).trim_end_matches(['<', ' ']).into()
}

/// `[MATCH, ]priority N[, cookie N]`, or a sentence about why no flow matched.
fn step(bridge: String, table: TableId, outcome: &str) -> Option<TraceStep> {
    let mut step = TraceStep { bridge, table, flow: None, actions: Vec::new(), notes: Vec::new() };
    let Some((matches, rest)) = outcome.rsplit_once("priority ") else {
        step.notes.push(outcome.into());
        return Some(step);
    };
    let (priority, cookie) = rest.split_once(", cookie 0x").unwrap_or((rest, "0"));
    let key = FlowKey::new(table, priority.parse().ok()?, matches.parse().ok()?);
    step.flow = Some((key, Cookie(u64::from_str_radix(cookie, 16).ok()?)));
    Some(step)
}
