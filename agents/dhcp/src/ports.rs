//! The `ports` subcommand: whether each port is served, with what, and when it last took a lease.

use std::net::IpAddr;
use std::time::SystemTime;

use agent_runtime::admin::{PortNames, PortSelector, Reply, Table, by_prefix};
use dhcp_driver::{DhcpDriver, IpVersion, OfferedOption, OptionSource, Port, PortService};
use jiff::Timestamp;
use neutron_types::NetworkId;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::state::{KnownPort, NetworkPorts, State};

/// Which ports are meant.
#[derive(Debug, clap::Args, Serialize, Deserialize)]
pub(crate) struct Selection {
    /// A port's id or the start of it, its interface, its MAC address or one of its IP addresses
    port: Option<PortSelector>,

    /// Only the ports of the network with this id, or with an id that starts so
    #[arg(long)]
    network: Option<String>,
}

impl Selection {
    /// An address can be in several networks, and then each of its ports is meant.
    pub(crate) fn find(&self, state: &State) -> Result<Vec<NetworkPorts>, String> {
        let network = self.network.as_deref();
        let network = network.map(|it| by_prefix("network", it, state.summaries().into_keys()));
        let network = network.transpose()?;
        let find = |wanted: &dyn Fn(&Port) -> bool| {
            state.ports(|id, port| network.is_none_or(|it| it == id) && wanted(port))
        };
        let Some(name) = &self.port else { return Ok(find(&|_| true)) };
        let found = find(&|port| {
            let addresses = port.fixed_ips.iter().map(|ip| ip.ip_address);
            name.matches(&PortNames::new(port.id).macs([port.mac_address]).addresses(addresses))
        });
        let cause = match state.first_sync() {
            _ if !found.is_empty() => return Ok(found),
            _ if state.is_disabled() => "this agent is disabled".into(),
            Err(cause) => cause,
            Ok(_) => "no network that is scheduled here has it".into(),
        };
        Err(format!("this host does not serve {:?}: {cause}", name.to_string()))
    }

    /// Adds what the driver finds on the host. A port that was asked for by name is shown in full.
    pub(crate) async fn answer(&self, found: Vec<NetworkPorts>, driver: &dyn DhcpDriver) -> Reply {
        let mut rows = Vec::new();
        for NetworkPorts { id, view, ports } in found {
            let mut services = match view {
                Some(view) => driver.ports(&view).await,
                None => Ok(Default::default()),
            };
            for KnownPort { port, refusals } in ports {
                let mut service = PortService::default();
                match &mut services {
                    Ok(services) => service = services.remove(&port.id).unwrap_or_default(),
                    Err(error) => (service.refusals)
                        .extend(port.fixed_ips.iter().map(|ip| (ip.ip_address, error.to_string()))),
                }
                service.refusals.extend(refusals);
                rows.push(Row::new(id, port, service));
            }
            tokio::task::yield_now().await;
        }

        let mut table =
            Table::new(["PORT", "MAC", "NETWORK", "ADDRESS", "SERVED", "LAST LEASE", "WHY NOT"]);
        rows.iter().for_each(|row| row.add_to(&mut table));
        let details = rows.iter().filter(|_| self.port.is_some()).map(Row::details);
        let text = table.to_string() + &String::from_iter(details);
        Reply::new(text, json!({"ports": Value::from_iter(rows.iter().map(Row::json))}))
    }
}

const NO_ADDRESS: &str = "it has no address";

struct Row {
    network: NetworkId,
    port: Port,
    service: PortService,
}

impl Row {
    fn new(network: NetworkId, port: Port, service: PortService) -> Self {
        let mut row = Self { network, port, service };
        if row.refusal().is_some() {
            row.service.options.clear();
        }
        row
    }

    fn addresses(&self) -> impl Iterator<Item = (IpAddr, Option<&String>, Option<String>)> {
        self.port.fixed_ips.iter().map(|ip| ip.ip_address).map(|address| {
            let leased_at = self.service.leased_at.get(&address).and_then(timestamp);
            (address, self.service.refusals.get(&address), leased_at)
        })
    }

    /// Why none of its addresses is served, if none is.
    fn refusal(&self) -> Option<&str> {
        let all: Option<Vec<_>> = self.addresses().map(|(_, refusal, _)| refusal).collect();
        Some(all?.first().map_or(NO_ADDRESS, |first| first.as_str()))
    }

    fn add_to(&self, table: &mut Table<7>) {
        let (Port { id, mac_address, .. }, network) = (&self.port, &self.network);
        for (address, refusal, leased_at) in self.addresses() {
            let served = if refusal.is_none() { "yes" } else { "no" };
            let (leased_at, why) = (leased_at.unwrap_or("-".into()), refusal.map_or("", |it| it));
            table.row([id, mac_address, network, &address, &served, &leased_at, &why]);
        }
        if self.port.fixed_ips.is_empty() {
            table.row([id, mac_address, network, &"-", &"no", &"-", &NO_ADDRESS]);
        }
    }

    fn details(&self) -> String {
        let PortService { options, omissions, .. } = &self.service;
        let mut text = String::new();
        if !options.is_empty() {
            let mut table = Table::new(["OPTION", "IP", "FROM", "VALUE"]);
            for it in options {
                let value = if it.value.is_empty() { "(withheld)" } else { &it.value };
                table.row([&it.name, &ip_version(it), &source(it), &value]);
            }
            text += &format!("\nThe options of port {}:\n{table}", self.port.id);
        }
        text + &String::from_iter(omissions.iter().map(|omission| format!("{omission}\n")))
    }

    fn json(&self) -> Value {
        let address = |(address, reason, leased_at): (_, Option<_>, _)| json!({"address": address, "served": reason.is_none(), "reason": reason, "last_lease": leased_at});
        let option = |it: &OfferedOption| json!({"name": it.name, "value": it.value, "ip_version": ip_version(it), "source": source(it)});
        json!({
            "id": self.port.id,
            "network": self.network,
            "mac_address": self.port.mac_address,
            "device_owner": self.port.device_owner,
            "served": self.refusal().is_none(),
            "reason": self.refusal(),
            "last_lease": self.service.leased_at.values().max().and_then(timestamp),
            "addresses": Value::from_iter(self.addresses().map(address)),
            "options": Value::from_iter(self.service.options.iter().map(option)),
            "left_out": self.service.omissions,
        })
    }
}

fn timestamp(time: &SystemTime) -> Option<String> {
    Timestamp::try_from(*time).ok().map(|time| format!("{time:.0}"))
}

fn ip_version(option: &OfferedOption) -> u8 {
    if option.ip_version == IpVersion::V4 { 4 } else { 6 }
}

fn source(option: &OfferedOption) -> String {
    match option.source {
        OptionSource::Settings => "settings".into(),
        OptionSource::Network => "network".into(),
        OptionSource::Subnet(id) => format!("subnet {id}"),
        OptionSource::Port => "port".into(),
    }
}
