//! Makes a bridge with two ports and two flows, prints them, and deletes it again.

use ovs_lib::flow::{Flow, FlowFilter};
use ovs_lib::ovsdb::{Client, FailMode, PortSpec};
use ovs_lib::{Bridge, BridgeSpec};

type Error = Box<dyn std::error::Error>;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let endpoint = std::env::args().nth(1).ok_or("usage: bridge ENDPOINT")?;
    let bridge = Bridge::new(Client::new(endpoint.parse()?), "br-example");
    if bridge.exists().await? {
        return Err(format!("{} already exists", bridge.name()).into());
    }
    let outcome = demonstrate(&bridge).await;
    bridge.delete().await?;
    outcome
}

async fn demonstrate(bridge: &Bridge) -> Result<(), Error> {
    let spec = BridgeSpec::default().datapath_type("netdev").fail_mode(FailMode::Secure);
    bridge.create(&spec).await?;
    let left = bridge.add_port(PortSpec::internal("example-left")).await?;
    let right = bridge.add_port(PortSpec::internal("example-right")).await?;

    let wire = |from, to| format!("in_port={from},actions=output:{to}").parse::<Flow>();
    bridge.add_flows([wire(left, right)?, wire(right, left)?]).await?;

    println!("ports: {}", bridge.port_names().await?.join(", "));
    for flow in bridge.dump_flows(&FlowFilter::all()).await? {
        println!("{flow}");
    }
    Ok(())
}
