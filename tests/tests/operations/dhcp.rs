//! What the DHCP agent says of ports, of its own state, and of a dnsmasq that does not answer.

use std::fs;

use neutron_lab::{Agent, Cloud, Host, Ini, Network, Signal, eventually, id};
use serde_json::{Value, json};

use crate::{Tool, dhcp_network, mentions, row};

fn dnsmasq_pid(host: &Host, network: &Network) -> Option<u32> {
    let file = host.state_path().join("dhcp").join(&network.id).join("pid");
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

#[test]
fn ports_says_who_is_served_with_what_and_when_each_last_took_a_lease() {
    let cloud = Cloud::attach();
    let [host] = cloud.ovs_hosts(&Ini::new());
    let tool = Tool::ready(&host, Agent::Dhcp, &Ini::new());
    let network = dhcp_network(&cloud, "10.0.0.0/24");
    cloud.subnet(&network.id, "10.0.1.0/24", json!({"enable_dhcp": false}));
    host.serve_dhcp(&network);
    let options = [("67", "boot.ipxe"), ("3", "10.0.0.9"), ("tftp-server", "a #b")]
        .map(|(name, value)| json!({"opt_name": name, "opt_value": value}));
    let at = |ip| json!([{"ip_address": ip}]);
    let vm =
        host.boot_vm(&network, json!({"fixed_ips": at("10.0.0.50"), "extra_dhcp_opts": options}));
    let unserved = host.port(&network, json!({"fixed_ips": at("10.0.1.50")}));

    let one = |name: &str| tool.run(&format!("ports {name}")).1["ports"][0].take();
    eventually("the guest to be served", || one(vm.id())["served"] == true);
    let port = one(vm.id());
    assert_eq!(port["last_lease"], Value::Null);
    for name in [&vm.id()[..8], vm.mac(), "10.0.0.50", &format!("tap{}", &vm.id()[..11])] {
        assert_eq!(one(name), port, "{name}");
    }
    assert!(mentions(&port["left_out"], "tftp-server"), "{port:#}");

    let now = || host.sh("date -u +%FT%TZ");
    let (before, lease, after) = (now(), vm.lease(), now());
    for (name, field) in [
        ("67", "bootfile"),
        ("3", "router"),
        ("mtu", "mtu"),
        ("netmask", "subnet"),
        ("dns-server", "dns"),
        ("domain-name", "domain"),
    ] {
        let option = port["options"].as_array().unwrap().iter().find(|it| it["name"] == name);
        assert_eq!(option.unwrap()["value"], lease[field], "{name}");
    }
    assert!(!mentions(&port["options"], "router"), "the port's own replaces the subnet's");
    let leased_at =
        eventually("the lease", || one(vm.id())["last_lease"].as_str().map(String::from));
    assert!((before..=after).contains(&leased_at), "{leased_at}");
    assert!(tool.text("ports 10.0.0.50").contains("boot.ipxe"));

    // A new dnsmasq starts with a new lease file.
    host.sh(&format!("kill -KILL {}", dnsmasq_pid(&host, &network).unwrap()));
    host.wait_log(Agent::Dhcp.name(), "is back as");
    assert_eq!(one(vm.id())["last_lease"], leased_at);

    eventually("the other port", || one(id(&unserved))["reason"] == "its subnet has DHCP off");
    let all = tool.json(&format!("ports --network {}", &network.id[..8]))["ports"].take();
    assert_eq!((all.as_array().unwrap().len(), &row(&all, vm.id())["served"]), (3, &json!(true)));
    assert!(tool.text("ports").contains("a network:dhcp port gets no lease"));
    let (code, answer) = tool.run("ports 02:00:00:00:00:99");
    assert!(code == 1 && mentions(&answer["error"], "no network that is scheduled here"));

    let own = all.as_array().unwrap().iter().find(|it| it["device_owner"] == "network:dhcp");
    cloud.update("port", id(own.unwrap()), json!({"admin_state_up": false}));
    eventually("the dead DHCP port", || mentions(&one(vm.id())["reason"], "has not been wired"));
    assert_eq!(vm.try_lease(), None);
}

#[test]
fn a_disabled_agent_is_not_ready() {
    let cloud = Cloud::attach();
    let host = cloud.host();
    host.add_bridge("br-int");
    let tool = Tool::ready(&host, Agent::Dhcp, &Ini::new());
    let agent = host.wait_registered(Agent::Dhcp);
    let says_so = || {
        let (code, status) = tool.run("status");
        code == 1 && status["checks"]["admin_state"]["ok"] == false
    };
    assert_eq!(tool.run("status").0, 0);

    cloud.update("agent", &agent, json!({"admin_state_up": false}));
    eventually("the event to show", says_so);
    host.restart(Agent::Dhcp.name(), Signal::SIGTERM);
    eventually("a new agent to find out", says_so);
    assert!(mentions(&tool.run("status").1, "admin_state_up is false"));
    assert_eq!(tool.get("/readyz").0, 503);
    cloud.update("agent", &agent, json!({"admin_state_up": true}));
    eventually("it to be ready", || tool.run("status").0 == 0);
}

#[test]
fn a_dnsmasq_that_runs_but_does_not_answer_is_named_and_replaced() {
    let cloud = Cloud::attach();
    let [host] = cloud.ovs_hosts(&Ini::new());
    // Until the test has seen enough, the kill script refuses.
    let hold = host.write("hold", "");
    let script = format!("#!/bin/sh\n[ $1 = 9 -a -e {} ] && exit 1\nkill -$1 $2\n", hold.display());
    let script = host.write("scripts/dnsmasq-kill", script);
    host.sh(&format!("chmod +x {}", script.display()));
    let options =
        Ini::new().set("agent", "kill_scripts_path", host.dir().join("scripts").display());
    let tool = Tool::ready(&host, Agent::Dhcp, &options);
    let networks = ["10.0.0.0/24", "10.1.0.0/24", "10.2.0.0/24"].map(|it| dhcp_network(&cloud, it));
    networks.iter().for_each(|network| host.serve_dhcp(network));
    let [stopped, blocked, idle] = &networks;
    let vms = [stopped, blocked].map(|network| host.boot_vm(network, json!({})));
    vms.iter().for_each(|vm| drop(vm.lease()));
    let pid = |network| eventually("a pid file", || dnsmasq_pid(&host, network));
    let (stopped_pid, blocked_pid, idle_pid) = (pid(stopped), pid(blocked), pid(idle));

    host.sh(&format!("kill -STOP {stopped_pid}"));
    let failing = || tool.run("status").1["failing"].take();
    let silent = |pid| format!("dnsmasq {pid} runs but does not answer");
    let (code, status) = tool.run("status");
    assert_eq!((code, &status["checks"]["daemons"]["detail"]), (1, &json!(silent(stopped_pid))));
    assert_eq!(row(&tool.json("networks")["networks"], &stopped.id)["state"], "failing");
    assert!(mentions(&tool.json(&format!("ports {}", vms[0].id())), "does not answer"));

    // Reading a pipe that nobody writes to leaves dnsmasq asleep, as a dead file system would.
    let file = host.state_path().join("dhcp").join(&blocked.id).join("opts");
    let file = file.display();
    host.signal(Agent::Dhcp.name(), Signal::SIGSTOP);
    host.sh(&format!("mv {file} {file}.real; mkfifo -m 644 {file}; kill -HUP {blocked_pid}"));
    eventually("it to fall silent", || vms[1].try_lease().is_none());
    host.sh(&format!("mv {file}.real {file}"));
    host.signal(Agent::Dhcp.name(), Signal::SIGCONT);
    eventually("it to be named", || mentions(&failing(), &silent(blocked_pid)));

    fs::remove_file(hold).unwrap();
    vms.iter().for_each(|vm| drop(vm.lease()));
    assert!(pid(stopped) != stopped_pid && pid(blocked) != blocked_pid && pid(idle) == idle_pid);
    eventually("both to clear", || failing() == json!([]));
    eventually("it to be ready", || tool.run("status").0 == 0);
}
