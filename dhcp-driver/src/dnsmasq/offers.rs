//! What one dnsmasq offers each port, read back from its files and its command line.

use std::collections::HashMap;
use std::net::IpAddr;

use neutron_types::MacAddr;

use super::arguments::Coverage;
use super::history::History;
use super::{Instance, file, hosts};
use crate::scope::ServerScope;
use crate::{
    DnsmasqSettings, Error, IpVersion, Ipv6Mode, OfferedOption, OptionSource, Port, PortService,
    Subnet,
};

/// The options that can come from more than one source, and so may be spelled in two ways.
const NUMBERS: [(IpVersion, &str, &str); 8] = [
    (IpVersion::V4, "netmask", "1"),
    (IpVersion::V4, "router", "3"),
    (IpVersion::V4, "dns-server", "6"),
    (IpVersion::V4, "domain-name", "15"),
    (IpVersion::V4, "mtu", "26"),
    (IpVersion::V4, "classless-static-route", "121"),
    (IpVersion::V6, "dns-server", "23"),
    (IpVersion::V6, "domain-search", "24"),
];

pub(crate) struct Offers<'a> {
    scope: &'a ServerScope<'a>,
    settings: &'a DnsmasqSettings,
    /// Why the server answers nobody.
    fault: Option<String>,
    /// What the running dnsmasq was started with.
    coverage: Option<Coverage>,
    owners: HashMap<IpAddr, MacAddr>,
    /// The lines of `opts` by their first tag, and without it.
    options: HashMap<String, Vec<String>>,
    history: History,
}

impl<'a> Offers<'a> {
    /// `fault` is one that the caller has found outside dnsmasq.
    pub(crate) fn read(
        scope: &'a ServerScope<'a>,
        instance: &'a Instance,
        fault: Option<String>,
    ) -> Result<Self, Error> {
        let process = instance.daemon.find()?;
        let own_fault = match &process {
            None => Some("dnsmasq is not running".to_owned()),
            Some(it) => it.is_stopped().then(|| format!("dnsmasq {} does not answer", it.pid)),
        };
        let host = instance.read(file::HOST)?;
        let mut options = HashMap::<_, Vec<_>>::new();
        for (tag, rest) in instance.read(file::OPTS)?.lines().filter_map(|it| it.split_once(',')) {
            options.entry(tag.into()).or_default().push(rest.into());
        }
        Ok(Self {
            scope,
            settings: &instance.settings.dnsmasq,
            fault: own_fault.or(fault),
            coverage: process.and_then(|process| Coverage::recover(&process.arguments())),
            owners: hosts::entries(&host).map(|entry| (entry.address, entry.mac)).collect(),
            options,
            history: instance.history(&instance.read(file::LEASES)?, &[])?,
        })
    }

    /// Adds this server's part. Any one server is enough to serve an address.
    pub(crate) fn add_to(&self, service: &mut PortService, port: &Port) {
        let mut versions = Vec::new();
        for ip in &port.fixed_ips {
            let Some(subnet) = self.scope.subnet(ip.subnet_id) else { continue };
            let address = ip.ip_address;
            if let Some(time) = self.history.leased_at(address) {
                let latest = service.leased_at.entry(address).or_insert(time);
                *latest = time.max(*latest);
            }
            let Some(reason) = service.refusals.get_mut(&address) else { continue };
            match self.refusal(port, address, subnet) {
                Some(refusal) => *reason = refusal,
                None => {
                    service.refusals.remove(&address);
                    versions.push(IpVersion::from(address));
                    self.add_shared(&mut service.options, subnet);
                }
            }
        }
        for option in self.tagged(format!("tag:port-{}", port.id), OptionSource::Port) {
            if versions.contains(&option.ip_version) {
                let is_replaced = |old: &OfferedOption| {
                    *old == option || old.source != OptionSource::Port && is_same(old, &option)
                };
                service.options.retain(|old| !is_replaced(old));
                service.options.push(option);
            }
        }
    }

