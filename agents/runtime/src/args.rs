//! The command-line flags that every Neutron agent takes.

use std::path::PathBuf;

use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};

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

impl clap::FromArgMatches for Args {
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
        Ok(Self { sources: found.into_iter().map(|(_, source)| source).collect() })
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
    let values = matches.get_many::<T>(flag).into_iter().flatten().cloned();
    matches.indices_of(flag).into_iter().flatten().zip(values.map(source))
}
