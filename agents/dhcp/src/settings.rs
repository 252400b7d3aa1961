//! The DHCP agent's options, and the settings that they make.

use std::num::{NonZeroU32, NonZeroUsize};
use std::path::{PathBuf, absolute};
use std::time::Duration;

use agent_runtime::admin::Endpoints;
use agent_runtime::{
    CommonOptions, Config, ConfigError, Options, OvsdbOptions, OvsdbSettings, Program, Unsupported,
};
use dhcp_driver::{IpVersion, RateLimit};

use crate::Driver;
use crate::state::Pacing;

const OVS_INTERFACE_DRIVERS: [&str; 2] =
    ["openvswitch", "neutron.agent.linux.interface.OVSInterfaceDriver"];

/// The DHCP agent's name and options.
pub const PROGRAM: Program = Program::new(
    "neutron-dhcp-agent",
    &[AgentOptions::DECLARED, DnsmasqOptions::DECLARED, MetadataOptions::DECLARED],
)
.with_usual_file("dhcp_agent.ini")
.with_unsupported(&[
    Unsupported::ignored("DEFAULT", "bulk_reload_interval", "changes always share a reload"),
    Unsupported::ignored("DEFAULT", "dhcp_domain", "set dns_domain"),
    Unsupported::ignored("DEFAULT", "dhcp_delete_namespaces", "unused ones are always deleted"),
    Unsupported::ignored("DEFAULT", "dnsmasq_dns_server", "set dnsmasq_dns_servers"),
    Unsupported::ignored("DEFAULT", "ovs_integration_bridge", "set [ovs] integration_bridge"),
]);

agent_runtime::options! {
    struct AgentOptions {
        DEFAULT {
            /// Only this driver is supported.
            dhcp_driver: String = "neutron.agent.linux.dhcp.Dnsmasq",
            /// Only this driver, by this name or its class path, is supported.
            interface_driver: String = "openvswitch",
            /// Plug each DHCP port with a veth pair, not an internal port.
            ovs_use_veth: bool = false,
            /// Where dnsmasq's files are kept.
            dhcp_confs: PathBuf = "$state_path/dhcp",
            /// Where the metadata proxies' pid files are kept.
            external_pids: PathBuf = "$state_path/external/pids",
            /// The wait before a failure is retried. It doubles with each failure, up to 60 s.
            resync_interval: Duration = 5,
            /// The least time between two fetches of the whole list of networks.
            resync_throttle: Duration = 1,
            /// How many networks to work on at once. There is no limit unless this is set.
            num_sync_threads: Option<NonZeroUsize>,
        }
        agent {
            /// The availability zone that this agent belongs to.
            availability_zone: String = "nova",
            /// With 0, a dead child stays dead until its network changes. With any other value,
            /// it is started again at once.
            check_child_processes_interval: u32 = 60,
            /// Only `respawn` is supported.
            check_child_processes_action: String = "respawn",
            /// Where `dnsmasq-kill` and `haproxy-kill` scripts are looked for.
            kill_scripts_path: Option<PathBuf> = "/etc/neutron/kill_scripts/",
        }
    }
}

agent_runtime::options! {
    struct DnsmasqOptions {
        DEFAULT {
            /// The lease time in seconds, or -1 for no end.
            dhcp_lease_duration: i64 = 86400,
            /// T1 in seconds, or 0 for half the lease time.
            dhcp_renewal_time: u32 = 0,
            /// T2 in seconds, or 0 for 7/8 of the lease time.
            dhcp_rebinding_time: u32 = 0,
            /// Broadcast every DHCP reply.
            dhcp_broadcast_reply: bool = false,
            /// The domain of guests' names.
            dns_domain: String = "openstacklocal",
            /// A file of further dnsmasq directives.
            dnsmasq_config_file: Option<PathBuf>,
            /// The DNS servers that dnsmasq forwards to.
            dnsmasq_dns_servers: Vec<String>,
            /// Without `dnsmasq_dns_servers`, forward to the servers in the host's resolv.conf.
            dnsmasq_local_resolv: bool = false,
            /// Log each network's DHCP and DNS traffic under this directory.
            dnsmasq_base_log_dir: Option<PathBuf>,
            /// The most leases that one dnsmasq holds.
            dnsmasq_lease_max: u32 = 16777216,
            /// Offer a port's several addresses in one IPv6 subnet as a list.
            dnsmasq_enable_addr6_list: bool = false,
            /// A TXT record that every dnsmasq serves, as `name,text`.
            dnsmasq_txt_record: String,
        }
    }
}

