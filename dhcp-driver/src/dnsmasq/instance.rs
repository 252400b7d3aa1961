//! Starting dnsmasq, and telling whether one that runs was started the same way.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use net_support::daemon::Signal;
use neutron_types::{MacAddr, NetworkId};
use tokio::time::sleep;
use tracing::warn;

use super::arguments::{self, Coverage, Pool};
use super::history::History;
use super::leases::{self, Lease, Reassigned};
use super::provenance::Provenance;
use super::{Seal, config, file, log};
use crate::files;
use crate::netns::Namespace;
use crate::process::{Daemon, Invocation, NotIdle, Process, Program, Respawn, Supervised};
use crate::scope::SegmentSlot;
use crate::{Error, Settings};

const NAME: &str = Program::Dnsmasq.name();

/// The pauses between looks for a RELEASE's effect. A busy kernel delivers even a local packet late.
const RELEASE_PAUSES_MS: [u64; 5] = [0, 2, 20, 100, 400];

pub(crate) type Running = Supervised<Instance>;

/// All that a dnsmasq is given at its start, and cannot be told later.
pub(crate) struct Instance {
    pub(crate) daemon: Daemon,
    pub(crate) directory: PathBuf,
    pub(super) network: NetworkId,
    pub(super) pool: Pool,
    /// The address of its DHCP port, if that is known.
    pub(super) mac: Option<MacAddr>,
    pub(super) settings: Arc<Settings>,
}

impl Instance {
    /// `beside_another` is the device of a server that is not the first in its namespace.
    pub(super) fn new(
        network: NetworkId,
        slot: SegmentSlot,
        coverage: &Coverage,
        settings: &Arc<Settings>,
        beside_another: Option<&str>,
    ) -> Self {
        let key = slot.key(network);
        let directory = settings.dhcp_confs.join(&key);
        let log_file = settings.dnsmasq.base_log_dir.as_ref().and_then(|base| {
            let folder = base.join(network.to_string());
            let made = files::make_directory(&folder);
            made.inspect_err(|error| warn!("dnsmasq will keep no log: {error}")).ok()?;
            Some(folder.join("dhcp_dns_log"))
        });
        let mut args =
            arguments::render(coverage, &settings.dnsmasq, &directory, log_file.as_deref());
        args.extend(beside_another.into_iter().flat_map(arguments::beside_another));

        let pid_file = directory.join(file::PID);
        Self {
            daemon: Daemon { program: Program::Dnsmasq, args, pid_file, key },
            directory,
            network,
            pool: Pool::new(coverage, &settings.dnsmasq),
            mac: None,
            settings: settings.clone(),
        }
    }

    /// The instance that would take the place of a running dnsmasq, where the network itself is
    /// not known. `device` is the one in its directory's record.
    pub(crate) fn like(
        process: &Process,
        network: NetworkId,
        slot: SegmentSlot,
        device: Option<&str>,
        settings: &Arc<Settings>,
    ) -> Option<Self> {
        let args = process.arguments();
        let beside_another = if arguments::is_beside_another(&args) { Some(device?) } else { None };
        Some(Self::new(network, slot, &Coverage::recover(&args)?, settings, beside_another))
    }

    pub(super) fn kill_scripts(&self) -> Option<&Path> {
        self.settings.kill_scripts_path.as_deref()
    }

    pub(super) fn read(&self, name: &str) -> Result<String, Error> {
        files::read(&self.directory.join(name)).map(Option::unwrap_or_default)
    }

    pub(super) fn reassigned(&self) -> Result<Reassigned, Error> {
        self.read(file::UNREAD).map(|text| Reassigned::parse(&text))
    }

    /// The record of guests' leases, brought up to date from this lease file. The driver has asked
    /// for the leases of `own`.
    pub(super) fn history(&self, leases: &str, own: &[IpAddr]) -> Result<History, Error> {
        let duration = self.settings.dnsmasq.lease_duration;
        let mut history = History::parse(&self.read(file::LEASED)?, duration);
        history.update(leases, &self.read(file::HOST)?, &self.reassigned()?, own);
        Ok(history)
    }

    /// Only operators read the record, so its loss must not stop anything.
    pub(super) fn keep_history(&self, history: Result<History, Error>) {
        let path = self.directory.join(file::LEASED);
        let kept = history.and_then(|history| files::update(&path, &history.to_string()));
        kept.unwrap_or_else(|error| warn!("{error}"));
    }

