//! Generated files, flags and variables, read by oslo.config and by us.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use agent_runtime::{Args, Config, ConfigError, Options, Program, Value as OptionValue};
use clap::{Args as _, FromArgMatches};
use fastrand::Rng;
use serde::Serialize;
use serde_json::{Value, json};

const CASES: u64 = 1500;

/// Declares the same options as [`Sample`], and prints what each case gives them.
const OSLO: &str = r#"
import json, os, sys
from oslo_config import cfg
def attempt(action):
    try: return action()
    except (cfg.Error, RecursionError): return "refused"
def read(case):
    os.environ.clear(); os.environ.update(case["environment"]); conf = cfg.ConfigOpts()
    conf.register_cli_opts([cfg.StrOpt("state_path", default="/var/lib/neutron"), cfg.BoolOpt("debug", short="d", default=False)])
    conf.register_opts([cfg.StrOpt("text", default="$state_path/text"), cfg.IntOpt("count", default=4, deprecated_name="tally")])
    conf.register_opts([cfg.StrOpt("name", default="", deprecated_group="DEFAULT", deprecated_name="label"), cfg.BoolOpt("flag", default=True), cfg.ListOpt("list", default=[]), cfg.DictOpt("pairs", default={}), cfg.FloatOpt("wait", default=1.5, min=0)], "OVS")
    conf(case["arguments"], project="neutron", prog="neutron-test-agent")
    return {name: attempt(lambda: group[name]) for group, names in ((conf, "state_path debug text count"), (conf.OVS, "name flag list pairs wait")) for name in names.split()}
print(json.dumps([attempt(lambda: read(case)) for case in json.load(open(sys.argv[1]))]))
"#;

agent_runtime::options! {
    struct Sample {
        DEFAULT {
            /// A string whose default refers to another option.
            text: String = "$state_path/text",
            /// An integer with an old name.
            count: Option<i64> = 4 [alias("DEFAULT", "tally")],
        }
        ovs {
            /// A string that used to be in another group.
            name: String = "" [alias("DEFAULT", "label")],
            /// A boolean.
            flag: bool = true,
            /// A list.
            list: Vec<String>,
            /// A dictionary.
            pairs: BTreeMap<String, String>,
            /// A float.
            wait: Option<Duration> = 1.5,
        }
    }
}

const PROGRAM: Program = Program::new("neutron-test-agent", &[Sample::DECLARED]);

const TEXTS: &[&str] = &[
    "",
    "plain",
    "two words",
    "\"quoted\"",
    "' padded '",
    "\"mismatched'",
    "\"",
    "\"\"\"x\"\"\"",
    "a # b ; c",
    "a=b:c",
    "né",
    "$$5",
    "\\$text",
    "\\\\$$",
    "$",
    "$1",
    "${",
    "${a b}",
    "%(x)s {y}",
    "$state_path/a",
    "${state_path}b",
    "$state_path.c",
    "$text",
    "${OVS.name}",
    "$missing",
    "first\n second\n\tthird",
    "\"a\"\n  \"b\"",
    "\n  below",
    "x\n  # kept",
];

/// Each key, with values to try.
const KEYS: &[(&str, &[&str])] = &[
    ("state_path", &["/srv", "'/a b'", "relative"]),
    ("debug", &["true", "Off"]),
    ("text", TEXTS),
    ("Text", TEXTS),
    ("name", TEXTS),
    ("label", TEXTS),
    ("unknown", TEXTS),
    ("count", &["7", "-3", "+8", "007", "1_000", "1__0", "", "' 9 '", "1.5", "0x10", "ten"]),
    ("tally", &["21", ""]),
    ("flag", &["True", "FALSE", "yes", "no", "on", "off", "1", "0", "", "y", "2", "' true'"]),
    (
        "list",
        &["", "a", "a,b", " a , b ,", "a,,b,,", ",", ",a", "a, ,", "a,\n b", "$text,$$", "[a]"],
    ),
    ("pairs", &["", "a:1", "a : 1 , b:2", "a:1:2", "a:", "a:1,a:2", "a", ":1", "a:$state_path"]),
    ("wait", &["2", "0.25", ".5", "1e1", "1_0.5", "", "-1", "soon"]),
];

const FILES: &[&str] = &[
    "a.ini",
    "b.ini",
    "one/10.conf",
    "one/9.conf",
    "one/B.conf",
    "one/a.conf",
    "one/.hidden.conf",
    "one/notes.txt",
    "two/x.conf",
    "neutron.conf",
    ".neutron/neutron.conf",
    "neutron-test-agent.conf",
    "neutron.conf.d/x.conf",
    ".neutron/neutron-test-agent.conf.d/x.conf",
];

