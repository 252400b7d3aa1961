//! All that this host has for one network, and the order in which it is put right.

mod directories;
mod plan;
mod service;

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use neutron_types::NetworkId;
use rustix::process::Signal;
use tracing::{info, warn};

pub(crate) use self::directories::Directories;
pub(crate) use self::plan::Plan;
use crate::dnsmasq::{self, Server, file};
use crate::host::files::{self, Staged};
use crate::host::{Device, Layout, Namespace, NamespaceId, Survey, Switch, Wiring};
use crate::metadata::{self, Proxies};
use crate::process::{Daemon, Process, Program, Supervisor};
use crate::scope::{Omission, Slot};
use crate::{Error, Network, Outcome, Settings};

/// What all networks share.
pub(crate) struct Host {
    pub(crate) settings: Arc<Settings>,
    pub(crate) directories: Directories,
    pub(crate) switch: Switch,
    pub(crate) proxies: Proxies,
    pub(crate) has_ipv6: bool,
}

/// How far a pass goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Care {
    /// The namespace is taken to be as the last pass left it.
    Trust,
    /// Everything is looked at.
    Inspect,
    /// Everything is looked at, and dnsmasq is replaced in any case.
    Restart,
}

/// The circumstances of one pass over one network.
pub(crate) struct Pass {
    pub(crate) network: NetworkId,
    pub(crate) care: Care,
    pub(crate) namespace: Namespace,
    /// If so, no unknown daemon is in it, which saves a search through every process.
    pub(crate) namespace_is_vacant: bool,
    pub(crate) supervisor: Supervisor<Site>,
}

/// The namespace as the last pass left it.
struct Wired {
    namespace: NamespaceId,
    layout: Layout,
    guests: Vec<String>,
}

/// What we hold of one network between passes. All of it can be found again on the host.
#[derive(Default)]
pub(crate) struct Site {
    wired: Option<Wired>,
    servers: BTreeMap<Slot, Option<dnsmasq::Running>>,
    /// Those that were found running, and are watched until a pass takes them over.
    awaiting: BTreeMap<Slot, dnsmasq::Running>,
    proxy: Option<metadata::Running>,
    /// Already logged.
    omissions: HashSet<Omission>,
}

impl Site {
    pub(crate) fn is_empty(&self) -> bool {
        self.wired.is_none() && self.servers.is_empty() && self.proxy.is_none()
    }

    /// Watches a server that no pass has reached, and says whether it runs.
    pub(crate) fn watch_found(
        &mut self,
        host: &Host,
        network: NetworkId,
        slot: Slot,
        supervisor: &Supervisor<Self>,
    ) -> Result<bool, Error> {
        let directory = host.directories.path(network, slot);
        let pid_file = directory.join(file::PID);
        let Some(process) = Process::from_pid_file(&pid_file, Program::Dnsmasq, &pid_file)? else {
            return Ok(false);
        };
        let device = recorded_device(&directory)?;
        if self.is_empty()
            && Namespace::open(network)?.is_some_and(|it| it.id() == process.namespace)
            && let Some(instance) =
                dnsmasq::Instance::like(&process, network, slot, device.as_deref(), &host.settings)
        {
            self.awaiting.insert(slot, supervisor.watch(instance.into(), process));
        }
        Ok(true)
    }

    pub(crate) fn plan(&mut self, host: &Host, network: &Network) -> Result<Plan, Error> {
        let mut omissions = Vec::new();
        let plan = Plan::new(&host.settings, host.has_ipv6, network, &mut omissions)?;
        for omission in omissions.iter().filter(|it| !self.omissions.contains(it)) {
            warn!("{omission}");
        }
        self.omissions = omissions.into_iter().collect();
        Ok(plan)
    }

    /// Whether the plan asks nothing new of the namespace.
    pub(crate) fn is_wired_for(&self, plan: &Plan) -> Result<bool, Error> {
        let namespace = Namespace::open(plan.network)?.map(|it| it.id());
        Ok(self.wired.as_ref().is_some_and(|wired| {
            Some(wired.namespace) == namespace
                && wired.layout == plan.layout
                && wired.guests.iter().all(|name| plan.guests.contains(name))
                && self.servers.keys().eq(plan.servers.iter().map(|server| &server.slot))
                && plan
                    .servers
                    .iter()
                    .all(|it| it.instance.directory.join(file::INTERFACE).exists())
        }))
    }

