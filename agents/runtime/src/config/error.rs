//! What is wrong with a configuration.

use std::borrow::Borrow;
use std::fmt;

use crate::display::OneLine;

/// Faults in the configuration: one line that says where each is, and holds no secret.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{}", faults.join("; and "))]
pub struct ConfigError {
    faults: Vec<String>,
}

impl ConfigError {
    pub(super) fn new(place: impl fmt::Display, problem: impl fmt::Display) -> Self {
        Self { faults: vec![OneLine(&format!("{place}: {problem}")).to_string()] }
    }

    /// Fails with all of these errors together, so that one edit of the files can mend them.
    pub fn all(errors: impl IntoIterator<Item = Option<impl Borrow<Self>>>) -> Result<(), Self> {
        let mut faults = Vec::new();
        for error in errors.into_iter().flatten() {
            for fault in &error.borrow().faults {
                // Two parts of a program may read the same option.
                if !faults.contains(fault) {
                    faults.push(fault.clone());
                }
            }
        }
        if faults.is_empty() { Ok(()) } else { Err(Self { faults }) }
    }

    pub(crate) fn into_faults(self) -> Vec<String> {
        self.faults
    }
}
