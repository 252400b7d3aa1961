//! All that this host has for one network, and the order in which it is put right.

mod directories;
mod plan;
mod seals;
mod served;
mod shared;

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use neutron_types::NetworkId;
use tracing::{info, warn};

pub(crate) use self::directories::Directories;
pub(crate) use self::plan::NetworkPlan;
pub(crate) use self::shared::Host;
use crate::dnsmasq::{self, DnsmasqPlan, Enrolment, file};
use crate::files::{self, Staged};
use crate::host::{Device, FoundDevices, NamespaceSpec, Wiring};
use crate::metadata;
use crate::netns::{Namespace, NamespaceId};
use crate::pass::{CheckDepth, Pass};
use crate::process::{Daemon, Process, Program, Supervisor};
use crate::scope::{Omission, SegmentSlot};
use crate::{Error, Network, Outcome};

/// The namespace as the last pass left it.
struct Wired {
    namespace: NamespaceId,
    spec: NamespaceSpec,
    foreign_devices: Vec<String>,
}

/// One network's daemons and wiring, as known between passes. All of this can be found again on the
/// host.
#[derive(Default)]
pub(crate) struct NetworkRuntime {
    wired: Option<Wired>,
    servers: BTreeMap<SegmentSlot, Option<dnsmasq::Running>>,
    /// The dnsmasqs that were running at the start, which are watched until a pass takes them over.
    unclaimed: BTreeMap<SegmentSlot, dnsmasq::Running>,
    proxy: Option<metadata::Running>,
    /// What the last pass has left to be done between passes.
    enrolments: Vec<Enrolment>,
    /// The omissions that have been logged.
    omissions: HashSet<Omission>,
}

impl NetworkRuntime {
    pub(crate) fn is_empty(&self) -> bool {
        self.wired.is_none() && self.servers.is_empty() && self.proxy.is_none()
    }

    pub(crate) fn is_enrolling(&self) -> bool {
        !self.enrolments.is_empty()
    }

    /// Does a little of what the last pass has left.
    pub(crate) async fn enrol(&mut self) {
        let Some(mut enrolment) = self.enrolments.pop() else { return };
        match enrolment.advance().await {
            Ok(has_more) => self.enrolments.extend(has_more.then_some(enrolment)),
            Err(error) => warn!("{error}"),
        }
    }

