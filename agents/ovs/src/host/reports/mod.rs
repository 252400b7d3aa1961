//! What the server is told of each port's status.

mod absentees;
mod arrivals;
mod disputes;
mod queue;
mod reported;
mod stragglers;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use agent_pipeline::Subject;
use agent_rpc::notify::Notification;
use agent_rpc::resources::PortStatus;
use net_support::Gather;
use neutron_types::{LocalVlan, PortId};

pub(super) use self::absentees::{Absentees, is_an_ovs_agents};
use self::arrivals::Announced;
use self::disputes::Disputes;
use self::queue::StatusQueue;
pub(crate) use self::queue::{Report, Status};
pub(super) use self::reported::Reported;
use self::reported::{Health, Placement};
use self::stragglers::Stragglers;
use super::View;
use super::input::Inputs;
use super::port::{Dead, Path, PortState, Presence, Protection, is_active_on};
use super::tracker::{Step, Tracker};
use crate::config::BridgeId;

/// More would only take the server's time from pulls, but one slow call must not hold up all others.
const MAX_IN_FLIGHT: usize = 2;
/// How long a busy server may take to give a port the status that was reported.
const FOLLOW_UP: Duration = Duration::from_secs(20);
/// The wait doubles each time, so the last of these still comes before Nova gives up on a port.
const MAX_REMINDERS: u8 = 3;

#[derive(Debug)]
pub(super) struct Reports {
    pub(super) queue: StatusQueue,
    pub(super) reported: Inputs<PortId, Reported>,
    announced: Announced,
    in_flight: usize,
    /// The ports that have been reported, by when the server should have their status right, each
    /// with the reminders that it has had.
    follow_ups: BTreeSet<(Instant, PortId, u8)>,
    /// The ports whose next report repeats one that had no effect, and which reminder that is.
    reminders: BTreeMap<PortId, u8>,
    stragglers: Stragglers,
    disputes: Disputes,
}

impl Reports {
    pub(super) fn new(tracker: &Tracker) -> Self {
        Self {
            queue: StatusQueue::default(),
            reported: Inputs::new(tracker.source("reports")),
            announced: Announced::new(),
            in_flight: 0,
            follow_ups: BTreeSet::new(),
            reminders: BTreeMap::new(),
            stragglers: Stragglers::default(),
            disputes: Disputes::default(),
        }
    }

    /// Reports a port down because its VIF has gone. Nova waits for that even if there is a new one.
    pub(super) fn unplugged(&mut self, id: PortId) {
        self.queue.down(id);
        self.reminders.remove(&id);
        self.reported.set(id, Some(Reported::Down { revision: None }));
    }

    /// Queues the reports that are now true. Returns when each port that now forwards for the first
    /// time was first seen.
    pub(super) fn update(
        &mut self,
        view: &mut View,
        protections: &Inputs<PortId, Protection>,
        is_usable: impl Fn(BridgeId) -> bool,
    ) -> Vec<Instant> {
        view.vifs.take_unplugged().into_iter().for_each(|id| self.unplugged(id));
        let (tracker, mut first_seen) = (view.tracker.clone(), Vec::new());
        for id in tracker.take_ports(Step::Report) {
            let task = (Step::Report, Subject::Port(id));
            if view.state(id).is_none() {
                tracker.forget(task);
                self.reported.set(id, None);
                self.disputes.forget(id);
                continue;
            }
            let (health, status) = tracker.run(task, || {
                let health = health(view, id, protections.get(id).copied(), &is_usable);
                (health, self.report(view, id, health))
            });
            let Health::Working(placement) = health else {
                tracker.defer(task);
                continue;
            };
            if let Some((vlan, _)) = placement.wiring {
                first_seen.extend(view.vifs.first_seen.remove(&id));
                status.inspect(|_| view.world.peers.port_came_up(vlan));
            }
            // A new revision alone changes no input, but may mean that the server undid a report.
            let is_active =
                view.record(id).found().is_some_and(|it| it.status == PortStatus::Active);
            if !(is_active || self.queue.has(id)) {
                tracker.defer(task);
            }
        }
        first_seen
    }

