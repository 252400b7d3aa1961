//! The objects of the stand-in's cloud. Each has a number, from which its ids and addresses follow.

use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicU32, Ordering};

/// Every network has this one subnet, so that a port's address is unique in any group.
pub(super) const PREFIX_LENGTH: u8 = 14;
pub(super) const SUBNET: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 0);
/// The UDP ports that measuring traffic goes to.
pub(super) const PROBE_PORTS: [u16; 2] = [7000, 7001];
/// The host of the ports that are not under test.
pub(super) const ELSEWHERE: &str = "compute-0417.cloud.test";

/// A number that no object has yet.
pub(super) fn fresh() -> u32 {
    // The lowest addresses are left to the gateway.
    static NEXT: AtomicU32 = AtomicU32::new(16);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// What an id names. A network's subnet and segment have its number, and an instance its port's.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    Port,
    Instance,
    Network,
    Subnet,
    Segment,
    Group,
    Rule,
}

impl Kind {
    /// Ids are scattered like random ones, and differ within the part that names a device.
    pub(super) fn id(self, number: u32) -> String {
        let scattered = number.wrapping_mul(0x9e37_79b1);
        format!("{scattered:08x}-{:04x}-4000-8000-{number:012x}", self as u8)
    }
}

/// The number in an id.
pub(super) fn number(id: &str) -> Option<u32> {
    u32::from_str_radix(id.rsplit_once('-')?.1, 16).ok()
}

#[derive(Clone)]
pub(super) struct Port {
    pub(super) number: u32,
    pub(super) network: u32,
    /// Empty while it is unbound.
    pub(super) host: String,
    /// With none, it has no port security.
    pub(super) group: Option<u32>,
    /// How many allowed address pairs it has.
    pub(super) pairs: u32,
    pub(super) is_active: bool,
    pub(super) revision: u32,
    /// The device id of a DHCP agent's port.
    pub(super) dhcp_device: Option<String>,
}

impl Port {
    /// An instance's port, in the group that has its network's number.
    pub(super) fn new(network: u32, host: &str) -> Self {
        Self {
            number: fresh(),
            network,
            host: host.to_owned(),
            group: Some(network),
            pairs: 0,
            is_active: false,
            revision: 3,
            dhcp_device: None,
        }
    }

    pub(super) fn in_group(self, group: u32) -> Self {
        Self { group: Some(group), ..self }
    }

    pub(super) fn id(&self) -> String {
        Kind::Port.id(self.number)
    }

    pub(super) fn device(&self) -> String {
        format!("tap{}", &self.id()[..11])
    }

    pub(super) fn mac(&self) -> String {
        let [_, a, b, c] = self.number.to_be_bytes();
        format!("fa:16:3e:{a:02x}:{b:02x}:{c:02x}")
    }

    pub(super) fn ip(&self) -> Ipv4Addr {
        (SUBNET.to_bits() + self.number).into()
    }

    pub(super) fn hostname(&self) -> String {
        format!("vm-{}", self.number)
    }

    /// The address of its `nth` pair. No two are adjacent, so none can be merged into a prefix.
    pub(super) fn pair(nth: u32) -> Ipv4Addr {
        (Ipv4Addr::new(172, 16, 0, 1).to_bits() + 2 * nth).into()
    }
}

#[derive(Clone)]
pub(super) struct Rule {
    pub(super) number: u32,
    pub(super) direction: &'static str,
    pub(super) ethertype: &'static str,
    /// A protocol, and its first and last port.
    pub(super) service: Option<(&'static str, [u16; 2])>,
    pub(super) remote_group: Option<u32>,
}

impl Rule {
    /// Lets a service in over IPv4, from a group's members or from anyone.
    pub(super) fn ingress(protocol: &'static str, ports: [u16; 2], from: Option<u32>) -> Self {
        let service = Some((protocol, ports));
        Self { service, remote_group: from, ..Self::any("ingress", "IPv4") }
    }

    /// The rules of a project's default group, and SSH.
    pub(super) fn usual(group: u32) -> Vec<Self> {
        let among =
            |ethertype| Self { remote_group: Some(group), ..Self::any("ingress", ethertype) };
        let out = |ethertype| Self::any("egress", ethertype);
        let ssh = Self::ingress("tcp", [22, 22], None);
        vec![out("IPv4"), out("IPv6"), among("IPv4"), among("IPv6"), ssh]
    }

    fn any(direction: &'static str, ethertype: &'static str) -> Self {
        Self { number: fresh(), direction, ethertype, service: None, remote_group: None }
    }
}
