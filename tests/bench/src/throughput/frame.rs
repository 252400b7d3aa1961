//! The frames of one exchange. Each is made in place from the last, so neither end keeps any state.
//!
//! A UDP exchange is a datagram and its answer. A TCP connection is a handshake and a close, in six
//! segments.

use std::net::Ipv4Addr;

/// Ethernet, IPv4, and either TCP's header or UDP's with 12 bytes of data.
const LENGTH: usize = 54;
const IPV4: u16 = 0x0800;

// Where the fields begin.
const ETHERTYPE: usize = 12;
const IP: usize = 14;
const PROTOCOL: usize = 23;
const IP_CHECKSUM: usize = 24;
const ADDRESSES: usize = 26;
const PORTS: usize = 34;
const SEQUENCE: usize = 38;
const ACKNOWLEDGED: usize = 42;
const FLAGS: usize = 46;
const WINDOW: usize = 48;
const TCP_CHECKSUM: usize = 50;
const UDP_LENGTH: usize = 38;
const UDP_CHECKSUM: usize = 40;

/// TCP's header length, which shares a word with its flags.
const FIVE_WORDS: u16 = 0x5000;
const FIN: u16 = 0x01;
const SYN: u16 = 0x02;
const ACK: u16 = 0x10;
/// Both ends' first sequence number. The low word alone ever changes.
const FIRST: u16 = 1000;

#[derive(Clone, Copy, Debug)]
pub(super) enum Protocol {
    Tcp = 6,
    Udp = 17,
}

#[derive(Clone, Copy)]
pub(super) struct Station {
    pub(super) mac: [u8; 6],
    pub(super) ip: Ipv4Addr,
    pub(super) port: u16,
}

/// What the end that received a frame does next.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Next {
    Send,
    /// It sends the frame, and then again after [`Frame::close`].
    SendAndClose,
    Wait,
    Finished,
}

pub(super) struct Frame([u8; LENGTH]);

impl Default for Frame {
    fn default() -> Self {
        Self([0; LENGTH])
    }
}

