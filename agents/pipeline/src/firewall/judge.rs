//! What the policy means: the verdict on one packet at one port, worked out with no compiler.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use net_support::Gather;
use neutron_types::{MacAddr, PortId, RuleId};
use ovs_lib::flow::{eth_type, ip_proto};

use super::essential::{self, Control, UNTRACKABLE};
use super::rule::{self, Peer, Rule, Service};
use super::{Direction, Driver, Family, FilteredPort, Policy, Remote, RuleError};
use crate::common::NEIGHBOUR_ADVERTISEMENT;

/// An untagged Ethernet frame.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Frame {
    /// The source.
    pub src: MacAddr,
    /// The destination.
    pub dst: MacAddr,
    /// What it carries.
    pub payload: Payload,
}

impl Frame {
    /// A frame between two MAC addresses.
    pub fn new(src: MacAddr, dst: MacAddr, payload: Payload) -> Self {
        Self { src, dst, payload }
    }
}

/// What a frame carries.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Payload {
    /// ARP, with this sender address.
    Arp(Ipv4Addr),
    /// IPv4 or IPv6.
    Ip(Datagram),
    /// Some other Ethernet type.
    Other(u16),
}

/// The headers of an IP packet.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Datagram {
    /// The source.
    pub src: IpAddr,
    /// The destination.
    pub dst: IpAddr,
    /// The IP protocol.
    pub protocol: u8,
    /// That protocol's header.
    pub transport: Transport,
}

/// The part of a transport header that a policy can depend on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// There are no ports, or they are not known and may be any.
    Opaque,
    /// Source and destination ports.
    Ports(u16, u16),
    /// An ICMP or ICMPv6 type and code.
    Icmp(u8, u8),
    /// A neighbour advertisement for this target.
    Advertisement(Ipv6Addr),
}

impl Family {
    /// The number of an IP protocol, given by its number or by any name that Neutron's API takes.
    /// `icmp` is this version's ICMP, and a name for every protocol is 0.
    pub fn protocol(self, name: &str) -> Result<u8, RuleError> {
        rule::protocol(name, self)
    }
}

impl Datagram {
    /// A packet between two addresses of one family.
    pub fn new(src: IpAddr, dst: IpAddr, protocol: u8, transport: Transport) -> Self {
        Self { src, dst, protocol, transport }
    }

    fn family(&self) -> Family {
        Family::of(self.src)
    }

    fn icmp(&self) -> Option<(u8, u8)> {
        match self.transport {
            _ if self.protocol != self.family().icmp() => None,
            Transport::Icmp(kind, code) => Some((kind, code)),
            Transport::Advertisement(_) => Some((NEIGHBOUR_ADVERTISEMENT, 0)),
            Transport::Opaque | Transport::Ports(..) => None,
        }
    }

    fn is_any(&self, controls: &[Control]) -> bool {
        controls.iter().any(|control| match *control {
            Control::Udp { src, dst } => {
                self.protocol == ip_proto::UDP && self.transport == Transport::Ports(src, dst)
            }
            Control::Icmpv6(wanted) => self.icmp().is_some_and(|(kind, _)| kind == wanted),
            Control::Igmp => {
                self.protocol == control.protocol() && essential::MULTICAST.contains(&self.dst)
            }
        })
    }

    fn is(&self, service: Service) -> bool {
        match service {
            Service::Any => true,
            Service::Protocol(protocol) => self.protocol == protocol,
            Service::Ports { protocol, first, last } => {
                self.protocol == protocol
                    && match self.transport {
                        Transport::Ports(_, port) => (first..=last).contains(&port),
                        other => other == Transport::Opaque,
                    }
            }
            Service::Icmp { kind, code } => self
                .icmp()
                .is_some_and(|actual| actual.0 == kind && code.is_none_or(|code| actual.1 == code)),
        }
    }
}

