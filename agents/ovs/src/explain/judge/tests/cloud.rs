//! A cloud that answers the judge's needs, asked from a host that has none of its ports.

use std::collections::BTreeMap;
use std::net::IpAddr;

use agent_pipeline::firewall::{Datagram, Driver, Policy, Settings};
use agent_rpc::plugin::AgentRecord;
use agent_rpc::plugin::routers::{DISTRIBUTED_OWNER, GATEWAY_OWNER, ROUTER_OWNERS};
use agent_rpc::resources::{
    Binding, BindingLevel, Direction, EtherType, FixedIp, Port, PortStatus, Rule, SecurityGroup,
    Segment, Subnet,
};
use agent_runtime::admin::{PortSelector, SelectorError};
use neutron_types::{
    MacAddr, NetworkId, NetworkType, PortId, RouterId, RuleId, SecurityGroupId, SegmentId,
    SubnetId, TunnelType,
};
use serde_json::{Value, json};

use crate::explain::judge::hosts::{has_address, is_router};
use crate::explain::judge::segment::pair_for;
use crate::explain::judge::{
    Account, Entry, Exit, Facts, Local, Need, Outcome, Plugged, Pulled, follow,
};
use crate::extension::Handling;

/// Network `n` has `10.n.0.0/24`, and this one is flat.
pub(super) const EXTERNAL: u8 = 9;
pub(super) const HOSTS: [&str; 2] = ["one", "two"];

#[derive(Default)]
pub(super) struct Cloud {
    pub(super) ports: Vec<Port>,
    /// Each guest has one of its own, under its port's number.
    pub(super) groups: BTreeMap<PortId, SecurityGroup>,
    /// What `sync_routers` says, by router and host.
    pub(super) routers: BTreeMap<(RouterId, &'static str), Value>,
    pub(super) forwardings: Vec<Value>,
    /// The `configurations` of the hosts that report anything.
    pub(super) agents: BTreeMap<&'static str, Value>,
}

struct Bystander(Policy);

pub(super) fn ip(network: u8, host: u8) -> IpAddr {
    [10, network, 0, host].into()
}

/// Every network also has `2001:db8:n::/64`, on which ports get an address only by [`Cloud::add_ipv6`].
pub(super) fn ip6(network: u8, host: u8) -> IpAddr {
    [0x2001, 0xdb8, network.into(), 0, 0, 0, 0, host.into()].into()
}

fn subnets(network: NetworkId) -> [Subnet; 2] {
    let number = network.as_u128() as u8;
    let cidr = ipnet::IpNet::new_assert(ip6(number, 0), 64);
    let mut ipv6 = Subnet::new(SubnetId::from_u128(0x600 + u128::from(number)), network, cidr);
    ipv6.gateway_ip = Some(ip6(number, 1));
    [subnet(network), ipv6]
}

fn subnet(network: NetworkId) -> Subnet {
    let number = network.as_u128() as u8;
    let cidr = format!("10.{number}.0.0/24").parse().unwrap();
    let mut subnet = Subnet::new(SubnetId::from_u128(number.into()), network, cidr);
    subnet.gateway_ip = Some(ip(number, 1));
    subnet
}

fn segment(network: NetworkId) -> Segment {
    let id = SegmentId::from_u128(network.as_u128());
    let mut segment = Segment::new(id, NetworkType::Tunnel(TunnelType::Vxlan));
    if network.as_u128() == u128::from(EXTERNAL) {
        (segment.network_type, segment.physical_network) =
            (NetworkType::Flat, Some("public".into()));
    }
    segment
}

impl Cloud {
    /// A port with no `host` is unbound.
    pub(super) fn port(
        &mut self,
        (network, number): (u8, u8),
        owner: &str,
        host: &str,
    ) -> &mut Port {
        let id = PortId::from_u128(self.ports.len() as u128 + 1);
        let network_id = NetworkId::from_u128(network.into());
        let mut port = Port::new(id, network_id, MacAddr::new([2, 0, 0, 1, network, number]));
        port.fixed_ips.push(FixedIp { subnet_id: subnet(network_id).id, ip: ip(network, number) });
        port.device_owner = owner.into();
        if !host.is_empty() {
            port.status = PortStatus::Active;
            port.bindings.push(Binding::new(host));
            port.levels.push(BindingLevel::new(host, segment(network_id)));
        }
        self.ports.push(port);
        self.ports.last_mut().unwrap()
    }

