//! Parallel work, merging, retries and stopping.

use std::num::NonZeroUsize;
use std::time::Duration;

use tokio::time::Instant;

use super::fakes::{Bench, device_id, pass};
use crate::neutron::Event;
use crate::state::BACKLOG_WINDOW;

#[tokio::test(start_paused = true)]
async fn networks_run_in_parallel_up_to_the_operators_limit() {
    for (limit, expected) in [(None, 50), (NonZeroUsize::new(3), 3)] {
        let mut bench = Bench::default();
        bench.parallel = limit;
        bench.world().delays.insert("enable", 1.0);
        bench.start();
        pass(1.0).await;
        for _ in 0..50 {
            let network = bench.world().add_network();
            bench.send(Event::NetworkChanged(network));
        }
        pass(30.0).await;
        assert_eq!(bench.world().served.len(), 50);
        assert_eq!(bench.world().most_at_once, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_port_goes_ahead_of_a_syncs_backlog() {
    for (limit, at_once) in [(None, BACKLOG_WINDOW + 1), (NonZeroUsize::new(2), 2)] {
        let mut bench = Bench::default();
        bench.parallel = limit;
        let networks: Vec<_> = (0..500).map(|_| bench.world().add_network()).collect();
        for &network in &networks {
            bench.world().add_dhcp_port(network, 2, &device_id(network, None));
        }
        bench.world().delays.insert("enable", 0.2);
        bench.start();
        pass(1.1).await;
        let begun: Vec<_> = bench.world().calls.iter().filter_map(|call| call.1).collect();
        let waiting = *networks.iter().find(|id| !begun.contains(id)).unwrap();
        let port = bench.boot(waiting, 5);
        pass(0.5).await;
        assert_eq!(bench.world().reported, [port]);
        assert!(bench.world().served.len() < 250);
        assert_eq!(bench.world().most_at_once, at_once);
    }
}

#[tokio::test(start_paused = true)]
async fn events_that_wait_for_a_network_merge_into_one_reload() {
    let (bench, network) = Bench::serving().await;
    bench.world().delays.insert("reload", 1.0);
    for host in 1..=200 {
        bench.boot(network, host);
        pass(0.002).await;
    }
    pass(5.0).await;
    assert_eq!(bench.world().count("reload"), 2);
    assert_eq!(bench.world().reported.len(), 200);
}

#[tokio::test(start_paused = true)]
async fn a_failed_network_is_retried_alone_with_back_off() {
    let mut bench = Bench::default();
    let [bad, good] = [(); 2].map(|()| bench.world().add_network());
    let port = bench.world().add_port(bad, 5).port.id;
    bench.world().failing.insert(("enable", Some(bad)));
    let start = Instant::now();
    bench.start();
    pass(200.0).await;
    {
        let world = bench.world();
        let attempts = |id| {
            let calls = world.calls.iter().filter(|call| (call.0, call.1) == ("enable", Some(id)));
            calls.map(|(.., time)| (*time - start).as_secs_f64()).collect::<Vec<_>>()
        };
        let waits = Vec::from_iter(attempts(bad).windows(2).map(|pair| pair[1] - pair[0]));
        for (wait, full) in waits[..6].iter().zip([5.0, 10.0, 20.0, 40.0, 60.0, 60.0]) {
            assert!((0.75 * full..full + 0.01).contains(wait), "{waits:?}");
        }
        assert_eq!(attempts(good).len(), 1);
        assert_eq!((world.count("sync"), world.reported.len()), (1, 0));
    }

    // A port that is waiting cuts a long back-off short.
    bench.world().failing.clear();
    let new = bench.boot(bad, 6);
    pass(5.0).await;
    assert!([port, new].iter().all(|port| bench.world().reported.contains(port)));
}

#[tokio::test(start_paused = true)]
async fn a_stream_of_subnet_events_does_not_starve_the_driver() {
    let (bench, network) = Bench::serving().await;
    bench.world().delays.insert("fetch", 1.0);
    bench.send(Event::NetworkChanged(network));
    let port = bench.boot(network, 5);
    for _ in 0..20 {
        pass(0.1).await;
        bench.send(Event::NetworkChanged(network));
    }
    assert_eq!(bench.world().reported, [port]);
}

#[tokio::test(start_paused = true)]
async fn stopping_waits_for_no_server_and_removes_nothing() {
    let (mut bench, network) = Bench::serving().await;
    bench.world().delays.extend([("sync", 600.0), ("reload", 0.5)]);
    bench.send(Event::Resync);
    let port = bench.boot(network, 5);
    pass(0.1).await;
    let start = Instant::now();
    bench.stop().await;
    assert!(start.elapsed() < Duration::from_secs(1));
    assert!(bench.world().served_port(network, port).is_some());
    let world = bench.world();
    assert_eq!([world.count("disable"), world.count("release")], [0, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_disturbed_device_is_inspected_but_cuts_no_back_off_short() {
    let (bench, network) = Bench::serving().await;
    let port = bench.world().served[&network].servers[0].port;
    bench.world().failing.insert(("enable", None));
    for _ in 0..100 {
        bench.send(Event::DevicesDisturbed([port].into()));
        pass(1.0).await;
    }
    assert_eq!(bench.world().count("enable"), 5, "by 0, 5, 15, 35 and 75 s");
}
