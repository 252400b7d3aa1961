//! A port's filter: by this host's own policy, or by one that is made for a port elsewhere.

use agent_pipeline::firewall::{
    Direction, Driver, Frame, Group, Member, Payload, Policy, Remote, Verdict,
};
use agent_rpc::resources::{self, EtherType, Port, Rule, SecurityGroup};
use neutron_types::{LocalVlan, PortId, SecurityGroupId};
use ovs_lib::flow::OfPort;

use super::hosts::bound_host;
use super::{Need, Stage, Step, Stop, Walk};
use crate::host::{address_pair, filtered_port, raw_rule};

/// How many of a denying port's rules are listed.
const MAX_LISTED: usize = 12;

impl<'a> Walk<'a> {
    pub(super) fn filter(
        &mut self,
        port: &'a Port,
        direction: Direction,
        frame: &Frame,
    ) -> Result<(), Stop> {
        self.filter_from(port, direction, frame, true)
    }

    /// Unless the source is sure, only a denial that holds for every source counts as one.
    pub(super) fn filter_from(
        &mut self,
        port: &'a Port,
        direction: Direction,
        frame: &Frame,
        is_source_sure: bool,
    ) -> Result<(), Stop> {
        let Payload::Ip(packet) = &frame.payload else { return Ok(()) };
        let (id, local) = (port.id, self.local);
        let (far, groups);
        let policy = if self.is_here(port) {
            groups = Vec::from_iter(port.security_groups.iter().filter_map(|&it| local.group(it)));
            local.policy()
        } else {
            groups = self.far_groups(port)?;
            far = self.far_policy(port, &groups, direction, frame)?;
            &far
        };
        let is_ours = self.plug(id).is_none_or(|plugged| plugged.entry.is_some());
        let verdict =
            if is_ours { policy.judge(id, direction, frame) } else { Verdict::Unfiltered };
        let rules = || groups.iter().flat_map(|group| &group.rules);
        let subject = format!("{} of port {id}", direction.name());
        let mut step = Step::default();
        let stage = match verdict {
            Verdict::Granted(ids) => {
                step.text = format!("{subject}: allowed");
                step.rules = rules().filter(|rule| ids.contains(&rule.id)).cloned().collect();
                if policy.port(id).is_some_and(|port| policy.is_stateless(port)) {
                    step.details
                        .push("its groups are stateless, so replies need a rule too".into());
                }
                None
            }
            Verdict::Unfiltered | Verdict::Essential => {
                let how =
                    if verdict == Verdict::Essential { "always allowed" } else { "not filtered" };
                step.text = format!("{subject}: {how}");
                None
            }
            Verdict::Spoofed => {
                step.text = format!("port {id} may not send from {}", packet.src);
                Some(Stage::AntiSpoofing)
            }
            Verdict::Forbidden => {
                step.text = format!("port {id} may not act as a DHCP server or a router");
                Some(Stage::AntiSpoofing)
            }
            Verdict::Dead => {
                step.text = format!("port {id} is past a limit of the firewall, and so is dead");
                Some(Stage::Port)
            }
            _ => {
                let ids = Vec::from_iter(port.security_groups.iter().map(ToString::to_string));
                step.text =
                    format!("{subject}: no rule of its groups [{}] allows it", ids.join(", "));
                step.details = offers(rules(), direction, packet.src.is_ipv6());
                Some(if direction == Direction::Egress { Stage::Egress } else { Stage::Ingress })
            }
        };
        let doubt = match stage {
            Some(Stage::Ingress) if !is_source_sure && policy.serves(id, direction, packet) => {
                Some(format!("the source that port {id} would see"))
            }
            Some(_) if !self.is_here(port) && self.driver_of(port)?.is_none() => Some(format!(
                "whether host {} has a firewall, as this one has none",
                bound_host(port)
            )),
            _ => None,
        };
        if let (Some(stage), None) = (stage, &doubt) {
            if matches!(stage, Stage::Egress | Stage::Ingress) {
                self.account.denials.push((id, port.security_groups.clone()));
            }
            return Err(Stop::Drop(stage, step));
        }
        self.account.steps.push(step);
        doubt.into_iter().for_each(|what| self.account.miss(what));
        Ok(())
    }

    /// Whether this host's switch applies a port's security groups.
    pub(super) fn is_filtered_by_flows(&self, port: &Port) -> bool {
        let policy = self.local.policy();
        let filtered = policy.port(port.id).filter(|_| self.is_here(port));
        filtered.is_some_and(|filtered| policy.filters_with(filtered, Driver::OpenFlow))
    }

    /// The driver that applies security groups to a port, if one is known to.
    ///
    /// An agent tells the server only whether it is hybrid. One that is not is taken to filter by
    /// flows if this host filters at all.
    pub(super) fn driver_of(&mut self, port: &Port) -> Result<Option<Driver>, Stop> {
        let policy = self.local.policy();
        let settings = policy.settings();
        let filters = settings.enable_security_group && settings.driver != Driver::Noop;
        if self.is_here(port) {
            return Ok(policy.port(port.id).filter(|_| filters).map(|it| policy.driver_of(it)));
        }
        let agent = self.agent(bound_host(port))?;
        Ok(match agent.is_some_and(|it| it.configurations["ovs_hybrid_plug"] == true) {
            true => Some(Driver::Hybrid),
            false => filters.then_some(Driver::OpenFlow),
        })
    }

