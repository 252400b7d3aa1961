//! All three services of a host together, in a cloud with no network node.

use hickory_proto::rr::RecordType;
use neutron_lab::{Ini, MetadataService, eventually};
use serde_json::json;

use crate::fixture::{AGENT, Site};
use crate::guests::await_nslookup;
use crate::resolver::{OUTSIDE, query};

#[test]
fn a_guest_gets_its_lease_resolves_a_name_and_reads_its_metadata() {
    // As by default, names and metadata are at one address. The host's own switch serves both.
    let options = Ini::new()
        .set("agent", "extensions", "dhcp,dns_forwarder,metadata_path,log")
        .set("dns_forwarder", "client_dns_server_ports", "169.254.169.254:53")
        .set("securitygroup", "firewall_driver", "openvswitch");
    let site = Site::start(&options);
    MetadataService::on(&site);
    let guest = site.guest(&site.network(), 5, json!({"device_id": "one", "dns_name": "web"}));
    site.cloud().boot([&guest]);

    assert_eq!(guest.configure_by_dhcp()["ip"], "10.0.0.5");
    await_nslookup(&guest, "a", "web.cloud.test", "10.0.0.5");
    await_nslookup(&guest, "a", "www.example.test", OUTSIDE);
    let head = eventually("its metadata", || guest.curl("http://169.254.169.254/latest"));
    assert!(head.contains("x-instance-id: one\n"), "{head}");

    // The log's packets reach the agent too. One that holds a query is still none for the forwarder.
    let log = json!({"resource_type": "security_group", "project_id": site.cloud().project_id()});
    site.cloud().request("POST", "log/logs", Some(json!({"log": log})));
    guest.sh("ip neighbour replace 10.0.0.53 lladdr 02:00:00:00:00:53 dev eth0");
    let socket = crate::resolver::socket(&guest, "0.0.0.0", "10.0.0.53");
    eventually("a line in the log", || {
        socket.send(&query("logged.example.test.", RecordType::A).to_vec().unwrap()).unwrap();
        site.log(AGENT).contains("dst='10.0.0.53'")
    });
    await_nslookup(&guest, "a", "later.example.test", OUTSIDE);
    assert!(site.resolver.asked().iter().all(|name| !name.starts_with("logged")));
}
