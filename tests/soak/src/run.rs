//! A run: rounds of churn and faults, with the cloud settled and checked after each.

use std::panic::resume_unwind;
use std::thread;
use std::time::{Duration, Instant};

use crate::fault;
use crate::invariant::growth::Growth;
use crate::invariant::{Verdict, fresh_start, leases, policy, recovery, services, status, steady};
use crate::model::{Action, HOSTS, HostId};
use crate::plan::faults::{Fault, Process};
use crate::plan::{Episode, Planner, Round};
use crate::site::{Setup, Site};
use crate::tenant::Tenant;

#[derive(Clone, Copy)]
pub(crate) enum Length {
    Rounds(usize),
    /// This long, and until every kind of move and fault has occurred.
    AtLeast(Duration),
}

/// Unwinds with the violation if there is one, since that is what makes the lab keep its logs.
pub(crate) fn run(planner: Planner, length: Length, setup: Setup) {
    println!("Starting the cloud");
    let site = Site::boot(setup);
    let mut run = Run { site: &site, tenant: Tenant::new(&site), round: 0, step: 0, plugs: 0 };
    let verdict =
        run.all(planner, length).inspect_err(|violation| run.note(format_args!("{violation}")));
    if let Err(violation) = site.first_noted().and(verdict) {
        site.save_state();
        resume_unwind(Box::new(violation));
    }
}

struct Run<'a> {
    site: &'a Site,
    tenant: Tenant<'a>,
    round: usize,
    /// How many actions and faults have begun.
    step: usize,
    /// How many ports were plugged or unplugged since the streams were last audited.
    plugs: usize,
}

impl Run<'_> {
    fn all(&mut self, planner: Planner, length: Length) -> Verdict {
        let site = self.site;
        recovery::check(site)?;
        let (mut growth, start) = (Growth::new(site), Instant::now());
        for round in planner {
            self.round = round.number;
            round.episodes.iter().try_for_each(|episode| site.note(self.episode(episode)))?;
            self.settle(&mut growth)?;
            let is_last = match length {
                Length::Rounds(rounds) => round.number >= rounds,
                Length::AtLeast(time) => start.elapsed() >= time && round.has_covered_every_kind(),
            };
            if is_last {
                return self.finish(&round, &growth, start);
            }
            round.fresh_start.into_iter().try_for_each(|host| self.fresh_start(host))?;
        }
        Ok(())
    }

    /// Each fault ends on a thread of its own, because an action may have to wait for that.
    fn episode(&mut self, episode: &Episode) -> Verdict {
        episode.before.iter().try_for_each(|action| self.perform(action))?;
        let site = self.site;
        thread::scope(|scope| {
            let mut endings = Vec::new();
            for &(fault, time) in &episode.faults {
                self.step += 1;
                self.note(format_args!("{fault:?} for {time:?}"));
                if let Fault::Kill(Process::Switch(host)) = fault {
                    self.plugs += self.tenant.model.served_by(host);
                }
                let end = fault::cause(site, fault, time);
                endings.push(scope.spawn(move || {
                    end().inspect(|()| site.journal.note(format_args!("    {fault:?} is over")))
                }));
            }
            let churn = episode.during.iter().try_for_each(|action| self.perform(action));
            let ended = endings.into_iter().map(|thread| thread.join());
            ended.map(|it| it.unwrap_or_else(|panic| resume_unwind(panic))).fold(churn, Result::and)
        })
    }

    fn perform(&mut self, action: &Action) -> Verdict {
        self.step += 1;
        self.note(format_args!("{action:?}"));
        self.plugs += match action {
            Action::AddGuest(..) | Action::RemoveGuest { .. } => 1,
            Action::Nova(..) | Action::AddNetwork(..) | Action::RemoveNetwork(_) => 2,
            _ => 0,
        };
        self.tenant.perform(action);
        self.site.note(self.site.traffic.verdict())
    }

    fn settle(&mut self, growth: &mut Growth) -> Verdict {
        let (site, model, start) = (self.site, &self.tenant.model, Instant::now());
        site.note(status::check(site, &self.tenant))?;
        site.note(recovery::check(site))?;
        site.note(policy::check(site, model).map(|(allowed, denied)| {
            let time = start.elapsed();
            self.note(format_args!(
                "settled in {time:.1?}: {allowed} probes pass, {denied} do not"
            ));
        }))?;
        site.announce_snat();
        site.traffic.settle();
        site.note(leases::check(site, &self.tenant).map(|count| {
            site.journal.note(format_args!("    {count} leases"));
        }))?;
        site.note(self.check_services())?;
        site.note(growth.check(site, model))?;
        // No stream ran while the cloud was being built.
        let plugs = std::mem::take(&mut self.plugs);
        site.note(site.traffic.audit(if self.round == 0 { 0 } else { plugs }))?;
        // Its transcript would otherwise grow for the whole run.
        site.proxy.iter().for_each(|proxy| proxy.forget());
        self.summarize(growth);
        Ok(())
    }

    fn check_services(&self) -> Verdict {
        if self.site.setup.has_services {
            let count = services::check(self.site, &self.tenant)?;
            self.site.journal.note(format_args!("    {count} guests are served by their hosts"));
        }
        Ok(())
    }

    fn fresh_start(&self, host: HostId) -> Verdict {
        self.note(format_args!("fresh start of {host:?}"));
        self.site.note(fresh_start::check(self.site, host).map(|count| {
            self.note(format_args!("{count} flows, rules and lines were compared"));
        }))
    }

    /// The first host goes first, before the others' starts can refresh what it knows.
    fn finish(&self, last: &Round, growth: &Growth, start: Instant) -> Verdict {
        HOSTS.into_iter().try_for_each(|host| self.fresh_start(host))?;
        status::check(self.site, &self.tenant)?;
        leases::check(self.site, &self.tenant)?;
        self.check_services()?;
        thread::sleep(steady::overdue());
        self.site.traffic.audit(0)?;
        self.site.traffic.verdict()?;

        self.note(format_args!("finished after {} s", start.elapsed().as_secs()));
        for (kind, count) in &last.counts {
            self.site.journal.note(format_args!("    {count:4} {kind}"));
        }
        self.summarize(growth);
        Ok(())
    }

    fn summarize(&self, growth: &Growth) {
        for line in self.site.traffic.summary().into_iter().chain([growth.to_string()]) {
            self.site.journal.note(format_args!("    {line}"));
        }
    }

    fn note(&self, text: std::fmt::Arguments<'_>) {
        self.site.journal.note(format_args!("round {} step {}: {text}", self.round, self.step));
    }
}
