//! A simulated server: it answers requests, and makes the notifications that Neutron makes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use agent_rpc::api;
use agent_rpc::notify::{Fdb, FdbEntry, FdbNetwork, FdbPeer, Notification, Tunnel};
use agent_rpc::plugin::Filter;
use agent_rpc::resources::*;
use neutron_types::*;
use serde_json::{from_value, json};

use super::server::Transit;
use crate::extension::{Call, Reply};
use crate::features::dvr::FetchMacs;
use crate::features::half_bound::FinishBindings;
use crate::features::log::FetchLogs;
use crate::features::trunks::{Step, TrunkCall, TrunkReply};
use crate::host::{Answer, Request, Status};

pub(super) const NETWORKS: u8 = 4;
pub(super) const GROUPS: u8 = 3;
pub(super) const VLAN_NETWORK: u8 = 2;
/// The one trunk, its parent port, and the ports that may be its subports.
pub(super) const TRUNK: TrunkId = TrunkId::from_u128(0x600 << 96);
pub(super) const PARENT: u8 = 8;
pub(super) const SUBPORTS: [u8; 2] = [9, 10];

pub(super) fn port_id(n: u8) -> PortId {
    // Devices are named after the start of an id.
    PortId::from_u128((0x100 + u128::from(n)) << 96)
}

