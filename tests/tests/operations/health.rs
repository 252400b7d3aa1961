//! `status` and the probes, as each dependency breaks and mends.

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;

use neutron_lab::{Agent, Cloud, Direction, Ini, Signal, Switch, eventually};
use serde_json::json;

use crate::{Tool, dhcp_network, mentions, row};

/// Waits until each daemon is alive, but not ready on account of `check`.
#[track_caller]
fn wait_red(tools: &[Tool], check: &str) {
    for tool in tools {
        eventually(&format!("{} to blame the {check}", tool.agent.name()), || {
            let (code, status) = tool.run("status");
            code == 1 && status["ready"] == false && status["checks"][check]["ok"] == false
        });
        let (code, body) = tool.get("/readyz");
        assert!(code == 503 && body.contains(check), "{code} {body}");
        assert_eq!(tool.get("/healthz").0, 200);
        assert!(tool.text("status").starts_with("not ready"));
    }
}

#[track_caller]
fn wait_green(tools: &[Tool]) {
    for tool in tools {
        eventually(&format!("{} to be ready again", tool.agent.name()), || {
            tool.run("status").0 == 0 && tool.get("/readyz").0 == 200
        });
    }
}

#[test]
fn each_broken_dependency_shows_and_clears_unaided() {
    let cloud = Cloud::attach();
    let host = cloud.host();
    let proxy = host.broker_proxy();
    let options = Ini::new().through(&proxy);
    let tools = [Agent::Ovs, Agent::Dhcp].map(|agent| Tool::new(&host, agent, &options));
    assert!(tools.iter().all(|tool| tool.run("status").0 == 3));

    proxy.cut();
    tools.iter().for_each(Tool::start);
    wait_red(&tools, "first_sync");
    let broker = proxy.address().to_string();
    eventually("the cause", || {
        tools.iter().all(|tool| mentions(&tool.run("status").1["checks"]["broker"], &broker))
    });
    proxy.restore();
    wait_green(&tools);

    let [vm, apart] = ["10.0.0.0/24", "10.1.0.0/24"]
        .map(|cidr| host.vm(&cloud.network("local", cidr), json!({})));
    proxy.tamper(Direction::Out, "bulk_pull", "bulk_pulX");
    let stranger = host.stranger();
    stranger.plug();
    eventually("the failure to show", || {
        mentions(&tools[0].run("status").1["failing"], "fetching")
    });
    assert_eq!(row(&tools[0].json("ports")["ports"], stranger.id())["state"], "waiting");
    proxy.restore();
    cloud.boot([&vm, &apart]);
    eventually("the failure to clear", || tools[0].run("status").1["failing"] == json!([]));

    let explain = |to: &str| tools[0].json(&format!("explain --from {} --to {to}", vm.id()));
    proxy.tamper(Direction::Out, "get_ports", "get_portX");
    assert_eq!(explain(apart.id())["verdict"], "unknown");
    let differences = || explain("10.0.0.1")["differences"].take();
    assert_eq!(differences(), json!([]));

    proxy.cut();
    wait_red(&tools, "broker");
    proxy.restore();
    wait_green(&tools);

    proxy.tamper(Direction::Out, "report_state", "report_statX");
    wait_red(&tools, "server");
    assert!(tools.iter().all(|tool| tool.run("status").1["checks"]["broker"]["ok"] == true));
    proxy.restore();
    wait_green(&tools);

    for (daemon, part) in [(Switch::OVSDB, "database"), (Switch::VSWITCHD, "br-int")] {
        host.stop(daemon, Signal::SIGKILL);
        wait_red(&tools, "switch");
        assert!(tools.iter().all(|tool| mentions(&tool.run("status").1["checks"]["switch"], part)));
        assert!(mentions(&differences(), part));
        host.start_again(daemon);
        wait_green(&tools);
    }

    for (tool, signal) in tools.iter().zip([Signal::SIGTERM, Signal::SIGKILL]) {
        for peer in ["broker", "database", "bridge"] {
            assert!(tool.metric(&format!("reconnects_total{{peer=\"{peer}\"}}")) >= 1.0, "{peer}");
        }
        host.stop(tool.agent.name(), signal);
        assert_eq!(tool.run("status").0, 3);
    }
}

#[test]
fn slow_and_malformed_clients_hold_up_no_port() {
    let cloud = Cloud::attach();
    let host = cloud.host();
    let tools = [Agent::Ovs, Agent::Dhcp].map(|agent| Tool::ready(&host, agent, &Ini::new()));
    let network = dhcp_network(&cloud, "10.0.0.0/24");
    host.serve_dhcp(&network);

    let sockets = ["neutron-openvswitch-agent", "neutron-dhcp-agent"]
        .map(|program| host.state_path().join(format!("{program}.sock")));
    let connect = |n: usize| (UnixStream::connect(&sockets[n]).unwrap(), tools[n].connect());
    for (n, socket) in sockets.iter().enumerate() {
        assert_eq!(fs::metadata(socket).unwrap().permissions().mode() & 0o777, 0o600);
        let (mut unix, mut tcp) = connect(n);
        let mut replies = String::new();
        unix.write_all(b"\xff\0\n").and(unix.read_to_string(&mut replies)).unwrap();
        tcp.write_all(b"\xff\0\n").and(tcp.read_to_string(&mut replies)).unwrap();
        assert!(replies.contains("not understand") && replies.contains(" 400 "), "{replies}");
    }

    // A busy server can take longer over a port than the daemons wait for a client.
    eventually("a port to come up before the slow clients are dropped", || {
        let vm = host.vm(&network, json!({}));
        let mut slow = Vec::from_iter((0..16).map(|n| connect(n % 2)));
        for (unix, tcp) in &mut slow {
            unix.write_all(b"\"sta").and(tcp.write_all(b"GET /metr")).unwrap();
        }
        // This takes both daemons: one wires the port, and the other serves it.
        cloud.boot([&vm]);
        wait_green(&tools);
        slow.iter_mut().all(|(unix, tcp)| {
            unix.set_nonblocking(true).and(tcp.set_nonblocking(true)).unwrap();
            let reads = [unix.read(&mut [0]), tcp.read(&mut [0])];
            reads.map(|read| read.map_err(|error| error.kind())) == [Err(ErrorKind::WouldBlock); 2]
        })
    });
}
