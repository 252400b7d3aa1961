//! Random flows that can be encoded. They need not make sense to a switch.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::flow::value::ones;
use crate::flow::*;

pub(crate) fn seeded() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(6653), failure_persistence: None, ..<_>::default() }
}

fn field() -> impl Strategy<Value = Field> {
    select(Vec::from_iter(Field::known()))
}

fn mask() -> impl Strategy<Value = u128> {
    prop_oneof![Just(u128::MAX), (0..128u8).prop_map(|bits| !ones(bits)), any::<u128>()]
}

fn subfield(width: u8) -> impl Strategy<Value = Subfield> {
    let fields = Vec::from_iter(Field::known().filter(|field| field.width() >= width));
    (select(fields), any::<u8>()).prop_map(move |(field, offset)| {
        Subfield::new(field, offset % (field.width() - width + 1), width)
    })
}

/// Bits that any action can name.
fn short_subfield(width: u8) -> impl Strategy<Value = Subfield> {
    subfield(width).prop_filter("a long header", |bits| !bits.field().has_long_header())
}

fn width() -> impl Strategy<Value = u8> {
    select(vec![1, 3, 12, 16, 17, 32, 48, 64, 100, 128])
}

fn port() -> impl Strategy<Value = OfPort> {
    prop_oneof![0..0xff00u32, 0xfff8..=0xffffu32].prop_map(OfPort::new)
}

fn table() -> impl Strategy<Value = TableId> {
    (0..255u8).prop_map(TableId)
}

fn matches() -> impl Strategy<Value = Match> {
    vec((field(), any::<u128>(), mask()), 0..6).prop_map(|terms| {
        terms.into_iter().fold(Match::new(), |matches, (field, value, mask)| match field {
            Field::IN_PORT | Field::IN_PORT_OXM | Field::PACKET_TYPE => {
                matches.with(field, value as u16)
            }
            _ => matches.masked(field, value & field.exact_mask(), mask),
        })
    })
}

fn learn() -> impl Strategy<Value = Learn> {
    let spec = width().prop_flat_map(|width| {
        let source = prop_oneof![
            short_subfield(width).prop_map(LearnSource::Packet),
            any::<u128>().prop_map(move |value| LearnSource::Constant(value & ones(width))),
        ];
        (0..3, short_subfield(width), source).prop_map(|(kind, bits, source)| match kind {
            0 => LearnSpec::Match(bits, source),
            1 => LearnSpec::Load(bits, source),
            _ => LearnSpec::Output(bits),
        })
    });
    let numbers = any::<([u16; 5], u64, [bool; 2])>();
    (table(), numbers, option::of(1..u32::MAX), option::of(short_subfield(1)), vec(spec, 0..5))
        .prop_map(|(table, (numbers, cookie, flags), limit, result, specs)| Learn {
            table,
            priority: numbers[0],
            cookie: Cookie(cookie),
            idle_timeout: numbers[1],
            hard_timeout: numbers[2],
            fin_idle_timeout: numbers[3],
            fin_hard_timeout: numbers[4],
            send_flow_removed: flags[0],
            delete_learned: flags[1],
            limit: limit.unwrap_or(0),
            result,
            specs,
        })
}

/// Any variant of an enum whose numbers start at 0.
fn variant<T: Clone + std::fmt::Debug + 'static>(
    from_repr: fn(usize) -> Option<T>,
) -> impl Strategy<Value = T> {
    select(Vec::from_iter((0..).map_while(from_repr)))
}

fn controller() -> impl Strategy<Value = Controller> {
    let reason = variant(PacketInReason::from_repr);
    (any::<(u16, bool)>(), 0..2u16, reason, vec(any::<u8>(), 0..10), 0..3u32).prop_map(
        |((max_len, pause), id, reason, userdata, meter)| Controller {
            max_len,
            id,
            reason,
            userdata,
            pause,
            meter: Some(MeterId(meter)),
        },
    )
}

