//! Changes to bridges and ports, gathered into one transaction.

use std::collections::BTreeSet;
use std::time::Duration;

use net_support::{Gather, MacAddr};
use uuid::Uuid;

use super::{
    Atom, BridgeRow, Condition, ControllerRow, Datum, Error, FailMode, FlowTableRow, InterfaceRow,
    Mutation, PortRow, PortSpec, Replica, Results, RootRow, Row, RowId, Step, StringMap, Table,
    Transaction, Vlan,
};
use crate::flow::TableId;

/// Changes to any number of bridges and ports, which are committed together or not at all.
///
/// Rows are addressed by id, never by name, so a change planned for one port cannot land on
/// another that has since taken its name. A change to a row that has vanished does nothing and
/// fails nothing; [`Committed::vanished`] reports it. Adding a name that exists does fail the batch.
#[derive(Debug, Clone, Default)]
pub struct Batch {
    pub(super) transaction: Transaction,
    /// Operations that should each match one row. `None` stands for the root row.
    targets: Vec<(Step, Option<Uuid>)>,
    next_cfg: Option<Step>,
}

impl Batch {
    /// A batch with no changes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether there is nothing to commit.
    pub fn is_empty(&self) -> bool {
        self.transaction.is_empty()
    }

    /// Adds a bridge, with its local port. The id may be used at once in this batch.
    pub fn create_bridge(&mut self, name: &str) -> RowId<BridgeRow> {
        let port = self.insert_port(&PortSpec::internal(name));
        let bridge = self.insert(Row::new().with("name", name).with("ports", port));
        self.mutate_root(Mutation::insert("bridges", bridge));
        bridge
    }

    /// Deletes a bridge and its ports, if it is still there.
    pub fn delete_bridge(&mut self, bridge: RowId<BridgeRow>) {
        self.mutate_root(Mutation::delete("bridges", bridge));
    }

    /// Adds a port to a bridge. The id may be used at once in this batch.
    pub fn add_port(&mut self, bridge: RowId<BridgeRow>, spec: PortSpec) -> RowId<PortRow> {
        let port = self.insert_port(&spec);
        self.edit(bridge).mutate([Mutation::insert("ports", port)]);
        port
    }

    /// Adds whatever changes, if any, make the port of `replica` with this name fit `spec`.
    ///
    /// A port on the right bridge is edited in place, and so keeps its OpenFlow port. Its type and
    /// options become exactly the spec's; other keys and columns that the spec does not mention
    /// stay. A bond, or a port on another bridge, is replaced.
    pub fn ensure_port(
        &mut self,
        replica: &Replica,
        bridge: RowId<BridgeRow>,
        spec: PortSpec,
    ) -> RowId<PortRow> {
        let Some(port) = replica.port_named(&spec.name) else { return self.add_port(bridge, spec) };
        let in_place = replica.bridge_of(port.id).is_some_and(|owner| owner.id == bridge);
        let mut interfaces = replica.interfaces_of(port);
        match (interfaces.next(), interfaces.next()) {
            (Some(interface), None) if in_place && interface.name == spec.name => {
                self.amend_port(port, interface, &spec);
                port.id
            }
            _ => {
                self.delete_port(port.id);
                self.add_port(bridge, spec)
            }
        }
    }

    /// Adds whatever change, if any, makes `target` the only controller of a bridge.
    ///
    /// With a probe interval below a second, a first controller would give a standalone bridge the
    /// hidden fail-open flow, even if this batch also makes it secure. So a controller that is new
    /// to an existing bridge gets a longer one. Call this again, once the batch is
    /// [applied](super::Client::wait_applied), for the interval that was asked for.
    pub fn ensure_controller(
        &mut self,
        replica: &Replica,
        bridge: RowId<BridgeRow>,
        target: &str,
        inactivity_probe: Duration,
    ) {
        const INTERIM_PROBE: Duration = Duration::from_secs(5);

        let row = replica.bridge(bridge);
        let found: Vec<_> = row.into_iter().flat_map(|row| replica.controllers_of(row)).collect();
        let is_new = row.is_some() && found.iter().all(|found| found.target != target);
        let probe = if is_new && inactivity_probe.as_secs() == 0 {
            INTERIM_PROBE
        } else {
            inactivity_probe
        };
        // The switch counts whole seconds.
        let seconds = |row: &ControllerRow| row.inactivity_probe.map(|ms| ms / 1000);
        let wanted = (target, i64::try_from(probe.as_secs()).ok());
        if found.iter().map(|found| (found.target.as_str(), seconds(found))).ne([wanted]) {
            self.edit(bridge).controller(target, probe);
        }
    }

    /// Deletes a port and its interfaces, if it is still there.
    pub fn delete_port(&mut self, port: RowId<PortRow>) {
        let holder = [Condition::includes("ports", port)];
        self.transaction.mutate(BridgeRow::NAME, holder, [Mutation::delete("ports", port)]);
    }

