//! The promises that a run checks, one to a module.

pub(crate) mod fresh_start;
pub(crate) mod growth;
pub(crate) mod isolation;
pub(crate) mod leases;
pub(crate) mod policy;
pub(crate) mod privacy;
pub(crate) mod readiness;
pub(crate) mod recovery;
pub(crate) mod services;
pub(crate) mod status;
pub(crate) mod steady;

use std::collections::BTreeSet;
use std::fmt::{self, Debug};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Invariant {
    Isolation,
    Privacy,
    Readiness,
    Steady,
    Recovery,
    Status,
    Policy,
    Leases,
    Services,
    FreshStart,
    Growth,
}

impl Invariant {
    pub(crate) fn broken(self, evidence: String) -> Violation {
        Violation { invariant: self, evidence }
    }
}

impl fmt::Display for Invariant {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Isolation => "isolation",
            Self::Privacy => "privacy",
            Self::Readiness => "readiness",
            Self::Steady => "steady traffic",
            Self::Recovery => "recovery",
            Self::Status => "port status",
            Self::Policy => "policy",
            Self::Leases => "leases",
            Self::Services => "host services",
            Self::FreshStart => "fresh start",
            Self::Growth => "no growth",
        })
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Violation {
    pub(crate) invariant: Invariant,
    pub(crate) evidence: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "the invariant \"{}\" broke: {}", self.invariant, self.evidence)
    }
}

pub(crate) type Verdict<T = ()> = Result<T, Violation>;

/// Complains of what is missing from `found`, and of what should not be there.
fn compare<T: Ord + Debug>(
    what: &str,
    found: &BTreeSet<T>,
    wanted: &BTreeSet<T>,
) -> Result<(), String> {
    let missing = wanted.difference(found).map(|item| format!("\n  missing  {item:?}"));
    let unwanted = found.difference(wanted).map(|item| format!("\n  unwanted {item:?}"));
    let lines: String = missing.chain(unwanted).collect();
    if lines.is_empty() { Ok(()) } else { Err(format!("{what}:{lines}")) }
}
