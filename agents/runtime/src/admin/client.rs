//! The subcommands' side: asks, prints, and gives the exit code.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::ExitCode;

use serde::Serialize;
use serde_json::json;

use super::call::{CLIENT_DEADLINE, Request};
use super::{Endpoints, Findings, Reply};
use crate::display::OneLine;
use crate::{Args, Config, ConfigError, Daemon, Program};

/// As `clap` exits for a bad command line.
const USAGE: u8 = 2;
const NOT_RUNNING: u8 = 3;

/// A daemon's subcommands: `status`, `check`, and its own queries, `Q`. Flatten this into its
/// `clap` parser.
#[derive(Debug, clap::Args)]
pub struct Subcommands<Q: clap::Subcommand> {
    #[command(subcommand)]
    command: Option<Command<Q>>,

    /// Print a subcommand's answer as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Debug, clap::Subcommand)]
enum Command<Q: clap::Subcommand> {
    /// Say whether the running agent is ready. Exits 0 if so, 1 if not, and 3 if it is not running
    Status,
    #[command(flatten)]
    Query(Q),
    /// Say what starting the agent would change, and change nothing. Exits 0 if it is safe to start
    Check,
}

impl<Q: clap::Subcommand + Serialize> Subcommands<Q> {
    /// Runs the subcommand that was given, or else the daemon, as [`run`](crate::run) does.
    /// `check` is its dry run.
    pub fn run<Settings, E: Into<Box<dyn std::error::Error + Send + Sync>>>(
        self,
        program: &Program,
        args: &Args,
        settings: impl FnOnce(&Config) -> Result<Settings, ConfigError>,
        main: impl AsyncFnOnce(Settings, Daemon) -> Result<(), E>,
        check: impl AsyncFnOnce(Settings) -> Findings,
    ) -> ExitCode {
        match self.command {
            // Whoever forgot the subcommand does not mean to start a second daemon.
            None if self.json => {
                eprintln!("{}: --json needs a subcommand, such as status", program.name);
                ExitCode::from(USAGE)
            }
            None => crate::run(program, args, settings, main),
            Some(Command::Status) => request(program, args, &Request::<Q>::Status, self.json),
            Some(Command::Query(query)) => {
                request(program, args, &Request::Query(query), self.json)
            }
            Some(Command::Check) => dry_run(program, args, self.json, settings, check),
        }
    }
}

/// Nothing is logged, so not even the log file is touched.
fn dry_run<Settings>(
    program: &Program,
    args: &Args,
    json: bool,
    settings: impl FnOnce(&Config) -> Result<Settings, ConfigError>,
    check: impl AsyncFnOnce(Settings) -> Findings,
) -> ExitCode {
    let run = || -> Result<Findings, Vec<String>> {
        let (config, settings) =
            Config::load_settings(program, args, settings).map_err(ConfigError::into_faults)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|error| vec![error.to_string()])?;
        let mut findings = runtime.block_on(check(settings));
        runtime.shutdown_background();
        findings.warnings = config.warnings();
        Ok(findings)
    };
    let findings = run().unwrap_or_else(|problems| Findings { problems, ..Findings::default() });
    print(&findings.into_reply(), json)
}

fn request(
    program: &Program,
    args: &Args,
    request: &Request<impl Serialize>,
    json: bool,
) -> ExitCode {
    let fail = |code: u8, message: String| {
        if json {
            println!("{:#}", json!({"error": message}));
        }
        eprintln!("{}: {}", program.name, OneLine(&message));
        ExitCode::from(code)
    };
    let socket = match Config::load(program, args).and_then(|config| Endpoints::read(&config)) {
        Ok(endpoints) => endpoints.socket,
        Err(error) => return fail(1, error.to_string()),
    };
    match exchange(&socket, request) {
        Ok(Ok(reply)) => print(&reply, json),
        Ok(Err(message)) => fail(1, message),
        Err(error)
            if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) =>
        {
            fail(NOT_RUNNING, format!("not running: nothing listens on {}", socket.display()))
        }
        Err(error) => fail(1, format!("no answer on {}: {error}", socket.display())),
    }
}

pub(super) fn exchange(
    socket: &Path,
    request: &Request<impl Serialize>,
) -> io::Result<Result<Reply, String>> {
    let mut stream = UnixStream::connect(socket)?;
    stream.set_read_timeout(Some(CLIENT_DEADLINE))?;
    stream.set_write_timeout(Some(CLIENT_DEADLINE))?;
    stream.write_all(format!("{}\n", serde_json::to_string(request)?).as_bytes())?;
    let mut reply = Vec::new();
    stream.read_to_end(&mut reply)?;
    Ok(serde_json::from_slice(&reply)?)
}

fn print(reply: &Reply, json: bool) -> ExitCode {
    // A reader such as `head` may close the pipe early, which is no failure.
    let _ = match json {
        true => writeln!(io::stdout(), "{:#}", reply.json),
        false => write!(io::stdout(), "{}", reply.text),
    };
    ExitCode::from(u8::from(!reply.is_success))
}
