use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

use serde_json::json;
use tokio::time::Instant;

use super::*;
use crate::CommonOptions;

fn file_in(directory: &Path, host: &str, max_age: u64) -> StateFile {
    let common = CommonOptions {
        host: host.parse().unwrap(),
        state_path: directory.into(),
        report_interval: Duration::ZERO,
        log_agent_heartbeats: false,
        comparison_interval: "540".parse().unwrap(),
        offline_start_max_age: Duration::from_secs(max_age),
    };
    StateFile::new(&common, "agent", 1).tied_to("mode", json!("a"))
}

fn names(directory: &Path) -> Vec<String> {
    let name = |entry: std::io::Result<fs::DirEntry>| entry.unwrap().file_name().into_string();
    fs::read_dir(directory).unwrap().map(|entry| name(entry).unwrap()).collect()
}

#[test]
fn state_comes_back_with_its_seal_and_its_age_and_only_its_owner_reads_it() {
    let directory = tempfile::tempdir().unwrap();
    let file = file_in(directory.path(), "a", 0);
    assert!(file.load::<String>().is_none());
    let (seal, _) = file.write(&"state", SystemTime::now() - Duration::from_secs(90)).unwrap();

    let restored = file.load::<String>().unwrap();
    assert_eq!((restored.state.as_str(), restored.seal), ("state", seal));
    assert!(restored.age >= Duration::from_secs(90));
    assert_eq!(fs::metadata(file.path()).unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(names(directory.path()), ["agent.state"]);
}

#[test]
fn a_file_that_cannot_be_trusted_is_set_aside() {
    fn edit(path: &Path, from: &str, to: &str) {
        fs::write(path, fs::read_to_string(path).unwrap().replacen(from, to, 1)).unwrap();
    }
    let resize = |path: &Path, length| {
        fs::File::options().write(true).open(path).unwrap().set_len(length).unwrap();
    };
    let faults: [&dyn Fn(&Path); 9] = [
        &|path| edit(path, "7", "8"),
        &|path| edit(path, "agent 1", "agent 2"),
        &|path| edit(path, "agent", "other"),
        &|path| resize(path, 0),
        &|path| resize(path, 90),
        &|path| resize(path, 65 << 20),
        &|path| _ = file_in(path.parent().unwrap(), "b", 0).write(&7, SystemTime::now()).unwrap(),
        &|path| {
            let other = file_in(path.parent().unwrap(), "a", 0).tied_to("mode", json!("b"));
            other.write(&7, SystemTime::now()).unwrap();
        },
        &|path| {
            fs::remove_file(path).unwrap();
            nix::unistd::mkfifo(path, nix::sys::stat::Mode::S_IRWXU).unwrap();
        },
    ];
    for (index, fault) in faults.into_iter().enumerate() {
        let directory = tempfile::tempdir().unwrap();
        let file = file_in(directory.path(), "a", 0);
        file.write(&7, SystemTime::now()).unwrap();
        assert_eq!(file.load::<u8>().unwrap().state, 7);
        fault(file.path());
        assert!(file.load::<u8>().is_none(), "fault {index}");
        assert_eq!(names(directory.path()), ["agent.state.rejected"], "fault {index}");
    }
}

#[test]
fn after_a_reboot_only_a_young_enough_file_is_used_and_an_older_one_stays() {
    let directory = tempfile::tempdir().unwrap();
    let file = |max_age, boot| file_in(directory.path(), "a", max_age).in_boot(boot);
    let is_used = |max_age, boot| file(max_age, boot).load::<u8>().is_some();
    file(0, "first").write(&7, SystemTime::now() - Duration::from_secs(1000)).unwrap();
    assert!(is_used(0, "first") && !is_used(0, "second") && !is_used(900, "second"));
    assert!(is_used(9000, "second"));

    // A clock that was set back says nothing of the age.
    file(0, "first").touch(SystemTime::now() + Duration::from_secs(1000)).unwrap();
    assert!(is_used(0, "first") && !is_used(9000, "second"));
}

#[test]
fn the_same_state_is_not_written_again_unless_the_file_was_damaged() {
    let directory = tempfile::tempdir().unwrap();
    let file = file_in(directory.path(), "a", 0);
    let write = || file.write(&"state", SystemTime::now()).unwrap();
    let (seal, size) = write();
    let inode = fs::metadata(file.path()).unwrap().ino();
    assert_eq!((write(), fs::metadata(file.path()).unwrap().ino()), ((seal.clone(), 0), inode));
    fs::write(file.path(), fs::read_to_string(file.path()).unwrap().replace("state", "stale"))
        .unwrap();
    assert_eq!(write(), (seal, size));
}

#[tokio::test(start_paused = true)]
async fn a_save_gives_no_seal_if_it_fails_or_is_overtaken() {
    let directory = tempfile::tempdir().unwrap();
    let mut saver = Saver::new(file_in(&directory.path().join("missing"), "a", 0));
    saver.start(1, Duration::ZERO);
    assert!(saver.finished().await.is_none() && saver.due().is_some());

    fs::create_dir(directory.path().join("missing")).unwrap();
    saver.start(1, Duration::ZERO);
    saver.changed();
    assert!(saver.finished().await.is_none() && saver.due().is_some());
    saver.start(2, Duration::ZERO);
    assert_eq!(saver.finished().await, Some(saver.file().load::<u8>().unwrap().seal));
    assert!(saver.due().is_none());

    saver.start(3, Duration::ZERO);
    saver.changed();
    saver.discard().await.unwrap();
    assert_eq!(names(&directory.path().join("missing")), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_host_that_keeps_changing_saves_at_a_bounded_rate() {
    let directory = tempfile::tempdir().unwrap();
    let mut saver = Saver::new(file_in(directory.path(), "a", 0));
    let mut waits = Vec::new();
    for digit in 0..7 {
        saver.changed();
        waits.push(saver.due().unwrap() - Instant::now().into_std());
        tokio::time::sleep(waits[digit]).await;
        saver.start(digit.to_string().repeat(8 << 20), Duration::ZERO);
        saver.finished().await.unwrap();
    }
    assert_eq!(Vec::from_iter(waits.iter().map(Duration::as_secs)), [0, 0, 0, 0, 0, 127, 128]);
}
