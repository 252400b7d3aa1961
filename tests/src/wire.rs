//! Raw Ethernet frames.

use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use nix::ifaddrs::getifaddrs;
use nix::libc::{self, ETH_P_ALL, PACKET_OUTGOING};
use nix::sys::socket::{LinkAddr, bind, recvfrom};
use socket2::{Domain, Protocol, SockFilter, Socket, Type};

use crate::namespace::Netns;
use crate::probe::{ATTEMPT, ATTEMPTS};

/// The Ethernet broadcast address.
pub const BROADCAST: &str = "ff:ff:ff:ff:ff:ff";

/// A packet socket on one device. Linux strips the outer VLAN tag from what it receives.
pub struct Wire(Socket);

impl Wire {
    /// Starts listening on `device`.
    pub fn open(netns: &Netns, device: &str) -> Self {
        netns.enter(|| {
            let link = getifaddrs()
                .expect("listing devices")
                .filter(|entry| entry.interface_name == device)
                .find_map(|entry| entry.address?.as_link_addr().copied())
                .unwrap_or_else(|| panic!("there is no device {device}"));
            let all = Protocol::from(i32::from((ETH_P_ALL as u16).to_be()));
            let socket = Socket::new(Domain::PACKET, Type::RAW, Some(all));
            let socket = socket.expect("opening a packet socket");
            bind(socket.as_raw_fd(), &link).expect("binding a packet socket");
            Self(socket)
        })
    }

    /// From now on, receives only the frames that came with this VLAN tag, or for 0 with none.
    pub fn keep_to_vlan(&self, vlan: u16) {
        let step = |code: u32, skip, value| SockFilter::new(code as u16, 0, skip, value);
        let tag = (libc::SKF_AD_OFF + libc::SKF_AD_VLAN_TAG).cast_unsigned();
        let program = [
            step(libc::BPF_LD | libc::BPF_ABS, 0, tag),
            step(libc::BPF_ALU | libc::BPF_AND, 0, 0xfff),
            step(libc::BPF_JMP | libc::BPF_JEQ, 1, vlan.into()),
            step(libc::BPF_RET, 0, u32::MAX),
            step(libc::BPF_RET, 0, 0),
        ];
        self.0.attach_filter(&program).expect("filtering a packet socket");
        // This discards what came before the filter.
        self.receive(Duration::ZERO, |_| false);
    }

    /// The socket, for a caller that cannot afford [`Wire::receive`]'s system calls.
    pub fn into_socket(self) -> Socket {
        self.0
    }

    /// Sends a frame.
    pub fn send(&self, frame: &[u8]) {
        self.0.send(frame).expect("sending a frame");
    }

    /// The first incoming frame that is `wanted`, if one comes within `limit`.
    pub fn receive(&self, limit: Duration, wanted: impl Fn(&[u8]) -> bool) -> Option<Vec<u8>> {
        let deadline = Instant::now() + limit;
        let mut buffer = [0; 9216];
        loop {
            let left = deadline.saturating_duration_since(Instant::now());
            // What came while this thread was kept from the CPU still counts.
            self.0.set_nonblocking(left.is_zero()).expect("setting a socket's mode");
            // A timeout that rounds to zero would mean none.
            let timeout = left.max(Duration::from_millis(1));
            self.0.set_read_timeout(Some(timeout)).expect("setting a timeout");
            match recvfrom::<LinkAddr>(self.0.as_raw_fd(), &mut buffer) {
                Ok((_, Some(from))) if from.pkttype() == PACKET_OUTGOING => {}
                Ok((length, _)) if wanted(&buffer[..length]) => {
                    return Some(buffer[..length].to_vec());
                }
                Err(_) if left.is_zero() => return None,
                _ => {}
            }
        }
    }

    /// Whether a frame sent here shows up at `other`, judged by its last 16 bytes.
    pub fn delivers(&self, other: &Wire, frame: &[u8]) -> bool {
        (0..ATTEMPTS).any(|_| {
            self.send(frame);
            other.hears(frame)
        })
    }

    pub(crate) fn hears(&self, frame: &[u8]) -> bool {
        self.receive(ATTEMPT, |heard| contains(heard, &frame[frame.len() - 16..])).is_some()
    }
}

/// Whether `part` occurs in `frame`.
pub fn contains(frame: &[u8], part: &[u8]) -> bool {
    frame.windows(part.len()).any(|window| window == part)
}

/// The bytes of a MAC address.
#[track_caller]
pub fn mac_bytes(mac: &str) -> Vec<u8> {
    mac.split(':').map(|byte| u8::from_str_radix(byte, 16).expect("a MAC address")).collect()
}

/// The bytes of an IP address.
pub fn ip_bytes(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    }
}

/// An Ethernet frame.
pub fn ethernet(source: &str, destination: &str, ethertype: u16, payload: &[u8]) -> Vec<u8> {
    [&mac_bytes(destination), &mac_bytes(source), &ethertype.to_be_bytes()[..], payload].concat()
}

/// `frame` with an 802.1Q tag put in front of any that it has.
pub fn tagged(frame: &[u8], vlan: u16) -> Vec<u8> {
    [&frame[..12], &[0x81, 0], &vlan.to_be_bytes(), &frame[12..]].concat()
}

/// A broadcast ARP request from a MAC and an IP address. Random padding tells it from others.
pub fn arp_request(sender: (&str, IpAddr), wanted: IpAddr) -> Vec<u8> {
    ethernet(sender.0, BROADCAST, 0x0806, &arp(1, sender, ("00:00:00:00:00:00", wanted)))
}

/// An ARP reply between two MAC and IP address pairs. Random padding tells it from others.
pub fn arp_reply(sender: (&str, IpAddr), target: (&str, IpAddr)) -> Vec<u8> {
    ethernet(sender.0, target.0, 0x0806, &arp(2, sender, target))
}

fn arp(operation: u8, sender: (&str, IpAddr), target: (&str, IpAddr)) -> Vec<u8> {
    let mut packet = vec![0, 1, 8, 0, 6, 4, 0, operation];
    for (mac, ip) in [sender, target] {
        packet.extend(mac_bytes(mac));
        packet.extend(ip_bytes(ip));
    }
    packet.extend(std::iter::repeat_with(|| fastrand::u8(..)).take(18));
    packet
}
