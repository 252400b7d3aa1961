//! When a state file is written, beside a daemon's loop.

use std::io;
use std::time::{Duration, SystemTime};

use serde::Serialize;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::Instant;
use tracing::{info, warn};

use super::{Seal, StateFile};

/// State is saved once it has not changed for so long. The next change would only unseal a file
/// that was written sooner.
const QUIET: Duration = Duration::from_millis(100);
/// The bytes a second that a busy host writes in the long run, and for how long they are saved up.
const RATE: f64 = 64.0 * 1024.0;
const BURST: Duration = Duration::from_secs(512);
/// How long a file that is still good may lack what has happened since.
const REFRESH_DELAY: Duration = Duration::from_secs(30);
/// Saves are at least so far apart, but for a few in a row. Otherwise a spell of changes would use
/// up the bytes, and leave the host without a file just when it has grown.
const SPACING: Duration = Duration::from_secs(1);
const SPACING_BURST: Duration = Duration::from_secs(4);
const RETRY: Duration = Duration::from_secs(5);
/// How often the file's time is moved on while its state is current.
const TOUCH_INTERVAL: Duration = Duration::from_secs(30);

/// Writes a [`StateFile`] on another thread, and says when that is due.
///
/// Tell it of each [change](Self::changed). When it [is due](Self::due), [start](Self::start) a
/// save, and store the seal that [`finished`](Self::finished) gives.
#[derive(Debug)]
pub struct Saver {
    file: StateFile,
    /// When to save, if the state has changed since the last save began.
    due: Option<Instant>,
    /// When to save even if it has not.
    refresh_at: Option<Instant>,
    /// When all that was written has been paid for, at the rate.
    paid_at: Instant,
    /// When the saves so far would have ended, had they been evenly spaced.
    spaced_until: Instant,
    touched_at: Instant,
    job: Option<JoinHandle<io::Result<(Seal, usize)>>>,
    has_failed: bool,
}

impl Saver {
    /// A saver with nothing to save yet.
    pub fn new(file: StateFile) -> Self {
        let now = Instant::now();
        Self {
            file,
            due: None,
            refresh_at: None,
            paid_at: now,
            spaced_until: now,
            touched_at: now,
            job: None,
            has_failed: false,
        }
    }

    /// Its file.
    pub fn file(&self) -> &StateFile {
        &self.file
    }

    /// Notes that the state has changed. A save that is under way will give no seal.
    pub fn changed(&mut self) {
        self.due = Some(self.after(QUIET));
    }

    /// Notes that the state has changed in a way that leaves the file good. It is saved in a while.
    pub fn refresh(&mut self) {
        self.refresh_at = self.refresh_at.or_else(|| Some(self.after(REFRESH_DELAY)));
    }

    /// Has a [refresh](Self::refresh) that is due wait another while.
    pub fn put_off_refresh(&mut self) {
        self.refresh_at = Some(self.after(REFRESH_DELAY));
    }

    fn after(&self, delay: Duration) -> Instant {
        let now = Instant::now();
        let beyond = |then: Instant, burst| then.saturating_duration_since(now + burst);
        now + delay.max(beyond(self.paid_at, BURST)).max(beyond(self.spaced_until, SPACING_BURST))
    }

    /// When to start the next save.
    pub fn due(&self) -> Option<std::time::Instant> {
        self.due.or(self.refresh_at).filter(|_| self.job.is_none()).map(Instant::into_std)
    }

    /// Starts to save state that was the server's `age` ago. No other save may be under way.
    pub fn start(&mut self, state: impl Serialize + Send + 'static, age: Duration) {
        let (file, current_at) = (self.file.clone(), ago(age));
        (self.due, self.refresh_at, self.touched_at) = (None, None, Instant::now());
        self.spaced_until = self.spaced_until.max(self.touched_at) + SPACING;
        self.job = Some(spawn_blocking(move || file.write(&state, current_at)));
    }

    /// Whether a save is under way.
    pub fn is_saving(&self) -> bool {
        self.job.is_some()
    }

    /// Waits for a save to end, or for ever if there is none. Gives the seal, unless the state has
    /// changed meanwhile or the save has failed and will be repeated. It is cancel safe.
    pub async fn finished(&mut self) -> Option<Seal> {
        let Some(job) = &mut self.job else { return std::future::pending().await };
        let outcome = job.await.unwrap_or_else(|error| Err(error.into()));
        let (now, path) = (Instant::now(), self.file.path().display());
        self.job = None;
        match (std::mem::replace(&mut self.has_failed, outcome.is_err()), &outcome) {
            (false, Err(error)) => warn!("cannot save to {path}, and will try again: {error}"),
            (true, Ok(_)) => info!("{path} can be written again"),
            _ => {}
        }
        let Ok((seal, size)) = outcome else {
            self.due = Some(now + RETRY);
            return None;
        };
        self.paid_at = self.paid_at.max(now) + Duration::from_secs_f64(size as f64 / RATE);
        self.due.is_none().then_some(seal)
    }

    /// Notes that the state is the server's at this moment, which now and then reaches the file's
    /// time. Returns when to say so again.
    pub fn confirm(&mut self) -> std::time::Instant {
        let now = Instant::now();
        if now >= self.touched_at + TOUCH_INTERVAL {
            self.touched_at = now;
            if self.due.is_none() && self.job.is_none() {
                let file = self.file.clone();
                // A file that is not touched only seems older than it is.
                spawn_blocking(move || file.touch(SystemTime::now()));
            }
        }
        (self.touched_at + TOUCH_INTERVAL).into_std()
    }

    /// Deletes the file, for a daemon that cannot withdraw its seal. Call [`changed`](Self::changed)
    /// first.
    pub async fn discard(&mut self) -> io::Result<()> {
        if self.is_saving() {
            self.finished().await;
        }
        let file = self.file.clone();
        spawn_blocking(move || file.remove()).await?
    }
}

fn ago(age: Duration) -> SystemTime {
    SystemTime::now().checked_sub(age).unwrap_or(SystemTime::UNIX_EPOCH)
}
