//! From a floating IP to the router that serves it, and on to its fixed address.
//!
//! The server tells a router's floating IPs, but not a floating IP's router. So the routers on the
//! external network are asked in turn, the likeliest first.

use std::collections::BTreeSet;
use std::net::IpAddr;

use agent_pipeline::firewall::{Datagram, Family, Frame, Payload, Transport};
use agent_rpc::plugin::routers::{FloatingIp, PortForwarding};
use agent_rpc::resources::Port;
use net_support::Gather;
use neutron_types::{NetworkId, RouterId};

use super::ends::networks;
use super::router::{Router, Transit};
use super::{Need, Origin, Place, Stage, Stop, Walk};

/// How many routers are asked for one floating IP, and how many of them at once.
const MAX_ROUTERS: usize = 16;
const BATCH: usize = 4;
/// How many hosts of one distributed router are.
const MAX_HOSTS: usize = 8;

/// A floating IP, and the copy of a router that serves it.
#[derive(Clone, Copy)]
struct Served<'a> {
    router: Router<'a>,
    host: &'a str,
    floating: &'a FloatingIp,
}

impl<'a> Walk<'a> {
    /// Takes a packet to the floating IP that `port` reserves.
    pub(super) fn float(
        &mut self,
        origin: Origin<'a>,
        port: &'a Port,
        mut packet: Datagram,
    ) -> Result<(), Stop> {
        let address = packet.dst;
        self.receiver = self.receiver.filter(|receiver| receiver.id != port.id);
        let forwardings = &self.ask(Need::Forwardings(port.device_id.clone()))?.forwardings;
        let (router, host, is_direct) = if forwardings.is_empty() {
            let Served { router, host, floating } = self.search(port.network_id, address)?;
            self.note_status(floating);
            packet.dst = floating.fixed_ip_address;
            (router, Some(host), router.is_distributed() && !floating.is_centralized)
        } else {
            (self.router(forward(forwardings, &mut packet)?)?, None, false)
        };
        let unknown = || Stop::Unknown(format!("the gateway of router {}", router.id));
        let gateway = router.gateway().ok_or_else(unknown)?;
        let host = host.unwrap_or(self.host_of(gateway));
        let to = match packet.transport {
            Transport::Ports(_, port) if !forwardings.is_empty() => format!(", port {port}"),
            _ => String::new(),
        };
        let (fixed, id) = (packet.dst, router.id);
        self.account.say(format!(
            "{address} is a floating IP of router {id} on host {host}, and leads to {fixed}{to}"
        ));
        if !is_direct {
            self.check_router_port(router, gateway, host)?;
        }
        self.cross(gateway, origin.place, Place::Host(host))?;
        // A router turns round what its own guests send to its floating IPs.
        if !is_direct && origin.port.is_none_or(|port| port.id != gateway.id) {
            let mut asked = packet;
            asked.dst = address;
            let frame = Frame::new(origin.mac, gateway.mac, Payload::Ip(asked));
            self.note_leg(origin, (gateway, Place::Host(host)), frame, true)?;
        }
        self.route(Transit { router, host, entry: gateway, is_translated: true }, packet)
    }

    /// The external network and the address by which a port's fixed address is reached from outside.
    pub(super) fn floating_ip_of(
        &mut self,
        port: &Port,
        fixed: IpAddr,
    ) -> Result<Option<(NetworkId, IpAddr)>, Stop> {
        let Some(router) = self.default_router(port, fixed)? else { return Ok(None) };
        let Some(gateway) = router.gateway() else { return Ok(None) };
        let served = self.search_router(router, |floating| floating.fixed_ip_address == fixed)?;
        Ok(served.map(|served| (gateway.network_id, served.floating.floating_ip_address)))
    }

