//! The packet's start: at a port, or at a machine that Neutron does not know.

use std::net::IpAddr;

use agent_pipeline::firewall::{Datagram, Direction, Driver, Frame, Payload};
use agent_rpc::resources::{Port, PortStatus};
use neutron_types::{NetworkId, PortId};

use super::ends::{networks, only};
use super::hosts::{bound_host, has_address, is_router};
use super::segment::{Neighbour, pair_for};
use super::{Goal, Leg, Need, Origin, Place, STRANGER, Stage, Stop, Walk};
use crate::extension::Handling;

/// The extensions that do nothing to a packet between two guests' own addresses.
const HARMLESS: [&str; 6] = ["qos", "log", "fdb", "dhcp", "dns_forwarder", "metadata_path"];
const LOCAL_IP: &str = "local_ip";

/// What an extension does, other than let a packet go on.
pub(super) enum Diversion<'a> {
    Answered,
    /// To this port, with this destination.
    Redirected(&'a Port, IpAddr),
}

impl<'a> Walk<'a> {
    pub(super) fn send(&mut self, sender: &'a Port, packet: Datagram) -> Result<(), Stop> {
        let host = self.host_of(sender);
        self.check_port(sender, host)?;
        let own = self.local.policy().port(sender.id).map_or(sender.mac, |port| port.mac);
        let pair = pair_for(sender, packet.src).filter(|_| !has_address(sender, packet.src));
        let mac = pair.map_or(own, |pair| pair.mac);
        let origin = Origin { place: Place::Host(host), port: Some(sender), mac };
        let diversion = match self.is_here(sender) {
            true => self.meet_extensions(Some(sender.id), &packet)?,
            false => self.meet_far_extensions(sender, &packet)?,
        };
        match diversion {
            Some(Diversion::Answered) => return Ok(()),
            Some(Diversion::Redirected(server, address)) => {
                return self.redirect(origin, sender, packet, (server, address));
            }
            None => {}
        }
        if is_router(sender) {
            return self.originate(sender, packet);
        }

        // The filter needs the next hop's MAC address, but its denial stands without that.
        let next = self
            .next_hop(sender, &packet)
            .and_then(|hop| Ok((hop, self.neighbour_for(sender.network_id, hop, packet.dst)?)));
        let peer = match &next {
            Ok((hop, neighbour)) => neighbour.mac(*hop),
            Err(Stop::Pending) => return Err(Stop::Pending),
            Err(_) => STRANGER,
        };
        if let Ok((hop, Neighbour::Port(port))) = &next
            && *hop == packet.dst
        {
            self.receiver = self.receiver.or(Some(port));
        }
        let frame = Frame::new(mac, peer, Payload::Ip(packet));
        let outcome = self.filter(sender, Direction::Egress, &frame);
        if matches!(outcome, Err(Stop::Drop(..)))
            && self.is_filtered_by_flows(sender)
            && let Some(entry) = self.plug(sender.id).and_then(|plugged| plugged.entry.clone())
        {
            let goal = Goal::Anywhere(self.local.exit(sender.network_id).and_then(|it| it.bridge));
            self.account.legs.push(Leg { entry, frame, goal, passes: false });
        }
        self.tolerate(outcome)?;
        let (hop, neighbour) = next?;
        self.deliver(origin, sender, (hop, neighbour), packet)
    }

