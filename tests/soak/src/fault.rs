//! Causes faults, and ends them.

use std::thread::sleep;
use std::time::{Duration, Instant};

use neutron_lab::{
    Agent, Cluster, Controller, Direction, Host, Node, Signal, Switch, eventually, is_learned,
};

use crate::invariant::isolation::Lapse;
use crate::invariant::steady::Scope;
use crate::invariant::{Invariant, Verdict, recovery};
use crate::model::HostId;
use crate::plan::faults::{Fault, Link, PROXIED, Process};
use crate::site::{AGENTS, ROUTER_HOSTS, Site, fetch, processes};

/// Ends a fault.
type Remedy<'a> = Box<dyn FnOnce() -> Verdict + Send + 'a>;

/// Causes a fault. The call that it returns lets the fault last for `time`, ends it, and waits for
/// the streams that it may have stopped.
pub(crate) fn cause(site: &Site, fault: Fault, time: Duration) -> impl FnOnce() -> Verdict + Send {
    let outage = scope(fault).map(|scope| site.traffic.begin_outage(scope));
    let blindness = blinded(fault).map(|host| site.traffic.begin_blindness(host));
    let remedy = match fault {
        Fault::Kill(process) => kill(site, process),
        Fault::Freeze(process) => freeze(site, process),
        Fault::Cut(host, link) => cut(site, host, link),
        Fault::DeleteFlows(host, selection) => delete_flows(site, host, selection),
        Fault::FillDisk(host) => fill_disk(&site[host]),
        Fault::LosePushes => lose_pushes(site),
        Fault::RestartInOutage(host) => restart_in_outage(site, host),
        Fault::ChangeFirewall(host) => change_firewall(site, host),
        Fault::SwapOvsAgent(host) => swap_ovs_agent(site, host),
        Fault::SwapDhcpAgent(host) => swap_dhcp_agent(site, host),
        Fault::Partition(node) => partition(site.cloud.controller().cluster(), node),
        Fault::FailOver => fail_over(site),
    };
    move || {
        // Deleted flows are for the agent to put back, and excuse nothing once it has.
        if !matches!(fault, Fault::DeleteFlows(..)) {
            sleep(time);
        }
        remedy()?;
        outage.map_or(Ok(()), |outage| outage.end(site))?;
        blindness.into_iter().for_each(|blindness| blindness.end(site));
        Ok(())
    }
}

/// The host that a fault makes wrong with no sign to its agent.
fn blinded(fault: Fault) -> Option<HostId> {
    match fault {
        Fault::Freeze(Process::Switch(host))
        | Fault::Cut(host, Link::Underlay | Link::Physical) => Some(host),
        Fault::LosePushes => Some(PROXIED),
        _ => None,
    }
}

/// The streams that a fault may stop.
fn scope(fault: Fault) -> Option<Scope> {
    match fault {
        // Without its lock on the database, the userspace datapath forwards nothing.
        Fault::Kill(Process::Switch(host) | Process::Database(host))
        | Fault::Freeze(Process::Switch(host))
        | Fault::DeleteFlows(host, _) => Some(Scope::Switch(host)),
        Fault::Cut(host, link) => Some(Scope::Link(host, link)),
        _ => None,
    }
}

fn remedy<'a>(work: impl FnOnce() + Send + 'a) -> Remedy<'a> {
    Box::new(|| {
        work();
        Ok(())
    })
}

/// What a fault signals.
enum Victim<'a> {
    /// A daemon that the lab started, without the children that it has left to run.
    Daemon(&'a Node, &'static str),
    /// A daemon that the lab started, with its workers.
    Service(&'a Node, &'static str),
    /// Processes of the DHCP agent's, by their ids on the host.
    Children(&'a Host, String),
}

