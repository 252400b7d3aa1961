//! dnsmasq's command line.

use std::net::IpAddr;
use std::path::Path;

use ipnet::IpNet;
use neutron_types::SubnetId;

use super::file;
use crate::scope::ServerScope;
use crate::{DnsmasqSettings, Ipv6Mode, Subnet};

const RANGE: &str = "--dhcp-range=";
const MTU: &str = "--dhcp-option-force=option:mtu,";
const LEASE_MAX: &str = "--dhcp-lease-max=";
const NO_DNS: &str = "--port=0";

/// All that the arguments say about the network. The rest comes from the settings.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Coverage {
    ranges: Vec<(SubnetId, IpNet)>,
    pub(super) mtu: u32,
}

impl Coverage {
    pub(super) fn of(scope: &ServerScope<'_>) -> Self {
        // Relayed subnets get a range too, as under Neutron 21 to 28. Neutron 29 gives them none.
        let subnets = scope.subnets().filter(|subnet| subnet.has_range());
        Self { ranges: subnets.map(|it| (it.id, it.cidr)).collect(), mtu: scope.network.mtu }
    }

    pub(super) fn includes(&self, subnet: &Subnet) -> bool {
        self.ranges.contains(&(subnet.id, subnet.cidr))
    }

    /// Reads it back from a running dnsmasq's arguments. A process can rewrite those, and this one
    /// faces guests, so only ids and numbers are taken: never text for the next command line.
    pub(super) fn recover(args: &[String]) -> Option<Self> {
        let values = |flag| args.iter().filter_map(move |arg| arg.strip_prefix(flag));
        // It follows the others, so without it the line is not whole.
        values(LEASE_MAX).next()?;
        Some(Self {
            ranges: values(RANGE).map(read_range).collect::<Option<_>>()?,
            mtu: values(MTU).next().map_or(Ok(0), str::parse).ok()?,
        })
    }
}

fn read_range(text: &str) -> Option<(SubnetId, IpNet)> {
    let [tag, start, "static", mask, _lease] = Vec::from_iter(text.split(','))[..] else {
        return None;
    };
    let range = match start.parse().ok()? {
        start @ IpAddr::V4(_) => IpNet::with_netmask(start, IpAddr::V4(mask.parse().ok()?)),
        start @ IpAddr::V6(_) => IpNet::new(start, mask.parse().ok()?),
    };
    Some((tag.strip_prefix("set:subnet-")?.parse().ok()?, range.ok()?.trunc()))
}

/// The subnets that get a DHCP range, and how many leases those may hold.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Pool {
    pub(super) ranges: Vec<IpNet>,
    pub(super) capacity: u32,
}

impl Pool {
    pub(super) fn new(coverage: &Coverage, settings: &DnsmasqSettings) -> Self {
        let ranges = Vec::from_iter(coverage.ranges.iter().map(|&(_, range)| range));
        let size = |range: &IpNet| {
            2u32.saturating_pow(u32::from(range.max_prefix_len() - range.prefix_len()))
        };
        let capacity = ranges.iter().map(size).fold(0, u32::saturating_add).min(settings.lease_max);
        Self { ranges, capacity }
    }

    pub(super) fn has_ipv6(&self) -> bool {
        self.ranges.iter().any(|range| range.addr().is_ipv6())
    }
}

impl Subnet {
    /// Whether dnsmasq answers for it.
    pub(crate) fn has_range(&self) -> bool {
        let speaks_dhcpv6 = match self.ipv6_address_mode {
            Some(mode) => mode != Ipv6Mode::Slaac,
            None => self.ipv6_ra_mode.is_none(),
        };
        self.enable_dhcp && (!self.is_ipv6() || (speaks_dhcpv6 && self.cidr.prefix_len() >= 64))
    }
}

/// Neutron's arguments, in Neutron's order, so that either agent can tell what the other started.
pub(super) fn render(
    coverage: &Coverage,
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
    for (id, range) in &coverage.ranges {
        let start = range.network();
        let mask = match range {
            IpNet::V4(cidr) => cidr.netmask().to_string(),
            IpNet::V6(cidr) => cidr.prefix_len().to_string(),
        };
        args.push(format!("{RANGE}set:subnet-{id},{start},static,{mask},{lease}"));
    }
    if coverage.mtu > 0 {
        args.push(format!("{MTU}{}", coverage.mtu));
    }
    args.push(format!("{LEASE_MAX}{}", Pool::new(coverage, settings).capacity));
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
        NO_DNS.into(),
        "--dhcp-option=option:dns-server,0.0.0.0".into(),
        "--dhcp-option=option6:dns-server,[::]".into(),
    ]
}

pub(super) fn is_beside_another(args: &[String]) -> bool {
    args.iter().any(|arg| arg == NO_DNS)
}
