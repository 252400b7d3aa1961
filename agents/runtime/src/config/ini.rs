//! The syntax of one configuration file.

use std::sync::Arc;

/// The limit exists because every lookup reads through all assignments.
pub(super) const MAX_ASSIGNMENTS: usize = 10_000;

/// One `key = value`, with its continuation lines joined.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Assignment {
    /// Already folded by [`fold_group`].
    pub(super) group: Arc<str>,
    pub(super) key: String,
    pub(super) value: String,
    pub(super) line: usize,
}

/// A line that cannot be read. Its text is left out, because it may hold a password.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct SyntaxError {
    pub(super) line: usize,
    pub(super) problem: &'static str,
}

/// Group names ignore case, except that only `DEFAULT` is the default group.
pub(super) fn fold_group(name: &str) -> String {
    if name == "DEFAULT" { name.to_owned() } else { name.to_lowercase() }
}

/// The file's assignments, in order.
pub(super) fn parse(bytes: &[u8]) -> Result<Vec<Assignment>, SyntaxError> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let mut assignments: Vec<Assignment> = Vec::new();
    let mut group: Option<Arc<str>> = None;
    // Whether an indented line would continue the last assignment.
    let mut open = false;

    for (line, raw) in (1..).zip(lines(bytes)) {
        let fail = |problem| SyntaxError { line, problem };
        if matches!(raw.first(), Some(b'#' | b';')) {
            open = false;
            continue;
        }
        let text = str::from_utf8(raw).map_err(|_| fail("the line is not UTF-8"))?.trim_end();

        if text.is_empty() {
            open = false;
        } else if text.starts_with([' ', '\t']) {
            let last = assignments.last_mut().filter(|_| open);
            let last = last.ok_or(fail("the line is indented, but continues no value"))?;
            last.value.push('\n');
            last.value.push_str(text.trim_start());
        } else if let Some(header) = text.strip_prefix('[') {
            let name = header.strip_suffix(']').ok_or(fail("a section header must end with ]"))?;
            if name.is_empty() {
                return Err(fail("the section has no name"));
            }
            group = Some(fold_group(name).into());
            open = false;
        } else {
            let (key, value) = text.split_once(['=', ':']).ok_or(fail("expected key = value"))?;
            let key = key.trim();
            if key.is_empty() {
                return Err(fail("the value has no key"));
            }
            let group = group.clone().ok_or(fail("a section such as [DEFAULT] must come first"))?;
            if assignments.len() == MAX_ASSIGNMENTS {
                return Err(fail("the file sets over 10,000 options"));
            }
            let value = unquote(value.trim()).to_owned();
            assignments.push(Assignment { group, key: key.to_owned(), value, line });
            open = true;
        }
    }
    Ok(assignments)
}

/// Splits at LF, CRLF or a lone CR.
fn lines(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes
        .split(|&byte| byte == b'\n')
        .flat_map(|line| line.strip_suffix(b"\r").unwrap_or(line).split(|&byte| byte == b'\r'))
}

/// Removes one pair of matching quotes. A lone quote counts as both ends.
fn unquote(value: &str) -> &str {
    let quoted = ['"', '\''].into_iter().any(|q| value.starts_with(q) && value.ends_with(q));
    if quoted { value.get(1..value.len() - 1).unwrap_or("") } else { value }
}
