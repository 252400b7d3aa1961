//! Any database with the caller's types, on one server of OVN's northbound database.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use neutron_lab::{Node, PATIENCE, Signal, eventually};
use ovs_lib::ovsdb::{
    Condition, Database, DatabaseSpec, Endpoint, Error, Mutation, RowChange, RowId, Table, Tables,
    Transaction,
};
use serde::{Deserialize, Serialize};

use crate::patient;

pub(crate) const SCHEMA: &str = "/usr/share/ovn/ovn-nb.ovsschema";

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct LogicalSwitch {
    pub(crate) name: String,
    ports: BTreeSet<RowId<LogicalPort>>,
}

impl Table for LogicalSwitch {
    const NAME: &'static str = "Logical_Switch";
}

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
struct LogicalPort {
    #[serde(rename = "_uuid")]
    id: Option<RowId<Self>>,
    name: String,
    addresses: Vec<String>,
    tag_request: Option<u16>,
    enabled: Option<bool>,
    external_ids: BTreeMap<String, String>,
    #[serde(default, skip_serializing)]
    column_of_a_later_release: Option<String>,
}

impl Table for LogicalPort {
    const NAME: &'static str = "Logical_Switch_Port";
}

pub(crate) fn northbound() -> DatabaseSpec {
    DatabaseSpec::new("OVN_Northbound").options(patient()).table::<LogicalSwitch>()
}

pub(crate) fn named(name: &str) -> LogicalSwitch {
    LogicalSwitch { name: name.into(), ..LogicalSwitch::default() }
}

pub(crate) async fn until(north: &Database, what: &str, holds: impl Fn(&Tables) -> bool) -> Tables {
    let found = north.wait_for(PATIENCE, |tables| holds(tables).then(|| tables.clone())).await;
    found.unwrap_or_else(|| panic!("gave up waiting for {what}"))
}

/// Waits until calls fail with `cause`. The database's own timeout must be short.
pub(crate) async fn fails_because(north: &Database, cause: &str) {
    let deadline = tokio::time::Instant::now() + PATIENCE;
    loop {
        let outcome = north.refresh().await.map_err(|error| error.to_string());
        if outcome.as_ref().is_err_and(|error| error.contains(cause)) {
            return;
        }
        assert!(tokio::time::Instant::now() < deadline, "expected {cause:?}, got {outcome:?}");
    }
}

fn server() -> (Node, Endpoint) {
    let node = Node::new("north");
    let file = node.dir().join("nb.db").display().to_string();
    node.sh(&format!("mkdir /run/ovn; ovsdb-tool create {file} {SCHEMA}"));
    node.start(
        "nb",
        &format!("ovsdb-server {file} --remote=punix:/run/ovn/ovnnb_db.sock --unixctl=/run/ctl"),
    );
    eventually("the database", || node.succeeds("ovn-nbctl init"));
    let endpoint = Endpoint::Unix(node.path("/run/ovn/ovnnb_db.sock"));
    (node, endpoint)
}

