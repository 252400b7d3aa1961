//! The `local_ip` extension: guests that send to a local IP reach a port of their own host and
//! segment, if one is associated with it. Otherwise they reach the address's real owner.

mod aliases;
mod associations;
mod flows;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Instant;

use agent_pipeline::firewall::Driver;
use agent_rpc::notify::Notification;
use agent_rpc::resources::{LocalIpAssociation, Port, ResourceType};
use agent_runtime::Options;
use agent_runtime::admin::{Gauge, Metrics, Status};
use neutron_types::{LocalVlan, PortId};
use ovs_lib::flow::TableId;
use ovs_lib::ovsdb::Replica;

use self::associations::{Associations, Pull};
use self::flows::{Endpoint, Mode, Service};
use super::Offer;
use crate::extension::{
    Call, Datagram, Extension, Failure, Feature, Handling, Plan, Reply, Saved, View, WiredPort,
};
use crate::host::has_linux_bridge;

pub(super) const OFFER: Offer = Offer {
    name: "local_ip",
    options: LocalIp::DECLARED,
    read: |config| Ok(Arc::new(config.read::<LocalIp>()?)),
};

agent_runtime::options! {
    struct LocalIp {
        local_ip {
            /// Translate with flows instead of conntrack. This is always so on a segment where `openvswitch` filters a port.
            static_nat: bool = false,
        }
    }
}

impl Extension for LocalIp {
    fn name(&self) -> &'static str {
        OFFER.name
    }

    fn tables(&self) -> &[TableId] {
        flows::TABLES
    }

    fn needs_port_details(&self) -> bool {
        true
    }

    fn start(&self, view: &View) -> Option<Box<dyn Feature>> {
        let associations = Associations::new(view);
        Some(Box::new(LocalIps { static_nat: self.static_nat, associations, gauge: None }))
    }
}

#[derive(Debug)]
struct LocalIps {
    static_nat: bool,
    associations: Associations,
    gauge: Option<Gauge>,
}

impl Feature for LocalIps {
    fn plan_segment(&self, view: &View, vlan: LocalVlan) -> Result<Plan, Failure> {
        let ports: Vec<_> = view.ports_on(vlan).collect();
        let services = self.services(&ports);
        if services.is_empty() {
            return Ok(Plan::default());
        }
        let guests: Vec<_> = ports.iter().filter(|port| is_guest(port)).map(endpoint).collect();
        // The firewall's flows use the same zone, and would take a translated reply for another's.
        let is_static = self.static_nat || ports.iter().any(|port| may_be_tracked(view, port));
        let is_userspace = view.layout().datapath_type == "netdev";
        let mode = if is_static { Mode::Static { is_userspace } } else { Mode::Conntrack };
        Ok(Plan::of(flows::segment(vlan, mode, &guests, &services)))
    }

    fn observe(&mut self, view: &View, _: &Replica) {
        self.associations.follow(view);
    }

    fn resource_types(&self) -> &[ResourceType] {
        &[ResourceType::LocalIpAssociation]
    }

    fn notify(&mut self, notification: &Notification) {
        if let Notification::Pushes(pushes) = notification {
            pushes.iter().for_each(|push| self.associations.notify(push));
        }
    }

    fn refresh(&mut self) {
        self.associations.refresh();
    }

    fn calls(&mut self, view: &View) -> Vec<Call> {
        self.associations.next_pull(view.now()).into_iter().map(Call::new).collect()
    }

    fn answer(&mut self, view: &View, reply: Reply) {
        if let Ok((_, pulled)) = reply.of::<Pull>() {
            self.associations.finish(pulled, view.now());
        }
    }

    fn next_call(&self, now: Instant) -> Option<Instant> {
        self.associations.retry_at(now)
    }

    fn save(&self) -> Option<Saved> {
        self.associations.save()
    }

    fn restore(&mut self, _: &View, saved: &Saved) -> Result<(), Failure> {
        self.associations.restore(saved)
    }

    fn is_ready(&self) -> bool {
        self.associations.is_ready()
    }

    fn explain(&self, view: &View, sender: Option<PortId>, packet: &Datagram) -> Handling {
        let Some(sender) = sender.and_then(|id| view.wired_port(id)).filter(is_guest) else {
            return Handling::Untouched;
        };
        let ports = Vec::from_iter(view.ports_on(sender.vlan));
        let redirects =
            |it: &Service| packet.dst == it.address && !it.exempt.contains(&sender.ofport);
        let redirection = self.services(&ports).into_iter().find(redirects).and_then(|service| {
            let server = ports.iter().find(|port| port.ofport == service.server.ofport)?;
            let address = service.fixed_ip.unwrap_or(service.address);
            Some(Handling::Redirected(server.record.id, address.into()))
        });
        redirection.unwrap_or(Handling::Untouched)
    }

