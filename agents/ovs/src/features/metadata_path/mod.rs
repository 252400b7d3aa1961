//! The `metadata_path` extension: each host leads its own guests to Nova's metadata service.
//!
//! [`flows`] give a guest's requests a provider address from the [pool](addresses), and one
//! [proxy] looks that address up in a [table] to tell Nova who asks. A guest has those flows only
//! while the proxy is known to have the right entries for it.

mod addresses;
mod flows;
mod haproxy;
mod options;
mod proxy;
mod table;
mod tap;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use agent_rpc::cache::Lookup;
use agent_rpc::resources::Port;
use agent_runtime::Options;
use agent_runtime::admin::{Counter, Findings, Gauge, Metrics, Status};
use neutron_types::PortId;
use ovs_lib::flow::{OfPort, ip_proto};
use ovs_lib::ovsdb::{Batch, PortSpec, Replica, Vif, Vlan};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tracing::warn;

use self::addresses::Pool;
use self::flows::{PROVIDER_PREFIX, SERVICE_PORT, SERVICE_V4, SERVICE_V6, Translation};
use self::options::{MetadataOptions, Settings};
use self::proxy::{Order, Proxy, Report};
use self::table::{Entry, Identity, Table};
use super::Offer;
use crate::extension::{
    Datagram, Extension, Failure, Feature, Handling, Input, PacketOut, Plan, Transport, View,
};

pub(super) const OFFER: Offer = Offer {
    name: "metadata_path",
    options: MetadataOptions::DECLARED,
    read: |config| Ok(Arc::new(MetadataPath(Arc::new(Settings::read(config)?)))),
};

/// The key of a Port's `other_config` that holds its first provider address, as Neutron's agent has it.
const KEY: &str = "provider_ip";

#[derive(Debug)]
struct MetadataPath(Arc<Settings>);

impl Extension for MetadataPath {
    fn name(&self) -> &'static str {
        OFFER.name
    }

    fn bridge(&self) -> Option<&str> {
        Some(&self.0.bridge)
    }

    fn needs_port_details(&self) -> bool {
        true
    }

    fn start(&self, view: &View) -> Option<Box<dyn Feature>> {
        let left = std::fs::read_to_string(self.0.map_file()).unwrap_or_default();
        Some(Box::new(Metadata {
            settings: self.0.clone(),
            pool: None,
            guests: BTreeMap::new(),
            tap: view.input("the metadata device", None),
            confirmed: table::parse(&left),
            orders: watch::Sender::default(),
            supervisor: None,
            fault: None,
            metrics: None,
        }))
    }
}

#[derive(Debug)]
struct Metadata {
    settings: Arc<Settings>,
    /// It is made at the first sight of the switch.
    pool: Option<Pool>,
    /// Every port that has a VIF.
    guests: BTreeMap<PortId, Guest>,
    tap: Input<Option<OfPort>>,
    /// The entries that haproxy has, and is not about to lose.
    confirmed: Table,
    orders: watch::Sender<Order>,
    supervisor: Option<(JoinSet<()>, mpsc::Receiver<Report>)>,
    fault: Option<String>,
    metrics: Option<(Gauge, Counter)>,
}

#[derive(Debug)]
struct Guest {
    wanted: Result<Vec<Translation>, &'static str>,
    /// Those of `wanted` whose entries are confirmed.
    served: Input<Vec<Translation>>,
    /// How many of its IPv4 addresses the pool had no provider address for.
    unserved: Input<usize>,
}

impl Feature for Metadata {
    fn observe(&mut self, view: &View, replica: &Replica) {
        let device = replica.interface_named(tap::NAME).filter(|device| {
            let bridge = replica.port_of(device.id).and_then(|port| replica.bridge_of(port.id));
            bridge.is_some_and(|bridge| bridge.name == self.settings.bridge)
        });
        self.tap.set(device.and_then(|device| device.ofport));

        let (table, is_complete) = self.enrol(view);
        self.confirmed.retain(|address, entry| table.get(address) == Some(entry));
        self.serve();
        // A haproxy that Neutron's agent left knows guests that the server has yet to tell us of.
        if let Some(device) = device.filter(|_| is_complete || self.supervisor.is_some()) {
            let device = (device.ifindex, device.link_state.clone());
            let order = Order { table: Arc::new(table), device };
            if *self.orders.borrow() != order {
                self.orders.send_replace(order);
            }
        }
    }

    fn edit(&self, view: &View, replica: &Replica, batch: &mut Batch) {
        if let Some(bridge) = replica.bridge_named(&self.settings.bridge) {
            let vlan = Vlan::access(self.settings.options.provider_vlan_id);
            let tap = PortSpec::internal(tap::NAME).mac(flows::TAP_MAC).vlan(vlan);
            batch.ensure_port(replica, bridge.id, tap);
        }
        let Some(pool) = &self.pool else { return };
        for (id, vif) in view.vifs() {
            let held = pool.of(id);
            if !stored(vif).eq(held.iter().copied()) {
                let old = vif.other_config.iter().map(|(key, _)| key);
                let old = old.filter(|key| key.starts_with(KEY));
                let addresses = keys().zip(held.iter().map(Ipv4Addr::to_string));
                batch.edit(vif.port).remove_other_config(old).other_config(addresses);
            }
        }
    }

