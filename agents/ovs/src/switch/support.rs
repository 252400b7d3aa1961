//! Whether a switch and its host can do what the configuration asks.

use std::net::IpAddr;

use ovs_lib::ovsdb::{Replica, RootRow};

use crate::Error;
use crate::config::{Layout, Role};
use crate::database::{bridge_row, release};

/// The first release whose flow monitor works over OpenFlow 1.4. Drift is noticed through it.
const MINIMUM_VERSION: (u32, u32) = (3, 0);

/// Checks a switch whose `ovs-vswitchd` has run, and so has written what it supports.
pub(crate) fn check_support(replica: &Replica, layout: &Layout) -> Result<(), Error> {
    if let Some(root) = replica.root() {
        check_features(root, layout)?;
    }
    for (id, bridge) in layout.bridges.iter() {
        if let (Role::Physical(network), None) = (&bridge.role, bridge_row(replica, layout, id)) {
            return Err(Error::MissingBridge {
                bridge: bridge.name.clone(),
                network: network.clone(),
            });
        }
    }
    match &layout.overlay {
        Some(overlay) if !host_addresses()?.contains(&overlay.local_ip) => {
            Err(Error::LocalIp(overlay.local_ip))
        }
        _ => Ok(()),
    }
}

fn check_features(root: &RootRow, layout: &Layout) -> Result<(), Error> {
    if let Some(version) = &root.ovs_version
        && release(root).is_some_and(|found| found < MINIMUM_VERSION)
    {
        let (major, minor) = MINIMUM_VERSION;
        return Err(Error::OldSwitch {
            found: version.clone(),
            needed: format!("{major}.{minor}"),
        });
    }
    if !root.datapath_types.contains(&layout.datapath_type) {
        return Err(Error::Lacks { what: "datapath type", name: layout.datapath_type.clone() });
    }
    let tunnels = layout.overlay.iter().flat_map(|overlay| {
        overlay.types.iter().map(|&kind| overlay.tunnel(kind, overlay.local_ip).interface_type())
    });
    match tunnels.into_iter().find(|&kind| !root.iface_types.contains(kind)) {
        Some(kind) => Err(Error::Lacks { what: "tunnel type", name: kind.into() }),
        None => Ok(()),
    }
}

/// The addresses on this host's interfaces.
fn host_addresses() -> Result<Vec<IpAddr>, Error> {
    let interfaces = nix::ifaddrs::getifaddrs().map_err(|errno| Error::Addresses(errno.into()))?;
    let address = |socket: nix::sys::socket::SockaddrStorage| {
        let v4 = socket.as_sockaddr_in().map(|v4| v4.ip().into());
        v4.or(socket.as_sockaddr_in6().map(|v6| v6.ip().into()))
    };
    Ok(interfaces.filter_map(|interface| address(interface.address?)).collect())
}