#[derive(Serialize)]
struct Case {
    arguments: Vec<String>,
    environment: BTreeMap<String, String>,
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn file(rng: &mut Rng) -> String {
    let sections = ["[DEFAULT]", "[DEFAULT]", "[default]", "[ovs]", "[OVS]", "[Ovs] ", "[ ovs ]"];
    let mut lines = vec![pick(rng, &sections).to_owned()];
    for _ in 0..rng.usize(..12) {
        lines.push(match rng.u8(..) {
            0 => pick(rng, &["[ovs", "[]", "no separator", "= value", "\n indented"]).to_owned(),
            1..40 => pick(rng, &sections).to_owned(),
            40..70 => pick(rng, &["", "  ", "# text = comment", ";[ovs]"]).to_owned(),
            _ => {
                let (key, values) = pick(rng, KEYS);
                let separator = pick(rng, &["=", " = ", "  =  ", ":", " : ", "\t=\t"]);
                format!("{key}{separator}{}{}", pick(rng, values), pick(rng, &["", " ", "\t"]))
            }
        });
    }
    lines.join("\n").replace('\n', pick(rng, &["\n", "\n", "\r\n", "\r"]))
}

fn case(rng: &mut Rng, home: &Path) -> Case {
    for (index, name) in FILES.iter().enumerate() {
        if index < 2 || rng.bool() {
            let path = home.join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, file(rng)).unwrap();
        }
    }
    let flags = [
        "--config-file ~/a.ini",
        "--config-file=~/b.ini",
        "--config-dir ~/one",
        "--config-dir=~/two",
        "--state_path /flag",
        "-d",
        "--nodebug",
    ];
    let flags: Vec<_> = (0..rng.usize(..5)).map(|_| pick(rng, &flags)).collect();
    let variables = [
        ("OS_DEFAULT__STATE_PATH", "/variable"),
        ("OS_DEFAULT__TEXT", "'$state_path'"),
        ("OS_DEFAULT__TALLY", "99"),
        ("OS_OVS__LIST", "x, y"),
        ("OS_ovs__FLAG", "off"),
    ];
    let variables = variables.into_iter().filter(|_| rng.u8(..5) == 0);
    let variables = variables.chain([("HOME", home.to_str().unwrap())]);
    Case {
        arguments: flags.iter().flat_map(|flag| flag.split(' ')).map(str::to_owned).collect(),
        environment: variables.map(|(name, value)| (name.to_owned(), value.to_owned())).collect(),
    }
}

fn ours(case: &Case) -> Value {
    fn shown(read: Result<impl Serialize, ConfigError>) -> Value {
        read.map_or(json!("refused"), |value| json!(value))
    }
    fn get<T: OptionValue<Via> + Serialize, Via>(
        config: &Config,
        group: &str,
        name: &str,
    ) -> Value {
        shown(config.get::<T, Via>(group, name))
    }
    let command = Args::augment_args(clap::Command::new("test").no_binary_name(true));
    let args = Args::from_arg_matches(&command.get_matches_from(&case.arguments)).unwrap();
    shown(Config::load_with_environment(&PROGRAM, &args, case.environment.clone()).map(|config| {
        let wait = config.get::<Option<Duration>, _>("ovs", "wait");
        let read = json!({
            "state_path": get::<String, _>(&config, "DEFAULT", "state_path"),
            "debug": get::<bool, _>(&config, "DEFAULT", "debug"),
            "text": get::<String, _>(&config, "DEFAULT", "text"),
            "count": get::<Option<i64>, _>(&config, "DEFAULT", "count"),
            "name": get::<String, _>(&config, "ovs", "name"),
            "flag": get::<bool, _>(&config, "ovs", "flag"),
            "list": get::<Vec<String>, _>(&config, "ovs", "list"),
            "pairs": get::<BTreeMap<String, String>, _>(&config, "ovs", "pairs"),
            "wait": shown(wait.map(|wait| wait.map(|wait| wait.as_secs_f64()))),
        });
        // The declared struct must say the same as its options do one by one.
        if let Ok(Sample { text, count, name, flag, list, pairs, wait }) = config.read() {
            let wait = wait.map(|wait| wait.as_secs_f64());
            let names = ["text", "count", "name", "flag", "list", "pairs", "wait"];
            assert_eq!(
                json!([text, count, name, flag, list, pairs, wait]),
                json!(names.map(|n| &read[n]))
            );
        }
        read
    }))
}

#[test]
fn we_read_what_oslo_config_reads_and_refuse_what_it_refuses() {
    let dir = tempfile::tempdir().unwrap();
    let generate = |seed: u64| case(&mut Rng::with_seed(seed), &dir.path().join(seed.to_string()));
    let cases: Vec<Case> = (0..CASES).map(generate).collect();
    let list = dir.path().join("cases.json");
    fs::write(&list, serde_json::to_vec(&cases).unwrap()).unwrap();

    let mut python = Command::new(neutron_lab::venv().join("bin/python"));
    let output = python.args(["-X", "utf8", "-c", OSLO]).arg(list).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let oslos: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();

    let refused = oslos.iter().filter(|read| **read == "refused").count();
    assert!(oslos.len() == cases.len() && (1..cases.len() / 2).contains(&refused), "{refused}");
    for (case, oslo) in cases.iter().zip(&oslos) {
        let ours = ours(case);
        if ours != *oslo {
            let kept = dir.keep();
            panic!("{}, in {kept:?}:\nours {ours}\noslo {oslo}", json!(case));
        }
    }
}
