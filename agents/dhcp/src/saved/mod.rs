//! The saved state: which of it may be used at the start, and keeping its file current.
//!
//! The witness of the file is not one seal for the host, but [one for each network](crate::state::Seal).
//!
//! A start from saved state still fetches the whole list of networks, because that call has no
//! filter and gives no revisions.

mod format;

use std::time::{Duration, Instant};

use agent_runtime::CommonOptions;
use agent_runtime::saved::{Restored, Saver, StateFile, Unusable};
use dhcp_driver::{DhcpDriver, Error, Settings};
use tracing::{info, warn};

pub(crate) use self::format::Payload;
use crate::state::{Age, SavedNetwork, State};

/// How often state that is not current is looked at again.
const RECHECK: Duration = Duration::from_secs(30);

/// The file, tied to the settings under which its networks would be served with other devices or
/// proxies. Serving them would then remove the present ones.
pub(crate) fn file(common: &CommonOptions, driver: &str, settings: &Settings) -> StateFile {
    StateFile::new(common, format::PROGRAM, format::VERSION)
        .tied_to("dhcp_driver", driver.into())
        .tied_to("dhcp_confs", settings.dhcp_confs.to_string_lossy().into())
        .tied_to("integration_bridge", settings.integration_bridge.as_str().into())
        .tied_to("ovs_use_veth", settings.use_veth.into())
        .tied_to("enable_isolated_metadata", settings.metadata.isolated.into())
        .tied_to("force_metadata", settings.metadata.force.into())
        .tied_to("enable_metadata_network", settings.metadata.metadata_network.into())
}

/// Keeps the file in step with the [`State`], beside the main loop.
pub(crate) struct Keeper {
    /// `None` under a driver that keeps no seals.
    saver: Option<Saver>,
    /// How long ago the state was last seen to be the server's.
    pub(crate) age: Age,
    next_look: Instant,
}

impl Keeper {
    /// Also returns the file's networks that the host has the seals of.
    pub(crate) async fn open(
        file: StateFile,
        driver: &dyn DhcpDriver,
        now: Instant,
    ) -> Result<(Self, Vec<SavedNetwork>), Error> {
        let mut keeper =
            Self { saver: None, age: Age { then: Duration::ZERO, at: now }, next_look: now };
        let Some(seals) = driver.seals().await? else { return Ok((keeper, Vec::new())) };
        keeper.saver = Some(Saver::new(file.clone()));
        let Some(Restored { state: Payload { mut networks }, age, .. }) = file.load() else {
            return Ok((keeper, Vec::new()));
        };

        let saved = networks.len();
        networks.retain(|it| seals.get(&it.network.id) == Some(&it.seal.to_string()));
        match (networks.len(), saved - networks.len()) {
            (0, 0) => {}
            (0, _) => file.set_aside(&Unusable::Unsealed),
            (sealed, others) => {
                keeper.age.then = age;
                info!("serving {sealed} networks from saved state that is {} s old", age.as_secs());
                if others > 0 {
                    warn!("{others} networks wait for the server: this host may have newer state");
                }
            }
        }
        Ok((keeper, networks))
    }

    /// Does what is due. Returns when to be called again, if nothing else happens.
    pub(crate) fn advance(&mut self, state: &mut State, now: Instant) -> Option<Instant> {
        let saver = self.saver.as_mut()?;
        // A change does not put off a save that is due, which still serves the other networks.
        if state.take_unsaved() && saver.due().is_none() {
            saver.changed();
        }
        if saver.due().is_some_and(|due| due <= now) {
            self.start(state, now);
        } else if self.next_look <= now {
            self.next_look = now + RECHECK;
            if state.is_current() {
                self.age = Age { then: Duration::ZERO, at: now };
                self.next_look = saver.confirm();
            }
        }
        self.saver.as_ref()?.due().into_iter().chain([self.next_look]).min()
    }

    fn start(&mut self, state: &State, now: Instant) {
        if state.is_current() {
            self.age = Age { then: Duration::ZERO, at: now };
        }
        if let Some(saver) = &mut self.saver {
            saver.start(Payload { networks: state.save() }, self.age.get(now));
        }
    }

    /// Waits for a save to end, or for ever if there is none. It is cancel safe.
    pub(crate) async fn finished(&mut self) {
        match &mut self.saver {
            Some(saver) => drop(saver.finished().await),
            None => std::future::pending().await,
        }
    }

    /// Saves what is yet to be saved.
    pub(crate) async fn close(mut self, state: &mut State, now: Instant) {
        let Some(saver) = &mut self.saver else { return };
        if saver.is_saving() {
            saver.finished().await;
        }
        if state.take_unsaved() || saver.due().is_some() {
            self.start(state, now);
            self.finished().await;
        }
    }
}
