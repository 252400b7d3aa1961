//! QoS policies, and what they leave on a switch.

use neutron_lab::{Cloud, Host, id};
use serde_json::{Value, json};

pub(crate) struct Policy<'a> {
    cloud: &'a Cloud,
    pub(crate) id: String,
}

impl<'a> Policy<'a> {
    pub(crate) fn new(cloud: &'a Cloud) -> Self {
        Self { cloud, id: id(&cloud.create("policy", json!({"name": "test"}))).to_owned() }
    }

    pub(crate) fn marking(cloud: &'a Cloud, dscp: u8) -> Self {
        let policy = Self::new(cloud);
        policy.add("dscp_marking", json!({"dscp_mark": dscp}));
        policy
    }

    /// Adds a rule, and returns its path.
    pub(crate) fn add(&self, kind: &str, fields: Value) -> String {
        let path = format!("qos/policies/{}/{kind}_rules", self.id);
        let rule = self.cloud.request("POST", &path, Some(json!({format!("{kind}_rule"): fields})));
        format!("{path}/{}", id(&rule))
    }

    /// Adds a bandwidth limit, in the frames of [`Flood::BITS`](crate::traffic::Flood::BITS).
    pub(crate) fn limit_bandwidth(&self, direction: &str, rate: u32, burst: u32) -> String {
        let rule =
            json!({"direction": direction, "max_kbps": rate * 8, "max_burst_kbps": burst * 8});
        self.add("bandwidth_limit", rule)
    }

    /// Adds a limit of 1,000 packets a second, with as many in a burst.
    pub(crate) fn limit_packets(&self, direction: &str) -> String {
        let rule = json!({"direction": direction, "max_kpps": 1, "max_burst_kpps": 1});
        self.add("packet_rate_limit", rule)
    }

    pub(crate) fn apply_to(&self, kind: &str, id: &str) {
        self.cloud.update(kind, id, json!({"qos_policy_id": self.id}));
    }
}

/// The integration bridge's meters, sorted, one a line, without those for samples of drops.
pub(crate) fn meters(host: &Host) -> Vec<String> {
    let dump = host.ofctl("dump-meters br-int");
    let line = |meter: &str| meter.split_whitespace().collect::<Vec<_>>().join(" ");
    let mut meters: Vec<_> = dump.split("meter=").skip(1).map(line).collect();
    meters.retain(|meter| !meter.ends_with("type=drop rate=2 burst_size=10"));
    meters.sort();
    meters
}

/// The ids of the switch's QoS and Queue records, sorted.
pub(crate) fn records(host: &Host) -> Vec<String> {
    let ids = host.vsctl("--bare --columns=_uuid list QoS -- --columns=_uuid list Queue");
    let mut ids: Vec<_> = ids.split_whitespace().map(str::to_owned).collect();
    ids.sort();
    ids
}
