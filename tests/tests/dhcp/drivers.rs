//! A driver from another crate.

use neutron_lab::{Vm, binary};

use super::*;

#[test]
fn another_crates_driver_serves_guests_and_leaves_nothing_behind() {
    let cloud = Cloud::attach();
    let [host] = cloud.ovs_hosts(&Ini::new());
    let flags = host.configure(Agent::Dhcp, &options().set("DEFAULT", "dhcp_driver", "udhcpd"));
    host.start(AGENT, &format!("{} {flags}", binary("examples/udhcpd_agent").display()));
    let network = dhcp_network(&cloud, "10.0.0.0/24");
    host.serve_dhcp(&network);

    let vm = Vm::new(&host, host.port(&network, at("10.0.0.50")));
    cloud.boot([&vm]);
    let lease = vm.lease();
    assert_eq!([&lease["ip"], &lease["domain"]], ["10.0.0.50", "udhcpd.test"]);
    let reported = host.agent_row(Agent::Dhcp, "configurations").unwrap();
    assert_eq!(serde_json::from_str::<Value>(&reported).unwrap()["dhcp_driver"], "udhcpd");

    let device = format!("tap{}", &dhcp_ports(&cloud, &network)[0][..11]);
    assert!(host.sh("ovs-vsctl list-ports br-int").contains(&device));
    cloud.delete("port", vm.id());
    cloud.delete("network", &network.id);
    wait_removed(&host, &network, &device);
}
