//! Hearing of what others change.

use std::time::Duration;

use ovs_lib::flow::{FlowFilter, FlowKey, FlowMod};
use ovs_lib::openflow::{FlowEvent, FlowMonitor};

use crate::bench::{Bench, adds, flow, numbered};

async fn next(monitor: &mut FlowMonitor) -> FlowEvent {
    let event = tokio::time::timeout(Duration::from_secs(60), monitor.next()).await;
    event.expect("an event in time").expect("an open connection")
}

fn key(text: &str) -> FlowKey {
    text.parse().unwrap()
}

#[tokio::test]
async fn changes_by_others_are_reported_and_our_own_are_not() {
    let bench = Bench::new().await;
    bench.bridge.commit(adds([flow("table=9 actions=drop")])).await.unwrap();
    let mut monitor = bench.bridge.monitor_flows().await.unwrap();
    let mut second = bench.bridge.monitor_flows().await.unwrap();

    let own = [
        adds(numbered(3000)),
        adds([flow("table=1,reg0=1 actions=output:5")]),
        vec![FlowMod::DeleteStrict(key("table=9")), FlowMod::Delete(FlowFilter::all())],
    ];
    for changes in own {
        bench.bridge.commit(changes).await.unwrap();
    }

    let text = "table=3,priority=5,dl_vlan=4,tcp,tp_dst=22";
    bench.switch.ofctl(&format!("add-flow br0 {text},actions=drop"));
    bench.switch.ofctl(&format!("--strict mod-flows br0 {text},actions=1"));
    bench.connect().await.commit([FlowMod::DeleteStrict(key(text))]).await.unwrap();
    for event in [FlowEvent::Added, FlowEvent::Modified, FlowEvent::Deleted] {
        assert_eq!(next(&mut monitor).await, event(key(text)));
        assert_eq!(next(&mut second).await, event(key(text)));
    }
}

#[tokio::test]
async fn what_the_switch_removes_by_itself_is_reported() {
    let bench = Bench::new().await;
    let mut monitor = bench.bridge.monitor_flows().await.unwrap();
    let ours = [flow("table=1,hard_timeout=1 actions=drop"), flow("table=23 actions=drop")];
    bench.bridge.commit(adds(ours)).await.unwrap();
    assert_eq!(next(&mut monitor).await, FlowEvent::Deleted(key("table=1")));

    // This empties the bridge, and leaves its management connections open.
    bench.switch.vsctl("set-fail-mode br0 standalone");
    assert_eq!(next(&mut monitor).await, FlowEvent::Deleted(key("table=23")));
}

#[tokio::test]
async fn a_reader_that_falls_behind_is_told_and_then_hears_again() {
    let bench = Bench::new().await;
    let mut monitor = bench.bridge.monitor_flows().await.unwrap();
    bench.connect().await.commit(adds(numbered(FlowMonitor::CAPACITY + 1))).await.unwrap();
    bench.bridge.barrier().await.unwrap();
    assert_eq!(next(&mut monitor).await, FlowEvent::Lost);

    bench.switch.ofctl("add-flow br0 table=7,actions=drop");
    assert_eq!(next(&mut monitor).await, FlowEvent::Added(key("table=7")));
}

#[tokio::test]
async fn a_pause_by_the_switch_is_reported_as_a_loss() {
    let bench = Bench::new().await;
    let mut monitor = bench.bridge.monitor_flows().await.unwrap();
    // Too few events to overflow the monitor, but so long that they overflow the switch's queue,
    // since this thread reads nothing while it waits for `ovs-ofctl`.
    let long = "ipv6,ipv6_src=1::/99,ipv6_dst=2::/99,ct_label=1/1,tun_ipv6_src=3::/99,\
        tun_ipv6_dst=4::/99,xxreg1=0/0x1000000010000000100000001,\
        xxreg2=0/0x1000000010000000100000001,xxreg3=0/0x1000000010000000100000001,\
        eth_src=2:0:0:0:0:0/f:0:0:0:0:0,eth_dst=2:0:0:0:0:0/f:0:0:0:0:0,tun_id=1/1,metadata=1/1";
    let count = FlowMonitor::CAPACITY - 2;
    bench.ofctl_add("--bundle", (0..count).map(|n| format!("reg0={n},{long} actions=drop")));
    assert_eq!(bench.switch.appctl("coverage/read-counter ofmonitor_pause").trim(), "1");
    bench.switch.ofctl("add-flow br0 table=7,actions=drop");

    for _ in 0..count {
        assert!(matches!(next(&mut monitor).await, FlowEvent::Added(_)));
    }
    assert_eq!(next(&mut monitor).await, FlowEvent::Lost);
    assert_eq!(next(&mut monitor).await, FlowEvent::Added(key("table=7")));
}