agent_runtime::options! {
    struct MetadataOptions {
        DEFAULT {
            /// Run a metadata proxy on networks that have a subnet with no router.
            enable_isolated_metadata: bool = false,
            /// Run a metadata proxy on every network.
            force_metadata: bool = false,
            /// On a network in 169.254.0.0/16, let the proxy speak for the attached router.
            enable_metadata_network: bool = false,
            /// The metadata agent's socket.
            metadata_proxy_socket: PathBuf = "$state_path/metadata_proxy",
            /// The proxy's user, by name or number. The default is the agent's own.
            metadata_proxy_user: Option<String>,
            /// The proxy's group, by name or number. The default is the agent's own.
            metadata_proxy_group: Option<String>,
        }
        metadata_rate_limiting {
            /// Limit each guest's metadata requests.
            rate_limit_enabled: bool = false,
            /// The family to limit: 4 or 6. With both, nothing is limited.
            ip_versions: Vec<u8> = 4,
            /// The length of the long window, in seconds.
            base_window_duration: u32 = 10,
            /// The requests allowed in the long window.
            base_query_rate_limit: u32 = 10,
            /// The length of the short window, in seconds.
            burst_window_duration: u32 = 10,
            /// The requests allowed in the short window.
            burst_query_rate_limit: u32 = 10,
        }
        metadata_haproxy {
            /// Seconds allowed for connecting to the metadata agent.
            timeout_connect: u32 = 30,
            /// Seconds that a guest may be silent.
            timeout_client: u32 = 32,
            /// Seconds that the metadata agent may be silent.
            timeout_server: u32 = 32,
            /// Seconds allowed for a whole request.
            timeout_http_request: u32 = 30,
            /// Seconds that an idle connection is kept.
            timeout_http_keep_alive: u32 = 30,
        }
    }
}

/// All that the agent is configured with.
#[derive(Debug)]
pub struct Settings {
    pub(crate) common: CommonOptions,
    pub(crate) availability_zone: String,
    pub(crate) pacing: Pacing,
    pub(crate) broker: agent_rpc::Settings,
    pub(crate) ovsdb: OvsdbSettings,
    pub(crate) chosen_driver: Driver,
    pub(crate) driver: dhcp_driver::Settings,
    pub(crate) admin: Endpoints,
}

impl Settings {
    /// Reads and checks the options of [`PROGRAM`].
    pub fn read(config: &Config) -> Result<Self, ConfigError> {
        Self::read_with_drivers(config, &[])
    }

    /// As [`read`](Self::read), with more drivers for the `dhcp_driver` option to choose from.
    pub fn read_with_drivers(config: &Config, drivers: &[Driver]) -> Result<Self, ConfigError> {
        let drivers = [&[Driver::DNSMASQ], drivers].concat();
        let (common, switch) = (config.read::<CommonOptions>(), config.read::<OvsdbOptions>());
        let agent =
            config.read::<AgentOptions>().and_then(|it| Ok((it.check(config, &drivers)?, it)));
        let (broker, ovsdb) = (agent_runtime::broker_settings(config), OvsdbSettings::read(config));
        ConfigError::all([
            common.as_ref().err(),
            agent.as_ref().err(),
            config.read::<DnsmasqOptions>().as_ref().err(),
            config.read::<MetadataOptions>().as_ref().err(),
            broker.as_ref().err(),
            ovsdb.as_ref().err(),
        ])?;
        let (common, switch, (chosen_driver, agent)) = (common?, switch?, agent?);

        let state_path = full_path(config, "state_path", common.state_path.clone())?;
        let mut driver = dhcp_driver::Settings::new(common.host.as_str(), state_path);
        driver.dhcp_confs = full_path(config, "dhcp_confs", agent.dhcp_confs)?;
        driver.external_pids = full_path(config, "external_pids", agent.external_pids)?;
        driver.kill_scripts_path = agent.kill_scripts_path;
        driver.respawn = agent.check_child_processes_interval > 0;
        driver.durable_seals = !common.offline_start_max_age.is_zero();
        driver.use_veth = agent.ovs_use_veth;
        driver.integration_bridge = switch.integration_bridge;
        driver.userspace_datapath = switch.datapath_type == "netdev";
        config.read::<DnsmasqOptions>()?.apply(config, &mut driver.dnsmasq)?;
        config.read::<MetadataOptions>()?.apply(config, &mut driver.metadata)?;

        Ok(Self {
            availability_zone: agent.availability_zone,
            pacing: Pacing {
                comparison_interval: common.comparison_interval.get(),
                resync_interval: agent.resync_interval,
                resync_throttle: agent.resync_throttle,
                parallel: agent.num_sync_threads,
            },
            broker: broker?,
            ovsdb: ovsdb?,
            common,
            chosen_driver,
            driver,
            admin: Endpoints::read(config)?,
        })
    }
}

