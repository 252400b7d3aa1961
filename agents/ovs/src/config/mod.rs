//! The agent's settings, checked against each other.

mod igmp;
mod layout;
mod options;
mod placement;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use agent_pipeline::firewall::{self, Driver};
use agent_pipeline::tables::int;
use agent_runtime::admin::Endpoints;
use agent_runtime::saved::StateFile;
use agent_runtime::{Capability, CommonOptions, Config, ConfigError, OvsdbSettings};
use ovs_lib::control::Control;
use ovs_lib::{Bridge, openflow, ovsdb};
use serde_json::{Map, Value, json};

pub(crate) use self::igmp::Igmp;
pub(crate) use self::layout::{
    BridgeId, Layout, Link, LinkKind, ManagedBridge, Overlay, PerBridge, Role,
};
pub(crate) use self::options::AgentOptions;
pub use self::options::{OPTIONS, PROGRAM};
use crate::extension::Extension;
use crate::features::EXTENSIONS;

/// Each firewall driver's alias, and the class paths that deployments name it by.
const DRIVERS: [(Driver, &[&str]); 3] = [
    (Driver::Noop, &["noop", "neutron.agent.firewall.NoopFirewallDriver"]),
    (
        Driver::Hybrid,
        &[
            "iptables_hybrid",
            "neutron.agent.linux.iptables_firewall.OVSHybridIptablesFirewallDriver",
        ],
    ),
    (
        Driver::OpenFlow,
        &[
            "openvswitch",
            "neutron.agent.linux.openvswitch_firewall.OVSFirewallDriver",
            "neutron.agent.linux.openvswitch_firewall.firewall.OVSFirewallDriver",
        ],
    ),
];

/// The format of what the agent saves.
pub(crate) const STATE_VERSION: u32 = 1;
pub(crate) const STATE_NAME: &str = "ovs-agent";

/// Everything that the agent is told by its files, flags and environment.
#[derive(Debug, Clone)]
pub struct Settings {
    pub(crate) host: String,
    pub(crate) broker: agent_rpc::Settings,
    pub(crate) report_interval: Duration,
    pub(crate) comparison_interval: Duration,
    pub(crate) report_size: usize,
    /// The part of the state report that never changes.
    pub(crate) configurations: Map<String, Value>,

    pub(crate) ovsdb: OvsdbSettings,
    pub(crate) openflow: openflow::Options,
    /// Where the bridges' management sockets and the control socket are.
    run_dir: PathBuf,
    pub(crate) layout: Layout,
    pub(crate) firewall: firewall::Settings,
    /// Whether the files leave security groups off without saying so.
    pub(crate) is_unfiltered_by_default: bool,
    pub(crate) extensions: Vec<Arc<dyn Extension>>,
    pub(crate) trunk_enabled: bool,
    pub(crate) baremetal_smartnic: bool,
    pub(crate) drop_flows_on_start: bool,

    pub(crate) minimize_polling: bool,
    pub(crate) polling_interval: Duration,
    pub(crate) respawn_interval: Duration,
    pub(crate) quit_timeout: Duration,
    pub(crate) admin: Endpoints,
    pub(crate) state_file: StateFile,
}

impl Settings {
    /// Reads the settings from a configuration that was loaded for [`PROGRAM`].
    pub fn read(config: &Config) -> Result<Self, ConfigError> {
        Self::read_with(config, Vec::new())
    }

