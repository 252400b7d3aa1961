use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args as _, FromArgMatches};
use tempfile::TempDir;

use super::*;

crate::options! {
    struct Sample {
        DEFAULT {
            /// A path.
            leases: PathBuf = "$state_path/leases",
            /// A number.
            workers: u32 = 4 [alias("DEFAULT", "threads")],
        }
        ovs {
            /// A string.
            name: String = "br-int",
            /// A flag.
            flood: bool = false,
            /// An address.
            local_ip: Option<IpAddr>,
            /// A list.
            types: Vec<String>,
            /// A dictionary.
            mappings: BTreeMap<String, u16>,
            /// A time.
            wait: Duration = 1.5,
        }
    }
}

const PROGRAM: Program = Program::new("neutron-test-agent", &[Sample::DECLARED])
    .with_unsupported(&[Unsupported::ignored("agent", "enable_tunneling", "it is implied")]);

/// Loads files with these contents, named `0`, `1` and so on.
pub(crate) fn load(files: &[&str]) -> Result<Config, ConfigError> {
    let dir = TempDir::new().unwrap();
    let mut args = Args::default();
    fs::create_dir(dir.path().join("empty")).unwrap();
    for (name, text) in files.iter().enumerate() {
        fs::write(dir.path().join(name.to_string()), text).unwrap();
        args = args.config_file(dir.path().join(name.to_string()));
    }
    Config::load_with_environment(&PROGRAM, &args.config_dir(dir.path().join("empty")), [])
}

fn sample(text: &str) -> Sample {
    load(&[text]).unwrap().read().unwrap()
}

/// The error that a file gives, from its line number on.
fn error(text: &str) -> String {
    let read = |config: Config| config.read::<Sample>().and(crate::broker_settings(&config));
    let error = load(&[text]).and_then(read).unwrap_err().to_string();
    error.split_once("/0:").unwrap().1.to_owned()
}

/// Loads a command line in a home directory that holds `files`.
fn load_at_home(files: &[(&str, &str)], line: &str, variables: &[(&str, &str)]) -> Config {
    let home = TempDir::new().unwrap();
    for (name, text) in files {
        let path = home.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("[DEFAULT]\n{text}")).unwrap();
    }
    let command = Args::augment_args(clap::Command::new("test").no_binary_name(true));
    let args = Args::from_arg_matches(&command.get_matches_from(line.split_whitespace())).unwrap();
    let home = [("HOME", home.path().to_str().unwrap())];
    let variables = variables.iter().chain(&home).map(|&(k, v)| (k.to_owned(), v.to_owned()));
    Config::load_with_environment(&PROGRAM, &args, variables).unwrap()
}

#[test]
fn defaults_are_substituted_and_typed() {
    let read = sample("[DEFAULT]\nstate_path = /srv");
    assert_eq!(read.leases, Path::new("/srv/leases"));
    assert_eq!((read.workers, read.flood, read.local_ip), (4, false, None));
    assert_eq!(read.wait, Duration::from_millis(1500));
    assert!(read.types.is_empty() && read.mappings.is_empty());
}

#[test]
fn the_oddities_of_real_files_are_read() {
    let read = sample(
        "\u{feff}[DEFAULT]\r\nworkers=1_000\r\n[default]\r\nworkers = 9\r\n[empty]\r\n[OVS]\r\n\
         ; comment\r\nlocal_ip  =  \"10.0.0.1\"\r\nflood: True\r\nFlood = no\r\n\
         types = vxlan ,\r\n\t gre,\r\nmappings = a:1, b : 2\r\nname = x # kept\r\nother = $nope",
    );
    assert_eq!((read.workers, read.flood), (1000, true));
    assert_eq!(read.local_ip, Some([10, 0, 0, 1].into()));
    assert_eq!(read.types, ["vxlan", "gre"]);
    assert_eq!(read.mappings, [("a".into(), 1), ("b".into(), 2)].into());
    assert_eq!(read.name, "x # kept");
}

#[test]
fn references_look_in_the_group_and_then_in_default() {
    let read = sample("[ovs]\nname = ${workers}x $wait ${OVS.flood} [$local_ip] $$a \\$b $1 ${ $");
    assert_eq!(read.name, "4x 1.5 false [] $a $b $1 ${ $");
}

