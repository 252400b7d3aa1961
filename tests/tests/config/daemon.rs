//! A daemon on a node of its own, where neither a broker nor a switch listens.

use std::fs;

use neutron_lab::{Node, NotifySocket, Signal, binary, eventually};

const AGENT: &str = "dhcp-agent";

/// Writes the configuration, and returns the command line.
fn command(node: &Node, options: &str) -> String {
    let dir = node.dir().display();
    let url = "rabbit://neutron:hunter2@127.0.0.1:5672/";
    let text = format!("[DEFAULT]\nstate_path = {dir}\ntransport_url = {url}\n{options}");
    format!("{} --config-file {}", binary(AGENT).display(), node.write("a.conf", text).display())
}

#[test]
fn sighup_reloads_logging_and_a_bad_file_changes_nothing() {
    let node = Node::new("reload");
    let log = |name: &str| fs::read_to_string(node.dir().join(name)).unwrap_or_default();
    let to = |name: &str| format!("log_dir = $state_path\nlog_file = {name}\nverbose = true\n");
    node.start(AGENT, &command(&node, &to("first")));
    eventually("a failed connection", || log("first").contains("127.0.0.1:5672"));

    command(&node, "debug = perhaps");
    node.signal(AGENT, Signal::SIGHUP);
    eventually("the complaint", || log("first").contains("a.conf:4: [DEFAULT] debug"));

    command(&node, &format!("{}debug = true\nuse_json = true", to("second")));
    node.signal(AGENT, Signal::SIGHUP);
    eventually("a debug record", || log("second").contains(r#""levelname":"DEBUG""#));

    assert!(node.stop(AGENT, Signal::SIGINT).success());
    let all = log("first") + &log("second") + &node.log(AGENT);
    assert!(!log("first").contains("DEBUG") && !all.contains("hunter2"), "{all}");
    assert_eq!(all.matches("verbose is ignored").count(), 1);
}

#[test]
fn use_stderr_moves_the_log_from_standard_output() {
    let node = Node::new("stderr");
    let errors = node.dir().join("errors");
    node.start(AGENT, &format!("{} 2>{}", command(&node, "use_stderr = true"), errors.display()));
    eventually("a line", || fs::read_to_string(&errors).is_ok_and(|it| it.contains("is starting")));
    assert_eq!(node.log(AGENT), "");
}

#[test]
fn systemd_hears_of_readiness_life_and_stopping() {
    let node = Node::new("notify");
    let path = node.dir().join("notify");
    let systemd = NotifySocket::bind(&path);
    let hear = |expected| systemd.hear(expected);

    let variables = format!("NOTIFY_SOCKET={} WATCHDOG_USEC=300000", path.display());
    node.start(AGENT, &format!("env {variables} WATCHDOG_PID=$BASHPID {}", command(&node, "")));
    ["READY=1", "WATCHDOG=1", "WATCHDOG=1"].into_iter().for_each(hear);
    node.signal(AGENT, Signal::SIGTERM);
    hear("STOPPING=1");
    assert!(node.wait_exit(AGENT).success());
}

#[test]
fn a_missing_capability_stops_start_up_by_name() {
    let node = Node::new("capabilities");
    let dropped = "setpriv --inh-caps -net_admin,-kill --bounding-set -net_admin,-kill";
    node.start(AGENT, &format!("{dropped} {}", command(&node, "")));
    assert_eq!(node.wait_exit(AGENT).code(), Some(1));
    assert!(node.log(AGENT).contains("missing CAP_NET_ADMIN, CAP_KILL:"), "{}", node.log(AGENT));
}
