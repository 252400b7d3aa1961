//! Telling a mistyped name from another name.

/// The same files hold hundreds of other programs' options, so only a near miss counts.
const LETTERS_PER_MISTAKE: usize = 6;
const MOST_MISTAKES: usize = 2;

/// How many letters were added, dropped, changed or swapped. Case does not count.
pub(super) fn distance(written: &str, name: &str) -> usize {
    strsim::osa_distance(&written.to_lowercase(), &name.to_lowercase())
}

pub(super) fn is_near(written: &str, name: &str) -> bool {
    let allowed = ((name.len() + 1) / LETTERS_PER_MISTAKE).min(MOST_MISTAKES);
    written.len().abs_diff(name.len()) <= allowed && distance(written, name) <= allowed
}
