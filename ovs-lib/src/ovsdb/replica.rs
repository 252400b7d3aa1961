//! A local copy of the switch's configuration.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Bound;

use derive_where::derive_where;
use rpds::{RedBlackTreeMapSync, RedBlackTreeSetSync};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use uuid::Uuid;

use super::column::members;
use super::rows::Replicated;
use super::session::{Mirror, Schema, Status};
use super::value::parse_part;
use super::{
    BridgeRow, ControllerRow, Error, FlowTableRow, InterfaceRow, MirrorRow, PortRow, QosRow,
    QueueRow, RootRow, Row, RowId, Table,
};
use crate::flow::{OfPort, TableId};

const PORTS: &str = "ports";
const INTERFACES: &str = "interfaces";

/// The switch's configuration at one moment, between two transactions.
///
/// It never changes under its holder, and may be kept across an `await`. Copies share their rows,
/// so a clone costs the same whatever the switch's size, and an update costs only the rows that
/// it changes.
#[derive(Clone, Default)]
pub struct Replica {
    status: Status,
    root: Rows<RootRow>,
    bridges: Rows<BridgeRow>,
    ports: Rows<PortRow>,
    interfaces: Rows<InterfaceRow>,
    controllers: Rows<ControllerRow>,
    flow_tables: Rows<FlowTableRow>,
    mirrors: Rows<MirrorRow>,
    qos: Rows<QosRow>,
    queues: Rows<QueueRow>,
    bridge_ports: Links,
    port_interfaces: Links,
}

impl Replica {
    /// Whether the monitor was up. If not, the rows are the last ones known.
    pub fn is_connected(&self) -> bool {
        self.status.is_connected
    }

    /// How many full snapshots the client has loaded: one for each connection, and 0 before the
    /// first. Between two generations, anything may have happened to the switch.
    pub fn generation(&self) -> u64 {
        self.status.generation
    }

    /// Whether one is a copy of the other, and no bridge, port, interface or mirror has been
    /// updated in either since. It takes constant time, and is false for replicas loaded apart.
    pub fn shares_ports_with(&self, other: &Self) -> bool {
        self.bridges.by_id.ptr_eq(&other.bridges.by_id)
            && self.ports.by_id.ptr_eq(&other.ports.by_id)
            && self.interfaces.by_id.ptr_eq(&other.interfaces.by_id)
            && self.mirrors.by_id.ptr_eq(&other.mirrors.by_id)
            && self.bridge_ports.down.ptr_eq(&other.bridge_ports.down)
            && self.port_interfaces.down.ptr_eq(&other.port_interfaces.down)
    }

    /// The root row, unless the database is uninitialized or has not been read yet.
    pub fn root(&self) -> Option<&RootRow> {
        self.root.by_id.values().next()
    }

    /// Every bridge.
    pub fn bridges(&self) -> impl Iterator<Item = &BridgeRow> {
        self.bridges.by_id.values()
    }

    /// The bridge with this id.
    pub fn bridge(&self, id: RowId<BridgeRow>) -> Option<&BridgeRow> {
        self.bridges.get(id)
    }

    /// The bridge with this name.
    pub fn bridge_named(&self, name: &str) -> Option<&BridgeRow> {
        self.bridges.named(name)
    }

    /// The bridge that a port is on.
    pub fn bridge_of(&self, port: RowId<PortRow>) -> Option<&BridgeRow> {
        self.bridges.get(self.bridge_ports.parent(port.uuid())?)
    }

    /// Every port, on any bridge.
    pub fn ports(&self) -> impl Iterator<Item = &PortRow> {
        self.ports.by_id.values()
    }

