//! The guide's steps for kolla-ansible, on a host that is set up as it does it.

use std::net::IpAddr;

use neutron_lab::{
    Agent, Cloud, Datapath, Host, Ini, Network, Signal, Vm, eventually, guide_commands, id, venv,
};
use serde_json::json;

use crate::{DHCP, OVS, served_network};

const DOCKERFILE: &str = include_str!("../../../packaging/kolla/Dockerfile");
const COMMANDS: [(&str, &str, &str); 2] = [
    (OVS, "neutron-openvswitch-agent", "plugins/ml2/openvswitch_agent.ini"),
    (DHCP, "neutron-dhcp-agent", "dhcp_agent.ini"),
];

/// Like kolla's own, each runs its program in the foreground of a container named for the namespace.
const SET_UP: &str = r#"
rm -f /usr/local/bin/docker
install "$dir/docker" /usr/bin
for command in 'dnsmasq -k' 'haproxy -Ws'; do
    program=${command% *}
    install /dev/stdin /usr/local/bin/$program <<END
#!/bin/sh
namespace=\$(ip netns identify)
exec docker run --rm --detach -v /etc/kolla/agent:/etc/neutron:ro --name ${program}_\$namespace \
    image ip netns exec \$namespace /usr/sbin/$command "\$@"
END
done
useradd --system neutron
mkdir -p /etc/kolla /var/lib/neutron
printf 'log-async\nlog-facility=/var/log/dnsmasq.log\n' > /etc/neutron/dnsmasq.conf
cp -r /etc/neutron /etc/kolla/agent
iptables -P FORWARD DROP
"#;

#[derive(Clone, Copy, PartialEq)]
enum Image {
    Upstreams,
    Ours,
}

/// Starts both containers. As kolla's do, each first copies its files into place.
fn start_containers(host: &Host, image: Image) {
    let own = DOCKERFILE.lines().filter_map(|line| line.strip_prefix("ENV "));
    let own =
        String::from_iter(own.filter(|_| image == Image::Ours).map(|it| format!("export {it}\n")));
    host.sh("cp -r /etc/kolla/agent/* /etc/neutron");
    for (name, command, file) in COMMANDS {
        let script = format!(
            "PATH={}/bin:/usr/local/bin:$PATH\n{own}\
             exec {command} --config-file /etc/neutron/neutron.conf --config-file /etc/neutron/{file}",
            venv().display()
        );
        host.start(name, &format!("bash {}", host.write(&format!("{name}.sh"), script).display()));
    }
}

fn recreate_containers(host: &Host, signal: Signal, image: Image) {
    for name in [OVS, DHCP] {
        host.signal_group(name, signal);
        host.wait_exit(name);
    }
    start_containers(host, image);
}

/// A trunk's parent, and a guest on its bridge that stands for a VLAN device of that instance.
fn trunk(host: &Host, network: &Network, other: &Network) -> [Vm; 2] {
    let cloud = host.cloud();
    let [parent, subport] =
        [network, other].map(|network| cloud.create("port", json!({"network_id": network.id})));
    let subports =
        json!([{"port_id": id(&subport), "segmentation_type": "vlan", "segmentation_id": 7}]);
    cloud.create("trunk", json!({"port_id": id(&parent), "sub_ports": subports}));
    let binding = json!({"device_owner": "compute:nova", "binding:host_id": host.name()});
    let vms = [cloud.update("port", id(&parent), binding), subport].map(|it| Vm::new(host, it));
    let bridge = vms[0].port()["binding:vif_details"]["bridge_name"].as_str().unwrap();
    let (datapath, plug) = (Datapath::current(), vms[0].plug_commands(bridge));
    host.vsctl(&format!("add-br {bridge} -- set Bridge {bridge} datapath_type={datapath} {plug}"));
    for vm in &vms {
        vm.configure_addresses();
        cloud.wait_status(vm.id(), "ACTIVE");
    }
    host.vsctl(&format!("add-port {bridge} {} tag=7", vms[1].ovs_port()));
    vms
}

