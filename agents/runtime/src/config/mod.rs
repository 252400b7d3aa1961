//! Configuration, read the way oslo.config reads it.

mod declare;
mod error;
mod ini;
mod listing;
mod secrets;
mod sources;
mod spelling;
mod template;
#[cfg(test)]
pub(crate) mod tests;
mod value;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::OnceLock;

use net_support::Gather;

use self::declare::Treatment;
pub use self::declare::{Declaration, Options, Program, Unsupported};
pub use self::error::ConfigError;
use self::ini::{Assignment, fold_group};
pub(crate) use self::listing::{InForce, Listing, Place, Setting};
pub(crate) use self::secrets::{MASK, Secrets, mask_log_line, mask_url, names_a_secret};
use self::sources::{Layer, Origin};
pub use self::value::{Secret, Value, ViaFromStr};
use crate::Args;

/// How many `$name` references one value may follow in all. The limit ends loops.
const MAX_REFERENCES: usize = 100;
/// How long one value may be, with the text of all that it refers to.
const MAX_VALUE_SIZE: usize = 64 << 10;

/// The files, flags and environment of one program.
pub struct Config {
    program: Program,
    args: Args,
    /// Weakest first.
    layers: Vec<Layer>,
    environment: BTreeMap<String, String>,
    in_force: OnceLock<InForce>,
}

/// The running totals of one value's `$name` expansion.
#[derive(Default)]
struct Expansion {
    references: usize,
    size: usize,
    secret: bool,
}

impl Config {
    /// Reads the files that `args` names, or the default ones, and checks that they ask for
    /// nothing that the program refuses.
    pub fn load(program: &Program, args: &Args) -> Result<Self, ConfigError> {
        Self::load_with_environment(program, args, args.environment())
    }

    /// Like [`load`](Self::load), with these variables in place of the process's own.
    pub fn load_with_environment(
        program: &Program,
        args: &Args,
        environment: impl IntoIterator<Item = (String, String)>,
    ) -> Result<Self, ConfigError> {
        let config = Self::gather(program, args, environment)?;
        config.check_refused()?;
        Ok(config)
    }

    /// Loads the files and reads a program's settings, and reports the faults of both together.
    pub(crate) fn load_settings<Settings>(
        program: &Program,
        args: &Args,
        read: impl FnOnce(&Self) -> Result<Settings, ConfigError>,
    ) -> Result<(Self, Settings), ConfigError> {
        let config = Self::load_unchecked(program, args)?;
        let settings = read(&config);
        ConfigError::all([config.check_refused().as_ref().err(), settings.as_ref().err()])?;
        Ok((config, settings?))
    }

    /// Reads the files, even if they ask for something that the program refuses.
    pub(crate) fn load_unchecked(program: &Program, args: &Args) -> Result<Self, ConfigError> {
        Self::gather(program, args, args.environment())
    }

    fn gather(
        program: &Program,
        args: &Args,
        environment: impl IntoIterator<Item = (String, String)>,
    ) -> Result<Self, ConfigError> {
        let environment = environment.into_iter().gather();
        let layers = sources::load(program.name, args, &environment)?;
        let (program, args) = (*program, args.clone());
        Ok(Self { program, args, layers, environment, in_force: OnceLock::new() })
    }

    /// The program that this configuration is for.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// Reads a struct of options.
    pub fn read<T: Options>(&self) -> Result<T, ConfigError> {
        T::read(self)
    }

    /// Reads one declared option.
    pub fn get<T: Value<Via>, Via>(&self, group: &str, name: &str) -> Result<T, ConfigError> {
        let fail = |problem: &str| self.error(group, name, problem);
        if self.declaration(group, name).is_none() {
            return Err(fail("the program does not declare this option"));
        }
        let mut expansion = Expansion::default();
        let text = self.expand(group, name, &mut expansion).map_err(|problem| fail(&problem))?;
        T::parse(&text).map_err(|problem| match text.as_str() {
            "" => fail("it needs a value"),
            _ if expansion.secret => fail("the value is not valid"),
            // The indented line may be another option, and so a password.
            _ if text.contains('\n') => {
                fail("the value is not valid (note that the indented line below continues it)")
            }
            _ => fail(&problem),
        })
    }

    /// An error at the place where an option is set, for checks that span options.
    pub fn error(&self, group: &str, name: &str, problem: impl fmt::Display) -> ConfigError {
        ConfigError::new(self.place(group, name), problem)
    }

    /// One line for each option that is set but has no effect, is set under an old name, or is
    /// probably not read as its writer meant.
    pub fn warnings(&self) -> Vec<String> {
        let ignored = self.unsupported().filter_map(|option| {
            let Unsupported { group, name, treatment, reason } = option;
            self.find(group, name).filter(|_| matches!(treatment, Treatment::Ignored))?;
            Some(format!("{} is ignored: {reason}", self.place(group, name)))
        });
        let renamed = self.program.declarations().filter_map(|option| {
            let (group, name) = option.alias?;
            self.find(group, name)?;
            let place = self.place(group, name);
            Some(format!("{place} is now called [{}] {}", option.group, option.name))
        });
        let mistakes = self.program.declarations().filter_map(|option| self.likely_mistake(option));
        ignored.chain(renamed).chain(mistakes).collect()
    }

    /// Where a line was probably meant to set an option, but misspells its name or its group's.
    pub fn misspelling(&self, group: &str, name: &str) -> Option<String> {
        let folded = fold_group(group);
        let is_meant = |written: &Assignment| {
            spelling::is_near(&written.key, name)
                && spelling::is_near(written.group.trim(), &folded)
                && self.nearest(written).is_some_and(|nearest| nearest == name)
        };
        let (_, origin) = self.layers.iter().find_map(|layer| layer.last(is_meant))?;
        Some(origin.to_string())
    }

