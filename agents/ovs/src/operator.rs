//! Answers the operator's calls from the main loop's state.

use agent_runtime::admin::{Admin, Call, Status};

use crate::config::Settings;
use crate::explain::{Inquiries, Inquiry, Judged, Pending};
use crate::reconciler::{EventLoop, LiveDataplane, Reconciler};
use crate::server::Broker;
use crate::switch::Switch;
use crate::tools::Query;
use crate::tools::metrics::Instruments;
use crate::uplinks::{EndpointWatch, FaultLog, Uplinks};

pub(crate) enum AdminRequest {
    Call(Call<Query>),
    /// An `explain` that has what it waited for.
    Explain(Pending),
    /// It is time to look at the uplinks.
    Survey,
}

pub(crate) struct Operator {
    admin: Admin<Query>,
    instruments: Instruments,
    inquiries: Inquiries,
    endpoint: EndpointWatch,
    link_faults: FaultLog,
}

impl Operator {
    pub(crate) fn new(admin: Admin<Query>, instruments: Instruments, settings: &Settings) -> Self {
        let endpoint = EndpointWatch::start(settings.layout.overlay.as_ref().map(|it| it.local_ip));
        Self {
            admin,
            instruments,
            inquiries: Inquiries::default(),
            endpoint,
            link_faults: FaultLog::default(),
        }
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
            inquiry = self.inquiries.next() => AdminRequest::Explain(inquiry),
            () = self.endpoint.tick() => AdminRequest::Survey,
        }
    }

    /// It changes nothing on the host.
    pub(crate) async fn answer(
        &mut self,
        request: AdminRequest,
        agent: &EventLoop<Switch, Broker>,
    ) {
        let host = &agent.reconciler.host;
        match request {
            AdminRequest::Call(Call::Status(responder)) => {
                self.endpoint.refresh().await;
                let uplinks = self.survey(agent);
                responder.send(uplinks.status(self.status(agent)))
            }
            AdminRequest::Call(Call::Query(Query::Ports(filter), responder)) => {
                responder.send(host.list_ports(&filter))
            }
            AdminRequest::Call(Call::Query(Query::Drops(question), responder)) => {
                agent.reconciler.dataplane.drops.answer(question, host.port_names(), responder)
            }
            AdminRequest::Call(Call::Query(Query::Networks, responder)) => {
                responder.send(Ok(host.list_networks()))
            }
            AdminRequest::Call(Call::Query(Query::Flows { port, network }, responder)) => {
                responder.send(host.list_flows(port.as_ref(), network.as_deref()));
            }
            AdminRequest::Call(Call::Query(Query::Explain(question), responder)) => {
                self.endpoint.refresh().await;
                self.explain(Inquiry::new(question, responder), agent)
            }
            AdminRequest::Explain(Pending::Unjudged(inquiry)) => self.explain(inquiry, agent),
            AdminRequest::Explain(Pending::Judged(judged)) => self.conclude(judged, agent),
            AdminRequest::Survey => drop(self.survey(agent)),
        }
    }

    fn explain(&mut self, inquiry: Box<Inquiry>, agent: &EventLoop<Switch, Broker>) {
        let (uplinks, plugin) = (self.survey(agent), agent.session.server.plugin());
        let local = agent.reconciler.host.for_explain(&uplinks);
        if let Some(judged) = self.inquiries.advance(inquiry, &local, plugin) {
            self.conclude(judged, agent);
        }
    }

    fn conclude(&mut self, judged: Box<Judged>, agent: &EventLoop<Switch, Broker>) {
        let Reconciler { host, dataplane: switch, .. } = &agent.reconciler;
        let inspected = self.inquiries.inspect(judged, switch.iptables.adopted(), host.policy());
        let Some((judged, in_iptables)) = inspected else { return };
        let mut differences = switch.faults();
        let failed = |cause| format!("the switch may differ from what the agent wants: {cause}");
        differences.extend(agent.failure().map(failed));
        differences.extend(in_iptables);
        self.inquiries.conclude(*judged, differences, switch.control());
    }

    /// Looks at the ways out of the host, and tells the log, the metrics and the server.
    fn survey(&mut self, agent: &EventLoop<Switch, Broker>) -> Uplinks {
        let Reconciler { host, dataplane: switch, .. } = &agent.reconciler;
        let uplinks = host.survey_uplinks(&switch.replica(), &self.endpoint.latest());
        uplinks.measure(&self.instruments.uplinks);
        self.link_faults.log_changes(uplinks.faults());
        agent.session.server.set_alarms(uplinks.faults().to_alarms());
        uplinks
    }

    fn status(&self, agent: &EventLoop<Switch, Broker>) -> Status {
        let Reconciler { host, dataplane: switch, .. } = &agent.reconciler;
        let (session, failure) = (&agent.session, agent.failure());
        host.measure(&self.instruments, |bridge| switch.is_connected(bridge));
        self.instruments.dropped_packets.raise_to("", switch.dropped_packets());
        self.instruments.queue_depth.set("calls", session.server.calls_in_flight());
        let unlogged = switch.iptables.unlogged(host.policy());
        let uncounted = switch.drops.faults();
        let faults: Vec<_> = switch.faults().into_iter().chain(failure.map(String::from)).collect();
        let switch =
            if faults.is_empty() { Ok("connected".into()) } else { Err(faults.join("; ")) };
        let sync = match host.is_synced() && !host.is_provisional() {
            true if host.awaits_peers() => {
                Err("the server has yet to name the other hosts of every network".into())
            }
            true => Ok("complete".into()),
            false => Err("the server has yet to answer for every port".into()),
        };
        let pulls = session.pull_failure().filter(|_| host.waits_for_server());
        let age = host.is_provisional().then(|| agent.keeper.age());
        host.feature_status(self.instruments.saved_state.show(session.status(), age))
            .check("switch", switch)
            .check("first_sync", sync)
            .failing(pulls.map(|cause| ("fetching details".to_owned(), cause.to_owned())))
            .failing(host.failures())
            .failing(unlogged)
            .failing(uncounted)
            .failing(self.instruments.refusals.failures())
    }
}
