//! Ports of this host whose addresses l2population has announced as another port's or host's.
//!
//! The server's announcements carry no sequence number, and a thread that lost the broker publishes
//! its own when it has reconnected. So one from a port's last host, or from an address's last port,
//! can overwrite the right one on every host. The port's own host hears it too and knows better. It
//! reports the port up again, and the server's new announcement puts every host right.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use agent_rpc::notify::{FdbEntry, Notification};
use neutron_types::{NetworkId, PortId};

use crate::host::View;
use crate::host::port::{PortState, Presence};

/// If the port has really moved, the push that says so travels on another queue, and may come second.
const GRACE: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub(super) struct Disputes {
    /// When each port is to be reported. One that has been stays here as `None` until an
    /// announcement agrees with us, so a server that never does is asked only once.
    ports: BTreeMap<PortId, Option<Instant>>,
}

impl Disputes {
    /// Checks what every host has just been told against the ports that are bound here.
    pub(super) fn hear(&mut self, view: &View, notification: &Notification, now: Instant) {
        let Some(overlay) = &view.layout.overlay else { return };
        for (network, endpoint, entries) in announcements(notification) {
            let ids = view.world.peers.vlans_of(network).flat_map(|it| view.vlans.ports_on(it));
            for port in ids.filter_map(|id| view.record(id).found()) {
                let has = |ip| port.fixed_ips.iter().any(|fixed| fixed.ip == ip);
                let last = entries.iter().rfind(|entry| entry.mac == port.mac || has(entry.ip));
                let Some(entry) = last else { continue };
                if (entry.mac, endpoint) == (port.mac, overlay.local_ip) {
                    self.forget(port.id);
                } else if is_bound(view, port.id) {
                    self.ports.entry(port.id).or_insert(Some(now + GRACE));
                }
            }
        }
    }

    pub(super) fn forget(&mut self, port: PortId) {
        self.ports.remove(&port);
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.ports.values().flatten().min().copied()
    }

    /// The ports to report again, if they are up.
    pub(super) fn take_due(&mut self, view: &View) -> Vec<PortId> {
        let due = self
            .ports
            .iter_mut()
            .filter_map(|(&port, due)| due.take_if(|due| *due <= view.now()).map(|_| port));
        due.filter(|&port| is_bound(view, port)).collect()
    }
}

/// A router's or a migrating port may rightly be announced at another host.
fn is_bound(view: &View, port: PortId) -> bool {
    view.state(port).and_then(PortState::presence) == Some(Presence::Bound)
}

/// The addresses that a notification gives every host, by network and endpoint.
fn announcements(notification: &Notification) -> Vec<(NetworkId, IpAddr, &[FdbEntry])> {
    match notification {
        Notification::FdbAdd(message) if !message.direct => (message.networks.iter())
            .flat_map(|it| it.peers.iter().map(|peer| (it.id, peer.endpoint, &peer.entries[..])))
            .collect(),
        Notification::FdbUpdate(changes) => {
            changes.iter().map(|it| (it.network, it.endpoint, &it.after[..])).collect()
        }
        _ => Vec::new(),
    }
}
