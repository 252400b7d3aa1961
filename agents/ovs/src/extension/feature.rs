//! The trait behind every feature, built in or not.

use std::fmt::Debug;
use std::net::IpAddr;
use std::task::{Context, Poll};
use std::time::Instant;

use agent_pipeline::firewall::log::Events;
use agent_pipeline::firewall::{Datagram, Policy};
use agent_rpc::notify::{Interest, Notification};
use agent_rpc::resources::ResourceType;
use agent_runtime::admin::{Findings, Metrics, Status};
use neutron_types::{LocalVlan, PortId};
use ovs_lib::Culprit;
use ovs_lib::flow::{Action, Controller, OfPort};
use ovs_lib::openflow::PacketIn;
use ovs_lib::ovsdb::{Batch, Replica, Vif};
use serde_json::{Map, Value};

use super::{Call, Failure, Plan, Reply, Saved, View};

/// A part of the agent with its own state, calls, timers, packets and flows.
///
/// The `plan_` methods and [`edit`](Self::edit) must depend only on the [`View`] and on the
/// feature's own [`Input`](super::Input)s. The agent notes what each of them reads, and calls it
/// again when any of that changes. It also applies, repairs and removes what they return, so a
/// feature has no logic for start-up, resync or a restart of the switch.
///
/// No method may block. Every one has a default that does nothing.
#[allow(unused_variables)]
pub trait Feature: Debug {
    /// What it needs for the host as a whole.
    fn plan_host(&self, view: &View) -> Result<Plan, Failure> {
        Ok(Plan::default())
    }

    /// What it needs for the segment on a local VLAN.
    fn plan_segment(&self, view: &View, vlan: LocalVlan) -> Result<Plan, Failure> {
        Ok(Plan::default())
    }

    /// What it needs for a port that has a VIF here, wired or not.
    fn plan_port(&self, view: &View, port: PortId) -> Result<Plan, Failure> {
        Ok(Plan::default())
    }

    /// The firewall's verdicts that it wants to hear of for a port. It reads what a plan may read,
    /// but for the ports' wiring, which follows from it.
    fn logged(&self, view: &View, port: PortId) -> Events {
        Events::default()
    }

    /// Tells a built-in feature what the switch has refused. It returns whether it has changed its
    /// inputs so as to do without. An extension is not asked, since its plan is withdrawn for it.
    #[doc(hidden)]
    fn forgo(&mut self, culprit: &Culprit, reason: &str) -> bool {
        false
    }

    /// Takes in the ports, once a round has given each its state. The first call is in the first sync.
    fn conclude(&mut self, view: &View) {}

    /// Holds what it has received or polled against the firewall's policy, before that next changes.
    fn audit(&mut self, view: &View, policy: &Policy) {}

    /// Takes in the switch's database, at the start of each round.
    fn observe(&mut self, view: &View, replica: &Replica) {}

    /// The ports whose VIF it makes itself. The agent fetches their records.
    fn attachments(&self) -> Vec<(PortId, Attachment)> {
        Vec::new()
    }

    /// Adds its edits to each round's transaction. It must add none when the database is right.
    fn edit(&self, view: &View, replica: &Replica, batch: &mut Batch) {}

    /// The types of resource whose pushes it needs, beyond the agent's.
    fn resource_types(&self) -> &[ResourceType] {
        &[]
    }

    /// Adds the other notifications that it needs.
    fn subscribe(&self, interest: Interest) -> Interest {
        interest
    }

    /// Takes in any notification from the server.
    fn notify(&mut self, notification: &Notification) {}

    /// Says that notifications may have been lost, so that what it has fetched may be out of date.
    fn refresh(&mut self) {}

    /// The calls to start now. The agent asks whenever it wakes, and [answers](Self::answer) each once.
    fn calls(&mut self, view: &View) -> Vec<Call> {
        Vec::new()
    }

    /// Takes in the outcome of one of its calls.
    fn answer(&mut self, view: &View, reply: Reply) {}

