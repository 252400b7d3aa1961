//! Every option's value, and the place that it came from. Nothing here holds a secret.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};

use super::ini::fold_group;
use super::secrets::{MASK, Secrets, mask_secret_url, mask_url, mask_value, names_a_secret};
use super::sources::Origin;
use super::{Config, Declaration, Expansion, Program, variable};
use crate::Args;

/// A whole configuration, as the `config` subcommand shows it.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Listing {
    pub(crate) version: String,
    /// Weakest first.
    pub(crate) files: Vec<String>,
    pub(crate) settings: Vec<Setting>,
    /// What a running daemon's files now say, where that is not what it runs with.
    pub(crate) pending: Vec<Setting>,
    pub(crate) warnings: Vec<String>,
    /// What would stop a daemon from starting.
    pub(crate) problems: Vec<String>,
}

/// One option.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Setting {
    pub(crate) group: String,
    pub(crate) name: String,
    pub(crate) value: String,
    #[serde(flatten)]
    pub(crate) place: Place,
    /// The other places that set it, strongest first.
    pub(crate) overrides: Vec<Place>,
    /// Of the unmasked value, to tell that a secret has changed. It never leaves the process.
    #[serde(skip)]
    digest: u64,
}

/// Where a value came from.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "source", rename_all = "snake_case")]
pub(crate) enum Place {
    File { file: String, line: usize },
    Environment { variable: String },
    CommandLine,
    Default,
}

impl Config {
    pub(crate) fn listing(&self) -> Listing {
        let mut settings: Vec<_> = self.program.declarations().map(|it| self.setting(it)).collect();
        settings.sort_by(|one, other| one.key().cmp(&other.key()));
        settings.dedup_by(|one, other| one.key() == other.key());
        let files = self.layers.iter().filter_map(|layer| layer.file());
        Listing {
            version: env!("CARGO_PKG_VERSION").into(),
            files: files.map(|file| file.display().to_string()).collect(),
            settings,
            warnings: self.warnings(),
            ..Listing::default()
        }
    }

    fn setting(&self, option @ Declaration { group, name, .. }: &Declaration) -> Setting {
        let found = self.find(group, name);
        let written = found.map_or(option.default, |(text, _)| text);
        let mut expansion = Expansion::default();
        let expanded = self.expand(group, name, &mut expansion);
        let text = expanded.as_deref().unwrap_or(written);
        let value = match text {
            "" => String::new(),
            _ if option.is_url => mask_secret_url(text),
            _ if option.is_secret() => MASK.into(),
            // A reference to a secret, or to another program's option, stays a reference.
            _ if expansion.secret => mask_value(written),
            _ => mask_value(text),
        };

        let place_of = |origin| match origin {
            Origin::File(file, line) => Place::File { file: file.display().to_string(), line },
            Origin::Environment => Place::Environment { variable: variable(group, name) },
            Origin::CommandLine => Place::CommandLine,
            Origin::Default => Place::Default,
        };
        let place = place_of(found.map_or(Origin::Default, |(_, origin)| origin));
        let names: Vec<_> = [(*group, *name)].into_iter().chain(option.alias).collect();
        let mut origins = Vec::new();
        for layer in self.layers.iter().rev() {
            let sets = |(group, name): &(&str, &str)| layer.origins(&fold_group(group), name);
            origins.extend(names.iter().flat_map(sets));
        }
        let overrides = origins.into_iter().map(place_of).filter(|other| *other != place).collect();

        let mut hasher = DefaultHasher::new();
        text.hash(&mut hasher);
        let (group, name, digest) = ((*group).into(), (*name).into(), hasher.finish());
        Setting { group, name, value, place, overrides, digest }
    }

    /// The secrets of every program that shares these files, and the ones that were overridden.
    pub(crate) fn secrets(&self) -> Secrets {
        let mut secrets = Secrets::default();
        for option in self.program.declarations().filter(|option| option.is_secret()) {
            let value = self.expand(option.group, option.name, &mut Expansion::default());
            secrets.note(!option.is_url, &value.unwrap_or_default());
        }
        let written = self.layers.iter().flat_map(|layer| layer.assignments());
        let written = written.map(|assignment| (&assignment.key, &assignment.value));
        let variables = self.environment.iter().filter(|(name, _)| name.starts_with("OS_"));
        for (name, value) in written.chain(variables) {
            secrets.note(names_a_secret(name), value);
        }
        secrets
    }

    /// The record of what a daemon that starts with this configuration runs with.
    pub(crate) fn in_force(&self) -> InForce {
        let record = || InForce {
            program: self.program,
            args: self.args.clone(),
            listing: Arc::new(Mutex::new(self.listing())),
        };
        self.in_force.get_or_init(record).clone()
    }
}

impl Listing {
    pub(crate) fn add_problems(&mut self, problems: impl IntoIterator<Item = String>) {
        // A fault may quote the value, and any option may be given a URL by mistake.
        self.problems.extend(problems.into_iter().map(|problem| mask_url(&problem)));
    }
}

impl Setting {
    /// `DEFAULT` sorts first.
    fn key(&self) -> (bool, String, &str) {
        (self.group != "DEFAULT", fold_group(&self.group), &self.name)
    }
}

/// The settings that a daemon runs with, whatever has since been done to its files. Clones share it.
#[derive(Clone)]
pub(crate) struct InForce {
    program: Program,
    args: Args,
    listing: Arc<Mutex<Listing>>,
}

impl fmt::Debug for InForce {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("InForce").finish_non_exhaustive()
    }
}

impl InForce {
    /// Notes that the daemon has taken these options from a newer configuration.
    pub(crate) fn update(&self, newer: &Config, options: &[Declaration]) {
        for new in options.iter().map(|option| newer.setting(option)) {
            if let Some(old) = self.lock().settings.iter_mut().find(|old| old.key() == new.key()) {
                *old = new;
            }
        }
    }

    pub(crate) fn listing(&self) -> Listing {
        self.lock().clone()
    }

    /// The listing, with what the files now say otherwise. Reading them may block.
    pub(crate) fn compared_with_files(&self) -> Listing {
        let mut listing = self.listing();
        match Config::load(&self.program, &self.args) {
            Ok(config) => {
                let pairs = config.listing().settings.into_iter().zip(&listing.settings);
                let changed = pairs.filter(|(new, old)| new.digest != old.digest);
                listing.pending = changed.map(|(new, _)| new).collect();
            }
            Err(error) => listing.add_problems(error.into_faults()),
        }
        listing
    }

    fn lock(&self) -> MutexGuard<'_, Listing> {
        self.listing.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
