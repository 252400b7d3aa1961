//! Asks the server for the facts that the judge needs, within one question's limits.

use std::collections::BTreeSet;
use std::time::Duration;

use agent_rpc::PluginClient;
use agent_rpc::plugin::Filter;
use agent_rpc::resources::Resource;
use futures_util::future::join_all;
use neutron_types::PortId;
use tokio::time::{Instant, timeout_at};

use super::judge::{Facts, Need, Pulled};

/// A server that says nothing at all for this long is taken to be away.
const FIRST_ANSWER: Duration = Duration::from_secs(5);
/// With the switch's trace, this stays within the time that a client waits.
const DEADLINE: Duration = Duration::from_secs(11);
const MAX_FACTS: usize = 96;
/// The most ports that one address or name may stand for.
const MAX_PORTS: usize = 32;

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Rpc(#[from] agent_rpc::Error),
    #[error(transparent)]
    Malformed(#[from] agent_rpc::Malformed),
    #[error(transparent)]
    Router(#[from] agent_rpc::plugin::routers::RouterWithheld),
    #[error("there are {0} such ports, so name one by its id")]
    TooMany(usize),
}

/// Afterwards each need has an answer or a cause of failure, or `facts` is closed.
pub(super) async fn fetch(
    plugin: &PluginClient,
    needs: BTreeSet<Need>,
    facts: &mut Facts,
    asked_at: Instant,
) {
    if !plugin.is_connected() {
        return facts.close("the broker is not connected");
    }
    if facts.len() + needs.len() > MAX_FACTS {
        return facts.close("the path needs too many questions to the server");
    }
    let deadline = asked_at + if facts.len() == 0 { FIRST_ANSWER } else { DEADLINE };
    let answers = join_all(needs.iter().map(|need| timeout_at(deadline, pull(plugin, need)))).await;
    for (need, answer) in needs.into_iter().zip(answers) {
        match answer {
            Ok(answer) => facts.insert(need, answer.map_err(|error| error.to_string())),
            Err(_) => facts.close("the server did not answer in time"),
        }
    }
}

async fn pull(plugin: &PluginClient, need: &Need) -> Result<Pulled, Error> {
    let mut pulled = Pulled::default();
    let mut objects = async |filter| add(plugin, &mut pulled, filter).await;
    match need {
        Need::Port(id) => objects(Filter::Ports(vec![*id])).await?,
        Need::Prefix(prefix) => objects(few(plugin.ports_with_prefix(prefix).await?)?).await?,
        Need::Mac(mac) => objects(few(plugin.ports_with_mac(*mac).await?)?).await?,
        Need::Owners(network, address) => {
            objects(few(plugin.ports_with_address(*network, *address).await?)?).await?
        }
        Need::Users(network, address) => {
            let users = plugin.address_users(*network, *address).await?;
            objects(few(users.paired)?).await?;
            pulled.unsecured = users.unsecured;
        }
        Need::Network(id) => {
            let mut network = Pulled::default();
            let segments = add(plugin, &mut network, Filter::Networks(vec![*id]));
            tokio::try_join!(segments, objects(Filter::NetworkSubnets(vec![*id])))?;
            pulled.segments = network.segments;
        }
        Need::Groups(ids) => objects(Filter::SecurityGroups(ids.clone())).await?,
        Need::Members(id) => pulled.members = plugin.members(&[*id]).await?.items,
        Need::AddressGroup(id) => objects(Filter::AddressGroups(vec![*id])).await?,
        Need::Agent(host) => pulled.agent = plugin.agent("Open vSwitch agent", host).await?,
        Need::LocalIps(address) => {
            objects(Filter::AllLocalIpAssociations).await?;
            pulled.local_ips.retain(|it| it.local_ip.address == *address);
            let ports = pulled.local_ips.iter().map(|it| it.fixed_port_id).collect();
            add(plugin, &mut pulled, Filter::Ports(ports)).await?;
        }
        Need::RoutersOn(networks) => pulled.routers = plugin.routers_on(networks).await?,
        Need::RouterPorts(id) => {
            objects(Filter::Ports(plugin.router_ports(*id).await?)).await?;
            let networks = pulled.ports.iter().map(|port| port.network_id).collect();
            add(plugin, &mut pulled, Filter::NetworkSubnets(networks)).await?;
        }
        Need::Router(id, host) => pulled.router = Some(plugin.router(*id, host).await??),
        Need::Forwardings(id) => pulled.forwardings = plugin.port_forwardings(id).await?,
    }
    Ok(pulled)
}

fn few(ports: Vec<PortId>) -> Result<Filter, Error> {
    if ports.len() > MAX_PORTS {
        Err(Error::TooMany(ports.len()))
    } else {
        Ok(Filter::Ports(ports))
    }
}

/// An object that cannot be read fails the fact, which would otherwise say that there is none.
async fn add(plugin: &PluginClient, pulled: &mut Pulled, filter: Filter) -> Result<(), Error> {
    let mut listing = plugin.bulk_pull(&filter).await?;
    for resource in listing.items {
        match resource {
            Resource::Port(port) => pulled.ports.push(*port),
            Resource::Network(network) => pulled.segments.extend(network.segments),
            Resource::Subnet(subnet) => pulled.subnets.push(*subnet),
            Resource::SecurityGroup(group) => pulled.groups.push(group),
            Resource::AddressGroup(group) => pulled.prefixes.extend(group.addresses),
            Resource::LocalIpAssociation(association) => pulled.local_ips.push(*association),
            _ => {}
        }
    }
    pulled.ports.sort_unstable_by_key(|port| port.id);
    listing.malformed.pop().map_or(Ok(()), |malformed| Err(malformed.into()))
}
