//! The features. Each is one folder, and one line in a list below.

mod direct;
pub(crate) mod dvr;
mod gate;
mod qos;
pub(crate) mod trunks;

use std::sync::Arc;

use crate::config::{AgentOptions, Settings};
use crate::extension::{Extension, Feature, View};

/// Starts a feature, unless the settings leave it off.
type Start = fn(&Settings, &View) -> Option<Box<dyn Feature>>;

/// Those that are part of the agent. If two want one flow, the earlier has its way.
pub(crate) const BUILT_IN: &[(&str, Start)] = &[
    ("gate", gate::start),
    ("direct", direct::start),
    ("dvr", dvr::start),
    ("trunks", trunks::start),
];

/// Those that `[agent] extensions` can turn on.
pub(crate) fn extensions(options: &AgentOptions) -> Vec<Arc<dyn Extension>> {
    vec![Arc::new(qos::Qos::new(options))]
}
