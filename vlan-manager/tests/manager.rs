//! The manager's rules, by example and as properties.

use std::collections::{BTreeMap, BTreeSet};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use vlan_manager::{
    Error, LocalVlan, NetworkId, NetworkType, PortId, Segment, SegmentationId, TunnelPort,
    VlanManager,
};

fn segment(network: u16, id: u32) -> Segment {
    let network = NetworkId::from_u128(network.into());
    Segment::new(network, NetworkType::Vlan, Some("public".into()), Some(SegmentationId(id)))
}

fn port(number: u16) -> PortId {
    PortId::from_u128(number.into())
}

fn vlan(tag: u16) -> LocalVlan {
    LocalVlan::new(tag).unwrap()
}

#[test]
fn ports_of_a_segment_share_a_tag_until_the_last_leaves() {
    let mut vlans = VlanManager::new();
    let first = vlans.attach(port(1), &segment(1, 10)).unwrap();
    let second = vlans.attach(port(2), &segment(1, 10)).unwrap();
    assert_eq!((first.vlan, first.is_new), (vlan(1), true));
    assert_eq!((second.vlan, second.is_new), (vlan(1), false));
    vlans.tunnel_ports_mut(segment(1, 10).key()).unwrap().insert(TunnelPort(5));
    assert_eq!(vlans.by_vlan(vlan(1)).unwrap().tunnel_ports, [TunnelPort(5)].into());

    assert_eq!(vlans.detach(port(1)), None);
    assert_eq!(vlans.detach(port(2)).unwrap().tunnel_ports, [TunnelPort(5)].into());
    assert_eq!(vlans.iter().count(), 0);
    assert_eq!(vlans.by_vlan(vlan(1)), None);
}

#[test]
fn each_segment_of_a_network_has_its_own_tag() {
    let mut vlans = VlanManager::new();
    let flat = Segment::new(segment(2, 0).network, NetworkType::Flat, None, None);
    for segment in [&segment(1, 10), &flat, &segment(2, 10), &segment(2, 20), &segment(3, 10)] {
        vlans.allocate(segment).unwrap();
    }
    let tags: Vec<_> = vlans.by_network(flat.network).map(|mapping| mapping.vlan.get()).collect();
    assert_eq!(tags, [2, 3, 4]);
}

#[test]
fn running_out_fails_one_port_until_a_tag_is_purged() {
    let mut vlans = VlanManager::new();
    for number in 1..=4094 {
        assert_eq!(vlans.attach(port(number), &segment(number, 1)).unwrap().vlan, vlan(number));
    }
    let late = segment(5000, 1);
    assert_eq!(vlans.attach(port(5000), &late), Err(Error::Exhausted(late.key())));
    assert_eq!(vlans.attach(port(5001), &segment(9, 1)).unwrap().vlan, vlan(9));

    vlans.detach(port(7));
    assert_eq!(vlans.attach(port(5000), &late), Err(Error::Exhausted(late.key())));
    vlans.confirm_purged(vlan(7));
    assert_eq!(vlans.attach(port(5000), &late).unwrap().vlan, vlan(7));
}

#[test]
fn the_tag_that_has_been_free_longest_goes_first() {
    let mut vlans = VlanManager::new();
    for number in 1..=4093 {
        vlans.attach(port(number), &segment(number, 1)).unwrap();
    }
    for number in [30, 10, 20] {
        vlans.detach(port(number));
        vlans.confirm_purged(vlan(number));
    }
    let tags = [2, 3, 4, 5].map(|id| vlans.allocate(&segment(1, id)).unwrap().get());
    assert_eq!(tags, [4094, 30, 10, 20]);
}

