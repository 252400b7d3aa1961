//! Entry points for the targets in `fuzz/`.

use super::{
    Broken, Endpoint, Framer, Membership, Mirror, Options, Progress, Session, Shared, Target,
};
use crate::ovsdb::{DatabaseSpec, Replica, Tables};

/// A session's replica, all that it wrote, and the fault that ended it, if one did.
pub type Outcome<M> = (M, Vec<u8>, Option<String>);

/// Gives a [`Client`](crate::ovsdb::Client)'s session the results of its reads.
pub fn receive<'a>(
    reads: impl IntoIterator<Item = &'a [u8]>,
    max_message: usize,
) -> Outcome<Replica> {
    run(Replica::default(), None, reads, max_message)
}

/// The same for a session with a cluster's database named `db`.
pub fn receive_tables<'a>(
    spec: DatabaseSpec,
    reads: impl IntoIterator<Item = &'a [u8]>,
    max_message: usize,
) -> Outcome<Tables> {
    run(spec.tables, Some(Membership::Leader), reads, max_message)
}

fn run<'a, M: Mirror>(
    empty: M,
    membership: Option<Membership>,
    reads: impl IntoIterator<Item = &'a [u8]>,
    max_message: usize,
) -> Outcome<M> {
    let (endpoint, mut progress) = (Endpoint::Unix("unused".into()), Progress::default());
    let target = Target { database: "db".into(), servers: endpoint.clone().into(), membership };
    let shared = Shared::new(target, Options::default(), empty);
    let mut session = Session::new(&shared, &endpoint, &mut progress);
    let mut framer = Framer::new(max_message);
    let outcome = reads.into_iter().try_for_each(|read| {
        framer.buffer.extend_from_slice(read);
        while let Some(message) = framer.next()? {
            session.receive(&message)?;
        }
        Ok::<(), Broken>(())
    });
    let replica = shared.replica.borrow().clone();
    (replica, session.output.to_vec(), outcome.err().map(|fault| fault.to_string()))
}
