//! The extension's options, checked against each other and against what haproxy can read.

use std::net::{IpAddr, Ipv4Addr};
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};

use agent_runtime::{CommonOptions, Config, ConfigError, Secret};
use ipnet::Ipv4Net;
use neutron_types::{LocalVlan, MacAddr};

use crate::config::AgentOptions;

/// The name that Neutron's agent gives the proxy's files.
const STEM: &str = "host_metadata_proxy";
/// haproxy keeps ten bytes of a socket's address for a suffix.
const LONGEST_SOCKET_PATH: usize = 97;

agent_runtime::options! {
    pub(super) struct MetadataOptions {
        DEFAULT {
            /// Where `metadata_path` keeps haproxy's pid file.
            external_pids: PathBuf = "$state_path/external/pids",
        }
        metadata {
            /// The addresses that stand for guests on this host. Nothing else here may use them.
            provider_cidr: Ipv4Net = "240.0.0.0/16",
            /// The VLAN of `tap-meta`, on the metadata bridge.
            provider_vlan_id: u16 = 1,
            /// The MAC address that the host sees those addresses at.
            provider_base_mac: MacAddr = "fa:16:ee:00:00:00",
            /// The port that haproxy listens on. Guests always use port 80.
            host_proxy_listen_port: NonZeroU16 = 80,
            /// The name or address of Nova's metadata service. A name is resolved when haproxy starts.
            nova_metadata_host: String = "127.0.0.1",
            /// Its port.
            nova_metadata_port: NonZeroU16 = 8775,
            /// `http` or `https`.
            nova_metadata_protocol: String = "http",
            /// Accept any certificate from it.
            nova_metadata_insecure: bool = false,
            /// The authorities that its certificate is checked against. Unset is the system's.
            auth_ca_cert: Option<PathBuf>,
            /// The client certificate to show it.
            nova_client_cert: Option<PathBuf>,
            /// That certificate's key, unless its file has it.
            nova_client_priv_key: Option<PathBuf>,
            /// The key that signs instance ids. It must be the same as Nova's.
            metadata_proxy_shared_secret: Secret = "" [secret],
        }
    }
}

#[derive(Debug)]
pub(super) struct Settings {
    pub(super) options: MetadataOptions,
    pub(super) bridge: String,
    state_path: PathBuf,
}

impl Settings {
    pub(super) fn read(config: &Config) -> Result<Self, ConfigError> {
        // Neutron's agent uses the bridge of the physical network `meta`, if there is one.
        let mapped = config.read::<AgentOptions>()?.bridge_mappings.remove("meta");
        let settings = Self {
            options: config.read()?,
            bridge: mapped.unwrap_or_else(|| "br-meta".into()),
            state_path: config.read::<CommonOptions>()?.state_path,
        };
        let refusals = settings.rules().into_iter().filter(|&(.., holds, _)| !holds);
        ConfigError::all(
            refusals.map(|(group, name, _, expected)| Some(config.error(group, name, expected))),
        )?;
        Ok(settings)
    }