    /// Watches a dnsmasq that no pass has reached yet. Returns whether it runs.
    pub(crate) fn watch_existing(
        &mut self,
        host: &Host,
        network: NetworkId,
        slot: SegmentSlot,
        supervisor: &Supervisor,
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
            self.unclaimed.insert(slot, supervisor.watch(instance.into(), process));
        }
        Ok(true)
    }

    pub(crate) fn plan(&mut self, host: &Host, network: &Network) -> Result<NetworkPlan, Error> {
        let mut omissions = Vec::new();
        let plan = NetworkPlan::new(&host.settings, host.has_ipv6, network, &mut omissions)?;
        for omission in omissions.iter().filter(|it| !self.omissions.contains(it)) {
            warn!("{omission}");
        }
        self.omissions = omissions.into_iter().collect();
        Ok(plan)
    }

    /// Whether the plan asks nothing new of the namespace.
    pub(crate) fn is_wired_for(&self, plan: &NetworkPlan) -> Result<bool, Error> {
        let namespace = Namespace::open(plan.network)?.map(|it| it.id());
        Ok(self.wired.as_ref().is_some_and(|wired| {
            Some(wired.namespace) == namespace
                && wired.spec == plan.spec
                && wired.foreign_devices.iter().all(|name| plan.foreign_devices.contains(name))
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
        plan: NetworkPlan,
        depth: CheckDepth,
        supervisor: Supervisor,
    ) -> Result<Outcome, Error> {
        let network = plan.network;
        // The directory is created first and removed last, so that a half-made network is listed.
        for server in &plan.servers {
            host.directories.make(network, server.slot)?;
        }
        let (namespace, namespace_is_vacant) = match Namespace::open(network)? {
            // After a container's restart, this check saves a search of `/proc` for each network.
            Some(namespace) if self.is_empty() && self.unclaimed.is_empty() => {
                let is_vacant = namespace.has_no_sockets().await?;
                (namespace, is_vacant)
            }
            Some(namespace) => (namespace, false),
            None => (Namespace::create(network).await?, true),
        };
        let pass = Pass { network, depth, namespace, namespace_is_vacant, supervisor };

        for server in &plan.servers {
            if let Err(error) = server.adopt(self.servers.entry(server.slot).or_default(), &pass) {
                // The proxy that runs may be one that trusts guests.
                let proxied = host.proxies.converge(plan.proxy.as_ref(), &mut self.proxy, &pass);
                proxied.await.unwrap_or_else(|error| warn!("{error}"));
                return Err(error);
            }
        }
        self.unclaimed.clear();
        if depth == CheckDepth::FilesOnly {
            return self.run_daemons(host, &plan, &pass).await;
        }

        self.wired = None;
        let error = match self.wire(host, &plan, &pass).await {
            Ok(outcome) => return Ok(outcome.max(self.run_daemons(host, &plan, &pass).await?)),
            Err(error) => error,
        };
        // One device's failure must not hold up the other devices' servers, or the proxy.
        let rest = async {
            let wiring = Wiring { switch: &host.switch, namespace: Some(&pass.namespace) };
            match plan.within(host, &wiring.found_devices().await?)? {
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
        plan: &NetworkPlan,
        pass: &Pass,
    ) -> Result<Outcome, Error> {
        let mut served = self.serve(&plan.servers, pass).await;
        if served.is_err() && plan.servers.len() > 1 {
            // The first server answers DNS. A new first server cannot start until the former first
            // server has given up port 53, which that has done by now.
            served = self.serve(&plan.servers, pass).await;
        }
        let proxied = host.proxies.converge(plan.proxy.as_ref(), &mut self.proxy, pass).await;
        let outcome = served?;
        proxied.map(|()| outcome).map_err(|cause| Error::Metadata { cause: cause.into() })
    }

    /// Converges every server, even after one has failed.
    async fn serve(&mut self, servers: &[DnsmasqPlan], pass: &Pass) -> Result<Outcome, Error> {
        let mut result = Ok(Outcome::Unchanged);
        let mut first = None;
        self.enrolments.clear();
        for server in servers {
            let running = self.servers.entry(server.slot).or_default();
            let done = server.converge(running, first.as_deref(), &mut self.enrolments, pass).await;
            if server.slot == servers[0].slot {
                first = running.as_ref().map(|running| running.process());
            }
            result = worst(result, done);
        }
        result
    }

    /// Puts the namespace right, and returns whether that stopped a running server. Each device is
    /// tried even after another has failed.
    async fn wire(
        &mut self,
        host: &Host,
        plan: &NetworkPlan,
        pass: &Pass,
    ) -> Result<Outcome, Error> {
        let wiring = Wiring { switch: &host.switch, namespace: Some(&pass.namespace) };
        let mut result = Ok(Outcome::Unchanged);
        let mut slots = host.directories.slots(plan.network)?;
        slots.extend(self.servers.keys());
        for slot in slots.into_iter().filter(|slot| plan.servers.iter().all(|it| it.slot != *slot))
        {
            let removed = self.remove_server(host, plan.network, slot, &wiring).await;
            let removed = removed.and_then(|()| host.directories.remove(plan.network, slot));
            result = worst(result, removed.map(|()| Outcome::Unchanged));
        }

        let found = wiring.found_devices().await?;
        wiring.unplug_stale(&found, |name| plan.keeps(name)).await;
        let is_own = |name: &str| plan.spec.devices.iter().any(|it| it.name == name);
        let foreign_devices = found.names().filter(|name| plan.keeps(name) && !is_own(name));
        let foreign_devices = foreign_devices.map(String::from).collect();

        let plugging = async {
            for (server, device) in plan.servers.iter().zip(&plan.spec.devices) {
                let done = async {
                    let outcome = self.plug(host, server, device, &found, pass).await?;
                    wiring
                        .configure(device, plan.spec.mtu, host.settings.userspace_datapath)
                        .await?;
                    Ok(outcome)
                };
                result = worst(result, done.await);
            }
            result
        };
        let (filtered, plugged) = tokio::join!(wiring.filter(&plan.spec, &found), plugging);
        let outcome = filtered.and(plugged)?;
        let spec = plan.spec.clone();
        self.wired = Some(Wired { namespace: pass.namespace.id(), spec, foreign_devices });
        Ok(outcome)
    }

    async fn plug(
        &mut self,
        host: &Host,
        server: &DnsmasqPlan,
        device: &Device,
        found: &FoundDevices,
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
        if wiring.is_plugged(device, found).await? {
            return Ok(Outcome::Unchanged);
        }

        // A daemon whose sockets are bound to the old device is stopped before the device is
        // removed.
        let running = self.servers.entry(server.slot).or_default();
        let process = running.as_ref().map(|it| it.process()).filter(|it| it.is_alive());
        if let Some(process) = &process {
            info!("stopping dnsmasq {}: its device must be plugged again", process.pid);
            let kill_scripts = host.settings.kill_scripts_path.as_deref();
            process.stop(kill_scripts, Some(namespace)).await?;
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
        slot: SegmentSlot,
        wiring: &Wiring<'_>,
    ) -> Result<(), Error> {
        let key = slot.key(network);
        let directory = host.directories.path(network, slot);
        let pid_file = directory.join(file::PID);
        let kill_scripts = host.settings.kill_scripts_path.as_deref();

        let known = self.servers.remove(&slot).flatten().map(|running| running.process());
        let found = Process::from_pid_file(&pid_file, Program::Dnsmasq, &pid_file)?.map(Arc::new);
        for process in known.into_iter().chain(found) {
            process.stop(kill_scripts, wiring.namespace).await?;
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
    ) -> Result<Vec<SegmentSlot>, Error> {
        self.wired = None;
        self.unclaimed.clear();
        self.enrolments.clear();
        let namespace = Namespace::open(network)?;
        let wiring = Wiring { switch: &host.switch, namespace: namespace.as_ref() };
        host.proxies.stop(network, &mut self.proxy, namespace.as_ref(), true).await?;

        let mut slots = host.directories.slots(network)?;
        slots.extend(self.servers.keys().chain([&SegmentSlot::Whole]));
        slots.sort();
        slots.dedup();
        for &slot in &slots {
            self.remove_server(host, network, slot, &wiring).await?;
        }
        wiring.unplug_stale(&wiring.found_devices().await?, |_| false).await;
        Namespace::delete(network)?;
        for &slot in &slots {
            host.directories.remove(network, slot)?;
        }
        Ok(slots)
    }
}

/// The first error, or else the more disturbing outcome.
fn worst(one: Result<Outcome, Error>, other: Result<Outcome, Error>) -> Result<Outcome, Error> {
    Ok(one?.max(other?))
}

fn recorded_device(directory: &Path) -> Result<Option<String>, Error> {
    Ok(files::read(&directory.join(file::INTERFACE))?.filter(|name| is_device_name(name)))
}

/// A damaged record must not lead to some other port of the switch.
fn is_device_name(text: &str) -> bool {
    text.len() == 14 && (text.starts_with("tap") || text.starts_with("ns-"))
}
