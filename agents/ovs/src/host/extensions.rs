//! Runs the extensions for each port, and keeps one's failure from touching anything else.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use agent_pipeline::integration::GATE_PRIORITY;
use agent_pipeline::tables::int;
use agent_pipeline::{Ledger, Owner};
use neutron_types::PortId;
use ovs_lib::flow::MeterId;
use ovs_lib::openflow::Meter;
use tracing::warn;

use crate::extension::{Extension, Failure, Plan, Shaping, WiredPort};
use crate::switch::Culprit;

#[derive(Debug)]
pub(super) struct Extensions {
    enabled: Vec<Arc<dyn Extension>>,
    /// By port, and by the extension's place in `enabled`.
    outcomes: BTreeMap<(PortId, usize), Outcome>,
}

#[derive(Debug, PartialEq)]
enum Outcome {
    Applied(Plan),
    /// The switch would not take it, so it is left out until the extension wants something else.
    Refused(Plan),
    Failed(String),
}

impl Extensions {
    pub(super) fn new(enabled: Vec<Arc<dyn Extension>>) -> Self {
        Self {
            enabled,
            outcomes: BTreeMap::new(),
        }
    }

    pub(super) fn enforce_qos(&self) -> bool {
        self.enabled
            .iter()
            .any(|extension| extension.enforces_qos())
    }

    pub(super) fn set_port(&mut self, port: &WiredPort<'_>, ledger: &mut Ledger) {
        let id = port.record.id;
        for (index, extension) in self.enabled.iter().enumerate() {
            let outcome = match (run(&**extension, port), self.outcomes.get(&(id, index))) {
                (Ok(plan), Some(Outcome::Applied(old) | Outcome::Refused(old))) if plan == *old => {
                    continue;
                }
                (Ok(plan), _) => Outcome::Applied(plan),
                (Err(failure), old) => {
                    let outcome = Outcome::Failed(failure.to_string());
                    if old != Some(&outcome) {
                        warn!(
                            "port {id} goes without extension {}: {failure}",
                            extension.name()
                        );
                    }
                    outcome
                }
            };
            let flows = outcome
                .plan()
                .into_iter()
                .flat_map(|plan| plan.flows.iter().cloned());
            ledger.set(Owner::Extension(index, id), flows);
            self.outcomes.insert((id, index), outcome);
        }
    }

    pub(super) fn remove_port(&mut self, id: PortId, ledger: &mut Ledger) {
        for index in 0..self.enabled.len() {
            self.outcomes.remove(&(id, index));
            ledger.remove(Owner::Extension(index, id));
        }
    }

    /// Withdraws every plan that has what the switch refused. Returns whether there was any.
    pub(super) fn withdraw(
        &mut self,
        culprit: &Culprit,
        reason: &str,
        ledger: &mut Ledger,
    ) -> bool {
        let mut found = false;
        for (&(id, index), outcome) in &mut self.outcomes {
            let Outcome::Applied(plan) = outcome else {
                continue;
            };
            let is_guilty = match culprit {
                Culprit::Flow(key) => plan.flows.iter().any(|flow| flow.key == *key),
                Culprit::Meter(meter) => plan.meters.iter().any(|wanted| wanted.id == *meter),
            };
            if is_guilty {
                warn!(
                    "port {id} goes without extension {}: {reason}",
                    self.enabled[index].name()
                );
                ledger.remove(Owner::Extension(index, id));
                *outcome = Outcome::Refused(std::mem::take(plan));
                found = true;
            }
        }
        found
    }

    /// The meters that the integration bridge should have, unless they are not ours to keep.
    pub(super) fn meters(&self) -> Option<BTreeMap<MeterId, Meter>> {
        let wanted = self
            .outcomes
            .values()
            .filter_map(Outcome::plan)
            .flat_map(|plan| &plan.meters);
        (!self.enabled.is_empty()).then(|| wanted.map(|meter| (meter.id, meter.clone())).collect())
    }

    pub(super) fn shaping(&self, id: PortId) -> Shaping {
        let index = self
            .enabled
            .iter()
            .position(|extension| extension.enforces_qos());
        let plan = index.and_then(|index| self.outcomes.get(&(id, index))?.plan());
        plan.map(|plan| plan.shaping).unwrap_or_default()
    }
}

impl Outcome {
    fn plan(&self) -> Option<&Plan> {
        match self {
            Self::Applied(plan) => Some(plan),
            Self::Refused(_) | Self::Failed(_) => None,
        }
    }
}

fn run(extension: &dyn Extension, port: &WiredPort<'_>) -> Result<Plan, Failure> {
    // It is given nothing that it could leave half changed.
    let plan =
        catch_unwind(AssertUnwindSafe(|| extension.plan(port))).map_err(|_| "it panicked")??;
    for flow in &plan.flows {
        flow.check()
            .map_err(|invalid| format!("{invalid}, in {flow}"))?;
        let table = flow.key.table;
        if !int::OWNED.contains(&table) && !extension.tables().contains(&table) {
            return Err(format!("it does not declare the table of {flow}").into());
        }
        if table == int::CLASSIFY && flow.key.priority >= GATE_PRIORITY {
            return Err(format!("{flow} would let a dead port's packets past").into());
        }
    }
    Ok(plan)
}
