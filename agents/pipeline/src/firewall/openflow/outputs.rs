//! Sends a packet out of many ports. A flow has room for only some 4,000 outputs.

use neutron_types::LocalVlan;
use ovs_lib::flow::{Action, Flow, OfPort};

use super::copies::Audience;
use super::state::{SPECIFIC, Stage};
use super::switching::TABLE;
use crate::tables::{REG_PORT, REG_VLAN};

/// The outputs that one flow is given.
pub(super) const PAGE: usize = 1024;

/// One of a segment's lists of ports.
#[derive(Debug, Clone, Copy)]
pub(super) enum List {
    /// All of them, for control traffic.
    Control,
    /// Those that could have an unknown address.
    Open,
    /// Those of an audience that have no filter.
    Unfiltered(Audience),
}

impl List {
    /// The actions that send a packet to `ports`. The flows that they need are added to `flows`.
    pub(super) fn outputs(
        self,
        vlan: LocalVlan,
        ports: impl Iterator<Item = OfPort>,
        flows: &mut Vec<Flow>,
    ) -> Vec<Action> {
        let outputs: Vec<_> = ports.map(Action::output).collect();
        if outputs.len() <= PAGE {
            return outputs;
        }
        let at = Stage::Page.matches().with(REG_VLAN, vlan);
        let (at, list) = match self {
            Self::Control => (at, 0),
            Self::Open => (at, 1),
            Self::Unfiltered(audience) => (audience.select(at), 2 + u32::from(audience.number())),
        };
        let mut actions = Vec::new();
        for (number, page) in (list << 16..).zip(outputs.chunks(PAGE)) {
            flows.push(Flow::new(
                TABLE,
                SPECIFIC,
                at.clone().with(REG_PORT, number),
                page.to_vec(),
            ));
            actions.push(Action::set(REG_PORT, number));
            actions.extend(Stage::Page.run(TABLE));
        }
        actions
    }
}
