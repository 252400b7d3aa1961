//! An agent that is killed at any point, and starts again while the server is away, never wires a
//! state older than the switch had.

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use agent_rpc::plugin::Filter;
use agent_rpc::resources::PortStatus;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::cloud::{PARENT, SUBPORTS, group_id, port_id};
use super::convergence::{
    MODES, Step, apply, assert_equal_to_a_fresh_start, busy_host, end_faults, live_through, step,
};
use super::switch::Tables;
use super::{A_WHILE, SABOTAGED, Simulation};
use crate::host::PortState;

/// What the next agent finds, besides the switch.
#[derive(Debug, Clone, Copy)]
enum Death {
    /// What a SIGKILL leaves.
    Killed,
    /// The seal that the switch had during the agent's last write, with its file.
    KilledWhileWriting,
    /// The agent has saved as it stopped.
    Stopped,
    /// The disk is full from now on.
    KilledOnAFullDisk,
    /// Someone has put an earlier file back.
    OldFile(usize),
}

fn death() -> impl Strategy<Value = Death> {
    use Death::*;
    let plain = proptest::sample::select(&[Killed, KilledWhileWriting, Stopped, KilledOnAFullDisk]);
    prop_oneof![4 => plain, 1 => any::<usize>().prop_map(OldFile)]
}

impl Simulation {
    /// Kills the agent, and starts one that hears nothing of the server.
    fn restart_offline(&mut self) {
        self.cloud().is_away = true;
        self.kill();
        self.run(Duration::from_secs(1));
    }

    fn reconnect(&mut self) {
        self.cloud().come_back();
    }

    fn is_working_from_file(&mut self) -> bool {
        self.host().is_provisional() && self.host().is_synced()
    }

    /// Lets the server answer once a second. Pulls that always fail would not let a prompt one rest.
    fn settle_slowly(&mut self) {
        for _ in 0..A_WHILE.as_secs() {
            self.cloud().set_prompt(true);
            self.cloud().set_prompt(false);
            self.run(Duration::from_secs(1));
        }
    }

    fn flows(&self) -> Tables {
        self.switch().flows.clone()
    }

    fn wipe_flows(&self) {
        self.settings.layout.bridges.ids().for_each(|bridge| self.switch().lose_flows(bridge));
    }

    fn set_disk_full(&self, is_full: bool) {
        let obstacle = self.settings.state_file.path().with_extension("state.new");
        let _ = if is_full { fs::create_dir(obstacle) } else { fs::remove_dir(obstacle) };
    }
}

/// Ends an agent's life, and judges its successor by what the switch had. Returns whether that
/// worked from the file.
fn die(sim: &mut Simulation, death: Death) -> bool {
    // The agent wires what it has heard, which is too quick for it to save.
    end_faults(sim);
    sim.switch().wake("the test");
    sim.step();
    let is_at_rest = sim.host().can_save() && sim.host().tags_due().is_none();
    let (flows, rows) = (sim.flows(), sim.switch().contents());

    let stuck = sim.switch().stuck_seals.clone();
    sim.files.retain(|seal, _| !stuck.contains(seal));
    let path = sim.settings.state_file.path().to_owned();
    match death {
        Death::Killed => {}
        Death::Stopped => sim.runtime.block_on(sim.agent.stop()),
        Death::KilledOnAFullDisk => sim.set_disk_full(true),
        Death::KilledWhileWriting => {
            let seal = sim.switch().seal_at_last_write.clone();
            if let Some(file) = seal.as_ref().and_then(|seal| sim.files.get(seal)) {
                fs::write(path, file).unwrap();
            }
            sim.switch().seal = seal;
        }
        Death::OldFile(index) => {
            if let Some(file) = sim.files.values().nth(index % sim.files.len().max(1)) {
                fs::write(path, file).unwrap();
            }
        }
    }
    sim.restart_offline();
    let is_used = sim.is_working_from_file();
    if is_at_rest {
        assert!(sim.flows() == flows && sim.switch().contents() == rows, "it undid something");
        sim.wipe_flows();
        sim.step();
        assert!(!is_used || sim.flows() == flows, "it gave an empty switch other flows");
    }
    assert!(sim.cloud().transit.requests.is_empty());
    sim.reconnect();
    is_used
}

fn lives() -> impl Strategy<Value = (usize, Vec<(Vec<Step>, Death)>)> {
    let life = (proptest::collection::vec(step(), 0..20), death());
    (0..MODES.len(), proptest::collection::vec(life, 1..4))
}

