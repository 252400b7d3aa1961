//! The host's device on the metadata bridge, where haproxy listens.

use std::net::{IpAddr, Ipv6Addr};

use ipnet::IpNet;
use net_support::netlink::{Error, Link, Netlink, Route, set_sysctl};
use tracing::debug;

use super::flows::{PROVIDER_PREFIX, SERVICE_V6};
use super::options::Settings;

pub(super) const NAME: &str = "tap-meta";
/// A made-up router with a permanent entry, so that the host never has to discover a guest.
const NEXT_HOP: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1);

#[derive(Debug, Clone, Copy)]
pub(super) struct Tap {
    pub(super) index: u32,
    pub(super) has_ipv6: bool,
}

/// Raises the device, which the switch has made, and gives it its addresses. It blocks.
pub(super) fn configure(settings: &Settings) -> Result<Tap, Error> {
    let netlink = Netlink::open()?;
    let link = netlink.require_link(NAME)?;
    netlink.set_link(&link, true, None)?;
    let length = settings.options.provider_cidr.prefix_len();
    let own = IpNet::new_assert(settings.proxy_address().into(), length);
    let addresses = netlink.addresses()?.into_iter().filter(|it| it.link == link.index);
    let addresses: Vec<_> = addresses.map(|it| it.cidr).collect();
    for &stale in addresses.iter().filter(|&&it| it.addr().is_ipv4() && it != own) {
        netlink.delete_address(link.index, stale)?;
    }
    if !addresses.contains(&own) {
        netlink.add_address(link.index, own)?;
    }
    // A host may well have IPv6 turned off.
    let ipv6 = configure_ipv6(&netlink, &link, &addresses, settings);
    let ipv6 = ipv6.inspect_err(|error| debug!("metadata is not served over IPv6: {error}"));
    Ok(Tap { index: link.index, has_ipv6: ipv6.is_ok() })
}

fn configure_ipv6(
    netlink: &Netlink,
    link: &Link,
    addresses: &[IpNet],
    settings: &Settings,
) -> Result<(), Error> {
    let own = IpNet::new_assert(SERVICE_V6.into(), 64);
    if !addresses.contains(&own) {
        // haproxy cannot bind an address while the kernel looks for its duplicates. If this fails,
        // haproxy starts at a later attempt.
        let _ = set_sysctl(&format!("ipv6/conf/{NAME}/accept_dad"), "0");
        netlink.add_address(link.index, own)?;
    }
    netlink.add_neighbour(link.index, NEXT_HOP, settings.options.provider_base_mac)?;
    let destination = IpNet::new_assert(PROVIDER_PREFIX.into(), 96);
    netlink.add_route(Route { link: link.index, destination, gateway: Some(IpAddr::V6(NEXT_HOP)) })
}
