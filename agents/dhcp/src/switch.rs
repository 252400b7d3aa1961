//! Whether the switch works, which its database alone cannot say.

use std::path::PathBuf;
use std::time::Duration;

use agent_runtime::admin::Counter;
use ovs_lib::openflow::{self, Connection};
use ovs_lib::ovsdb::Client;
use tokio::sync::watch;
use tokio::task::JoinSet;

const RETRY: Duration = Duration::from_secs(1);

/// Learns at once of the end of `ovs-vswitchd`, by holding an idle connection to the bridge.
pub(crate) struct SwitchWatch {
    pub(crate) database: Client,
    bridge: String,
    fault: watch::Receiver<Option<openflow::Error>>,
    _task: JoinSet<()>,
}

impl SwitchWatch {
    pub(crate) fn start(database: Client, bridge: String, reconnects: Counter) -> Self {
        let run_dir = database.endpoint().run_dir();
        let (faults, fault) = watch::channel(None);
        let mut task = JoinSet::new();
        task.spawn(hold(run_dir.join(format!("{bridge}.mgmt")), faults, reconnects));
        Self { database, bridge, fault, _task: task }
    }

    pub(crate) fn health(&self) -> Result<String, String> {
        let (replica, bridge) = (self.database.replica(), &self.bridge);
        if !replica.is_connected() {
            return Err(format!("the database at {} cannot be reached", self.database.endpoint()));
        }
        match (replica.bridge_named(bridge), &*self.fault.borrow()) {
            (None, _) => Err(format!("there is no bridge {bridge}")),
            (_, Some(cause)) => Err(format!("bridge {bridge} cannot be reached: {cause}")),
            (_, None) => Ok("connected".into()),
        }
    }
}

async fn hold(socket: PathBuf, fault: watch::Sender<Option<openflow::Error>>, reconnects: Counter) {
    let mut was_reached = false;
    loop {
        let cause = match Connection::connect_unix(&socket).await {
            Ok(connection) => {
                reconnects.add("bridge", std::mem::replace(&mut was_reached, true).into());
                fault.send_replace(None);
                Some(connection.closed().await)
            }
            // The switch answered, which is all that this agent needs.
            Err(openflow::Error::Version) => None,
            // If the switch's run directory is not mounted here, a missing socket is no fault.
            Err(error) => socket.with_file_name("db.sock").exists().then_some(error),
        };
        fault.send_replace(cause);
        tokio::time::sleep(RETRY).await;
    }
}