    /// A packet from an address that is no port's starts on its destination's network.
    pub(super) fn enter(&mut self, mut packet: Datagram) -> Result<(), Stop> {
        let (source, mut network) = (packet.src, self.destination_network(&packet)?);
        if self.subnet_of(network, source)?.is_none()
            && let Some(receiver) = self.receiver
            && let Some((external, address)) = self.floating_ip_of(receiver, packet.dst)?
        {
            self.account.say(format!("from outside, port {} is at {address}", receiver.id));
            (network, packet.dst) = (external, address);
        }
        let is_on_link = self.subnet_of(network, source)?.is_some();
        let is_physical = self.is_physical_network(network)?;
        if !(is_on_link && is_physical) {
            self.account
                .miss(format!("how {source}, which is no port's, reaches network {network}"));
        }
        let gateway = self.subnet_of(network, packet.dst)?.and_then(|subnet| subnet.gateway_ip);
        let is_from_wire = match gateway.filter(|_| is_physical && !is_on_link) {
            Some(gateway) => self.ask(Need::Owners(Some(network), gateway))?.ports.is_empty(),
            None => is_physical,
        };
        let origin = Origin::stranger(if is_from_wire { Place::Wire } else { Place::Unknown });
        let neighbour = self.neighbour(network, packet.dst)?;
        let Some(on) = neighbour.ports().first().copied() else {
            return Err(Stop::Invalid(format!("no port has {source} or {}", packet.dst)));
        };
        self.deliver(origin, on, (packet.dst, neighbour), packet)
    }

    fn destination_network(&mut self, packet: &Datagram) -> Result<NetworkId, Stop> {
        let address = packet.dst;
        if let Some(receiver) = self.receiver {
            return Ok(receiver.network_id);
        }
        if let Some(network) = only(address, networks(self.local_owners(address)))? {
            return Ok(network);
        }
        let owners = networks(&self.ask(Need::Owners(None, address))?.ports);
        let carried = owners.iter().copied().filter(|&it| self.local.exit(it).is_some());
        let found = match only(address, carried)? {
            None => only(address, owners)?,
            carried => carried,
        };
        let holders = self.local_ports().filter(|port| pair_for(port, address).is_some());
        found
            .map_or_else(|| only(address, networks(holders)), |it| Ok(Some(it)))?
            .ok_or_else(|| Stop::Invalid(format!("no port has {} or {address}", packet.src)))
    }