/// What a port's filter does to a packet, and why.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// It passes, as nothing filters such a packet at this port.
    Unfiltered,
    /// It passes, as address resolution, DHCP and permitted Ethernet types need no rule.
    Essential,
    /// It passes, by each of these rules.
    Granted(Vec<RuleId>),
    /// It is dropped, as no rule allows it.
    NoRule,
    /// It is dropped, as it claims an address that is not the port's.
    Spoofed,
    /// It is dropped, as a guest may not be a DHCP server or a router.
    Forbidden,
    /// It is dropped, as the port is not live on this host.
    Dead,
}

impl Verdict {
    /// Whether the packet passes.
    pub fn allows(&self) -> bool {
        matches!(self, Self::Unfiltered | Self::Essential | Self::Granted(_))
    }
}

impl Policy {
    /// The verdict at a port on a packet that is not a reply.
    pub fn judge(&self, port: PortId, direction: Direction, frame: &Frame) -> Verdict {
        self.judge_packet(port, direction, frame, None)
    }

    /// The verdict at a port on a `reply` within the connection that `request` opened.
    ///
    /// A stateful port passes it for as long as its rules would pass the request.
    pub fn judge_reply(
        &self,
        port: PortId,
        direction: Direction,
        reply: &Frame,
        request: &Datagram,
    ) -> Verdict {
        self.judge_packet(port, direction, reply, Some(request))
    }

    /// Whether any rule of a port would pass the packet, were its peer the right one.
    pub fn serves(&self, port: PortId, direction: Direction, packet: &Datagram) -> bool {
        self.port(port).is_some_and(|port| self.rules_for(port, direction, packet).next().is_some())
    }

    /// The remotes whose members could change a port's verdict on the packet.
    pub fn remotes_for(
        &self,
        port: PortId,
        direction: Direction,
        packet: &Datagram,
    ) -> BTreeSet<Remote> {
        let rules =
            self.port(port).into_iter().flat_map(|it| self.rules_for(it, direction, packet));
        rules.filter_map(Rule::remote).gather()
    }

    /// Whether a port may keep the connection that `request` opened, as a tracker recorded it.
    ///
    /// What the record lacks counts in the connection's favour: the peer's MAC address, which a /0
    /// member of a remote group needs, and the direction, unless the addresses settle it.
    pub fn keeps(
        &self,
        port: &FilteredPort,
        opened: Option<Direction>,
        request: &Datagram,
    ) -> bool {
        self.keeps_with_peer(port, opened, request, None)
    }

    /// As [`keeps`](Self::keeps), for a peer whose MAC address may be known.
    pub(super) fn keeps_with_peer(
        &self,
        port: &FilteredPort,
        opened: Option<Direction>,
        request: &Datagram,
        peer_mac: Option<MacAddr>,
    ) -> bool {
        // Every guest with no address sends the same tuple, so a neighbour's flooded DISCOVER makes
        // the record that this port's own will use. It gets no reply, and so admits nothing.
        if request.src.is_unspecified() && request.is_any(essential::unaddressed(request.family()))
        {
            return true;
        }
        // While a guest migrates, its own packets can be flooded to its new port, and recorded there
        // as having come in. What it sends from there is then taken for the same connection.
        let is_own = port.fixed_ips.contains(&request.src);
        let opened = if is_own { Some(Direction::Egress) } else { opened };
        let could_be = |direction: &Direction| match (opened, direction) {
            (Some(opened), _) => opened == *direction,
            (None, Direction::Egress) => port.owns(None, request.src),
            (None, Direction::Ingress) => {
                port.owns(None, request.dst) || !port.owns(None, request.src)
            }
        };
        Direction::BOTH.into_iter().filter(could_be).any(|direction| {
            request.is_any(essential::allowed(direction, request.family()))
                || self.consult(port, direction, request, peer_mac).allows()
        })
    }

