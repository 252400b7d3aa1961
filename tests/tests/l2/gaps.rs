//! Notifications can be lost. The agent asks again, and forwards as before until it knows more.

use std::time::Duration;

use neutron_lab::{Agent, Direction, Ini, Proxy, Signal, eventually, throughout};
use serde_json::json;

use crate::AGENT;
use crate::scene::Scene;

/// Makes pushes and forwarding entries arrive as calls of methods that no agent has.
fn lose_notifications(proxy: &Proxy) {
    proxy.tamper(Direction::In, r#"\"push\""#, r#"\"lost\""#);
    proxy.tamper(Direction::In, "_fdb_entries", "_fdb_is_lost");
}

with_each_firewall!(what_was_missed_is_fetched_after_a_reconnection);
fn what_was_missed_is_fetched_after_a_reconnection(driver: &str) {
    let scene = Scene::new(driver);
    let (cloud, host) = (&scene.cloud, &scene.host);
    let [doomed, departed] = [host, &scene.peer].map(|it| it.boot_vm(&scene.network, json!({})));
    let knows = |mac: &str| !host.flows("br-tun", &format!("table=20,dl_dst={mac}")).is_empty();
    let answers_for = |ip| !host.flows("br-tun", &format!("table=21,arp,arp_tpa={ip}")).is_empty();
    eventually("a remote port to be known", || answers_for(departed.ip()));

    lose_notifications(&scene.proxy);
    cloud.update("port", doomed.id(), json!({"admin_state_up": false}));
    // Made first, or it could be given the departed port's address.
    let newcomer = scene.peer.vm(&scene.network, json!({}));
    cloud.delete("port", departed.id());
    cloud.boot([&newcomer]);
    eventually("the last notification to be lost", || {
        let casts = scene.proxy.requests(Direction::In, "add_fdb_entries");
        casts.iter().any(|cast| cast.to_string().contains(newcomer.mac()))
    });
    assert!(doomed.reaches(&scene.vm));
    assert_eq!([departed.ip(), newcomer.ip()].map(answers_for), [true, false]);

    let traffic = scene.traffic();
    let connections = scene.proxy.connections();
    scene.proxy.cut();
    eventually("an attempt to reconnect", || scene.proxy.connections() > connections);
    scene.proxy.restore();
    eventually("a missed update to apply", || !doomed.floods_to(&scene.vm));
    eventually("a missed port to be known", || answers_for(newcomer.ip()) && knows(newcomer.mac()));
    eventually("a missed removal to apply", || !answers_for(departed.ip()));
    eventually("a missed group member to be let in", || newcomer.reaches(&scene.vm));
    traffic.assert_undisturbed();
}

#[test]
fn an_agent_that_was_thought_dead_pulls_everything_again() {
    let scene = Scene::build("noop", Agent::Ovs, &Ini::new().set("agent", "report_interval", 1));
    lose_notifications(&scene.proxy);
    scene.proxy.forget();
    scene.cloud.update("port", scene.near.id(), json!({"admin_state_up": false}));
    eventually("the update to be lost", || {
        let pushes = scene.proxy.requests(Direction::In, "push");
        pushes.iter().any(|push| push.to_string().contains(scene.near.id()))
    });
    throughout(Duration::from_secs(2), "the agent to know nothing", || {
        scene.near.reaches(&scene.vm)
    });

    let backdate = format!(
        "update agents set heartbeat_timestamp = '2020-01-01' where host = '{}'",
        scene.host.name()
    );
    eventually("the server to say `revived`", || {
        scene.cloud.sql(&backdate);
        scene.proxy.transcript(Direction::In).contains("revived")
    });
    eventually("the missed update to apply", || !scene.near.floods_to(&scene.vm));
}

/// Launchpad bugs 1813703, 1794991 and 1799178.
#[test]
fn tunnel_flows_outlast_a_restart_whose_forwarding_entries_are_late() {
    let scene = Scene::new("noop");
    scene.settled_flows();
    let (traffic, watch) = (scene.traffic(), scene.host.watch_flows());
    scene.host.stop(AGENT, Signal::SIGKILL);
    scene.proxy.tamper(Direction::In, "_fdb_entries", "_fdb_is_lost");
    scene.proxy.forget();
    scene.host.start_again(AGENT);
    scene.wait_synced();
    throughout(Duration::from_secs(3), "no flow change", || watch.changes().is_empty());
    assert!(scene.vm.floods_to(&scene.far));
    traffic.assert_undisturbed();
}

#[test]
fn a_silent_management_link_disturbs_nothing_and_is_survived() {
    let cloud = neutron_lab::Cloud::attach();
    let quick = Ini::new().set("oslo_messaging_rabbit", "heartbeat_timeout_threshold", 2);
    let [host] = cloud.ovs_hosts(&quick);
    let network = cloud.network("local", crate::CIDR);
    let [a, b, late] = [(); 3].map(|()| host.vm(&network, json!({})));
    cloud.boot([&a, &b]);
    let stream = a.probe(&b).stream();
    let warnings = || host.log(AGENT).matches("WARN").count();
    let before = warnings();

    host.cut_management();
    late.plug();
    eventually("the silence to be noticed", || warnings() > before);
    host.restore_management();
    cloud.wait_status(late.id(), "ACTIVE");
    assert!(late.reaches(&a));
    assert_eq!(stream.finish().lost, 0);
}
