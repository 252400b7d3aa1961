//! Working from saved state, with the broker cut off.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::Duration;

use neutron_lab::{Direction, Proxy, Signal, Vm, binary, throughout};

use super::*;

/// A host whose DHCP agent, but not its OVS agent, can be cut off, and one network with a guest.
struct Site {
    vm: Vm,
    network: Network,
    options: Ini,
    proxy: Proxy,
    host: Host,
}

impl Site {
    fn new(cloud: &Cloud, more: &Ini) -> Self {
        let [host] = cloud.ovs_hosts(&Ini::new());
        let proxy = host.broker_proxy();
        let options = options().through(&proxy).with(more);
        start(&host, &options);
        let network = served_network(&host, "10.0.0.0/24");
        let vm = host.boot_vm(&network, json!({}));
        vm.lease();
        Self { vm, network, options, proxy, host }
    }

    fn state_file(&self) -> PathBuf {
        self.host.state_path().join("dhcp-agent.state")
    }

    fn saved(&self) -> String {
        fs::read_to_string(self.state_file()).unwrap_or_default()
    }

    fn running(&self) -> [Vec<String>; 2] {
        ["dnsmasq", "haproxy"].map(|program| processes(&self.host, program, &self.network.id))
    }

    /// As the end of the agent's container would.
    fn kill_children(&self) {
        for process in self.running().concat() {
            self.host.output(&format!("kill -KILL {}", process.split(' ').next().unwrap()));
        }
        eventually("the children to die", || self.running().iter().all(Vec::is_empty));
    }

    /// Starts the agent with no broker, and waits for its verdict on the file.
    #[track_caller]
    fn start_offline(&self, more: &Ini, verdict: &str) {
        self.proxy.cut();
        self.host.start_agent(Agent::Dhcp, &self.options.clone().with(more));
        self.host.wait_log(AGENT, "networks in the state directory");
        let log = self.host.log(AGENT);
        let lines = Vec::from_iter(log.lines().filter(|line| line.contains("saved state")));
        assert!(matches!(lines[..], [line] if line.contains(verdict)), "{lines:#?}");
    }

    /// Checks that a start from this file brings nothing back.
    #[track_caller]
    fn assert_unused(&self, more: &Ini, verdict: &str) {
        self.start_offline(more, verdict);
        let network = eventually("an answer", || self.ask("networks")["networks"].get(0).cloned());
        assert_eq!((&network["state"], &network["dnsmasq"]), (&json!("waiting"), &json!([])));
        assert_eq!(self.ask("status")["checks"]["saved_state"], Value::Null);
        self.host.stop(AGENT, Signal::SIGTERM);
    }

    fn ask(&self, question: &str) -> Value {
        let flags = self.host.configure(Agent::Dhcp, &self.options);
        let output =
            self.host.output(&format!("{} {flags} {question} --json", binary(AGENT).display()));
        serde_json::from_slice(&output.stdout).unwrap()
    }

    fn start_online(&self) {
        self.proxy.restore();
        start(&self.host, &self.options);
    }
}

