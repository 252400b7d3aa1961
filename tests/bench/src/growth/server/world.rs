//! What the stand-in knows, and how it answers each call. No I/O.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::message::Message;
use super::shapes;
use super::template::{escaped, list};
use crate::growth::model::{ELSEWHERE, Kind, Port, Rule, number};

/// The tunnel endpoint of [`ELSEWHERE`], in the lab's underlay.
const PEER: &str = "198.19.128.1";

#[derive(Default)]
pub(in crate::growth) struct World {
    ports: BTreeMap<u32, Port>,
    /// A group that is not here has [`Rule::usual`].
    pub(in crate::growth) rules: HashMap<u32, Vec<Rule>>,
    /// The networks of each host's DHCP agent.
    pub(in crate::growth) scheduled: HashMap<String, Vec<u32>>,
    pub(in crate::growth) faults: Faults,
    /// When each port was first reported up, or ready.
    pub(in crate::growth) reported: HashMap<u32, Instant>,
    /// The arguments of every call so far, by method.
    calls: HashMap<String, Vec<Value>>,
}

/// The ways in which the server can be made slow or lossy.
#[derive(Default)]
pub(in crate::growth) struct Faults {
    /// How long a report takes, for each port in it.
    pub(in crate::growth) per_port: Duration,
    /// How long the list of a DHCP agent's networks takes.
    pub(in crate::growth) per_sync: Duration,
    /// The index of a status report that is never answered.
    pub(in crate::growth) lost_report: Option<usize>,
    /// A host whose requests for forwarding entries are ignored.
    pub(in crate::growth) no_entries_for: Option<String>,
}

/// What a call leads to, once the server has taken its time.
pub(super) struct Answer {
    pub(super) delay: Duration,
    pub(super) messages: Vec<Message>,
}

/// The numbers in a list of ids.
pub(in crate::growth) fn numbers(ids: &Value) -> Vec<u32> {
    ids.as_array().into_iter().flatten().filter_map(|id| number(id.as_str()?)).collect()
}

impl World {
    /// Adds or replaces ports, and tells no agent.
    pub(in crate::growth) fn insert(&mut self, ports: impl IntoIterator<Item = Port>) {
        self.ports.extend(ports.into_iter().map(|port| (port.number, port)));
    }

    pub(in crate::growth) fn remove(&mut self, port: &Port) {
        self.ports.remove(&port.number);
    }

    /// The ports that DHCP agents have made, by network.
    pub(in crate::growth) fn dhcp_ports(&self) -> HashMap<u32, Port> {
        let made = self.ports.values().filter(|port| port.dhcp_device.is_some());
        made.map(|port| (port.network, port.clone())).collect()
    }

    /// The arguments of each call of a method.
    pub(in crate::growth) fn calls(&self, method: &str) -> &[Value] {
        self.calls.get(method).map_or(&[], Vec::as_slice)
    }

    /// l2population's entries for some networks: a peer, with their ports that are elsewhere.
    pub(in crate::growth) fn forwarding_entries(&self, host: &str, networks: &[u32]) -> Message {
        let mut entries = json!({});
        for &network in networks {
            let remote = self.ports_of(network).filter(|port| port.host == ELSEWHERE);
            let mut behind = vec![json!(["00:00:00:00:00:00", "0.0.0.0"])];
            behind.extend(remote.map(|port| json!([port.mac(), port.ip()])));
            entries[Kind::Network.id(network)] =
                json!({"segment_id": network, "network_type": "vxlan", "ports": {PEER: behind}});
        }
        Message::forwarding_entries(host, &entries)
    }

    pub(super) fn answer(&mut self, call: &Value) -> Answer {
        let (method, args) = (call["method"].as_str().expect("a method"), &call["args"]);
        let host = args["host"].as_str().unwrap_or_default();
        let index = self.calls(method).len();
        self.calls.entry(method.to_owned()).or_default().push(args.clone());

        let mut answer = Answer { delay: Duration::ZERO, messages: Vec::new() };
        let result = match method {
            "report_state" => escaped(&json!("alive")),
            "has_alive_neutron_server" => escaped(&json!(true)),
            "get_agents" => escaped(&json!([{"admin_state_up": true}])),
            "get_devices_details_list" => escaped(&json!([])),
            "tunnel_sync" => {
                escaped(&json!({"tunnels": [{"ip_address": args["tunnel_ip"], "host": host}]}))
            }
            "bulk_pull" => self.pull(args),
            "get_ports" => self.filter_ports(&args["filters"]),
            "update_device_list" if self.faults.lost_report == Some(index) => return answer,
            "update_device_list" => self.update_devices(host, args, &mut answer),
            "get_active_networks_info" => {
                answer.delay = self.faults.per_sync;
                self.active_networks(host)
            }
            "get_network_info" => {
                let network = network_named(args);
                shapes::api_network(network, self.ports_of(network))
            }
            "create_dhcp_port" => {
                let wanted = &args["port"]["port"];
                let dhcp_device = wanted["device_id"].as_str().map(str::to_owned);
                let port =
                    Port { group: None, dhcp_device, ..Port::new(network_named(wanted), host) };
                self.insert([port.clone()]);
                shapes::api_port(&port)
            }
            "dhcp_ready_on_ports" => {
                answer.delay = self.take_report(&numbers(&args["port_ids"]));
                escaped(&Value::Null)
            }
            _ => panic!("the stand-in has no method {method}, called with {args}"),
        };
        answer.messages.push(Message::reply(call, &result));
        answer
    }

