//! Large writes, whose dormant flows go ahead over connections of their own.

use neutron_lab::{PATIENCE, Signal};
use ovs_lib::flow::{Flow, FlowKey, Ledger, MeterId, OfPort, TableId};
use ovs_lib::openflow::{FlowEvent, FlowMonitor, Meter, MeterUnit, Scope};
use ovs_lib::{Culprit, Reconciler};
use tokio::time::timeout;

use crate::bench::{Bench, adds, assert_same, flow, numbered, socket};
use crate::reconciler::{has_drifted, settle};

/// Enough for a write to be shared out, and few enough for a monitor to keep.
const MANY: usize = 600;
const FILTERS: TableId = TableId(1);

fn port_of(key: &FlowKey) -> Option<OfPort> {
    key.matches.get_in_port().filter(|_| key.table == FILTERS)
}

fn preloader(bench: &Bench) -> Reconciler {
    bench.reconciler(Scope::all().with_meters()).preloading(port_of)
}

fn entry(port: u8) -> Flow {
    flow(&format!("in_port={port} actions=resubmit(,1)"))
}

fn filter(port: u8, count: usize) -> Vec<Flow> {
    let rule = |n| flow(&format!("table=1,in_port={port},reg0={n} actions=meter:{port},NORMAL"));
    (0..count).map(rule).collect()
}

fn plug(ledger: &mut Ledger<u8>, port: u8, rules: usize) {
    ledger.set(port, filter(port, rules).into_iter().chain([entry(port)]));
    ledger.set_meters(port, [Meter::new(MeterId(port.into()), MeterUnit::Packets, 5)]);
}

/// The tables of the next additions. One bundle adds flows in the order of their tables.
async fn tables_added(monitor: &mut FlowMonitor, count: usize) -> Vec<u8> {
    let mut tables = Vec::new();
    for _ in 0..count {
        match timeout(PATIENCE, monitor.next()).await.expect("an event in time") {
            Some(FlowEvent::Added(key)) => tables.push(key.table.0),
            other => panic!("{other:?}"),
        }
    }
    tables.dedup();
    tables
}

#[tokio::test]
async fn an_empty_bridge_gets_its_first_table_last() {
    let mut bench = Bench::new().await;
    let (mut reconciler, mut ledger) = (preloader(&bench), Ledger::default());
    ledger.set(0, numbered(MANY).into_iter().chain([entry(1)]));
    let mut monitor = bench.bridge.monitor_flows().await.unwrap();
    assert_eq!(settle(&mut reconciler, &mut ledger).await.changes, MANY + 1);
    assert_eq!(tables_added(&mut monitor, MANY + 1).await, [1, 0]);
    reconciler.refresh();
    assert!(!has_drifted(&mut reconciler).await && reconciler.is_in_step());

    bench.switch.ofctl("add-flow br0 table=1,reg0=7,actions=drop");
    assert!(has_drifted(&mut reconciler).await, "a preloaded flow is watched as any other");

    let old = reconciler.connection().unwrap().clone();
    bench.switch.restart_vswitchd(Signal::SIGKILL);
    old.closed().await;
    settle(&mut reconciler, &mut ledger).await;
    bench.bridge = bench.connect().await;
    assert_same(&bench.dump().await, &ledger.flows(), "after a restart");
}

#[tokio::test]
async fn on_a_bridge_in_use_only_a_new_ports_flows_go_ahead() {
    let bench = Bench::new().await;
    let default = flow("priority=0 actions=resubmit(,1)");
    bench.bridge.commit(adds([default.clone()])).await.unwrap();
    let (mut reconciler, mut ledger) = (preloader(&bench), Ledger::default());
    ledger.set(0, numbered(MANY).into_iter().chain([default]));
    plug(&mut ledger, 1, 1);
    let mut monitor = bench.bridge.monitor_flows().await.unwrap();
    settle(&mut reconciler, &mut ledger).await;
    assert_eq!(tables_added(&mut monitor, MANY + 2).await, [0, 1]);

    plug(&mut ledger, 1, MANY);
    plug(&mut ledger, 2, 0);
    settle(&mut reconciler, &mut ledger).await;
    assert_eq!(tables_added(&mut monitor, MANY).await, [0, 1]);

    plug(&mut ledger, 3, MANY);
    settle(&mut reconciler, &mut ledger).await;
    assert_eq!(tables_added(&mut monitor, MANY + 1).await, [1, 0]);
    assert!(!has_drifted(&mut reconciler).await);
    assert_same(&bench.dump().await, &ledger.flows(), "in the end");
}

#[tokio::test]
async fn a_refused_write_leaves_nothing_that_a_packet_can_reach() {
    let bench = Bench::new().await;
    let (mut reconciler, mut ledger) = (preloader(&bench), Ledger::default());
    plug(&mut ledger, 1, 1);
    settle(&mut reconciler, &mut ledger).await;
    let before = ledger.flows();

    // The switch turns the first two away from their bundles, and the others only at the commit.
    for bad in [
        "table=1,in_port=2,tcp_dst=1 actions=drop",
        "tcp_dst=1 actions=drop",
        "table=1,in_port=2 actions=meter:9,NORMAL",
        "arp actions=meter:9,NORMAL",
    ] {
        plug(&mut ledger, 2, MANY);
        ledger.set(9, [flow(bad)]);
        let culprit = reconciler.write(&mut ledger).await.unwrap_err().culprit;
        assert_eq!(culprit, Some(Culprit::Flow(flow(bad))));
        let mut reachable = bench.dump().await;
        reachable.retain(|flow| port_of(&flow.key) != Some(OfPort::new(2)));
        assert_same(&reachable, &before, bad);

        ledger.remove(2);
        ledger.remove(9);
        settle(&mut reconciler, &mut ledger).await;
        assert_same(&bench.dump().await, &before, bad);
    }
}

#[tokio::test]
async fn without_the_management_socket_a_write_is_one_bundle() {
    let bench = Bench::new().await;
    let (mut reconciler, mut ledger) = (preloader(&bench), Ledger::default());
    settle(&mut reconciler, &mut ledger).await;
    std::fs::remove_file(socket(&bench.switch)).unwrap();
    plug(&mut ledger, 1, MANY);
    let mut monitor = bench.bridge.monitor_flows().await.unwrap();
    settle(&mut reconciler, &mut ledger).await;
    assert_eq!(tables_added(&mut monitor, MANY + 1).await, [0, 1]);
}
