//! A feature's part of the agent's saved state.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use super::Failure;

/// What a feature has fetched from the server, as JSON.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Saved(Box<RawValue>);

impl Saved {
    /// Encodes a value, unless JSON cannot express it. Equal states should give equal text, so that
    /// the file is not written needlessly.
    pub fn new(state: &impl Serialize) -> Option<Self> {
        to_raw_value(state).ok().map(Self)
    }

    /// Decodes it. It may be from an earlier release of the feature.
    pub fn read<T: DeserializeOwned>(&self) -> Result<T, Failure> {
        Ok(serde_json::from_str(self.0.get())?)
    }
}
