//! Keeps the state file, and its seal in the switch, in step with the host.

use std::time::{Duration, Instant};

use agent_runtime::Causes;
use agent_runtime::saved::{Restored, Saver, Seal, StateFile, Unusable};
use net_support::Backoff;
use tokio::time::timeout;
use tracing::{debug, error, info};

use super::{LiveDataplane, now};
use crate::host::{Host, SavedState};

/// A disk that hangs must not hold up a revocation for longer.
const DISCARD_LIMIT: Duration = Duration::from_secs(1);

pub(crate) struct Keeper {
    saver: Saver,
    /// Whether the switch may have a seal, and whether there may be a file that it names.
    may_be_sealed: bool,
    may_have_file: bool,
    /// The file's seal while it is up to date, and whether the switch has been given that.
    seal: Option<Seal>,
    is_placed: bool,
    retry: Backoff,
    /// How old the state was at some moment.
    age: (Duration, Instant),
    /// While the state is the server's, when the file is next to be told so.
    next_confirmation: Option<Instant>,
}

impl Keeper {
    /// Gives the host the file's state, if the switch has its seal. `read_seal` is called only if
    /// there is a file.
    pub(crate) async fn start(
        file: StateFile,
        host: &mut Host,
        read_seal: impl AsyncFnOnce() -> Option<String>,
    ) -> Self {
        let (mut saver, mut first_age) = (Saver::new(file), Duration::ZERO);
        if let Some(Restored { state, seal, age, .. }) = saver.file().load::<SavedState>() {
            if read_seal().await.as_deref() == Some(seal.as_str()) {
                let seconds = age.as_secs();
                info!("working from saved state that is {seconds} s old, until the server answers");
                host.restore(state);
                first_age = age;
                // The host may have rebooted, and setting up its bridges may break the seal.
                saver.changed();
            } else {
                saver.file().set_aside(&Unusable::Unsealed);
            }
        }
        Self {
            saver,
            may_be_sealed: true,
            may_have_file: true,
            seal: None,
            is_placed: false,
            retry: Backoff::default(),
            age: (first_age, now()),
            next_confirmation: None,
        }
    }

    /// How long ago the state was last known to be the server's.
    pub(crate) fn age(&self) -> Duration {
        let (age, then) = self.age;
        if self.next_confirmation.is_some() { Duration::ZERO } else { age + (now() - then) }
    }

    /// Makes sure that no start uses the file, if the host has newer state. Call it before that
    /// state can reach the switch.
    pub(super) async fn unseal(&mut self, host: &mut Host, switch: &mut impl LiveDataplane) {
        if host.take_new_statuses() {
            self.saver.refresh();
        }
        if !host.take_unsaved() {
            return;
        }
        self.saver.changed();
        self.seal = None;
        #[cfg(test)]
        if crate::simulation::is_sabotaged("unsealing") {
            return;
        }
        if !(self.may_be_sealed && self.may_have_file) {
            return;
        }
        let Err(cause) = switch.set_seal(None, self.saver.file().is_durable()).await else {
            return self.may_be_sealed = false;
        };
        // A revocation matters more than the file, so the wiring goes on whatever happens here.
        let discarded = timeout(DISCARD_LIMIT, self.saver.discard()).await;
        match discarded.unwrap_or_else(|late| Err(late.into())) {
            Ok(()) => self.may_have_file = false,
            Err(error) => error!(
                "{} is out of date, but can be neither unsealed ({}) nor deleted ({error})",
                self.saver.file().path().display(),
                Causes(&cause),
            ),
        }
    }

    /// Starts the save, or places the seal, that is due. `is_current` says whether the host would
    /// hear of any change.
    pub(super) async fn save(
        &mut self,
        host: &Host,
        switch: &mut impl LiveDataplane,
        is_current: bool,
    ) {
        self.age = (self.age(), now());
        self.next_confirmation = is_current.then(|| self.saver.confirm());
        if host.can_save() && self.saver.due().is_some_and(|due| due <= now()) {
            // A good file must not give way to one that cannot be sealed.
            match self.seal.is_some() && !switch.is_up() {
                true => self.saver.put_off_refresh(),
                false => self.start_save(host),
            }
        }
        self.is_placed &= !switch.has_lost_seal();
        if self.retry.is_ready(now()) {
            self.place_seal(switch).await;
        }
    }

    /// Waits for a save to end. It is cancel safe.
    pub(super) async fn finish_save(&mut self) {
        (self.seal, self.is_placed) = (self.saver.finished().await, false);
    }

    /// Saves at once, for a daemon that stops.
    pub(super) async fn flush(&mut self, host: &Host, switch: &mut impl LiveDataplane) {
        if self.saver.is_saving() {
            self.finish_save().await;
        }
        // A file that cannot be sealed must not replace one that is.
        if host.can_save() && switch.replica().is_connected() {
            self.start_save(host);
            self.finish_save().await;
        }
        self.place_seal(switch).await;
    }

    pub(super) fn next_deadline(&self, host: &Host) -> Option<Instant> {
        let seal = self.unplaced().map(|_| self.retry.pending(now()).unwrap_or_else(now));
        let save = self.saver.due().filter(|_| host.can_save());
        [seal, save, self.next_confirmation].into_iter().flatten().min()
    }

    fn unplaced(&self) -> Option<&Seal> {
        self.seal.as_ref().filter(|_| !self.is_placed)
    }

    fn start_save(&mut self, host: &Host) {
        (self.may_have_file, self.seal) = (true, None);
        self.saver.start(host.save(), self.age());
    }

    async fn place_seal(&mut self, switch: &mut impl LiveDataplane) {
        let Some(seal) = self.unplaced() else { return };
        let placed = switch.set_seal(Some(seal), false).await;
        self.may_be_sealed = true;
        match placed {
            Ok(()) => {
                debug!("the state is saved and sealed");
                self.is_placed = true;
                self.retry.reset();
            }
            Err(error) => {
                debug!("cannot seal the saved state, and will try again: {}", Causes(&error));
                self.retry.failed(now());
            }
        }
    }
}
