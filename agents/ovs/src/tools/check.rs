//! The dry run: plans a first sync from what the switch and the server say, and applies none of it.
//!
//! It takes neither the controller port nor any notification, and makes only calls that write nothing.

use std::time::Instant;

use agent_pipeline::dvr::Routing;
use agent_pipeline::tables::COOKIE;
use agent_rpc::{PluginClient, Transport};
use agent_runtime::admin::Findings;
use agent_runtime::{Capability, Causes};
use futures_util::future::join_all;
use ovs_lib::flow::Flow;
use ovs_lib::openflow::FlowDiff;
use ovs_lib::ovsdb::Replica;
use tokio::time::timeout;

use crate::Settings;
use crate::config::{BridgeId, PerBridge, Role};
use crate::host::{Answer, Host, Request};
use crate::hybrid::{Hybrid, Protection};
use crate::switch::{self, Topology, bridge_row};

type Failure = Box<dyn std::error::Error>;

pub(super) async fn check(settings: Settings) -> Findings {
    let mut findings = Findings::default();
    if let Err(error) = Capability::require(settings.capabilities()) {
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
        && let Err(error) = predict(&settings, &transport, &replica, &mut findings).await
    {
        findings.problems.push(Causes(&*error).to_string());
    }
    transport.close().await;
    findings
}

async fn predict(
    settings: &Settings,
    transport: &Transport,
    replica: &Replica,
    findings: &mut Findings,
) -> Result<(), Failure> {
    let layout = &settings.layout;
    switch::check_support(replica, layout)?;
    let installed = dump_bridges(settings, replica, findings).await;
    let mut host = Host::new(settings);
    host.observe(replica, Instant::now());
    let plugin = PluginClient::new(transport, &settings.host, "check");
    let limit = settings.broker.rpc_response_timeout;
    timeout(limit, fetch(&plugin, &mut host))
        .await
        .map_err(|_| format!("the server did not answer within {limit:?}"))??;

    if layout.routing == Routing::Distributed {
        // Asking for this host's own address would allocate one.
        let all = plugin.dvr_macs().await?;
        let own =
            all.iter().find(|entry| entry.host == settings.host).map(|entry| entry.mac_address);
        host.answer(
            Answer::DvrMacs(
                own.map(|own| (own, all.iter().map(|entry| entry.mac_address).collect())),
            ),
            Instant::now(),
        );
        findings.changes.extend(
            own.is_none().then(|| "the server would give this host a DVR MAC address".into()),
        );
    }

    let topology = Topology::of(replica, layout);
    let tunnel_flows =
        layout.overlay.as_ref().and_then(|overlay| installed[overlay.bridge].as_deref());
    let chains = Hybrid::new().look(&settings.firewall).await.unwrap_or_default();
    let entries = installed[BridgeId::INTEGRATION].as_deref().unwrap_or_default();
    if settings.is_unfiltered_by_default {
        host.refuse_to_unfilter(entries, |port| chains.contains(port))?;
    }
    host.keep_drivers(entries, |port| chains.contains(port));
    host.release_chains();
    host.set_snooping(
        switch::snooping::read(&settings.control(), layout, replica).await.unwrap_or_default(),
    );
    host.adopt(replica, &topology, tunnel_flows.unwrap_or_default());
    host.plan(&topology, Instant::now());
    host.gate(|_| Protection::Current);

    findings.changes.extend(switch::preview(
        replica,
        layout,
        &topology,
        &host.wanted_tunnels(),
        host.unicast_flow_count(),
    ));
    host.preview_ports(findings);
    if entries.iter().all(|flow| flow.cookie != COOKIE) {
        host.preview_differences(findings);
    }
    for (id, bridge) in layout.bridges.iter() {
        let Some(flows) = &installed[id] else { continue };
        let diff = FlowDiff::between(flows, host.ledgers_mut()[id].flows());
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
        (
            settings.trunk_enabled && switch::trunk::bridges(replica).next().is_some(),
            "trunks' patch ports",
        ),
        (!settings.extensions.is_empty(), "extensions' meters and QoS records"),
        (true, "whether the fanout queues have the server's shape: subscribing would declare them"),
    ];
    findings
        .unpredictable
        .extend(unknowns.iter().filter(|(applies, _)| *applies).map(|(_, what)| (*what).into()));
    Ok(())
}

/// Pulls all that the host's VIFs need.
async fn fetch(plugin: &PluginClient, host: &mut Host) -> Result<(), Failure> {
    loop {
        let pull = async |request| match request {
            Request::Pull(pull) => {
                plugin.pull(&pull).await.map(|pulled| Some(Answer::Pull(pull, Ok(pulled))))
            }
            _ => Ok(None),
        };
        let answers = join_all(host.start_pulls().map(pull)).await;
        if answers.is_empty() {
            return Ok(());
        }
        for answer in answers {
            answer?.into_iter().for_each(|answer| host.answer(answer, Instant::now()));
        }
    }
}

/// The flows in our tables of each bridge that exists and can be read.
async fn dump_bridges(
    settings: &Settings,
    replica: &Replica,
    findings: &mut Findings,
) -> PerBridge<Option<Vec<Flow>>> {
    let mut installed = settings.layout.bridges.map(|_| None);
    for (id, bridge) in settings
        .layout
        .bridges
        .iter()
        .filter(|&(id, _)| bridge_row(replica, &settings.layout, id).is_some())
    {
        let dump = async {
            let connection =
                settings.openflow.connect_unix(settings.management_socket(bridge)).await?;
            let flows = connection.dump_scope(&settings.scope(bridge)).await?;
            Ok((flows, connection.is_stuck_open().await?))
        };
        match dump.await {
            Ok((flows, is_stuck_open)) => {
                findings.changes.extend(is_stuck_open.then(|| {
                    format!(
                        "bridge {} is stuck in fail-open mode, and would be repaired",
                        bridge.name
                    )
                }));
                installed[id] = Some(flows);
            }
            Err(error) if bridge.role == Role::Integration && is_refused(&error) => {
                findings.problems.push(format!("ovs-vswitchd is not running: {error}"));
            }
            Err(error) => {
                findings.unpredictable.push(format!("the flows of {}: {error}", bridge.name))
            }
        }
    }
    installed
}

/// A socket that is there, with nothing behind it.
fn is_refused(error: &ovs_lib::openflow::Error) -> bool {
    matches!(error, ovs_lib::openflow::Error::Io { cause, .. } if cause.kind() == std::io::ErrorKind::ConnectionRefused)
}
