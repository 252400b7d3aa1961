//! What the shared server has turned off. One private server shows it all, as each takes 20 s.

use neutron_lab::{Cloud, Ini, Signal, binary, eventually, id};
use serde_json::json;

#[test]
fn the_optional_parts_of_a_server() {
    let server = Ini::new().set("oslo_messaging_notifications", "driver", "messagingv2");
    let cloud = Cloud::private(&Ini::new(), &server);
    the_listener_example_prints_each_event_once(&cloud);
}

fn the_listener_example_prints_each_event_once(cloud: &Cloud) {
    let (node, url) = (cloud.controller(), cloud.transport_url());
    let listen = |url: &str| format!("{} {url} example", binary("examples/listen").display());
    let refused = node.output(&listen(&url.replace(":guest@", ":hunter2@")));
    let said = String::from_utf8_lossy(&refused.stderr);
    assert!(!refused.status.success() && said.contains("ACCESS_REFUSED"), "{said}");
    assert!(!said.contains("hunter2"), "{said}");

    node.start("listen", &listen(&url));
    node.wait_log("listen", "listening as example");
    let network = cloud.create("network", json!({"name": "blue"}));
    let about = format!(r#"id="{}" name="blue""#, id(&network));
    let line = node.wait_log("listen", &format!("info network.create.end {about}"));
    assert!(line.contains("request=req-"), "{line}");
    eventually("the acknowledgement", || {
        node.rabbitmqctl("list_queues name messages").lines().any(|line| line == "example\t0")
    });

    // The pool's queue keeps what is sent while the listener is away.
    node.stop("listen", Signal::SIGTERM);
    cloud.delete("network", id(&network));
    node.start_again("listen");
    node.wait_log("listen", &format!("info network.delete.end {about}"));
    assert!(!node.log("listen").contains("network.create.end"));
}
