//! A guest that asks its host's services. It too uses raw frames, beside the probes.

use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::time::Duration;

use etherparse::{
    IpHeaders, PacketBuilder, PacketBuilderStep, SlicedPacket, TcpHeader, TransportSlice,
};
use neutron_lab::wire::Wire;
use neutron_lab::{Vm, stretched};

use super::frame::{self, End, Heard, Mac};
use crate::model::{Guest, GuestId};

/// How long an answer may take.
const LAG: Duration = Duration::from_millis(500);

/// Each exchange has a source port of its own, so that none rides on another's connection.
static EXCHANGES: AtomicU16 = AtomicU16::new(0);

pub(crate) struct Client {
    wire: Wire,
    end: End,
}

/// A datagram, as its addressee got it.
pub(crate) struct Datagram {
    pub(crate) destination: Ipv4Addr,
    pub(crate) payload: Vec<u8>,
}

impl Client {
    pub(crate) fn new(vm: &Vm, id: GuestId, guest: &Guest) -> Self {
        Self { wire: vm.wire(), end: End::of(id, guest) }
    }

    /// The MAC address that ARP gives.
    pub(crate) fn resolve(&self, ip: Ipv4Addr) -> Option<Mac> {
        self.wire.send(&frame::who_has(self.end, ip));
        self.receive(|frame| match Heard::read(frame)?.arp? {
            (sender, None) if sender.ip == ip => Some(sender.mac),
            _ => None,
        })
    }

    /// Returns the port that it was sent from.
    pub(crate) fn send(&self, to: (Mac, Ipv4Addr), port: u16, payload: &[u8]) -> u16 {
        let (source, mut frame) = (source_port(), Vec::new());
        let packet = self.packet(to).udp(source, port);
        packet.write_to_vec(&mut frame, payload).expect("a small packet");
        self.wire.send(&frame);
        source
    }

    /// The next datagram from the first of these ports to the second.
    pub(crate) fn datagram(&self, ports: (u16, u16)) -> Option<Datagram> {
        self.receive(|frame| {
            let packet = SlicedPacket::from_ethernet(frame).ok()?;
            let Some(TransportSlice::Udp(udp)) = packet.transport else { return None };
            let destination = packet.net?.ipv4_ref()?.header().destination_addr();
            ((udp.source_port(), udp.destination_port()) == ports)
                .then(|| Datagram { destination, payload: udp.payload().into() })
        })
    }

    /// Sends a request over TCP, and reads until the server closes. It sends nothing twice.
    pub(crate) fn request(&self, to: (Mac, Ipv4Addr), port: u16, text: &str) -> Option<String> {
        let source = source_port();
        let send = |header: TcpHeader, payload: &[u8]| {
            let (packet, mut frame) = (self.packet(to).tcp_header(header), Vec::new());
            packet.write_to_vec(&mut frame, payload).expect("a small packet");
            self.wire.send(&frame);
        };
        let segment = || {
            self.receive(|frame| match SlicedPacket::from_ethernet(frame).ok()?.transport? {
                TransportSlice::Tcp(tcp) if tcp.destination_port() == source => {
                    Some((tcp.to_header(), tcp.payload().to_vec()))
                }
                _ => None,
            })
        };
        let mut header = TcpHeader::new(source, port, 0, u16::MAX);
        send(TcpHeader { syn: true, ..header.clone() }, &[]);
        let first = segment().filter(|(it, _)| it.syn)?.0.sequence_number.wrapping_add(1);
        (header.ack, header.sequence_number, header.acknowledgment_number) = (true, 1, first);
        send(header.clone(), text.as_bytes());

        let mut reply = Vec::new();
        loop {
            let (theirs, payload) = segment()?;
            if theirs.sequence_number == first.wrapping_add(reply.len() as u32) {
                reply.extend(payload);
                if theirs.fin {
                    header.sequence_number += text.len() as u32;
                    send(TcpHeader { rst: true, ..header }, &[]);
                    return String::from_utf8(reply).ok();
                }
            }
        }
    }

    fn packet(&self, (mac, ip): (Mac, Ipv4Addr)) -> PacketBuilderStep<IpHeaders> {
        let link = PacketBuilder::ethernet2(self.end.mac.0, mac.0);
        link.ipv4(self.end.ip.octets(), ip.octets(), frame::HOP_LIMIT)
    }

    /// Reads the first frame for this guest that `read` makes something of.
    fn receive<T>(&self, read: impl Fn(&[u8]) -> Option<T>) -> Option<T> {
        let is_wanted = |frame: &[u8]| frame.starts_with(&self.end.mac.0) && read(frame).is_some();
        read(&self.wire.receive(stretched(LAG), is_wanted)?)
    }
}

fn source_port() -> u16 {
    41000 + EXCHANGES.fetch_add(1, Relaxed) % 20000
}
