//! Direct delivery (`explicitly_egress_direct`). Flows that switch a segment do that by themselves.

use agent_pipeline::direct;
use agent_pipeline::firewall::Driver;
use neutron_types::PortId;

use crate::config::Settings;
use crate::extension::{Failure, Feature, Plan, View};

#[derive(Debug)]
struct Direct;

pub(super) fn start(settings: &Settings, _: &View) -> Option<Box<dyn Feature>> {
    let firewall = &settings.firewall;
    let has_flows = firewall.flows_switch_everything()
        || firewall.driver == Driver::OpenFlow && firewall.enable_security_group;
    (firewall.explicitly_egress_direct && !has_flows).then(|| Box::new(Direct) as _)
}

impl Feature for Direct {
    fn plan_host(&self, view: &View) -> Result<Plan, Failure> {
        let links = view.links().iter().filter_map(|(_, ends)| ends.inner).map(direct::link);
        Ok(Plan::of(direct::base().into_iter().chain(links)))
    }

    fn plan_port(&self, view: &View, port: PortId) -> Result<Plan, Failure> {
        // Direct delivery ignores tags, so it must not lead to a VIF that is shut out.
        let Some(port) = view.wired_port(port).filter(|port| port.is_open) else {
            return Ok(Plan::default());
        };
        let pairs = port.record.address_pairs.iter().map(|pair| pair.mac);
        let shared = pairs.filter(|&mac| mac != port.mac);
        let mut plan = Plan::of(shared.map(|mac| direct::shared_address(mac, port.vlan)));
        match port.is_on_several_hosts {
            true => plan.flows.push(direct::shared_address(port.mac, port.vlan)),
            false => plan.flows.extend(direct::port(port.ofport, port.mac, port.vlan, port.uplink)),
        }
        Ok(plan)
    }
}
