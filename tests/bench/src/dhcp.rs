//! The DHCP agent: new networks, a restart, and a reboot of its host.

use std::collections::BTreeSet;
use std::fs;
use std::time::{Duration, Instant};

use clap::value_parser;
use neutron_lab::{Agent, Host, Ini, Network, Vm, id};
use serde_json::json;

use crate::figure::{Figure, Target, Unit, median};
use crate::report::{Report, Sheet, progress};
use crate::subject::{BRIEFLY, Comparison, SETTLED, Subject};
use crate::timing::when;

/// How many networks the agent serves, unless the user says.
pub(crate) const NETWORKS: u16 = 50;
/// How many networks get a port while the agent is down.
const NEW_PORTS: usize = 5;
/// The pause between queries of the database, each of which costs some CPU.
const STEP: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// How many networks the agent serves.
    #[arg(long, default_value_t = NETWORKS, value_parser = value_parser!(u16).range(1..=1000))]
    pub(crate) size: u16,
    #[command(flatten)]
    pub(crate) comparison: Comparison,
}

pub(crate) fn run(args: &Args, report: &mut Report) {
    let title = format!("DHCP agent, {} networks", args.size);
    for (side, agent) in args.comparison.sides.agents(Agent::Dhcp, Agent::UpstreamDhcp) {
        report.measure(&title, side, |sheet| measure(agent, args, sheet));
    }
}

fn measure(agent: Agent, args: &Args, sheet: &mut Sheet<'_>) {
    let mut site = Site { subject: Subject::boot(agent, Ini::new()), networks: Vec::new() };
    // Our OVS agent wires the ports on both sides, so that only the DHCP agent differs.
    site.host().start_agent(Agent::Ovs, &Ini::new());
    site.host().wait_registered(Agent::Ovs);
    site.subject.settle(SETTLED);

    progress(format_args!("  creating {} networks", args.size));
    let samples = args.comparison.samples.min(args.size);
    let (times, floors): (Vec<_>, Vec<_>) = (0..samples).map(|_| site.time_new_network()).unzip();
    let up = Figure::times("Subnet created to dnsmasq up", &times).floor(median(&floors));
    sheet.record(up.target(Target::Ratio(1.5)));
    (samples..args.size).for_each(|_| site.add_network());
    when("every dnsmasq", STEP, || site.is_serving());
    let guest = site.boot_guest();
    site.subject.settle(SETTLED);
    let memory = Figure::new("Memory", Unit::Mebibytes, site.subject.memory());
    sheet.record(memory.target(Target::Ratio(30.0)));

    progress("  restarting the agent");
    let before = site.servers();
    site.subject.kill();
    site.recover("Restart", Target::Ratio(30.0), sheet);
    let replaced = before.difference(&site.servers()).count();
    sheet.record(Figure::violations("Restart dnsmasq processes replaced", replaced as u64));
    guest.lease();

    progress("  rebooting");
    site.subject.kill();
    site.lose_all_but_files();
    site.recover("Reboot", Target::Ratio(15.0), sheet);
    guest.lease();
}

/// The agent, and the networks that it serves.
struct Site {
    subject: Subject,
    networks: Vec<Network>,
}

impl Site {
    fn host(&self) -> &Host {
        &self.subject.host
    }

    fn newest(&self) -> &Network {
        self.networks.last().expect("a network")
    }

    fn add_network(&mut self) {
        let cidr = format!("10.{}.{}.0/24", self.networks.len() / 256, self.networks.len() % 256);
        let subnet = json!({"enable_dhcp": true});
        let network = self.subject.cloud().network_with("vxlan", &cidr, json!({}), subnet);
        self.networks.push(network);
    }

    /// The time from the API's answer for a subnet to its dnsmasq, and the server's share of it.
    fn time_new_network(&mut self) -> (Duration, Duration) {
        self.add_network();
        let (start, server_cpu) = (Instant::now(), self.subject.server_cpu());
        let is_up = || self.server(self.newest()).is_some();
        let time = when("a dnsmasq", Duration::from_millis(2), is_up) - start;
        let floor = self.subject.server_cpu() - server_cpu;
        self.subject.settle(BRIEFLY);
        (time, floor)
    }

    /// A guest that has had a lease.
    fn boot_guest(&self) -> Vm {
        let guest = Vm::new(self.host(), self.host().port(self.newest(), json!({})));
        guest.plug();
        guest.lease();
        guest
    }

    /// Creates ports that wait for the stopped agent, starts it, and times it until they are
    /// reported ready and every network has a dnsmasq.
    fn recover(&self, event: &str, cpu_target: Target, sheet: &mut Sheet<'_>) {
        let Self { subject, networks } = self;
        let ports: Vec<_> = (networks.iter().step_by(networks.len().div_ceil(NEW_PORTS)))
            .map(|network| format!("'{}'", id(&self.host().port(network, json!({})))))
            .collect();
        let waiting = format!(
            "select count(*) from provisioningblocks join ports using (standard_attr_id)
             where entity = 'DHCP' and id in ({})",
            ports.join(",")
        );
        let waiting = || subject.cloud().sql(&waiting);
        assert_eq!(waiting(), ports.len().to_string(), "the new ports should wait for DHCP");
        subject.settle_server();

        let (server_cpu, start) = (subject.server_cpu(), subject.start());
        let time = when("every network", STEP, || self.is_serving() && waiting() == "0") - start;
        let ready = Figure::time(format!("{event} to all ready"), time);
        sheet.record(ready.floor(subject.server_cpu() - server_cpu).target(Target::Ratio(8.0)));
        subject.settle(SETTLED);
        sheet.record(Figure::time(format!("{event} agent CPU"), subject.cpu()).target(cpu_target));
    }

    /// Takes away the agent's processes, devices and namespaces.
    fn lose_all_but_files(&self) {
        let join = |words: Vec<String>| words.join(" ");
        let each =
            |word: &dyn Fn(&Network) -> String| join(self.networks.iter().map(word).collect());
        self.host().sh(&format!(
            "kill -KILL {}
             ovs-vsctl --timeout=60 {}
             printf 'netns delete %s\\n' {} | ip -batch -",
            join(self.servers().iter().map(u32::to_string).collect()),
            each(&|network| format!("-- del-port {}", self.file(network, "interface"))),
            each(&|network| format!("qdhcp-{}", network.id)),
        ));
        when("every dnsmasq to end", STEP, || self.servers().is_empty());
    }

    fn is_serving(&self) -> bool {
        self.networks.iter().all(|network| self.server(network).is_some())
    }

    fn servers(&self) -> BTreeSet<u32> {
        self.networks.iter().filter_map(|network| self.server(network)).collect()
    }

    /// The id of the network's dnsmasq, if it runs. It writes that once its sockets are bound.
    fn server(&self, network: &Network) -> Option<u32> {
        let pid = self.file(network, "pid").parse().ok()?;
        let name = fs::read_to_string(self.host().path(&format!("/proc/{pid}/comm"))).ok()?;
        (name == "dnsmasq\n").then_some(pid)
    }

    /// One of the network's files, or nothing.
    fn file(&self, network: &Network, name: &str) -> String {
        let path = self.host().state_path().join("dhcp").join(&network.id).join(name);
        fs::read_to_string(path).unwrap_or_default().trim().to_owned()
    }
}
