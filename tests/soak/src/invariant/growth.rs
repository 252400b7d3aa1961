//! Memory, descriptors, queues, namespaces and processes do not grow.
//!
//! What the model determines must match it exactly. An agent's memory and descriptors are compared
//! with earlier samples of the same process. [`super::recovery`] sees the agents' own queues empty.

use std::collections::{BTreeMap, BTreeSet};
use std::{fmt, fs};

use neutron_lab::Agent;

use super::{Invariant, Verdict, compare};
use crate::model::{Attachment, HOSTS, HostId, Model};
use crate::site::{AGENTS, Site, processes};

/// For bounded caches that fill, and for what the allocator keeps of a peak.
const SPARE_KIB: u64 = 2048;
/// Four for the bridges, which connect to their controller in their own time, and four that the
/// AMQP library opens once, when it first loses a connection.
const SPARE_DESCRIPTORS: usize = 8;

const ROUTERS_VIFS: &str = "select concat('tap', id) from ports
    where device_owner like 'network:%' and device_owner != 'network:dhcp'";

pub(crate) struct Growth {
    /// How many of the broker's queues had a consumer at the start, when agents have the most.
    /// It is unknown on a shared controller.
    queues: Option<usize>,
    lives: BTreeMap<(HostId, &'static str), Life>,
}

/// The samples of one process.
struct Life {
    pid: u32,
    samples: Vec<Sample>,
}

#[derive(Clone, Copy, Debug)]
struct Sample {
    /// How many networks it holds descriptors for.
    networks: usize,
    descriptors: usize,
    kib: u64,
}

impl Growth {
    pub(crate) fn new(site: &Site) -> Self {
        let queues = (!site.setup.is_shared).then(|| consumed_queues(site).len());
        assert!(queues.is_none_or(|it| it > HOSTS.len() * AGENTS.len()), "only {queues:?} queues");
        Self { queues, lives: BTreeMap::new() }
    }

    pub(crate) fn check(&mut self, site: &Site, model: &Model) -> Verdict {
        // The server opens some of its queues only when it is first used.
        if self.lives.is_empty() {
            self.queues = self.queues.map(|most| most.max(consumed_queues(site).len()));
        }
        site.expect(Invariant::Growth, || self.check_broker(site))?;
        for host in HOSTS {
            site.expect(Invariant::Growth, || check_inventory(site, host, model))?;
            for agent in AGENTS {
                let (name, pid) = (agent.name(), site[host].daemon_pid(agent.name()));
                let networks = if agent == Agent::Dhcp { model.served_by(host) } else { 0 };
                let old = self.lives.remove(&(host, name)).filter(|life| life.pid == pid);
                let mut samples = old.map(|life| life.samples).unwrap_or_default();
                samples.push(site.expect(Invariant::Growth, || {
                    let sample = Sample::take(pid, networks).ok_or("it has ended".to_owned());
                    let sample = sample.and_then(|sample| sample.within(&samples));
                    sample.map_err(|complaint| format!("{name} on {host:?}: {complaint}"))
                })?);
                self.lives.insert((host, name), Life { pid, samples });
            }
        }
        Ok(())
    }

    fn check_broker(&self, site: &Site) -> Result<(), String> {
        let Some(most) = self.queues else { return Ok(()) };
        let queues = consumed_queues(site);
        match queues.len() <= most && queues.values().all(|&messages| messages == 0) {
            true => Ok(()),
            false => Err(format!("the broker had {most} empty queues, now {queues:#?}")),
        }
    }
}

impl Sample {
    fn take(pid: u32, networks: usize) -> Option<Self> {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        let kib = status.split_once("RssAnon:")?.1.split_whitespace().next()?.parse().ok()?;
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).ok()?.count();
        Some(Self { networks, descriptors, kib })
    }

    /// The limits come from the first and the least of the samples, so they cannot creep up.
    fn within(self, earlier: &[Self]) -> Result<Self, String> {
        let first = earlier.first().filter(|first| self.kib > first.kib + SPARE_KIB);
        let busier = earlier.iter().filter(|other| other.networks >= self.networks);
        let least = busier.min_by_key(|other| other.descriptors);
        match first.or(least.filter(|it| self.descriptors > it.descriptors + SPARE_DESCRIPTORS)) {
            Some(before) => Err(format!("it grew from {before:?} to {self:?}")),
            None => Ok(self),
        }
    }
}

