//! `local_ip`, with conntrack and with learned flows.

use std::io::{Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use neutron_lab::{
    Agent, Cloud, Host, Ini, Network, Signal, Vm, eventually, id, once_free, stretched,
};
use serde_json::{Value, json};

use crate::{AGENT, CIDR, metric, options, restart_changes_no_flow};

const PORT: u16 = 7000;
/// A payload that just fits the guests' MTU, while its answer does not.
const FULL: usize = 1372;
const FRAGMENTED: usize = 4000;
/// A payload that is fragmented too, but whose answer is short.
const ONE_WAY: usize = 3000;

/// Has a guest answer each datagram with its port's id and its [`echo`], and each connection with
/// that id.
pub(crate) fn serve(vm: &Vm) {
    let any = ("0.0.0.0", PORT);
    let (udp, tcp) = vm
        .netns()
        .enter(|| (once_free(|| UdpSocket::bind(any)), once_free(|| TcpListener::bind(any))));
    let [name, same] = [(); 2].map(|()| vm.id().to_owned());
    std::thread::spawn(move || {
        let mut buffer = [0; 2 * FRAGMENTED];
        while let Ok((size, peer)) = udp.recv_from(&mut buffer) {
            let _ = udp.send_to(&[name.as_bytes(), echo(&buffer[..size])].concat(), peer);
        }
    });
    std::thread::spawn(move || {
        tcp.incoming().flatten().for_each(|mut it| _ = it.write_all(same.as_bytes()))
    });
}

fn echo(payload: &[u8]) -> &[u8] {
    if payload.len() == ONE_WAY { &payload[..1] } else { payload }
}

fn patience() -> Duration {
    stretched(Duration::from_millis(500))
}

/// A connected socket takes a reply only from the address that it sent to.
fn socket(client: &Vm, address: IpAddr) -> UdpSocket {
    let socket = once_free(|| client.netns().enter(|| UdpSocket::bind("0.0.0.0:0")));
    socket.connect((address, PORT)).unwrap();
    socket.set_read_timeout(Some(patience())).unwrap();
    socket
}

/// It has no zero byte, which a datapath might take for a missing checksum and spare.
fn payload(size: usize) -> Vec<u8> {
    (1..=u8::MAX).cycle().take(size).collect()
}

/// Who has echoed the payload.
fn answerer(socket: &UdpSocket, size: usize) -> Option<String> {
    let mut reply = [0; 2 * FRAGMENTED];
    let length = socket.recv(&mut reply).ok()?;
    String::from_utf8(reply[..length].strip_suffix(echo(&payload(size)))?.into()).ok()
}

fn exchange(socket: &UdpSocket, size: usize) -> Option<String> {
    socket.send(&payload(size)).ok().and_then(|_| answerer(socket, size))
}

fn by_udp(client: &Vm, address: IpAddr, size: usize) -> Option<String> {
    exchange(&socket(client, address), size)
}

fn by_tcp(client: &Vm, address: IpAddr) -> Option<String> {
    let connect = || TcpStream::connect_timeout(&(address, PORT).into(), patience());
    let (mut stream, mut reply) = (client.netns().enter(connect).ok()?, String::new());
    stream.set_read_timeout(Some(patience())).unwrap();
    stream.read_to_string(&mut reply).ok().map(|_| reply)
}

#[track_caller]
pub(crate) fn wait_answer(client: &Vm, address: IpAddr, server: &Vm) {
    wait_answer_to(&[1, FULL, FRAGMENTED, ONE_WAY], client, address, server);
}

#[track_caller]
fn wait_answer_to(sizes: &[usize], client: &Vm, address: IpAddr, server: &Vm) {
    let is_server = |answer: Option<String>| answer.as_deref() == Some(server.id());
    for &size in sizes {
        eventually(&format!("{} to answer {size} bytes for {address}", server.ip()), || {
            is_server(by_udp(client, address, size))
        });
    }
    eventually(&format!("{} to answer TCP for {address}", server.ip()), || {
        is_server(by_tcp(client, address))
    });
}

/// Returns the association's path.
pub(crate) fn associate(cloud: &Cloud, local_ip: &Value, server: &Vm) -> String {
    let path = format!("local_ips/{}/port_associations", id(local_ip));
    let association = json!({"fixed_port_id": server.id(), "fixed_ip": server.ip()});
    cloud.request("POST", &path, Some(json!({"port_association": association})));
    format!("{path}/{}", server.id())
}

pub(crate) fn create(cloud: &Cloud, mut fields: Value) -> Value {
    fields["project_id"] = cloud.project_id().into();
    cloud.request("POST", "local_ips", Some(json!({"local_ip": fields})))
}

/// A client, a server for the local IP, and that address's real owner, all in the default group.
fn scene(host: &Host) -> (Network, [Vm; 3], Value) {
    let cloud = host.cloud();
    let network = cloud.network("vxlan", CIDR);
    let vms = [(); 3].map(|()| host.vm(&network, json!({})));
    cloud.boot(&vms);
    vms[1..].iter().for_each(serve);
    let local_ip = create(cloud, json!({"local_port_id": vms[2].id()}));
    (network, vms, local_ip)
}

fn follows_its_association(options: &Ini, is_static: bool) {
    let cloud = Cloud::attach();
    let [host] = &cloud.ovs_hosts(options);
    let (_, [client, server, owner], local_ip) = &scene(host);
    let address = owner.ip();
    wait_answer(client, address, owner);

    // The client still has the owner's MAC address.
    let association = associate(&cloud, local_ip, server);
    wait_answer(client, address, server);
    client.sh("ip neighbour flush all");
    for target in [address, server.ip()] {
        let ping = format!("ping -c1 -W1 {target} | grep 'from {target}:'");
        eventually(&format!("{target} to answer a ping"), || client.succeeds(&ping));
    }
    wait_answer(client, server.ip(), server);
    wait_answer(server, address, owner);
    let learned = host.flows("br-int", "table=33");
    assert_eq!(!learned.is_empty(), is_static);
    assert!(learned.iter().all(|flow| flow.contains("/0xfff,")), "part of a VLAN in {learned:?}");

    restart_changes_no_flow(host, options, || wait_answer(client, address, server));
    host.restart_vswitchd(Signal::SIGKILL);
    wait_answer(client, address, server);

    let reaches = |answerer| {
        eventually("the change", || by_tcp(client, address).as_deref() == Some(Vm::id(answerer)));
    };
    // The switch has answered the client's ARP, and the client need never ask again.
    let neighbour = client.sh(&format!("ip neighbour show {address}"));
    assert!(neighbour.contains(owner.mac()), "{neighbour}");
    server.unplug();
    reaches(owner);
    server.plug();
    reaches(server);
    cloud.request("DELETE", &association, None);
    reaches(owner);
    // Table 33 is no witness: the datapath's cache may teach it one last flow, which nothing looks up.
    eventually("the flows to go", || host.flows("br-int", "table=32").is_empty());
    assert!(!host.log(AGENT).contains("goes without"), "{}", host.log(AGENT));
}

#[test]
fn conntrack_translates_under_iptables() {
    follows_its_association(&options("local_ip", "iptables_hybrid"), false);
}

#[test]
fn learned_flows_translate_under_the_openflow_firewall() {
    let options = options("local_ip,qos", "openvswitch");
    follows_its_association(&options.set("agent", "enable_distributed_routing", true), true);
}

#[test]
fn each_reply_comes_from_the_address_that_was_asked() {
    let cloud = Cloud::attach();
    let [host] = &cloud.ovs_hosts(&options("local_ip", "openvswitch"));
    let (_, [client, server, owner], local_ip) = &scene(host);
    associate(&cloud, local_ip, server);
    assert_replies_are_placed(client, server, owner);

    let group = cloud.create("security_group", json!({"name": "stateless", "stateful": false}));
    let rule = json!({"security_group_id": id(&group), "direction": "ingress"});
    cloud.create("security_group_rule", rule);
    for vm in [client, server] {
        cloud.update("port", vm.id(), json!({"security_groups": [id(&group)]}));
    }
    // A stateless port's filter is entered with bit 8 of the firewall's register set.
    eventually("both to be stateless", || {
        host.flows("br-int", "table=60").iter().filter(|it| it.contains("0x10101->")).count() == 2
    });
    assert_replies_are_placed(client, server, owner);
}

/// A client without port security may move, so the switch forgets where it is when it is silent.
#[test]
fn a_server_may_speak_first_to_a_client_that_has_long_been_silent() {
    let cloud = Cloud::attach();
    let [host] = &cloud.ovs_hosts(&options("local_ip", "openvswitch"));
    let open = json!({"port_security_enabled": false});
    let network = cloud.network_with("vxlan", CIDR, open, json!({}));
    let vms @ [client, server, owner] = &[(); 3].map(|()| host.vm(&network, json!({})));
    cloud.boot(vms);
    serve(server);
    associate(&cloud, &create(&cloud, json!({"local_port_id": owner.id()})), server);
    wait_answer_to(&[1], client, owner.ip(), server);

    let listener = once_free(|| server.netns().enter(|| TcpListener::bind(("0.0.0.0", PORT + 1))));
    let mut stream = client.netns().enter(|| TcpStream::connect((owner.ip(), PORT + 1))).unwrap();
    let (mut accepted, _) = listener.accept().unwrap();
    host.ofctl("del-flows br-int table=63");
    host.appctl("revalidator/purge");
    accepted.write_all(b"x").unwrap();
    stream.set_read_timeout(Some(neutron_lab::PATIENCE)).unwrap();
    stream.read_exact(&mut [0]).unwrap();
}

/// The client and the server are on two subnets of one network, and no filter keeps any state. A
/// guest stands in for the router, first beside them and then on another host.
#[test]
fn replies_are_placed_with_no_filter_and_by_way_of_a_router() {
    let cloud = Cloud::attach();
    let options = options("local_ip", "noop").set("local_ip", "static_nat", true);
    let hosts @ [host, _] = &cloud.ovs_hosts(&options);
    let network = cloud.network("vxlan", CIDR);
    cloud.subnet(&network.id, "10.0.1.0/24", json!({}));
    let guest = |host: &Host, address: &str| {
        let fixed = json!([{"ip_address": address}]);
        Vm::new(
            host,
            host.port(&network, json!({"fixed_ips": fixed, "port_security_enabled": false})),
        )
    };
    let vms @ [client, server, owner] =
        &["10.0.0.5", "10.0.1.6", "10.0.0.7"].map(|it| guest(host, it));
    let routers = [(&hosts[0], "10.0.1.8"), (&hosts[1], "10.0.1.9")].map(|(on, it)| guest(on, it));
    cloud.boot(vms.iter().chain(&routers));
    vms.iter().chain(&routers).for_each(Vm::configure_addresses);
    serve(server);
    associate(&cloud, &create(&cloud, json!({"local_port_id": owner.id()})), server);
    client.sh("ip route add 10.0.1.0/24 dev eth0");
    for router in &routers {
        router.sh(&format!(
            "cd /proc/sys/net/ipv4; echo 1 > ip_forward; echo 0 | tee conf/*/send_redirects
             ip route add {CIDR} dev eth0"
        ));
        server.sh(&format!("ip route replace {CIDR} via {}", router.ip()));
        assert_replies_are_placed(client, server, owner);
        let ping = client.sh(&format!("ping -n -c1 -w60 {}", owner.ip()));
        assert!(ping.contains("ttl=63"), "{ping}");
    }
}

/// Checks the replies that show no ports, while the client uses both of the server's addresses.
#[track_caller]
fn assert_replies_are_placed(client: &Vm, server: &Vm, owner: &Vm) {
    wait_answer(client, owner.ip(), server);
    wait_answer(client, server.ip(), server);

    // One socket turns from one address to the other, and back.
    let turning = socket(client, owner.ip());
    for address in [owner.ip(), server.ip(), owner.ip()] {
        turning.connect((address, PORT)).unwrap();
        eventually(&format!("a reply from {address}"), || exchange(&turning, 1));
    }
    // The server's own request is no reply, whatever the client last sent to.
    client.sh(&format!("ping -c1 -w60 {}", owner.ip()));
    let ping = server.sh(&format!("ping -n -c1 -w60 {}", client.ip()));
    assert!(ping.contains(&format!(" from {}:", client.ip())), "{ping}");

    // Both requests are sent before either reply, so the order of requests says nothing.
    eventually("a fragmented reply from each address", || {
        let late = once_free(|| server.netns().enter(|| UdpSocket::bind((server.ip(), PORT + 1))));
        late.set_read_timeout(Some(patience())).unwrap();
        let sockets = [owner.ip(), server.ip()].map(|address| {
            let socket = socket(client, address);
            socket.connect((address, PORT + 1)).unwrap();
            socket.send(&[1]).unwrap();
            socket
        });
        let peers = [(); 2].map(|()| late.recv_from(&mut [0]).ok());
        for (_, peer) in peers.into_iter().flatten() {
            late.send_to(&payload(FRAGMENTED), peer).unwrap();
        }
        sockets.iter().all(|socket| answerer(socket, FRAGMENTED).is_some())
    });
    std::thread::scope(|scope| {
        for target in [owner.ip(), server.ip()] {
            scope.spawn(move || {
                let pings = client.sh(&format!("ping -n -c20 -i0.01 -w60 {target}"));
                assert_eq!(
                    pings.matches(" from ").count(),
                    pings.matches(&format!(" from {target}:")).count(),
                    "{pings}"
                );
            });
        }
    });
}

fn the_next_association_takes_over_and_qos_applies(is_static: bool) {
    let cloud = Cloud::attach();
    let options = options("local_ip,qos", "noop").set("metrics", "listen", "127.0.0.1:9101");
    let [host] = &cloud.ovs_hosts(&options.set("local_ip", "static_nat", is_static));
    let network = cloud.network("vxlan", CIDR);
    let vms = [(); 3].map(|()| host.vm(&network, json!({})));
    cloud.boot(&vms);
    let [client, one, other] = &vms;
    let local_ip = create(&cloud, json!({"network_id": network.id}));
    let address: IpAddr = local_ip["local_ip_address"].as_str().unwrap().parse().unwrap();
    let mut servers = [one, other];
    servers.sort_by_key(|vm| vm.id());
    for server in servers {
        serve(server);
        associate(&cloud, &local_ip, server);
    }
    eventually("both associations", || metric(host, "local_ip_associations") == 2);

    // The client keeps its socket, and so its port.
    let socket = socket(client, address);
    let answers = |server: &Vm| exchange(&socket, FRAGMENTED).as_deref() == Some(server.id());
    eventually("the lowest id to answer", || answers(servers[0]));
    servers[0].unplug();
    eventually("the next to answer", || answers(servers[1]));

    let policy = cloud.create("policy", json!({"name": "slow"}));
    let rule = json!({"packet_rate_limit_rule": {"max_kpps": 1, "direction": "ingress"}});
    let rules = format!("qos/policies/{}/packet_rate_limit_rules", id(&policy));
    cloud.request("POST", &rules, Some(rule));
    cloud.update("port", servers[1].id(), json!({"qos_policy_id": id(&policy)}));
    eventually("the server's meter to count translated packets", || {
        (0..50).for_each(|_| drop(exchange(&socket, 1)));
        let meter = 4 * host.ofport(servers[1].ovs_port()).unwrap() + 1;
        let counts = host.ofctl(&format!("meter-stats br-int meter={meter}"));
        let count = counts.split_once("packet_in_count:").and_then(|it| it.1.split(' ').next());
        count.is_some_and(|count| count.parse::<u32>().unwrap() >= 200)
    });
}

#[test]
fn conntrack_hands_over_to_the_next_association() {
    the_next_association_takes_over_and_qos_applies(false);
}

#[test]
fn learned_flows_hand_over_to_the_next_association() {
    the_next_association_takes_over_and_qos_applies(true);
}

#[test]
fn a_local_ip_stays_within_its_network_its_project_and_security_groups() {
    let cloud = Cloud::attach();
    let [host] = &cloud.ovs_hosts(&options("local_ip", "openvswitch"));
    let shared = cloud.network_with("vxlan", CIDR, json!({"shared": true}), json!({}));
    let unsecured = |project: &str| json!({"port_security_enabled": false, "project_id": project});
    let [client, server] = [(); 2].map(|()| host.vm(&shared, unsecured(cloud.project_id())));
    let [stranger, owner] = [(); 2].map(|()| host.vm(&shared, unsecured("another")));
    cloud.boot([&client, &server, &stranger, &owner]);
    [&server, &owner].into_iter().for_each(serve);

    let (private, address) = (cloud.network("vxlan", CIDR), owner.ip());
    associate(
        &cloud,
        &create(&cloud, json!({"network_id": private.id, "local_ip_address": address})),
        &server,
    );
    wait_answer(&client, address, &server);
    for _ in 0..3 {
        assert_ne!(by_udp(&stranger, address, 1).as_deref(), Some(server.id()));
    }
    wait_answer(&stranger, address, &owner);

    cloud.update(
        "port",
        server.id(),
        json!({"port_security_enabled": true, "security_groups": []}),
    );
    eventually("the server's filter to apply", || by_tcp(&client, address).is_none());
    let group = cloud.create("security_group", json!({"name": "clients"}));
    let rule = json!({"security_group_id": id(&group), "direction": "ingress", "remote_ip_prefix": client.ip()});
    cloud.create("security_group_rule", rule);
    cloud.update("port", server.id(), json!({"security_groups": [id(&group)]}));
    wait_answer(&client, address, &server);
}

#[test]
fn passthrough_leaves_the_address_as_it_is() {
    let cloud = Cloud::attach();
    let options = options("local_ip", "noop").set("LOCAL_IP", "static_nat", true);
    let [host] = &cloud.ovs_hosts(&options.set("agent", "explicitly_egress_direct", true));
    let (network, [client, server, owner], translated) = &scene(host);
    associate(&cloud, translated, server);
    wait_answer(client, owner.ip(), server);

    let local_ip = create(&cloud, json!({"network_id": network.id, "ip_mode": "passthrough"}));
    let address: IpAddr = local_ip["local_ip_address"].as_str().unwrap().parse().unwrap();
    server.sh(&format!("ip address add {address}/32 dev lo"));
    let listener = once_free(|| server.netns().enter(|| TcpListener::bind((address, PORT + 1))));
    associate(&cloud, &local_ip, server);
    let connect = || TcpStream::connect_timeout(&listener.local_addr().unwrap(), patience());
    eventually("a connection", || client.netns().enter(connect).ok());
}

#[test]
#[ignore = "it starts upstream's agent"]
fn either_agent_takes_over_from_the_other() {
    for (firewall, is_static) in [("iptables_hybrid", false), ("openvswitch", true)] {
        let options = options("local_ip", firewall).set("LOCAL_IP", "static_nat", is_static);
        let cloud = Cloud::attach();
        let [host] = &cloud.ovs_hosts(&options);
        let (_, [client, server, owner], local_ip) = &scene(host);
        associate(&cloud, local_ip, server);
        wait_answer(client, owner.ip(), server);
        for (agent, done) in
            [(Agent::UpstreamOvs, "Cleaning stale br-int flows"), (Agent::Ovs, "pass 1:")]
        {
            host.replace_agent(Signal::SIGTERM, agent, &options);
            host.wait_log(AGENT, done);
            // Upstream's learned flows lose fragments.
            wait_answer_to(&[1], client, owner.ip(), server);
        }
        wait_answer(client, owner.ip(), server);
    }
}