/// Gives a guest a floating IP on a new HA router.
fn float(host: &Host, network: &Network, vm: &Vm) -> IpAddr {
    let cloud = host.cloud();
    let external = json!({"router:external": true});
    let external = cloud.network_with("flat", "203.0.113.0/24", external, json!({}));
    host.wait_registered(Agent::UpstreamL3);
    let router = json!({"ha": true, "external_gateway_info": {"network_id": external.id}});
    let path = format!("routers/{}/add_router_interface", id(&cloud.create("router", router)));
    cloud.request("PUT", &path, Some(json!({"subnet_id": network.subnet_id})));
    vm.sh("ip route add default via 10.0.0.1");
    let floating = json!({"floating_network_id": external.id, "port_id": vm.id()});
    cloud.create("floatingip", floating)["floating_ip_address"].as_str().unwrap().parse().unwrap()
}

fn kollas_cloud() -> Cloud {
    let group = "oslo_messaging_rabbit";
    let switches = [
        "use_queue_manager",
        "rabbit_quorum_queue",
        "rabbit_transient_quorum_queue",
        "rabbit_stream_fanout",
    ];
    let queues = Ini::new().set(group, "rabbit_qos_prefetch_count", 1);
    let queues = switches.iter().fold(queues, |queues, it| queues.set(group, it, true));
    Cloud::private(&queues, &Ini::new().set("DEFAULT", "router_auto_schedule", true))
}

fn kollas_host(cloud: &Cloud) -> Host {
    let hybrid = "neutron.agent.linux.iptables_firewall.OVSHybridIptablesFirewallDriver";
    let host = cloud.configured_host(
        &Ini::new()
            .set("securitygroup", "firewall_driver", hybrid)
            .set("agent", "tunnel_types", "vxlan")
            .set("DEFAULT", "dnsmasq_config_file", "/etc/neutron/dnsmasq.conf")
            .set("DEFAULT", "enable_isolated_metadata", true)
            .set("DEFAULT", "force_metadata", true),
    );
    host.write("docker", include_str!("docker"));
    host.sh(&format!("dir={}{SET_UP}", host.dir().display()));
    host
}

fn dnsmasq_pid(host: &Host, network: &Network) -> String {
    host.sh(&format!("cat /var/lib/neutron/dhcp/{}/pid 2>/dev/null || true", network.id))
}

fn proxy_pids(host: &Host) -> String {
    host.sh("pgrep -x haproxy || true")
}

/// Each of these changes needs a new container, whose name the last one still has.
fn change_side_containers(host: &Host, network: &Network, vm: &Vm) {
    let cloud = host.cloud();
    let subnet = cloud.subnet(&network.id, "10.0.1.0/24", json!({"enable_dhcp": true}));
    let late = host.boot_vm(network, json!({"fixed_ips": [{"subnet_id": id(&subnet)}]}));
    assert_eq!(late.lease()["ip"], late.ip().to_string());
    let killed = dnsmasq_pid(host, network);
    host.sh("pkill -KILL -x 'dnsmasq|haproxy'");
    eventually("both to be back", || {
        ![killed.as_str(), ""].contains(&&*dnsmasq_pid(host, network))
            && !proxy_pids(host).is_empty()
    });
    vm.lease();
    let containers = || host.sh("docker ps").lines().count();
    let brief = served_network(host, "10.2.0.0/24");
    eventually("two more containers", || containers() == 4);
    cloud.delete("network", &brief.id);
    eventually("them to go", || containers() == 2);
}

#[test]
fn the_side_containers_outlive_the_agents_and_follow_every_change() {
    let host = kollas_host(&Cloud::attach());
    host.beside_packages("tar -C / -xf *.tar.gz");
    start_containers(&host, Image::Ours);
    let network = served_network(&host, "10.0.0.0/24");
    let vm = host.boot_vm(&network, json!({}));
    let pids = || (dnsmasq_pid(&host, &network), proxy_pids(&host));
    eventually("the proxy and its worker", || pids().1.lines().count() == 2);
    let before = pids();
    recreate_containers(&host, Signal::SIGKILL, Image::Ours);
    host.boot_vm(&network, json!({})).lease();
    assert_eq!(pids(), before);
    change_side_containers(&host, &network, &vm);
}

