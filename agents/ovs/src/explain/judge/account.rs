//! The judge's account of a packet's way.

use agent_pipeline::firewall::Frame;
use agent_rpc::resources::Rule;
use neutron_types::{PortId, SecurityGroupId};

use super::Entry;

#[derive(Debug, Default)]
pub(crate) struct Account {
    /// The two ends.
    pub(crate) title: String,
    pub(crate) steps: Vec<Step>,
    /// What the verdict would depend on, and could not be seen.
    pub(crate) unseen: Vec<String>,
    /// The ports that no rule lets the packet pass, with their groups.
    pub(crate) denials: Vec<(PortId, Vec<SecurityGroupId>)>,
    /// The parts of the way that lie in this host's switch.
    pub(crate) legs: Vec<Leg>,
    pub(super) dropped_at: Option<Stage>,
}

#[derive(Debug, Default)]
pub(crate) struct Step {
    pub(crate) text: String,
    /// The rules that let the packet pass.
    pub(crate) rules: Vec<Rule>,
    pub(crate) details: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verdict {
    Allow,
    Drop(Stage),
    Unknown,
}

/// Where a packet is dropped.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    Port,
    Extension,
    AntiSpoofing,
    Egress,
    Network,
    Router,
    Ingress,
}

/// A frame's way through this host's switch, and what the agent means the switch to do with it.
#[derive(Debug, Clone)]
pub(crate) struct Leg {
    pub(crate) entry: Entry,
    pub(crate) frame: Frame,
    pub(crate) goal: Goal,
    pub(crate) passes: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Goal {
    Interface(String),
    /// Out of the host, by this bridge.
    Uplink(String),
    /// Any interface, or out by this bridge.
    Anywhere(Option<String>),
}

impl Account {
    /// A drop holds whatever else is unseen, since the packet must pass every stage.
    pub(crate) fn verdict(&self) -> Verdict {
        match self.dropped_at {
            Some(stage) => Verdict::Drop(stage),
            None if self.unseen.is_empty() => Verdict::Allow,
            None => Verdict::Unknown,
        }
    }

    pub(super) fn say(&mut self, text: String) {
        self.steps.push(Step { text, ..Step::default() });
    }

    pub(super) fn miss(&mut self, what: String) {
        if !self.unseen.contains(&what) {
            self.unseen.push(what);
        }
    }
}

impl Stage {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Port => "port",
            Self::Extension => "extension",
            Self::AntiSpoofing => "anti-spoofing",
            Self::Egress => "egress",
            Self::Network => "network",
            Self::Router => "router",
            Self::Ingress => "ingress",
        }
    }
}
