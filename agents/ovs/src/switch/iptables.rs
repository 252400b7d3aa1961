//! The periodic care of the iptables firewall.

use std::time::Duration;

use agent_pipeline::firewall::{Changes, Policy};
use agent_runtime::Causes;
use tokio::time::{Instant, sleep_until};
use tracing::warn;

use crate::Error;
use crate::host::Host;
use crate::hybrid::{Hybrid, TEND_INTERVAL};
use crate::tools::metrics::Instruments;

/// Not every change to iptables or its sets is announced, and reading them takes several subprocesses.
const CHECK_INTERVAL: Duration = Duration::from_secs(60);

pub(crate) struct Iptables {
    pub(super) driver: Hybrid,
    /// Whether it has been written since the start.
    is_adopted: bool,
    next_check: Instant,
    next_tending: Instant,
    /// Why it could not be tended last time, so that a lasting failure is logged once.
    tending_fault: Option<String>,
    instruments: Instruments,
}

impl Iptables {
    pub(super) fn new(instruments: Instruments) -> Self {
        Self {
            driver: Hybrid::new(),
            is_adopted: false,
            next_check: Instant::now() + CHECK_INTERVAL,
            next_tending: Instant::now(),
            tending_fault: None,
            instruments,
        }
    }

    pub(super) async fn write(&mut self, policy: &Policy, changes: &Changes) -> Result<(), Error> {
        self.driver.apply(policy, changes).await?;
        self.is_adopted = true;
        Ok(())
    }

    /// Waits until there is something to [`maintain`](Self::maintain). A host that has no VIF behind
    /// a Linux bridge need not wake to tend them.
    pub(super) async fn due(&self) {
        let tending = self.driver.has_bridges().then_some(self.next_tending);
        sleep_until(tending.map_or(self.next_check, |due| due.min(self.next_check))).await;
    }

    /// Returns whether it read the rules again, after which any port may have gained or lost its
    /// protection.
    pub(super) async fn maintain(&mut self, host: &Host) -> bool {
        let now = Instant::now();
        let mut needs_recheck = self.next_check <= now;
        if needs_recheck {
            self.next_check = now + CHECK_INTERVAL;
        }
        if self.next_tending <= now {
            self.next_tending = now + TEND_INTERVAL;
            needs_recheck |= self.tend(host).await;
        }
        needs_recheck && self.recheck(host.policy()).await
    }

    /// Renews the networks' shares of the connection tracker. Returns whether another program has
    /// changed the rules.
    async fn tend(&mut self, host: &Host) -> bool {
        let outcome = self.driver.tend().await;
        let fault = outcome.as_ref().err().map(|error| Causes(error).to_string());
        if let Some(fault) = fault.as_ref().filter(|_| fault != self.tending_fault) {
            warn!("{fault}");
        }
        self.tending_fault = fault;
        let findings = outcome.unwrap_or_default();
        for (vlan, count) in findings.refused {
            if let Some(network) = host.network_on(vlan) {
                self.instruments.refusals.record(network, count);
            }
        }
        findings.needs_recheck
    }

    /// Puts right what others have done to the rules. Returns whether it read them.
    pub(super) async fn recheck(&mut self, policy: &Policy) -> bool {
        if !self.is_adopted {
            return false;
        }
        match self.driver.recheck(policy).await {
            Ok(false) => {}
            Ok(true) => {
                self.instruments.repairs.add("iptables", 1);
                warn!("repaired iptables rules or ipsets that were deleted or altered");
            }
            Err(error) => warn!("cannot check iptables: {}", Causes(&error)),
        }
        true
    }

    /// The ports that go without their logging, as `status` names them.
    pub(crate) fn unlogged(&self, policy: &Policy) -> Vec<(String, String)> {
        let cause = "iptables refuses its NFLOG rules, so its packets are not logged";
        self.driver.unlogged(policy).map(|id| (format!("port {id}"), cause.into())).collect()
    }

    /// The driver, once the rules are its own.
    pub(crate) fn adopted(&self) -> Option<&Hybrid> {
        self.is_adopted.then_some(&self.driver)
    }
}