#[test]
fn conflicting_tags_on_the_switch_are_errors() {
    let mut vlans = VlanManager::new();
    let (red, blue) = (segment(1, 10), segment(2, 20));
    assert_eq!(vlans.restore(&red, vlan(1)), Ok(()));
    assert_eq!(vlans.restore(&red, vlan(1)), Ok(()));
    assert!(matches!(
        vlans.restore(&blue, vlan(1)),
        Err(Error::TagTaken { vlan: tag, owner, .. }) if (tag, owner) == (vlan(1), red.key())
    ));
    assert!(matches!(
        vlans.restore(&red, vlan(2)),
        Err(Error::AlreadyMapped { segment, vlan: tag, .. }) if (segment, tag) == (red.key(), vlan(1))
    ));
    assert_eq!(vlans.allocate(&blue), Ok(vlan(3)), "red's ports still carry 1 and 2");

    vlans.attach(port(1), &blue).unwrap();
    assert_eq!(vlans.release_unused().pop().unwrap().segment, red);
    assert_eq!(vlans.restore(&segment(3, 30), vlan(1)), Err(Error::Unpurged(vlan(1))));
}

#[test]
fn a_reserved_tag_waits_for_its_owner() {
    let mut vlans = VlanManager::new();
    vlans.reserve(vlan(1));
    vlans.reserve(vlan(2));
    assert_eq!(vlans.allocate(&segment(1, 10)), Ok(vlan(3)));
    assert_eq!(vlans.restore(&segment(2, 20), vlan(1)), Ok(()));
    assert!(vlans.reserved().eq([vlan(2)]));
    vlans.unreserve(vlan(2));
    assert!(vlans.unpurged().eq([vlan(2)]));
}

#[test]
fn a_new_segmentation_id_keeps_the_tag_and_the_ports() {
    let mut vlans = VlanManager::new();
    let (old, new, other) = (segment(1, 10), segment(1, 11), segment(1, 12));
    vlans.attach(port(1), &old).unwrap();
    vlans.attach(port(2), &other).unwrap();

    assert_eq!(vlans.change_segmentation_id(old.key(), new.segmentation_id), Ok(vlan(1)));
    assert_eq!(vlans.by_port(port(1)).unwrap().segment, new);
    assert_eq!(vlans.change_segmentation_id(old.key(), None), Err(Error::Unknown(old.key())));
    assert!(matches!(
        vlans.change_segmentation_id(new.key(), other.segmentation_id),
        Err(Error::AlreadyMapped { segment, vlan: tag, .. }) if (segment, tag) == (other.key(), vlan(2))
    ));
}

#[test]
fn a_segment_in_use_cannot_move_to_another_physical_network() {
    let mut vlans = VlanManager::new();
    let public = segment(1, 10);
    let mut private = public.clone();
    private.physical_network = Some("private".into());
    vlans.restore(&public, vlan(9)).unwrap();

    assert_eq!(vlans.attach(port(1), &private).unwrap().vlan, vlan(9));
    assert_eq!(vlans.attach(port(2), &public), Err(Error::Mismatch(public.key())));
    assert_eq!(vlans.by_vlan(vlan(9)).unwrap().segment, private);
}

/// The tags left to the property below: few, so that they run out and come round again.
const TAGS: u16 = 5;
const PORTS: u16 = 8;

#[derive(Debug, Clone)]
enum Step {
    Attach(PortId, Segment),
    Detach(PortId),
    Restore(Segment, LocalVlan),
    Release(Segment),
    ReleaseUnused,
    Renumber(Segment, u32),
    Reserve(LocalVlan),
    Unreserve(LocalVlan),
    Purge(LocalVlan),
}

fn step() -> impl Strategy<Value = Step> {
    let segments = || (0..4u16, 0..2u32).prop_map(|(network, id)| segment(network, id));
    let ports = || (0..PORTS).prop_map(port);
    let tags = || (1..=TAGS).prop_map(vlan);
    prop_oneof![
        4 => (ports(), segments()).prop_map(|(port, segment)| Step::Attach(port, segment)),
        3 => ports().prop_map(Step::Detach),
        2 => (segments(), tags()).prop_map(|(segment, tag)| Step::Restore(segment, tag)),
        1 => segments().prop_map(Step::Release),
        1 => Just(Step::ReleaseUnused),
        1 => (segments(), 0..2u32).prop_map(|(segment, id)| Step::Renumber(segment, id)),
        1 => tags().prop_map(Step::Reserve),
        2 => tags().prop_map(Step::Unreserve),
        4 => tags().prop_map(Step::Purge),
    ]
}