/// dnsmasq and haproxy leave the working directory, so they need whole paths.
fn full_path(config: &Config, option: &str, path: PathBuf) -> Result<PathBuf, ConfigError> {
    absolute(path).map_err(|error| config.error("DEFAULT", option, error))
}

impl AgentOptions {
    /// Returns the driver that `dhcp_driver` names.
    fn check(&self, config: &Config, drivers: &[Driver]) -> Result<Driver, ConfigError> {
        let choose = |group, name, value: &str, supported: &[&str], advice: &str| {
            let shown = value.lines().next().unwrap_or_default();
            let problem = format!("{shown:?} is not supported; use {advice}");
            let position = supported.iter().position(|it| *it == value);
            position.ok_or_else(|| config.error(group, name, problem))
        };
        let names = Vec::from_iter(drivers.iter().map(|driver| driver.name));
        let (interface, action) = (&self.interface_driver, &self.check_child_processes_action);
        let driver =
            choose("DEFAULT", "dhcp_driver", &self.dhcp_driver, &names, &names.join(" or "));
        ConfigError::all([
            driver.clone().err(),
            choose("DEFAULT", "interface_driver", interface, &OVS_INTERFACE_DRIVERS, "openvswitch")
                .err(),
            choose("agent", "check_child_processes_action", action, &["respawn"], "respawn").err(),
        ])?;
        if self.resync_interval.is_zero() {
            return Err(config.error("DEFAULT", "resync_interval", "it must be more than 0"));
        }
        if self.resync_throttle > self.resync_interval {
            let problem = "it must not be more than resync_interval";
            return Err(config.error("DEFAULT", "resync_throttle", problem));
        }
        Ok(drivers[driver?])
    }
}

impl DnsmasqOptions {
    fn apply(
        self,
        config: &Config,
        dnsmasq: &mut dhcp_driver::DnsmasqSettings,
    ) -> Result<(), ConfigError> {
        let full = |option, path: Option<_>| path.map(|p| full_path(config, option, p)).transpose();
        dnsmasq.lease_duration = match self.dhcp_lease_duration {
            -1 => None,
            seconds => Some(u32::try_from(seconds).map_err(|_| {
                config.error("DEFAULT", "dhcp_lease_duration", "it must be -1, or 0 to 4294967295")
            })?),
        };
        dnsmasq.renewal_time = NonZeroU32::new(self.dhcp_renewal_time);
        dnsmasq.rebinding_time = NonZeroU32::new(self.dhcp_rebinding_time);
        dnsmasq.broadcast_reply = self.dhcp_broadcast_reply;
        dnsmasq.dns_domain = self.dns_domain;
        dnsmasq.config_file = full("dnsmasq_config_file", self.dnsmasq_config_file)?;
        dnsmasq.dns_servers = self.dnsmasq_dns_servers;
        dnsmasq.local_resolv = self.dnsmasq_local_resolv;
        dnsmasq.base_log_dir = full("dnsmasq_base_log_dir", self.dnsmasq_base_log_dir)?;
        dnsmasq.lease_max = self.dnsmasq_lease_max;
        dnsmasq.addr6_list = self.dnsmasq_enable_addr6_list;
        dnsmasq.txt_record = self.dnsmasq_txt_record;
        Ok(())
    }
}

impl MetadataOptions {
    fn apply(
        self,
        config: &Config,
        metadata: &mut dhcp_driver::MetadataSettings,
    ) -> Result<(), ConfigError> {
        metadata.rate_limit = self.rate_limit(config)?;
        metadata.isolated = self.enable_isolated_metadata;
        metadata.force = self.force_metadata;
        metadata.metadata_network = self.enable_metadata_network;
        metadata.socket = full_path(config, "metadata_proxy_socket", self.metadata_proxy_socket)?;
        metadata.user = self.metadata_proxy_user;
        metadata.group = self.metadata_proxy_group;
        metadata.debug = config.get("DEFAULT", "debug")?;
        metadata.timeouts.connect = self.timeout_connect;
        metadata.timeouts.client = self.timeout_client;
        metadata.timeouts.server = self.timeout_server;
        metadata.timeouts.http_request = self.timeout_http_request;
        metadata.timeouts.http_keep_alive = self.timeout_http_keep_alive;
        Ok(())
    }

