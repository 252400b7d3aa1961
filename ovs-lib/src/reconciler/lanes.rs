//! A write whose dormant flows go ahead of it, over connections of their own.

use std::collections::BTreeMap;

use futures_util::future::{join, join_all, try_join, try_join_all};
use tracing::debug;

use super::preload::{Dormant, FIRST_TABLE, MIN_FLOWS, Split};
use super::{Reconciler, WriteError};
use crate::flow::{FlowMod, FlowOwner, Ledger, MeterId, OfPort};
use crate::openflow::{Connection, Error, FilledBundle, Meter};

impl Reconciler {
    /// Shares out a write, if it may be. `created` counts the private flows that the bridge lacks.
    pub(super) async fn split<O: FlowOwner>(
        &self,
        ledger: &Ledger<O>,
        bundle: &[FlowMod],
        created: &BTreeMap<OfPort, usize>,
        is_full: bool,
    ) -> Result<Option<Split>, Error> {
        let Some(port_of) = self.port_of.filter(|_| bundle.len() >= MIN_FLOWS) else {
            return Ok(None);
        };
        let is_shut =
            is_full && self.connection()?.count_flows().await?.get(&FIRST_TABLE) < Some(&1);
        let dormant = match is_shut {
            true => Dormant::LaterTables,
            false => Dormant::new_ports(port_of, created, ledger.keys(), bundle),
        };
        Ok(dormant.split(bundle))
    }

    /// Returns whether the write is done. If it is not, one bundle must do it all. That also names
    /// any culprit, and serves a bridge that is reached only as its controller.
    pub(super) async fn commit_split(
        &mut self,
        meters: &BTreeMap<MeterId, Meter>,
        split: Split,
    ) -> Result<bool, Error> {
        let main = self.connection()?.clone();
        debug!("preloading flows of {} over {} connections", self.bridge.name(), split.lanes.len());
        let _claim = main.claim_additions(split.lanes.iter().flatten().filter_map(FlowMod::key));
        let Err(error) = self.fill_and_commit(&main, meters, split).await else { return Ok(true) };
        debug!("cannot preload the flows of {}: {error}", self.bridge.name());
        self.meters.load(main.dump_meters().await?, |meter| meter.id, meters);
        Ok(false)
    }

    async fn fill_and_commit(
        &mut self,
        main: &Connection,
        meters: &BTreeMap<MeterId, Meter>,
        Split { lanes, rest }: Split,
    ) -> Result<(), WriteError> {
        let filled = async { Ok(main.fill(rest).await) };
        let ((), rest) = try_join(self.preload(meters, lanes), filled).await?;
        Ok(rest?.commit().await?)
    }

    /// It leaves neither meters nor a commit under way, even if it fails.
    async fn preload(
        &mut self,
        meters: &BTreeMap<MeterId, Meter>,
        lanes: Vec<Vec<FlowMod>>,
    ) -> Result<(), WriteError> {
        let bridge = self.bridge.clone();
        // The switch looks for a flow's meter only at the commit.
        let metered = async { self.put_meters(&bridge.dial_socket().await?, meters).await };
        let fill = async |flows| bridge.dial_socket().await?.fill(flows).await;
        let (metered, filled) = join(metered, try_join_all(lanes.into_iter().map(fill))).await;
        metered?;
        let committed = join_all(filled?.into_iter().map(FilledBundle::commit)).await;
        Ok(committed.into_iter().collect::<Result<(), _>>()?)
    }
}
