//! The database edits for policing, QoS and Queue records.
//!
//! The records have the `external_ids` that Neutron's agent gives them, which is also how those of
//! either agent are told from an operator's.

use std::collections::{BTreeMap, BTreeSet};

use net_support::Gather;
use ovs_lib::ovsdb::{
    Batch, Condition, Datum, InterfaceRow, PortRow, QosRow, QueueRow, Replica, Row, RowId,
    StringMap, Table, Vif,
};

use super::topology::{bridge_row, release};
use crate::config::{BridgeId, Layout, Role};
use crate::extension::{Limit, Shaping};

const LIMIT: &str = "bandwidth_limit";
const GUARANTEE: &str = "minimum_bandwidth";
const DPDK_POLICER: &str = "egress-policer";
/// The key of an Interface's `external_ids` that tells our policing from libvirt's or an operator's.
const POLICED: &str = "neutron-agents-policed";

/// The most bit/s that the switch can give the kernel. It is also the rate of a class with no limit,
/// for which the switch would otherwise assume 100 Mbit/s on a virtual device.
#[derive(Clone, Copy)]
struct Ceiling(u64);

impl Ceiling {
    /// Before 3.2 the switch passes on only the low 32 bits of a rate in bytes a second, which would
    /// make 34.4 Gbit/s into 40 Mbit/s.
    fn of(release: Option<(u32, u32)>) -> Self {
        Self(if release >= Some((3, 2)) { 1 << 40 } else { (1 << 35) - 1 })
    }

    fn cap(self, limit: Limit) -> Limit {
        Limit { rate: limit.rate.min(self.0 / 1000), ..limit }
    }
}

/// A VIF, its rates, and the physical bridge that its segment leaves by.
pub(crate) type Shaped<'a> = (&'a Vif, Shaping, Option<BridgeId>);

/// The contents of a QoS record and its queues.
#[derive(Debug, Clone, PartialEq)]
struct Profile {
    kind: String,
    columns: Columns,
    queues: BTreeMap<u32, Columns>,
}

#[derive(Debug, Clone, PartialEq)]
struct Columns {
    other_config: StringMap,
    external_ids: StringMap,
}

/// Adds the edits that give every VIF, and every uplink, its rates and no others.
pub(crate) fn plan<'a>(
    batch: &mut Batch,
    replica: &Replica,
    layout: &Layout,
    vifs: impl Iterator<Item = Shaped<'a>>,
) {
    let ceiling = Ceiling::of(replica.root().and_then(release));
    let mut guarantees = BTreeMap::<BridgeId, BTreeMap<u32, Columns>>::new();
    for (vif, shaping, bridge) in vifs {
        let (Some(port), Some(interface)) =
            (replica.port(vif.port), replica.interface(vif.interface))
        else {
            continue;
        };
        police(batch, interface, shaping.egress.map(|limit| ceiling.cap(limit)));
        assign(
            batch,
            replica,
            port,
            shaping.ingress.map(|limit| limit_profile(interface, limit, ceiling)),
        );
        if let (Some(kbps), Some(bridge), Some(ofport)) =
            (shaping.minimum_egress, bridge, vif.ofport)
        {
            let rates = [("min-rate", bits(kbps).min(ceiling.0)), ("max-rate", ceiling.0)];
            guarantees
                .entry(bridge)
                .or_default()
                .insert(ofport.get(), queue(&vif.id, GUARANTEE, ofport.get(), rates));
        }
    }
    for (id, bridge) in
        layout.bridges.iter().filter(|(_, bridge)| matches!(bridge.role, Role::Physical(_)))
    {
        let profile =
            guarantees.remove(&id).map(|queues| htb(&bridge.name, GUARANTEE, queues, ceiling));
        let ports =
            bridge_row(replica, layout, id).into_iter().flat_map(|row| replica.ports_of(row));
        let is_device = |port: &&PortRow| {
            replica.interfaces_of(port).all(|end| ["", "system"].contains(&end.kind.as_str()))
        };
        for uplink in ports
            .filter(is_device)
            .filter(|port| bridge.link.iter().all(|link| link.outer != port.name))
        {
            // An operator's own queues on an uplink serve more than Neutron's ports.
            if uplink.qos.and_then(|id| replica.qos(id)).is_none_or(is_ours) {
                assign(batch, replica, uplink, profile.clone());
            }
        }
    }
    collect_garbage(batch, replica);
}

/// Adds the edits that lift what the `qos` extension left in force.
pub(crate) fn clear(batch: &mut Batch, replica: &Replica) {
    for port in replica.ports() {
        assign(batch, replica, port, None);
        let policed =
            replica.interfaces_of(port).filter(|it| it.external_ids.get(POLICED).is_some());
        policed.for_each(|interface| police(batch, interface, None));
    }
    collect_garbage(batch, replica);
}

/// The switch polices what it receives, which is what the guest sends.
fn police(batch: &mut Batch, interface: &InterfaceRow, limit: Option<Limit>) {
    let wanted = limit.map_or([0, 0], |limit| [limit.rate, policer_burst(limit)]);
    let [rate, burst] = wanted.map(|value| i64::try_from(value).unwrap_or(i64::MAX));
    let is_marked = interface.external_ids.get(POLICED).is_some();
    let present = (interface.ingress_policing_rate, interface.ingress_policing_burst, is_marked);
    if present != (rate, burst, limit.is_some()) {
        batch
            .edit(interface.id)
            .set("ingress_policing_rate", rate)
            .set("ingress_policing_burst", burst)
            .remove_keys("external_ids", [POLICED])
            .external_ids(limit.map(|_| (POLICED, "true")));
    }
}

