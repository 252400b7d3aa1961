//! Groups: their text, their bundles and their upkeep.

use ovs_lib::Culprit;
use ovs_lib::flow::{FlowMod, Group, GroupId, Ledger};
use ovs_lib::openflow::{Error, Scope};

use crate::bench::{Bench, flow};
use crate::reconciler::{changed, settle};

const GROUPS: [&str; 5] = [
    "group_id=1,type=all,bucket=output:1,bucket=mod_dl_dst:02:00:00:00:00:01,output:2,bucket=drop",
    "group_id=2,type=select,bucket=weight:0,output:1,bucket=weight=7,watch_port=2,actions=output:2",
    "group_id=3,type=indirect,bucket=actions=load:1->reg0[3],resubmit(,4)",
    "group_id=4,type=fast_failover,bucket=watch_port:1,output:1,bucket=watch_group:2,group:2",
    "group_id=4294967040,type=all",
];

fn group(text: &str) -> Group {
    text.parse().unwrap_or_else(|error| panic!("{text}: {error}"))
}

async fn dump(bench: &Bench) -> Vec<Group> {
    let mut groups = bench.bridge.dump_groups().await.unwrap();
    groups.sort_by_key(|group| group.id);
    groups
}

/// The lines of `ovs-ofctl dump-groups`, in order.
fn told(bench: &Bench, version: &str) -> Vec<String> {
    let text = bench.switch.sh(&format!("ovs-ofctl -O {version} dump-groups br0"));
    let mut lines = Vec::from_iter(text.lines().skip(1).map(String::from));
    lines.sort();
    lines
}

fn ofctl_replace(bench: &Bench, groups: impl IntoIterator<Item: ToString>) {
    let text = Vec::from_iter(groups.into_iter().map(|group| group.to_string())).join("\n");
    let file = bench.switch.write("groups.txt", text);
    bench.switch.ofctl("del-groups br0");
    bench.switch.sh(&format!("ovs-ofctl -O OpenFlow15 add-groups br0 {}", file.display()));
}

#[tokio::test]
async fn groups_are_the_same_as_text_and_on_the_wire() {
    let (bench, groups) = (Bench::new().await, GROUPS.map(group));
    ofctl_replace(&bench, GROUPS);
    let theirs = told(&bench, "OpenFlow15");
    assert_eq!(dump(&bench).await, groups);
    for version in ["OpenFlow13", "OpenFlow15"] {
        assert_eq!(Vec::from_iter(told(&bench, version).iter().map(|line| group(line))), groups);
    }
    ofctl_replace(&bench, &groups);
    assert_eq!(told(&bench, "OpenFlow15"), theirs);

    bench.bridge.commit(groups.iter().map(|group| FlowMod::DeleteGroup(group.id))).await.unwrap();
    assert_eq!(dump(&bench).await, []);
    bench.bridge.commit(groups.clone().map(FlowMod::SetGroup)).await.unwrap();
    assert_eq!((told(&bench, "OpenFlow15"), dump(&bench).await), (theirs, groups.into()));
}

#[tokio::test]
async fn a_selection_method_prints_back_but_is_not_sent() {
    let bench = Bench::new().await;
    let methods = [
        "dp_hash,selection_method_param=7",
        "hash,fields=ip_src",
        "hash,fields(eth_src,ip_dst=255.0.0.0)",
    ];
    let line =
        |(id, method)| format!("group_id={id},type=select,selection_method={method},bucket=1");
    ofctl_replace(&bench, (1..).zip(methods).map(line));
    let theirs = told(&bench, "OpenFlow15");
    let groups = Vec::from_iter(theirs.iter().map(|line| group(line)));
    ofctl_replace(&bench, &groups);
    assert_eq!((told(&bench, "OpenFlow15"), groups.len()), (theirs, 3));
    let sent = bench.bridge.commit([FlowMod::SetGroup(groups[0].clone())]).await;
    assert!(matches!(sent, Err(Error::Invalid { index: Some(0), .. })), "{sent:?}");
}

#[tokio::test]
async fn a_reconciler_changes_groups_and_flows_as_one() {
    let bench = Bench::new().await;
    let [all, select, .., foreign] = GROUPS.map(group);
    bench.bridge.commit([FlowMod::SetGroup(foreign.clone())]).await.unwrap();
    let (mut reconciler, mut ledger) = (bench.reconciler(Scope::all()), Ledger::default());
    for wanted in [all, select, group("group_id=2,type=all,bucket=output:5")] {
        ledger.set(0, [flow(&format!("actions=group:{}", wanted.id))]);
        ledger.set_groups(0, [wanted.clone()]);
        settle(&mut reconciler, &mut ledger).await;
        assert_eq!(
            (dump(&bench).await, bench.dump().await),
            (vec![wanted, foreign.clone()], ledger.flows())
        );
        assert_eq!(settle(&mut reconciler, &mut ledger).await.changes, 0);
    }
    let (groups, flows) = (dump(&bench).await, bench.dump().await);

    // The flow goes with the group, and that is the drift.
    bench.switch.ofctl("del-groups br0 group_id=2");
    changed(&mut reconciler).await;
    assert!(settle(&mut reconciler, &mut ledger).await.is_repair);

    let bad = group("group_id=7,type=indirect");
    for (wanted, culprit) in [
        (vec![], Culprit::Flow(flows[0].clone())),
        (vec![groups[0].clone(), bad], Culprit::Group(GroupId(7))),
    ] {
        ledger.set_groups(0, wanted);
        assert_eq!(reconciler.write(&mut ledger).await.unwrap_err().culprit, Some(culprit));
        assert_eq!((&dump(&bench).await, &bench.dump().await), (&groups, &flows));
    }

    // The switch undoes a changed group, a new one and their flows.
    ledger.set_groups(0, [group("group_id=2,type=select,bucket=9"), group("group_id=3,type=all")]);
    ledger.set(0, [flow("ip actions=group:2,group:3"), flow("table=9 actions=group:99")]);
    assert!(reconciler.write(&mut ledger).await.unwrap_err().culprit.is_some());
    let late =
        bench.bridge.commit([FlowMod::DeleteGroup(GroupId(2)), flows[0].clone().into()]).await;
    assert!(matches!(late, Err(Error::Invalid { index: Some(1), .. })), "{late:?}");
    assert_eq!((&dump(&bench).await, &bench.dump().await), (&groups, &flows));

    ledger.set(0, flows);
    ledger.set_groups(0, [groups[0].clone()]);
    settle(&mut bench.reconciler(Scope::all().with_groups()), &mut ledger).await;
    assert_eq!(dump(&bench).await, groups[..1]);
}
