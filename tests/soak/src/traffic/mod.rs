//! Keeps the guests talking for the whole run, and hands all that they hear to its judges.
//!
//! Guests use raw frames and have no address configured, so nothing depends on their kernels.

mod board;
mod client;
mod frame;
mod probes;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle, sleep};
use std::time::Duration;

use neutron_lab::wire::Wire;
use neutron_lab::{eventually, stretched};

use self::board::{Board, Speaker};
pub(crate) use self::client::Client;
use self::frame::Heard;
pub(crate) use self::frame::Mac;
pub(crate) use self::probes::{Attempt, Effect, effects};
use crate::clock::Moment;
use crate::invariant::isolation::Lapse;
use crate::invariant::steady::Scope;
use crate::invariant::{Invariant, Verdict};
use crate::model::{Attachment, Guest, GuestId, HostId, Model};
use crate::oracle::Probe;
use crate::site::Site;

/// Each tick sends one datagram on each stream, and a few probes.
const TICK: Duration = Duration::from_millis(50);
/// How often an agent is asked whether it is ready.
const POLL: Duration = Duration::from_millis(400);
/// How long a survey waits for its last probes.
const FLIGHT: Duration = Duration::from_millis(500);

pub(crate) struct Traffic {
    workers: Vec<Worker>,
    board: Shared,
}

impl Traffic {
    pub(crate) fn start() -> Self {
        let board = Shared::default();
        let shared = board.clone();
        let sender = Worker::repeat(move || {
            shared.lock().tick();
            sleep(stretched(TICK));
        });
        Self { workers: vec![sender], board }
    }

    /// Keeps asking whether a host is ready.
    pub(crate) fn watch(&mut self, host: HostId, is_ready: impl Fn() -> bool + Send + 'static) {
        let board = self.board.clone();
        self.workers.push(Worker::repeat(move || {
            let is_ready = is_ready();
            board.lock().readiness.record(host, is_ready, Moment::now());
            sleep(stretched(POLL));
        }));
    }

    /// Has a guest send, and judges all that it hears, until the listener is dropped.
    pub(crate) fn listen(
        &self,
        id: GuestId,
        guest: &Guest,
        vlan: Option<u16>,
        wire: Wire,
    ) -> Listener {
        let Guest { network, host, .. } = *guest;
        let is_trunked = guest.attachment != Attachment::Plain;
        let speaker = Speaker { guest: id, network, host, is_trunked, vlan, wire: Arc::new(wire) };
        self.board.lock().speakers.insert(id, speaker.clone());
        let board = self.board.clone();
        let receiver = Worker::repeat(move || {
            if let Some(frame) = speaker.wire.receive(4 * TICK, |_| true)
                && let Some(heard) = Heard::read(&frame)
            {
                board.lock().hear(heard, &speaker);
            }
        });
        Listener { _receiver: receiver, guest: id, board: self.board.clone() }
    }

    /// Call it before the cloud is told of a change.
    pub(crate) fn change(&self, model: &Model, disturbed: &[GuestId]) {
        self.board.lock().change(model, disturbed);
    }

    /// From now on, only what the model allows may pass, and the streams must flow.
    pub(crate) fn settle(&self) {
        self.board.lock().settle();
    }

    /// What the judges have found since they were last asked.
    pub(crate) fn verdict(&self) -> Verdict {
        self.board.lock().verdict()
    }

    /// Sends every probe once, and returns what came of each.
    pub(crate) fn survey(&self) -> BTreeMap<Probe, BTreeSet<Effect>> {
        self.board.lock().begin_survey();
        eventually("every probe to be sent", || self.board.lock().is_survey_sent());
        sleep(stretched(FLIGHT));
        self.board.lock().survey()
    }

    /// Accounts for the streams' losses since the last audit, during which there were this many
    /// plugs and unplugs.
    pub(crate) fn audit(&self, plugs: usize) -> Verdict {
        self.board.lock().steady.audit(plugs, Moment::now())
    }

    pub(crate) fn begin_outage(&self, scope: Scope) -> Outage {
        self.expect_flooding();
        Outage(self.board.lock().steady.begin_outage(scope, Moment::now()))
    }

    /// Until the cloud settles, switches may not know where addresses are.
    pub(crate) fn expect_flooding(&self) {
        self.board.lock().privacy.forget();
    }

    pub(crate) fn begin_breach(&self, host: HostId, lapse: Lapse) -> Breach {
        Breach(self.board.lock().isolation.begin_breach(host, lapse, Moment::now()))
    }

    pub(crate) fn begin_blindness(&self, host: HostId) -> Blindness {
        Blindness(self.board.lock().readiness.begin_blindness(host, Moment::now()))
    }

    pub(crate) fn summary(&self) -> [String; 4] {
        let Board { isolation, privacy, readiness, steady, .. } = &*self.board.lock();
        [isolation.to_string(), privacy.to_string(), readiness.to_string(), steady.to_string()]
    }
}

/// A time in which some streams may lose datagrams.
#[must_use]
pub(crate) struct Outage(usize);

impl Outage {
    /// Ends it as soon as those streams flow again.
    pub(crate) fn end(self, site: &Site) -> Verdict {
        let mended = Moment::now();
        site.expect(Invariant::Steady, || {
            site.traffic.board.lock().steady.end_outage(self.0, mended, Moment::now())
        })
    }
}

/// A time in which the run itself has made a host let too much through.
#[must_use]
pub(crate) struct Breach(usize);

impl Breach {
    pub(crate) fn end(self, site: &Site) {
        site.traffic.board.lock().isolation.end_breach(self.0, Moment::now());
    }
}

/// A time in which a host's agent cannot know that the host is wrong.
#[must_use]
pub(crate) struct Blindness(usize);

impl Blindness {
    pub(crate) fn end(self, site: &Site) {
        site.traffic.board.lock().readiness.end_blindness(self.0, Moment::now());
    }
}

pub(crate) struct Listener {
    _receiver: Worker,
    guest: GuestId,
    board: Shared,
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.board.lock().speakers.remove(&self.guest);
    }
}

#[derive(Clone, Default)]
struct Shared(Arc<Mutex<Board>>);

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Board> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A thread that ends when this is dropped.
struct Worker {
    is_stopped: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Worker {
    fn repeat(mut work: impl FnMut() + Send + 'static) -> Self {
        let is_stopped = Arc::new(AtomicBool::new(false));
        let flag = is_stopped.clone();
        let thread = thread::spawn(move || {
            while !flag.load(Relaxed) {
                work();
            }
        });
        Self { is_stopped, thread: Some(thread) }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.is_stopped.store(true, Relaxed);
        let has_failed = self.thread.take().is_some_and(|thread| thread.join().is_err());
        assert!(!has_failed || thread::panicking(), "a guest stopped sending or listening");
    }
}
