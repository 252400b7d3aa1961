//! A full host's firewall flows, as bytes and as text.

use criterion::{BatchSize, Criterion, Throughput};
use ovs_lib::flow::{Flow, FlowMod};
use ovs_lib::openflow::codec::{Reply, Request, message_length};
use ovs_lib::openflow::diff;

use crate::{SIZES, policy};

pub(crate) fn bench(criterion: &mut Criterion) {
    let flows = policy::flows(SIZES[0]);
    let changes: Vec<_> = flows.iter().cloned().map(FlowMod::Add).collect();
    let dump: Vec<_> = changes.chunks(100).map(dumped).collect();
    let lines: Vec<_> = flows.iter().map(Flow::to_string).collect();
    let parse = || Vec::<Flow>::from_iter(lines.iter().map(|line| line.parse().expect("a flow")));
    assert!(decode(&dump) == flows && parse() == flows, "a codec changed a flow");

    let mut group = criterion.benchmark_group("openflow");
    group.throughput(Throughput::Elements(flows.len() as u64));
    group.bench_function("encode a bundle", |b| b.iter(|| encode(&changes)));
    group.bench_function("decode a dump", |b| b.iter(|| decode(&dump)));
    group.bench_function("compare with a dump", |b| {
        b.iter_batched(|| flows.clone(), |desired| diff(&flows, desired), BatchSize::LargeInput);
    });
    group.bench_function("print", |b| b.iter(|| Vec::from_iter(flows.iter().map(Flow::to_string))));
    group.bench_function("parse", |b| b.iter(parse));
}

fn encode(changes: &[FlowMod]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for change in changes {
        Request::BundleAdd(1, change).encode(1, &mut bytes).expect("a valid flow");
    }
    bytes
}

fn decode(messages: &[Vec<u8>]) -> Vec<Flow> {
    let flows = |message: &Vec<u8>| match Reply::decode(message) {
        Ok((_, Reply::Flows(flows))) => flows,
        other => panic!("not a dump: {other:?}"),
    };
    messages.iter().flat_map(flows).map(|stats| stats.flow).collect()
}

/// The OpenFlow 1.4 message in which a switch would list these flows, which have no timeouts.
fn dumped(changes: &[FlowMod]) -> Vec<u8> {
    const BUNDLE_HEADER: usize = 16;
    /// A modification and a dump's record both have this much before their match and instructions.
    const FIXED: usize = 48;
    let length = |bytes: usize| u16::try_from(bytes).expect("a short message").to_be_bytes();
    let mut reply = vec![5, 19, 0, 0, 0, 0, 0, 1, 0, 1, 0, 0, 0, 0, 0, 0];
    for change in changes.chunks(1) {
        let mut sent = encode(change);
        // A deletion may come first.
        while let Some(first) = message_length(&sent).unwrap().filter(|&first| first < sent.len()) {
            sent.drain(..first);
        }
        let modification = &sent[BUNDLE_HEADER..];
        let (cookie, table, priority) =
            (&modification[8..16], modification[24], &modification[30..32]);
        let size = length(modification.len());
        let parts = [&size[..], &[table], &[0; 9], priority, &[0; 10], cookie, &[0; 16]];
        reply.extend(parts.concat());
        reply.extend(&modification[FIXED..]);
    }
    let size = length(reply.len());
    reply[2..4].copy_from_slice(&size);
    reply
}
