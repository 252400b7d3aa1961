//! One machine of the lab.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::ops::Deref;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{env, thread};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, Uid};

use crate::namespace::{Shell, bash, quote};
use crate::scratch::Scratch;
use crate::wait::{eventually, poll};

/// The node's first process. It reaps orphans until its standard input closes, which happens
/// however its owner ends, and the kernel then kills everything else in the PID namespace. A line
/// that comes before then is a command that takes over the job.
const INIT: &str = r#"
hostname "$NODE"
ip link set lo up
mount -t tmpfs -o mode=755 run /run
mount -t tmpfs shm /dev/shm
mount -t sysfs sys /sys
mkdir /run/lab /run/lock /run/netns /run/openvswitch
mount --bind /run/netns /run/netns
mount --make-shared /run/netns
echo "127.0.0.1 localhost $NODE" > /run/lab/hosts
: > /run/lab/resolv.conf
for file in hosts resolv.conf; do
    if [ -e /etc/$file ]; then mount --bind /run/lab/$file /etc/$file; fi
done
printf '#!/bin/sh\nif [ "$1" = bound ]; then /usr/bin/env; fi\n' > /run/lab/print-lease
chmod +x /run/lab/print-lease
echo ready
eval "$(head --lines 1)"
exit
"#;

/// Holds the node's folder in the process that [`inside_node`] starts.
const INSIDE_VARIABLE: &str = "NEUTRON_LAB_INSIDE";

/// A machine with network, mount, PID and UTS namespaces of its own, a private `/run`, and no
/// link to anywhere. Clones are the same machine, which ends with the last of them.
///
/// It dereferences to a [`Shell`], for running commands.
#[derive(Clone)]
pub struct Node(Arc<Inner>);

struct Inner {
    name: String,
    dir: PathBuf,
    pid: u32,
    shell: Shell,
    daemons: Mutex<BTreeMap<String, Daemon>>,
    /// `None` when another process owns the node.
    owned: Option<(Child, Arc<Scratch>)>,
}

struct Daemon {
    command: String,
    child: Child,
    /// Where this run's output begins in the log.
    log_start: usize,
}

impl Node {
    /// Boots a node with this host name.
    pub fn new(name: &str) -> Self {
        assert!(Uid::effective().is_root(), "the lab makes namespaces, so it needs root");
        let scratch = Scratch::current();
        let dir = (1..)
            .map(|n| scratch.path().join(if n == 1 { name.into() } else { format!("{name}-{n}") }))
            .find(|dir| !dir.exists())
            .expect("an endless supply of names");
        fs::create_dir(&dir).expect("making the node's folder");

        let flags = "--net --mount --pid --uts --fork --kill-child --mount-proc";
        let mut holder = bash(&format!("exec unshare {flags} bash --norc -ec {}", quote(INIT)))
            .env("NODE", name)
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("running bash");
        let mut said = String::new();
        let mut output = BufReader::new(holder.stdout.take().expect("a piped output"));
        output.read_line(&mut said).expect("reading from the node");
        assert_eq!(said, "ready\n", "node {name} could not set up its namespaces");
        let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", holder.id()));
        let pid = children.expect("listing children").trim().parse().expect("one child");
        Self::assemble(name, pid, dir, Some((holder, scratch)))
    }

    /// A handle on a node that another process owns.
    pub(crate) fn attach(name: &str, pid: u32, dir: PathBuf) -> Self {
        Self::assemble(name, pid, dir, None)
    }

    fn assemble(name: &str, pid: u32, dir: PathBuf, owned: Option<(Child, Arc<Scratch>)>) -> Self {
        let (name, shell) = (name.to_owned(), Shell::of_process(pid));
        Self(Arc::new(Inner { name, dir, pid, shell, daemons: Mutex::default(), owned }))
    }

    /// The host name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The folder for this node's logs and state. It has the same path inside and outside.
    pub fn dir(&self) -> &Path {
        &self.0.dir
    }

    /// The id of the node's first process.
    pub fn pid(&self) -> u32 {
        self.0.pid
    }

