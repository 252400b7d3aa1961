//! An agent that starts while the broker is away, and works from its saved state.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, SystemTime};

use neutron_lab::{
    Agent, Cloud, Direction, Host, Ini, Proxy, Signal, Switch, Vm, eventually, id, throughout,
};
use serde_json::json;

use crate::scene::{Scene, provoke_upstream_sweep};
use crate::{AGENT, CIDR, STALE_FLOW, firewall, has_stale_flow};

const IN_USE: &str = "working from saved state";

with_each_firewall!(an_agent_that_restarts_in_an_outage_can_do_all_that_it_could: openvswitch, iptables_hybrid);
fn an_agent_that_restarts_in_an_outage_can_do_all_that_it_could(driver: &str) {
    let scene = Scene::new(driver);
    let (cloud, host) = (&scene.cloud, &scene.host);
    let (flows, tags) = (scene.settled_flows(), scene.tags());
    scene.proxy.cut();
    let saved = host.wait_saved();
    assert_eq!(fs::metadata(host.state_file()).unwrap().permissions().mode() & 0o777, 0o600);
    assert!(saved.contains(scene.vm.id()) && !saved.contains("rabbit"));

    let (traffic, watch) = (scene.traffic(), host.watch_flows());
    host.restart(AGENT, Signal::SIGKILL);
    eventually("the tools to answer", || {
        let (_, listing) = host.subcommand(Agent::Ovs, "ports");
        listing.split_whitespace().filter(|&word| word == "up").count() == 4
    });
    let (is_ready, status) = host.subcommand(Agent::Ovs, "status");
    assert!(!is_ready && status.contains(IN_USE) && status.contains(" s old"), "{status}");
    assert_eq!(watch.changes(), [""; 0]);
    drop(watch);
    host.ofctl(&format!("add-flow br-int {STALE_FLOW}"));
    host.vsctl(&format!("set Port {} tag=999", scene.intruder.ovs_port()));
    eventually("drift to be repaired", || !has_stale_flow(host, "br-int") && scene.tags() == tags);
    traffic.assert_undisturbed();

    // The switch restarts while no agent runs.
    let intrusion = scene.intrusion();
    host.stop(AGENT, Signal::SIGTERM);
    host.restart_vswitchd(Signal::SIGKILL);
    host.start_again(AGENT);
    scene.wait_flows(&flows);
    scene.wait_forwarding();

    // Every guest of a network reboots, and one that the file does not know boots.
    let newcomer = host.vm(&scene.network, json!({}));
    let guests = [&scene.vm, &scene.near, &scene.intruder];
    guests.iter().for_each(|guest| guest.unplug());
    eventually("the network to leave the host", || {
        !host.subcommand(Agent::Ovs, "networks").1.contains(&scene.network.id)
    });
    guests.iter().chain([&&newcomer]).for_each(|guest| guest.plug_isolated());
    scene.wait_forwarding();
    eventually("the intruder to be wired", || scene.tags()[1] == scene.tags()[0]);
    assert!(!newcomer.reaches(&scene.vm) && !scene.vm.floods_to(&newcomer));
    assert_eq!(intrusion.finish().received, 0);

    scene.proxy.restore();
    cloud.wait_status(newcomer.id(), "ACTIVE");
    eventually("the newcomer to work", || newcomer.reaches(&scene.vm));
    eventually("the agent to be ready", || host.subcommand(Agent::Ovs, "status").0);
}

/// A host behind a proxy, whose `server` has a group of its own that lets two UDP ports in.
struct Site {
    cloud: Cloud,
    host: Host,
    proxy: Proxy,
    options: Ini,
    client: Vm,
    server: Vm,
    group: String,
    /// The rule for [`REVOKED`].
    rule: String,
}

const KEPT: u16 = 7001;
const REVOKED: u16 = 7002;

