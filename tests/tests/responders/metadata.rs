//! All three services of a host together, in a cloud with no network node.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use neutron_lab::{Host, Ini, eventually};
use serde_json::json;

use crate::fixture::{Site, configure};
use crate::guests::await_nslookup;
use crate::resolver::OUTSIDE;

/// Stands in for Nova on the host's loopback device, and answers with the header that names the
/// instance.
fn start_nova(host: &Host) {
    let listener = host.netns().enter(|| TcpListener::bind("127.0.0.1:8775")).unwrap();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head = lines.take_while(|line| !line.is_empty()).map(|line| line.to_lowercase());
            let body: String = head.filter(|line| line.starts_with("x-instance-id:")).collect();
            let _ =
                write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        }
    });
}

#[test]
fn a_guest_gets_its_lease_resolves_a_name_and_reads_its_metadata() {
    // As by default, names and metadata are at one address. The host's own switch serves both.
    let options = Ini::new()
        .set("agent", "extensions", "dhcp,dns_forwarder,metadata_path")
        .set("dns_forwarder", "client_dns_server_ports", "169.254.169.254:53")
        .set("securitygroup", "firewall_driver", "openvswitch");
    let site = Site::start(&options);
    start_nova(&site);
    let guest = site.guest(&site.network(), 5, json!({"device_id": "one", "dns_name": "web"}));
    site.cloud().boot([&guest]);

    assert_eq!(configure(&guest)["ip"], "10.0.0.5");
    await_nslookup(&guest, "a", "web.cloud.test", "10.0.0.5");
    await_nslookup(&guest, "a", "www.example.test", OUTSIDE);
    eventually("the guest's metadata", || {
        let output =
            guest.output("curl --noproxy '*' -fsS --max-time 2 http://169.254.169.254/latest");
        output.stdout == b"x-instance-id: one"
    });
}
