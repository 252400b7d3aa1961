//! Port diffing, over replicas made from the notifications that a server would send.

use std::collections::{BTreeMap, BTreeSet};

use ovs_lib::ovsdb::{Replica, Uuid};
use ovs_polling::{PortDiff, PortTracker, Scan, Vif};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

const BRIDGES: [&str; 2] = ["br-int", "br-ex"];

/// Something that happens to the port `tapN`.
#[derive(Debug, Clone, Copy)]
enum Event {
    /// Adds the port, in place of any with its name.
    Plug {
        tap: u8,
        id: u8,
        bridge: usize,
        ofport: Option<i32>,
    },
    Unplug(u8),
    Ofport(u8, Option<i32>),
    Tag(u8, Option<u16>),
    Relabel(u8, u8),
}

#[derive(Debug, Clone, Copy)]
struct Port {
    row: u128,
    id: u8,
    bridge: usize,
    ofport: Option<i32>,
    tag: Option<u16>,
}

/// A database, and a replica that is told of each change to it.
struct Switch {
    ports: BTreeMap<u8, Port>,
    last_row: u128,
    replica: Replica,
}

fn key(row: u128) -> String {
    Uuid::from_u128(row).to_string()
}

fn references(rows: impl IntoIterator<Item = u128>) -> Value {
    json!(["set", rows.into_iter().map(|row| json!(["uuid", key(row)])).collect::<Vec<_>>()])
}

fn optional(value: Option<impl Into<i64>>) -> Value {
    json!(["set", Vec::from_iter(value.map(Into::into))])
}

/// Adds the insertion of a port and of its interface to `updates`.
fn insert(updates: &mut Value, tap: u8, port: &Port) {
    let name = format!("tap{tap}");
    let ids = [["attached-mac", "fa:16:3e:00:00:01"], ["iface-id", &format!("vif{}", port.id)]];
    updates["Port"][key(port.row)]["insert"] =
        json!({"name": name, "tag": optional(port.tag), "interfaces": references([port.row])});
    updates["Interface"][key(port.row)]["insert"] =
        json!({"name": name, "ofport": optional(port.ofport), "external_ids": ["map", ids]});
}

impl Switch {
    fn after(events: &[Event]) -> Self {
        let mut switch = Self { ports: BTreeMap::new(), last_row: 0, replica: Replica::default() };
        switch.replica = switch.snapshot();
        switch.run(events);
        switch
    }

    /// What a client that has just connected would see.
    fn snapshot(&self) -> Replica {
        let mut updates = json!({});
        for (index, name) in BRIDGES.into_iter().enumerate() {
            let ports = self.ports.values().filter(|port| port.bridge == index);
            updates["Bridge"][key(index as u128)]["insert"] =
                json!({"name": name, "ports": references(ports.map(|port| port.row))});
        }
        self.ports.iter().for_each(|(&tap, port)| insert(&mut updates, tap, port));
        let mut replica = Replica::default();
        replica.apply(&updates.to_string()).unwrap();
        replica
    }

    fn scan(&self) -> Scan {
        Scan::of(&self.replica, BRIDGES)
    }

    fn run(&mut self, events: &[Event]) -> Scan {
        events.iter().for_each(|&event| self.happen(event));
        self.scan()
    }

    fn happen(&mut self, event: Event) {
        let mut updates = json!({});
        let mut toggle = |port: &Port| {
            updates["Bridge"][key(port.bridge as u128)]["modify"]["ports"] = references([port.row]);
        };
        match event {
            Event::Plug { tap, id, bridge, ofport } => {
                self.happen(Event::Unplug(tap));
                self.last_row += 1;
                let port = Port { row: self.last_row, id, bridge, ofport, tag: None };
                toggle(&port);
                insert(&mut updates, tap, &port);
                self.ports.insert(tap, port);
            }
            Event::Unplug(tap) => {
                let Some(port) = self.ports.remove(&tap) else { return };
                toggle(&port);
                for table in ["Port", "Interface"] {
                    updates[table][key(port.row)] = json!({"delete": null});
                }
            }
            Event::Ofport(tap, ofport) => {
                let Some(port) = self.ports.get_mut(&tap) else { return };
                port.ofport = ofport;
                updates["Interface"][key(port.row)]["modify"]["ofport"] = optional(ofport);
            }
            Event::Tag(tap, tag) => {
                let Some(port) = self.ports.get_mut(&tap) else { return };
                port.tag = tag;
                updates["Port"][key(port.row)]["modify"]["tag"] = optional(tag);
            }
            Event::Relabel(tap, id) => {
                let Some(port) = self.ports.get_mut(&tap).filter(|p| p.id != id) else { return };
                port.id = id;
                updates["Interface"][key(port.row)]["modify"]["external_ids"] =
                    json!(["map", [["iface-id", format!("vif{id}")]]]);
            }
        }
        self.replica.apply(&updates.to_string()).unwrap();
    }
}