    fn search(&mut self, external: NetworkId, address: IpAddr) -> Result<Served<'a>, Stop> {
        let ends = networks([self.receiver, self.sender].into_iter().flatten());
        let here = networks(self.local_ports());
        let lists =
            [[external].into(), ends, here].into_iter().enumerate().map(|(rank, mut on)| {
                on.retain(|&network| rank == 0 || network != external);
                self.ask(Need::RoutersOn(on.into_iter().collect())).map(|pulled| &pulled.routers)
            });
        let lists = lists.collect::<Vec<_>>().into_iter().collect::<Result<Vec<_>, _>>()?;
        let mut ids: Vec<RouterId> = lists[0].iter().copied().collect();
        ids.sort_by_key(|id| (!lists[1].contains(id), !lists[2].contains(id)));

        let mut unseen = (ids.len() > MAX_ROUTERS).then(|| {
            format!("which router has floating IP {address}: ask on the host of its port or router")
        });
        for batch in ids[..ids.len().min(MAX_ROUTERS)].chunks(BATCH) {
            let searches = batch.iter().map(|&id| {
                let router = self.router(id)?;
                self.search_router(router, |floating| floating.floating_ip_address == address)
            });
            for outcome in searches.collect::<Vec<_>>() {
                match outcome {
                    Ok(Some(served)) => return Ok(served),
                    Ok(None) => {}
                    Err(Stop::Unknown(what)) => unseen = unseen.or(Some(what)),
                    Err(other) => return Err(other),
                }
            }
        }
        Err(unseen.map(Stop::Unknown).unwrap_or_else(|| {
            let why = "is not associated with a port, or its router is not running";
            Stop::drop(Stage::Router, format!("floating IP {address} {why}"))
        }))
    }

    /// A distributed router's floating IP is told only to the host that serves it.
    fn search_router(
        &mut self,
        router: Router<'a>,
        is_wanted: impl Fn(&FloatingIp) -> bool,
    ) -> Result<Option<Served<'a>>, Stop> {
        let central =
            router.gateway().filter(|it| !it.levels.is_empty()).map(|it| self.host_of(it));
        let bindings = router.ports.iter().flat_map(|port| &port.distributed_bindings);
        let hosts: BTreeSet<_> = bindings.map(|it| it.host.as_str()).chain(central).gather();
        let likely = [self.receiver.map(|it| self.host_of(it)), Some(self.local.name()), central];
        let mut hosts = Vec::from_iter(hosts);
        hosts.sort_by_key(|&host| {
            likely.iter().position(|&it| it == Some(host)).unwrap_or(usize::MAX)
        });

        let mut unseen = (hosts.len() > MAX_HOSTS)
            .then(|| format!("the floating IPs of router {} on its many hosts", router.id));
        let asked =
            hosts.into_iter().take(MAX_HOSTS).map(|host| (host, self.details(router.id, host)));
        for (host, details) in asked.collect::<Vec<_>>() {
            match details.map(|details| details.floating_ips.iter().find(|it| is_wanted(it))) {
                Ok(Some(floating)) => {
                    let host = central.filter(|_| floating.is_centralized).unwrap_or(host);
                    return Ok(Some(Served { router, host, floating }));
                }
                Ok(None) => {}
                Err(Stop::Unknown(what)) => unseen = unseen.or(Some(what)),
                Err(other) => return Err(other),
            }
        }
        unseen.map_or(Ok(None), |what| Err(Stop::Unknown(what)))
    }
}

/// Translates the packet by the forwarding that covers it, and returns that one's router.
fn forward(forwardings: &[PortForwarding], packet: &mut Datagram) -> Result<RouterId, Stop> {
    if let Transport::Ports(source, port) = packet.transport {
        let fits = |it: &&PortForwarding| Family::V4.protocol(&it.protocol) == Ok(packet.protocol);
        let found = forwardings.iter().filter(fits).find_map(|it| Some((it, it.translate(port)?)));
        if let Some((forwarding, port)) = found {
            packet.dst = forwarding.internal_ip_address;
            packet.transport = Transport::Ports(source, port);
            return Ok(forwarding.router_id);
        }
    }
    let text = format!("floating IP {} forwards other ports only", packet.dst);
    Err(Stop::drop(Stage::Router, text))
}