/// Takes a step, and checks what it promises about itself.
fn take(vlans: &mut VlanManager, step: &Step) {
    let before = vlans.clone();
    match step {
        Step::Attach(port, segment) => match vlans.attach(*port, segment) {
            Ok(attached) => {
                let mapping = vlans.by_port(*port).unwrap();
                assert_eq!((mapping.vlan, &mapping.segment), (attached.vlan, segment));
                assert!(!attached.is_new || before.reserved().all(|tag| tag != attached.vlan));
            }
            Err(_) => assert!(*vlans == before && before.available() == 0),
        },
        Step::Detach(port) => {
            let was_last = before.by_port(*port).is_some_and(|old| old.vif_ports.len() == 1);
            assert_eq!(vlans.detach(*port).is_some(), was_last);
        }
        Step::Restore(segment, tag) => {
            let restored = vlans.restore(segment, *tag).is_ok();
            assert_eq!(vlans.get(segment.key()).is_some_and(|new| new.vlan == *tag), restored);
        }
        Step::Release(segment) => drop(vlans.release(segment.key())),
        Step::ReleaseUnused => drop(vlans.release_unused()),
        Step::Renumber(segment, id) => {
            let _ = vlans.change_segmentation_id(segment.key(), Some(SegmentationId(*id)));
            let tag_of = |vlans: &VlanManager, n| vlans.by_port(port(n)).map(|found| found.vlan);
            assert!((0..PORTS).all(|number| tag_of(vlans, number) == tag_of(&before, number)));
        }
        Step::Reserve(tag) => vlans.reserve(*tag),
        Step::Unreserve(tag) => vlans.unreserve(*tag),
        Step::Purge(tag) => vlans.confirm_purged(*tag),
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 100,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_tag_is_shared_or_leaked(steps in prop::collection::vec(step(), 0..60)) {
        static CROWDED: std::sync::LazyLock<VlanManager> = std::sync::LazyLock::new(|| {
            let mut vlans = VlanManager::new();
            (TAGS + 1..=4094).for_each(|tag| vlans.reserve(vlan(tag)));
            vlans
        });
        let mut vlans = CROWDED.clone();
        // The network whose traffic each tag has carried since it was last purged.
        let mut carried = BTreeMap::new();
        for step in &steps {
            if let Step::Purge(tag) = step && vlans.by_vlan(*tag).is_none() {
                carried.remove(tag);
            }
            take(&mut vlans, step);

            let mut held = BTreeSet::new();
            for mapping in vlans.iter() {
                prop_assert!(held.insert(mapping.vlan), "{} is shared", mapping.vlan);
                prop_assert_eq!(vlans.by_vlan(mapping.vlan), Some(mapping));
                let network = mapping.segment.network;
                prop_assert_eq!(*carried.entry(mapping.vlan).or_insert(network), network);
            }
            for port in (0..PORTS).map(port) {
                let holders = vlans.iter().filter(|mapping| mapping.vif_ports.contains(&port));
                prop_assert!(holders.eq(vlans.by_port(port)));
            }
            held.extend(vlans.unpurged().chain(vlans.reserved().take_while(|tag| tag.get() <= TAGS)));
            prop_assert_eq!(held.len() + vlans.available(), usize::from(TAGS));
        }

        (0..PORTS).for_each(|number| drop(vlans.detach(port(number))));
        vlans.release_unused();
        for tag in (1..=TAGS).map(vlan) {
            vlans.unreserve(tag);
            vlans.confirm_purged(tag);
        }
        let again: BTreeSet<_> = (0..TAGS).map(|n| vlans.allocate(&segment(n, 9)).unwrap()).collect();
        prop_assert_eq!(again, (1..=TAGS).map(vlan).collect::<BTreeSet<_>>());
    }
}
