//! Entry points for the targets in `fuzz/`.

use tokio::net::UnixStream;

pub use crate::features::dhcp::sample::answer as answer_dhcp;
pub use crate::features::dns_forwarder::sample::{
    read_message as read_dns_message, read_segments as read_dns_segments,
};

/// Writes a frame's headers as the `log` extension does.
pub fn logged_headers(frame: &[u8]) -> Option<String> {
    crate::features::headers::describe(frame)
}

/// Serves one client of the admin socket, echoing the agent's own kind of query.
pub async fn socket(client: UnixStream) -> std::io::Result<()> {
    agent_runtime::admin::fuzzing::socket::<crate::tools::Query>(client).await
}