/// How many messages wait in each queue that is in use. A killed agent's queues are left to expire.
fn consumed_queues(site: &Site) -> BTreeMap<String, u64> {
    let listing = site.cloud.controller().rabbitmqctl("list_queues name consumers messages type");
    let consumed = |line: &str| match Vec::from_iter(line.split('\t'))[..] {
        // A stream keeps what has been read.
        [name, consumers, _, "stream"] if consumers != "0" => Some((name.into(), 0)),
        [name, consumers, messages, _] if consumers != "0" => {
            Some((name.into(), messages.parse().ok()?))
        }
        _ => None,
    };
    listing.lines().filter_map(consumed).collect()
}

/// A host has exactly the processes, namespaces and VIFs that its guests and networks call for.
fn check_inventory(site: &Site, id: HostId, model: &Model) -> Result<(), String> {
    let host = &site[id];
    let guests = Vec::from_iter(model.guests.values().filter(|guest| guest.host == id));
    let count = |kind| guests.iter().filter(|guest| guest.attachment == kind).count();
    let (plain, trunks) = (count(Attachment::Plain), count(Attachment::TrunkParent));
    let served = model.served_by(id);
    let daemons = ["ovsdb-server", "ovs-vswitchd", "ovs-agent", "dhcp-agent"];
    let varying = [
        ("dnsmasq", served),
        ("haproxy", served + usize::from(site.setup.has_services)),
        ("namespace", plain + trunks + served),
        ("VIF", plain + served),
        ("trunk patch", guests.len() - plain),
    ];
    let mut wanted = BTreeMap::from_iter(daemons.map(|name| (name, 1)).into_iter().chain(varying));
    wanted.retain(|_, count| *count > 0);

    let mut things = Vec::from_iter(processes(host).into_iter().map(|(name, _)| name));
    match site.setup.router {
        // Upstream's L3 agent has helpers that come and go.
        Some(_) => things.retain(|name| {
            varying.iter().any(|it| it.0 == name) || daemons.contains(&name.as_str())
        }),
        // These are the node's own.
        None => wanted.extend([("bash", 1), ("head", 1)]),
    }
    for entry in fs::read_dir(host.path("/run/netns")).expect("listing namespaces").flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let is_routers = ["qrouter-", "snat-", "fip-"].iter().any(|it| name.starts_with(it));
        things.extend((!is_routers).then(|| "namespace".into()));
    }
    let routers = site.cloud.sql(ROUTERS_VIFS);
    for port in host.ports("br-int").iter().filter(|port| !routers.contains(*port)) {
        match port.get(..3) {
            Some("tap" | "qvo") => things.push("VIF".into()),
            Some("tpi" | "spi") => things.push("trunk patch".into()),
            _ => {}
        }
    }
    let mut found = BTreeMap::<String, usize>::new();
    things.into_iter().for_each(|name| *found.entry(name).or_default() += 1);

    let found = BTreeSet::from_iter(found.iter().map(|(name, &count)| (name.as_str(), count)));
    compare(
        &format!("{id:?} has the wrong number of things"),
        &found,
        &wanted.into_iter().collect(),
    )
}

impl fmt::Display for Growth {
    /// The agents of the first host, which have lived through the whole run.
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "growth on {:?}:", HOSTS[0])?;
        for ((_, name), life) in self.lives.iter().filter(|((host, _), _)| *host == HOSTS[0]) {
            if let (Some(first), Some(last)) = (life.samples.first(), life.samples.last()) {
                write!(out, " {name} {} to {} KiB,", first.kib, last.kib)?;
                write!(out, " {} to {} descriptors;", first.descriptors, last.descriptors)?;
            }
        }
        self.queues.iter().try_for_each(|most| write!(out, " at most {most} queues in use"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample(networks: usize, descriptors: usize, kib: u64) -> Sample {
        Sample { networks, descriptors, kib }
    }

    #[test]
    fn a_slow_leak_does_not_raise_its_own_limit() {
        let earlier = [sample(1, 20, 1000), sample(1, 23, 2500)];
        assert!(sample(1, 28, 3000).within(&earlier).is_ok());
        assert!(sample(1, 29, 3000).within(&earlier).is_err());
        assert!(sample(1, 24, 3100).within(&earlier).is_err());
    }

    #[test]
    fn more_networks_may_take_more_descriptors_but_must_give_them_back() {
        let earlier = [sample(1, 20, 1000), sample(3, 30, 1000)];
        assert!(sample(4, 40, 1000).within(&earlier).is_ok());
        assert!(sample(1, 30, 1000).within(&earlier).is_err());
    }
}