impl<'a> Victim<'a> {
    fn find(site: &'a Site, process: Process) -> Self {
        match process {
            Process::OvsAgent(host) => Self::Daemon(&site[host], Agent::Ovs.name()),
            Process::DhcpAgent(host) => Self::Daemon(&site[host], Agent::Dhcp.name()),
            Process::Switch(host) => Self::Daemon(&site[host], Switch::VSWITCHD),
            Process::Database(host) => Self::Daemon(&site[host], Switch::OVSDB),
            Process::Broker => Self::Service(site.cloud.controller(), Controller::BROKER),
            Process::BrokerNode(node) => {
                Self::Service(site.cloud.controller().cluster().node(node), Cluster::BROKER)
            }
            Process::Server => Self::Service(site.cloud.controller(), Controller::RPC),
            Process::Dnsmasq(host) => eventually("a dnsmasq to run", || {
                let all = processes(&site[host]).into_iter().filter(|(name, _)| name == "dnsmasq");
                let pids: Vec<_> = all.map(|(_, pid)| pid.to_string()).collect();
                (!pids.is_empty()).then(|| Self::Children(&site[host], pids.join(" ")))
            }),
        }
    }

    fn signal(&self, signal: Signal) {
        match *self {
            Self::Daemon(node, name) | Self::Service(node, name) if !node.is_running(name) => {
                panic!("{name} on {} ended by itself", node.name());
            }
            Self::Daemon(node, name) => node.signal(name, signal),
            Self::Service(node, name) => node.signal_group(name, signal),
            // The agent may have replaced some by now.
            Self::Children(host, ref pids) => drop(host.output(&format!("kill -{signal} {pids}"))),
        }
    }
}

fn kill(site: &Site, process: Process) -> Remedy<'_> {
    let victim = Victim::find(site, process);
    victim.signal(Signal::SIGKILL);
    let (Victim::Daemon(node, name) | Victim::Service(node, name)) = victim else {
        return remedy(|| {});
    };
    node.wait_exit(name);
    remedy(move || {
        node.start_again(name);
        match process {
            Process::Switch(host) | Process::Database(host) => {
                site[host].wait_database();
                site[host].wait_configured();
            }
            Process::Broker => site.cloud.controller().wait_broker(),
            Process::BrokerNode(node) => site.cloud.controller().cluster().wait_node(node),
            _ => {}
        }
    })
}

fn freeze(site: &Site, process: Process) -> Remedy<'_> {
    let victim = Victim::find(site, process);
    victim.signal(Signal::SIGSTOP);
    remedy(move || victim.signal(Signal::SIGCONT))
}

fn cut(site: &Site, host: HostId, link: Link) -> Remedy<'_> {
    let bridge = match link {
        Link::Management => {
            // The proxy's connections do not go over the link.
            let proxy = site.proxy.as_ref().filter(|_| host == PROXIED);
            proxy.inspect(|proxy| proxy.stall());
            site[host].cut_management();
            return remedy(move || {
                site[host].restore_management();
                proxy.inspect(|proxy| proxy.restore());
            });
        }
        Link::Underlay => "underlay",
        Link::Physical => "phys1",
    };
    let set = move |state: &str| {
        let cable = site[host].name().replace("host", &format!("{bridge}-"));
        site.cloud.fabric().sh(&format!("ip link set {cable} {state}"));
    };
    set("nomaster");
    remedy(move || set(&format!("master {bridge}")))
}

fn delete_flows<'a>(site: &'a Site, id: HostId, selection: (&'a str, &'a str)) -> Remedy<'a> {
    let (host, (bridge, filter)) = (&site[id], selection);
    let deleted = host.flows(bridge, filter);
    let breach = site.traffic.begin_breach(id, Lapse::Anything);
    host.ofctl(&format!("del-flows {bridge} {filter}"));
    Box::new(move || {
        // Churn changes the flows meanwhile. A repair is one bundle, so any flow's return shows it.
        site.expect(Invariant::Recovery, || {
            let is_back = |flow: &String| !is_learned(flow) && deleted.contains(flow);
            let is_repaired = host.flows(bridge, filter).iter().any(is_back);
            is_repaired.then_some(()).ok_or_else(|| format!("{id:?} lacks the deleted flows"))
        })?;
        breach.end(site);
        Ok(())
    })
}

