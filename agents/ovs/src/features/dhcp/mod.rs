//! The `dhcp` extension: each host answers its own guests, from Neutron's records alone.

mod advertisement;
mod client;
mod extra;
mod flows;
mod layout;
#[cfg(any(test, fuzzing))]
pub(crate) mod sample;
mod settings;
#[cfg(test)]
mod tests;
mod v4;
mod v6;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use agent_rpc::notify::Notification;
use agent_rpc::plugin::Filter;
use agent_rpc::resources::{Resource, ResourceId, ResourceType, Subnet};
use agent_runtime::Options;
use agent_runtime::admin::{Metrics, Status};
use neutron_types::{NetworkId, PortId, SubnetId};
use ovs_lib::flow::ip_proto;
use ovs_lib::ovsdb::Replica;
use tracing::warn;

use self::client::Client;
use self::flows::Services;
use self::settings::{DhcpOptions, Settings};
use super::Offer;
use super::responder::frame::{self, Body, Envelope};
use super::responder::mirror::{Mirror, Mirrored, Version};
use super::responder::{self, Outcomes};
use crate::extension::{
    Call, Datagram, Extension, Failure, Feature, Handling, PacketIn, PacketOut, Plan, Reply, Saved,
    Transport, View, WiredPort,
};

pub(super) const OFFER: Offer = Offer {
    name: "dhcp",
    options: DhcpOptions::DECLARED,
    read: |config| Ok(Arc::new(Settings::read(config)?)),
};

/// How many of a port's packets may wait for its subnets.
const MOST_WAITING: usize = 4;

impl Extension for Settings {
    fn name(&self) -> &'static str {
        OFFER.name
    }

    fn needs_port_details(&self) -> bool {
        true
    }

    fn start(&self, view: &View) -> Option<Box<dyn Feature>> {
        Some(Box::new(Dhcp {
            settings: self.clone(),
            subnets: Mirror::new(view),
            waiting: BTreeMap::new(),
            warnings: BTreeMap::new(),
            decliners: BTreeSet::new(),
            next_advertisement: view.now() + advertisement::FIRST_INTERVAL,
            outcomes: Outcomes::default(),
        }))
    }
}

#[derive(Debug)]
struct Dhcp {
    settings: Settings,
    subnets: Mirror<Subnet>,
    /// The packets that came before their port's subnets.
    waiting: BTreeMap<PortId, Vec<PacketIn>>,
    /// What was last logged about each port's options, so that no guest can fill the log.
    warnings: BTreeMap<PortId, String>,
    /// The ports that have been logged for declining an address.
    decliners: BTreeSet<PortId>,
    next_advertisement: Instant,
    outcomes: Outcomes,
}

/// What became of a guest's packet.
#[derive(Debug)]
struct Answer {
    outcome: Outcome,
    frame: Option<Vec<u8>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Outcome {
    Offer,
    Lease,
    Refusal,
    Information,
    Advertisement,
    Released,
    /// The guest has found its address in use by another.
    Declined,
    Ignored,
}

impl Outcome {
    /// Their labels in the metric, in their order.
    const LABELS: [&str; 8] = [
        "offer",
        "lease",
        "refusal",
        "information",
        "advertisement",
        "released",
        "declined",
        "ignored",
    ];
}

impl Answer {
    fn silent(outcome: Outcome) -> Self {
        Self { outcome, frame: None }
    }

