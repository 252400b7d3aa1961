//! A host that answers its own guests.

use std::ops::Deref;

use neutron_lab::dhcp::mac;
use neutron_lab::{Agent, Cloud, Host, Ini, Network, Signal, Vm, binary, eventually};
use serde_json::{Value, json};

use crate::resolver::Resolver;

pub(crate) const AGENT: &str = "ovs-agent";
pub(crate) const CIDR: &str = "10.0.0.0/24";
pub(crate) const GATEWAY: &str = "10.0.0.1";
/// Where guests are answered.
pub(crate) const NAME_SERVER: &str = "169.254.0.53";
pub(crate) const NAME_SERVER_V6: &str = "fd00::254";

/// A host with both extensions, and the one resolver that it forwards to.
pub(crate) struct Site {
    host: Host,
    pub(crate) options: Ini,
    pub(crate) resolver: Resolver,
}

impl Site {
    pub(crate) fn start(more: &Ini) -> Self {
        let host = Cloud::attach().host();
        let resolver = Resolver::start(host.netns());
        let addresses = format!("{NAME_SERVER}:53,[{NAME_SERVER_V6}]:53");
        let options = Ini::new()
            .set("agent", "extensions", "dhcp,dns_forwarder")
            .set("dns_forwarder", "upstream_dns_server_ports", resolver.address)
            .set("dns_forwarder", "client_dns_server_ports", addresses)
            .set("metrics", "listen", "127.0.0.1:9101")
            .with(more);
        host.start_agent(Agent::Ovs, &options);
        host.wait_registered(Agent::Ovs);
        Self { host, options, resolver }
    }

    /// A network with DHCP on [`CIDR`].
    pub(crate) fn network(&self) -> Network {
        self.cloud().network_with("vxlan", CIDR, json!({}), json!({"enable_dhcp": true}))
    }

    /// A guest with no address configured, not yet plugged. Its MAC and its IPv4 address end in `n`.
    pub(crate) fn guest(&self, network: &Network, n: u8, fields: Value) -> Vm {
        Vm::new(self, self.port(network, port_fields(n, fields)))
    }

    pub(crate) fn restart_agent(&self, options: &Ini) {
        self.replace_agent(Signal::SIGKILL, Agent::Ovs, options);
        eventually("the agent to be ready", || self.tool("status").0);
    }

    /// Whether a subcommand succeeds, and what it prints.
    pub(crate) fn tool(&self, arguments: &str) -> (bool, String) {
        let files = [self.cloud().controller().common_config(), self.dir().join("ovs-agent.ini")];
        let flags = files.map(|file| format!("--config-file {}", file.display())).join(" ");
        let output = self.output(&format!("{} {flags} {arguments}", binary(AGENT).display()));
        (output.status.success(), String::from_utf8_lossy(&output.stdout).into())
    }

    /// One outcome of one of the agent's counters.
    pub(crate) fn count(&self, counter: &str, outcome: &str) -> u64 {
        let metrics = self.sh("busybox wget -q -Y off -O- http://127.0.0.1:9101/metrics");
        let name = format!("neutron_ovs_agent_{counter}_total{{outcome=\"{outcome}\"}} ");
        metrics.lines().find_map(|line| line.strip_prefix(&name)).unwrap().parse().unwrap()
    }
}

impl Deref for Site {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

pub(crate) fn port_fields(n: u8, more: Value) -> Value {
    let address = format!("10.0.0.{n}");
    let mut fields = json!({"mac_address": mac(n), "fixed_ips": [{"ip_address": address}]});
    fields.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    fields
}
