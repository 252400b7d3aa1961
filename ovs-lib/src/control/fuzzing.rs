//! Entry points for the targets in `fuzz/`.

use super::{MacEntry, Trace};

/// Reads a reply as a trace.
pub fn trace(text: &str) -> Option<Trace> {
    super::trace::parse(text.into()).ok()
}

/// Reads a reply as a MAC table.
pub fn mac_entries(text: &str) -> Option<Vec<MacEntry>> {
    super::learning::parse(text).ok()
}
