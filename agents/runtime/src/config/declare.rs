//! Declaring options, once, for both the code and the manual.

use super::{Config, ConfigError, names_a_secret};

/// Declares a struct of options, and implements [`Options`] for it.
///
/// Each field is `name: Type = default`, under its group and below one line of help. The
/// types are those of [`Value`](crate::Value). An option with no default reads as empty text.
/// Marks in brackets are the methods of [`Declaration`].
///
/// ```
/// use std::{net::IpAddr, path::PathBuf, time::Duration};
///
/// agent_runtime::options! {
///     /// What a made-up agent reads.
///     pub struct Settings {
///         DEFAULT {
///             /// Where leases are kept.
///             lease_dir: PathBuf = "$state_path/leases",
///             /// How long to wait.
///             timeout: Duration = 60 [alias("DEFAULT", "wait")],
///         }
///         ovs {
///             /// The tunnel endpoint.
///             local_ip: Option<IpAddr>,
///         }
///     }
/// }
/// ```
#[macro_export]
macro_rules! options {
    ($(#[$meta:meta])* $vis:vis struct $name:ident {$(
        $group:ident {$(
            $(#[doc = $help:literal])+
            $field:ident: $type:ty $(= $default:literal $([$($mark:ident $(($($arg:expr),*))?),+])?)?,
        )*}
    )*}) => {
        $(#[$meta])*
        #[derive(Debug, Clone)]
        #[non_exhaustive]
        $vis struct $name {$($(
            $(#[doc = $help])+
            $vis $field: $type,
        )*)*}

        impl $crate::Options for $name {
            const DECLARED: &'static [$crate::Declaration] = &[$($(
                $crate::Declaration::new(
                    stringify!($group),
                    stringify!($field),
                    concat!($($default)?),
                    concat!($($help),+),
                    <$type as $crate::Value<_>>::kind,
                )$($($(.$mark($($($arg),*)?))+)?)?,
            )*)*];

            fn read(config: &$crate::Config) -> Result<Self, $crate::ConfigError> {
                $($(let $field = config.get::<$type, _>(stringify!($group), stringify!($field));)*)*
                $crate::ConfigError::all([$($($field.as_ref().err(),)*)*])?;
                Ok(Self {$($($field: $field?,)*)*})
            }
        }
    };
}

/// A struct of options. Declare one with [`options!`](crate::options).
pub trait Options: Sized {
    /// Its options, to be given to [`Program::new`].
    const DECLARED: &'static [Declaration];

    /// Reads and checks each of them.
    fn read(config: &Config) -> Result<Self, ConfigError>;
}

/// One option.
#[derive(Debug, Clone, Copy)]
pub struct Declaration {
    pub(super) group: &'static str,
    pub(super) name: &'static str,
    pub(super) default: &'static str,
    pub(super) help: &'static str,
    pub(super) kind: fn() -> String,
    pub(super) alias: Option<(&'static str, &'static str)>,
    secret: bool,
    pub(super) is_url: bool,
    pub(super) system_hostname: bool,
}

impl Declaration {
    #[doc(hidden)]
    pub const fn new(
        group: &'static str,
        name: &'static str,
        default: &'static str,
        help: &'static str,
        kind: fn() -> String,
    ) -> Self {
        Self {
            group,
            name,
            default,
            help,
            kind,
            alias: None,
            secret: false,
            is_url: false,
            system_hostname: false,
        }
    }

    /// Also reads the option under an older name.
    pub const fn alias(self, group: &'static str, name: &'static str) -> Self {
        Self { alias: Some((group, name)), ..self }
    }

    /// Keeps every part of the value out of error messages, listings and bundles.
    pub const fn secret(self) -> Self {
        Self { secret: true, ..self }
    }

    /// Like [`secret`](Self::secret), but a listing shows the URL's users and hosts.
    pub const fn secret_url(self) -> Self {
        Self { secret: true, is_url: true, ..self }
    }

    /// Another crate's option may have a telling name and lack the mark.
    pub(super) fn is_secret(&self) -> bool {
        self.secret || names_a_secret(self.name) && (self.kind)() == "string"
    }

    /// Makes the system's host name the default.
    pub const fn system_hostname(self) -> Self {
        Self { system_hostname: true, ..self }
    }
}

