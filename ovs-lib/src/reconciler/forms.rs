//! The forms of flow that a switch has accepted.
//!
//! A switch turns a flow away from a bundle if it cannot decode it, or if its datapath lacks a field
//! or an action. That follows from the flow's form: its table, the bits that it matches, and the
//! kinds of its actions. What else can go wrong, such as a full table, fails the whole bundle.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::mem::{Discriminant, discriminant};

use crate::flow::{Action, Field, FlowKey, FlowMod, Term};

/// No more forms are kept. Flows of any other are never familiar.
const CAPACITY: usize = 4096;

#[derive(Debug, Default)]
pub(super) struct Forms(HashSet<u64>);

impl Forms {
    pub(super) fn are_familiar(&self, changes: &[FlowMod]) -> bool {
        changes.iter().all(|change| form(change).is_some_and(|form| self.0.contains(&form)))
    }

    pub(super) fn learn(&mut self, accepted: &[FlowMod]) {
        for form in accepted.iter().filter_map(form) {
            if self.0.len() < CAPACITY {
                self.0.insert(form);
            }
        }
    }

    pub(super) fn forget(&mut self) {
        self.0.clear();
    }
}

fn form(change: &FlowMod) -> Option<u64> {
    let FlowKey { table, matches, .. } = change.key()?;
    let mut hasher = DefaultHasher::new();
    table.hash(&mut hasher);
    for term in matches.terms() {
        let Term::Known { field, value, mask } = term else { return None };
        // Other fields, and actions, are valid only with certain values of these.
        let is_prerequisite = [Field::ETH_TYPE, Field::IP_PROTO].contains(&field);
        (field, mask, is_prerequisite.then_some(value)).hash(&mut hasher);
    }
    if let FlowMod::Add(flow) = change {
        let mut kinds = Vec::new();
        gather_kinds(&flow.actions, &mut kinds);
        kinds.hash(&mut hasher);
    }
    Some(hasher.finish())
}

/// Each kind counts once, so that a list of ports can grow without changing its form.
fn gather_kinds(actions: &[Action], kinds: &mut Vec<(Discriminant<Action>, Option<Field>)>) {
    for action in actions {
        let field = if let Action::SetField(set) = action { Some(set.field()) } else { None };
        if !kinds.contains(&(discriminant(action), field)) {
            kinds.push((discriminant(action), field));
        }
        gather_kinds(action.nested(), kinds);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(flow: &str) -> [FlowMod; 1] {
        [FlowMod::Add(flow.parse().unwrap())]
    }

    #[test]
    fn only_values_and_the_length_of_a_list_may_differ() {
        let mut forms = Forms::default();
        forms.learn(&add("table=1,tcp,nw_src=10.0.0.1,actions=clone(dec_ttl),output:1"));
        let is_familiar = |flow| forms.are_familiar(&add(flow));
        assert!(is_familiar(
            "table=1,tcp,nw_src=10.0.0.2,actions=clone(dec_ttl),output:2,output:3"
        ));
        for other in [
            "table=2,tcp,nw_src=10.0.0.1,actions=clone(dec_ttl),output:1",
            "table=1,udp,nw_src=10.0.0.1,actions=clone(dec_ttl),output:1",
            "table=1,tcp,nw_dst=10.0.0.1,actions=clone(dec_ttl),output:1",
            "table=1,tcp,nw_src=10.0.0.0/8,actions=clone(dec_ttl),output:1",
            "table=1,tcp,nw_src=10.0.0.1,actions=clone(ct_clear),output:1",
            "table=1,tcp,nw_src=10.0.0.1,actions=clone(dec_ttl),output:1,clone(ct_clear)",
            "table=1,tcp,nw_src=10.0.0.1,actions=clone(dec_ttl),output:1,ct_clear",
        ] {
            assert!(!is_familiar(other), "{other}");
        }
    }
}
