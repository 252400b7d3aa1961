//! Having a running dnsmasq lease each new port its address, as the lease file does at a start.
//!
//! dnsmasq ignores a REBIND or INIT-REBOOT from a client that it has no lease for, such as another
//! server's client. `--dhcp-authoritative` would cure that, but makes servers refuse each other's
//! clients.

use std::net::IpAddr;
use std::sync::Arc;

use super::{Instance, client, file, leases};
use crate::Error;
use crate::host::Device;
use crate::netns::Namespace;
use crate::process::Process;

/// dnsmasq rewrites its whole lease file for each lease, so a pass waits for no more than this many.
const WITHIN_A_PASS: usize = 4 * client::AT_ONCE;

/// The work of giving one dnsmasq the leases that it lacks.
pub(crate) struct Enrolment {
    instance: Arc<Instance>,
    device: Device,
    process: Arc<Process>,
    /// How many it lacked before the last batch.
    lacked: usize,
}

impl Enrolment {
    pub(super) fn new(instance: Arc<Instance>, device: Device, process: Arc<Process>) -> Self {
        Self { instance, device, process, lacked: usize::MAX }
    }

    /// Enrols the ports of this `host` file, or hands the work back if they are many.
    pub(super) async fn finish_if_short(
        mut self,
        host: &str,
        namespace: &Namespace,
    ) -> Result<Option<Self>, Error> {
        // A file that is being rewritten can only seem to lack more than it does.
        let held = self.instance.read(file::LEASES)?;
        match leases::lacking(&held, host, &self.instance.pool).len() {
            0 => {}
            1..=WITHIN_A_PASS => while self.send_batch(host, namespace).await? {},
            _ => return Ok(Some(self)),
        }
        Ok(None)
    }

    /// Enrols some more ports, and waits for dnsmasq. Returns whether any may be left.
    pub(crate) async fn advance(&mut self) -> Result<bool, Error> {
        let host = self.instance.read(file::HOST)?;
        let has_more = self.send_batch(&host, &Namespace::require(self.instance.network)?).await?;
        Ok(has_more && self.process.when_idle(|| ()).await.is_ok())
    }

    async fn send_batch(&mut self, host: &str, namespace: &Namespace) -> Result<bool, Error> {
        let (instance, process) = (&self.instance, &self.process);
        let Ok(held) = process.when_idle(|| instance.read(file::LEASES)).await else {
            return Ok(false);
        };
        let mut lacking = leases::lacking(&held?, host, &instance.pool);
        // An operator's configuration can make dnsmasq refuse these requests.
        let is_refused = std::mem::replace(&mut self.lacked, lacking.len()) <= lacking.len();
        if lacking.is_empty() || is_refused {
            return Ok(false);
        }
        lacking.truncate(client::AT_ONCE);
        let device = self.device.clone();
        let addresses = lacking.iter().map(|&(_, address)| IpAddr::V4(address));
        let relayed = Vec::from_iter(
            addresses.filter(|&it| client::neighbour(&device.addresses, it).is_none()),
        );
        namespace.enter(move || client::request(&device, &lacking)).await?;
        // In a relayed subnet the lease has an end, and would pass for one that the guest took.
        if !relayed.is_empty()
            && let Ok(held) = process.when_idle(|| instance.read(file::LEASES)).await
        {
            instance.keep_history(instance.history(&held?, &relayed));
        }
        Ok(self.lacked > client::AT_ONCE)
    }
}
