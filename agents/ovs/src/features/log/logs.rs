//! The server's log resources, and the ports that each covers.
//!
//! They are matched here against each port's own record, so a change of port or rule needs no call.

use std::collections::BTreeMap;
use std::time::Instant;

use agent_pipeline::firewall::log::{Event, Events};
use agent_rpc::PluginClient;
use agent_rpc::plugin::Filter;
use agent_rpc::resources::{Log, LogEvent, Port, Push, Resource, ResourceId};
use neutron_types::{LogId, PortId, SecurityGroupId};
use tracing::warn;

use crate::extension::{Call, Fetch, Input, Reply, Rpc, View};

#[derive(Debug)]
pub(crate) struct FetchLogs;

impl Rpc for FetchLogs {
    type Output = Vec<Log>;

    const KIND: &str = "logs";

    fn purpose(&self) -> String {
        "fetch the security group logs".into()
    }

    async fn call(&self, server: &PluginClient) -> Result<Vec<Log>, agent_rpc::Error> {
        let listing = server.bulk_pull(&Filter::AllLogs).await?;
        listing.malformed.iter().for_each(|malformed| warn!("ignored: log {malformed}"));
        let logs = listing.items.into_iter().filter_map(|resource| match resource {
            Resource::Log(log) => Some(*log),
            _ => None,
        });
        Ok(logs.collect())
    }

    async fn dry_run(
        &self,
        server: &PluginClient,
        _: &str,
    ) -> Result<Option<Vec<Log>>, agent_rpc::Error> {
        self.call(server).await.map(Some)
    }
}

/// The narrowest thing that a log names.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Scope {
    Port(PortId),
    Group(SecurityGroupId),
    Project(String),
}

/// The logs that are in force.
#[derive(Debug, Default, PartialEq)]
struct Index(BTreeMap<Scope, BTreeMap<LogId, Log>>);

impl Index {
    fn new(logs: Vec<Log>) -> Self {
        let mut index = Self::default();
        for log in logs.into_iter().filter(is_in_force) {
            let scope = log.target_id.map(Scope::Port).or(log.resource_id.map(Scope::Group));
            let scope = scope.unwrap_or_else(|| Scope::Project(log.project_id.clone()));
            index.0.entry(scope).or_default().insert(log.id, log);
        }
        index
    }

    fn get(&self, id: LogId) -> Option<&Log> {
        self.0.values().find_map(|logs| logs.get(&id))
    }

    fn covering<'a>(&'a self, port: &'a Port) -> impl Iterator<Item = &'a Log> {
        let project = port.details.iter().map(|it| &it.project_id).filter(|id| !id.is_empty());
        let scopes = (port.security_groups.iter().copied().map(Scope::Group))
            .chain(project.cloned().map(Scope::Project))
            .chain([Scope::Port(port.id)]);
        let logs = scopes.filter_map(|scope| self.0.get(&scope)).flat_map(BTreeMap::values);
        logs.filter(|log| log.resource_id.is_none_or(|id| port.security_groups.contains(&id)))
    }
}

fn is_in_force(log: &Log) -> bool {
    log.enabled && log.resource_type == Log::SECURITY_GROUP
}

fn wants(log: &Log, event: Event) -> bool {
    match log.event {
        LogEvent::Accept => event == Event::Accept,
        LogEvent::Drop => event == Event::Drop,
        LogEvent::All => true,
    }
}

#[derive(Debug)]
pub(super) struct Logs {
    index: Input<Index>,
    fetch: Fetch,
    is_fetching: bool,
    /// Whether the last fetch worked, once one has ended.
    has_succeeded: Option<bool>,
}

impl Logs {
    pub(super) fn new(view: &View) -> Self {
        let index = view.input("logs", Index::default());
        Self { index, fetch: Fetch::default(), is_fetching: false, has_succeeded: None }
    }

    pub(super) fn all(&self) -> Vec<&Log> {
        self.index.get().0.values().flat_map(BTreeMap::values).collect()
    }

    pub(super) fn replace(&mut self, logs: Vec<Log>) {
        self.index.set(Index::new(logs));
    }

    /// The logs that want an event of a port.
    pub(super) fn of<'a>(&'a self, view: &'a View, port: PortId, event: Event) -> Vec<&'a Log> {
        self.covering(view, port).filter(|log| wants(log, event)).collect()
    }

    pub(super) fn events(&self, view: &View, port: PortId) -> Events {
        let is_wanted = |&event: &Event| self.covering(view, port).any(|log| wants(log, event));
        Event::BOTH.into_iter().filter(is_wanted).collect()
    }

    fn covering<'a>(&'a self, view: &'a View, port: PortId) -> impl Iterator<Item = &'a Log> {
        let index = self.index.get();
        view.record(port).found().into_iter().flat_map(|record| index.covering(record))
    }

    /// Logs have no revision to order pushes by, so one that brings news only makes a fetch due. Most
    /// bring none: the server pushes a log again whenever a rule of its group changes.
    pub(super) fn notice(&mut self, push: &Push) {
        let index = self.index.get();
        let is_news = match push {
            Push::Updated(Resource::Log(log)) => {
                index.get(log.id) != Some(&**log).filter(|log| is_in_force(log))
            }
            Push::Deleted(ResourceId::Log(id)) => index.get(*id).is_some(),
            Push::Unreadable(ResourceId::Log(_)) => true,
            _ => return,
        };
        // The answer that is on its way may be older than this push.
        if is_news || self.is_fetching {
            self.fetch.outdate();
        }
    }

    pub(super) fn refresh(&mut self) {
        self.fetch.restart();
    }

    pub(super) fn call(&mut self, now: Instant) -> Option<Call> {
        let is_due = self.fetch.start(now);
        self.is_fetching |= is_due;
        is_due.then(|| Call::new(FetchLogs))
    }

    pub(super) fn answer(&mut self, reply: Reply, now: Instant) {
        let logs = reply.of::<FetchLogs>().ok().and_then(|(_, logs)| logs);
        (self.is_fetching, self.has_succeeded) = (false, Some(logs.is_some()));
        match logs {
            Some(logs) => {
                self.replace(logs);
                self.fetch.succeeded();
            }
            None => self.fetch.failed(now),
        }
    }

    pub(super) fn retry_at(&self, now: Instant) -> Option<Instant> {
        self.fetch.retry_at(now)
    }

    /// A server that cannot list its logs must not keep ports from being wired.
    pub(super) fn has_tried(&self) -> bool {
        self.has_succeeded.is_some()
    }

    pub(super) fn fault(&self) -> Option<&str> {
        (self.has_succeeded == Some(false)).then_some("the server's logs cannot be fetched")
    }
}