    /// Has this host's extensions say what they do with the packet, when it first gets here.
    pub(super) fn meet_extensions(
        &mut self,
        sender: Option<PortId>,
        packet: &Datagram,
    ) -> Result<Option<Diversion<'a>>, Stop> {
        if std::mem::replace(&mut self.has_met_extensions, true) {
            return Ok(None);
        }
        for (name, handling) in self.local.extensions(sender, packet) {
            match handling {
                Handling::Untouched => {}
                Handling::Unknown => self.account.miss(format!("what extension {name} does")),
                Handling::Answered(how) => {
                    self.account.say(format!("extension {name} {how}"));
                    return Ok(Some(Diversion::Answered));
                }
                Handling::Dropped(why) => {
                    return Err(Stop::drop(Stage::Extension, format!("extension {name} {why}")));
                }
                Handling::Redirected(id, address) => {
                    let text = format!("extension {name} sends it to port {id}, as to {address}");
                    self.account.say(text);
                    let port = self.plug(id).and_then(|plugged| plugged.record);
                    let port = port.ok_or_else(|| Stop::Unknown(format!("port {id}")))?;
                    return Ok(Some(Diversion::Redirected(port, address)));
                }
            }
        }
        Ok(None)
    }

    /// Notes the extensions of another host that may do anything to a packet.
    pub(super) fn note_far_extensions(&mut self, host: &str) -> Result<Vec<&'a str>, Stop> {
        let listed = self.agent(host)?.and_then(|it| it.configurations["extensions"].as_array());
        let names: Vec<_> = listed.into_iter().flatten().filter_map(|name| name.as_str()).collect();
        for name in names.iter().filter(|&&name| !HARMLESS.contains(&name) && name != LOCAL_IP) {
            self.account.miss(format!("what extension {name} does on host {host}"));
        }
        Ok(names)
    }

    fn meet_far_extensions(
        &mut self,
        sender: &'a Port,
        packet: &Datagram,
    ) -> Result<Option<Diversion<'a>>, Stop> {
        let (host, address) = (bound_host(sender), packet.dst);
        let has_local_ips = self.note_far_extensions(host)?.contains(&LOCAL_IP);
        if !(has_local_ips && sender.is_compute() && address.is_ipv4()) {
            return Ok(None);
        }
        let pulled = self.ask(Need::LocalIps(address))?;
        let is_beside = |port: &&Port| {
            port.is_compute() && port.network_id == sender.network_id && bound_host(port) == host
        };
        let offers = pulled.local_ips.iter().filter_map(|association| {
            let mut ports = pulled.ports.iter().filter(is_beside);
            Some((ports.find(|port| port.id == association.fixed_port_id)?, association))
        });
        match offers.collect::<Vec<_>>()[..] {
            ref all if all.is_empty() || all.iter().any(|(port, _)| port.id == sender.id) => {
                Ok(None)
            }
            [(server, association)]
                if association.local_ip.network_id == sender.network_id
                    && server.status == PortStatus::Active =>
            {
                let is_passed = association.local_ip.ip_mode == "passthrough";
                let address = if is_passed { address } else { association.fixed_ip };
                self.account.say(format!(
                    "extension {LOCAL_IP} of host {host} sends it to port {}, as to {address}",
                    server.id
                ));
                Ok(Some(Diversion::Redirected(server, address)))
            }
            _ => Err(Stop::Unknown(format!("which port answers for {address} on host {host}"))),
        }
    }

    fn redirect(
        &mut self,
        origin: Origin<'a>,
        sender: &'a Port,
        asked: Datagram,
        (server, address): (&'a Port, IpAddr),
    ) -> Result<(), Stop> {
        let mut packet = asked;
        packet.dst = address;
        self.receiver = Some(server);
        // iptables filters a packet before the switch translates it, and flows do so after.
        let is_hybrid = self.driver_of(sender)? == Some(Driver::Hybrid);
        let frame = |packet| Frame::new(origin.mac, server.mac, Payload::Ip(packet));
        self.filter(sender, Direction::Egress, &frame(if is_hybrid { asked } else { packet }))?;
        self.check_port(server, self.host_of(server))?;
        self.filter(server, Direction::Ingress, &frame(packet))
    }

    /// The address that a guest resolves in order to send the packet.
    fn next_hop(&mut self, sender: &Port, packet: &Datagram) -> Result<IpAddr, Stop> {
        let (network, destination) = (sender.network_id, packet.dst);
        let is_link_local = match destination {
            IpAddr::V4(address) => address.is_link_local() || address.is_broadcast(),
            IpAddr::V6(address) => address.is_unicast_link_local(),
        };
        let is_beside = |port: &Port| port.network_id == network && has_address(port, destination);
        if self.receiver.into_iter().chain(self.local_ports()).any(is_beside) {
            return Ok(destination);
        }
        if is_link_local || destination.is_multicast() {
            return Err(Stop::Unknown(format!(
                "who listens to {destination} on network {network}"
            )));
        }
        let subnets = match self.ask(Need::Network(network)) {
            Ok(pulled) => &pulled.subnets,
            // A pair of one address is there to be sent to.
            Err(Stop::Unknown(what)) if self.is_shared_here(network, destination) => {
                self.account.miss(what);
                return Ok(destination);
            }
            Err(other) => return Err(other),
        };
        let own = subnets.iter().find(|subnet| subnet.cidr.contains(&packet.src));
        let Some(own) = own else {
            return Err(Stop::Unknown(format!("how a guest routes from {}", packet.src)));
        };
        // DHCP tells a guest that the other subnets of its segment are on the link too.
        let on_link = subnets.iter().filter(|it| it.segment_id == own.segment_id);
        let routes = (own.gateway_ip.map(|gateway| (0, gateway)).into_iter())
            .chain(
                on_link
                    .filter(|it| it.cidr.contains(&destination))
                    .map(|it| (it.cidr.prefix_len(), destination)),
            )
            .chain(own.host_routes.iter().filter(|it| it.destination.contains(&destination)).map(
                |it| {
                    let hop = if it.nexthop.is_unspecified() { destination } else { it.nexthop };
                    (it.destination.prefix_len(), hop)
                },
            ));
        routes.max_by_key(|&(length, _)| length).map(|(_, hop)| hop).ok_or_else(|| {
            let text = format!("no router joins them: subnet {} has no gateway", own.cidr);
            Stop::drop(Stage::Network, text)
        })
    }
}