proptest! {
    #![proptest_config(Config { cases: 30, rng_seed: RngSeed::Fixed(19), failure_persistence: None, ..Config::default() })]

    #[test]
    fn no_death_brings_an_older_state_back((mode, lives) in lives()) {
        let mut sim = live_through((mode, busy_host()));
        for (steps, death) in lives {
            steps.into_iter().for_each(|step| apply(&mut sim, step));
            die(&mut sim, death);
        }
        sim.set_disk_full(false);
        assert_equal_to_a_fresh_start(sim);
    }
}

#[test]
fn each_kind_of_news_unseals_the_file_and_is_then_saved() {
    use Step::*;
    let news = [
        (1, DeleteRule(0)),
        (0, SetAdminState(2, false)),
        (1, SetGroups(7, 1)),
        (1, SetQosRules(2)),
        (1, Renumber(102)),
        (1, ToggleSubport(0)),
        (1, AddHost(3)),
        (2, AddHost(3)),
        (4, Bind(5, Some(2))),
    ];
    for (mode, step) in news {
        let outcome = |sabotage, wait, death| {
            let mut sim = live_through((mode, [busy_host(), vec![Boot(1)]].concat()));
            SABOTAGED.set(sabotage);
            apply(&mut sim, step.clone());
            sim.settle_for(Duration::from_millis(wait));
            let outcome = catch_unwind(AssertUnwindSafe(|| die(&mut sim, death)));
            SABOTAGED.set(None);
            outcome.ok()
        };
        assert_eq!(outcome(None, 1, Death::KilledWhileWriting), Some(false), "{step:?}");
        assert_eq!(outcome(None, 1000, Death::Killed), Some(true), "{step:?}");
        assert_eq!(outcome(Some("unsealing"), 1, Death::Killed), None, "{step:?}");
    }
}

#[test]
fn a_file_whose_seal_cannot_be_withdrawn_is_deleted() {
    let mut sim = live_through((1, busy_host()));
    sim.set_disk_full(true);
    sim.switch().fails_after = Some(0);
    sim.cloud().delete_oldest_rule(0);
    assert_ne!(sim.settle_for(A_WHILE), 0);
    assert!(sim.switch().seal.is_some() && !die(&mut sim, Death::Killed));
}

#[test]
fn every_known_guest_comes_back_and_no_other() {
    for mode in 0..MODES.len() {
        let mut sim = live_through((mode, busy_host()));
        let (guests, count) = ([0, 2, 4, PARENT], |flows: Tables| flows.map(|it| it.len()));
        let flows = count(sim.flows());
        sim.restart_offline();
        guests.iter().for_each(|&n| apply(&mut sim, Step::Unplug(n)));
        sim.run(A_WHILE);
        assert!(!sim.forwards(SUBPORTS[0]));

        sim.restart_offline();
        guests.iter().for_each(|&n| sim.switch().plug(n));
        sim.run(A_WHILE);
        assert!(guests.into_iter().chain([SUBPORTS[0]]).all(|n| sim.forwards(n)));
        assert_eq!(count(sim.flows()), flows, "mode {mode}");

        apply(&mut sim, Step::Boot(1));
        sim.run(A_WHILE);
        assert_eq!((sim.forwards(1), sim.state(1)), (false, Some(PortState::Waiting)));
        sim.reconnect();
        assert_equal_to_a_fresh_start(sim);
    }
}

#[test]
fn the_servers_word_comes_as_one_change_and_nothing_is_reported_before() {
    let mut sim = live_through((1, busy_host()));
    sim.restart_offline();
    sim.switch().plug(2);
    sim.step();
    // Port 0 moves to a group with the rule that its old group loses.
    sim.cloud().add_rule(1, 1, Some(0));
    sim.cloud().change_port(0, |port| port.security_groups = vec![group_id(1)]);
    sim.cloud().delete_oldest_rule(0);
    sim.reconnect();

    let flows = sim.flows();
    sim.step();
    let mut answers = 0;
    while sim.host().is_provisional() {
        assert!(sim.flows() == flows && sim.cloud().reports.is_empty());
        [Step::Serve(0, false), Step::Answer(0), Step::Run(300)]
            .into_iter()
            .for_each(|step| apply(&mut sim, step));
        answers += 1;
    }
    assert!(answers > 5 && sim.flows() != flows && sim.forwards(0));
    assert_equal_to_a_fresh_start(sim);
}

