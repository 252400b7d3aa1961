//! Which of the extensions' plans are applied. One that cannot be is left out whole, and alone.

use std::collections::{BTreeMap, BTreeSet};

use agent_pipeline::{Ledger, Owner, Subject};
use net_support::Gather;
use ovs_lib::Culprit;
use tracing::warn;

use super::install;
use crate::config::{BridgeId, PerBridge};
use crate::extension::{Failure, Plan};

/// An extension's place in the list of features, and the subject of one of its plans.
type Slot = (usize, Subject);

/// What became of each extension's plans.
#[derive(Debug)]
pub(super) struct Verdicts {
    names: Vec<&'static str>,
    verdicts: BTreeMap<Slot, Verdict>,
    /// The accepted plans that are left out, since one before them wants a flow or a meter of theirs.
    outranked: BTreeSet<Slot>,
}

#[derive(Debug, PartialEq)]
enum Verdict {
    Accepted(Plan),
    /// The switch would not take it, so it is left out until the extension wants something else.
    Refused(Plan),
    Failed(String),
}

impl Verdicts {
    pub(super) fn new(names: Vec<&'static str>) -> Self {
        Self { names, verdicts: BTreeMap::new(), outranked: BTreeSet::new() }
    }

    pub(super) fn applied(&self, slot: Slot) -> Option<&Plan> {
        self.accepted(slot).filter(|_| !self.outranked.contains(&slot))
    }

    pub(super) fn judge(
        &mut self,
        slot: Slot,
        plan: Result<Plan, Failure>,
        ledgers: &mut PerBridge<Ledger>,
    ) {
        let verdict = match (plan, self.verdicts.remove(&slot)) {
            (Ok(plan), _) if plan == Plan::default() => None,
            (Ok(plan), Some(Verdict::Refused(old))) if plan == old => Some(Verdict::Refused(old)),
            // A copy has no spare capacity, and this one is kept for as long as its port.
            (Ok(plan), _) => Some(Verdict::Accepted(plan.clone())),
            (Err(failure), old) => {
                let verdict = Some(Verdict::Failed(failure.to_string()));
                if verdict != old {
                    self.warn(slot, &failure.to_string());
                }
                verdict
            }
        };
        self.verdicts.extend(verdict.map(|verdict| (slot, verdict)));
        install(ledgers, owner(slot), self.accepted(slot).cloned().unwrap_or_default());
    }

    /// Leaves out each plan that cannot have its way with all of its flows and meters. The result
    /// does not depend on the order in which the plans were made.
    pub(super) fn arbitrate(&mut self, ledgers: &mut PerBridge<Ledger>) {
        let before = std::mem::take(&mut self.outranked);
        for &slot in &before {
            install(ledgers, owner(slot), self.accepted(slot).cloned().unwrap_or_default());
        }
        let (first, last) = (self.verdicts.keys().next(), self.verdicts.keys().next_back());
        let Some((&(first, _), &(last, _))) = first.zip(last) else { return };
        for index in first..=last {
            let mut losers = self.flow_losers(index, &ledgers[BridgeId::INTEGRATION]);
            losers.extend((index > first).then(|| self.meter_losers(index)).into_iter().flatten());
            for (slot, reason) in losers {
                if !before.contains(&slot) {
                    self.warn(slot, &reason);
                }
                install(ledgers, owner(slot), Plan::default());
                self.outranked.insert(slot);
            }
        }
    }

    fn flow_losers(&self, index: usize, ledger: &Ledger) -> BTreeMap<Slot, String> {
        let lost = ledger.overruled().filter_map(|(loser, winner, key)| {
            let by = match winner {
                Owner::Feature(other, _) | Owner::Extension(other, _) => self.names[other],
                own => own.feature(),
            };
            let reason = || format!("{by} has other actions for {key}");
            (loser == owner((index, loser.subject()))).then(|| ((index, loser.subject()), reason()))
        });
        lost.gather()
    }

    /// Two extensions that shared a meter would each enforce the other's rate.
    fn meter_losers(&self, index: usize) -> Vec<(Slot, String)> {
        let plans = || self.verdicts.keys().filter_map(|&slot| Some((slot, self.applied(slot)?)));
        let meters =
            plans().flat_map(|(slot, plan)| plan.meters.iter().map(move |it| (it.id, slot)));
        let (earlier, own): (Vec<_>, Vec<_>) =
            meters.filter(|(_, slot)| slot.0 <= index).partition(|(_, slot)| slot.0 < index);
        let holders = earlier.into_iter().gather::<BTreeMap<_, _>>();
        let lost = |(id, slot)| {
            Some((slot, format!("{} has one of its meters", self.names[holders.get(&id)?.0])))
        };
        own.into_iter().filter_map(lost).collect()
    }

    /// Withdraws every plan that has what the switch refused. Returns whether there was any.
    pub(super) fn withdraw(
        &mut self,
        culprit: &Culprit,
        reason: &str,
        ledgers: &mut PerBridge<Ledger>,
    ) -> bool {
        let is_guilty = |plan: &Plan| match culprit {
            Culprit::Flow(bad) => {
                plan.all_flows().any(|it| it.key == bad.key && it.actions == bad.actions)
            }
            Culprit::Meter(meter) => plan.has_meter(*meter),
            _ => false,
        };
        let slots = self.verdicts.keys().copied();
        let guilty: Vec<_> =
            slots.filter(|&slot| self.applied(slot).is_some_and(is_guilty)).collect();
        for &slot in &guilty {
            self.warn(slot, reason);
            install(ledgers, owner(slot), Plan::default());
            if let Some(Verdict::Accepted(plan)) = self.verdicts.remove(&slot) {
                self.verdicts.insert(slot, Verdict::Refused(plan));
            }
        }
        self.arbitrate(ledgers);
        !guilty.is_empty()
    }

    fn accepted(&self, slot: Slot) -> Option<&Plan> {
        match self.verdicts.get(&slot)? {
            Verdict::Accepted(plan) => Some(plan),
            Verdict::Refused(_) | Verdict::Failed(_) => None,
        }
    }

    fn warn(&self, (index, subject): Slot, reason: &str) {
        let subject = match subject {
            Subject::Port(id) => format!("port {id}"),
            Subject::Segment(vlan) => format!("local VLAN {vlan}"),
            _ => "this host".into(),
        };
        warn!("{subject} goes without extension {}: {reason}", self.names[index]);
    }
}

fn owner((index, subject): Slot) -> Owner {
    Owner::Extension(index, subject)
}
