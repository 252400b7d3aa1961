//! Keeps the guests talking for the whole run, and hands all that they hear to its judges.
//!
//! Guests use raw frames and have no address configured, so nothing depends on ARP or on a socket.

mod board;
mod frame;

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle, sleep};
use std::time::Duration;

use neutron_lab::eventually;
use neutron_lab::wire::Wire;

use self::board::{Board, Speaker};
#[cfg(test)]
pub(crate) use self::frame::Stamp;
pub(crate) use self::frame::{Endpoint, Heard};
use crate::clock::Moment;
use crate::invariant::steady::Scope;
use crate::invariant::{Invariant, Verdict};
use crate::model::{HostId, Model};
use crate::oracle::Passage;
use crate::site::Site;

/// Each tick sends one datagram on each stream, and a few probes.
const TICK: Duration = Duration::from_millis(50);
/// How long a survey waits for its last probes.
const FLIGHT: Duration = Duration::from_millis(300);

pub(crate) struct Traffic {
    _sender: Worker,
    board: Shared,
}

impl Traffic {
    pub(crate) fn start() -> Self {
        let board = Shared::default();
        let shared = board.clone();
        let sender = Worker::repeat(move || {
            shared.lock().tick();
            sleep(TICK);
        });
        Self { _sender: sender, board }
    }

    /// Judges all that a guest hears, until the listener is dropped.
    pub(crate) fn listen(&self, endpoint: Endpoint, host: HostId, wire: Wire) -> Listener {
        let speaker = Speaker { endpoint, host, wire: Arc::new(wire) };
        let (board, wire) = (self.board.clone(), speaker.wire.clone());
        let receiver = Worker::repeat(move || {
            if let Some(frame) = wire.receive(4 * TICK, |_| true)
                && let Some(heard) = Heard::read(&frame, endpoint)
                && board.lock().hear(heard, endpoint, host)
            {
                wire.send(&frame::answer(&frame));
            }
        });
        Listener { _receiver: receiver, speaker, board: self.board.clone() }
    }

    /// Call it before the cloud is told of a change.
    pub(crate) fn change(&self, model: &Model) {
        self.board.lock().isolation.change(model);
    }

    /// From now on, only what this model allows may pass, and the streams must flow.
    pub(crate) fn settle(&self, model: &Model) {
        let mut board = self.board.lock();
        board.isolation.settle(model, Moment::now());
        board.steady.start(model);
    }

    /// Whether every packet so far was allowed.
    pub(crate) fn verdict(&self) -> Verdict {
        self.board.lock().isolation.verdict()
    }

    /// Sends every probe once, and returns all passages that were tried, and those that worked.
    pub(crate) fn survey(&self) -> (BTreeSet<Passage>, BTreeSet<Passage>) {
        self.board.lock().begin_survey();
        eventually("every probe to be sent", || self.board.lock().is_survey_sent());
        sleep(FLIGHT);
        self.board.lock().survey()
    }

    /// Accounts for the streams' losses since the last audit, during which there were this many
    /// plugs and unplugs.
    pub(crate) fn audit(&self, plugs: usize) -> Verdict {
        self.board.lock().steady.audit(plugs, Moment::now())
    }

    pub(crate) fn begin_outage(&self, scope: Scope) -> Outage {
        Outage(self.board.lock().steady.begin_outage(scope, Moment::now()))
    }

    pub(crate) fn begin_breach(&self, host: HostId) -> Breach {
        Breach(self.board.lock().isolation.begin_breach(host, Moment::now()))
    }

    pub(crate) fn summary(&self) -> [String; 2] {
        let board = self.board.lock();
        [board.isolation.to_string(), board.steady.to_string()]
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

/// A time in which a host lacks flows that the run itself deleted, and may let anything through.
#[must_use]
pub(crate) struct Breach(usize);

impl Breach {
    pub(crate) fn end(self, site: &Site) {
        site.traffic.board.lock().isolation.end_breach(self.0, Moment::now());
    }
}

pub(crate) struct Listener {
    _receiver: Worker,
    speaker: Speaker,
    board: Shared,
}

impl Listener {
    /// Makes the guest send from here, and no longer from any other host.
    pub(crate) fn speak(&self) {
        self.board.lock().add(self.speaker.clone());
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.board.lock().remove(&self.speaker);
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