    /// The ports of a bridge, including the one that bears the bridge's own name.
    pub fn ports_of<'a>(
        &'a self,
        bridge: &BridgeRow,
    ) -> impl Iterator<Item = &'a PortRow> + use<'a> {
        self.bridge_ports.children(bridge.id.uuid()).filter_map(|id| self.ports.get(id))
    }

    /// Those ports of a bridge whose names begin with `prefix`. It takes no time for the others.
    pub fn ports_with_prefix<'a>(
        &'a self,
        bridge: &BridgeRow,
        prefix: &'a str,
    ) -> impl Iterator<Item = &'a PortRow> + use<'a> {
        let bridge = Some(bridge.id.uuid());
        let names = self.ports.by_name.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        names
            .take_while(move |(name, _)| name.starts_with(prefix))
            .filter(move |&(_, &port)| self.bridge_ports.parent(port) == bridge)
            .filter_map(|(_, &port)| self.ports.get(port))
    }

    /// The port with this id.
    pub fn port(&self, id: RowId<PortRow>) -> Option<&PortRow> {
        self.ports.get(id)
    }

    /// The port with this name, on any bridge.
    pub fn port_named(&self, name: &str) -> Option<&PortRow> {
        self.ports.named(name)
    }

    /// The port that an interface belongs to.
    pub fn port_of(&self, interface: RowId<InterfaceRow>) -> Option<&PortRow> {
        self.ports.get(self.port_interfaces.parent(interface.uuid())?)
    }

    /// Every interface.
    pub fn interfaces(&self) -> impl Iterator<Item = &InterfaceRow> {
        self.interfaces.by_id.values()
    }

    /// The interfaces of a port. Only a bond has more than one.
    pub fn interfaces_of<'a>(
        &'a self,
        port: &PortRow,
    ) -> impl Iterator<Item = &'a InterfaceRow> + use<'a> {
        self.port_interfaces.children(port.id.uuid()).filter_map(|id| self.interfaces.get(id))
    }

    /// The interface with this id.
    pub fn interface(&self, id: RowId<InterfaceRow>) -> Option<&InterfaceRow> {
        self.interfaces.get(id)
    }

    /// The interface with this name, on any bridge.
    pub fn interface_named(&self, name: &str) -> Option<&InterfaceRow> {
        self.interfaces.named(name)
    }

    /// Gives an interface the OpenFlow port that the switch is known to have chosen, in this copy
    /// alone. See [`AnnouncedPorts`](crate::openflow::AnnouncedPorts).
    pub fn assume_ofport(&mut self, interface: RowId<InterfaceRow>, ofport: OfPort) {
        if let Some(row) = self.interfaces.by_id.get_mut(&interface.uuid()) {
            row.ofport = Some(ofport);
        }
    }

    /// The controllers of a bridge.
    pub fn controllers_of<'a>(
        &'a self,
        bridge: &'a BridgeRow,
    ) -> impl Iterator<Item = &'a ControllerRow> {
        bridge.controller.iter().filter_map(|&id| self.controllers.get(id))
    }

    /// The settings of one of a bridge's flow tables, if it has any.
    pub fn flow_table(&self, bridge: &BridgeRow, table: TableId) -> Option<&FlowTableRow> {
        self.flow_tables.get(*bridge.flow_tables.get(&table.0.into())?)
    }

    /// Every mirror, on any bridge.
    pub fn mirrors(&self) -> impl Iterator<Item = &MirrorRow> {
        self.mirrors.by_id.values()
    }

    /// Every QoS row, used or not.
    pub fn qos_rows(&self) -> impl Iterator<Item = &QosRow> {
        self.qos.by_id.values()
    }

    /// The QoS row with this id.
    pub fn qos(&self, id: RowId<QosRow>) -> Option<&QosRow> {
        self.qos.get(id)
    }

    /// Every queue, used or not.
    pub fn queues(&self) -> impl Iterator<Item = &QueueRow> {
        self.queues.by_id.values()
    }

    /// The queue with this id.
    pub fn queue(&self, id: RowId<QueueRow>) -> Option<&QueueRow> {
        self.queues.get(id)
    }

    /// Applies a `<table-updates2>` object, as ovsdb-server(7) defines it: all of it, or on an
    /// error none. A [`Client`](super::Client) does this itself; call it to make a replica
    /// without a server.
    ///
    /// ```
    /// let mut replica = ovs_lib::ovsdb::Replica::default();
    /// replica.apply(r#"{"Port": {"5c1e8a52-7f0b-4d7e-9a55-0c6f3f1f2a10":
    ///     {"insert": {"name": "tap0", "tag": 7}}}}"#)?;
    /// assert_eq!(replica.port_named("tap0").and_then(|port| port.tag), Some(7));
    /// # Ok::<(), ovs_lib::ovsdb::Error>(())
    /// ```
    pub fn apply(&mut self, updates: &str) -> Result<(), Error> {
        // Rows are parsed one at a time: a whole snapshot as a JSON tree is many times its size.
        let tables: BTreeMap<String, BTreeMap<Uuid, &RawValue>> =
            serde_json::from_str(updates).map_err(Error::protocol)?;
        let mut next = self.clone();
        for (table, rows) in tables {
            for (id, update) in rows {
                parse_part(update)
                    .and_then(|update| next.apply_row(&table, id, update))
                    .map_err(|cause| Error::Protocol(format!("{table} row {id}: {cause}")))?;
            }
        }
        *self = next;
        Ok(())
    }

    fn apply_row(&mut self, table: &str, id: Uuid, mut update: RowUpdate) -> Result<(), String> {
        match table {
            RootRow::NAME => self.root.apply(id, update, |_| None),
            BridgeRow::NAME => {
                self.bridge_ports.apply(id, &mut update, PORTS)?;
                self.bridges.apply(id, update, |row| Some(&row.name))
            }
            PortRow::NAME => {
                self.port_interfaces.apply(id, &mut update, INTERFACES)?;
                self.ports.apply(id, update, |row| Some(&row.name))
            }
            InterfaceRow::NAME => self.interfaces.apply(id, update, |row| Some(&row.name)),
            ControllerRow::NAME => self.controllers.apply(id, update, |_| None),
            FlowTableRow::NAME => self.flow_tables.apply(id, update, |_| None),
            MirrorRow::NAME => self.mirrors.apply(id, update, |_| None),
            QosRow::NAME => self.qos.apply(id, update, |_| None),
            QueueRow::NAME => self.queues.apply(id, update, |_| None),
            _ => Ok(()),
        }
    }

    /// The tables to monitor, each with its columns.
    fn schema() -> [(&'static str, Vec<&'static str>); 9] {
        fn table<T: Replicated>(links: &[&'static str]) -> (&'static str, Vec<&'static str>) {
            (T::NAME, [T::COLUMNS, links].concat())
        }
        [
            table::<RootRow>(&[]),
            table::<BridgeRow>(&[PORTS]),
            table::<PortRow>(&[INTERFACES]),
            table::<InterfaceRow>(&[]),
            table::<ControllerRow>(&[]),
            table::<FlowTableRow>(&[]),
            table::<MirrorRow>(&[]),
            table::<QosRow>(&[]),
            table::<QueueRow>(&[]),
        ]
    }
}

