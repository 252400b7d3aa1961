//! Descriptions of ports to add.

use std::net::IpAddr;

use net_support::{MacAddr, TunnelType};

use super::vif::{ATTACHED_MAC, IFACE_ID, IFACE_STATUS};
use super::{StringMap, Vlan};

/// A port with one interface of the same name.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[must_use]
pub struct PortSpec {
    pub(super) name: String,
    pub(super) kind: String,
    pub(super) options: StringMap,
    pub(super) external_ids: StringMap,
    pub(super) other_config: StringMap,
    pub(super) vlan: Option<Vlan>,
    pub(super) mac: Option<MacAddr>,
    pub(super) mtu_request: Option<u32>,
}

impl PortSpec {
    /// A port whose interface has this type.
    pub fn new(name: impl Into<String>, kind: impl Into<String>) -> Self {
        Self { name: name.into(), kind: kind.into(), ..Self::default() }
    }

    /// A network device that something else makes.
    pub fn system(name: impl Into<String>) -> Self {
        Self::new(name, "")
    }

    /// A network device that the switch makes.
    pub fn internal(name: impl Into<String>) -> Self {
        Self::new(name, "internal")
    }

    /// One end of a link between two bridges.
    pub fn patch(name: impl Into<String>, peer: impl AsRef<str>) -> Self {
        Self::new(name, "patch").option("peer", peer)
    }

    /// A tunnel, whose key is matched and set by flows.
    pub fn tunnel(name: impl Into<String>, tunnel: &Tunnel) -> Self {
        let options = [
            ("local_ip", Some(tunnel.local_ip.to_string())),
            ("remote_ip", Some(tunnel.remote_ip.to_string())),
            ("in_key", Some("flow".into())),
            ("out_key", Some("flow".into())),
            ("df_default", Some(tunnel.dont_fragment.to_string())),
            ("csum", tunnel.checksum.then(|| "true".into())),
            ("tos", tunnel.tos.map(Tos::to_option)),
            ("dst_port", tunnel.udp_port.map(|port| port.to_string())),
            ("packet_type", (tunnel.interface_type() == "ip6gre").then(|| "legacy_l2".into())),
        ];
        let options = options.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
        Self { options, ..Self::new(name, tunnel.interface_type()) }
    }

    /// The port's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Sets a key in the interface's `options`.
    pub fn option(mut self, key: &str, value: impl AsRef<str>) -> Self {
        self.options.insert(key, value.as_ref());
        self
    }

    /// Sets a key in the interface's `external_ids`.
    pub fn external_id(mut self, key: &str, value: impl AsRef<str>) -> Self {
        self.external_ids.insert(key, value.as_ref());
        self
    }

    /// Sets a key in the port's `other_config`.
    pub fn other_config(mut self, key: &str, value: impl AsRef<str>) -> Self {
        self.other_config.insert(key, value.as_ref());
        self
    }

    /// Marks the interface as an active [`Vif`](super::Vif).
    pub fn vif(self, id: impl ToString, mac: MacAddr) -> Self {
        self.external_id(IFACE_ID, id.to_string())
            .external_id(IFACE_STATUS, "active")
            .external_id(ATTACHED_MAC, mac.to_string())
    }

    /// Sets the port's VLANs, so that it is never on the bridge without them.
    pub fn vlan(self, vlan: Vlan) -> Self {
        Self { vlan: Some(vlan), ..self }
    }

    /// Asks for an Ethernet address. The switch sets it on internal interfaces only.
    pub fn mac(self, mac: MacAddr) -> Self {
        Self { mac: Some(mac), ..self }
    }

    /// Asks for an MTU.
    pub fn mtu_request(self, mtu: u32) -> Self {
        Self { mtu_request: Some(mtu), ..self }
    }
}

/// The settings of a tunnel port.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tunnel {
    /// The encapsulation.
    pub kind: TunnelType,
    /// This end.
    pub local_ip: IpAddr,
    /// The far end.
    pub remote_ip: IpAddr,
    /// The UDP port, if it is not the encapsulation's usual one.
    pub udp_port: Option<u16>,
    /// Whether outer headers have the Don't Fragment bit. The default is true.
    pub dont_fragment: bool,
    /// Whether outer headers have a checksum. The default is false.
    pub checksum: bool,
    /// The TOS byte of outer headers, if it is not 0.
    pub tos: Option<Tos>,
}

/// Where a tunnel packet gets its TOS byte.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tos {
    /// From the packet that it carries.
    Inherit,
    /// This whole byte, which is a DSCP times four.
    Fixed(u8),
}

impl Tos {
    fn to_option(self) -> String {
        match self {
            Self::Inherit => "inherit".into(),
            Self::Fixed(byte) => byte.to_string(),
        }
    }
}

impl Tunnel {
    /// A tunnel with the switch's defaults.
    pub fn new(kind: TunnelType, local_ip: IpAddr, remote_ip: IpAddr) -> Self {
        Self {
            kind,
            local_ip,
            remote_ip,
            udp_port: None,
            dont_fragment: true,
            checksum: false,
            tos: None,
        }
    }

    /// The interface type that the switch must support: GRE has another one for IPv6.
    pub fn interface_type(&self) -> &'static str {
        match (self.kind, self.remote_ip) {
            (TunnelType::Gre, IpAddr::V6(_)) => "ip6gre",
            (kind, _) => kind.as_str(),
        }
    }
}
