//! A database server's stream, through the framer and the session to the replica and its VIFs, or
//! to a caller's own types.

use std::collections::{BTreeMap, BTreeSet};

use ovs_lib::ovsdb::fuzzing::{receive, receive_tables};
use ovs_lib::ovsdb::{DatabaseSpec, Replica, Row, RowId, Table, Tables};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

/// Low enough for inputs to pass it.
const MAX_MESSAGE: usize = 2048;

pub(crate) fn frames(input: &[u8]) -> bool {
    let (replica, written, fault) = receive([input], MAX_MESSAGE);
    let (in_pieces, also_written, same_fault) =
        receive(input.chunks(1 + input.len() % 61), MAX_MESSAGE);
    assert_eq!((&fault, &written), (&same_fault, &also_written), "the reads' sizes counted");
    assert_eq!(contents(&replica), contents(&in_pieces), "the reads' sizes counted");

    for message in serde_json::Deserializer::from_slice(&written).into_iter::<&RawValue>() {
        assert!(message.expect("we wrote broken JSON").get().starts_with('{'));
    }
    for vif in replica.bridges().flat_map(|bridge| replica.vifs(bridge)) {
        assert_eq!(replica.port(vif.port).map(|port| &port.name), Some(&vif.name));
        assert!(replica.interface(vif.interface).is_some());
    }
    fault.is_none() && replica.is_connected()
}

fn contents(replica: &Replica) -> impl PartialEq + std::fmt::Debug {
    (
        (replica.generation(), replica.root()),
        Vec::from_iter(replica.bridges()),
        Vec::from_iter(replica.bridges().flat_map(|bridge| replica.controllers_of(bridge))),
        Vec::from_iter(replica.bridges().flat_map(|bridge| replica.vifs(bridge))),
        Vec::from_iter(replica.ports()),
        Vec::from_iter(replica.interfaces()),
        Vec::from_iter(replica.qos_rows()),
        Vec::from_iter(replica.queues()),
    )
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Router,
    Localnet,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Port {
    name: String,
    kind: Option<Kind>,
    tag: Option<u16>,
    peers: Option<BTreeSet<RowId<Port>>>,
    options: Option<BTreeMap<String, i64>>,
}

impl Table for Port {
    const NAME: &'static str = "Port";
}

pub(crate) fn tables(input: &[u8]) -> bool {
    let spec = DatabaseSpec::new("db").table::<Port>();
    let (tables, written, fault) = receive_tables(spec.clone(), [input], MAX_MESSAGE);
    let (in_pieces, also_written, same_fault) =
        receive_tables(spec, input.chunks(1 + input.len() % 61), MAX_MESSAGE);
    assert_eq!((&fault, &written), (&same_fault, &also_written), "the reads' sizes counted");
    assert_eq!(tables.changes_since::<Port>(&in_pieces), [], "the reads' sizes counted");
    assert_eq!(
        tables.changes_since::<Port>(&Tables::default()).len(),
        tables.rows::<Port>().count()
    );
    for (_, port) in tables.rows::<Port>() {
        assert_eq!(Row::encode(port).and_then(|row| row.decode()).as_ref(), Ok(port));
    }
    fault.is_none() && tables.is_connected()
}
