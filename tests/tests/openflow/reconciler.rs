//! Keeping a bridge equal to a ledger.

use std::time::Duration;

use neutron_lab::{PATIENCE, Signal};
use ovs_lib::flow::{FlowFilter, Ledger, MeterId, OfPort, TableId};
use ovs_lib::openflow::{Meter, MeterUnit, Scope};
use ovs_lib::{Culprit, Purge, Reconciler, Written};
use tokio::time::timeout;

use crate::bench::{Bench, adds, flow, flows, numbered};

/// Runs the simple loop until a write is confirmed.
pub(crate) async fn settle(reconciler: &mut Reconciler, ledger: &mut Ledger<u8>) -> Written {
    loop {
        match reconciler.write(ledger).await {
            Ok(written) => return written,
            Err(error) => assert!(error.source.is_disconnect(), "{error}"),
        }
        changed(reconciler).await;
    }
}

pub(crate) async fn changed(reconciler: &mut Reconciler) {
    timeout(PATIENCE, reconciler.changed()).await.expect("a change in time");
}

/// Whether the switch has reported drift. Its reports come before the answer to a barrier.
pub(crate) async fn has_drifted(reconciler: &mut Reconciler) -> bool {
    for _ in 0..2 {
        reconciler.connection().unwrap().barrier().await.unwrap();
    }
    timeout(Duration::ZERO, reconciler.changed()).await.is_ok()
}

fn meter(id: u32, rate: u32) -> Meter {
    Meter::new(MeterId(id), MeterUnit::Packets, rate)
}

async fn meters(bench: &Bench) -> Vec<Meter> {
    let mut meters = bench.bridge.dump_meters().await.unwrap();
    meters.sort_by_key(|meter| meter.id);
    meters
}

#[tokio::test]
async fn changes_are_sent_and_drift_and_restarts_are_repaired() {
    let mut bench = Bench::new().await;
    let mut reconciler = bench.reconciler(Scope::tables([TableId(1)]).with_meters());
    let mut ledger = Ledger::default();
    ledger.set(0, numbered(3));
    ledger.set_meters(0, [meter(1, 5)]);
    let written = |changes, is_repair| Written { changes, is_repair };
    assert_eq!(settle(&mut reconciler, &mut ledger).await, written(3, false));
    ledger.set(1, [flow("table=1,ip actions=meter:1,NORMAL")]);
    assert_eq!(settle(&mut reconciler, &mut ledger).await, written(1, false));

    bench.switch.ofctl("add-flow br0 table=2,actions=drop");
    assert!(!has_drifted(&mut reconciler).await && reconciler.is_in_step());
    bench.switch.ofctl("add-flow br0 table=1,arp,actions=drop");
    assert!(has_drifted(&mut reconciler).await);
    assert!(!reconciler.refresh() && !reconciler.is_in_step());
    assert_eq!(settle(&mut reconciler, &mut ledger).await, written(1, true));

    // Drift that has undone itself makes no repair of the ledger's next changes.
    bench.switch.ofctl("add-flow br0 table=1,arp,actions=drop");
    bench.switch.ofctl("del-flows br0 table=1,arp");
    assert!(has_drifted(&mut reconciler).await);
    ledger.set(1, [flow("table=1,ipv6 actions=meter:1,NORMAL")]);
    assert_eq!(settle(&mut reconciler, &mut ledger).await, written(2, false));

    let mut connections = reconciler.subscribe();
    let old = reconciler.connection().unwrap().clone();
    bench.switch.restart_vswitchd(Signal::SIGKILL);
    old.closed().await;
    assert_eq!(settle(&mut reconciler, &mut ledger).await.changes, 4);
    bench.bridge = bench.connect().await;
    assert_eq!((bench.dump().await, meters(&bench).await), (ledger.flows(), vec![meter(1, 5)]));
    assert_eq!((reconciler.connections(), reconciler.is_connected()), (2, true));

    drop(reconciler);
    timeout(PATIENCE, connections.wait_for(Option::is_none)).await.unwrap().unwrap();
}

#[tokio::test]
async fn learned_flows_are_not_drift_and_leave_with_their_learn() {
    let bench = Bench::new().await;
    let (mut reconciler, mut ledger) = (bench.reconciler(Scope::all()), Ledger::default());
    ledger.set(0, [flow("table=2,priority=1,arp actions=drop")]);
    settle(&mut reconciler, &mut ledger).await;
    ledger.set(1, [flow("actions=learn(table=2,priority=1,eth_dst=eth_src)")]);
    settle(&mut reconciler, &mut ledger).await;
    bench.inject("resubmit(,0)").await;
    assert_eq!(bench.dump().await.len(), 3);
    assert!(!has_drifted(&mut reconciler).await);

    bench.switch.ofctl("del-flows br0 table=2,arp");
    assert!(has_drifted(&mut reconciler).await);
    assert_eq!(settle(&mut reconciler, &mut ledger).await.changes, 1);
    assert_eq!(bench.dump().await.len(), 3);

    ledger.remove(1);
    assert!(!settle(&mut reconciler, &mut ledger).await.is_repair);
    assert_eq!(bench.dump().await, ledger.flows());
}

