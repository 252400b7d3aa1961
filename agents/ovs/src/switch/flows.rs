//! Keeps one bridge's flows equal to its ledger. Every flow change goes through here.

use agent_pipeline::Ledger;
use agent_pipeline::tunnel::Learned;
use ovs_lib::flow::{Flow, FlowFilter, FlowMod};
use ovs_lib::openflow::{Connection, Error, Scope};
use tokio::sync::watch;
use tracing::{info, warn};

use super::channel::ChannelState;

#[derive(Debug)]
pub(crate) struct FlowWriter {
    bridge: String,
    scope: Scope,
    channel: watch::Receiver<ChannelState>,
    /// The channel's state when this pass began.
    state: ChannelState,
    /// The `epoch` and `drift` at which the bridge was last known to equal the ledger.
    in_step: Option<(u64, u64)>,
}

impl FlowWriter {
    pub(super) fn new(bridge: &str, scope: Scope, channel: watch::Receiver<ChannelState>) -> Self {
        Self {
            bridge: bridge.into(),
            scope,
            channel,
            state: ChannelState::default(),
            in_step: None,
        }
    }

    /// Picks up the channel's present connection. Returns whether it is a new one.
    pub(super) fn refresh(&mut self) -> bool {
        let epoch = self.state.epoch;
        self.state = self.channel.borrow().clone();
        self.state.epoch != epoch
    }

    /// Forgets what the bridge holds, so that the next write compares all of it.
    pub(super) fn doubt(&mut self) {
        self.in_step = None;
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.channel.borrow().connection.as_ref().is_some_and(|connection| !connection.is_closed())
    }

    /// Whether the bridge confirmed all that was last written.
    pub(crate) fn is_in_step(&self) -> bool {
        self.state.connection.is_some()
            && self.in_step == Some((self.state.epoch, self.state.drift))
    }

    pub(crate) fn connection(&self) -> Result<&Connection, Error> {
        self.state.connection.as_ref().ok_or(Error::Closed)
    }

    /// Sends what changed, as one bundle, and returns how many flows that was.
    ///
    /// If anything else may have touched the bridge, it is compared with the whole ledger instead.
    pub(crate) async fn write(&mut self, ledger: &mut Ledger) -> Result<usize, Error> {
        let changes = ledger.take_changes();
        let (now, before) = ((self.state.epoch, self.state.drift), self.in_step.take());
        let connection = self.connection()?;
        let count = if before == Some(now) {
            let count = changes.len();
            connection.commit(changes).await?;
            count
        } else {
            drop(changes);
            let diff = connection.sync_flows(&self.scope, ledger.flows()).await?;
            match before {
                _ if diff.is_empty() => {}
                Some(_) => warn!("repaired the flows of {}: {diff}", self.bridge),
                None => info!("synced the flows of {}: {diff}", self.bridge),
            }
            diff.len()
        };
        self.in_step = Some(now);
        Ok(count)
    }

    /// Gives a bridge these flows if it has none of ours, and otherwise leaves it alone.
    pub(crate) async fn seed(&self, flows: Vec<Flow>) -> Result<(), Error> {
        if self.dump().await?.is_empty() {
            info!("{} is empty, so it gets its base flows now", self.bridge);
            self.connection()?.commit(flows.into_iter().map(FlowMod::Add)).await?;
        }
        Ok(())
    }

    /// The flows in our tables, without the learned ones.
    pub(crate) async fn dump(&self) -> Result<Vec<Flow>, Error> {
        let mut flows = self.connection()?.dump_flows(&FlowFilter::all()).await?;
        flows.retain(|flow| self.scope.contains(&flow.key));
        Ok(flows)
    }

    /// Deletes every flow, in every table.
    pub(crate) async fn wipe(&self) -> Result<(), Error> {
        self.connection()?.commit([FlowMod::Delete(FlowFilter::all())]).await
    }

    /// Deletes the learned flows that `is_valid` rejects.
    pub(crate) async fn prune_learned(
        &self,
        is_valid: impl Fn(Learned) -> bool,
    ) -> Result<(), Error> {
        let connection = self.connection()?;
        let flows = connection.dump_flows(&Learned::candidates()).await?.into_iter();
        let stale =
            flows.filter(|flow| Learned::from_flow(flow).is_some_and(|learned| !is_valid(learned)));
        connection
            .commit(stale.map(|flow| FlowMod::DeleteStrict(flow.key)).collect::<Vec<_>>())
            .await
    }
}
