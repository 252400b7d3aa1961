//! The options that every agent reads.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

crate::options! {
    /// Who the agent is, and how it reports to the server.
    pub struct CommonOptions {
        DEFAULT {
            /// The name that Neutron knows this host by.
            host: Hostname = "" [system_hostname],
            /// Where state files are kept.
            state_path: PathBuf = "/var/lib/neutron",
        }
        agent {
            /// The time between heartbeats, or 0 for only one. Keep it under half the server's `agent_down_time`.
            report_interval: Duration = 30,
            /// Ask the server to log each heartbeat.
            log_agent_heartbeats: bool = false,
            /// The most seconds between two comparisons of the agent's state with the server's, which find lost notifications.
            comparison_interval: ComparisonInterval = "540",
            /// After a reboot, work from saved state that is younger than this until the server answers. 0 means never.
            offline_start_max_age: Duration = 0,
        }
    }
}

/// The longest time between two comparisons with the server: from a second to a day.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ComparisonInterval(Duration);

impl ComparisonInterval {
    /// The time.
    pub fn get(self) -> Duration {
        self.0
    }
}

impl FromStr for ComparisonInterval {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.parse() {
            Ok(seconds @ 1..=86_400) => Ok(Self(Duration::from_secs(seconds))),
            _ => Err("expected 1 to 86400 seconds"),
        }
    }
}

/// A host's name or address, as Neutron records it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Hostname(String);

impl Hostname {
    /// The name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Hostname {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // oslo.config drops a final dot, so the server has never seen one.
        let name = text.strip_suffix('.').unwrap_or(text);
        let allowed = |c: char| c.is_ascii_alphanumeric() || "-._:".contains(c);
        if (1..=253).contains(&name.len()) && name.chars().all(allowed) {
            Ok(Self(name.to_owned()))
        } else {
            Err("expected a host name or an IP address")
        }
    }
}

impl fmt::Display for Hostname {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