#[test]
#[ignore = "it takes minutes: run `scripts/test --test packaging -- --ignored`"]
fn a_host_is_checked_swapped_restarted_and_rolled_back_under_traffic() {
    let [check, status] = guide_commands("kolla-ansible");
    let cloud = kollas_cloud();
    let host = kollas_host(&cloud);
    start_containers(&host, Image::Upstreams);
    let l3 = Ini::new().set("DEFAULT", "enable_metadata_proxy", false).set(
        "DEFAULT",
        "ovs_use_veth",
        true,
    );
    host.start_agent(Agent::UpstreamL3, &l3.set("DEFAULT", "ha_vrrp_advert_int", 1));

    let (network, other) =
        (served_network(&host, "10.0.0.0/24"), cloud.network("vxlan", "10.1.0.0/24"));
    let newcomer = || {
        let vm = host.boot_vm(&network, json!({"fixed_ips": [{"subnet_id": network.subnet_id}]}));
        assert_eq!(vm.lease()["ip"], vm.ip().to_string());
        vm
    };
    let (vm, peer) = (newcomer(), host.boot_vm(&other, json!({})));
    let group = cloud.create("security_group", json!({}));
    let intruder = host.boot_vm(&network, json!({"security_groups": [id(&group)]}));
    let [parent, subport] = trunk(&host, &network, &other);
    let outsider = cloud.outsider(1);
    outsider.add_address("203.0.113.1/24");
    let floating = float(&host, &network, &vm);
    eventually("the router", || vm.pings(outsider.ip()));
    assert!(!outsider.pings(floating));
    let paths = [(&*vm, &outsider), (&*parent, &*vm), (&*peer, &*subport)];
    let streams = paths.map(|(from, to)| from.probe(to).stream());
    streams.iter().for_each(|stream| stream.wait_flowing());
    let intrusions = [&vm, &parent].map(|to| intruder.probe(to).port(7666).stream());

    let (dnsmasq, proxy) = (|| dnsmasq_pid(&host, &network), || proxy_pids(&host));
    eventually("upstream's proxy", || proxy().lines().count() == 2);
    let (first_dnsmasq, first_proxy) = (dnsmasq(), proxy());

    // The archive is unpacked for the dry run, and by the Dockerfile.
    let work = host.dir().join("work");
    let said = host.beside_packages(&format!(
        "mkdir {0}; cp *.tar.gz {0}; cd {0}\n{check}\ntar -C / -xf *.tar.gz",
        work.display()
    ));
    assert_eq!(said.matches("It is safe to start.").count(), 2, "{said}");
    assert!(said.contains(subport.id()) && !said.contains("dnsmasq would be restarted"), "{said}");

    let mut our_proxy = None;
    for signal in [Signal::SIGKILL, Signal::SIGTERM, Signal::SIGKILL] {
        recreate_containers(&host, signal, Image::Ours);
        host.wait_log(DHCP, "in sync: 1 networks on this host, 0 failing");
        eventually("both daemons to be ready", || host.succeeds(status));
        newcomer();
        assert_eq!(dnsmasq(), first_dnsmasq);
        assert_ne!(proxy(), first_proxy);
        assert_eq!(*our_proxy.get_or_insert_with(proxy), proxy());
    }
    assert_eq!(host.sh("ps -o user= -C haproxy | tail -1"), "neutron");

    change_side_containers(&host, &network, &vm);
    assert_eq!(streams.map(|stream| stream.finish().lost), [0; 3]);

    recreate_containers(&host, Signal::SIGTERM, Image::Upstreams);
    let last = newcomer();
    eventually("every path", || {
        last.reaches(&vm) && paths.iter().all(|(from, to)| from.reaches(to))
    });
    assert_eq!(intrusions.map(|stream| stream.finish().received), [0; 2]);
}
