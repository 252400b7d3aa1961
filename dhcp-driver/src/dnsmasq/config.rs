//! The operator's configuration file, and the files that it includes.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::fs;
use std::path::{Path, PathBuf};

use crate::files;

/// A bound for includes that name each other by ever new paths.
const MOST_FILES: usize = 1000;

pub(super) struct Source {
    pub(super) path: PathBuf,
    /// Empty if the file cannot be read, which dnsmasq reports.
    pub(super) content: Vec<u8>,
}

impl Source {
    pub(super) fn text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.content)
    }
}

/// Every file that dnsmasq reads at its start because of `dnsmasq_config_file`, led by that one.
pub(super) fn sources(config_file: Option<&Path>) -> Vec<Source> {
    let (mut sources, mut waiting) = (Vec::<Source>::new(), VecDeque::new());
    waiting.extend(config_file.map(PathBuf::from));
    while let Some(path) = waiting.pop_front().filter(|_| sources.len() < MOST_FILES) {
        if sources.iter().any(|source| source.path == path) {
            continue;
        }
        let source = Source { content: fs::read(&path).unwrap_or_default(), path };
        for line in source.text().lines() {
            waiting.extend(value_of("conf-file", line).map(absolute));
            waiting.extend(value_of("conf-dir", line).into_iter().flat_map(in_directory));
        }
        sources.push(source);
    }
    sources
}

/// The value of an argument, or of a line of a configuration file, if it sets this option.
pub(super) fn value_of<'a>(name: &str, option: &'a str) -> Option<&'a str> {
    let (key, value) = option.split_once('=')?;
    let value = value.split(" #").next()?.trim().trim_matches('"');
    (key.trim().trim_start_matches("--") == name && !value.is_empty()).then_some(value)
}

/// dnsmasq is started in the root directory.
pub(super) fn absolute(path: &str) -> PathBuf {
    Path::new("/").join(path)
}

/// The files of `DIRECTORY[,SUFFIX to skip][,*SUFFIX to require]`, less editors' leftovers.
fn in_directory(value: &str) -> Vec<PathBuf> {
    let mut fields = value.split(',').map(|field| field.trim().trim_matches('"'));
    let directory = absolute(fields.next().unwrap_or_default());
    let (required, skipped): (Vec<_>, Vec<_>) =
        fields.filter(|field| !field.is_empty()).partition(|field| field.starts_with('*'));
    let is_read = |name: &String| {
        let is_leftover = name.starts_with('.')
            || name.ends_with('~')
            || name.starts_with('#') && name.ends_with('#');
        !is_leftover
            && !skipped.iter().any(|suffix| name.ends_with(suffix))
            && (required.is_empty() || required.iter().any(|it| name.ends_with(&it[1..])))
    };
    let mut names = files::list(&directory).unwrap_or_default();
    names.sort();
    let paths = names.into_iter().filter(is_read).map(|name| directory.join(name));
    paths.filter(|path| path.is_file()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn includes_are_followed_once_each_as_dnsmasq_chooses_them() {
        let root = tempfile::tempdir().unwrap();
        let (root, shown) = (root.path(), root.path().display());
        let main = format!("conf-file={shown}/one # first\n#conf-file={shown}/a.txt\n");
        let one = format!("conf-dir={shown},*.conf,.old.conf\nconf-file={shown}/main\n");
        for (name, text) in [("main", &*main), ("one", &one)] {
            fs::write(root.join(name), text).unwrap();
        }
        for name in ["b.conf", "a.conf", "a.txt", "a.old.conf", ".a.conf"] {
            fs::write(root.join(name), "").unwrap();
        }
        let found = sources(Some(&root.join("main"))).into_iter().map(|source| source.path);
        assert_eq!(
            Vec::from_iter(found),
            ["main", "one", "a.conf", "b.conf"].map(|it| root.join(it))
        );
    }
}