    /// It may send anything, and takes in UDP from `peers`.
    pub(super) fn guest(&mut self, address: (u8, u8), host: &str, peers: &str) -> PortId {
        let port = self.port(address, "compute:nova", host);
        let (id, mut group) =
            (port.id, SecurityGroup::new(SecurityGroupId::from_u128(port.id.as_u128())));
        port.security_groups.push(group.id);
        for (number, direction) in [(0, Direction::Egress), (1, Direction::Ingress)] {
            let rule = RuleId::from_u128(2 * id.as_u128() + number);
            group.rules.push(Rule::new(rule, group.id, direction, EtherType::Ipv4));
        }
        (group.rules[1].protocol, group.rules[1].remote_prefix) =
            (Some("udp".into()), Some(peers.into()));
        self.groups.insert(id, group);
        id
    }

    /// Gives every port the IPv6 address that matches its IPv4 one.
    pub(super) fn add_ipv6(&mut self) {
        for port in &mut self.ports {
            let ([_, subnet], [.., network, number]) =
                (subnets(port.network_id), port.mac.octets());
            port.fixed_ips.push(FixedIp { subnet_id: subnet.id, ip: ip6(network, number) });
        }
    }

    /// Lets a guest send IPv6 to `peers`, or take it in from them.
    pub(super) fn allow_ipv6(&mut self, guest: PortId, direction: Direction, peers: &str) {
        let group = self.groups.get_mut(&guest).unwrap();
        let id = RuleId::from_u128(guest.as_u128() << 8 | group.rules.len() as u128);
        let mut rule = Rule::new(id, group.id, direction, EtherType::Ipv6);
        rule.remote_prefix = Some(peers.into());
        group.rules.push(rule);
    }

    pub(super) fn get(&mut self, id: PortId) -> &mut Port {
        self.ports.iter_mut().find(|port| port.id == id).unwrap()
    }

    /// A router on the first host. An address on the external network is its gateway's.
    pub(super) fn router(&mut self, addresses: &[(u8, u8)], details: Value) -> RouterId {
        let id = RouterId::from_u128(self.ports.len() as u128 + 1);
        for &address in addresses {
            let owner = if address.0 == EXTERNAL { GATEWAY_OWNER } else { ROUTER_OWNERS[0] };
            self.port(address, owner, HOSTS[0]).device_id = id.to_string();
        }
        self.routers.insert((id, HOSTS[0]), details);
        id
    }

    /// Gives a router a copy on the second host.
    pub(super) fn distribute(&mut self, router: RouterId, details: Value) {
        let ports = self.ports.iter_mut().filter(|port| port.device_id == router.to_string());
        for port in ports.filter(|port| port.device_owner != GATEWAY_OWNER) {
            port.device_owner = DISTRIBUTED_OWNER.into();
            (port.bindings, port.distributed_bindings) =
                (Vec::new(), HOSTS.map(Binding::new).into());
        }
        self.routers.insert((router, HOSTS[1]), details);
    }

    /// Reserves a floating IP, and returns what a router says of it.
    pub(super) fn floating_ip(&mut self, number: u8, fixed: IpAddr) -> Value {
        self.port((EXTERNAL, number), "network:floatingip", "").status = PortStatus::Other;
        let floating = ip(EXTERNAL, number);
        json!({"floating_ip_address": floating, "fixed_ip_address": fixed, "status": "ACTIVE"})
    }

