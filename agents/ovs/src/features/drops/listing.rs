//! The flags of the `drops` subcommand, and its answers.

use std::collections::BTreeSet;
use std::fmt::{self, Display, Write};
use std::net::SocketAddr;

use agent_pipeline::firewall::drops::Reason;
use agent_pipeline::firewall::{Direction, Transport};
use agent_runtime::admin::{PortNames, PortSelector, Reply, Table};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, SpanRelativeTo, Timestamp};
use net_support::Gather;
use neutron_types::PortId;
use ovs_lib::flow::{eth_type, ip_proto};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::journal::{Journal, Sample, Stream};
use crate::features::headers::Summary;
use crate::refusals::Totals;
use crate::tools::Query;

/// From the lowest bit up.
const TCP_FLAGS: [&str; 6] = ["FIN", "SYN", "RST", "PSH", "ACK", "URG"];

/// A drop is listed if it passes every filter that is given.
#[derive(Debug, Clone, Default, clap::Args, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Question {
    /// Only those of the ports with this id or a prefix of it, interface, MAC address or IP address
    #[arg(value_name = "PORT", conflicts_with = "port")]
    named: Option<PortSelector>,
    /// The same, as a flag
    #[arg(long)]
    port: Option<PortSelector>,
    /// Only those on their way to the guest, or from it
    #[arg(long, value_parser = Direction::BOTH.map(Direction::name))]
    direction: Option<String>,
    /// Only those with one of these reasons
    #[arg(long, value_delimiter = ',', value_parser = Reason::ALL.map(Reason::name))]
    reason: Vec<String>,
    /// Only what has had a drop in this long, such as 30m, 12h or 2d
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    since: Option<u32>,
    /// Print each sample as it comes, until interrupted
    #[arg(long, short)]
    follow: bool,
    /// How many samples a follower has been offered, and the ports that its selector named then.
    #[arg(skip)]
    resume: Option<(u64, Option<BTreeSet<PortId>>)>,
}

fn seconds(text: &str) -> Result<u32, String> {
    let length = text.parse::<jiff::Span>().ok();
    let length = length.and_then(|it| it.to_duration(SpanRelativeTo::days_are_24_hours()).ok());
    let seconds = length.and_then(|length| length.as_secs().try_into().ok());
    seconds.ok_or_else(|| "give a length of time, such as 30m, 12h or 2d".into())
}

/// A question whose port has been found.
pub(super) struct Filter {
    question: Question,
    ports: Option<BTreeSet<PortId>>,
    since: Timestamp,
}

impl Filter {
    /// A port that has left is known by its id, for as long as the journal has it.
    pub(super) fn new(
        question: Question,
        plugged: impl Iterator<Item = PortNames>,
        journal: &Journal,
        now: Timestamp,
    ) -> Result<Self, String> {
        let ports = match (&question.resume, question.named.as_ref().or(question.port.as_ref())) {
            (Some((_, ports)), _) => ports.clone(),
            (None, Some(selector)) => {
                let remembered = journal.entries.keys().map(|&(port, _)| PortNames::new(port));
                let found = selector.all(plugged.chain(remembered));
                if found.is_empty() {
                    return Err(selector.unknown().into());
                }
                Some(found.iter().map(PortNames::id).gather())
            }
            (None, None) => None,
        };
        let length = question.since.map(|seconds| SignedDuration::from_secs(seconds.into()));
        let since = length.and_then(|length| now.checked_sub(length).ok());
        Ok(Self { question, ports, since: since.unwrap_or(Timestamp::MIN) })
    }

    pub(super) fn follows(&self) -> bool {
        self.question.follow
    }

    fn has_reason(&self, reason: Reason) -> bool {
        let wanted = &self.question.reason;
        wanted.is_empty() || wanted.iter().any(|name| name == reason.name())
    }

    fn admits(&self, (port, (direction, reason)): Stream, time: Timestamp) -> bool {
        self.ports.as_ref().is_none_or(|ports| ports.contains(&port))
            && self.question.direction.as_ref().is_none_or(|name| name == direction.name())
            && self.has_reason(reason)
            && time >= self.since
    }

    /// What a follower has yet to be offered. An agent that has restarted counts from zero.
    fn cursor(&self, journal: &Journal) -> Option<u64> {
        self.question.resume.as_ref().map(|it| it.0).filter(|&cursor| cursor <= journal.cursor)
    }

    pub(super) fn has_news(&self, journal: &Journal) -> bool {
        self.cursor(journal).is_none_or(|cursor| cursor < journal.cursor)
    }

    /// The next part of `--follow`. The first has the host's latest samples.
    pub(super) fn news(self, journal: &Journal) -> Reply {
        let cursor = self.cursor(journal);
        let (missed, samples) = journal.after(cursor.unwrap_or(0));
        let (mut text, mut events) = (String::new(), Vec::new());
        if missed > 0 && cursor.is_some() {
            let _ = writeln!(text, "{missed} samples came too fast to be shown");
            events.push(json!({"missed": missed}));
        }
        for &(stream, sample) in samples.filter(|(stream, it)| self.admits(*stream, it.time)) {
            let (port, (direction, reason)) = stream;
            let (time, direction, reason) = (local(sample.time), direction.name(), reason.name());
            let _ = writeln!(text, "{time}  {port}  {direction:7}  {reason:9}  {}", sample.headers);
            events.push(of_stream(stream, sample.json()));
        }
        let resume = Some((journal.cursor, self.ports));
        Reply::part(text, events, Query::Drops(Question { resume, ..self.question }))
    }