fn plug(tap: u8, id: u8, ofport: i32) -> Event {
    Event::Plug { tap, id, bridge: 0, ofport: Some(ofport) }
}

/// The diff that `then` causes on a switch that has seen `first`.
fn diff(first: &[Event], then: &[Event]) -> PortDiff {
    let mut switch = Switch::after(first);
    PortDiff::between(&switch.scan(), &switch.run(then))
}

fn ids<T>(map: &BTreeMap<String, T>) -> BTreeSet<String> {
    map.keys().cloned().collect()
}

#[test]
fn a_vif_is_added_only_once_it_has_an_ofport() {
    for waiting in [None, Some(-1)] {
        let plugged = [Event::Plug { tap: 1, id: 1, bridge: 0, ofport: waiting }];
        let early = diff(&[], &plugged);
        assert!(early.not_ready.contains("vif1") && !early.has_changes());
        let late = diff(&plugged, &[Event::Ofport(1, Some(4))]);
        assert!(late.not_ready.is_empty());
        assert_eq!(late.added["vif1"].name, "tap1");
    }
}

#[test]
fn a_vif_that_loses_its_device_is_removed_and_not_ready() {
    let diff = diff(&[plug(1, 1, 4)], &[Event::Ofport(1, Some(-1))]);
    assert!(diff.removed.contains_key("vif1") && diff.not_ready.contains("vif1"));
}

#[test]
fn a_lost_tag_and_a_moved_ofport_are_updates() {
    let wired = [plug(1, 1, 4), Event::Tag(1, Some(7))];
    for (event, expected) in [
        (Event::Tag(1, None), (None, 4)),
        (Event::Tag(1, Some(8)), (Some(8), 4)),
        (Event::Ofport(1, Some(5)), (Some(7), 5)),
    ] {
        let change = &diff(&wired, &[event]).updated["vif1"];
        let wiring = |vif: &Vif| (vif.vlan.tag, vif.ofport.unwrap().get());
        assert_eq!([&change.old, &change.new].map(wiring), [(Some(7), 4), expected], "{event:?}");
    }
}

#[test]
fn delete_then_add_is_seen_even_with_the_same_name_and_ofport() {
    let same = diff(&[plug(1, 1, 4)], &[Event::Unplug(1), plug(1, 1, 4)]);
    assert!(same.re_added.contains_key("vif1") && same.removed.is_empty());
    let other = diff(&[plug(1, 1, 4)], &[Event::Unplug(1), plug(1, 2, 4)]);
    assert!(other.removed.contains_key("vif1") && other.added.contains_key("vif2"));
}

#[test]
fn of_two_interfaces_with_one_id_the_open_and_newer_one_wins() {
    for (ofport, winner, loser) in [(5, "tap2", "tap1"), (3, "tap1", "tap2"), (-1, "tap1", "tap2")]
    {
        let scan = Switch::after(&[plug(1, 1, 4), plug(2, 1, ofport)]).scan();
        assert_eq!(scan.ready["vif1"].name, winner);
        assert!(scan.duplicates.iter().map(|vif| &vif.name).eq([loser]));
    }
    let mut vifs: Vec<_> =
        Switch::after(&[plug(1, 1, 4), plug(2, 2, 5)]).scan().ready.into_values().collect();
    vifs[1].id = "vif1".into();
    vifs[1].external_ids.insert("iface-status", "inactive");
    assert_eq!(Scan::from_iter(vifs).ready["vif1"].name, "tap1");
}

#[test]
fn only_the_chosen_bridges_are_scanned() {
    let switch =
        Switch::after(&[plug(1, 1, 4), Event::Plug { tap: 2, id: 2, bridge: 1, ofport: Some(1) }]);
    let scan = Scan::of(&switch.replica, ["br-ex", "br-ex", "br-absent"]);
    assert!(scan.ready.keys().eq(["vif2"]) && scan.duplicates.is_empty());
}

fn events(most: usize) -> impl Strategy<Value = Vec<Event>> {
    let (tap, id) = (|| 0..4u8, || 0..4u8);
    let ofport = || prop_oneof![1 => Just(None), 1 => Just(Some(-1)), 6 => (1..3).prop_map(Some)];
    let event = prop_oneof![
        3 => (tap(), id(), 0..2usize, ofport())
            .prop_map(|(tap, id, bridge, ofport)| Event::Plug { tap, id, bridge, ofport }),
        1 => tap().prop_map(Event::Unplug),
        2 => (tap(), ofport()).prop_map(|(tap, ofport)| Event::Ofport(tap, ofport)),
        3 => (tap(), prop::option::of(1..3u16)).prop_map(|(tap, tag)| Event::Tag(tap, tag)),
        1 => (tap(), id()).prop_map(|(tap, id)| Event::Relabel(tap, id)),
    ];
    prop::collection::vec(event, 0..most)
}

