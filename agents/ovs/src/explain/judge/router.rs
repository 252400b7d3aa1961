//! A packet's way through one of the L3 agent's routers, be it legacy, HA or distributed.

use std::net::IpAddr;

use agent_pipeline::firewall::{Datagram, Frame, Payload};
use agent_rpc::api::HostRoute;
use agent_rpc::plugin::routers::{self, FloatingIp, GATEWAY_OWNER};
use agent_rpc::resources::{Port, Subnet};
use neutron_types::RouterId;

use super::hosts::{bound_host, has_address, is_distributed, is_router};
use super::{Need, Origin, Place, Stage, Stop, Walk};

/// A path with more routers than this is taken for a loop.
const MAX_ROUTERS: usize = 12;

/// A router, as far as its ports tell.
#[derive(Debug, Clone, Copy)]
pub(super) struct Router<'a> {
    pub(super) id: RouterId,
    pub(super) ports: &'a [Port],
    /// Every subnet of the ports' networks.
    pub(super) subnets: &'a [Subnet],
}

/// A packet in one host's copy of a router.
#[derive(Debug, Clone, Copy)]
pub(super) struct Transit<'a> {
    pub(super) router: Router<'a>,
    pub(super) host: &'a str,
    pub(super) entry: &'a Port,
    /// Whether it came to a floating IP, which lets it into any address scope.
    pub(super) is_translated: bool,
}

#[derive(Debug, Clone, Copy)]
struct Route<'a> {
    length: u8,
    port: &'a Port,
    hop: IpAddr,
}

impl<'a> Router<'a> {
    pub(super) fn gateway(&self) -> Option<&'a Port> {
        self.ports.iter().find(|port| is_gateway(port))
    }

    pub(super) fn is_distributed(&self) -> bool {
        self.ports.iter().any(is_distributed)
    }

    /// The port on whose link an address is. A gateway has every subnet of its network.
    fn connected(&self, address: IpAddr) -> Option<Route<'a>> {
        let routes =
            self.subnets.iter().filter(|it| it.cidr.contains(&address)).filter_map(|subnet| {
                let port = self.ports.iter().find(|port| match is_gateway(port) {
                    true => port.network_id == subnet.network_id,
                    false => port.fixed_ips.iter().any(|fixed| fixed.subnet_id == subnet.id),
                })?;
                Some(Route { length: subnet.cidr.prefix_len(), port, hop: address })
            });
        routes.max_by_key(|route| route.length)
    }

    /// Of routes that are equally specific, an extra one replaces the others.
    fn route(&self, address: IpAddr, extra: &[HostRoute]) -> Option<Route<'a>> {
        let default = self.gateway().and_then(|port| {
            let fixed = port.fixed_ips.iter().find(|it| it.ip.is_ipv4() == address.is_ipv4())?;
            let hop = self.subnets.iter().find(|it| it.id == fixed.subnet_id)?.gateway_ip?;
            Some(Route { length: 0, port, hop })
        });
        let extra = extra.iter().filter(|it| it.destination.contains(&address)).filter_map(|it| {
            Some(Route { length: it.destination.prefix_len(), ..self.connected(it.nexthop)? })
        });
        default.into_iter().chain(self.connected(address)).chain(extra).max_by_key(|it| it.length)
    }
}

