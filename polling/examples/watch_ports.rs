//! Prints the VIFs of a bridge as they come, change and go.

use std::time::Duration;

use ovs_polling::ovsdb::Client;
use ovs_polling::{MonitorPolling, PollingManager, PortTracker, Scan};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [endpoint, bridge] = &arguments[..] else {
        return Err("usage: watch_ports ENDPOINT BRIDGE".into());
    };
    let client = Client::new(endpoint.parse()?);
    client.connected().await?;

    let (interval, respawn_interval) = (Duration::from_secs(2), Duration::from_secs(30));
    let mut polling = MonitorPolling::new(client.clone(), interval, respawn_interval);
    let mut tracker = PortTracker::new();
    loop {
        polling.wait().await;
        let diff = tracker.begin(Scan::of(&client.replica(), [bridge]));
        for vif in diff.changed() {
            println!("{}: {}, ofport {:?}, tag {:?}", vif.id, vif.name, vif.ofport, vif.vlan.tag);
        }
        for id in diff.removed.keys() {
            println!("{id}: removed");
        }
        tracker.complete();
        polling.polling_completed();
    }
}
