//! Writing the ports' rules, finding the ports whose rules the kernel refuses, and cutting connections.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use agent_pipeline::firewall::iptables::{
    MARK_BY_MAC, MARK_REVOKED, MAX_LARGE_SET_ENTRIES, Netfilter, Step, filters, standing,
};
use agent_pipeline::firewall::{Changes, Policy};
use net_support::Gather;
use neutron_types::PortId;
use tracing::{debug, error, warn};

use super::conntrack::Edit;
use super::{Error, Hybrid, Status, is_required, kernel};

/// Before each new try at a sweep: the kernel lets go of a deleted rule's set only after a moment.
const SWEEP_PAUSES: [Duration; 2] = [Duration::from_millis(50), Duration::from_millis(500)];

impl Hybrid {
    pub(super) async fn update(&mut self, policy: &Policy, changes: &Changes) -> Result<(), Error> {
        if let Some(mut netfilter) = self.netfilter.take() {
            let ports = netfilter.touched(policy, changes);
            match self.install(&mut netfilter, policy, &ports, changes).await {
                Ok(_) => self.netfilter = Some(netfilter),
                Err(error @ Error::Refused { .. }) => {
                    warn!(%error, "reading the kernel's rules again")
                }
                Err(error) => return Err(error),
            }
        }
        if self.netfilter.is_none() {
            self.unreviewed.extend(policy.ports().map(|(id, _)| id));
            self.rebuild(policy).await?;
        }
        self.update_nftables(policy).await;
        self.review(policy).await
    }

    async fn run_steps(&mut self, steps: &[Step]) -> Result<(), Error> {
        self.writes = self.writes.wrapping_add(steps.len());
        for step in steps {
            if let Step::Rules(_, script) = step {
                let commits = script.matches("\nCOMMIT\n").count() as u32;
                self.nftables.iptables_commits =
                    self.nftables.iptables_commits.wrapping_add(commits);
            }
        }
        self.kernel.run_steps(steps).await
    }

    pub(super) async fn compare(&mut self, policy: &Policy) -> Result<bool, Error> {
        let was_settled = self.netfilter.take().is_some();
        let repaired = self.rebuild(policy).await?;
        self.update_nftables(policy).await;
        if repaired || !was_settled {
            self.unreviewed.extend(policy.ports().map(|(id, _)| id));
        }
        self.review(policy).await?;
        Ok(repaired)
    }

    pub(super) async fn remove_unused(&mut self, policy: &Policy) -> Result<(), Error> {
        let mut pauses = SWEEP_PAUSES.into_iter();
        loop {
            if self.netfilter.is_none() {
                self.update(policy, &Changes::default()).await?;
            }
            let Some(mut netfilter) = self.netfilter.take_if(|_| self.needs_sweep) else {
                return Ok(());
            };
            match (self.run_steps(&netfilter.sweep(policy).steps).await, pauses.next()) {
                (Ok(()), _) => (self.netfilter, self.needs_sweep) = (Some(netfilter), false),
                (Err(Error::Refused { .. }), Some(pause)) => tokio::time::sleep(pause).await,
                (Err(error), _) => return Err(error),
            }
        }
    }

    /// Reads the kernel's rules, and installs every port. A batch of ports that the kernel refuses
    /// is halved until the ports at fault stand alone. Returns whether anything had to change.
    async fn rebuild(&mut self, policy: &Policy) -> Result<bool, Error> {
        let ipset = policy.settings().enable_ipset && is_required(policy);
        let none = Changes::default();
        let mut netfilter = self.read(ipset).await?;
        self.needs_sweep = true;
        let mut changed = self.install(&mut netfilter, policy, &[], &none).await?;
        let (accepted, refused) = self.by_refusal(policy);
        let mut batches: Vec<_> = refused.chunks(1).chain([&accepted[..]]).collect();
        let mut read_again = false;
        // A port that is refused alone is tried without NFLOG. If that helps, all ports go without.
        let mut on_trial: Option<Error> = None;
        while let Some(batch) = batches.pop() {
            match (self.install(&mut netfilter, policy, batch, &none).await, batch) {
                (Ok(some), _) => {
                    if let Some(error) = on_trial.take() {
                        warn!("iptables cannot log or sample packets: {error}");
                        self.is_silent = true;
                    }
                    changed |= some;
                    continue;
                }
                (Err(error @ Error::Refused { .. }), [_])
                    if !self.is_silent && on_trial.is_none() =>
                {
                    on_trial = Some(error);
                    batches.push(batch);
                }
                (Err(error @ Error::Refused { .. }), &[id]) => {
                    on_trial = None;
                    self.refuse(id, error.to_string());
                }
                (Err(Error::Refused { .. }), [_, _, ..]) => {
                    batches.extend(batch.chunks(batch.len().div_ceil(2)))
                }
                (Err(error), _) => return Err(error),
            }
            netfilter = self.read(ipset).await?.silent(self.is_silent || on_trial.is_some());
            read_again = true;
        }
        if read_again {
            // This changes nothing in the kernel. It records in the new `netfilter` which ports
            // have rules.
            self.install(&mut netfilter, policy, &self.by_refusal(policy).0, &none).await?;
        }
        self.netfilter = Some(netfilter);
        Ok(changed)
    }

