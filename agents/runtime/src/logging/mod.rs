//! `tracing` events, written where and how oslo.log's options say.

#[cfg(fuzzing)]
pub mod fuzzing;
mod record;
mod side;
mod sink;
#[cfg(test)]
mod tests;
mod writer;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tracing::span::{Attributes, Id};
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;

use self::record::{DateFormat, Fields, LineFormat, Record};
pub use self::side::{SideLog, SideLogSettings};
use self::sink::{Facility, Sink, SystemLog, WatchedFile};
use self::writer::{Line, Writer};
use crate::config::system_hostname;
use crate::{Config, ConfigError};

/// Only this project's crates are logged. Dependencies such as the AMQP client log whole frames,
/// credentials included, and their failures reach us as errors anyway.
const OUR_TARGETS: [&str; 5] = ["agent_", "dhcp_", "neutron_", "ovs_", "vlan_"];

/// How long a process that is ending waits for its last lines to be written.
const FLUSH_LIMIT: Duration = Duration::from_secs(1);

crate::options! {
    /// oslo.log's options.
    pub(crate) struct LogOptions {
        DEFAULT {
            /// Log debug messages too.
            debug: bool = false,
            /// Log to this file, which is relative to `log_dir`. It is reopened after rotation.
            log_file: Option<PathBuf> = "" [alias("DEFAULT", "logfile")],
            /// The directory of `log_file`. By itself, it means a file named after the program.
            log_dir: Option<PathBuf> = "" [alias("DEFAULT", "logdir")],
            /// Log to standard error. With no file, journal or this, logs go to standard output.
            use_stderr: bool = false,
            /// Log to syslog as well.
            use_syslog: bool = false,
            /// Log to the systemd journal.
            use_journal: bool = false,
            /// The facility for syslog and the journal.
            syslog_log_facility: Facility = "LOG_USER",
            /// Write each record as one JSON object.
            use_json: bool = false,
            /// The strftime format of `%(asctime)s`.
            log_date_format: DateFormat = "%Y-%m-%d %H:%M:%S",
            /// The form of a line. Attributes other than those in the default are empty.
            logging_default_format_string: LineFormat =
                "%(asctime)s.%(msecs)03d %(process)d %(levelname)s %(name)s [-] %(message)s",
        }
    }
}

impl LogOptions {
    /// The log's file, and the option that names it.
    pub(crate) fn file(&self, program: &str) -> Option<(&'static str, PathBuf)> {
        match (&self.log_dir, &self.log_file) {
            (Some(dir), Some(file)) => Some(("log_file", dir.join(file))),
            (Some(dir), None) => Some(("log_dir", dir.join(format!("{program}.log")))),
            (None, file) => file.clone().map(|file| ("log_file", file)),
        }
    }
}

const SYSLOG: &str = "/dev/log";
const JOURNAL: &str = "/run/systemd/journal/socket";

/// The sockets of the system's log daemons.
struct SystemSockets<'a> {
    syslog: &'a Path,
    journal: &'a Path,
}

/// How a record becomes a line.
#[derive(Debug, Clone)]
struct Format {
    options: LogOptions,
    hostname: String,
}

impl Format {
    fn line(&self, level: Level, target: &str, fields: Fields) -> Line {
        let record = Record { time: jiff::Zoned::now(), level, target, fields };
        let LogOptions { log_date_format: date, logging_default_format_string: format, .. } =
            &self.options;
        let text = if self.options.use_json {
            record.json(date, &self.hostname)
        } else {
            record.text(format, date).replace('\n', " ")
        };
        let (.., severity) = record.severity();
        (severity, text)
    }

    fn writer(&self, sink: Sink) -> std::io::Result<Writer> {
        let format = self.clone();
        Writer::start(sink, move |count| {
            let message = format!("{count} lines were dropped, as this log did not take them");
            format.line(Level::WARN, module_path!(), Fields { message, ..Fields::default() })
        })
    }
}

/// Logging options, with their sinks open.
struct Output {
    format: Format,
    writers: Vec<Writer>,
    uses_console: bool,
}

impl Output {
    fn open(config: &Config) -> Result<Self, ConfigError> {
        let (syslog, journal) = (Path::new(SYSLOG), Path::new(JOURNAL));
        Self::open_with(config, &SystemSockets { syslog, journal })
    }

