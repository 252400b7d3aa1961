//! Runs the extensions for each port, and keeps one's failure from touching anything else.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use agent_pipeline::integration::GATE_PRIORITY;
use agent_pipeline::tables::int;
use agent_pipeline::{Ledger, Owner};
use neutron_types::PortId;
use ovs_lib::flow::{Action, MeterId};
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
        Self { enabled, outcomes: BTreeMap::new() }
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &'static str> {
        self.enabled.iter().map(|extension| extension.name())
    }

    pub(super) fn enforce_qos(&self) -> bool {
        self.enabled.iter().any(|extension| extension.enforces_qos())
    }

    pub(super) fn set_port(&mut self, port: &WiredPort<'_>, ledger: &mut Ledger) {
        let id = port.record.id;
        for index in 0..self.enabled.len() {
            let plan = match run(&*self.enabled[index], port) {
                Ok(plan) => plan,
                Err(failure) => {
                    self.fail((id, index), failure.to_string(), ledger);
                    continue;
                }
            };
            let old = self.outcomes.get(&(id, index));
            if matches!(old, Some(Outcome::Applied(old) | Outcome::Refused(old)) if *old == plan) {
                continue;
            }
            // Two extensions that shared a meter would each enforce the other's rate.
            let rivals = self.meter_rivals(index, &plan);
            let taken = |by: usize| format!("{} has one of its meters", self.enabled[by].name());
            if let Some(&(_, first)) = rivals.iter().find(|&&(_, other)| other < index) {
                self.fail((id, index), taken(first), ledger);
                continue;
            }
            let reason = taken(index);
            rivals.into_iter().for_each(|rival| self.fail(rival, reason.clone(), ledger));
            ledger.set(Owner::Extension(index, id), plan.flows.iter().cloned());
            self.outcomes.insert((id, index), Outcome::Applied(plan));
        }
    }

    /// The plans of other extensions that have a meter of this one.
    fn meter_rivals(&self, index: usize, plan: &Plan) -> Vec<(PortId, usize)> {
        let holders = |id| {
            let holds = move |(&key, outcome): (&(PortId, usize), &Outcome)| {
                (key.1 != index && has_meter(outcome.plan()?, id)).then_some(key)
            };
            self.outcomes.iter().filter_map(holds)
        };
        plan.meters.iter().flat_map(|meter| holders(meter.id)).collect()
    }

    fn fail(&mut self, (id, index): (PortId, usize), reason: String, ledger: &mut Ledger) {
        if !matches!(self.outcomes.get(&(id, index)), Some(Outcome::Failed(old)) if *old == reason)
        {
            warn!("port {id} goes without extension {}: {reason}", self.enabled[index].name());
        }
        ledger.remove(Owner::Extension(index, id));
        self.outcomes.insert((id, index), Outcome::Failed(reason));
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
                Culprit::Flow(bad) => {
                    plan.flows.iter().any(|flow| flow.key == bad.key && flow.actions == bad.actions)
                }
                Culprit::Meter(meter) => has_meter(plan, *meter),
            };
            if is_guilty {
                warn!("port {id} goes without extension {}: {reason}", self.enabled[index].name());
                ledger.remove(Owner::Extension(index, id));
                *outcome = Outcome::Refused(std::mem::take(plan));
                found = true;
            }
        }
        found
    }

    /// The meters that the integration bridge should have, unless they are not ours to keep.
    pub(super) fn meters(&self) -> Option<BTreeMap<MeterId, Meter>> {
        let wanted = self.outcomes.values().filter_map(Outcome::plan).flat_map(|plan| &plan.meters);
        (!self.enabled.is_empty()).then(|| wanted.map(|meter| (meter.id, meter.clone())).collect())
    }

    pub(super) fn shaping(&self, id: PortId) -> Shaping {
        let index = self.enabled.iter().position(|extension| extension.enforces_qos());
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

fn has_meter(plan: &Plan, id: MeterId) -> bool {
    plan.meters.iter().any(|meter| meter.id == id)
}

fn run(extension: &dyn Extension, port: &WiredPort<'_>) -> Result<Plan, Failure> {
    // It is given nothing that it could leave half changed.
    let plan =
        catch_unwind(AssertUnwindSafe(|| extension.plan(port))).map_err(|_| "it panicked")??;
    for flow in &plan.flows {
        flow.check().map_err(|invalid| format!("{invalid}, in {flow}"))?;
        let table = flow.key.table;
        if !int::OWNED.contains(&table) && !extension.tables().contains(&table) {
            return Err(format!("it does not declare the table of {flow}").into());
        }
        if table == int::CLASSIFY && flow.key.priority >= GATE_PRIORITY {
            return Err(format!("{flow} would let a dead port's packets past").into());
        }
        if matches!(flow.actions.first(), Some(&Action::Meter(id)) if !has_meter(&plan, id)) {
            return Err(format!("it does not declare the meter of {flow}").into());
        }
    }
    Ok(plan)
}

#[cfg(test)]
mod tests {
    use agent_rpc::resources::Port;
    use neutron_types::{LocalVlan, MacAddr, NetworkId};
    use ovs_lib::flow::{Flow, OfPort};
    use ovs_lib::openflow::MeterUnit;

    use super::*;

    /// What an extension wants for an OpenFlow port.
    type Script = fn(u32) -> Result<Plan, Failure>;

    #[derive(Debug)]
    struct Scripted(Script);

    impl Extension for Scripted {
        fn name(&self) -> &'static str {
            "scripted"
        }

        fn plan(&self, port: &WiredPort<'_>) -> Result<Plan, Failure> {
            self.0(port.ofport.get())
        }
    }

    fn plan(flow: &str, meters: &[(u32, u32)]) -> Result<Plan, Failure> {
        let meter = |&(id, rate)| Meter::new(MeterId(id), MeterUnit::Packets, rate);
        let meters = meters.iter().map(meter).collect();
        Ok(Plan { flows: vec![flow.parse().unwrap()], meters, ..Plan::default() })
    }

    fn sound(port: u32) -> Result<Plan, Failure> {
        plan(&format!("table=0,priority=500,in_port={port},actions=meter:{port}"), &[(port, 10)])
    }

    fn wire(extensions: &mut Extensions, number: u32, ledger: &mut Ledger) {
        let id = PortId::from_u128(number.into());
        let port = WiredPort {
            record: &Port::new(id, NetworkId::from_u128(1), MacAddr::ZERO),
            network: None,
            qos_policy: None,
            ofport: OfPort::new(number),
            mac: MacAddr::ZERO,
            vlan: LocalVlan::MIN,
            uplink: None,
            is_on_physical_network: false,
            is_trunk_member: false,
        };
        extensions.set_port(&port, ledger);
    }

    /// Runs the extensions for ports 1 and 2.
    fn serve(scripts: &[Script]) -> (Extensions, Ledger) {
        let enabled = scripts.iter().map(|&script| Arc::new(Scripted(script)) as _);
        let (mut extensions, mut ledger) = (Extensions::new(enabled.collect()), Ledger::default());
        (1..=2).for_each(|number| wire(&mut extensions, number, &mut ledger));
        (extensions, ledger)
    }

    fn result(scripts: &[Script]) -> (Vec<Flow>, Option<BTreeMap<MeterId, Meter>>) {
        let (extensions, ledger) = serve(scripts);
        (ledger.flows(), extensions.meters())
    }

    #[test]
    fn a_faulty_extension_harms_no_other() {
        let alone = result(&[sound]);
        assert_eq!(alone.0.len(), 2);
        let faults: [Script; 5] = [
            |_| Err("no".into()),
            |_| panic!("a bug"),
            |_| plan("table=200,priority=1,actions=drop", &[]),
            |_| plan("table=0,priority=65534,actions=NORMAL", &[]),
            |_| plan("table=0,priority=9,actions=meter:1", &[]),
        ];
        for fault in faults {
            assert_eq!(result(&[fault, sound]), alone);
            assert_eq!(result(&[sound, fault]), alone);
        }
    }

    #[test]
    fn a_failure_costs_only_its_own_port() {
        let (flows, _) = result(&[|port| if port == 1 { panic!("a bug") } else { sound(port) }]);
        assert_eq!(flows.len(), 1);
        assert_eq!(flows[0].key, sound(2).unwrap().flows[0].key);
    }

    #[test]
    fn the_first_extension_has_a_meter_that_two_want() {
        // For port 1 this is there before its rival, and for port 2 after it.
        let greedy: Script = |_| plan("table=0,priority=9,actions=meter:2", &[(2, 99)]);
        assert_eq!(result(&[sound, greedy]), result(&[sound]));
    }

    #[test]
    fn a_refused_flow_is_not_held_against_another_with_its_key() {
        let bad: Script = |port| plan(&format!("priority=500,in_port={port},actions=drop"), &[]);
        let (mut extensions, mut ledger) = serve(&[bad, sound]);
        for flow in ledger.flows() {
            assert!(extensions.withdraw(&Culprit::Flow(flow), "refused", &mut ledger));
        }
        wire(&mut extensions, 1, &mut ledger);
        assert_eq!(ledger.flows(), result(&[sound]).0);
    }
}
