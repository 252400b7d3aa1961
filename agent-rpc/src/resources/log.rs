//! Requests to log packets, from the server's `log` plugin.

use neutron_types::{LogId, PortId, SecurityGroupId};
use serde::{Deserialize, Serialize};

use crate::lenient::or_default;

/// A request to log packets.
///
/// The server does not push a log that is created disabled. Nor does it give logs a revision that
/// could order two pushes, so pull the logs again after a push if the order matters.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Log {
    /// Its id.
    pub id: LogId,
    /// The project that owns the log.
    #[serde(default, deserialize_with = "or_default")]
    pub project_id: String,
    /// What is logged. The next two ids name a group and a port only if this is
    /// [`SECURITY_GROUP`](Self::SECURITY_GROUP).
    pub resource_type: String,
    /// The group whose traffic is logged, or `None` for all of the project's groups.
    pub resource_id: Option<SecurityGroupId>,
    /// The port whose traffic is logged, or `None` for all of the groups' ports.
    pub target_id: Option<PortId>,
    /// Which verdicts are logged.
    pub event: LogEvent,
    /// Whether the log is in force.
    pub enabled: bool,
}

/// The verdicts that a [`Log`] covers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum LogEvent {
    /// Accepted connections.
    Accept,
    /// Dropped packets.
    Drop,
    /// Both.
    All,
}

impl Log {
    /// The `resource_type` of a log of security groups.
    pub const SECURITY_GROUP: &str = "security_group";

    /// An enabled log of every verdict of all of a project's security groups.
    pub fn new(id: LogId, project_id: impl Into<String>) -> Self {
        Self {
            id,
            project_id: project_id.into(),
            resource_type: Self::SECURITY_GROUP.into(),
            resource_id: None,
            target_id: None,
            event: LogEvent::All,
            enabled: true,
        }
    }
}
