//! The dry run: runs a first pass on what the switch and the server say, and applies none of it.
//!
//! It takes neither the controller port nor any notification, and makes only calls that write nothing.

use agent_pipeline::tables::COOKIE;
use agent_rpc::{PluginClient, Transport};
use agent_runtime::admin::Findings;
use agent_runtime::{Capability, Causes};
use futures_util::future::try_join_all;
use ovs_lib::openflow::FlowDiff;
use ovs_lib::ovsdb::{Client, Replica};
use tokio::time::timeout;

use super::dry_run::DryRun;
use super::metrics::Instruments;
use crate::config::BridgeId;
use crate::database::bridges;
use crate::host::{Answer, Host, Request};
use crate::reconciler::{Reconciler, now};
use crate::{Settings, switch};

type Failure = Box<dyn std::error::Error>;

pub(super) async fn check(settings: Settings) -> Findings {
    let mut findings = Findings::default();
    if let Err(error) = Capability::require(&settings.capabilities()) {
        findings.problems.push(error.to_string());
    }
    let transport = match Transport::connect(settings.broker.clone().with_own_queues()) {
        Ok(transport) => transport,
        Err(error) => {
            findings.problems.push(error.to_string());
            return findings;
        }
    };
    let database = settings.ovsdb.connect_passively();
    if let Some(replica) = findings.reach(&transport, &database).await
        && let Err(error) = predict(&settings, &transport, &database, replica, &mut findings).await
    {
        findings.problems.push(Causes(&*error).to_string());
    }
    transport.close().await;
    findings
}

async fn predict(
    settings: &Settings,
    transport: &Transport,
    database: &Client,
    replica: Replica,
    findings: &mut Findings,
) -> Result<(), Failure> {
    let layout = &settings.layout;
    switch::check_support(&replica, layout)?;
    let dry_run = DryRun::read(settings, database, replica.clone(), findings).await;
    let mut host = Host::new(settings, now());
    host.observe(&replica, now());
    let plugin = PluginClient::new(transport, &settings.host, "check");
    let limit = settings.broker.rpc_response_timeout;
    timeout(limit, fetch(&plugin, &settings.host, &mut host))
        .await
        .map_err(|_| format!("the server did not answer within {limit:?}"))??;

    let mut reconciler = Reconciler::new(settings, dry_run, host, Instruments::new().0);
    reconciler.pass(true).await?;
    let Reconciler { mut host, dataplane: DryRun { flows, .. }, link_ports, .. } = reconciler;
    if !host.is_synced() {
        return Err("an extension cannot plan without calls that a dry run does not make".into());
    }

    findings.changes.extend(bridges::preview(&replica, layout, host.unicast_flow_count()));
    findings.changes.extend(link_ports.preview(&replica, layout));
    host.preview(findings);
    if flows[BridgeId::INTEGRATION].iter().flatten().all(|flow| flow.cookie != COOKIE) {
        host.preview_differences(findings);
    }
    for (id, bridge) in layout.bridges.iter() {
        let Some(flows) = &flows[id] else { continue };
        let diff = FlowDiff::between(flows, host.ledger_mut(id).flows());
        findings
            .changes
            .extend((!diff.is_empty()).then(|| format!("the flows of {}: {diff}", bridge.name)));
    }
    if settings.drop_flows_on_start {
        findings
            .problems
            .push("[agent] drop_flows_on_start would cut all traffic until the first sync".into());
    }
    let unknowns = [
        (
            layout.overlay.is_some(),
            "tunnel peers: the server names them only to an agent that registers",
        ),
        (settings.uses_iptables(), "iptables rules and ipsets"),
        (!settings.extensions.is_empty(), "extensions' meters and QoS records"),
        (true, "whether the fanout queues have the server's shape: subscribing would declare them"),
    ];
    findings
        .unpredictable
        .extend(unknowns.iter().filter(|(applies, _)| *applies).map(|(_, what)| (*what).into()));
    Ok(())
}

/// Gets all that the host's VIFs and the features need.
async fn fetch(plugin: &PluginClient, name: &str, host: &mut Host) -> Result<(), Failure> {
    let ask = async |request| -> Result<_, agent_rpc::Error> {
        Ok(match request {
            Request::Pull(pull) => {
                let pulled = plugin.pull(&pull).await?;
                Some(Answer::Pull(pull, Ok(pulled)))
            }
            Request::Feature(index, call) => {
                call.dry_run(plugin, name).await?.map(|reply| Answer::Feature(index, reply))
            }
            _ => None,
        })
    };
    loop {
        let requests: Vec<_> = host.start_pulls().chain(host.start_feature_calls()).collect();
        if requests.is_empty() {
            return Ok(());
        }
        let answers = try_join_all(requests.into_iter().map(ask)).await?;
        answers.into_iter().flatten().for_each(|answer| host.answer(answer, now()));
    }
}