impl<'a> Walk<'a> {
    pub(super) fn router(&mut self, id: RouterId) -> Result<Router<'a>, Stop> {
        let pulled = self.ask(Need::RouterPorts(id))?;
        Ok(Router { id, ports: &pulled.ports, subnets: &pulled.subnets })
    }

    pub(super) fn router_of(&mut self, port: &Port) -> Result<Router<'a>, Stop> {
        let unknown = |_| Stop::Unknown(format!("the router of port {}", port.id));
        self.router(port.device_id.parse().map_err(unknown)?)
    }

    pub(super) fn details(
        &mut self,
        id: RouterId,
        host: &str,
    ) -> Result<&'a routers::Router, Stop> {
        let need = Need::Router(id, host.into());
        self.ask(need.clone())?.router.as_ref().ok_or_else(|| Stop::Unknown(need.to_string()))
    }

    /// The router that has the gateway address of a port's subnet, if one does.
    pub(super) fn default_router(
        &mut self,
        port: &Port,
        address: IpAddr,
    ) -> Result<Option<Router<'a>>, Stop> {
        let subnet = self.subnet_of(port.network_id, address)?;
        let Some(gateway) = subnet.and_then(|subnet| subnet.gateway_ip) else { return Ok(None) };
        let owners = &self.ask(Need::Owners(Some(port.network_id), gateway))?.ports;
        owners.iter().find(|it| is_router(it)).map(|it| self.router_of(it)).transpose()
    }

    /// A router's own packet.
    pub(super) fn originate(&mut self, port: &'a Port, packet: Datagram) -> Result<(), Stop> {
        let (router, host) = (self.router_of(port)?, self.host_of(port));
        self.route(Transit { router, host, entry: port, is_translated: false }, packet)
    }

    pub(super) fn reach_router(
        &mut self,
        origin: Origin<'a>,
        entry: &'a Port,
        packet: Datagram,
    ) -> Result<(), Stop> {
        let router = self.router_of(entry)?;
        let host = match origin.place {
            _ if !is_distributed(entry) => self.host_of(entry),
            Place::Host(host) => host,
            _ => return Err(Stop::Unknown(format!("which copy of router {} takes it", router.id))),
        };
        if let Err(stop) = self.check_router_port(router, entry, host) {
            // Extra routes cannot be read from a router that is not running, nor can they matter.
            let is_apart = router.connected(packet.dst).is_none()
                && (router.gateway().is_none() || self.receiver.is_some());
            return Err(match stop {
                Stop::Drop(_, step) if is_apart => {
                    self.account.steps.push(step);
                    no_route(router, packet.dst)
                }
                other => other,
            });
        }
        self.cross(entry, origin.place, Place::Host(host))?;
        let frame = Frame::new(origin.mac, entry.mac, Payload::Ip(packet));
        self.note_leg(origin, (entry, Place::Host(host)), frame, true)?;
        self.route(Transit { router, host, entry, is_translated: false }, packet)
    }

    pub(super) fn check_router_port(
        &mut self,
        router: Router<'_>,
        port: &Port,
        host: &str,
    ) -> Result<(), Stop> {
        self.check_port(port, host).map_err(|stop| match stop {
            Stop::Drop(_, step) => Stop::drop(
                Stage::Router,
                format!("router {} is down: its {}", router.id, step.text),
            ),
            other => other,
        })
    }

    pub(super) fn route(
        &mut self,
        mut transit: Transit<'a>,
        mut packet: Datagram,
    ) -> Result<(), Stop> {
        let (router, destination) = (transit.router, packet.dst);
        let id = router.id;
        self.routers_passed += 1;
        if self.routers_passed > MAX_ROUTERS {
            return Err(Stop::drop(Stage::Router, format!("router {id} is in a routing loop")));
        }
        if let Some(own) = router.ports.iter().find(|port| has_address(port, destination)) {
            self.check_network(own.network_id, destination)?;
            self.account.say(format!("router {id} on host {} has {destination}", transit.host));
            return Ok(());
        }
        let details = match (self.details(id, transit.host), router.connected(destination)) {
            // An untold route could only take the packet away from where it is going.
            (details, Some(route)) if !is_gateway(route.port) => self.tolerate(details)?,
            (details, _) => Some(details?),
        };
        let extra = details.map_or(&[][..], |details| &details.routes);
        let Route { port, hop, length } =
            router.route(destination, extra).ok_or_else(|| no_route(router, destination))?;
        let is_rival = |it: &HostRoute| {
            it.destination.contains(&destination)
                && it.destination.prefix_len() == length
                && it.nexthop != hop
        };
        if extra.iter().any(is_rival) {
            self.account.miss(format!("which of its equal routes router {id} takes"));
        }
        let via = if hop == destination { String::new() } else { format!(", via {hop}") };
        let (host, network) = (transit.host, port.network_id);
        self.account.say(format!("router {id} on host {host} routes it to network {network}{via}"));

        let mut sender = Some(port);
        if let Some(details) = details.filter(|_| is_gateway(port)) {
            sender = self.go_out(&mut transit, port, details, &mut packet)?;
        } else {
            details.map_or(Ok(()), |details| check_scopes(transit, port, details, destination))?;
            self.check_router_port(router, port, host)?;
        }
        let origin = Origin { place: Place::Host(transit.host), port: sender, mac: port.mac };
        let neighbour = self.neighbour_for(network, hop, destination)?;
        self.deliver(origin, port, (hop, neighbour), packet)
    }

    /// Takes the packet to the host from which it leaves, and translates its source. Returns the
    /// port that sends it, unless that is a host's own for distributed floating IPs.
    fn go_out(
        &mut self,
        transit: &mut Transit<'a>,
        gateway: &'a Port,
        mut details: &'a routers::Router,
        packet: &mut Datagram,
    ) -> Result<Option<&'a Port>, Stop> {
        let (router, source) = (transit.router, packet.src);
        let floating = |details: &'a routers::Router| {
            details.floating_ips.iter().find(|it| it.fixed_ip_address == source)
        };
        let is_direct =
            router.is_distributed() && floating(details).is_some_and(|it| !it.is_centralized);
        if !is_direct {
            let central = self.host_of(gateway);
            self.check_router_port(router, gateway, central)?;
            self.cross(transit.entry, Place::Host(transit.host), Place::Host(central))?;
            (transit.host, details) = (central, self.details(router.id, central)?);
        }
        let scope = |port: &Port| details.address_scope(port.id, source);
        let shares_scope = scope(gateway).is_some() && scope(gateway) == scope(transit.entry);
        // The reply to a neighbour's floating IP must come back through the router.
        let is_hairpin = details.floating_ips.iter().any(|it| it.floating_ip_address == packet.dst);
        let shared = gateway.fixed_ips.iter().map(|fixed| fixed.ip).find(IpAddr::is_ipv4);
        let shared = shared.filter(|_| source.is_ipv4());
        if let Some(floating) = floating(details) {
            self.note_status(floating);
            packet.src = floating.floating_ip_address;
            self.account.say(format!("its source becomes the floating IP {}", packet.src));
        } else if let Some(shared) =
            shared.filter(|_| is_hairpin || details.enable_snat && !shares_scope)
        {
            packet.src = shared;
            self.account.say(format!("its source becomes the gateway's address {shared}"));
        } else {
            check_scopes(*transit, gateway, details, source)?;
        }
        self.may_be_translated |= packet.src != source;
        Ok((!is_direct).then_some(gateway))
    }

    pub(super) fn note_status(&mut self, floating: &FloatingIp) {
        if floating.status != "ACTIVE" {
            let (address, status) = (floating.floating_ip_address, &floating.status);
            self.account.miss(format!("whether floating IP {address} is set up: it is {status}"));
        }
    }

    /// The packet goes to a router that is not Neutron's. That cannot lead to a private network.
    pub(super) fn leave(&mut self, hop: IpAddr, packet: &Datagram) -> Result<(), Stop> {
        self.may_be_translated = true;
        let meant = self.meant_receiver(packet.dst);
        if let Some(port) = self.tolerate(meant)?.flatten()
            && self.is_private(port, packet.dst)?
        {
            let (id, network) = (port.id, port.network_id);
            return Err(Stop::drop(
                Stage::Network,
                format!(
                    "no router joins them: it leaves the cloud by {hop}, and port {id} is on \
                     network {network}, which has no way in from there but a floating IP"
                ),
            ));
        }
        Err(Stop::Unknown(format!("its way beyond {hop}, which is not one of Neutron's routers")))
    }

    /// The port that was named, or else the only one of the sender's project that has the address.
    fn meant_receiver(&mut self, address: IpAddr) -> Result<Option<&'a Port>, Stop> {
        let Some(sender) = self.sender.filter(|_| self.receiver.is_none()) else {
            return Ok(self.receiver);
        };
        // The cache does not keep a port's project.
        let (own, owners) =
            (self.ask(Need::Port(sender.id)), self.ask(Need::Owners(None, address)));
        let project = |port: &'a Port| port.details.as_ref().map(|details| &details.project_id);
        let own = own?.ports.first().and_then(project);
        let mut owners = owners?.ports.iter().filter(|port| project(port) == own);
        Ok(owners.next().filter(|_| owners.next().is_none()))
    }

    /// Whether nothing outside the cloud can be routing to a port's fixed address.
    fn is_private(&mut self, port: &Port, address: IpAddr) -> Result<bool, Stop> {
        let is_physical = self.is_physical_network(port.network_id)?;
        let Some(router) = self.default_router(port, address)? else { return Ok(!is_physical) };
        let Some(gateway) = router.gateway().filter(|it| !it.levels.is_empty()) else {
            return Ok(true);
        };
        let details = self.details(router.id, bound_host(gateway))?;
        let scope = details.address_scope(gateway.id, address);
        let inner =
            router.connected(address).and_then(|it| details.address_scope(it.port.id, address));
        Ok(address.is_ipv4() && details.enable_snat && (scope.is_none() || scope != inner))
    }
}

fn is_gateway(port: &Port) -> bool {
    port.device_owner == GATEWAY_OWNER
}

fn no_route(router: Router<'_>, address: IpAddr) -> Stop {
    let text = format!("no router joins them: router {} has no route to {address}", router.id);
    Stop::drop(Stage::Network, text)
}

fn check_scopes(
    Transit { router, entry, is_translated, .. }: Transit<'_>,
    exit: &Port,
    details: &routers::Router,
    address: IpAddr,
) -> Result<(), Stop> {
    if is_translated
        || details.address_scope(entry.id, address) == details.address_scope(exit.id, address)
    {
        return Ok(());
    }
    let (id, from, to) = (router.id, entry.network_id, exit.network_id);
    let text =
        format!("router {id} keeps networks {from} and {to} apart: their address scopes differ");
    Err(Stop::drop(Stage::Router, text))
}
