//! Makes a network's haproxy match its [`Proxy`].

use std::path::Path;
use std::sync::Arc;

use neutron_types::NetworkId;
use rustix::process::Signal;
use tracing::{debug, info};

use super::{Account, Identity, Proxy, config};
use crate::host::Namespace;
use crate::host::files::{self, Staged};
use crate::process::{Daemon, Process, Program, Respawn, Supervised};
use crate::site::{Care, Pass};
use crate::{Error, Settings};

pub(crate) type Running = Supervised<Instance>;

/// One haproxy. All else about it is in its configuration file.
pub(crate) struct Instance {
    daemon: Daemon,
    network: NetworkId,
    settings: Arc<Settings>,
}

impl Instance {
    fn remove_files(&self) -> Result<(), Error> {
        files::remove(&self.daemon.pid_file)?;
        files::remove(self.daemon.own_file())
    }
}

impl Respawn for Instance {
    fn name(&self) -> &'static str {
        self.daemon.program.name()
    }

    async fn respawn(&self) -> Result<Process, Error> {
        let namespace = Namespace::require(self.network)?;
        self.daemon.evict(self.settings.kill_scripts_path.as_deref(), Some(&namespace)).await?;
        self.daemon.start(&namespace, None).await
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
        for (name, path) in [
            ("metadata_proxy_socket", &metadata.socket),
            ("external_pids", &settings.external_pids),
        ] {
            let special = |c: char| c.is_whitespace() || "\"'#\\$".contains(c);
            if !path.is_absolute() || path.to_string_lossy().contains(special) {
                let reason = format!("{path:?} is not an absolute path that haproxy reads as is");
                return Err(Error::Setting { name, reason });
            }
        }
        Ok(Self { account: Account::look_up(metadata)?, settings })
    }

    fn instance(&self, network: NetworkId, key: impl ToString) -> Arc<Instance> {
        let key = key.to_string();
        let config = self.settings.metadata.config_dir.join(format!("{key}.conf"));
        let args = vec!["-f".into(), config.display().to_string()];
        let pid_file = self.settings.external_pids.join(format!("{key}.pid.haproxy"));
        let daemon = Daemon { program: Program::Haproxy, args, pid_file, key };
        Arc::new(Instance { daemon, network, settings: self.settings.clone() })
    }

    /// A proxy's files are named for its identity. But a router's may be taken by the L3 agent's
    /// proxy or by another network's, and then they are named for the network.
    fn name(
        &self,
        identity: Identity,
        running: Option<&Running>,
        pass: &Pass,
    ) -> Result<Arc<Instance>, Error> {
        let usual = self.instance(pass.network, identity);
        let fallback = self.instance(pass.network, pass.network);
        let taken = matches!(identity, Identity::Router(_))
            && running.is_none_or(|running| running.daemon.daemon != usual.daemon)
            && usual.daemon.find()?.is_some_and(|it| it.namespace != pass.namespace.id());
        Ok(if taken { fallback } else { usual })
    }

    pub(crate) async fn converge(
        &self,
        wanted: Option<&Proxy>,
        running: &mut Option<Running>,
        pass: &Pass,
    ) -> Result<(), Error> {
        let namespace = &pass.namespace;
        // Only a search finds one that is named for a router of which we no longer know.
        let search = !pass.namespace_is_new;
        let Some(proxy) = wanted else {
            if running.is_some() || pass.care != Care::Trust {
                let search = search && self.settings.metadata.metadata_network;
                self.stop(pass.network, running, Some(namespace), search).await?;
            }
            return Ok(());
        };

        let instance = self.name(proxy.identity, running.as_ref(), pass)?;
        let daemon = &instance.daemon;
        let text = config::render(proxy, &self.settings.metadata, &self.account, &daemon.pid_file);
        if running.is_none()
            && let Some(process) = daemon.find()?
        {
            debug!("found haproxy {}", process.pid);
            *running = Some(pass.supervisor.watch(instance.clone(), process));
        }
        if let Some(running) = running.as_ref().filter(|it| it.daemon.daemon == *daemon) {
            let process = running.process();
            let on_disk = files::read(daemon.own_file())?.unwrap_or_default();
            let in_place = process.is_alive() && process.namespace == namespace.id();
            if in_place && config::same_meaning(&on_disk, &text) {
                return daemon.repair_pid_file(&process);
            }
        }

        // The file changes only while no haproxy runs, so it always describes the one that does.
        files::make_directory(&self.settings.metadata.config_dir)?;
        files::make_directory(&self.settings.external_pids)?;
        let staged = Staged::new(daemon.own_file(), &text)?;
        self.stop(pass.network, running, Some(namespace), search).await?;
        staged.commit()?;
        let process = daemon.start(namespace, None).await?;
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
        let end = async |process: &Process, instance: &Instance| {
            if process.is_alive() {
                info!("stopping haproxy {}", process.pid);
            }
            let kill_scripts = self.settings.kill_scripts_path.as_deref();
            process.end(&[Signal::TERM, Signal::KILL], kill_scripts, namespace).await?;
            instance.remove_files()
        };
        if let Some(running) = running {
            end(&running.process(), &running.daemon).await?;
        }
        *running = None;

        let own = self.instance(network, network);
        if let Some(process) = own.daemon.find()? {
            end(&process, &own).await?;
        }
        own.remove_files()?;

        let Some(namespace) = namespace.filter(|_| search) else { return Ok(()) };
        let folder = self.settings.metadata.config_dir.clone();
        let is_proxy =
            move |args: &_| Program::Haproxy.own_file(args).and_then(Path::parent) == Some(&folder);
        for process in Process::search(Program::Haproxy, Some(namespace.id()), is_proxy).await? {
            let args = process.arguments();
            if let Some(key) = Program::Haproxy.own_file(&args).and_then(Path::file_stem) {
                end(&process, &self.instance(network, key.display())).await?;
            }
        }
        Ok(())
    }
}
