//! The command-line flags that every Neutron agent takes.

use std::path::{Path, PathBuf};

use clap::{Arg, ArgAction, ArgMatches, Command, FromArgMatches, value_parser};

use crate::Program;
use crate::process::Process;

/// Where packages keep Neutron's files.
const USUAL_DIRECTORY: &str = "/etc/neutron";

/// Flags that set the `[DEFAULT]` option of the same name: flag, placeholder and help.
const VALUES: [(&str, &str, &str); 6] = [
    ("log-file", "PATH", "Log to this file"),
    ("log-dir", "DIR", "Log to a file in this directory"),
    ("log-date-format", "FORMAT", "Write times in logs with this strftime format"),
    ("log-config-append", "PATH", "Accepted for compatibility, and ignored"),
    ("syslog-log-facility", "FACILITY", "Use this syslog facility"),
    ("state_path", "DIR", "Keep state in this directory"),
];

/// Flags that set a boolean: flag, its inverse, and help.
const SWITCHES: [(&str, &str, &str); 4] = [
    ("debug", "nodebug", "Log debug messages too"),
    ("use-syslog", "nouse-syslog", "Log to syslog"),
    ("use-journal", "nouse-journal", "Log to the systemd journal"),
    ("use-json", "nouse-json", "Log one JSON object per line"),
];

/// Upstream's flags, in the order given. Flatten this into a program's own `clap` parser.
#[derive(Debug, Clone, Default)]
pub struct Args {
    pub(crate) sources: Vec<Source>,
    /// The process whose command line this is, if it is another's. Paths and variables are its own.
    process: Option<Process>,
}

#[derive(Debug, Clone)]
pub(crate) enum Source {
    File(PathBuf),
    Directory(PathBuf),
    Flag { key: String, value: String },
}

impl Args {
    /// Adds a `--config-file`.
    pub fn config_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.sources.push(Source::File(path.into()));
        self
    }

    /// Adds a `--config-dir`.
    pub fn config_dir(mut self, path: impl Into<PathBuf>) -> Self {
        self.sources.push(Source::Directory(path.into()));
        self
    }

    /// Lets the flags follow a subcommand too. They cannot be global flags, of which `clap` keeps only
    /// those on one side of the subcommand.
    pub(crate) fn augment_subcommand(subcommand: Command) -> Command {
        let flags = <Self as clap::Args>::augment_args(Command::new("agent"));
        // A subcommand's own flags keep their meanings.
        let is_free = |flag: &&Arg| {
            subcommand.get_arguments().all(|own| {
                own.get_id() != flag.get_id()
                    && own.get_long() != flag.get_long()
                    && own.get_short().is_none_or(|short| Some(short) != flag.get_short())
            })
        };
        // The program's own help lists the rest.
        let show = |flag: &Arg| {
            let is_shown = flag.get_id().as_str().starts_with("config-");
            flag.clone().hide(!is_shown).help_heading("The agent's options")
        };
        let late: Vec<_> = flags.get_arguments().filter(is_free).map(show).collect();
        subcommand.args(late)
    }

    /// The flags that a running daemon was started with.
    pub(crate) fn of_process(process: Process) -> Option<Self> {
        // A program that is built on an agent may have flags of its own.
        let command = <Self as clap::Args>::augment_args(Command::new("agent").ignore_errors(true));
        let matches = command.try_get_matches_from(process.command_line().ok()?).ok()?;
        Some(Self { process: Some(process), ..Self::from_arg_matches(&matches).ok()? })
    }

    pub(crate) fn followed_by(mut self, later: &Self) -> Self {
        self.sources.extend(later.sources.iter().cloned());
        self
    }

    /// Whether these say which daemon is meant, as a flag such as `--debug` does not.
    pub(crate) fn names_a_daemon(&self) -> bool {
        std::env::var_os("OS_DEFAULT__STATE_PATH").is_some()
            || self.sources.iter().any(|source| match source {
                Source::File(_) | Source::Directory(_) => true,
                Source::Flag { key, .. } => key == "state_path",
            })
    }

    /// Adds the files that the packages' units name, if this host has them.
    pub(crate) fn or_usual(self, program: &Program) -> Self {
        let Some(own) = program.usual_file else { return self };
        let files = ["neutron.conf", own].map(|file| Path::new(USUAL_DIRECTORY).join(file));
        match files.iter().all(|file| file.exists()) {
            true => files.into_iter().fold(Self::default(), Self::config_file).followed_by(&self),
            false => self,
        }
    }

    pub(crate) fn is_in_container(&self) -> bool {
        self.process.is_some_and(Process::is_in_container)
    }

    /// This process's way to a path that the flags or their files name.
    pub(crate) fn reach(&self, path: &Path) -> PathBuf {
        self.process.map_or_else(|| path.into(), |process| process.reach(path))
    }

    /// The variables that go with the flags.
    pub(crate) fn environment(&self) -> Vec<(String, String)> {
        if let Some(theirs) = self.process.and_then(|process| process.environment().ok()) {
            return theirs;
        }
        std::env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
            .collect()
    }
}

impl clap::Args for Args {
    fn augment_args(command: Command) -> Command {
        let flag = |name: &'static str| Arg::new(name).long(name).action(ArgAction::Append);
        let path = |name| flag(name).value_parser(value_parser!(PathBuf));
        let switch = |name, value| flag(name).num_args(0).default_missing_value(value);
        command
            .arg(path("config-file").value_name("PATH").help("Read this file; later ones win"))
            .arg(path("config-dir").value_name("DIR").help("Read this directory's *.conf files"))
            .args(VALUES.map(|(name, value, help)| flag(name).value_name(value).help(help)))
            .args(SWITCHES.map(|(on, _, help)| switch(on, "true").help(help)))
            .args(SWITCHES.map(|(_, off, _)| switch(off, "false").hide(true)))
            .mut_arg("debug", |arg| arg.short('d'))
            .mut_arg("log-file", |arg| arg.alias("logfile"))
            .mut_arg("log-dir", |arg| arg.alias("logdir"))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Args {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut found: Vec<(usize, Source)> = Vec::new();
        found.extend(occurrences(matches, "config-file", Source::File));
        found.extend(occurrences(matches, "config-dir", Source::Directory));
        let values = VALUES.into_iter().map(|(name, ..)| (name, name));
        let switches = SWITCHES.into_iter().flat_map(|(on, off, _)| [(on, on), (off, on)]);
        for (flag, option) in values.chain(switches) {
            let source = |value| Source::Flag { key: option.replace('-', "_"), value };
            found.extend(occurrences(matches, flag, source));
        }
        found.sort_by_key(|(position, _)| *position);
        Ok(Self { sources: found.into_iter().map(|(_, source)| source).collect(), process: None })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.sources.extend(Self::from_arg_matches(matches)?.sources);
        Ok(())
    }
}

/// Each use of a flag, with its position on the command line.
fn occurrences<T: Clone + Send + Sync + 'static>(
    matches: &ArgMatches,
    flag: &str,
    source: impl Fn(T) -> Source,
) -> impl Iterator<Item = (usize, Source)> {
    let values = matches.try_get_many::<T>(flag).ok().flatten();
    let found =
        values.and_then(|values| Some(matches.indices_of(flag)?.zip(values.cloned().map(source))));
    found.into_iter().flatten()
}
