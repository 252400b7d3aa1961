//! From OVSDB's updates to the ports that changed.

use std::ops::Range;

use criterion::{BatchSize, BenchmarkId, Criterion};
use ovs_lib::ovsdb::{Replica, Uuid};
use ovs_polling::{PortTracker, Scan};
use serde_json::{Value, json};

use crate::SIZES;
use crate::policy::{mac, port_id};

const BRIDGE: &str = "br-int";

pub(crate) fn bench(criterion: &mut Criterion) {
    for size in SIZES {
        let id = |name| BenchmarkId::new(name, size);
        let (snapshot, one_more) = (plugged(0..size), plugged(size..size + 1));
        let before = applied(&Replica::default(), &snapshot);
        let after = applied(&before, &one_more);

        let mut group = criterion.benchmark_group("ovsdb");
        group
            .bench_function(id("snapshot"), |b| b.iter(|| applied(&Replica::default(), &snapshot)));
        group.bench_function(id("one more port"), |b| b.iter(|| applied(&before, &one_more)));
        group.finish();

        let mut tracker = PortTracker::new();
        tracker.begin(Scan::of(&before, [BRIDGE]));
        tracker.complete();
        let mut group = criterion.benchmark_group("port diff");
        for (name, replica, added) in [("no change", &before, 0), ("one more port", &after, 1)] {
            let pass = |tracker: &mut PortTracker| {
                let diff = tracker.begin(Scan::of(replica, [BRIDGE]));
                assert_eq!((diff.added.len(), diff.current.len()), (added, size as usize + added));
                diff
            };
            group.bench_function(id(name), |b| {
                b.iter_batched_ref(|| tracker.clone(), pass, BatchSize::LargeInput);
            });
        }
        group.finish();
    }
}

fn applied(replica: &Replica, updates: &str) -> Replica {
    let mut replica = replica.clone();
    replica.apply(updates).expect("valid updates");
    replica
}

/// The update that plugs these VIFs. If it has VIF 0, it also makes the bridge.
fn plugged(vifs: Range<u32>) -> String {
    let row = |table: u64, number: u32| Uuid::from_u64_pair(table, number.into()).to_string();
    let mut updates = json!({});
    for number in vifs.clone() {
        let name = format!("tap{}", port_id(number).prefix(11));
        let ids = json!([
            ["attached-mac", mac(number).to_string()],
            ["iface-id", port_id(number).to_string()],
            ["iface-status", "active"],
        ]);
        let interface = json!({"name": name, "ofport": number + 1, "external_ids": ["map", ids]});
        let port = json!({"name": name, "tag": 1, "interfaces": ["uuid", row(1, number)]});
        updates["Interface"][row(1, number)]["insert"] = interface;
        updates["Port"][row(2, number)]["insert"] = port;
    }
    let ports = Value::from_iter(vifs.clone().map(|number| json!(["uuid", row(2, number)])));
    updates["Bridge"][row(3, 0)] = match vifs.start {
        0 => json!({"insert": {"name": BRIDGE, "ports": ["set", ports]}}),
        _ => json!({"modify": {"ports": ["set", ports]}}),
    };
    updates.to_string()
}
