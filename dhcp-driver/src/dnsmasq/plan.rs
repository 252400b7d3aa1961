//! Makes one dnsmasq serve what is wanted: by doing nothing, by a reload, or by a restart.

use std::path::PathBuf;
use std::sync::Arc;

use net_support::daemon::Signal;
use tracing::{debug, info, warn};

use super::arguments::Coverage;
use super::tables::{Tables, same_table};
use super::{Enrolment, Instance, Running, client, file, leases};
use crate::files::{self, Staged};
use crate::host::Device;
use crate::netns::Namespace;
use crate::pass::{CheckDepth, Pass};
use crate::process::{NotIdle, Process};
use crate::scope::{Omission, SegmentSlot, ServerScope};
use crate::{Error, Outcome, Settings, Subnet};

const ELSEWHERE: &str = "it is in another namespace";
const RECONFIGURED: &str = "its configuration file has changed";

/// What one dnsmasq should be.
pub(crate) struct DnsmasqPlan {
    pub(crate) slot: SegmentSlot,
    pub(crate) instance: Arc<Instance>,
    device: Device,
    tables: Tables,
    /// The `host` file as it was before this pass.
    previous: String,
}

impl DnsmasqPlan {
    pub(crate) fn plan(
        scope: &ServerScope<'_>,
        device: &Device,
        is_first: bool,
        settings: &Arc<Settings>,
        omissions: &mut Vec<Omission>,
    ) -> Result<Self, Error> {
        let (network, coverage) = (scope.network.id, Coverage::of(scope));
        let beside_another = (!is_first).then_some(device.name.as_str());
        let mut instance = Instance::new(network, scope.slot, &coverage, settings, beside_another);
        instance.mac = Some(device.mac);
        let previous = instance.read(file::HOST)?;
        let tables = Tables::render(scope, settings, &previous, omissions);
        Ok(Self {
            slot: scope.slot,
            instance: instance.into(),
            device: device.clone(),
            tables,
            previous,
        })
    }

    /// Takes over the dnsmasq that the pid file names, unless a live one is known already.
    pub(crate) fn adopt(&self, running: &mut Option<Running>, pass: &Pass) -> Result<(), Error> {
        if !running.as_ref().is_some_and(|it| it.process().is_alive())
            && let Some(process) = self.instance.daemon.find()?
        {
            debug!("found dnsmasq {}", process.pid);
            let provenance = self.instance.provenance();
            if provenance.recorded(&process).is_none() {
                if self.instance.may_be_behind(&process) && !self.unread().exists() {
                    // The last agent may have stopped before its SIGHUP. An empty mark fits on a
                    // full disk.
                    files::replace(&self.unread(), "")?;
                }
                if !provenance.has_changed_since(&process) {
                    provenance.record(&process, &provenance.digest());
                }
            }
            *running = Some(pass.supervisor.watch(self.instance.clone(), process));
        }
        Ok(())
    }

    /// `first` is the process of the namespace's first server, if this is another. What would hold
    /// up the pass for long is added to `enrolments`.
    pub(crate) async fn converge(
        &self,
        running: &mut Option<Running>,
        first: Option<&Process>,
        enrolments: &mut Vec<Enrolment>,
        pass: &Pass,
    ) -> Result<Outcome, Error> {
        let (instance, namespace) = (&self.instance, &pass.namespace);
        let staged = self.stage()?;
        let Some(live) = running.as_ref().filter(|it| it.process().is_alive()) else {
            staged.into_iter().try_for_each(Staged::commit)?;
            return self.start(running, pass).await.map(|()| Outcome::Started);
        };

        let process = live.process();

        // A restart that cannot succeed must not take the old server down, nor hold up new ports.
        let mut reason = self.reason_to_restart(live, first, pass);
        let tested = if reason.is_some() { instance.test_config(namespace).await } else { Ok(()) };
        let keep = reason.is_none() || tested.is_err();
        if !keep && staged.is_empty() {
            // On a full disk the new dnsmasq could not write its pid file.
            self.stage_mark()?.commit()?;
        }
        staged.into_iter().try_for_each(Staged::commit)?;
        let mut outcome = Outcome::Unchanged;
        if keep {
            reason = if self.unread().exists() {
                outcome = Outcome::Reloaded;
                self.reload(&process, namespace).await?
            } else {
                self.end_leases(&instance.read(file::LEASES)?, &process, namespace).await?
            };
            if reason.is_none() {
                let new = Enrolment::new(instance.clone(), self.device.clone(), process.clone());
                match new.finish_if_short(&self.tables.host, namespace).await {
                    Ok(unfinished) => enrolments.extend(unfinished),
                    Err(error) => warn!("{error}"),
                }
            }
            tested?;
        }

        let Some(reason) = reason else {
            if pass.depth != CheckDepth::FilesOnly {
                instance.daemon.repair_pid_file(&process)?;
            }
            return Ok(outcome);
        };
        info!("restarting dnsmasq {}: {reason}", process.pid);
        process.stop(instance.kill_scripts(), Some(namespace)).await?;
        self.start(running, pass).await.map(|()| Outcome::Restarted)
    }

    /// Whether a dnsmasq runs, and has these tables.
    pub(crate) fn has_read_tables(&self, running: &Running) -> Result<bool, Error> {
        let is_current = !self.unread().exists() && self.changed_tables()?.is_empty();
        Ok(is_current && running.process().is_alive())
    }

