//! Entry points for the targets in `fuzz/`.

use dhcp_driver::Network;

use crate::saved::Payload;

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

/// The networks in the agent's part of a state file. They must survive being saved again.
pub fn saved(state: &[u8]) -> Vec<Network> {
    let Ok(payload) = serde_json::from_slice::<Payload>(state) else { return Vec::new() };
    let again = serde_json::to_vec(&payload).expect("what was read can be written");
    assert_eq!(serde_json::from_slice::<Payload>(&again).ok().as_ref(), Some(&payload));
    payload.networks.iter().map(|saved| Network::clone(&saved.network)).collect()
}
