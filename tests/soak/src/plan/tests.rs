use super::faults::Process;
use super::fixture::{PROBED_PORTS, STREAM_PORT, STREAMS};
use super::*;
use crate::model::{Family, HOSTS, Model, Protocol};
use crate::oracle::{Policy, Probe, Service, Target};

const LAYOUT: Layout = Layout {
    router: Some(Router::Ha),
    has_cluster: false,
    has_services: true,
    owns_controller: true,
};

pub(crate) fn planner(seed: u64, pace: Pace) -> Planner {
    Planner::new(seed, pace, LAYOUT, &LAYOUT.kinds())
}

fn rounds(seed: u64, count: usize) -> Vec<Round> {
    planner(seed, Pace::SOAK).take(count).collect()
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
        for (pace, limit) in [(Pace::SOAK, 12), (Pace::TRIAL, 8)] {
            let round = planner(seed, pace).nth(limit).unwrap();
            assert!(round.has_covered_every_kind(), "seed {seed}: {:?}", round.counts);
        }
    }
    assert!(!rounds(1, 2)[1].has_covered_every_kind());
}

#[test]
fn a_kind_can_be_run_alone() {
    for (seed, kind) in (0..).zip(LAYOUT.kinds()) {
        let round = Planner::new(seed, Pace::TRIAL, LAYOUT, &[kind.clone()].into()).nth(1).unwrap();
        assert!(round.counts.keys().eq([&kind]) && round.has_covered_every_kind(), "{kind}");
    }
}

#[test]
fn the_streams_are_always_allowed() {
    for seed in 0..5 {
        replay(seed, |model| {
            let service = Service::Ip(Family::V4, Protocol::Udp, STREAM_PORT);
            let policy = Policy::of(model);
            for (from, to) in STREAMS {
                assert!(policy.may_hear(Probe { from, target: Target::Guest(to), service }, to));
            }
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
                let service = Service::Ip(Family::V4, Protocol::Udp, *PROBED_PORTS.start());
                let probe = Probe { from, target: Target::Guest(to), service };
                verdicts[usize::from(policy.may_hear(probe, to))] += 1;
            }
        }
    });
    let [denied, allowed] = verdicts;
    assert!(allowed * 10 > denied && denied * 10 > allowed, "{verdicts:?}");
}

#[test]
fn the_first_hosts_agents_are_never_restarted() {
    let killed = [Process::OvsAgent, Process::DhcpAgent].map(|agent| Fault::Kill(agent(HOSTS[0])));
    let others =
        [Fault::RestartInOutage, Fault::ChangeFirewall, Fault::SwapOvsAgent, Fault::SwapDhcpAgent];
    let spared = [&killed[..], &others.map(|fault| fault(HOSTS[0]))].concat();
    for round in rounds(1, 200) {
        assert_ne!(round.fresh_start, Some(HOSTS[0]));
        let mut faults = round.episodes.iter().flat_map(|episode| &episode.faults);
        assert!(faults.all(|(fault, _)| !spared.contains(fault)));
    }
}