#[test]
fn a_later_file_wins_under_either_name() {
    let workers = |files: &[&str]| load(files).unwrap().read::<Sample>().unwrap().workers;
    assert_eq!(workers(&["[DEFAULT]\nworkers = 1\nthreads = 2"]), 1);
    assert_eq!(workers(&["[DEFAULT]\nworkers = 1", "[DEFAULT]\nthreads = 2"]), 2);
}

#[test]
fn files_directories_flags_and_variables_apply_in_oslos_order() {
    let files = [
        (".neutron/neutron.conf", "state_path = default-file"),
        (".neutron/neutron-test-agent.conf.d/x.conf", "log_file = default-dir"),
        ("f", "state_path = file"),
        ("d/a.conf", "state_path = a"),
        ("d/b.conf", "state_path = dir"),
        ("d/c.ini", "state_path = not-conf"),
        ("d/.hidden.conf", "broken"),
    ];
    let variable = [("OS_DEFAULT__STATE_PATH", "variable")];
    for (line, variables, state_path, log_file) in [
        ("", &[][..], "default-file", "default-dir"),
        ("--config-file=~/f", &[], "file", "default-dir"),
        ("--config-file ~/f --config-dir ~/d", &[], "dir", ""),
        ("--config-dir ~/d --config-file ~/f", &[], "file", ""),
        ("--config-file ~/f --state_path flag --log-file=", &[], "flag", ""),
        ("--state_path flag --config-file ~/f", &[], "file", "default-dir"),
        ("--config-file ~/f", &variable, "variable", "default-dir"),
        ("--config-file /dev/null --state_path flag", &variable, "flag", "default-dir"),
    ] {
        let config = load_at_home(&files, line, variables);
        let get = |name| config.get::<String, _>("DEFAULT", name).unwrap();
        assert_eq!([get("state_path"), get("log_file")], [state_path, log_file], "{line}");
    }
    for (line, debug) in [("--nodebug -d", true), ("--debug --nodebug", false)] {
        assert_eq!(load_at_home(&files, line, &[]).get::<bool, _>("DEFAULT", "debug"), Ok(debug));
    }
}

#[test]
fn an_error_is_one_line_that_gives_its_place() {
    for (text, expected) in [
        ("a = b", "1: a section such as [DEFAULT] must come first"),
        ("[ovs\n", "1: a section header must end with ]"),
        ("[ovs]\n\nhunter2", "3: expected key = value"),
        ("[ovs]\na = b\n#\n c", "4: the line is indented, but continues no value"),
        ("[ovs]\nflood = maybe", "2: [ovs] flood: \"maybe\" is not true or false"),
        ("[ovs]\nflood =", "2: [ovs] flood: it needs a value"),
        ("[ovs]\nmappings = a:1,a:2", "2: [ovs] mappings: the key \"a\" is given twice"),
        ("[ovs]\nwait = 1e30", "2: [ovs] wait: \"1e30\" is not a number of seconds"),
        ("[ovs]\nname = $nope", "2: [ovs] name: $nope names no option"),
        ("[ovs]\nname = $name$name", "2: [ovs] name: its $references form a loop"),
        ("[DEFAULT]\nthreads = -1", "2: [DEFAULT] workers: \"-1\" is not valid"),
        ("[DEFAULT]\nuse_namespaces = False", "2: [DEFAULT] use_namespaces: not supported"),
    ] {
        assert!(error(text).starts_with(expected), "{text:?} gave {}", error(text));
    }
    load(&["[DEFAULT]\nuse_namespaces = True"]).unwrap();
}

