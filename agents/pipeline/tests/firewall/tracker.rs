//! A model of a connection tracker.

use agent_pipeline::firewall::{Datagram, Transport};

#[derive(Debug, Clone)]
pub(crate) struct Connection {
    pub(crate) zone: u16,
    pub(crate) request: Datagram,
    pub(crate) mark: u32,
    answered: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum State {
    Invalid,
    New,
    Established,
    Reply,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Tracker(pub(crate) Vec<Connection>);

impl Tracker {
    /// A packet's state, and its connection: a fresh one, not on record, if it has none.
    pub(crate) fn look_up(&mut self, zone: u16, packet: &Datagram) -> (State, Connection) {
        for connection in self.0.iter_mut().filter(|connection| connection.zone == zone) {
            if connection.request == *packet {
                return (
                    if connection.answered { State::Established } else { State::New },
                    connection.clone(),
                );
            }
            if reply_to(&connection.request) == Some(*packet) {
                connection.answered = true;
                return (State::Reply, connection.clone());
            }
        }
        let state = if reply_to(packet).is_some() { State::New } else { State::Invalid };
        (state, Connection { zone, request: *packet, mark: 0, answered: false })
    }

    pub(crate) fn commit(&mut self, connection: Connection) {
        self.0.retain(|other| (other.zone, other.request) != (connection.zone, connection.request));
        self.0.push(connection);
    }
}

fn reply_to(request: &Datagram) -> Option<Datagram> {
    let transport = match request.transport {
        Transport::Opaque => Transport::Opaque,
        Transport::Ports(src, dst) => Transport::Ports(dst, src),
        Transport::Icmp(8, 0) => Transport::Icmp(0, 0),
        Transport::Icmp(query @ (13 | 128), 0) => Transport::Icmp(query + 1, 0),
        _ => return None,
    };
    Some(Datagram::new(request.dst, request.src, request.protocol, transport))
}
