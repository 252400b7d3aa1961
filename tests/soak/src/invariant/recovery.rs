//! Whatever the faults were, the agents become ready again unaided, and finish their work.

use neutron_lab::Agent;

use super::{Invariant, Verdict};
use crate::model::{HOSTS, HostId};
use crate::site::{AGENTS, Site, fetch};

pub(crate) fn check(site: &Site) -> Verdict {
    HOSTS.into_iter().try_for_each(|host| check_host(site, host))
}

pub(crate) fn wait_ready(site: &Site, id: HostId, agent: Agent) -> Verdict {
    let name = agent.name();
    if !site[id].is_running(name) {
        return Err(Invariant::Recovery.broken(format!("{name} on {id:?} ended by itself")));
    }
    site.expect(Invariant::Recovery, || fetch(&site[id], agent, "readyz").map(drop))
}

pub(super) fn check_host(site: &Site, id: HostId) -> Verdict {
    let host = &site[id];
    for agent in AGENTS {
        let name = agent.name();
        wait_ready(site, id, agent)?;
        site.expect(Invariant::Growth, || {
            let metrics = fetch(host, agent, "metrics")?;
            let queues = Vec::from_iter(metrics.lines().filter(|it| it.contains("queue_depth{")));
            let is_empty = |line: &&str| line.rsplit(' ').next().map(str::parse) == Some(Ok(0.0));
            match !queues.is_empty() && queues.iter().all(is_empty) {
                true => Ok(()),
                false => Err(format!("the queues of {name} on {id:?} are {queues:?}")),
            }
        })?;
    }
    Ok(())
}