impl Mirror for Replica {
    const METHODS: (&'static str, &'static str) = ("monitor_cond", "update2");

    /// Asks for those of our columns that the server has: an older switch lacks some, and must
    /// still be readable, if only to learn its version.
    fn request(&self, schema: &Schema) -> Result<Value, Error> {
        let mut tables = BTreeMap::new();
        for (name, mut columns) in Self::schema() {
            if let Some(table) = schema.tables.get(name) {
                columns.retain(|&column| table.columns.contains_key(column));
                tables.insert(name, json!([{ "columns": columns }]));
            }
        }
        Ok(json!(tables))
    }

    fn emptied(&self) -> Self {
        Self { status: self.status, ..Self::default() }
    }

    fn apply(&mut self, updates: &str) -> Result<(), Error> {
        Self::apply(self, updates)
    }

    fn status(&mut self) -> &mut Status {
        &mut self.status
    }
}

impl fmt::Debug for Replica {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replica")
            .field("status", &self.status)
            .field("bridges", &self.bridges.by_id.size())
            .field("ports", &self.ports.by_id.size())
            .finish_non_exhaustive()
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum RowUpdate {
    #[serde(alias = "initial")]
    Insert(Row),
    Modify(Row),
    Delete(()),
}

/// The rows of one table.
#[derive_where(Clone, Default)]
struct Rows<T> {
    by_id: RedBlackTreeMapSync<Uuid, T>,
    by_name: RedBlackTreeMapSync<String, Uuid>,
}

impl<T: Replicated> Rows<T> {
    fn get(&self, id: impl Into<Uuid>) -> Option<&T> {
        self.by_id.get(&id.into())
    }

    fn named(&self, name: &str) -> Option<&T> {
        self.by_id.get(self.by_name.get(name)?)
    }

    /// The schema makes names unique and immutable.
    fn apply(
        &mut self,
        id: Uuid,
        update: RowUpdate,
        name_of: fn(&T) -> Option<&String>,
    ) -> Result<(), String> {
        let change = |row: &mut T, columns: Row| {
            columns.0.into_iter().try_for_each(|(column, difference)| {
                row.apply(&column, difference).ok_or_else(|| wrong_type(&column))
            })
        };
        match update {
            RowUpdate::Insert(_) if self.by_id.contains_key(&id) => {
                return Err("inserted twice".into());
            }
            RowUpdate::Insert(columns) => {
                let mut row = T::blank(id);
                change(&mut row, columns)?;
                if let Some(name) = name_of(&row) {
                    self.by_name.insert_mut(name.clone(), id);
                }
                self.by_id.insert_mut(id, row);
            }
            RowUpdate::Modify(columns) => {
                change(self.by_id.get_mut(&id).ok_or("modified, but unknown")?, columns)?;
            }
            RowUpdate::Delete(()) => {
                // Earlier in this update, the name may have passed to a new row.
                if let Some(name) = name_of(self.by_id.get(&id).ok_or("deleted, but unknown")?)
                    && self.by_name.get(name) == Some(&id)
                {
                    self.by_name.remove_mut(name);
                }
                self.by_id.remove_mut(&id);
            }
        }
        Ok(())
    }
}

fn wrong_type(column: &str) -> String {
    format!("column {column} has the wrong type")
}

/// A column of references, kept as pairs so that it can be followed either way, and so that one
/// new port does not copy its bridge's whole list.
#[derive(Clone, Default)]
struct Links {
    down: RedBlackTreeSetSync<(Uuid, Uuid)>,
    up: RedBlackTreeSetSync<(Uuid, Uuid)>,
}

impl Links {
    fn follow(pairs: &RedBlackTreeSetSync<(Uuid, Uuid)>, from: Uuid) -> impl Iterator<Item = Uuid> {
        pairs.range((from, Uuid::nil())..=(from, Uuid::max())).map(|&(_, to)| to)
    }

