//! Makes a network's haproxy match its [`Proxy`].

use std::path::Path;
use std::sync::Arc;

use net_support::daemon::Signal;
use neutron_types::NetworkId;
use tracing::{debug, info};

use super::config;
use super::spec::{Account, Proxy};
use crate::files::{self, Staged};
use crate::host::set_sysctls;
use crate::netns::Namespace;
use crate::pass::{CheckDepth, Pass};
use crate::process::{Daemon, Process, Program, Respawn, Supervised};
use crate::{Error, Settings};

pub(crate) type Running = Supervised<Instance>;

/// One haproxy.
pub(crate) struct Instance {
    daemon: Daemon,
    network: NetworkId,
    /// What its configuration file should say.
    config: String,
    settings: Arc<Settings>,
}

impl Instance {
    fn is_on_disk(&self) -> Result<bool, Error> {
        let on_disk = files::read(self.daemon.own_file())?;
        Ok(on_disk.is_some_and(|text| config::same_meaning(&text, &self.config)))
    }

    async fn start(&self, namespace: &Namespace) -> Result<Process, Error> {
        namespace.enter(set_sysctls).await?;
        self.daemon.start(namespace).await
    }
}

fn remove_files(daemon: &Daemon) -> Result<(), Error> {
    files::remove(&daemon.pid_file)?;
    files::remove(daemon.own_file())
}

impl Respawn for Instance {
    async fn signal(&self, process: &Process, signal: Signal) -> Result<(), Error> {
        let kill_scripts = self.settings.kill_scripts_path.as_deref();
        process.signal(signal, kill_scripts, Namespace::open(self.network)?.as_ref()).await
    }

    async fn respawn(&self) -> Result<Process, Error> {
        let namespace = Namespace::require(self.network)?;
        self.daemon.evict(self.settings.kill_scripts_path.as_deref(), Some(&namespace)).await?;
        if !self.is_on_disk()? {
            files::replace(self.daemon.own_file(), &self.config)?;
        }
        self.start(&namespace).await
    }
}

/// What all of this host's proxies share.
pub(crate) struct Proxies {
    settings: Arc<Settings>,
    account: Account,
}

impl Proxies {
    pub(crate) fn new(settings: Arc<Settings>) -> Result<Self, Error> {
        let metadata = &settings.metadata;
        if !metadata.force && !metadata.isolated {
            return Ok(Self { settings, account: Account::default() });
        }
        let account = Account::look_up(metadata)?;
        config::check(&settings, &account)?;
        Ok(Self { settings, account })
    }

    /// The key of a proxy that we start is always its network. Neutron's agent may use a router's
    /// id, but a tenant chooses that, and could name the files of somebody else's proxy.
    fn daemon(&self, key: impl ToString) -> Daemon {
        let key = key.to_string();
        let config = self.settings.metadata.config_dir.join(format!("{key}.conf"));
        let args = vec!["-f".into(), config.display().to_string()];
        let pid_file = self.settings.external_pids.join(format!("{key}.pid.haproxy"));
        Daemon { program: Program::Haproxy, args, pid_file, key }
    }

    fn instance(&self, network: NetworkId, proxy: &Proxy) -> Instance {
        let daemon = self.daemon(network);
        let config =
            config::render(proxy, &self.settings.metadata, &self.account, &daemon.pid_file);
        Instance { daemon, network, config, settings: self.settings.clone() }
    }

    pub(crate) fn find(&self, network: NetworkId) -> Result<Option<Process>, Error> {
        self.daemon(network).find()
    }

    /// What a first pass would do to the network's proxy.
    pub(crate) fn preview(
        &self,
        network: NetworkId,
        wanted: Option<&Proxy>,
        namespace: Option<&Namespace>,
    ) -> Result<Option<String>, Error> {
        let fate = match (self.find(network)?, wanted) {
            (None, None) => None,
            (None, Some(_)) => Some("started"),
            (Some(_), None) => Some("stopped"),
            (Some(process), Some(proxy)) => {
                let is_right = namespace.is_some_and(|it| it.id() == process.namespace)
                    && self.instance(network, proxy).is_on_disk()?;
                (!is_right).then_some("restarted")
            }
        };
        Ok(fate.map(|fate| format!("its metadata proxy would be {fate}")))
    }

    /// Whether the network's proxy has a socket that would not outlive this device.
    pub(crate) fn is_bound_to(&self, network: NetworkId, device: &str) -> Result<bool, Error> {
        let text = files::read(self.daemon(network).own_file())?;
        Ok(text.is_some_and(|text| config::binds_to(&text, device)))
    }

