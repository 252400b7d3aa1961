//! The text that `ovs-ofctl dump-flows` prints.

use std::borrow::Cow;
use std::fmt::{self, Display, Formatter};
use std::str::FromStr;
use std::time::Duration;

use super::FlowStats;
use crate::flow::text::{self, Resolver, number};
use crate::flow::{Names, ParseFlowError};

/// The names of a flow's flags, from bit 0 up.
const FLAGS: [&str; 5] =
    ["send_flow_rem", "check_overlap", "reset_counts", "no_packet_counts", "no_byte_counts"];
/// The first words of a dump's header, which is repeated for each message of a long dump.
const HEADERS: [&str; 2] = ["NXST_FLOW reply", "OFPST_FLOW reply"];

/// All that `ovs-ofctl dump-flows` prints: headers, counters, flags, colours, and names of ports.
/// It prints as a file for `ovs-ofctl add-flows`.
///
/// A dump parses without its switch. Each port name then gets a stand-in number above 65535,
/// which prints as the name again, and keeps its flow from being sent to a switch. To get the real
/// numbers, or to read names of tables, use [`parse_with`](Self::parse_with).
///
/// ```
/// use ovs_lib::openflow::FlowDump;
///
/// let dump: FlowDump = r#"NXST_FLOW reply (xid=0x4):
///  cookie=0x0, duration=9.5s, table=0, n_packets=3, n_bytes=180, in_port="tap-a" actions=drop"#
///     .parse()?;
/// assert_eq!(dump.flows[0].packets, 3);
/// assert!(dump.to_string().ends_with("in_port=\"tap-a\" actions=drop\n"));
/// # Ok::<(), ovs_lib::openflow::ParseDumpError>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FlowDump {
    /// The flows, in the order of their lines. Counters that a line lacks are zero.
    pub flows: Vec<FlowStats>,
    /// The names that they print with.
    pub names: Names,
}

/// A line of a dump that is not a flow.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {reason}")]
#[non_exhaustive]
pub struct ParseDumpError {
    /// The line, counted from 1.
    pub line: usize,
    /// What is wrong with it.
    pub reason: ParseFlowError,
}

impl FlowDump {
    /// Reads a dump of the bridge that has these names. Any other name is an error.
    pub fn parse_with(text: &str, names: &Names) -> Result<Self, ParseDumpError> {
        Self::read(text, Resolver::new(names))
    }

    fn read(text: &str, resolver: Resolver<'_>) -> Result<Self, ParseDumpError> {
        let mut flows = Vec::new();
        for (line, text) in (1..).zip(text.lines()) {
            let text = without_colours(text.trim());
            let is_header = HEADERS.iter().any(|header| text.starts_with(header));
            if !(is_header || text.is_empty() || text.starts_with('#')) {
                let flow = read_line(&text, &resolver);
                flows.push(flow.map_err(|reason| ParseDumpError { line, reason })?);
            }
        }
        Ok(Self { flows, names: resolver.into_names() })
    }
}

impl FromStr for FlowDump {
    type Err = ParseDumpError;

    fn from_str(text: &str) -> Result<Self, ParseDumpError> {
        Self::read(text, Resolver::inventing())
    }
}

/// Drops each terminal control sequence: an escape, and all up to the next letter.
fn without_colours(line: &str) -> Cow<'_, str> {
    let Some((plain, rest)) = line.split_once('\x1b') else { return line.into() };
    let parts = rest.split('\x1b').filter_map(|part| part.split_once(char::is_alphabetic));
    [plain].into_iter().chain(parts.map(|(_, text)| text)).collect()
}