#[test]
fn a_running_hosts_resync_comes_as_one_change_unless_the_server_falls_silent() {
    for is_answered in [true, false] {
        let mut sim = live_through((1, busy_host()));
        sim.cloud().add_rule(1, 1, Some(0));
        sim.cloud().change_port(0, |port| port.security_groups = vec![group_id(1)]);
        sim.cloud().delete_oldest_rule(0);
        sim.cloud().lose_notifications();
        let flows = sim.flows();
        let answer = |sim: &mut Simulation| {
            let steps = [Step::Serve(0, false), Step::Answer(0), Step::Run(100)];
            steps.into_iter().for_each(|step| apply(sim, step));
        };
        sim.step();
        (0..2).for_each(|_| answer(&mut sim));
        assert!(sim.host().is_held());
        while is_answered && sim.host().is_held() {
            assert!(sim.flows() == flows);
            answer(&mut sim);
        }
        assert_eq!(sim.host().is_in_step(), is_answered);
        sim.run(Duration::from_secs(21));
        assert!(sim.flows() != flows);
        assert_equal_to_a_fresh_start(sim);
    }
}

#[test]
fn a_push_during_a_resync_is_wired_at_once() {
    let mut sim = live_through((1, busy_host()));
    sim.cloud().lose_notifications();
    sim.step();
    let flows = sim.flows();
    sim.cloud().delete_oldest_rule(0);
    while !sim.cloud().pushes.is_empty() {
        apply(&mut sim, Step::Push(0, false));
    }
    sim.run(Duration::from_secs(1));
    assert!(!sim.host().is_held() && !sim.host().is_in_step() && sim.flows() != flows);
}

#[test]
fn a_server_that_falls_silent_holds_a_repair_up_only_for_a_while() {
    let mut sim = live_through((1, busy_host()));
    let flows = sim.flows();
    sim.restart_offline();
    sim.reconnect();
    for step in [Step::Run(1), Step::Serve(0, false), Step::Answer(0), Step::Run(1)] {
        apply(&mut sim, step);
    }
    sim.wipe_flows();
    sim.step();
    assert!(sim.flows() != flows);
    sim.run(A_WHILE);
    assert!(sim.flows() == flows && sim.is_working_from_file());
}

#[test]
fn a_group_that_cannot_be_pulled_keeps_no_port_from_being_reported() {
    let mut sim = live_through((1, busy_host()));
    sim.cloud().fails = |filter| matches!(filter, Filter::Members(_));
    sim.kill();
    apply(&mut sim, Step::Boot(1));
    sim.settle_slowly();
    assert!(!sim.host().is_provisional() && sim.forwards(0));
    assert!(sim.cloud().reports.iter().any(|&(_, port)| port == port_id(1)));
}

#[test]
fn a_port_whose_new_group_never_came_keeps_no_other_from_being_repaired() {
    let mut sim = live_through((1, busy_host()));
    sim.cloud().fails = |filter| matches!(filter, Filter::SecurityGroups(_));
    apply(&mut sim, Step::SetGroups(0, 0b100));
    sim.settle_slowly();
    assert!(die(&mut sim, Death::Killed) && sim.forwards(0));
}

#[test]
fn a_seal_that_is_lost_is_put_back() {
    let mut sim = live_through((1, busy_host()));
    sim.switch().seal = None;
    assert!(die(&mut sim, Death::Killed));
}

#[test]
fn an_idle_agent_does_not_write_the_file_again() {
    use std::os::unix::fs::MetadataExt;
    let mut sim = live_through((1, busy_host()));
    let inode = |sim: &Simulation| fs::metadata(sim.settings.state_file.path()).unwrap().ino();
    let before = (inode(&sim), sim.files.len());
    sim.cloud().change_port(7, |port| port.device_id = "another instance".into());
    sim.settle_for(Duration::from_secs(3600));
    assert_eq!((inode(&sim), sim.files.len()), before);
}

#[test]
fn a_ports_status_leaves_the_file_good_and_reaches_it_in_time() {
    let mut sim = live_through((1, busy_host()));
    let seal = sim.switch().seal.clone();
    sim.cloud().set_prompt(false);
    sim.cloud().change_port(0, |port| port.status = PortStatus::Build);
    apply(&mut sim, Step::Push(0, false));
    sim.run(Duration::from_secs(1));
    assert!(seal.is_some() && sim.switch().seal == seal);
    sim.run(Duration::from_secs(60));
    assert!(sim.switch().seal.is_some() && sim.switch().seal != seal);
}
