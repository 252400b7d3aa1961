//! The `iptables_hybrid` firewall: keeps the kernel equal to what the policy compiles to.
//!
//! The switch drops a VIF's traffic until [`Hybrid::protection`] says that the VIF is safe, and
//! drops it again before [`Hybrid::sweep`] removes the VIF's rules. So no VIF is ever live without
//! rules.
//!
//! A host with another firewall driver needs this module too, for VIFs that are still behind a
//! Linux bridge. Unless iptables filters such a VIF, that host carries on when iptables fails.

mod chains;
mod conntrack;
mod error;
mod install;
mod kernel;
pub(crate) mod log;
mod netlink;
mod nftables;
mod ruleset;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use agent_pipeline::firewall::iptables::{Filters, Netfilter, filters, fragment_zone, has_rules};
use agent_pipeline::firewall::log::Event;
use agent_pipeline::firewall::{Changes, Driver, Policy, Settings};
use agent_runtime::Causes;
use neutron_types::{LocalVlan, PortId};
use tracing::{debug, warn};

use self::chains::Reporting;
pub use self::error::Error;
use self::kernel::{Kernel, within_deadline};
use self::ruleset::Ruleset;

/// How often to call [`Hybrid::tend`].
pub const TEND_INTERVAL: Duration = Duration::from_secs(1);

/// The least time between rechecks that other programs' changes bring about.
const RECHECK_PAUSE: Duration = Duration::from_secs(5);

/// What [`Hybrid::tend`] found.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Findings {
    /// For each network that had any since the last call, the packets that were dropped because
    /// they would have opened a connection beyond its share of the tracker.
    pub refused: BTreeMap<LocalVlan, u64>,
    /// Whether another program has changed rules, so that [`Hybrid::recheck`] should run now.
    pub needs_recheck: bool,
}

/// The kernel's rules and sets, as [`Hybrid::listing`] has read them.
#[derive(Debug)]
pub struct Listing {
    netfilter: Netfilter,
    writes: usize,
}

/// How far the kernel has a port's rules.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Protection<'a> {
    /// The kernel has the port's rules as the policy now gives them.
    Current,
    /// The kernel has rules for the port, but the latest update failed and may have changed them.
    Outdated,
    /// The kernel is not known to have the port's rules.
    Missing,
    /// The kernel refuses the port's rules, for this reason.
    Refused(&'a str),
}

impl Protection<'_> {
    /// Whether the port may carry traffic.
    pub fn is_safe(self) -> bool {
        matches!(self, Self::Current | Self::Outdated)
    }
}

#[derive(Debug)]
enum Status {
    Installed { filtered: bool },
    Refused(String),
}

/// What is known of iptables on a host that could do without it.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
enum IptablesUse {
    #[default]
    Unknown,
    /// iptables has no port's rules and no sets.
    Clear,
    /// iptables has such rules or sets, or may have.
    InUse,
    /// iptables is missing, or fails. Only [`Hybrid::recheck`] tries it again.
    Unusable,
}

/// The driver. Its futures may be dropped at any point, which counts as a failure.
#[derive(Debug, Default)]
pub struct Hybrid {
    kernel: Kernel,
    /// `None` until the kernel has been read, and again from the start of a change to its end.
    netfilter: Option<Netfilter>,
    nftables: Ruleset,
    /// Whether other programs have changed rules since a recheck was last asked for.
    has_foreign_changes: bool,
    recheck_asked_at: Option<Instant>,
    iptables: IptablesUse,
    ports: BTreeMap<PortId, Status>,
    /// The ports that may carry traffic whatever becomes of iptables.
    exempt: BTreeSet<PortId>,
    /// Whether the kernel refuses rules that log and sample packets, which must cut no traffic.
    is_silent: bool,
    /// The ports whose tracked connections must be checked against their rules.
    unreviewed: BTreeSet<PortId>,
    /// The ports that had cut connections when they were last reviewed.
    with_revoked: BTreeSet<PortId>,
    /// Whether a sweep could find anything.
    needs_sweep: bool,
    /// A count of the steps that it has run.
    writes: usize,
}

impl Hybrid {
    /// A driver that finds iptables and ipset on the `PATH`. It touches nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// A driver that runs `iptables-save`, `ipset` and the others from this directory.
    pub fn with_programs_in(directory: impl Into<PathBuf>) -> Self {
        Self { kernel: Kernel { programs: directory.into() }, ..Self::default() }
    }

    /// Shares out no more than this many entries of the connection tracker, however large it is.
    #[must_use]
    pub fn tracking_at_most(mut self, entries: u64) -> Self {
        self.nftables.capacity = Some(entries);
        self
    }