impl Site {
    fn new() -> Self {
        let cloud = Cloud::attach();
        let host = cloud.host();
        host.sh(&format!("mount -t tmpfs -o size=1m state {}", host.state_path().display()));
        let proxy = host.start_proxied(&firewall("openvswitch"));
        let options = firewall("openvswitch").through(&proxy);
        let network = cloud.network("local", CIDR);
        let group = id(&cloud.create("security_group", json!({}))).to_owned();
        let [_, rule] = [KEPT, REVOKED].map(|port| allow(&cloud, &group, port));
        let [client, server] =
            [json!({}), json!({"security_groups": [group]})].map(|it| host.vm(&network, it));
        cloud.boot([&client, &server]);
        let site = Self { cloud, host, proxy, options, client, server, group, rule };
        [KEPT, REVOKED].into_iter().for_each(|port| site.wait_open(port));
        site.host.wait_saved();
        site
    }

    fn is_open(&self, port: u16) -> bool {
        self.client.probe(&self.server).port(port).udp()
    }

    #[track_caller]
    fn wait_open(&self, port: u16) {
        eventually(&format!("port {port} to open"), || self.is_open(port));
    }

    fn revoke(&self) {
        self.cloud.delete("security_group_rule", &self.rule);
        eventually("the revocation to reach the switch", || !self.is_open(REVOKED));
    }

    /// Starts our agent with no broker, and returns the one line with which it refuses its file.
    #[track_caller]
    fn start_refusing(&self, options: &Ini) -> String {
        self.proxy.cut();
        self.host.start_agent(Agent::Ovs, &self.options.clone().with(options));
        eventually("the agent to reach the switch", || {
            self.host.subcommand(Agent::Ovs, "status").1.contains("first_sync")
        });
        let log = self.host.log(AGENT);
        let [line] = Vec::from_iter(log.lines().filter(|it| it.contains("saved state")))[..] else {
            panic!("{log}")
        };
        assert!(!line.contains(IN_USE), "{line}");
        line.to_owned()
    }

    #[track_caller]
    fn assert_revocation_stays(&self) {
        let line = self.start_refusing(&Ini::new());
        assert!(line.contains("newer state"), "{line}");
        throughout(Duration::from_secs(1), "the rule to stay revoked", || !self.is_open(REVOKED));
        self.wait_open(KEPT);
    }
}

fn allow(cloud: &Cloud, group: &str, port: u16) -> String {
    let rule = json!({
        "security_group_id": group, "direction": "ingress", "protocol": "udp",
        "port_range_min": port, "port_range_max": port,
    });
    id(&cloud.create("security_group_rule", rule)).to_owned()
}

#[test]
fn the_servers_word_wins_and_drops_nothing_that_both_states_allow() {
    let site = Site::new();
    let (cloud, host) = (&site.cloud, &site.host);
    site.proxy.cut();
    host.restart(AGENT, Signal::SIGTERM);
    host.wait_log(AGENT, IN_USE);

    // The old group's answer alone would shut the port that the new group keeps open.
    let group = id(&cloud.create("security_group", json!({}))).to_owned();
    allow(cloud, &group, KEPT);
    cloud.update("port", site.server.id(), json!({"security_groups": [group]}));
    let rules = cloud.get(&format!("security-group-rules?security_group_id={}", site.group));
    rules.as_array().unwrap().iter().for_each(|it| cloud.delete("security_group_rule", id(it)));
    site.wait_open(REVOKED);
    let stream = site.client.probe(&site.server).port(KEPT).stream();
    stream.wait_flowing();

    site.proxy.forget();
    site.proxy.restore();
    eventually("the revocation to reach the switch", || !site.is_open(REVOKED));
    eventually("the agent to be ready", || host.subcommand(Agent::Ovs, "status").0);
    assert_eq!(stream.finish().lost, 0);
    assert_eq!(site.proxy.requests(Direction::Out, "update_device_list").len(), 0);
    let pulls = site.proxy.requests(Direction::Out, "bulk_pull");
    let ports = pulls.iter().filter(|pull| pull["resource_type"] == "Port");
    let ids = Vec::from_iter(ports.map(|pull| pull["filter_kwargs"]["id"].as_array().unwrap()));
    // Only the port that changed is pulled, and perhaps one as a sample of the server's versions.
    assert!(ids.contains(&&vec![json!(site.server.id())]), "{ids:?}");
    assert!(ids.iter().all(|ids| ids.len() == 1), "{ids:?}");
}

#[test]
fn a_revocation_outlasts_a_kill_before_the_save() {
    let site = Site::new();
    let before = site.host.wait_saved();
    site.revoke();
    site.host.stop(AGENT, Signal::SIGKILL);
    fs::write(site.host.state_file(), before).unwrap();
    site.assert_revocation_stays();
}

