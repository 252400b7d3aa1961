//! Entry points for the targets in `fuzz/`.

use std::time::Instant;

use tokio::net::UnixStream;

use crate::Settings;
pub use crate::features::dhcp::sample::answer as answer_dhcp;
pub use crate::features::dns_forwarder::sample::{
    read_message as read_dns_message, read_segments as read_dns_segments,
};
use crate::host::Host;

/// Writes a frame's headers as the `log` extension does.
pub fn logged_headers(frame: &[u8]) -> Option<String> {
    crate::features::headers::describe(frame)
}

/// Serves one client of the admin socket, echoing the agent's own kind of query.
pub async fn socket(client: UnixStream) -> std::io::Result<()> {
    agent_runtime::admin::fuzzing::socket::<crate::tools::Query>(client).await
}

/// Gives saved state to a new host, and returns what that host would save.
pub fn restore(settings: &Settings, state: &[u8]) -> Option<Vec<u8>> {
    let now = Instant::now();
    let mut host = Host::new(settings, now);
    host.restore(serde_json::from_slice(state).ok()?);
    host.absorb(now);
    serde_json::to_vec(&host.save()).ok()
}
