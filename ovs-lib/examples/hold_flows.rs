//! Keeps one table of a bridge equal to the flows given, whatever others do to it.
//!
//! ```text
//! cargo run --example hold_flows -- /run/openvswitch/br0.mgmt 0 \
//!     'priority=2,tcp,tp_dst=23 actions=drop' 'priority=1 actions=NORMAL'
//! ```
//!
//! Every other flow in that table is deleted. Delete one of these with `ovs-ofctl`, and it returns.

use std::error::Error;
use std::process::ExitCode;

use ovs_lib::flow::{Flow, TableId};
use ovs_lib::openflow::{Connection, Scope};

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let Err(error) = hold(&Vec::from_iter(std::env::args().skip(1))).await;
    eprintln!("{error}");
    ExitCode::FAILURE
}

async fn hold(arguments: &[String]) -> Result<std::convert::Infallible, Box<dyn Error>> {
    let [socket, table, flows @ ..] = arguments else {
        return Err("usage: hold_flows SOCKET TABLE [FLOW]...".into());
    };
    let table = TableId(table.parse()?);
    let flows = flows.iter().map(|flow| format!("table={table},{flow}").parse());
    let flows = flows.collect::<Result<Vec<Flow>, _>>()?;
    let scope = Scope::tables([table]).excluding_learned(&flows);

    let bridge = Connection::connect_unix(socket).await?;
    // Listening starts first, so that nothing falls between a dump and the monitor.
    let mut changes = bridge.monitor_flows().await?;
    loop {
        println!("{}", bridge.sync_flows(&scope, flows.clone()).await?);
        loop {
            match changes.next().await {
                Some(change) if change.key().is_none_or(|key| scope.contains(key)) => break,
                Some(_) => {}
                None => return Err(bridge.closed().await.into()),
            }
        }
    }
}
