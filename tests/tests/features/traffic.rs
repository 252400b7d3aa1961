//! Traffic that finds its own way, by the guests' routes and address resolution.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::thread;
use std::time::{Duration, Instant};

use neutron_lab::{Guest, eventually, once_free};

/// The UDP port that the tests' security groups let in.
pub(crate) const OPEN: u16 = 7000;
pub(crate) const CLOSED: u16 = 7001;
const PAUSE: Duration = Duration::from_millis(100);
/// The Ethernet, IPv4 and UDP headers.
const HEADERS: usize = 42;

fn socket(guest: &Guest, family_of: IpAddr, port: u16) -> UdpSocket {
    let any: IpAddr = match family_of {
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let socket = once_free(|| guest.netns().enter(|| UdpSocket::bind((any, port))));
    socket.set_read_timeout(Some(PAUSE)).unwrap();
    socket
}

/// Sends to `address`. If `target` hears that and `sender` hears its answer, returns the source
/// address that `target` saw.
pub(crate) fn exchange(sender: &Guest, target: &Guest, address: (IpAddr, u16)) -> Option<IpAddr> {
    let (near, far) = (socket(sender, address.0, 0), socket(target, address.0, address.1));
    (0..3).find_map(|_| {
        // This fails while there is no neighbour.
        let _ = near.send_to(b"?", address);
        let (_, source) = far.recv_from(&mut [0]).ok()?;
        let _ = far.send_to(b"!", source);
        near.recv(&mut [0]).ok().map(|_| source.ip())
    })
}

/// Whether `target` hears what is sent to `address`, answered or not.
pub(crate) fn arrives(sender: &Guest, target: &Guest, address: (IpAddr, u16)) -> bool {
    let (near, far) = (socket(sender, address.0, 0), socket(target, address.0, address.1));
    (0..3).any(|_| near.send_to(b"?", address).is_ok() && far.recv(&mut [0]).is_ok())
}

/// A second's worth of datagrams, far more than any limit under test lets through.
#[derive(Clone, Copy)]
pub(crate) struct Flood {
    frames: u32,
    frame_bytes: usize,
    mac: Option<&'static str>,
}

impl Flood {
    /// 16 Mbit/s, in frames of 8 kbit.
    pub(crate) const BITS: Self = Self { frames: 2000, frame_bytes: 1000, mac: None };
    pub(crate) const PACKETS: Self = Self { frames: 8000, frame_bytes: 64, mac: None };

    /// Sends to this MAC address, in place of the target's own.
    pub(crate) fn via(self, mac: &'static str) -> Self {
        Self { mac: Some(mac), ..self }
    }

    #[track_caller]
    pub(crate) fn assert_passes(self, sender: &Guest, target: &Guest) {
        eventually("most of a flood to pass", || self.run(sender, target).0 > self.frames * 2 / 3);
    }

    /// Checks a limit, in frames a second and frames. The upper bound follows the time that the
    /// flood took, and the lower one is retried, so a busy machine fails neither.
    #[track_caller]
    pub(crate) fn assert_limited(self, sender: &Guest, target: &Guest, rate: u32, burst: u32) {
        eventually("a flood to pass at its limit", || {
            let (heard, time) = self.run(sender, target);
            eprintln!("{heard} of {} frames in {time:.2?}, at {rate}/s + {burst}", self.frames);
            let allowed = f64::from(rate) * time.as_secs_f64() + f64::from(burst);
            assert!(f64::from(heard) < allowed * 1.3, "{heard} frames passed, not {allowed:.0}");
            heard > rate * 2 / 3
        });
    }

    /// How many frames were heard, and how long after the start the last one was.
    fn run(self, sender: &Guest, target: &Guest) -> (u32, Duration) {
        const BATCHES: u32 = 200;
        eventually("the path to work", || sender.probe(target).port(OPEN).udp());
        if let Some(mac) = self.mac {
            sender.sh(&format!("ip neighbour replace {} lladdr {mac} dev eth0", target.ip()));
        }
        let address = (target.ip(), OPEN);
        let (near, far) = (socket(sender, address.0, 0), socket(target, address.0, OPEN));
        let start = Instant::now();
        thread::scope(|scope| {
            let sending = scope.spawn(|| {
                let payload = vec![0; self.frame_bytes - HEADERS];
                for batch in 1..=BATCHES {
                    (0..self.frames / BATCHES).for_each(|_| drop(near.send_to(&payload, address)));
                    let next = Duration::from_secs(1) * batch / BATCHES;
                    thread::sleep(next.saturating_sub(start.elapsed()));
                }
            });
            let (mut heard, mut last) = (0, Duration::ZERO);
            loop {
                match far.recv(&mut [0]) {
                    Ok(_) => (heard, last) = (heard + 1, start.elapsed()),
                    Err(_) if sending.is_finished() => return (heard, last),
                    Err(_) => {}
                }
            }
        })
    }
}

/// The DSCP with which a datagram reaches one of `target`'s addresses.
pub(crate) fn dscp(sender: &Guest, target: &Guest, ip: IpAddr) -> Option<u8> {
    let (version, port_at) = if ip.is_ipv4() { (4, 36) } else { (6, 56) };
    let wire = target.wire();
    sender.probe(target).destination(ip).port(OPEN).udp().then_some(())?;
    let frame = wire.receive(PAUSE, |frame| {
        frame[14] >> 4 == version && frame.get(port_at..port_at + 2) == Some(&OPEN.to_be_bytes())
    })?;
    Some(if ip.is_ipv4() { frame[15] >> 2 } else { (frame[14] & 0xf) << 2 | frame[15] >> 6 })
}
