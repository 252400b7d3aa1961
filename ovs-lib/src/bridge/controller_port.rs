//! Holding the port that bridges dial as their controller.

use std::collections::HashMap;
use std::net::SocketAddr;

use tokio::sync::watch;

use crate::openflow::{Connection, Listener};

/// Far more than a host has bridges. It bounds what a local process can make this one hold.
const MAX_CONNECTIONS: usize = 256;

/// A controller port, and the connections that bridges have made to it.
///
/// Whoever holds the port controls the bridges that dial it. Clones share the port, which is
/// released after the last is dropped. At most 256 connections are kept.
#[derive(Debug, Clone)]
pub struct ControllerPort {
    address: SocketAddr,
    /// By datapath id.
    accepted: watch::Receiver<HashMap<u64, Connection>>,
}

impl ControllerPort {
    /// Starts accepting connections in the background.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    pub fn new(listener: Listener) -> Self {
        let address = listener.local_addr();
        let (sender, accepted) = watch::channel(HashMap::new());
        tokio::spawn(accept(listener, sender));
        Self { address, accepted }
    }

    /// The address that is held.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// The open connection from the bridge with this datapath id, if there is one.
    pub fn connection(&self, datapath_id: u64) -> Option<Connection> {
        let accepted = self.accepted.borrow();
        accepted.get(&datapath_id).filter(|connection| !connection.is_closed()).cloned()
    }
}

async fn accept(mut listener: Listener, accepted: watch::Sender<HashMap<u64, Connection>>) {
    loop {
        let connection = tokio::select! {
            connection = listener.accept() => connection,
            () = accepted.closed() => return,
        };
        accepted.send_modify(|accepted| {
            accepted.retain(|_, held| !held.is_closed());
            if accepted.len() < MAX_CONNECTIONS {
                accepted.insert(connection.datapath_id(), connection);
            }
        });
    }
}