#[tokio::test]
async fn a_purge_and_a_superseded_default_go_with_the_write() {
    let bench = Bench::new().await;
    let default = flow("table=1,priority=0 actions=drop");
    bench.bridge.commit(adds(numbered(1100).into_iter().chain([default]))).await.unwrap();
    let scope = Scope::tables([TableId(1)]).excluding(TableId(1), 0x8000);
    let mut reconciler = bench.reconciler(scope.narrowing(TableId(1), "ip".parse().unwrap()));
    let mut ledger = Ledger::default();
    ledger.set(0, flows(["table=1,priority=0,ip actions=NORMAL"]));
    assert_eq!(settle(&mut reconciler, &mut ledger).await.changes, 2);
    assert_eq!(reconciler.dump().await.unwrap(), ledger.flows());

    let purge = Purge { filters: vec![FlowFilter::all()], spared: ledger.flows() };
    reconciler.write_with(&mut ledger, purge).await.unwrap();
    assert_eq!(bench.dump().await, ledger.flows());
}

#[tokio::test]
async fn meters_follow_the_ledger_and_a_refusal_names_its_culprit() {
    let bench = Bench::new().await;
    bench.bridge.add_meter(&meter(9, 9)).await.unwrap();
    let (mut reconciler, mut ledger) = (bench.reconciler(Scope::all()), Ledger::default());
    for wanted in [vec![meter(1, 5), meter(2, 5)], vec![meter(2, 6)]] {
        ledger.set_meters(0, wanted.clone());
        settle(&mut reconciler, &mut ledger).await;
        assert_eq!(meters(&bench).await, [wanted, vec![meter(9, 9)]].concat());
    }

    let user = flow("actions=meter:2,NORMAL");
    ledger.set(0, [user.clone()]);
    settle(&mut reconciler, &mut ledger).await;
    ledger.set_meters(0, []);
    assert_eq!(reconciler.write(&mut ledger).await.unwrap_err().culprit, Some(Culprit::Flow(user)));
    ledger.set_meters(0, [meter(2, 6)]);
    ledger.set(0, []);

    let bad = flow("actions=meter:7,NORMAL");
    ledger.set(1, [bad.clone()]);
    assert_eq!(reconciler.write(&mut ledger).await.unwrap_err().culprit, Some(Culprit::Flow(bad)));
    ledger.set_meters(1, [meter(0, 5)]);
    let culprit = reconciler.write(&mut ledger).await.unwrap_err().culprit;
    assert_eq!((culprit, reconciler.is_in_step()), (Some(Culprit::Meter(MeterId(0))), false));
    ledger.remove(1);

    settle(&mut bench.reconciler(Scope::all().with_meters()), &mut ledger).await;
    assert_eq!(meters(&bench).await, [meter(2, 6)]);
}

#[tokio::test]
async fn a_write_in_one_trip_is_still_all_or_nothing() {
    let bench = Bench::new().await;
    let mut reconciler = bench.reconciler(Scope::all().with_meters()).in_one_trip();
    let mut ledger = Ledger::default();
    let metered = |n: u8| flow(&format!("reg0={n} actions=meter:{n},NORMAL"));
    for n in [1, 2] {
        ledger.set(n, [metered(n)]);
        ledger.set_meters(n, [meter(n.into(), 5)]);
        settle(&mut reconciler, &mut ledger).await;
    }
    let before = ledger.flows();
    assert_eq!((&bench.dump().await, meters(&bench).await.len()), (&before, 2));

    // The first is familiar and lacks its meter. The switch turns the second away from the bundle.
    for bad in [metered(4), flow("reg0=4,tcp_dst=1 actions=meter:1,NORMAL")] {
        ledger.set(3, [metered(3), bad.clone()]);
        ledger.set_meters(3, [meter(3, 5)]);
        let culprit = reconciler.write(&mut ledger).await.unwrap_err().culprit;
        assert_eq!((culprit, &bench.dump().await), (Some(Culprit::Flow(bad)), &before));
        ledger.set(3, [metered(3)]);
        settle(&mut reconciler, &mut ledger).await;
        ledger.remove(3);
        settle(&mut reconciler, &mut ledger).await;
    }

    ledger.set(3, [flow("reg0=3 actions=meter:1,NORMAL")]);
    ledger.set_meters(3, [meter(0, 5)]);
    let culprit = reconciler.write(&mut ledger).await.unwrap_err().culprit;
    assert_eq!(culprit, Some(Culprit::Meter(MeterId(0))));
}

#[tokio::test]
async fn new_ports_are_announced_unless_their_names_are_cut_short() {
    let bench = Bench::new().await;
    let mut announced = bench.bridge.announced_ports().await.unwrap();
    let add = |name: &str, number: u32| {
        let settings = format!("type=patch options:peer=none ofport_request={number}");
        bench.switch.vsctl(&format!("add-port br0 {name} -- set Interface {name} {settings}"));
    };
    add("fifteen-letters-and-more", 6);
    add("short", 7);
    let heard = announced.wait_for(|ports| ports.get("short").is_some());
    let ports = timeout(PATIENCE, heard).await.unwrap().unwrap().clone();
    assert_eq!((ports.get("short"), ports.get("fifteen-letters")), (Some(OfPort::new(7)), None));

    bench.switch.vsctl("del-port short");
    bench.bridge.barrier().await.unwrap();
    assert_eq!(announced.borrow().get("short"), None);
}
