//! Finding and reading the layers of a configuration.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use super::ConfigError;
use super::ini::{self, Assignment};
use crate::args::{Args, Source};

pub(super) const MAX_FILE_SIZE: usize = 4 << 20;
pub(super) const MAX_FILES_IN_DIRECTORY: usize = 256;

/// Where a value came from.
#[derive(Debug, Clone, Copy)]
pub(super) enum Origin<'a> {
    File(&'a Path, usize),
    Environment,
    CommandLine,
    Default,
}

impl fmt::Display for Origin<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path, line) => write!(f, "{}:{line}", path.display()),
            Self::Environment => f.write_str("environment"),
            Self::CommandLine => f.write_str("command line"),
            Self::Default => f.write_str("not set"),
        }
    }
}

/// One file, or one flag of the command line.
pub(super) struct Layer {
    file: Option<PathBuf>,
    assignments: Vec<Assignment>,
}

impl Layer {
    pub(super) fn get(&self, group: &str, key: &str) -> Option<(&str, Origin<'_>)> {
        self.last(|written| written.key == key && *written.group == *group)
    }

    pub(super) fn last(
        &self,
        is_wanted: impl Fn(&Assignment) -> bool,
    ) -> Option<(&str, Origin<'_>)> {
        let found = self.assignments.iter().rfind(|written| is_wanted(written))?;
        Some((&found.value, self.origin(found)))
    }

    /// Each place that sets an option, last first.
    pub(super) fn origins(&self, group: &str, key: &str) -> Vec<Origin<'_>> {
        let found = self.assignments.iter().rev();
        let found = found.filter(|written| written.key == key && *written.group == *group);
        found.map(|written| self.origin(written)).collect()
    }

    pub(super) fn file(&self) -> Option<&Path> {
        self.file.as_deref()
    }

    pub(super) fn assignments(&self) -> &[Assignment] {
        &self.assignments
    }

    fn origin(&self, written: &Assignment) -> Origin<'_> {
        self.file().map_or(Origin::CommandLine, |path| Origin::File(path, written.line))
    }

    fn read(path: PathBuf, args: &Args) -> Result<Self, ConfigError> {
        // The size cannot be asked of a pipe or a device.
        let mut bytes = Vec::new();
        fs::File::open(args.reach(&path))
            .and_then(|file| file.take(MAX_FILE_SIZE as u64 + 1).read_to_end(&mut bytes))
            .map_err(|error| ConfigError::new(path.display(), error))?;
        if bytes.len() > MAX_FILE_SIZE {
            let problem = format!("the file is over {} MiB", MAX_FILE_SIZE >> 20);
            return Err(ConfigError::new(path.display(), problem));
        }
        let assignments = ini::parse(&bytes)
            .map_err(|error| ConfigError::new(Origin::File(&path, error.line), error.problem))?;
        Ok(Self { file: Some(path), assignments })
    }
}

/// Every layer, weakest first. A flag such as `--log-file` is a layer in its place among
/// the files, so a file named after it overrides it, as in oslo.config.
pub(super) fn load(
    program: &str,
    args: &Args,
    environment: &BTreeMap<String, String>,
) -> Result<Vec<Layer>, ConfigError> {
    let home = environment.get("HOME").map(Path::new);
    let search_path = search_path(environment);
    let defaults = |extension: &'static str| {
        ["neutron", program].into_iter().filter_map({
            let search_path = &search_path;
            move |name| {
                let mut paths =
                    search_path.iter().map(|dir| dir.join(format!("{name}{extension}")));
                paths.find(|path| args.reach(path).exists())
            }
        })
    };

    let mut sources = Vec::new();
    if !args.sources.iter().any(|source| matches!(source, Source::File(_))) {
        sources.extend(defaults(".conf").map(Source::File));
    }
    if !args.sources.iter().any(|source| matches!(source, Source::Directory(_))) {
        sources.extend(defaults(".conf.d").map(Source::Directory));
    }
    sources.extend(args.sources.iter().cloned());

    let mut layers = Vec::new();
    for source in sources {
        match source {
            Source::File(path) => layers.push(Layer::read(expand_home(path, home), args)?),
            Source::Directory(path) => {
                for file in conf_files(&expand_home(path, home), args)? {
                    layers.push(Layer::read(file, args)?);
                }
            }
            Source::Flag { key, value } => {
                let flag = Assignment { group: "DEFAULT".into(), key, value, line: 0 };
                layers.push(Layer { file: None, assignments: vec![flag] });
            }
        }
    }
    Ok(layers)
}

fn search_path(environment: &BTreeMap<String, String>) -> Vec<PathBuf> {
    let under = |variable, path| environment.get(variable).map(|dir| Path::new(dir).join(path));
    let places = [
        under("HOME", ".neutron"),
        under("HOME", ""),
        Some("/etc/neutron".into()),
        Some("/etc".into()),
        under("SNAP_COMMON", "etc/neutron"),
        under("SNAP", "etc/neutron"),
    ];
    places.into_iter().flatten().collect()
}

fn expand_home(path: PathBuf, home: Option<&Path>) -> PathBuf {
    match (path.strip_prefix("~"), home) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    }
}

/// What the shell pattern `*.conf` matches in a directory, sorted.
fn conf_files(directory: &Path, args: &Args) -> Result<Vec<PathBuf>, ConfigError> {
    let fail = |error| ConfigError::new(directory.display(), error);
    let entries = match fs::read_dir(args.reach(directory)) {
        Err(error) if error.kind() == ErrorKind::NotADirectory => return Ok(Vec::new()),
        entries => entries.map_err(fail)?,
    };
    let mut files = Vec::new();
    for entry in entries {
        let name = entry.map_err(fail)?.file_name();
        if name.as_bytes().ends_with(b".conf") && !name.as_bytes().starts_with(b".") {
            files.push(directory.join(name));
        }
        if files.len() > MAX_FILES_IN_DIRECTORY {
            let problem = format!("it has over {MAX_FILES_IN_DIRECTORY} *.conf files");
            return Err(ConfigError::new(directory.display(), problem));
        }
    }
    files.sort_unstable();
    Ok(files)
}
