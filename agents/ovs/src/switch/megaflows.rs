//! Empties the userspace datapath's cache after each change, on releases that can leave it stale.
//!
//! To change a cached flow's actions, those releases look it up by a packet that it matches. Where
//! a wider flow covers it, they change that one. The narrow flow then goes on passing or dropping
//! packets by the old rules for as long as traffic keeps it in use.

use std::io::ErrorKind::ConnectionRefused;
use std::sync::Arc;
use std::time::Duration;

use ovs_lib::control::{Control, Error};
use tokio::sync::Notify;
use tokio::time::sleep;
use tracing::warn;

/// Changes that come within this time share one purge, which costs each cached flow an upcall.
const DELAY: Duration = Duration::from_millis(500);

/// It never returns.
pub(super) async fn keep_true(control: Control, changed: Arc<Notify>) {
    let mut has_warned = false;
    loop {
        changed.notified().await;
        sleep(DELAY).await;
        let outcome = match purge_if_faulty(&control).await {
            // A switch that has gone has taken its cache along.
            Err(Error::Unreachable { source, .. }) if source.kind() == ConnectionRefused => Ok(()),
            outcome => outcome,
        };
        if let (Err(error), false) = (&outcome, has_warned) {
            warn!("the switch may keep cached flows that are out of date: {error}");
        }
        has_warned = outcome.is_err();
        if matches!(outcome, Err(Error::Timeout(_))) {
            changed.notify_one();
        }
    }
}

async fn purge_if_faulty(control: &Control) -> Result<(), Error> {
    // The switch may have been upgraded since the last time.
    if is_faulty(&control.call("version", &[]).await?) {
        // A purge skips any flow that a revalidator holds, so their round must end first.
        match control.call("revalidator/wait", &[]).await {
            // A switch with two datapaths will not wait.
            Ok(_) | Err(Error::Refused { .. }) => {}
            Err(error) => return Err(error),
        }
        control.call("revalidator/purge", &[]).await?;
    }
    Ok(())
}

fn is_faulty(version: &str) -> bool {
    let numbers = version.split(|c: char| !c.is_ascii_digit()).filter_map(|it| it.parse().ok());
    matches!(Vec::<u32>::from_iter(numbers)[..], [3, 0, ..5, ..] | [3, 1, ..3, ..])
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_releases_without_the_fix_are_purged() {
        let is_faulty = |release| {
            super::is_faulty(&format!("ovs-vswitchd (Open vSwitch) {release}\nDPDK 22.11.1\n"))
        };
        assert_eq!(["3.0.4", "3.1.0", "3.1.2"].map(is_faulty), [true; 3]);
        assert_eq!(["3.0.5", "3.1.3", "3.2.0", "4.0.0"].map(is_faulty), [false; 4]);
    }
}
