//! A model of the server: it answers requests, and makes the notifications that Neutron makes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use agent_rpc::notify::{Fdb, FdbEntry, FdbNetwork, FdbPeer, Notification};
use agent_rpc::plugin::Filter;
use agent_rpc::resources::*;
use neutron_types::*;

use crate::host::{Answer, Request, Status};

pub(super) const NETWORKS: u8 = 4;
pub(super) const GROUPS: u8 = 3;
pub(super) const VLAN_NETWORK: u8 = 2;

pub(super) fn port_id(n: u8) -> PortId {
    PortId::from_u128(0x100 + u128::from(n))
}

pub(super) fn group_id(n: u8) -> SecurityGroupId {
    SecurityGroupId::from_u128(0x200 + u128::from(n))
}

pub(super) fn mac(n: u8) -> MacAddr {
    MacAddr::new([0xfa, 0x16, 0x3e, 0, 0, n])
}

/// Host 0 is the one under test.
pub(super) fn endpoint(host: u8) -> IpAddr {
    [192, 0, 2, 10 + host].into()
}

fn host_name(host: u8) -> String {
    if host == 0 { "here".into() } else { format!("host{host}") }
}

fn network_id(n: u8) -> NetworkId {
    NetworkId::from_u128(0x300 + u128::from(n))
}

const ADDRESSES: AddressGroupId = AddressGroupId::from_u128(0x400);

pub(super) const POLICY: QosPolicyId = QosPolicyId::from_u128(0x500);

pub(super) struct Cloud {
    pub(super) ports: BTreeMap<PortId, Port>,
    networks: BTreeMap<NetworkId, Network>,
    groups: BTreeMap<SecurityGroupId, SecurityGroup>,
    addresses: AddressGroup,
    policy: QosPolicy,
    deleted: BTreeSet<PortId>,
    rules_made: u128,
    /// Sent and not yet received. Pushes may overtake each other.
    pub(super) pushes: Vec<Push>,
    /// These arrive in order.
    pub(super) fdb_changes: Vec<Notification>,
    /// A port whose status no report changes.
    pub(super) blocked: Option<PortId>,
    pub(super) reports: Vec<(Status, PortId)>,
}

impl Cloud {
    pub(super) fn new() -> Self {
        let kinds = ["vxlan", "gre", "vlan", "local"].map(NetworkType::from);
        let networks = (0..NETWORKS).zip(kinds).map(|(n, kind)| {
            let mut segment = Segment::new(SegmentId::from_u128(n.into()), kind);
            segment.segmentation_id =
                (segment.network_type != NetworkType::Local).then_some(SegmentationId(100));
            segment.physical_network = (n == VLAN_NETWORK).then(|| "physnet1".into());
            let mut network = Network::new(network_id(n));
            network.segments.push(segment);
            (network.id, network)
        });
        Self {
            ports: BTreeMap::new(),
            networks: networks.collect(),
            groups: (0..GROUPS).map(|n| (group_id(n), SecurityGroup::new(group_id(n)))).collect(),
            addresses: AddressGroup::new(ADDRESSES),
            policy: QosPolicy::new(POLICY),
            deleted: BTreeSet::new(),
            blocked: None,
            rules_made: 0,
            pushes: Vec::new(),
            fdb_changes: Vec::new(),
            reports: Vec::new(),
        }
    }

    /// Creates a port if it never existed, changes it, and pushes it.
    pub(super) fn change_port(&mut self, n: u8, change: impl FnOnce(&mut Port)) {
        if self.deleted.contains(&port_id(n)) {
            return;
        }
        let port = self.ports.entry(port_id(n)).or_insert_with(|| {
            let mut port = Port::new(port_id(n), network_id(n % NETWORKS), mac(n));
            (port.device_owner, port.admin_state_up, port.port_security) =
                ("compute:nova".into(), true, true);
            port.fixed_ips
                .push(FixedIp { subnet_id: SubnetId::from_u128(1), ip: [10, 0, 0, n].into() });
            port.status = PortStatus::Down;
            port
        });
        port.revision += 1;
        change(port);
        self.pushes.push(Push::Updated(Resource::Port(Box::new(port.clone()))));
    }

