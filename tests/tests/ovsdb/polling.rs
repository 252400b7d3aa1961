//! The monitor-driven polling manager, and diffs of real ports.

use std::time::Duration;

use neutron_lab::{PATIENCE, Signal, Switch};
use ovs_lib::ovsdb::Client;
use ovs_polling::{MonitorPolling, PollingManager, PortTracker, Reason, Scan};
use tokio::time::{sleep, timeout};

use crate::{connect, patient, unix, with_switch};

const BRIEF: Duration = Duration::from_millis(100);
const NEVER: Duration = Duration::from_secs(86_400);

async fn next(polling: &mut MonitorPolling) -> Reason {
    timeout(PATIENCE, polling.wait()).await.expect("a pass")
}

/// Completes passes until the manager has taken in all that has happened.
async fn settle(client: &Client, polling: &mut MonitorPolling) {
    client.refresh().await.unwrap();
    polling.polling_completed();
    if polling.is_polling_required() {
        next(polling).await;
        polling.polling_completed();
    }
    assert!(!polling.is_polling_required());
}

#[test]
fn any_change_wakes_the_monitor_without_a_timer() {
    with_switch(async |switch, client| {
        switch.stop(Switch::VSWITCHD, Signal::SIGTERM);
        let mut polling = MonitorPolling::new(client.clone(), NEVER, NEVER);
        for change in [
            "add-br br0",
            "add-port br0 patch -- set Interface patch type=patch options:peer=a",
            "set Interface patch options:peer=b",
            "set Port patch tag=3",
            "set-fail-mode br0 secure",
            "del-br br0",
        ] {
            settle(&client, &mut polling).await;
            assert!(timeout(BRIEF, polling.wait()).await.is_err());
            switch.vsctl(&format!("--no-wait {change}"));
            assert_eq!(next(&mut polling).await, Reason::Changed, "{change}");
        }

        // A change during a pass is not covered by that pass's completion.
        switch.vsctl("--no-wait add-br br1");
        client.refresh().await.unwrap();
        polling.polling_completed();
        assert!(polling.is_polling_required());
        assert_eq!(next(&mut polling).await, Reason::Changed);
    });
}

#[test]
fn a_pass_is_repeated_until_it_is_completed() {
    with_switch(async |_, client| {
        let mut polling = MonitorPolling::new(client.clone(), BRIEF, NEVER);
        settle(&client, &mut polling).await;
        polling.force_polling();
        assert!(polling.is_polling_required());
        for reason in [Reason::Forced, Reason::Unfinished, Reason::Unfinished] {
            assert_eq!(next(&mut polling).await, reason);
        }
        polling.polling_completed();
        assert!(timeout(5 * BRIEF, polling.wait()).await.is_err());
    });
}

#[test]
fn it_polls_while_the_monitor_is_down_and_stops_when_it_is_back() {
    with_switch(async |switch, client| {
        let mut polling = MonitorPolling::new(client.clone(), BRIEF, NEVER);
        settle(&client, &mut polling).await;
        switch.stop(Switch::OVSDB, Signal::SIGKILL);
        for reason in [Reason::Changed, Reason::MonitorDown, Reason::MonitorDown] {
            assert_eq!(next(&mut polling).await, reason);
            polling.polling_completed();
        }
        switch.start_again(Switch::OVSDB);
        client.connected().await.unwrap();
        assert_eq!(next(&mut polling).await, Reason::Changed);
        polling.polling_completed();
        assert!(timeout(5 * BRIEF, polling.wait()).await.is_err());
    });
}

#[test]
fn the_respawn_interval_bounds_the_clients_back_off() {
    with_switch(async |switch, by_default| {
        let respawned = connect(unix(switch), patient().max_backoff(NEVER)).await;
        let left_alone = connect(unix(switch), patient().max_backoff(NEVER)).await;
        let mut polling = MonitorPolling::new(respawned.clone(), NEVER, BRIEF);
        settle(&respawned, &mut polling).await;
        switch.stop(Switch::OVSDB, Signal::SIGKILL);
        assert_eq!(next(&mut polling).await, Reason::Changed);

        // Each failed attempt doubles the pause, until the next is hours away.
        for _ in 0..20 {
            respawned.retry_now();
            left_alone.retry_now();
            sleep(BRIEF / 10).await;
        }
        switch.start_again(Switch::OVSDB);
        assert_eq!(next(&mut polling).await, Reason::Changed);
        assert!(respawned.replica().is_connected());
        by_default.connected().await.unwrap();
        assert!(!left_alone.replica().is_connected());
    });
}

#[test]
fn diffs_follow_a_real_port_through_its_life() {
    with_switch(async |switch, client| {
        switch.add_bridge("br0");
        let mut tracker = PortTracker::new();
        let mut after = async |command: &str| {
            switch.vsctl(command);
            client.refresh().await.unwrap();
            let diff = tracker.begin(Scan::of(&client.replica(), ["br0"]));
            tracker.complete();
            diff
        };
        let ids = "external_ids:iface-id=vif external_ids:attached-mac=fa163e000001";
        let plug = format!("add-port br0 tap tag=7 -- set Interface tap {ids}");

        let diff =
            after("add-port br0 no-mac -- set Interface no-mac external_ids:iface-id=x").await;
        assert_eq!(diff, Default::default());
        assert!(after(&plug).await.not_ready.contains("vif"));
        let added = after("set Interface tap type=internal").await.added.remove("vif").unwrap();
        assert_eq!((added.name.as_str(), added.mac), ("tap", "fa:16:3e:00:00:01".parse().ok()));
        let change = &after("clear Port tap tag").await.updated["vif"];
        assert!(change.old.vlan.tag.is_some() && change.new.vlan.tag.is_none());
        let change = &after("set Interface tap ofport_request=99").await.updated["vif"];
        assert_ne!(change.old.ofport, change.new.ofport);

        switch.vsctl("del-port tap");
        let diff = after(&format!("{plug} type=internal ofport_request=99")).await;
        assert_eq!(diff.re_added["vif"].old.ofport, diff.re_added["vif"].new.ofport);
        let diff = after(&format!("add-port br0 twin -- set Interface twin {ids}")).await;
        assert!(!diff.has_changes() && diff.duplicates[0].name == "twin");
        assert!(after("del-br br0").await.removed.contains_key("vif"));
    });
}
