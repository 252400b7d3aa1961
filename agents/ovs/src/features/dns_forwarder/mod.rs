//! The `dns_forwarder` extension: each host answers its own guests' queries. It knows the names of
//! the ports on a guest's network, and asks the operator's resolvers for the rest.

mod cache;
mod flows;
mod lookups;
mod names;
mod outline;
mod question;
#[cfg(any(test, fuzzing))]
pub(crate) mod sample;
mod settings;
mod tcp;
#[cfg(test)]
mod tests;
mod upstream;

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use agent_rpc::notify::Notification;
use agent_runtime::admin::{Findings, Metrics, Status};
use agent_runtime::{Config, ConfigError, Options};
use hickory_proto::op::ResponseCode;
use neutron_types::PortId;
use ovs_lib::flow::ip_proto;
use ovs_lib::ovsdb::Replica;

use self::cache::Cache;
use self::lookups::{Asker, Lookup, Lookups, is_within_share};
use self::names::{Host, Zone};
use self::outline::Outline;
use self::question::Question;
use self::settings::{DnsOptions, Settings};
use self::tcp::Connection;
use super::Offer;
use super::responder::frame::{self, Body, Envelope};
use super::responder::mirror::Mirror;
use super::responder::{self, Outcomes};
use crate::extension::{
    Call, Datagram, Extension, Failure, Feature, Handling, PacketIn, PacketOut, Plan, Reply, Saved,
    Transport, View, WiredPort,
};

pub(super) const OFFER: Offer = Offer {
    name: "dns_forwarder",
    options: DnsOptions::DECLARED,
    read: |config| Ok(Arc::new(Settings::read(config)?)),
};

const STANDARD_PORT: u16 = 53;
const MOST_CONNECTIONS: usize = 256;
const MOST_CONNECTIONS_PER_PORT: usize = 16;
/// How many of a connection's queries are answered for one of its packets, since the meter counts
/// only packets.
const MOST_PIPELINED: usize = 4;
/// How many ended lookups are dealt with before the loop looks at its other events again.
const TURN: usize = 32;
const OUTCOMES: [&str; 7] =
    ["local", "cached", "forwarded", "failed", "busy", "refused", "ignored"];

/// The addresses that DHCP can give guests as their name servers.
pub(super) fn name_servers(config: &Config) -> Result<Vec<IpAddr>, ConfigError> {
    let addresses = config.read::<DnsOptions>()?.client_dns_server_ports.into_iter();
    Ok(addresses.filter(|it| it.port() == STANDARD_PORT).map(|it| it.ip()).collect())
}

impl Extension for Settings {
    fn name(&self) -> &'static str {
        OFFER.name
    }

    fn start(&self, view: &View) -> Option<Box<dyn Feature>> {
        Some(Box::new(Forwarder {
            settings: self.clone(),
            hosts: Mirror::new(view),
            caches: BTreeMap::new(),
            lookups: Lookups::new(self),
            connections: BTreeMap::new(),
            outcomes: Outcomes::default(),
        }))
    }
}

#[derive(Debug)]
struct Forwarder {
    settings: Settings,
    hosts: Mirror<Host>,
    caches: BTreeMap<PortId, Cache>,
    lookups: Lookups,
    /// By their port, and the addresses of what the guest sends.
    connections: BTreeMap<(PortId, Envelope), Connection>,
    outcomes: Outcomes,
}

/// What a query leads to at once.
enum Step {
    /// The answer, if there is to be any.
    Done(Option<Vec<u8>>),
    Forwarded,
}

impl Forwarder {
    fn resolve(
        &mut self,
        port: &WiredPort<'_>,
        asker: Asker,
        message: &[u8],
        now: Instant,
    ) -> Step {
        let question = match Question::parse(message) {
            Ok(question) => question,
            Err(error) => {
                self.outcomes.count(if error.is_some() { "refused" } else { "ignored" });
                return Step::Done(error);
            }
        };
        let (outcome, answer) =
            match (self.answer_locally(port, &question), question.for_resolver()) {
                (Some(local), _) => local,
                (None, Some(query)) if !self.settings.resolvers.is_empty() => {
                    match self.caches.get(&asker.port).and_then(|cache| cache.get(&query, now)) {
                        Some(answer) => ("cached", self.amend(port, &question, answer)),
                        None if self.lookups.has_room_for(asker.port) => {
                            self.lookups.start(Lookup { asker, question, query });
                            return Step::Forwarded;
                        }
                        None => ("busy", question.error(ResponseCode::ServFail)),
                    }
                }
                (None, _) if self.has_name(port, &question) => ("local", question.answer(vec![])),
                (None, _) => ("refused", question.error(ResponseCode::Refused)),
            };
        self.outcomes.count(outcome);
        Step::Done(answer.and_then(|answer| finish(port, asker, &question, answer)))
    }

