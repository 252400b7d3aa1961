//! `tracing` events, written where and how oslo.log's options say.

#[cfg(fuzzing)]
pub mod fuzzing;
mod record;
mod sink;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tracing::span::{Attributes, Id};
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;

pub(crate) use self::record::OneLine;
use self::record::{DateFormat, Fields, LineFormat, Record};
use self::sink::{Facility, Sink, SystemLog, WatchedFile};
use crate::config::system_hostname;
use crate::{Config, ConfigError};

/// Only this project's crates are heard. Dependencies such as the AMQP client log whole
/// frames, credentials included, and their failures reach us as errors anyway.
const OUR_TARGETS: [&str; 5] = ["agent_", "dhcp_", "neutron_", "ovs_", "vlan_"];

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

/// The sockets of the system's log daemons.
struct SystemSockets<'a> {
    syslog: &'a Path,
    journal: &'a Path,
}

/// Logging options, with their sinks open.
struct Output {
    options: LogOptions,
    hostname: String,
    sinks: Vec<Sink>,
}

impl Output {
    fn open(config: &Config) -> Result<Self, ConfigError> {
        let (syslog, journal) = (Path::new("/dev/log"), Path::new("/run/systemd/journal/socket"));
        Self::open_with(config, &SystemSockets { syslog, journal })
    }

    fn open_with(config: &Config, sockets: &SystemSockets<'_>) -> Result<Self, ConfigError> {
        let options: LogOptions = config.read()?;
        let program = config.program().name;
        let system_log = |option, path| {
            SystemLog::new(path, program, options.syslog_log_facility)
                .map_err(|error| config.error("DEFAULT", option, error))
        };

        let file = match (&options.log_dir, &options.log_file) {
            (Some(dir), Some(file)) => Some(("log_file", dir.join(file))),
            (Some(dir), None) => Some(("log_dir", dir.join(format!("{program}.log")))),
            (None, file) => file.clone().map(|file| ("log_file", file)),
        };
        let mut sinks = Vec::new();
        if let Some((option, path)) = file {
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
        Ok(Self { options, hostname: system_hostname().unwrap_or_default(), sinks })
    }

    fn write(&mut self, record: &Record<'_>) {
        let LogOptions { log_date_format: date, logging_default_format_string: format, .. } =
            &self.options;
        let line = if self.options.use_json {
            record.json(date, &self.hostname)
        } else {
            record.text(format, date).replace('\n', " ")
        };
        let (.., severity) = record.severity();
        for sink in &mut self.sinks {
            // A full disk or a closed pipe must not stop the agent, and cannot be logged.
            let _ = sink.write(severity, &line);
        }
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
            let (print, output) = (std::panic::take_hook(), logger.0.clone());
            std::panic::set_hook(Box::new(move |panic| {
                print(panic);
                // The lock is held if it was the logger that panicked.
                if output.try_lock().is_ok() {
                    tracing::error!("{panic}");
                }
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

    pub(crate) fn uses_console(&self) -> bool {
        self.output().sinks.iter().any(|sink| matches!(sink, Sink::Stdout | Sink::Stderr))
    }

    fn output(&self) -> MutexGuard<'_, Output> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wants(&self, metadata: &Metadata<'_>) -> bool {
        let limit = if self.output().options.debug { Level::DEBUG } else { Level::INFO };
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
        let (level, target) = (*event.metadata().level(), event.metadata().target());
        self.output().write(&Record { time: jiff::Zoned::now(), level, target, fields });
    }
}
