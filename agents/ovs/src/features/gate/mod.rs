//! The gates: a drop in table 0 for every VIF but those whose tag is right and whose filter is in place.

use agent_pipeline::integration::gate;
use neutron_types::PortId;

use crate::config::Settings;
use crate::extension::{Failure, Feature, Plan, View};
use crate::host::PortState;

#[derive(Debug)]
struct Gates;

pub(super) fn start(_: &Settings, _: &View) -> Option<Box<dyn Feature>> {
    Some(Box::new(Gates))
}

impl Feature for Gates {
    fn plan_host(&self, view: &View) -> Result<Plan, Failure> {
        Ok(Plan::of(view.unusable_vifs().into_iter().map(gate)))
    }

    fn plan_port(&self, view: &View, port: PortId) -> Result<Plan, Failure> {
        let is_open = view.state(port).is_some_and(PortState::is_open);
        Ok(Plan::of(view.vif(port).and_then(|vif| vif.ofport).filter(|_| !is_open).map(gate)))
    }
}
