//! The extension's I/O: it opens the log, listens to iptables, and reads what the datapath left out.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use agent_pipeline::firewall::iptables::Device;
use agent_pipeline::firewall::iptables::log::GROUP;
use agent_pipeline::firewall::log::{Event, RateLimit};
use agent_runtime::{Causes, SideLog, SideLogSettings};
use net_support::Gather;
use ovs_lib::flow::MeterId;
use ovs_lib::openflow;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tracing::warn;

use super::Stream;
use super::recorder::{Loss, Recorder};
use super::transit::Transit;
use crate::extension::Failure;
use crate::features::headers;
use crate::hybrid::log::{self as iptables, Listener, Reports};

/// Upstream's name for the logger, which parsers may look for.
const LOGGER: &str = "neutron.services.logapi.drivers.openvswitch.ovs_firewall_log";
/// The time between summaries of what was left out, and between tries of what has failed.
const PERIOD: Duration = Duration::from_secs(5);
/// The datagrams of reports that may wait here. Others wait in the socket.
const QUEUE: usize = 16;

/// What limits a stream in the datapath.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Source {
    pub(super) meter: Option<MeterId>,
    pub(super) has_iptables: bool,
}

type Sources = BTreeMap<Stream, Source>;

/// The packets that each stream's limit has left out since it was made.
type Excess = BTreeMap<Stream, u64>;

/// Work of which one run is under way at a time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Job {
    Open,
    Listen,
    Count,
}

#[derive(Debug)]
enum News {
    Opened(SideLog),
    Listening,
    Reports(Reports),
    /// With the packets that each meter has passed.
    Counted(Excess, BTreeMap<Stream, u64>),
    Failed(Job, String),
}

#[derive(Debug)]
pub(super) struct Background {
    output: SideLogSettings,
    /// The integration bridge's management socket.
    bridge: PathBuf,
    limit: RateLimit,

    /// It is `None` until the first sync.
    sources: Option<Sources>,
    uses_iptables: bool,
    /// The last counts. It is `None` while an earlier agent's limits have yet to be read.
    excess: Option<Excess>,
    /// The reports of each stream in this period.
    received: BTreeMap<Stream, u32>,
    transit: Transit,
    may_have_excess: bool,
    period_ends: Option<Instant>,

    /// The jobs that are under way, or done for good.
    started: Vec<Job>,
    faults: BTreeMap<Job, String>,
    tasks: JoinSet<()>,
    news: (mpsc::Sender<News>, mpsc::Receiver<News>),
}

impl Background {
    pub(super) fn new(output: SideLogSettings, bridge: PathBuf, limit: RateLimit) -> Self {
        Self {
            output,
            bridge,
            limit,
            sources: None,
            uses_iptables: false,
            excess: None,
            received: BTreeMap::new(),
            transit: Transit::default(),
            may_have_excess: false,
            period_ends: None,
            started: Vec::new(),
            faults: BTreeMap::new(),
            tasks: JoinSet::new(),
            news: mpsc::channel(QUEUE),
        }
    }

    pub(super) fn file(&self) -> Option<&Path> {
        self.output.file()
    }

    pub(super) fn streams(&self) -> impl Iterator<Item = Stream> + Clone {
        self.sources.iter().flat_map(|sources| sources.keys().copied())
    }

    pub(super) fn faults(&self) -> impl Iterator<Item = &str> {
        self.faults.values().map(String::as_str)
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.period_ends
    }

    pub(super) fn set_sources(&mut self, sources: Sources, now: Instant) {
        match &self.sources {
            None if sources.is_empty() => self.excess = Some(Excess::new()),
            None => (self.may_have_excess, self.period_ends) = (true, Some(now)),
            // A limit that has been replaced counts from zero.
            Some(old) => {
                let is_kept = |stream: &Stream| old.get(stream) == sources.get(stream);
                self.excess.iter_mut().for_each(|it| it.retain(|stream, _| is_kept(stream)));
                self.transit.retain(|stream| is_kept(stream) && sources.contains_key(stream));
            }
        }
        self.uses_iptables = sources.values().any(|source| source.has_iptables);
        self.faults.retain(|&job, _| job != Job::Listen || self.uses_iptables);
        self.sources = Some(sources);
    }

    /// As [`count`](Self::count), for a report from the switch.
    pub(super) fn count_metered(&mut self, stream: Stream, now: Instant) {
        self.transit.arrive(stream);
        self.count(stream, now);
    }

    /// Notes a report. A limit leaves nothing out until it has passed a burst, and that burst is in
    /// one period or two. So a quiet host's counters are never read.
    fn count(&mut self, stream: Stream, now: Instant) {
        let received = self.received.entry(stream).or_default();
        *received += 1;
        self.may_have_excess |= *received >= self.limit.burst / 2;
        self.period_ends.get_or_insert(now + PERIOD);
    }

    /// It is ready if `recorder` may have something to write.
    pub(super) fn poll(
        &mut self,
        recorder: &mut Recorder,
        now: Instant,
        context: &mut Context<'_>,
    ) -> Poll<()> {
        let has_period_ended = self.period_ends.take_if(|end| *end <= now).is_some();
        if has_period_ended {
            self.end_period(recorder, now);
        }
        let is_due = |job| {
            !self.started.contains(&job) && (has_period_ended || !self.faults.contains_key(&job))
        };
        let (opens, listens) = (is_due(Job::Open), self.uses_iptables && is_due(Job::Listen));
        if opens {
            self.start(Job::Open, open(self.output.clone()));
        }
        if listens {
            self.start(Job::Listen, listen(self.news.0.clone()));
        }
        match self.news.1.poll_recv(context) {
            Poll::Ready(Some(news)) => self.take_in(news, recorder, now),
            _ if has_period_ended => {}
            _ => return Poll::Pending,
        }
        Poll::Ready(())
    }

