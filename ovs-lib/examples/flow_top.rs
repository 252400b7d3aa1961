//! Shows a bridge's busiest flows, once a second.
//!
//! ```text
//! cargo run --example flow_top -- /run/openvswitch/br-int.mgmt [ROWS]
//! ```

use std::collections::HashMap;
use std::error::Error;
use std::io::IsTerminal;
use std::time::{Duration, Instant};

use ovs_lib::flow::{FlowFilter, FlowKey};
use ovs_lib::openflow::{Connection, FlowStats};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let socket = arguments.next().ok_or("usage: flow_top SOCKET [ROWS]")?;
    let rows = arguments.next().map_or(Ok(20), |rows| rows.parse())?;
    let bridge = Connection::connect_unix(socket).await?;
    let names = bridge.names().await?;

    let (mut then, mut before) = (Instant::now(), dump(&bridge).await?);
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let (now, flows) = (Instant::now(), dump(&bridge).await?);
        let seconds = (now - then).as_secs_f64();
        let mut busiest = Vec::from_iter(flows.iter().map(|(key, stats)| {
            // A flow that was deleted and added again counts from zero.
            let old = before.get(key).filter(|old| old.packets <= stats.packets);
            let (packets, bytes) = old.map_or((0, 0), |old| (old.packets, old.bytes));
            (stats.packets - packets, stats.bytes.saturating_sub(bytes), stats)
        }));
        busiest.sort_by_key(|&(packets, _, stats)| std::cmp::Reverse((packets, stats.packets)));

        if std::io::stdout().is_terminal() {
            print!("\x1b[H\x1b[2J");
        }
        println!("{:>10} {:>10} {:>12}  {} flows", "packets/s", "kbit/s", "packets", flows.len());
        for (packets, bytes, stats) in busiest.into_iter().take(rows) {
            let (rate, kilobits) = (packets as f64 / seconds, bytes as f64 / 125.0 / seconds);
            let flow = names.display_flow(&stats.flow);
            println!("{rate:>10.1} {kilobits:>10.1} {:>12}  {flow}", stats.packets);
        }
        (then, before) = (now, flows);
    }
}

async fn dump(bridge: &Connection) -> Result<HashMap<FlowKey, FlowStats>, Box<dyn Error>> {
    let flows = bridge.dump_flow_stats(&FlowFilter::all()).await?;
    Ok(flows.into_iter().map(|stats| (stats.flow.key.clone(), stats)).collect())
}