    fn report(&mut self, view: &View, id: PortId, health: Health) -> Option<Status> {
        let before = self.reported.get(id).copied().unwrap_or_default();
        let (after, status) = before.next(health, view.record(id).found(), &view.host);
        self.reported.set(id, Some(after));
        match status {
            Some(Status::Down) => self.queue.down(id),
            Some(_) => self.queue.up(id),
            None if after == Reported::Nothing && health != Health::Pending => {
                self.queue.withdraw(id)
            }
            None => {}
        }
        status
    }

    /// Makes every port worth reporting again, unless the server already agrees.
    pub(super) fn doubt_all(&mut self) {
        self.queue.retry_now();
        let doubted = self.reported.all().iter().map(|(&id, reported)| (id, reported.doubted()));
        self.reported.set_all(doubted.gather());
    }

    pub(super) fn has_waiting(&self) -> bool {
        self.queue.has_waiting()
    }

    /// Has each port reported again whose status has not followed its report. When our "up"
    /// and the DHCP agent's report reach the server together, each can find the other still to come,
    /// and neither counts. A "down" that crosses another change to the port can be dropped. And
    /// the server only logs a failure to make a port active.
    pub(super) fn follow_up(&mut self, view: &View) {
        while let Some(&(due, id, reminders)) = self.follow_ups.first()
            && due <= view.now()
        {
            self.follow_ups.pop_first();
            let (Some(&reported), Some(record)) = (self.reported.get(id), view.record(id).found())
            else {
                continue;
            };
            let is_bound = view.state(id).and_then(PortState::presence) == Some(Presence::Bound);
            let is_ignored = match reported {
                Reported::Down { .. } => is_active_on(record, &view.host),
                _ => is_bound && record.status != PortStatus::Active,
            };
            if is_ignored {
                self.reminders.insert(id, reminders + 1);
                self.reported.set(id, Some(reported.doubted()));
            }
        }
    }

    pub(super) fn hear(&mut self, view: &View, notification: &Notification, now: Instant) {
        self.disputes.hear(view, notification, now);
    }

    /// Has each port reported up again that a late announcement may have [removed](stragglers) from
    /// the other hosts, or has [displaced](disputes) there.
    pub(super) fn announce_again(&mut self, view: &View) {
        let removed = std::iter::from_fn(|| self.stragglers.take_due(view.now()));
        for id in removed.chain(self.disputes.take_due(view)) {
            let presence = view.state(id).and_then(PortState::presence);
            if matches!(self.reported.get(id), Some(Reported::Up { .. }))
                && matches!(presence, Some(Presence::Bound | Presence::Replicated))
            {
                self.queue.up(id);
            }
        }
    }

    pub(super) fn next_deadline(&self, now: Instant) -> Option<Instant> {
        let follow_up = self.follow_ups.first().map(|&(due, ..)| due);
        let repeats = [self.stragglers.next_deadline(), self.disputes.next_deadline()];
        [follow_up, self.queue.next_retry(now)].into_iter().chain(repeats).flatten().min()
    }

    /// Starts a call for at most `limit` ports, if one is due. It comes with the segments whose
    /// forwarding entries it asks for.
    pub(super) fn start(
        &mut self,
        view: &mut View,
        limit: usize,
    ) -> Option<(Report, Vec<LocalVlan>)> {
        if self.in_flight == MAX_IN_FLIGHT {
            return None;
        }
        let refresh = self.start_refresh(view, limit);
        let call =
            refresh.or_else(|| Some((self.queue.start_next(limit, view.now())?, Vec::new())))?;
        self.in_flight += 1;
        Some(call)
    }

