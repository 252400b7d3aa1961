//! Security groups, whose rules come both inside them and on their own.
//!
//! A rule never changes, and making or deleting one pushes the rule but not its group. So a
//! group's rules are all that have been seen, less those seen deleted. Only a pull can remove a
//! rule by not listing it, and only if the rule was known before the pull began.

use neutron_types::{RuleId, SecurityGroupId};

use super::ResourceCache;
use super::clock::Tick;
use crate::resources::{Rule, SecurityGroup};

impl ResourceCache {
    pub(super) fn group_pushed(&mut self, group: SecurityGroup) {
        let SecurityGroup { id, revision, stateful, rules } = group;
        let held = self.groups.get(id);
        if !self.groups.tracker.wants(id) || held.is_some_and(|held| held.revision > revision) {
            return;
        }
        match held {
            Some(held) => self.store_group(SecurityGroup { revision, stateful, ..held.clone() }),
            // Rules newer than this push may have been dropped as unwanted, so the push cannot replace
            // a pull. The push may also be newer than a pull that is under way.
            None => self.groups.tracker.mark_stale(id, self.clock.now()),
        }
        self.rules_pushed(id, rules);
    }

    pub(super) fn rules_pushed(&mut self, id: SecurityGroupId, mut rules: Vec<Rule>) {
        if !self.groups.tracker.wants(id) {
            return;
        }
        rules.retain(|rule| self.is_alive(rule));
        if self.groups.tracker.is_outstanding(id) {
            merge(self.rules_during_pull.entry(id).or_default(), &rules);
        }
        if let Some(mut group) = self.groups.get(id).cloned() {
            merge(&mut group.rules, &rules);
            self.store_group(group);
        }
    }

    pub(super) fn rule_deleted(&mut self, id: RuleId) {
        self.remove_rules(|rule| rule.id == id);
    }

    /// The database deletes the rules that name a deleted group, and nothing is pushed for them.
    pub(super) fn group_deleted(&mut self, id: SecurityGroupId) {
        let replaced = self.groups.push(id, None, self.clock.now());
        self.group_replaced(replaced);
        self.remove_rules(|rule| rule.remote_group == Some(id));
    }

    pub(super) fn groups_pulled(
        &mut self,
        ids: &[SecurityGroupId],
        groups: Vec<SecurityGroup>,
        asked: Tick,
    ) {
        for (id, pulled) in self.groups.match_answer(ids, groups, asked, &self.clock) {
            let early = self.rules_during_pull.remove(&id).unwrap_or_default();
            let Some(mut group) = pulled else {
                let replaced = self.groups.store(id, None);
                self.group_replaced(replaced);
                continue;
            };
            if let Some(held) = self.groups.get(id).filter(|held| held.revision > group.revision) {
                (group.revision, group.stateful) = (held.revision, held.stateful);
            }
            group.rules.retain(|rule| self.is_alive(rule));
            merge(&mut group.rules, &early);
            self.store_group(group);
            if !self.clock.remembers_since(asked) {
                self.groups.tracker.reject_answer(id, self.clock.now());
            }
        }
    }

    fn is_alive(&self, rule: &Rule) -> bool {
        let remote = rule.remote_group.map(SecurityGroupId::as_u128);
        ![rule.id.as_u128()].into_iter().chain(remote).any(|id| self.clock.is_deleted(id))
    }

    fn remove_rules(&mut self, is_removed: impl Fn(&Rule) -> bool) {
        for rules in self.rules_during_pull.values_mut() {
            rules.retain(|rule| !is_removed(rule));
        }
        let affected = self.groups.values().filter(|group| group.rules.iter().any(&is_removed));
        for mut group in affected.cloned().collect::<Vec<_>>() {
            group.rules.retain(|rule| !is_removed(rule));
            self.store_group(group);
        }
    }

    fn store_group(&mut self, group: SecurityGroup) {
        let replaced = self.groups.store(group.id, Some(group));
        self.group_replaced(replaced);
    }
}

/// Adds to a list that is sorted by id the rules that it lacks.
fn merge(rules: &mut Vec<Rule>, more: &[Rule]) {
    for rule in more {
        if let Err(place) = rules.binary_search_by_key(&rule.id, |held| held.id) {
            rules.insert(place, rule.clone());
        }
    }
}