fn read_line(line: &str, resolver: &Resolver<'_>) -> Result<FlowStats, ParseFlowError> {
    let (mut packets, mut bytes, mut age, mut flags, mut importance) = Default::default();
    // A counter that the switch does not keep is all ones on the wire.
    let counter = |text| if text == "?" { Some(u64::MAX) } else { number(text) };
    let flow = text::read_flow_with(line, resolver, |item| {
        match item.name {
            "n_packets" => packets = item.read(counter)?,
            "n_bytes" => bytes = item.read(counter)?,
            "duration" => age = item.read(duration)?,
            "importance" => importance = item.read(number)?,
            name => match FLAGS.iter().position(|flag| *flag == name) {
                Some(bit) => flags |= item.bare(1u16 << bit)?,
                None => return Ok(false),
            },
        }
        Ok(true)
    })?;
    Ok(FlowStats { flow, packets, bytes, age, flags, importance })
}

/// Seconds, with up to nine decimals, and an `s`.
fn duration(text: &str) -> Option<Duration> {
    let text = text.strip_suffix('s')?;
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, "0"));
    let scale = 10u32.pow(9usize.checked_sub(fraction.len())? as u32);
    Some(Duration::new(seconds.parse().ok()?, fraction.parse::<u32>().ok()? * scale))
}

impl Display for FlowDump {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        for FlowStats { flow, packets, bytes, age, flags, importance } in &self.flows {
            let (seconds, nanos) = (age.as_secs(), age.subsec_nanos());
            match nanos % 1_000_000 {
                0 => write!(out, "duration={seconds}.{:03}s,", nanos / 1_000_000)?,
                _ => write!(out, "duration={seconds}.{nanos:09}s,")?,
            }
            write!(out, "n_packets={packets},n_bytes={bytes},")?;
            for (_, flag) in FLAGS.iter().enumerate().filter(|(bit, _)| flags >> bit & 1 == 1) {
                write!(out, "{flag},")?;
            }
            if *importance != 0 {
                write!(out, "importance={importance},")?;
            }
            writeln!(out, "{}", self.names.display_flow(flow))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::flow::OfPort;

    #[test]
    fn unknown_port_names_print_back_but_cannot_be_sent() {
        for flow in [
            r#"in_port="a,(\"b" actions=drop"#,
            r#"ip actions=output:eth0,resubmit("tap-1",2),output(port="normal",max_len=99)"#,
            "ip actions=set_field:eth0->in_port",
            "ip actions=learn(table=1,priority=2,in_port=eth0)",
            "ip actions=bundle(eth_src,0,hrw,ofport,members:eth0,eth1)",
        ] {
            let dump: FlowDump = flow.parse().unwrap();
            assert!(dump.to_string().trim_end().ends_with(flow), "{dump}");
            assert!(dump.flows[0].flow.check().is_err(), "{flow}");
        }
    }

    #[test]
    fn with_names_an_unknown_or_shared_one_is_an_error_on_its_line() {
        let mut names = Names::new();
        for (name, number) in [("one", 1), ("twin", 2), ("twin", 3)] {
            names.add_port(name, OfPort::new(number));
        }
        for name in ["other", "twin"] {
            let text = format!("NXST_FLOW reply:\nactions=output:one\nactions=output:{name}");
            let error = FlowDump::parse_with(&text, &names).unwrap_err();
            assert_eq!(error.to_string(), format!("line 3: {name:?} is not valid for output"));
        }
        let dump = FlowDump::parse_with("actions=1,2", &names).unwrap();
        assert!(dump.to_string().ends_with("actions=output:one,output:2\n"), "{dump}");
    }

    #[test]
    fn history_is_read_and_printed() {
        let line = "duration=7.25s, n_packets=?, n_bytes=9, send_flow_rem no_byte_counts \
            importance=4, idle_age=1, actions=drop";
        let dump: FlowDump = line.parse().unwrap();
        let FlowStats { packets, bytes, age, flags, importance, .. } = dump.flows[0];
        assert_eq!((packets, bytes, flags, importance), (u64::MAX, 9, 0b10001, 4));
        assert_eq!(age, Duration::from_millis(7250));
        assert_eq!(dump.to_string().parse(), Ok(dump));
        assert!("duration=1.0000000001s actions=drop".parse::<FlowDump>().is_err());
    }
}
