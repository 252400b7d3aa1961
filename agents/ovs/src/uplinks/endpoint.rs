//! Asks the kernel which device has the tunnel endpoint's address.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use net_support::netlink::{Error, Link, Netlink};
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;

const INTERVAL: Duration = Duration::from_secs(5);
/// How long the loop waits for a fresh look. The kernel is slower only while it makes or removes
/// devices, and the last look then serves.
const PATIENCE: Duration = Duration::from_millis(50);
/// How many stacked devices are followed, as from a VLAN device to a bridge's internal port.
const MAX_DEPTH: usize = 4;

/// Where `local_ip` is.
#[derive(Debug, Clone)]
pub(crate) enum Endpoint {
    /// The kernel has not said, for this reason.
    Unread(String),
    Missing,
    On {
        device: Link,
        /// The devices that it is stacked on.
        lower: Vec<String>,
    },
}

/// Looks every few seconds, beside the loop.
#[derive(Debug)]
pub(crate) struct EndpointWatch {
    latest: watch::Receiver<Endpoint>,
    wanted: Arc<Notify>,
    _task: JoinSet<()>,
}

impl EndpointWatch {
    /// It ticks without an address too, as the uplinks are surveyed at each tick.
    pub(crate) fn start(local_ip: Option<IpAddr>) -> Self {
        let (looks, latest) = watch::channel(Endpoint::Unread("not looked for yet".into()));
        let (wanted, mut task) = (Arc::new(Notify::new()), JoinSet::new());
        let woken = Arc::clone(&wanted);
        task.spawn(async move {
            loop {
                looks.send_replace(look(local_ip).await);
                let _ = tokio::time::timeout(INTERVAL, woken.notified()).await;
            }
        });
        Self { latest, wanted, _task: task }
    }

    /// Waits for the next look. It is cancel safe.
    pub(crate) async fn tick(&mut self) {
        if self.latest.changed().await.is_err() {
            std::future::pending().await
        }
    }

    pub(crate) async fn refresh(&mut self) {
        self.latest.mark_unchanged();
        self.wanted.notify_one();
        let _ = tokio::time::timeout(PATIENCE, self.tick()).await;
    }

    pub(crate) fn latest(&self) -> Endpoint {
        self.latest.borrow().clone()
    }
}

async fn look(local_ip: Option<IpAddr>) -> Endpoint {
    let Some(address) = local_ip else { return Endpoint::Missing };
    match tokio::task::spawn_blocking(move || find(address)).await {
        Ok(Ok(endpoint)) => endpoint,
        Ok(Err(error)) => Endpoint::Unread(error.to_string()),
        Err(error) => Endpoint::Unread(error.to_string()),
    }
}

fn find(address: IpAddr) -> Result<Endpoint, Error> {
    let netlink = Netlink::open()?;
    let mut devices = Vec::new();
    for held in netlink.addresses()?.iter().filter(|it| it.cidr.addr() == address) {
        devices.extend(netlink.link_at(held.link)?);
    }
    // An address that has moved to a bridge is often left on its old device as well.
    let Some(device) = devices.into_iter().max_by_key(|device| device.has_carrier) else {
        return Ok(Endpoint::Missing);
    };
    let (mut lower, mut upper) = (Vec::new(), device.clone());
    // A veth's parent is its peer.
    while let Some(parent) = upper.parent.filter(|_| !upper.is_veth && lower.len() < MAX_DEPTH) {
        let Some(next) = netlink.link_at(parent)? else { break };
        lower.push(next.name.clone());
        upper = next;
    }
    Ok(Endpoint::On { device, lower })
}
