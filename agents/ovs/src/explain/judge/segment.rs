//! Who answers for an address on a network, and the packet's delivery to them.

use std::net::IpAddr;

use agent_pipeline::firewall::{Datagram, Direction, Frame, Payload};
use agent_rpc::resources::{AddressPair, Port, PortStatus, Subnet};
use neutron_types::{MacAddr, NetworkId};

use super::hosts::{has_address, is_floating, is_router};
use super::sender::Diversion;
use super::{Need, Origin, Place, STRANGER, Stage, Stop, Walk};

pub(super) enum Neighbour<'a> {
    /// The port whose fixed address it is.
    Port(&'a Port),
    /// The ports that may answer for it, by an allowed address pair.
    Holders(Vec<&'a Port>),
    Nobody,
}

impl<'a> Neighbour<'a> {
    pub(super) fn ports(&self) -> &[&'a Port] {
        match self {
            Self::Port(port) => std::slice::from_ref(port),
            Self::Holders(ports) => ports,
            Self::Nobody => &[],
        }
    }

    /// The MAC address that `address` resolves to, or one of those that it may.
    pub(super) fn mac(&self, address: IpAddr) -> MacAddr {
        self.ports().first().map_or(STRANGER, |port| mac_for(port, address))
    }
}

impl<'a> Walk<'a> {
    pub(super) fn subnet_of(
        &mut self,
        network: NetworkId,
        address: IpAddr,
    ) -> Result<Option<&'a Subnet>, Stop> {
        Ok(self.ask(Need::Network(network))?.subnets.iter().find(|it| it.cidr.contains(&address)))
    }

    pub(super) fn is_physical_network(&mut self, network: NetworkId) -> Result<bool, Stop> {
        Ok(self
            .ask(Need::Network(network))?
            .segments
            .iter()
            .any(|it| it.physical_network.is_some()))
    }

    /// Whether a port here has just this address as a pair.
    pub(super) fn is_shared_here(&self, network: NetworkId, address: IpAddr) -> bool {
        let mut ports = self.local_ports().filter(|port| port.network_id == network);
        ports.any(|port| pair_for(port, address).is_some_and(is_single))
    }

    /// As [`neighbour`](Self::neighbour), for the next hop towards `destination`. A physical
    /// network's own gateway is not looked for among pairs, as such a network may be very large.
    pub(super) fn neighbour_for(
        &mut self,
        network: NetworkId,
        hop: IpAddr,
        destination: IpAddr,
    ) -> Result<Neighbour<'a>, Stop> {
        if hop != destination
            && self.ask(Need::Owners(Some(network), hop))?.ports.is_empty()
            && self.is_physical_network(network)?
        {
            return Ok(Neighbour::Nobody);
        }
        self.neighbour(network, hop)
    }

    pub(super) fn neighbour(
        &mut self,
        network: NetworkId,
        address: IpAddr,
    ) -> Result<Neighbour<'a>, Stop> {
        let on_network = |port: &&Port| port.network_id == network;
        let is_owner = |port: &&Port| on_network(port) && has_address(port, address);
        let known = self.local_ports().chain(self.receiver).find(is_owner);
        let owner = match known {
            Some(port) => Ok(Some(port)),
            None => self.ask(Need::Owners(Some(network), address)).map(|it| it.ports.first()),
        };
        // A port that only reserves a virtual address is never up.
        let is_real = |port: &Port| {
            let is_up = self.plug(port.id).is_some() || port.status != PortStatus::Down;
            is_up || is_router(port) || is_floating(port)
        };
        let (owner, holders) = match owner {
            Ok(Some(port)) if is_real(port) => return Ok(Neighbour::Port(port)),
            Ok(owner) => (owner, self.ask(Need::Users(network, address))),
            Err(stop) => (None, Err(stop)),
        };
        let mut holders: Vec<_> = match holders {
            Ok(pulled) => pulled.ports.iter().collect(),
            Err(Stop::Unknown(what)) if self.is_shared_here(network, address) => {
                self.account.miss(what);
                self.local_ports().filter(on_network).collect()
            }
            Err(other) => return Err(other),
        };
        // A wide pair is a forwarder's, and says little of who answers for one address.
        let length = |port: &Port| pair_for(port, address).map(|pair| pair.prefix.prefix_len());
        let longest = holders.iter().filter_map(|port| length(port)).max();
        holders.retain(|port| longest.is_some() && length(port) == longest);
        Ok(match owner {
            _ if !holders.is_empty() => Neighbour::Holders(holders),
            Some(port) => Neighbour::Port(port),
            None => Neighbour::Nobody,
        })
    }

    /// Delivers the packet to its next hop, on the network of the port `on`.
    pub(super) fn deliver(
        &mut self,
        origin: Origin<'a>,
        on: &'a Port,
        (hop, neighbour): (IpAddr, Neighbour<'a>),
        packet: Datagram,
    ) -> Result<(), Stop> {
        match neighbour {
            Neighbour::Port(port) if is_floating(port) => self.float(origin, port, packet),
            Neighbour::Port(port) if is_router(port) => self.reach_router(origin, port, packet),
            Neighbour::Port(port) => self.reach_guest(origin, port, hop, packet),
            Neighbour::Holders(holders) => self.reach_holders(origin, &holders, hop, packet),
            Neighbour::Nobody => self.reach_nobody(origin, on, hop, packet),
        }
    }

    /// Drops a packet that has come to another network than that of the port that was asked about.
    pub(super) fn check_network(&self, network: NetworkId, address: IpAddr) -> Result<(), Stop> {
        match self.receiver.filter(|it| it.network_id != network) {
            Some(Port { id, network_id, .. }) => Err(Stop::drop(
                Stage::Network,
                format!(
                    "no router joins them: the packet goes to {address} on network {network}, \
                     and port {id} is on network {network_id}"
                ),
            )),
            None => Ok(()),
        }
    }

    fn reach_guest(
        &mut self,
        origin: Origin<'a>,
        port: &'a Port,
        hop: IpAddr,
        packet: Datagram,
    ) -> Result<(), Stop> {
        if hop == packet.dst {
            self.check_network(port.network_id, hop)?;
        }
        let host = self.host_of(port);
        self.check_port(port, host)?;
        self.cross(port, origin.place, Place::Host(host))?;
        let segments = origin.port.and_then(|it| self.segment_of(it)).zip(self.segment_of(port));
        if segments.is_some_and(|(one, other)| one.id != other.id) {
            self.account.miss(format!("what joins the segments of network {}", port.network_id));
        }
        if !self.is_here(port) {
            self.note_far_extensions(host)?;
        } else if let Some(Diversion::Answered) = self.meet_extensions(None, &packet)? {
            return Ok(());
        }
        let own = self.local.policy().port(port.id).filter(|_| has_address(port, hop));
        let mac = own.map_or(mac_for(port, hop), |port| port.mac);
        let frame = Frame::new(origin.mac, mac, Payload::Ip(packet));
        let outcome = self.filter(port, Direction::Ingress, &frame);
        let arrives = outcome.is_ok() || !self.is_filtered_by_flows(port);
        self.note_leg(origin, (port, Place::Host(host)), frame, arrives)?;
        if hop == packet.dst {
            return self.tolerate(outcome).map(drop);
        }
        self.may_be_translated = true;
        outcome?;
        Err(Stop::Unknown(format!("where the guest on port {}, its next hop, sends it", port.id)))
    }

    /// Only the guests know which of them has the address now, so each is judged.
    fn reach_holders(
        &mut self,
        origin: Origin<'a>,
        holders: &[&'a Port],
        hop: IpAddr,
        packet: Datagram,
    ) -> Result<(), Stop> {
        let ids = Vec::from_iter(holders.iter().map(|port| port.id.to_string()));
        self.account.say(format!("{hop} is an allowed address pair of port {}", ids.join(" and ")));
        if !holders.iter().all(|port| pair_for(port, hop).is_some_and(is_single)) {
            self.account.miss(format!("whether any guest answers for {hop}"));
        }
        let (mut drops, mut passes) = (Vec::new(), 0);
        for port in holders {
            let outcome = self.reach_guest(origin, port, hop, packet);
            match self.tolerate(outcome) {
                Ok(_) => passes += 1,
                Err(Stop::Drop(stage, step)) => drops.push((stage, step)),
                Err(Stop::Pending) => {}
                Err(other) => return Err(other),
            }
        }
        if !self.needs.is_empty() {
            return Err(Stop::Pending);
        }
        // A port that is down holds nothing, so another's denial is the better reason.
        drops.sort_by_key(|&(stage, _)| stage != Stage::Port);
        let is_disputed = passes > 0 && drops.iter().any(|&(stage, _)| stage != Stage::Port);
        let last = if passes == 0 { drops.pop() } else { None };
        self.account.steps.extend(drops.into_iter().map(|(_, step)| step));
        if is_disputed {
            self.account.miss(format!("which of them has {hop} now"));
        }
        last.map_or(Ok(()), |(stage, step)| Err(Stop::Drop(stage, step)))
    }

    fn reach_nobody(
        &mut self,
        origin: Origin<'a>,
        on: &'a Port,
        hop: IpAddr,
        packet: Datagram,
    ) -> Result<(), Stop> {
        let network = on.network_id;
        if hop == packet.dst {
            self.check_network(network, hop)?;
        }
        if self.is_physical_network(network)? {
            self.cross(on, origin.place, Place::Wire)?;
            let frame = Frame::new(origin.mac, STRANGER, Payload::Ip(packet));
            self.note_leg(origin, (on, Place::Wire), frame, true)?;
            if hop == packet.dst {
                return Err(Stop::Unknown(format!(
                    "the machine that has {hop}, which is no port's"
                )));
            }
            return self.leave(hop, &packet);
        }
        if hop != packet.dst {
            let text = format!("no router joins them: network {network} has no router at {hop}");
            return Err(Stop::drop(Stage::Network, text));
        }
        let unsecured = &self.ask(Need::Users(network, hop))?.unsecured;
        Err(match unsecured.iter().find(|&&id| origin.port.is_none_or(|port| port.id != id)) {
            Some(id) => Stop::Unknown(format!(
                "whether a guest without port security, such as that on port {id}, uses {hop}"
            )),
            None => Stop::drop(Stage::Network, format!("no port on network {network} has {hop}")),
        })
    }
}

/// The narrowest of a port's pairs that covers an address.
pub(super) fn pair_for(port: &Port, address: IpAddr) -> Option<&AddressPair> {
    let covering = port.address_pairs.iter().filter(|pair| pair.prefix.contains(&address));
    covering.max_by_key(|pair| pair.prefix.prefix_len())
}

fn is_single(pair: &AddressPair) -> bool {
    pair.prefix.prefix_len() == pair.prefix.max_prefix_len()
}

fn mac_for(port: &Port, address: IpAddr) -> MacAddr {
    let pair = pair_for(port, address).filter(|_| !has_address(port, address));
    pair.map_or(port.mac, |pair| pair.mac)
}