    pub(crate) async fn converge(
        &self,
        wanted: Option<&Proxy>,
        running: &mut Option<Running>,
        pass: &Pass,
    ) -> Result<(), Error> {
        let (network, namespace) = (pass.network, &pass.namespace);
        let search = !pass.namespace_is_vacant;
        // Only a search finds a proxy that is named for a router.
        let may_be_routers = search && self.settings.metadata.metadata_network;
        let Some(proxy) = wanted else {
            if running.is_some() || pass.depth != CheckDepth::FilesOnly {
                self.stop(network, running, Some(namespace), may_be_routers).await?;
            }
            return Ok(());
        };

        let instance = Arc::new(self.instance(network, proxy));
        let daemon = &instance.daemon;
        if running.is_none()
            && let Some(process) = daemon.find()?
        {
            debug!("found haproxy {}", process.pid);
            // A second proxy could be sharing the port, and would get some of the requests.
            if may_be_routers {
                for stray in self.strays(namespace, Some(&process)).await? {
                    self.end_stray(&stray, namespace).await?;
                }
            }
            *running = Some(pass.supervisor.watch(instance.clone(), process));
        }
        if let Some(running) = running.as_ref().filter(|it| it.daemon.config == instance.config) {
            let process = running.process();
            if process.is_alive() && process.namespace == namespace.id() && instance.is_on_disk()? {
                return daemon.repair_pid_file(&process);
            }
        }

        // The file changes only while no haproxy runs, so it always describes the one that does.
        let stage = || {
            files::make_directory(&self.settings.metadata.config_dir)?;
            files::make_directory(&self.settings.external_pids)?;
            Staged::new(daemon.own_file(), &instance.config)
        };
        let staged = stage();
        // On a full disk, a proxy that lets a guest pose as another goes all the same, and its files
        // make room for its successor's. Any other serves on.
        let on_disk = files::read(daemon.own_file()).ok().flatten();
        if staged.is_err() && on_disk.is_some_and(|text| config::screens_guests(&text)) {
            return staged.map(drop);
        }
        self.stop(network, running, Some(namespace), search).await?;
        staged.or_else(|_| stage())?.commit()?;
        let process = instance.start(namespace).await?;
        debug!("started haproxy {} for {}", process.pid, proxy.identity);
        *running = Some(pass.supervisor.watch(instance, process));
        Ok(())
    }

    /// Stops the network's proxy and removes its files. With `search`, the same goes for any
    /// other proxy in the namespace.
    pub(crate) async fn stop(
        &self,
        network: NetworkId,
        running: &mut Option<Running>,
        namespace: Option<&Namespace>,
        search: bool,
    ) -> Result<(), Error> {
        let own = self.daemon(network);
        let found = own.find()?;
        // The search is slow, so it is done while the old proxy still serves.
        if let Some(namespace) = namespace.filter(|_| search) {
            for stray in self.strays(namespace, found.as_ref()).await? {
                self.end_stray(&stray, namespace).await?;
            }
        }
        let known = running.as_ref().map(|it| it.process());
        for process in known.as_deref().into_iter().chain(&found) {
            self.end(process, namespace).await?;
        }
        *running = None;
        remove_files(&own)
    }

    /// The proxies in a namespace, other than `own` and the worker that it has under a wrapper.
    async fn strays(
        &self,
        namespace: &Namespace,
        own: Option<&Process>,
    ) -> Result<Vec<Process>, Error> {
        let folder = self.settings.metadata.config_dir.clone();
        let is_proxy =
            move |args: &_| Program::Haproxy.own_file(args).and_then(Path::parent) == Some(&folder);
        let mut found = Process::search(Program::Haproxy, Some(namespace.id()), is_proxy).await?;
        found.retain(|it| own.is_none_or(|own| own.pid != it.pid && it.parent() != Some(own.pid)));
        Ok(found)
    }

    /// The proxy's files are removed too, unless they have since become another proxy's.
    async fn end_stray(&self, stray: &Process, namespace: &Namespace) -> Result<(), Error> {
        let args = stray.arguments();
        if let Some(key) = Program::Haproxy.own_file(&args).and_then(Path::file_stem) {
            let daemon = self.daemon(key.display());
            if daemon.find()?.is_some_and(|it| it.pid == stray.pid) {
                remove_files(&daemon)?;
            }
        }
        self.end(stray, Some(namespace)).await
    }

    async fn end(&self, process: &Process, namespace: Option<&Namespace>) -> Result<(), Error> {
        if process.is_alive() {
            info!("stopping haproxy {}", process.pid);
        }
        let kill_scripts = self.settings.kill_scripts_path.as_deref();
        process.stop(kill_scripts, namespace).await
    }
}