    /// The outcome and the answer, if the question is about a port of the asker's own network.
    fn answer_locally(
        &self,
        port: &WiredPort<'_>,
        question: &Question,
    ) -> Option<(&'static str, Option<Vec<u8>>)> {
        let zone = self.zone(port);
        let subject = zone.subject(&question.query)?;
        match self.hosts.get(port.record.network_id) {
            Some(hosts) => Some(("local", question.answer(zone.look_up(&subject, hosts)?))),
            // A resolver would deny a name that may well exist, and the guest would remember that.
            None => Some(("failed", question.error(ResponseCode::ServFail))),
        }
    }

    fn zone(&self, port: &WiredPort<'_>) -> Zone<'_> {
        let cloud = &self.settings.domain;
        Zone { cloud, domains: cloud.domains(port.network) }
    }

    fn has_name(&self, port: &WiredPort<'_>, question: &Question) -> bool {
        let hosts = self.hosts.get(port.record.network_id);
        hosts.is_some_and(|hosts| self.zone(port).has_name(&question.query.name, hosts))
    }

    /// A resolver's answer, unless it denies a port's name when asked for some other type of
    /// record. The guest would then take the port's addresses for gone too (RFC 2308, RFC 8020).
    fn amend(&self, port: &WiredPort<'_>, question: &Question, answer: Vec<u8>) -> Option<Vec<u8>> {
        let is_denial = Outline::of(&answer).is_some_and(|outline| outline.denies_name());
        if is_denial && self.has_name(port, question) {
            question.answer(vec![])
        } else {
            Some(answer)
        }
    }

    /// Sends a lookup's answer to its port, wherever on the bridge that is by now.
    fn deliver(&mut self, view: &View, lookup: Lookup, answer: Option<Vec<u8>>) -> Vec<PacketOut> {
        let Lookup { asker, question, query } = lookup;
        self.outcomes.count(if answer.is_some() { "forwarded" } else { "failed" });
        let key = (asker.port, asker.envelope);
        let Some(port) = responder::open_guest(view, asker.port) else {
            self.connections.remove(&key);
            return Vec::new();
        };
        if let Some(answer) = &answer {
            self.caches.entry(asker.port).or_default().put(query, answer, view.now());
        }
        let answer = answer.and_then(|answer| self.amend(&port, &question, answer));
        let answer = answer.or_else(|| question.error(ResponseCode::ServFail));
        let answer = answer.and_then(|answer| finish(&port, asker, &question, answer));
        match (asker.connection, self.connections.get_mut(&key)) {
            (None, _) => datagram(&port, asker, answer),
            (Some(opened), Some(connection)) if connection.opened == opened => {
                connection.answer(answer, view.now());
                self.serve_connection(view, key)
            }
            _ => Vec::new(),
        }
    }

    fn receive_segment(
        &mut self,
        port: &WiredPort<'_>,
        envelope: Envelope,
        packet: &[u8],
        now: Instant,
    ) {
        let id = port.record.id;
        let own = self.connections.keys().filter(|(other, _)| *other == id).count();
        let has_room = own < MOST_CONNECTIONS_PER_PORT
            && is_within_share(own, self.connections.len(), MOST_CONNECTIONS);
        // No segment is then too long for a guest whose own MTU is lower than its network's.
        let mtu = responder::mtu(port).clamp(576, 1280);
        let open = || Connection::new(envelope, mtu, has_room, now);
        self.connections.entry((id, envelope)).or_insert_with(open).receive(packet, now);
    }

    /// Takes up a connection's next queries, and forgets the connection if it is over.
    fn serve_connection(&mut self, view: &View, key: (PortId, Envelope)) -> Vec<PacketOut> {
        let (connection, port) =
            (self.connections.remove(&key), responder::open_guest(view, key.0));
        let Some((mut connection, port)) = connection.zip(port) else { return Vec::new() };
        let asker = Asker { port: key.0, envelope: key.1, connection: Some(connection.opened) };
        for _ in 0..MOST_PIPELINED {
            let Some(query) = connection.advance(view.now()) else { break };
            if let Step::Done(answer) = self.resolve(&port, asker, &query, view.now()) {
                connection.answer(answer, view.now());
            }
        }
        let frames = connection.take_frames();
        if connection.is_open() {
            self.connections.insert(key, connection);
        }
        frames.into_iter().map(|frame| PacketOut::to(port.ofport, frame)).collect()
    }
}

/// An answer as the guest is to get it. Over UDP, one that is too long says so and is left out whole.
fn finish(
    port: &WiredPort<'_>,
    asker: Asker,
    question: &Question,
    mut answer: Vec<u8>,
) -> Option<Vec<u8>> {
    let room = asker.envelope.room(responder::mtu(port));
    if asker.connection.is_none() && !question.fits(&answer, room) {
        return question.truncated();
    }
    question.address(&mut answer);
    Some(answer)
}

fn datagram(port: &WiredPort<'_>, asker: Asker, answer: Option<Vec<u8>>) -> Vec<PacketOut> {
    let frame = answer.map(|answer| asker.envelope.reversed().udp(&answer));
    Vec::from_iter(frame.map(|frame| PacketOut::to(port.ofport, frame)))
}

impl Feature for Forwarder {
    fn plan_port(&self, view: &View, port: PortId) -> Result<Plan, Failure> {
        let port = responder::guest(view, port);
        Ok(port.map(|port| flows::plan(&self.settings, &port)).unwrap_or_default())
    }