/// The relations that hold for every diff, whatever earlier passes left undone.
fn assert_sets_relate(diff: &PortDiff) {
    let changed: BTreeSet<_> = diff.changed().map(|vif| vif.id.clone()).collect();
    assert_eq!(changed.len(), diff.added.len() + diff.updated.len() + diff.re_added.len());
    assert!(changed.is_subset(&diff.current));
    assert!(ids(&diff.removed).is_disjoint(&diff.current));
    assert!(diff.not_ready.is_disjoint(&diff.current));
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn applying_a_diff_to_the_old_set_gives_the_new_one(first in events(16), then in events(8)) {
        let mut switch = Switch::after(&first);
        let (mut old, new) = (switch.scan(), switch.run(&then));
        PortDiff::between(&old, &new).apply(&mut old.ready);
        prop_assert_eq!(old.ready, new.ready);
    }

    #[test]
    fn the_sets_relate_as_documented(first in events(16), then in events(8)) {
        let mut switch = Switch::after(&first);
        let (old, new) = (switch.scan(), switch.run(&then));
        let diff = PortDiff::between(&old, &new);
        assert_sets_relate(&diff);

        let ids_where = |keep: fn(&Port) -> bool| -> BTreeSet<_> {
            switch.ports.values().filter(|port| keep(port)).map(|p| format!("vif{}", p.id)).collect()
        };
        prop_assert_eq!(&diff.current, &ids_where(|port| port.ofport > Some(0)));
        prop_assert_eq!(&diff.not_ready, &(&ids_where(|_| true) - &diff.current));
        prop_assert_eq!(ids(&diff.added), &diff.current - &ids(&old.ready));
        prop_assert_eq!(ids(&diff.removed), &ids(&old.ready) - &diff.current);
        prop_assert_eq!(
            diff.current.len() + diff.not_ready.len() + diff.duplicates.len(),
            switch.ports.len()
        );
        for id in &diff.current & &ids(&old.ready) {
            let (old, new) = (&old.ready[&id], &new.ready[&id]);
            prop_assert_eq!(diff.re_added.contains_key(&id), old.port != new.port);
            prop_assert_eq!(diff.updated.contains_key(&id), old.port == new.port && old != new);
        }
    }

    #[test]
    fn a_scan_does_not_depend_on_the_order_of_its_rows(history in events(16)) {
        let scan = Switch::after(&history).scan();
        let vifs = scan.ready.values().chain(scan.not_ready.values()).chain(&scan.duplicates);
        prop_assert_eq!(&vifs.rev().cloned().collect::<Scan>(), &scan);
    }

    #[test]
    fn any_batching_of_events_ends_equal_to_a_full_scan(
        history in events(30),
        cuts in prop::collection::vec(any::<bool>(), 30),
    ) {
        let mut switch = Switch::after(&[]);
        let (mut tracker, mut known) = (PortTracker::new(), BTreeMap::new());
        for (index, &event) in history.iter().enumerate() {
            switch.happen(event);
            if cuts[index] || index + 1 == history.len() {
                tracker.begin(switch.scan()).apply(&mut known);
                tracker.complete();
            }
        }
        let full = Scan::of(&switch.snapshot(), BRIDGES);
        prop_assert_eq!(&known, &full.ready);
        prop_assert_eq!(tracker.scan(), &full);
        prop_assert!(!tracker.begin(full).has_changes());
    }

    /// Each pass does the work for some VIFs only. It then either says for which, or says nothing.
    #[test]
    fn a_failed_pass_loses_no_update(
        passes in prop::collection::vec((events(4), any::<[bool; 4]>(), any::<bool>()), 0..12),
    ) {
        let mut switch = Switch::after(&[]);
        let mut tracker = PortTracker::new();
        let mut wired: BTreeMap<String, Vif> = BTreeMap::new();
        for (events, fails, says_which) in &passes {
            let failed = |id: &str| fails[id["vif".len()..].parse::<usize>().unwrap()];
            let diff = tracker.begin(switch.run(events));
            assert_sets_relate(&diff);
            wired.retain(|id, _| failed(id) || !diff.removed.contains_key(id));
            for vif in diff.changed().filter(|vif| !failed(&vif.id)) {
                wired.insert(vif.id.clone(), vif.clone());
            }
            if *says_which {
                tracker.complete_except(failed);
            }
        }
        tracker.begin(switch.scan()).apply(&mut wired);
        tracker.complete();
        prop_assert_eq!(wired, switch.scan().ready);
        prop_assert!(!tracker.begin(switch.scan()).has_changes());
    }
}