    fn rate_limit(&self, config: &Config) -> Result<Option<RateLimit>, ConfigError> {
        if self.ip_versions.iter().any(|version| ![4, 6].contains(version)) {
            return Err(config.error("metadata_rate_limiting", "ip_versions", "it must be 4 or 6"));
        }
        let mut limit = match self.ip_versions[..] {
            [4] if self.rate_limit_enabled => RateLimit::new(IpVersion::V4),
            [6] if self.rate_limit_enabled => RateLimit::new(IpVersion::V6),
            _ => return Ok(None),
        };
        limit.base_window = self.base_window_duration;
        limit.base_limit = self.base_query_rate_limit;
        limit.burst_window = self.burst_window_duration;
        limit.burst_limit = self.burst_query_rate_limit;
        Ok(Some(limit))
    }
}

#[cfg(test)]
mod tests {
    use agent_runtime::Args;

    use super::*;

    fn read(text: &str) -> Result<Settings, ConfigError> {
        Settings::read(&load(text)?)
    }

    fn load(text: &str) -> Result<Config, ConfigError> {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("a.conf"), format!("[DEFAULT]\nhost = h\n{text}")).unwrap();
        let args = Args::default().config_file("/dev/null").config_dir(dir.path());
        Config::load_with_environment(&PROGRAM, &args, [])
    }

    #[test]
    fn the_defaults_are_the_drivers_and_set_no_cap() {
        let settings = read("").unwrap();
        assert_eq!(settings.driver, dhcp_driver::Settings::new("h", "/var/lib/neutron"));
        assert_eq!(settings.pacing.parallel, None);
    }

    #[test]
    fn options_reach_the_driver() {
        let settings = read(
            "dhcp_lease_duration = -1\nnum_sync_threads = 3\novs_use_veth = true\n\
             metadata_proxy_user = 7\n[AGENT]\ncheck_child_processes_interval = 0\n\
             [metadata_rate_limiting]\nrate_limit_enabled = on\nip_versions = 6\n\
             burst_query_rate_limit = 2\n[metadata_haproxy]\ntimeout_server = 9",
        );
        let Settings { driver, pacing, .. } = settings.unwrap();
        assert_eq!(pacing.parallel, NonZeroUsize::new(3));
        assert_eq!((driver.dnsmasq.lease_duration, driver.use_veth), (None, true));
        assert_eq!((driver.respawn, driver.metadata.user.as_deref()), (false, Some("7")));
        let limit = driver.metadata.rate_limit.unwrap();
        assert_eq!((limit.ip_version, limit.base_limit, limit.burst_limit), (IpVersion::V6, 10, 2));
        assert_eq!(driver.metadata.timeouts.server, 9);
    }

    #[test]
    fn the_option_chooses_among_the_drivers() {
        let kea = Driver::new("my.Kea", Driver::DNSMASQ.build);
        let chosen = |text| {
            let settings = Settings::read_with_drivers(&load(text)?, &[kea]);
            settings.map(|settings| settings.chosen_driver.name)
        };
        assert_eq!(chosen(""), Ok(Driver::DNSMASQ.name));
        assert_eq!(chosen("dhcp_driver = my.Kea"), Ok("my.Kea"));
        assert!(chosen("dhcp_driver = x").unwrap_err().to_string().ends_with("Dnsmasq or my.Kea"));
    }

    #[test]
    fn what_is_not_supported_is_refused_by_name() {
        for (text, expected) in [
            ("dhcp_driver = my.Kea", "3: [DEFAULT] dhcp_driver: \"my.Kea\" is not supported"),
            ("interface_driver = linuxbridge", "3: [DEFAULT] interface_driver: \"linuxbridge\""),
            ("[agent]\ncheck_child_processes_action = exit", "4: [agent] check_child_processes"),
            ("resync_throttle = 6", "3: [DEFAULT] resync_throttle: "),
            ("dhcp_lease_duration = -2", "3: [DEFAULT] dhcp_lease_duration: "),
            ("num_sync_threads = 0", "3: [DEFAULT] num_sync_threads: "),
        ] {
            let error = read(text).unwrap_err().to_string();
            assert!(error.contains(&format!("a.conf:{expected}")), "{error}");
        }
        read("interface_driver = neutron.agent.linux.interface.OVSInterfaceDriver").unwrap();
    }
}