    /// As [`read`](Self::read), with more extensions for `[agent] extensions` to choose from.
    pub fn read_with(
        config: &Config,
        extensions: Vec<Arc<dyn Extension>>,
    ) -> Result<Self, ConfigError> {
        let (common, options) = (config.read::<CommonOptions>(), config.read::<AgentOptions>());
        let (broker, ovsdb) = (agent_runtime::broker_settings(config), OvsdbSettings::read(config));
        let shared = [common.as_ref().err(), broker.as_ref().err(), ovsdb.as_ref().err()];
        let own = options.and_then(|options| {
            let chosen = choose_extensions(config, &options.extensions, &extensions);
            let bridges: Vec<_> = chosen.iter().flatten().filter_map(|it| it.bridge()).collect();
            let (layout, firewall) =
                (Layout::read(config, &options, &bridges), read_firewall(config, &options));
            ConfigError::all([
                chosen.as_ref().err(),
                layout.as_ref().err(),
                firewall.as_ref().err(),
            ])?;
            Ok((options, chosen?, layout?, firewall?))
        });
        ConfigError::all(shared.into_iter().chain([own.as_ref().err()]))?;
        let (common, ovsdb, (options, extensions, layout, mut firewall)) = (common?, ovsdb?, own?);
        firewall.logging = extensions.iter().find_map(|extension| extension.log_limit());

        let mut configurations = placement::report(config, common.host.as_str(), &options)?;
        let fields = [
            ("bridge_mappings", json!(options.bridge_mappings)),
            ("integration_bridge", json!(layout.integration_bridge())),
            ("datapath_type", json!(layout.datapath_type)),
            ("vhostuser_socket_dir", json!(options.vhostuser_socket_dir)),
            ("tunnel_types", json!(options.tunnel_types)),
            ("tunneling_ip", json!(options.local_ip)),
            ("l2_population", json!(options.l2_population)),
            ("arp_responder_enabled", json!(layout.has_arp_responder())),
            ("enable_distributed_routing", json!(options.enable_distributed_routing)),
            ("extensions", json!(options.extensions)),
            ("ovs_hybrid_plug", json!(firewall.driver == Driver::Hybrid)),
            ("in_distributed_mode", json!(false)),
            ("baremetal_smartnic", json!(options.baremetal_smartnic)),
            ("log_agent_heartbeats", json!(common.log_agent_heartbeats)),
        ];
        configurations.extend(fields.map(|(name, value)| (name.into(), value)));

        Ok(Self {
            state_file: state_file(&common, &configurations, &firewall, options.trunk_enabled),
            host: common.host.to_string(),
            broker: broker?,
            report_interval: common.report_interval,
            comparison_interval: common.comparison_interval.get(),
            report_size: options.rpc_resources_processing_step.get(),
            configurations,
            run_dir: ovsdb.endpoint().run_dir(),
            ovsdb,
            openflow: openflow::Options::default()
                .timeout(options.of_request_timeout.clamp(MIN_SILENCE, MAX_SILENCE))
                .probe_interval(options.of_inactivity_probe.max(MIN_SILENCE)),
            layout,
            firewall,
            is_unfiltered_by_default: options.enable_security_group
                && options.firewall_driver.is_none(),
            extensions,
            trunk_enabled: options.trunk_enabled,
            baremetal_smartnic: options.baremetal_smartnic,
            drop_flows_on_start: options.drop_flows_on_start,
            minimize_polling: options.minimize_polling,
            polling_interval: options.polling_interval,
            respawn_interval: options.ovsdb_monitor_respawn_interval,
            quit_timeout: options.quitting_rpc_timeout,
            admin: Endpoints::read(config)?,
        })
    }

    pub(crate) fn bridge(&self, database: &ovsdb::Client, bridge: &ManagedBridge) -> Bridge {
        Bridge::new(database.clone(), &bridge.name)
            .with_run_dir(&self.run_dir)
            .with_options(self.openflow)
    }

    pub(crate) fn control(&self) -> Control {
        Control::new(&self.run_dir)
    }

    /// The flows on a bridge that are the agent's to keep.
    pub(crate) fn scope(&self, bridge: &ManagedBridge) -> openflow::Scope {
        let tables: Vec<_> =
            self.extensions.iter().flat_map(|extension| extension.tables()).copied().collect();
        let scope = bridge.role.scope(&tables);
        match bridge.role {
            Role::Integration if self.extensions.is_empty() => {
                scope.with_meters_in(crate::features::drops::METERS)
            }
            Role::Integration => scope.with_meters(),
            _ => scope,
        }
    }

    pub(crate) fn capabilities(&self) -> Vec<Capability> {
        let mut needed = self.own_capabilities().to_vec();
        for capability in self.extensions.iter().flat_map(|extension| extension.capabilities()) {
            if !needed.contains(capability) {
                needed.push(*capability);
            }
        }
        needed
    }

    fn own_capabilities(&self) -> &'static [Capability] {
        if self.uses_iptables() {
            &[Capability::NET_ADMIN, Capability::NET_RAW]
        } else if self.layout.links().any(|(_, link)| link.kind != LinkKind::Patch) {
            &[Capability::NET_ADMIN]
        } else {
            &[]
        }
    }

    pub(crate) fn uses_iptables(&self) -> bool {
        self.firewall.driver == Driver::Hybrid && self.firewall.enable_security_group
    }
}