#[test]
fn an_agent_that_restarts_in_an_outage_repairs_all_that_it_knew_and_no_more() {
    let cloud = Cloud::attach();
    let site = Site::new(&cloud, &Ini::new().set("DEFAULT", "force_metadata", true));
    let Site { host, network, vm, proxy, .. } = &site;
    let doomed = host.boot_vm(network, json!({}));
    eventually("the save", || site.saved().contains(doomed.mac()));
    assert_eq!(fs::metadata(site.state_file()).unwrap().permissions().mode() & 0o777, 0o600);
    assert!(!site.saved().contains("rabbit://"));
    host.stop(AGENT, Signal::SIGTERM);

    let unknown = Vm::new(host, host.port(network, json!({})));
    unknown.plug();
    let namespace = host.in_netns(&format!("qdhcp-{}", network.id));
    namespace.sh("ip link add probe type veth peer name probe-peer");
    site.kill_children();
    site.start_offline(&Ini::new(), "serving 1 networks");
    assert_eq!(vm.lease()["ip"], vm.ip().to_string());
    host.wait_log(AGENT, "serving the network");
    eventually("the proxy", || site.running()[1].len() == 1);
    assert_eq!(unknown.try_lease(), None);
    assert!(is_blocked(&cloud, unknown.port()));
    assert!(namespace.sh("ip link").contains("probe-peer"), "it was deleted on the file's word");

    let status = site.ask("status");
    let detail = status["checks"]["saved_state"]["detail"].as_str().unwrap();
    assert!(status["ready"] == false && detail.ends_with(" s old"), "{status:#}");
    assert_eq!(site.ask("networks")["networks"][0]["state"], "saved");
    assert_eq!(site.ask(&format!("ports {}", vm.mac()))["ports"][0]["served"], true);

    // Neither a respawn nor a repair costs the next agent its saved state.
    host.vsctl(&format!("del-port {}", file(host, &network.id, "interface")));
    vm.lease();
    let passes = || host.log(AGENT).matches("serving the network").count();
    eventually("the end of the repair", || passes() >= 2);
    for program in ["dnsmasq", "haproxy"] {
        let only = || <[_; 1]>::try_from(processes(host, program, &network.id)).ok();
        let [process] = eventually("one process", only);
        let pid = process.split(' ').next().unwrap();
        host.sh(&format!("kill -KILL {pid}"));
        host.wait_log(AGENT, &format!("{program} {pid} died, and is back"));
    }
    host.stop(AGENT, Signal::SIGKILL);
    site.kill_children();
    site.start_offline(&Ini::new(), "serving 1 networks");
    doomed.lease();
    host.wait_log(AGENT, "serving the network");
    let before = eventually("both daemons", || {
        Some(site.running()).filter(|it| it.iter().all(|processes| processes.len() == 1))
    });

    cloud.delete("port", doomed.id());
    proxy.restore();
    unknown.lease();
    wait_ready(host, &network.id, unknown.port());
    assert!(!file(host, &network.id, "host").contains(doomed.mac()));
    eventually("readiness", || site.ask("status")["ready"] == true);
    assert_eq!(site.running(), before);
}

#[test]
fn after_a_reboot_only_a_file_that_is_young_enough_is_used() {
    let cloud = Cloud::attach();
    let site = Site::new(&cloud, &Ini::new());
    let Site { host, network, vm, proxy, .. } = &site;
    // The guest has become ACTIVE with no event, so only a sync shows its revision.
    host.stop(AGENT, Signal::SIGTERM);
    site.start_online();
    eventually("the report to be saved", || site.saved().contains("reported"));
    host.stop(AGENT, Signal::SIGTERM);

    site.kill_children();
    let boot_id = host.write("boot_id", "another boot\n");
    host.sh(&format!(
        "ip netns del qdhcp-{}; mount --bind {} /proc/sys/kernel/random/boot_id
         touch -d '10 minutes ago' {}",
        network.id,
        boot_id.display(),
        site.state_file().display(),
    ));
    let max_age = |seconds| Ini::new().set("agent", "offline_start_max_age", seconds);
    site.assert_unused(&Ini::new(), "before the last reboot");
    site.assert_unused(&max_age(300), "before the last reboot");
    assert_eq!(vm.try_lease(), None);
    site.start_offline(&max_age(3600), "serving 1 networks");
    vm.lease();

    // The file also spares the server a report of the port that has not changed.
    let process = wait_dnsmasq(host, &network.id);
    let changed = host.port(network, json!({}));
    proxy.forget();
    proxy.restore();
    wait_ready(host, &network.id, &changed);
    let is_reported = |port| {
        json!(proxy.requests(Direction::Out, "dhcp_ready_on_ports")).to_string().contains(port)
    };
    assert!(is_reported(id(&changed)));
    throughout(Duration::from_secs(3), "no other report", || !is_reported(vm.id()));
    assert_eq!(dnsmasq(host, &network.id), Some(process));
}

