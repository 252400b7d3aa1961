//! Follows the integration bridge's IGMP and MLD snooping, for the segments that flows switch.
//!
//! The switch reads the reports and keeps the table, so a restart of the agent loses none of it. It
//! tells no one of a change, though, and has to be asked.

use std::sync::Arc;
use std::time::{Duration, Instant};

use agent_pipeline::firewall::Snooping;
use neutron_types::LocalVlan;
use ovs_lib::control::{self, Control, Interest};
use ovs_lib::ovsdb::{Client, Replica};
use tokio::sync::{Notify, watch};
use tracing::warn;

use crate::config::Layout;

const INTERVAL: Duration = Duration::from_millis(250);
/// How long the last answer is trusted. After that, flooding is the only way to miss no listener.
const GRACE: Duration = Duration::from_secs(5);

/// The bridge's table, or `None` if it does not snoop.
pub(crate) async fn read(
    control: &Control,
    layout: &Layout,
    replica: &Replica,
) -> Result<Option<Snooping>, control::Error> {
    if !layout.igmp.snooping {
        return Ok(None);
    }
    let entries = match control.multicast_entries(layout.integration_bridge()).await {
        // The bridge has yet to be made, or to have snooping turned on.
        Err(control::Error::Refused { .. }) => Vec::new(),
        entries => entries?,
    };
    let mut snooping = Snooping::default();
    let bridge = replica.bridge_named(layout.integration_bridge());
    snooping.floods_uplinks = layout.igmp.floods_uplinks(bridge);
    snooping.floods_unregistered = layout.igmp.floods_unregistered(bridge);
    for entry in entries {
        let Some(vlan) = LocalVlan::new(entry.vlan) else { continue };
        match entry.interest {
            Interest::Group(group) => {
                snooping.groups.entry((vlan, group)).or_default().insert(entry.port)
            }
            _ => snooping.routers.insert((vlan, entry.port)),
        };
    }
    Ok(Some(snooping))
}

/// Keeps `table` up to date, and wakes the loop whenever it changes.
pub(super) async fn follow(
    control: Control,
    layout: Layout,
    database: Client,
    table: watch::Sender<Option<Snooping>>,
    wake: Arc<Notify>,
) {
    let mut answered = Some(Instant::now());
    loop {
        tokio::time::sleep(INTERVAL).await;
        let new = match read(&control, &layout, &database.replica()).await {
            Ok(new) => {
                answered = Some(Instant::now());
                new
            }
            Err(error) if answered.take_if(|when| when.elapsed() > GRACE).is_some() => {
                warn!(
                    "multicast goes to every port that allows it, as its listeners cannot be read: {error}"
                );
                None
            }
            Err(_) => continue,
        };
        if table.send_if_modified(|old| std::mem::replace(old, new) != *old) {
            wake.notify_one();
        }
    }
}
