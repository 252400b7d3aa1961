//! Tenants with many ports, in the real server's database.

use agent_rpc::neutron_types::{NetworkId, PortId, SecurityGroupId};
use neutron_lab::{Cloud, id};
use serde_json::{Value, json};

const RULES: u16 = 10;
/// A host's name is this and its number.
pub(crate) const HOST_PREFIX: &str = "simulated";

/// A network and a security group, with ten rules that name the group as their remote.
pub(crate) struct Tenant {
    pub(crate) network: NetworkId,
    pub(crate) group: SecurityGroupId,
    /// Each port, and the number of its host.
    pub(crate) ports: Vec<(PortId, usize)>,
}

/// How many ports are dealt out to which hosts.
pub(crate) struct Placement {
    pub(crate) ports: usize,
    pub(crate) first_host: usize,
    pub(crate) hosts: usize,
}

impl Tenant {
    /// The API would take an hour over so many ports, so they are written by SQL, as a day old.
    pub(crate) fn create(cloud: &Cloud, kind: &str, placement: &Placement) -> Self {
        let network = cloud.network(kind, "10.0.0.0/16");
        let group = id(&cloud.create("security_group", json!({"name": "any"}))).to_owned();
        let rule = |port| {
            json!({"project_id": cloud.project_id(), "security_group_id": group, "remote_group_id": group,
                "direction": "ingress", "protocol": "tcp", "port_range_min": port, "port_range_max": port})
        };
        let rules = json!({"security_group_rules": Value::from_iter((1..=RULES).map(rule))});
        cloud.request("POST", "security-group-rules", Some(rules));
        let (network, subnet) = (network.id, network.subnet_id);
        let Placement { ports: count, first_host, hosts } = placement;
        let rows = cloud.sql(&format!(
            "select max(id) into @first from standardattributes;
             create temporary table fresh select seq, uuid() as id, {first_host} + seq % {hosts} as host
                 from seq_1_to_{count};
             insert into standardattributes (id, resource_type, created_at, revision_number)
                 select @first + seq, 'ports', now(), 1 from fresh;
             insert into ports (project_id, id, network_id, mac_address, admin_state_up, status,
                     device_id, device_owner, standard_attr_id)
                 select 'any', id, '{network}',
                     concat('fa:16:3e:00:', insert(lpad(lower(hex(seq)), 4, 0), 3, 0, ':')),
                     1, 'ACTIVE', '', 'compute:nova', @first + seq from fresh;
             insert into ml2_port_bindings (port_id, host, vif_type)
                 select id, concat('{HOST_PREFIX}', host), 'ovs' from fresh;
             insert into ml2_port_binding_levels (port_id, host, level, driver, segment_id)
                 select fresh.id, concat('{HOST_PREFIX}', host), 0, 'openvswitch', segments.id
                 from fresh, networksegments segments where network_id = '{network}';
             insert into portsecuritybindings select id, 1 from fresh;
             insert into ipallocations (port_id, ip_address, subnet_id, network_id)
                 select id, inet_ntoa(inet_aton('10.0.1.0') + seq), '{subnet}', '{network}' from fresh;
             insert into securitygroupportbindings select id, '{group}' from fresh;
             update standardattributes set updated_at = now() - interval 1 day;
             select id, host from fresh"
        ));
        let port = |row: &str| {
            let (id, host) = row.split_once('\t')?;
            Some((id.parse().ok()?, host.parse().ok()?))
        };
        Self {
            network: network.parse().expect("a network's id"),
            group: group.parse().expect("a group's id"),
            ports: rows.lines().map(|row| port(row).expect("a port and its host")).collect(),
        }
    }
}
