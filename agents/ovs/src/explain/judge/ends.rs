//! From the question's two names to a packet, and to the port that sends it.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

use agent_pipeline::firewall::{Datagram, Direction, Family, Frame, Payload, Transport};
use agent_rpc::resources::Port;
use agent_runtime::admin::{PortNames, PortSelector, SelectorError};
use net_support::Gather;
use neutron_types::{NetworkId, PortId};
use ovs_lib::flow::ip_proto;

use super::hosts::{has_address, is_floating, is_physical, is_router};
use super::segment::{Neighbour, pair_for};
use super::{Need, STRANGER, Stage, Stop, Walk};
use crate::tools::Explain;

/// The shortest prefix of an id that the server is asked about.
const MIN_PREFIX: usize = 8;
/// How many of a network's routers are searched for a sender.
const MAX_ROUTERS: usize = 8;

/// One end of the question: a port, or an address.
#[derive(Debug, Default)]
struct End<'a> {
    name: String,
    id: Option<PortId>,
    record: Option<&'a Port>,
    addresses: Vec<IpAddr>,
    /// Why a port's record could not be had.
    unseen: Option<String>,
}

impl<'a> Walk<'a> {
    pub(super) fn answer(&mut self, question: &Explain) -> Result<(), Stop> {
        // A fault in the protocol's flags is reported before the server is troubled.
        datagram(question, [Ipv4Addr::UNSPECIFIED.into(); 2])?;
        let (from, to) = (self.end(&question.from), self.end(&question.to));
        let (from, to) = (from?, to?);
        (self.sender, self.receiver) = (from.record, to.record);
        let addresses = [question.ipv6, true].into_iter().find_map(|is_ipv6| {
            let pick =
                |end: &End<'_>| end.addresses.iter().copied().find(|it| it.is_ipv6() == is_ipv6);
            Some([pick(&from)?, pick(&to)?])
        });
        let title = |sender: Option<PortId>| {
            let name = |id: Option<PortId>, end: &End<'_>, side: usize| match (id, addresses) {
                (Some(id), Some(addresses)) => format!("port {id} ({})", addresses[side]),
                (Some(id), None) => format!("port {id}"),
                (None, _) => end.name.clone(),
            };
            format!("{} -> {}", name(sender, &from, 0), name(to.id, &to, 1))
        };
        self.account.title = title(from.id);
        for id in [from.id, to.id].into_iter().flatten() {
            self.check_plug(id)?;
        }
        for what in [&from.unseen, &to.unseen].into_iter().flatten() {
            self.account.miss(what.clone());
        }
        let Some(addresses) = addresses else {
            return match from.unseen.is_some() || to.unseen.is_some() {
                true => self.check_stranded([from.record, to.record], None),
                false => Err(Stop::Invalid("the two ends have no addresses of one family".into())),
            };
        };
        let packet = datagram(question, addresses)?;
        self.ask_ahead();
        let outcome = match (&from.unseen, from.record) {
            (Some(what), _) => Err(Stop::Unknown(what.clone())),
            (None, Some(sender)) => self.send(sender, packet),
            (None, None) => self.locate(&packet).and_then(|found| {
                self.sender = found;
                self.account.title = title(found.map(|port| port.id));
                match found {
                    Some(sender) => self.send(sender, packet),
                    None => self.enter(packet),
                }
            }),
        };
        match self.tolerate(outcome)? {
            Some(()) => Ok(()),
            None => self.judge_ends_alone(packet),
        }
    }

    /// Asks for what the ends are sure to need, so that it comes in one round and not in several.
    fn ask_ahead(&mut self) {
        for end in [self.sender, self.receiver].into_iter().flatten() {
            if !self.is_here(end) && !end.levels.is_empty() {
                let _ = self.ask(Need::Agent(self.host_of(end).into()));
                let _ = self.far_groups(end);
            }
        }
    }

    /// Where the way between is unseen, the packet must still leave its host and pass its receiver.
    fn judge_ends_alone(&mut self, packet: Datagram) -> Result<(), Stop> {
        let by_address = match self.local_owners(packet.dst).as_slice() {
            [only] if self.sender.is_none() => Some(*only),
            _ => None,
        };
        let receiver = self.receiver.or(by_address);
        self.check_stranded([self.sender, receiver], Some(&packet))?;
        let Some(receiver) = receiver.filter(|it| !it.levels.is_empty() && !is_router(it)) else {
            return Ok(());
        };
        // A router's gateway translates the source of what it sends to a physical network.
        let is_routed = self.sender.is_some_and(|it| it.network_id != receiver.network_id);
        let is_source_sure = !(self.may_be_translated || is_routed && is_physical(receiver));
        let mac = self.sender.filter(|_| !is_routed).map_or(STRANGER, |sender| sender.mac);
        let frame = Frame::new(mac, receiver.mac, Payload::Ip(packet));
        let outcome = self
            .check_port(receiver, self.host_of(receiver))
            .and_then(|()| self.filter_from(receiver, Direction::Ingress, &frame, is_source_sure));
        self.tolerate(outcome).map(drop)
    }

    /// Drops a packet that has one end here, and must use a way out that this host has lost.
    fn check_stranded(
        &self,
        ends: [Option<&Port>; 2],
        packet: Option<&Datagram>,
    ) -> Result<(), Stop> {
        let others = packet.map_or([None; 2], |packet| [Some(packet.dst), Some(packet.src)]);
        for (end, other) in ends.into_iter().zip(others) {
            let Some(end) = end.filter(|end| self.is_here(end)) else { continue };
            let may_stay =
                self.local_ports().filter(|it| it.network_id == end.network_id).any(|it| {
                    let may_use = |other: IpAddr| {
                        let is_open = other.is_multicast() || !it.port_security;
                        is_open || has_address(it, other) || pair_for(it, other).is_some()
                    };
                    it.id != end.id && (is_router(it) || other.is_some_and(may_use))
                });
            let obstacle = self.local.exit(end.network_id).and_then(|exit| exit.obstacle);
            if let Some(cause) = obstacle.filter(|_| !may_stay) {
                let text = format!("network {} is cut off on this host: {cause}", end.network_id);
                return Err(Stop::drop(Stage::Network, text));
            }
        }
        Ok(())
    }

    fn end(&mut self, name: &PortSelector) -> Result<End<'a>, Stop> {
        let mut end = End { name: name.to_string(), ..End::default() };
        if let Some(address) = name.address() {
            return Ok(End { addresses: vec![address], ..end });
        }
        let known = match self.local.select(name) {
            Err(SelectorError::Unknown(_)) => name.id(),
            chosen => Some(chosen.map_err(|error| Stop::Invalid(error.to_string()))?),
        };
        end.id = known;
        if let Some(plugged) = known.and_then(|id| self.plug(id)) {
            end.record = plugged.record;
        } else {
            let need = known.map(Need::Port).or(name.mac().map(Need::Mac));
            let need = need.or_else(|| id_prefix(&end.name).map(Need::Prefix));
            match self.ask(need.ok_or_else(|| Stop::Invalid(name.unknown().to_string()))?) {
                Ok(pulled) => end.record = Some(choose(name, &pulled.ports)?),
                Err(Stop::Unknown(what)) => end.unseen = Some(what),
                Err(other) => return Err(other),
            }
        }
        if let Some(record) = end.record {
            end.id = Some(record.id);
            end.addresses = record.fixed_ips.iter().map(|fixed| fixed.ip).collect();
        } else if let Some(id) = end.id {
            end.addresses = self.local.member_addresses(id);
        }
        Ok(end)
    }

    /// The port that sends from the packet's source address, unless a stranger does.
    fn locate(&mut self, packet: &Datagram) -> Result<Option<&'a Port>, Stop> {
        let Some(network) = self.source_network(packet)? else { return Ok(None) };
        Ok(match self.neighbour(network, packet.src)? {
            Neighbour::Port(port) if !is_floating(port) => Some(port),
            Neighbour::Holders(holders) => {
                if let [first, _, ..] = holders[..] {
                    let (address, first) = (packet.src, first.id);
                    self.account
                        .miss(format!("which port sends from {address}; this is for {first}"));
                }
                holders.first().copied()
            }
            _ => None,
        })
    }

    /// Tenants' addresses overlap, so a source is looked for ever farther from the destination: on
    /// its network, behind its routers, on this host, and last anywhere.
    fn source_network(&mut self, packet: &Datagram) -> Result<Option<NetworkId>, Stop> {
        let here = networks(self.local_owners(packet.src));
        let mut near = match self.receiver {
            Some(receiver) => networks([receiver]),
            None => networks(self.local_owners(packet.dst)),
        };
        if let Some(network) = only(packet.src, here.intersection(&near).copied())? {
            return Ok(Some(network));
        }
        let is_taken_as_local = self.receiver.is_none() && here.len() == 1;
        if near.is_empty() && is_taken_as_local {
            return Ok(here.first().copied());
        }
        if near.is_empty() {
            near = networks(&self.ask(Need::Owners(None, packet.dst))?.ports);
        }
        if let [network] = Vec::from_iter(near.iter().copied())[..] {
            let owners = self.ask(Need::Owners(Some(network), packet.src));
            if is_taken_as_local {
                return match owners {
                    Ok(owners) if !owners.ports.is_empty() => Ok(Some(network)),
                    Ok(_) | Err(Stop::Unknown(_)) => Ok(here.first().copied()),
                    Err(other) => Err(other),
                };
            }
            let is_on_link = self.subnet_of(network, packet.src);
            if !owners?.ports.is_empty() || is_on_link?.is_some() {
                return Ok(Some(network));
            }
            if let Some(routed) = self.routed_network(network, packet.src)? {
                return Ok(Some(routed));
            }
        }
        let anywhere = match here.len() {
            1 => here.clone(),
            _ => networks(&self.ask(Need::Owners(None, packet.src))?.ports),
        };
        for preferred in [&near, &here, &anywhere] {
            if let Some(network) = only(packet.src, anywhere.intersection(preferred).copied())? {
                return Ok(Some(network));
            }
        }
        Ok(None)
    }

    /// The network that has an address, of those that a router joins to `network`.
    fn routed_network(
        &mut self,
        network: NetworkId,
        address: IpAddr,
    ) -> Result<Option<NetworkId>, Stop> {
        let ids = &self.ask(Need::RoutersOn(vec![network]))?.routers;
        if ids.len() > MAX_ROUTERS {
            return Ok(None);
        }
        let routers: Vec<_> = ids.iter().map(|&id| self.router(id)).collect();
        let mut found = BTreeSet::new();
        for router in routers {
            let subnets = router?.subnets.iter().filter(|it| it.cidr.contains(&address));
            found.extend(subnets.map(|subnet| subnet.network_id));
        }
        only(address, found)
    }

    pub(super) fn local_owners(&self, address: IpAddr) -> Vec<&'a Port> {
        self.local_ports().filter(|port| has_address(port, address)).collect()
    }
}

