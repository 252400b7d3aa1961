//! Ready reports.

use std::collections::BTreeSet;

use neutron_types::{NetworkId, PortId};

use super::fakes::{Bench, address, pass};
use crate::neutron::{Event, PortRecord};

/// Adds ports to the server, with no event.
fn populate(
    bench: &Bench,
    id: NetworkId,
    count: u16,
    edit: fn(&mut PortRecord),
) -> BTreeSet<PortId> {
    let mut world = bench.world();
    let first = world.network(id).ports.len() as u16 + 100;
    let add = |host| {
        let mut record = world.add_port(id, host);
        edit(&mut record);
        world.store(id, record).port.id
    };
    (first..first + count).map(add).collect()
}

fn reported(bench: &Bench) -> BTreeSet<PortId> {
    bench.world().reported.iter().copied().collect()
}

#[tokio::test(start_paused = true)]
async fn ten_thousand_ports_reach_a_slow_server_and_hold_up_no_new_one() {
    let (mut bench, network) = Bench::serving().await;
    bench.stop().await;
    let mut all = populate(&bench, network, 10_000, |_| {});
    bench.world().delays.extend([("sync", 30.0), ("ready", 0.1)]);
    bench.start();

    // Once while the list is on its way, and once amid the backlog of reports.
    for (host, wait) in [(5, 1.0), (6, 60.0)] {
        pass(wait).await;
        let new = bench.boot(network, host);
        pass(1.0).await;
        assert!(reported(&bench).contains(&new) && reported(&bench).len() < 5_000);
        all.insert(new);
    }
    pass(600.0).await;
    assert_eq!(reported(&bench), all);
    assert_eq!(bench.world().reported.len(), all.len(), "each is reported once");
    assert_eq!(bench.world().largest_batch, 64);
}

#[tokio::test(start_paused = true)]
async fn batches_shrink_until_they_fit_the_servers_deadline() {
    let (bench, network) = Bench::serving().await;
    let all = populate(&bench, network, 200, |_| {});
    bench.world().delays.insert("ready", 4.0);
    bench.send(Event::Resync);
    pass(3600.0).await;
    assert_eq!(reported(&bench), all);
}

#[tokio::test(start_paused = true)]
async fn active_ports_trickle_behind_waiting_ones_and_are_not_reported_twice() {
    let (bench, network) = Bench::serving().await;
    let active = populate(&bench, network, 200, |record| record.active = true);
    let waiting = populate(&bench, network, 200, |_| {});
    bench.send(Event::Resync);
    pass(1.0).await;
    assert_eq!(reported(&bench), waiting);
    pass(2.0).await;
    assert_eq!(reported(&bench).len(), 232);

    pass(60.0).await;
    bench.send(Event::Resync);
    pass(60.0).await;
    assert!(reported(&bench).is_superset(&active));
    assert_eq!(bench.world().reported.len(), 400);
}

#[tokio::test(start_paused = true)]
async fn ports_that_make_the_server_sleep_go_in_small_batches_behind_a_new_one() {
    let (bench, network) = Bench::serving().await;
    let unbound = populate(&bench, network, 100, |record| record.port.host.clear());
    bench.world().delays.insert("ready", 4.5);
    bench.send(Event::Resync);
    pass(1.0).await;
    let mut new = bench.world().add_port(network, 5);
    new.port.host.clear();
    let new = bench.announce(network, &new);
    pass(5.0).await;
    assert_eq!(bench.world().reported, [new]);
    pass(200.0).await;
    assert!(reported(&bench).is_superset(&unbound));
    assert_eq!(bench.world().largest_batch, 8);
}

#[tokio::test(start_paused = true)]
async fn a_report_waits_for_the_version_that_the_port_has_now() {
    // The old version's report is held up by the driver, or by the server.
    for server_fails in [false, true] {
        let (bench, network) = Bench::serving().await;
        let mut record = bench.world().add_port(network, 5);
        if server_fails {
            bench.world().failing.insert(("ready", None));
        } else {
            bench.world().delays.insert("reload", 1.0);
        }
        let port = bench.announce(network, &record);
        pass(0.5).await;

        bench.world().failing.clear();
        bench.world().delays.insert("reload", 10.0);
        record.port.fixed_ips = vec![address(record.port.fixed_ips[0].subnet_id, 6)];
        let record = bench.world().store(network, record);
        bench.announce(network, &record);
        pass(9.0).await;
        assert_eq!(bench.world().reported, []);
        pass(3.0).await;
        assert_eq!(bench.world().reported, [port]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_failing_metadata_proxy_is_retried_and_holds_back_no_port() {
    let (bench, network) = Bench::serving().await;
    bench.world().failing.insert(("proxy", Some(network)));
    let port = bench.boot(network, 5);
    pass(1.0).await;
    assert!(reported(&bench).contains(&port));

    let tries = bench.world().count("enable");
    pass(60.0).await;
    assert!(bench.world().count("enable") > tries);
}
