//! The `log` extension, `drops` and the log of policy changes, under both firewalls.

mod drops;
mod limits;
mod restarts;
mod targets;
mod verdicts;

use std::fs;
use std::path::PathBuf;

use neutron_lab::{Agent, Cloud, Host, Ini, Network, Vm, binary, eventually, id};
use serde_json::{Value, json};

const AGENT: &str = "ovs-agent";
const OPEN: u16 = 7000;
const CLOSED: u16 = 7001;

/// Makes a test of `$name(driver)` for each firewall.
macro_rules! with_each_firewall {
    ($name:ident) => {
        mod $name {
            #[test]
            fn openvswitch() {
                super::$name("openvswitch");
            }

            #[test]
            fn iptables_hybrid() {
                super::$name("iptables_hybrid");
            }
        }
    };
}
use with_each_firewall;

/// One host, and a group whose members may send each other UDP to [`OPEN`].
struct Scene {
    cloud: Cloud,
    host: Host,
    options: Ini,
    network: Network,
    group: String,
    rule: String,
}

impl Scene {
    /// Nothing is started yet.
    fn new(driver: &str) -> Self {
        let cloud = Cloud::attach();
        let host = cloud.host();
        let options = Ini::new()
            .set("securitygroup", "firewall_driver", driver)
            .set("agent", "extensions", "log")
            .set("metrics", "listen", "127.0.0.1:9101")
            .set("network_log", "local_output_log_base", host.dir().join("packets.log").display());
        let network = cloud.network("vxlan", "10.0.0.0/24");
        let group = id(&cloud.create("security_group", json!({}))).to_owned();
        let mut scene = Self { cloud, host, options, network, group, rule: String::new() };
        let members = json!({"remote_group_id": scene.group});
        scene.rule = scene.allow(&scene.group, "udp", OPEN, members);
        scene
    }

    fn start(&self) {
        self.host.start_agent(Agent::Ovs, &self.options);
        self.host.wait_registered(Agent::Ovs);
    }

    /// Adds an ingress rule, and returns its id.
    fn allow(&self, group: &str, protocol: &str, port: u16, mut rule: Value) -> String {
        (rule["security_group_id"], rule["direction"]) = (group.into(), "ingress".into());
        (rule["port_range_min"], rule["port_range_max"]) = (port.into(), port.into());
        rule["protocol"] = protocol.into();
        id(&self.cloud.create("security_group_rule", rule)).to_owned()
    }

    fn guests<const N: usize>(&self) -> [Vm; N] {
        let fields = || json!({"security_groups": [self.group]});
        let guests = [(); N].map(|()| self.host.vm(&self.network, fields()));
        self.cloud.boot(&guests);
        guests
    }

    /// Creates a log, and returns its id.
    fn create_log(&self, mut log: Value) -> String {
        log["resource_type"] = "security_group".into();
        log["project_id"] = self.cloud.project_id().into();
        id(&self.cloud.request("POST", "log/logs", Some(json!({"log": log})))).to_owned()
    }

    fn file(&self) -> PathBuf {
        self.host.dir().join("packets.log")
    }

    /// The whole lines that have all of these parts.
    fn lines(&self, parts: &[&str]) -> Vec<String> {
        let text = fs::read_to_string(self.file()).unwrap_or_default();
        let whole = text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n'));
        whole.filter(|line| parts.iter().all(|it| line.contains(it))).map(String::from).collect()
    }

    /// Repeats `send` until a line has all of these parts.
    #[track_caller]
    fn logs<T>(&self, parts: &[&str], send: impl Fn() -> T) -> String {
        eventually(&format!("a line with {parts:?}"), || {
            send();
            self.lines(parts).pop()
        })
    }

    fn command(&self, subcommand: &str) -> String {
        let flags = self.host.configure(Agent::Ovs, &self.options);
        format!("{} {flags} {subcommand}", binary(AGENT).display())
    }

    fn run(&self, subcommand: &str) -> String {
        String::from_utf8(self.host.output(&self.command(subcommand)).stdout).unwrap()
    }

    /// The rows of `drops` that pass these filters.
    #[track_caller]
    fn drops(&self, filters: &str) -> Vec<Value> {
        let answer: Value =
            serde_json::from_str(&self.run(&format!("drops {filters} --json"))).unwrap();
        answer["drops"].as_array().unwrap_or_else(|| panic!("{answer}")).clone()
    }

    /// The sum of the samples whose names begin like this.
    fn metric(&self, name: &str) -> u64 {
        let text = self.host.sh("busybox wget -Y off -qO- http://127.0.0.1:9101/metrics");
        let name = format!("neutron_ovs_agent_{name}");
        let samples = text.lines().filter(|line| line.starts_with(&name));
        samples.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
    }

    /// The datapath's hooks for the logs: the flows to the agent, and the NFLOG rules.
    fn hooks(&self) -> Vec<String> {
        let rules = self.host.sh("iptables-save; ip6tables-save");
        let all = self.host.flows("br-int", "").into_iter().chain(rules.lines().map(String::from));
        // The userdata begins with the extension's name.
        all.filter(|it| it.contains("userdata=6c.6f.67") || it.contains("group 6633")).collect()
    }
}

fn port_of(vm: &Vm) -> String {
    format!("vm_port={}", vm.id())
}

fn to_port(port: u16) -> String {
    format!("dst_port={port},")
}
