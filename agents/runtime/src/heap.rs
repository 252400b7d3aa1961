//! Gives freed memory back to the kernel.
//!
//! glibc returns only the top of its heap by itself. So one small allocation above a large group
//! that has gone would keep all of that group's memory resident.

use std::convert::Infallible;
use std::time::Duration;

use tokio::runtime::Handle;

const INTERVAL: Duration = Duration::from_secs(2);
/// Less work than this cannot have freed much.
const NOTABLE_WORK: Duration = Duration::from_millis(20);

/// The size from which a block gets pages of its own, which go back as soon as it is freed. glibc would
/// raise this to the largest block seen, and such blocks would then leave holes in the heap.
#[cfg(target_env = "gnu")]
const LARGE_BLOCK: i32 = 64 * 1024;

/// Sets that size, and has every thread use one arena. The other threads are mostly idle, and each arena
/// keeps its own slack. Call it before any thread starts.
#[expect(unsafe_code, reason = "neither nix nor rustix wraps mallopt")]
pub(crate) fn configure() {
    // SAFETY: it takes no pointer, and only sets limits that later allocations read.
    #[cfg(target_env = "gnu")]
    unsafe {
        nix::libc::mallopt(nix::libc::M_ARENA_MAX, 1);
        nix::libc::mallopt(nix::libc::M_MMAP_THRESHOLD, LARGE_BLOCK);
    };
}

/// Trims the heap whenever the daemon has been at work.
pub(crate) async fn keep_trim() -> Infallible {
    let (metrics, mut trimmed_at) = (Handle::current().metrics(), Duration::ZERO);
    loop {
        tokio::time::sleep(INTERVAL).await;
        let busy = metrics.worker_total_busy_duration(0);
        if busy - trimmed_at > NOTABLE_WORK {
            trimmed_at = busy;
            trim();
        }
    }
}

#[expect(unsafe_code, reason = "neither nix nor rustix wraps malloc_trim")]
fn trim() {
    // SAFETY: it takes no pointer, locks each arena itself, and touches only free chunks.
    #[cfg(target_env = "gnu")]
    unsafe {
        nix::libc::malloc_trim(0)
    };
}
