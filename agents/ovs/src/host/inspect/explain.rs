//! The `explain` subcommand: follows the first packet of a connection, by the policy that the
//! flows and the iptables rules are compiled from.

use std::collections::BTreeSet;
use std::net::IpAddr;

use agent_pipeline::firewall::{Datagram, Direction, Frame, Payload, Transport, Verdict};
use agent_rpc::resources::Port;
use agent_runtime::admin::{Reply, by_prefix};
use neutron_types::{MacAddr, NetworkId, PortId, RuleId, SecurityGroupId};
use ovs_lib::flow::ip_proto;
use serde_json::json;

use crate::extension::Handling;
use crate::host::{Host, Path, PortState};
use crate::tools::Explain;

/// What only the server can say about a question.
#[derive(Debug, Default)]
pub(crate) struct Unknowns {
    /// The ends that are ports on other hosts.
    pub(crate) ports: Vec<PortId>,
    /// The networks of those that are here.
    pub(crate) networks: BTreeSet<NetworkId>,
}

/// The server's answer.
#[derive(Debug, Default)]
pub(crate) struct Fetched {
    pub(crate) ports: Vec<Port>,
    /// Of two networks, one that no router is attached to.
    pub(crate) unrouted: Option<NetworkId>,
}

/// One end of the question. An address that is no local port's has no `port`.
#[derive(Debug, Clone, Copy)]
struct End {
    port: Option<PortId>,
    address: Option<IpAddr>,
}

/// An end, with all that is known of it.
#[derive(Clone, Copy)]
struct Party<'a> {
    local: Option<PortId>,
    record: Option<&'a Port>,
    address: IpAddr,
}

#[derive(Default)]
struct Trace {
    /// Each line of the path, and the rules that it passed by.
    steps: Vec<(String, Vec<(SecurityGroupId, RuleId)>)>,
    unseen: Vec<String>,
}

