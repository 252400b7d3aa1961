//! Requests on the admin socket, and to the HTTP probes.

use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::runtime::{Builder, Runtime};

/// The agent reads no more of a request.
const MAX_REQUEST: usize = 8192;

thread_local! {
    static RUNTIME: Runtime = Builder::new_current_thread().enable_all().build().unwrap();
}

/// Every request gets one well-formed response, wherever its packets are cut.
pub(crate) fn http(input: &[u8]) -> bool {
    let status = |cut| {
        let (first, second): (&[u8], &[u8]) = input.split_at(cut);
        let mut written = Vec::new();
        let client = tokio::io::join(first.chain(second), &mut written);
        RUNTIME.with(|it| it.block_on(agent_runtime::admin::fuzzing::http(client))).unwrap();

        let response = String::from_utf8(written).unwrap();
        let (head, body) = response.split_once("\r\n\r\n").unwrap();
        let is_head = input.trim_ascii_start().starts_with(b"HEAD ") && body.is_empty();
        assert!(is_head || head.contains(&format!("Content-Length: {}\r\n", body.len())), "{head}");
        head.strip_prefix("HTTP/1.1 ").unwrap()[..3].to_owned()
    };
    let whole = status(0);
    for cut in [input.len() / 2, input.len().saturating_sub(1)] {
        assert_eq!(status(cut), whole, "a cut at {cut} counted");
    }
    whole == "200"
}

/// Every request gets an answer or a refusal, and a query means the same when a client writes it.
pub(crate) fn socket(input: &[u8]) -> bool {
    let Ok(reply) = exchange(input) else { return false };
    if let Some(query) = reply["json"].get("query") {
        let request = json!({"query": query}).to_string();
        assert!(request.len() > MAX_REQUEST || exchange(request.as_bytes()).as_ref() == Ok(&reply));
    }
    true
}

fn exchange(request: &[u8]) -> Result<Value, String> {
    let exchange = async {
        let (mut client, server) = UnixStream::pair().unwrap();
        // No more than the socket holds, since nobody reads yet.
        client.write_all(&request[..request.len().min(2 * MAX_REQUEST)]).await.unwrap();
        client.shutdown().await.unwrap();
        neutron_ovs_agent::fuzzing::socket(server).await.unwrap();
        let mut reply = Vec::new();
        // If part of the request was left unread, a reset follows the reply.
        let _ = client.read_to_end(&mut reply).await;
        reply
    };
    serde_json::from_slice(&RUNTIME.with(|it| it.block_on(exchange))).unwrap()
}
