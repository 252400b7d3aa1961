//! The agent's metrics.

use agent_runtime::admin::{Counter, Gauge, Histogram, Metrics};
use agent_runtime::saved::Indicator;

#[derive(Debug, Clone)]
pub(crate) struct Instruments {
    pub(crate) rpc_time: Histogram,
    pub(crate) serve_time: Histogram,
    pub(crate) networks: Gauge,
    pub(crate) ports: Gauge,
    pub(crate) queue_depth: Gauge,
    pub(crate) missed: Counter,
    pub(crate) reconnects: Counter,
    pub(crate) child_restarts: Counter,
    pub(crate) saved_state: Indicator,
}

impl Instruments {
    pub(crate) fn new() -> (Self, Metrics) {
        let mut all = Metrics::new("neutron_dhcp_agent");
        let peers = ["broker", "bridge", "database"];
        let instruments = Self {
            rpc_time: all.histogram("rpc_seconds", "The time of each call to the server", "call"),
            serve_time: all.histogram("serve_seconds", "The time to put a network right", "work"),
            networks: all.gauge("networks", "The networks on this host", "state"),
            ports: all.gauge("ports", "The ports of networks in each state", "state"),
            queue_depth: all.gauge("queue_depth", "The work that waits or is under way", "queue"),
            missed: all.counter(
                "missed_changes",
                "Changes that only a comparison with the server found",
                "",
                &[""],
            ),
            reconnects: all.counter("reconnects", "Connections made again", "peer", &peers),
            child_restarts: all.counter("child_restarts", "Dead children brought back", "", &[""]),
            saved_state: Indicator::new(&mut all),
        };
        (instruments, all)
    }
}
