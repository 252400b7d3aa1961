//! Prints an integration bridge's flows for one VLAN network, and the cost of renumbering it.

use agent_pipeline::flow::OfPort;
use agent_pipeline::neutron_types::LocalVlan;
use agent_pipeline::physical::ProviderSegment;
use agent_pipeline::{Ledger, Owner, integration};

fn main() {
    let (link, vlan) = (OfPort::new(1), LocalVlan::MIN);
    let carry = |tag| [integration::segment(link, ProviderSegment::new(vlan, Some(tag)))];

    let mut ledger = Ledger::default();
    ledger.set(Owner::Base, integration::base());
    ledger.set(Owner::Links, [integration::physical_link(link)]);
    ledger.set(Owner::Segment(vlan), carry(100));
    for flow in ledger.flows() {
        println!("{flow}");
    }

    ledger.take_changes();
    ledger.set(Owner::Segment(vlan), carry(200));
    println!("moving from VLAN 100 to 200 takes {} changes", ledger.take_changes().len());
}
