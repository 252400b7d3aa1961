//! DNS and TCP clients that send exactly what a test asks for.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream, UdpSocket};

use neutron_lab::dhcp::SILENCE;
use neutron_lab::{Guest, PATIENCE};

fn question(name: &str) -> Vec<u8> {
    let mut message = vec![0, 7, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    for label in name.split('.') {
        message.extend([label.len() as u8].iter().chain(label.as_bytes()));
    }
    message.extend([0, 0, 1, 0, 1]);
    message
}

fn answer(message: &[u8]) -> Option<String> {
    let address = Ipv4Addr::from(*message.last_chunk::<4>()?);
    (message.get(7) == Some(&1)).then(|| address.to_string())
}

/// The one IPv4 address of a name, asked over UDP.
pub(crate) fn resolve(guest: &Guest, server: &str, name: &str) -> Option<String> {
    let socket = guest.netns().enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    socket.set_read_timeout(Some(SILENCE)).unwrap();
    socket.send_to(&question(name), (server, 53)).unwrap();
    let mut reply = [0; 512];
    let length = socket.recv(&mut reply).ok()?;
    answer(&reply[..length])
}

pub(crate) fn connect(guest: &Guest, address: &str) -> Option<TcpStream> {
    let address = address.parse().unwrap();
    let stream =
        guest.netns().enter(|| TcpStream::connect_timeout(&address, PATIENCE / 12)).ok()?;
    stream.set_read_timeout(Some(PATIENCE / 6)).unwrap();
    Some(stream)
}

/// As [`resolve`], over a connection that stays open.
pub(crate) fn resolve_over(stream: &mut TcpStream, name: &str) -> Option<String> {
    let question = question(name);
    stream.write_all(&[&[0, question.len() as u8], &question[..]].concat()).ok()?;
    let mut length = [0; 2];
    stream.read_exact(&mut length).ok()?;
    let mut reply = vec![0; u16::from_be_bytes(length).into()];
    stream.read_exact(&mut reply).ok()?;
    answer(&reply)
}