    /// The way from outside to an absolute path of the node, such as one under its `/run`.
    pub fn path(&self, inside: &str) -> PathBuf {
        PathBuf::from(format!("/proc/{}/root{inside}", self.0.pid))
    }

    /// Writes a file in [`Node::dir`] and returns its path.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.dir().join(name);
        fs::create_dir_all(path.parent().expect("a folder")).expect("making a folder");
        fs::write(&path, content).unwrap_or_else(|error| panic!("cannot write {name}: {error}"));
        path
    }

    /// The shell of a namespace that `ip netns` lists on this node.
    #[track_caller]
    pub fn in_netns(&self, name: &str) -> Shell {
        self.with_netns(crate::Netns::open(self.path(&format!("/run/netns/{name}"))))
    }

    /// Joins this node's Linux `bridge` to `other` with a veth pair, whose ends are `near` here
    /// and `far` there. The far end has no IPv6, and so is silent.
    #[track_caller]
    pub(crate) fn cable(&self, near: &str, bridge: &str, other: &Node, far: &str) {
        // This runs in the caller's PID namespace, the only one where both nodes have an id.
        let add = format!(
            "ip link add {near} up master {bridge} type veth peer {far} netns {}",
            other.pid()
        );
        let status = self.netns().enter(|| bash(&add).status()).expect("running bash");
        assert!(status.success(), "`{add}` failed");
        other.sh(&format!(
            "echo 1 > /proc/sys/net/ipv6/conf/{far}/disable_ipv6; ip link set {far} up"
        ));
    }

    /// Has the node's first process run one line of shell.
    pub(crate) fn tell_init(&self, line: &str) {
        let input = self.0.owned.as_ref().and_then(|(holder, _)| holder.stdin.as_ref());
        writeln!(input.expect("a node of this process"), "{line}").expect("writing to the node");
    }

    /// Keeps this node's logs, and those beside them, as a panic would.
    pub fn keep_logs(&self) {
        if let Some((_, scratch)) = &self.0.owned {
            scratch.keep();
        }
    }

    /// Starts one command as the daemon `name`, with its output appended to `NAME.log`.
    #[track_caller]
    pub fn start(&self, name: &str, command: &str) {
        assert!(!self.is_running(name), "{name} already runs on {}", self.name());
        let log = File::options().create(true).append(true).open(self.log_path(name));
        let log = log.expect("opening a log");
        let log_start = log.metadata().expect("measuring a log").len() as usize;
        let child = self.spawn(
            bash(&format!("exec {command}"))
                .env("HOME", self.dir())
                .process_group(0)
                .stdin(Stdio::null())
                .stdout(log.try_clone().expect("sharing a log"))
                .stderr(log),
        );
        let daemon = Daemon { command: command.to_owned(), child, log_start };
        self.daemons().insert(name.to_owned(), daemon);
    }

    /// Starts a stopped daemon with the command that it last had.
    #[track_caller]
    pub fn start_again(&self, name: &str) {
        self.start(name, &self.with_daemon(name, |daemon| daemon.command.clone()));
    }

    /// Whether the daemon was started and has not ended.
    pub fn is_running(&self, name: &str) -> bool {
        self.daemons().get_mut(name).is_some_and(|daemon| daemon.status().is_none())
    }

    /// The daemon's process id, as the caller sees it.
    #[track_caller]
    pub fn daemon_pid(&self, name: &str) -> u32 {
        self.with_daemon(name, |daemon| daemon.child.id())
    }

    /// Signals the daemon alone, if it still runs.
    #[track_caller]
    pub fn signal(&self, name: &str, signal: Signal) {
        if let Some(pid) = self.with_daemon(name, Daemon::live_pid) {
            kill(pid, signal).expect("signalling a daemon");
        }
    }

    /// Signals the daemon and the workers in its process group, if it still runs.
    #[track_caller]
    pub fn signal_group(&self, name: &str, signal: Signal) {
        if let Some(pid) = self.with_daemon(name, Daemon::live_pid) {
            killpg(pid, signal).expect("signalling a daemon");
        }
    }

    /// Waits for the daemon to end.
    #[track_caller]
    pub fn wait_exit(&self, name: &str) -> ExitStatus {
        eventually(&format!("{name} to exit"), || self.with_daemon(name, Daemon::status))
    }

    /// Stops the daemon as a service manager would: `signal`, then SIGKILL after 15 s.
    #[track_caller]
    pub fn stop(&self, name: &str, signal: Signal) -> ExitStatus {
        self.signal(name, signal);
        if poll(Duration::from_secs(15), || !self.is_running(name)).is_none() {
            self.signal(name, Signal::SIGKILL);
        }
        self.wait_exit(name)
    }

    /// Stops the daemon and starts it again.
    #[track_caller]
    pub fn restart(&self, name: &str, signal: Signal) {
        self.stop(name, signal);
        self.start_again(name);
    }

    /// What the daemon has printed since it was last started.
    #[track_caller]
    pub fn log(&self, name: &str) -> String {
        let start = self.with_daemon(name, |daemon| daemon.log_start);
        let log = fs::read(self.log_path(name)).expect("reading a log");
        String::from_utf8_lossy(&log[start..]).into_owned()
    }

    /// Waits for a line of [`Node::log`] that contains `text`, and returns it.
    #[track_caller]
    pub fn wait_log(&self, name: &str, text: &str) -> String {
        eventually(&format!("{text:?} in the log of {name} on {}", self.name()), || {
            self.log(name).lines().find(|line| line.contains(text)).map(str::to_owned)
        })
    }

    pub(crate) fn log_path(&self, name: &str) -> PathBuf {
        self.dir().join(format!("{name}.log"))
    }

    fn daemons(&self) -> MutexGuard<'_, BTreeMap<String, Daemon>> {
        self.0.daemons.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[track_caller]
    fn with_daemon<T>(&self, name: &str, work: impl FnOnce(&mut Daemon) -> T) -> T {
        match self.daemons().get_mut(name) {
            Some(daemon) => work(daemon),
            None => panic!("this process never started {name} on {}", self.name()),
        }
    }
}