    /// Whether there is anything to [`tend`](Self::tend).
    pub fn has_bridges(&self) -> bool {
        !self.nftables.ports.is_empty()
    }

    /// Renews each network's share of the connection tracker. Call it every [`TEND_INTERVAL`].
    ///
    /// It runs no program. A minute after the last call, fixed rates take the shares' place.
    pub async fn tend(&mut self) -> Result<Findings, Error> {
        if !self.has_bridges() {
            return Ok(Findings::default());
        }
        let others = within_deadline(self.nftables.others_have_written()).await;
        self.has_foreign_changes |= others.map_err(Error::Nftables)?;
        let is_time = self.recheck_asked_at.is_none_or(|at| at.elapsed() >= RECHECK_PAUSE);
        let needs_recheck = self.has_foreign_changes && is_time;
        if needs_recheck {
            self.nftables.invalidate();
        }
        within_deadline(self.nftables.tend()).await.map_err(Error::Nftables)?;
        if needs_recheck {
            (self.has_foreign_changes, self.recheck_asked_at) = (false, Some(Instant::now()));
        }
        Ok(Findings { refused: std::mem::take(&mut self.nftables.refused), needs_recheck })
    }

    /// Reads which ports the kernel has filter chains for, and changes nothing in it.
    ///
    /// It fails only on a host whose own driver is `iptables_hybrid`. On any other, an iptables
    /// that cannot be read has no ports.
    pub async fn look(&mut self, settings: &Settings) -> Result<Filters, Error> {
        match self.kernel.read(false).await {
            Ok(mut netfilter) => {
                let found = netfilter.filters();
                let is_clear = netfilter.sweep(&Policy::new(settings.clone())).steps.is_empty();
                self.iptables = if is_clear { IptablesUse::Clear } else { IptablesUse::InUse };
                Ok(found)
            }
            Err(error) if is_hybrid_host(settings) => Err(error),
            Err(error) => {
                self.mark_unusable(&error);
                Ok(Filters::default())
            }
        }
    }