    pub(super) fn far_groups(&mut self, port: &Port) -> Result<Vec<&'a SecurityGroup>, Stop> {
        if port.security_groups.is_empty() {
            return Ok(Vec::new());
        }
        Ok(self.ask(Need::Groups(port.security_groups.clone()))?.groups.iter().collect())
    }

    /// As much of another host's policy as decides this frame at this port.
    fn far_policy(
        &mut self,
        port: &Port,
        groups: &[&SecurityGroup],
        direction: Direction,
        frame: &Frame,
    ) -> Result<Policy, Stop> {
        let mut settings = self.local.policy().settings().clone();
        settings.driver = self.driver_of(port)?.unwrap_or(Driver::OpenFlow);
        settings.enable_security_group = true;
        let mut policy = Policy::new(settings);
        for group in groups {
            let rules = group.rules.iter().map(raw_rule).collect();
            policy.set_group(group.id, Some(Group::new(group.stateful, rules)));
        }
        let filtered = filtered_port(port, OfPort::new(1), LocalVlan::MIN, port.mac);
        policy.set_port(port.id, policy.check(&filtered).is_ok().then_some(filtered));

        // A group may have thousands of members, and the peer is most often one of the two ends.
        for end in [self.sender, self.receiver].into_iter().flatten() {
            add_member(&mut policy, end.id, &end.security_groups, &end.into());
        }
        let (Verdict::NoRule, Payload::Ip(packet)) =
            (policy.judge(port.id, direction, frame), &frame.payload)
        else {
            return Ok(policy);
        };
        let remotes = policy.remotes_for(port.id, direction, packet).into_iter();
        let pulls = remotes.map(|remote| match remote {
            Remote::Addresses(id) => (remote, self.ask(Need::AddressGroup(id))),
            Remote::Group(id) => (remote, self.ask(Need::Members(id))),
            _ => (remote, Err(Stop::Unknown(format!("the peers of port {}", port.id)))),
        });
        for (remote, pulled) in pulls.collect::<Vec<_>>() {
            let pulled = pulled?;
            if let Remote::Addresses(id) = remote {
                policy.set_address_group(id, Some(pulled.prefixes.clone()));
            }
            pulled
                .members
                .iter()
                .for_each(|it| add_member(&mut policy, it.id, &it.groups, &it.member));
        }
        Ok(policy)
    }
}

fn add_member(
    policy: &mut Policy,
    port: PortId,
    groups: &[SecurityGroupId],
    member: &resources::Member,
) {
    let member =
        Member::new(member.addresses.iter().copied(), member.pairs.iter().map(address_pair));
    groups.iter().for_each(|&group| policy.set_member(group, port, Some(member.clone())));
}

/// What a port does allow in one direction, for a reader who wonders what is missing.
fn offers<'a>(
    rules: impl Iterator<Item = &'a Rule>,
    direction: Direction,
    is_ipv6: bool,
) -> Vec<String> {
    let is_apt = |rule: &&Rule| {
        raw_rule(rule).direction == direction.name()
            && (rule.ethertype == EtherType::Ipv6) == is_ipv6
    };
    let mut lines: Vec<_> =
        rules.filter(is_apt).map(|it| format!("it has: {}", rule_text(it))).collect();
    lines.sort_unstable();
    lines.dedup();
    if let Some(more @ 1..) = lines.len().checked_sub(MAX_LISTED) {
        lines.truncate(MAX_LISTED);
        lines.push(format!("and {more} more"));
    }
    lines
}

/// A rule as an operator would say it, such as "ingress IPv4 tcp port 22 from 10.0.0.0/8".
pub(crate) fn rule_text(rule: &Rule) -> String {
    let raw = raw_rule(rule);
    let protocol = rule.protocol.as_deref().unwrap_or("any protocol");
    let is_icmp = protocol.contains("icmp") || ["1", "58"].contains(&protocol);
    let service = match (rule.port_range_min, rule.port_range_max) {
        (Some(kind), Some(code)) if is_icmp => format!(" type {kind} code {code}"),
        (Some(kind), None) if is_icmp => format!(" type {kind}"),
        (Some(first), Some(last)) if first != last => format!(" ports {first}-{last}"),
        (Some(port), _) | (None, Some(port)) => format!(" port {port}"),
        (None, None) => String::new(),
    };
    let peer = match (&rule.remote_prefix, rule.remote_group, rule.remote_address_group) {
        (Some(prefix), ..) => prefix.clone(),
        (_, Some(group), _) => format!("members of group {group}"),
        (_, _, Some(group)) => format!("address group {group}"),
        _ => "anywhere".into(),
    };
    let way = if rule.direction == resources::Direction::Ingress { "from" } else { "to" };
    format!("{} {} {protocol}{service} {way} {peer}", raw.direction, raw.ethertype)
}
