//! Asks the real switch what it would do with this host's legs of a path. It sends no packet.

use std::time::Duration;

use agent_pipeline::firewall::{Frame, Payload, Transport};
use agent_pipeline::tables::int;
use futures_util::future::join_all;
use ovs_lib::control::{self, Control, Trace};
use ovs_lib::flow::{Action, Field, Match, eth_type, ip_proto};

use super::judge::{Goal, Leg};

const DEADLINE: Duration = Duration::from_secs(2);
const TTL: u8 = 64;
const SYN: u8 = 2;

/// The switch's word on one leg.
#[derive(Debug)]
pub(super) struct Traced {
    /// Whether it does as the agent means it to, if it said.
    pub(super) agrees: Option<bool>,
    /// Whether it lets through what the agent means it to drop.
    pub(super) leaks: bool,
    pub(super) summary: String,
    /// All that `ovs-appctl ofproto/trace` would print.
    pub(super) text: String,
}

pub(super) async fn run(switch: Control, legs: &[Leg]) -> Vec<Traced> {
    let switch = switch.timeout(DEADLINE);
    let ask = async |leg: &Leg| -> Result<Traced, control::Error> {
        let packet = packet(leg.entry.matches.clone(), &leg.frame);
        let (trace, ports) = tokio::try_join!(
            switch.trace(&leg.entry.bridge, &packet, &[]),
            switch.call("dpif/show", &[])
        )?;
        Ok(compare(leg, trace, &ports))
    };
    let unasked = |error| Traced {
        agrees: None,
        leaks: false,
        summary: format!("the switch gave no trace: {error}"),
        text: String::new(),
    };
    let traced = join_all(legs.iter().map(ask)).await;
    traced.into_iter().map(|traced| traced.unwrap_or_else(unasked)).collect()
}

fn packet(entry: Match, frame: &Frame) -> Match {
    let matches = entry.eth_src(frame.src).eth_dst(frame.dst);
    let Payload::Ip(packet) = frame.payload else { return matches };
    let is_ipv6 = packet.src.is_ipv6();
    let matches = (matches.eth_type(if is_ipv6 { eth_type::IPV6 } else { eth_type::IPV4 }))
        .ip_src(packet.src.into())
        .ip_dst(packet.dst.into())
        .ip_proto(packet.protocol)
        .with(Field::IP_TTL, TTL);
    match (packet.transport, packet.protocol) {
        (Transport::Ports(from, to), ip_proto::TCP) => {
            matches.with(Field::TCP_SRC, from).with(Field::TCP_DST, to).with(Field::TCP_FLAGS, SYN)
        }
        (Transport::Ports(from, to), ip_proto::UDP) => {
            matches.with(Field::UDP_SRC, from).with(Field::UDP_DST, to)
        }
        (Transport::Ports(from, to), ip_proto::SCTP) => {
            matches.with(Field::SCTP_SRC, from).with(Field::SCTP_DST, to)
        }
        (Transport::Icmp(kind, code), _) if is_ipv6 => {
            matches.with(Field::ICMPV6_TYPE, kind).with(Field::ICMPV6_CODE, code)
        }
        (Transport::Icmp(kind, code), _) => {
            matches.with(Field::ICMP_TYPE, kind).with(Field::ICMP_CODE, code)
        }
        _ => matches,
    }
}

/// `ports` is the output of `dpif/show`.
fn compare(leg: &Leg, trace: Trace, ports: &str) -> Traced {
    let actions = || trace.passes.iter().flat_map(|pass| &pass.datapath_actions);
    let outputs = || actions().filter_map(|action| action.parse::<u32>().ok());
    // The userspace datapath's output to a tunnel depends on its neighbour table, so a packet
    // counts as gone once the uplink's bridge has sent it.
    let sends = |action: &Action| matches!(action, Action::Output(_) | Action::OutputFrom(_));
    let leaves = |bridge: &str| {
        trace.steps().any(|step| step.bridge == bridge && step.actions.iter().any(sends))
    };
    let (passes, goal) = match &leg.goal {
        Goal::Interface(name) => {
            let port = datapath_port(ports, name);
            (outputs().any(|output| Some(output) == port), format!("deliver it to {name}"))
        }
        Goal::Uplink(bridge) => (leaves(bridge), format!("send it out by {bridge}")),
        Goal::Anywhere(bridge) => {
            (outputs().next().is_some() || bridge.as_deref().is_some_and(leaves), "pass it".into())
        }
    };
    // These tables only count a drop, and never decide on one.
    let counting = [int::DROP_HOOK, int::DROP_COUNTERS];
    let last =
        trace.steps().filter(|step| !counting.contains(&step.table)).last().map(|step| match &step
            .flow
        {
            Some((key, _)) => format!("; its last flow is in {}: {key}", step.bridge),
            None => format!("; no flow matches in table {} of {}", step.table, step.bridge),
        });
    let summary = match (leg.passes, passes) {
        (true, true) => format!("the switch's trace agrees: it would {goal}"),
        (false, false) => format!("the switch's trace agrees: it would not {goal}"),
        (true, false) => format!("the switch would not {goal}{}", last.unwrap_or_default()),
        (false, true) => {
            format!("the switch would {goal} all the same{}", last.unwrap_or_default())
        }
    };
    let (agrees, leaks) = (Some(passes == leg.passes), passes && !leg.passes);
    Traced { agrees, leaks, summary, text: trace.text }
}

/// An interface's line reads `NAME OPENFLOW_PORT/DATAPATH_PORT: (TYPE)`.
fn datapath_port(ports: &str, interface: &str) -> Option<u32> {
    ports.lines().find_map(|line| {
        let numbers = line.trim_start().strip_prefix(interface)?.strip_prefix(' ')?;
        numbers.split_once(':')?.0.split_once('/')?.1.parse().ok()
    })
}