#[test]
fn a_file_that_is_behind_the_host_or_not_its_own_is_set_aside() {
    let cloud = Cloud::attach();
    let site = Site::new(&cloud, &Ini::new());
    let Site { host, network, vm, .. } = &site;
    let revoked = host.port(network, json!({}));
    eventually("the save", || site.saved().contains(mac(&revoked)));

    // No save succeeds, as on a full disk or before a SIGKILL, so the file stays an old copy.
    let obstacle = site.state_file().with_extension("state.new");
    eventually("the obstacle", || fs::create_dir(&obstacle).is_ok());
    cloud.delete("port", id(&revoked));
    let is_revoked = || !file(host, &network.id, "host").contains(mac(&revoked));
    eventually("the revocation", is_revoked);
    host.wait_log(AGENT, "cannot save");
    host.stop(AGENT, Signal::SIGKILL);
    fs::remove_dir(&obstacle).unwrap();
    site.kill_children();
    site.assert_unused(&Ini::new(), "newer state");
    assert!(is_revoked() && !site.state_file().exists());

    site.start_online();
    host.stop(AGENT, Signal::SIGTERM);
    site.kill_children();
    let good = site.saved();
    let other = |option, value| Ini::new().set("DEFAULT", option, value);
    for (content, more, verdict) in [
        (good.replace("10.0.0.", "10.0.1."), Ini::new(), "damaged"),
        (good.replacen(" 1 ", " 2 ", 1), Ini::new(), "format version 2"),
        (good.clone(), other("host", "another"), "another value of host"),
        (good.clone(), other("ovs_use_veth", "true"), "another value of ovs_use_veth"),
    ] {
        fs::write(site.state_file(), content).unwrap();
        site.assert_unused(&more, verdict);
    }
    fs::File::create(site.state_file()).unwrap().set_len(1 << 30).unwrap();
    site.assert_unused(&Ini::new(), "larger than");

    fs::write(site.state_file(), good).unwrap();
    site.start_offline(&Ini::new(), "serving 1 networks");
    vm.lease();
}

#[test]
#[ignore = "upstream's agent is slow to start"]
fn a_revocation_under_upstreams_agent_stays() {
    let cloud = Cloud::attach();
    let site = Site::new(&cloud, &Ini::new());
    let Site { host, network, vm, .. } = &site;
    host.stop(AGENT, Signal::SIGTERM);
    assert!(site.saved().contains(vm.mac()));

    cloud.delete("port", vm.id());
    host.start_agent(Agent::UpstreamDhcp, &options());
    wait_ready(host, &network.id, &host.port(network, json!({})));
    host.signal_group(AGENT, Signal::SIGKILL);
    host.wait_exit(AGENT);
    site.kill_children();
    site.assert_unused(&Ini::new(), "newer state");
    assert!(!file(host, &network.id, "host").contains(vm.mac()));
}

/// That agent keeps a dnsmasq that is right, and a new MTU changes none of its tables.
#[test]
fn a_change_under_the_last_release_stays() {
    let cloud = Cloud::attach();
    let host = unwired_host(&cloud, &options());
    let networks =
        ["10.0.0.0/24", "10.1.0.0/24", "10.2.0.0/24"].map(|it| served_network(&host, it));
    let [revoked, resized, untouched] = &networks;
    let port = host.port(revoked, json!({}));
    wait_ready(&host, &revoked.id, &port);
    host.stop(AGENT, Signal::SIGTERM);

    cloud.delete("port", id(&port));
    cloud.update("network", &resized.id, json!({"mtu": 1300}));
    host.start_agent(Agent::ReleasedDhcp, &options());
    host.wait_log(AGENT, "in sync:");
    host.stop(AGENT, Signal::SIGTERM);

    let proxy = host.broker_proxy();
    proxy.cut();
    host.start_agent(Agent::Dhcp, &options().through(&proxy));
    host.wait_log(AGENT, "2 networks wait for the server");
    assert!(host.wait_log(AGENT, "serving the network").contains(&untouched.id));
    assert!(!file(&host, &revoked.id, "host").contains(mac(&port)));
    assert!(wait_dnsmasq(&host, &resized.id).contains("mtu,1300"));
}
