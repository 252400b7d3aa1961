//! The veth pairs that join bridges.

use std::io;
use std::time::Duration;

use net_support::netlink::{Error, Netlink, set_sysctl};
use tracing::warn;

use crate::config::Link;

const DEADLINE: Duration = Duration::from_secs(10);

/// Creates a link's pair, down, if it is missing. Returns whether it was missing.
pub(super) async fn create(link: &Link) -> io::Result<bool> {
    let (inner, outer) = (link.inner.clone(), link.outer.clone());
    with_netlink(move |netlink| {
        if netlink.link(&inner)?.is_some() {
            return Ok(false);
        }
        netlink.add_veth(&inner, &outer)?;
        // With IPv6, the host would solicit routers on a tenant's flat network, and be reachable.
        for device in [inner, outer] {
            if let Err(error) = set_sysctl(&format!("ipv6/conf/{device}/disable_ipv6"), "1") {
                warn!("cannot turn IPv6 off on {device}: {}", error.cause);
            }
        }
        Ok(true)
    })
    .await
}

/// Sets a link's pair up or down.
pub(super) async fn configure(link: &Link, mtu: Option<u32>, up: bool) -> io::Result<()> {
    let ends = [link.inner.clone(), link.outer.clone()];
    with_netlink(move |netlink| {
        ends.iter().try_for_each(|name| netlink.set_link(&netlink.require_link(name)?, up, mtu))
    })
    .await
}

/// Deletes a device and its peer, if the device exists and is a veth. Returns whether it did.
pub(crate) async fn delete(name: &str) -> io::Result<bool> {
    let name = name.to_owned();
    with_netlink(move |netlink| match netlink.link(&name)? {
        Some(device) if device.is_veth => netlink.delete_link(&name).map(|()| true),
        _ => Ok(false),
    })
    .await
}

async fn with_netlink<T: Send + 'static>(
    work: impl FnOnce(&Netlink) -> Result<T, Error> + Send + 'static,
) -> io::Result<T> {
    let task = tokio::task::spawn_blocking(|| work(&Netlink::open()?));
    tokio::time::timeout(DEADLINE, task).await??.map_err(|error| error.cause)
}
