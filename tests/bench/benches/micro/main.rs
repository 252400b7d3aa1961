//! The agents' hot paths, without I/O: `cargo bench -p neutron-bench`.

mod openflow;
mod oslo;
mod policy;
mod ports;

use criterion::Criterion;

/// How many ports a host has: a full one, and ten times that.
const SIZES: [u32; 2] = [200, 2000];

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    ports::bench(&mut criterion);
    policy::bench(&mut criterion);
    openflow::bench(&mut criterion);
    oslo::bench(&mut criterion);
    criterion.final_summary();
}
