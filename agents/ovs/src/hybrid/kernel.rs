//! Reading and writing the kernel's rules and sets, through the programs that come with them.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use agent_pipeline::firewall::Family;
use agent_pipeline::firewall::iptables::{Netfilter, Step, unlisted_table};
use net_support::process::{Finished, Limits, Running};
use tokio::process::Command;
use tokio::time::timeout;

use super::Error;
use super::conntrack::{self, Edit, Entry};

/// For one run of a program, or one pass over the connection tracker.
const DEADLINE: Duration = Duration::from_secs(60);
/// How long the older iptables waits for its lock, in seconds.
const LOCK_WAIT: &str = "--wait=30";
/// What iptables prints when it does not get that lock. The exit status is the same as for a
/// refused rule.
const LOCK_COMPLAINTS: [&str; 2] = ["xtables lock", "can't open lock file"];
/// The limit on output is some two million rules, or four million set entries.
const LIMITS: Limits = Limits { deadline: DEADLINE, stdout: Some(256 << 20), stderr: 400 };

#[derive(Debug, Clone, Default)]
pub(super) struct Kernel {
    /// Where the programs are, if not on the `PATH`.
    pub(super) programs: PathBuf,
}

impl Kernel {
    /// Without `needs_ipset`, a host that lacks the program simply has no sets.
    pub(super) async fn read(&self, needs_ipset: bool) -> Result<Netfilter, Error> {
        let mut rules = Vec::new();
        for family in families() {
            let program = family.pick("iptables-save", "ip6tables-save");
            let saved = self.run(program, &[], "").await?;
            if let Some(table) = unlisted_table(&saved) {
                return Err(Error::Unreadable { program, table });
            }
            rules.push((family, saved));
        }
        let sets = match self.run("ipset", &["save"], "").await {
            Err(_) if !needs_ipset => String::new(),
            result => result?,
        };
        // Without this file, iptables has no names from it to print either.
        let protocols = std::fs::read_to_string("/etc/protocols").unwrap_or_default();
        Ok(Netfilter::read(&rules, &sets, &protocols))
    }

    /// Each family's rules, with their counters.
    pub(super) async fn counters(&self) -> Result<Vec<String>, Error> {
        let mut listings = Vec::new();
        for family in families() {
            let program = family.pick("iptables-save", "ip6tables-save");
            listings.push(self.run(program, &["--counters"], "").await?);
        }
        Ok(listings)
    }

    pub(super) async fn run_steps(&self, steps: &[Step]) -> Result<(), Error> {
        for step in steps {
            let (program, arguments, input): (_, &[&str], _) = match step {
                Step::FlushZones(zones) => {
                    revise(zones, |_| Some(Edit::Delete)).await?;
                    continue;
                }
                Step::Sets(input) => ("ipset", &["restore"], input),
                Step::Rules(family, input) => {
                    let program = family.pick("iptables-restore", "ip6tables-restore");
                    (program, &["--noflush", LOCK_WAIT], input)
                }
            };
            self.run(program, arguments, input).await?;
        }
        Ok(())
    }

    async fn run(
        &self,
        program: &'static str,
        arguments: &[&str],
        input: &str,
    ) -> Result<String, Error> {
        let cannot_run = |source| Error::Run { program, source };
        let mut command = Command::new(self.programs.join(program));
        command.args(arguments).env("LC_ALL", "C").kill_on_drop(true);
        let running = Running::start(&mut command, input.as_bytes(), LIMITS).map_err(cannot_run)?;
        let Finished { status, stdout, stderr, .. } = running.finish().await.map_err(cannot_run)?;
        if status.success() {
            return Ok(stdout);
        }
        let complaint =
            format!("{} ({status})", Vec::from_iter(stderr.split_whitespace()).join(" "));
        // Being killed, or kept from the lock, says nothing about the input.
        if status.code().is_none() || LOCK_COMPLAINTS.iter().any(|text| complaint.contains(text)) {
            return Err(cannot_run(io::Error::other(complaint)));
        }
        Err(Error::Refused { program, complaint })
    }
}

pub(super) async fn revise(
    zones: &BTreeSet<u16>,
    decide: impl FnMut(&Entry) -> Option<Edit>,
) -> Result<(), Error> {
    within_deadline(conntrack::revise(zones, decide)).await.map_err(Error::Conntrack)
}

/// Makes Linux bridges pass their packets to iptables. Returns whether a setting had to change.
///
/// The first `physdev` rule makes the kernel load the module that has these settings.
pub(super) fn enable_bridge_netfilter() -> Result<bool, Error> {
    let mut changed = false;
    for family in families() {
        let name = family.pick("bridge-nf-call-iptables", "bridge-nf-call-ip6tables");
        let path = Path::new("/proc/sys/net/bridge").join(name);
        if !std::fs::read_to_string(&path).is_ok_and(|value| value.trim() == "1") {
            std::fs::write(&path, "1").map_err(|source| Error::BridgeNetfilter { name, source })?;
            changed = true;
        }
    }
    Ok(changed)
}

/// A kernel without IPv6 has no tables for it.
fn families() -> impl Iterator<Item = Family> {
    let ipv6 = Path::new("/proc/sys/net/ipv6").exists();
    Family::BOTH.into_iter().filter(move |family| family.pick(true, ipv6))
}

pub(super) async fn within_deadline<T>(work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    let late = || io::Error::new(io::ErrorKind::TimedOut, format!("not done after {DEADLINE:?}"));
    timeout(DEADLINE, work).await.unwrap_or_else(|_| Err(late()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn trouble_with_the_lock_is_not_blamed_on_the_rules() {
        for (words, refused) in [
            ("Another app is currently holding the xtables lock. Stopped waiting", false),
            ("Fatal: can't open lock file /run/xtables.lock: Read-only file system", false),
            ("line 3: RULE_APPEND failed (Invalid argument)", true),
        ] {
            let error = Kernel::default().run("sh", &["-c", "cat >&2; exit 4"], words).await;
            assert_eq!(matches!(error.unwrap_err(), Error::Refused { .. }), refused, "{words}");
        }
    }

    #[tokio::test]
    async fn a_long_complaint_is_cut_short() {
        let script = "printf '%0200000d' 0 >&2; exit 2";
        let error = Kernel::default().run("sh", &["-c", script], "").await.unwrap_err();
        let kept = "0".repeat(LIMITS.stderr as usize);
        assert_eq!(error.to_string(), format!("sh failed: {kept} (exit status: 2)"));
    }
}
