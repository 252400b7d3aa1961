//! Commits, synchronisation, meters and conntrack.

use neutron_lab::{Switch, eventually};
use ovs_lib::flow::{Action, Cookie, Flow, FlowFilter, FlowMod, Match, MeterId, TableId};
use ovs_lib::openflow::{Error, Meter, MeterUnit, Scope, SwitchError};

use crate::bench::{Bench, adds, assert_same, flow, flows, numbered};

#[tokio::test]
async fn one_bad_change_stops_the_whole_commit_and_is_named() {
    let bench = Bench::new().await;
    let before = [flow("priority=1 actions=NORMAL")];
    bench.bridge.commit(adds(before.clone())).await.unwrap();
    for (bad, verb, reason) in [
        // Refused as it is added to the bundle, as the bundle is applied, and before it is sent.
        ("tp_dst=22 actions=drop", "the switch refused", "OFPBMC_BAD_PREREQ"),
        ("actions=pop_vlan", "the switch refused", "OFPBAC_MATCH_INCONSISTENT"),
        ("table=254 actions=drop", "the switch refused", "OFPBRC_EPERM"),
        ("table=255 actions=drop", "cannot send", "table 255 is reserved"),
    ] {
        let mut changes = adds(numbered(1000));
        changes.insert(0, FlowMod::Delete(FlowFilter::all()));
        changes.insert(700, flow(bad).into());
        let error = bench.bridge.commit(changes).await.unwrap_err();
        assert_eq!(error.to_string(), format!("{verb} \"add {}\": {reason}", flow(bad)));
        let (Error::Refused { index, .. } | Error::Invalid { index, .. }) = error else { panic!() };
        assert_eq!((index, error.is_disconnect()), (Some(700), false));
        assert_eq!(bench.dump().await, before);
    }
    bench.bridge.commit(adds(numbered(1000))).await.unwrap();
    assert_eq!(bench.dump().await.len(), 1001);
}

#[tokio::test]
async fn a_bundle_of_nothing_but_errors_does_not_deadlock() {
    let bench = Bench::new().await;
    let error = bench.bridge.commit(adds(vec![flow("actions=pop_vlan"); 20_000])).await;
    assert!(matches!(error, Err(Error::Refused { index: Some(0), .. })), "{error:?}");
    bench.bridge.barrier().await.unwrap();
}

#[tokio::test]
async fn changes_apply_in_order_and_filters_choose_what_they_say() {
    let bench = Bench::new().await;
    let kept = flows([
        "table=1,cookie=1,dl_vlan=5,ip actions=output:2",
        "table=1,cookie=2,dl_vlan=6 actions=drop",
        "table=2,cookie=2,dl_vlan=5 actions=drop",
    ]);
    let doomed = flows(["table=1,cookie=2,dl_vlan=5,arp actions=drop", "table=3 actions=drop"]);
    let in_table = FlowFilter::all().table(TableId(1));
    let filter = in_table.clone().matching(Match::new().vlan(5)).cookie(Cookie(2));
    let changes = [
        adds([flow("table=1,dl_vlan=5,ip actions=output:1")]),
        adds(kept.clone()),
        adds(doomed.clone()),
        vec![FlowMod::Delete(filter), FlowMod::DeleteStrict(doomed[1].key.clone())],
    ];
    bench.bridge.commit(changes.concat()).await.unwrap();
    assert_eq!(bench.dump().await, kept);

    let chosen = bench.bridge.dump_flows(&in_table.cookie(Cookie(2))).await.unwrap();
    assert_eq!(chosen, [flow("table=1,cookie=2,dl_vlan=6 actions=drop")]);
}

#[tokio::test]
async fn many_flows_and_the_largest_flow_are_committed_and_dumped_from_clones_at_once() {
    let bench = Bench::new().await;
    let outputs = vec![Action::NORMAL; (Flow::MAX_SIZE - 16) / 16];
    let mut expected = numbered(7000);
    expected.push(Flow::new(TableId(22), 1, Match::new(), outputs));
    let commits = expected.chunks(100).map(|chunk| {
        let (bridge, changes) = (bench.bridge.clone(), adds(chunk.to_vec()));
        tokio::spawn(async move { bridge.commit(changes).await })
    });
    for commit in Vec::from_iter(commits) {
        commit.await.unwrap().unwrap();
    }
    assert_same(&bench.dump().await, &expected, "the dump");
    bench.clear().await;
}

