//! Answers the operator's calls.

use std::collections::BTreeMap;
use std::sync::Arc;

use agent_rpc::{Heartbeat, Transport};
use agent_runtime::admin::{Call, Reply, Status, Table};
use dhcp_driver::{DhcpDriver, Presence};
use neutron_types::NetworkId;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::agent::{AdminQuery, now};
use crate::health;
use crate::metrics::Instruments;
use crate::ports::Selection;
use crate::state::{Phase, State, Summary};
use crate::switch::SwitchWatch;

type Networks = BTreeMap<NetworkId, Summary>;

/// A question for the running agent.
#[derive(Debug, clap::Subcommand, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Query {
    /// List the networks on this host, what runs for each, and why any is failing
    Networks,
    /// Say whether ports are served, with which options, and when each last took a lease
    Ports(Selection),
}

/// All that an answer needs, besides the main loop's state.
pub(crate) struct Operator {
    transport: Transport,
    switch: SwitchWatch,
    driver: Arc<dyn DhcpDriver>,
    instruments: Instruments,
    subscription: Result<(), String>,
    was_subscribed: bool,
    /// The database's reconnects and the driver's respawns that the metrics have counted.
    counted: [u64; 2],
}

impl Operator {
    pub(crate) fn new(
        transport: Transport,
        switch: SwitchWatch,
        driver: Arc<dyn DhcpDriver>,
        instruments: Instruments,
    ) -> Self {
        let subscription = Err("not connected yet".into());
        let (was_subscribed, counted) = Default::default();
        Self { transport, switch, driver, instruments, subscription, was_subscribed, counted }
    }

    /// Follows the subscription's state.
    pub(crate) fn notice<T>(&mut self, event: &agent_rpc::Event<T>) {
        match event {
            agent_rpc::Event::Established => {
                let is_again = std::mem::replace(&mut self.was_subscribed, true);
                self.instruments.reconnects.add("broker", is_again.into());
                self.subscription = Ok(());
            }
            agent_rpc::Event::Interrupted(cause) => self.subscription = Err(cause.to_string()),
            agent_rpc::Event::Message(_) => {}
        }
    }

    /// The fault that keeps the agent from serving any new network, if there is one.
    pub(crate) fn fault(&self) -> Option<String> {
        let broker =
            self.subscription.as_ref().err().map(|cause| format!("it hears nothing: {cause}"));
        broker.or_else(|| self.switch.health().err())
    }

    /// Begins an answer, for the main loop to finish.
    pub(crate) fn answer(&mut self, call: Call<Query>, heartbeat: &Heartbeat) -> AdminQuery {
        match call {
            Call::Status(responder) => {
                self.count();
                let status = Status::default()
                    .broker(&self.transport, self.subscription.clone())
                    .server(Some(heartbeat))
                    .check("switch", self.switch.health());
                let (instruments, driver) = (self.instruments.clone(), self.driver.clone());
                Box::new(move |state: &State| {
                    let (status, networks) =
                        (complete(status, state, &instruments), state.summaries());
                    tokio::spawn(async move {
                        let faults = driver.faults().await;
                        let status = status.check("daemons", health::daemons(&networks, &faults));
                        let networks = with_faults(networks, faults);
                        responder.send(add_networks(status, networks, &instruments));
                    });
                })
            }
            Call::Query(Query::Ports(selection), responder) => {
                let driver = self.driver.clone();
                Box::new(move |state: &State| match selection.find(state) {
                    Err(error) => responder.send(Err(error)),
                    Ok(found) => drop(tokio::spawn(async move {
                        responder.send(Ok(selection.answer(found, &*driver).await));
                    })),
                })
            }
            Call::Query(Query::Networks, responder) => {
                let driver = self.driver.clone();
                Box::new(move |state: &State| {
                    let networks = state.summaries();
                    tokio::spawn(async move {
                        let networks = with_faults(networks, driver.faults().await);
                        let inventory = driver.inventory().await.map_err(|error| error.to_string());
                        responder.send(inventory.map(|inventory| list(networks, inventory)));
                    });
                })
            }
        }
    }

    fn count(&mut self) {
        let reconnects = self.switch.database.replica().generation().saturating_sub(1);
        let respawns = self.driver.respawns();
        let before = std::mem::replace(&mut self.counted, [reconnects, respawns]);
        self.instruments.reconnects.add("database", reconnects - before[0]);
        self.instruments.child_restarts.add("", respawns - before[1]);
    }
}

/// Adds what only the main loop knows, and brings the gauges up to date.
fn complete(status: Status, state: &State, instruments: &Instruments) -> Status {
    for (queue, depth) in state.queue_depths() {
        instruments.queue_depth.set(queue, depth);
    }
    let sync = state.sync_failure().map(|cause| ("sync".to_owned(), cause.to_owned()));
    let (age, interval) = state.freshness(now());
    (instruments.saved_state.show(status, state.saved_age(now())))
        .check("first_sync", state.first_sync())
        .in_step(age, interval)
        .check("admin_state", health::admin_state(state.is_disabled(), state.load().networks))
        .failing(sync)
}

/// Counts a network as failing if one of its daemons is.
fn with_faults(mut networks: Networks, faults: Vec<(NetworkId, String)>) -> Networks {
    for (id, fault) in faults {
        networks.entry(id).and_modify(|network| {
            let errors = Vec::from_iter(network.error.take().into_iter().chain([fault]));
            (network.phase, network.error) = (Phase::Failing, Some(errors.join("; ")));
        });
    }
    networks
}

fn add_networks(status: Status, networks: Networks, instruments: &Instruments) -> Status {
    for phase in Phase::ALL {
        let these = || networks.values().filter(|network| network.phase == phase);
        instruments.networks.set(phase.name(), these().count());
        instruments.ports.set(phase.name(), these().map(|network| network.ports).sum());
    }
    let failing = networks
        .into_iter()
        .filter_map(|(id, network)| Some((format!("network {id}"), network.error?)));
    status.failing(failing)
}

fn list(networks: Networks, mut inventory: BTreeMap<NetworkId, Presence>) -> Reply {
    let mut table =
        Table::new(["NETWORK", "STATE", "NAMESPACE", "DNSMASQ", "PROXY", "PORTS", "LAST ERROR"]);
    let pids = |pids: &[i32]| match pids {
        [] => "-".to_owned(),
        _ => pids.iter().map(i32::to_string).collect::<Vec<_>>().join(","),
    };
    let mut rows = Vec::new();
    for (id, Summary { phase, ports, error, .. }) in networks {
        let Presence { namespace, dnsmasq, proxy, .. } = inventory.remove(&id).unwrap_or_default();
        table.row([
            &id,
            &phase.name(),
            &namespace.as_deref().unwrap_or("-"),
            &pids(&dnsmasq),
            &pids(proxy.as_slice()),
            &ports,
            &error.as_deref().unwrap_or_default(),
        ]);
        rows.push(json!({
            "id": id,
            "state": phase.name(),
            "namespace": namespace,
            "dnsmasq": dnsmasq,
            "proxy": proxy,
            "ports": ports,
            "last_error": error,
        }));
    }
    Reply::new(table, json!({"networks": rows}))
}
