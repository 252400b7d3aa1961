//! Traffic whose rate is measured where it arrives.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use neutron_lab::{Guest, eventually, once_free};

const FRAME: usize = 1000;
/// The Ethernet, IPv4 and UDP headers.
const HEADERS: usize = 42;
/// Datagrams go this many at a time, because timers are dear under emulation.
const BATCH: u32 = 8;
/// How long a thread blocks before it looks whether the load has ended.
const PAUSE: Duration = Duration::from_millis(100);

/// Traffic from one guest to a port of another, until it is dropped.
pub(crate) struct Load {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

#[derive(Default)]
struct Shared {
    bytes: AtomicUsize,
    has_ended: AtomicBool,
}

impl Load {
    /// Datagrams at a steady rate, counted as whole frames.
    pub(crate) fn udp(sender: &Guest, target: &Guest, port: u16, kbps: u32) -> Self {
        eventually("the path to work", || sender.probe(target).port(port).udp());
        let near = once_free(|| sender.netns().enter(|| UdpSocket::bind((sender.ip(), 0))));
        let far = once_free(|| target.netns().enter(|| UdpSocket::bind((target.ip(), port))));
        near.set_write_timeout(Some(PAUSE)).unwrap();
        far.set_read_timeout(Some(PAUSE)).unwrap();
        let address = far.local_addr().unwrap();
        let interval = Duration::from_millis(8) * BATCH * FRAME as u32 / kbps;
        let mut due = Instant::now();
        let send = move || {
            (0..BATCH).for_each(|_| drop(near.send_to(&[0; FRAME - HEADERS], address)));
            // A sender that was held up makes up for only a little of it.
            due = (due + interval).max(Instant::now() - PAUSE);
            thread::sleep(due.saturating_duration_since(Instant::now()));
        };
        Self::start(send, move || far.recv(&mut [0]).map_or(0, |_| FRAME))
    }

    /// A connection that sends as fast as it can, counted as payload.
    pub(crate) fn tcp(sender: &Guest, target: &Guest, port: u16) -> Self {
        let listener =
            once_free(|| target.netns().enter(|| TcpListener::bind((target.ip(), port))));
        let address = listener.local_addr().unwrap();
        let mut near = sender.netns().enter(|| TcpStream::connect(address)).unwrap();
        let (mut far, _) = listener.accept().unwrap();
        near.set_write_timeout(Some(PAUSE)).unwrap();
        far.set_read_timeout(Some(PAUSE)).unwrap();
        let (data, mut buffer) = (vec![0; 1 << 16], vec![0; 1 << 16]);
        Self::start(move || drop(near.write(&data)), move || far.read(&mut buffer).unwrap_or(0))
    }

    fn start(
        mut send: impl FnMut() + Send + 'static,
        mut receive: impl FnMut() -> usize + Send + 'static,
    ) -> Self {
        let shared = Arc::new(Shared::default());
        let (sending, receiving) = (shared.clone(), shared.clone());
        let sender = thread::spawn(move || {
            while !sending.has_ended.load(SeqCst) {
                send();
            }
        });
        let receiver = thread::spawn(move || {
            while !receiving.has_ended.load(SeqCst) {
                receiving.bytes.fetch_add(receive(), SeqCst);
            }
        });
        Self { shared, threads: vec![sender, receiver] }
    }

    /// The kbit/s that arrive over the next `period`.
    pub(crate) fn kbps(&self, period: Duration) -> f64 {
        let (start, before) = (Instant::now(), self.shared.bytes.load(SeqCst));
        thread::sleep(period);
        (self.shared.bytes.load(SeqCst) - before) as f64 / 125.0 / start.elapsed().as_secs_f64()
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.shared.has_ended.store(true, SeqCst);
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}