    fn children(&self, parent: Uuid) -> impl Iterator<Item = Uuid> {
        Self::follow(&self.down, parent)
    }

    fn parent(&self, child: Uuid) -> Option<Uuid> {
        Self::follow(&self.up, child).next()
    }

    /// Takes `column` out of an update of the parent, and applies it.
    fn apply(&mut self, parent: Uuid, update: &mut RowUpdate, column: &str) -> Result<(), String> {
        let toggled: Vec<Uuid> = match update {
            RowUpdate::Insert(row) | RowUpdate::Modify(row) => match row.0.remove(column) {
                Some(difference) => members(difference).ok_or_else(|| wrong_type(column))?,
                None => return Ok(()),
            },
            RowUpdate::Delete(()) => self.children(parent).collect(),
        };
        for child in toggled {
            if self.down.remove_mut(&(parent, child)) {
                self.up.remove_mut(&(child, parent));
            } else {
                self.down.insert_mut((parent, child));
                self.up.insert_mut((child, parent));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn id(number: u128) -> String {
        Uuid::from_u128(number).to_string()
    }

    fn set(numbers: impl IntoIterator<Item = u128>) -> Value {
        json!(["set", numbers.into_iter().map(|n| json!(["uuid", id(n)])).collect::<Vec<_>>()])
    }

    fn with_ports(count: u128) -> Replica {
        let ports: BTreeMap<_, _> =
            (1..=count).map(|n| (id(n), json!({"initial": {"name": format!("p{n}")}}))).collect();
        let bridge = json!({id(0): {"initial": {"name": "br", "ports": set(1..=count)}}});
        let mut replica = Replica::default();
        replica.apply(&json!({"Bridge": bridge, "Port": ports}).to_string()).unwrap();
        replica
    }

    #[test]
    fn an_update_copies_only_the_rows_that_it_changes() {
        let old = with_ports(2000);
        let mut new = old.clone();
        new.apply(&json!({"Port": {id(7): {"modify": {"tag": 5}}}}).to_string()).unwrap();

        let copied = old.ports().zip(new.ports()).filter(|(old, new)| !std::ptr::eq(*old, *new));
        let tags: Vec<_> = copied.map(|(old, new)| (old.tag, new.tag)).collect();
        assert_eq!(tags, [(None, Some(5))]);
    }

    #[test]
    fn a_name_can_pass_to_a_new_row_in_either_order() {
        for (old, new) in [(1, 9), (9, 2)] {
            let mut replica = with_ports(0);
            let insert = json!({"insert": {"name": "p"}});
            let ports = |changed| json!({id(0): {"modify": {"ports": changed}}});
            let first = json!({"Bridge": ports(set([old])), "Port": {id(old): insert}});
            let second = json!({
                "Bridge": ports(set([old, new])),
                "Port": {id(old): {"delete": null}, id(new): insert},
            });
            replica.apply(&first.to_string()).unwrap();
            replica.apply(&second.to_string()).unwrap();

            let port = replica.port_named("p").unwrap();
            assert_eq!(port.id.uuid().as_u128(), new);
            assert_eq!(replica.bridge_of(port.id).unwrap().name, "br");
            assert_eq!(replica.bridge_of(Uuid::from_u128(old).into()), None);
        }
    }

    #[test]
    fn a_bad_update_names_its_fault_and_changes_nothing() {
        for (row, update, fault) in [
            (2, json!({"modify": {"tag": "five"}}), "column tag has the wrong type"),
            (2, json!({"modify": {"tag": ["set", [1, 2]]}}), "column tag has the wrong type"),
            (2, json!({"modify": {"interfaces": 1}}), "column interfaces has the wrong type"),
            (2, json!({"insert": {}}), "inserted twice"),
            (2, json!({"upsert": {}}), "unknown variant"),
            (2, json!({"modify": {"name": "x".repeat(4 << 20)}}), "longer than 4194304 bytes"),
            (3, json!({"modify": {}}), "modified, but unknown"),
            (3, json!({"delete": null}), "deleted, but unknown"),
        ] {
            let mut replica = with_ports(2);
            let updates = json!({"Port": {id(1): {"modify": {"tag": 5}}, id(row): update}});
            let error = replica.apply(&updates.to_string()).unwrap_err().to_string();
            assert!(error.contains(fault), "{error}");
            assert_eq!(replica.port_named("p1").unwrap().tag, None);
        }
    }
}