    /// Changes columns of a row.
    pub fn edit<T: Table>(&mut self, row: RowId<T>) -> Edit<'_, T> {
        Edit { batch: self, row }
    }

    /// Adds a row to any table. Except in QoS and Queue, it lasts only while a row refers to it.
    pub fn insert<T: Table>(&mut self, row: Row) -> RowId<T> {
        self.transaction.insert(T::NAME, row).into()
    }

    /// The transaction so far, for adding operations that have no method here.
    pub fn transaction(&mut self) -> &mut Transaction {
        &mut self.transaction
    }

    /// Asks `ovs-vswitchd` to say when it has applied this batch: the commit yields a [`Ticket`].
    pub fn bump_next_cfg(&mut self) {
        if self.next_cfg.is_none() {
            self.mutate_root(Mutation::add("next_cfg", 1));
            self.next_cfg = Some(self.transaction.select(RootRow::NAME, [], &["next_cfg"]));
        }
    }

    fn mutate_root(&mut self, mutation: Mutation) {
        let step = self.transaction.mutate(RootRow::NAME, [], [mutation]);
        self.targets.push((step, None));
    }

    fn insert_port(&mut self, spec: &PortSpec) -> RowId<PortRow> {
        let interface: RowId<InterfaceRow> = self.insert(
            Row::new()
                .with("name", &spec.name)
                .with("type", &spec.kind)
                .with("options", Datum::map(spec.options.iter()))
                .with("external_ids", Datum::map(spec.external_ids.iter()))
                .with("mac", Datum::set(spec.mac.map(|mac| mac.to_string())))
                .with("mtu_request", Datum::set(spec.mtu_request)),
        );
        self.insert(
            spec.vlan
                .as_ref()
                .map_or_else(Row::new, Vlan::to_row)
                .with("name", &spec.name)
                .with("interfaces", interface)
                .with("other_config", Datum::map(spec.other_config.iter())),
        )
    }

    fn amend_port(&mut self, port: &PortRow, interface: &InterfaceRow, spec: &PortSpec) {
        if !same_type(&interface.kind, &spec.kind) {
            self.edit(interface.id).kind(&spec.kind);
        }
        if interface.options != spec.options {
            self.edit(interface.id).options(spec.options.iter());
        }
        if let Some(mac) = spec.mac
            && interface.mac.as_ref().and_then(|text| text.parse().ok()) != Some(mac)
        {
            self.edit(interface.id).mac(mac);
        }
        if let Some(mtu) = spec.mtu_request
            && interface.mtu_request != Some(mtu.into())
        {
            self.edit(interface.id).mtu_request(mtu);
        }
        if let Some(vlan) = &spec.vlan
            && *vlan != port.vlan()
        {
            self.edit(port.id).vlan(vlan.clone());
        }
        self.edit(interface.id).external_ids(lacking(&interface.external_ids, &spec.external_ids));
        self.edit(port.id).other_config(lacking(&port.other_config, &spec.other_config));
    }

    pub(super) fn outcome(&self, results: &Results) -> Result<Committed, Error> {
        let missed = self.targets.iter().filter(|(step, _)| results.count(*step) == 0);
        let vanished = missed.map(|(_, row)| row.ok_or(Error::Uninitialized));
        let vanished = vanished.collect::<Result<_, _>>()?;
        let ticket = self.next_cfg.map(|step| {
            match results.rows(step).first().and_then(|row| row.get("next_cfg")?.scalar()) {
                Some(&Atom::Integer(number)) => Ok(Ticket(number)),
                _ => Err(Error::protocol("next_cfg is missing")),
            }
        });
        Ok(Committed { ticket: ticket.transpose()?, vanished })
    }
}

/// Compares interface or datapath types, of which the empty one means `system`.
pub(crate) fn same_type(a: &str, b: &str) -> bool {
    a == b || matches!((a, b), ("", "system") | ("system", ""))
}

fn lacking<'a>(
    actual: &'a StringMap,
    wanted: &'a StringMap,
) -> impl Iterator<Item = (&'a str, &'a str)> {
    wanted.iter().filter(|&(key, value)| actual.get(key) != Some(value))
}

/// The outcome of a [`Batch`].
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Committed {
    /// Present if the batch had [`bump_next_cfg`](Batch::bump_next_cfg).
    pub ticket: Option<Ticket>,
    /// Rows that were to be edited, or given a port, but were gone.
    pub vanished: BTreeSet<Uuid>,
}

/// Stands for a commit in [`Client::wait_applied`](super::Client::wait_applied).
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(i64);

impl Ticket {
    /// Whether `replica` shows that `ovs-vswitchd` has applied the commit.
    pub fn is_applied(self, replica: &Replica) -> bool {
        replica.root().is_some_and(|root| root.cur_cfg >= self.0)
    }
}

/// Changes to one row. Each method adds its change to the [`Batch`] at once.
#[derive(Debug)]
pub struct Edit<'a, T> {
    batch: &'a mut Batch,
    row: RowId<T>,
}