    /// Each option's group and name, whether its value will do, and what would.
    fn rules(&self) -> [(&'static str, &'static str, bool, &'static str); 10] {
        const PATH: &str = "expected an absolute path with no spaces or punctuation";
        let it = &self.options;
        let is_name = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
        let is_host = it.nova_metadata_host.parse::<IpAddr>().is_ok()
            || !it.nova_metadata_host.is_empty() && it.nova_metadata_host.chars().all(is_name);
        let is_plain = |path: &Path| {
            let is_plain = |c| is_name(c) || c == '/';
            path.is_absolute() && path.to_str().is_some_and(|text| text.chars().all(is_plain))
        };
        let first = self.proxy_address();
        let is_unicast = !(first.is_loopback() || first.is_link_local() || first.is_multicast());
        let metadata = |name, holds, expected| ("metadata", name, holds, expected);
        [
            ("DEFAULT", "state_path", is_plain(&self.state_path), PATH),
            (
                "DEFAULT",
                "state_path",
                self.socket().as_os_str().len() <= LONGEST_SOCKET_PATH,
                "it is too long for haproxy's socket",
            ),
            metadata("auth_ca_cert", it.auth_ca_cert.as_deref().is_none_or(is_plain), PATH),
            metadata(
                "provider_cidr",
                is_unicast && (8..=29).contains(&it.provider_cidr.prefix_len()),
                "expected a unicast prefix of 8 to 29 bits, neither loopback nor link-local",
            ),
            metadata(
                "provider_vlan_id",
                LocalVlan::new(it.provider_vlan_id).is_some(),
                "expected 1 to 4094",
            ),
            metadata("provider_base_mac", !it.provider_base_mac.is_multicast(), "expected unicast"),
            metadata("nova_metadata_host", is_host, "expected a host name or an IP address"),
            metadata(
                "nova_metadata_protocol",
                ["http", "https"].contains(&it.nova_metadata_protocol.as_str()),
                "expected http or https",
            ),
            metadata(
                "nova_client_priv_key",
                it.nova_client_priv_key.is_none() || it.nova_client_cert.is_some(),
                "it needs nova_client_cert",
            ),
            (
                "DEFAULT",
                "external_pids",
                it.external_pids.is_absolute(),
                "expected an absolute path",
            ),
        ]
    }

    /// The first host of `provider_cidr`.
    pub(super) fn proxy_address(&self) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.options.provider_cidr.network().to_bits().wrapping_add(1))
    }

    pub(super) fn uses_tls(&self) -> bool {
        self.options.nova_metadata_protocol == "https"
    }

    pub(super) fn config_file(&self) -> PathBuf {
        self.file("haproxy.conf")
    }

    pub(super) fn map_file(&self) -> PathBuf {
        self.file("map")
    }

    /// The client certificate and its key, in the one file that haproxy wants them in.
    pub(super) fn certificate_file(&self) -> PathBuf {
        self.file("pem")
    }

    pub(super) fn socket(&self) -> PathBuf {
        self.file("sock")
    }

    pub(super) fn pid_file(&self) -> PathBuf {
        self.options.external_pids.join(format!("{STEM}.pid.haproxy"))
    }

    fn file(&self, extension: &str) -> PathBuf {
        self.state_path.join(format!("{STEM}.{extension}"))
    }
}

#[cfg(test)]
mod tests {
    use crate::config::tests::settings;

    const ON: &str = "[agent]\nextensions = metadata_path\n";

    #[test]
    fn what_haproxy_would_misread_is_refused_by_name() {
        for (group, option, value) in [
            ("METADATA", "provider_cidr", "240.0.0.0/31"),
            ("METADATA", "provider_cidr", "169.254.0.0/16"),
            ("METADATA", "provider_vlan_id", "4095"),
            ("METADATA", "nova_metadata_host", "nova backup"),
            ("METADATA", "nova_metadata_protocol", "ftp"),
            ("METADATA", "nova_client_priv_key", "/etc/neutron/key.pem"),
            ("METADATA", "auth_ca_cert", "/etc/two words"),
            ("DEFAULT", "state_path", "/var/lib/a,b"),
        ] {
            let text = format!("[{group}]\n{option} = {value}\n");
            let error = settings(&format!("{ON}{text}")).unwrap_err().to_string();
            assert!(error.contains(option), "{error}");
            assert!(settings(&text).is_ok(), "{option} matters only while the extension is on");
        }
    }

    #[test]
    fn a_mapped_metadata_bridge_carries_no_network() {
        let settings = settings(&format!("{ON}[ovs]\nbridge_mappings = meta:br-md")).unwrap();
        let names: Vec<_> = settings.layout.bridges.iter().map(|(_, it)| &it.name).collect();
        assert_eq!(names, ["br-int", "br-md"]);
        assert_eq!(settings.layout.physical_bridge("meta"), None);
    }
}
