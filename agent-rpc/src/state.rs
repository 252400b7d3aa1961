//! State reports, by which the server knows that an agent exists and is alive.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::resources::ResourceType;
use crate::{Error, Target, Transport, Version};

/// What an agent says about itself. The server keeps one record for each type and host.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct AgentState {
    /// The program, such as `neutron-dhcp-agent`.
    pub binary: String,
    /// The type, such as `DHCP agent` or `Open vSwitch agent`.
    pub agent_type: String,
    /// The topic that it listens on, or `N/A`.
    pub topic: String,
    /// Its host.
    pub host: String,
    /// Its availability zone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub availability_zone: Option<String>,
    /// What the server needs in order to bind ports or schedule networks here: a JSON object.
    pub configurations: Value,
    /// Whether the agent has just started.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub start_flag: bool,
    /// The versions to push objects at. None may be newer than the server's own.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub resource_versions: BTreeMap<ResourceType, Version>,
}

impl AgentState {
    /// The state of an agent that has just started, with no configurations.
    pub fn new(
        binary: impl Into<String>,
        agent_type: impl Into<String>,
        topic: impl Into<String>,
        host: impl Into<String>,
    ) -> Self {
        Self {
            binary: binary.into(),
            agent_type: agent_type.into(),
            topic: topic.into(),
            host: host.into(),
            availability_zone: None,
            configurations: json!({}),
            start_flag: true,
            resource_versions: BTreeMap::new(),
        }
    }
}

/// What the server knew of an agent before a report.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum AgentStatus {
    /// Nothing.
    New,
    /// That it was alive.
    Alive,
    /// The server had marked the agent as dead, and may have moved the agent's work elsewhere.
    Revived,
}

/// A client for single state reports. Most agents want a [`Heartbeat`](crate::Heartbeat).
#[derive(Debug, Clone)]
pub struct StateClient {
    transport: Transport,
    target: Target,
}

impl StateClient {
    /// A client whose calls have this deadline. A report may first wait as long again for the broker.
    pub fn new(transport: &Transport, timeout: Duration) -> Self {
        let target = Target::new("q-reports-plugin").version(1, 2).timeout(timeout);
        Self { transport: transport.clone(), target }
    }

    /// Whether a server is running and can reach its database.
    pub async fn has_alive_server(&self) -> Result<bool, Error> {
        self.transport.call(&self.target, "has_alive_neutron_server", &json!({})).await
    }

    /// Whether the agent's `admin_state_up` is true. `None` if the server has no such agent. A
    /// server without version 1.4 of this interface raises `UnsupportedVersion`.
    pub async fn is_enabled(&self, agent_type: &str, host: &str) -> Result<Option<bool>, Error> {
        #[derive(Deserialize)]
        struct Agent {
            admin_state_up: bool,
        }
        let args = json!({"agent_type": agent_type, "host": host});
        let target = self.target.clone().version(1, 4);
        let agents: Vec<Agent> = self.transport.call(&target, "get_agents", &args).await?;
        Ok(agents.first().map(|agent| agent.admin_state_up))
    }

    /// Reports the state. `None` means that the server ignored the report, as it does any that
    /// is dated before its own start.
    pub async fn report(&self, state: &AgentState) -> Result<Option<AgentStatus>, Error> {
        // A report that spent most of its deadline waiting for the broker would time out, and a lost
        // reply makes an agent resync.
        self.transport.ready_for(&self.target).await?;
        let mut state = json!(state);
        state["uuid"] = json!(uuid::Uuid::new_v4());
        let time = jiff::Timestamp::now().strftime("%Y-%m-%dT%H:%M:%S.%6f").to_string();
        let args = json!({"agent_state": {"agent_state": state}, "time": time});
        self.transport.call(&self.target, "report_state", &args).await
    }
}