#[test]
fn each_limit_can_be_reached_but_not_passed() {
    type File = fn(usize) -> String;
    let cases: [(usize, File, &str); 5] = [
        (sources::MAX_FILE_SIZE, |n| "#".repeat(n), " the file is over 4 MiB"),
        (ini::MAX_ASSIGNMENTS, |n| format!("[x]\n{}", "a=\n".repeat(n)), "over 10,000 options"),
        (MAX_VALUE_SIZE, |n| format!("[ovs]\nname = {}", "x".repeat(n)), "over 64 KiB"),
        (MAX_REFERENCES, |n| format!("[ovs]\nname = {}", "$flood".repeat(n)), "or are over 100"),
        (63, |n| format!("[ovs]\na = {}\nname = {}", "x".repeat(1024), "$a".repeat(n)), "64 KiB"),
    ];
    for (limit, file, expected) in cases {
        sample(&file(limit));
        assert!(error(&file(limit + 1)).contains(expected), "{expected}");
    }

    let load = |args: &Args| Config::load_with_environment(&PROGRAM, args, []).map(drop);
    let dir = TempDir::new().unwrap();
    let endless = Args::default().config_file("/dev/zero").config_dir(dir.path());
    assert!(load(&endless).unwrap_err().to_string().ends_with("over 4 MiB"));

    let crowded = Args::default().config_file("/dev/null").config_dir(dir.path());
    let add = |n: usize| fs::write(dir.path().join(format!("{n}.conf")), "").unwrap();
    (1..=sources::MAX_FILES_IN_DIRECTORY).for_each(add);
    assert_eq!(load(&crowded), Ok(()));
    add(0);
    assert!(load(&crowded).unwrap_err().to_string().ends_with("over 256 *.conf files"));
}

#[test]
fn no_error_shows_a_secret() {
    for text in [
        "[DEFAULT]\ntransport_url = rabbit://u:a$hunter2@h",
        "[DEFAULT]\nworkers = 1\n transport_url = rabbit://u:hunter2@h",
        "[DEFAULT]\nworkers = 1\n transport_url = rabbit://u:$hunter2@h",
        "[DEFAULT]\ntransport_url = hunter2\nworkers = $transport_url",
        "[nova]\npassword = hunter2\n[ovs]\nflood = ${nova.password}",
    ] {
        assert!(!error(text).contains("hunter2"), "{}", error(text));
    }
}

#[test]
fn an_obsolete_option_warns_once() {
    let file = "[AGENT]\nenable_tunneling = True\nunknown = 1";
    let warnings = load(&[file, file]).unwrap().warnings();
    assert_eq!(warnings.len(), 1);
    assert!(warnings[0].ends_with("/1:2: [agent] enable_tunneling is ignored: it is implied"));
}

#[test]
fn habits_from_other_dialects_are_read_as_oslo_does_but_warned_of() {
    let config = load(&["[ovs]\nFlood = true\nname = br0 # the bridge"]).unwrap();
    let Sample { flood, name, .. } = config.read().unwrap();
    assert_eq!((flood, name.as_str()), (false, "br0 # the bridge"));
    let [comment, case] = config.warnings().try_into().unwrap();
    assert!(comment.ends_with(":3: [ovs] name includes what follows # or ; on its line"));
    assert!(case.ends_with(":2: ignored; did you mean [ovs] flood?"));

    for (text, expected) in [
        ("[default]\nworkers = 1", "did you mean [DEFAULT] workers?"),
        ("[ DEFAULT ]\nworkers = 1", "did you mean [DEFAULT] workers?"),
        ("[DEFAULT]\nwrokers = 1", "did you mean [DEFAULT] workers?"),
        ("[DEFUALT]\nworkers = 1", "did you mean [DEFAULT] workers?"),
        ("[DEFAULT]\ntransport-url = x", "did you mean [DEFAULT] transport_url?"),
        ("[OVS ]\nflood = true", "did you mean [ovs] flood?"),
        ("[ovs]\nname = br0\t; the bridge", "follows # or ; on its line"),
        ("[ovs]\nname = br0\n  ; the bridge", "follows # or ; on its line"),
    ] {
        let [warning] = load(&[text]).unwrap().warnings().try_into().expect(text);
        assert!(warning.ends_with(expected), "{warning}");
    }
    assert_eq!(load(&["[OVS]\nname = a#b;c\n[other]\nFlood = 1"]).unwrap().warnings(), [""; 0]);
    assert_eq!(
        load(&["[DEFAULT]\napi_workers = 1\n[ovn]\nflood = 1"]).unwrap().warnings(),
        [""; 0]
    );
}