    /// When it next has a call to start, if that is after `now`.
    fn next_call(&self, now: Instant) -> Option<Instant> {
        None
    }

    /// Whether it knows enough for the first sync, which would delete any of its flows that it left out.
    fn is_ready(&self) -> bool {
        true
    }

    /// What it has fetched, for a later process to work from while the server is away. It must read
    /// an [`Input`](super::Input) that changes whenever the result does, and hold no secret.
    fn save(&self) -> Option<Saved> {
        None
    }

    /// Takes back what it saved, just after it has started. It then counts as
    /// [ready](Self::is_ready), but must still fetch everything again. While the view is
    /// [provisional](View::is_provisional), it must report nothing to the server and delete no port.
    fn restore(&mut self, view: &View, saved: &Saved) -> Result<(), Failure> {
        Ok(())
    }

    /// Whether its flows send packets [to the agent](to_agent).
    fn wants_packets(&self) -> bool {
        false
    }

    /// Takes in such a packet, and returns the frames to send in answer.
    fn receive(&mut self, view: &View, packet: &PacketIn) -> Vec<PacketOut> {
        Vec::new()
    }

    /// Drives its background work, such as futures, channels or child processes that it holds. It is
    /// ready when some has ended, with any frames to send, and may then have changed its inputs.
    ///
    /// The daemon polls it whenever its loop waits. `check` never does, so work that starts only
    /// here is no part of a dry run.
    fn poll(&mut self, view: &View, context: &mut Context<'_>) -> Poll<Vec<PacketOut>> {
        Poll::Pending
    }

    /// Tells `explain` what it does with a packet, ahead of the sender's filter. `sender` is the
    /// open port that sends the packet, if that is on this host.
    fn explain(&self, view: &View, sender: Option<PortId>, packet: &Datagram) -> Handling {
        Handling::Unknown
    }

    /// Adds to the `configurations` of the agent's heartbeat.
    fn describe(&self, configurations: &mut Map<String, Value>) {}

    /// Adds its metrics, once, before the daemon's first round. `check` has none.
    fn declare_metrics(&mut self, metrics: &mut Metrics) {}

    /// Adds to what `status` says. It is also called before each scrape, and so can set gauges.
    fn status(&self, view: &View, status: Status) -> Status {
        status
    }

    /// Adds what `check` should say of it.
    fn preview(&self, findings: &mut Findings) {}
}

/// What a feature does with a packet that `explain` follows.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Handling {
    /// It does not say, so `explain` lists it among what it cannot see.
    #[default]
    Unknown,
    /// The packet goes on as it would without the feature.
    Untouched,
    /// It takes the packet and answers it. The text follows "extension NAME", as in "answers it".
    Answered(String),
    /// It drops the packet. The text follows "extension NAME" too.
    Dropped(String),
    /// It sends the packet to this port of the sender's segment, with this destination. The two
    /// ports' filters then judge it.
    Redirected(PortId, IpAddr),
}

/// A frame for the integration bridge to send.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct PacketOut {
    /// The Ethernet frame.
    pub frame: Vec<u8>,
    /// What to do with it.
    pub actions: Vec<Action>,
}

impl PacketOut {
    /// Sends a frame straight out of a port, past that port's filter.
    pub fn to(port: OfPort, frame: Vec<u8>) -> Self {
        Self { frame, actions: vec![Action::output(port)] }
    }
}

/// The action that sends a packet to the feature with this name. The packet reaches
/// [`Feature::receive`] with `userdata` as its own.
pub fn to_agent(feature: &str, userdata: &[u8]) -> Controller {
    Controller::new().userdata([feature.as_bytes(), &[0], userdata].concat())
}

/// What is behind a VIF that a feature makes.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Attachment {
    /// A device of the port's own.
    Device,
    /// The instance's own VIF, which is on another bridge.
    Instance(Vif),
    /// The VIF of this other port, with which it migrates.
    Parent(PortId),
}

impl Attachment {
    pub(crate) fn instance(&self) -> Option<&Vif> {
        if let Self::Instance(vif) = self { Some(vif) } else { None }
    }
}