/// It is over when a comparison that began after the last loss has ended.
fn lose_pushes(site: &Site) -> Remedy<'_> {
    let proxy = site.proxy.as_ref().expect("a proxy to the broker");
    proxy.tamper(Direction::In, r#"\"push\""#, r#"\"lost\""#);
    Box::new(move || {
        proxy.restore();
        let restored = Instant::now();
        site.expect(Invariant::Recovery, || {
            let page = fetch(&site[PROXIED], Agent::Ovs, "readyz")?;
            let age =
                page.split_once("in step: ").and_then(|it| it.1.split(' ').next()?.parse().ok());
            let is_new = age.is_some_and(|age: u64| age + 3 < restored.elapsed().as_secs());
            is_new
                .then_some(())
                .ok_or_else(|| format!("{PROXIED:?} has made no comparison: {page}"))
        })
    })
}

fn restart_in_outage(site: &Site, host: HostId) -> Remedy<'_> {
    let mend = cut(site, host, Link::Management);
    AGENTS.into_iter().for_each(|agent| site[host].restart(agent.name(), Signal::SIGKILL));
    mend
}

fn change_firewall(site: &Site, host: HostId) -> Remedy<'_> {
    // The drivers learn addresses in different tables.
    site.traffic.expect_flooding();
    site.change_driver(host);
    replace(site, host, Agent::Ovs);
    remedy(|| {})
}

/// Upstream's agent stays at least until it has taken the whole host over. It writes its firewall
/// a hundred flows at a time, so streams may lose datagrams meanwhile. None may as ours returns.
fn swap_ovs_agent(site: &Site, host: HostId) -> Remedy<'_> {
    let breach = site.traffic.begin_breach(host, Lapse::WithinNetworks);
    let outage = site.traffic.begin_outage(Scope::Switch(host));
    replace(site, host, Agent::UpstreamOvs);
    Box::new(move || {
        site[host].wait_log(Agent::UpstreamOvs.name(), "iteration:1 completed");
        let takeover = outage.end(site);
        replace(site, host, Agent::Ovs);
        end_orphaned_monitors(&site[host]);
        recovery::wait_ready(site, host, Agent::Ovs)?;
        breach.end(site);
        takeover
    })
}

/// Upstream's OVS agent leaves its `ovsdb-client` behind if it is slow to stop and gets killed.
fn end_orphaned_monitors(host: &Host) {
    for (_, pid) in processes(host).into_iter().filter(|(name, _)| name == "ovsdb-client") {
        host.output(&format!("kill {pid}"));
    }
}

fn swap_dhcp_agent(site: &Site, host: HostId) -> Remedy<'_> {
    replace(site, host, Agent::UpstreamDhcp);
    remedy(move || {
        site[host].wait_log(Agent::UpstreamDhcp.name(), "Synchronizing state complete");
        replace(site, host, Agent::Dhcp);
    })
}

fn replace(site: &Site, host: HostId, agent: Agent) {
    site[host].stop(agent.name(), Signal::SIGTERM);
    site.start_agent(host, agent);
}

fn partition(cluster: &Cluster, node: usize) -> Remedy<'_> {
    cluster.isolate(node, false);
    remedy(move || {
        cluster.rejoin(node);
        cluster.wait_node(node);
    })
}

fn fail_over(site: &Site) -> Remedy<'_> {
    site.traffic.expect_flooding();
    let router = eventually("a master of the HA router", || {
        ROUTER_HOSTS.into_iter().find_map(|host| {
            let names = site[host].sh("ls /run/netns");
            let router = site[host].in_netns(names.lines().find(|it| it.starts_with("qrouter-"))?);
            router.sh("ip -4 address").contains("qg-").then_some(router)
        })
    });
    let set = move |state| {
        router.sh(&format!("ip link set $(ip -o link | grep -o 'ha-[^@:]*') {state}"));
    };
    set("down");
    remedy(move || set("up"))
}

fn fill_disk(host: &Host) -> Remedy<'_> {
    let filler = host.state_path().join("filler").display().to_string();
    let complaint = host.output(&format!("cat /dev/zero > {filler}")).stderr;
    assert!(String::from_utf8_lossy(&complaint).contains("No space left"), "the disk did not fill");
    remedy(move || drop(host.sh(&format!("rm {filler}"))))
}
