//! The lab that a run takes place in: a controller, and three hosts with both agents.

use std::collections::BTreeMap;
use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::ops::Index;
use std::sync::Mutex;
use std::time::Duration;

use clap::ValueEnum;
use neutron_lab::{
    Agent, Cloud, Cluster, Host, Ini, MetadataService, Netns, Nova, Proxy, poll, stretched,
};

use crate::invariant::{Invariant, Verdict, Violation};
use crate::journal::Journal;
use crate::model::{HOSTS, HostId, Model, Router};
use crate::plan::faults::PROXIED;
use crate::traffic::Traffic;

pub(crate) const AGENTS: [Agent; 2] = [Agent::Ovs, Agent::Dhcp];
/// The hosts of an HA router. The first does a distributed router's SNAT.
pub(crate) const ROUTER_HOSTS: [HostId; 2] = [HOSTS[1], HOSTS[2]];
/// How many violations of each invariant are noted, in a run that keeps going.
const NOTED_VIOLATIONS: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub(crate) enum Firewall {
    Openvswitch,
    IptablesHybrid,
}

#[derive(Clone, Copy)]
pub(crate) struct Setup {
    /// The driver that every host starts with.
    pub(crate) firewall: Firewall,
    pub(crate) router: Option<Router>,
    pub(crate) has_cluster: bool,
    pub(crate) has_host_dhcp: bool,
    pub(crate) has_services: bool,
    /// Whether the controller is that of `lab up`.
    pub(crate) is_shared: bool,
    pub(crate) patience: Duration,
    pub(crate) keeps_going: bool,
}

pub(crate) struct Site {
    pub(crate) traffic: Traffic,
    /// Between [`PROXIED`] and a lone broker.
    pub(crate) proxy: Option<Proxy>,
    hosts: [Host; 3],
    pub(crate) nova: Nova,
    pub(crate) cloud: Cloud,
    pub(crate) journal: Journal,
    pub(crate) setup: Setup,
    drivers: Mutex<BTreeMap<HostId, Driver>>,
    violations: Mutex<Vec<Violation>>,
}

struct Driver {
    firewall: Firewall,
    /// Whether some VIFs may still have the other.
    has_changed: bool,
}

impl Site {
    pub(crate) fn boot(setup: Setup) -> Self {
        let cloud = start_controller(setup);
        let hosts = HOSTS.map(|_| cloud.host());
        let journal = Journal::create(hosts[0].dir().parent().expect("the lab's folder"));
        let drivers = HOSTS.map(|id| (id, Driver { firewall: setup.firewall, has_changed: false }));
        let mut site = Self {
            traffic: Traffic::start(),
            proxy: None,
            hosts,
            nova: Nova::impatient(&cloud),
            cloud,
            journal,
            setup,
            drivers: Mutex::new(drivers.into()),
            violations: Mutex::default(),
        };
        site.proxy = (!setup.has_cluster).then(|| site[PROXIED].broker_proxy());
        for id in HOSTS {
            // A disk of its own, small enough to fill.
            let (host, state) = (&site[id], site[id].state_path());
            host.sh(&format!("mount -t tmpfs -o size=4m,mode=755 state {}", state.display()));
            MetadataService::on(host);
            AGENTS.into_iter().for_each(|agent| site.start_agent(id, agent));
            site.start_l3_agent(id);
            let netns = host.netns().clone();
            site.traffic.watch(id, move || get(&netns, Agent::Ovs, "readyz").is_ok());
        }
        // Until then it may not have all its queues.
        for host in site.hosts.iter().filter(|host| host.is_running(Agent::UpstreamL3.name())) {
            host.wait_log(Agent::UpstreamL3.name(), "L3 agent started");
        }
        site
    }