    fn plan_host(&self, view: &View) -> Result<Plan, Failure> {
        let mut plan = Plan::default();
        if let (Some(bridge), Some(tap)) = (view.own_bridge(&self.settings.bridge), self.tap.get())
        {
            plan.add_own(bridge, flows::bridge(&self.settings, bridge.outer, *tap));
        }
        Ok(plan)
    }

    fn plan_port(&self, view: &View, id: PortId) -> Result<Plan, Failure> {
        let port = view.wired_port(id).filter(|port| port.is_open && port.record.is_compute());
        let bridge = view.own_bridge(&self.settings.bridge);
        let (Some(port), Some(bridge), Some(guest)) = (port, bridge, self.guests.get(&id)) else {
            return Ok(Plan::default());
        };
        let served = guest.served.get();
        if served.is_empty() || *guest.unserved.get() > 0 {
            // This asks for a round when an address next falls free, which may be what it lacks.
            self.pool.as_ref().and_then(Pool::next_free).map(|time| view.has_passed(time));
        }
        Ok(flows::guest(&port, bridge.inner, served))
    }

    fn poll(&mut self, _: &View, context: &mut Context<'_>) -> Poll<Vec<PacketOut>> {
        if *self.orders.borrow() == Order::default() && self.supervisor.is_none() {
            return Poll::Pending;
        }
        let (_, reports) = self.supervisor.get_or_insert_with(|| {
            let (mut task, (sender, reports)) = (JoinSet::new(), mpsc::channel(1));
            task.spawn(Proxy::new(self.settings.clone()).run(self.orders.subscribe(), sender));
            (task, reports)
        });
        let Some(report) = ready!(reports.poll_recv(context)) else { return Poll::Pending };
        self.take(report);
        Poll::Ready(Vec::new())
    }

    fn explain(&self, view: &View, sender: Option<PortId>, packet: &Datagram) -> Handling {
        let is_request = (packet.dst == SERVICE_V4 || packet.dst == SERVICE_V6)
            && packet.protocol == ip_proto::TCP
            && matches!(packet.transport, Transport::Ports(_, SERVICE_PORT));
        let is_guest = |&id: &PortId| view.record(id).found().is_some_and(Port::is_compute);
        match sender.filter(is_guest).and_then(|id| self.guests.get(&id)).filter(|_| is_request) {
            None => Handling::Untouched,
            Some(guest) if guest.served.get().iter().any(|it| it.guest == packet.src) => {
                Handling::Answered("hands it to this host's metadata proxy".into())
            }
            Some(_) => Handling::Dropped("drops it, as the proxy does not serve its source".into()),
        }
    }

    fn declare_metrics(&mut self, metrics: &mut Metrics) {
        self.metrics = Some((
            metrics.gauge("metadata_ports", "Ports that the metadata proxy serves.", ""),
            metrics.counter("metadata_proxy_starts", "Starts of the metadata proxy.", "", &[""]),
        ));
    }

    fn status(&self, _: &View, status: Status) -> Status {
        if let Some((ports, _)) = &self.metrics {
            ports.set("", self.guests.values().filter(|it| !it.served.get().is_empty()).count());
        }
        let proxy = self.fault.iter().map(|fault| ("the metadata proxy".into(), fault.clone()));
        let ports = self.guests.iter().filter_map(|(id, guest)| {
            let cause = match (&guest.wanted, guest.unserved.get()) {
                (Err(cause), _) => format!("it has no metadata: {cause}"),
                (Ok(_), 0) => return None,
                (Ok(_), count) => {
                    format!("{count} of its addresses have no metadata: provider_cidr is too small")
                }
            };
            Some((format!("port {id}"), cause))
        });
        status.failing(proxy.chain(ports))
    }

    fn preview(&self, findings: &mut Findings) {
        if net_support::daemon::installed(proxy::PROGRAM).is_empty() {
            findings.problems.push("metadata_path needs haproxy, which is not installed".into());
        }
        if self.confirmed != *self.orders.borrow().table || self.tap.get().is_none() {
            let change =
                "the metadata proxy would be started or updated, and its guests' flows added";
            findings.changes.push(change.into());
        }
    }
}

