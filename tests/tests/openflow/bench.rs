//! A switch with one bridge, and a connection to it.

use std::path::PathBuf;

use neutron_lab::Switch;
use ovs_lib::flow::{Flow, FlowFilter, FlowMod, Match, OfPort, parse_actions};
use ovs_lib::openflow::{Connection, FlowDiff, Scope};
use ovs_lib::ovsdb::{Client, Endpoint};
use ovs_lib::{Bridge, Reconciler};

/// A UDP datagram from 10.0.0.1:1000 at 02:00:00:00:00:01 to 10.0.0.2:2000, with no UDP checksum.
pub(crate) const DATAGRAM: [u8; 42] = [
    2, 0, 0, 0, 0, 2, 2, 0, 0, 0, 0, 1, 0x08, 0x00, // Ethernet
    0x45, 0, 0, 28, 0, 0, 0, 0, 64, 17, 0x66, 0xcf, 10, 0, 0, 1, 10, 0, 0, 2, // IPv4
    0x03, 0xe8, 0x07, 0xd0, 0, 8, 0, 0, // UDP
];

pub(crate) fn flow(text: &str) -> Flow {
    text.parse().unwrap_or_else(|error| panic!("{text}: {error}"))
}

pub(crate) fn flows<'a>(lines: impl IntoIterator<Item = &'a str>) -> Vec<Flow> {
    let mut flows = Vec::from_iter(lines.into_iter().map(flow));
    flows.sort();
    flows
}

/// So many different flows in table 1.
pub(crate) fn numbered(count: usize) -> Vec<Flow> {
    (0..count).map(|n| flow(&format!("table=1,reg0={n} actions=resubmit(,2)"))).collect()
}

pub(crate) fn adds(flows: impl IntoIterator<Item = Flow>) -> Vec<FlowMod> {
    flows.into_iter().map(FlowMod::Add).collect()
}

/// Fails with only the flows that differ.
#[track_caller]
pub(crate) fn assert_same(found: &[Flow], expected: &[Flow], what: &str) {
    let diff = FlowDiff::between(found, expected.to_vec());
    let changed = |flow: &&Flow| diff.changed.iter().any(|other| other.key == flow.key);
    let instead = Vec::from_iter(found.iter().filter(changed));
    assert!(diff.is_empty(), "{what}: {diff:#?}\nfound instead: {instead:#?}");
    assert_eq!(found.len(), expected.len(), "{what}");
}

pub(crate) struct Bench {
    pub(crate) switch: Switch,
    pub(crate) bridge: Connection,
}

impl Bench {
    /// The bridge is `br0`, and has no flows.
    pub(crate) async fn new() -> Self {
        let switch = Switch::boot();
        switch.add_bridge("br0");
        switch.vsctl("set-fail-mode br0 secure");
        let bridge = Connection::connect_unix(socket(&switch)).await.unwrap();
        Self { switch, bridge }
    }

    pub(crate) async fn connect(&self) -> Connection {
        Connection::connect_unix(socket(&self.switch)).await.unwrap()
    }

    pub(crate) fn reconciler(&self, scope: Scope) -> Reconciler {
        Bridge::new(Client::new(Endpoint::Unix(self.switch.db_socket())), "br0").reconciler(scope)
    }

    pub(crate) async fn dump(&self) -> Vec<Flow> {
        let mut flows = self.bridge.dump_flows(&FlowFilter::all()).await.unwrap();
        flows.sort();
        flows
    }

    /// Deletes every flow by its dumped key, and checks with `ovs-ofctl` that none is left.
    pub(crate) async fn clear(&self) {
        self.bridge.sync_flows(&Scope::all(), []).await.unwrap();
        assert_eq!(self.switch.flows("br0", ""), [""; 0]);
    }

    /// Has `ovs-ofctl` add flows, with options such as `-O OpenFlow10`.
    pub(crate) fn ofctl_add(&self, options: &str, lines: impl IntoIterator<Item: ToString>) {
        let text = Vec::from_iter(lines.into_iter().map(|line| line.to_string())).join("\n");
        let file = self.switch.write("flows.txt", text);
        self.switch.sh(&format!("ovs-ofctl {options} add-flows br0 {}", file.display()));
    }

    /// Parses what `ovs-ofctl dump-flows` prints, counters and all.
    pub(crate) fn ofctl_dump(&self, options: &str) -> Vec<Flow> {
        let text = self.switch.sh(&format!("ovs-ofctl {options} --no-names dump-flows br0"));
        flows(text.lines().filter(|line| !line.contains(" reply ")))
    }

    /// Runs actions on [`DATAGRAM`].
    pub(crate) async fn inject(&self, actions: &str) {
        let actions = parse_actions(actions, &Match::new()).unwrap();
        self.bridge.packet_out(OfPort::LOCAL, &actions, &DATAGRAM).await.unwrap();
    }
}

pub(crate) fn socket(switch: &Switch) -> PathBuf {
    switch.run_dir().join("br0.mgmt")
}