    fn refusal(&self, port: &Port, address: IpAddr, subnet: &Subnet) -> Option<String> {
        let needs_entry = subnet.ipv6_address_mode != Some(Ipv6Mode::Stateless);
        let reason = if !subnet.enable_dhcp {
            "its subnet has DHCP off"
        } else if !subnet.has_range() && subnet.cidr.prefix_len() < 64 {
            "dnsmasq cannot serve an IPv6 subnet that is larger than /64"
        } else if !subnet.has_range() {
            "its subnet is configured by router advertisements alone"
        } else if let Some(fault) = &self.fault {
            fault
        } else if !self.coverage.as_ref().is_some_and(|it| it.includes(subnet)) {
            "the running dnsmasq has no range for its subnet"
        } else if needs_entry && self.owners.get(&address) != Some(&port.mac_address) {
            "dnsmasq's host file lacks it"
        } else {
            return None;
        };
        Some(reason.into())
    }

    /// Adds what every guest of the subnet gets.
    fn add_shared(&self, options: &mut Vec<OfferedOption>, subnet: &Subnet) {
        use OptionSource::{Network, Settings};
        let (settings, source) = (self.settings, OptionSource::Subnet(subnet.id));
        let seconds = |count: u32| format!("{count}s");
        let own_address = self.scope.own_port.addresses_in(subnet.id).next();
        let lease = settings.lease_duration.map_or("infinite".into(), seconds);
        let is_leased = subnet.ipv6_address_mode != Some(Ipv6Mode::Stateless);
        // dnsmasq derives these itself, unless a line of `opts` says otherwise.
        let mut implied = vec![
            ("lease-time", is_leased.then_some(lease), Settings),
            ("dns-server", own_address.map(hosts::literal), source),
        ];
        if !subnet.is_ipv6() {
            let mtu = self.coverage.as_ref().map(|it| it.mtu).filter(|mtu| *mtu > 0);
            let domain = settings.dns_domain.trim_end_matches('.');
            implied.extend([
                ("netmask", Some(subnet.cidr.netmask().to_string()), source),
                ("mtu", mtu.map(|mtu| mtu.to_string()), Network),
                ("domain-name", (!domain.is_empty()).then(|| domain.into()), Settings),
                ("T1", settings.renewal_time.map(|it| seconds(it.get())), Settings),
                ("T2", settings.rebinding_time.map(|it| seconds(it.get())), Settings),
            ]);
        }
        let written = self.tagged(format!("tag:subnet-{}", subnet.id), source);
        let version = subnet.cidr.addr().into();
        let implied = implied
            .into_iter()
            .filter_map(|(name, value, source)| {
                Some(OfferedOption::new(name, &value?, version, source))
            })
            .filter(|option| !written.iter().any(|it| is_same(it, option)));
        for option in implied.chain(written.iter().cloned()) {
            if !options.contains(&option) {
                options.push(option);
            }
        }
    }

    fn tagged(&self, tag: String, source: OptionSource) -> Vec<OfferedOption> {
        let lines = self.options.get(&tag).into_iter().flatten();
        lines.map(|line| parse_option(line, source)).collect()
    }
}

/// Reads what follows the first tag on a line of `opts`.
fn parse_option(mut line: &str, source: OptionSource) -> OfferedOption {
    let mut qualifiers = String::new();
    while let Some((field, rest)) = line.split_once(',')
        && field.contains(':')
        && !field.starts_with("option")
    {
        qualifiers += &format!("{field},");
        line = rest;
    }
    let (name, value) = line.split_once(',').unwrap_or((line, ""));
    let (version, name) = match name.strip_prefix("option6:") {
        Some(name) => (IpVersion::V6, name),
        None => (IpVersion::V4, name.trim_start_matches("option:")),
    };
    OfferedOption::new(&(qualifiers + name), value, version, source)
}

fn is_same(one: &OfferedOption, other: &OfferedOption) -> bool {
    let number = |option: &OfferedOption| {
        let known = NUMBERS.iter().find(|it| (it.0, it.1) == (option.ip_version, &option.name));
        (option.ip_version, known.map_or(&*option.name, |it| it.2).to_owned())
    };
    number(one) == number(other)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_gives_its_options_name_value_and_version() {
        for (line, name, value, version) in [
            ("option:router", "router", "", IpVersion::V4),
            ("249,10.0.0.0/8,10.0.0.1", "249", "10.0.0.0/8,10.0.0.1", IpVersion::V4),
            ("tag:!ipxe,67,tftp://a,b", "tag:!ipxe,67", "tftp://a,b", IpVersion::V4),
            ("option6:dns-server,[fd00::2]", "dns-server", "[fd00::2]", IpVersion::V6),
        ] {
            let expected = OfferedOption::new(name, value, version, OptionSource::Port);
            assert_eq!(parse_option(line, OptionSource::Port), expected);
        }
    }
}
