//! `$name` substitution.

/// Replaces each `$name` and `${name}` with what `lookup` gives. `$$` and `\$` are a dollar
/// sign, and so is a `$` that no name follows.
pub(super) fn expand<E>(
    text: &str,
    mut lookup: impl FnMut(&str) -> Result<String, E>,
) -> Result<String, E> {
    let text = text.replace("\\$", "$$");
    let mut expanded = String::new();
    let mut rest = text.as_str();
    while let Some((before, after)) = rest.split_once('$') {
        expanded.push_str(before);
        if let Some((name, after)) = reference(after) {
            expanded.push_str(&lookup(name)?);
            rest = after;
        } else {
            expanded.push('$');
            rest = after.strip_prefix('$').unwrap_or(after);
        }
    }
    Ok(expanded + rest)
}

/// Splits a leading `name` or `{name}` from the text after it.
fn reference(text: &str) -> Option<(&str, &str)> {
    match text.strip_prefix('{') {
        Some(braced) => {
            let (name, after) = identifier(braced)?;
            Some((name, after.strip_prefix('}')?))
        }
        None => identifier(text),
    }
}

fn identifier(text: &str) -> Option<(&str, &str)> {
    let end = text.find(|c: char| !(c.is_ascii_alphanumeric() || c == '_' || c == '.'));
    let starts_well = text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_');
    starts_well.then(|| text.split_at(end.unwrap_or(text.len())))
}