    pub(super) fn bind(&mut self, n: u8, host: Option<u8>) {
        let segment = self.networks[&network_id(n % NETWORKS)].segments[0].clone();
        self.announcing(n, |cloud| {
            cloud.change_port(n, |port| {
                port.bindings = host.iter().map(|&host| Binding::new(host_name(host))).collect();
                port.levels = host
                    .iter()
                    .map(|&host| BindingLevel::new(host_name(host), segment.clone()))
                    .collect();
                port.status = PortStatus::Down;
            });
        });
    }

    pub(super) fn delete_port(&mut self, n: u8) {
        self.announcing(n, |cloud| drop(cloud.ports.remove(&port_id(n))));
        self.deleted.insert(port_id(n));
        self.pushes.push(Push::Deleted(ResourceId::Port(port_id(n))));
    }

    /// `remote` is a group's number, or one past the last for the address group.
    pub(super) fn add_rule(&mut self, group: u8, port: u16, remote: Option<u8>) {
        self.rules_made += 1;
        let id = RuleId::from_u128(self.rules_made);
        let mut rule = Rule::new(id, group_id(group), Direction::Ingress, EtherType::Ipv4);
        (rule.protocol, rule.port_range_min, rule.port_range_max) =
            (Some("udp".into()), Some(port), Some(port));
        rule.remote_group = remote.filter(|&n| n < GROUPS).map(group_id);
        rule.remote_address_group = (remote == Some(GROUPS)).then_some(ADDRESSES);
        let group = self.groups.get_mut(&rule.group).unwrap();
        group.revision += 1;
        group.rules.push(rule.clone());
        self.pushes.push(Push::Updated(Resource::Rule(rule)));
    }

    pub(super) fn delete_oldest_rule(&mut self, group: u8) {
        let group = self.groups.get_mut(&group_id(group)).unwrap();
        if !group.rules.is_empty() {
            group.revision += 1;
            self.pushes.push(Push::Deleted(ResourceId::Rule(group.rules.remove(0).id)));
        }
    }

    pub(super) fn set_address(&mut self, n: u8) {
        self.addresses.revision += 1;
        self.addresses.addresses = vec![IpAddr::from([10, 1, 0, n]).into()];
        self.pushes.push(Push::Updated(Resource::AddressGroup(self.addresses.clone())));
    }

    pub(super) fn set_dscp(&mut self, dscp_mark: u8) {
        self.policy.revision += 1;
        self.policy.rules = vec![QosRule::DscpMarking { dscp_mark }];
        self.pushes.push(Push::Updated(Resource::QosPolicy(self.policy.clone())));
    }

    pub(super) fn renumber_vlan(&mut self, tag: u32) {
        let network = self.networks.get_mut(&network_id(VLAN_NETWORK)).unwrap();
        network.revision += 1;
        network.segments[0].segmentation_id = Some(SegmentationId(tag));
        self.pushes.push(Push::Updated(Resource::Network(network.clone())));
    }

