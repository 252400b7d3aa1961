//! The queue between a connection and the reader of its packets.

use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};

use tokio::sync::mpsc::{self, error::TrySendError};

use crate::openflow::PacketIn;

/// The packets that a bridge sends to its controller, in order.
///
/// A packet that finds the queue full is dropped and counted, so a slow reader never delays a
/// flow change. Each `Packets` of a bridge gets every packet.
#[derive(Debug)]
pub struct Packets {
    queue: mpsc::Receiver<PacketIn>,
    dropped: Arc<AtomicU64>,
}

impl Packets {
    /// How many packets are kept unread.
    pub const CAPACITY: usize = 1024;

    /// The next packet, or `None` once their source has gone. It is cancel safe.
    pub async fn next(&mut self) -> Option<PacketIn> {
        self.queue.recv().await
    }

    /// How many packets have found the queue full. The switch's own drops are not counted.
    pub fn dropped(&self) -> u64 {
        self.dropped.load(Ordering::Relaxed)
    }
}

impl futures_util::Stream for Packets {
    type Item = PacketIn;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<PacketIn>> {
        self.queue.poll_recv(context)
    }
}

/// The writing end of a [`Packets`], which ends when the last clone of this is dropped.
#[derive(Clone, Debug)]
pub(crate) struct PacketSink {
    pub(crate) queue: mpsc::Sender<PacketIn>,
    dropped: Arc<AtomicU64>,
}

impl PacketSink {
    pub(crate) fn new() -> (Self, Packets) {
        let (sender, receiver) = mpsc::channel(Packets::CAPACITY);
        let dropped = Arc::<AtomicU64>::default();
        (Self { queue: sender, dropped: dropped.clone() }, Packets { queue: receiver, dropped })
    }
}

/// A sink that a connection feeds without keeping it alive.
type WeakSink = (mpsc::WeakSender<PacketIn>, Arc<AtomicU64>);

/// The sinks that one connection feeds.
#[derive(Clone, Default)]
pub(super) struct PacketSinks(Arc<Mutex<Vec<WeakSink>>>);

impl PacketSinks {
    /// Adds a sink, unless it is there already.
    pub(super) fn add(&self, sink: &PacketSink) {
        let mut sinks = self.lock();
        sinks.retain(|(queue, dropped)| {
            queue.strong_count() > 0 && !Arc::ptr_eq(dropped, &sink.dropped)
        });
        sinks.push((sink.queue.downgrade(), sink.dropped.clone()));
    }

    pub(super) fn publish(&self, packet: &PacketIn) {
        for (queue, dropped) in self.lock().iter() {
            let Some(queue) = queue.upgrade() else { continue };
            match queue.try_reserve() {
                Ok(place) => place.send(packet.clone()),
                Err(TrySendError::Full(())) => _ = dropped.fetch_add(1, Ordering::Relaxed),
                Err(TrySendError::Closed(())) => {}
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, Vec<WeakSink>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