/// Saved state is tied to the settings that decide what is fetched, and where a segment leads.
fn state_file(
    common: &CommonOptions,
    configurations: &Map<String, Value>,
    firewall: &firewall::Settings,
    trunk_enabled: bool,
) -> StateFile {
    let reported = [
        "baremetal_smartnic",
        "bridge_mappings",
        "enable_distributed_routing",
        "extensions",
        "integration_bridge",
        "l2_population",
        "tunnel_types",
        "tunneling_ip",
    ];
    let driver = DRIVERS.iter().find(|it| it.0 == firewall.driver).map(|(_, names)| names[0]);
    let file = StateFile::new(common, STATE_NAME, STATE_VERSION)
        .tied_to("firewall_driver", json!(driver))
        .tied_to("enable_security_group", json!(firewall.enable_security_group))
        .tied_to("trunk_enabled", json!(trunk_enabled));
    reported.iter().fold(file, |file, &name| file.tied_to(name, configurations[name].clone()))
}

/// Bounds on how long a switch may say nothing before it counts as down. Unlike upstream's
/// timeout, ours starts again with every sign of progress, so it need not cover a whole request.
const MIN_SILENCE: Duration = Duration::from_secs(1);
const MAX_SILENCE: Duration = Duration::from_secs(30);

/// One of `others` takes the place of the agent's own extension of that name.
fn choose_extensions(
    config: &Config,
    names: &[String],
    others: &[Arc<dyn Extension>],
) -> Result<Vec<Arc<dyn Extension>>, ConfigError> {
    let refusal = |problem: String| config.error("agent", "extensions", problem);
    let choose = |name: &String| {
        let other = others.iter().find(|extension| extension.name() == name);
        let extension = match (other, EXTENSIONS.iter().find(|offer| offer.name == name)) {
            (Some(extension), _) => Arc::clone(extension),
            (None, Some(offer)) => (offer.read)(config)?,
            (None, None) => {
                let own = EXTENSIONS.iter().map(|offer| offer.name);
                let known: Vec<_> = others.iter().map(|it| it.name()).chain(own).collect();
                let known = known.join(", ");
                return Err(refusal(format!(
                    "there is no extension {name:?}; this agent has {known}"
                )));
            }
        };
        let is_learned = |table: &&_| [int::LEARNED, int::DROP_COUNTERS].contains(table);
        if let Some(table) = extension.tables().iter().find(is_learned) {
            return Err(refusal(format!(
                "{name} declares table {table}, which the switch learns into"
            )));
        }
        Ok(extension)
    };
    let mut seen = BTreeSet::new();
    let chosen: Vec<_> = names.iter().filter(|&name| seen.insert(name)).map(choose).collect();
    ConfigError::all(chosen.iter().map(|extension| extension.as_ref().err()))?;
    chosen.into_iter().collect()
}

fn read_firewall(
    config: &Config,
    options: &AgentOptions,
) -> Result<firewall::Settings, ConfigError> {
    if options.firewall_driver.is_none()
        && let Some(line) = config.misspelling("securitygroup", "firewall_driver")
    {
        let problem = format!("{line} misspells it, which would leave every port unfiltered");
        return Err(config.error("securitygroup", "firewall_driver", problem));
    }
    let name = options.firewall_driver.as_deref().unwrap_or("noop");
    let Some(&(driver, _)) =
        DRIVERS.iter().find(|(_, names)| names.contains(&name.replace(':', ".").as_str()))
    else {
        let problem =
            format!("there is no driver {name:?}; use openvswitch, iptables_hybrid or noop");
        return Err(config.error("securitygroup", "firewall_driver", problem));
    };
    let ethertype = |text: &String| {
        let digits = text.strip_prefix("0x").or(text.strip_prefix("0X")).unwrap_or(text);
        u16::from_str_radix(digits, 16).map_err(|_| {
            config.error(
                "securitygroup",
                "permitted_ethertypes",
                format!("{text:?} is not 0x0000 to 0xffff"),
            )
        })
    };
    let mut settings = firewall::Settings::new(driver);
    settings.enable_security_group = options.enable_security_group;
    settings.enable_ipset = options.enable_ipset;
    settings.samples_drops = options.sample_drops;
    settings.permitted_ethertypes =
        options.permitted_ethertypes.iter().map(ethertype).collect::<Result<BTreeSet<_>, _>>()?;
    settings.filter_flooded_traffic = options.filter_flooded_traffic;
    settings.igmp_snooping = options.igmp_snooping_enable;
    settings.explicitly_egress_direct = options.explicitly_egress_direct;
    Ok(settings)
}

#[cfg(test)]
pub(crate) mod tests {
    use agent_runtime::Args;

    use super::*;

    pub(crate) fn settings(text: &str) -> Result<Settings, ConfigError> {
        settings_with(text, Vec::new())
    }

