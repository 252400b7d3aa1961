//! One run of a program, with input, a deadline and bounded output.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use nix::sys::memfd::{MFdFlags, memfd_create};
use tokio::process::{Child, Command};
use tokio::time::{Instant, timeout};

/// How often the output's size and the deadline are checked.
const CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// A program that writes more than this to standard error is killed.
const MAX_STDERR: u64 = 64 << 20;

/// What a program is allowed.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// The program is killed after this time.
    pub deadline: Duration,
    /// The program is killed if it prints more bytes than this. With `None`, output is discarded.
    pub stdout: Option<u64>,
    /// How many bytes of standard error are kept.
    pub stderr: u64,
}

/// How a program ended, and what it printed.
#[derive(Debug)]
#[non_exhaustive]
pub struct Finished {
    /// The exit status.
    pub status: ExitStatus,
    /// All of standard output, unless that was discarded.
    pub stdout: String,
    /// The start of standard error.
    pub stderr: String,
}

/// A program that has been started.
///
/// Its standard streams are files in memory. Unlike pipes, these never fill up, and a daemon that
/// the program leaves behind can keep them open without holding up [`finish`](Self::finish).
#[derive(Debug)]
pub struct Running {
    child: Child,
    stdout: File,
    stderr: File,
    limits: Limits,
}

impl Running {
    /// Starts `command` from the calling thread, whose namespaces and capabilities it inherits.
    pub fn start(command: &mut Command, input: &[u8], limits: Limits) -> io::Result<Self> {
        let file = |name: &str| memfd_create(name, MFdFlags::MFD_CLOEXEC).map(File::from);
        let (stdin, stdout, stderr) = (file("stdin")?, file("stdout")?, file("stderr")?);
        stdin.write_all_at(input, 0)?;
        let output =
            if limits.stdout.is_some() { stdout.try_clone()?.into() } else { Stdio::null() };
        let child = command.stdin(stdin).stdout(output).stderr(stderr.try_clone()?).spawn()?;
        Ok(Self { child, stdout, stderr, limits })
    }

    /// Waits for the program's end. A program that passes a limit is killed, and gives an error.
    pub async fn finish(mut self) -> io::Result<Finished> {
        let start = Instant::now();
        loop {
            let ended = timeout(CHECK_INTERVAL, self.child.wait()).await.ok().transpose()?;
            let waited = if ended.is_some() { Duration::ZERO } else { start.elapsed() };
            if let Err(error) = self.check(waited) {
                // This fails only if the program has ended.
                let _ = self.child.kill().await;
                return Err(error);
            }
            if let Some(status) = ended {
                let stderr = read(&self.stderr, self.limits.stderr)?;
                return Ok(Finished { status, stdout: read(&self.stdout, u64::MAX)?, stderr });
            }
        }
    }

    fn check(&self, waited: Duration) -> io::Result<()> {
        let Limits { deadline, stdout, .. } = self.limits;
        for (file, limit) in [(&self.stdout, stdout.unwrap_or(0)), (&self.stderr, MAX_STDERR)] {
            if file.metadata()?.len() > limit {
                return Err(io::Error::other(format!("printed more than {limit} bytes")));
            }
        }
        if waited > deadline {
            let late = format!("did not finish in {deadline:?}");
            return Err(io::Error::new(io::ErrorKind::TimedOut, late));
        }
        Ok(())
    }
}

fn read(file: &File, limit: u64) -> io::Result<String> {
    let mut bytes = vec![0; file.metadata()?.len().min(limit) as usize];
    file.read_exact_at(&mut bytes, 0)?;
    Ok(String::from_utf8(bytes).unwrap_or_else(|it| String::from_utf8_lossy(it.as_bytes()).into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: Limits = Limits { deadline: Duration::from_secs(60), stdout: Some(8), stderr: 3 };

    async fn run(script: &str, limits: Limits) -> io::Result<Finished> {
        Running::start(Command::new("sh").args(["-c", script]), b"12345678", limits)?.finish().await
    }

    #[tokio::test]
    async fn output_is_whole_and_standard_error_is_cut_short() {
        let done = run("cat; printf 'abc%0200000d' 0 >&2; exit 4", LIMITS).await.unwrap();
        assert_eq!(
            (done.status.code(), &*done.stdout, &*done.stderr),
            (Some(4), "12345678", "abc")
        );
        let done = run("cat; echo more", Limits { stdout: None, ..LIMITS }).await.unwrap();
        assert_eq!((done.status.success(), &*done.stdout), (true, ""));
    }

    #[tokio::test]
    async fn too_much_output_is_an_error_whether_or_not_the_program_ends() {
        for script in ["cat; echo", "while :; do echo; done"] {
            let error = run(script, LIMITS).await.unwrap_err();
            assert_eq!(error.to_string(), "printed more than 8 bytes");
        }
    }

    #[tokio::test]
    async fn a_program_that_misses_the_deadline_is_killed() {
        let limits = Limits { deadline: Duration::ZERO, ..LIMITS };
        let running = Running::start(Command::new("sleep").arg("600"), b"", limits).unwrap();
        let process = format!("/proc/{}", running.child.id().unwrap());
        assert_eq!(running.finish().await.unwrap_err().kind(), io::ErrorKind::TimedOut);
        assert!(!std::fs::exists(process).unwrap());
    }
}
