//! Runs the features, and puts their plans in the ledgers.

mod contained;
mod verdicts;

use std::collections::BTreeMap;
use std::task::{Context, Poll};
use std::time::Instant;

use agent_pipeline::firewall::log::Events;
use agent_pipeline::{Ledger, Owner, Subject};
use net_support::Gather;
use neutron_types::PortId;
use ovs_lib::Culprit;
use ovs_lib::openflow::PacketIn;
use ovs_lib::ovsdb::{Batch, Replica};
use tracing::error;

use self::contained::Contained;
use self::verdicts::Verdicts;
use super::View;
use super::tracker::Step;
use crate::config::{BridgeId, PerBridge, Settings};
use crate::extension::{Attachment, Call, Failure, Feature, PacketOut, Plan, Reply, Shaping};
use crate::features::BUILT_IN;

pub(super) struct Features {
    /// The built-in features, and then the extensions.
    running: Vec<(&'static str, Box<dyn Feature>)>,
    first_extension: usize,
    /// The extension that enforces QoS policies.
    shaper: Option<usize>,
    verdicts: Verdicts,
}

impl Features {
    pub(super) fn start(settings: &Settings, view: &View) -> Self {
        let built_in =
            BUILT_IN.iter().filter_map(|&(name, start)| Some((name, start(settings, view)?)));
        let mut running: Vec<_> = built_in.collect();
        let first_extension = running.len();
        for extension in &settings.extensions {
            running.push((extension.name(), Box::new(Contained::start(extension.clone(), view))));
        }
        (0..running.len()).for_each(|index| view.tracker.add_step(Step::Feature(index)));
        let shaper = settings.extensions.iter().position(|extension| extension.enforces_qos());
        Self {
            verdicts: Verdicts::new(running.iter().map(|&(name, _)| name).collect()),
            running,
            first_extension,
            shaper: shaper.map(|index| first_extension + index),
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &dyn Feature> {
        self.running.iter().map(|(_, feature)| &**feature)
    }

    pub(super) fn each(&mut self, mut visit: impl FnMut(&mut dyn Feature)) {
        self.running.iter_mut().for_each(|(_, feature)| visit(&mut **feature));
    }

    pub(super) fn named(&self) -> impl Iterator<Item = (&'static str, &dyn Feature)> {
        self.running.iter().map(|(name, feature)| (*name, &**feature))
    }

    pub(super) fn named_mut(
        &mut self,
    ) -> impl Iterator<Item = (&'static str, &mut Box<dyn Feature>)> {
        self.running.iter_mut().map(|(name, feature)| (*name, feature))
    }

    pub(super) fn name(&self, index: usize) -> &'static str {
        self.running[index].0
    }

    pub(super) fn extensions(&self) -> impl Iterator<Item = (&'static str, &dyn Feature)> {
        self.named().skip(self.first_extension)
    }

    /// Shows them the switch's database. Returns their attachments.
    pub(super) fn observe(
        &mut self,
        view: &View,
        replica: &Replica,
    ) -> BTreeMap<PortId, Attachment> {
        self.each(|feature| feature.observe(view, replica));
        self.iter().flat_map(Feature::attachments).gather()
    }

    pub(super) fn logged(&self, view: &View, port: PortId) -> Events {
        self.iter().flat_map(|feature| feature.logged(view, port).iter()).collect()
    }

    /// Makes the plans that are stale.
    pub(super) fn plan(&mut self, view: &View, ledgers: &mut PerBridge<Ledger>) {
        for (index, (name, feature)) in self.running.iter().enumerate() {
            for subject in view.tracker.take(Step::Feature(index)) {
                let plan = plan(&**feature, view, index, subject);
                if index >= self.first_extension {
                    self.verdicts.judge((index, subject), plan, ledgers);
                    continue;
                }
                match plan {
                    Ok(plan) => install(ledgers, Owner::Feature(index, subject), plan),
                    // Its last flows stay, since some of them keep traffic out.
                    Err(failure) => error!("cannot plan {name} for {subject:?}: {failure}"),
                }
            }
        }
        self.verdicts.arbitrate(ledgers);
        self.each(|feature| feature.conclude(view));
    }

    pub(super) fn withdraw(
        &mut self,
        view: &View,
        culprit: &Culprit,
        reason: &str,
        ledgers: &mut PerBridge<Ledger>,
    ) -> bool {
        if self.verdicts.withdraw(culprit, reason, ledgers) {
            return true;
        }
        let mut built_in = self.running[..self.first_extension].iter_mut();
        let is_forgone = built_in.any(|(_, feature)| feature.forgo(culprit, reason));
        if is_forgone {
            self.plan(view, ledgers);
        }
        is_forgone
    }

    pub(super) fn edit(&self, view: &View, replica: &Replica, batch: &mut Batch) {
        self.iter().for_each(|feature| feature.edit(view, replica, batch));
    }

    /// Each port's rates, if an extension enforces QoS.
    pub(super) fn shaping(&self) -> Option<impl Fn(PortId) -> Shaping> {
        let index = self.shaper?;
        let plan = move |id| self.verdicts.applied((index, Subject::Port(id)));
        Some(move |id| plan(id).map(|plan| plan.shaping).unwrap_or_default())
    }

    pub(super) fn calls(&mut self, view: &View) -> Vec<(usize, Call)> {
        let features = self.running.iter_mut().enumerate();
        let calls = features.map(|(index, (_, feature))| (index, feature.calls(view)));
        calls.flat_map(|(index, calls)| calls.into_iter().map(move |call| (index, call))).collect()
    }

    pub(super) fn answer(&mut self, view: &View, index: usize, reply: Reply) {
        self.running[index].1.answer(view, reply);
    }

    pub(super) fn next_deadline(&self, now: Instant) -> Option<Instant> {
        self.iter().filter_map(|feature| feature.next_call(now)).filter(|&due| due > now).min()
    }

    pub(super) fn poll(&mut self, view: &View, context: &mut Context<'_>) -> Poll<Vec<PacketOut>> {
        let mut packets = None;
        self.each(|feature| {
            if let Poll::Ready(more) = feature.poll(view, context) {
                packets.get_or_insert_with(Vec::new).extend(more);
            }
        });
        packets.map_or(Poll::Pending, Poll::Ready)
    }

    pub(super) fn wants_packets(&self) -> bool {
        self.iter().any(Feature::wants_packets)
    }

    /// A packet's userdata starts with its feature's name, as [`to_agent`](crate::extension::to_agent) puts it.
    pub(super) fn receive(&mut self, view: &View, mut packet: PacketIn) -> Vec<PacketOut> {
        let Some(end) = packet.userdata.iter().position(|&byte| byte == 0) else {
            return Vec::new();
        };
        let addressee =
            self.running.iter_mut().find(|(name, _)| *name.as_bytes() == packet.userdata[..end]);
        packet.userdata.drain(..=end);
        addressee.map(|(_, feature)| feature.receive(view, &packet)).unwrap_or_default()
    }
}

fn plan(
    feature: &dyn Feature,
    view: &View,
    index: usize,
    subject: Subject,
) -> Result<Plan, Failure> {
    let (task, tracker) = ((Step::Feature(index), subject), &view.tracker);
    match subject {
        Subject::Host => tracker.run(task, || feature.plan_host(view)),
        Subject::Segment(vlan) if view.vlans.segment(vlan).is_some() => {
            tracker.run(task, || feature.plan_segment(view, vlan))
        }
        Subject::Port(id) if view.vifs.plug(id).is_some() => {
            tracker.run(task, || feature.plan_port(view, id))
        }
        _ => {
            tracker.forget(task);
            Ok(Plan::default())
        }
    }
}

fn install(ledgers: &mut PerBridge<Ledger>, owner: Owner, mut plan: Plan) {
    for (id, ledger) in ledgers.iter_mut().filter(|(id, _)| *id != BridgeId::INTEGRATION) {
        let flows = plan.other_flows.extract_if(.., |(bridge, _)| *bridge == id);
        ledger.set(owner, flows.map(|(_, flow)| flow));
    }
    ledgers[BridgeId::INTEGRATION].set(owner, plan.flows);
    ledgers[BridgeId::INTEGRATION].set_meters(owner, plan.meters);
}
