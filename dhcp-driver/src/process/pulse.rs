//! Telling a daemon that runs but does not answer from one that has nothing to do.
//!
//! Only `/proc` is read. A request of our own would be logged by dnsmasq, and lost in a flood.

use std::fs;

use super::handle::{shows_stop, sleep_count};
use super::{Process, Program};

/// DNS, DHCP and DHCPv6.
const SERVICE_PORTS: [u16; 3] = [53, 67, 547];

/// What earlier looks at one process have seen.
#[derive(Default)]
pub(super) struct Pulse {
    /// How often it had gone to sleep.
    sleeps: String,
    /// The counters of its namespace's devices.
    traffic: String,
    /// While requests wait for it, how many datagrams have been read in its namespace.
    backlog: Option<u64>,
}

impl Pulse {
    /// Whether requests were waiting at the last look.
    pub(super) fn has_backlog(&self) -> bool {
        self.backlog.is_some()
    }

    /// Whether the process is stopped, or has left requests unread since the last look.
    pub(super) fn is_absent(&mut self, process: &Process) -> bool {
        let status = process.detail("status");
        if shows_stop(&status) {
            return true;
        }
        if process.program != Program::Dnsmasq {
            return false;
        }
        let before = self.backlog.take();
        if replace(&mut self.sleeps, sleep_count(&status).into()) {
            return false;
        }
        // The table of sockets is slow to read, so an idle network is spared that.
        let has_traffic = replace(&mut self.traffic, process.detail("net/dev"));
        if (has_traffic || before.is_some()) && has_unread_requests(process) {
            // Under a flood it never sleeps either, but it does read.
            self.backlog =
                datagrams_read(&process.detail("net/snmp"), &process.detail("net/snmp6"));
        }
        self.backlog.is_some() && self.backlog == before
    }
}

/// Returns whether the value has changed.
fn replace(value: &mut String, new: String) -> bool {
    std::mem::replace(value, new) != *value
}

fn has_unread_requests(process: &Process) -> bool {
    let tables = process.detail("net/udp") + &process.detail("net/udp6");
    let unread = Vec::from_iter(tables.lines().filter_map(unread_socket));
    let descriptors = fs::read_dir(format!("/proc/{}/fd", process.pid)).into_iter().flatten();
    let mut files = descriptors.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
    !unread.is_empty()
        && files.any(|file| unread.iter().any(|socket| file.as_os_str() == &**socket))
}

/// For a line of `/proc/net/udp` that shows waiting requests, the socket's name among open files.
fn unread_socket(line: &str) -> Option<String> {
    let [_, local, _, _, queues, _, _, _, _, inode, ..] =
        Vec::from_iter(line.split_whitespace())[..]
    else {
        return None;
    };
    let port = u16::from_str_radix(local.split_once(':')?.1, 16).ok()?;
    let unread = u64::from_str_radix(queues.split_once(':')?.1, 16).ok()?;
    (unread > 0 && SERVICE_PORTS.contains(&port)).then(|| format!("socket:[{inode}]"))
}

/// Linux counts a datagram as received only once a process has read it.
fn datagrams_read(snmp: &str, snmp6: &str) -> Option<u64> {
    let count = |text: &str, name| {
        let mut rows = text.lines().filter_map(|line| line.strip_prefix(name));
        rows.find_map(|row| row.split_whitespace().next()?.parse::<u64>().ok())
    };
    Some(count(snmp, "Udp:")?.wrapping_add(count(snmp6, "Udp6InDatagrams").unwrap_or(0)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_waiting_requests_count() {
        let line = |port, queue| {
            format!(
                "  7: 00000000:{port} 00000000:0000 07 00000000:{queue} 00:00000000 00000000 0 0 91 2"
            )
        };
        assert_eq!(unread_socket(&line("0043", "00000900")).as_deref(), Some("socket:[91]"));
        assert_eq!(unread_socket(&line("0043", "00000000")), None);
        assert_eq!(unread_socket(&line("C001", "00000900")), None);

        let snmp = "Udp: InDatagrams NoPorts\nUdp: 5 1\nUdpLite: InDatagrams\nUdpLite: 0\n";
        assert_eq!(datagrams_read(snmp, "Udp6InDatagrams    \t2\n"), Some(7));
        assert_eq!(datagrams_read(snmp, ""), Some(5));
    }
}
