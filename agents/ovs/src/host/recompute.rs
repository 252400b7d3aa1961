//! The full recompute, which defines what is correct. The tracker is only a shortcut to its result.

use agent_pipeline::firewall::Changes;
use agent_pipeline::{Ledger, Subject};
use ovs_lib::openflow::FlowDiff;

use super::firewall::Firewall;
use super::{Host, Protection};

/// How a full recompute differed from the incremental result, which it has replaced.
#[derive(Debug)]
pub(crate) struct Recomputed {
    pub(crate) differences: Vec<String>,
    /// The whole policy, as changes to an empty one.
    pub(crate) policy: Changes,
}

impl Host {
    /// Whether a resync is over. A port that keeps its old groups could not be given them afresh.
    pub(super) fn can_recompute(&self) -> bool {
        self.is_recompute_due && self.view.world.cache.is_settled() && !self.placer.has_old_groups()
    }

    /// After a resync, makes every decision again, into empty ledgers and an empty policy.
    ///
    /// Call it when no task is stale, and the ledgers' changes have been written.
    pub(crate) fn recompute_if_due(&mut self) -> Option<Recomputed> {
        if !self.can_recompute() || self.view.tracker.has_stale() || self.firewall.is_behind() {
            return None;
        }
        self.is_recompute_due = false;
        let (states, protections) = (self.port_states().clone(), self.protections.all().clone());
        let firewall = Firewall::new(self.policy().settings().clone());
        let firewall = std::mem::replace(&mut self.firewall, firewall);
        let ledgers = self.ledgers.map(|_| Ledger::default());
        let ledgers = std::mem::replace(&mut self.ledgers, ledgers);
        self.switching.reset();

        let ports = states.keys().chain(self.view.vifs.plugs().keys()).copied().map(Subject::Port);
        let segments = self.view.vlans.manager.iter().map(|it| Subject::Segment(it.vlan));
        for subject in ports.chain(segments).chain([Subject::Host]) {
            self.view.tracker.schedule_all(subject);
        }
        let policy = self.plan(self.datapath.clone());
        self.advance(|id| protections.get(&id).copied().unwrap_or(Protection::Missing));

        let mut differences = Vec::new();
        for (id, state) in self.port_states() {
            differences.extend((states.get(id) != Some(state)).then(|| format!("port {id}")));
        }
        differences
            .extend((firewall.policy() != self.policy()).then(|| "the firewall's policy".into()));
        for (id, ledger) in self.ledgers.iter_mut() {
            ledger.take_changes();
            let diff = FlowDiff::between(ledgers[id].flows(), ledger.flows());
            let bridge = &self.view.layout.bridges[id].name;
            differences
                .extend((!diff.is_empty()).then(|| format!("the flows of {bridge} ({diff})")));
            let has_other_meters = ledgers[id].meters() != ledger.meters();
            differences.extend(has_other_meters.then(|| format!("the meters of {bridge}")));
        }
        Some(Recomputed { differences, policy })
    }
}
