//! Keeps the flows that `ovs-ctl restart` restores, which is how packages upgrade the switch.
//!
//! The switch ignores its controllers while `flow-restore-wait` is set. When that ends, each bridge
//! gains a first primary controller, and that deletes all of its flows. A service controller
//! connects just the same and deletes nothing, so ours are turned into those. They stay so, since
//! turning one back would delete the flows after all. Neutron's agent keeps a controller that it finds.

use std::time::Duration;

use ovs_lib::ovsdb::{self, Batch, Client, ControllerRow, Endpoint, Replica};
use tracing::{info, warn};

use crate::config::{BridgeId, Layout};
use crate::database::bridge_row;

const SERVICE: &str = "service";
/// The flag is set for some tenths of a second, soon after the database is back.
const RETRY: Duration = Duration::from_millis(50);

fn controllers<'a>(
    replica: &'a Replica,
    layout: &Layout,
    bridge: BridgeId,
) -> impl Iterator<Item = &'a ControllerRow> + use<'a> {
    bridge_row(replica, layout, bridge).into_iter().flat_map(|row| replica.controllers_of(row))
}

fn is_service(controller: &ControllerRow) -> bool {
    controller.kind.as_deref() == Some(SERVICE)
}

/// It never returns.
pub(super) async fn watch(database: Client, layout: Layout) {
    let mut replicas = database.subscribe();
    loop {
        tokio::select! {
            () = attend(&database, &layout) => {}
            _ = replicas.wait_for(|replica| !replica.is_connected()) => {}
        }
        // The database listens on its managers' addresses only once the restart is over.
        let socket = Endpoint::Unix(database.endpoint().run_dir().join("db.sock"));
        let local = Client::with_options(socket, ovsdb::Options::default().max_backoff(RETRY));
        tokio::select! {
            () = attend(&local, &layout) => {}
            _ = replicas.wait_for(Replica::is_connected) => {}
        }
    }
}

async fn attend(database: &Client, layout: &Layout) {
    let mut replicas = database.subscribe();
    loop {
        let batch = demotion(&replicas.borrow_and_update(), layout);
        if !batch.is_empty() {
            match database.commit(batch).await {
                Ok(_) => info!("the switch is being restarted with its flows, and will keep them"),
                Err(error) => warn!("the restarting switch will need its flows again: {error}"),
            }
        }
        if replicas.changed().await.is_err() {
            return std::future::pending().await;
        }
    }
}

fn demotion(replica: &Replica, layout: &Layout) -> Batch {
    let flag = replica.root().and_then(|root| root.other_config.get("flow-restore-wait"));
    let mut batch = Batch::new();
    if replica.is_connected() && flag.is_some_and(|value| value == "true") {
        for (id, _) in layout.bridges.iter() {
            for controller in controllers(replica, layout, id).filter(|it| !is_service(it)) {
                batch.edit(controller.id).set("type", SERVICE);
            }
        }
    }
    batch
}
