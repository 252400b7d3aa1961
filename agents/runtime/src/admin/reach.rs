//! The first step of every dry run.

use std::time::Duration;

use agent_rpc::{StateClient, Transport};
use ovs_lib::ovsdb::{Client, Replica};

use super::Findings;

const SERVER_DEADLINE: Duration = Duration::from_secs(15);

impl Findings {
    /// Returns the switch's database, if both it and the server answer. A failure of either is
    /// added to the problems.
    pub async fn reach(&mut self, transport: &Transport, database: &Client) -> Option<Replica> {
        let server = StateClient::new(transport, SERVER_DEADLINE);
        let (replica, is_alive) = tokio::join!(database.connected(), server.has_alive_server());
        let fault = match is_alive {
            Ok(true) => None,
            Ok(false) => Some("the server cannot reach its database".to_owned()),
            Err(error) => Some(format!("the server: {error}")),
        };
        self.problems.extend(replica.as_ref().err().map(|error| format!("the switch: {error}")));
        self.problems.extend(fault.clone());
        replica.ok().filter(|_| fault.is_none())
    }
}
