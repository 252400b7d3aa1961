//! Which proxy a network should have, and whose account it runs under.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};

use ipnet::{IpNet, Ipv4Net};
use neutron_types::{NetworkId, RouterId};
use nix::unistd::{Gid, Group, Uid, User};

use crate::host::{METADATA_V6, NamespaceSpec};
use crate::scope::{Omission, ServerScope};
use crate::{Error, MetadataSettings};

const LINK_LOCAL: IpNet = IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::new(169, 254, 0, 0), 16));

/// Where the metadata agent is to look for the guest.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Identity {
    Network(NetworkId),
    /// On any network of this router.
    Router(RouterId),
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Network(id) => id.fmt(f),
            Self::Router(id) => id.fmt(f),
        }
    }
}

/// The proxy that a network should have.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Proxy {
    pub(super) identity: Identity,
    pub(super) ipv6_devices: Vec<String>,
}

impl Proxy {
    pub(crate) fn wanted(
        scopes: &[ServerScope<'_>],
        spec: &NamespaceSpec,
        settings: &MetadataSettings,
        omissions: &mut Vec<Omission>,
    ) -> Option<Self> {
        let first = scopes.first()?;
        let network = first.network;
        let for_router = settings.metadata_network
            && network.all_subnets().any(|it| LINK_LOCAL.contains(&it.cidr));
        let needed =
            for_router || network.all_subnets().any(|it| it.enable_dhcp && network.isolates(it));
        if network.ovn_metadata_port().is_some()
            || !(settings.force || (settings.isolated && needed))
        {
            return None;
        }

        let router_port = first.ports.iter().find(|port| for_router && port.is_router_interface());
        let router = router_port.and_then(|port| {
            let router = port.device_id.parse().ok();
            if router.is_none() {
                omissions.push(Omission::of_port(port.id, &port.device_id, "it is no router id"));
            }
            router
        });
        let ipv6_devices = (scopes.iter().zip(&spec.devices))
            .filter(|(scope, _)| scope.own_port.admin_state_up)
            .filter(|(_, device)| device.addresses.contains(&IpAddr::V6(METADATA_V6).into()))
            .map(|(_, device)| device.name.clone())
            .collect();
        Some(Self {
            identity: router.map_or(Identity::Network(network.id), Identity::Router),
            ipv6_devices,
        })
    }
}

impl MetadataSettings {
    /// Whether a proxy would run as a user or group other than this process's, which takes
    /// `CAP_SETUID` and `CAP_SETGID`.
    pub fn changes_account(&self) -> bool {
        let own = Self { user: None, group: None, ..self.clone() };
        let accounts = (Account::look_up(self), Account::look_up(&own));
        (self.isolated || self.force) && matches!(accounts, (Ok(proxy), Ok(own)) if proxy != own)
    }
}

/// The names of the user and the group that haproxy runs as.
#[derive(Default, PartialEq)]
pub(super) struct Account {
    pub(super) user: String,
    pub(super) group: String,
}

impl Account {
    pub(super) fn look_up(settings: &MetadataSettings) -> Result<Self, Error> {
        let user = settings.user.clone().unwrap_or_else(|| Uid::effective().to_string());
        let group = settings.group.clone().unwrap_or_else(|| Gid::effective().to_string());
        let found_user = match user.parse() {
            Ok(id) => User::from_uid(Uid::from_raw(id)),
            Err(_) => User::from_name(&user),
        };
        let found_group = match group.parse() {
            Ok(id) => Group::from_gid(Gid::from_raw(id)),
            Err(_) => Group::from_name(&group),
        };
        let unknown =
            |name, text| Error::Setting { name, reason: format!("{text:?} is not known") };
        Ok(Self {
            user: found_user
                .ok()
                .flatten()
                .ok_or_else(|| unknown("metadata_proxy_user", user))?
                .name,
            group: (found_group.ok().flatten())
                .ok_or_else(|| unknown("metadata_proxy_group", group))?
                .name,
        })
    }
}
