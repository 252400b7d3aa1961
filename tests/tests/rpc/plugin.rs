//! The plugin's calls, and the notifications that they cause.

use std::net::IpAddr;

use agent_rpc::Target;
use agent_rpc::notify::{self, FdbEntry, Interest, Notification, Tunnel};
use agent_rpc::plugin::classic::Device;
use agent_rpc::resources::{Push, Resource, ResourceId, ResourceType, TrunkStatus};
use neutron_lab::id;
use neutron_types::{NetworkId, NetworkType, PortId, SubnetId, TunnelType};
use serde_json::json;

use crate::agent::Agent;
use crate::support::*;

const NO_PORT: PortId = PortId::from_u128(1);

/// Takes the notification that matches a pattern.
macro_rules! hear {
    ($events:expr, $pattern:pat $(if $guard:expr)? => $value:expr) => {
        find(&mut $events, |message| match message {
            $pattern $(if $guard)? => Some($value),
            _ => None,
        })
        .await
    };
}

#[test]
fn tunnels_and_forwarding_entries_are_announced() {
    in_cloud(async |cloud| {
        let (one, two) = (Agent::register(cloud).await, Agent::register(cloud).await);
        let interest = Interest::new(&one.host).tunnels().l2population();
        let mut events = established(notify::subscribe(&one.transport, interest)).await;
        let probe = Target::new("q-agent-notifier-tunnel-update").host(&one.host);
        let refusal = two.transport.call::<()>(&probe, "pod_health_probe", &json!({})).await;
        assert!(refusal.unwrap_err().to_string().contains("Endpoint does not support RPC method"));

        let tunnel = Tunnel { ip: two.endpoint, kind: TunnelType::Vxlan };
        let endpoints = two.plugin.tunnel_sync(tunnel.ip, tunnel.kind).await.unwrap();
        let own = endpoints.iter().find(|endpoint| endpoint.ip_address == tunnel.ip).unwrap();
        assert_eq!(own.host.as_ref(), Some(&two.host));
        hear!(events, Notification::TunnelUpdate(heard) if heard == tunnel => ());

        let network = cloud.network("vxlan", "10.0.0.0/24");
        let network_id: NetworkId = typed(network.id.as_str());
        let at = |ip: &str| json!({"fixed_ips": [{"ip_address": ip}]});
        let (near, far) = (one.port(&network, at("10.0.0.4")), two.port(&network, at("10.0.0.5")));
        let (near_id, far_id) = (typed(near), typed(far.clone()));
        let entry = |last| FdbEntry {
            mac: typed(far["mac_address"].clone()),
            ip: IpAddr::from([10, 0, 0, last]),
        };
        let ours = |fdb: &notify::Fdb| fdb.networks.iter().any(|network| network.id == network_id);
        let reply = two.plugin.update_device_list(&[far_id], &[NO_PORT], false).await.unwrap();
        assert_eq!((reply.up, reply.down), (vec![far_id], vec![NO_PORT]));
        let added = hear!(events, Notification::FdbAdd(fdb) if ours(&fdb) && !fdb.direct => fdb);
        let peer = &added.networks[0].peers[0];
        assert_eq!(
            (peer.endpoint, peer.flood, &peer.entries),
            (two.endpoint, true, &vec![entry(5)])
        );
        let vni = added.networks[0].segmentation_id.unwrap().0;
        assert_eq!(vni, network.body["provider:segmentation_id"]);

        one.plugin.update_device_list(&[near_id], &[], true).await.unwrap();
        let dump = hear!(events, Notification::FdbAdd(fdb) if fdb.direct => fdb);
        assert_eq!(dump.networks, added.networks);

        cloud.update("port", id(&far), at("10.0.0.6"));
        let changes = hear!(events, Notification::FdbUpdate(all) if all.iter().any(|c| c.network == network_id) => all);
        assert_eq!((&changes[0].before, &changes[0].after), (&vec![entry(5)], &vec![entry(6)]));
        two.plugin.update_device_list(&[], &[far_id], false).await.unwrap();
        let removed = hear!(events, Notification::FdbRemove(fdb) if ours(&fdb) => fdb);
        assert_eq!(removed.networks[0].peers[0].entries, [entry(6)]);

        two.plugin
            .tunnel_sync(IpAddr::from([198, 19, 127, fastrand::u8(1..255)]), tunnel.kind)
            .await
            .unwrap();
        hear!(events, Notification::TunnelDelete(heard) if heard == tunnel => ());
    });
}