    /// Whether these leases, which have just been released, leave dnsmasq's lease file.
    pub(super) async fn drops_leases(
        &self,
        ended: &[Lease],
        process: &Process,
    ) -> Result<bool, Error> {
        for pause in RELEASE_PAUSES_MS {
            sleep(Duration::from_millis(pause)).await;
            let Ok(held) = process.when_idle(|| self.read(file::LEASES)).await else { break };
            let is_ended = |held: Lease| ended.iter().any(|it| it.is_same_grant(&held));
            if !leases::all(&held?).any(is_ended) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub(super) fn provenance(&self) -> Provenance<'_> {
        Provenance::new(&self.directory, self.settings.dnsmasq.config_file.as_deref())
    }

    /// Whether the tables have changed under a dnsmasq whose agent keeps no [`file::UNREAD`].
    pub(super) fn may_be_behind(&self, process: &Process) -> bool {
        let changed =
            |name: &&str| files::changed_at(&self.directory.join(name)) > process.started_at();
        self.provenance().recorded(process).is_none()
            && [file::HOST, file::ADDN_HOSTS, file::OPTS].iter().any(changed)
    }

    /// Why a running dnsmasq is not this instance, if it is not.
    pub(super) fn mismatch(&self, running: &Running) -> Option<&'static str> {
        let process = running.process();
        let args =
            if process.is_ours { running.daemon.daemon.args.clone() } else { process.arguments() };
        self.mismatch_of(args)
    }

    /// Why a dnsmasq that runs with these arguments is not this instance, if it is not.
    pub(super) fn mismatch_of(&self, mut args: Vec<String>) -> Option<&'static str> {
        // A wrapper that gives dnsmasq its own container keeps dnsmasq in the foreground.
        args.retain(|arg| !matches!(arg.as_str(), "-k" | "--keep-in-foreground"));
        if args != self.daemon.args {
            return Some("its arguments differ");
        }
        (!self.directory.join(file::LEASES).exists()).then_some("its lease file is gone")
    }

    /// Asks dnsmasq whether it would accept the arguments and the configuration file.
    ///
    /// A wrapper is no use for that: it cannot start a second container for the namespace, and
    /// does not wait for the answer.
    pub(super) async fn test_config(&self, namespace: &Namespace) -> Result<(), Error> {
        let Some(program) = Program::Dnsmasq.unwrapped() else {
            let wrapped = Program::Dnsmasq.is_wrapped().then_some(());
            return wrapped.ok_or_else(|| Error::process(NAME, "is not installed"));
        };
        let args = ["--test"].into_iter().chain(self.daemon.args.iter().map(String::as_str));
        Invocation::new(program, args).run(Some(namespace)).await
    }

    /// Makes the log files writable. Failures are only logged, since dnsmasq reports them too.
    fn claim_logs(&self) {
        let sources = config::sources(self.settings.dnsmasq.config_file.as_deref());
        let config = Vec::from_iter(sources.iter().map(config::Source::text));
        let lines = config.iter().flat_map(|text| text.lines());
        let options = lines.chain(self.daemon.args.iter().map(String::as_str));
        for path in log::named_in(options) {
            log::claim(&path).unwrap_or_else(|error| warn!("{error}"));
        }
    }

    /// Starts dnsmasq on the files as they are, less the leases that have ended.
    pub(super) async fn start(&self, namespace: &Namespace) -> Result<Process, Error> {
        let (leases, host) = (self.read(file::LEASES)?, self.read(file::HOST)?);
        let seed = leases::seed(&leases, &host, &self.pool, &self.reassigned()?);
        let seed = leases::with_server_id(seed, &self.pool, self.mac);
        let mut history = self.history(&leases, &[]);
        history.iter_mut().for_each(|it| it.set_duration(self.settings.dnsmasq.lease_duration));
        let store = || files::replace(&self.directory.join(file::LEASES), &seed);
        let seal = Seal::read(&self.directory);
        let stored = store();
        // On a full disk, this is the room for the seed and the pid file.
        files::remove(&self.directory.join(file::UNREAD))?;
        if let Err(error) = stored.or_else(|_| store()) {
            warn!("starting dnsmasq with the leases that it had: {error}");
        }
        // A respawn serves nothing new. A caller that does has withdrawn the seal.
        if let Some(Err(error)) = seal.map(|seal| seal.store(&self.directory)) {
            warn!("{error}");
        }
        self.claim_logs();
        let digest = self.provenance().digest();
        let process = self.daemon.start(namespace).await?;
        self.provenance().record(&process, &digest);
        self.keep_history(history);
        if process.when_idle(|| ()).await == Err(NotIdle::Lost) {
            return Err(Error::process(NAME, "died while reading its files"));
        }
        Ok(process)
    }
}

impl Respawn for Instance {
    async fn signal(&self, process: &Process, signal: Signal) -> Result<(), Error> {
        process.signal(signal, self.kill_scripts(), Namespace::open(self.network)?.as_ref()).await
    }

    async fn respawn(&self) -> Result<Process, Error> {
        let namespace = Namespace::require(self.network)?;
        self.daemon.evict(self.kill_scripts(), Some(&namespace)).await?;
        self.start(&namespace).await
    }

    async fn assist(&self, process: &Process) -> Result<(), Error> {
        self.pass_on_addresses(process).await
    }

    /// Linux tries the newest socket on a shared port first, and the first server's is bound to no
    /// device. So it would take the unicast renewals of any older server.
    fn must_precede(&self, other: &Process) -> bool {
        !arguments::is_beside_another(&self.daemon.args)
            && arguments::is_beside_another(&other.arguments())
    }
}