    /// Follows a UDP packet to port 53. The server fails each need that `is_refused` picks.
    pub(super) fn explain_despite(
        &self,
        [from, to]: [&dyn ToString; 2],
        is_refused: impl Fn(&Need) -> bool,
    ) -> Result<Account, String> {
        let question = json!({
            "from": from.to_string(), "to": to.to_string(), "proto": "udp", "port": 53,
            "source_port": 9, "icmp_code": 0, "ipv6": false,
        });
        let question = serde_json::from_value(question).unwrap();
        let (local, mut facts) =
            (Bystander(Policy::new(Settings::new(Driver::OpenFlow))), Facts::default());
        loop {
            let needs = match follow(&question, &local, &facts) {
                Outcome::Judged(account) => return Ok(account),
                Outcome::Invalid(error) => return Err(error),
                Outcome::Needs(needs) => needs,
            };
            assert!(!needs.is_empty() && facts.len() < 96, "{facts:#?}");
            for need in needs {
                let answer =
                    if is_refused(&need) { Err("refused".into()) } else { Ok(self.pull(&need)) };
                facts.insert(need, answer);
            }
        }
    }

    fn pull(&self, need: &Need) -> Pulled {
        let ports = |wanted: &dyn Fn(&Port) -> bool| {
            Vec::from_iter(self.ports.iter().filter(|port| wanted(port)).cloned())
        };
        let mut pulled = Pulled::default();
        match need {
            Need::Port(id) => pulled.ports = ports(&|port| port.id == *id),
            Need::Mac(mac) => pulled.ports = ports(&|port| port.mac == *mac),
            Need::Owners(network, address) => {
                let is_on = |port: &Port| network.is_none_or(|it| it == port.network_id);
                pulled.ports = ports(&|port| is_on(port) && has_address(port, *address));
            }
            Need::Users(network, address) => {
                pulled.ports =
                    ports(&|it| it.network_id == *network && pair_for(it, *address).is_some());
            }
            Need::Network(id) => {
                (pulled.segments, pulled.subnets) = (vec![segment(*id)], subnets(*id).into())
            }
            Need::Groups(ids) => {
                pulled.groups =
                    self.groups.values().filter(|it| ids.contains(&it.id)).cloned().collect();
            }
            Need::Members(id) => {
                pulled.members =
                    ports(&|it| it.security_groups.contains(id)).iter().map(Into::into).collect();
            }
            Need::Agent(host) => {
                pulled.agent =
                    Some(AgentRecord::new(self.agents.get(&**host).cloned().unwrap_or_default()));
            }
            Need::RoutersOn(networks) => {
                let ports = ports(&|port| is_router(port) && networks.contains(&port.network_id));
                pulled.routers = ports.iter().map(|port| port.device_id.parse().unwrap()).collect();
            }
            Need::RouterPorts(id) => {
                pulled.ports = ports(&|port| port.device_id == id.to_string());
                pulled.subnets =
                    pulled.ports.iter().flat_map(|port| subnets(port.network_id)).collect();
            }
            Need::Router(id, host) => {
                let details = self.routers.iter().find(|(key, _)| key.0 == *id && key.1 == host);
                pulled.router = details.map(|(_, it)| serde_json::from_value(it.clone()).unwrap());
            }
            Need::Forwardings(_) => {
                pulled.forwardings =
                    serde_json::from_value(self.forwardings.clone().into()).unwrap();
            }
            Need::Prefix(_) | Need::AddressGroup(_) | Need::LocalIps(_) => {}
        }
        pulled
    }
}

impl Local for Bystander {
    fn name(&self) -> &str {
        "bystander"
    }

    fn policy(&self) -> &Policy {
        &self.0
    }

    fn plugged(&self) -> Vec<Plugged<'_>> {
        Vec::new()
    }

    fn select(&self, name: &PortSelector) -> Result<PortId, SelectorError> {
        Err(name.unknown())
    }

    fn member_addresses(&self, _: PortId) -> Vec<IpAddr> {
        Vec::new()
    }

    fn group(&self, _: SecurityGroupId) -> Option<&SecurityGroup> {
        None
    }

    fn extensions(&self, _: Option<PortId>, _: &Datagram) -> Vec<(&str, Handling)> {
        Vec::new()
    }

    fn exit(&self, _: NetworkId) -> Option<Exit> {
        None
    }

    fn inlet(&self, _: NetworkId, _: Option<IpAddr>) -> Option<Entry> {
        None
    }
}
