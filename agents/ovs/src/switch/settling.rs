//! Making sure that `ovs-vswitchd` has applied what its database says.
//!
//! Raising `next_cfg` always shows that, but makes the switch go over every port, which takes a
//! second on a large host. So it is done only with an edit, or when there is cause for doubt.

use std::collections::BTreeSet;

use futures_util::future::{OptionFuture, join_all};
use net_support::Gather;
use ovs_lib::control::Control;
use ovs_lib::openflow::{Connection, PortDescription};
use ovs_lib::ovsdb::{Batch, BridgeRow, Client, Error, Replica};

use super::Switch;
use crate::config::BridgeId;
use crate::database::bridge_row;

/// Waits until the switch runs, and has said in its database what it supports.
pub(super) async fn wait_for_switch(database: &Client, control: &Control) -> Result<(), Error> {
    let replica = database.connected().await?;
    let has_run =
        is_applied(&replica) && replica.root().is_some_and(|it| !it.iface_types.is_empty());
    if !(has_run && control.call("version", &[]).await.is_ok()) {
        database.apply(Batch::new()).await?;
    }
    Ok(())
}

impl Switch {
    /// Waits until the database's tags and port numbers can be trusted.
    pub(super) async fn settle(&mut self) -> Result<(), Error> {
        if !self.is_unsettled {
            let doubted = self.layout.bridges.ids().filter(|&id| self.is_reconnected[id]);
            let answers = join_all(doubted.map(|id| self.agrees_with_database(id))).await;
            self.is_unsettled = answers.contains(&false);
        }
        self.is_reconnected = self.layout.bridges.map(|_| false);
        if self.is_unsettled { self.commit(Batch::new()).await } else { Ok(()) }
    }

    async fn agrees_with_database(&self, id: BridgeId) -> bool {
        let Ok(bridge) = self.reconcilers[id].connection() else { return false };
        let pending = self.database.replica().root().map_or(i64::MAX, |root| root.next_cfg);
        let applied = self.database.wait_for(self.database.timeout(), |replica| {
            let is_applied = replica.root().is_some_and(|root| root.cur_cfg >= pending);
            (is_applied || !replica.is_connected()).then_some(())
        });
        let Ok(Some(())) = self.while_connected(applied, Some(bridge)).await else { return false };
        let Ok(ports) = bridge.dump_ports().await else { return false };
        let replica = self.database.replica();
        let row = bridge_row(&replica, &self.layout, id);
        replica.is_connected() && row.is_some_and(|row| has_ports(&replica, row, &ports))
    }

    /// Commits edits, and waits until the switch has applied them, or has gone.
    pub(super) async fn commit(&mut self, batch: Batch) -> Result<(), Error> {
        let bridge = self.reconcilers[BridgeId::INTEGRATION].connection().ok().cloned();
        self.apply_while(batch, bridge).await
    }

    /// Gives up as soon as the database, or `bridge`, is lost.
    pub(super) async fn apply_while(
        &mut self,
        batch: Batch,
        bridge: Option<Connection>,
    ) -> Result<(), Error> {
        if !self.database.replica().is_connected() {
            return Err(Error::Disconnected);
        }
        self.is_unsettled = true;
        self.while_connected(self.database.apply(batch), bridge.as_ref()).await??;
        self.is_unsettled = false;
        Ok(())
    }

    async fn while_connected<T>(
        &self,
        work: impl Future<Output = T>,
        bridge: Option<&Connection>,
    ) -> Result<T, Error> {
        let mut replicas = self.database.subscribe();
        tokio::select! {
            biased;
            outcome = work => Ok(outcome),
            _ = replicas.wait_for(|replica| !replica.is_connected()) => Err(Error::Disconnected),
            Some(_) = OptionFuture::from(bridge.map(Connection::closed)) => Err(Error::Disconnected),
        }
    }
}

fn is_applied(replica: &Replica) -> bool {
    replica.root().is_some_and(|root| root.cur_cfg >= root.next_cfg)
}

/// Whether a bridge's interfaces are just these ports, by name and number. Names that OpenFlow
/// cannot tell apart leave that open.
fn has_ports(replica: &Replica, bridge: &BridgeRow, ports: &[PortDescription]) -> bool {
    let interfaces = replica.ports_of(bridge).flat_map(|port| replica.interfaces_of(port));
    let recorded: BTreeSet<_> = interfaces
        .filter_map(|it| {
            Some((it.name.get(..PortDescription::NAME_LENGTH).unwrap_or(&it.name), it.ofport?))
        })
        .gather();
    let names: BTreeSet<_> = ports.iter().map(|port| &port.name).gather();
    names.len() == ports.len()
        && recorded == ports.iter().map(|port| (port.name.as_str(), port.port)).gather()
}
