//! Taking [turns](crate::turn) at the server.

use std::time::Duration;

use tokio::time::Instant;
use tracing::warn;

use super::{PluginClient, target};
use crate::Error;
use crate::turn::wait_for_room;

/// A server that answers an empty call within this time has room.
const PROMPT: Duration = Duration::from_secs(1);

impl PluginClient {
    /// Waits until the server has room for work that can wait, such as a resync after a gap.
    ///
    /// With an idle server that takes one empty call. It also returns if the transport is closed.
    pub async fn wait_for_turn(&self) {
        wait_for_room("server", PROMPT, || self.probe()).await;
    }

    /// How long an empty call takes. It fails if the call reached no server.
    async fn probe(&self) -> Result<Duration, Error> {
        self.transport.ready_for(&target(0)).await?;
        let asked = Instant::now();
        match self.get_devices_details_list(&[]).await {
            Err(error @ Error::Timeout { .. }) => warn!("cannot ask for a turn: {error}"),
            // A refusal has waited in the same queue.
            Ok(_) | Err(Error::Remote(_) | Error::Invalid { .. }) => {}
            Err(error) => return Err(error),
        }
        Ok(asked.elapsed())
    }
}
