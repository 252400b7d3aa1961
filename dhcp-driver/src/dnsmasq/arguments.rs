//! dnsmasq's command line.

use std::path::Path;

use ipnet::IpNet;

use super::file;
use crate::scope::Scope;
use crate::{DnsmasqSettings, Ipv6Mode, Subnet};

/// The subnets that get a DHCP range, and how many leases those may hold.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Pool {
    pub(super) ranges: Vec<IpNet>,
    pub(super) capacity: u32,
}

impl Pool {
    pub(super) fn new(scope: &Scope<'_>, settings: &DnsmasqSettings) -> Self {
        let ranges = Vec::from_iter(scope.served().filter(|it| has_range(it)).map(|it| it.cidr));
        let size = |range: &IpNet| {
            2u32.saturating_pow(u32::from(range.max_prefix_len() - range.prefix_len()))
        };
        let capacity = ranges.iter().map(size).fold(0, u32::saturating_add).min(settings.lease_max);
        Self { ranges, capacity }
    }
}

fn has_range(subnet: &Subnet) -> bool {
    let speaks_dhcpv6 = match subnet.ipv6_address_mode {
        Some(mode) => mode != Ipv6Mode::Slaac,
        None => subnet.ipv6_ra_mode.is_none(),
    };
    !subnet.is_ipv6() || (speaks_dhcpv6 && subnet.cidr.prefix_len() >= 64)
}

/// Neutron's arguments, in Neutron's order, so that either agent can tell what the other started.
pub(super) fn render(
    scope: &Scope<'_>,
    settings: &DnsmasqSettings,
    directory: &Path,
    log_file: Option<&Path>,
) -> Vec<String> {
    let mut args = vec!["--no-hosts".to_owned()];
    if !settings.local_resolv || !settings.dns_servers.is_empty() {
        args.push("--no-resolv".into());
    }
    for (flag, name) in [
        ("pid-file", file::PID),
        ("dhcp-hostsfile", file::HOST),
        ("addn-hosts", file::ADDN_HOSTS),
        ("dhcp-optsfile", file::OPTS),
        ("dhcp-leasefile", file::LEASES),
    ] {
        args.push(format!("--{flag}={}", directory.join(name).display()));
    }
    args.push("--dhcp-match=set:ipxe,175".into());
    args.push("--dhcp-userclass=set:ipxe6,iPXE".into());
    args.push("--local-service".into());
    args.push("--bind-dynamic".into());

    let lease = settings.lease_duration.map_or("infinite".into(), |seconds| format!("{seconds}s"));
    for subnet in scope.served().filter(|subnet| has_range(subnet)) {
        let (id, start) = (subnet.id, subnet.cidr.network());
        let mask = match subnet.cidr {
            IpNet::V4(cidr) => cidr.netmask().to_string(),
            IpNet::V6(cidr) => cidr.prefix_len().to_string(),
        };
        args.push(format!("--dhcp-range=set:subnet-{id},{start},static,{mask},{lease}"));
    }
    if scope.network.mtu > 0 {
        args.push(format!("--dhcp-option-force=option:mtu,{}", scope.network.mtu));
    }
    args.push(format!("--dhcp-lease-max={}", Pool::new(scope, settings).capacity));
    for (timer, seconds) in [("T1", settings.renewal_time), ("T2", settings.rebinding_time)] {
        args.extend(seconds.map(|it| format!("--dhcp-option-force=option:{timer},{it}s")));
    }

    if !settings.txt_record.is_empty() {
        args.push(format!("--txt-record={}", settings.txt_record));
    }
    let config_file = settings.config_file.as_deref().unwrap_or(Path::new("/dev/null"));
    args.push(format!("--conf-file={}", config_file.display()));
    args.extend(settings.dns_servers.iter().map(|server| format!("--server={server}")));
    if !settings.dns_domain.is_empty() {
        args.push(format!("--domain={}", settings.dns_domain));
    }
    if settings.broadcast_reply {
        args.push("--dhcp-broadcast".into());
    }
    if let Some(path) = log_file {
        args.push("--log-queries".into());
        args.push("--log-dhcp".into());
        args.push(format!("--log-facility={}", path.display()));
    }
    args
}

/// What every server but the first in a namespace needs in addition.
///
/// The first listens for DNS on all addresses and knows all names, and dnsmasq refuses to start
/// beside it on that port. Binding to a device also steers unicast renewals to the right server.
pub(super) fn beside_another(device: &str) -> [String; 4] {
    [
        format!("--interface={device}"),
        "--port=0".into(),
        "--dhcp-option=option:dns-server,0.0.0.0".into(),
        "--dhcp-option=option6:dns-server,[::]".into(),
    ]
}
