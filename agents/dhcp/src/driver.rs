//! The drivers that the `dhcp_driver` option can name.

use std::sync::Arc;

use dhcp_driver::{DhcpDriver, Dnsmasq, Error, Settings};
use ovs_lib::ovsdb::Client;

type Build = fn(Settings, Client) -> Result<Arc<dyn DhcpDriver>, Error>;

/// A [`DhcpDriver`]'s name in the `dhcp_driver` option, and how to make one.
#[derive(Debug, Clone, Copy)]
pub struct Driver {
    pub(crate) name: &'static str,
    pub(crate) build: Build,
}

impl Driver {
    pub(crate) const DNSMASQ: Self =
        Self::new("neutron.agent.linux.dhcp.Dnsmasq", |settings, switch| {
            Ok(Arc::new(Dnsmasq::new(settings, switch)?))
        });

    /// `build` gets the agent's settings and its client of the switch's database. The `check`
    /// subcommand calls it too, so it must change nothing on the host.
    pub const fn new(name: &'static str, build: Build) -> Self {
        Self { name, build }
    }
}
