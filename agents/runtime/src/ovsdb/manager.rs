//! Makes the switch's database listen where `ovsdb_connection` says, as upstream's agents do.
//!
//! The default address is a TCP one that a freshly installed Open vSwitch does not listen on.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use ovs_lib::ovsdb::{Client, Endpoint, Mutation, Row, Transaction};
use tracing::{info, warn};

/// Long enough for a database that does listen there to have been reached.
const GRACE: Duration = Duration::from_secs(2);

/// Watches a new client, and adds a Manager record if it needs one.
pub(super) fn ensure_listener(client: &Client) {
    let endpoint = client.endpoint();
    if let Endpoint::Tcp(host, port) = endpoint
        && let Ok(address) = host.parse::<IpAddr>()
        && address.is_loopback()
    {
        let (socket, address) = (endpoint.run_dir().join("db.sock"), (address, *port).into());
        let mut replicas = client.subscribe();
        tokio::spawn(async move {
            tokio::select! {
                _ = replicas.wait_for(|replica| replica.is_connected()) => {}
                () = add_manager(socket, address) => {}
            }
        });
    }
}

async fn add_manager(socket: PathBuf, address: SocketAddr) {
    while !socket.exists() {
        tokio::time::sleep(GRACE).await;
    }
    tokio::time::sleep(GRACE).await;
    let local = Client::new(Endpoint::Unix(socket));
    while local.connected().await.is_err() {}
    // Both listeners may have come up together, while the other client was backing off.
    if tokio::net::TcpStream::connect(address).await.is_ok() {
        return;
    }
    let host =
        if address.is_ipv6() { format!("[{}]", address.ip()) } else { address.ip().to_string() };
    let mut transaction = Transaction::new();
    let manager = transaction
        .insert("Manager", Row::new().with("target", format!("ptcp:{}:{host}", address.port())));
    transaction.mutate("Open_vSwitch", [], [Mutation::insert("manager_options", manager)]);
    match local.transact(transaction).await {
        Ok(_) => info!("asked the switch's database to listen on {address}"),
        Err(error) => warn!("cannot ask the switch's database to listen on {address}: {error}"),
    }
}
