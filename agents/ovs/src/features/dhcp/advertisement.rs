//! Router advertisements (RFC 4861), without which a guest neither learns its prefixes nor starts
//! DHCPv6.
//!
//! They offer no default route, and otherwise say what Neutron's router would. So they serve a
//! network that has no router, and do no harm beside one.

use std::net::Ipv6Addr;
use std::ops::RangeInclusive;
use std::time::Duration;

use agent_rpc::api::Ipv6Mode;
use agent_rpc::resources::Subnet;
use neutron_types::MacAddr;

use super::client::{Client, octets};
use super::v6::LEAST_MTU;
use crate::features::responder::frame::{Endpoint, Envelope};

pub(super) const SOLICITATION: u8 = 133;
const ADVERTISEMENT: u8 = 134;
pub(super) const ALL_ROUTERS: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 2);
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);

/// The seconds between unsolicited advertisements, and the time from the agent's start to the first.
const INTERVAL: RangeInclusive<u64> = 200..=600;
pub(super) const FIRST_INTERVAL: Duration = Duration::from_secs(16);
/// A prefix's lifetimes in seconds, which are radvd's.
const VALID: u32 = 86_400;
const PREFERRED: u32 = 14_400;
const MOST_PREFIXES: usize = 16;
const MOST_NAME_SERVERS: usize = 3;

const MANAGED: u8 = 0x80;
const OTHER_CONFIGURATION: u8 = 0x40;
const ON_LINK: u8 = 0x80;
const AUTONOMOUS: u8 = 0x40;

const SOURCE_ADDRESS_OPTION: u8 = 1;
const PREFIX_OPTION: u8 = 3;
const MTU_OPTION: u8 = 5;
const NAME_SERVERS_OPTION: u8 = 25;

/// The port's subnets that Neutron is to advertise. One with no `ipv6_ra_mode` is left to a router
/// outside Neutron.
pub(super) fn subnets<'a>(client: &Client<'a>) -> Vec<(&'a Subnet, Ipv6Mode)> {
    let advertised = client.ipv6().filter_map(|(.., subnet)| Some((subnet, subnet.ipv6_ra_mode?)));
    let mut subnets = Vec::from_iter(advertised);
    subnets.sort_unstable_by_key(|(subnet, _)| subnet.id);
    subnets.dedup_by_key(|(subnet, _)| subnet.id);
    subnets.truncate(MOST_PREFIXES);
    subnets
}

/// The time until the next unsolicited advertisements.
pub(super) fn interval() -> Duration {
    Duration::from_secs(rand::random_range(INTERVAL))
}

/// The answer to a solicitation, if that is a valid one. A sender that has an address is answered
/// at that, since only advertisements to all nodes must keep a distance in time (RFC 7772).
pub(super) fn answer(client: &Client<'_>, sender: Endpoint, message: &[u8]) -> Option<Vec<u8>> {
    let [SOLICITATION, 0, _, _, _, _, _, _, options @ ..] = message else { return None };
    let (mut rest, has_address) = (options, !sender.ip().is_unspecified());
    while !rest.is_empty() {
        let &[kind, length @ 1..=u8::MAX] = rest.first_chunk()? else { return None };
        if kind == SOURCE_ADDRESS_OPTION && !has_address {
            return None;
        }
        rest = rest.get(8 * usize::from(length)..)?;
    }
    if has_address { frame_to(client, sender) } else { frame(client) }
}

/// The frame of a port's advertisement to all nodes, if it has any subnet to advertise.
pub(super) fn frame(client: &Client<'_>) -> Option<Vec<u8>> {
    frame_to(client, Endpoint::new(multicast_mac(ALL_NODES), ALL_NODES, 0))
}

fn frame_to(client: &Client<'_>, to: Endpoint) -> Option<Vec<u8>> {
    let subnets = subnets(client);
    let flags = subnets.iter().map(|(_, mode)| match mode {
        Ipv6Mode::Stateful => MANAGED | OTHER_CONFIGURATION,
        Ipv6Mode::Stateless => OTHER_CONFIGURATION,
        Ipv6Mode::Slaac => 0,
    });
    // The hop limit and the timers are left unspecified, and the router's lifetime is zero.
    let mut message = vec![0; 16];
    (message[0], message[5]) = (ADVERTISEMENT, flags.reduce(|all, one| all | one)?);

    for (subnet, mode) in &subnets {
        let flags = if *mode == Ipv6Mode::Stateful { ON_LINK } else { ON_LINK | AUTONOMOUS };
        let lifetimes = [VALID, PREFERRED, 0].map(u32::to_be_bytes).concat();
        let prefix = octets([subnet.cidr.network()]);
        add(
            &mut message,
            PREFIX_OPTION,
            &[&[subnet.cidr.prefix_len(), flags], &lifetimes, &prefix],
        );
    }
    if client.mtu >= LEAST_MTU {
        add(&mut message, MTU_OPTION, &[&[0; 4], &client.mtu.to_be_bytes()]);
    }
    // A guest that has no DHCPv6 can learn its name servers in no other way.
    let slaac = subnets.iter().find(|(_, mode)| *mode == Ipv6Mode::Slaac);
    let servers = slaac.into_iter().flat_map(|(subnet, _)| client.name_servers(subnet));
    let servers = octets(servers.take(MOST_NAME_SERVERS));
    if !servers.is_empty() {
        add(&mut message, NAME_SERVERS_OPTION, &[&[0; 2], &PREFERRED.to_be_bytes(), &servers]);
    }

    let from = Endpoint::new(client.settings.mac, client.settings.mac.link_local(), 0);
    Some(Envelope { from, to }.icmpv6(&message))
}

/// Appends an option, whose length is counted in eights of bytes.
fn add(message: &mut Vec<u8>, kind: u8, parts: &[&[u8]]) {
    let value = parts.concat();
    message.extend([kind, ((2 + value.len()) / 8) as u8]);
    message.extend(value);
}

/// The Ethernet address of an IPv6 group.
pub(super) fn multicast_mac(group: Ipv6Addr) -> MacAddr {
    let [.., a, b, c, d] = group.octets();
    MacAddr::new([0x33, 0x33, a, b, c, d])
}
