//! Replays the seeds, without libFuzzer: `scripts/fuzz --replay`.

#![cfg(fuzzing)]

use std::fs;
use std::path::{Path, PathBuf};

use neutron_fuzz::TARGETS;

fn list(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// A seed that its parser has come to refuse would no longer lead the fuzzer past that parser.
#[test]
fn every_seed_is_accepted_unless_it_is_named_bad() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    assert_eq!(list(&root.join("seeds")).len(), TARGETS.len());
    for (name, target) in TARGETS {
        assert!(root.join(format!("dictionaries/{name}.dict")).exists(), "{name}");
        for seed in list(&root.join("seeds").join(name)) {
            println!("{}", seed.display());
            let is_bad = seed.file_name().unwrap().to_string_lossy().starts_with("bad-");
            assert_eq!(target(&fs::read(&seed).unwrap()), !is_bad, "{}", seed.display());
        }
    }
}
