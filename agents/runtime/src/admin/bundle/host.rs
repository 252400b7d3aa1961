//! The host's own state, and the daemon's log.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use net_support::process::{Limits, Running};
use nix::libc::{O_NOFOLLOW, O_NONBLOCK};
use tokio::process::Command;
use tokio::task::JoinSet;

use super::Contents;
use crate::config::mask_log_line;
use crate::logging::LogOptions;
use crate::{Args, Config, Program};

const LIMITS: Limits =
    Limits { deadline: Duration::from_secs(10), stdout: Some(256 << 20), stderr: 1024 };
const LOG_BYTES: u64 = 4 << 20;
const JOURNAL_LINES: &str = "20000";

const FILES: [(&str, &str); 2] =
    [("versions/kernel.txt", "/proc/version"), ("versions/system.txt", "/etc/os-release")];

/// Each file, and the command that fills it.
const COMMANDS: [(&str, &[&str]); 10] = [
    ("host/links.txt", &["ip", "-details", "-statistics", "link"]),
    ("host/addresses.txt", &["ip", "address"]),
    ("host/routes.txt", &["ip", "route", "show", "table", "all"]),
    ("host/namespaces.txt", &["ip", "netns"]),
    ("host/iptables.txt", &["iptables-save", "--counters"]),
    ("host/ip6tables.txt", &["ip6tables-save", "--counters"]),
    ("host/ipsets.txt", &["ipset", "save"]),
    ("versions/iptables.txt", &["iptables", "--version"]),
    ("versions/dnsmasq.txt", &["dnsmasq", "--version"]),
    ("versions/haproxy.txt", &["haproxy", "-v"]),
];

pub(super) async fn gather(program: &Program, config: Option<&Config>, args: &Args) -> Contents {
    let mut contents = Contents::default();
    let mut runs = JoinSet::new();
    for (name, command) in COMMANDS {
        runs.spawn(async move { (name, run(command).await) });
    }
    for (name, path) in FILES {
        contents.add(name, fs::read_to_string(path));
    }
    let options = config.and_then(|config| config.read::<LogOptions>().ok());
    let log = match options.and_then(|options| options.file(program.name)) {
        Some((_, file)) => {
            tail(&args.reach(&file)).map_err(|it| format!("{}: {it}", file.display()))
        }
        None => journal(program).await,
    };
    let masked = |log: String| log.lines().map(|line| mask_log_line(line) + "\n").collect();
    contents.add("log.txt", log.map(masked));
    for (name, output) in runs.join_all().await {
        contents.add(name, output);
    }
    contents
}

async fn run(words: &[&str]) -> Result<String, String> {
    let program = words[0];
    let finished = match Running::start(Command::new(program).args(&words[1..]), b"", LIMITS) {
        Ok(running) => running.finish().await,
        Err(error) => Err(error),
    };
    match finished {
        Ok(finished) if finished.status.success() => Ok(finished.stdout),
        Ok(finished) => Err(format!("{program} failed: {}", finished.stderr.trim())),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            Err(format!("{program} is not installed"))
        }
        Err(error) => Err(format!("{program}: {error}")),
    }
}

/// The last whole lines of a log. The daemon's user could make a link of it, to a file of root's.
fn tail(path: &Path) -> io::Result<String> {
    let mut file = File::options().read(true).custom_flags(O_NOFOLLOW | O_NONBLOCK).open(path)?;
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let start = file.seek(SeekFrom::Start(metadata.len().saturating_sub(LOG_BYTES)))?;
    let mut bytes = Vec::new();
    file.take(LOG_BYTES).read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    Ok(text.split_inclusive('\n').skip(usize::from(start > 0)).collect())
}

async fn journal(program: &Program) -> Result<String, String> {
    let command = ["journalctl", "--quiet", "--output", "cat", "--lines", JOURNAL_LINES, "-t"];
    let cause = match run(&[&command[..], &[program.name]].concat()).await {
        Ok(log) if !log.is_empty() => return Ok(log),
        Ok(_) => "the journal has none of its lines".into(),
        Err(cause) => cause,
    };
    Err(format!("the agent has no log file, and {cause}"))
}
