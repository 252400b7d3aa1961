//! Security groups and anti-spoofing: one [`Policy`], and what each driver compiles from it.
//!
//! The caller keeps the policy up to date and hands its [`Changes`] to a driver. The
//! `openvswitch` driver is [`OpenFlowFirewall`]. The `iptables_hybrid` driver is [`iptables`]
//! together with [`AntiSpoofing`], and `noop` is [`AntiSpoofing`] alone. [`Policy::judge`] says in
//! plain code what all of them must do to a packet.
//!
//! ```
//! use agent_pipeline::Ledger;
//! use agent_pipeline::firewall::{
//!     Driver, FilteredPort, Group, OpenFlowFirewall, Policy, RawRule, Settings,
//! };
//! use neutron_types::{LocalVlan, PortId, RuleId, SecurityGroupId};
//! use ovs_lib::flow::OfPort;
//!
//! let mut policy = Policy::new(Settings::new(Driver::OpenFlow));
//! let (web, rule) = (SecurityGroupId::from_u128(1), RuleId::from_u128(2));
//! let mut https = RawRule::new(rule, "ingress", "IPv4");
//! (https.protocol, https.port_range_min, https.port_range_max) = (Some("tcp"), Some(443), Some(443));
//! assert!(policy.set_group(web, Some(Group::new(true, vec![https]))).is_empty());
//!
//! let mut port = FilteredPort::new(OfPort::new(7), LocalVlan::MIN, "fa:16:3e:00:00:01".parse()?);
//! port.fixed_ips.push("10.0.0.5".parse()?);
//! port.groups.insert(web);
//! policy.check(&port)?;
//! policy.set_port(PortId::from_u128(3), Some(port));
//!
//! let (mut firewall, mut ledger) = (OpenFlowFirewall::default(), Ledger::default());
//! let changes = policy.take_changes();
//! firewall.update(&policy, &changes, &mut ledger);
//! assert!(!ledger.take_changes().is_empty());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod differences;
pub mod drops;
mod essential;
pub mod iptables;
mod judge;
pub mod log;
mod openflow;
mod policy;
mod port;
mod rule;
mod segment;
mod spoofing;
mod wording;

pub use differences::Difference;
pub use judge::{Datagram, Frame, Payload, Transport, Verdict};
pub use openflow::{OpenFlowFirewall, Part, before_delivery, once_passed};
pub use policy::{Changes, Driver, Limit, OverLimit, Policy, Settings};
pub use port::{AddressPair, FilteredPort, Member};
pub use rule::{Direction, Family, Group, RawRule, RejectedRule, Remote, Rule, RuleError};
pub use segment::{Bystander, Snooping};
pub use spoofing::AntiSpoofing;