    /// The declared name that is closest to a written one, unless that is itself known.
    fn nearest(&self, written: &Assignment) -> Option<&'static str> {
        let is_written = |group, name| *written.group == *fold_group(group) && written.key == name;
        let declared = || self.program.declarations();
        let aliases = declared().filter_map(|option| option.alias);
        let mut known = (declared().map(|option| (option.group, option.name)).chain(aliases))
            .chain(self.unsupported().map(|option| (option.group, option.name)));
        if known.any(|(group, name)| is_written(group, name)) {
            return None;
        }
        let names = declared().map(|option| option.name);
        names.min_by_key(|name| spelling::distance(&written.key, name))
    }

    /// A typing mistake, or a habit from other INI dialects. oslo.config accepts both in silence.
    fn likely_mistake(&self, Declaration { group, name, .. }: &Declaration) -> Option<String> {
        if let Some(origin) = self.misspelling(group, name) {
            return Some(format!("{origin}: ignored; did you mean [{group}] {name}?"));
        }
        let (text, _) = self.find(group, name)?;
        let commented =
            text.split(char::is_whitespace).skip(1).any(|word| word.starts_with(['#', ';']));
        let place = self.place(group, name);
        commented.then(|| format!("{place} includes what follows # or ; on its line"))
    }

    fn unsupported(&self) -> impl Iterator<Item = &'static Unsupported> {
        self.program.unsupported.iter().chain(self.program.shared_unsupported)
    }

    pub(crate) fn check_refused(&self) -> Result<(), ConfigError> {
        let refusals = self.unsupported().filter_map(|option| {
            let Unsupported { group, name, treatment, reason } = option;
            let (text, _) = self.find(group, name)?;
            let is_refused = match treatment {
                Treatment::Ignored => false,
                Treatment::RefusedIf(value) => value::boolean(text) == Ok(*value),
                Treatment::RefusedIfSet => !text.is_empty(),
            };
            is_refused.then(|| self.error(group, name, format!("not supported: {reason}")))
        });
        ConfigError::all(refusals.map(Some))
    }

    fn place(&self, group: &str, name: &str) -> String {
        match self.find(group, name).map_or(Origin::Default, |(_, origin)| origin) {
            Origin::Environment => {
                format!("environment variable {}: [{group}] {name}", variable(group, name))
            }
            origin => format!("{origin}: [{group}] {name}"),
        }
    }

    fn declaration(&self, group: &str, name: &str) -> Option<&'static Declaration> {
        let group = fold_group(group);
        self.program.declarations().find(|d| d.name == name && fold_group(d.group) == group)
    }

    /// The text that an option is set to, before substitution.
    fn find(&self, group: &str, name: &str) -> Option<(&str, Origin<'_>)> {
        let folded = fold_group(group);
        let alias = self.declaration(group, name).and_then(|option| option.alias);
        let mut found = self.layers.iter().rev().filter_map(|layer| {
            let aliased = || alias.and_then(|(group, name)| layer.get(&fold_group(group), name));
            layer.get(&folded, name).or_else(aliased)
        });
        let Some(from_environment) = self.environment.get(&variable(group, name)) else {
            return found.next();
        };
        // oslo.config lets a flag beat the environment only if no file sets the option too.
        let only_flags = found.clone().all(|(_, origin)| matches!(origin, Origin::CommandLine));
        found.next().filter(|_| only_flags).or(Some((from_environment, Origin::Environment)))
    }

    /// An option's text or default, with its references replaced.
    fn expand(&self, group: &str, name: &str, expansion: &mut Expansion) -> Result<String, String> {
        let declared = self.declaration(group, name);
        // An option that is not ours may be some other program's password.
        expansion.secret |= declared.is_none_or(Declaration::is_secret);
        let text = match (self.find(group, name), declared) {
            (Some((text, _)), _) => text,
            (None, Some(option)) if option.system_hostname => return system_hostname(),
            (None, option) => option.map_or("", |option| option.default),
        };
        expansion.size += text.len();
        if expansion.size > MAX_VALUE_SIZE {
            return Err(format!("the value is over {} KiB", MAX_VALUE_SIZE >> 10));
        }
        template::expand(text, |reference| {
            expansion.references += 1;
            if expansion.references > MAX_REFERENCES {
                return Err(format!("its $references form a loop, or are over {MAX_REFERENCES}"));
            }
            let candidates = match reference.split_once('.') {
                Some(qualified) => [qualified; 2],
                None => [(group, reference), ("DEFAULT", reference)],
            };
            // Upstream declares more options than we do, so as a last resort any key will do.
            let declared = candidates.into_iter().find(|(g, n)| self.declaration(g, n).is_some());
            let set = || candidates.into_iter().find(|(g, n)| self.find(g, n).is_some());
            let Some((group, name)) = declared.or_else(set) else {
                let hidden = expansion.secret || text.contains('\n');
                let shown = if hidden { "..." } else { reference };
                return Err(format!("${shown} names no option (write $$ for a dollar sign)"));
            };
            self.expand(group, name, expansion)
        })
    }
}

fn variable(group: &str, name: &str) -> String {
    format!("OS_{group}__{name}").to_uppercase()
}

pub(crate) fn system_hostname() -> Result<String, String> {
    nix::unistd::gethostname()
        .map(|name| name.to_string_lossy().into_owned())
        .map_err(|error| format!("cannot get the system's host name: {error}"))
}
