//! Nova's end of `os-server-external-events`, which Neutron posts to.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::Value;
use socket2::SockRef;

use crate::namespace::Netns;

pub(super) const ADDRESS: &str = "127.0.0.1:8774";

pub(super) struct Events {
    listener: TcpListener,
    heard: Arc<Mutex<Vec<Value>>>,
}

impl Events {
    pub(super) fn listen(netns: &Netns) -> Self {
        let listener = netns.enter(|| TcpListener::bind(ADDRESS)).expect("listening as Nova");
        let heard = Arc::new(Mutex::new(Vec::new()));
        let (accepting, list) = (listener.try_clone().expect("sharing a socket"), heard.clone());
        thread::spawn(move || {
            while let Ok((client, _)) = accepting.accept() {
                let events = take(&client).expect("a request of Neutron's");
                list.lock().expect("the events").extend(events);
            }
        });
        Self { listener, heard }
    }

    /// How many times Neutron has said that a port is plugged.
    pub(super) fn plugs(&self, port: &str) -> usize {
        let is_plug = |event: &&Value| {
            event["name"] == "network-vif-plugged"
                && event["status"] == "completed"
                && event["tag"] == port
        };
        self.heard.lock().expect("the events").iter().filter(is_plug).count()
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        // This fails the blocked `accept`, which ends its thread.
        let _ = SockRef::from(&self.listener).shutdown(Shutdown::Both);
    }
}

fn take(mut client: &TcpStream) -> io::Result<Vec<Value>> {
    let (mut reader, mut length) = (BufReader::new(client), 0);
    for line in reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()) {
        if let Some(value) = line.to_lowercase().strip_prefix("content-length: ") {
            length = value.parse().map_err(io::Error::other)?;
        }
    }
    let mut body: Value = serde_json::from_reader(reader.take(length))?;
    let events = body["events"].as_array_mut().ok_or(io::ErrorKind::InvalidData)?;
    events.iter_mut().for_each(|event| event["code"] = 200.into());
    let (events, reply) = (events.clone(), body.to_string());
    let head = "HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nConnection: close";
    write!(client, "{head}\r\nContent-Length: {}\r\n\r\n{reply}", reply.len())?;
    Ok(events)
}
