//! Finding the running daemon, and the settings that it runs with.

use neutron_lab::{Agent, Cloud, Host, Ini, Signal, binary, eventually};
use serde_json::json;

use crate::{Tool, mentions};

/// Has a daemon's state in a folder that only its own mount namespace has, as a container does.
fn start_in_container(host: &Host, tool: &Tool) {
    let script = format!(
        "mount -t tmpfs state /run/private\nOS_DEFAULT__STATE_PATH=/run/private exec {}",
        tool.command
    );
    host.sh("mkdir /run/private");
    let script = host.write("container.sh", script);
    host.start("contained", &format!("unshare --mount sh -e {}", script.display()));
}

#[test]
fn with_no_options_a_subcommand_finds_the_one_daemon_of_its_network_namespace() {
    let cloud = Cloud::attach();
    let host = cloud.host();
    host.add_bridge("br-int");
    let (ovs, dhcp) = (Tool::bare(&host, Agent::Ovs), Tool::bare(&host, Agent::Dhcp));
    assert_eq!(dhcp.run("status").0, 3);

    let named = Tool::ready(&host, Agent::Dhcp, &Ini::new());
    assert_eq!(dhcp.json("status")["ready"], true);
    assert_eq!(dhcp.json("check")["safe"], true);
    let (code, answer) = ovs.run("ports");
    assert!(code == 3 && mentions(&answer["error"], "not running"), "{answer}");
    let program = binary(Agent::Dhcp.name()).display().to_string();
    let elsewhere = host.output(&format!("unshare --net {program} status"));
    assert_eq!(elsewhere.status.code(), Some(3), "{elsewhere:?}");

    start_in_container(&host, &named);
    let answer = eventually("two daemons", || {
        Some(dhcp.run("status")).filter(|it| it.1["error"].is_string())
    });
    let paths = [host.state_path().display().to_string(), "/run/private".into()];
    assert!(answer.0 == 1 && paths.iter().all(|it| mentions(&answer.1["error"], it)), "{answer:?}");
    dhcp.json(&format!("networks --state_path {}", paths[0]));

    host.stop(Agent::Dhcp.name(), Signal::SIGKILL);
    let setting = dhcp.json("config state_path")["settings"][0].take();
    assert_eq!(setting["value"], "/run/private");
    assert_eq!(setting["variable"], "OS_DEFAULT__STATE_PATH");
    assert_eq!(host.sh("ls /run/private"), "");
    assert!(mentions(&dhcp.run("check").1["error"], "run this in its container"));

    host.stop("contained", Signal::SIGKILL);
    let listen = "import socket, time; s = socket.socket(socket.AF_UNIX); \
        s.bind('/dev/shm/neutron-dhcp-agent.sock'); s.listen(); time.sleep(600)";
    let nobody = "setpriv --reuid nobody --regid nogroup --clear-groups";
    host.start("impostor", &format!("{nobody} /usr/bin/python3 -c \"{listen}\""));
    eventually("another user's socket to be passed over", || {
        let (code, answer) = dhcp.run("status");
        assert_eq!(code, 3, "{answer}");
        mentions(&answer["error"], "neither a trusted user")
    });
}

#[test]
fn config_tells_what_the_daemon_runs_with_from_what_its_files_now_say() {
    let cloud = Cloud::attach();
    let host = cloud.host();
    let options = |secret, debug| {
        let options = Ini::new().set("metadata", "metadata_proxy_shared_secret", secret);
        options.set("DEFAULT", "debug", debug)
    };
    Tool::ready(&host, Agent::Ovs, &options("first", false));
    let tool = Tool::bare(&host, Agent::Ovs);
    let pending = || {
        let listing = tool.json("config");
        assert!(listing["running"] == true && !mentions(&listing, "second\""), "{listing}");
        json!(Vec::from_iter(listing["pending"].as_array().unwrap().iter().map(|it| &it["name"])))
    };
    assert_eq!(pending(), json!([]));

    Tool::new(&host, Agent::Ovs, &options("second", true));
    assert_eq!(pending(), json!(["debug", "metadata_proxy_shared_secret"]));
    assert_eq!(tool.json("config debug")["settings"][0]["value"], "false");
    assert!(tool.text("config --set").contains("not in force:\n  [DEFAULT] debug = true"));

    host.signal(Agent::Ovs.name(), Signal::SIGHUP);
    eventually("the logging options", || pending() == json!(["metadata_proxy_shared_secret"]));
    assert_eq!(tool.json("config debug")["settings"][0]["value"], "true");

    Tool::new(&host, Agent::Ovs, &Ini::new().set("agent", "l2_population", "ture"));
    let (code, listing) = tool.run("config");
    assert!(code == 1 && mentions(&listing["problems"], "l2_population"), "{listing}");
}
