//! Entry points for the targets in `fuzz/`.

use super::{Fields, Level, LogOptions, Record};
use crate::{Config, ConfigError};

/// A record in the configured formats. It opens no sink.
pub fn log_line(config: &Config) -> Result<String, ConfigError> {
    let options: LogOptions = config.read()?;
    let fields = Fields { message: "a message".into(), ..Fields::default() };
    let record = Record { time: Default::default(), level: Level::INFO, target: "agent", fields };
    Ok(record.text(&options.logging_default_format_string, &options.log_date_format))
}
