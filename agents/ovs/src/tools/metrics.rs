//! The agent's metrics.

use agent_pipeline::firewall::drops::Reason;
use agent_runtime::admin::{Counter, Gauge, Histogram, Metrics};
use agent_runtime::saved::Indicator;

use crate::refusals::Refusals;
use crate::uplinks;

#[derive(Debug, Clone)]
pub(crate) struct Instruments {
    pub(crate) plug_time: Histogram,
    pub(crate) pass_time: Histogram,
    pub(crate) rpc_time: Histogram,
    pub(crate) ports: Gauge,
    pub(crate) networks: Gauge,
    pub(crate) uplinks: uplinks::Gauges,
    pub(crate) flows: Gauge,
    pub(crate) queue_depth: Gauge,
    pub(crate) repairs: Counter,
    pub(crate) missed: Counter,
    pub(crate) recompute_differences: Counter,
    pub(crate) reconnects: Counter,
    pub(crate) dropped_packets: Counter,
    pub(crate) drops: Counter,
    pub(crate) refusals: Refusals,
    pub(crate) saved_state: Indicator,
}

impl Instruments {
    pub(crate) fn new() -> (Self, Metrics) {
        let mut metrics = Metrics::new("neutron_ovs_agent");
        let instruments = Self {
            plug_time: metrics.histogram(
                "plug_to_wired_seconds",
                "From first sight of a VIF until it forwards",
                "",
            ),
            pass_time: metrics.histogram("pass_seconds", "The time of each pass that did work", ""),
            rpc_time: metrics.histogram(
                "rpc_seconds",
                "The time of each call to the server",
                "call",
            ),
            ports: metrics.gauge("ports", "The ports on this host", "state"),
            networks: metrics.gauge("networks", "The network segments on this host", "state"),
            uplinks: uplinks::Gauges::new(&mut metrics),
            flows: metrics.gauge("flows", "The flows that the agent wants", "bridge"),
            queue_depth: metrics.gauge(
                "queue_depth",
                "The work that waits for the server",
                "queue",
            ),
            repairs: metrics.counter(
                "repairs",
                "Changes by others that were put right",
                "kind",
                &["flows", "tag", "port", "iptables", "fail_open"],
            ),
            missed: metrics.counter(
                "missed_changes",
                "Changes that only a comparison with the server found",
                "",
                &[""],
            ),
            recompute_differences: metrics.counter(
                "recompute_differences",
                "Differences between a full recompute and the incremental result",
                "",
                &[""],
            ),
            reconnects: metrics.counter(
                "reconnects",
                "Connections made again",
                "peer",
                &["broker", "bridge", "database"],
            ),
            dropped_packets: metrics.counter(
                "dropped_packet_ins",
                "Packets for extensions that found the agent's queue full",
                "",
                &[""],
            ),
            drops: metrics.counter(
                "dropped_packets",
                "Packets that were dropped on their way to or from a port",
                "reason",
                &Reason::ALL.map(Reason::name),
            ),
            saved_state: Indicator::new(&mut metrics),
            refusals: Refusals::new(metrics.counter(
                "refused_connections",
                "New connections that the connection tracker had no room for",
                "",
                &[""],
            )),
        };
        (instruments, metrics)
    }
}