fn nat() -> impl Strategy<Value = Nat> {
    let addresses = (1..u32::MAX - 1, 0..2u32, any::<bool>()).prop_map(|(first, more, v6)| {
        let address = |bits: u32| match v6 {
            true => IpAddr::V6(Ipv6Addr::from_bits(u128::from(bits) << 64)),
            false => IpAddr::V4(Ipv4Addr::from_bits(bits)),
        };
        (address(first), address(first + more))
    });
    let ports = option::of((1..1000u16, 0..2u16).prop_map(|(first, more)| (first, first + more)));
    let side = select(vec![NatSide::Source, NatSide::Destination]);
    let translation = (side, option::of((addresses, ports)), any::<[bool; 3]>()).prop_map(
        |(side, range, [persistent, hash, random])| {
            let (addresses, ports) = range.unzip();
            Nat { side: Some(side), addresses, ports: ports.flatten(), persistent, hash, random }
        },
    );
    option::of(translation).prop_map(Option::unwrap_or_default)
}

fn rare_action() -> impl Strategy<Value = Action> {
    let fixed = vec![Action::Exit, Action::DecMplsTtl, Action::DecNshTtl, Action::DECAP];
    let hash = || (variant(HashFields::from_repr), any::<u16>(), short_subfield(16));
    let property = prop_oneof![
        any::<u8>().prop_map(NshProperty::MetadataType),
        (any::<(u16, u8)>(), vec(any::<u8>(), 1..20))
            .prop_map(|((class, kind), value)| NshProperty::Context { class, kind, value }),
    ];
    let direction = option::of(select(vec![SampleDirection::Ingress, SampleDirection::Egress]));
    prop_oneof![
        select(fixed),
        select(vec![Encap::Ethernet, Encap::Mpls, Encap::MplsMulticast]).prop_map(Action::from),
        vec(property, 0..3).prop_map(|properties| Encap::Nsh(properties).into()),
        any::<u32>().prop_map(Action::Decap),
        any::<u32>().prop_map(GroupId).prop_map(Action::Group),
        any::<u16>().prop_map(Action::PushMpls),
        any::<u16>().prop_map(Action::PopMpls),
        field().prop_map(Action::DeleteField),
        vec(any::<u16>(), 1..6).prop_map(|ids| Action::DecTtlTelling(ids.into())),
        any::<(u16, u16)>().prop_map(|(idle, hard)| Action::FinTimeout { idle, hard }),
        (port(), any::<u32>())
            .prop_map(|(port, max_len)| Action::OutputTruncated { port, max_len }),
        (port(), option::of(table()))
            .prop_map(|(port, table)| Action::ResubmitOriginal { port, table }),
        (any::<u16>(), subfield(1))
            .prop_map(|(length, result)| Action::CheckLarger { length, result }),
        (hash(), variant(MultipathAlgorithm::from_repr), any::<(u16, u32)>()).prop_map(
            |((fields, basis, dst), algorithm, (max_link, argument))| {
                Multipath { fields, basis, algorithm, max_link, argument, dst }.into()
            }
        ),
        (hash(), variant(BundleAlgorithm::from_repr), any::<bool>(), vec(port(), 0..5)).prop_map(
            |((fields, basis, dst), algorithm, loads, members)| {
                Bundle { fields, basis, algorithm, dst: loads.then_some(dst), members }.into()
            }
        ),
        (any::<(u16, [u32; 3])>(), option::of(port()), direction).prop_map(
            |((probability, ids), port, direction)| {
                let [collector_set, observation_domain, observation_point] = ids;
                let sample = Sample { probability, port, direction, ..Sample::default() };
                Sample { collector_set, observation_domain, observation_point, ..sample }.into()
            }
        ),
    ]
}

pub(crate) fn group() -> impl Strategy<Value = Group> {
    let bucket = (vec(action(), 0..3), any::<u16>(), port(), option::of(0..9u32));
    (0..9u32, variant(GroupKind::from_repr), vec(bucket, 0..3)).prop_map(|(id, kind, buckets)| {
        let buckets = buckets.into_iter().map(|(actions, weight, port, watched)| Bucket {
            weight: if kind == GroupKind::Select { weight } else { 1 },
            watch_group: watched.map(GroupId),
            ..Bucket::new(actions).watch_port(port)
        });
        Group::new(GroupId(id), kind, buckets)
    })
}

