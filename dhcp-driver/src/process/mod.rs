//! Running programs: one-off commands, and daemons that outlive us.

mod daemon;
mod handle;
mod invocation;
mod supervised;

pub(crate) use daemon::{Daemon, Program};
pub(crate) use handle::{NotIdle, Process};
pub(crate) use invocation::Invocation;
pub(crate) use supervised::{Respawn, Supervised, Supervisor};