impl Frame {
    /// A SYN, or a datagram.
    pub(super) fn opening(protocol: Protocol, from: Station, to: Station) -> Self {
        let mut this = Self::default();
        this.0[..6].copy_from_slice(&to.mac);
        this.0[6..ETHERTYPE].copy_from_slice(&from.mac);
        this.put(ETHERTYPE, IPV4);
        this.put(IP, 0x4500);
        this.put(IP + 2, (LENGTH - IP) as u16);
        this.put(PROTOCOL - 1, 64 << 8 | protocol as u16);
        this.0[ADDRESSES..ADDRESSES + 4].copy_from_slice(&from.ip.octets());
        this.0[ADDRESSES + 4..PORTS].copy_from_slice(&to.ip.octets());
        this.put(IP_CHECKSUM, this.checksum(IP, PORTS, 0));
        this.put(PORTS, from.port);
        this.put(PORTS + 2, to.port);
        let (field, words) = match protocol {
            Protocol::Tcp => (
                TCP_CHECKSUM,
                &[(SEQUENCE + 2, FIRST), (FLAGS, FIVE_WORDS | SYN), (WINDOW, 0xffff)][..],
            ),
            Protocol::Udp => (UDP_CHECKSUM, &[(UDP_LENGTH, (LENGTH - PORTS) as u16)][..]),
        };
        words.iter().for_each(|&(at, word)| this.put(at, word));
        let pseudo_header = protocol as u32 + (LENGTH - PORTS) as u32;
        this.put(field, this.checksum(ADDRESSES, LENGTH, pseudo_header));
        this
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub(super) fn buffer(&mut self) -> &mut [u8] {
        &mut self.0
    }

    /// Turns a frame that has arrived into its answer. `None` is a frame of no exchange with `port`.
    pub(super) fn answer(&mut self, port: u16) -> Option<Next> {
        let is_at_server = self.get(PORTS + 2) == port;
        if self.get(ETHERTYPE) != IPV4 || !(is_at_server || self.get(PORTS) == port) {
            return None;
        }
        self.reverse();
        if self.0[PROTOCOL] == Protocol::Udp as u8 {
            return Some(if is_at_server { Next::Send } else { Next::Finished });
        }
        // A SYN and a FIN each take up one sequence number.
        let (flags, sent, received, next) = match (self.get(FLAGS) & !FIVE_WORDS, is_at_server) {
            (SYN, true) => (SYN | ACK, 0, 1, Next::Send),
            (flags, false) if flags == SYN | ACK => (ACK, 1, 1, Next::SendAndClose),
            (ACK, true) if self.get(SEQUENCE + 2) == FIRST + 1 => return Some(Next::Wait),
            (flags, true) if flags == FIN | ACK => (FIN | ACK, 1, 2, Next::Send),
            (flags, false) if flags == FIN | ACK => (ACK, 2, 2, Next::Send),
            (ACK, true) => return Some(Next::Finished),
            _ => return None,
        };
        self.amend(FLAGS, FIVE_WORDS | flags);
        self.amend(SEQUENCE + 2, FIRST + sent);
        self.amend(ACKNOWLEDGED + 2, FIRST + received);
        Some(next)
    }

    /// Turns the handshake's last segment into the client's FIN.
    pub(super) fn close(&mut self) {
        self.amend(FLAGS, FIVE_WORDS | FIN | ACK);
    }

    /// Swaps the two ends, which changes no checksum.
    fn reverse(&mut self) {
        let [a, b, c, d, e, f, g, h, i, j, k, l, ..] = self.0;
        self.0[..ETHERTYPE].copy_from_slice(&[g, h, i, j, k, l, a, b, c, d, e, f]);
        let [a, b, c, d, e, f, g, h, i, j, k, l, ..] = self.0[ADDRESSES..] else { return };
        self.0[ADDRESSES..SEQUENCE].copy_from_slice(&[e, f, g, h, a, b, c, d, k, l, i, j]);
    }

    /// Changes a word of TCP's header, and the checksum with it, as RFC 1624 says.
    fn amend(&mut self, at: usize, word: u16) {
        let sum = !self.get(TCP_CHECKSUM) as u32 + !self.get(at) as u32 + word as u32;
        self.put(at, word);
        self.put(TCP_CHECKSUM, complement(sum));
    }

    fn checksum(&self, mut from: usize, to: usize, mut sum: u32) -> u16 {
        // An iterator would cost several times as much in an unoptimised build.
        while from < to {
            sum += self.get(from) as u32;
            from += 2;
        }
        complement(sum)
    }

    fn get(&self, at: usize) -> u16 {
        (self.0[at] as u16) << 8 | self.0[at + 1] as u16
    }

    fn put(&mut self, at: usize, word: u16) {
        (self.0[at], self.0[at + 1]) = ((word >> 8) as u8, word as u8);
    }
}

/// The one's complement of a one's complement sum.
fn complement(sum: u32) -> u16 {
    let folded = (sum & 0xffff) + (sum >> 16);
    !((folded + (folded >> 16)) as u16)
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLIENT: Station = Station { mac: [2; 6], ip: Ipv4Addr::new(10, 250, 3, 4), port: 60000 };
    const SERVER: Station = Station { mac: [4; 6], ip: Ipv4Addr::new(10, 100, 0, 9), port: 443 };

    #[test]
    fn a_connection_is_six_sound_segments() {
        let mut frame = Frame::opening(Protocol::Tcp, CLIENT, SERVER);
        let step = |frame: &mut Frame, flags, next| {
            assert_eq!(frame.get(FLAGS), FIVE_WORDS | flags);
            assert_eq!(frame.checksum(IP, PORTS, 0), 0);
            assert_eq!(frame.checksum(ADDRESSES, LENGTH, 6 + 20), 0);
            assert_eq!(frame.answer(SERVER.port), Some(next));
        };
        step(&mut frame, SYN, Next::Send);
        step(&mut frame, SYN | ACK, Next::SendAndClose);
        step(&mut Frame(frame.0), ACK, Next::Wait);
        frame.close();
        step(&mut frame, FIN | ACK, Next::Send);
        step(&mut frame, FIN | ACK, Next::Send);
        step(&mut frame, ACK, Next::Finished);
    }

    #[test]
    fn a_datagram_is_answered_once_and_only_at_its_port() {
        let mut frame = Frame::opening(Protocol::Udp, CLIENT, SERVER);
        assert_eq!(frame.answer(53), None);
        assert_eq!(frame.answer(SERVER.port), Some(Next::Send));
        assert_eq!(frame.0, Frame::opening(Protocol::Udp, SERVER, CLIENT).0);
        assert_eq!(frame.answer(SERVER.port), Some(Next::Finished));
    }
}