fn action() -> impl Strategy<Value = Action> {
    let fixed = vec![Action::PopVlan, Action::PopQueue, Action::DecTtl, Action::CtClear];
    let leaf = prop_oneof![
        select(fixed),
        port().prop_map(Action::Output),
        subfield(16).prop_map(Action::OutputFrom),
        any::<u16>().prop_map(Action::controller),
        any::<u16>().prop_map(Action::PushVlan),
        any::<u32>().prop_map(Action::SetQueue),
        (field(), any::<u128>(), mask()).prop_map(|(field, value, mask)| {
            Action::set_masked(field, value & ones(field.width()), mask | 1)
        }),
        (width().prop_flat_map(subfield), any::<u128>())
            .prop_map(|(bits, value)| Action::load(bits, value & ones(bits.width()))),
        width()
            .prop_flat_map(|width| (subfield(width), subfield(width)))
            .prop_map(|(src, dst)| Action::copy(src, dst)),
        (width().prop_flat_map(subfield), any::<bool>()).prop_map(|(bits, saves)| if saves {
            Action::Push(bits)
        } else {
            Action::Pop(bits)
        }),
        (port(), option::of(table())).prop_map(|(port, table)| Action::Resubmit { port, table }),
        (any::<u32>(), 1..3u8, 2..=64u8).prop_map(|(id, k, n)| Action::conjunction(id, k, n)),
        vec(any::<u8>(), 0..20).prop_map(|note| Action::note(&note)),
        controller().prop_map(Action::from),
        learn().prop_map(Action::from),
        nat().prop_map(|nat| Action::Nat(Box::new(nat))),
        rare_action(),
        any::<[u8; 4]>()
            .prop_map(|body| Action::Unknown { bytes: [[0, 99, 0, 8], body].concat().into() }),
    ];
    leaf.prop_recursive(3, 12, 3, |inner| {
        let zone = prop_oneof![
            any::<u16>().prop_map(CtZone::Fixed),
            short_subfield(16).prop_map(CtZone::From)
        ];
        let ct =
            (any::<[bool; 2]>(), option::of(table()), zone, 0..70u16, vec(inner.clone(), 0..3));
        prop_oneof![
            vec(inner, 0..3).prop_map(|actions| Action::Clone(actions.into())),
            ct.prop_map(|([commit, force], table, zone, alg, exec)| {
                Ct { commit, force, table, zone, alg, exec }.into()
            }),
        ]
    })
}

pub(crate) fn flow() -> impl Strategy<Value = Flow> {
    let actions = (
        option::of(any::<u32>().prop_map(MeterId).prop_map(Action::Meter)),
        vec(action(), 0..4),
        option::of(Just(Action::ClearActions)),
        option::of(vec(action(), 0..2).prop_map(|set| Action::WriteActions(set.into()))),
        option::of(
            any::<[u64; 2]>().prop_map(|[value, mask]| Action::WriteMetadata { value, mask }),
        ),
        option::of(table().prop_map(Action::GotoTable)),
    );
    (table(), matches(), actions, any::<([u16; 3], u64)>())
        .prop_map(
            |(
                table,
                matches,
                (meter, actions, clear, write, metadata, goto),
                (numbers, cookie),
            )| {
                let [priority, idle_timeout, hard_timeout] = numbers;
                let actions = meter
                    .into_iter()
                    .chain(actions)
                    .chain(clear)
                    .chain(write)
                    .chain(metadata)
                    .chain(goto);
                let flow = Flow::new(table, priority, matches, actions).with_cookie(Cookie(cookie));
                Flow { idle_timeout, hard_timeout, ..flow }
            },
        )
        .prop_filter("a dump would lose a condition", |flow| {
            !matches!(flow.check(), Err(InvalidFlow::Unreportable { .. }))
        })
}

/// Overwrites a few bytes, and perhaps cuts the end off.
pub(crate) fn damage() -> impl Strategy<Value = Damage> {
    (vec(any::<(usize, u8)>(), 0..4), option::weighted(0.2, any::<usize>()))
        .prop_map(|(writes, cut)| Damage { writes, cut })
}

#[derive(Debug)]
pub(crate) struct Damage {
    writes: Vec<(usize, u8)>,
    cut: Option<usize>,
}

impl Damage {
    pub(crate) fn apply(&self, mut bytes: Vec<u8>) -> Vec<u8> {
        let length = bytes.len();
        self.writes.iter().for_each(|&(at, byte)| bytes[at % length] = byte);
        bytes.truncate(self.cut.map_or(length, |cut| cut % length));
        bytes
    }
}