    fn observe(&mut self, view: &View, _: &Replica) {
        self.hosts.follow(view);
        self.caches.retain(|&id, _| view.vif(id).is_some());
    }

    fn notify(&mut self, notification: &Notification) {
        self.hosts.notify(notification);
    }

    fn refresh(&mut self) {
        self.hosts.refresh();
    }

    fn calls(&mut self, view: &View) -> Vec<Call> {
        self.hosts.calls(view)
    }

    fn answer(&mut self, view: &View, reply: Reply) {
        self.hosts.answer(view, reply);
    }

    fn next_call(&self, now: Instant) -> Option<Instant> {
        let timers = self.connections.values().filter_map(Connection::deadline);
        timers.filter(|&due| due > now).chain(self.hosts.next_call(now)).min()
    }

    fn save(&self) -> Option<Saved> {
        self.hosts.save()
    }

    fn restore(&mut self, _: &View, saved: &Saved) -> Result<(), Failure> {
        self.hosts.restore(saved)
    }

    fn wants_packets(&self) -> bool {
        true
    }

    fn receive(&mut self, view: &View, packet: &PacketIn) -> Vec<PacketOut> {
        let Some(port) = responder::sender(view, packet) else { return Vec::new() };
        let parsed = frame::parse(&packet.frame).filter(|(Envelope { from, to }, _)| {
            self.settings.addresses.contains(&to.address)
                && !to.mac.is_multicast()
                && flows::may_send(&port, from.mac, from.ip())
        });
        match parsed {
            Some((envelope, Body::Udp(message))) => {
                let asker = Asker { port: port.record.id, envelope, connection: None };
                match self.resolve(&port, asker, message, view.now()) {
                    Step::Done(answer) => datagram(&port, asker, answer),
                    Step::Forwarded => Vec::new(),
                }
            }
            Some((envelope, Body::Tcp(packet))) => {
                self.receive_segment(&port, envelope, packet, view.now());
                self.serve_connection(view, (port.record.id, envelope))
            }
            _ => {
                self.outcomes.count("ignored");
                Vec::new()
            }
        }
    }

    fn poll(&mut self, view: &View, context: &mut Context<'_>) -> Poll<Vec<PacketOut>> {
        let is_due =
            |connection: &Connection| connection.deadline().is_some_and(|it| it <= view.now());
        let due = self.connections.iter().filter(|(_, connection)| is_due(connection));
        let due = Vec::from_iter(due.map(|(&key, _)| key));
        let ended = Vec::from_iter(std::iter::from_fn(|| self.lookups.next(context)).take(TURN));
        if due.is_empty() && ended.is_empty() {
            return Poll::Pending;
        }
        let mut packets = Vec::new();
        due.into_iter().for_each(|key| packets.extend(self.serve_connection(view, key)));
        for (lookup, answer) in ended {
            packets.extend(self.deliver(view, lookup, answer));
        }
        Poll::Ready(packets)
    }

    fn explain(&self, view: &View, sender: Option<PortId>, packet: &Datagram) -> Handling {
        let (ip_proto::UDP | ip_proto::TCP, Transport::Ports(_, port)) =
            (packet.protocol, packet.transport)
        else {
            return Handling::Untouched;
        };
        let is_ours = self.settings.addresses.contains(&SocketAddr::new(packet.dst, port));
        match sender.filter(|_| is_ours).and_then(|id| responder::guest(view, id)) {
            None => Handling::Untouched,
            Some(port) if flows::may_send(&port, port.mac, packet.src) => {
                Handling::Answered("answers it on this host".into())
            }
            Some(_) => {
                Handling::Dropped(format!("ignores it: the port may not send from {}", packet.src))
            }
        }
    }

    fn declare_metrics(&mut self, metrics: &mut Metrics) {
        let counter = metrics.counter("dns_queries", "Guests' DNS queries", "outcome", &OUTCOMES);
        self.outcomes.0 = Some(counter);
    }

    fn status(&self, _: &View, status: Status) -> Status {
        status.failing(self.hosts.failing())
    }

    fn preview(&self, findings: &mut Findings) {
        if self.settings.resolvers.is_empty() {
            let difference = "[dns_forwarder] upstream_dns_server_ports is empty, so guests could \
                              resolve only the names of ports";
            findings.differences.push(difference.into());
        }
    }
}
