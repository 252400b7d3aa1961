//! The forms of flow that a switch has accepted.
//!
//! A switch turns a flow away from a bundle if it cannot decode it, or if its datapath lacks a field
//! or an action. That follows from the flow's form: its table, the bits that it matches, the
//! kinds of its actions, and the few values that decide which others are valid. What else can go wrong, such as a full table, fails the whole bundle.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::mem::discriminant;

use crate::flow::{Action, Field, FlowKey, FlowMod, OfPort, Term};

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
        (field, mask, decisive_bits(field, value)).hash(&mut hasher);
    }
    if let FlowMod::Add(flow) = change {
        outline(&flow.actions).hash(&mut hasher);
    }
    Some(hasher.finish())
}

/// The part of a field's value that other fields, or actions, may require.
fn decisive_bits(field: Field, value: u128) -> u128 {
    const TAG_PRESENT: u128 = 0x1000;
    match field {
        Field::ETH_TYPE
        | Field::IP_PROTO
        | Field::IP_FRAG
        | Field::ICMPV6_TYPE
        | Field::ICMPV6_CODE
        | Field::CT_STATE
        | Field::PACKET_TYPE => value,
        Field::VLAN_TCI => value & TAG_PRESENT,
        _ => 0,
    }
}

/// A run of like actions counts once, so that a list of ports can grow without changing its form.
fn outline(actions: &[Action]) -> Vec<u64> {
    let mut outline = Vec::from_iter(actions.iter().map(action_form));
    outline.dedup();
    outline
}

fn action_form(action: &Action) -> u64 {
    /// The switch gives out the port numbers below this one.
    const FIRST_RESERVED: OfPort = OfPort::new(0xff00);
    let hasher = &mut DefaultHasher::new();
    (discriminant(action), outline(action.nested())).hash(hasher);
    match action {
        Action::Output(port) => port.max(&FIRST_RESERVED).hash(hasher),
        Action::SetField(set) => {
            (set.field(), set.mask(), decisive_bits(set.field(), set.value())).hash(hasher)
        }
        Action::Ct(ct) => (ct.commit, ct.force, ct.alg).hash(hasher),
        Action::Nat(nat) => (nat.side, nat.addresses.map(|it| it.0.is_ipv4())).hash(hasher),
        // Their values are a port's own, and the switch does not check them at this point.
        Action::Meter(_)
        | Action::Conjunction { .. }
        | Action::SetQueue(_)
        | Action::ToController(_)
        | Action::Clone(_) => {}
        _ => action.hash(hasher),
    }
    hasher.finish()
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

    #[test]
    fn a_value_that_makes_the_switch_refuse_a_flow_changes_its_form() {
        for (accepted, refused) in [
            ("vlan_tci=0x1005/0x1fff,actions=pop_vlan", "vlan_tci=0/0x1fff,actions=pop_vlan"),
            ("ip,ct_state=+trk-inv,actions=ct(commit)", "ip,ct_state=+trk+inv,actions=ct(commit)"),
            ("udp,actions=ct(commit)", "udp,actions=ct(commit,alg=ftp)"),
            ("table=5,actions=goto_table:6", "table=5,actions=goto_table:4"),
            ("actions=output:1", "actions=output:ANY"),
            (
                "ip,actions=ct(commit,exec(set_field:1->ct_mark))",
                "ip,actions=ct(commit),set_field:1->ct_mark",
            ),
        ] {
            let mut forms = Forms::default();
            forms.learn(&add(accepted));
            assert!(!forms.are_familiar(&add(refused)), "{refused}");
        }
    }
}
