//! Reads and writes the state file's [seal](crate::database::seal).

use std::cell::RefCell;
use std::time::Duration;

use agent_runtime::saved::Seal;
use ovs_lib::ovsdb::{self, Client};

use super::{Switch, wait_for};
use crate::config::Layout;
use crate::database::seal;

/// A database that hangs must not hold up the flows for longer.
const LIMIT: Duration = Duration::from_secs(1);

impl Switch {
    /// Waits for the database for as long as it takes. Meanwhile, `wait_reason` says so.
    pub(crate) async fn read_seal(
        database: &Client,
        layout: &Layout,
        wait_reason: &RefCell<String>,
    ) -> Option<String> {
        let read = async || {
            let Some((select, step)) = seal::read(&database.connected().await?, layout) else {
                return Ok(None);
            };
            database.transact(select).await.map(|results| seal::found(&results, step))
        };
        wait_for(wait_reason, "Open vSwitch", read).await
    }

    pub(super) async fn write_seal(
        &self,
        seal: Option<&Seal>,
        is_durable: bool,
    ) -> Result<(), ovsdb::Error> {
        let replica = self.database.replica();
        let transaction = match seal {
            _ if !replica.is_connected() => None,
            Some(seal) => seal::place(&replica, &self.layout, seal.as_str()),
            None => Some(seal::withdraw()),
        };
        let mut transaction = transaction.ok_or(ovsdb::Error::Disconnected)?;
        if is_durable {
            transaction.durable();
        }
        self.database.transact_within(LIMIT, &transaction).await.map(drop)
    }
}
