//! The host's side of its dealings with the server: notifications, calls and their answers.
//!
//! No call is ever awaited on the wiring path: the loop starts them, and feeds the answers back.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use agent_rpc::api;
use agent_rpc::cache::{Comparison, PullRequest, Pulled, Summary};
use agent_rpc::notify::{Interest, Notification};
use agent_rpc::resources::{ResourceType, ResourceVersions};
use neutron_types::{LocalVlan, NetworkId, PortId, TunnelType};
use serde_json::{Map, Value};

use super::Host;
use super::adoption::PullFailures;
use super::reports::Report;
use super::world::Remote;
use crate::extension::{Call, Reply};

#[derive(Debug)]
pub(crate) enum Request {
    Pull(PullRequest),
    TunnelSync(TunnelType, IpAddr),
    /// A status report, and the segments whose forwarding entries it asks for.
    Report(Report, Vec<LocalVlan>),
    /// A call of the feature at this place in the list.
    Feature(usize, Call),
    Compare(Comparison),
    /// The comparison of restored ports.
    Revalidate(Comparison),
    /// The ports of these networks that changed within this time, and which of these remote ports
    /// have gone.
    Neighbours(Vec<NetworkId>, Duration, BTreeSet<Remote>),
    /// Which of these ports are unchanged, once any announcement of theirs has had time to arrive.
    Recheck(Vec<api::Port>),
    /// The ports that the server has active on this host.
    ActivePorts,
}

#[derive(Debug)]
pub(crate) enum Answer {
    Pull(PullRequest, Result<Pulled, agent_rpc::Error>),
    /// Every endpoint and its host, unless the call failed.
    TunnelSync(TunnelType, Option<Vec<(IpAddr, Option<String>)>>),
    Report {
        report: Report,
        segments: Vec<LocalVlan>,
        failed: Vec<PortId>,
    },
    Feature(usize, Reply),
    Compare(Comparison, Result<Summary, agent_rpc::Error>),
    Revalidate(Comparison, Option<Summary>),
    Neighbours(Vec<api::Port>, BTreeSet<Remote>),
    Recheck(Vec<api::Port>),
    ActivePorts(Option<Vec<api::Port>>),
}

impl Request {
    /// Its label in the metrics.
    pub(crate) fn kind(&self) -> &'static str {
        match self {
            Self::Pull(_) | Self::Revalidate(_) => "pull",
            Self::TunnelSync(..) => "tunnel_sync",
            Self::Report(..) => "status",
            Self::Feature(_, call) => call.kind(),
            Self::Compare(_) | Self::Neighbours(..) | Self::Recheck(_) | Self::ActivePorts => {
                "compare"
            }
        }
    }
}

impl Host {
    /// The notifications that it needs.
    pub(crate) fn interest(&self, versions: ResourceVersions) -> Interest {
        let mut types: Vec<ResourceType> = self.view.world.cache.resource_types();
        let mut interest = Interest::new(&self.view.host).tunnels();
        if self.view.layout.overlay.as_ref().is_some_and(|overlay| overlay.l2_population) {
            interest = interest.l2population();
        }
        for feature in self.features.iter() {
            types.extend(feature.resource_types());
            interest = feature.subscribe(interest);
        }
        interest.resources(versions, types)
    }

    /// Adds what changes to the `configurations` of the agent's heartbeat.
    pub(crate) fn describe(&self, configurations: &mut Map<String, Value>) {
        configurations.insert("devices".into(), self.port_count().into());
        self.features.iter().for_each(|feature| feature.describe(configurations));
    }

    pub(crate) fn notify(&mut self, notification: Notification, now: Instant) {
        self.restoration.iter_mut().for_each(|it| it.hear(now));
        self.features.each(|feature| feature.notify(&notification));
        self.reports.hear(&self.view, &notification, now);
        self.view.world.notify(notification);
    }

    /// Asks the server for everything again. What is known stays in use until the answers come.
    /// Returns a call to start at once, if it needs one.
    pub(crate) fn resync(&mut self) -> Option<Request> {
        self.begin_resync();
        let revalidation = self.start_revalidation();
        if revalidation.is_none() {
            self.view.world.cache.invalidate();
        }
        self.view.world.peers.invalidate();
        self.features.each(|feature| feature.refresh());
        self.reports.doubt_all();
        self.review_absentees(false);
        self.pull_failures = PullFailures::default();
        // The first plan is a full one itself.
        self.is_recompute_due = self.is_synced;
        revalidation
    }

    /// Registers the tunnel endpoints again, which the server may have dropped with the agent's record.
    pub(crate) fn register_again(&mut self) {
        self.view.world.peers.register_again();
    }

    /// The pulls that are due.
    pub(crate) fn start_pulls(&mut self) -> impl Iterator<Item = Request> + use<> {
        self.view.world.cache.next_pulls().into_iter().map(Request::Pull)
    }

    /// The features' calls that are due.
    pub(crate) fn start_feature_calls(&mut self) -> Vec<Request> {
        let calls = self.features.calls(&self.view).into_iter();
        if let Some(restoration) = &mut self.restoration {
            *restoration.feature_calls.get_or_insert(0) += calls.len();
        }
        calls.map(|(index, call)| Request::Feature(index, call)).collect()
    }

    /// The other calls that are due, with at most `limit` ports in each report.
    pub(crate) fn start_calls(&mut self, limit: usize, now: Instant) -> Vec<Request> {
        self.view.tracker.set_time(now);
        let mut requests = Vec::new();
        // No port is reported before the first sync, so until then the server's time goes to pulls.
        while self.is_synced
            && let Some((kind, local_ip)) = self.view.world.peers.start_sync(now)
        {
            requests.push(Request::TunnelSync(kind, local_ip));
        }
        requests.extend(self.start_feature_calls());
        if self.is_provisional() {
            return requests;
        }
        while let Some((report, segments)) = self.reports.start(&mut self.view, limit) {
            requests.push(Request::Report(report, segments));
        }
        requests.extend(self.ask_for_active_ports());
        requests.extend(self.recheck_neighbours());
        requests
    }

    pub(crate) fn answer(&mut self, answer: Answer, now: Instant) {
        self.view.tracker.set_time(now);
        // The failures of an outage say nothing of any one pull.
        if self.restoration.as_mut().is_some_and(|it| it.note(&answer, now)) {
            self.pull_failures = PullFailures::default();
        }
        if matches!(&answer, Answer::Compare(comparison, Ok(_)) if !comparison.is_empty()) {
            self.pull_failures.note(true, now);
        }
        let world = &mut self.view.world;
        match answer {
            Answer::Pull(request, result) => {
                self.pull_failures.note(result.is_ok(), now);
                self.resync.hear(&request);
                world.cache.apply_pull(request, result);
            }
            Answer::TunnelSync(kind, endpoints) => world.peers.finish_sync(kind, endpoints, now),
            Answer::Compare(comparison, Ok(summary))
            | Answer::Revalidate(comparison, Some(summary)) => {
                world.cache.apply_comparison(&comparison, &summary)
            }
            Answer::Compare(_, Err(_)) => {}
            Answer::Revalidate(_, None) => world.cache.invalidate(),
            Answer::Neighbours(changed, vanished) => {
                self.remove_vanished(vanished);
                self.compare_neighbours(changed)
            }
            Answer::Recheck(settled) => self.correct_neighbours(&settled),
            Answer::ActivePorts(ports) => self.report_absentees(ports),
            Answer::Feature(index, reply) => self.features.answer(&self.view, index, reply),
            Answer::Report { report, segments, failed } => {
                self.reports.finish(&mut self.view, (report, segments), &failed)
            }
        }
    }
}
