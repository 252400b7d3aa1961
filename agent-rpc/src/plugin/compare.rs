//! The cheap questions by which a cache is compared with the server.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use net_support::Gather;
use neutron_types::{MacAddr, NetworkId, PortId};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use uuid::Uuid;

use super::{Filter, PluginClient};
use crate::cache::{Comparison, Depth, Summary};
use crate::lenient::{parse_prefix, readable};
use crate::resources::{EtherType, ResourceType};
use crate::{Error, Listing, api};

/// How far back "recent" goes. The host's and the server's clocks may differ by minutes.
const RECENT: Duration = Duration::from_secs(300);
/// How long a push may be on its way without its change seeming to have been missed.
const PUSH_DELAY: Duration = Duration::from_secs(5);
const IDS_PER_CALL: usize = 500;
/// The server lists every rule again for each port.
const SAMPLE_PORTS_PER_CALL: usize = 20;

#[derive(Deserialize)]
struct Revision {
    id: Uuid,
    revision_number: Option<u64>,
}

#[derive(Deserialize)]
struct Object {
    #[serde(rename = "versioned_object.data")]
    data: Revision,
}

#[derive(Deserialize)]
struct GroupInfo {
    sg_member_ips: HashMap<Uuid, BTreeMap<EtherType, Addresses>>,
}

/// The server pairs each address with a MAC address, which is not used.
#[derive(Deserialize)]
struct Addresses(#[serde(deserialize_with = "readable")] Vec<(String, IgnoredAny)>);

impl PluginClient {
    /// Fetches the revisions and addresses for a comparison, one call at a time. It changes nothing on the server.
    ///
    /// Except for a revalidation, it returns 5 s after the last answer, so that the pushes on their way have arrived.
    pub async fn compare(&self, comparison: &Comparison) -> Result<Summary, Error> {
        let mut summary = Summary::default();
        for filter in &comparison.filters {
            let revisions = self.revisions(filter, comparison).await?.into_iter();
            let entry = |it: Revision| (it.id.as_u128(), it.revision_number.unwrap_or_default());
            summary.revisions.extend(revisions.map(entry));
        }
        for ports in comparison.sample_ports.chunks(SAMPLE_PORTS_PER_CALL) {
            for (remote, versions) in self.group_info(ports).await?.sg_member_ips {
                let read = |(version, Addresses(addresses))| {
                    let prefixes = addresses.iter().filter_map(|(text, _)| parse_prefix(text));
                    (version, prefixes.map(|prefix| prefix.trunc()).gather())
                };
                let known = summary.addresses.entry(remote.as_u128()).or_default();
                known.extend(versions.into_iter().map(read));
            }
        }
        if !comparison.is_revalidation {
            tokio::time::sleep(PUSH_DELAY).await;
        }
        Ok(summary)
    }

    /// The ports of these networks that changed in the last `period`, or a few minutes before it.
    pub async fn changed_ports(
        &self,
        networks: &[NetworkId],
        period: Duration,
    ) -> Result<Listing<api::Port>, Error> {
        let since = ago(period.saturating_add(RECENT));
        self.ports(&json!({"network_id": networks, "changed_since": since})).await
    }

    /// Those of these ports that the server has not changed since it listed them.
    ///
    /// It asks after 5 s, so that the news that was on its way has arrived.
    pub async fn unchanged_ports(&self, ports: &[api::Port]) -> Result<Vec<api::Port>, Error> {
        tokio::time::sleep(PUSH_DELAY).await;
        let version = |port: &api::Port| (port.id, port.revision_number, port.status);
        let mut unchanged = Vec::new();
        for ports in ports.chunks(IDS_PER_CALL) {
            let ids = Vec::from_iter(ports.iter().map(|port| port.id));
            let mut listed = self.ports(&json!({"id": ids})).await?.items;
            listed.retain(|new| ports.iter().any(|old| version(old) == version(new)));
            unchanged.extend(listed);
        }
        Ok(unchanged)
    }

    /// Those of these addresses that no port of their network has.
    ///
    /// If there are any, it returns 5 s after the answer, so that the news on its way has arrived.
    pub async fn vanished_addresses(
        &self,
        mut addresses: BTreeSet<(NetworkId, MacAddr)>,
    ) -> Result<BTreeSet<(NetworkId, MacAddr)>, Error> {
        #[derive(Deserialize)]
        struct Port {
            network_id: NetworkId,
            mac_address: MacAddr,
        }
        // The server would take an empty list for no filter.
        if addresses.is_empty() {
            return Ok(addresses);
        }
        let (networks, macs): (BTreeSet<_>, BTreeSet<_>) = addresses.iter().copied().unzip();
        let args = json!({"filters": {"network_id": networks, "mac_address": macs}});
        for port in self.call::<Vec<Port>>(0, "get_ports", args).await? {
            addresses.remove(&(port.network_id, port.mac_address));
        }
        if !addresses.is_empty() {
            tokio::time::sleep(PUSH_DELAY).await;
        }
        Ok(addresses)
    }

    async fn revisions(
        &self,
        filter: &Filter,
        comparison: &Comparison,
    ) -> Result<Vec<Revision>, Error> {
        let (kind, Some((field, ids))) = filter.parts() else { return Ok(Vec::new()) };
        let mut revisions = Vec::new();
        for ids in ids.as_array().into_iter().flat_map(|ids| ids.chunks(IDS_PER_CALL)) {
            let mut filters = json!({field: ids});
            if comparison.depth == Depth::Recent {
                filters["changed_since"] = ago(comparison.gap.saturating_add(RECENT));
            }
            if kind == ResourceType::Port {
                let args = json!({"filters": filters});
                revisions.extend(self.call::<Vec<Revision>>(0, "get_ports", args).await?);
                continue;
            }
            // Building a group's rules is most of its cost. And the object layer knows no
            // `changed_since`, though the query beneath it does.
            filters["fields"] = json!(["id", "revision_number"]);
            filters["validate_filters"] = false.into();
            let args = json!({"resource_type": kind, "version": null, "filter_kwargs": filters});
            let objects: Vec<Object> = self.call(1, "bulk_pull", args).await?;
            revisions.extend(objects.into_iter().map(|object| object.data));
        }
        Ok(revisions)
    }

    /// This reads members' addresses from their columns, where other calls build each port.
    async fn group_info(&self, ports: &[PortId]) -> Result<GroupInfo, Error> {
        let args = json!({"devices": ports, "call_version": "1.3"});
        self.call(3, "security_group_info_for_devices", args).await
    }
}

/// The value of a `changed_since` filter.
fn ago(period: Duration) -> Value {
    let time = jiff::Timestamp::now().checked_sub(period).unwrap_or(jiff::Timestamp::UNIX_EPOCH);
    json!([time.strftime("%Y-%m-%dT%H:%M:%SZ").to_string()])
}
