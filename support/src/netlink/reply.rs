//! The reply to one request, which may span many datagrams.

use std::io;

use rtnetlink::packet_core::{
    DoneBuffer, NLM_F_DUMP_INTR, NLMSG_DONE, NLMSG_ERROR, NLMSG_NOOP, NetlinkBuffer,
};

/// How often to ask for a dump that the kernel keeps marking as interrupted.
pub const DUMP_ATTEMPTS: usize = 5;

/// Splits a reply into its messages, and finds its end. It copies nothing and does no I/O.
#[derive(Debug, Default)]
pub struct Reply {
    is_interrupted: bool,
}

impl Reply {
    /// Passes each message of a datagram to `each`, header included. Returns whether the reply is
    /// complete.
    ///
    /// The kernel's refusal is an error. So is a dump during which the table changed, since that
    /// may lack entries: its kind is [`Interrupted`](io::ErrorKind::Interrupted), and it comes at
    /// the dump's end, so that the socket can take the next request.
    pub fn read(
        &mut self,
        mut datagram: &[u8],
        mut each: impl FnMut(NetlinkBuffer<&[u8]>),
    ) -> io::Result<bool> {
        while !datagram.is_empty() {
            let message = NetlinkBuffer::new_checked(datagram).map_err(io::Error::other)?;
            let length = (message.length() as usize).next_multiple_of(4);
            datagram = datagram.get(length..).unwrap_or_default();
            self.is_interrupted |= message.flags() & NLM_F_DUMP_INTR != 0;
            match message.message_type() {
                NLMSG_NOOP => {}
                // Both begin with an error code, which is 0 for success.
                NLMSG_DONE | NLMSG_ERROR => {
                    return match DoneBuffer::new_checked(message.payload()).map(|it| it.code()) {
                        Ok(code @ ..0) => Err(io::Error::from_raw_os_error(code.saturating_neg())),
                        _ if self.is_interrupted => Err(io::ErrorKind::Interrupted.into()),
                        _ => Ok(true),
                    };
                }
                _ => each(message),
            }
        }
        Ok(false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ENTRY: u16 = 0x100;

    fn message(kind: u16, flags: u16, payload: &[u8]) -> Vec<u8> {
        let length = (16 + payload.len() as u32).to_ne_bytes();
        let mut bytes =
            [&length[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], payload].concat();
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        bytes
    }

    #[test]
    fn a_dump_spans_datagrams_and_an_interrupted_one_fails_at_its_end() {
        for (flags, end) in [(0, Ok(true)), (NLM_F_DUMP_INTR, Err(io::ErrorKind::Interrupted))] {
            let (mut reply, mut seen) = (Reply::default(), Vec::<u8>::new());
            let mut read = |parts: &[Vec<u8>]| {
                reply.read(&parts.concat(), |it| seen.extend(it.payload())).map_err(|it| it.kind())
            };
            assert_eq!(read(&[message(ENTRY, 0, b"a"), message(ENTRY, flags, b"bc")]), Ok(false));
            assert_eq!(read(&[message(ENTRY, 0, b"d"), message(NLMSG_DONE, 0, &[0; 4])]), end);
            assert_eq!(seen, b"abcd");
        }
    }

    #[test]
    fn a_refusal_and_a_truncated_message_are_errors() {
        let read = |bytes: &[u8]| Reply::default().read(bytes, |_| panic!("there is no entry"));
        for kind in [NLMSG_ERROR, NLMSG_DONE] {
            let error = read(&message(kind, 0, &(-2i32).to_ne_bytes())).unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::NotFound);
        }
        assert!(read(&message(ENTRY, 0, b"abcdefgh")[..20]).is_err());
    }
}