/// The stage that drops a packet, and why.
type Dropped = (&'static str, String);

impl Host {
    pub(crate) fn unknowns(&self, question: &Explain) -> Result<Unknowns, String> {
        let mut unknowns = Unknowns::default();
        for id in self.ends(question)?.into_iter().filter_map(|end| end.port) {
            match self.view.vifs.plugs().contains_key(&id) {
                true => unknowns.networks.extend(self.network_of(id)),
                false => unknowns.ports.push(id),
            }
        }
        Ok(unknowns)
    }

    /// `differences` are the ways in which the switch is known not to be as the host wants.
    pub(crate) fn explain(
        &self,
        question: &Explain,
        fetched: &Fetched,
        differences: Vec<String>,
    ) -> Result<Reply, String> {
        let [from, to] = self.parties(question, fetched)?;
        let packet = datagram(question, from.address, to.address)?;
        let mut trace = Trace::default();
        let outcome = self
            .pass_extensions(&mut trace, from, &packet)
            .unwrap_or_else(|| self.follow(&mut trace, [from, to], packet, fetched));

        // A rule that let the packet part of the way did not decide a drop.
        if outcome.is_err() {
            trace.steps.iter_mut().for_each(|(_, rules)| rules.clear());
        }
        let (groups, rules): (BTreeSet<_>, BTreeSet<_>) =
            trace.steps.iter().flat_map(|(_, rules)| rules.clone()).unzip();
        let with_rules = |(line, rules): &(String, Vec<_>)| {
            let by: Vec<_> =
                rules.iter().map(|(group, rule)| format!("rule {rule} of group {group}")).collect();
            if by.is_empty() { line.clone() } else { format!("{line}, by {}", by.join(" and ")) }
        };
        let mut path = vec![format!("{} -> {}", name(from), name(to))];
        path.extend(
            trace
                .steps
                .iter()
                .map(with_rules)
                .chain(outcome.as_ref().err().map(|(_, why)| why.clone())),
        );

        let stage = outcome.err().map(|(stage, _)| stage);
        let mut lines = path.clone();
        lines.extend(trace.unseen.iter().map(|what| format!("not seen from here: {what}")));
        lines.extend(differences.iter().map(|what| format!("warning: {what}")));
        lines.push(stage.map_or("verdict: allow\n".into(), |stage| {
            format!("verdict: drop, at the {stage} stage\n")
        }));
        let json = json!({
            "verdict": if stage.is_some() { "drop" } else { "allow" },
            "stage": stage,
            "rules": rules,
            "security_groups": groups,
            "path": path,
            "unseen": trace.unseen,
            "differences": differences,
        });
        Ok(Reply::new(lines.join("\n"), json))
    }

    /// The outcome, if an extension takes the packet.
    fn pass_extensions(
        &self,
        trace: &mut Trace,
        from: Party<'_>,
        packet: &Datagram,
    ) -> Option<Result<(), Dropped>> {
        let sender = from.local.filter(|&id| self.view.state(id).is_some_and(PortState::is_open));
        for (name, feature) in self.features.extensions().filter(|&(name, _)| name != "qos") {
            match feature.explain(&self.view, sender, packet) {
                Handling::Untouched => {}
                Handling::Unknown => trace.unseen.push(format!("what extension {name} does")),
                Handling::Answered(how) => {
                    trace.steps.push((format!("extension {name} {how}"), Vec::new()));
                    return Some(Ok(()));
                }
                Handling::Dropped(why) => {
                    return Some(Err(("extension", format!("extension {name} {why}"))));
                }
            }
        }
        None
    }

    fn follow(
        &self,
        trace: &mut Trace,
        [from, to]: [Party<'_>; 2],
        packet: Datagram,
        fetched: &Fetched,
    ) -> Result<(), Dropped> {
        let networks =
            from.record.zip(to.record).map(|(from, to)| (from.network_id, to.network_id));
        let is_routed = networks.is_some_and(|(from, to)| from != to);
        // Beyond a router, or where it is not known, a MAC address is one that no port has.
        let mac = |party: Party<'_>, is_peer: bool| {
            let plugged =
                party.local.and_then(|id| self.firewall.policy().port(id)).map(|port| port.mac);
            plugged
                .or(party.record.map(|record| record.mac))
                .filter(|_| !(is_peer && is_routed))
                .unwrap_or(MacAddr::ZERO)
        };
        let sent = Frame::new(mac(from, false), mac(to, true), Payload::Ip(packet));
        self.pass_port(trace, from, Direction::Egress, &sent)?;

        if let Some(network) = fetched.unrouted.filter(|_| is_routed) {
            return Err((
                "network",
                format!("they are on different networks, and network {network} has no router"),
            ));
        } else if is_routed {
            trace.unseen.push("the routers between their two networks".into());
        } else if let (Some(id), None) | (None, Some(id)) = (from.local, to.local) {
            self.cross_uplink(trace, id, networks.is_some())?;
        } else if networks.is_some() {
            trace.steps.push(("both are on one network on this host".into(), Vec::new()));
        }

        let received = Frame::new(mac(from, true), mac(to, false), Payload::Ip(packet));
        self.pass_port(trace, to, Direction::Ingress, &received)
    }

    fn pass_port(
        &self,
        trace: &mut Trace,
        party: Party<'_>,
        direction: Direction,
        frame: &Frame,
    ) -> Result<(), Dropped> {
        let stage = if direction == Direction::Egress { "egress" } else { "ingress" };
        let Some((id, port)) = party.local.and_then(|id| Some((id, self.view.vifs.plug(id)?)))
        else {
            if let Some(record) =
                party.record.filter(|record| !record.admin_state_up || record.levels.is_empty())
            {
                return Err((
                    "port",
                    format!("port {} is administratively down, or not bound", record.id),
                ));
            }
            trace
                .unseen
                .push(format!("any {stage} filter of {}, which is not on this host", name(party)));
            return Ok(());
        };
        if let (state, Some(why)) = self.state_of(id) {
            return Err(("port", format!("port {id} ({}) is {state}: {why}", port.vif.name)));
        }
        let verdict = if port.is_ancillary {
            Verdict::Unfiltered
        } else {
            self.firewall.policy().judge(id, direction, frame)
        };
        let (outcome, rules) = match verdict {
            Verdict::Granted(rules) => ("allowed", rules),
            Verdict::Unfiltered => ("not filtered", Vec::new()),
            Verdict::Essential => ("always allowed", Vec::new()),
            Verdict::Spoofed => {
                return Err((
                    "anti-spoofing",
                    format!("port {id} may not send from {}", party.address),
                ));
            }
            Verdict::Forbidden => {
                return Err((
                    "anti-spoofing",
                    format!("port {id} may not act as a DHCP server or a router"),
                ));
            }
            _ => {
                let groups = party
                    .record
                    .iter()
                    .flat_map(|record| &record.security_groups)
                    .map(ToString::to_string);
                let groups = groups.collect::<Vec<_>>().join(", ");
                return Err((
                    stage,
                    format!("{stage} of port {id}: no rule of its groups [{groups}] allows it"),
                ));
            }
        };
        let groups = party.record.iter().flat_map(|record| &record.security_groups);
        let all = groups
            .filter_map(|&group| self.view.security_group(group).found())
            .flat_map(|group| &group.rules);
        let granted = all.filter(|rule| rules.contains(&rule.id)).map(|rule| (rule.group, rule.id));
        trace.steps.push((format!("{stage} of port {id}: {outcome}"), granted.collect()));
        Ok(())
    }

    /// The way between a local port and the rest of its segment. `is_elsewhere` says that the other
    /// end is known to be on another host, and not, say, behind a router on this one.
    fn cross_uplink(
        &self,
        trace: &mut Trace,
        id: PortId,
        is_elsewhere: bool,
    ) -> Result<(), Dropped> {
        let Some(wiring) = self.view.state(id).and_then(PortState::wiring) else {
            return Ok(());
        };
        let peers = self.view.world.peers.of(wiring.vlan).len();
        let line = match wiring.path {
            Path::Local if is_elsewhere => {
                return Err(("network", "a local network never leaves its host".into()));
            }
            Path::Tunnel(..) if is_elsewhere && peers == 0 => {
                return Err(("network", "this host knows of no other on the network".into()));
            }
            Path::Local => "the network is local to this host".into(),
            Path::Tunnel(_, kind, key) => {
                format!("local VLAN {} is {kind} {key}; tunnel peers: {peers}", wiring.vlan)
            }
            Path::Provider(bridge, tag) => {
                let wire = tag.map_or("untagged".into(), |tag| format!("VLAN {tag}"));
                format!(
                    "local VLAN {} is {wire} on {}",
                    wiring.vlan, self.view.layout.bridges[bridge].name
                )
            }
        };
        trace.steps.push((line, Vec::new()));
        Ok(())
    }

    fn parties<'a>(
        &'a self,
        question: &Explain,
        fetched: &'a Fetched,
    ) -> Result<[Party<'a>; 2], String> {
        let ends = self.ends(question)?;
        let record = |end: End| {
            end.port.and_then(|id| {
                fetched.ports.iter().find(|port| port.id == id).or(self.view.record(id).found())
            })
        };
        let local = |end: End| end.port.filter(|id| self.view.vifs.plugs().contains_key(id));
        if let Some(End { port: Some(id), .. }) = ends
            .into_iter()
            .find(|&end| end.port.is_some() && local(end).is_none() && record(end).is_none())
        {
            return Err(format!("Neutron has no port {id}"));
        }
        if ends.into_iter().all(|end| local(end).is_none()) {
            return Err("neither end is a port on this host".into());
        }
        let address = |end: End, is_v6: bool| {
            let fixed =
                record(end).into_iter().flat_map(|port| &port.fixed_ips).map(|fixed| fixed.ip);
            match (end.address, record(end)) {
                (Some(given), _) => (given.is_ipv6() == is_v6).then_some(given),
                // A VIF that Neutron does not know is dead, whatever its address.
                (None, None) => Some(if is_v6 { [0u16; 8].into() } else { [0u8; 4].into() }),
                (None, Some(_)) => fixed.into_iter().find(|ip| ip.is_ipv6() == is_v6),
            }
        };
        let party = |end, is_v6| {
            Some(Party { local: local(end), record: record(end), address: address(end, is_v6)? })
        };
        let in_family = |is_v6| Some([party(ends[0], is_v6)?, party(ends[1], is_v6)?]);
        let parties = in_family(question.ipv6).or_else(|| in_family(true));
        parties.ok_or_else(|| "the two ends have no addresses of one family".into())
    }

    /// Tenants' addresses overlap, so an address is looked for on the other end's network.
    fn ends(&self, question: &Explain) -> Result<[End; 2], String> {
        let (from, to) = (self.candidates(&question.from)?, self.candidates(&question.to)?);
        let network = |end: End| end.port.and_then(|id| self.network_of(id));
        let pairs = || from.iter().flat_map(|&from| to.iter().map(move |&to| [from, to]));
        let neighbours: Vec<_> = pairs()
            .filter(|&[from, to]| network(from).is_some() && network(from) == network(to))
            .collect();
        let outside = |end: End| End { port: end.port.filter(|_| end.address.is_none()), ..end };
        match (neighbours.as_slice(), from.as_slice(), to.as_slice()) {
            ([only], ..) => Ok(*only),
            ([], [from], [to]) if from.address.is_some() == to.address.is_some() => {
                Ok([*from, *to])
            }
            ([], [port], [address, ..]) if port.address.is_none() && self.is_here(*port) => {
                Ok([*port, outside(*address)])
            }
            ([], [address, ..], [port]) if port.address.is_none() && self.is_here(*port) => {
                Ok([outside(*address), *port])
            }
            ([], [from], [to]) => Ok([*from, *to]),
            _ => Err("several ports on this host have that address; name one by its id".into()),
        }
    }

    fn candidates(&self, text: &str) -> Result<Vec<End>, String> {
        let Ok(address) = text.parse::<IpAddr>() else {
            let known = || {
                let remote = self
                    .view
                    .world
                    .cache
                    .ports()
                    .map(|port| port.id)
                    .chain(self.firewall.member_ports());
                by_prefix("port", text, self.view.vifs.plugs().keys().copied()).or_else(|error| {
                    match self.view.vifs.plugs().keys().any(|id| id.to_string().starts_with(text)) {
                        true => Err(error),
                        false => by_prefix("port", text, remote),
                    }
                })
            };
            return Ok(vec![End { port: Some(text.parse().or_else(|_| known())?), address: None }]);
        };
        let has_it = |id: &PortId| {
            self.view
                .record(*id)
                .found()
                .is_some_and(|port| port.fixed_ips.iter().any(|fixed| fixed.ip == address))
        };
        let mut ports: Vec<_> =
            self.view.vifs.plugs().keys().copied().filter(has_it).map(Some).collect();
        ports.extend(ports.is_empty().then_some(None));
        Ok(ports.into_iter().map(|port| End { port, address: Some(address) }).collect())
    }

    fn is_here(&self, end: End) -> bool {
        end.port.is_some_and(|id| self.view.vifs.plugs().contains_key(&id))
    }

    fn network_of(&self, id: PortId) -> Option<NetworkId> {
        self.view.record(id).found().map(|port| port.network_id)
    }
}

