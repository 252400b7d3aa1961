//! Starting with a bad configuration, or without something that the daemons need.

use std::time::Duration;

use neutron_lab::{
    Agent, Cloud, Direction, Host, Ini, Proxy, Signal, Switch, binary, eventually, throughout,
};
use serde_json::json;

use crate::{AGENT, CIDR};

#[test]
fn what_is_not_built_is_refused_by_name() {
    let host = Cloud::attach().host();
    for (section, option, value, name) in [
        ("securitygroup", "firewall_driver", "vendor.firewall.Driver", "vendor.firewall.Driver"),
        ("agent", "extensions", "sfc", "sfc"),
        ("agent", "tunnel_types", "vxlan,stt", "stt"),
    ] {
        host.start_agent(Agent::Ovs, &Ini::new().set(section, option, value));
        assert_eq!(host.wait_exit(AGENT).code(), Some(1), "{option}");
        assert!(host.log(AGENT).contains(name), "{option}: {}", host.log(AGENT));
    }
    assert_eq!(host.agent_row(Agent::Ovs, "id"), None);
    assert!(!host.vsctl("list-br").contains("br-int"));
}

#[test]
fn a_bad_value_gives_one_line_with_its_file_line_and_option() {
    let host = Cloud::attach().host();
    let bad = host.write("conf.d/bad.conf", "[agent]\n# too often\nreport_interval = soon\n");
    for agent in [Agent::Ovs, Agent::Dhcp] {
        let (program, flags) = (binary(agent.name()), host.configure(agent, &Ini::new()));
        let dir = bad.parent().unwrap().display();
        host.start(agent.name(), &format!("{} {flags} --config-dir {dir}", program.display()));
        assert!(!host.wait_exit(agent.name()).success());
        let log = host.log(agent.name());
        assert_eq!(log.lines().count(), 1, "{log}");
        let place = format!("{}:3", bad.display());
        assert!(log.contains(&place) && log.contains("report_interval"), "{log}");
    }
}

/// Waits for a warning or an error that names `culprit`.
#[track_caller]
fn wait_complaint(host: &Host, agent: Agent, culprit: &str) {
    eventually(&format!("{} to complain of {culprit}", agent.name()), || {
        let log = host.log(agent.name());
        log.lines().any(|it| it.contains(culprit) && (it.contains("WARN") || it.contains("ERROR")))
    });
}

/// Restarts both daemons under VLAN traffic during an outage, which `begin` causes and `endure`
/// sees the daemons retry through. Nothing changes until it ends, and then they get to work.
fn outage_is_sat_out(begin: impl Fn(&Proxy), endure: impl Fn(&Host, &Proxy)) {
    let cloud = Cloud::attach();
    let options =
        Ini::new().set("DEFAULT", "rpc_response_timeout", 3).set("agent", "report_interval", 3);
    let [other] = cloud.ovs_hosts(&Ini::new());
    let host = cloud.host();
    let proxy = host.start_proxied(&options);
    let network = cloud.network_with("vlan", CIDR, json!({}), json!({"enable_dhcp": true}));
    let [a, b] = [&host, &other].map(|host| host.vm(&network, json!({})));
    cloud.boot([&a, &b]);
    let stream = a.probe(&b).stream();
    stream.wait_flowing();

    host.stop(AGENT, Signal::SIGKILL);
    let watch = host.watch_flows();
    begin(&proxy);
    proxy.forget();
    host.start_again(AGENT);
    host.start_agent(Agent::Dhcp, &options.through(&proxy));
    endure(&host, &proxy);
    assert_eq!(watch.changes(), [""; 0]);
    assert!(host.is_running(AGENT) && host.is_running("dhcp-agent"));

    proxy.restore();
    host.serve_dhcp(&network);
    let newcomer = host.boot_vm(&network, json!({}));
    assert_eq!(newcomer.lease()["ip"], newcomer.ip().to_string());
    assert_eq!(stream.finish().lost, 0);
}

/// Launchpad bug 1869808.
#[test]
fn a_missing_broker_is_named_and_awaited() {
    outage_is_sat_out(Proxy::cut, |host, proxy| {
        for agent in [Agent::Ovs, Agent::Dhcp] {
            wait_complaint(host, agent, &proxy.address().to_string());
            assert!(!host.log(agent.name()).contains("guest:guest"), "the password is in the log");
        }
        let tries = proxy.connections();
        eventually("more tries", || proxy.connections() >= tries + 2);
    });
}

#[test]
fn a_missing_server_is_named_and_awaited() {
    let misroute = |proxy: &Proxy| {
        proxy.tamper(Direction::Out, "q-plugin", "q-nobody");
        proxy.tamper(Direction::Out, "q-reports-plugin", "q-reports-nobody");
    };
    outage_is_sat_out(misroute, |host, _| {
        for agent in [Agent::Ovs, Agent::Dhcp] {
            wait_complaint(host, agent, "no server listens");
        }
    });
}

/// Launchpad bug 2025341.
#[test]
fn a_server_that_answers_with_errors_is_asked_again() {
    let misspell = |proxy: &Proxy| {
        proxy.tamper(Direction::Out, "bulk_pull", "bulk_pool");
        proxy.tamper(Direction::Out, "tunnel_sync", "tunnel_sink");
    };
    outage_is_sat_out(misspell, |host, proxy| {
        wait_complaint(host, Agent::Ovs, "NoSuchMethod");
        let pulls = || proxy.requests(Direction::Out, "bulk_pull").len();
        let before = pulls();
        eventually("more tries", || pulls() >= before + 2);
    });
}

#[test]
fn a_missing_switch_is_named_and_awaited() {
    let cloud = Cloud::attach();
    let host = cloud.host();
    for daemon in [Switch::VSWITCHD, Switch::OVSDB] {
        host.stop(daemon, Signal::SIGKILL);
    }
    host.start_agent(Agent::Ovs, &Ini::new());
    wait_complaint(&host, Agent::Ovs, &Switch::DB_ADDRESS.to_string());

    host.start_again(Switch::OVSDB);
    host.wait_database();
    throughout(Duration::from_secs(2), "a host with no switch to stay unregistered", || {
        host.is_running(AGENT) && host.agent_row(Agent::Ovs, "id").is_none()
    });

    host.start_again(Switch::VSWITCHD);
    host.wait_registered(Agent::Ovs);
    let vm = host.boot_vm(&cloud.network("flat", CIDR), json!({}));
    assert!(vm.floods_to(&cloud.outsider(1)));
}

#[test]
fn the_log_goes_to_the_file_that_the_flag_names() {
    let host = Cloud::attach().host();
    for agent in [Agent::Ovs, Agent::Dhcp] {
        let (program, flags) = (binary(agent.name()), host.configure(agent, &Ini::new()));
        let file = host.dir().join(format!("{}.file.log", agent.name()));
        let command = format!("{} {flags} --log-file {}", program.display(), file.display());
        host.start(agent.name(), &command);
        host.wait_registered(agent);
        assert!(std::fs::read_to_string(file).unwrap().contains("INFO"));
        assert_eq!(host.log(agent.name()), "");
    }
}