#[tokio::test]
async fn rows_are_written_and_replicated_as_the_callers_types() {
    let (node, endpoint) = server();
    let north = northbound().table::<LogicalPort>().connect(endpoint);
    let mut port = LogicalPort {
        name: "a".into(),
        addresses: vec!["unknown".into()],
        tag_request: Some(7),
        external_ids: [("owner".into(), "us".into())].into(),
        ..LogicalPort::default()
    };
    let mut transaction = Transaction::new();
    let id = transaction.insert_row(&port).unwrap();
    let switch =
        transaction.insert_row(&LogicalSwitch { ports: [id].into(), ..named("sw") }).unwrap();
    north.transact(transaction).await.unwrap();
    port.id = Some(id);
    let first = north.replica();
    assert_eq!(first.changes_since(&Tables::default()), [(id, RowChange::Added(&port))]);
    assert_eq!(node.sh("ovn-nbctl lsp-list sw"), format!("{id} (a)"));
    assert_eq!(
        node.sh("ovn-nbctl get Logical_Switch_Port a tag_request external_ids"),
        "7\n{owner=us}"
    );

    node.sh("ovn-nbctl lsp-set-addresses a dynamic unknown -- lsp-set-enabled a disabled");
    let second = north.refresh().await.unwrap();
    let addresses = vec!["dynamic".into(), "unknown".into()];
    let new = LogicalPort { addresses, enabled: Some(false), ..port.clone() };
    assert_eq!(second.changes_since(&first), [(id, RowChange::Modified { old: &port, new: &new })]);
    assert_eq!(second.changes_since::<LogicalSwitch>(&first), []);

    let mut transaction = Transaction::new();
    let update = transaction
        .update_row(switch, &LogicalSwitch { ports: [id].into(), ..named("x") })
        .unwrap();
    let select = transaction.select_rows::<LogicalSwitch>([Condition::equals("name", "x")]);
    transaction.mutate(LogicalSwitch::NAME, [], [Mutation::delete("ports", id)]);
    let results = north.transact(transaction).await.unwrap();
    assert_eq!(results.count(update), 1);
    assert_eq!(results.decode::<LogicalSwitch>(select).unwrap()[0].ports, [id].into());
    assert_eq!(north.replica().changes_since(&second), [(id, RowChange::Deleted(&new))]);

    let mut transaction = Transaction::new();
    transaction.insert_row(&LogicalPort { tag_request: Some(5000), ..port }).unwrap();
    let refused = north.transact(transaction).await;
    assert!(matches!(refused, Err(Error::Refused { .. })), "{refused:?}");

    // A restart, and a conversion to the same schema, each give a new snapshot of the same rows.
    let before = north.replica();
    node.restart("nb", Signal::SIGKILL);
    until(&north, "a new connection", |tables| tables.generation() == 2).await;
    node.sh(&format!("ovsdb-client convert unix:/run/ovn/ovnnb_db.sock {SCHEMA}"));
    let after = until(&north, "another", |tables| tables.generation() == 3).await;
    assert_eq!(after.changes_since::<LogicalSwitch>(&before), []);
    assert_eq!(after.get(switch), Some(&named("x")));
}

#[tokio::test]
async fn a_type_may_take_every_column_or_none() {
    #[derive(Deserialize)]
    struct Whole {
        #[serde(flatten)]
        columns: BTreeMap<String, serde_json::Value>,
    }
    impl Table for Whole {
        const NAME: &'static str = "NB_Global";
    }
    #[derive(Deserialize)]
    struct Bare {}
    impl Table for Bare {
        const NAME: &'static str = "Logical_Router";
    }

    let (node, endpoint) = server();
    node.sh("ovn-nbctl lr-add one");
    let north = northbound().table::<Whole>().table::<Bare>().connect(endpoint);
    north.connected().await.unwrap();
    node.sh("ovn-nbctl lr-add two -- lr-add three -- lr-del one -- set NB_Global . nb_cfg=4");
    let tables = north.refresh().await.unwrap();
    let (_, global) = tables.rows::<Whole>().next().unwrap();
    assert_eq!((&global.columns["nb_cfg"], tables.rows::<Bare>().count()), (&4.into(), 2));
}

#[tokio::test]
async fn a_database_a_table_or_a_row_that_does_not_fit_is_named() {
    #[derive(Deserialize)]
    struct Absent {}
    impl Table for Absent {
        const NAME: &'static str = "Absent";
    }
    #[derive(Deserialize)]
    struct Numbered {
        #[serde(rename = "name")]
        _name: u32,
    }
    impl Table for Numbered {
        const NAME: &'static str = "Logical_Switch";
    }

    let (node, endpoint) = server();
    node.sh("ovn-nbctl ls-add sw");
    for (spec, cause) in [
        (DatabaseSpec::new("OVN_Southbound"), "does not serve that database"),
        (northbound().table::<Absent>(), "there is no table Absent"),
        (northbound().table::<Numbered>(), "column name: invalid type: string \"sw\""),
    ] {
        let north =
            spec.options(patient().timeout(Duration::from_millis(500))).connect(endpoint.clone());
        fails_because(&north, cause).await;
        assert_eq!((north.replica().generation(), north.server()), (0, None));
    }
}