    pub(super) fn finish(
        &mut self,
        view: &mut View,
        (report, segments): (Report, Vec<LocalVlan>),
        failed: &[PortId],
    ) {
        let now = view.now();
        self.in_flight -= 1;
        self.queue.finish(&report, failed, now);
        if report.status == Status::Down && view.world.peers.is_populated() {
            for &id in &report.ports {
                self.stragglers.down_ended(id, failed.contains(&id), now);
            }
        }
        for &id in report.ports.iter().filter(|&&id| self.reported.contains(id)) {
            view.tracker.defer((Step::Report, Subject::Port(id)));
            if !failed.contains(&id)
                && let reminders @ ..MAX_REMINDERS = self.reminders.remove(&id).unwrap_or(0)
            {
                self.follow_ups.insert((now + FOLLOW_UP * (1 << reminders), id, reminders));
            }
        }
        for (port, vlan) in report.ports.iter().zip(segments) {
            view.world.peers.dump_requested(vlan, !failed.contains(port), now);
        }
    }

    /// The server dumps a network's entries for a port that is reported up on it, and only for one
    /// that it counts as this host's. It builds a dump for each such port, so one port is sent.
    fn start_refresh(&mut self, view: &mut View, limit: usize) -> Option<(Report, Vec<LocalVlan>)> {
        let rank = |id| {
            let Some(PortState::Open(wiring)) = view.state(id) else { return None };
            let preference = match wiring.presence {
                // One that is due to be reported anyway makes the request cost nothing more.
                Presence::Bound => u8::from(!self.queue.is_waiting(id)),
                Presence::Replicated => 2,
                // Nova would take the source's report of a migrating port for the target's. That is
                // risked only for a guest that could otherwise reach no other host.
                Presence::Leaving if view.world.peers.of(wiring.vlan).is_empty() => 3,
                Presence::Arriving | Presence::Leaving | Presence::Visiting => return None,
            };
            let is_up = matches!(self.reported.get(id), Some(Reported::Up { .. }));
            (is_up && self.queue.is_free(id, view.now())).then_some((preference, id))
        };
        let carrier = |vlan| Some((vlan, view.vlans.ports_on(vlan).filter_map(rank).min()?.1));
        let wanted = view.world.peers.needing_dumps().into_iter();
        let carriers: BTreeMap<_, _> = wanted.filter_map(carrier).take(limit).gather();
        carriers.keys().for_each(|&vlan| view.world.peers.start_dump(vlan));
        let (segments, ports): (Vec<_>, Vec<_>) = carriers.into_iter().unzip();
        (!ports.is_empty()).then(|| (self.queue.start_refresh(ports), segments))
    }
}

/// `is_usable` says whether another bridge has confirmed its flows, and has its link and tunnels.
fn health(
    view: &View,
    id: PortId,
    protection: Option<Protection>,
    is_usable: impl Fn(BridgeId) -> bool,
) -> Health {
    let can_forward = |path: Path| {
        let is_registered = match path {
            Path::Tunnel(_, kind, _) => view.world.peers.is_registered(kind),
            _ => true,
        };
        is_registered && path.bridge().is_none_or(&is_usable)
    };
    match view.state(id) {
        _ if view.is_provisional() => Health::Pending,
        Some(PortState::Dead(dead)) if dead.is_failure() || *dead == Dead::AdminDown => {
            Health::Broken
        }
        None | Some(PortState::Waiting | PortState::Dead(_)) => Health::NotOurs,
        Some(&PortState::Ancillary(presence)) => {
            Health::Working(Placement { presence, wiring: None })
        }
        _ if protection == Some(Protection::Refused) => Health::Broken,
        Some(PortState::Open(it))
            if protection == Some(Protection::Current) && can_forward(it.path) =>
        {
            Health::Working(Placement { presence: it.presence, wiring: Some((it.vlan, it.path)) })
        }
        Some(_) => Health::Pending,
    }
}