pub(super) fn networks<'a>(ports: impl IntoIterator<Item = &'a Port>) -> BTreeSet<NetworkId> {
    ports.into_iter().map(|port| port.network_id).gather()
}

/// The one network that an address is on, if any.
pub(super) fn only(
    address: IpAddr,
    networks: impl IntoIterator<Item = NetworkId>,
) -> Result<Option<NetworkId>, Stop> {
    let mut networks = networks.into_iter();
    match (networks.next(), networks.next()) {
        (Some(one), Some(other)) => Err(Stop::Invalid(format!(
            "{address} could be on network {one} or {other}: name its port by its id"
        ))),
        (first, _) => Ok(first),
    }
}

fn choose<'a>(name: &PortSelector, ports: &'a [Port]) -> Result<&'a Port, Stop> {
    match ports {
        [only] => Ok(only),
        [] => Err(Stop::Invalid(format!("Neutron has no port {name}"))),
        _ => {
            let names = ports.iter().map(PortNames::from).collect();
            Err(Stop::Invalid(SelectorError::Ambiguous(name.to_string(), names).to_string()))
        }
    }
}

/// The start of an id, given alone or in a device's name such as `tap06bc7012-21`.
fn id_prefix(name: &str) -> Option<String> {
    let is_prefix = |text: &&str| {
        let (first, rest) = text.split_at_checked(MIN_PREFIX).unwrap_or(("?", ""));
        first.chars().chain(rest.chars().filter(|&c| c != '-')).all(|c| c.is_ascii_hexdigit())
    };
    [Some(name), name.get(3..)].into_iter().flatten().find(is_prefix).map(str::to_ascii_lowercase)
}

