//! Answers the operator's calls from the main loop's state.

use std::time::Duration;

use agent_rpc::PluginClient;
use agent_rpc::plugin::Filter;
use agent_rpc::resources::Resource;
use agent_runtime::admin::{Admin, Call, Reply, Responder, Status};
use serde_json::json;
use tokio::task::JoinSet;

use crate::host::{Fetched, Unknowns};
use crate::reconciler::{EventLoop, Reconciler};
use crate::server::Broker;
use crate::switch::Switch;
use crate::tools::metrics::Instruments;
use crate::tools::{Explain, Query};

const LOOKUP_DEADLINE: Duration = Duration::from_secs(10);
const MAX_LOOKUPS: usize = 8;

/// A call, or an `explain` for which the server has now been heard.
pub(crate) enum AdminRequest {
    Call(Call<Query>),
    Explain(Explain, Result<Fetched, String>, Responder<Result<Reply, String>>),
}

pub(crate) struct Operator {
    admin: Admin<Query>,
    instruments: Instruments,
    lookups: JoinSet<AdminRequest>,
}

impl Operator {
    pub(crate) fn new(admin: Admin<Query>, instruments: Instruments) -> Self {
        Self { admin, instruments, lookups: JoinSet::new() }
    }

    /// Answers for an agent that is still waiting for its switch. It never returns.
    pub(crate) async fn stand_by<T>(&mut self, cause: impl Fn() -> String) -> T {
        loop {
            match self.admin.next().await {
                Call::Status(responder) => {
                    responder.send(Status::default().check("switch", Err(cause())))
                }
                Call::Query(_, responder) => responder.send(Err(cause())),
            }
        }
    }

    /// It is cancel safe.
    pub(crate) async fn next(&mut self) -> AdminRequest {
        tokio::select! {
            call = self.admin.next() => AdminRequest::Call(call),
            Some(Ok(request)) = self.lookups.join_next() => request,
        }
    }

    /// It changes nothing.
    pub(crate) async fn answer(
        &mut self,
        request: AdminRequest,
        agent: &EventLoop<Switch, Broker>,
    ) {
        let Reconciler { host, dataplane: switch, .. } = &agent.reconciler;
        match request {
            AdminRequest::Call(Call::Status(responder)) => responder.send(self.status(agent)),
            AdminRequest::Call(Call::Query(Query::Ports(filter), responder)) => {
                responder.send(host.list_ports(&filter))
            }
            AdminRequest::Call(Call::Query(Query::Networks, responder)) => {
                responder.send(Ok(host.list_networks()))
            }
            AdminRequest::Call(Call::Query(Query::Flows { port, network }, responder)) => {
                responder.send(host.list_flows(port.as_ref(), network.as_deref()));
            }
            AdminRequest::Call(Call::Query(Query::Explain(question), responder)) => {
                match host.unknowns(&question) {
                    _ if self.lookups.len() >= MAX_LOOKUPS => {
                        responder.send(Err("too many questions are waiting".into()))
                    }
                    Err(error) => responder.send(Err(error)),
                    Ok(unknowns) => {
                        // Two ends that are here can be judged without word of the routers between them.
                        let fallback = unknowns.ports.is_empty().then(Fetched::default);
                        let lookup = tokio::time::timeout(
                            LOOKUP_DEADLINE,
                            look_up(agent.session.server.plugin(), unknowns),
                        );
                        self.lookups.spawn(async move {
                            let fetched = lookup
                                .await
                                .map_err(|late| late.to_string())
                                .and_then(|reply| reply.map_err(|error| error.to_string()));
                            let fetched = fetched.or_else(|cause| fallback.ok_or(cause));
                            AdminRequest::Explain(question, fetched, responder)
                        });
                    }
                }
            }
            AdminRequest::Explain(_, Err(cause), responder) => {
                responder.send(Err(format!(
                    "cannot ask the server about the other end, so name it by its address: {cause}"
                )));
            }
            AdminRequest::Explain(question, Ok(fetched), responder) => {
                let mut differences = switch.faults();
                differences.extend(agent.failure().map(|cause| {
                    format!("the switch may differ from what the agent wants: {cause}")
                }));
                differences.extend(switch.iptables.inspect(host.policy()).await);
                responder.send(host.explain(&question, &fetched, differences));
            }
        }
    }

    fn status(&self, agent: &EventLoop<Switch, Broker>) -> Status {
        let Reconciler { host, dataplane: switch, .. } = &agent.reconciler;
        let (session, failure) = (&agent.session, agent.failure());
        host.measure(&self.instruments, |bridge| switch.is_connected(bridge));
        self.instruments.dropped_packets.raise_to("", switch.dropped_packets());
        self.instruments.queue_depth.set("calls", session.server.calls_in_flight());
        let unlogged = switch.iptables.unlogged(host.policy());
        let faults: Vec<_> = switch.faults().into_iter().chain(failure.map(String::from)).collect();
        let switch =
            if faults.is_empty() { Ok("connected".into()) } else { Err(faults.join("; ")) };
        let sync = match host.is_synced() {
            true => Ok("complete".into()),
            false => Err("the server has yet to answer for every port".into()),
        };
        let pulls = session.pull_failure().filter(|_| host.waits_for_server());
        host.feature_status(session.status())
            .check("switch", switch)
            .check("first_sync", sync)
            .failing(pulls.map(|cause| ("fetching details".to_owned(), cause.to_owned())))
            .failing(host.failures())
            .failing(unlogged)
            .failing(self.instruments.refusals.failures())
    }
}

/// Makes no call at all for two ends on one network here.
async fn look_up(plugin: PluginClient, unknowns: Unknowns) -> Result<Fetched, agent_rpc::Error> {
    let Unknowns { ports, mut networks } = unknowns;
    let mut fetched = Fetched::default();
    for resource in plugin.bulk_pull(&Filter::Ports(ports)).await?.items {
        if let Resource::Port(port) = resource {
            networks.insert(port.network_id);
            fetched.ports.push(*port);
        }
    }
    if networks.len() > 1 {
        let owners = [
            "router_interface",
            "router_interface_distributed",
            "ha_router_replicated_interface",
            "router_gateway",
        ];
        let filters = json!({"network_id": networks, "device_owner": owners.map(|owner| format!("network:{owner}"))});
        let routers = plugin.ports(&filters).await?.items;
        fetched.unrouted = networks
            .into_iter()
            .find(|&network| routers.iter().all(|port| port.network_id != network));
    }
    Ok(fetched)
}
