//! Noticing when the switch loses a device, or makes it anew.
//!
//! A userspace switch that restarts, or a kernel module that is reloaded, gives each internal
//! port a new device outside its namespace. The server hears nothing of that.

use std::collections::{HashMap, HashSet};

use futures_util::{Stream, stream};
use neutron_types::PortId;
use ovs_lib::ovsdb::{Client, Replica};

use crate::neutron::Event;

/// Each plugged port's kernel interface index, once the switch has opened it. The index is 0
/// for a device that has left the switch's sight for a namespace.
type Indexes = HashMap<PortId, Option<i64>>;

/// Names the ports whose devices may need plugging again.
pub(crate) fn watch(switch: &Client) -> impl Stream<Item = Event> + use<> {
    stream::unfold((switch.subscribe(), Indexes::new()), async |(mut replicas, mut before)| {
        loop {
            replicas.changed().await.ok()?;
            let replica = replicas.borrow_and_update().clone();
            if replica.is_connected() {
                let after = indexes(&replica);
                let ports = disturbed(&before, &after);
                before = after;
                if !ports.is_empty() {
                    return Some((Event::DevicesDisturbed(ports), (replicas, before)));
                }
            }
        }
    })
}

fn indexes(replica: &Replica) -> Indexes {
    let plugged = replica.interfaces().filter_map(|interface| {
        Some((interface.external_ids.get("iface-id")?.parse().ok()?, interface.ifindex))
    });
    plugged.collect()
}

/// The steps of an ordinary plug, from no index to one and then to 0, disturb nothing.
fn disturbed(before: &Indexes, after: &Indexes) -> HashSet<PortId> {
    let is_disturbed = |old: Option<i64>, port| match after.get(port) {
        Some(&new) => old.is_some() && new != old && new != Some(0),
        None => true,
    };
    before.iter().filter(|(port, old)| is_disturbed(**old, *port)).map(|(port, _)| *port).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_lost_or_remade_device_counts() {
        let port = PortId::from_u128(1);
        let is_disturbed =
            |old, new| !disturbed(&[(port, old)].into(), &[(port, new)].into()).is_empty();
        assert!(!is_disturbed(None, Some(7)) && !is_disturbed(Some(7), Some(0)));
        assert!(is_disturbed(Some(0), Some(8)) && is_disturbed(Some(7), Some(8)));
        assert_eq!(disturbed(&[(port, Some(0))].into(), &Indexes::new()), [port].into());
    }
}
