//! What the control socket prints.

use ovs_lib::control::fuzzing::{mac_entries, trace};

pub(crate) fn replies(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let (trace, entries) = (trace(&text), mac_entries(&text));
    if let Some(trace) = &trace {
        assert_eq!(trace.to_string(), text);
        for step in trace.steps() {
            assert!(step.flow.iter().all(|(key, _)| key.table == step.table));
            step.actions.iter().for_each(crate::assert_one_line);
        }
    }
    if let Some(entries) = &entries {
        assert_eq!(entries.len(), text.lines().skip(1).count(), "an entry was left out");
    }
    trace.is_some() || entries.is_some()
}
