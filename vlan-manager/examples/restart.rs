//! Takes up the tags found on a switch, one of them in conflict, and then wires the ports.

use vlan_manager::{
    Error, LocalVlan, NetworkId, NetworkType, PortId, Segment, SegmentationId, VlanManager,
};

fn main() -> Result<(), Error> {
    let segment = |number: u32| {
        let network = NetworkId::from_u128(number.into());
        Segment::new(
            network,
            NetworkType::Vlan,
            Some("public".into()),
            Some(SegmentationId(number)),
        )
    };
    let found = [(segment(100), 7), (segment(200), 1), (segment(300), 7)];

    let mut vlans = VlanManager::new();
    for (segment, tag) in &found {
        let Some(vlan) = LocalVlan::new(*tag) else { continue };
        if let Err(error) = vlans.restore(segment, vlan) {
            println!("not restoring {}: {error}", segment.key());
        }
    }
    for (number, (segment, tag)) in (1..).zip(&found) {
        let vlan = vlans.attach(PortId::from_u128(number), segment)?.vlan;
        println!("{} had tag {tag}, and has {vlan}", segment.key());
    }
    Ok(())
}
