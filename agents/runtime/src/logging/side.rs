//! A second log, for records that come too fast to share the queues of the program's own.

use std::path::{Path, PathBuf};
use std::{fmt, io};

use serde_json::{Map, Value};
use tracing::Level;

use super::record::Fields;
use super::sink::{Sink, SystemLog, WatchedFile};
use super::writer::Writer;
use super::{Format, JOURNAL, SYSLOG};
use crate::config::system_hostname;
use crate::{Config, ConfigError};

/// Where a [`SideLog`] goes, and how its lines look. Reading these opens nothing.
#[derive(Debug, Clone)]
pub struct SideLogSettings {
    format: Format,
    program: &'static str,
    file: Option<PathBuf>,
}

impl SideLogSettings {
    /// Lines have the form of the program's own. They go to `file` if there is one. Otherwise they
    /// go to the journal under `use_journal`, and else to syslog and to the program's own log.
    pub fn read(config: &Config, file: Option<PathBuf>) -> Result<Self, ConfigError> {
        let hostname = system_hostname().unwrap_or_default();
        let format = Format { options: config.read()?, hostname };
        Ok(Self { format, program: config.program().name, file })
    }

    /// The file, if it has one.
    pub fn file(&self) -> Option<&Path> {
        self.file.as_deref()
    }

    /// Opens it. `name` is the logger's name in each line.
    pub fn open(&self, name: &'static str) -> io::Result<SideLog> {
        let options = &self.format.options;
        let system =
            |path| SystemLog::new(Path::new(path), self.program, options.syslog_log_facility);
        let sinks = match &self.file {
            Some(path) => vec![Sink::File(WatchedFile::open(path)?)],
            None if options.use_journal => vec![Sink::Journal(system(JOURNAL)?)],
            // A container seldom has a syslog daemon, and would lose every line in silence.
            None => {
                let own = match options.file(self.program) {
                    Some((_, path)) => Sink::File(WatchedFile::open(&path)?),
                    None if options.use_stderr => Sink::Stderr,
                    None => Sink::Stdout,
                };
                vec![own, Sink::Syslog(system(SYSLOG)?)]
            }
        };
        let writers = sinks.into_iter().map(|sink| self.format.writer(sink));
        Ok(SideLog {
            name,
            format: self.format.clone(),
            writers: writers.collect::<Result<_, _>>()?,
        })
    }
}

/// An open second log. Threads of its own write it, so no call waits.
pub struct SideLog {
    name: &'static str,
    format: Format,
    writers: Vec<Writer>,
}

impl SideLog {
    /// Queues a line. Under `use_json` its `extra` is `data`, which is not called otherwise.
    ///
    /// Returns whether there was room for it. The log itself says how many lines it has lost.
    pub fn write(&self, message: String, data: impl FnOnce() -> Map<String, Value>) -> bool {
        let data = self.format.options.use_json.then(data).unwrap_or_default();
        let fields = Fields { message, data, ..Fields::default() };
        let line = self.format.line(Level::INFO, self.name, fields);
        let has_room = !self.writers.iter().all(Writer::is_full);
        self.writers.iter().for_each(|writer| writer.write(line.clone()));
        has_room
    }
}

impl fmt::Debug for SideLog {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("SideLog").field("name", &self.name).finish_non_exhaustive()
    }
}