#[test]
fn the_classic_calls_and_casts_have_their_documented_effects() {
    in_cloud(async |cloud| {
        let (agent, other) = (Agent::register(cloud).await, Agent::register(cloud).await);
        let plugin = &agent.plugin;
        let interest = Interest::new(&agent.host).classic();
        let mut events = established(notify::subscribe(&agent.transport, interest)).await;
        let network = cloud.network("vxlan", "10.0.0.0/24");
        let network_id: NetworkId = typed(network.id.as_str());
        let group = cloud.create("security_group", json!({"name": "g"}));
        for remote in [
            json!({"remote_group_id": id(&group)}),
            json!({"remote_ip_prefix": "10.9.0.0/16", "protocol": "tcp"}),
        ] {
            let mut rule = remote;
            (rule["security_group_id"], rule["direction"]) = (json!(id(&group)), json!("ingress"));
            cloud.create("security_group_rule", rule);
        }
        let pairs = json!([{"ip_address": "10.8.0.1"}]);
        let port = agent.port(
            &network,
            json!({"security_groups": [id(&group)], "allowed_address_pairs": pairs}),
        );
        let port_id: PortId = typed(port.clone());

        plugin.update_device_up(port_id).await.unwrap();
        assert_eq!(cloud.status(id(&port)), "ACTIVE");
        let device = plugin.get_device_details(port_id).await.unwrap();
        assert_eq!(cloud.status(id(&port)), "BUILD");
        let Device::Bound(details) = &device else { panic!("{device:?}") };
        assert_eq!(details.network_type, NetworkType::Tunnel(TunnelType::Vxlan));
        assert_eq!(details.allowed_address_pairs[0].prefix.to_string(), "10.8.0.1/32");
        let both = [device.clone(), Device::Unbound(NO_PORT)];
        assert_eq!(plugin.get_devices_details_list(&[port_id, NO_PORT]).await.unwrap(), both);
        let list = plugin.get_devices_details_list_and_failed_devices(&[port_id, NO_PORT]).await;
        assert_eq!(list.unwrap().devices, both);
        assert_eq!(
            other.plugin.get_device_details(port_id).await,
            Ok(Device::ActiveElsewhere(port_id))
        );
        plugin.update_device_down(port_id).await.unwrap();
        assert_eq!(cloud.status(id(&port)), "DOWN");

        let info = plugin.security_group_info_for_devices(&[port_id]).await.unwrap();
        let group_id = typed(group);
        assert_eq!(info.devices[&port_id].security_groups, [group_id]);
        assert_eq!(info.devices[&port_id].fixed_ips, [details.fixed_ips[0].ip_address]);
        let rules = &info.security_groups[&group_id];
        assert!(rules.iter().any(|rule| rule.remote_prefix.as_deref() == Some("10.9.0.0/16")));
        assert_eq!(info.members(group_id).count(), 2);
        assert_eq!(plugin.ports_on_host().await.unwrap().items[0].id, port_id);

        cloud.update("port", id(&port), json!({"admin_state_up": false}));
        hear!(events, Notification::PortUpdate(port) if port.id == port_id && !port.admin_state_up => ());
        cloud.delete("port", id(&port));
        hear!(events, Notification::PortDelete(id) if id == port_id => ());
        let policy = cloud.create("policy", json!({"name": "p"}));
        cloud.update("network", &network.id, json!({"qos_policy_id": id(&policy), "mtu": 1400}));
        hear!(events, Notification::NetworkUpdate(network) if network.id == network_id => ());
        assert_eq!(plugin.network_details(network_id).await.unwrap().mtu, Some(1400));
        cloud.delete("network", &network.id);
        hear!(events, Notification::NetworkDelete(id) if id == network_id => ());
        assert!(plugin.network_details(network_id).await.unwrap_err().is_remote("NetworkNotFound"));
    });
}