fn name(party: Party<'_>) -> String {
    match party.local.or(party.record.map(|record| record.id)) {
        Some(id) => format!("port {id} ({})", party.address),
        None => party.address.to_string(),
    }
}

fn datagram(question: &Explain, from: IpAddr, to: IpAddr) -> Result<Datagram, String> {
    let (icmp, echo) = if from.is_ipv6() { (ip_proto::ICMPV6, 128) } else { (ip_proto::ICMP, 8) };
    let protocol = match question.proto.to_ascii_lowercase().as_str() {
        "tcp" => ip_proto::TCP,
        "udp" => ip_proto::UDP,
        "sctp" => ip_proto::SCTP,
        "icmp" | "icmpv6" => icmp,
        other => other
            .parse()
            .map_err(|_| format!("{other:?} is not tcp, udp, sctp, icmp or a number up to 255"))?,
    };
    let transport = match (protocol, question.port) {
        _ if protocol == icmp => {
            Transport::Icmp(question.icmp_type.unwrap_or(echo), question.icmp_code)
        }
        (_, Some(port)) => Transport::Ports(question.source_port, port),
        (ip_proto::TCP | ip_proto::UDP | ip_proto::SCTP, None) => {
            return Err(format!("{} needs --port", question.proto));
        }
        (_, None) => Transport::Opaque,
    };
    Ok(Datagram::new(from, to, protocol, transport))
}
