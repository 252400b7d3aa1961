//! The configuration manual, and what the daemons say about a bad configuration.

use std::process::Command;
use std::{env, fs};

use agent_runtime::Program;

const MANUAL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/configuration.md");
const MARKER: &str =
    "<!-- The rest is generated: UPDATE_DOCS=1 cargo test --test configuration -->\n";

#[test]
fn the_manual_lists_exactly_the_declared_options() {
    let manual = fs::read_to_string(MANUAL).unwrap();
    let (written, generated) = manual.split_once(MARKER).expect("the marker");
    let expected = [
        ("Both agents", Program::SHARED),
        ("The OVS agent", neutron_ovs_agent::PROGRAM),
        ("The DHCP agent", neutron_dhcp_agent::PROGRAM),
        ("ovs-cleanup", neutron_ovs_agent::cleanup::PROGRAM),
    ]
    .map(|(title, program)| format!("\n## {title}\n{}", program.reference()))
    .concat();

    if env::var_os("UPDATE_DOCS").is_some() {
        fs::write(MANUAL, [written, MARKER, &expected].concat()).unwrap();
    } else {
        assert!(generated == expected, "{MANUAL} is out of date. {MARKER}");
    }
}

#[test]
fn a_bad_configuration_gives_one_line_and_a_failure() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("agent.ini");
    // A daemon that wrongly accepted the file would find nothing of this machine's.
    let broker = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let head = format!(
        "[ovs]\novsdb_connection = unix:{dir}/db\n[DEFAULT]\nstate_path = {dir}\n\
         transport_url = rabbit://neutron:hunter2@{}/\n",
        broker.local_addr().unwrap(),
        dir = dir.path().display(),
    );
    for program in [env!("CARGO_BIN_EXE_ovs-agent"), env!("CARGO_BIN_EXE_dhcp-agent")] {
        for (text, expected) in [
            (Some("[agent]\nreport_interval = often"), ":7: [agent] report_interval: \"often\""),
            (Some("use_namespaces = false"), ":6: [DEFAULT] use_namespaces: not supported"),
            (Some("transport_url = hunter2"), ":6: [DEFAULT] transport_url: "),
            (Some("log_file = /dev/null/log"), ":6: [DEFAULT] log_file: cannot open"),
            (Some("hunter2"), ":6: expected key = value"),
            (None, ": No such file"),
        ] {
            match text {
                Some(text) => fs::write(&path, format!("{head}{text}")).unwrap(),
                None => fs::remove_file(&path).unwrap(),
            }
            let mut daemon = Command::new(program);
            daemon.arg("--config-dir").arg(dir.path());
            let output = daemon.arg("--config-file").arg(&path).env_clear().output().unwrap();

            let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
            assert_eq!((output.status.code(), said.lines().count()), (Some(1), 1), "{said}");
            assert!(said.contains(&format!("{}{expected}", path.display())), "{said}");
            assert!(!said.contains("hunter2"), "{said}");
        }
    }
}

#[test]
fn json_without_a_subcommand_starts_no_daemon() {
    for program in [env!("CARGO_BIN_EXE_ovs-agent"), env!("CARGO_BIN_EXE_dhcp-agent")] {
        // A daemon would stop at the missing file, with another code.
        let arguments = ["--config-file", "/dev/null/missing", "--json"];
        let output = Command::new(program).args(arguments).output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(2) && said.contains("needs a subcommand"), "{said}");
    }
}
