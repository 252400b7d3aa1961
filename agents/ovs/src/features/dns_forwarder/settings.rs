//! The options of the `dns_forwarder` extension.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use agent_runtime::{Config, ConfigError};

use crate::features::responder::Rate;
use crate::features::responder::naming::CloudDomain;

const GROUP: &str = "dns_forwarder";
const MOST_RESOLVERS: usize = 8;
/// A longer burst from one port could fill the switch's queue to the agent, which all ports share.
const LONGEST_BURST: u32 = 100;

agent_runtime::options! {
    pub(super) struct DnsOptions {
        dns_forwarder {
            /// The resolvers to forward to, each as `IPv4:port` or `[IPv6]:port`. Without any, only the names of ports are answered.
            upstream_dns_server_ports: Vec<SocketAddr>,
            /// How long each resolver has to answer.
            upstream_dns_query_timeout: Duration = 5,
            /// The addresses and ports at which guests are answered.
            client_dns_server_ports: Vec<SocketAddr> = "169.254.169.254:53,[fd00::254]:53",
            /// How many DNS packets each port may send in a second.
            packet_rate_limit: NonZeroU32 = 500,
        }
    }
}

#[derive(Debug, Clone)]
pub(super) struct Settings {
    pub(super) resolvers: Arc<[SocketAddr]>,
    pub(super) timeout: Duration,
    pub(super) addresses: Vec<SocketAddr>,
    pub(super) rate: Rate,
    pub(super) domain: CloudDomain,
}

impl Settings {
    pub(super) fn read(config: &Config) -> Result<Self, ConfigError> {
        let options: DnsOptions = config.read()?;
        let (resolvers, addresses) =
            (options.upstream_dns_server_ports, options.client_dns_server_ports);
        let unusable = |name, list: &[SocketAddr]| {
            let is_bad = |it: &&SocketAddr| it.port() == 0 || !is_unicast(it.ip());
            let bad = list.iter().find(is_bad)?;
            Some(config.error(GROUP, name, format!("{bad} is not one host's address and port")))
        };
        let refuse = |is_bad: bool, name, why: &str| is_bad.then(|| config.error(GROUP, name, why));
        ConfigError::all([
            unusable("upstream_dns_server_ports", &resolvers),
            unusable("client_dns_server_ports", &addresses),
            refuse(
                resolvers.len() > MOST_RESOLVERS,
                "upstream_dns_server_ports",
                &format!("it may name at most {MOST_RESOLVERS} resolvers"),
            ),
            refuse(addresses.is_empty(), "client_dns_server_ports", "it is empty"),
            refuse(
                options.upstream_dns_query_timeout.is_zero(),
                "upstream_dns_query_timeout",
                "it must be above 0",
            ),
        ])?;
        let per_second = options.packet_rate_limit.get();
        Ok(Self {
            resolvers: resolvers.into(),
            timeout: options.upstream_dns_query_timeout,
            addresses,
            rate: Rate { per_second, burst: per_second.min(LONGEST_BURST) },
            domain: CloudDomain::read(config)?,
        })
    }
}

pub(super) fn is_unicast(address: IpAddr) -> bool {
    !address.is_unspecified() && !address.is_multicast() && address != Ipv4Addr::BROADCAST
}