impl<T: Table> Edit<'_, T> {
    /// Overwrites any column.
    pub fn set(self, column: &'static str, value: impl Into<Datum>) -> Self {
        self.update(Row::new().with(column, value))
    }

    /// Sets keys of a map column, and leaves its other keys alone.
    pub fn set_keys(
        self,
        column: &'static str,
        pairs: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
    ) -> Self {
        let pairs: StringMap = pairs.into_iter().collect();
        if pairs.is_empty() {
            return self;
        }
        self.mutate([
            Mutation::delete(column, Datum::set(pairs.iter().map(|(key, _)| key))),
            Mutation::insert(column, Datum::map(pairs.iter())),
        ])
    }

    /// Removes keys from a map column, and leaves its other keys alone.
    pub fn remove_keys(
        self,
        column: &'static str,
        keys: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Self {
        self.mutate_members(Mutation::delete, column, keys)
    }

    /// Sets keys of `other_config`.
    pub fn other_config(
        self,
        pairs: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
    ) -> Self {
        self.set_keys("other_config", pairs)
    }

    /// Removes keys from `other_config`.
    pub fn remove_other_config(self, keys: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.remove_keys("other_config", keys)
    }

    /// Sets keys of `external_ids`.
    pub fn external_ids(
        self,
        pairs: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
    ) -> Self {
        self.set_keys("external_ids", pairs)
    }

    fn mutate_members(
        self,
        mutation: fn(&'static str, Datum) -> Mutation,
        column: &'static str,
        members: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Self {
        let members: BTreeSet<String> = members.into_iter().map(|m| m.as_ref().into()).gather();
        if members.is_empty() { self } else { self.mutate([mutation(column, Datum::set(members))]) }
    }

    fn update(self, row: Row) -> Self {
        let step = self.batch.transaction.update(T::NAME, [Condition::row(self.row)], row);
        self.expect_match(step)
    }

    fn mutate(self, mutations: impl Into<Vec<Mutation>>) -> Self {
        let step = self.batch.transaction.mutate(T::NAME, [Condition::row(self.row)], mutations);
        self.expect_match(step)
    }

    fn expect_match(self, step: Step) -> Self {
        self.batch.targets.push((step, Some(self.row.uuid())));
        self
    }
}

impl Edit<'_, BridgeRow> {
    /// Sets the fail mode.
    ///
    /// On a bridge with no controller, a change of mode **deletes every flow**, some time after
    /// the commit. Add flows only once the batch is [applied](super::Client::wait_applied).
    pub fn fail_mode(self, mode: FailMode) -> Self {
        self.set("fail_mode", mode.to_string())
    }

    /// Sets the datapath type. A change makes the switch build the bridge again, with no flows.
    pub fn datapath_type(self, kind: &str) -> Self {
        self.set("datapath_type", kind)
    }

    /// Adds to the OpenFlow versions listed, such as `OpenFlow14`.
    pub fn add_protocols(self, protocols: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.mutate_members(Mutation::insert, "protocols", protocols)
    }

    /// Turns IGMP and MLD snooping on or off.
    pub fn mcast_snooping(self, enable: bool) -> Self {
        self.set("mcast_snooping_enable", enable)
    }

    /// Gives a flow table a new `Flow_Table` row, in place of any that it has.
    pub fn flow_table(self, table: TableId, row: Row) -> Self {
        let (number, row) = (u16::from(table.0), self.batch.insert::<FlowTableRow>(row));
        self.mutate([
            Mutation::delete("flow_tables", number),
            Mutation::insert("flow_tables", Datum::map([(number, row)])),
        ])
    }

    /// Makes `target` the only controller, to be probed after this much silence.
    ///
    /// A bridge's first controller **deletes every flow**, some time after the commit. Add flows
    /// only once the batch is [applied](super::Client::wait_applied). Replacing one keeps them.
    /// For an interval below a second, use [`Batch::ensure_controller`].
    pub fn controller(self, target: &str, inactivity_probe: Duration) -> Self {
        let probe = i64::try_from(inactivity_probe.as_millis()).unwrap_or(i64::MAX);
        let row = Row::new().with("target", target).with("inactivity_probe", probe);
        let controller = self.batch.insert::<ControllerRow>(row);
        self.set("controller", controller)
    }

    /// Removes every controller. If there was one, the switch **deletes every flow** and meter.
    pub fn remove_controllers(self) -> Self {
        self.set("controller", Datum::set(None::<Uuid>))
    }
}

impl Edit<'_, PortRow> {
    /// Sets the tag, the VLAN mode and the trunks.
    pub fn vlan(self, vlan: Vlan) -> Self {
        self.update(vlan.to_row())
    }
}

impl Edit<'_, InterfaceRow> {
    /// Sets the type.
    pub fn kind(self, kind: &str) -> Self {
        self.set("type", kind)
    }

    /// Replaces all the options.
    pub fn options(
        self,
        pairs: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
    ) -> Self {
        self.set("options", Datum::map(pairs.into_iter().collect::<StringMap>().iter()))
    }

    /// Asks for an Ethernet address.
    pub fn mac(self, mac: MacAddr) -> Self {
        self.set("mac", mac.to_string())
    }

    /// Asks for an MTU.
    pub fn mtu_request(self, mtu: u32) -> Self {
        self.set("mtu_request", mtu)
    }
}
