//! Makes the switch's database listen where `ovsdb_connection` says, as upstream's agents do.
//!
//! The default address is a TCP one that a freshly installed Open vSwitch does not listen on.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use ovs_lib::ovsdb::{Client, Endpoint, Mutation, Options, Row, Transaction};
use tracing::{info, warn};

/// Long enough for a database that does listen there to have been reached.
const GRACE: Duration = Duration::from_secs(2);

/// The directory of the switch's sockets.
pub fn ovs_run_dir(database: &Endpoint) -> PathBuf {
    let beside_database = match database {
        Endpoint::Unix(socket) => socket.parent(),
        _ => None,
    };
    let default = || beside_database.unwrap_or(Path::new("/var/run/openvswitch")).to_owned();
    std::env::var_os("OVS_RUNDIR").map_or_else(default, PathBuf::from)
}

/// A client for [`ovsdb_settings`](crate::ovsdb_settings).
///
/// If its address is a loopback TCP one that does not answer, while the database's own socket does,
/// a Manager record for that address is added.
pub fn connect_ovsdb((endpoint, options): (Endpoint, Options)) -> Client {
    let client = Client::with_options(endpoint.clone(), options);
    if let Endpoint::Tcp(host, port) = &endpoint
        && let Ok(address) = host.parse::<IpAddr>()
        && address.is_loopback()
    {
        let (socket, address) = (ovs_run_dir(&endpoint).join("db.sock"), (address, *port).into());
        let mut replicas = client.subscribe();
        tokio::spawn(async move {
            tokio::select! {
                _ = replicas.wait_for(|replica| replica.is_connected()) => {}
                () = add_manager(socket, address) => {}
            }
        });
    }
    client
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
