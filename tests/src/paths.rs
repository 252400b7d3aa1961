//! Where the programs under test, and those that `scripts/setup` installs, are.

use std::env;
use std::path::PathBuf;

/// The path of one of our programs: in `$NEUTRON_LAB_BIN`, or else in the target directory.
#[track_caller]
pub fn binary(name: &str) -> PathBuf {
    let dir = env::var_os("NEUTRON_LAB_BIN").map(PathBuf::from).unwrap_or_else(|| {
        let mut dir = env::current_exe().expect("this program's path");
        dir.pop();
        if dir.ends_with("deps") {
            dir.pop();
        }
        dir
    });
    match dir.join(name).canonicalize() {
        Ok(path) => path,
        Err(_) => panic!("no {name} in {}: run `cargo build -p neutron-agents`", dir.display()),
    }
}

/// The virtual environment that holds upstream Neutron.
#[track_caller]
pub fn venv() -> PathBuf {
    let venv = cache().join("venv");
    assert!(venv.join("complete").exists(), "no Neutron in {}: run scripts/setup", venv.display());
    venv
}

pub(crate) fn cache() -> PathBuf {
    let variable = |name| env::var_os(name).map(PathBuf::from);
    variable("NEUTRON_LAB_CACHE").unwrap_or_else(|| {
        let home = || variable("HOME").expect("a home directory").join(".cache");
        variable("XDG_CACHE_HOME").unwrap_or_else(home).join("neutron-lab")
    })
}
