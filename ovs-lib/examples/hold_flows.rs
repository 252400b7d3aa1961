//! Keeps one table of a bridge equal to the flows given, whatever others do to it.
//!
//! ```text
//! cargo run --example hold_flows -- unix:/run/openvswitch/db.sock br0 0 \
//!     'priority=2,tcp,tp_dst=23 actions=drop' 'priority=1 actions=NORMAL'
//! ```
//!
//! Every other flow in that table is deleted. Delete one of these with `ovs-ofctl`, or restart the
//! switch, and it returns.

use std::error::Error;
use std::process::ExitCode;

use ovs_lib::Bridge;
use ovs_lib::flow::{Flow, Ledger, TableId};
use ovs_lib::openflow::Scope;
use ovs_lib::ovsdb::Client;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let Err(error) = hold(&Vec::from_iter(std::env::args().skip(1))).await;
    eprintln!("{error}");
    ExitCode::FAILURE
}

async fn hold(arguments: &[String]) -> Result<std::convert::Infallible, Box<dyn Error>> {
    let [database, bridge, table, flows @ ..] = arguments else {
        return Err("usage: hold_flows ENDPOINT BRIDGE TABLE [FLOW]...".into());
    };
    let table = TableId(table.parse()?);
    let flows = flows.iter().map(|flow| format!("table={table},{flow}").parse());
    let mut ledger = Ledger::default();
    ledger.set((), flows.collect::<Result<Vec<Flow>, _>>()?);

    let bridge = Bridge::new(Client::new(database.parse()?), bridge);
    let mut reconciler = bridge.reconciler(Scope::tables([table]));
    loop {
        match reconciler.write(&mut ledger).await {
            Ok(written) => println!("{} changes", written.changes),
            Err(error) if error.is_disconnect() => println!("waiting for the bridge"),
            Err(error) => return Err(error.into()),
        }
        reconciler.changed().await;
    }
}
