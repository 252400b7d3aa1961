//! Drives `tests/python/oslo_peer.py`, a plain oslo.messaging process.

use std::process::Stdio;

use neutron_lab::venv;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use crate::support::soon;

pub(crate) struct Peer {
    commands: ChildStdin,
    answers: Lines<BufReader<ChildStdout>>,
    _process: Child,
}

impl Peer {
    /// Starts the peer in the calling thread's network namespace.
    pub(crate) fn start(url: &str) -> Self {
        let mut process = Command::new(venv().join("bin/python"))
            .args([concat!(env!("CARGO_MANIFEST_DIR"), "/python/oslo_peer.py"), url])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        // The test harness shows this only for a test that fails.
        let mut log = BufReader::new(process.stderr.take().unwrap()).lines();
        tokio::spawn(async move {
            while let Ok(Some(line)) = log.next_line().await {
                eprintln!("peer: {line}");
            }
        });
        let answers = BufReader::new(process.stdout.take().unwrap()).lines();
        Self { commands: process.stdin.take().unwrap(), answers, _process: process }
    }

    /// Runs a command, and returns the whole answer.
    pub(crate) async fn attempt(&mut self, command: Value) -> Value {
        self.commands.write_all(format!("{command}\n").as_bytes()).await.unwrap();
        let answer = soon("the peer's answer", self.answers.next_line()).await;
        serde_json::from_str(&answer.unwrap().expect("a live peer")).unwrap()
    }

    /// Runs a command that must succeed, and returns its result.
    pub(crate) async fn run(&mut self, command: Value) -> Value {
        let answer = self.attempt(command).await;
        answer.get("ok").unwrap_or_else(|| panic!("the peer failed: {answer}")).clone()
    }
}
