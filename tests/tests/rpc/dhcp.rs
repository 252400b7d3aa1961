//! The DHCP agent's calls and events.

use std::net::IpAddr;

use agent_rpc::api::Ipv6Mode;
use agent_rpc::dhcp::{self, IpRequest, PortUpdate};
use agent_rpc::{AgentState, DhcpClient, DhcpEvent, StateClient, Subscription, Target};
use neutron_lab::{PATIENCE, id};
use neutron_types::{NetworkId, PortId, SubnetId};
use serde_json::json;

use crate::support::*;

async fn hear(events: &mut Subscription<DhcpEvent>, wanted: DhcpEvent) {
    find(events, |event| (event == wanted).then_some(())).await;
}

#[test]
fn a_networks_whole_life_is_heard_and_answered() {
    in_cloud(async |cloud| {
        let (host, transport) = (cloud.host_name(), connect(&cloud.transport_url()));
        let client = DhcpClient::new(&transport, &host);
        let mut events = established(dhcp::subscribe(&transport, &host)).await;
        let probe = Target::new(dhcp::TOPIC).host(&host);
        let refusal = transport.call::<()>(&probe, "pod_health_probe", &json!({})).await;
        assert!(refusal.unwrap_err().to_string().contains("Endpoint does not support RPC method"));
        let state = AgentState::new("neutron-dhcp-agent", "DHCP agent", dhcp::TOPIC, &host);
        StateClient::new(&transport, PATIENCE).report(&state).await.unwrap();
        let agent = cloud.get(&format!("agents?host={host}"))[0].clone();

        let options = json!({"enable_dhcp": true, "dns_nameservers": ["10.0.0.53"],
            "host_routes": [{"destination": "10.7.0.0/16", "nexthop": "10.0.0.7"}]});
        let network = cloud.network_with("vxlan", "10.0.0.0/24", json!({}), options);
        let network_id: NetworkId = typed(network.id.as_str());
        let subnet_id: SubnetId = typed(network.subnet_id.as_str());
        let schedule = format!("agents/{}/dhcp-networks", id(&agent));
        cloud.request("POST", &schedule, Some(json!({"network_id": network.id})));
        hear(&mut events, DhcpEvent::NetworkCreated(network_id)).await;
        let modes = json!({"enable_dhcp": true, "ipv6_address_mode": "dhcpv6-stateful"});
        let six = cloud.subnet(&network.id, "fd00::/64", modes);
        let six_id: SubnetId = typed(six.clone());
        hear(&mut events, DhcpEvent::SubnetCreated { id: six_id, network_id }).await;
        let quiet = cloud.subnet(&network.id, "10.1.0.0/24", json!({}));
        cloud.update("subnet", id(&quiet), json!({"gateway_ip": null}));
        hear(&mut events, DhcpEvent::SubnetUpdated { id: typed(quiet.clone()), network_id }).await;

        let any = [IpRequest::new(subnet_id, None)];
        let own = client.create_port(network_id, cloud.project_id(), "reserved_dhcp_port", &any);
        let own = own.await.unwrap().unwrap();
        assert_eq!((own.device_owner.as_str(), &own.host), ("network:dhcp", &host));
        let device = format!(
            "dhcp{}-{network_id}",
            uuid::Uuid::new_v5(&uuid::Uuid::NAMESPACE_DNS, host.as_bytes())
        );
        let claimed = client.update_port(own.id, network_id, PortUpdate::DeviceId(device.clone()));
        assert_eq!(claimed.await.unwrap().unwrap().device_id, device);
        let address = IpAddr::from([10, 0, 0, 99]);
        let addresses = PortUpdate::FixedIps(vec![IpRequest::new(subnet_id, Some(address))]);
        let moved = client.update_port(own.id, network_id, addresses).await.unwrap().unwrap();
        assert_eq!(moved.fixed_ips[0].ip_address, address);

        let fields = json!({"network_id": network.id, "device_owner": "compute:nova", "dns_name": "vm",
            "fixed_ips": [{"subnet_id": subnet_id}]});
        let port = cloud.create("port", fields);
        let port_id: PortId = typed(port.clone());
        let created = find(&mut events, |event| match event {
            DhcpEvent::PortCreated(port) => (port.id == port_id).then_some(port),
            _ => None,
        });
        assert_eq!(created.await.dns_assignment[0].fqdn, "vm.cloud.test.");
        cloud.update(
            "port",
            id(&port),
            json!({"extra_dhcp_opts": [{"opt_name": "mtu", "opt_value": "1400"}]}),
        );
        let updated = find(&mut events, |event| match event {
            DhcpEvent::PortUpdated(port) => (port.id == port_id).then_some(port),
            _ => None,
        });
        assert_eq!(updated.await.extra_dhcp_opts[0].opt_value, "1400");
        let blocks = format!(
            "select count(*) from provisioningblocks join ports using (standard_attr_id) where id = '{port_id}'"
        );
        assert_eq!(cloud.sql(&blocks), "1");
        client.ports_ready(&[port_id]).await.unwrap();
        assert_eq!(cloud.sql(&blocks), "0");

        let info = client.network_info(network_id).await.unwrap().unwrap();
        let subnet = |id| info.subnets.items.iter().find(|subnet| subnet.id == id).unwrap();
        assert_eq!((info.subnets.items.len(), info.ports.items.len()), (3, 2));
        assert_eq!(subnet(subnet_id).host_routes[0].nexthop, IpAddr::from([10, 0, 0, 7]));
        assert_eq!(subnet(subnet_id).dns_nameservers, [IpAddr::from([10, 0, 0, 53])]);
        assert_eq!(subnet(six_id).ipv6_address_mode, Some(Ipv6Mode::Stateful));
        assert_eq!(client.active_networks().await.unwrap().items[0].subnets, info.subnets);
        assert_eq!(
            client.ports(&json!({"device_id": [device]})).await.unwrap().items[0].id,
            own.id
        );
        assert_eq!(
            client.networks(&json!({"id": [network_id]})).await.unwrap().items[0].mtu,
            info.mtu
        );

        assert_eq!(client.port(own.id).await.unwrap().unwrap().mac_address, own.mac_address);
        client.release_port(network_id, &device).await.unwrap();
        assert_eq!(client.port(own.id).await, Ok(None));
        cloud.delete("port", id(&port));
        hear(&mut events, DhcpEvent::PortDeleted { id: port_id, network_id: Some(network_id) })
            .await;
        cloud.delete("subnet", id(&six));
        hear(&mut events, DhcpEvent::SubnetDeleted { id: six_id, network_id: Some(network_id) })
            .await;
        cloud.update("network", &network.id, json!({"admin_state_up": false}));
        hear(&mut events, DhcpEvent::NetworkUpdated { id: network_id, admin_state_up: false })
            .await;
        cloud.update("agent", id(&agent), json!({"admin_state_up": false}));
        hear(&mut events, DhcpEvent::AgentUpdated { admin_state_up: false }).await;
        cloud.delete("network", &network.id);
        hear(&mut events, DhcpEvent::NetworkDeleted(network_id)).await;
        assert_eq!(client.network_info(network_id).await, Ok(None));
    });
}
