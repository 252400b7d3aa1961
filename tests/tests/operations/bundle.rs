//! `bundle`, on a host that works and on one where nothing answers.

use std::collections::BTreeMap;
use std::io::Write;

use neutron_lab::{Agent, Cloud, Host, Ini, Signal, Switch};
use serde_json::{Value, json};

use crate::{Tool, dhcp_network, firewall, mentions};

/// Every secret of these tests holds this.
const CANARY: &str = "canary";

/// A secret in each place that one can be.
fn secrets(host: &Host, agent: Agent) -> Ini {
    let common = std::fs::read_to_string(host.cloud().controller().common_config()).unwrap();
    let url = common.lines().find_map(|line| line.strip_prefix("transport_url")).unwrap();
    let real = url.trim_start_matches([' ', '=']).trim_end_matches('/');
    Ini::new()
        .set("DEFAULT", "transport_url", format!("{real},spare:canary%2Furl@127.0.0.1:1/"))
        .set("DEFAULT", "log_file", host.dir().join(format!("{}.txt", agent.name())).display())
        .set("DEFAULT", "debug", true)
        .set("DEFAULT", "admin_password", "canary-referenced")
        .set("metadata", "nova_metadata_host", "$admin_password")
        .set("metadata", "metadata_proxy_shared_secret", "canary-shared")
        .set("database", "connection", "mysql://neutron:canary-database@127.0.0.1/neutron")
        .set("nova", "password", "canary-nova")
}

/// Each file of a new bundle, none of which holds a secret.
#[track_caller]
fn bundle(tool: &Tool) -> BTreeMap<String, String> {
    let host = tool.host;
    let folder = host.sh(&format!("mktemp --directory --tmpdir={}", host.dir().display()));
    let answer = tool.json(&format!("bundle --output {folder}"));
    let path = answer["path"].as_str().unwrap();
    assert_eq!(host.sh(&format!("stat --format %a {path}")), "600");
    host.sh(&format!("tar --extract --file {path} --directory {folder} --strip-components 1"));
    assert!(!host.sh(&format!("zcat {path}")).contains(CANARY), "see {folder}");
    assert!(!mentions(&answer, CANARY), "{answer}");
    let (code, refusal) = tool.run(&format!("bundle --output {path}"));
    assert!(code == 1 && mentions(&refusal["error"], "exists"), "{refusal}");

    let read = |name: &Value| {
        let name = name.as_str().unwrap();
        (name.to_owned(), std::fs::read_to_string(format!("{folder}/{name}")).unwrap())
    };
    let files = BTreeMap::from_iter(answer["files"].as_array().unwrap().iter().map(read));
    println!("{:?}\n{}", files.keys(), files["missing.txt"]);
    files
}

#[track_caller]
fn assert_holds(files: &BTreeMap<String, String>, expected: &[(&str, &str)]) {
    for (name, text) in expected {
        let file = files.get(*name);
        assert!(file.is_some_and(|file| file.contains(text)), "no {text:?} in {name}: {file:?}");
    }
}

#[test]
fn a_bundle_holds_the_hosts_state_and_no_secret() {
    let cloud = Cloud::attach();
    let host = cloud.host();
    Tool::ready(&host, Agent::Ovs, &firewall("openvswitch").with(&secrets(&host, Agent::Ovs)));
    Tool::ready(&host, Agent::Dhcp, &secrets(&host, Agent::Dhcp));
    let network = dhcp_network(&cloud, "10.0.0.0/24");
    host.serve_dhcp(&network);
    let vm = host.boot_vm(&network, json!({}));
    host.vsctl("set Interface br-int options:psk=canary-ipsec");
    // Upstream's agents write to the same files.
    for agent in [Agent::Ovs, Agent::Dhcp] {
        let path = host.dir().join(format!("{}.txt", agent.name()));
        let mut log = std::fs::File::options().append(true).open(path).unwrap();
        let lines = "refused canary/url, canary-nova and canary-database\ntoken=canary\n";
        log.write_all(lines.as_bytes()).unwrap();
    }

    for agent in [Agent::Ovs, Agent::Dhcp] {
        let files = bundle(&Tool::bare(&host, agent));
        let shared = [
            ("status.json", "\"ready\": true"),
            ("networks.txt", &network.id),
            ("metrics.txt", "_ready"),
            ("config.txt", "spare:****@127.0.0.1:1"),
            ("config.json", "\"running\": true"),
            ("log.txt", "refused ****, **** and ****"),
            ("switch/database.json", vm.id()),
            ("switch/br-int.flows.txt", "n_packets="),
            ("host/links.txt", vm.ovs_port()),
            ("versions/ovs-vswitchd.txt", "Open vSwitch"),
            ("versions/kernel.txt", "Linux"),
        ];
        assert_holds(&files, &shared);
        assert_eq!(files["missing.txt"], "");
        if agent == Agent::Ovs {
            let own = [("ports.txt", vm.id()), ("flows.txt", vm.id()), ("drops.json", "drops")];
            assert_holds(&files, &own);
        }
    }
}

#[test]
fn a_bundle_names_what_hangs_or_is_down_and_holds_the_rest() {
    let cloud = Cloud::attach();
    let host = cloud.host();
    let named = Tool::ready(&host, Agent::Ovs, &secrets(&host, Agent::Ovs));
    let hung = [Agent::Ovs.name(), Switch::VSWITCHD];
    hung.iter().for_each(|daemon| host.signal(daemon, Signal::SIGSTOP));
    let rest =
        [("config.txt", "spare:****@"), ("log.txt", "is starting"), ("host/links.txt", "lo")];
    let files = bundle(&Tool::bare(&host, Agent::Ovs));
    assert_holds(&files, &rest);
    let expected = [
        ("missing.txt", "status and listings: no answer"),
        ("missing.txt", "ovs-vswitchd's flows"),
        ("config.json", "\"running\": false"),
        ("switch/database.json", "br-tun"),
    ];
    assert_holds(&files, &expected);

    for daemon in hung.into_iter().chain([Switch::OVSDB]) {
        host.stop(daemon, Signal::SIGKILL);
    }
    let files = bundle(&named);
    assert_holds(&files, &rest);
    let causes = ["status and listings: not running", "ovs-vswitchd's flows", "database.json"];
    assert_holds(&files, &causes.map(|cause| ("missing.txt", cause)));
}