    /// Starts one of our agents, or upstream's in its place.
    pub(crate) fn start_agent(&self, id: HostId, agent: Agent) {
        let seconds = |seconds| stretched(Duration::from_secs(seconds)).as_secs();
        let driver = self.drivers.lock().expect("the drivers")[&id].firewall.to_possible_value();
        let ours = [
            (true, ",log"),
            (self.setup.has_host_dhcp, ",dhcp"),
            (self.setup.has_services, ",dns_forwarder,metadata_path,local_ip"),
        ];
        let ours = ours.into_iter().filter(|&(is_on, _)| is_on && agent == Agent::Ovs);
        let extensions = ours.fold("qos".to_owned(), |list, (_, more)| list + more);
        let is_distributed = self.setup.router == Some(Router::Distributed);
        let mut options = Ini::new()
            .set("DEFAULT", "force_metadata", true)
            .set("DEFAULT", "resync_interval", 2)
            .set("DEFAULT", "rpc_response_timeout", seconds(10))
            .set("agent", "report_interval", seconds(10))
            .set("agent", "enable_distributed_routing", is_distributed)
            .set("metrics", "listen", http_address(agent))
            .set("oslo_messaging_rabbit", "heartbeat_timeout_threshold", seconds(4))
            .set("securitygroup", "firewall_driver", driver.expect("a named driver").get_name());
        if agent.name() == Agent::Ovs.name() {
            let log = self[id].dir().join("packets.log");
            options = options.set("agent", "extensions", extensions).set(
                "network_log",
                "local_output_log_base",
                log.display(),
            );
        }
        // Frequent comparisons would hide an agent's own mistakes, so only this one makes them.
        if let (Some(proxy), PROXIED, Agent::Ovs) = (&self.proxy, id, agent) {
            options = options.through(proxy).set("agent", "comparison_interval", seconds(20));
        }
        self[id].start_agent(agent, &options);
    }

    fn start_l3_agent(&self, id: HostId) {
        let mode = match self.setup.router {
            Some(Router::Ha) if ROUTER_HOSTS.contains(&id) => "legacy",
            Some(Router::Distributed) if id == ROUTER_HOSTS[0] => "dvr_snat",
            Some(Router::Distributed) => "dvr",
            _ => return,
        };
        // Unlike an internal port, a veth pair outlives a restart of the userspace datapath.
        let options = Ini::new()
            .set("DEFAULT", "agent_mode", mode)
            .set("DEFAULT", "ovs_use_veth", true)
            .set("DEFAULT", "ha_vrrp_advert_int", 1)
            .set("DEFAULT", "enable_metadata_proxy", false)
            // The state disk is for our agents to find full.
            .set("DEFAULT", "state_path", self[id].dir().display());
        self[id].start_agent(Agent::UpstreamL3, &options);
    }

    /// A distributed router's SNAT ports send only what comes from outside. Nothing answers there, so
    /// no switch would ever learn where they are.
    pub(crate) fn announce_snat(&self) {
        if self.setup.router == Some(Router::Distributed) {
            self[ROUTER_HOSTS[0]].sh(r"router=$(ls /run/netns | grep ^snat-)
                ip -n $router -4 -oneline address | grep ' sg-' | while read -r _ device _ ip _; do
                    ip netns exec $router arping -q -U -c1 -I $device ${ip%/*}
                done");
        }
    }

    /// Has an HA router's master send from each of its ports, as it would in answer to ARP.
    ///
    /// When a partition heals, the master that yields may be the last that the switches have heard,
    /// and keepalived's other master then announces nothing. A real guest would soon ask for its
    /// gateway again. These guests never do.
    pub(crate) fn announce_master(&self) {
        if self.setup.router == Some(Router::Ha) {
            self.journal.note(format_args!("    the HA router's master announces itself"));
            for host in ROUTER_HOSTS {
                self[host].sh(r"router=$(ls /run/netns | grep ^qrouter-)
                    ip -n $router -4 -oneline address | grep ' q[rg]-' | while read -r _ device _ ip _; do
                        ip netns exec $router arping -q -U -c1 -I $device ${ip%/*} || true
                    done");
            }
        }
    }

    /// Deletes the routers' connections that disagree with their floating IPs, which the L3 agent leaves.
    ///
    /// A probe that came before a floating IP's rule is tracked as untranslated, and those that follow
    /// would keep it so for ever. And a standby keeps the translations of a floating IP that has gone,
    /// so it would use them again if it became the master.
    pub(crate) fn forget_stale_translations(&self, model: &Model) {
        if self.setup.router.is_none() {
            return;
        }
        let floating = model.guests.values().filter(|guest| guest.has_floating_ip);
        let addresses = Vec::from_iter(floating.map(|guest| guest.floating_ip().to_string()));
        // `conntrack -D` fails if nothing matches.
        let script = format!(
            r#"floating=' {} '
            for router in $(ls /run/netns | grep ^qrouter-); do
                tracker="ip netns exec $router conntrack"
                for ip in $floating; do $tracker -D --orig-dst $ip --reply-src $ip || true; done
                for ip in $($tracker -L --dst-nat | sed -E 's/.* dst=([^ ]+) .* dst=.*/\1/' | sort -u); do
                    case $floating in *" $ip "*) ;; *) $tracker -D --orig-dst $ip || true ;; esac
                done
            done"#,
            addresses.join(" ")
        );
        self.hosts.iter().for_each(|host| drop(host.sh(&script)));
    }

