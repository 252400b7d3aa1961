//! The options that every [`Program`] has, gathered from the modules that read them.

use crate::admin::AdminOptions;
use crate::broker::{BrokerOptions, RabbitGroup};
use crate::logging::LogOptions;
use crate::{CommonOptions, Declaration, Options, OvsdbOptions, Program, Unsupported};

const OPTIONS: &[&[Declaration]] = &[
    CommonOptions::DECLARED,
    LogOptions::DECLARED,
    OvsdbOptions::DECLARED,
    BrokerOptions::DECLARED,
    RabbitGroup::DECLARED,
    AdminOptions::DECLARED,
];

const UNSUPPORTED: &[Unsupported] = &[
    Unsupported::refused_if("DEFAULT", "use_namespaces", false, "namespaces keep tenants apart"),
    Unsupported::refused("DEFAULT", "config_source", "remote configuration is not read"),
    Unsupported::ignored("DEFAULT", "verbose", "informational messages are always logged"),
    Unsupported::ignored("DEFAULT", "log_config_append", "it configures Python's logging"),
    Unsupported::ignored("DEFAULT", "log_rotation_type", "rotate the file with logrotate"),
];

impl Program {
    /// What all agents share.
    pub const SHARED: Self = Self::new("neutron", OPTIONS).with_unsupported(UNSUPPORTED);

    /// A program that reads these options: [`Options::DECLARED`] of each of its own structs.
    pub const fn new(name: &'static str, options: &'static [&'static [Declaration]]) -> Self {
        Self {
            name,
            usual_file: None,
            options,
            unsupported: &[],
            shared_options: OPTIONS,
            shared_unsupported: UNSUPPORTED,
        }
    }
}
