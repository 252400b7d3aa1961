//! The `config` subcommand.

use std::fmt::{self, Write};

use serde_json::json;

use super::{Reply, Table};
use crate::config::{Listing, Place, Setting};
use crate::display::OneLine;
use crate::{Args, Config, ConfigError, Program};

/// Which settings to show.
#[derive(Debug, Default, clap::Args)]
pub(super) struct SettingFilter {
    /// Only the options whose name or group holds this text
    #[arg(value_name = "TEXT")]
    text: Option<String>,
    /// Only the options that are not left at their defaults
    #[arg(long)]
    set: bool,
}

/// What the files say, and all that a daemon would refuse in them.
pub(super) fn read_files(
    program: &Program,
    args: &Args,
    check: impl FnOnce(&Config) -> Result<(), ConfigError>,
) -> Result<(Config, Listing), ConfigError> {
    let config = Config::load_unchecked(program, args)?;
    let mut listing = config.listing();
    let faults = ConfigError::all([config.check_refused().err(), check(&config).err()]);
    listing.add_problems(faults.err().into_iter().flat_map(ConfigError::into_faults));
    Ok((config, listing))
}

impl SettingFilter {
    /// `is_running` says that the listing is a daemon's own, and not only what some files say.
    pub(super) fn reply(&self, mut listing: Listing, is_running: bool) -> Result<Reply, String> {
        if let Some(text) = &self.text {
            let wanted = text.to_lowercase();
            let is_named = |setting: &Setting| setting.to_string().to_lowercase().contains(&wanted);
            listing.settings.retain(is_named);
            listing.pending.retain(is_named);
            if listing.settings.is_empty() {
                return Err(format!("the agent reads no option whose name holds {text:?}"));
            }
        }
        listing.settings.retain(|setting| !self.set || setting.place != Place::Default);

        let mut table = Table::new(["OPTION", "FROM", "VALUE"]);
        for setting in &listing.settings {
            table.row([setting, &setting.place, &setting.value]);
            setting.overrides.iter().for_each(|place| table.row([&"  overrides", place, &""]));
        }
        let mut text = table.to_string();
        let pending =
            listing.pending.iter().map(|it| format!("{it} = {} ({})", it.value, it.place));
        for (title, lines) in [
            ("Changed since the agent started, and not in force", &pending.collect()),
            ("Warnings", &listing.warnings),
            ("Problems", &listing.problems),
        ] {
            if !lines.is_empty() {
                let _ = writeln!(text, "{title}:");
                lines.iter().for_each(|line| _ = writeln!(text, "  {}", OneLine(line)));
            }
        }
        let mut json = json!(listing);
        json["running"] = is_running.into();
        Ok(Reply { is_success: listing.problems.is_empty(), ..Reply::new(text, json) })
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "[{}] {}", self.group, self.name)
    }
}

impl fmt::Display for Place {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File { file, line } => write!(out, "{file}:{line}"),
            Self::Environment { variable } => write!(out, "${variable}"),
            Self::CommandLine => out.write_str("command line"),
            Self::Default => out.write_str("default"),
        }
    }
}