    /// The answer to a frame from a client's port.
    fn to(client: &Client<'_>, frame: &[u8]) -> Self {
        let parsed = frame::parse(frame).filter(|(Envelope { from, .. }, _)| {
            from.mac == client.mac && !from.ip().is_multicast()
        });
        let answer = parsed.and_then(|(envelope, body)| {
            match (envelope.from.ip(), envelope.to.address.port(), body) {
                (IpAddr::V4(_), v4::SERVER_PORT, Body::Udp(message)) => v4::answer(client, message),
                (IpAddr::V6(from), v6::SERVER_PORT, Body::Udp(message))
                    if !from.is_unspecified() && envelope.to.ip() == v6::ALL_SERVERS =>
                {
                    v6::answer(client, envelope.from, message)
                }
                (.., Body::Icmpv6(message)) => {
                    let frame = Some(advertisement::answer(client, envelope.from, message)?);
                    Some(Self { outcome: Outcome::Advertisement, frame })
                }
                _ => None,
            }
        });
        answer.unwrap_or(Self::silent(Outcome::Ignored))
    }
}

impl Dhcp {
    /// A port as a client, once its network's subnets are known.
    fn client<'a>(&'a self, port: &WiredPort<'a>) -> Option<Client<'a>> {
        Some(Client {
            settings: &self.settings,
            record: port.record,
            mac: port.mac,
            mtu: responder::mtu(port),
            domains: self.settings.domain.domains(port.network),
            subnets: self.subnets.get(port.record.network_id)?.collect(),
        })
    }

    fn services(&self, port: &WiredPort<'_>) -> Services {
        match self.client(port) {
            Some(client) => Services::of(&client),
            None => Services::presumed(port, self.settings.serves_ipv6),
        }
    }

    fn warn_of_options(&mut self, port: &WiredPort<'_>) {
        let (id, details) = (port.record.id, port.record.details.as_ref());
        let mut refusals = extra::refusals(details.map_or(&[], |details| &details.dhcp_options));
        let Some((name, reason)) = refusals.next() else { return drop(self.warnings.remove(&id)) };
        let warning = match refusals.count() {
            0 => format!("port {id} goes without its DHCP option {name:?}: {reason}"),
            more => {
                format!("port {id} goes without its DHCP option {name:?} and {more} more: {reason}")
            }
        };
        if self.warnings.get(&id) != Some(&warning) {
            warn!("{warning}");
            self.warnings.insert(id, warning);
        }
    }

    /// Takes the waiting packets whose subnets have come, or whose port has gone.
    fn take_answerable(&mut self, view: &View) -> Vec<PacketIn> {
        let still_waits = |id| {
            let port = responder::open_guest(view, id);
            port.is_some_and(|port| self.subnets.get(port.record.network_id).is_none())
        };
        let answerable = self.waiting.extract_if(.., |&id, _| !still_waits(id));
        answerable.flat_map(|(_, packets)| packets).collect()
    }

    fn advertisements(&self, view: &View) -> Vec<PacketOut> {
        let ports = view.vifs().filter_map(|(id, _)| responder::open_guest(view, id));
        let advertise = |port: WiredPort<'_>| {
            Some(PacketOut::to(port.ofport, advertisement::frame(&self.client(&port)?)?))
        };
        ports.filter_map(advertise).collect()
    }
}

impl Feature for Dhcp {
    fn plan_port(&self, view: &View, port: PortId) -> Result<Plan, Failure> {
        let port = responder::guest(view, port);
        Ok(port.map(|port| self.services(&port).plan(&port)).unwrap_or_default())
    }

    fn observe(&mut self, view: &View, _: &Replica) {
        self.subnets.follow(view);
        self.warnings.retain(|&id, _| view.vif(id).is_some());
        self.decliners.retain(|&id| view.vif(id).is_some());
    }

    fn resource_types(&self) -> &[ResourceType] {
        &[ResourceType::Subnet]
    }

    fn notify(&mut self, notification: &Notification) {
        self.subnets.notify(notification);
    }

    fn refresh(&mut self) {
        self.subnets.refresh();
    }

    fn calls(&mut self, view: &View) -> Vec<Call> {
        self.subnets.calls(view)
    }

    fn answer(&mut self, view: &View, reply: Reply) {
        self.subnets.answer(view, reply);
    }

