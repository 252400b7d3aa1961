//! `baremetal_smartnic`, with a veth for each representor.

use neutron_lab::{Agent, Cloud, Guest, Host, Network, Signal, eventually, id};
use serde_json::{Value, json};

use crate::{AGENT, CIDR, ask, options};

/// As Ironic does, it binds a port that exists.
fn bind(host: &Host, network: &Network, device: &str) -> Value {
    let port = host.cloud().create("port", json!({"network_id": network.id}));
    let binding = json!({
        "device_owner": "baremetal:none", "binding:vnic_type": "smart-nic",
        "binding:host_id": host.name(),
        "binding:profile": {"local_link_information": [{"port_id": device}]},
    });
    host.cloud().update("port", id(&port), binding)
}

fn machine(host: &Host, device: &str, port: &Value) -> Guest {
    let machine = Guest::new(host, device, port["mac_address"].as_str().unwrap());
    machine.add_address(&format!("{}/24", port["fixed_ips"][0]["ip_address"].as_str().unwrap()));
    machine
}

#[test]
fn representors_follow_their_bindings_and_no_other_device_is_touched() {
    let cloud = Cloud::attach();
    let options = options("", "openvswitch").set("agent", "baremetal_smartnic", true);
    let [host] = &cloud.ovs_hosts(&options);
    let network = cloud.network("vxlan", CIDR);
    let vm = host.boot_vm(&network, json!({}));
    let is_plugged = |device: &str| host.ports("br-int").iter().any(|name| name == device);

    // The device comes after the binding.
    let first = bind(host, &network, "rep0");
    host.wait_log(AGENT, "device rep0 does not exist");
    let one = machine(host, "rep0", &first);
    cloud.wait_status(id(&first), "ACTIVE");
    eventually("traffic", || one.reaches(&vm));
    assert_eq!(host.vsctl("get Interface rep0 mtu_request"), network.body["mtu"].to_string());

    let refused = ["management", "phys1", vm.tap(), "rep0"].map(|it| bind(host, &network, it));
    eventually("the refusals", || {
        let status = ask(host, &options, "status");
        refused.iter().all(|port| status.contains(id(port)))
    });
    assert!(!is_plugged("management") && !is_plugged("phys1"));
    assert!(one.reaches(&vm));
    cloud.delete("port", id(&refused[3]));

    // While the agent is down, one port goes and another takes its device.
    let second = bind(host, &network, "rep1");
    let two = machine(host, "rep1", &second);
    cloud.wait_status(id(&second), "ACTIVE");
    host.stop(AGENT, Signal::SIGTERM);
    cloud.delete("port", id(&first));
    let third = bind(host, &network, "rep0");
    let stream = two.probe(&vm).stream();
    stream.wait_flowing();
    host.start_agent(Agent::Ovs, &options);
    cloud.wait_status(id(&third), "ACTIVE");
    assert_eq!(stream.finish().lost, 0);

    cloud.update("port", id(&second), json!({"binding:host_id": "", "binding:profile": {}}));
    cloud.delete("port", id(&third));
    eventually("the representors to go", || !is_plugged("rep0") && !is_plugged("rep1"));
    assert!(is_plugged(vm.tap()));
}
