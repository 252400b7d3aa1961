//! A dataplane that has read the real one once, and changes nothing.

use std::collections::BTreeSet;
use std::io::ErrorKind;

use agent_pipeline::Ledger;
use agent_pipeline::firewall::{Changes, Policy};
use agent_runtime::admin::Findings;
use neutron_types::{LocalVlan, PortId};
use ovs_lib::flow::{Flow, OfPort};
use ovs_lib::ovsdb::{Batch, Client, Replica};
use ovs_lib::{BridgeError, openflow};

use crate::config::{BridgeId, PerBridge, Role};
use crate::database::{Topology, bridge_row};
use crate::host::{DatapathState, Installed, Protection, Unlearning, Zones};
use crate::hybrid::Hybrid;
use crate::reconciler::{Dataplane, FlowError};
use crate::switch::snooping;
use crate::{Error, Settings};

pub(super) struct DryRun {
    replica: Replica,
    datapath: DatapathState,
    /// The flows in our tables of each bridge that exists and can be read.
    pub(super) flows: PerBridge<Option<Vec<Flow>>>,
}

impl DryRun {
    pub(super) async fn read(
        settings: &Settings,
        database: &Client,
        replica: Replica,
        findings: &mut Findings,
    ) -> Self {
        let layout = &settings.layout;
        let mut flows = layout.bridges.map(|_| None);
        for (id, bridge) in
            layout.bridges.iter().filter(|&(id, _)| bridge_row(&replica, layout, id).is_some())
        {
            let name = &bridge.name;
            let dump = async {
                let connection = settings.bridge(database, bridge).connection().await?;
                let flows = connection.dump_scope(&settings.scope(bridge)).await?;
                Ok((flows, connection.is_stuck_open().await?))
            };
            match dump.await {
                Ok((found, is_stuck_open)) => {
                    let repair =
                        format!("bridge {name} is stuck in fail-open mode, and would be repaired");
                    findings.changes.extend(is_stuck_open.then_some(repair));
                    flows[id] = Some(found);
                }
                Err(error) if bridge.role == Role::Integration && is_refused(&error) => {
                    findings.problems.push(format!("ovs-vswitchd is not running: {error}"));
                }
                Err(error) => findings.unpredictable.push(format!("the flows of {name}: {error}")),
            }
        }
        let snooping =
            snooping::read(&settings.control(), layout, &replica).await.unwrap_or_default();
        Self { replica, datapath: DatapathState { snooping, ..DatapathState::default() }, flows }
    }
}

/// A socket that is there, with nothing behind it.
fn is_refused(error: &BridgeError) -> bool {
    matches!(error, BridgeError::OpenFlow(openflow::Error::Io { cause, .. }) if cause.kind() == ErrorKind::ConnectionRefused)
}

impl Dataplane for DryRun {
    async fn survey(&mut self) -> Result<Option<(Replica, DatapathState)>, Error> {
        Ok(Some((self.replica.clone(), self.datapath.clone())))
    }

    async fn prepare(&mut self, _: &Topology) -> Result<bool, Error> {
        Ok(true)
    }

    async fn installed_filters(&mut self, policy: &Policy) -> Result<Installed, Error> {
        let chains = Hybrid::new().look(policy.settings()).await.unwrap_or_default();
        Ok(Installed { flows: self.dump(BridgeId::INTEGRATION).await?, chains })
    }

    async fn dump(&self, bridge: BridgeId) -> Result<Vec<Flow>, Error> {
        Ok(self.flows[bridge].clone().unwrap_or_default())
    }

    async fn write_iptables(&mut self, _: &Policy, _: &Changes) -> Result<(), Error> {
        Ok(())
    }

    fn protection(&self, _: PortId) -> Protection {
        Protection::Current
    }

    async fn write_flows(
        &mut self,
        _: BridgeId,
        _: &mut Ledger,
        _: Option<Unlearning>,
    ) -> Result<usize, FlowError> {
        Ok(0)
    }

    fn is_in_step(&self, _: BridgeId) -> bool {
        true
    }

    async fn doubt(&mut self, _: &Policy) {}

    async fn apply(&mut self, _: Batch) -> Result<(), Error> {
        Ok(())
    }

    async fn set_forwarding(&mut self, _: &BTreeSet<OfPort>, _: bool) -> Result<(), Error> {
        Ok(())
    }

    async fn tend_veths(&mut self, _: &Replica, _: &Topology) -> Result<bool, Error> {
        Ok(false)
    }

    fn set_zones(&mut self, _: &Zones) {}

    async fn purge(&mut self, _: LocalVlan) -> Result<(), Error> {
        Ok(())
    }

    async fn forget_addresses(&mut self, _: impl Fn(LocalVlan) -> bool) {}

    async fn sweep_iptables(&mut self, _: &Policy) -> Result<(), Error> {
        Ok(())
    }
}