    /// Whether the running dnsmasq was started with a range for this subnet.
    pub(crate) fn offers(&self, running: &Running, subnet: &Subnet) -> bool {
        Coverage::recover(&running.process().arguments()).is_some_and(|it| it.includes(subnet))
    }

    /// What a first pass would do to dnsmasq. `reason` is a reason to restart that the caller has
    /// found.
    pub(crate) fn preview(
        &self,
        namespace: Option<&Namespace>,
        reason: Option<&'static str>,
    ) -> Result<Option<String>, Error> {
        let instance = &self.instance;
        let Some(process) = instance.daemon.find()? else {
            return Ok(Some("dnsmasq would be started".into()));
        };
        let is_elsewhere = namespace.is_none_or(|it| it.id() != process.namespace);
        let reason = reason
            .or(is_elsewhere.then_some(ELSEWHERE))
            .or(instance.provenance().has_changed_since(&process).then_some(RECONFIGURED))
            .or_else(|| instance.mismatch_of(process.arguments()));
        if let Some(reason) = reason {
            return Ok(Some(format!("dnsmasq would be restarted: {reason}")));
        }
        let is_behind = !self.changed_tables()?.is_empty()
            || instance.may_be_behind(&process)
            || self.unread().exists();
        Ok(is_behind.then(|| "dnsmasq would reload its files".into()))
    }

    fn changed_tables(&self) -> Result<Vec<(PathBuf, &str)>, Error> {
        let mut changed = Vec::new();
        for (path, text) in self.tables.files(&self.instance.directory) {
            if !files::read(&path)?.is_some_and(|old| same_table(&old, text)) {
                changed.push((path, text));
            }
        }
        Ok(changed)
    }

    /// Stages the tables that differ, led by the mark that dnsmasq has yet to read them.
    fn stage(&self) -> Result<Vec<Staged>, Error> {
        let mut staged = Vec::new();
        for (path, text) in self.changed_tables()? {
            staged.push(Staged::new(&path, text)?);
        }
        if !staged.is_empty() {
            staged.insert(0, self.stage_mark()?);
        }
        Ok(staged)
    }

    fn unread(&self) -> PathBuf {
        self.instance.directory.join(file::UNREAD)
    }

    fn stage_mark(&self) -> Result<Staged, Error> {
        let reassigned = self.instance.reassigned()?.after(&self.previous, &self.tables.host);
        Staged::new(&self.unread(), &reassigned.to_string())
    }

    fn reason_to_restart(
        &self,
        running: &Running,
        first: Option<&Process>,
        pass: &Pass,
    ) -> Option<&'static str> {
        let process = running.process();
        if pass.depth == CheckDepth::Restart {
            Some("that was asked for")
        } else if process.namespace != pass.namespace.id() {
            Some(ELSEWHERE)
        } else if pass.depth != CheckDepth::FilesOnly
            && self.instance.provenance().has_changed_since(&process)
        {
            Some(RECONFIGURED)
        } else if first.is_some_and(|first| first.is_newer_than(&process)) {
            Some("the first server would get its unicast renewals")
        } else {
            self.instance.mismatch(running)
        }
    }

    /// Has dnsmasq read the tables. Returns a reason to restart it if that did not work.
    async fn reload(
        &self,
        process: &Process,
        namespace: &Namespace,
    ) -> Result<Option<&'static str>, Error> {
        process.signal(Signal::HUP, self.instance.kill_scripts(), Some(namespace)).await?;
        // After the reload, an address's former owner can no longer take a lease. The lease file is
        // whole only while dnsmasq is idle: dnsmasq empties the file to rewrite it, for IPv6 after
        // it has replied.
        let leases = match process.when_idle(|| self.instance.read(file::LEASES)).await {
            Ok(leases) => leases?,
            // Version 2.90 does this once it has served a port that has extra options.
            Err(NotIdle::Lost) => return Ok(Some("it did not survive a reload")),
            Err(NotIdle::Busy) => return Ok(Some("it is too busy to finish a reload")),
        };
        let reason = self.end_leases(&leases, process, namespace).await?;
        if reason.is_none() {
            files::remove(&self.unread())?;
        }
        Ok(reason)
    }

    /// Releases the stale leases among these. Returns a reason to restart dnsmasq if it keeps any.
    async fn end_leases(
        &self,
        leases: &str,
        process: &Process,
        namespace: &Namespace,
    ) -> Result<Option<&'static str>, Error> {
        let ended = leases::stale(leases, &self.tables.host, &self.instance.reassigned()?);
        let duid = leases::server_duid(leases).unwrap_or_default();
        for batch in ended.chunks(client::AT_ONCE) {
            let (device, sent, duid) = (self.device.name.clone(), batch.to_vec(), duid.clone());
            let sent = namespace.enter(move || client::release(&device, &sent, &duid)).await;
            if sent.inspect_err(|error| warn!("{error}")).is_err()
                || !self.instance.drops_leases(batch, process).await?
            {
                return Ok(Some("it keeps a lease that has ended"));
            }
        }
        Ok(None)
    }

    /// If this fails, the supervisor of an earlier dnsmasq stays, and tries again.
    async fn start(&self, running: &mut Option<Running>, pass: &Pass) -> Result<(), Error> {
        let (instance, namespace) = (&self.instance, &pass.namespace);
        if running.is_some() || !pass.namespace_is_vacant {
            instance.daemon.evict(instance.kill_scripts(), Some(namespace)).await?;
        }
        let process = instance.start(namespace).await?;
        debug!("started dnsmasq {}", process.pid);
        *running = Some(pass.supervisor.watch(instance.clone(), process));
        Ok(())
    }
}
