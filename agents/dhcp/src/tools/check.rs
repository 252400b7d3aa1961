//! The dry run: works out the first step for each network in the state directory, and takes none.
//!
//! It neither registers nor subscribes, and never asks for the list of networks, since that call
//! schedules some.

use agent_rpc::Transport;
use agent_runtime::admin::Findings;
use dhcp_driver::DhcpDriver;
use futures_util::{StreamExt, stream};
use neutron_types::NetworkId;

use crate::agent::now;
use crate::neutron::Neutron;
use crate::serve::require_capabilities;
use crate::state::{HostIdentity, State, Step};
use crate::{Error, Settings, rpc};

const NETWORKS_AT_ONCE: usize = 4;
const UNPREDICTABLE: [&str; 3] = [
    "which networks are scheduled here: those in the state directory are taken to be",
    "changes to devices' addresses and routes, and the release of leases that have ended",
    "whether dnsmasq and haproxy would accept what they are given",
];

pub(super) async fn check(settings: Settings) -> Findings {
    let mut findings = Findings::default();
    let capable = require_capabilities(&settings.driver);
    let predicted = predict(&settings, &mut findings).await;
    findings.problems.extend(capable.err().map(|error| error.to_string()));
    findings.problems.extend(predicted.err().map(|error| error.to_string()));
    findings
}

async fn predict(settings: &Settings, findings: &mut Findings) -> Result<(), Error> {
    let database = settings.ovsdb.connect_passively();
    let driver = (settings.chosen_driver.build)(settings.driver.clone(), database.clone())?;
    let networks = driver.existing_networks().await?;
    let transport = Transport::connect(settings.broker.clone().with_own_queues())?;
    if let Some(replica) = findings.reach(&transport, &database).await {
        let bridge = &settings.driver.integration_bridge;
        if replica.bridge_named(bridge).is_none() {
            findings.problems.push(format!("the switch has no bridge {bridge}"));
        }
        let server = rpc::NeutronRpc::new(&transport, settings.common.host.as_str());
        let (server, driver) = (&server, &*driver);
        let previews = networks
            .into_iter()
            .map(|id| async move { (id, preview(id, settings, server, driver).await) });
        let previews: Vec<_> = stream::iter(previews).buffered(NETWORKS_AT_ONCE).collect().await;
        for (id, preview) in previews {
            let about = |what: String| format!("network {id}: {what}");
            match preview {
                Ok(changes) => findings.changes.extend(changes.into_iter().map(about)),
                Err(error) => findings.problems.push(about(error.to_string())),
            }
        }
        findings.unpredictable.extend(UNPREDICTABLE.map(String::from));
    }
    transport.close().await;
    Ok(())
}

async fn preview(
    id: NetworkId,
    settings: &Settings,
    server: &rpc::NeutronRpc,
    driver: &dyn DhcpDriver,
) -> Result<Vec<String>, Box<dyn std::error::Error>> {
    let Some(snapshot) = server.network(id).await? else {
        return Ok(vec!["it would be removed, as Neutron no longer has it".into()]);
    };
    let identity = HostIdentity::new(settings.common.host.as_str());
    Ok(match State::first_step(identity, settings.pacing, snapshot, now()) {
        Some(Step::Serve(service)) => driver.preview(&service.network).await?,
        Some(Step::ChangePort(change)) => {
            vec![format!("its DHCP port would be {}, and the host made to match", change.verb())]
        }
        Some(Step::Disable) => {
            vec!["it would be removed, as it is down or has no subnet with DHCP".into()]
        }
        Some(Step::Fetch(_) | Step::Release(_)) | None => Vec::new(),
    })
}