#[test]
fn the_dvr_calls_are_answered() {
    in_cloud(async |cloud| {
        let agent = Agent::register(cloud).await;
        let plugin = &agent.plugin;
        let mut events =
            established(notify::subscribe(&agent.transport, Interest::new(&agent.host).dvr()))
                .await;
        // A host name is used again, but its address outlives it.
        cloud.sql(&format!("delete from dvr_host_macs where host = '{}'", agent.host));
        let own = plugin.dvr_mac().await.unwrap();
        assert!(plugin.dvr_macs().await.unwrap().contains(&own));
        hear!(events, Notification::DvrMacs(all) if all.contains(&own) => ());

        let network = cloud.network("vxlan", "10.0.0.0/24");
        let subnet: SubnetId = typed(network.subnet_id.as_str());
        let port = agent.port(&network, json!({"fixed_ips": [{"ip_address": "10.0.0.5"}]}));
        assert_eq!(plugin.subnet_for_dvr(subnet, None).await, Ok(None));
        let found = plugin.subnet_for_dvr(subnet, Some([10, 0, 0, 5].into())).await.unwrap();
        assert_eq!(found.unwrap().gateway_mac, typed(port["mac_address"].clone()));
        assert_eq!(plugin.dvr_ports(subnet).await.unwrap().items[0].id, typed(port));
        cloud.sql(&format!("delete from dvr_host_macs where host = '{}'", agent.host));
    });
}

#[test]
fn a_trunk_is_pulled_pushed_and_bound() {
    in_cloud(async |cloud| {
        let agent = Agent::register(cloud).await;
        let plugin = &agent.plugin;
        let interest =
            Interest::new(&agent.host).resources(plugin.versions(), [ResourceType::SubPort]);
        let mut events = established(notify::subscribe(&agent.transport, interest)).await;
        let network = cloud.network("vxlan", "10.0.0.0/24");
        let [parent, child] =
            [(); 2].map(|()| cloud.create("port", json!({"network_id": network.id})));
        let (parent_id, child_id): (PortId, PortId) = (typed(parent.clone()), typed(child.clone()));
        assert_eq!(plugin.trunk_of(parent_id).await, Ok(None));

        let path =
            format!("trunks/{}", id(&cloud.create("trunk", json!({"port_id": id(&parent)}))));
        cloud.update("port", id(&parent), json!({"binding:host_id": agent.host}));
        let body = json!({"sub_ports": [{"port_id": id(&child), "segmentation_type": "vlan", "segmentation_id": 7}]});
        cloud.request("PUT", &format!("{path}/add_subports"), Some(body.clone()));
        let trunk = plugin.trunk_of(parent_id).await.unwrap().unwrap();
        assert_eq!(trunk.sub_ports[0].segmentation_id.0, 7);
        let added = Push::Updated(Resource::SubPort(trunk.sub_ports[0].clone()));
        hear!(events, Notification::Pushes(all) if all.contains(&added) => ());

        let bound = plugin.update_subport_bindings(&trunk.sub_ports).await.unwrap();
        assert_eq!(bound[&trunk.id].items[0].host, agent.host);
        plugin.update_trunk_status(trunk.id, TrunkStatus::Degraded).await.unwrap();
        assert_eq!(cloud.get(&path)["status"], "DEGRADED");
        cloud.request("PUT", &format!("{path}/remove_subports"), Some(body));
        let removed = Push::Deleted(ResourceId::SubPort(trunk.id, child_id));
        hear!(events, Notification::Pushes(all) if all.contains(&removed) => ());
    });
}
