//! The features. Each is one folder, and one line in a list below.

mod arp;
pub(crate) mod dhcp;
mod direct;
pub(crate) mod dns_forwarder;
pub(crate) mod drops;
pub(crate) mod dvr;
mod fdb;
mod gate;
pub(crate) mod half_bound;
pub(crate) mod headers;
mod local_ip;
pub(crate) mod log;
mod metadata_path;
mod qos;
mod responder;
mod smartnic;
pub(crate) mod trunks;

use std::sync::Arc;

use agent_runtime::{Config, ConfigError, Declaration};

use crate::config::Settings;
use crate::extension::{Extension, Feature, View};

/// Starts a feature, unless the settings leave it off.
type Start = fn(&Settings, &View) -> Option<Box<dyn Feature>>;

/// Those that are part of the agent. If two want one flow, the earlier has its way.
pub(crate) const BUILT_IN: &[(&str, Start)] = &[
    ("gate", gate::start),
    ("direct", direct::start),
    ("dvr", dvr::start),
    ("trunks", trunks::start),
    ("smartnic", smartnic::start),
    ("uplinks", crate::uplinks::record::start),
    (drops::NAME, drops::start),
    ("half_bound", half_bound::start),
];

/// Those that `[agent] extensions` can turn on.
#[rustfmt::skip]
pub(crate) const EXTENSIONS: &[Offer] = &[
    qos::OFFER,
    local_ip::OFFER,
    metadata_path::OFFER,
    log::OFFER,
    fdb::OFFER,
    dhcp::OFFER,
    dns_forwarder::OFFER,
];

/// An extension that the agent has, before its options are read.
pub(crate) struct Offer {
    pub(crate) name: &'static str,
    pub(crate) options: &'static [Declaration],
    /// It is called only if the extension is turned on, so an unused one's options stop nothing.
    pub(crate) read: fn(&Config) -> Result<Arc<dyn Extension>, ConfigError>,
}
