//! What a daemon costs, together with its helper processes.

use std::fs;
use std::time::Duration;

use neutron_lab::Node;
use nix::time::{ClockId, clock_getcpuclockid};
use nix::unistd::{Pid, SysconfVar, sysconf};

use crate::timing::when;

/// The servers that a DHCP agent starts. They are the same programs under either agent.
const NOT_HELPERS: [&str; 2] = ["dnsmasq", "haproxy"];

/// The CPU time of a daemon since it started, with that of its helpers, living or ended.
///
/// Living processes are read to the nanosecond, and ended ones to the clock tick.
#[track_caller]
pub(crate) fn cpu(node: &Node, daemon: &str) -> Duration {
    family(node, daemon).iter().filter_map(Process::cpu).sum()
}

/// The CPU time of this program, without its children's.
pub(crate) fn own_cpu() -> Duration {
    ClockId::CLOCK_PROCESS_CPUTIME_ID.now().expect("reading a clock").into()
}

/// The CPU time of a daemon's first thread.
#[track_caller]
pub(crate) fn main_thread_cpu(node: &Node, daemon: &str) -> Duration {
    let stat = fs::read_to_string(format!("/proc/{}/schedstat", node.daemon_pid(daemon)));
    let nanos = stat.ok().and_then(|stat| stat.split(' ').next()?.parse().ok());
    Duration::from_nanos(nanos.expect("the scheduler's statistics"))
}

/// The proportional set size of a daemon and its helpers, in MiB.
#[track_caller]
pub(crate) fn memory(node: &Node, daemon: &str) -> f64 {
    family(node, daemon).iter().filter_map(Process::pss_kib).sum::<u64>() as f64 / 1024.0
}

/// Waits until these daemons together have used under a tenth of a core for `period`.
#[track_caller]
pub(crate) fn wait_quiet(period: Duration, daemons: &[(&Node, &str)]) {
    const STEPS: usize = 4;
    let mut readings = Vec::<Duration>::new();
    when("the daemons to go quiet", period / STEPS as u32, || {
        readings.push(daemons.iter().map(|(node, daemon)| cpu(node, daemon)).sum());
        let window = readings.last_chunk::<{ STEPS + 1 }>();
        window.is_some_and(|[before, .., now]| now.saturating_sub(*before) < period / 10)
    });
}

/// The daemon's process group, which holds helpers that detach, and their descendants.
#[track_caller]
fn family(node: &Node, daemon: &str) -> Vec<Process> {
    assert!(node.is_running(daemon), "{daemon} ended: {}", node.log(daemon));
    let leader = node.daemon_pid(daemon);
    let pids = fs::read_dir("/proc").expect("listing processes");
    let (mut family, mut others): (Vec<_>, Vec<_>) = pids
        .filter_map(|entry| Process::read(entry.ok()?.file_name().to_str()?.parse().ok()?))
        .filter(|process| !NOT_HELPERS.contains(&process.name.as_str()))
        .partition(|process| process.group == leader);
    let mut next = 0;
    while let Some(parent) = family.get(next).map(|process| process.pid) {
        family.extend(others.extract_if(.., |process| process.parent == parent));
        next += 1;
    }
    family
}

/// Its methods return `None` once the process has gone.
#[derive(Debug, PartialEq)]
struct Process {
    pid: u32,
    name: String,
    parent: u32,
    group: u32,
    /// The CPU time of the children that it has waited for.
    children_ticks: u32,
}

impl Process {
    fn read(pid: u32) -> Option<Self> {
        Self::parse(&fs::read_to_string(format!("/proc/{pid}/stat")).ok()?)
    }

    fn parse(stat: &str) -> Option<Self> {
        let (pid, rest) = stat.split_once(" (")?;
        let (name, rest) = rest.rsplit_once(") ")?;
        // Fields are numbered as in proc_pid_stat(5).
        let field = |number: usize| rest.split(' ').nth(number - 3)?.parse::<u32>().ok();
        Some(Self {
            pid: pid.parse().ok()?,
            name: name.to_owned(),
            parent: field(4)?,
            group: field(5)?,
            children_ticks: field(16)? + field(17)?,
        })
    }

    fn cpu(&self) -> Option<Duration> {
        let own = clock_getcpuclockid(Pid::from_raw(self.pid as i32)).ok()?.now().ok()?;
        let hertz = sysconf(SysconfVar::CLK_TCK).ok().flatten().expect("a tick rate");
        Some(Duration::from(own) + Duration::from_secs(self.children_ticks.into()) / hertz as u32)
    }

    fn pss_kib(&self) -> Option<u64> {
        let rollup = fs::read_to_string(format!("/proc/{}/smaps_rollup", self.pid)).ok()?;
        rollup.split_once("\nPss:")?.1.split_whitespace().next()?.parse().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_may_hold_spaces_and_brackets() {
        let stat = "42 (a) (b c) S 7 40 40 0 -1 4194304 90 0 0 0 11 12 300 40 20 0 1 0 5";
        let name = "a) (b c".to_owned();
        let process = Process { pid: 42, name, parent: 7, group: 40, children_ticks: 340 };
        assert_eq!(Process::parse(stat), Some(process));
    }
}