    fn declare_metrics(&mut self, metrics: &mut Metrics) {
        let help = "Associations of local IPs with this host's ports.";
        self.gauge = Some(metrics.gauge("local_ip_associations", help, ""));
    }

    fn status(&self, view: &View, status: Status) -> Status {
        if let Some(gauge) = &self.gauge {
            gauge.set("", view.vifs().map(|(id, _)| self.associations.of(id).len()).sum());
        }
        status
    }
}

impl LocalIps {
    /// The local IPs that a segment's `ports` answer for. Of several ports with one address, the first
    /// whose local IP is of this network does, or else the first.
    fn services(&self, ports: &[WiredPort<'_>]) -> Vec<Service> {
        let mut offers = BTreeMap::<Ipv4Addr, Vec<_>>::new();
        for port in ports.iter().filter(|port| is_guest(port)) {
            for association in self.associations.of(port.record.id) {
                if let (IpAddr::V4(address), IpAddr::V4(fixed_ip)) =
                    (association.local_ip.address, association.fixed_ip)
                    && has_address(port.record, fixed_ip)
                {
                    offers.entry(address).or_default().push((port, association, fixed_ip));
                }
            }
        }
        let service = |(address, offers): (_, Vec<(&WiredPort<'_>, &LocalIpAssociation, _)>)| {
            let is_foreign = |server: &WiredPort<'_>, it: &LocalIpAssociation| {
                it.local_ip.network_id != server.record.network_id
            };
            let &(server, association, fixed_ip) =
                offers.iter().min_by_key(|(server, it, _)| is_foreign(server, it))?;
            // The server lets a tenant make a local IP of any address on a network of its own, and
            // associate it with a port on a shared one. That must not draw other tenants' traffic.
            let is_exempt = |port: &&WiredPort<'_>| {
                offers.iter().any(|(other, ..)| other.ofport == port.ofport)
                    || has_address(port.record, address)
                    || is_foreign(server, association)
                        && !shares_project(port.record, server.record)
            };
            let exempt = ports.iter().filter(|port| is_guest(port)).filter(is_exempt);
            let translates = association.local_ip.ip_mode != "passthrough" && fixed_ip != address;
            // With the real owner's MAC address, a guest reaches it as soon as the server has gone.
            let owner = self.associations.owner(&association.local_ip);
            let others = ports.iter().filter(|port| port.is_open && port.ofport != server.ofport);
            let routers = others.filter(|port| may_send_from(port.record, fixed_ip));
            Some(Service {
                address,
                server: endpoint(server),
                mac: owner.filter(|_| !is_foreign(server, association)).unwrap_or(server.mac),
                fixed_ip: translates.then_some(fixed_ip),
                exempt: exempt.map(|port| port.ofport).collect(),
                routers: routers.map(|port| port.ofport).collect(),
                uplink: server.uplink,
            })
        };
        offers.into_iter().filter_map(service).collect()
    }
}

fn is_guest(port: &WiredPort<'_>) -> bool {
    port.is_open && port.record.is_compute()
}

fn endpoint(port: &WiredPort<'_>) -> Endpoint {
    Endpoint { ofport: port.ofport, mac: port.mac }
}

fn has_address(port: &Port, address: Ipv4Addr) -> bool {
    port.fixed_ips.iter().any(|fixed| fixed.ip == address)
}

/// Whether a port may send from an address that is not its own.
fn may_send_from(port: &Port, address: Ipv4Addr) -> bool {
    !is_secured(port)
        || port.address_pairs.iter().any(|it| it.prefix.contains(&IpAddr::V4(address)))
}

fn is_secured(port: &Port) -> bool {
    port.port_security && !port.device_owner.starts_with("network:")
}

fn shares_project(one: &Port, other: &Port) -> bool {
    let details = one.details.as_ref().zip(other.details.as_ref());
    details.is_some_and(|(one, other)| one.project_id == other.project_id)
}

/// Whether the firewall may filter a port with flows.
fn may_be_tracked(view: &View, port: &WiredPort<'_>) -> bool {
    match view.firewall_driver() {
        Driver::Noop => false,
        Driver::Hybrid => {
            is_secured(port.record) && !view.vif(port.record.id).is_some_and(has_linux_bridge)
        }
        _ => true,
    }
}
