//! The service manager's end of `sd_notify`.

use std::os::unix::net::UnixDatagram;
use std::path::Path;

use crate::wait::{PATIENCE, eventually};

/// A socket for a daemon's `NOTIFY_SOCKET`.
pub struct NotifySocket(UnixDatagram);

impl NotifySocket {
    /// Listens at `path`.
    pub fn bind(path: &Path) -> Self {
        let socket = UnixDatagram::bind(path).expect("binding a socket");
        socket.set_read_timeout(Some(PATIENCE)).expect("setting a timeout");
        Self(socket)
    }

    /// Waits for a notification such as `READY=1`, passing over any others.
    #[track_caller]
    pub fn hear(&self, expected: &str) {
        eventually(expected, || {
            let mut buffer = [0; 256];
            let length = self.0.recv(&mut buffer);
            length.is_ok_and(|length| buffer[..length].starts_with(expected.as_bytes()))
        });
    }
}