/// A policer queues nothing, so without room for a burst TCP falls far short of the rate.
fn policer_burst(limit: Limit) -> u64 {
    if limit.burst == 0 { limit.rate - limit.rate / 5 } else { limit.burst }
}

fn limit_profile(interface: &InterfaceRow, limit: Limit, ceiling: Ceiling) -> Profile {
    let name = &interface.name;
    if interface.kind.starts_with("dpdk") {
        let other_config =
            numbers([("cir", bits(limit.rate) / 8), ("cbs", bits(policer_burst(limit)) / 8)]);
        let columns = Columns { other_config, external_ids: [("id", name)].into_iter().collect() };
        return Profile { kind: DPDK_POLICER.into(), columns, queues: BTreeMap::new() };
    }
    // Queue 0 takes every packet that no flow sends elsewhere.
    let rates = [("max-rate", bits(ceiling.cap(limit).rate)), ("burst", bits(limit.burst))];
    htb(name, LIMIT, [(0, queue(name, LIMIT, 0, rates))].into(), ceiling)
}

fn htb(id: &str, purpose: &str, queues: BTreeMap<u32, Columns>, ceiling: Ceiling) -> Profile {
    let external_ids = [("id", id), ("_type", purpose)].into_iter().collect();
    let columns = Columns { other_config: numbers([("max-rate", ceiling.0)]), external_ids };
    Profile { kind: "linux-htb".into(), columns, queues }
}

fn queue(port: &str, purpose: &str, number: u32, rates: [(&str, u64); 2]) -> Columns {
    let external_ids = [("port", port), ("type", purpose), ("queue-num", &number.to_string())]
        .into_iter()
        .collect();
    Columns { other_config: numbers(rates), external_ids }
}

/// Points a port at new records. Those of ours that it had are then garbage.
///
/// Nova plugs every VIF with a record of its own, which stays until a limit needs its place.
fn assign(batch: &mut Batch, replica: &Replica, port: &PortRow, wanted: Option<Profile>) {
    let present = port.qos.and_then(|id| replica.qos(id)).filter(|row| is_ours(row));
    if present.map(|row| read(replica, row)) == wanted {
        return;
    }
    let id = wanted.map(|profile| {
        let mut insert = |columns: &Columns| batch.insert::<QueueRow>(columns.row());
        let queues: Vec<_> =
            profile.queues.iter().map(|(&number, columns)| (number, insert(columns))).collect();
        batch.insert::<QosRow>(
            profile.columns.row().with("type", &profile.kind).with("queues", Datum::map(queues)),
        )
    });
    batch.edit(port.id).set("qos", Datum::set(id));
}

/// Unlike other rows, these outlive the last reference to them.
fn collect_garbage(batch: &mut Batch, replica: &Replica) {
    let in_use: BTreeSet<_> = replica.ports().filter_map(|port| port.qos).gather();
    let (unused, kept): (Vec<_>, Vec<_>) =
        replica.qos_rows().partition(|row| is_ours(row) && !in_use.contains(&row.id));
    unused.iter().for_each(|row| delete(batch, row.id));
    let in_use: BTreeSet<_> = kept.iter().flat_map(|row| row.queues.values()).gather();
    for row in replica.queues().filter(|row| !in_use.contains(&row.id)) {
        if matches!(row.external_ids.get("type"), Some(LIMIT | GUARANTEE)) {
            delete(batch, row.id);
        }
    }
}

fn delete<T: Table>(batch: &mut Batch, row: RowId<T>) {
    batch.transaction().delete(T::NAME, [Condition::row(row)]);
}

fn is_ours(row: &QosRow) -> bool {
    matches!(row.external_ids.get("_type"), Some(LIMIT | GUARANTEE))
        || row.kind == DPDK_POLICER && row.external_ids.contains_key("id")
}

fn read(replica: &Replica, row: &QosRow) -> Profile {
    let columns = |other_config: &StringMap, external_ids: &StringMap| Columns {
        other_config: other_config.clone(),
        external_ids: external_ids.clone(),
    };
    let queues = row.queues.iter().filter_map(|(&number, &id)| {
        replica.queue(id).map(|queue| (number, columns(&queue.other_config, &queue.external_ids)))
    });
    Profile {
        kind: row.kind.clone(),
        columns: columns(&row.other_config, &row.external_ids),
        queues: queues.gather(),
    }
}

impl Columns {
    fn row(&self) -> Row {
        let (other_config, external_ids) =
            (Datum::map(self.other_config.iter()), Datum::map(self.external_ids.iter()));
        Row::new().with("other_config", other_config).with("external_ids", external_ids)
    }
}

fn numbers<const N: usize>(pairs: [(&str, u64); N]) -> StringMap {
    pairs.into_iter().map(|(key, value)| (key, value.to_string())).collect()
}

fn bits(kilobits: u64) -> u64 {
    kilobits.saturating_mul(1000)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_release_that_would_cut_a_rate_short_has_it_capped() {
        let cap = |release| Ceiling::of(release).cap(Limit { rate: 100_000_000, burst: 0 }).rate;
        assert_eq!([None, Some((3, 1))].map(cap), [34_359_738; 2]);
        assert_eq!([Some((3, 2)), Some((4, 0))].map(cap), [100_000_000; 2]);
    }
}
