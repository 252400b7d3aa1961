//! A tour of the main path: wiring, DHCP, a ping across hosts, a security group and its
//! log, the operator's view of it all, and a fault to find.

use std::fmt::Write;
use std::process::Command;
use std::time::Instant;

use neutron_lab::{
    Agent, Cloud, Controller, Host, Ini, Network, Vm, binary, eventually, id, quote,
};
use serde_json::json;

const PORT: u16 = 8080;

pub(crate) fn run(shell: bool) {
    let start = Instant::now();
    let step = |text: &str| println!("\n[{:5.1} s] {text}", start.elapsed().as_secs_f32());

    step("Starting MariaDB, RabbitMQ and an unmodified Neutron server");
    let cloud = Cloud::private(&Ini::new(), &Ini::new());

    step("Starting two hosts with ovs-agent, and dhcp-agent on the first");
    let options = Ini::new().set("securitygroup", "firewall_driver", "openvswitch").set(
        "agent",
        "extensions",
        "log",
    );
    let [one, two] = cloud.ovs_hosts(&options);
    one.start_agent(Agent::Dhcp, &Ini::new());

    step("Creating a VXLAN network, and a security group that lets in only ICMP and logs drops");
    let network =
        cloud.network_with("vxlan", "10.0.0.0/24", json!({}), json!({"enable_dhcp": true}));
    one.serve_dhcp(&network);
    let group = cloud.create("security_group", json!({"name": "demo"}));
    let rule = json!({"security_group_id": id(&group), "direction": "ingress", "protocol": "icmp"});
    cloud.create("security_group_rule", rule);
    let log = json!({"log": {
        "project_id": cloud.project_id(), "resource_type": "security_group",
        "resource_id": id(&group), "event": "DROP",
    }});
    cloud.request("POST", "log/logs", Some(log));

    step("Booting a guest on each host");
    let [a, b] = [&one, &two].map(|host| boot(host, &network, id(&group)));

    step(&format!("Pinging {} on {} from {} on {}", b.ip(), two.name(), a.ip(), one.name()));
    eventually("a ping across hosts", || a.pings(b.ip()));
    for line in a.sh(&format!("ping -n -c3 -i0.2 {}", b.ip())).lines().skip(1) {
        println!("    {line}");
    }

    step(&format!("Sending a datagram to port {PORT}, which no rule allows"));
    let probe = a.probe(&b).port(PORT);
    assert!(!probe.udp(), "the firewall let it through");
    let line = two.wait_log(Agent::Ovs.name(), &format!("dst_port={PORT}"));
    println!("    dropped, and {} logged:", two.name());
    println!("    {}", line.split_once("[-] ").map_or(&*line, |(_, message)| message));

    step(&format!("Adding a rule for UDP port {PORT}, and sending again"));
    let rule = json!({
        "security_group_id": id(&group), "direction": "ingress", "protocol": "udp",
        "port_range_min": PORT, "port_range_max": PORT,
    });
    cloud.create("security_group_rule", rule);
    eventually("the new rule to apply", || probe.udp());
    println!("    delivered");

    step("Asking each daemon how it is");
    show(&one, Agent::Dhcp, &Ini::new(), "status");
    show(&two, Agent::Ovs, &options, "status");

    step("Asking the receiver's host why that datagram now passes");
    let (from, to) = (a.ip(), &b.id()[..8]);
    let question = format!("explain --from {from} --to {to} --proto udp --port {PORT}");
    show(&two, Agent::Ovs, &options, &question);

    step(&format!("Staging a fault on {}", two.name()));
    two.sh("ip link set underlay down");
    eventually("the datagram to be lost", || !probe.udp());
    println!("    the datagram no longer arrives, and both ports are still ACTIVE");

    step("Finding it from the sender's host, and confirming it on the receiver's");
    let verdict = || ask(&one, Agent::Ovs, &options, &question);
    eventually("the fault to be found", || verdict().contains("verdict: drop"));
    show(&one, Agent::Ovs, &options, &question);
    show(&two, Agent::Ovs, &options, "status");
    two.sh("ip link set underlay up");
    eventually("the repair", || probe.udp());
    println!("    with the interface up again, the datagram is delivered");

    if shell {
        step("The cloud stays up until you leave this shell");
        explore(&one, &a);
    }
    step("Done; removing the cloud");
}

/// Boots a guest that takes its address from DHCP, and says how that went.
fn boot(host: &Host, network: &Network, group: &str) -> Vm {
    let vm = Vm::new(host, host.port(network, json!({"security_groups": [group]})));
    let plugged = Instant::now();
    vm.plug();
    eventually("a local VLAN", || host.tag(vm.ovs_port()).is_some_and(|tag| tag != 4095));
    let wired = plugged.elapsed();
    host.cloud().wait_status(vm.id(), "ACTIVE");
    println!(
        "    {}: {} was wired {} ms after its plug, and ACTIVE in Neutron after {} ms",
        host.name(),
        vm.tap(),
        wired.as_millis(),
        plugged.elapsed().as_millis(),
    );
    let lease = vm.lease();
    vm.add_address(&format!("{}/{}", lease["ip"], lease["mask"]));
    println!(
        "    {}: leased {}/{} from {}, with router {} and MTU {}",
        host.name(),
        lease["ip"],
        lease["mask"],
        lease["serverid"],
        lease["router"],
        lease["mtu"],
    );
    vm
}

/// The answer to a subcommand of a daemon that was started with `options`, even one that is not ready.
fn ask(host: &Host, agent: Agent, options: &Ini, subcommand: &str) -> String {
    let (program, flags) = (binary(agent.name()), host.configure(agent, options));
    let output = host.output(&format!("{} {flags} {subcommand}", program.display()));
    assert!(!output.stdout.is_empty(), "`{subcommand}` gave no answer: {output:?}");
    String::from_utf8_lossy(&output.stdout).into_owned()
}

fn show(host: &Host, agent: Agent, options: &Ini, subcommand: &str) {
    println!("    {}# {} {subcommand}", host.name(), agent.name());
    for line in ask(host, agent, options, subcommand).lines() {
        println!("    {line}");
    }
}

fn explore(host: &Host, vm: &Vm) {
    let logs = host.dir().parent().expect("the lab's folder").display();
    let api = format!("http://{}:9696/v2.0", Controller::IP);
    let mut profile = "PATH=$PATH:/usr/sbin:/sbin; PS1='\\h# '; HISTFILE=\n".to_owned();
    for (command, purpose) in [
        ("ovs-vsctl show".to_owned(), "the bridges"),
        ("ovs-ofctl dump-flows br-int".to_owned(), "the flows"),
        (format!("ip netns exec guest-{} bash", vm.tap()), "a shell in the guest"),
        (format!("busybox wget -Y off -qO- {api}/ports"), "Neutron's API"),
        (format!("tail {logs}/*/ovs-agent.log"), "both hosts' logs"),
    ] {
        let hint = quote(&format!("    {command:62} # {purpose}"));
        writeln!(profile, "echo {hint}").expect("writing to a string");
    }
    let mut bash = Command::new("/bin/bash");
    bash.arg("--rcfile").arg(host.write("profile", profile)).arg("-i");
    host.spawn(&mut bash).wait().expect("waiting for the shell");
}