impl Deref for Node {
    type Target = Shell;

    fn deref(&self) -> &Shell {
        &self.0.shell
    }
}

impl Daemon {
    fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("checking on a daemon")
    }

    fn live_pid(&mut self) -> Option<Pid> {
        self.status().is_none().then(|| Pid::from_raw(self.child.id() as i32))
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if let Some((holder, _)) = &mut self.owned {
            drop(holder.stdin.take());
        }
        for daemon in self.daemons.get_mut().unwrap_or_else(PoisonError::into_inner).values_mut() {
            let _ = daemon.child.kill().and_then(|()| daemon.child.wait());
        }
        // The first process lingers while a child that a test spawned is unreaped, so this wait,
        // which lets files settle before they are removed, has a limit.
        if let Some((holder, _)) = &mut self.owned {
            poll(Duration::from_secs(3), || !matches!(holder.try_wait(), Ok(None)));
        }
    }
}

/// Runs the calling test again as a process inside a new node, and there calls `body`.
///
/// This is for code that itself makes namespaces, devices and processes. It must be the whole
/// of the test, since anything before it runs twice.
#[track_caller]
pub fn inside_node(body: impl FnOnce(&Node)) {
    const NAME: &str = "node";
    const PASSED: &str = "passed";
    if let Some(dir) = env::var_os(INSIDE_VARIABLE) {
        let node = Node::attach(NAME, 1, dir.into());
        body(&node);
        node.write(PASSED, "");
        return;
    }
    let node = Node::new(NAME);
    let test = thread::current().name().expect("a test's thread").to_owned();
    let log = File::create(node.log_path("test")).expect("opening a log");
    let mut command = Command::new(env::current_exe().expect("the test's path"));
    command
        .args(["--exact", &test, "--nocapture"])
        .env(INSIDE_VARIABLE, node.dir())
        .stdin(Stdio::null())
        .stdout(log.try_clone().expect("sharing a log"))
        .stderr(log);
    let status = node.spawn(&mut command).wait().expect("waiting for the test");
    print!("{}", fs::read_to_string(node.log_path("test")).unwrap_or_default());
    assert!(status.success() && node.dir().join(PASSED).exists(), "{test} failed in its node");
}
