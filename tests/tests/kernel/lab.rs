//! The lab itself, on the kernel datapath.

use std::panic::{AssertUnwindSafe, catch_unwind};

use neutron_lab::{Datapath, Guest, Node, Signal, Switch, eventually};

fn bridged_guests(switch: &Switch) -> [Guest; 2] {
    switch.add_bridge("br0");
    [1, 2].map(|n| {
        let guest = Guest::new(switch, &format!("tap{n}"), &format!("02:00:00:00:00:0{n}"));
        guest.add_address(&format!("10.0.0.{n}/24"));
        switch.connect("br0", &guest);
        guest
    })
}

#[test]
fn the_kernel_forwards() {
    Datapath::require_kernel();
    let switch = Switch::boot();
    let [a, b] = bridged_guests(&switch);
    // No one will be left to forward an ARP request.
    a.sh(&format!("ip neigh replace 10.0.0.2 lladdr {} dev eth0", b.mac()));
    let stream = a.probe(&b).stream();
    stream.wait_flowing();
    // A running switch may evict the flow between this look and its end.
    eventually("the stream's flow to be cached under a frozen switch", || {
        switch.signal(Switch::VSWITCHD, Signal::SIGSTOP);
        // Unlike `ovs-appctl`, this asks the kernel itself.
        let flows = switch.sh("ovs-dpctl dump-flows");
        let is_cached = flows.contains(&format!("dst={}),eth_type(0x0800)", b.mac()));
        if !is_cached {
            switch.signal(Switch::VSWITCHD, Signal::SIGCONT);
        }
        is_cached
    });
    switch.signal(Switch::VSWITCHD, Signal::SIGKILL);
    switch.wait_exit(Switch::VSWITCHD);
    stream.wait_flowing();
}

#[test]
fn a_flow_that_the_kernel_refuses_fails_its_test() {
    Datapath::require_kernel();
    let node = Node::new("switch");
    let switch = Switch::on(&node);
    switch.add_bridge("br0");
    // A frame that is not IP has no TTL to set.
    let flow = "'in_port(1),eth(),eth_type(0x88b5)' 'set(ipv4(ttl=1))'";
    assert!(!switch.succeeds(&format!("ovs-appctl dpctl/add-flow {flow}")));
    let panic = catch_unwind(AssertUnwindSafe(|| drop(switch))).expect_err("a failure");
    assert!(panic.downcast_ref::<String>().unwrap().contains("refused a flow"));
}
