//! Which networks are this host's.

use futures_util::FutureExt;

use super::fakes::{Bench, RESERVED, pass};
use crate::neutron::Event;
use crate::state::{Phase, State};

#[tokio::test(start_paused = true)]
async fn the_first_sync_is_complete_once_each_network_is_served_or_keeps_failing() {
    let mut bench = Bench::default();
    let good = bench.world().add_network();
    bench.world().delays.insert("enable", 4.0);
    bench.start();
    pass(3.0).await;
    assert!(bench.look(State::first_sync).await.unwrap_err().ends_with("served: 1"));
    pass(3.0).await;
    assert!(bench.look(State::first_sync).await.is_ok());

    bench.stop().await;
    let bad = bench.world().add_network();
    bench.world().unreadable.insert(bad);
    bench.start();
    pass(11.0).await;
    assert!(bench.look(State::first_sync).await.is_err(), "it has failed only twice");
    pass(7.0).await;
    assert!(bench.look(State::first_sync).await.is_ok());
    let networks = bench.look(State::summaries).await;
    assert_eq!([networks[&good].phase, networks[&bad].phase], [Phase::Served, Phase::Failing]);
}

#[tokio::test(start_paused = true)]
async fn nothing_is_removed_until_a_registered_agent_gets_a_list() {
    let (mut bench, network) = Bench::serving().await;
    bench.stop().await;
    bench.world().network(network).scheduled = false;
    bench.world().failing.insert(("sync", None));

    bench.start_unconnected();
    bench.send(Event::Connected);
    pass(100.0).await;
    assert_eq!(bench.world().calls.len(), 0);

    bench.send(Event::Registered);
    pass(100.0).await;
    assert_eq!(bench.world().count("sync"), 5, "at 0, 5, 15, 35 and 75 s");
    assert!(bench.world().served.contains_key(&network));

    bench.world().failing.clear();
    pass(60.0).await;
    assert!(bench.world().served.is_empty());
    assert!(bench.world().dhcp_ports(network).is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_gap_in_events_is_made_up_for() {
    for event in [Event::Connected, Event::Resync] {
        let (bench, old) = Bench::serving().await;
        let new = bench.world().add_network();
        bench.world().networks.remove(&old);
        bench.send(event);
        pass(1.0).await;
        assert_eq!(bench.world().served.keys().collect::<Vec<_>>(), [&new]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_network_that_cannot_be_read_is_kept_and_retried_alone() {
    let (bench, network) = Bench::serving().await;
    let other = bench.world().add_network();
    bench.world().unreadable.insert(network);
    bench.send(Event::Resync);
    pass(20.0).await;
    let world = bench.world();
    assert_eq!(world.served.keys().collect::<Vec<_>>(), [&network, &other]);
    assert_eq!([world.count("sync"), world.count("fetch")], [1, 3]);
}

#[tokio::test(start_paused = true)]
async fn replayed_events_neither_tear_down_nor_take_up_a_network() {
    let (mut bench, kept) = Bench::serving().await;
    bench.stop().await;
    let moved = bench.world().add_network();
    bench.world().network(moved).scheduled = false;
    bench.world().delays.insert("sync", 3.0);

    bench.start();
    pass(0.5).await;
    bench.send(Event::NetworkRemoved(kept));
    bench.send(Event::NetworkChanged(moved));
    pass(30.0).await;
    let world = bench.world();
    assert_eq!(world.served.keys().collect::<Vec<_>>(), [&kept]);
    assert_eq!([world.count("disable"), world.count("write"), world.count("sync")], [0, 0, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_list_that_is_older_than_an_event_does_not_overrule_it() {
    for resync in [Event::Resync, Event::Connected] {
        let (bench, removed) = Bench::serving().await;
        bench.world().delays.insert("sync", 3.0);
        bench.send(resync);
        pass(1.0).await;
        bench.world().network(removed).scheduled = false;
        bench.send(Event::NetworkRemoved(removed));
        let added = bench.world().add_network();
        bench.send(Event::NetworkChanged(added));
        pass(30.0).await;
        assert_eq!(bench.world().served.keys().collect::<Vec<_>>(), [&added]);
        assert_eq!(bench.world().count("disable"), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_network_that_was_moved_without_notice_gets_no_second_port() {
    for new_owner in [RESERVED, "dhcp-of-another-host"] {
        let (bench, network) = Bench::serving().await;
        {
            let mut world = bench.world();
            let mut port = world.network(network).ports.values().next().unwrap().clone();
            port.port.device_id = new_owner.into();
            world.store(network, port);
            world.network(network).scheduled = false;
        }
        bench.send(Event::NetworkChanged(network));
        pass(30.0).await;
        let mut world = bench.world();
        assert!(world.served.is_empty());
        let owners: Vec<_> = world.dhcp_ports(network).into_iter().map(|p| p.device_id).collect();
        assert_eq!(owners, [new_owner]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_port_event_for_an_unknown_network_is_checked_against_the_list() {
    for scheduled in [true, false] {
        let (bench, _) = Bench::serving().await;
        let network = bench.world().add_network();
        bench.world().network(network).scheduled = scheduled;
        bench.boot(network, 5);
        pass(30.0).await;
        assert_eq!(bench.world().served.contains_key(&network), scheduled);
        assert_eq!(bench.world().count("write"), usize::from(scheduled));
    }
}

#[tokio::test(start_paused = true)]
async fn networks_on_the_host_are_served_without_waiting_for_a_slow_list() {
    for (rebooted, sync_takes, all_by, fetches) in [
        (true, 1.0, 6.0, 0),
        (true, 300.0, 6.0, 500),
        (false, 15.0, 16.0, 0),
        (false, 300.0, 24.0, 500),
    ] {
        let mut bench = Bench::default();
        for _ in 0..500 {
            bench.world().add_network();
        }
        bench.start();
        pass(10.0).await;
        bench.stop().await;
        bench.world().calls.clear();
        bench.world().rebooted = rebooted;
        bench.world().delays.extend([("sync", sync_takes), ("fetch", 0.02)]);
        bench.start();
        pass(all_by).await;
        let world = bench.world();
        assert_eq!([world.count("enable"), world.count("fetch")], [500, fetches]);
    }
}

#[tokio::test(start_paused = true)]
async fn lost_events_are_made_up_for_within_the_interval_and_an_idle_host_is_left_alone() {
    let mut bench = Bench::default();
    bench.comparison_interval = Some(std::time::Duration::from_secs(540));
    let [kept, removed] = [(); 2].map(|()| bench.world().add_network());
    bench.start();
    pass(10.0).await;
    bench.world().calls.clear();
    pass(1100.0).await;
    let counts = ["sync", "enable", "fetch", "write"].map(|call| bench.world().count(call));
    assert!(matches!(counts, [2..=3, 0, 0, 0]), "{counts:?}");

    let port = bench.world().add_port(kept, 9).port.id;
    let added = bench.world().add_network();
    bench.world().network(removed).scheduled = false;
    pass(545.0).await;
    assert_eq!(bench.world().served.keys().collect::<Vec<_>>(), [&kept, &added]);
    assert_eq!(bench.world().reported, [port]);
    let (age, interval) = bench.look(|state| state.freshness(crate::agent::now())).await;
    assert!(age.is_some_and(|age| age <= interval));
}

#[tokio::test(start_paused = true)]
async fn an_event_that_a_comparison_has_overtaken_is_not_missed_unless_it_never_comes() {
    for is_lost in [false, true] {
        let mut bench = Bench::default();
        bench.comparison_interval = Some(std::time::Duration::from_secs(60));
        let network = bench.world().add_network();
        bench.start();
        pass(10.0).await;
        let record = bench.world().add_port(network, 9);
        for _ in 0..60 {
            if bench.world().served_port(network, record.port.id).is_none() {
                pass(1.0).await;
            }
        }
        assert!(bench.world().served_port(network, record.port.id).is_some());
        if !is_lost {
            bench.announce(network, &record);
        }
        pass(10.0).await;
        assert_eq!(bench.missed.notified().now_or_never().is_some(), is_lost);
    }
}
