//! Working from saved state. The fake driver fails any test that restores what is out of date.

use std::fs;
use std::time::Duration;

use neutron_types::{NetworkId, PortId};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::convergence::{Step, assert_converges, step, take};
use super::fakes::{Bench, pass};
use crate::agent::now;
use crate::neutron::Event;
use crate::state::{Phase, State};

/// A stopped agent that has served two networks, each with one guest.
async fn stopped() -> (Bench, [(NetworkId, PortId); 2]) {
    let mut bench = Bench::saving();
    let guests = [(); 2].map(|()| {
        let network = bench.world().add_network();
        let mut record = bench.world().add_port(network, 5);
        record.active = true;
        (network, bench.world().store(network, record).port.id)
    });
    bench.start();
    pass(10.0).await;
    bench.stop().await;
    (bench, guests)
}

/// Starts the agent with no broker, and returns the networks that it restores.
async fn start_offline(bench: &mut Bench) -> Vec<NetworkId> {
    bench.world().calls.clear();
    bench.start_unconnected();
    pass(100.0).await;
    let world = bench.world();
    let is_harmless = |call| ["restore", "seal", "unseal"].contains(&call);
    assert!(world.calls.iter().all(|call| is_harmless(call.0)), "{:?}", world.calls);
    world.calls.iter().filter(|call| call.0 == "restore").filter_map(|call| call.1).collect()
}

fn saved_age(state: &State) -> Option<Duration> {
    state.saved_age(now())
}

#[tokio::test(start_paused = true)]
async fn saved_networks_are_served_and_repaired_until_the_server_has_its_word() {
    let (mut bench, [(kept, guest), (moved, _)]) = stopped().await;
    bench.world().network(moved).scheduled = false;
    bench.world().network(kept).ports.remove(&guest);
    let new = bench.world().add_port(kept, 6).port.id;
    bench.world().reported.clear();

    assert_eq!(start_offline(&mut bench).await, [kept, moved]);
    assert!(bench.look(saved_age).await.is_some_and(|age| age.as_secs() >= 100));
    assert_eq!(bench.look(State::summaries).await[&kept].phase, Phase::Saved);
    assert!(bench.world().served_port(kept, new).is_none());
    let device = bench.world().served[&kept].servers[0].port;
    bench.send(Event::DevicesDisturbed([device].into()));
    pass(1.0).await;
    assert_eq!(bench.world().count("restore"), 3);

    bench.send(Event::Connected);
    bench.send(Event::Registered);
    pass(10.0).await;
    assert_eq!(bench.look(saved_age).await, None);
    let world = bench.world();
    assert_eq!(world.served.keys().collect::<Vec<_>>(), [&kept]);
    assert!(world.served_port(kept, guest).is_none() && world.reported == [new]);
}