    /// What has no time was dropped before the agent `started`.
    pub(super) fn listing(
        &self,
        journal: &Journal,
        refusals: &Totals,
        started: Timestamp,
        faults: Vec<String>,
    ) -> Reply {
        let mut table = Table::new(["PORT", "DIRECTION", "REASON", "PACKETS", "TIME", "HEADERS"]);
        let mut drops = Vec::new();
        for (&stream @ (port, (direction, reason)), entry) in &journal.entries {
            if !self.admits(stream, entry.last_seen.unwrap_or(started)) {
                continue;
            }
            let samples = entry.samples.iter().rev().filter(|sample| sample.time >= self.since);
            let mut lines = samples.clone().map(|it| (local(it.time), it.headers.to_string()));
            let undated = || format!("before {}", local(started));
            let unsampled = || (entry.last_seen.map_or_else(undated, local), "-".into());
            let (time, headers) = lines.next().unwrap_or_else(unsampled);
            table.row([
                &port,
                &direction.name(),
                &reason.name(),
                &entry.packets(),
                &time,
                &headers,
            ]);
            lines.for_each(|(time, headers)| table.row([&"", &"", &"", &"", &time, &headers]));
            let row = json!({
                "packets": entry.packets(),
                "last_seen": entry.last_seen.map(utc),
                "samples": Vec::from_iter(samples.map(Sample::json)),
            });
            drops.push(of_stream(stream, row));
        }

        // The tracker is shared out by network, and does not say whose packet it refused.
        let mut refused = Vec::new();
        let is_wanted = self.ports.is_none() && self.has_reason(Reason::Limit);
        for (network, &(packets, last)) in refusals.iter().filter(|_| is_wanted) {
            if last >= self.since {
                let what = format!("new connections of network {network}");
                table.row([&"-", &"-", &Reason::Limit.name(), &packets, &local(last), &what]);
                refused
                    .push(json!({"network": network, "packets": packets, "last_seen": utc(last)}));
            }
        }
        let notes = String::from_iter(faults.iter().map(|fault| format!("incomplete: {fault}\n")));
        let json = json!({"drops": drops, "refused_connections": refused, "faults": faults});
        Reply::new(format!("{table}{notes}"), json)
    }
}

fn of_stream((port, (direction, reason)): Stream, mut object: Value) -> Value {
    object["port"] = json!(port);
    object["direction"] = direction.name().into();
    object["reason"] = reason.name().into();
    object
}

/// As the agent's log gives a time.
fn local(time: Timestamp) -> String {
    time.to_zoned(TimeZone::system()).strftime("%Y-%m-%d %H:%M:%S%.3f").to_string()
}

fn utc(time: Timestamp) -> String {
    format!("{time:.3}")
}

impl Sample {
    fn json(&self) -> Value {
        let Summary { macs: [src_mac, dst_mac], vlan, ethertype, addresses, .. } = self.headers;
        let transport = self.headers.transport.map(|(_, transport)| transport);
        let mut object = match transport {
            Some(Transport::Ports(src, dst)) => json!({"src_port": src, "dst_port": dst}),
            Some(Transport::Icmp(kind, code)) => json!({"icmp_type": kind, "icmp_code": code}),
            Some(Transport::Advertisement(target)) => json!({"advertised": target}),
            _ => json!({}),
        };
        let fields = [
            ("time", json!(utc(self.time))),
            ("src_mac", json!(src_mac)),
            ("dst_mac", json!(dst_mac)),
            ("vlan", json!(vlan)),
            ("ethertype", json!(ethertype)),
            ("src", json!(addresses.map(|[src, _]| src))),
            ("dst", json!(addresses.map(|[_, dst]| dst))),
            ("protocol", json!(self.headers.transport.map(|(protocol, _)| protocol))),
            ("tcp_flags", json!(self.headers.tcp_flags())),
        ];
        for (name, value) in fields.into_iter().filter(|(_, value)| !value.is_null()) {
            object[name] = value;
        }
        object
    }
}

impl Summary {
    fn tcp_flags(&self) -> Option<Vec<&'static str>> {
        let flags = self.tcp_flags?;
        let set = TCP_FLAGS.into_iter().enumerate().filter(|(bit, _)| flags >> bit & 1 == 1);
        Some(set.map(|(_, name)| name).collect())
    }
}

impl Display for Summary {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(vlan) = self.vlan {
            write!(out, "vlan {vlan} ")?;
        }
        let [src_mac, dst_mac] = self.macs;
        let Some([src, dst]) = self.addresses else {
            return write!(out, "type {:#06x} {src_mac} > {dst_mac}", self.ethertype);
        };
        match self.transport.map(|(protocol, _)| protocol) {
            None if self.ethertype == eth_type::ARP => out.write_str("arp"),
            Some(ip_proto::TCP) => out.write_str("tcp"),
            Some(ip_proto::UDP) => out.write_str("udp"),
            Some(ip_proto::SCTP) => out.write_str("sctp"),
            Some(ip_proto::ICMP | ip_proto::ICMPV6) => out.write_str("icmp"),
            other => write!(out, "protocol {}", other.unwrap_or_default()),
        }?;
        match self.transport.map(|(_, transport)| transport) {
            Some(Transport::Ports(from, to)) => {
                write!(out, " {} > {}", SocketAddr::new(src, from), SocketAddr::new(dst, to))
            }
            Some(Transport::Icmp(kind, code)) => write!(out, " {src} > {dst} type {kind}/{code}"),
            Some(Transport::Advertisement(target)) => write!(out, " {src} > {dst} claims {target}"),
            _ => write!(out, " {src} > {dst}"),
        }?;
        self.tcp_flags().into_iter().flatten().try_for_each(|flag| write!(out, " {flag}"))?;
        write!(out, " from {src_mac}")
    }
}