    /// How far the kernel has a port's rules.
    pub fn protection(&self, port: PortId) -> Protection<'_> {
        match self.ports.get(&port) {
            _ if self.exempt.contains(&port) => Protection::Current,
            None => Protection::Missing,
            Some(Status::Refused(reason)) => Protection::Refused(reason),
            Some(Status::Installed { .. }) if self.netfilter.is_none() => Protection::Outdated,
            Some(Status::Installed { .. }) => Protection::Current,
        }
    }

    /// Installs what `changes` call for, and cuts the connections that are no longer allowed.
    ///
    /// The first call adopts what the kernel has. No call removes the rules of a port that is not
    /// in the policy. A port whose rules the kernel refuses fails alone, and is not an error here.
    pub async fn apply(&mut self, policy: &Policy, changes: &Changes) -> Result<(), Error> {
        for id in changes.ports() {
            let port = policy.port(id);
            let waits = port.is_none_or(|port| {
                filters(policy, port)
                    || (port.has_linux_bridge && is_hybrid_host(policy.settings()))
            });
            if waits {
                self.exempt.remove(&id);
            } else {
                self.exempt.insert(id);
            }
            let bridged = port.filter(|port| port.has_linux_bridge);
            let filtered = bridged.map(|port| filters(policy, port));
            // The rules of an unfiltered port are no protection once the port is filtered.
            if matches!(
                (self.ports.get(&id), filtered),
                (_, None) | (Some(Status::Installed { filtered: false }), Some(true))
            ) {
                self.ports.remove(&id);
            }
        }
        self.needs_sweep |= !changes.is_empty();
        if !self.has_work(policy).await? {
            return Ok(());
        }
        let outcome = self.update(policy, changes).await;
        self.tolerate_failure(policy, outcome)
    }

    /// A failure blocks no port. [`tend`](Self::tend) tries again, and reports the error.
    async fn update_nftables(&mut self, policy: &Policy) {
        self.nftables.permitted_ethertypes.clone_from(&policy.settings().permitted_ethertypes);
        let Some(netfilter) = &self.netfilter else { return };
        for (id, port) in policy.ports().filter(|(_, port)| port.has_linux_bridge) {
            let zone = netfilter.zone(id).unwrap_or(fragment_zone(port.vlan));
            self.nftables.ports.insert(id, filters(policy, port).then_some((port.vlan, zone)));
        }
        let logged = policy.ports().filter(|(_, port)| port.logged.contains(Event::Drop));
        self.nftables.set_reporting(Reporting {
            is_sampled: policy.settings().samples_drops,
            log_limit: policy.settings().logging,
            logged: logged.filter(|(_, port)| filters(policy, port)).map(|(id, _)| id).collect(),
        });
        if self.nftables.is_behind()
            && let Err(error) = within_deadline(self.nftables.tend()).await
        {
            debug!(%error, "cannot update the nftables rules");
        }
    }

    /// Compares the kernel with the policy in full, and puts it right. Returns whether it had to.
    /// Ports that were refused get another chance.
    pub async fn recheck(&mut self, policy: &Policy) -> Result<bool, Error> {
        let tries_again = self.iptables == IptablesUse::Unusable && has_rules(policy);
        if !tries_again && !self.has_work(policy).await? {
            return Ok(false);
        }
        let outcome = self.compare(policy).await;
        if outcome.is_ok() {
            self.iptables = IptablesUse::InUse;
        }
        self.tolerate_failure(policy, outcome)
    }

    /// Reads the kernel's rules and sets, if it should have any. The driver is free meanwhile.
    pub fn listing(
        &self,
        policy: &Policy,
    ) -> Option<impl Future<Output = Result<Listing, Error>> + Send + use<>> {
        let ipset = policy.settings().enable_ipset && is_required(policy);
        let (kernel, writes) = (self.kernel.clone(), self.writes);
        let read = async move { Ok(Listing { netfilter: kernel.read(ipset).await?, writes }) };
        (self.iptables == IptablesUse::InUse).then_some(read)
    }

    /// Whether [`recheck`](Self::recheck) would find rules or sets to put right. A listing that the
    /// driver's own changes have overtaken cannot tell.
    pub fn differs(&self, policy: &Policy, listing: Listing) -> Option<bool> {
        (listing.writes == self.writes).then(|| {
            let mut netfilter = listing.netfilter.silent(self.is_silent);
            !netfilter
                .plan(policy, &self.by_refusal(policy).0, &Changes::default())
                .steps
                .is_empty()
        })
    }

    /// Removes the rules of every port that is not in the policy, and the sets that no rule uses.
    ///
    /// Call it only once the policy is complete, and the switch drops those ports' traffic.
    pub async fn sweep(&mut self, policy: &Policy) -> Result<(), Error> {
        if !self.has_work(policy).await? {
            return Ok(());
        }
        let outcome = self.remove_unused(policy).await;
        self.nftables
            .ports
            .retain(|&id, _| policy.port(id).is_some_and(|port| port.has_linux_bridge));
        self.update_nftables(policy).await;
        if outcome.is_ok() && !has_rules(policy) {
            (self.iptables, self.netfilter) = (IptablesUse::Clear, None);
        }
        self.tolerate_failure(policy, outcome)
    }

    /// Whether there is any reason to run iptables.
    async fn has_work(&mut self, policy: &Policy) -> Result<bool, Error> {
        if is_required(policy) || (has_rules(policy) && self.iptables != IptablesUse::Unusable) {
            self.iptables = IptablesUse::InUse;
        } else if self.iptables == IptablesUse::Unknown {
            self.look(policy.settings()).await?;
        }
        Ok(self.iptables == IptablesUse::InUse)
    }

    /// A failure is an error only where ports depend on iptables for their filters.
    fn tolerate_failure<T: Default>(
        &mut self,
        policy: &Policy,
        outcome: Result<T, Error>,
    ) -> Result<T, Error> {
        match outcome {
            Err(error) if !is_required(policy) => {
                self.mark_unusable(&error);
                Ok(T::default())
            }
            outcome => outcome,
        }
    }

    fn mark_unusable(&mut self, error: &Error) {
        let is_absent =
            matches!(error, Error::Run { source, .. } if source.kind() == io::ErrorKind::NotFound);
        if self.iptables != IptablesUse::Unusable && !is_absent {
            warn!("cannot tend the iptables rules of VIFs behind Linux bridges: {}", Causes(error));
        }
        (self.iptables, self.netfilter) = (IptablesUse::Unusable, None);
        self.nftables.ports.clear();
    }

    /// Whether the kernel has refused NFLOG rules, so that no packet is logged or sampled.
    pub fn is_silent(&self) -> bool {
        self.is_silent
    }

    /// The ports whose verdicts should be logged, and are not.
    pub fn unlogged<'a>(&'a self, policy: &'a Policy) -> impl Iterator<Item = PortId> + 'a {
        let wanted = policy.ports().filter(|(_, it)| filters(policy, it) && !it.logged.is_empty());
        wanted.filter(|_| self.is_silent).map(|(id, _)| id)
    }
}

fn is_hybrid_host(settings: &Settings) -> bool {
    settings.driver == Driver::Hybrid && settings.enable_security_group
}

/// Whether the host cannot do without iptables.
fn is_required(policy: &Policy) -> bool {
    is_hybrid_host(policy.settings()) || policy.ports().any(|(_, port)| filters(policy, port))
}