    fn ports_of(&self, network: u32) -> impl Iterator<Item = &Port> {
        self.ports.values().filter(move |port| port.network == network)
    }

    fn members(&self, groups: Vec<u32>) -> impl Iterator<Item = &Port> {
        self.ports.values().filter(move |port| port.group.is_some_and(|it| groups.contains(&it)))
    }

    fn filter_ports(&self, filters: &Value) -> String {
        if let Some(groups) = filters.get("security_groups") {
            return list(self.members(numbers(groups)).map(shapes::api_port));
        }
        if let Some(ids) = filters.get("id") {
            return list(
                numbers(ids).iter().filter_map(|n| self.ports.get(n)).map(shapes::api_port),
            );
        }
        let host = filters["binding:host_id"][0].as_str();
        let host = host.unwrap_or_else(|| panic!("the stand-in cannot filter ports by {filters}"));
        list(self.ports.values().filter(|port| port.host == host).map(shapes::api_port))
    }

    fn pull(&mut self, args: &Value) -> String {
        let ids = numbers(&args["filter_kwargs"]["id"]);
        let groups = numbers(&args["filter_kwargs"]["security_group_ids"]);
        match args["resource_type"].as_str() {
            Some("Port") if groups.is_empty() => {
                list(ids.iter().filter_map(|id| self.ports.get(id)).map(shapes::port))
            }
            Some("Port") => list(self.members(groups).map(shapes::port)),
            Some("Network") => list(ids.into_iter().map(shapes::network)),
            Some("SecurityGroup") => list(ids.into_iter().map(|group| {
                shapes::group(group, self.rules.entry(group).or_insert_with(|| Rule::usual(group)))
            })),
            _ => panic!("the stand-in cannot pull {args}"),
        }
    }

    /// Notes a report, and says how long the server takes over it.
    fn take_report(&mut self, ports: &[u32]) -> Duration {
        let now = Instant::now();
        for &port in ports {
            self.reported.entry(port).or_insert(now);
        }
        self.faults.per_port * ports.len() as u32
    }

    /// As in Neutron, each change of status is pushed back to the agents.
    fn update_devices(&mut self, host: &str, args: &Value, answer: &mut Answer) -> String {
        let (up, down) = (numbers(&args["devices_up"]), numbers(&args["devices_down"]));
        answer.delay = self.take_report(&up);
        for (ports, is_active) in [(&up, true), (&down, false)] {
            for number in ports {
                if let Some(port) =
                    self.ports.get_mut(number).filter(|it| it.is_active != is_active)
                {
                    (port.is_active, port.revision) = (is_active, port.revision + 1);
                    answer.messages.push(Message::port(port));
                }
            }
        }
        if args["refresh_tunnels"] == true && self.faults.no_entries_for.as_deref() != Some(host) {
            for port in up.iter().filter_map(|number| self.ports.get(number)) {
                answer.messages.push(self.forwarding_entries(host, &[port.network]));
            }
        }
        let gone = |&port: &u32| json!({"device": Kind::Port.id(port), "exists": true});
        escaped(&json!({
            "devices_up": args["devices_up"], "failed_devices_up": [],
            "devices_down": Vec::from_iter(down.iter().map(gone)), "failed_devices_down": [],
        }))
    }

    fn active_networks(&self, host: &str) -> String {
        let networks = self.scheduled.get(host).into_iter().flatten();
        let mut ports: BTreeMap<_, _> = networks.map(|&network| (network, Vec::new())).collect();
        for port in self.ports.values() {
            ports.entry(port.network).and_modify(|ports| ports.push(port));
        }
        list(
            ports
                .into_iter()
                .map(|(network, ports)| shapes::api_network(network, ports.into_iter())),
        )
    }
}

fn network_named(fields: &Value) -> u32 {
    fields["network_id"].as_str().and_then(number).expect("a network's id")
}
