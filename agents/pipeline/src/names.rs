//! The names that Neutron's agent gives its ports, so that either agent finds the other's.

use std::net::IpAddr;

use blake2::digest::consts::U20;
use blake2::{Blake2b, Digest};
use data_encoding::{BASE32, HEXLOWER};
use neutron_types::TunnelType;
use sha1::Sha1;

/// The longest name that Linux gives a device.
const MAX_NAME: usize = 15;

/// How the integration bridge's end of a link to a physical bridge starts.
pub const INTEGRATION_END: &str = "int-";
/// How a physical bridge's end of that link starts.
pub const PHYSICAL_END: &str = "phy-";
/// How the ends of the patch for a trunk's parent start.
pub const TRUNK_PARENT: &str = "tp";
/// How the ends of the patch for a subport start.
pub const TRUNK_SUBPORT: &str = "sp";

/// Whether this names either end of a patch between a trunk's bridge and the integration bridge.
pub fn is_trunk_patch(name: &str) -> bool {
    let end = name.strip_prefix(TRUNK_PARENT).or(name.strip_prefix(TRUNK_SUBPORT));
    end.is_some_and(|end| end.starts_with("i-") || end.starts_with("t-"))
}

/// One end of the link to a physical bridge. A long name is cut, and ends in a hash instead.
pub fn link_end(prefix: &str, bridge: &str) -> String {
    if prefix.len() + bridge.chars().count() <= MAX_NAME {
        return format!("{prefix}{bridge}");
    }
    let hash = HEXLOWER.encode(&Sha1::digest(bridge)[..3]);
    let kept = MAX_NAME.saturating_sub(prefix.len() + hash.len());
    format!("{prefix}{}{hash}", bridge.chars().take(kept).collect::<String>())
}

/// The name for a new tunnel port. Older releases hashed differently, so find an existing one
/// by its type and remote address.
pub fn tunnel_port(kind: TunnelType, remote: IpAddr) -> String {
    let suffix = match remote {
        IpAddr::V4(address) => HEXLOWER.encode(&address.octets()),
        IpAddr::V6(address) => {
            BASE32.encode(&Blake2b::<U20>::digest(address.to_string())).to_ascii_lowercase()
        }
    };
    let mut name = format!("{kind}-{suffix}");
    name.truncate(MAX_NAME);
    name
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn link_ends_fit_a_device_name() {
        assert_eq!(link_end(PHYSICAL_END, "br-provider"), "phy-br-provider");
        assert_eq!(link_end(INTEGRATION_END, "br-provider1"), "int-br-prcebb81");
    }

    #[test]
    fn tunnel_ports_are_named_for_their_remote_end() {
        let name = |kind, remote: &str| tunnel_port(kind, remote.parse().unwrap());
        assert_eq!(name(TunnelType::Geneve, "192.0.2.10"), "geneve-c000020a");
        assert_eq!(name(TunnelType::Vxlan, "2001:db8::1"), "vxlan-xsyzhsi4u");
    }
}
