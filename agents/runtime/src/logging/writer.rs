//! A thread for each sink, so that a full pipe or a slow disk costs lines and holds nothing up.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender};
use std::{io, thread};

use super::sink::Sink;

/// How many bytes of lines may wait for one sink.
pub(super) const BACKLOG: usize = 1 << 20;

/// A line's syslog severity, and its text.
pub(super) type Line = (u8, String);

enum Order {
    Write(Line),
    /// The sender is dropped once all that came before it has been written.
    Flush(Sender<()>),
}

#[derive(Default)]
struct Tally {
    waiting_bytes: AtomicUsize,
    /// The count of lines that were dropped or that the sink refused, since the last notice of
    /// loss.
    lost: AtomicU64,
}

/// The queue to one sink. The sink's thread ends when this is dropped and the backlog is written.
pub(super) struct Writer {
    orders: Sender<Order>,
    tally: Arc<Tally>,
}

impl Writer {
    /// `loss_notice` makes the line that says how many were lost.
    pub(super) fn start(
        mut sink: Sink,
        loss_notice: impl Fn(u64) -> Line + Send + 'static,
    ) -> io::Result<Self> {
        let (orders, queue) = mpsc::channel();
        let tally = Arc::new(Tally::default());
        let shared = Arc::clone(&tally);
        let work = move || {
            for order in queue {
                match order {
                    Order::Write(line) => write(&mut sink, line, &shared, &loss_notice),
                    Order::Flush(done) => drop(done),
                }
            }
        };
        thread::Builder::new().name("log".into()).spawn(work)?;
        Ok(Self { orders, tally })
    }

    pub(super) fn is_full(&self) -> bool {
        self.tally.waiting_bytes.load(Relaxed) >= BACKLOG
    }

    pub(super) fn write(&self, line: Line) {
        let Tally { waiting_bytes, lost } = &*self.tally;
        if self.is_full() {
            lost.fetch_add(1, Relaxed);
        } else {
            waiting_bytes.fetch_add(line.1.len(), Relaxed);
            let _ = self.orders.send(Order::Write(line));
        }
    }

    /// The receiver is disconnected once the present backlog has been written.
    pub(super) fn flush(&self) -> Receiver<()> {
        let (done, receiver) = mpsc::channel();
        let _ = self.orders.send(Order::Flush(done));
        receiver
    }
}

fn write(
    sink: &mut Sink,
    (severity, text): Line,
    tally: &Tally,
    loss_notice: impl Fn(u64) -> Line,
) {
    let outcome = sink.write(severity, &text);
    let is_last = tally.waiting_bytes.fetch_sub(text.len(), Relaxed) == text.len();
    if outcome.is_err() {
        tally.lost.fetch_add(1, Relaxed);
    } else if let lost @ 1.. = tally.lost.load(Relaxed)
        // A sink that never catches up gets notices of loss too, but not after every line.
        && (is_last || lost >= 1000)
    {
        let (severity, text) = loss_notice(lost);
        if sink.write(severity, &text).is_ok() {
            tally.lost.fetch_sub(lost, Relaxed);
        }
    }
}