/// An option that deployments set but that has no effect here.
#[derive(Debug, Clone, Copy)]
pub struct Unsupported {
    pub(super) group: &'static str,
    pub(super) name: &'static str,
    pub(super) treatment: Treatment,
    pub(super) reason: &'static str,
}

#[derive(Debug, Clone, Copy)]
pub(super) enum Treatment {
    Ignored,
    RefusedIf(bool),
    RefusedIfSet,
}

impl Unsupported {
    /// Setting it gives one warning.
    pub const fn ignored(group: &'static str, name: &'static str, reason: &'static str) -> Self {
        Self { group, name, treatment: Treatment::Ignored, reason }
    }

    /// Setting this boolean to `value` stops start-up.
    pub const fn refused_if(
        group: &'static str,
        name: &'static str,
        value: bool,
        reason: &'static str,
    ) -> Self {
        Self { group, name, treatment: Treatment::RefusedIf(value), reason }
    }

    /// Setting it to anything but empty text stops start-up.
    pub const fn refused(group: &'static str, name: &'static str, reason: &'static str) -> Self {
        Self { group, name, treatment: Treatment::RefusedIfSet, reason }
    }
}

/// A program, and what it reads besides the options that all agents share.
#[derive(Debug, Clone, Copy)]
#[must_use]
pub struct Program {
    /// Upstream's name for it, which names its default configuration and log files.
    pub name: &'static str,
    pub(crate) usual_file: Option<&'static str>,
    pub(crate) options: &'static [&'static [Declaration]],
    pub(crate) unsupported: &'static [Unsupported],
    pub(crate) shared_options: &'static [&'static [Declaration]],
    pub(crate) shared_unsupported: &'static [Unsupported],
}

impl Program {
    /// The same program, with these options in place of its own.
    pub const fn with_options(self, options: &'static [&'static [Declaration]]) -> Self {
        Self { options, ..self }
    }

    /// The same program, with the options that it warns about or refuses.
    pub const fn with_unsupported(self, unsupported: &'static [Unsupported]) -> Self {
        Self { unsupported, ..self }
    }

    /// The same program, with the file under `/etc/neutron` that it is usually given after
    /// `neutron.conf`. `config` and `bundle` read those two when they have nothing else to go by.
    pub const fn with_usual_file(self, file: &'static str) -> Self {
        Self { usual_file: Some(file), ..self }
    }

    pub(super) fn declarations(&self) -> impl Iterator<Item = &'static Declaration> + use<> {
        self.options.iter().chain(self.shared_options).copied().flatten()
    }

    /// The program's own options, as Markdown tables.
    pub fn reference(&self) -> String {
        let declared: Vec<&Declaration> = self.options.iter().copied().flatten().collect();
        let mut groups: Vec<&str> = declared.iter().map(|option| option.group).collect();
        groups.sort_unstable();
        groups.dedup();

        let mut text = String::new();
        for group in groups {
            text += &format!("\n### `[{group}]`\n\n| Option | Type | Default | Meaning |\n");
            text += "|---|---|---|---|\n";
            text.extend(declared.iter().filter(|option| option.group == group).map(|o| row(o)));
        }
        if !self.unsupported.is_empty() {
            text += "\n### Not supported\n\n| Option | Treatment | Why |\n|---|---|---|\n";
        }
        for Unsupported { group, name, treatment, reason } in self.unsupported {
            let treatment = match treatment {
                Treatment::Ignored => "one warning".to_owned(),
                Treatment::RefusedIf(value) => format!("refused if `{value}`"),
                Treatment::RefusedIfSet => "refused if set".to_owned(),
            };
            text += &format!("| `[{group}] {name}` | {treatment} | {reason} |\n");
        }
        text
    }
}

fn row(option: &Declaration) -> String {
    let default = match option.default {
        _ if option.system_hostname => "the system's host name".to_owned(),
        "" => String::new(),
        text => format!("`{text}`"),
    };
    let mut help = option.help.trim().replace('|', "\\|");
    if let Some((group, name)) = option.alias {
        help += &format!(" Formerly `[{group}] {name}`.");
    }
    format!("| `{}` | {} | {default} | {help} |\n", option.name, (option.kind)())
}
