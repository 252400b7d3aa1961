//! What the cache asks the server, and how it takes the answers.

use std::hash::Hash;
use std::time::Duration;

use super::ResourceCache;
use super::clock::{Clock, Tick};
use super::table::{Replaced, Revised, Table};
use super::tracker::{Batch, Tracker};
use crate::Error;
use crate::plugin::Filter;
use crate::resources::Resource;

/// The objects that answer a [`PullRequest`].
pub type Pulled = Vec<Resource>;

/// A question for the server, to be put by [`PluginClient::pull`](crate::PluginClient::pull).
#[derive(Debug)]
#[must_use = "the cache waits until a request is handed back to `apply_pull`"]
pub struct PullRequest {
    filter: Filter,
    asked: Tick,
    pause: Duration,
    is_first: bool,
}

impl PullRequest {
    /// What to pull.
    pub fn filter(&self) -> &Filter {
        &self.filter
    }

    /// How long to wait first. It is zero unless an earlier attempt failed.
    pub fn pause(&self) -> Duration {
        self.pause
    }

    /// Whether it is the first attempt, for objects of which the cache knows nothing yet.
    pub fn is_first(&self) -> bool {
        self.is_first
    }
}

/// The pulled objects of one variant.
macro_rules! only {
    ($variant:ident, $pulled:expr) => {
        $pulled.into_iter().filter_map(|resource| match resource {
            Resource::$variant(value) => Some(value),
            _ => None,
        })
    };
}

impl ResourceCache {
    /// The requests to start now. They may run at the same time and finish in any order.
    ///
    /// Each asks for at most 200 objects, or the members of 8 groups, and at most six of a kind
    /// are under way at once.
    pub fn next_pulls(&mut self) -> Vec<PullRequest> {
        let (clock, mut all) = (&mut self.clock, Vec::new());
        all.extend(requests(&mut self.ports.tracker, clock, Filter::Ports));
        all.extend(requests(&mut self.networks.tracker, clock, Filter::Networks));
        all.extend(requests(&mut self.groups.tracker, clock, Filter::SecurityGroups));
        all.extend(requests(&mut self.members.tracker, clock, Filter::Members));
        all.extend(requests(&mut self.address_groups.tracker, clock, Filter::AddressGroups));
        all.extend(requests(&mut self.qos_policies.tracker, clock, Filter::QosPolicies));
        all.extend(requests(&mut self.subnets.tracker, clock, Filter::Subnets));
        all
    }

    /// Takes the outcome of a request. A failure changes no data: what the request asked for is
    /// asked for again, after a pause and in smaller batches.
    pub fn apply_pull(&mut self, request: PullRequest, outcome: Result<Pulled, Error>) {
        let PullRequest { filter, asked, .. } = request;
        self.clock.tick();
        self.review_due = true;
        match outcome {
            Ok(pulled) => self.noting_missed(&filter, |it| it.pulled(&filter, pulled, asked)),
            Err(error) => self.pull_failed(&filter, asked, &error),
        }
    }

    fn pulled(&mut self, filter: &Filter, pulled: Pulled, asked: Tick) {
        let clock = &self.clock;
        match filter {
            Filter::Ports(ids) => {
                let ports = only!(Port, pulled).map(|port| self.wants.trim(*port));
                for replaced in answer(&mut self.ports, ids, ports, asked, clock) {
                    self.port_replaced(Some(replaced));
                }
            }
            Filter::Networks(ids) => {
                for replaced in
                    answer(&mut self.networks, ids, only!(Network, pulled), asked, clock)
                {
                    self.network_replaced(Some(replaced));
                }
            }
            Filter::SecurityGroups(ids) => {
                self.groups_pulled(ids, only!(SecurityGroup, pulled).collect(), asked);
            }
            Filter::Members(ids) => {
                let membership = |resource| match resource {
                    Resource::Membership(membership) => Some(membership),
                    Resource::Port(port) => Some((&*port).into()),
                    _ => None,
                };
                let ports: Vec<_> = pulled.into_iter().filter_map(membership).collect();
                self.members.pull(ids, &ports, asked, clock);
            }
            Filter::AddressGroups(ids) => {
                answer(&mut self.address_groups, ids, only!(AddressGroup, pulled), asked, clock);
            }
            Filter::QosPolicies(ids) => {
                answer(&mut self.qos_policies, ids, only!(QosPolicy, pulled), asked, clock);
            }
            Filter::Subnets(ids) => {
                let subnets = only!(Subnet, pulled).map(|subnet| *subnet);
                answer(&mut self.subnets, ids, subnets, asked, clock);
            }
            // The cache never asks with another filter.
            _ => {}
        }
    }

    fn pull_failed(&mut self, filter: &Filter, asked: Tick, error: &Error) {
        let may_be_bad_key =
            !matches!(error, Error::Unavailable(_) | Error::Broker(_) | Error::NoServer(_));
        let now = self.clock.now();
        match filter {
            Filter::Ports(ids) => self.ports.tracker.failed(ids, asked, now, may_be_bad_key),
            Filter::Networks(ids) => self.networks.tracker.failed(ids, asked, now, may_be_bad_key),
            Filter::SecurityGroups(ids) => {
                self.groups.tracker.failed(ids, asked, now, may_be_bad_key)
            }
            Filter::Members(ids) => self.members.tracker.failed(ids, asked, now, may_be_bad_key),
            Filter::AddressGroups(ids) => {
                self.address_groups.tracker.failed(ids, asked, now, may_be_bad_key)
            }
            Filter::QosPolicies(ids) => {
                self.qos_policies.tracker.failed(ids, asked, now, may_be_bad_key)
            }
            Filter::Subnets(ids) => self.subnets.tracker.failed(ids, asked, now, may_be_bad_key),
            _ => {}
        }
    }
}

fn requests<K: Copy + Ord + Hash>(
    tracker: &mut Tracker<K>,
    clock: &mut Clock,
    filter: fn(Vec<K>) -> Filter,
) -> impl Iterator<Item = PullRequest> {
    let request = move |Batch { keys, asked, pause, is_first }| PullRequest {
        filter: filter(keys),
        asked,
        pause,
        is_first,
    };
    std::iter::from_fn(|| tracker.next_batch(clock)).map(request)
}

fn answer<V: Revised>(
    table: &mut Table<V>,
    ids: &[V::Id],
    values: impl Iterator<Item = V>,
    asked: Tick,
    clock: &Clock,
) -> Vec<Replaced<V>> {
    let answers = table.match_answer(ids, values.collect(), asked, clock);
    answers.into_iter().filter_map(|(id, value)| table.pull(id, value, asked)).collect()
}