fn datagram(question: &Explain, [from, to]: [IpAddr; 2]) -> Result<Datagram, Stop> {
    let (family, name) = (Family::of(from), &question.proto);
    let protocol = match family.protocol(name) {
        Ok(0) if ["any", "ip"].iter().any(|every| name.eq_ignore_ascii_case(every)) => {
            return Err(Stop::Invalid(format!("{name:?} is every protocol, and a packet has one")));
        }
        Ok(ip_proto::ICMP | ip_proto::ICMPV6) => family.pick(ip_proto::ICMP, ip_proto::ICMPV6),
        Ok(number) => number,
        Err(_) => {
            let error = format!("{name:?} is not a protocol's name or a number up to 255");
            return Err(Stop::Invalid(error));
        }
    };
    let transport = match (protocol, question.port) {
        (ip_proto::ICMP | ip_proto::ICMPV6, _) => {
            Transport::Icmp(question.icmp_type.unwrap_or(family.pick(8, 128)), question.icmp_code)
        }
        (_, Some(port)) => Transport::Ports(question.source_port, port),
        (ip_proto::TCP | ip_proto::UDP | ip_proto::SCTP, None) => {
            return Err(Stop::Invalid(format!("{name} needs --port")));
        }
        (_, None) => Transport::Opaque,
    };
    Ok(Datagram::new(from, to, protocol, transport))
}
