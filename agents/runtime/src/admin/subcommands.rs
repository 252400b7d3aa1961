//! The subcommands: runs one, prints its answer, and gives the exit code.

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Arg, ArgAction, ArgMatches, FromArgMatches, Subcommand as _};
use serde::Serialize;
use serde_json::json;

use super::bundle::Bundle;
use super::call::{CLIENT_DEADLINE, Request};
use super::client::{Client, Failure};
use super::settings::{self, SettingFilter};
use super::{Findings, Reply};
use crate::display::OneLine;
use crate::{Args, Config, ConfigError, Daemon, Program};

/// As `clap` exits for a bad command line.
const USAGE: u8 = 2;
const NOT_RUNNING: u8 = 3;

/// A daemon's subcommands: `status`, `check`, `config`, `bundle`, and its own queries, `Q`. Flatten
/// this into its `clap` parser.
#[derive(Debug)]
pub struct Subcommands<Q: clap::Subcommand> {
    command: Option<Command<Q>>,
    /// Upstream's flags, where they follow the subcommand.
    late: Args,
    json: bool,
}

impl<Q: clap::Subcommand> clap::Args for Subcommands<Q> {
    fn augment_args(command: clap::Command) -> clap::Command {
        let json = Arg::new("json").long("json").action(ArgAction::SetTrue).global(true);
        let command = command.arg(json.help("Print a subcommand's answer as JSON"));
        Command::<Q>::augment_subcommands(command).mut_subcommands(Args::augment_subcommand)
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl<Q: clap::Subcommand> FromArgMatches for Subcommands<Q> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let json = matches.get_flag("json");
        let Some((_, late)) = matches.subcommand().filter(|it| Command::<Q>::has_subcommand(it.0))
        else {
            return Ok(Self { command: None, late: Args::default(), json });
        };
        let command = Some(Command::from_arg_matches(matches)?);
        Ok(Self { command, late: Args::from_arg_matches(late)?, json })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|new| *self = new)
    }
}

#[derive(Debug, clap::Subcommand)]
enum Command<Q: clap::Subcommand> {
    /// Say whether the running agent is ready. Exits 0 if so, 1 if not, and 3 if it is not running
    Status,
    #[command(flatten)]
    Query(Q),
    /// Say what starting the agent would change, and change nothing. Exits 0 if it is safe to start
    Check,
    /// List the settings, and the file and line that each came from. Secrets are masked
    ///
    /// With no --config-file, these are the settings that the running agent has, and any that have
    /// since been changed in its files. Exits 1 if the files would stop the agent from starting.
    Config(SettingFilter),
    /// Write one archive for a bug report, with no secrets in it
    ///
    /// It holds the agent's status, listings, flows, drops, metrics, settings and log, the switch's
    /// records and flows, the host's links and packet filters, and versions. Whatever is down or does
    /// not answer is left out, and named. Only the archive's owner may read it.
    Bundle(Bundle),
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
        let Some(command) = self.command else {
            // Whoever forgot the subcommand does not mean to start a second daemon.
            if self.json {
                eprintln!("{}: --json needs a subcommand, such as status", program.name);
                return ExitCode::from(USAGE);
            }
            return crate::run(program, args, settings, main);
        };
        let args = &args.clone().followed_by(&self.late);
        let output = Output { program, json: self.json };
        let runtime = match tokio::runtime::Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => runtime,
            Err(error) => return output.fail(&Failure::Refused(error.to_string())),
        };
        let outcome = runtime.block_on(async {
            match command {
                Command::Status => ask(&output, args, Request::<Q>::Status).await,
                Command::Query(query) => ask(&output, args, Request::Query(query)).await,
                Command::Check => dry_run(&output, args, settings, check).await,
                Command::Config(filter) => {
                    list_settings(&output, args, &filter, |it| settings(it).map(drop)).await
                }
                Command::Bundle(bundle) => {
                    bundle.write::<Q>(program, args, self.json, |it| settings(it).map(drop)).await
                }
            }
        });
        runtime.shutdown_background();
        outcome.map_or_else(|failure| output.fail(&failure), |reply| output.print(&reply))
    }
}

