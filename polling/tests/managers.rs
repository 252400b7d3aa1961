//! The managers' timing, on a paused clock and without a server.

use std::time::Duration;

use ovs_lib::ovsdb::{Client, Endpoint};
use ovs_polling::{AlwaysPoll, MonitorPolling, PollingManager, Reason};
use tokio::time::{Instant, timeout};

const INTERVAL: Duration = Duration::from_secs(2);

/// Checks a manager that should poll at every interval, giving `reason`.
async fn polls_steadily(mut polling: Box<dyn PollingManager>, reason: Reason) {
    let start = Instant::now();
    assert_eq!((polling.wait().await, start.elapsed()), (Reason::Forced, Duration::ZERO));
    polling.polling_completed();
    assert!(polling.is_polling_required());
    assert_eq!((polling.wait().await, start.elapsed()), (reason, INTERVAL));
    polling.polling_completed();

    // A wait that keeps being cancelled still ends on time.
    while timeout(INTERVAL / 8, polling.wait()).await.is_err() {
        assert!(start.elapsed() <= 2 * INTERVAL);
    }
    assert_eq!(start.elapsed(), 2 * INTERVAL);

    polling.force_polling();
    assert_eq!((polling.wait().await, start.elapsed()), (Reason::Forced, 2 * INTERVAL));
    assert_eq!((polling.wait().await, start.elapsed()), (reason, 3 * INTERVAL));
}

#[tokio::test(start_paused = true)]
async fn always_poll_runs_every_interval_and_when_forced() {
    polls_steadily(Box::new(AlwaysPoll::new(INTERVAL)), Reason::Interval).await;
}

#[tokio::test(start_paused = true)]
async fn the_monitor_fails_open_while_it_has_no_server() {
    let empty = tempfile::tempdir().unwrap();
    let client = Client::new(Endpoint::Unix(empty.path().join("db.sock")));
    let polling = MonitorPolling::new(client, INTERVAL, Duration::ZERO);
    polls_steadily(Box::new(polling), Reason::MonitorDown).await;
}
