//! Taking turns at the broker or the server.
//!
//! After a broker restart every host has its queues to declare, and then a whole resync to do. If all
//! began at once, their requests would time out in a queue and be made again, and new ports' calls
//! would wait behind them. Hosts cannot see each other, but each can see the queue, in the time that an
//! empty request takes. So a host begins when that is short, and otherwise backs off at random, as
//! stations on a shared medium do.

use std::time::Duration;

use net_support::Backoff;
use tokio::time::{Instant, sleep};
use tracing::info;

use crate::Error;

/// The limit on a prompt answer grows by the time waited, divided by this, so a peer that is always
/// slow is not waited for for ever.
const LENIENCE: u32 = 200;
/// Until then the limit only doubles. The hosts that wait keep the queue at their limit, and in a
/// server that serves many calls at once, a real one takes many times as long as an empty one.
const STRICT_FOR: Duration = Duration::from_secs(3600);
/// The first wait is up to this many times the delay that was seen, and each later one twice the last.
const FIRST_WAIT: u32 = 4;
/// At this, a thousand waiting hosts make some 17 empty requests a second.
const LONGEST_WAIT: Duration = Duration::from_secs(120);
/// For requests that reach no one, and so burden no one.
const RETRY: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(5));

/// Waits until `probe` says that `peer` has answered within `prompt`, or fails with [`Error::Closed`].
pub(crate) async fn wait_for_room<F: Future<Output = Result<Duration, Error>>>(
    peer: &str,
    prompt: Duration,
    probe: impl Fn() -> F,
) {
    let (mut first_answer, mut window, mut failures) = (None, Duration::ZERO, 0u32);
    loop {
        let delay = match probe().await {
            Ok(delay) => delay,
            Err(Error::Closed) => return,
            Err(_) => {
                failures = failures.saturating_add(1);
                sleep(RETRY.delay(failures)).await;
                continue;
            }
        };
        let waited = first_answer.get_or_insert_with(Instant::now).elapsed();
        let slack = (waited / LENIENCE).min(prompt) + waited.saturating_sub(STRICT_FOR) / LENIENCE;
        if delay <= prompt + slack {
            return;
        }
        if window.is_zero() {
            info!("the {peer} took {delay:.1?} to answer, so this host waits until it has room");
        }
        window = (2 * window).max(FIRST_WAIT * delay).min(LONGEST_WAIT);
        sleep(window.mul_f64(fastrand::f64())).await;
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use futures_util::future::join_all;
    use tokio::sync::Mutex;

    use super::*;

    const fn ms(millis: u64) -> Duration {
        Duration::from_millis(millis)
    }

    /// How long a host waits for a server whose every answer takes `delay`.
    async fn wait_with(delay: Duration, outcome: Result<(), Error>) -> Duration {
        let start = Instant::now();
        wait_for_room("server", ms(1000), || async {
            sleep(delay).await;
            outcome.clone().map(|()| delay)
        })
        .await;
        start.elapsed()
    }

    #[tokio::test(start_paused = true)]
    async fn a_prompt_server_is_not_waited_for_and_a_slow_one_not_for_ever() {
        fastrand::seed(1);
        assert_eq!(wait_with(ms(5), Ok(())).await, ms(5));
        assert_eq!(wait_with(ms(0), Err(Error::Closed)).await, ms(0));
        let waited = wait_with(ms(2000), Ok(())).await.as_secs();
        assert!((200..=324).contains(&waited), "{waited}");
        let waited = wait_with(ms(3000), Ok(())).await.as_secs();
        assert!((3800..=3930).contains(&waited), "{waited}");
    }

    #[tokio::test(start_paused = true)]
    async fn a_server_that_is_away_gives_no_turn_until_it_is_back() {
        let back = Instant::now() + Duration::from_secs(600);
        let away = || Error::NoServer("q-plugin".into());
        wait_for_room("server", ms(1000), || async {
            (Instant::now() >= back).then_some(ms(1)).ok_or_else(away)
        })
        .await;
        assert!(Instant::now() >= back && back.elapsed() <= Duration::from_secs(5));
    }

    #[tokio::test(start_paused = true)]
    async fn a_thousand_hosts_keep_the_queue_short_and_the_server_busy() {
        fastrand::seed(1);
        let (server, slowest, start) = (Mutex::new(()), Cell::new(Duration::ZERO), Instant::now());
        let call = |cost| {
            let (server, slowest) = (&server, &slowest);
            async move {
                let asked = Instant::now();
                let _serving = server.lock().await;
                sleep(cost).await;
                slowest.set(slowest.get().max(asked.elapsed()));
                Ok(asked.elapsed())
            }
        };
        let host = |number: u64| async move {
            sleep(ms(5 * number)).await;
            wait_for_room("server", ms(1000), || call(ms(2))).await;
            call(ms(300)).await
        };
        join_all((0..1000).map(host)).await;
        // With no turns, the last call would wait for 295 s.
        assert!(slowest.get() < Duration::from_secs(30), "{:?}", slowest.get());
        assert!(start.elapsed() < Duration::from_secs(480), "{:?}", start.elapsed());
    }
}
