use super::faults::Process;
use super::fixture::{PROBED_PORTS, STREAM_PORT, STREAMS};
use super::*;
use crate::model::{HOSTS, Model};
use crate::oracle::{Passage, Policy, Service};

fn rounds(seed: u64, count: usize) -> Vec<Round> {
    Planner::new(seed, Pace::SOAK).take(count).collect()
}

/// Calls `check` after each action. The model itself refuses an impossible one.
fn replay(seed: u64, mut check: impl FnMut(&Model)) {
    let mut model = Model::default();
    for round in rounds(seed, 30) {
        for action in round.episodes.iter().flat_map(|it| it.before.iter().chain(&it.during)) {
            model.apply(action);
            if round.number > 0 {
                check(&model);
            }
        }
    }
}

#[test]
fn the_seed_alone_decides_the_plan() {
    assert_eq!(rounds(1, 20), rounds(1, 20));
    assert_ne!(rounds(1, 20), rounds(2, 20));
}

#[test]
fn every_kind_occurs_early() {
    for seed in 0..100 {
        for (pace, limit) in [(Pace::SOAK, 7), (Pace::TRIAL, 3)] {
            let round = Planner::new(seed, pace).nth(limit).unwrap();
            assert!(round.has_covered_every_kind(), "seed {seed}: {:?}", round.counts);
        }
    }
    assert!(!rounds(1, 2)[1].has_covered_every_kind());
}

#[test]
fn the_streams_are_always_allowed() {
    for seed in 0..5 {
        replay(seed, |model| {
            let (policy, service) = (Policy::of(model), Service::Udp(STREAM_PORT));
            assert!(STREAMS.iter().all(|&(from, to)| policy.allows(Passage { from, to, service })));
        });
    }
}

#[test]
fn probes_are_often_allowed_and_often_denied() {
    let mut verdicts = [0, 0];
    replay(1, |model| {
        let policy = Policy::of(model);
        for (&from, guest) in &model.guests {
            for to in model.guests_on(guest.network).filter(|&to| to != from) {
                let service = Service::Udp(*PROBED_PORTS.start());
                verdicts[usize::from(policy.allows(Passage { from, to, service }))] += 1;
            }
        }
    });
    let [denied, allowed] = verdicts;
    assert!(allowed * 10 > denied && denied * 10 > allowed, "{verdicts:?}");
}

#[test]
fn the_first_hosts_agents_are_never_restarted() {
    let spared = [Process::OvsAgent, Process::DhcpAgent].map(|agent| Fault::Kill(agent(HOSTS[0])));
    for round in rounds(1, 200) {
        assert_ne!(round.fresh_start, Some(HOSTS[0]));
        let mut faults = round.episodes.iter().flat_map(|episode| &episode.faults);
        assert!(faults.all(|(fault, _)| !spared.contains(fault)));
    }
}