    async fn read(&self, needs_ipset: bool) -> Result<Netfilter, Error> {
        Ok(self.kernel.read(needs_ipset).await?.silent(self.is_silent))
    }

    /// Returns whether the kernel had to change.
    async fn install(
        &mut self,
        netfilter: &mut Netfilter,
        policy: &Policy,
        ports: &[PortId],
        changes: &Changes,
    ) -> Result<bool, Error> {
        let plan = netfilter.plan(policy, ports, changes);
        self.unreviewed.extend(&plan.narrowed);
        self.unreviewed.extend(plan.widened.intersection(&self.with_revoked));
        mark_connections(netfilter, policy, &plan.review_first).await?;
        self.run_steps(&plan.steps).await?;
        let ports = ports.iter().filter_map(|&id| Some((id, filters(policy, policy.port(id)?))));
        let any_filtered = ports.clone().any(|(_, filtered)| filtered);
        let enabled = any_filtered && kernel::enable_bridge_netfilter()?;

        for set in &plan.overflowing {
            error!(
                set,
                limit = MAX_LARGE_SET_ENTRIES,
                "a remote group is too large: its other addresses match no rule"
            );
        }
        for (id, filtered) in ports {
            match plan.refused.iter().find(|(refused, _)| *refused == id) {
                Some((_, refusal)) => self.refuse(id, refusal.to_string()),
                None => drop(self.ports.insert(id, Status::Installed { filtered })),
            }
        }
        Ok(enabled || !plan.steps.is_empty())
    }

    async fn review(&mut self, policy: &Policy) -> Result<(), Error> {
        let Some(netfilter) = &self.netfilter else { return Ok(()) };
        let with_revoked = mark_connections(netfilter, policy, &self.unreviewed).await?;
        let reviewed = std::mem::take(&mut self.unreviewed);
        self.with_revoked.retain(|&id| !reviewed.contains(&id) && policy.port(id).is_some());
        self.with_revoked.extend(with_revoked);
        Ok(())
    }

    fn refuse(&mut self, port: PortId, reason: String) {
        debug!(%port, reason, "the port cannot be given its rules");
        self.ports.insert(port, Status::Refused(reason));
    }

    /// The ports behind Linux bridges, split into the accepted and the refused.
    pub(super) fn by_refusal(&self, policy: &Policy) -> (Vec<PortId>, Vec<PortId>) {
        let ports = policy.ports().filter(|(_, port)| port.has_linux_bridge).map(|(id, _)| id);
        ports.partition(|id| !matches!(self.ports.get(id), Some(Status::Refused(_))))
    }
}

/// Marks the connections that their port's rules no longer allow, and unmarks the allowed ones.
/// Returns the ports that have marked connections.
async fn mark_connections(
    netfilter: &Netfilter,
    policy: &Policy,
    ports: &BTreeSet<PortId>,
) -> Result<BTreeSet<PortId>, Error> {
    let zoned = |&id: &PortId| Some((netfilter.zone(id)?, (id, policy.port(id)?)));
    let ports: BTreeMap<_, _> = ports.iter().filter_map(zoned).gather();
    let (mut marked, mask) = (BTreeSet::new(), MARK_REVOKED | MARK_BY_MAC);
    if !ports.is_empty() {
        kernel::revise(&ports.keys().copied().gather(), |entry| {
            let (id, port) = ports.get(&entry.zone)?;
            let value = standing(policy, port, entry.mark, &entry.request);
            marked.extend((value != 0).then_some(*id));
            (entry.mark & mask != value).then_some(Edit::Mark { value, mask })
        })
        .await?;
    }
    Ok(marked)
}