    pub(crate) async fn converge(
        &mut self,
        host: &Host,
        plan: Plan,
        care: Care,
        supervisor: Supervisor<Self>,
    ) -> Result<Outcome, Error> {
        let network = plan.network;
        // A directory comes first and goes last, so that whatever is half made gets listed.
        for server in &plan.servers {
            host.directories.make(network, server.slot)?;
        }
        let (namespace, namespace_is_vacant) = match Namespace::open(network)? {
            // As after a container's restart, which would search once for each network.
            Some(namespace) if self.is_empty() => {
                let is_vacant = namespace.has_no_sockets().await?;
                (namespace, is_vacant)
            }
            Some(namespace) => (namespace, false),
            None => (Namespace::create(network).await?, true),
        };
        let pass = Pass { network, care, namespace, namespace_is_vacant, supervisor };

        for server in &plan.servers {
            server.adopt(self.servers.entry(server.slot).or_default(), &pass)?;
        }
        self.awaiting.clear();
        if care == Care::Trust {
            return self.run_daemons(host, &plan, &pass).await;
        }

        self.wired = None;
        let error = match self.wire(host, &plan, &pass).await {
            Ok(outcome) => return Ok(outcome.max(self.run_daemons(host, &plan, &pass).await?)),
            Err(error) => error,
        };
        // One device's trouble is not to hold up the servers of the others, or the proxy.
        let rest = async {
            let wiring = Wiring { switch: &host.switch, namespace: Some(&pass.namespace) };
            match plan.within(host, &wiring.survey().await?)? {
                Some(plan) => self.run_daemons(host, &plan, &pass).await.map(drop),
                None => Ok(()),
            }
        };
        rest.await.unwrap_or_else(|error| warn!("{error}"));
        Err(error)
    }

    async fn run_daemons(
        &mut self,
        host: &Host,
        plan: &Plan,
        pass: &Pass,
    ) -> Result<Outcome, Error> {
        let mut served = self.serve(&plan.servers, pass).await;
        if served.is_err() && plan.servers.len() > 1 {
            // A server that has just become the first could not start before the one that used
            // to be had given up port 53.
            served = self.serve(&plan.servers, pass).await;
        }
        let proxied = host.proxies.converge(plan.proxy.as_ref(), &mut self.proxy, pass).await;
        let outcome = served?;
        proxied.map(|()| outcome).map_err(|cause| Error::Metadata { cause: cause.into() })
    }

    /// Converges every server, even after one has failed.
    async fn serve(&mut self, servers: &[Server], pass: &Pass) -> Result<Outcome, Error> {
        let mut result = Ok(Outcome::Unchanged);
        let mut first = None;
        for server in servers {
            let running = self.servers.entry(server.slot).or_default();
            let done = server.converge(running, first.as_deref(), pass).await;
            if server.slot == servers[0].slot {
                first = running.as_ref().map(|running| running.process());
            }
            result = result.and_then(|so_far| done.map(|done| done.max(so_far)));
        }
        result
    }

    /// Puts the namespace right, and says if that took a running server down. Each device is
    /// tried even after another has failed.
    async fn wire(&mut self, host: &Host, plan: &Plan, pass: &Pass) -> Result<Outcome, Error> {
        let wiring = Wiring { switch: &host.switch, namespace: Some(&pass.namespace) };
        let mut result = Ok(Outcome::Unchanged);
        let mut slots = host.directories.slots(plan.network)?;
        slots.extend(self.servers.keys());
        for slot in slots.into_iter().filter(|slot| plan.servers.iter().all(|it| it.slot != *slot))
        {
            let removed = self.remove_server(host, plan.network, slot, &wiring).await;
            let removed = removed.and_then(|()| host.directories.remove(plan.network, slot));
            result = result.and_then(|so_far| removed.map(|()| so_far));
        }

        let survey = wiring.survey().await?;
        let mut guests = Vec::new();
        for name in
            survey.names().filter(|name| plan.layout.devices.iter().all(|it| it.name != *name))
        {
            if plan.keeps(name) {
                guests.push(name.to_owned());
            } else {
                info!(device = name, "removing a stale device");
                wiring.unplug(name).await.unwrap_or_else(|error| warn!("{error}"));
            }
        }

        for (server, device) in plan.servers.iter().zip(&plan.layout.devices) {
            let done = async {
                let outcome = self.plug(host, server, device, &survey, pass).await?;
                wiring.configure(device, plan.layout.mtu, host.settings.userspace_datapath).await?;
                Ok(outcome)
            };
            let done: Result<Outcome, Error> = done.await;
            result = result.and_then(|so_far| done.map(|done| done.max(so_far)));
        }
        let outcome = result?;
        let layout = plan.layout.clone();
        self.wired = Some(Wired { namespace: pass.namespace.id(), layout, guests });
        Ok(outcome)
    }

