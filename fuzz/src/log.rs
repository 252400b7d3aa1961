//! A guest's frame, on its way into the packet log.

/// A line has only the names of fields, numbers and addresses, and so is short.
pub(crate) fn frame(input: &[u8]) -> bool {
    let Some(line) = neutron_ovs_agent::fuzzing::logged_headers(input) else { return false };
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "()[]=,.:'_ ".contains(c);
    assert!(line.chars().all(is_plain) && line.len() < 1024, "{line}");
    true
}
