//! A resolver on a lab host's loopback, and a guest's queries.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use hickory_proto::op::{Message, Query, ResponseCode};
use hickory_proto::rr::{Name, RData, Record, RecordType};
use neutron_lab::{Guest, Netns, PATIENCE, eventually, stretched};

/// The address of every name under `example.test`.
pub(crate) const OUTSIDE: &str = "192.0.2.0";
/// How many addresses `big.example.test` has. They fill more than the agent's send buffer.
pub(crate) const MANY: usize = 700;

/// It knows `example.test`, never answers a name that begins with `silent`, and fails `broken`.
pub(crate) struct Resolver {
    pub(crate) address: SocketAddr,
    asked: Arc<Mutex<Vec<String>>>,
}

impl Resolver {
    pub(crate) fn start(netns: &Netns) -> Self {
        let address: SocketAddr = "127.0.0.1:5353".parse().unwrap();
        let (udp, tcp) = netns
            .enter(|| (UdpSocket::bind(address).unwrap(), TcpListener::bind(address).unwrap()));
        let asked = Arc::<Mutex<Vec<String>>>::default();
        let log = asked.clone();
        thread::spawn(move || {
            let mut buffer = [0; 1500];
            while let Ok((length, peer)) = udp.recv_from(&mut buffer) {
                let query = Message::from_vec(&buffer[..length]);
                let name = query.as_ref().map(|it| it.queries[0].name.to_ascii());
                log.lock().unwrap().push(name.unwrap_or_else(|_| "no query".into()));
                let Some(answer) = query.ok().and_then(answer) else { continue };
                let answer = if answer.answers.len() > 1 { answer.truncate() } else { answer };
                udp.send_to(&answer.to_vec().unwrap(), peer).unwrap();
            }
        });
        thread::spawn(move || {
            for mut stream in tcp.incoming().flatten() {
                let query = read(&mut stream);
                write(&mut stream, &answer(query).unwrap());
            }
        });
        Self { address, asked }
    }

    /// The names that it has been asked over UDP.
    pub(crate) fn asked(&self) -> Vec<String> {
        self.asked.lock().unwrap().clone()
    }
}

fn answer(query: Message) -> Option<Message> {
    let name = query.queries[0].name.clone();
    let mut message = query.into_response();
    let (count, code) = match name.to_ascii().as_str() {
        text if text.starts_with("silent") => return None,
        text if text.starts_with("broken") => (0, ResponseCode::ServFail),
        "big.example.test." => (MANY, ResponseCode::NoError),
        text if text.ends_with(".example.test.") => (1, ResponseCode::NoError),
        _ => (0, ResponseCode::NXDomain),
    };
    message.metadata.response_code = code;
    let address = |n: usize| RData::from(IpAddr::from([192, 0, 2 + (n >> 8) as u8, n as u8]));
    message.add_answers((0..count).map(|n| Record::from_rdata(name.clone(), 300, address(n))));
    Some(message)
}

pub(crate) fn query(name: &str, kind: RecordType) -> Message {
    let mut message = Message::query();
    message.add_query(Query::query(Name::from_ascii(name).unwrap(), kind));
    message
}

pub(crate) fn socket(guest: &Guest, from: &str, server: &str) -> UdpSocket {
    let socket = guest.netns().enter(|| UdpSocket::bind((from, 0))).unwrap();
    socket.connect((server, 53)).unwrap();
    socket.set_read_timeout(Some(stretched(Duration::from_secs(1)))).unwrap();
    socket
}

/// Asks once for the IPv4 addresses of a name.
pub(crate) fn try_ask(socket: &UdpSocket, name: &str) -> Option<Message> {
    let (query, mut buffer) = (query(name, RecordType::A), [0; 1500]);
    socket.send(&query.to_vec().unwrap()).ok()?;
    loop {
        let length = socket.recv(&mut buffer).ok()?;
        let answer = Message::from_vec(&buffer[..length]).unwrap();
        if (answer.metadata.id, &answer.queries) == (query.metadata.id, &query.queries) {
            return Some(answer);
        }
    }
}

#[track_caller]
pub(crate) fn ask(socket: &UdpSocket, name: &str) -> Message {
    eventually(&format!("an answer about {name}"), || try_ask(socket, name))
}

/// Waits until a name has just these addresses, or else this error.
#[track_caller]
pub(crate) fn await_answer(socket: &UdpSocket, name: &str, expected: &str) {
    eventually(&format!("{name} to be {expected}"), || summary(&ask(socket, name)) == expected);
}

pub(crate) fn summary(answer: &Message) -> String {
    match answer.metadata.response_code {
        ResponseCode::NoError => {
            Vec::from_iter(answer.answers.iter().map(|it| it.data.to_string())).join(" ")
        }
        code => format!("{code:?}"),
    }
}

#[track_caller]
pub(crate) fn connect(guest: &Guest, server: &str) -> TcpStream {
    let address = SocketAddr::new(server.parse().unwrap(), 53);
    let stream = guest.netns().enter(|| TcpStream::connect_timeout(&address, PATIENCE)).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
}

pub(crate) fn write(stream: &mut TcpStream, message: &Message) {
    let bytes = message.to_vec().unwrap();
    stream.write_all(&[&(bytes.len() as u16).to_be_bytes(), &bytes[..]].concat()).unwrap();
}

#[track_caller]
pub(crate) fn read(stream: &mut TcpStream) -> Message {
    let mut length = [0; 2];
    stream.read_exact(&mut length).unwrap();
    let mut bytes = vec![0; u16::from_be_bytes(length).into()];
    stream.read_exact(&mut bytes).unwrap();
    Message::from_vec(&bytes).unwrap()
}