    async fn plug(
        &mut self,
        host: &Host,
        server: &Server,
        device: &Device,
        survey: &Survey,
        pass: &Pass,
    ) -> Result<Outcome, Error> {
        let namespace = &pass.namespace;
        let wiring = Wiring { switch: &host.switch, namespace: Some(namespace) };
        // The record is written before the device is made, and kept until the device is gone.
        let record = server.instance.directory.join(file::INTERFACE);
        let recorded = files::read(&record)?;
        if recorded.as_ref() != Some(&device.name) {
            let staged = Staged::new(&record, &device.name)?;
            if let Some(old) = recorded.filter(|old| is_device_name(old)) {
                wiring.unplug(&old).await?;
            }
            staged.commit()?;
        }
        if wiring.is_plugged(device, survey).await? {
            return Ok(Outcome::Unchanged);
        }

        // A daemon whose sockets are bound to the old device goes before it does.
        let running = self.servers.entry(server.slot).or_default();
        let process = running.as_ref().map(|it| it.process()).filter(|it| it.is_alive());
        if let Some(process) = &process {
            info!("stopping dnsmasq {}: its device must be plugged again", process.pid);
            let kill_scripts = host.settings.kill_scripts_path.as_deref();
            process.end(&[Signal::TERM, Signal::KILL], kill_scripts, Some(namespace)).await?;
        }
        *running = None;
        if host.proxies.is_bound_to(pass.network, &device.name)? {
            host.proxies.stop(pass.network, &mut self.proxy, Some(namespace), false).await?;
        }
        wiring.plug(device, namespace).await?;
        Ok(if process.is_some() { Outcome::Restarted } else { Outcome::Unchanged })
    }

    /// Stops a server and unplugs its device.
    async fn remove_server(
        &mut self,
        host: &Host,
        network: NetworkId,
        slot: Slot,
        wiring: &Wiring<'_>,
    ) -> Result<(), Error> {
        let key = slot.key(network);
        let directory = host.directories.path(network, slot);
        let pid_file = directory.join(file::PID);
        let kill_scripts = host.settings.kill_scripts_path.as_deref();

        let known = self.servers.remove(&slot).flatten().map(|running| running.process());
        let found = Process::from_pid_file(&pid_file, Program::Dnsmasq, &pid_file)?.map(Arc::new);
        for process in known.into_iter().chain(found) {
            process.end(&[Signal::TERM, Signal::KILL], kill_scripts, wiring.namespace).await?;
        }
        let daemon = Daemon { program: Program::Dnsmasq, args: Vec::new(), pid_file, key };
        daemon.evict(kill_scripts, wiring.namespace).await?;
        match recorded_device(&directory)? {
            Some(device) => wiring.unplug(&device).await,
            None => Ok(()),
        }
    }

    /// Removes everything, and returns the slots that had a server.
    pub(crate) async fn remove(
        &mut self,
        host: &Host,
        network: NetworkId,
    ) -> Result<Vec<Slot>, Error> {
        self.wired = None;
        self.awaiting.clear();
        let namespace = Namespace::open(network)?;
        let wiring = Wiring { switch: &host.switch, namespace: namespace.as_ref() };
        host.proxies.stop(network, &mut self.proxy, namespace.as_ref(), true).await?;

        let mut slots = host.directories.slots(network)?;
        slots.extend(self.servers.keys().chain([&Slot::Whole]));
        slots.sort();
        slots.dedup();
        for &slot in &slots {
            self.remove_server(host, network, slot, &wiring).await?;
        }
        for name in wiring.survey().await?.names() {
            wiring.unplug(name).await.unwrap_or_else(|error| warn!("{error}"));
        }
        Namespace::delete(network)?;
        for &slot in &slots {
            host.directories.remove(network, slot)?;
        }
        Ok(slots)
    }
}

fn recorded_device(directory: &Path) -> Result<Option<String>, Error> {
    Ok(files::read(&directory.join(file::INTERFACE))?.filter(|name| is_device_name(name)))
}

/// A damaged record must not lead to some other port of the switch.
fn is_device_name(text: &str) -> bool {
    text.len() == 14 && (text.starts_with("tap") || text.starts_with("ns-"))
}
