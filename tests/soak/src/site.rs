//! The lab that a run takes place in: a controller of its own, and three hosts with both agents.

use std::fs;
use std::ops::Index;
use std::time::Duration;

use clap::ValueEnum;
use neutron_lab::{Agent, Cloud, Host, Ini, poll};

use crate::invariant::{Invariant, Verdict};
use crate::journal::Journal;
use crate::model::{HOSTS, HostId};
use crate::traffic::Traffic;

pub(crate) const AGENTS: [Agent; 2] = [Agent::Ovs, Agent::Dhcp];

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub(crate) enum Firewall {
    Openvswitch,
    IptablesHybrid,
}

pub(crate) struct Site {
    pub(crate) traffic: Traffic,
    hosts: [Host; 3],
    pub(crate) cloud: Cloud,
    pub(crate) journal: Journal,
    patience: Duration,
}

impl Site {
    pub(crate) fn boot(firewall: Firewall, patience: Duration) -> Self {
        // The server binds no port to a host that a run of faults has kept silent for too long.
        let server = Ini::new().set("DEFAULT", "agent_down_time", 600);
        let cloud = Cloud::private(&Ini::new(), &server);
        let journal = Journal::create(cloud.controller().dir().parent().expect("the lab's folder"));
        let driver = firewall.to_possible_value().expect("a driver with a name");
        let options = Ini::new()
            .set("DEFAULT", "enable_isolated_metadata", true)
            .set("DEFAULT", "resync_interval", 2)
            .set("DEFAULT", "rpc_response_timeout", 10)
            .set("agent", "report_interval", 10)
            .set("oslo_messaging_rabbit", "heartbeat_timeout_threshold", 4)
            .set("securitygroup", "firewall_driver", driver.get_name());
        let hosts = HOSTS.map(|_| cloud.host());
        for host in &hosts {
            // A disk of its own, small enough to fill.
            let state = host.state_path();
            host.sh(&format!("mount -t tmpfs -o size=4m,mode=755 state {}", state.display()));
            for agent in AGENTS {
                let options = options.clone().set("metrics", "listen", http_address(agent));
                host.start_agent(agent, &options);
            }
        }
        Self { traffic: Traffic::start(), hosts, cloud, journal, patience }
    }

    /// Waits for `check` to pass. If it never does, its last complaint is how `invariant` broke.
    pub(crate) fn expect<T>(
        &self,
        invariant: Invariant,
        mut check: impl FnMut() -> Result<T, String>,
    ) -> Verdict<T> {
        let mut complaint = String::new();
        let verdict = poll(self.patience, || match self.traffic.verdict() {
            Err(violation) => Some(Err(violation)),
            Ok(()) => check().map_err(|text| complaint = text).ok().map(Ok),
        });
        verdict.unwrap_or_else(|| {
            Err(invariant.broken(format!("after {:?}, {complaint}", self.patience)))
        })
    }

    /// Copies the state disks, which go with their hosts, to beside the logs.
    pub(crate) fn save_state(&self) {
        for host in &self.hosts {
            host.output(&format!("cp -a {0} {0}.copy", host.state_path().display()));
        }
    }
}

impl Index<HostId> for Site {
    type Output = Host;

    fn index(&self, host: HostId) -> &Host {
        &self.hosts[usize::from(host.0) - 1]
    }
}

/// A page of an agent's probes and metrics, if it answers with success.
pub(crate) fn fetch(host: &Host, agent: Agent, page: &str) -> Result<String, String> {
    let output =
        host.output(&format!("timeout 10 busybox wget -qO- http://{}/{page}", http_address(agent)));
    match output.status.success() {
        true => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
        false => {
            let cause = String::from_utf8_lossy(&output.stderr);
            Err(format!("/{page} of {} on {} fails: {}", agent.name(), host.name(), cause.trim()))
        }
    }
}

fn http_address(agent: Agent) -> &'static str {
    if agent == Agent::Ovs { "127.0.0.1:9101" } else { "127.0.0.1:9102" }
}

/// The name of each of a host's processes, and its id there.
pub(crate) fn processes(host: &Host) -> Vec<(String, u32)> {
    let entries = fs::read_dir(host.path("/proc")).expect("listing processes").flatten();
    let describe = |entry: fs::DirEntry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        Some((fs::read_to_string(entry.path().join("comm")).ok()?.trim().to_owned(), pid))
    };
    entries.filter_map(describe).collect()
}
