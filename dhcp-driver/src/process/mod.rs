//! Running programs: one-off commands, and daemons that outlive us.

mod daemon;
mod handle;
mod invocation;
mod program;
mod pulse;
mod supervised;

pub(crate) use daemon::Daemon;
pub(crate) use handle::{NotIdle, Process};
pub(crate) use invocation::Invocation;
pub(crate) use program::{MOST_CONNECTIONS, Program};
pub(crate) use supervised::{Respawn, Roster, Supervised, Supervisor};
