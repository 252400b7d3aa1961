//! Signals, and switches that will not do.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use neutron_lab::{Agent, Cloud, Direction, Ini, Signal, binary, eventually, settled, within};
use serde_json::json;

use crate::{AGENT, CIDR, firewall, misreport_switch};

#[test]
fn sigterm_ends_the_agent_and_removes_nothing_even_if_the_broker_hangs() {
    let cloud = Cloud::attach();
    let host = cloud.host();
    let proxy =
        host.start_proxied(&firewall("iptables_hybrid").set("agent", "quitting_rpc_timeout", 2));
    let network = cloud.network("vlan", CIDR);
    let [a, b] = [(); 2].map(|()| host.vm(&network, json!({})));
    cloud.boot([&a]);
    proxy.stall();
    b.plug();
    eventually("the port to be seen", || host.tag(b.ovs_port()).is_some());
    let state = || (host.vsctl("show"), host.all_flows(), host.sh("iptables -S"));
    let before = settled(Duration::from_secs(1), state);

    host.signal(AGENT, Signal::SIGTERM);
    within(Duration::from_secs(2), "the agent to exit", || !host.is_running(AGENT));
    assert!(host.wait_exit(AGENT).success());
    // The transport says this when it gives up by itself, which is later than the option allows.
    assert!(!host.log(AGENT).contains("leaving our queues"), "{}", host.log(AGENT));
    let after = state();
    let connected =
        |show: &str| show.lines().filter(|it| !it.contains("is_connected")).collect::<String>();
    assert_eq!((connected(&after.0), after.1, after.2), (connected(&before.0), before.1, before.2));
    assert_eq!(cloud.status(a.id()), "ACTIVE");
}

/// Launchpad bug 1586731.
#[test]
fn clean_restarts_leave_no_queue_behind() {
    let cloud = Cloud::attach();
    let host = cloud.host();
    let proxy = host.start_proxied(&Ini::new());
    // Of all the broker's queues, those that this agent has ever named for itself.
    let own_queues = || -> BTreeSet<String> {
        let (all, said) =
            (cloud.controller().rabbitmqctl("list_queues name"), proxy.transcript(Direction::Out));
        let private = |name: &&str| name.contains("_fanout_") || name.starts_with("reply_");
        all.lines().filter(private).filter(|name| said.contains(name)).map(str::to_owned).collect()
    };
    let syncs = || proxy.requests(Direction::Out, "tunnel_sync").len();
    eventually("the first start", || syncs() >= 3);
    let first = own_queues();
    assert!(first.len() > 1, "{first:?}");
    for _ in 0..4 {
        assert!(host.stop(AGENT, Signal::SIGTERM).success());
        let before = syncs();
        host.start_again(AGENT);
        eventually("another start", || syncs() >= before + 3);
    }
    assert_eq!(own_queues().len(), first.len());
}

#[test]
fn sighup_reloads_logging() {
    let cloud = Cloud::attach();
    let host = cloud.host();
    let file = host.dir().join("rotated.log");
    let flags = host.configure(Agent::Ovs, &Ini::new());
    let program = binary(AGENT);
    host.start(AGENT, &format!("{} {flags} --log-file {}", program.display(), file.display()));
    host.wait_registered(Agent::Ovs);
    let network = cloud.network("local", CIDR);
    let log = || fs::read_to_string(&file).unwrap_or_default();
    // Waiting for the details of a port is worth a line, but only at the debug level.
    let plug_stranger = || {
        let vm = host.stranger();
        vm.plug();
        eventually("the port to be logged", || log().contains(vm.id()));
    };
    let a = host.boot_vm(&network, json!({}));
    plug_stranger();
    assert!(log().contains("INFO") && !log().contains("DEBUG"));

    fs::rename(&file, file.with_extension("log.1")).unwrap();
    host.configure(Agent::Ovs, &Ini::new().set("DEFAULT", "debug", true));
    host.signal(AGENT, Signal::SIGHUP);
    let b = host.boot_vm(&network, json!({}));
    plug_stranger();
    eventually("debug lines in a new file", || log().contains("DEBUG"));
    assert!(a.reaches(&b));
}

#[test]
fn a_switch_that_is_too_old_or_lacks_a_tunnel_type_is_refused_by_name() {
    let host = Cloud::attach().host();
    let refused = |options: &Ini, name: &str| {
        host.start_agent(Agent::Ovs, options);
        assert!(!host.wait_exit(AGENT).success());
        let log = host.log(AGENT);
        assert!(log.lines().last().is_some_and(|line| line.contains(name)), "{log}");
    };
    let (_proxy, options) = misreport_switch(&host, r#""geneve""#, r#""venice""#);
    refused(&options, "geneve");
    host.vsctl("set Open_vSwitch . ovs_version=2.17.9");
    refused(&Ini::new(), "2.17.9");
    assert_eq!(host.agent_row(Agent::Ovs, "id"), None);
}
