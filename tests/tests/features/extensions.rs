//! Daemons that other crates compose, with extensions of their own.

use neutron_lab::{Agent, Cloud, Host, Ini, Signal, binary, eventually};
use serde_json::json;

use crate::policy::{Policy, meters};
use crate::traffic::dscp;
use crate::{AGENT, CIDR, NOTHING};

const SMTP: u16 = 25;

fn start_example(host: &Host, name: &str, extensions: &str) {
    let flags = host.configure(Agent::Ovs, &Ini::new().set("agent", "extensions", extensions));
    host.start(AGENT, &format!("{} {flags}", binary(&format!("examples/{name}")).display()));
}

#[test]
fn composed_daemons_run_their_extensions_apart() {
    let cloud = Cloud::attach();
    let host = &cloud.host();
    start_example(host, "no_smtp", "qos,sfc");
    assert!(!host.wait_exit(AGENT).success());
    let log = host.log(AGENT);
    assert!(log.contains(r#"there is no extension "sfc"; this agent has no_smtp, qos"#), "{log}");

    start_example(host, "no_smtp", "no_smtp,qos");
    host.wait_registered(Agent::Ovs);
    let network = cloud.network("vxlan", CIDR);
    Policy::marking(&cloud, 26).apply_to("network", &network.id);
    let [a, b, late] = [(); 3].map(|()| host.vm(&network, json!({})));
    cloud.boot([&a, &b]);
    eventually("another port to work", || a.probe(&b).port(SMTP + 1).tcp().is_some());
    assert!(a.probe(&b).port(SMTP).tcp().is_none());
    assert_eq!(dscp(&a, &b, b.ip()), Some(26));

    // The switch refuses every flow in the table that `full_table` uses.
    host.stop(AGENT, Signal::SIGTERM);
    host.vsctl(
        "set Bridge br-int flow_tables:200=@table \
         -- --id=@table create Flow_Table flow_limit=0 overflow_policy=refuse",
    );
    let faults = ["failure", "panic", "full_table", "bad_meter"];
    start_example(host, "faulty_extensions", &format!("{},qos", faults.join(",")));
    cloud.boot([&late]);
    for fault in faults {
        for vm in [&a, &late] {
            host.wait_log(AGENT, &format!("port {} goes without extension {fault}", vm.id()));
        }
    }
    // Each faulty plan also drops all that its port sends, so none may be applied in part.
    eventually("the mail port to open", || a.probe(&b).port(SMTP).tcp().is_some());
    assert_eq!(dscp(&late, &a, a.ip()), Some(26));
    assert_eq!(meters(host), NOTHING);
    assert!(!host.log(AGENT).contains("a pass failed"), "{}", host.log(AGENT));
}
