//! Distributed routing: the hosts' DVR MACs, and the flows of each segment that has a local router.

mod flows;

use std::collections::BTreeSet;
use std::time::Instant;

use agent_pipeline::dvr::Routing;
use agent_rpc::PluginClient;
use agent_rpc::notify::{Interest, Notification};
use agent_runtime::admin::Findings;
use net_support::Gather;
use neutron_types::{LocalVlan, MacAddr};
use serde_json::{Map, Value};

use crate::config::Settings;
use crate::extension::{Call, Failure, Feature, Fetch, Input, Plan, Reply, Rpc, Saved, View};

#[derive(Debug)]
struct Dvr {
    /// This host's DVR MAC, once the server has given it.
    own: Input<Option<MacAddr>>,
    /// Every host's, ours included.
    all: Input<BTreeSet<MacAddr>>,
    fetch: Fetch,
    has_answer: bool,
}

pub(super) fn start(settings: &Settings, view: &View) -> Option<Box<dyn Feature>> {
    (settings.layout.routing == Routing::Distributed).then(|| {
        Box::new(Dvr {
            own: view.input("own DVR MAC", None),
            all: view.input("DVR MACs", BTreeSet::new()),
            fetch: Fetch::default(),
            has_answer: false,
        }) as _
    })
}

impl Feature for Dvr {
    fn plan_host(&self, view: &View) -> Result<Plan, Failure> {
        Ok(flows::host(view, *self.own.get(), self.all.get()))
    }

    fn plan_segment(&self, view: &View, vlan: LocalVlan) -> Result<Plan, Failure> {
        Ok(self.own.get().and_then(|own| flows::segment(view, vlan, own)).unwrap_or_default())
    }

    fn subscribe(&self, interest: Interest) -> Interest {
        interest.dvr()
    }

    /// Two announcements can overtake each other, so the list is also fetched again.
    fn notify(&mut self, notification: &Notification) {
        if let Notification::DvrMacs(hosts) = notification {
            self.all.update(|all| all.extend(hosts.iter().map(|host| host.mac_address)));
            self.fetch.restart();
        }
    }

    fn refresh(&mut self) {
        self.fetch.restart();
    }

    fn calls(&mut self, view: &View) -> Vec<Call> {
        Vec::from_iter(self.fetch.start(view.now()).then(|| Call::new(FetchMacs)))
    }

    fn answer(&mut self, view: &View, reply: Reply) {
        let Ok((FetchMacs, Some((own, mut all)))) = reply.of() else {
            return self.fetch.failed(view.now());
        };
        // An announcement that came meanwhile may be newer. The next fetch settles it.
        if !self.fetch.is_current() {
            all.extend(self.all.get());
        }
        self.own.set(own);
        self.all.set(all);
        self.has_answer = true;
        self.fetch.succeeded();
    }

    fn next_call(&self, now: Instant) -> Option<Instant> {
        self.fetch.retry_at(now)
    }

    fn is_ready(&self) -> bool {
        self.has_answer
    }

    fn save(&self) -> Option<Saved> {
        Saved::new(&(self.own.get(), self.all.get()))
    }

    fn restore(&mut self, _: &View, saved: &Saved) -> Result<(), Failure> {
        let (own, all) = saved.read()?;
        self.own.set(own);
        self.all.set(all);
        Ok(())
    }

    fn describe(&self, configurations: &mut Map<String, Value>) {
        configurations.insert("in_distributed_mode".into(), self.own.get().is_some().into());
    }

    fn preview(&self, findings: &mut Findings) {
        if self.own.get().is_none() {
            findings.changes.push("the server would give this host a DVR MAC address".into());
        }
    }
}

/// Asks for this host's DVR MAC and for every host's.
#[derive(Debug)]
pub(crate) struct FetchMacs;

impl Rpc for FetchMacs {
    type Output = (Option<MacAddr>, BTreeSet<MacAddr>);

    const KIND: &str = "dvr";

    fn purpose(&self) -> String {
        "fetch the DVR MAC addresses".into()
    }

    async fn call(&self, server: &PluginClient) -> Result<Self::Output, agent_rpc::Error> {
        // The first call allocates our address, and only then does the list have it.
        let own = server.dvr_mac().await?.mac_address;
        Ok((Some(own), server.dvr_macs().await?.iter().map(|host| host.mac_address).gather()))
    }

    async fn dry_run(
        &self,
        server: &PluginClient,
        host: &str,
    ) -> Result<Option<Self::Output>, agent_rpc::Error> {
        let all = server.dvr_macs().await?;
        let own = all.iter().find(|entry| entry.host == host).map(|entry| entry.mac_address);
        Ok(Some((own, all.iter().map(|entry| entry.mac_address).gather())))
    }
}
