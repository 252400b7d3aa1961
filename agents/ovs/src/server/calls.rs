//! Carries out the host's requests, and logs their failures.

use agent_rpc::PluginClient;
use serde_json::json;
use tracing::{debug, warn};

use crate::host::{Answer, Request, Status};

pub(super) async fn call(plugin: &PluginClient, host: &str, request: Request) -> Answer {
    match request {
        Request::Pull(request) => {
            let result = plugin.pull(&request).await;
            Answer::Pull(request, result)
        }
        Request::TunnelSync(kind, local_ip) => {
            let reply = plugin.tunnel_sync(local_ip, kind).await;
            let reply = reply.inspect_err(|error| {
                warn!("cannot register the {kind} endpoint, and will try again: {error}")
            });
            Answer::TunnelSync(
                kind,
                reply
                    .ok()
                    .map(|all| all.into_iter().map(|peer| (peer.ip_address, peer.host)).collect()),
            )
        }
        Request::Compare(comparison) => {
            let result = plugin.compare(&comparison).await.inspect_err(cannot_compare);
            Answer::Compare(comparison, result)
        }
        Request::Revalidate(comparison) => {
            // The pulls that follow a failure log their own.
            let summary = plugin.compare(&comparison).await.ok();
            Answer::Revalidate(comparison, summary)
        }
        Request::Neighbours(networks, period, remotes) => {
            let vanished = plugin.vanished_addresses(remotes).await.inspect_err(cannot_compare);
            let ports = plugin.changed_ports(&networks, period).await.inspect_err(cannot_compare);
            let ports = ports.map(|ports| ports.items).unwrap_or_default();
            Answer::Neighbours(ports, vanished.unwrap_or_default())
        }
        Request::Recheck(ports) => {
            let settled = plugin.unchanged_ports(&ports).await.inspect_err(cannot_compare);
            Answer::Recheck(settled.unwrap_or_default())
        }
        Request::ActivePorts => {
            let filters = json!({"binding:host_id": [host], "status": ["ACTIVE"]});
            let ports = plugin.ports(&filters).await.inspect_err(cannot_compare);
            Answer::ActivePorts(ports.ok().map(|ports| ports.items))
        }
        Request::Feature(index, call) => Answer::Feature(index, call.run(plugin).await),
        Request::Report(report, segments) => {
            debug!("reporting {:?} for {:?}", report.status, report.ports);
            let (ports, none) = (report.ports.as_slice(), [].as_slice());
            let (up, down) =
                if report.status == Status::Down { (none, ports) } else { (ports, none) };
            let failed = match plugin
                .update_device_list(up, down, report.status == Status::UpAndRefresh)
                .await
            {
                Ok(reply) => {
                    let failed = [reply.failed_up, reply.failed_down].concat();
                    for port in &failed {
                        warn!(
                            "the server could not set the status of port {port}; it will be sent again"
                        );
                    }
                    failed
                }
                Err(error) => {
                    warn!(
                        "cannot report the status of {} ports, and will try again: {error}",
                        ports.len()
                    );
                    ports.to_vec()
                }
            };
            Answer::Report { report, segments, failed }
        }
    }
}

fn cannot_compare(error: &agent_rpc::Error) {
    warn!("cannot compare this host's state with the server's, and will try again: {error}");
}
