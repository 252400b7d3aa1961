//! Checks an extension's plans, and catches its panics.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use agent_pipeline::firewall::Policy;
use agent_pipeline::firewall::log::Events;
use agent_pipeline::integration::GATE_PRIORITY;
use agent_pipeline::tables::int;
use agent_rpc::notify::{Interest, Notification};
use agent_rpc::resources::ResourceType;
use agent_runtime::admin::{Findings, Metrics, Status};
use neutron_types::{LocalVlan, PortId};
use ovs_lib::flow::Action;
use ovs_lib::openflow::PacketIn;
use ovs_lib::ovsdb::{Batch, Replica};
use serde_json::{Map, Value};
use tracing::warn;

use crate::extension::{
    Attachment, Call, Extension, Failure, Feature, PacketOut, Plan, Reply, View,
};
use crate::extension::{Datagram, Handling, Saved};

/// An extension as a feature whose plans are checked and whose panics are caught.
#[derive(Debug)]
pub(super) struct Contained {
    extension: Arc<dyn Extension>,
    feature: Box<dyn Feature>,
}

/// An extension that is only a function of each wired port.
#[derive(Debug)]
struct PerPort(Arc<dyn Extension>);

impl Feature for PerPort {
    fn plan_port(&self, view: &View, port: PortId) -> Result<Plan, Failure> {
        view.wired_port(port).map_or_else(|| Ok(Plan::default()), |port| self.0.plan(&port))
    }
}

impl Contained {
    pub(super) fn start(extension: Arc<dyn Extension>, view: &View) -> Self {
        let feature = extension.start(view).unwrap_or_else(|| Box::new(PerPort(extension.clone())));
        Self { extension, feature }
    }

    fn checked(&self, plan: impl FnOnce() -> Result<Plan, Failure>) -> Result<Plan, Failure> {
        // A plan is given nothing that it could leave half changed.
        let plan = catch_unwind(AssertUnwindSafe(plan)).map_err(|_| "it panicked")??;
        for flow in plan.all_flows() {
            flow.check().map_err(|invalid| format!("{invalid}, in {flow}"))?;
        }
        for flow in &plan.flows {
            let table = flow.key.table;
            if !int::OWNED.contains(&table) && !self.extension.tables().contains(&table) {
                return Err(format!("it does not declare the table of {flow}").into());
            }
            if table == int::CLASSIFY && flow.key.priority >= GATE_PRIORITY {
                return Err(format!("{flow} would let a dead port's packets past").into());
            }
            if matches!(flow.actions.first(), Some(&Action::Meter(id)) if !plan.has_meter(id)) {
                return Err(format!("it does not declare the meter of {flow}").into());
            }
        }
        Ok(plan)
    }
}

/// Does `work`, or nothing if it panics.
fn contain<T: Default>(extension: &dyn Extension, work: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| {
        warn!("extension {} panicked", extension.name());
        T::default()
    })
}

impl Feature for Contained {
    fn plan_host(&self, view: &View) -> Result<Plan, Failure> {
        self.checked(|| self.feature.plan_host(view))
    }

    fn plan_segment(&self, view: &View, vlan: LocalVlan) -> Result<Plan, Failure> {
        self.checked(|| self.feature.plan_segment(view, vlan))
    }

    fn plan_port(&self, view: &View, port: PortId) -> Result<Plan, Failure> {
        self.checked(|| self.feature.plan_port(view, port))
    }

    fn logged(&self, view: &View, port: PortId) -> Events {
        contain(&*self.extension, || self.feature.logged(view, port))
    }

    fn conclude(&mut self, view: &View) {
        contain(&*self.extension, || self.feature.conclude(view))
    }

    fn audit(&mut self, view: &View, policy: &Policy) {
        contain(&*self.extension, || self.feature.audit(view, policy))
    }

    fn observe(&mut self, view: &View, replica: &Replica) {
        contain(&*self.extension, || self.feature.observe(view, replica))
    }

    fn attachments(&self) -> Vec<(PortId, Attachment)> {
        contain(&*self.extension, || self.feature.attachments())
    }

    fn edit(&self, view: &View, replica: &Replica, batch: &mut Batch) {
        contain(&*self.extension, || self.feature.edit(view, replica, batch))
    }

    fn resource_types(&self) -> &[ResourceType] {
        self.feature.resource_types()
    }

    fn subscribe(&self, interest: Interest) -> Interest {
        self.feature.subscribe(interest)
    }

    fn notify(&mut self, notification: &Notification) {
        contain(&*self.extension, || self.feature.notify(notification))
    }

    fn refresh(&mut self) {
        contain(&*self.extension, || self.feature.refresh())
    }

    fn calls(&mut self, view: &View) -> Vec<Call> {
        contain(&*self.extension, || self.feature.calls(view))
    }

    fn answer(&mut self, view: &View, reply: Reply) {
        contain(&*self.extension, || self.feature.answer(view, reply))
    }

    fn next_call(&self, now: Instant) -> Option<Instant> {
        contain(&*self.extension, || self.feature.next_call(now))
    }

    fn is_ready(&self) -> bool {
        !contain(&*self.extension, || !self.feature.is_ready())
    }

    fn save(&self) -> Option<Saved> {
        contain(&*self.extension, || self.feature.save())
    }

    fn restore(&mut self, view: &View, saved: &Saved) -> Result<(), Failure> {
        let restored = contain(&*self.extension, || Some(self.feature.restore(view, saved)));
        restored.ok_or("it panicked")?
    }

    fn wants_packets(&self) -> bool {
        self.feature.wants_packets()
    }

    fn receive(&mut self, view: &View, packet: &PacketIn) -> Vec<PacketOut> {
        contain(&*self.extension, || self.feature.receive(view, packet))
    }

    fn poll(&mut self, view: &View, context: &mut Context<'_>) -> Poll<Vec<PacketOut>> {
        let polled = contain(&*self.extension, || Some(self.feature.poll(view, context)));
        polled.unwrap_or(Poll::Pending)
    }

    fn explain(&self, view: &View, sender: Option<PortId>, packet: &Datagram) -> Handling {
        contain(&*self.extension, || self.feature.explain(view, sender, packet))
    }

    fn describe(&self, configurations: &mut Map<String, Value>) {
        contain(&*self.extension, || self.feature.describe(configurations))
    }

    fn declare_metrics(&mut self, metrics: &mut Metrics) {
        contain(&*self.extension, || self.feature.declare_metrics(metrics))
    }

    fn status(&self, view: &View, status: Status) -> Status {
        contain(&*self.extension, || Some(self.feature.status(view, status.clone())))
            .unwrap_or(status)
    }

    fn preview(&self, findings: &mut Findings) {
        contain(&*self.extension, || self.feature.preview(findings))
    }
}
