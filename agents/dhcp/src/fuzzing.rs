//! Entry points for the targets in `fuzz/`.

use dhcp_driver::Network;

/// The networks in a result of `get_active_networks_info`, with their ports but no servers.
pub fn networks(result: &[u8]) -> Vec<Network> {
    let listing = crate::rpc::listing(serde_json::from_slice(result).unwrap_or_default());
    let networks = listing.unwrap_or_default().networks.into_iter().map(|snapshot| {
        let mut network = snapshot.info.network;
        network.ports.extend(snapshot.ports.into_iter().map(|record| record.port));
        network
    });
    networks.collect()
}