#[test]
fn a_revocation_outlasts_a_full_disk() {
    let site = Site::new();
    let filler = site.host.state_path().join("filler");
    assert!(!site.host.succeeds(&format!("cat /dev/zero > {}", filler.display())));
    site.revoke();
    site.host.wait_log(AGENT, "No space left");
    site.host.stop(AGENT, Signal::SIGTERM);
    site.assert_revocation_stays();
}

#[test]
fn a_revocation_outlasts_a_spell_under_upstreams_agent() {
    a_revocation_outlasts_a_spell_under(Agent::UpstreamOvs);
}

#[test]
fn a_revocation_outlasts_a_spell_under_the_first_release() {
    a_revocation_outlasts_a_spell_under(Agent::ReleasedOvs);
}

fn a_revocation_outlasts_a_spell_under(other: Agent) {
    let site = Site::new();
    site.host.stop(AGENT, Signal::SIGTERM);
    site.cloud.delete("security_group_rule", &site.rule);
    site.host.start_agent(other, &site.options);
    if other == Agent::UpstreamOvs {
        provoke_upstream_sweep(&site.host);
    }
    eventually("the other agent to revoke the rule", || {
        site.is_open(KEPT) && !site.is_open(REVOKED)
    });
    site.host.stop(AGENT, Signal::SIGKILL);
    site.assert_revocation_stays();
}

#[test]
fn a_file_that_is_damaged_or_of_another_configuration_is_set_aside() {
    let site = Site::new();
    let host = &site.host;
    host.stop(AGENT, Signal::SIGTERM);
    let (saved, flows) = (host.wait_saved(), host.all_flows());
    let other_host = Ini::new().set("DEFAULT", "host", "another");
    for (text, options, cause) in [
        (saved.replace("7002", "7003"), Ini::new(), "checksum"),
        (saved.replacen(" 1 ", " 2 ", 1), Ini::new(), "version 2"),
        (saved.clone(), firewall("noop"), "firewall_driver"),
        (saved.clone(), other_host, "value of host"),
    ] {
        fs::write(host.state_file(), text).unwrap();
        let line = site.start_refusing(&options);
        assert!(line.contains("set aside") && line.contains(cause), "{line}");
        assert!(!host.state_file().exists() && host.all_flows() == flows);
        host.stop(AGENT, Signal::SIGTERM);
    }
    fs::write(host.state_file(), saved).unwrap();
    host.start_agent(Agent::Ovs, &site.options);
    host.wait_log(AGENT, IN_USE);
}

#[test]
fn after_a_reboot_ports_are_wired_only_from_a_file_that_is_young_enough() {
    let site = Site::new();
    let (host, guests) = (&site.host, [&site.client, &site.server]);
    site.revoke();
    host.stop(AGENT, Signal::SIGTERM);
    guests.iter().for_each(|guest| guest.unplug());
    host.stop(Switch::VSWITCHD, Signal::SIGKILL);
    host.restart_ovsdb(Signal::SIGKILL);
    host.start_again(Switch::VSWITCHD);
    host.wait_configured();
    host.change_boot_id();
    let file = fs::File::open(host.state_file()).unwrap();
    file.set_modified(SystemTime::now() - Duration::from_secs(1000)).unwrap();
    guests.iter().for_each(|guest| guest.plug_isolated());

    let limit = |seconds| Ini::new().set("agent", "offline_start_max_age", seconds);
    for options in [Ini::new(), limit(900)] {
        let line = site.start_refusing(&options);
        assert!(line.contains("offline_start_max_age"), "{line}");
        assert!(!site.is_open(KEPT));
        host.stop(AGENT, Signal::SIGTERM);
    }
    host.start_agent(Agent::Ovs, &site.options.clone().with(&limit(9000)));
    site.wait_open(KEPT);
    assert!(!site.is_open(REVOKED));
    // Saving it for this boot makes it no younger.
    host.wait_saved();
    let age = fs::metadata(host.state_file()).unwrap().modified().unwrap().elapsed().unwrap();
    assert!(age >= Duration::from_secs(1000));
}