    /// The answer to a request, and the dumps that it causes.
    pub(super) fn serve(&mut self, request: Request) -> (Answer, Vec<Notification>) {
        match request {
            Request::Pull(request) => {
                let pulled = self.pull(request.filter());
                (Answer::Pull(request, Ok(pulled)), Vec::new())
            }
            Request::TunnelSync(kind, _) => (
                Answer::TunnelSync(
                    kind,
                    Some((0..3).map(|n| (endpoint(n), Some(host_name(n)))).collect()),
                ),
                Vec::new(),
            ),
            Request::DvrMacs => {
                (Answer::DvrMacs(Some((mac(240), (240..243).map(mac).collect()))), Vec::new())
            }
            Request::Trunk(..) => unreachable!("the model switch has no trunk bridge"),
            Request::Compare(_) | Request::Neighbours(..) | Request::RollCall => {
                unreachable!("the model starts no comparison")
            }
            Request::Report(report, segments) => {
                let mut dumps = Vec::new();
                for &id in &report.ports {
                    self.reports.push((report.status, id));
                    let n = u8::try_from(id.as_u128() - 0x100).unwrap();
                    let status = if report.status == Status::Down {
                        PortStatus::Down
                    } else {
                        PortStatus::Active
                    };
                    let Some(port) = self.ports.get(&id).filter(|port| host_of(port) == Some(0))
                    else {
                        continue;
                    };
                    let (network, is_news) = (port.network_id, port.status != status);
                    if is_news && self.blocked != Some(id) {
                        self.change_port(n, |port| port.status = status);
                    }
                    let entries = self.entries(network);
                    if report.status == Status::UpAndRefresh && !entries.is_empty() {
                        dumps.push(Notification::FdbAdd(self.message(network, true, entries)));
                    }
                }
                (Answer::Report { report, segments, failed: Vec::new() }, dumps)
            }
        }
    }

    fn pull(&self, filter: &Filter) -> Vec<Resource> {
        let ports = |wanted: &dyn Fn(&Port) -> bool| {
            self.ports
                .values()
                .filter(|port| wanted(port))
                .map(|port| Resource::Port(Box::new(port.clone())))
                .collect()
        };
        match filter {
            Filter::Ports(ids) => ports(&|port| ids.contains(&port.id)),
            Filter::Members(ids) => {
                ports(&|port| port.security_groups.iter().any(|id| ids.contains(id)))
            }
            Filter::Networks(ids) => {
                ids.iter().map(|id| Resource::Network(self.networks[id].clone())).collect()
            }
            Filter::SecurityGroups(ids) => {
                ids.iter().map(|id| Resource::SecurityGroup(self.groups[id].clone())).collect()
            }
            Filter::QosPolicies(_) => vec![Resource::QosPolicy(self.policy.clone())],
            _ => vec![Resource::AddressGroup(self.addresses.clone())],
        }
    }

    /// Makes a change, and tells l2population's listeners what it did to the port's network.
    fn announcing(&mut self, n: u8, change: impl FnOnce(&mut Self)) {
        let network = network_id(n % NETWORKS);
        let before = self.entries(network);
        change(self);
        let after = self.entries(network);
        self.fdb_changes.push(Notification::FdbRemove(self.message(
            network,
            false,
            &before - &after,
        )));
        self.fdb_changes.push(Notification::FdbAdd(self.message(network, false, &after - &before)));
    }

    /// What other hosts have on a network: each one's ports, and `None` for its place in the flood.
    fn entries(&self, network: NetworkId) -> BTreeSet<(u8, Option<FdbEntry>)> {
        let ports = self.ports.values().filter(|port| port.network_id == network);
        let remote =
            ports.filter_map(|port| Some((host_of(port).filter(|&host| host != 0)?, port)));
        let entry = |port: &Port| Some(FdbEntry { mac: port.mac, ip: port.fixed_ips[0].ip });
        remote.flat_map(|(host, port)| [(host, None), (host, entry(port))]).collect()
    }

    fn message(
        &self,
        id: NetworkId,
        direct: bool,
        entries: BTreeSet<(u8, Option<FdbEntry>)>,
    ) -> Fdb {
        let Segment { network_type, segmentation_id, .. } = self.networks[&id].segments[0].clone();
        let peer = |(host, entry): (u8, Option<FdbEntry>)| FdbPeer {
            endpoint: endpoint(host),
            flood: entry.is_none(),
            entries: entry.into_iter().collect(),
        };
        let peers = entries.into_iter().map(peer).collect();
        Fdb { direct, networks: vec![FdbNetwork { id, network_type, segmentation_id, peers }] }
    }
}

pub(super) fn host_of(port: &Port) -> Option<u8> {
    (0..3)
        .find(|&host| port.active_binding().is_some_and(|binding| binding.host == host_name(host)))
}
