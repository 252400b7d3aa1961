//! The packets that wait for the loop, which takes them from each port in turn.

use std::collections::{BTreeMap, VecDeque};

use futures_util::FutureExt;
use ovs_lib::flow::OfPort;
use ovs_lib::openflow::{PacketIn, Packets};

/// How many packets the loop handles before it looks at its other events again.
const TURN: usize = 32;
/// How many packets may wait. Beyond that, the port that has the most loses its oldest.
const CAPACITY: usize = 1024;

/// The integration bridge's packets, in an order that no port can hold up.
#[derive(Debug)]
pub(super) struct Backlog {
    source: Packets,
    queue: FairQueue,
}

impl Backlog {
    pub(super) fn new(source: Packets) -> Self {
        Self { source, queue: FairQueue::default() }
    }

    /// Waits for packets, and returns one turn of them. It is cancel safe.
    pub(super) async fn next_turn(&mut self) -> Option<Vec<PacketIn>> {
        if self.queue.len == 0 {
            self.queue.push(self.source.next().await?);
        }
        // The source drops whatever comes when it is full, so it is emptied for every turn.
        for _ in 0..Packets::CAPACITY {
            let next = tokio::task::unconstrained(self.source.next()).now_or_never();
            let Some(packet) = next.flatten() else { break };
            self.queue.push(packet);
        }
        Some(std::iter::from_fn(|| self.queue.pop()).take(TURN).collect())
    }

    /// How many packets there was no room for.
    pub(super) fn dropped(&self) -> u64 {
        self.source.dropped() + self.queue.dropped
    }
}

#[derive(Debug, Default)]
struct FairQueue {
    by_port: BTreeMap<OfPort, VecDeque<PacketIn>>,
    /// The keys of `by_port`, in the order of their turns.
    turns: VecDeque<OfPort>,
    len: usize,
    dropped: u64,
}

impl FairQueue {
    fn push(&mut self, packet: PacketIn) {
        if self.len == CAPACITY {
            self.dropped += 1;
            match self.by_port.values_mut().max_by_key(|packets| packets.len()) {
                Some(longest) if longest.len() > 1 => longest.pop_front(),
                _ => return,
            };
            self.len -= 1;
        }
        let packets = self.by_port.entry(packet.in_port).or_default();
        if packets.is_empty() {
            self.turns.push_back(packet.in_port);
        }
        packets.push_back(packet);
        self.len += 1;
    }

    fn pop(&mut self) -> Option<PacketIn> {
        let port = self.turns.pop_front()?;
        let packets = self.by_port.get_mut(&port)?;
        let packet = packets.pop_front();
        match packets.is_empty() {
            true => drop(self.by_port.remove(&port)),
            false => self.turns.push_back(port),
        }
        self.len -= 1;
        packet
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_neither_delays_nor_displaces_another_ports_packet() {
        let mut queue = FairQueue::default();
        let flood = || std::iter::repeat_n(1, 2 * CAPACITY);
        for port in flood().chain([2]).chain(flood()) {
            queue.push(PacketIn::new(OfPort::new(port), []));
        }
        let ports = Vec::from_iter(std::iter::from_fn(|| queue.pop()).map(|it| it.in_port.get()));
        assert_eq!((&ports[..3], ports.len()), (&[1, 2, 1][..], CAPACITY));
        assert_eq!(queue.dropped, 3 * CAPACITY as u64 + 1);
    }
}