fn number(id: PortId) -> u8 {
    u8::try_from((id.as_u128() >> 96) - 0x100).unwrap()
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
    pub(super) transit: Transit,
    /// Whether an agent that starts now cannot reach it.
    pub(super) is_away: bool,
    pub(super) trunk: Trunk,
    pub(super) refuses_subports: bool,
    /// It is `None` on a server that cannot list them.
    pub(super) logs: Option<Vec<Log>>,
    /// The hosts that have a tunnel endpoint and a DVR MAC.
    hosts: BTreeSet<u8>,
    /// Pulls that always fail.
    pub(super) fails: fn(&Filter) -> bool,
    /// A port whose status no report changes.
    pub(super) blocked: Option<PortId>,
    pub(super) reports: Vec<(Status, PortId)>,
    /// How many of the next reports are taken, but get no answer.
    pub(super) answers_to_lose: u8,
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
            transit: Transit::default(),
            is_away: false,
            refuses_subports: false,
            trunk: from_value(
                json!({"id": TRUNK, "port_id": port_id(PARENT), "status": "DOWN", "sub_ports": []}),
            )
            .unwrap(),
            logs: Some(Vec::new()),
            hosts: (0..3).collect(),
            fails: |_| false,
            reports: Vec::new(),
            answers_to_lose: 0,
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

    pub(super) fn set_qos_rules(&mut self, dscp_mark: u8) {
        self.policy.revision += 1;
        let (max_kbps, max_kpps) = (1000 + u64::from(dscp_mark), 10 + u64::from(dscp_mark));
        self.policy.rules = vec![
            QosRule::DscpMarking { dscp_mark },
            QosRule::BandwidthLimit { direction: Direction::Ingress, max_kbps, max_burst_kbps: 0 },
            QosRule::PacketRateLimit { direction: Direction::Egress, max_kpps, max_burst_kpps: 0 },
        ];
        self.pushes.push(Push::Updated(Resource::QosPolicy(self.policy.clone())));
    }

    pub(super) fn renumber_vlan(&mut self, tag: u32) {
        let network = self.networks.get_mut(&network_id(VLAN_NETWORK)).unwrap();
        network.revision += 1;
        network.segments[0].segmentation_id = Some(SegmentationId(tag));
        self.pushes.push(Push::Updated(Resource::Network(network.clone())));
    }

    pub(super) fn set_network_policy(&mut self, n: u8, policy: Option<QosPolicyId>) {
        let network = self.networks.get_mut(&network_id(n)).unwrap();
        (network.revision, network.qos_policy_id) = (network.revision + 1, policy);
        self.pushes.push(Push::Updated(Resource::Network(network.clone())));
    }

    /// A host with no ports joins the cloud.
    pub(super) fn add_host(&mut self, n: u8) {
        self.hosts.insert(n);
        let tunnel = |kind| Notification::TunnelUpdate(Tunnel { ip: endpoint(n), kind });
        self.transit.announcements.extend([TunnelType::Vxlan, TunnelType::Gre].map(tunnel));
        let dvr_mac = |&n: &u8| json!({"host": host_name(n), "mac_address": mac(240 + n)});
        let macs = from_value(self.hosts.iter().map(dvr_mac).collect()).unwrap();
        self.transit.announcements.push(Notification::DvrMacs(macs));
    }

    /// Adds a subport to the trunk, or takes it out.
    pub(super) fn toggle_subport(&mut self, n: u8) {
        let id = port_id(n);
        self.bind(n, None);
        if self.trunk.sub_ports.extract_if(.., |subport| subport.port_id == id).count() > 0 {
            return self.pushes.push(Push::Deleted(ResourceId::SubPort(TRUNK, id)));
        }
        let fields = json!({"port_id": id, "trunk_id": TRUNK, "segmentation_type": "vlan", "segmentation_id": n});
        let subport: SubPort = from_value(fields).unwrap();
        self.trunk.sub_ports.push(subport.clone());
        self.pushes.push(Push::Updated(Resource::SubPort(subport)));
    }

    /// Works on a request, unless it `fails`. The answer is then on its way.
    pub(super) fn serve(&mut self, request: Request, fails: bool) {
        let answer = match request {
            Request::Pull(request) if fails || (self.fails)(request.filter()) => {
                Answer::Pull(request, Err(agent_rpc::Error::Closed))
            }
            Request::Pull(request) => {
                let pulled = self.pull(request.filter());
                Answer::Pull(request, Ok(pulled))
            }
            Request::TunnelSync(kind, _) => {
                let hosts = self.hosts.iter().map(|&n| (endpoint(n), Some(host_name(n))));
                Answer::TunnelSync(kind, (!fails).then(|| hosts.collect()))
            }
            Request::Feature(index, call) => {
                Answer::Feature(index, self.serve_feature(call, fails))
            }
            // No comparison succeeds, so none hides a change that the agent has missed.
            Request::Compare(comparison) => {
                Answer::Compare(comparison, Err(agent_rpc::Error::Closed))
            }
            // An answer that lists no revision has every port pulled.
            Request::Revalidate(comparison) => {
                Answer::Revalidate(comparison, (!fails).then(Default::default))
            }
            Request::Neighbours(..) => Answer::Neighbours(Vec::new(), BTreeSet::new()),
            Request::Recheck(mut ports) => {
                ports.retain(|it| self.listed(number(it.id)).as_ref() == Some(it));
                Answer::Recheck(ports)
            }
            Request::ActivePorts => Answer::ActivePorts(Some(Vec::new())),
            Request::Report(report, segments) if fails => {
                Answer::Report { failed: report.ports.clone(), report, segments }
            }
            Request::Report(report, segments) => {
                report.ports.iter().for_each(|&id| self.take_report(id, report.status));
                let failed =
                    if self.answers_to_lose > 0 { report.ports.clone() } else { Vec::new() };
                self.answers_to_lose = self.answers_to_lose.saturating_sub(1);
                Answer::Report { report, segments, failed }
            }
        };
        self.transit.answers.push(answer);
    }

    fn take_report(&mut self, id: PortId, report: Status) {
        self.reports.push((report, id));
        let status = if report == Status::Down { PortStatus::Down } else { PortStatus::Active };
        let Some(port) = self.ports.get(&id) else { return };
        let is_here = host_of(port) == Some(0);
        // A distributed router's port is on every host, and so gets any of them a dump.
        if !is_here && !port.device_owner.ends_with("_distributed") {
            return;
        }
        if is_here && port.status != status && self.blocked != Some(id) {
            self.change_port(number(id), |port| port.status = status);
        }
        if report == Status::UpAndRefresh {
            self.transit.dumps.extend(self.dump(number(id)));
        }
    }

    /// Tells every host that the address of port `n` is at `host`, with the MAC address of `owner`.
    pub(super) fn announce(&mut self, n: u8, host: u8, owner: u8) {
        let entry = FdbEntry { mac: mac(owner), ip: [10, 0, 0, n].into() };
        let message = self.message(network_id(n % NETWORKS), false, [(host, Some(entry))].into());
        self.transit.announcements.push(Notification::FdbAdd(message));
    }

    /// A port as the REST API has it. Other hosts' agents wire theirs at once.
    pub(super) fn listed(&self, n: u8) -> Option<api::Port> {
        let port = self.ports.get(&port_id(n))?;
        let FixedIp { subnet_id, ip, .. } = port.fixed_ips[0];
        let fields = json!({
            "id": port.id, "network_id": port.network_id, "mac_address": port.mac,
            "fixed_ips": [{"subnet_id": subnet_id, "ip_address": ip}],
            "status": "ACTIVE", "revision_number": port.revision,
            "binding:host_id": host_name(host_of(port)?),
            "binding:vif_details": {"bound_drivers": {"0": "openvswitch"}},
        });
        Some(from_value(fields).unwrap())
    }

    /// The entries of a port's network, if it has any.
    pub(super) fn dump(&self, port: u8) -> Option<Notification> {
        let network = self.ports[&port_id(port)].network_id;
        let entries = self.entries(network);
        (!entries.is_empty()).then(|| Notification::FdbAdd(self.message(network, true, entries)))
    }

    fn serve_feature(&mut self, call: Call, fails: bool) -> Reply {
        let macs = self.hosts.iter().map(|n| mac(240 + n)).collect();
        call.serve(|FetchMacs| (!fails).then_some((Some(mac(240)), macs)))
            .or_else(|call| {
                call.serve(|call: &TrunkCall| (!fails).then(|| self.serve_trunk(&call.step)))
            })
            .or_else(|call| {
                call.serve(|FinishBindings(ports)| (!fails).then(|| self.finish_bindings(ports)))
            })
            .or_else(|call| call.serve(|FetchLogs| self.logs.clone().filter(|_| !fails)))
            .or_else(|call| call.serve(|super::extensions::Greeting| (!fails).then_some(42)))
            .unwrap()
    }

    fn finish_bindings(&mut self, ports: &[PortId]) {
        for id in ports {
            if let Some(port) = self.ports.get(id).filter(|port| port.levels.is_empty()) {
                self.bind(number(*id), host_of(port));
            }
        }
    }

    fn serve_trunk(&mut self, step: &Step) -> TrunkReply {
        match step {
            Step::Fetch => TrunkReply::Fetched(Some(self.trunk.clone())),
            Step::Bind(subport) => {
                let host = self.ports.get(&port_id(PARENT)).and_then(host_of);
                let host = host.filter(|_| !self.refuses_subports);
                let is_bound = host.is_some() && self.trunk.sub_ports.contains(subport);
                if is_bound {
                    self.bind(number(subport.port_id), host);
                    self.change_port(number(subport.port_id), |it| {
                        it.device_owner = "trunk:subport".into()
                    });
                }
                TrunkReply::Bound(subport.port_id, is_bound)
            }
            &Step::SetStatus(_, status) => {
                self.trunk.status = status;
                TrunkReply::StatusSet(status)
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
        self.transit.announcements.push(Notification::FdbRemove(self.message(
            network,
            false,
            &before - &after,
        )));
        self.transit.announcements.push(Notification::FdbAdd(self.message(
            network,
            false,
            &after - &before,
        )));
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
