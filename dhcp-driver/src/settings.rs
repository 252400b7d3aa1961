//! What the operator decides. Defaults are Neutron's, and each field names its option there.

use std::num::NonZeroU32;
use std::path::PathBuf;

use crate::{Error, IpVersion};

/// How this host serves every network. Paths must be absolute.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// `host`: this host's name in port bindings.
    pub host: String,
    /// `dhcp_confs`: holds one directory per server.
    pub dhcp_confs: PathBuf,
    /// `external_pids`: holds the metadata proxies' pid files.
    pub external_pids: PathBuf,
    /// `kill_scripts_path`: where `dnsmasq-kill` and `haproxy-kill` are looked for.
    pub kill_scripts_path: Option<PathBuf>,
    /// Whether a child that dies is started again at once. If not, the next call starts it.
    pub respawn: bool,
    /// Whether the withdrawal of a seal must survive a power failure, as it must where
    /// `offline_start_max_age` is set.
    pub durable_seals: bool,
    /// `integration_bridge`: where devices are plugged.
    pub integration_bridge: String,
    /// `ovs_use_veth`: plug with a veth pair, not an internal port.
    pub use_veth: bool,
    /// Whether `datapath_type` is `netdev`, which finishes no checksums for a veth.
    pub userspace_datapath: bool,
    /// What dnsmasq is told.
    pub dnsmasq: DnsmasqSettings,
    /// When and how the metadata proxy runs.
    pub metadata: MetadataSettings,
}

impl Settings {
    /// The defaults for this host name and `state_path`.
    pub fn new(host: impl Into<String>, state_path: impl Into<PathBuf>) -> Self {
        let state_path = state_path.into();
        Self {
            host: host.into(),
            dhcp_confs: state_path.join("dhcp"),
            external_pids: state_path.join("external/pids"),
            kill_scripts_path: Some("/etc/neutron/kill_scripts".into()),
            respawn: true,
            durable_seals: false,
            integration_bridge: "br-int".into(),
            use_veth: false,
            userspace_datapath: false,
            dnsmasq: DnsmasqSettings::default(),
            metadata: MetadataSettings {
                isolated: false,
                force: false,
                metadata_network: false,
                config_dir: state_path.join("ns-metadata-proxy"),
                socket: state_path.join("metadata_proxy"),
                user: None,
                group: None,
                debug: false,
                timeouts: ProxyTimeouts::default(),
                rate_limit: None,
            },
        }
    }

    /// Spells paths as Neutron does, since they are compared with what its agent left running.
    pub(crate) fn normalized(mut self) -> Result<Self, Error> {
        for (name, path) in [
            ("dhcp_confs", &mut self.dhcp_confs),
            ("external_pids", &mut self.external_pids),
            ("state_path", &mut self.metadata.config_dir),
        ] {
            if !path.is_absolute() || path.to_str().is_none() {
                let reason = format!("{path:?} is not an absolute path in UTF-8");
                return Err(Error::Setting { name, reason });
            }
            *path = path.components().collect();
        }
        Ok(self)
    }
}

/// What dnsmasq is told.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct DnsmasqSettings {
    /// `dhcp_lease_duration`, in seconds. `None` is for ever.
    pub lease_duration: Option<u32>,
    /// `dhcp_renewal_time` (T1), in seconds.
    pub renewal_time: Option<NonZeroU32>,
    /// `dhcp_rebinding_time` (T2), in seconds.
    pub rebinding_time: Option<NonZeroU32>,
    /// `dhcp_broadcast_reply`.
    pub broadcast_reply: bool,
    /// `dns_domain`, or empty.
    pub dns_domain: String,
    /// `dnsmasq_config_file`.
    pub config_file: Option<PathBuf>,
    /// `dnsmasq_dns_servers`.
    pub dns_servers: Vec<String>,
    /// `dnsmasq_local_resolv`.
    pub local_resolv: bool,
    /// `dnsmasq_base_log_dir`.
    pub base_log_dir: Option<PathBuf>,
    /// `dnsmasq_lease_max`.
    pub lease_max: u32,
    /// `dnsmasq_enable_addr6_list`.
    pub addr6_list: bool,
    /// `dnsmasq_txt_record`, or empty.
    pub txt_record: String,
}

impl Default for DnsmasqSettings {
    fn default() -> Self {
        Self {
            lease_duration: Some(86_400),
            renewal_time: None,
            rebinding_time: None,
            broadcast_reply: false,
            dns_domain: "openstacklocal".into(),
            config_file: None,
            dns_servers: Vec::new(),
            local_resolv: false,
            base_log_dir: None,
            lease_max: 1 << 24,
            addr6_list: false,
            txt_record: String::new(),
        }
    }
}

/// When and how the metadata proxy runs.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct MetadataSettings {
    /// `enable_isolated_metadata`: run it on networks with a subnet that has no router.
    pub isolated: bool,
    /// `force_metadata`: run it on every network.
    pub force: bool,
    /// `enable_metadata_network`: on a network in `169.254.0.0/16`, speak for its router.
    pub metadata_network: bool,
    /// Holds haproxy's configuration files.
    pub config_dir: PathBuf,
    /// `metadata_proxy_socket`: where the metadata agent listens.
    pub socket: PathBuf,
    /// `metadata_proxy_user`, a name or a number. The default is this process's.
    pub user: Option<String>,
    /// `metadata_proxy_group`, a name or a number. The default is this process's.
    pub group: Option<String>,
    /// `debug`: haproxy logs at that level.
    pub debug: bool,
    /// The `[metadata_haproxy]` group.
    pub timeouts: ProxyTimeouts,
    /// The `[metadata_rate_limiting]` group, if it is enabled.
    pub rate_limit: Option<RateLimit>,
}

/// The metadata proxy's timeouts, in seconds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProxyTimeouts {
    /// `timeout_connect`.
    pub connect: u32,
    /// `timeout_client`.
    pub client: u32,
    /// `timeout_server`.
    pub server: u32,
    /// `timeout_http_request`.
    pub http_request: u32,
    /// `timeout_http_keep_alive`.
    pub http_keep_alive: u32,
}

impl Default for ProxyTimeouts {
    fn default() -> Self {
        Self { connect: 30, client: 32, server: 32, http_request: 30, http_keep_alive: 30 }
    }
}

/// How many metadata requests one source address may make.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct RateLimit {
    /// `ip_versions`: the family that is counted. With IPv6, haproxy counts IPv4 sources too.
    pub ip_version: IpVersion,
    /// `base_window_duration`, in seconds.
    pub base_window: u32,
    /// `base_query_rate_limit`.
    pub base_limit: u32,
    /// `burst_window_duration`, in seconds.
    pub burst_window: u32,
    /// `burst_query_rate_limit`.
    pub burst_limit: u32,
}

impl RateLimit {
    /// Ten requests in ten seconds, in both windows.
    pub fn new(ip_version: IpVersion) -> Self {
        Self { ip_version, base_window: 10, base_limit: 10, burst_window: 10, burst_limit: 10 }
    }
}
