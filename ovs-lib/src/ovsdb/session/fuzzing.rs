//! Entry points for the targets in `fuzz/`.

use super::{Endpoint, Error, Framer, Options, Replica, Session, Shared};

/// Gives a session the results of its reads. Returns its replica, all that it wrote, and the
/// fault that ended it, if one did.
pub fn receive<'a>(
    reads: impl IntoIterator<Item = &'a [u8]>,
    max_message: usize,
) -> (Replica, Vec<u8>, Option<Error>) {
    let shared = Shared::new(Endpoint::Unix("unused".into()), Options::default());
    let (mut session, mut framer) = (Session::new(&shared), Framer::new(max_message));
    let outcome = reads.into_iter().try_for_each(|read| {
        framer.buffer.extend_from_slice(read);
        while let Some(message) = framer.next()? {
            session.receive(&message)?;
        }
        Ok(())
    });
    let replica = shared.replica.borrow().clone();
    (replica, session.output.to_vec(), outcome.err())
}
