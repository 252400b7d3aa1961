//! All that a round does to the switch and to iptables.

use std::collections::BTreeSet;

use agent_pipeline::Ledger;
use agent_pipeline::firewall::{Changes, Policy};
use agent_runtime::saved::Seal;
use neutron_types::{LocalVlan, PortId};
use ovs_lib::WriteError;
use ovs_lib::flow::{Flow, OfPort};
use ovs_lib::openflow::PacketIn;
use ovs_lib::ovsdb::{Batch, Replica};

use crate::Error;
use crate::config::BridgeId;
use crate::database::Topology;
use crate::extension::PacketOut;
use crate::host::{DatapathState, Host, Installed, Protection, Unlearning, Zones};

/// The real switch, the dry run of `check`, or the tests' simulation.
pub(crate) trait Dataplane {
    /// Sets the bridges up if they need it. Returns a view of the database that the switch has
    /// applied, unless the integration bridge cannot be reached.
    async fn survey(&mut self) -> Result<Option<(Replica, DatapathState)>, Error>;

    /// Whether the switch is busy adding ports, and has added more since the survey. It reads no
    /// flows until it has added the last.
    async fn is_adding_ports(&self) -> bool {
        false
    }

    /// Before the first sync, does what the settings ask of the bridges' flows at the start.
    /// Returns whether the tunnel bridge, if there is one, can be read.
    async fn prepare(&mut self, topology: &Topology) -> Result<bool, Error>;

    async fn installed_filters(&mut self, policy: &Policy) -> Result<Installed, Error>;

    /// A bridge's flows in our tables, without the learned ones.
    async fn dump(&self, bridge: BridgeId) -> Result<Vec<Flow>, Error>;

    async fn write_iptables(&mut self, policy: &Policy, changes: &Changes) -> Result<(), Error>;

    fn protection(&self, port: PortId) -> Protection;

    /// Sends a ledger's changes as one bundle, and returns how many there were.
    async fn write_flows(
        &mut self,
        bridge: BridgeId,
        ledger: &mut Ledger,
        unlearning: Option<Unlearning>,
    ) -> Result<usize, FlowError>;

    /// Whether a bridge has confirmed all that was last written.
    fn is_in_step(&self, bridge: BridgeId) -> bool;

    /// Has the next writes compare everything with what the switch and the kernel hold.
    async fn doubt(&mut self, policy: &Policy);

    /// Commits edits, and waits until the switch has applied them.
    async fn apply(&mut self, batch: Batch) -> Result<(), Error>;

    /// Stops or resumes all output to these ports of the integration bridge.
    async fn set_forwarding(
        &mut self,
        ports: &BTreeSet<OfPort>,
        forwards: bool,
    ) -> Result<(), Error>;

    /// Makes the veth pairs that links need. Returns whether it edited the database.
    async fn tend_veths(&mut self, replica: &Replica, topology: &Topology) -> Result<bool, Error>;

    /// Says which conntrack zones share the connection tracker.
    fn set_zones(&mut self, zones: &Zones);

    /// Deletes a VLAN's connections, and the flows that the integration bridge has learned on it.
    async fn purge(&mut self, vlan: LocalVlan) -> Result<(), Error>;

    /// Removes VLANs from the integration bridge's own table of addresses.
    async fn forget_addresses(&mut self, is_doomed: impl Fn(LocalVlan) -> bool);

    /// Removes the iptables rules of the ports that the policy no longer has.
    async fn sweep_iptables(&mut self, policy: &Policy) -> Result<(), Error>;

    /// Whether a bridge and the integration bridge both have the flows for their link.
    fn is_guarded(&self, bridge: BridgeId) -> bool {
        self.is_in_step(BridgeId::INTEGRATION) && self.is_in_step(bridge)
    }
}

/// A dataplane that changes by itself, which the [loop](super::EventLoop) therefore waits on.
pub(crate) trait LiveDataplane: Dataplane {
    /// The database as it was last known.
    fn replica(&self) -> Replica;

    fn is_up(&self) -> bool;

    /// It is cancel safe.
    async fn next_event(&mut self) -> DataplaneEvent;

    /// Does the periodic work that has come due. Returns whether it calls for a pass.
    async fn maintain(&mut self, host: &Host) -> bool;

    async fn send(&mut self, packets: Vec<PacketOut>);

    /// Stores the state file's seal, or withdraws any.
    async fn set_seal(&mut self, seal: Option<&Seal>, is_durable: bool) -> Result<(), Error>;

    /// Whether any seal that was stored is surely gone, as when its row was replaced.
    fn has_lost_seal(&self) -> bool;
}

#[derive(Debug)]
pub(crate) enum DataplaneEvent {
    /// The database, a bridge's connection or its flows, or the datapath's state has changed.
    Changed,
    MaintenanceDue,
    /// A few packets, so that no flood keeps the loop from its other events.
    Packets(Vec<PacketIn>),
}

/// Why a bridge's flows were not written.
#[derive(Debug)]
pub(crate) enum FlowError {
    Write(WriteError),
    /// The learning table's limit could not be set.
    Database(ovs_lib::ovsdb::Error),
}
