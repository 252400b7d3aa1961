//! Rules as an operator reads them, such as `ingress IPv4 tcp port 22 from 10.0.0.0/8`.

use std::fmt::{self, Display};

use super::rule::{PROTOCOL_NAMES, Peer, Rule, Service};
use super::{Direction, Family, RawRule, Remote};

/// It prints as the firewall understands it, so none of a tenant's text is shown unchecked.
impl Display for RawRule<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match Rule::parse(self) {
            Ok(rule) => rule.fmt(out),
            Err(reason) => write!(out, "nothing, as {reason}"),
        }
    }
}

impl Display for Rule {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = |number| protocol_name(number, self.family);
        write!(out, "{} {} ", self.direction.name(), self.family.pick("IPv4", "IPv6"))?;
        match self.service {
            Service::Any => out.write_str("any protocol"),
            Service::Protocol(protocol) => out.write_str(&name(protocol)),
            Service::Ports { protocol, first, last } if first == last => {
                write!(out, "{} port {first}", name(protocol))
            }
            Service::Ports { protocol, first, last } => {
                write!(out, "{} ports {first}-{last}", name(protocol))
            }
            Service::Icmp { kind, code: None } => write!(out, "icmp type {kind}"),
            Service::Icmp { kind, code: Some(code) } => write!(out, "icmp type {kind} code {code}"),
        }?;
        out.write_str(if self.direction == Direction::Ingress { " from " } else { " to " })?;
        match self.peer {
            Peer::Any => out.write_str("anywhere"),
            Peer::Prefix(prefix) => prefix.fmt(out),
            Peer::Remote(remote) => remote.fmt(out),
        }
    }
}

impl Display for Remote {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Group(id) => write!(out, "group {id}"),
            Self::Addresses(id) => write!(out, "address group {id}"),
        }
    }
}

fn protocol_name(number: u8, family: Family) -> String {
    match PROTOCOL_NAMES.iter().find(|&&(_, known)| known == number) {
        _ if number == family.icmp() => "icmp".into(),
        Some(&(name, _)) => name.into(),
        None => format!("protocol {number}"),
    }
}

#[cfg(test)]
mod tests {
    use neutron_types::{RuleId, SecurityGroupId};

    use super::*;

    #[test]
    fn a_rule_reads_as_what_it_allows() {
        let read = |direction, family, protocol, (min, max), prefix| {
            let mut rule = RawRule::new(RuleId::from_u128(1), direction, family);
            (rule.protocol, rule.port_range_min, rule.port_range_max) = (protocol, min, max);
            rule.remote_ip_prefix = prefix;
            rule.remote_group = (protocol == Some("112")).then_some(SecurityGroupId::from_u128(0));
            rule.to_string()
        };
        let lines = [
            read("egress", "IPv6", None, (None, None), Some("::/0")),
            read("ingress", "IPv4", Some("6"), (Some(22), Some(22)), Some("10.0.0.0/8")),
            read("ingress", "IPv4", Some("udp"), (Some(60), Some(69)), None),
            read("ingress", "IPv6", Some("icmpv6"), (Some(128), None), None),
            read("ingress", "IPv4", Some("112"), (None, None), None),
            read("ingress", "IPv4", Some("a\nb"), (None, None), None),
        ];
        let expected = [
            "egress IPv6 any protocol to anywhere",
            "ingress IPv4 tcp port 22 from 10.0.0.0/8",
            "ingress IPv4 udp ports 60-69 from anywhere",
            "ingress IPv6 icmp type 128 from anywhere",
            "ingress IPv4 vrrp from group 00000000-0000-0000-0000-000000000000",
            r#"nothing, as "a\nb" is not a valid protocol"#,
        ];
        assert_eq!(lines, expected);
    }
}
