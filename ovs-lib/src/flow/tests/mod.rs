//! Tests of flows that need no switch.

pub(crate) mod arbitrary;
mod form;
mod text;

use super::Flow;

pub(crate) fn flow(text: &str) -> Flow {
    text.parse().unwrap_or_else(|error| panic!("{text}: {error}"))
}
