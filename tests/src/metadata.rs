//! A stand-in for Nova's metadata service.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use crate::node::Node;

/// Answers each request with its own head, in lower case, and keeps those.
pub struct MetadataService(Arc<Mutex<Vec<String>>>);

impl MetadataService {
    /// Listens at Nova's port on the node's loopback device.
    pub fn on(node: &Node) -> Self {
        let listener = node.netns().enter(|| TcpListener::bind("127.0.0.1:8775"));
        let listener = listener.expect("binding Nova's port");
        let heard = Arc::<Mutex<Vec<String>>>::default();
        let log = heard.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let lines = lines.take_while(|line| !line.is_empty());
                let head: String = lines.map(|line| line.to_lowercase() + "\n").collect();
                log.lock().expect("a list of requests").push(head.clone());
                let length = head.len();
                let _ = write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {length}\r\n\r\n{head}");
            }
        });
        Self(heard)
    }

    /// Whether any request's head has had this text.
    pub fn has_heard(&self, text: &str) -> bool {
        self.0.lock().expect("a list of requests").iter().any(|head| head.contains(text))
    }
}
