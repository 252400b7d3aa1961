//! QoS policies.

use neutron_types::QosPolicyId;
use serde::{Deserialize, Serialize};

use super::Direction;

/// A QoS policy.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct QosPolicy {
    /// Its id.
    pub id: QosPolicyId,
    /// A number that grows as it changes.
    pub revision: u64,
    /// Its rules, sorted.
    pub rules: Vec<QosRule>,
}

impl QosPolicy {
    /// A policy with no rules.
    pub fn new(id: QosPolicyId) -> Self {
        Self { id, revision: 0, rules: Vec::new() }
    }
}

/// One rule of a QoS policy.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub enum QosRule {
    /// A ceiling on the bit rate.
    BandwidthLimit {
        /// The traffic that it applies to.
        direction: Direction,
        /// The rate, in kbit/s.
        max_kbps: u64,
        /// The burst, in kbit. 0 leaves it to the agent.
        max_burst_kbps: u64,
    },
    /// A DSCP value for what the guest sends.
    DscpMarking {
        /// The value.
        dscp_mark: u8,
    },
    /// A guaranteed bit rate.
    MinimumBandwidth {
        /// The traffic that it applies to.
        direction: Direction,
        /// The rate, in kbit/s.
        min_kbps: u64,
    },
    /// A ceiling on the packet rate.
    PacketRateLimit {
        /// The traffic that it applies to.
        direction: Direction,
        /// The rate, in thousands of packets a second.
        max_kpps: u64,
        /// The burst, in thousands of packets. 0 leaves it to the agent.
        max_burst_kpps: u64,
    },
    /// A guaranteed packet rate.
    MinimumPacketRate {
        /// The traffic that it applies to, or `None` for both directions together.
        direction: Option<Direction>,
        /// The rate, in thousands of packets a second.
        min_kpps: u64,
    },
    /// A rule of a type that is not known here, or that lacks a value: its type's name.
    Other(String),
}

#[derive(Deserialize)]
struct RuleObject {
    #[serde(rename = "versioned_object.name")]
    name: String,
    #[serde(rename = "versioned_object.data")]
    data: serde_json::Value,
}

impl RuleObject {
    fn read(&self) -> Option<QosRule> {
        let direction = Direction::deserialize(&self.data["direction"]).ok();
        let number = |name: &str| self.data[name].as_u64();
        Some(match self.name.as_str() {
            "QosBandwidthLimitRule" => QosRule::BandwidthLimit {
                direction: direction?,
                max_kbps: number("max_kbps")?,
                max_burst_kbps: number("max_burst_kbps").unwrap_or(0),
            },
            "QosDscpMarkingRule" => {
                QosRule::DscpMarking { dscp_mark: number("dscp_mark")?.try_into().ok()? }
            }
            "QosMinimumBandwidthRule" => {
                QosRule::MinimumBandwidth { direction: direction?, min_kbps: number("min_kbps")? }
            }
            "QosPacketRateLimitRule" => QosRule::PacketRateLimit {
                direction: direction?,
                max_kpps: number("max_kpps")?,
                max_burst_kpps: number("max_burst_kpps").unwrap_or(0),
            },
            "QosMinimumPacketRateRule" => {
                QosRule::MinimumPacketRate { direction, min_kpps: number("min_kpps")? }
            }
            _ => return None,
        })
    }
}

#[derive(Deserialize)]
pub(super) struct PolicyFields {
    id: QosPolicyId,
    revision_number: Option<u64>,
    rules: Option<Vec<RuleObject>>,
}

impl From<PolicyFields> for QosPolicy {
    fn from(PolicyFields { id, revision_number, rules }: PolicyFields) -> Self {
        let read = |object: RuleObject| object.read().unwrap_or(QosRule::Other(object.name));
        let mut rules: Vec<_> = rules.into_iter().flatten().map(read).collect();
        rules.sort_unstable();
        Self { id, revision: revision_number.unwrap_or_default(), rules }
    }
}
