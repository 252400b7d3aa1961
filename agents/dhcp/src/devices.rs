//! Noticing when the switch loses a device, or makes it anew.
//!
//! A userspace switch that restarts, or a kernel module that is reloaded, gives each internal
//! port a new device outside its namespace. The server hears nothing of that.

use std::collections::{HashMap, HashSet};
use std::ptr;

use futures_util::{Stream, stream};
use neutron_types::PortId;
use ovs_lib::ovsdb::{Client, InterfaceRow, Replica};

use crate::neutron::Event;

/// Each plugged port's kernel interface index, once the switch has opened it. The index is 0
/// for a device that has left the switch's sight for a namespace.
type Indexes = HashMap<PortId, Option<i64>>;

/// Names the ports whose devices may need plugging again.
pub(crate) fn watch(switch: &Client) -> impl Stream<Item = Event> + use<> {
    stream::unfold((switch.subscribe(), Replica::default()), async |(mut replicas, mut before)| {
        loop {
            replicas.changed().await.ok()?;
            let replica = replicas.borrow_and_update().clone();
            if replica.is_connected() {
                let [old, new] = changes(&before, &replica).map(indexes);
                let ports = disturbed(&old, &new);
                before = replica;
                if !ports.is_empty() {
                    return Some((Event::DevicesDisturbed(ports), (replicas, before)));
                }
            }
        }
    })
}

/// The rows that each replica does not share with the other. The rest are not even read, since
/// every plug on the host comes through here.
fn changes<'a>(before: &'a Replica, after: &'a Replica) -> [Vec<&'a InterfaceRow>; 2] {
    let (mut old, mut new) = (Vec::new(), Vec::new());
    if !before.shares_ports_with(after) {
        let mut later = after.interfaces().peekable();
        for row in before.interfaces() {
            new.extend(std::iter::from_fn(|| later.next_if(|it| it.id < row.id)));
            if later.next_if(|it| ptr::eq(*it, row)).is_none() {
                old.push(row);
            }
        }
        new.extend(later);
    }
    [old, new]
}

fn indexes(interfaces: Vec<&InterfaceRow>) -> Indexes {
    let plugged = interfaces.into_iter().filter_map(|interface| {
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
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn only_the_rows_that_changed_are_looked_at() {
        let apply = |replica: &mut Replica, number, update: Value| {
            let id = PortId::from_u128(number).to_string();
            replica.apply(&json!({"Interface": {id: update}}).to_string()).unwrap();
        };
        let insert = |number: u128| json!({"insert": {"name": number.to_string()}});
        let mut before = Replica::default();
        [2, 3, 4, 6, 7].into_iter().for_each(|number| apply(&mut before, number, insert(number)));
        let mut after = before.clone();
        [1, 5, 8].into_iter().for_each(|number| apply(&mut after, number, insert(number)));
        apply(&mut after, 3, json!({"modify": {"ifindex": 9}}));
        apply(&mut after, 6, json!({"delete": null}));

        let names = |rows: Vec<&InterfaceRow>| String::from_iter(rows.iter().map(|it| &*it.name));
        assert_eq!(changes(&before, &after).map(names), ["36", "1358"]);
        assert_eq!(changes(&after, &after).map(names), ["", ""]);
    }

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