    fn next_call(&self, now: Instant) -> Option<Instant> {
        let advertisement = (self.next_advertisement > now).then_some(self.next_advertisement);
        self.subnets.next_call(now).into_iter().chain(advertisement).min()
    }

    fn is_ready(&self) -> bool {
        self.subnets.is_ready()
    }

    fn save(&self) -> Option<Saved> {
        self.subnets.save()
    }

    fn restore(&mut self, _: &View, saved: &Saved) -> Result<(), Failure> {
        self.subnets.restore(saved)
    }

    fn wants_packets(&self) -> bool {
        true
    }

    fn receive(&mut self, view: &View, packet: &PacketIn) -> Vec<PacketOut> {
        let Some(port) = responder::sender(view, packet) else { return Vec::new() };
        let Some(answer) = self.client(&port).map(|it| Answer::to(&it, &packet.frame)) else {
            let waiting = self.waiting.entry(port.record.id).or_default();
            if waiting.len() == MOST_WAITING {
                waiting.remove(0);
            }
            waiting.push(packet.clone());
            return Vec::new();
        };
        self.outcomes.count(Outcome::LABELS[answer.outcome as usize]);
        self.warn_of_options(&port);
        if answer.outcome == Outcome::Declined && self.decliners.insert(port.record.id) {
            warn!("the guest of port {} has found its address in use by another", port.record.id);
        }
        Vec::from_iter(answer.frame.map(|frame| PacketOut::to(port.ofport, frame)))
    }

    fn poll(&mut self, view: &View, _: &mut Context<'_>) -> Poll<Vec<PacketOut>> {
        let answerable = self.take_answerable(view);
        let mut packets = Vec::from_iter(answerable.iter().flat_map(|it| self.receive(view, it)));
        if self.next_advertisement <= view.now() {
            self.next_advertisement = view.now() + advertisement::interval();
            packets.extend(self.advertisements(view));
        }
        if packets.is_empty() { Poll::Pending } else { Poll::Ready(packets) }
    }

    fn explain(&self, view: &View, sender: Option<PortId>, packet: &Datagram) -> Handling {
        let Some(port) = sender.and_then(|id| responder::guest(view, id)) else {
            return Handling::Untouched;
        };
        let services = self.services(&port);
        let is_taken = match (packet.dst, packet.transport) {
            (IpAddr::V4(server), Transport::Ports(v4::CLIENT_PORT, v4::SERVER_PORT)) => {
                services.v4.contains(&server)
            }
            (IpAddr::V6(v6::ALL_SERVERS), Transport::Ports(v6::CLIENT_PORT, v6::SERVER_PORT)) => {
                services.has_v6
            }
            _ => false,
        };
        match is_taken && packet.protocol == ip_proto::UDP {
            true => Handling::Answered("answers it on this host".into()),
            false => Handling::Untouched,
        }
    }

    fn declare_metrics(&mut self, metrics: &mut Metrics) {
        let help = "Guests' DHCP messages and router solicitations";
        self.outcomes.0 = Some(metrics.counter("dhcp_messages", help, "outcome", &Outcome::LABELS));
    }

    fn status(&self, _: &View, status: Status) -> Status {
        status.failing(self.subnets.failing())
    }
}

impl Mirrored for Subnet {
    type Id = SubnetId;

    const KIND: &str = "subnets";
    const BATCH: usize = 100;

    fn filter(networks: Vec<NetworkId>) -> Filter {
        Filter::NetworkSubnets(networks)
    }

    fn read(resource: &Resource) -> Option<Version<Self>> {
        let Resource::Subnet(subnet) = resource else { return None };
        let (id, network, revision) = (subnet.id, subnet.network_id, subnet.revision);
        Some(Version { id, network, revision, value: Subnet::clone(subnet) })
    }

    fn id(id: ResourceId) -> Option<SubnetId> {
        if let ResourceId::Subnet(id) = id { Some(id) } else { None }
    }
}