    /// Takes effect when the host's OVS agent is next started.
    pub(crate) fn change_driver(&self, id: HostId) {
        self.drivers.lock().expect("the drivers").entry(id).and_modify(|driver| {
            driver.has_changed = true;
            driver.firewall = match driver.firewall {
                Firewall::Openvswitch => Firewall::IptablesHybrid,
                Firewall::IptablesHybrid => Firewall::Openvswitch,
            };
        });
    }

    /// Whether the host's driver has changed since this was last asked.
    pub(crate) fn take_driver_change(&self, id: HostId) -> bool {
        let mut drivers = self.drivers.lock().expect("the drivers");
        drivers.get_mut(&id).is_some_and(|driver| std::mem::take(&mut driver.has_changed))
    }

    /// Waits for `check` to pass. If it never does, its last complaint is how `invariant` broke.
    pub(crate) fn expect<T>(
        &self,
        invariant: Invariant,
        mut check: impl FnMut() -> Result<T, String>,
    ) -> Verdict<T> {
        let (mut complaint, patience) = (String::new(), self.setup.patience);
        let verdict = poll(patience, || match self.note(self.traffic.verdict()) {
            Err(violation) => Some(Err(violation)),
            Ok(()) => check().map_err(|text| complaint = text).ok().map(Ok),
        });
        verdict.unwrap_or_else(|| Err(invariant.broken(format!("after {patience:?}, {complaint}"))))
    }

    /// In a run that keeps going, takes note of a violation. Otherwise passes it on.
    pub(crate) fn note(&self, verdict: Verdict) -> Verdict {
        match verdict {
            Err(violation) if self.setup.keeps_going => {
                let mut noted = self.violations.lock().expect("the violations");
                let alike = noted.iter().filter(|it| it.invariant == violation.invariant);
                if alike.count() < NOTED_VIOLATIONS {
                    self.journal.note(&violation);
                    self.save_switches(&format!("switch-{}.txt", noted.len() + 1));
                    noted.push(violation);
                }
                Ok(())
            }
            other => other,
        }
    }

    pub(crate) fn first_noted(&self) -> Verdict {
        self.violations.lock().expect("the violations").first().cloned().map_or(Ok(()), Err)
    }

    /// Writes each host's cached flows, connections and integration bridge to a file of this name.
    pub(crate) fn save_switches(&self, name: &str) {
        for host in &self.hosts {
            let dumps = host.output(
                "ovs-appctl -T 2 dpctl/dump-flows --names
                 ovs-appctl -T 2 dpctl/dump-conntrack
                 ovs-ofctl -t 2 -O OpenFlow14 --names dump-flows br-int",
            );
            host.write(name, dumps.stdout);
        }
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

fn start_controller(setup: Setup) -> Cloud {
    // The server binds no port to a host that a run of faults has kept silent for too long.
    let server = Ini::new().set("DEFAULT", "agent_down_time", 600);
    if setup.is_shared {
        Cloud::attach()
    } else if setup.has_cluster {
        let pinned = server.set("DEFAULT", "transport_url", Cluster::transport_url(&[0]));
        Cloud::clustered(&Cluster::kolla_queues(), &pinned)
    } else {
        Cloud::private(&Ini::new(), &server)
    }
}

/// A page of an agent's probes and metrics, if it answers with success.
pub(crate) fn fetch(host: &Host, agent: Agent, page: &str) -> Result<String, String> {
    get(host.netns(), agent, page)
        .map_err(|cause| format!("/{page} of {} on {} fails: {cause}", agent.name(), host.name()))
}

fn get(netns: &Netns, agent: Agent, page: &str) -> Result<String, String> {
    let exchange = || {
        let (mut stream, mut reply) = (TcpStream::connect(http_address(agent))?, String::new());
        stream.set_read_timeout(Some(stretched(Duration::from_secs(10))))?;
        stream.write_all(format!("GET /{page} HTTP/1.0\r\n\r\n").as_bytes())?;
        stream.read_to_string(&mut reply).map(|_| reply)
    };
    let reply = netns.enter(exchange).map_err(|error| error.to_string())?;
    let (head, body) = reply.split_once("\r\n\r\n").unwrap_or_default();
    if head.split(' ').nth(1) == Some("200") { Ok(body.into()) } else { Err(body.trim().into()) }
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
