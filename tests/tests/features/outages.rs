//! Every feature's state comes back from the file, while the broker is away.

use neutron_lab::{Agent, Cloud, Ini, Signal, eventually, id};
use serde_json::json;

use crate::policy::{Policy, meters};
use crate::traffic::{CLOSED, OPEN, arrives, exchange};
use crate::trunks::Instance;
use crate::{AGENT, CIDR, firewall, group_allowing, settled};

#[test]
fn an_empty_switch_gets_every_features_flows_back() {
    let cloud = Cloud::attach();
    let shared = Ini::new().set("agent", "enable_distributed_routing", true);
    let [peer] = cloud.ovs_hosts(&shared);
    let host = &cloud.host();
    let options = firewall("openvswitch")
        .with(&shared)
        .set("agent", "extensions", "qos,local_ip,log,dhcp,dns_forwarder")
        .set("dns_forwarder", "upstream_dns_server_ports", "127.0.0.1:5353")
        .set("dns_forwarder", "client_dns_server_ports", "169.254.0.53:53");
    let proxy = host.start_proxied(&options);

    let native = cloud.network_with("gre", CIDR, json!({}), json!({"enable_dhcp": true}));
    let (tagged, group) = (cloud.network("vxlan", "10.1.0.0/24"), group_allowing(&cloud, OPEN));
    let addresses = json!({"addresses": ["192.0.2.0/24"]});
    let addresses = cloud.create("address_group", addresses);
    let rule = json!({"security_group_id": group, "direction": "ingress", "remote_address_group_id": id(&addresses)});
    cloud.create("security_group_rule", rule);
    let own = json!({
        "dns_name": "near",
        "allowed_address_pairs": [{"ip_address": "10.0.0.128/25"}],
        "extra_dhcp_opts": [{"opt_name": "ntp-server", "opt_value": "192.0.2.1"}],
    });
    let (near, far) = (host.vm(&native, own), peer.vm(&native, json!({})));
    let neighbour = host.vm(&tagged, json!({}));
    cloud.boot([&near, &far, &neighbour]);
    let instance = Instance::new(host, &native, &group);
    let member = instance.add_new(&tagged, &group, 7);
    instance.plug();
    instance.wait_status("ACTIVE");
    let policy = Policy::marking(&cloud, 16);
    policy.limit_bandwidth("ingress", 200, 20);
    policy.apply_to("port", member.id());
    let project = cloud.project_id();
    let log = json!({"log": {"project_id": project, "resource_type": "security_group"}});
    cloud.request("POST", "log/logs", Some(log));
    let local_ip = json!({"local_ip": {"project_id": project, "network_id": native.id}});
    let local_ip = cloud.request("POST", "local_ips", Some(local_ip));
    let association = json!({"port_association": {"fixed_port_id": near.id()}});
    cloud.request(
        "POST",
        &format!("local_ips/{}/port_associations", id(&local_ip)),
        Some(association),
    );

    let parts = ["DscpMarking", "BandwidthLimit", id(&local_ip), "resource_type", "192.0.2.0/24"];
    eventually("all of it to be saved", || {
        let saved = host.wait_saved();
        parts.iter().all(|part| saved.contains(part))
    });
    eventually("the tunnel to work", || near.reaches(&far));
    proxy.cut();
    let before = settled(|| (host.all_flows(), meters(host)));
    host.stop(AGENT, Signal::SIGTERM);
    host.restart_vswitchd(Signal::SIGKILL);
    host.start_again(AGENT);

    eventually("the flows and the meters to be back", || {
        (host.all_flows(), meters(host)) == before
    });
    eventually("the tunnel to work again", || near.reaches(&far));
    assert_eq!(near.lease()["ip"], near.ip().to_string());
    eventually("the name to resolve", || {
        let lookup = "ip route replace 169.254.0.53 dev eth0
            ip neighbour replace 169.254.0.53 lladdr 02:00:00:00:00:53 dev eth0
            busybox nslookup -type=a near.cloud.test 169.254.0.53";
        String::from_utf8_lossy(&near.output(lookup).stdout).contains(&near.ip().to_string())
    });
    instance.plug();
    eventually("the subport to work", || exchange(&neighbour, &member, (member.ip(), OPEN)));
    assert!(!arrives(&neighbour, &member, (member.ip(), CLOSED)));
    assert!(!host.subcommand(Agent::Ovs, "status").0);
}
