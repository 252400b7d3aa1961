//! What Open vSwitch says. Its database and `ovs-vswitchd` are asked apart, as either may be down.

use std::error::Error;
use std::time::Duration;

use ovs_lib::control::{self, Control};
use ovs_lib::ovsdb::Transaction;
use serde_json::{Map, Value, json};

use super::Contents;
use crate::config::{MASK, names_a_secret};
use crate::{Args, Causes, Config, OvsdbOptions, OvsdbSettings};

const DEADLINE: Duration = Duration::from_secs(5);
/// A large host's flows take longer than that.
const DUMP_DEADLINE: Duration = Duration::from_secs(30);
const MAX_DUMP: usize = 256 << 20;

const TABLES: [&str; 10] = [
    "Open_vSwitch",
    "Bridge",
    "Port",
    "Interface",
    "Controller",
    "Manager",
    "Flow_Table",
    "QoS",
    "Queue",
    "Mirror",
];

/// Each file, and the `ovs-appctl` command that fills it.
const REPORTS: [(&str, &str); 5] = [
    ("datapath", "dpif/show"),
    ("upcalls", "upcall/show"),
    ("bonds", "bond/show"),
    ("coverage", "coverage/show"),
    ("memory", "memory/show"),
];
const BRIDGE_REPORTS: [(&str, &str); 2] = [("flows", "bridge/dump-flows"), ("macs", "fdb/show")];

pub(super) async fn gather(config: Option<&Config>, args: &Args) -> Contents {
    let mut contents = Contents::default();
    let config = config.ok_or("the configuration does not say where it is");
    let Some(config) = contents.keep("the switch", config) else { return contents };
    let Some(options) = contents.keep("the switch", config.read::<OvsdbOptions>()) else {
        return contents;
    };
    let control = Control::new(args.reach(&options.ovsdb_connection.run_dir()));
    let (records, reports) = tokio::join!(records(config), reports(control));
    contents.add("switch/database.json", records.map_err(|error| Causes(&*error).to_string()));
    contents.merge(reports);
    contents
}

async fn records(config: &Config) -> Result<String, Box<dyn Error>> {
    let client = OvsdbSettings::read(config)?.connect_passively();
    let mut transaction = Transaction::new();
    let steps = TABLES.map(|table| (table, transaction.select_table(table)));
    let results = client.transact_within(DEADLINE, &transaction).await?;
    let tables = steps.map(|(table, step)| (table.to_owned(), plain(json!(results.rows(step)))));
    Ok(format!("{:#}\n", Value::Object(Map::from_iter(tables))))
}

/// The database's notation as ordinary JSON, without secrets such as an IPsec tunnel's key.
fn plain(value: Value) -> Value {
    let entry = |key: String, value| {
        let value = if names_a_secret(&key) { MASK.into() } else { plain(value) };
        (key, value)
    };
    let pair = |mut pair: Value| {
        let key = pair[0].as_str().map_or_else(|| pair[0].to_string(), String::from);
        entry(key, pair[1].take())
    };
    match value {
        Value::Object(row) => row.into_iter().map(|(column, value)| entry(column, value)).collect(),
        Value::Array(mut items) => match items.as_mut_slice() {
            [kind, Value::Array(pairs)] if kind == "map" => pairs.drain(..).map(pair).collect(),
            [kind, inner] if kind == "set" || kind == "uuid" => plain(inner.take()),
            _ => items.into_iter().map(plain).collect(),
        },
        atom => atom,
    }
}

async fn reports(control: Control) -> Contents {
    let mut contents = Contents::default();
    let cause = |error: control::Error| Causes(&error).to_string();
    let bridges = control.clone().timeout(DEADLINE).call("ofproto/list", &[]).await;
    let Some(bridges) = contents.keep("ovs-vswitchd's flows and counters", bridges.map_err(cause))
    else {
        return contents;
    };
    let mut calls = vec![("versions/ovs-vswitchd.txt".to_owned(), "version", None)];
    calls.extend(REPORTS.map(|(file, command)| (format!("switch/{file}.txt"), command, None)));
    for bridge in bridges.lines() {
        let call = |(file, command)| (format!("switch/{bridge}.{file}.txt"), command, Some(bridge));
        calls.extend(BRIDGE_REPORTS.map(call));
    }

    let control = control.timeout(DUMP_DEADLINE).max_reply(MAX_DUMP);
    let mut is_stuck = false;
    for (file, command, argument) in calls {
        if is_stuck {
            contents.add(&file, Err("ovs-vswitchd has stopped answering"));
            continue;
        }
        let answer = control.call(command, argument.as_slice()).await;
        is_stuck = matches!(answer, Err(control::Error::Timeout(_)));
        contents.add(&file, answer.map_err(cause));
    }
    contents
}
