//! What kolla's and openstack-helm's health checks ask of the daemons, and what their logs show.

use neutron_lab::{Cloud, Host, Ini, Signal, quote, venv};
use serde_json::json;

use crate::{DHCP, OVS, served_network, start_unprivileged};

/// Each unit, the program name that the checks look for, and the topic that helm calls.
const DAEMONS: [(&str, &str, &str); 2] = [
    (OVS, "neutron-openvswitch-agent", "q-agent-notifier-tunnel-update"),
    (DHCP, "neutron-dhcp-agent", "dhcp_agent"),
];

/// Calls a method that does not exist on each topic, with a token, and prints the errors.
const CALL: &str = r#"
import socket, sys
import oslo_messaging as m
from oslo_config import cfg
cfg.CONF(["--config-file", "/etc/neutron/neutron.conf"])
m.set_transport_defaults("neutron")
for topic in sys.argv[1:]:
    target = m.Target(topic=topic, server=socket.gethostname())
    client = m.get_rpc_client(m.get_rpc_transport(cfg.CONF), target, timeout=30)
    try: client.call({"auth_token": "hunter2-token"}, "pod_health_probe_method_ignore_errors")
    except m.RemoteError as error: print(error.value)
"#;

/// Whether a process with `name` in its command line is connected to the broker's port.
pub(crate) fn is_connected(host: &Host, name: &str) -> bool {
    let sockets = host.sh("ss -Htnp state established dport = 5672");
    let processes = host.sh("ps -eww -o pid=,args=");
    let mut named = processes.lines().filter(|line| line.contains(name));
    named.any(|line| sockets.contains(&format!("pid={},", line.split_whitespace().next().unwrap())))
}

#[test]
fn health_probes_pass_and_debug_logs_hold_no_secret() {
    let cloud = Cloud::attach();
    let refused = "rabbit://neutron:hunter2-broker@127.0.0.1:1,";
    let options = Ini::new()
        .set("DEFAULT", "debug", true)
        .set("DEFAULT", "transport_url", cloud.transport_url().replace("rabbit://", refused))
        .set("DEFAULT", "metadata_proxy_shared_secret", "hunter2-metadata")
        .set("keystone_authtoken", "password", "hunter2-keystone")
        .set("oslo_messaging_notifications", "transport_url", "rabbit://a:hunter2@127.0.0.1:1/");
    let host = cloud.configured_host(&options);
    host.install_packages();
    assert!(!DAEMONS.iter().any(|(_, name, _)| is_connected(&host, name)));
    start_unprivileged(&host);
    let network = served_network(&host, "10.0.0.0/24");
    host.boot_vm(&network, json!({})).lease();

    assert!(DAEMONS.iter().all(|(_, name, _)| is_connected(&host, name)));
    let topics = DAEMONS.map(|(.., topic)| topic).join(" ");
    let errors = host.sh(&format!("{}/bin/python -c {} {topics}", venv().display(), quote(CALL)));
    assert_eq!(errors.matches("Endpoint does not support RPC method").count(), 2, "{errors}");
    let switch = host.vsctl("show");
    assert!(switch.contains("Bridge br-int") && !switch.contains("error:"), "{switch}");

    for (unit, name, _) in DAEMONS {
        host.stop(unit, Signal::SIGTERM);
        assert!(!is_connected(&host, name));
        let log = host.log(unit);
        assert!(log.contains("DEBUG"), "{log}");
        assert!(!log.contains("hunter2") && !log.contains(":guest"), "{log}");
    }
}
