//! Makes a namespace match its [`NamespaceSpec`].

use std::net::IpAddr;

use ipnet::IpNet;
use net_support::netlink::{Link, Netlink, Route, set_sysctl};
use tracing::{info, warn};

use super::spec::switch_name;
use super::{Device, NamespaceSpec, Switch, checksum, netfilter};
use crate::Error;
use crate::netns::{Namespace, on_own_thread};

/// The devices that the kernel puts in every namespace.
const BUILT_IN: [&str; 10] = [
    "lo", "gre0", "gretap0", "erspan0", "tunl0", "sit0", "ip6tnl0", "ip6gre0", "ip_vti0",
    "ip6_vti0",
];

const SYSCTLS: [(&str, &str); 4] = [
    // Removing a subnet's address must not take the others along.
    ("ipv4/conf/all/promote_secondaries", "1"),
    ("ipv4/ip_nonlocal_bind", "1"),
    // Lets haproxy bind its link-local address without waiting for duplicate detection.
    ("ipv6/ip_nonlocal_bind", "1"),
    // Guests must not be able to set our addresses and routes.
    ("ipv6/conf/default/accept_ra", "0"),
];

/// The devices that were found in a namespace.
pub(crate) struct FoundDevices(Vec<Link>);

impl FoundDevices {
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|link| link.name.as_str()).filter(|name| !BUILT_IN.contains(name))
    }
}

pub(crate) struct Wiring<'a> {
    pub(crate) switch: &'a Switch,
    /// `None` only for unplugging from a namespace that is gone.
    pub(crate) namespace: Option<&'a Namespace>,
}

impl Wiring<'_> {
    async fn inside<T: Default + Send + 'static>(
        &self,
        work: impl FnOnce(&Netlink) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        match self.namespace {
            Some(namespace) => namespace.enter(|| work(&Netlink::open()?)).await,
            None => Ok(T::default()),
        }
    }

    pub(crate) async fn found_devices(&self) -> Result<FoundDevices, Error> {
        self.inside(|netlink| Ok(netlink.links()?)).await.map(FoundDevices)
    }

    pub(crate) async fn addresses(&self) -> Result<Vec<IpAddr>, Error> {
        let all = self.inside(|netlink| Ok(netlink.addresses()?)).await?;
        Ok(all.iter().filter(|it| it.is_usable).map(|address| address.cidr.addr()).collect())
    }

    /// Whether the device is in the namespace and joined to the bridge.
    pub(crate) async fn is_plugged(
        &self,
        device: &Device,
        found: &FoundDevices,
    ) -> Result<bool, Error> {
        let inside = found.0.iter().any(|it| it.name == device.name && it.mac == Some(device.mac));
        // A userspace switch that restarts makes a new internal device and abandons the old one.
        let outside = nix::net::if_::if_nametoindex(switch_name(&device.name).as_str()).is_ok();
        Ok(self.switch.has(device).await? && inside && outside == device.is_veth())
    }

    /// Removes the port and the device of this name: from the switch, the namespace and the host.
    pub(crate) async fn unplug(&self, name: &str) -> Result<(), Error> {
        self.switch.remove(name).await?;
        let (inner, outer) = (name.to_owned(), switch_name(name));
        self.inside(move |netlink| Ok(netlink.delete_link(&inner)?)).await?;
        if outer.starts_with("tap") && nix::net::if_::if_nametoindex(outer.as_str()).is_ok() {
            on_own_thread(move || Ok(Netlink::open()?.delete_link(&outer)?)).await?;
        }
        Ok(())
    }

    /// Unplugs each device that is not to be kept. A failure is only logged.
    pub(crate) async fn unplug_stale(&self, found: &FoundDevices, keep: impl Fn(&str) -> bool) {
        for name in found.names().filter(|name| !keep(name)) {
            info!(device = name, "removing a stale device");
            self.unplug(name).await.unwrap_or_else(|error| warn!("{error}"));
        }
    }

    /// Gives the namespace its iptables rules, unless it has them.
    pub(crate) async fn filter(
        &self,
        spec: &NamespaceSpec,
        found: &FoundDevices,
    ) -> Result<(), Error> {
        match self.namespace {
            Some(namespace) => netfilter::converge(namespace, spec, &found.0).await,
            None => Ok(()),
        }
    }

    /// Plugs the device from scratch. The move into the namespace is the last step, so a device
    /// that is there proves that the other steps were done.
    pub(crate) async fn plug(&self, device: &Device, namespace: &Namespace) -> Result<(), Error> {
        info!(device = device.name, "plugging");
        self.unplug(&device.name).await?;
        namespace.enter(set_sysctls).await?;
        if device.is_veth() {
            let (inner, outer) = (device.name.clone(), switch_name(&device.name));
            on_own_thread(move || {
                Netlink::open()?.add_veth(&outer, &inner)?;
                Ok(set_sysctl(&format!("ipv6/conf/{outer}/disable_ipv6"), "1")?)
            })
            .await?;
        }
        self.switch.add(device).await?;
        let (name, mac, namespace) = (device.name.clone(), device.mac, namespace.clone());
        on_own_thread(move || Ok(Netlink::open()?.move_link(&name, mac, namespace.fd())?)).await
    }

    /// Gives a plugged device its state, addresses and routes, changing only what differs.
    pub(crate) async fn configure(
        &self,
        device: &Device,
        mtu: u32,
        userspace: bool,
    ) -> Result<(), Error> {
        let mtu = (mtu > 0).then_some(mtu);
        if device.is_veth() {
            let outer = switch_name(&device.name);
            on_own_thread(move || {
                let netlink = Netlink::open()?;
                Ok(netlink.set_link(&netlink.require_link(&outer)?, true, mtu)?)
            })
            .await?;
        }

        let device = device.clone();
        self.inside(move |netlink| {
            netlink.set_link(&netlink.require_link("lo")?, true, None)?;
            let link = netlink.require_link(&device.name)?;
            if device.is_veth() && userspace {
                checksum::stop_offloading(&device.name)?;
            }
            netlink.set_link(&link, true, mtu)?;
            let addressed = set_addresses(netlink, link.index, &device);
            // The routes only serve DNS forwarding, and a tenant can name any gateway.
            if let Err(error) = set_routes(netlink, link.index, &device) {
                warn!("{error}");
            }
            addressed
        })
        .await
    }
}

