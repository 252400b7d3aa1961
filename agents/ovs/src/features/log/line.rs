//! The log's lines, as text and as data. Upstream's fields come first, in its order and its form.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};

use agent_pipeline::firewall::log::{Event, Reason, Report};
use agent_pipeline::firewall::{Policy, Verdict};
use agent_rpc::resources::Log;
use net_support::Gather;
use neutron_types::{LogId, PortId, RuleId, SecurityGroupId};
use serde_json::{Map, Value, json};

use crate::features::headers::Headers;

/// The most ids in one list. A tenant decides how many logs and overlapping rules there are.
const MAX_IDS: usize = 16;

/// Why a packet met its verdict.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Grounds {
    /// Both sets are empty if the rule has been deleted since.
    Allowed(BTreeSet<SecurityGroupId>, BTreeSet<RuleId>),
    Refused(Reason),
}

impl Grounds {
    pub(super) fn of(policy: &Policy, port: PortId, report: Report, headers: &Headers) -> Self {
        if let Some(reason) = report.reason {
            return Self::Refused(reason);
        }
        let rules = match headers.frame.map(|frame| policy.judge(port, report.direction, &frame)) {
            Some(Verdict::Granted(rules)) => rules.into_iter().gather(),
            _ => BTreeSet::new(),
        };
        Self::Allowed(policy.groups_with(port, &rules), rules)
    }

    /// A log that names a group has only what that group accepts. A drop is no one group's.
    pub(super) fn concern(&self, log: &Log) -> bool {
        match (self, log.resource_id) {
            (Self::Allowed(groups, _), Some(group)) => groups.is_empty() || groups.contains(&group),
            _ => true,
        }
    }
}

/// The logs of one project that a line is written for.
#[derive(Debug)]
pub(super) struct Heading {
    project: String,
    logs: BTreeSet<LogId>,
    port: PortId,
}

impl Heading {
    pub(super) fn all<'a>(port: PortId, logs: impl IntoIterator<Item = &'a Log>) -> Vec<Self> {
        let mut by_project = BTreeMap::<_, BTreeSet<_>>::new();
        for log in logs {
            by_project.entry(&log.project_id).or_default().insert(log.id);
        }
        // The server does not check a project's id, and a space in one could forge a field.
        let is_odd = |c: char| !(c.is_ascii_alphanumeric() || c == '-');
        let heading =
            |(id, logs): (&String, _)| Self { project: id.replace(is_odd, "_"), logs, port };
        by_project.into_iter().map(heading).collect()
    }

    fn data(&self, more: Value) -> Map<String, Value> {
        let mut data = Map::from_iter([
            ("project_id".into(), json!(self.project)),
            ("log_resource_ids".into(), Ids(&self.logs).json()),
            ("vm_port".into(), json!(self.port)),
        ]);
        if let Value::Object(more) = more {
            data.extend(more);
        }
        data
    }
}

impl Display for Heading {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { project, logs, port } = self;
        write!(out, "project_id={project} log_resource_ids={} vm_port={port}", Ids(logs))
    }
}

/// The line for one packet.
pub(super) struct Packet<'a> {
    pub(super) heading: &'a Heading,
    pub(super) report: Report,
    pub(super) headers: &'a Headers,
    pub(super) grounds: &'a Grounds,
}

impl Packet<'_> {
    pub(super) fn data(&self) -> Map<String, Value> {
        let mut data = self.heading.data(match self.grounds {
            Grounds::Allowed(groups, rules) => {
                json!({"security_group_ids": Ids(groups).json(), "rule_ids": Ids(rules).json()})
            }
            Grounds::Refused(reason) => json!({"reason": reason.name()}),
        });
        data.insert("action".into(), self.report.event.name().into());
        data.insert("direction".into(), self.report.direction.name().into());
        data.insert("pkt".into(), self.headers.json());
        data
    }
}

impl Display for Packet<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { heading, report: Report { event, direction, .. }, headers, grounds } = self;
        write!(out, "action={event} {heading} pkt={headers} direction={} ", direction.name())?;
        match grounds {
            Grounds::Allowed(groups, rules) => {
                write!(out, "security_group_ids={} rule_ids={}", Ids(groups), Ids(rules))
            }
            Grounds::Refused(reason) => write!(out, "reason={}", reason.name()),
        }
    }
}

/// The line for the packets that got none. It has no `action`, so no parser takes it for a packet.
pub(super) struct LeftOut<'a> {
    pub(super) heading: &'a Heading,
    pub(super) event: Event,
    pub(super) packets: u64,
}

impl LeftOut<'_> {
    pub(super) fn data(&self) -> Map<String, Value> {
        self.heading.data(json!({"left_out": self.packets, "event": self.event.name()}))
    }
}

impl Display for LeftOut<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "left_out={} event={} {}", self.packets, self.event, self.heading)
    }
}

/// Ids, written as Python writes a list of strings.
struct Ids<'a, T>(&'a BTreeSet<T>);

impl<T: Display> Ids<'_, T> {
    fn json(&self) -> Value {
        self.0.iter().take(MAX_IDS).map(T::to_string).collect()
    }
}

impl<T: Display> Display for Ids<'_, T> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("[")?;
        for (n, id) in self.0.iter().take(MAX_IDS).enumerate() {
            write!(out, "{}'{id}'", if n > 0 { ", " } else { "" })?;
        }
        out.write_str("]")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_project_has_its_own_line_and_cannot_forge_a_field() {
        let log = |n, project| Log::new(LogId::from_u128(n), project);
        let logs = [log(1, "a vm_port=x\n"), log(2, "b"), log(3, "b")];
        let headings = Heading::all(PortId::from_u128(9), &logs);
        let id = |n| format!("00000000-0000-0000-0000-00000000000{n}");
        let expected = [
            format!("project_id=a_vm_port_x_ log_resource_ids=['{}'] vm_port={}", id(1), id(9)),
            format!("project_id=b log_resource_ids=['{}', '{}'] vm_port={}", id(2), id(3), id(9)),
        ];
        assert_eq!(Vec::from_iter(headings.iter().map(Heading::to_string)), expected);
    }
}