#[tokio::test]
async fn a_sync_changes_only_what_differs_and_leaves_learned_flows_alone() {
    let bench = Bench::new().await;
    let scope = Scope::tables([10, 20, 21].map(TableId)).excluding(TableId(21), 7);
    let learner = "table=10 actions=learn(table=20,priority=1,eth_dst=eth_src,output:in_port)";
    let first = flows([learner, "table=20,priority=0 actions=1", "table=20,priority=2 actions=1"]);
    assert_eq!(bench.bridge.sync_flows(&scope, first.clone()).await.unwrap().added, first);

    bench.inject("resubmit(,10)").await;
    let foreign = ["table=21,priority=7 actions=drop", "table=30 actions=drop"];
    bench.ofctl_add("-O OpenFlow14", foreign);
    let learned = "table=20,priority=1,dl_dst=02:00:00:00:00:01 actions=LOCAL";
    let spared = flows(foreign.into_iter().chain([learned]));

    let (changed, added) = ("table=20,priority=0 actions=2", "table=21,priority=1 actions=1");
    let second = flows([learner, changed, added]);
    let planned = bench.bridge.diff_flows(&scope, second.clone()).await.unwrap();
    assert_same(&bench.dump().await, &[first.clone(), spared.clone()].concat(), "a dry run");
    let diff = bench.bridge.sync_flows(&scope, second.clone()).await.unwrap();
    assert_eq!(diff, planned);
    assert_eq!((diff.added, diff.changed), (flows([added]), flows([changed])));
    assert_eq!(diff.deleted, [first[2].key.clone()]);
    assert_same(&bench.dump().await, &[second.clone(), spared].concat(), "the second sync");

    // A new connection, as after a restart, sends a dump request and no bundle.
    bench.switch.appctl("vlog/set vconn:console:dbg");
    assert!(bench.connect().await.sync_flows(&scope, second).await.unwrap().is_empty());
    bench.bridge.flush_conntrack_zone(1).await.unwrap();
    bench.switch.wait_log(Switch::VSWITCHD, "NXT_CT_FLUSH_ZONE");
    let log = bench.switch.log(Switch::VSWITCHD);
    assert!(log.contains("OFPST_FLOW request") && !log.contains("OFPT_BUNDLE"), "{log}");

    let stray = bench.bridge.sync_flows(&scope, [flow(foreign[1])]).await;
    assert!(matches!(stray, Err(Error::OutOfScope(_))), "{stray:?}");
}

#[tokio::test]
async fn counters_are_dumped_and_survive_a_replacement() {
    let bench = Bench::new().await;
    bench.bridge.commit(adds([flow("udp,tp_dst=2000 actions=drop")])).await.unwrap();
    bench.inject("TABLE").await;
    bench.inject("TABLE").await;
    bench.bridge.commit(adds([flow("udp,tp_dst=2000 actions=1")])).await.unwrap();
    let stats = bench.bridge.dump_flow_stats(&FlowFilter::all()).await.unwrap();
    assert_eq!((stats[0].packets, stats[0].bytes), (2, 84));
}

#[tokio::test]
async fn meters_are_added_changed_dumped_and_deleted() {
    let Bench { switch, bridge } = Bench::new().await;
    let refusal = |outcome| match outcome {
        Err(Error::Refused { reason, .. }) => reason,
        other => panic!("{other:?}"),
    };
    let packets = Meter::new(MeterId(7), MeterUnit::Packets, 100).with_burst(20);
    let kilobits = Meter::new(MeterId(7), MeterUnit::Kilobits, 5000);
    let metered = adds([flow("actions=meter:7,NORMAL")]);
    assert_eq!(refusal(bridge.modify_meter(&packets).await), SwitchError::UNKNOWN_METER);
    assert_eq!(refusal(bridge.commit(metered.clone()).await).to_string(), "OFPMMFC_INVALID_METER");

    bridge.add_meter(&packets).await.unwrap();
    assert_eq!(refusal(bridge.add_meter(&packets).await), SwitchError::METER_EXISTS);
    assert_eq!(bridge.dump_meters().await.unwrap(), [packets]);
    bridge.commit(metered).await.unwrap();

    bridge.modify_meter(&kilobits).await.unwrap();
    assert_eq!(bridge.dump_meters().await.unwrap(), [kilobits]);
    assert_eq!(switch.flows("br0", "").len(), 1);

    bridge.delete_meter(MeterId(7)).await.unwrap();
    assert_eq!(bridge.dump_meters().await.unwrap(), []);
    assert_eq!(switch.flows("br0", "").len(), 0);
}

#[tokio::test]
async fn flushing_a_zone_forgets_its_connections_and_no_others() {
    let bench = Bench::new().await;
    let tracked = |zone| bench.switch.appctl(&format!("dpctl/dump-conntrack zone={zone}"));
    for zone in [5, 6] {
        bench.inject(&format!("ct(commit,zone={zone})")).await;
        eventually("a tracked connection", || tracked(zone).contains("dport=2000"));
    }
    bench.bridge.flush_conntrack_zone(5).await.unwrap();
    assert_eq!(tracked(5).trim(), "");
    assert!(tracked(6).contains("dport=2000"));
}
