//! Follows the logical ports in OVN's northbound database, through changes of its leader.
//!
//! ```text
//! cargo run --example ovn_ports -- tcp:192.0.2.1:6641,tcp:192.0.2.2:6641,tcp:192.0.2.3:6641
//! ```

use std::error::Error;

use ovs_lib::ovsdb::{DatabaseSpec, RowChange, Servers, Table, Tables};
use serde::Deserialize;

/// Only these columns are sent by the server.
#[derive(Deserialize, PartialEq)]
struct LogicalPort {
    name: String,
    addresses: Vec<String>,
    up: Option<bool>,
}

impl Table for LogicalPort {
    const NAME: &'static str = "Logical_Switch_Port";
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let servers: Servers = std::env::args().nth(1).ok_or("usage: ovn_ports SERVERS")?.parse()?;
    let north = DatabaseSpec::new("OVN_Northbound").table::<LogicalPort>().connect(servers);
    north.connected().await?;

    let mut seen = Tables::default();
    let mut updates = north.subscribe();
    loop {
        let tables = updates.borrow_and_update().clone();
        if tables.generation() != seen.generation()
            && let Some(server) = north.server()
        {
            println!("following {server}");
        }
        for (_, change) in tables.changes_since::<LogicalPort>(&seen) {
            let (verb, port) = match change {
                RowChange::Added(port) => ("added", port),
                RowChange::Modified { new, .. } => ("changed", new),
                RowChange::Deleted(port) => ("deleted", port),
            };
            let state = if port.up == Some(true) { "up" } else { "down" };
            println!("{verb} {}: {state}, {:?}", port.name, port.addresses);
        }
        seen = tables;
        updates.changed().await?;
    }
}
