//! Netfilter's netlink socket.
//!
//! Attributes are read in place. A dump can have a million entries, of which few matter, and
//! `netlink-packet-netfilter` would allocate for every attribute of each.

use std::io;

use net_support::netlink::{DUMP_ATTEMPTS, Reply};
use nix::libc;
use nix::sys::socket::setsockopt;
use nix::sys::socket::sockopt::{RcvBufForce, SndBufForce};
use rtnetlink::packet_core::{DefaultNla, Emitable, NLA_HEADER_SIZE, NetlinkHeader, NlasIterator};
use rtnetlink::sys::protocols::NETLINK_NETFILTER;
use rtnetlink::sys::{AsyncSocket, AsyncSocketExt, TokioSocket};

/// The family, version and resource id that follow a netfilter message's header.
pub(super) const PREAMBLE: usize = 4;
/// The kernel sends a dump in pieces of at most 32 KiB.
const BUFFER: usize = 32 << 10;

#[derive(derive_more::Debug)]
#[debug("Netlink {{ .. }}")]
pub(super) struct Netlink {
    socket: TokioSocket,
    buffer: Vec<u8>,
}

impl Netlink {
    pub(super) fn open() -> io::Result<Self> {
        Ok(Self {
            socket: TokioSocket::new(NETLINK_NETFILTER)?,
            buffer: Vec::with_capacity(BUFFER),
        })
    }

    /// Sends a request, and shows `each` the body of every answer before the last.
    pub(super) async fn exchange(
        &mut self,
        request: &[u8],
        mut each: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        if request.len() > BUFFER {
            // Without the privilege for this, the usual size may still do.
            let _ = setsockopt(self.socket.socket_ref(), SndBufForce, &request.len());
        }
        self.socket.send(request).await?;
        let mut reply = Reply::default();
        while !reply.read(self.receive().await?, |message| each(message.payload()))? {}
        Ok(())
    }

    /// Waits for a datagram: an answer, or one that the kernel sends unasked.
    pub(super) async fn receive(&mut self) -> io::Result<&[u8]> {
        self.buffer.clear();
        self.socket.recv(&mut self.buffer).await?;
        Ok(&self.buffer)
    }

    /// Lets so many bytes of datagrams wait. Without the privilege for this, the usual size may do.
    pub(super) fn set_backlog(&self, bytes: usize) {
        let _ = setsockopt(self.socket.socket_ref(), RcvBufForce, &bytes);
    }

    /// Folds a dump's entries into a `T`. A dump that the kernel marks as interrupted may lack
    /// entries, so it is repeated with a fresh `T`.
    pub(super) async fn dump<T: Default>(
        &mut self,
        request: &[u8],
        mut fold: impl FnMut(&mut T, &[u8]),
    ) -> io::Result<T> {
        for _ in 0..DUMP_ATTEMPTS {
            let mut folded = T::default();
            match self.exchange(request, |body| fold(&mut folded, body)).await {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result.map(|()| folded),
            }
        }
        Err(io::ErrorKind::Interrupted.into())
    }
}

fn emit(part: &impl Emitable) -> Vec<u8> {
    let mut bytes = vec![0; part.buffer_len()];
    part.emit(&mut bytes);
    bytes
}

pub(super) fn message(kind: u16, flags: libc::c_int, family: u8, attributes: &[u8]) -> Vec<u8> {
    let mut header = NetlinkHeader::default();
    header.length = (header.buffer_len() + PREAMBLE + attributes.len()) as u32;
    (header.message_type, header.flags) = (kind, (libc::NLM_F_REQUEST | flags) as u16);
    [&emit(&header)[..], &[family, 0, 0, 0], attributes].concat()
}

/// Addresses a message to one of its subsystem's resources.
pub(super) fn for_resource(mut message: Vec<u8>, id: u16) -> Vec<u8> {
    let end = NetlinkHeader::default().buffer_len() + PREAMBLE;
    message[end - 2..end].copy_from_slice(&id.to_be_bytes());
    message
}

pub(super) fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    emit(&DefaultNla::new(kind, value.into()))
}

pub(super) fn find(attributes: &[u8], wanted: u16) -> Option<&[u8]> {
    find_all(attributes, wanted).next()
}

pub(super) fn find_all(attributes: &[u8], wanted: u16) -> impl Iterator<Item = &[u8]> {
    let found = NlasIterator::new(attributes).flatten().filter(move |it| it.kind() == wanted);
    found.filter_map(|it| it.into_inner().get(NLA_HEADER_SIZE..it.length().into()))
}

pub(super) fn fixed<const N: usize>(attributes: &[u8], wanted: u16) -> Option<[u8; N]> {
    find(attributes, wanted)?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use rtnetlink::sys::protocols::NETLINK_USERSOCK;

    use super::*;

    /// Dumps from a stand-in for the kernel, which interrupts so many attempts. The entries are the
    /// number of the attempt that sent them.
    async fn dump_after(interruptions: usize) -> io::Result<Vec<u8>> {
        let [mut kernel, socket] = [(); 2].map(|()| TokioSocket::new(NETLINK_USERSOCK).unwrap());
        socket.socket_ref().connect(&kernel.socket_mut().bind_auto().unwrap()).unwrap();
        let serve = async {
            for attempt in 0..DUMP_ATTEMPTS {
                let (_, client) = kernel.recv_from_full().await.unwrap();
                let flags = if attempt < interruptions { libc::NLM_F_DUMP_INTR } else { 0 };
                let entry = message(0x100, flags, 0, &[attempt as u8; 4]);
                kernel.send_to(&entry, &client).await.unwrap();
                kernel
                    .send_to(&message(libc::NLMSG_DONE as u16, 0, 0, &[]), &client)
                    .await
                    .unwrap();
            }
            tokio::time::sleep(Duration::from_secs(60)).await;
        };
        let mut netlink = Netlink { socket, buffer: Vec::with_capacity(BUFFER) };
        let request = message(0x101, libc::NLM_F_DUMP, 0, &[]);
        tokio::select! {
            dumped = netlink.dump(&request, |all: &mut Vec<u8>, body| all.push(body[PREAMBLE])) => dumped,
            () = serve => panic!("the dump is repeated too often"),
        }
    }

    #[tokio::test]
    async fn an_interrupted_dump_is_repeated_and_its_entries_are_forgotten() {
        for interruptions in 0..DUMP_ATTEMPTS {
            assert_eq!(dump_after(interruptions).await.unwrap(), [interruptions as u8]);
        }
    }

    #[tokio::test]
    async fn a_dump_that_is_always_interrupted_fails() {
        let error = dump_after(DUMP_ATTEMPTS).await.unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::Interrupted);
    }
}