impl Metadata {
    /// Gives each guest its provider addresses. Returns the table that the proxy should have, and
    /// whether that has every guest which an earlier agent served.
    fn enrol(&mut self, view: &View) -> (Table, bool) {
        let pool = self.pool.get_or_insert_with(|| restore(&self.settings, view, &self.confirmed));
        pool.reclaim(|id| view.vif(id).is_some(), view.now());
        self.guests.retain(|&id, _| view.vif(id).is_some());

        let (mut table, mut is_complete) = (Table::new(), true);
        for (id, _) in view.vifs() {
            let wanted = match view.record(id) {
                Lookup::Found(port) if port.is_compute() => {
                    enrol_port(port, &self.settings, pool, &mut table)
                }
                Lookup::Unknown => {
                    let addresses = pool.of(id).iter().flat_map(|&it| [it.into(), in_ipv6(it)]);
                    let known = addresses.filter_map(|it| self.confirmed.get_key_value(&it));
                    let count = table.len();
                    table.extend(known.map(|(&address, entry)| (address, entry.clone())));
                    is_complete &= pool.of(id).is_empty() || table.len() > count;
                    Ok(Vec::new())
                }
                _ => Ok(Vec::new()),
            };
            let guest = self.guests.entry(id).or_insert_with(|| Guest {
                wanted: Ok(Vec::new()),
                served: view.input("metadata", Vec::new()),
                unserved: view.input("addresses without metadata", 0),
            });
            let port = view.record(id).found().filter(|port| port.is_compute() && wanted.is_ok());
            let ipv4 = port.iter().flat_map(|port| &port.fixed_ips).filter(|it| it.ip.is_ipv4());
            guest.unserved.set(ipv4.count().saturating_sub(pool.of(id).len()));
            if let Some(cause) = wanted.as_ref().err().filter(|_| wanted != guest.wanted) {
                warn!("port {id} has no metadata: {cause}");
            }
            guest.wanted = wanted;
        }
        // The table's file is how the next agent learns which addresses are resting.
        pool.taken().for_each(|it| _ = table.entry(it.into()).or_insert_with(Entry::nobody));
        (table, is_complete)
    }

    fn serve(&mut self) {
        for Guest { wanted, served, .. } in self.guests.values_mut() {
            let confirmed =
                wanted.iter().flatten().filter(|it| self.confirmed.contains_key(&it.provider));
            served.set(confirmed.copied().collect());
        }
    }

    fn take(&mut self, Report { outcome, starts }: Report) {
        if let Some((_, counter)) = &self.metrics {
            counter.raise_to("", starts);
        }
        let fault = outcome.as_ref().err().cloned();
        if let Some(cause) = fault.as_ref().filter(|_| self.fault.is_none()) {
            warn!("the metadata proxy has failed, and will be tried again: {cause}");
        }
        self.fault = fault;
        // An older order's table may be giving way to another at this moment.
        let ordered = self.orders.borrow().table.clone();
        if outcome.is_ok_and(|table| Arc::ptr_eq(&table, &ordered)) {
            self.confirmed = Table::clone(&ordered);
            self.serve();
        }
    }
}

/// The pool as an earlier agent left it. Later, a stored address may be that of a port which has gone.
fn restore(settings: &Settings, view: &View, left: &Table) -> Pool {
    let mut pool = Pool::new(settings.options.provider_cidr);
    for (id, vif) in view.vifs() {
        stored(vif).for_each(|address| pool.restore(id, address));
    }
    for address in left.keys() {
        if let IpAddr::V4(address) = address {
            pool.retire(*address, view.now());
        }
    }
    pool
}

/// Adds a port's entries to `table`, and returns its translations.
fn enrol_port(
    port: &Port,
    settings: &Settings,
    pool: &mut Pool,
    table: &mut Table,
) -> Result<Vec<Translation>, &'static str> {
    let identity = Identity::of(port, &settings.options.metadata_proxy_shared_secret)?;
    let (ipv4, ipv6): (Vec<_>, Vec<_>) =
        port.fixed_ips.iter().map(|fixed| fixed.ip).partition(IpAddr::is_ipv4);
    pool.grow(port.id, ipv4.len().max(1));
    let held = pool.of(port.id);
    let first = held.first().ok_or("provider_cidr has no free address")?;

    let link_local = ipv6.first().map(|_| (port.mac.link_local().into(), in_ipv6(*first)));
    let pairs = ipv4.into_iter().zip(held.iter().map(|&it| it.into())).chain(link_local);
    let translations: Vec<_> =
        pairs.map(|(guest, provider)| Translation { guest, provider }).collect();
    table.extend(translations.iter().map(|it| (it.provider, identity.at(it.guest))));
    Ok(translations)
}

fn stored(vif: &Vif) -> impl Iterator<Item = Ipv4Addr> {
    keys().map_while(|key| vif.other_config.get(&key)?.parse().ok())
}

/// One key for each of a port's provider addresses.
fn keys() -> impl Iterator<Item = String> {
    [KEY.to_owned()].into_iter().chain((2u32..).map(|number| format!("{KEY}_{number}")))
}

fn in_ipv6(provider: Ipv4Addr) -> IpAddr {
    Ipv6Addr::from_bits(PROVIDER_PREFIX.to_bits() | u128::from(provider.to_bits())).into()
}
