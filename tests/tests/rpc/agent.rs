//! A stand-in for an Open vSwitch agent, and its heartbeat.

use std::net::IpAddr;
use std::time::Duration;

use agent_rpc::{
    AgentState, AgentStatus, Heartbeat, HeartbeatEvent, PluginClient, StateClient, Transport,
};
use neutron_lab::{Cloud, Direction, Network, PATIENCE};
use serde_json::{Value, json};

use crate::support::*;

/// A host that the server binds ports to, with no switch behind it.
pub(crate) struct Agent {
    pub(crate) host: String,
    pub(crate) endpoint: IpAddr,
    pub(crate) transport: Transport,
    pub(crate) plugin: PluginClient,
    cloud: Cloud,
}

fn state(host: &str) -> AgentState {
    AgentState::new("neutron-openvswitch-agent", "Open vSwitch agent", "N/A", host)
}

impl Agent {
    pub(crate) async fn register(cloud: &Cloud) -> Self {
        let (host, transport) = (cloud.host_name(), connect(&cloud.transport_url()));
        let endpoint = IpAddr::from([198, 19, fastrand::u8(128..), fastrand::u8(1..255)]);
        let mut state = state(&host);
        state.configurations = json!({"tunnel_types": ["vxlan"], "tunneling_ip": endpoint,
            "bridge_mappings": {cloud.physnet(1): "br-phys"}, "l2_population": true});
        let status = StateClient::new(&transport, PATIENCE).report(&state).await;
        assert_eq!(status, Ok(Some(AgentStatus::New)));
        let plugin = PluginClient::new(&transport, &host, "test");
        Self { host, endpoint, transport, plugin, cloud: cloud.clone() }
    }

    /// Creates a server's port on this host.
    pub(crate) fn port(&self, network: &Network, mut fields: Value) -> Value {
        fields["network_id"] = json!(network.id);
        fields["device_owner"] = json!("compute:nova");
        fields["binding:host_id"] = json!(self.host);
        self.cloud.create("port", fields)
    }
}

#[test]
fn a_heartbeat_registers_retries_pauses_and_tells_of_a_revival() {
    const INTERVAL: Duration = Duration::from_millis(200);
    in_cloud(async |cloud| {
        let (host, proxy) = (cloud.host_name(), cloud.broker_proxy());
        let transport = connect(&proxy.transport_url());
        assert_eq!(StateClient::new(&transport, PATIENCE).has_alive_server().await, Ok(true));
        let reports = || proxy.requests(Direction::Out, "report_state");
        let until_reports = async |count| {
            soon("reports", async {
                while reports().len() < count {
                    tokio::time::sleep(INTERVAL / 10).await;
                }
            })
            .await;
        };

        // The server ignores a report that is dated before its own start.
        proxy.tamper(Direction::Out, r#"\"time\":\"20"#, r#"\"time\":\"19"#);
        let mut patient =
            Heartbeat::start(&transport, state(&host), Duration::from_secs(3600), None);
        until_reports(2).await;
        assert!(!patient.is_registered());
        proxy.restore();
        assert_eq!(soon("registration", patient.next()).await, HeartbeatEvent::Registered);
        drop(patient);

        proxy.forget();
        let mut heartbeat = Heartbeat::start(&transport, state(&host), INTERVAL, None);
        heartbeat.set_configurations(json!({"devices": 7}));
        assert_eq!(soon("registration", heartbeat.next()).await, HeartbeatEvent::Registered);
        until_reports(2).await;
        let flag = |n: usize| reports()[n]["agent_state"]["agent_state"]["start_flag"].clone();
        assert_eq!([flag(0), flag(1)], [json!(true), Value::Null]);
        assert_eq!(
            cloud.get(&format!("agents?host={host}"))[0]["configurations"],
            json!({"devices": 7})
        );

        heartbeat.set_paused(true);
        let sent = reports().len();
        tokio::time::sleep(5 * INTERVAL).await;
        assert!(reports().len() <= sent + 1);
        heartbeat.set_paused(false);

        // A report that the server is working on can overwrite the date unseen.
        let backdate =
            format!("update agents set heartbeat_timestamp = '2001-01-01' where host = '{host}'");
        let revival = async {
            loop {
                cloud.sql(&backdate);
                if let Ok(event) = tokio::time::timeout(5 * INTERVAL, heartbeat.next()).await {
                    break event;
                }
            }
        };
        assert_eq!(soon("revival", revival).await, HeartbeatEvent::Revived);
    });
}