#[tokio::test(start_paused = true)]
async fn the_first_sync_inspects_the_host_again_only_if_it_comes_late() {
    for (wait, inspections) in [(1.0, 0), (20.0, 2)] {
        let (mut bench, _) = stopped().await;
        bench.world().calls.clear();
        bench.start_unconnected();
        pass(wait).await;
        bench.send(Event::Connected);
        bench.send(Event::Registered);
        pass(5.0).await;
        let world = bench.world();
        let counts = ["restore", "enable", "reload"].map(|call| world.count(call));
        assert_eq!(counts, [2, inspections, 2 - inspections]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_deletion_that_comes_without_the_server_holds_across_restarts() {
    let (mut bench, [(network, guest), (other, _)]) = stopped().await;
    start_offline(&mut bench).await;
    bench.world().network(network).ports.remove(&guest);
    bench.send(Event::PortDeleted(network, guest));
    pass(1.0).await;
    assert!(bench.world().served_port(network, guest).is_none());
    bench.kill().await;
    assert_eq!(start_offline(&mut bench).await, [network, other]);
}

#[tokio::test(start_paused = true)]
async fn a_change_just_before_a_kill_costs_only_its_own_network() {
    let (mut bench, [(changed, _), (other, _)]) = stopped().await;
    bench.start();
    pass(10.0).await;
    let port = bench.boot(changed, 6);
    pass(0.05).await;
    assert!(bench.world().served_port(changed, port).is_some());
    bench.kill().await;
    assert_eq!(start_offline(&mut bench).await, [other]);
}

#[tokio::test(start_paused = true)]
async fn a_stream_of_changes_puts_off_no_save_and_a_stop_saves_the_last() {
    let (mut bench, [(busy, _), (other, _)]) = stopped().await;
    fs::remove_file(bench.file().path()).unwrap();
    bench.start();
    for host in 10..50 {
        bench.boot(busy, host);
        pass(0.02).await;
    }
    assert!(bench.file().path().exists());
    bench.boot(busy, 50);
    pass(0.01).await;
    bench.stop().await;
    assert_eq!(start_offline(&mut bench).await, [busy, other]);
}

#[tokio::test(start_paused = true)]
async fn nothing_newer_is_served_while_a_seal_cannot_be_withdrawn() {
    let (mut bench, [(network, _), _]) = stopped().await;
    bench.start();
    pass(10.0).await;
    bench.world().failing.insert(("unseal", None));
    let port = bench.boot(network, 6);
    pass(100.0).await;
    assert!(bench.world().served_port(network, port).is_none());
    bench.world().failing.clear();
    pass(100.0).await;
    assert!(bench.world().served_port(network, port).is_some());
}

#[tokio::test(start_paused = true)]
async fn after_a_reboot_the_file_needs_the_option_once() {
    let (mut bench, _) = stopped().await;
    bench.boot += 1;
    for (max_age, restored) in [(0, 0), (3600, 2), (0, 2)] {
        bench.offline_start_max_age = max_age;
        assert_eq!(start_offline(&mut bench).await.len(), restored);
        bench.stop().await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_files_age_counts_from_the_loss_of_the_broker() {
    let (mut bench, [(network, guest), _]) = stopped().await;
    let age =
        |bench: &Bench| fs::metadata(bench.file().path()).unwrap().modified().unwrap().elapsed();
    bench.start();
    pass(1000.0).await;
    assert!(age(&bench).unwrap().as_secs() < 60);
    bench.send(Event::Interrupted);
    pass(1000.0).await;
    // Only the agent's clock has moved, so it takes a save to show the age.
    bench.send(Event::PortDeleted(network, guest));
    pass(1.0).await;
    assert!(age(&bench).unwrap().as_secs() >= 1000);
}

#[tokio::test(start_paused = true)]
async fn a_restart_reports_only_the_active_ports_that_have_changed() {
    let (mut bench, [(network, changed), _]) = stopped().await;
    assert_eq!(bench.world().reported.len(), 2);
    let record = bench.world().network(network).ports[&changed].clone();
    bench.world().store(network, record);
    bench.world().reported.clear();
    bench.world().calls.clear();
    bench.start();
    pass(10.0).await;
    assert_eq!(bench.world().reported, [changed]);
    assert_eq!(bench.world().count("unseal"), 0);
}

/// What may follow a step.
#[derive(Debug, Clone, Copy)]
enum Mishap {
    None,
    /// A SIGKILL, and a start that has no broker for some milliseconds.
    Kill(u16),
    CopyFile,
    /// The same, with the copy put back in between.
    KillAndPutBack(u16),
    ToggleFullDisk,
}

fn mishap() -> impl Strategy<Value = Mishap> {
    prop_oneof![
        4 => Just(Mishap::None),
        3 => (0..400u16).prop_map(Mishap::Kill),
        1 => Just(Mishap::CopyFile),
        1 => (0..400u16).prop_map(Mishap::KillAndPutBack),
        1 => Just(Mishap::ToggleFullDisk),
    ]
}

async fn survives(steps: Vec<(Step, Mishap)>) {
    let mut bench = Bench::saving();
    let networks = [(); 2].map(|()| bench.world().add_network());
    let on_host = ["enable", "reload", "restore", "disable", "seal", "unseal"];
    bench.world().delays.extend(on_host.map(|call| (call, 0.04)));
    bench.world().delays.extend([("sync", 0.1), ("fetch", 0.1)]);
    let path = bench.file().path().to_owned();
    let (obstacle, mut copy) = (path.with_extension("state.new"), Vec::new());
    bench.start();
    pass(1.0).await;

    for (step, mishap) in steps {
        take(&bench, networks, step).await;
        match mishap {
            Mishap::None => {}
            Mishap::CopyFile => copy = fs::read(&path).unwrap_or_default(),
            Mishap::ToggleFullDisk => {
                fs::remove_dir(&obstacle).or_else(|_| fs::create_dir(&obstacle)).unwrap();
            }
            Mishap::Kill(offline) | Mishap::KillAndPutBack(offline) => {
                bench.kill().await;
                if let Mishap::KillAndPutBack(_) = mishap {
                    fs::write(&path, &copy).unwrap();
                }
                bench.start_unconnected();
                pass(f64::from(offline) / 1000.0).await;
                bench.send(Event::Connected);
                bench.send(Event::Registered);
            }
        }
    }

    // Once the agent is at rest, a kill costs it nothing.
    let _ = fs::remove_dir(&obstacle);
    assert_converges(&bench, networks).await;
    bench.kill().await;
    let served = Vec::from_iter(bench.world().served.keys().copied());
    assert_eq!(start_offline(&mut bench).await, served);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 150,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn however_it_is_killed_it_restores_nothing_older_than_the_host_had(
        steps in proptest::collection::vec((step(), mishap()), 0..30),
    ) {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_time().start_paused(true).build().unwrap().block_on(survives(steps));
    }
}