    fn judge_packet(
        &self,
        port: PortId,
        direction: Direction,
        frame: &Frame,
        request: Option<&Datagram>,
    ) -> Verdict {
        let Some(port) = self.port(port) else { return Verdict::Dead };
        let openflow = self.driver_of(port) == Driver::OpenFlow;
        let egress = direction == Direction::Egress;
        if egress && port.is_secured() && !owns_link_layer(port, frame) {
            return Verdict::Spoofed;
        }
        let is_flooded = openflow && !egress && frame.dst.is_multicast();
        if !self.filters(port) || (is_flooded && !self.settings().filter_flooded_traffic) {
            return Verdict::Unfiltered;
        }
        let packet = match &frame.payload {
            Payload::Ip(packet) => packet,
            Payload::Arp(_) => return Verdict::Essential,
            Payload::Other(eth_type::RARP) if egress => return Verdict::Essential,
            Payload::Other(kind) if self.settings().permitted_ethertypes.contains(kind) => {
                return Verdict::Essential;
            }
            Payload::Other(_) => return Verdict::NoRule,
        };
        let family = packet.family();
        if egress && !port.owns(Some(frame.src), packet.src) {
            let starting =
                packet.src.is_unspecified() && packet.is_any(essential::unaddressed(family));
            return if starting { Verdict::Essential } else { Verdict::Spoofed };
        }
        if egress && packet.is_any(essential::forbidden(family)) {
            return Verdict::Forbidden;
        }
        if packet.is_any(essential::allowed(direction, family)) {
            return Verdict::Essential;
        }
        let is_tracked = !(self.is_stateless(port) || openflow && packet.protocol == UNTRACKABLE);
        let peer = Some(if egress { frame.dst } else { frame.src });
        match request {
            Some(request) if is_tracked => self.consult(port, direction.opposite(), request, peer),
            _ => self.consult(port, direction, packet, peer),
        }
    }

    fn consult(
        &self,
        port: &FilteredPort,
        direction: Direction,
        packet: &Datagram,
        peer_mac: Option<MacAddr>,
    ) -> Verdict {
        let peer = if direction == Direction::Ingress { packet.src } else { packet.dst };
        let is_peer = |mac| peer_mac.is_none_or(|peer_mac| peer_mac == mac);
        let rules = self.rules_for(port, direction, packet).filter(|rule| match rule.peer {
            Peer::Any => true,
            Peer::Prefix(prefix) => prefix.contains(&peer),
            Peer::Remote(remote) => self.includes(remote, peer, is_peer),
        });
        let ids: Vec<_> = rules.map(|rule| rule.id).collect();
        if ids.is_empty() { Verdict::NoRule } else { Verdict::Granted(ids) }
    }

    /// The rules that fit a packet in all but its peer.
    fn rules_for<'a>(
        &'a self,
        port: &'a FilteredPort,
        direction: Direction,
        packet: &'a Datagram,
    ) -> impl Iterator<Item = &'a Rule> {
        let driver = self.driver_of(port);
        self.rules_of(port, direction).filter(move |rule| {
            rule.family == packet.family()
                && rule.obstacle(driver).is_none()
                && packet.is(rule.service)
        })
    }

    fn includes(&self, remote: Remote, ip: IpAddr, is_peer: impl Fn(MacAddr) -> bool) -> bool {
        std::iter::successors(Some(IpNet::from(ip)), IpNet::supernet)
            .flat_map(|network| self.addresses_at(remote, network))
            .any(|address| address.mac.is_none_or(&is_peer))
    }
}

/// Whether the source MAC address, and any address that the frame advertises, are the port's.
fn owns_link_layer(port: &FilteredPort, frame: &Frame) -> bool {
    port.macs().contains(&frame.src)
        && match frame.payload {
            Payload::Arp(sender) => {
                sender.is_unspecified() || port.owns(Some(frame.src), sender.into())
            }
            Payload::Ip(Datagram { transport: Transport::Advertisement(target), .. }) => {
                port.owns(None, target.into())
            }
            // The only valid code is 0, and the target of any other cannot be checked.
            Payload::Ip(packet) if packet.family() == Family::V6 => {
                !matches!(packet.icmp(), Some((NEIGHBOUR_ADVERTISEMENT, 1..)))
            }
            Payload::Ip(_) | Payload::Other(_) => true,
        }
}
