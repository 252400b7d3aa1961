//! What all networks share.

use std::sync::Arc;

use super::directories::Directories;
use crate::Settings;
use crate::host::Switch;
use crate::metadata::Proxies;

pub(crate) struct Host {
    pub(crate) settings: Arc<Settings>,
    pub(crate) directories: Directories,
    pub(crate) switch: Switch,
    pub(crate) proxies: Proxies,
    pub(crate) has_ipv6: bool,
}