/// Whether new devices on this host get IPv6.
pub(crate) fn has_ipv6() -> bool {
    let disabled = std::fs::read_to_string("/proc/sys/net/ipv6/conf/default/disable_ipv6");
    disabled.is_ok_and(|flag| flag.trim() == "0")
}

/// Sets [`SYSCTLS`] in the calling thread's namespace. A lookup in `/proc/sys/net` takes longer
/// with each namespace on the host, so this runs before the steps that need it, not on every pass.
pub(crate) fn set_sysctls() -> Result<(), Error> {
    Ok(SYSCTLS.iter().try_for_each(|(name, value)| set_sysctl(name, value))?)
}

/// A duplicate address is deleted and added again, which repeats duplicate address detection.
fn set_addresses(netlink: &Netlink, link: u32, device: &Device) -> Result<(), Error> {
    let mut missing = device.addresses.clone();
    for found in netlink.addresses()?.into_iter().filter(|address| address.link == link) {
        if found.is_usable && missing.contains(&found.cidr) {
            missing.retain(|cidr| *cidr != found.cidr);
        } else if found.cidr.addr() != device.mac.link_local() {
            set_sysctls()?;
            netlink.delete_address(link, found.cidr)?;
        }
    }
    // One subnet's failure must not keep the other subnets from being served.
    let added = Vec::from_iter(missing.into_iter().map(|cidr| netlink.add_address(link, cidr)));
    Ok(added.into_iter().collect::<Result<(), _>>()?)
}

/// Sets the default routes, and a host route to each gateway that lies outside our subnets.
fn set_routes(netlink: &Netlink, link: u32, device: &Device) -> Result<(), Error> {
    let mut wanted = Vec::new();
    for &gateway in &device.gateways {
        if !device.addresses.iter().any(|cidr| cidr.contains(&gateway)) {
            wanted.push(Route { link, destination: gateway.into(), gateway: None });
        }
        let destination = IpNet::new_assert(gateway, 0).trunc();
        wanted.push(Route { link, destination, gateway: Some(gateway) });
    }

    let found = netlink.routes()?;
    let old_gateways: Vec<IpAddr> = found.iter().filter_map(|route| route.gateway).collect();
    let is_ours = |route: &Route| {
        let to_gateway = old_gateways.iter().any(|&ip| route.destination == ip.into());
        route.link == link && (route.destination.prefix_len() == 0 || to_gateway)
    };
    for route in found.iter().filter(|route| is_ours(route) && !wanted.contains(route)) {
        netlink.delete_route(*route)?;
    }
    wanted.retain(|route| !found.contains(route));
    Ok(wanted.into_iter().try_for_each(|route| netlink.add_route(route))?)
}
