//! The `config` subcommand on files, and where flags may stand.

use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

const OVS: &str = env!("CARGO_BIN_EXE_ovs-agent");
const DHCP: &str = env!("CARGO_BIN_EXE_dhcp-agent");

struct Files(TempDir);

impl Files {
    fn new(files: &[(&str, &str)]) -> Self {
        let folder = TempDir::new().unwrap();
        for (name, text) in files {
            std::fs::write(folder.path().join(name), text).unwrap();
        }
        Self(folder)
    }

    /// The exit code, and all that was printed. Naming a folder keeps the default ones from being read.
    fn run(&self, program: &str, line: &str, variables: &[(&str, &str)]) -> (i32, String) {
        let mut command = Command::new(program);
        command.current_dir(&self.0).env_clear().envs(variables.iter().copied());
        let output = command.args(["--config-dir", "."]).args(line.split(' ')).output().unwrap();
        let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        (output.status.code().unwrap(), printed)
    }

    fn settings(&self, program: &str, line: &str, variables: &[(&str, &str)]) -> Vec<Value> {
        let (code, printed) = self.run(program, &format!("{line} --json"), variables);
        assert_eq!(code, 0, "{printed}");
        serde_json::from_str::<Value>(&printed).unwrap()["settings"].as_array().unwrap().clone()
    }
}

fn named<'a>(settings: &'a [Value], name: &str) -> &'a Value {
    settings.iter().find(|setting| setting["name"] == name).unwrap()
}

#[test]
fn each_setting_says_where_it_came_from() {
    let files = Files::new(&[
        ("a", "[DEFAULT]\nhost = old\nlogdir = /logs\n[AGENT]\nreport_interval = 1\n"),
        ("b", "# A comment.\n[DEFAULT]\nhost = new\ncontrol_exchange = $host-x\n"),
    ]);
    for program in [OVS, DHCP] {
        let variable = "OS_AGENT__REPORT_INTERVAL";
        let line = "--config-file a --config-file b --debug config";
        let settings = files.settings(program, line, &[(variable, "7")]);
        let line_of = |file, line| json!({"source": "file", "file": file, "line": line});
        let expected = json!({
            "group": "DEFAULT", "name": "host", "value": "new",
            "source": "file", "file": "b", "line": 3, "overrides": [line_of("a", 2)],
        });
        assert_eq!(named(&settings, "host"), &expected);
        let expected = json!({
            "group": "agent", "name": "report_interval", "value": "7",
            "source": "environment", "variable": variable, "overrides": [line_of("a", 5)],
        });
        assert_eq!(named(&settings, "report_interval"), &expected);
        for (name, value, source) in [
            ("control_exchange", "new-x", "file"),
            ("log_dir", "/logs", "file"),
            ("debug", "true", "command_line"),
            ("integration_bridge", "br-int", "default"),
        ] {
            let setting = named(&settings, name);
            assert_eq!((&setting["value"], &setting["source"]), (&json!(value), &json!(source)));
        }
    }
}

#[test]
fn flags_count_in_their_order_on_either_side_of_a_subcommand() {
    let files = Files::new(&[
        ("a", "[DEFAULT]\nhost = a\ncontrol_exchange = a\ndebug = false\n"),
        ("b", "[DEFAULT]\nhost = b\n"),
    ]);
    let expected = files.settings(OVS, "--config-file a --config-file b -d config --set", &[]);
    assert_eq!(Vec::from_iter(expected.iter().map(|it| &it["value"])), ["a", "true", "b"]);
    for line in [
        "--config-file a config --config-file b --set -d",
        "config --set --config-file a --config-file=b --debug",
    ] {
        assert_eq!(files.settings(OVS, line, &[]), expected, "{line}");
    }
}

#[test]
fn faulty_files_are_listed_with_their_faults() {
    let files = Files::new(&[("a", "[DEFAULT]\ndebug = ture\nuse_namespaces = no\nverbose = 1\n")]);
    let (code, printed) = files.run(DHCP, "config --config-file a", &[]);
    let lines =
        ["a:3: [DEFAULT] use_namespaces: not supported", "a:4: [DEFAULT] verbose is ignored"];
    assert!(code == 1 && lines.iter().all(|line| printed.contains(line)), "{printed}");
    assert!(printed.lines().any(|it| it.split_whitespace().eq([
        "[DEFAULT]",
        "debug",
        "a:2",
        "ture"
    ])));
    let (code, printed) = files.run(DHCP, "config --config-file a nonsense", &[]);
    assert!(code == 1 && printed.contains("no option whose name holds \"nonsense\""), "{printed}");
}

#[test]
fn no_option_shows_a_secret() {
    for program in [OVS, DHCP] {
        let settings = Files::new(&[("a", "")]).settings(program, "config --config-file a", &[]);
        for value in ["rabbit://u:hunter2@h/", "$admin_password", "x\n  password = hunter2"] {
            let mut text = "[DEFAULT]\nadmin_password = hunter2\n".to_owned();
            for setting in &settings {
                let [group, name] = ["group", "name"].map(|it| setting[it].as_str().unwrap());
                text += &format!("[{group}]\n{name} = {value}\n");
            }
            let files = Files::new(&[("a", &text)]);
            for line in ["config --config-file a", "config --config-file a --json"] {
                let (_, printed) = files.run(program, line, &[]);
                assert!(printed.contains("transport_url"), "{printed}");
                assert!(!printed.contains("hunter2"), "{printed}");
            }
        }
    }
}
