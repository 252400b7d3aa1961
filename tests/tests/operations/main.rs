//! The operator's subcommands, probes and metrics, for both daemons.

mod bundle;
mod check;
mod comparisons;
mod conntrack;
mod dhcp;
mod explain;
mod habits;
mod health;
mod listings;
mod monitoring;
mod routed;
mod site;
mod tickets;

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};

use neutron_lab::{Agent, Cloud, Host, Ini, Network, binary, eventually};
use serde_json::{Value, json};

/// One daemon's command line on a host.
struct Tool<'a> {
    host: &'a Host,
    agent: Agent,
    options: Ini,
    command: String,
}

impl<'a> Tool<'a> {
    /// Writes the configuration, with probes and with short waits, and starts nothing.
    fn new(host: &'a Host, agent: Agent, options: &Ini) -> Self {
        let options = Ini::new()
            .set("metrics", "listen", format!("127.0.0.1:{}", http_port(agent)))
            .set("agent", "report_interval", 2)
            .set("DEFAULT", "resync_interval", 1)
            .with(options);
        let flags = host.configure(agent, &options);
        let command = format!("{} {flags}", binary(agent.name()).display());
        Self { host, agent, options, command }
    }

    /// The command line with no options, which has to find the daemon.
    fn bare(host: &'a Host, agent: Agent) -> Self {
        let command = binary(agent.name()).display().to_string();
        Self { host, agent, options: Ini::new(), command }
    }

    /// Starts the daemon, and waits until it is ready.
    #[track_caller]
    fn ready(host: &'a Host, agent: Agent, options: &Ini) -> Self {
        let tool = Self::new(host, agent, options);
        tool.start();
        tool.wait_ready();
        tool
    }

    fn start(&self) {
        self.host.start_agent(self.agent, &self.options);
    }

    #[track_caller]
    fn wait_ready(&self) {
        eventually(&format!("{} to be ready", self.agent.name()), || self.run("status").0 == 0);
    }

    /// The exit code and the answer.
    #[track_caller]
    fn run(&self, arguments: &str) -> (i32, Value) {
        let output = self.host.output(&format!("{} {arguments} --json", self.command));
        let Ok(answer) = serde_json::from_slice(&output.stdout) else {
            panic!("`{arguments}` printed no JSON: {output:?}")
        };
        (output.status.code().unwrap(), answer)
    }

    /// The answer of a subcommand that must succeed.
    #[track_caller]
    fn json(&self, arguments: &str) -> Value {
        let (code, answer) = self.run(arguments);
        assert_eq!(code, 0, "`{arguments}`: {answer:#}");
        answer
    }

    /// What an operator would see. It is also printed, for a test that fails.
    fn text(&self, arguments: &str) -> String {
        let output = self.host.output(&format!("{} {arguments}", self.command));
        let text = String::from_utf8(output.stdout).unwrap();
        let head: Vec<_> = text.lines().take(25).collect();
        println!("$ {} {arguments}\n{}", self.agent.name(), head.join("\n"));
        text
    }

    fn connect(&self) -> TcpStream {
        let address = (Ipv4Addr::LOCALHOST, http_port(self.agent));
        self.host.netns().enter(|| TcpStream::connect(address)).unwrap()
    }

    /// The status code and the body.
    fn get(&self, path: &str) -> (u16, String) {
        let (mut stream, mut reply) = (self.connect(), String::new());
        stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: lab\r\n\r\n").as_bytes()).unwrap();
        stream.read_to_string(&mut reply).unwrap();
        let (head, body) = reply.split_once("\r\n\r\n").unwrap();
        (head.split(' ').nth(1).unwrap().parse().unwrap(), body.to_owned())
    }

    /// One sample, named without the daemon's prefix.
    #[track_caller]
    fn metric(&self, sample: &str) -> f64 {
        let (_, body) = self.get("/metrics");
        let name = format!("neutron_{}_{sample} ", self.agent.name().replace('-', "_"));
        let lines = body.replace("{}", "");
        let Some(value) = lines.lines().find_map(|line| line.strip_prefix(&name)) else {
            panic!("no {name}in:\n{body}")
        };
        value.parse().unwrap()
    }
}

fn http_port(agent: Agent) -> u16 {
    if agent == Agent::Ovs { 9101 } else { 9102 }
}

fn firewall(driver: &str) -> Ini {
    Ini::new().set("securitygroup", "firewall_driver", driver)
}

fn dhcp_network(cloud: &Cloud, cidr: &str) -> Network {
    cloud.network_with("vxlan", cidr, json!({}), json!({"enable_dhcp": true}))
}

/// The row of a listing that has this id.
#[track_caller]
fn row(rows: &Value, id: &str) -> Value {
    let found = rows.as_array().unwrap().iter().find(|row| row["id"] == id);
    found.cloned().unwrap_or_default()
}

fn mentions(value: &Value, text: &str) -> bool {
    value.to_string().contains(text)
}
