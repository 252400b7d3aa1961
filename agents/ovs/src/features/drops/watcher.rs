//! The tasks that take samples, read counters and answer `drops`.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use agent_pipeline::firewall::drops::read_sample;
use agent_pipeline::firewall::iptables::log::SAMPLE_GROUP;
use agent_pipeline::firewall::{Changes, Policy, iptables};
use agent_runtime::Causes;
use agent_runtime::admin::{Counter, PortNames, Reply, Responder};
use jiff::Timestamp;
use net_support::Gather;
use ovs_lib::Reconciler;
use ovs_lib::control::Control;
use ovs_lib::openflow::{Connection, Packets};
use tokio::sync::{Mutex, Notify, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::NAME;
use super::counters::{self, Last, Roster, Values};
use super::journal::{Journal, Sample, Stream};
use super::listing::{Filter, Question};
use crate::config::Settings;
use crate::features::headers::{self, Headers};
use crate::hybrid::log::Listener;
use crate::refusals::Refusals;
use crate::tools::metrics::Instruments;

/// The switch fetches its datapath's counts twice a second.
const COUNTER_LAG: Duration = Duration::from_secs(1);
/// The pause after a reading is this many times its length, up to a [limit](Kind::longest_pause).
const PAUSE_FACTOR: u32 = 50;
/// The time between readings of the counters that no sample announces, and between tries to listen.
const INTERVAL: Duration = Duration::from_secs(30);
/// How long a question waits for a reading, or a follower's for a sample.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long a follower's samples are gathered.
const FOLLOW_BATCH: Duration = Duration::from_millis(100);
const MAX_QUESTIONS: usize = 24;
const LISTEN: &str = "listen to iptables' samples of drops";

/// Dropping it ends its tasks.
pub(crate) struct Watcher {
    shared: Arc<Shared>,
    _tasks: JoinSet<()>,
    questions: std::sync::Mutex<JoinSet<()>>,
}

struct Shared {
    journal: watch::Sender<Journal>,
    /// It is `None` until the first sync.
    roster: watch::Sender<Option<Arc<Roster>>>,
    faults: watch::Sender<BTreeMap<&'static str, String>>,
    switch: Source,
    netfilter: Source,

    bridge: watch::Receiver<Option<Connection>>,
    control: Control,
    has_qos: bool,
    samples_drops: bool,
    /// Whether the switch has sent a sample since its counters were last read.
    has_sample: AtomicBool,
    has_lost_meters: AtomicBool,
    wake: Arc<Notify>,
    metric: Counter,
    refusals: Refusals,
    started: Timestamp,
}

/// Something that has counters.
#[derive(Default)]
struct Source {
    /// It is locked for the length of a reading.
    last: Mutex<Last>,
    /// Told when a counter may have risen.
    stale: Notify,
    /// Whether a sample announces each rise.
    is_announced: AtomicBool,
}

#[derive(Clone, Copy)]
enum Kind {
    Switch,
    Netfilter,
}

impl Kind {
    /// Reading iptables lists every rule. A slow reading of the switch has only waited its turn.
    fn longest_pause(self) -> Duration {
        Duration::from_secs(match self {
            Self::Switch => 5,
            Self::Netfilter => 60,
        })
    }
}

impl Watcher {
    /// `wake` is told when the switch has [lost its meters](Self::take_lost_meters).
    pub(crate) fn start(
        settings: &Settings,
        bridge: &Reconciler,
        wake: Arc<Notify>,
        instruments: &Instruments,
    ) -> Self {
        let shared = Arc::new(Shared {
            journal: watch::Sender::default(),
            roster: watch::Sender::default(),
            faults: watch::Sender::default(),
            switch: Source::default(),
            netfilter: Source::default(),
            bridge: bridge.subscribe(),
            control: settings.control(),
            has_qos: settings.extensions.iter().any(|extension| extension.enforces_qos()),
            samples_drops: settings.firewall.samples_drops,
            has_sample: AtomicBool::new(false),
            has_lost_meters: AtomicBool::new(false),
            wake,
            metric: instruments.drops.clone(),
            refusals: instruments.refusals.clone(),
            started: Timestamp::now(),
        });
        let mut tasks = JoinSet::new();
        tasks.spawn(Arc::clone(&shared).keep_reading(Kind::Switch));
        tasks.spawn(Arc::clone(&shared).keep_reading(Kind::Netfilter));
        if shared.samples_drops {
            tasks.spawn(Arc::clone(&shared).sample_switch(bridge.packets()));
            tasks.spawn(Arc::clone(&shared).sample_netfilter());
        }
        Self { shared, _tasks: tasks, questions: Default::default() }
    }

    /// Takes in the live ports. `is_silent` says that iptables has refused NFLOG.
    pub(crate) fn follow(&self, policy: &Policy, changes: &Changes, is_silent: bool) {
        let old = self.shared.roster.borrow().clone();
        if old.as_ref().is_some_and(|it| it.is_silent == is_silent && changes.ports().count() == 0)
        {
            return;
        }
        let ports = policy.ports().map(|(id, it)| (id, (it.ofport, iptables::filters(policy, it))));
        let roster = Roster { ports: ports.gather(), is_silent };
        // A reading must find a port's rules gone, before new ones start from zero.
        if let Ok(last) = self.shared.netfilter.last.try_lock()
            && last.ports().any(|port| !roster.ports.contains_key(&port))
        {
            self.shared.netfilter.stale.notify_one();
        }
        self.shared.roster.send_replace(Some(roster.into()));
    }

    /// Whether another program has deleted the meters. The switch reports that to no one, and
    /// then sends every dropped packet.
    pub(crate) fn take_lost_meters(&self) -> bool {
        self.shared.has_lost_meters.swap(false, Ordering::Relaxed)
    }

    /// What `status` lists as failing.
    pub(crate) fn faults(&self) -> Vec<(String, String)> {
        self.shared.faults().into_iter().map(|fault| (NAME.into(), fault)).collect()
    }

    /// Answers in the background. `ports` are those that are plugged.
    pub(crate) fn answer(
        &self,
        question: Question,
        ports: impl Iterator<Item = PortNames>,
        responder: Responder<Result<Reply, String>>,
    ) {
        let shared = Arc::clone(&self.shared);
        let filter = Filter::new(question, ports, &shared.journal.borrow(), Timestamp::now());
        let mut questions = self.questions.lock().unwrap_or_else(PoisonError::into_inner);
        while questions.try_join_next().is_some() {}
        match filter {
            Err(error) => responder.send(Err(error)),
            Ok(_) if questions.len() >= MAX_QUESTIONS => {
                responder.send(Err("too many questions are waiting".into()))
            }
            Ok(filter) => {
                questions.spawn(async move { responder.send(Ok(shared.answer(filter).await)) });
            }
        }
    }
}

impl Shared {
    async fn answer(&self, filter: Filter) -> Reply {
        if filter.follows() {
            let mut journal = self.journal.subscribe();
            if timeout(PATIENCE, journal.wait_for(|it| filter.has_news(it))).await.is_ok() {
                sleep(FOLLOW_BATCH).await;
            }
            return filter.news(&self.journal.borrow());
        }
        let switch = async {
            // Otherwise the last half second's packets would be missing.
            let _ = self.control.call("revalidator/wait", &[]).await;
            self.read(Kind::Switch).await
        };
        let both = async { tokio::join!(switch, self.read(Kind::Netfilter)) };
        let is_late = timeout(PATIENCE, both).await.is_err() || self.bridge.borrow().is_none();
        let mut faults = self.faults();
        faults.extend(is_late.then(|| "the counters do not answer, so counts may be old".into()));
        filter.listing(&self.journal.borrow(), &self.refusals.totals(), self.started, faults)
    }

    fn source(&self, kind: Kind) -> &Source {
        match kind {
            Kind::Switch => &self.switch,
            Kind::Netfilter => &self.netfilter,
        }
    }

    fn roster(&self) -> Option<Arc<Roster>> {
        self.roster.borrow().clone()
    }

    fn faults(&self) -> Vec<String> {
        let is_silent = self.samples_drops && self.roster().is_some_and(|it| it.is_silent);
        let refusal = is_silent.then(|| "iptables refuses NFLOG, so it gives no samples".into());
        self.faults.borrow().values().cloned().chain(refusal).collect()
    }

    /// Notes how a job has ended, and logs a failure that is new.
    fn note(&self, job: &'static str, error: Option<&(dyn std::error::Error + 'static)>) {
        self.faults.send_modify(|faults| {
            let old = faults.remove(job);
            let Some(fault) = error.map(|error| format!("cannot {job}: {}", Causes(error))) else {
                return;
            };
            if old.as_ref() != Some(&fault) {
                warn!("{fault}");
            }
            faults.insert(job, fault);
        });
    }

    fn record(&self, kind: Kind, stream: Stream, frame: &[u8]) {
        if let Some(headers) = Headers::read(&frame[..frame.len().min(headers::LENGTH)]) {
            let sample = Sample { time: Timestamp::now(), headers: headers.summary };
            self.journal.send_modify(|journal| journal.sample(stream, sample));
        }
        self.source(kind).stale.notify_one();
    }

    async fn sample_switch(self: Arc<Self>, mut packets: Packets) {
        while let Some(packet) = packets.next().await {
            let is_ours = packet.userdata.strip_suffix(&[0]) == Some(NAME.as_bytes());
            if let Some(stream) = read_sample(&packet).filter(|_| is_ours) {
                self.has_sample.store(true, Ordering::Relaxed);
                self.record(Kind::Switch, stream, &packet.frame);
            }
        }
    }

    async fn sample_netfilter(self: Arc<Self>) {
        let is_needed = |it: &Option<Arc<Roster>>| {
            it.as_ref().is_some_and(|roster| roster.uses_iptables() && !roster.is_silent)
        };
        while self.roster.subscribe().wait_for(is_needed).await.is_ok() {
            let Err(error) = self.listen().await;
            self.netfilter.is_announced.store(false, Ordering::Relaxed);
            self.note(LISTEN, Some(&error));
            sleep(INTERVAL).await;
        }
    }

    async fn listen(&self) -> std::io::Result<std::convert::Infallible> {
        let mut listener = Listener::open(SAMPLE_GROUP, headers::LENGTH as u32).await?;
        self.netfilter.is_announced.store(true, Ordering::Relaxed);
        self.note(LISTEN, None);
        loop {
            for (device, report, frame) in listener.next().await?.frames {
                let port = self.roster().and_then(|roster| roster.behind(device));
                if let Some((port, reason)) = port.zip(report.reason) {
                    self.record(Kind::Netfilter, (port, (report.direction, reason)), &frame);
                }
            }
        }
    }

    async fn keep_reading(self: Arc<Self>, kind: Kind) {
        let source = self.source(kind);
        let _ = self.roster.subscribe().wait_for(Option::is_some).await;
        loop {
            let start = Instant::now();
            // The end of a flood may come with no sample.
            let has_risen = self.read(kind).await;
            sleep((start.elapsed() * PAUSE_FACTOR).min(kind.longest_pause())).await;
            if !has_risen {
                let is_announced = source.is_announced.load(Ordering::Relaxed);
                tokio::select! {
                    () = source.stale.notified() => {}
                    () = sleep(INTERVAL), if !is_announced => {}
                }
            }
            sleep(COUNTER_LAG).await;
        }
    }

    /// Returns whether any counter has risen.
    async fn read(&self, kind: Kind) -> bool {
        let mut last = self.source(kind).last.lock().await;
        let Some(roster) = self.roster() else { return false };
        let start = Instant::now();
        let values = match kind {
            Kind::Switch => self.read_switch(&roster).await,
            Kind::Netfilter if !roster.uses_iptables() && last.ports().next().is_none() => {
                Some(Values::new())
            }
            Kind::Netfilter => {
                let values = counters::read_netfilter(&roster, &last).await;
                self.note(
                    "read iptables' counts of drops",
                    values.as_ref().err().map(|it| it as _),
                );
                values.ok()
            }
        };
        let Some(values) = values else { return false };
        // The first reading has what was dropped before the agent started, which is no news.
        let time = last.time.map(|_| Timestamp::now());
        let gains = last.update(values, (start, Instant::now()));
        self.journal.send_modify(|journal| {
            for &(stream @ (_, (_, reason)), packets) in &gains {
                journal.count(stream, packets, time);
                self.metric.add(reason.name(), time.map_or(0, |_| packets));
            }
            journal.prune(|port| roster.ports.contains_key(&port));
        });
        !gains.is_empty()
    }

    async fn read_switch(&self, roster: &Roster) -> Option<Values> {
        let bridge = self.bridge.borrow().clone()?;
        let has_sample = self.has_sample.swap(false, Ordering::Relaxed);
        let outcome = counters::read_switch(&bridge, roster, self.has_qos).await;
        // The bridge's reconciler reports a switch that has gone.
        let error = outcome.as_ref().err().filter(|error| !error.is_disconnect());
        self.note("read the switch's counts of drops", error.map(|it| it as _));
        let (values, has_meters) = outcome.ok()?;
        self.switch.is_announced.store(has_meters && !self.has_qos, Ordering::Relaxed);
        if has_sample && !has_meters {
            self.has_lost_meters.store(true, Ordering::Relaxed);
            self.wake.notify_one();
        }
        Some(values)
    }
}
