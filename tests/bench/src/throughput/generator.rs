//! Plays a client and a server in bare frames, on one thread.
//!
//! Real stacks would cost more than the switch does, and so would be what is measured.

use std::io::Read;
use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use socket2::Socket;

use super::frame::{Frame, Next, Protocol, Station};

/// How many exchanges are open at once. More could overflow the switch's sockets.
const WINDOW: u32 = 96;
/// After this much silence, the open exchanges count as lost and others take their place.
const SILENCE: Duration = Duration::from_millis(100);
const FIRST_PORT: usize = 1024;
const PORTS: usize = 60_000;

/// How many source ports the earlier runs have used. A flush of Open vSwitch 3.1.0's connections can
/// leave half of one that OVN made, and the switch aborts if that one is opened again.
static USED_PORTS: AtomicUsize = AtomicUsize::new(0);

/// A guest's link, and the addresses that it uses there.
pub(super) struct End {
    pub(super) socket: Socket,
    pub(super) mac: [u8; 6],
    pub(super) addresses: Vec<Ipv4Addr>,
}

pub(super) struct Generator {
    client: End,
    server: End,
}

/// What became of a run's exchanges.
#[derive(Default)]
pub(super) struct Tally {
    pub(super) finished: u32,
    pub(super) lost: u32,
    pub(super) time: Duration,
}

impl Tally {
    pub(super) fn rate(&self) -> f64 {
        f64::from(self.finished) / self.time.as_secs_f64()
    }
}

impl Generator {
    pub(super) fn new(client: End, server: End) -> Self {
        for end in [&client, &server] {
            end.socket.set_nonblocking(true).expect("setting a socket's mode");
        }
        Self { client, server }
    }

    /// Opens exchanges with the server's `port` for `period`, each from a new address and port, and
    /// waits for the last. It never sleeps, since waking it would cost the switch.
    pub(super) fn run(&self, protocol: Protocol, port: u16, period: Duration) -> Tally {
        let (start, mut tally, mut opened) = (Instant::now(), Tally::default(), 0);
        let mut last_heard = start;
        loop {
            let is_over = start.elapsed() >= period;
            while !is_over && opened - tally.finished - tally.lost < WINDOW {
                self.client.send(&self.opening(protocol, port, opened as usize));
                opened += 1;
            }
            let mut has_heard = false;
            for end in [&self.server, &self.client] {
                has_heard |= end.answer(port, &mut tally.finished);
            }
            if has_heard {
                last_heard = Instant::now();
            }
            // An exchange that was given up may yet finish.
            let unfinished = opened.saturating_sub(tally.finished);
            tally.finished = opened - unfinished;
            if tally.lost > unfinished || last_heard.elapsed() > SILENCE {
                (tally.lost, last_heard) = (unfinished, Instant::now());
            }
            if is_over && tally.lost == unfinished {
                USED_PORTS.fetch_add(opened as usize / self.client.addresses.len() + 1, Relaxed);
                return Tally { time: start.elapsed(), ..tally };
            }
        }
    }

    fn opening(&self, protocol: Protocol, port: u16, number: usize) -> Frame {
        let Self { client, server } = self;
        let count = client.addresses.len();
        let own_port = (FIRST_PORT + (USED_PORTS.load(Relaxed) + number / count) % PORTS) as u16;
        let from =
            Station { mac: client.mac, ip: client.addresses[number % count], port: own_port };
        Frame::opening(protocol, from, Station { mac: server.mac, ip: server.addresses[0], port })
    }
}

impl End {
    fn send(&self, frame: &Frame) {
        self.socket.send(frame.bytes()).expect("sending a frame");
    }

    /// Answers the frames that wait, and counts those that end an exchange. Returns whether any did wait.
    fn answer(&self, port: u16, finished: &mut u32) -> bool {
        let (mut frame, mut has_heard) = (Frame::default(), false);
        while (&self.socket).read(frame.buffer()).is_ok() {
            let Some(next) = frame.answer(port) else { continue };
            has_heard = true;
            match next {
                Next::Send => self.send(&frame),
                Next::SendAndClose => {
                    self.send(&frame);
                    frame.close();
                    self.send(&frame);
                }
                Next::Wait => {}
                Next::Finished => *finished += 1,
            }
        }
        has_heard
    }
}