    fn end_period(&mut self, recorder: &mut Recorder, now: Instant) {
        self.received.clear();
        for (stream, packets) in self.transit.take_lost() {
            recorder.leave_out(Some(stream), Loss::Queue, packets);
        }
        if self.started.contains(&Job::Count) {
            self.period_ends = Some(now + PERIOD);
        } else if std::mem::take(&mut self.may_have_excess) {
            let sources = self.sources.clone().unwrap_or_default();
            self.start(Job::Count, count(self.bridge.clone(), sources));
        } else {
            recorder.summarize();
        }
    }

    fn start(
        &mut self,
        job: Job,
        work: impl Future<Output = Result<News, Failure>> + Send + 'static,
    ) {
        while self.tasks.try_join_next().is_some() {}
        self.started.push(job);
        let news = self.news.0.clone();
        self.tasks.spawn(async move {
            let failed = |error: Failure| News::Failed(job, Causes(&*error).to_string());
            let _ = news.send(work.await.unwrap_or_else(failed)).await;
        });
    }

    fn take_in(&mut self, news: News, recorder: &mut Recorder, now: Instant) {
        match news {
            News::Opened(output) => {
                self.faults.remove(&Job::Open);
                recorder.output = Some(output);
            }
            News::Listening => drop(self.faults.remove(&Job::Listen)),
            News::Reports(Reports { frames, lost }) => {
                recorder.leave_out(None, Loss::Queue, lost);
                for (device, report, frame) in frames {
                    let sources = self.sources.as_ref();
                    if let Some(stream) = sources.and_then(|it| find(it, device, report.event)) {
                        self.count(stream, now);
                        recorder.take_in(stream.0, report, &frame);
                    }
                }
            }
            News::Counted(excess, passed) => {
                if self.transit.read(passed, self.excess.is_none()) {
                    self.period_ends = Some(now + PERIOD);
                }
                self.started.retain(|&job| job != Job::Count);
                self.faults.remove(&Job::Count);
                self.add_up(excess, recorder, now);
                recorder.summarize();
            }
            News::Failed(job, cause) => {
                self.started.retain(|&other| other != job);
                self.may_have_excess |= job == Job::Count;
                self.period_ends.get_or_insert(now + PERIOD);
                recorder.summarize();
                let fault = match job {
                    Job::Open => format!("cannot open the packet log: {cause}"),
                    Job::Listen => format!("cannot listen to NFLOG group {GROUP}: {cause}"),
                    Job::Count => format!("cannot count the packets that were not logged: {cause}"),
                };
                if self.faults.get(&job) != Some(&fault) {
                    warn!("{fault}");
                }
                self.faults.insert(job, fault);
            }
        }
    }

    fn add_up(&mut self, excess: Excess, recorder: &mut Recorder, now: Instant) {
        let Some(before) = self.excess.replace(excess.clone()) else { return };
        for (stream, total) in excess {
            // A count that has fallen is that of a switch that has restarted.
            let last = before.get(&stream).copied().unwrap_or_default();
            let packets = total.checked_sub(last).unwrap_or(total);
            recorder.leave_out(Some(stream), Loss::Datapath, packets);
            if packets > 0 {
                // The end of a flood may pass too few packets to be noticed.
                self.may_have_excess = true;
                self.period_ends.get_or_insert(now + PERIOD);
            }
        }
    }
}

async fn open(output: SideLogSettings) -> Result<News, Failure> {
    Ok(News::Opened(tokio::task::spawn_blocking(move || output.open(LOGGER)).await??))
}

/// It ends only if it fails.
async fn listen(news: mpsc::Sender<News>) -> Result<News, Failure> {
    let mut listener = Listener::open(GROUP, headers::LENGTH as u32).await?;
    let mut next = News::Listening;
    while news.send(next).await.is_ok() {
        next = News::Reports(listener.next().await?);
    }
    Err(io::Error::from(io::ErrorKind::BrokenPipe).into())
}

/// The stream that netfilter means by the start of its port's id.
fn find(sources: &Sources, device: Device, event: Event) -> Option<Stream> {
    let (first, last) = device.ports().into_inner();
    let mut streams = sources.range((first, event)..=(last, event));
    streams.find(|((_, of), source)| *of == event && source.has_iptables).map(|(&stream, _)| stream)
}

async fn count(bridge: PathBuf, sources: Sources) -> Result<News, Failure> {
    let (mut parts, mut passed) = (Vec::new(), BTreeMap::new());
    if sources.values().any(|source| source.has_iptables) {
        for ((device, event), packets) in iptables::counts().await?.unlogged {
            parts.extend(find(&sources, device, event).map(|stream| (stream, packets)));
        }
    }
    let meters = sources.iter().filter_map(|(&stream, source)| Some((source.meter?, stream)));
    let meters = meters.gather::<BTreeMap<_, _>>();
    if !meters.is_empty() {
        let connection = openflow::Options::default().connect_unix(bridge).await?;
        for stats in connection.meter_stats().await? {
            let packets = stats.exceeded.iter().map(|band| band.packets).sum();
            if let Some(&stream) = meters.get(&stats.meter) {
                parts.push((stream, packets));
                passed.insert(stream, stats.offered.packets.saturating_sub(packets));
            }
        }
    }
    let mut excess = Excess::new();
    parts.into_iter().for_each(|(stream, packets)| *excess.entry(stream).or_default() += packets);
    Ok(News::Counted(excess, passed))
}
