//! What happens in a run. It depends on the arguments alone, never on the clock or the lab.

mod churn;
pub(crate) mod faults;
pub(crate) mod fixture;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use fastrand::Rng;

use self::churn::Churn;
use self::faults::{Fault, RESTARTABLE};
use crate::model::{Action, HostId, Router};

/// What the cloud is made of, as far as that decides which moves and faults there can be.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    pub(crate) router: Option<Router>,
    pub(crate) has_cluster: bool,
    pub(crate) has_services: bool,
    /// Whether the run may stop the broker and the server.
    pub(crate) owns_controller: bool,
}

impl Layout {
    /// The name of each kind of move and fault.
    pub(crate) fn kinds(self) -> BTreeSet<String> {
        let faults = faults::deck(&mut Rng::with_seed(0), self).into_iter().map(Fault::kind);
        churn::kinds(self).chain(faults).collect()
    }
}

/// How a round is filled.
#[derive(Clone, Debug)]
pub(crate) struct Pace {
    episodes: usize,
    /// The chance that an episode has a second fault.
    overlap: f64,
    fault_seconds: RangeInclusive<u64>,
    /// How many moves are made while an episode's faults last.
    moves: RangeInclusive<usize>,
    /// Whether every second round ends with a fresh start of one host.
    has_fresh_starts: bool,
}

impl Pace {
    /// The longer faults outlast the heartbeats and the deadlines that the agents are given.
    pub(crate) const SOAK: Self = Self {
        episodes: 3,
        overlap: 0.3,
        fault_seconds: 1..=12,
        moves: 1..=4,
        has_fresh_starts: true,
    };
    pub(crate) const TRIAL: Self = Self {
        episodes: 5,
        overlap: 1.0,
        fault_seconds: 1..=2,
        moves: 1..=2,
        has_fresh_starts: false,
    };
}

/// Faults that begin while the agents are busy with some actions, and last through others.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Episode {
    pub(crate) before: Vec<Action>,
    pub(crate) faults: Vec<(Fault, Duration)>,
    pub(crate) during: Vec<Action>,
}

/// What happens between two times that the cloud settles. Round 0 builds the cloud.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Round {
    pub(crate) number: usize,
    pub(crate) episodes: Vec<Episode>,
    pub(crate) fresh_start: Option<HostId>,
    /// How often each kind of move and fault has occurred by the end of this round.
    pub(crate) counts: BTreeMap<String, usize>,
}

impl Round {
    pub(crate) fn has_covered_every_kind(&self) -> bool {
        self.counts.values().all(|&count| count > 0)
    }
}

impl fmt::Display for Round {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "round {}", self.number)?;
        for Episode { before, faults, during } in &self.episodes {
            before.iter().try_for_each(|action| writeln!(out, "  {action:?}"))?;
            faults
                .iter()
                .try_for_each(|(fault, time)| writeln!(out, "  {fault:?} for {time:?}"))?;
            during.iter().try_for_each(|action| writeln!(out, "    {action:?}"))?;
        }
        self.fresh_start.iter().try_for_each(|host| writeln!(out, "  fresh start of {host:?}"))
    }
}

/// An endless sequence of rounds. Moves and faults are dealt from shuffled decks, so that no kind
/// is long in coming.
pub(crate) struct Planner {
    rng: Rng,
    pace: Pace,
    layout: Layout,
    churn: Churn,
    deck: Vec<Fault>,
    counts: BTreeMap<String, usize>,
    rounds: usize,
}

impl Planner {
    pub(crate) fn new(seed: u64, pace: Pace, layout: Layout, kinds: &BTreeSet<String>) -> Self {
        let mut rng = Rng::with_seed(seed);
        let churn = Churn::new(rng.fork(), kinds);
        let counts = kinds.iter().map(|kind| (kind.clone(), 0)).collect();
        Self { rng, pace, layout, churn, deck: Vec::new(), counts, rounds: 0 }
    }

    fn episode(&mut self) -> Episode {
        let before = self.moves(1);
        let mut faults = Vec::from_iter(self.fault(None));
        if self.rng.f64() < self.pace.overlap {
            faults.extend(self.fault(faults.first().map(|&(fault, _)| fault)));
        }
        let moves = self.rng.usize(self.pace.moves.clone());
        Episode { before, faults, during: self.moves(moves) }
    }

    fn moves(&mut self, count: usize) -> Vec<Action> {
        let mut all = Vec::new();
        for _ in 0..count {
            let (kind, actions) = self.churn.play();
            if let Some(kind) = kind {
                *self.counts.entry(kind.into()).or_default() += 1;
            }
            all.extend(actions);
        }
        all
    }

    fn fault(&mut self, beside: Option<Fault>) -> Option<(Fault, Duration)> {
        if self.deck.is_empty() {
            self.deck = faults::deck(&mut self.rng, self.layout);
            self.deck.retain(|fault| self.counts.contains_key(&fault.kind()));
        }
        let fits = |fault: &Fault| beside.is_none_or(|other| !fault.clashes_with(other));
        let fault = self.deck.remove(self.deck.iter().position(fits)?);
        *self.counts.entry(fault.kind()).or_default() += 1;
        Some((fault, Duration::from_secs(self.rng.u64(self.pace.fault_seconds.clone()))))
    }
}

impl Iterator for Planner {
    type Item = Round;

    fn next(&mut self) -> Option<Round> {
        let number = self.rounds;
        self.rounds += 1;
        let calm = |before| Episode { before, ..Episode::default() };
        let mut episodes = match number {
            0 => vec![calm(self.churn.build(self.layout.router))],
            _ => (0..self.pace.episodes).map(|_| self.episode()).collect(),
        };
        episodes.push(calm(self.churn.toggle_beacon()));
        let fresh_start = (self.pace.has_fresh_starts && number > 0 && number.is_multiple_of(2))
            .then(|| pick(&mut self.rng, RESTARTABLE));
        Some(Round { number, episodes, fresh_start, counts: self.counts.clone() })
    }
}

fn pick<T: Copy, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    choices[rng.usize(..N)]
}