    pub(crate) fn settings_with(
        text: &str,
        extensions: Vec<Arc<dyn Extension>>,
    ) -> Result<Settings, ConfigError> {
        let directory = tempfile::tempdir().unwrap();
        let base = "[DEFAULT]\nhost = here\n[ovs]\nresource_provider_default_hypervisor = here\n";
        std::fs::write(directory.path().join("0-base.conf"), base).unwrap();
        std::fs::write(directory.path().join("agent.conf"), text).unwrap();
        let args = Args::default().config_dir(directory.path());
        Settings::read_with(&Config::load_with_environment(&PROGRAM, &args, [])?, extensions)
    }

    #[test]
    fn a_driver_is_known_by_its_alias_or_class_path() {
        for (name, driver) in [
            ("", Driver::Noop),
            ("openvswitch", Driver::OpenFlow),
            (
                "neutron.agent.linux.iptables_firewall.OVSHybridIptablesFirewallDriver",
                Driver::Hybrid,
            ),
        ] {
            let settings = settings(&format!("[securitygroup]\nfirewall_driver = {name}")).unwrap();
            assert_eq!(settings.firewall.driver, driver);
            assert_eq!(settings.configurations["ovs_hybrid_plug"], driver == Driver::Hybrid);
        }
    }

    #[test]
    fn a_bad_value_is_refused_with_its_line_and_cause() {
        for (text, option, cause) in [
            ("[securitygroup]\nfirewall_driver = iptables", "firewall_driver", "\"iptables\""),
            ("[securitygroup]\npermitted_ethertypes = 0x4008,zz", "permitted_ethertypes", "\"zz\""),
            ("[agent]\nextensions = sfc", "extensions", "\"sfc\"; this agent has qos"),
            (
                "[agent]\nenable_distributed_routing = on\ntunnel_types = gre",
                "enable_distributed_routing",
                "l2_population",
            ),
            ("[agent]\ntunnel_types = stt", "tunnel_types", "vxlan, gre or geneve"),
            ("[agent]\ndscp = 64\ntunnel_types = gre", "dscp", "0 to 63"),
            ("[ovs]\nbridge_mappings = a:br-x,b:br-x", "bridge_mappings", "used twice"),
            ("[ovs]\nbridge_mappings = a:br-int", "bridge_mappings", "used twice"),
            (
                "[ovs]\nresource_provider_bandwidths = br-x:1:1",
                "bandwidths",
                "not in bridge_mappings",
            ),
        ] {
            let error = settings(text).unwrap_err().to_string();
            assert!(
                ["agent.conf:2", option, cause].iter().all(|part| error.contains(part)),
                "{error}"
            );
        }
    }

    #[test]
    fn a_misspelled_driver_option_is_refused() {
        for text in [
            "[securitygroup]\nfirewal_driver = openvswitch",
            "[securitygroup]\nfirewall-driver = openvswitch",
            "[security_group]\nfirewall_driver = openvswitch",
        ] {
            let error = settings(text).unwrap_err().to_string();
            assert!(error.contains("agent.conf:2 misspells it"), "{error}");
            assert!(settings(&format!("{text}\n[securitygroup]\nfirewall_driver = noop")).is_ok());
        }
    }

    #[test]
    fn every_refusal_is_named_at_once() {
        let text = "[agent]\nextensions = sfc,qos,taas\ntunnel_types = gre\n\
                    [securitygroup]\nfirewall_driver = iptables";
        let error = settings(text).unwrap_err().to_string();
        let culprits = ["\"sfc\"", "\"taas\"", "local_ip", "\"iptables\""];
        assert!(culprits.iter().all(|it| error.contains(it)), "{error}");
    }

    #[test]
    fn an_extension_may_not_declare_the_learned_table() {
        use ovs_lib::flow::TableId;

        use crate::extension::{Failure, Plan, WiredPort};

        #[derive(Debug)]
        struct Declaring(&'static [TableId]);

        impl Extension for Declaring {
            fn name(&self) -> &'static str {
                "mine"
            }

            fn tables(&self) -> &[TableId] {
                self.0
            }

            fn plan(&self, _: &WiredPort<'_>) -> Result<Plan, Failure> {
                Ok(Plan::default())
            }
        }

        let read =
            |tables| settings_with("[agent]\nextensions = mine", vec![Arc::new(Declaring(tables))]);
        assert!(read(&[TableId(200)]).is_ok());
        assert!(read(&[int::LEARNED]).unwrap_err().to_string().contains("table 63"));
    }

    #[test]
    fn tunnels_need_an_endpoint() {
        assert!(
            settings("[agent]\ntunnel_types = gre").unwrap_err().to_string().contains("local_ip")
        );
        assert!(settings("[agent]\ntunnel_types = gre\n[ovs]\nlocal_ip = 2001:db8::1").is_ok());
    }
}
