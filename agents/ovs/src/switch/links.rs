//! The veth pairs of the links that are not patches.

use ovs_lib::ovsdb::{Batch, Replica};
use tracing::warn;

use super::{Switch, veth};
use crate::Error;
use crate::config::LinkKind;
use crate::database::{Topology, bridge_row};
use crate::reconciler::Dataplane;

impl Switch {
    /// Makes the veth pairs that are missing. A pair is down until both its ends are guarded.
    ///
    /// Returns whether the ports of one had to be removed, to be added again.
    pub(super) async fn ensure_veths(
        &mut self,
        replica: &Replica,
        topology: &Topology,
    ) -> Result<bool, Error> {
        let mut stale = Batch::new();
        for (bridge, link) in self.layout.links() {
            let LinkKind::Veth { mtu } = link.kind else {
                // A link that has become a patch leaves its veth pair behind.
                if topology.links[bridge].is_joined
                    && !std::mem::replace(&mut self.is_tended[bridge], true)
                    && let Err(error) = veth::delete(&link.inner).await
                {
                    warn!("cannot delete the unused veth pair {}: {error}", link.inner);
                }
                continue;
            };
            let (ends, up) = ([&link.inner, &link.outer], topology.links[bridge].is_whole);
            let is_running = |end: &&String| {
                replica
                    .interface_named(end)
                    .is_some_and(|row| row.link_state.as_deref() == Some("up"))
            };
            let is_due = match up {
                true => {
                    !(self.is_tended[bridge] && ends.iter().all(is_running))
                        && self.is_guarded(bridge)
                }
                false => bridge_row(replica, &self.layout, bridge).is_some(),
            };
            if !is_due {
                continue;
            }
            let failed = |source| Error::Veth { name: link.inner.clone(), source };
            let is_new = veth::create(link).await.map_err(failed)?;
            self.is_tended[bridge] = up && !is_new;
            veth::configure(link, mtu, self.is_tended[bridge]).await.map_err(failed)?;
            // The userspace datapath goes on holding a device that has gone.
            if is_new && up {
                ends.iter()
                    .filter_map(|end| replica.port_named(end))
                    .for_each(|port| stale.delete_port(port.id));
            }
        }
        if stale.is_empty() {
            return Ok(false);
        }
        self.apply(stale).await?;
        Ok(true)
    }
}