/// An answer that is a stream is printed here, part by part, until its reader goes.
async fn ask(
    output: &Output<'_>,
    args: &Args,
    request: Request<impl Serialize>,
) -> Result<Reply, Failure> {
    let client = Client::locate(output.program, args)?;
    let mut reply = client.ask(&request, CLIENT_DEADLINE).await?;
    while let Some(next) = &reply.next
        && output.print_part(&reply).is_ok()
    {
        reply = client.ask(&Request::Query(next), CLIENT_DEADLINE).await?;
    }
    Ok(reply)
}

/// Nothing is logged, so not even the log file is touched.
async fn dry_run<Settings>(
    output: &Output<'_>,
    args: &Args,
    settings: impl FnOnce(&Config) -> Result<Settings, ConfigError>,
    check: impl AsyncFnOnce(Settings) -> Findings,
) -> Result<Reply, Failure> {
    let args = args_to_check(output, args).await?;
    let findings = match Config::load_settings(output.program, &args, settings) {
        Ok((config, settings)) => Findings { warnings: config.warnings(), ..check(settings).await },
        Err(error) => Findings { problems: error.into_faults(), ..Findings::default() },
    };
    Ok(findings.into_reply())
}

/// With no options, a dry run is that of restarting the daemon that is running.
async fn args_to_check(output: &Output<'_>, given: &Args) -> Result<Args, Failure> {
    if given.names_a_daemon() {
        return Ok(given.clone());
    }
    let client = match Client::locate(output.program, given) {
        Err(failure) if failure.is_not_running() => return Ok(given.clone()),
        client => client?,
    };
    match client.local_args().await {
        Some(args) => {
            output.note("using the options of the running agent");
            Ok(args.followed_by(given))
        }
        None => Err(Failure::Refused(
            "the running agent's files are out of reach: run this in its container, or give \
             --config-file"
                .into(),
        )),
    }
}

async fn list_settings(
    output: &Output<'_>,
    args: &Args,
    filter: &SettingFilter,
    check: impl FnOnce(&Config) -> Result<(), ConfigError>,
) -> Result<Reply, Failure> {
    let program = output.program;
    let running = (!args.names_a_daemon()).then(|| Client::locate(program, args));
    let (listing, is_running) = match running {
        None => (settings::read_files(program, args, check)?.1, false),
        Some(Err(failure)) if failure.is_not_running() => {
            output.note("not running, so these are the settings of its usual files");
            (settings::read_files(program, &args.clone().or_usual(program), check)?.1, false)
        }
        Some(client) => {
            let client = client?;
            let mut listing = client.listing().await?;
            // The daemon judges only the syntax of its changed files, and not their values.
            if let Some(args) = client.local_args().await.filter(|_| !listing.pending.is_empty())
                && let Ok((_, now)) = settings::read_files(program, &args, check)
            {
                listing.problems = now.problems;
            }
            (listing, true)
        }
    };
    filter.reply(listing, is_running).map_err(Failure::Refused)
}

/// Where answers go.
struct Output<'a> {
    program: &'a Program,
    json: bool,
}

impl Output<'_> {
    fn print(&self, reply: &Reply) -> ExitCode {
        // A reader such as `head` may close the pipe early, which is no failure.
        let _ = match self.json {
            true => writeln!(io::stdout(), "{:#}", reply.json),
            false => write!(io::stdout(), "{}", reply.text),
        };
        ExitCode::from(u8::from(!reply.is_success))
    }

    fn print_part(&self, part: &Reply) -> io::Result<()> {
        match part.json.as_array().filter(|_| self.json) {
            Some(events) => events.iter().try_for_each(|event| writeln!(io::stdout(), "{event}")),
            None => write!(io::stdout(), "{}", part.text),
        }
    }

    fn note(&self, message: &str) {
        eprintln!("{}: {}", self.program.name, OneLine(message));
    }

    fn fail(&self, failure: &Failure) -> ExitCode {
        let message = failure.to_string();
        self.print(&Reply::new("", json!({"error": message})));
        self.note(&message);
        ExitCode::from(if failure.is_not_running() { NOT_RUNNING } else { 1 })
    }
}
