//! The calls for distributed routing.

use std::net::IpAddr;

use ipnet::IpNet;
use neutron_types::{MacAddr, NetworkId, SubnetId};
use serde::Deserialize;
use serde_json::{Value, json};

use super::PluginClient;
use crate::{Error, Listing, api};

/// The source MAC address that a host's distributed routers use towards other hosts.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct DvrMac {
    /// The host.
    pub host: String,
    /// Its address.
    pub mac_address: MacAddr,
}

/// A subnet and the router interface on it.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct DvrSubnet {
    /// The subnet.
    pub id: SubnetId,
    /// Its network.
    pub network_id: NetworkId,
    /// Its addresses.
    pub cidr: IpNet,
    /// Its default gateway.
    pub gateway_ip: Option<IpAddr>,
    /// The interface's MAC address.
    pub gateway_mac: MacAddr,
}

impl PluginClient {
    /// This host's DVR address. The first call allocates one, and announces it to every agent.
    pub async fn dvr_mac(&self) -> Result<DvrMac, Error> {
        self.call(0, "get_dvr_mac_address_by_host", json!({"host": *self.host})).await
    }

    /// Every host's DVR address.
    pub async fn dvr_macs(&self) -> Result<Vec<DvrMac>, Error> {
        self.call(0, "get_dvr_mac_address_list", json!({})).await
    }

    /// A subnet, with the MAC address of the port that has `interface`, or else the gateway's
    /// address. `None` means that the subnet or that port does not exist.
    pub async fn subnet_for_dvr(
        &self,
        subnet: SubnetId,
        interface: Option<IpAddr>,
    ) -> Result<Option<DvrSubnet>, Error> {
        let fixed_ips =
            interface.map(|ip_address| [api::FixedIp { subnet_id: subnet, ip_address }]);
        let args = json!({"subnet": subnet, "fixed_ips": fixed_ips});
        let reply: Value = self.call(0, "get_subnet_for_dvr", args).await?;
        let found = (reply != json!({})).then(|| DvrSubnet::deserialize(reply));
        found.transpose().map_err(|error| Error::invalid("reply to get_subnet_for_dvr", error))
    }

    /// This host's ports on a subnet that a distributed router serves. They come without their
    /// addresses.
    pub async fn dvr_ports(&self, subnet: SubnetId) -> Result<Listing<api::Port>, Error> {
        let args = json!({"host": *self.host, "subnet": subnet});
        self.call(0, "get_ports_on_host_by_subnet", args).await
    }
}