    fn open_with(config: &Config, sockets: &SystemSockets<'_>) -> Result<Self, ConfigError> {
        let options: LogOptions = config.read()?;
        let program = config.program().name;
        let system_log = |option, path| {
            SystemLog::new(path, program, options.syslog_log_facility)
                .map_err(|error| config.error("DEFAULT", option, error))
        };

        let mut sinks = Vec::new();
        if let Some((option, path)) = options.file(program) {
            sinks.push(Sink::File(WatchedFile::open(&path).map_err(|error| {
                config.error("DEFAULT", option, format!("cannot open {}: {error}", path.display()))
            })?));
        }
        if options.use_stderr {
            sinks.push(Sink::Stderr);
        }
        if options.use_journal {
            sinks.push(Sink::Journal(system_log("use_journal", sockets.journal)?));
        }
        if sinks.is_empty() {
            sinks.push(Sink::Stdout);
        }
        if options.use_syslog {
            sinks.push(Sink::Syslog(system_log("use_syslog", sockets.syslog)?));
        }
        let uses_console = sinks.iter().any(|sink| matches!(sink, Sink::Stdout | Sink::Stderr));
        let format = Format { options, hostname: system_hostname().unwrap_or_default() };
        let writers: Result<_, _> = sinks.into_iter().map(|sink| format.writer(sink)).collect();
        let writers = writers.map_err(|error| {
            config.error("DEFAULT", "log_file", format!("cannot start a thread to log: {error}"))
        })?;
        Ok(Self { format, writers, uses_console })
    }
}

/// The process's `tracing` layer, and the handle that reconfigures it.
#[derive(Clone)]
pub(crate) struct Logger(Arc<Mutex<Output>>);

impl Logger {
    /// Starts logging for the whole process, panics included.
    pub(crate) fn install(config: &Config) -> Result<Self, ConfigError> {
        let logger = Self(Arc::new(Mutex::new(Output::open(config)?)));
        // A program that has set up its own subscriber keeps it.
        let subscriber = tracing_subscriber::registry().with(logger.clone());
        if tracing::subscriber::set_global_default(subscriber).is_ok() {
            let (print, logger) = (std::panic::take_hook(), logger.clone());
            std::panic::set_hook(Box::new(move |panic| {
                // The lock is held if it was the logger that panicked.
                if logger.0.try_lock().is_ok() {
                    tracing::error!("{panic}");
                    logger.flush();
                }
                print(panic);
            }));
        }
        Ok(logger)
    }

    pub(crate) fn reload(&self, config: &Config) -> Result<(), ConfigError> {
        let output = Output::open(config)?;
        *self.output() = output;
        tracing::callsite::rebuild_interest_cache();
        Ok(())
    }

    /// Puts a line on standard error, unless the console has had the log itself.
    pub(crate) fn tell_console(&self, line: String) {
        let mut output = self.output();
        if !output.uses_console
            && let Ok(console) = output.format.writer(Sink::Stderr)
        {
            console.write((0, line));
            output.writers.push(console);
        }
    }

    /// Waits until what has been logged is written, or for [`FLUSH_LIMIT`].
    pub(crate) fn flush(&self) {
        let deadline = Instant::now() + FLUSH_LIMIT;
        let backlogs: Vec<_> = self.output().writers.iter().map(Writer::flush).collect();
        for backlog in backlogs {
            let _ = backlog.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        }
    }

    fn output(&self) -> MutexGuard<'_, Output> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wants(&self, metadata: &Metadata<'_>) -> bool {
        let limit = if self.output().format.options.debug { Level::DEBUG } else { Level::INFO };
        *metadata.level() <= limit && OUR_TARGETS.iter().any(|t| metadata.target().starts_with(t))
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Logger {
    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        if self.wants(metadata) { Interest::always() } else { Interest::never() }
    }

    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, S>) -> bool {
        self.wants(metadata)
    }

    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        if let Some(span) = context.span(id) {
            let mut fields = Fields::default();
            attributes.record(&mut fields);
            span.extensions_mut().insert(fields);
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let mut fields = Fields::default();
        event.record(&mut fields);
        for span in context.event_scope(event).into_iter().flatten() {
            if let Some(inherited) = span.extensions().get::<Fields>() {
                fields.named.extend_from_slice(&inherited.named);
            }
        }
        let (metadata, output) = (event.metadata(), self.output());
        let line = output.format.line(*metadata.level(), metadata.target(), fields);
        output.writers.iter().for_each(|writer| writer.write(line.clone()));
    }
}
