//! The options of the `dhcp` extension.

use std::net::{IpAddr, Ipv4Addr};

use agent_runtime::{Config, ConfigError};
use neutron_types::MacAddr;

use crate::features::dns_forwarder;
use crate::features::responder::naming::CloudDomain;

/// On the wire, a time that never ends.
pub(super) const FOREVER: u32 = u32::MAX;
/// The shortest lease, as it is with dnsmasq.
const SHORTEST_LEASE: u32 = 120;
pub(super) const METADATA_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 169, 254);

agent_runtime::options! {
    pub(super) struct DhcpOptions {
        DEFAULT {
            /// The lease time of the `dhcp` extension in seconds, or -1 for no end.
            dhcp_lease_duration: i64 = 86400,
            /// The domain of guests' names, for the `dhcp` and `dns_forwarder` extensions.
            dns_domain: String = "openstacklocal",
            /// The MAC address that the `dhcp` extension answers from.
            base_mac: MacAddr = "fa:16:3e:00:00:00",
        }
        dhcp {
            /// Answer DHCPv6 and router solicitations too.
            enable_ipv6: bool = true,
            /// T1 in seconds, or 0 for half the lease time.
            dhcp_renewal_time: u32 = 0,
            /// T2 in seconds, or 0 for 7/8 of the lease time.
            dhcp_rebinding_time: u32 = 0,
        }
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Settings {
    pub(super) mac: MacAddr,
    pub(super) domain: CloudDomain,
    pub(super) times: Times,
    pub(super) serves_ipv6: bool,
    /// The name servers of a subnet that has none: those that `dns_forwarder` stands in for.
    pub(super) name_servers: Vec<IpAddr>,
    /// Whether this host serves metadata itself, so that a guest needs no router to reach it.
    pub(super) has_metadata: bool,
}

/// A lease's times, in seconds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Times {
    pub(super) lease: u32,
    pub(super) renewal: u32,
    pub(super) rebinding: u32,
}

impl Settings {
    pub(super) fn read(config: &Config) -> Result<Self, ConfigError> {
        let options: DhcpOptions = config.read()?;
        let error = |name, problem| config.error("DEFAULT", name, problem);
        let lease = match options.dhcp_lease_duration {
            -1 => FOREVER,
            seconds => u32::try_from(seconds)
                .map_err(|_| error("dhcp_lease_duration", "it must be -1, or 0 to 4294967295"))?,
        };
        if options.base_mac.is_multicast() {
            return Err(error("base_mac", "it is a multicast address"));
        }
        let extensions: Vec<String> = config.get("agent", "extensions")?;
        let is_on = |name| extensions.iter().any(|other| other == name);
        Ok(Self {
            mac: options.base_mac,
            domain: CloudDomain::new(&options.dns_domain)
                .ok_or_else(|| error("dns_domain", "it is no DNS name"))?,
            times: Times::new(lease, options.dhcp_renewal_time, options.dhcp_rebinding_time),
            serves_ipv6: options.enable_ipv6,
            name_servers: match is_on(dns_forwarder::OFFER.name) {
                true => dns_forwarder::name_servers(config)?,
                false => Vec::new(),
            },
            has_metadata: is_on("metadata_path"),
        })
    }

    /// The defaults, for tests and fuzzers.
    #[cfg(any(test, fuzzing))]
    pub(super) fn sample() -> Self {
        Self {
            mac: MacAddr::new([0xfa, 0x16, 0x3e, 0, 0, 0]),
            domain: CloudDomain::new("cloud.test.").unwrap_or_default(),
            times: Times::new(86400, 0, 0),
            serves_ipv6: true,
            name_servers: Vec::new(),
            has_metadata: false,
        }
    }
}

impl Times {
    /// A timer that is zero, or that would not come before the next one, gets RFC 2131's default.
    pub(super) fn new(lease: u32, renewal: u32, rebinding: u32) -> Self {
        let lease = lease.max(SHORTEST_LEASE);
        if lease == FOREVER {
            return Self { lease, renewal: FOREVER, rebinding: FOREVER };
        }
        let rebinding = if (1..lease).contains(&rebinding) { rebinding } else { lease - lease / 8 };
        let renewal = match renewal {
            _ if (1..rebinding).contains(&renewal) => renewal,
            _ if lease / 2 < rebinding => lease / 2,
            _ => rebinding.div_ceil(2),
        };
        Self { lease, renewal, rebinding }
    }
}
