//! Beginning and ending leases as their clients would. Nothing leaves the namespace.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, UdpSocket};

use ipnet::IpNet;
use net_support::netlink::{Link, Netlink};
use neutron_types::MacAddr;
use nix::sys::socket::{setsockopt, sockopt};

use super::leases::Lease;
use crate::Error;
use crate::host::Device;

/// dnsmasq's socket buffer holds this many messages with room to spare.
pub(super) const AT_ONCE: usize = 32;

pub(super) const ALL_DHCPV6_SERVERS: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 1, 2);
/// The DHCPv6 options that name a client, and ask for its addresses.
pub(super) const DUID: u16 = 1;
pub(super) const IA_NA: u16 = 3;

const REQUESTED_ADDRESS: u8 = 50;
const MESSAGE_TYPE: u8 = 53;
const SERVER_ID: u8 = 54;
const CLIENT_ID: u8 = 61;
const RELAY_INFORMATION: u8 = 82;
const SERVER_ID_OVERRIDE: u8 = 11;
const SUBNET_SELECTION: u8 = 118;
const END: u8 = 255;

/// Asks for a lease for each client. Must run in the device's namespace.
///
/// The server is named as the relay, so it sends its answers to itself, and ignores them.
pub(super) fn request(device: &Device, clients: &[(MacAddr, Ipv4Addr)]) -> Result<(), Error> {
    const REQUEST: u8 = 3;
    let own = &device.addresses;
    for &(mac, address) in clients {
        let (own, options) = match (neighbour(own, address.into()), first_ipv4(own)) {
            // Without options it is BOOTP, whose lease never ends.
            (Some(IpAddr::V4(own)), _) => (own, Vec::new()),
            // Only DHCP can name a subnet other than the relay's (RFC 3011).
            (_, Some(own)) => {
                let naming = |code| [&[code, 4][..], &address.octets()].concat();
                let wishes = [REQUESTED_ADDRESS, SUBNET_SELECTION].map(naming).concat();
                (own, [wishes, addressed(REQUEST, own)].concat())
            }
            _ => continue,
        };
        let message = boot_request(mac, Ipv4Addr::UNSPECIFIED, own, &options);
        let sent = send_from(own.into(), (own, 67).into(), &message);
        sent.map_err(|cause| Error::kernel("ask for a lease of", address, cause))?;
    }
    Ok(())
}

/// The one of a device's addresses that is in the same subnet, unless that is behind a relay.
pub(super) fn neighbour(own: &[IpNet], address: IpAddr) -> Option<IpAddr> {
    own.iter().find(|cidr| cidr.contains(&address)).map(|cidr| cidr.addr())
}

fn first_ipv4(own: &[IpNet]) -> Option<Ipv4Addr> {
    own.iter().find_map(|cidr| match cidr.addr() {
        IpAddr::V4(address) => Some(address),
        IpAddr::V6(_) => None,
    })
}

/// Sends a RELEASE for each lease. Must run in the device's namespace.
pub(super) fn release(device: &str, leases: &[Lease], server_duid: &[u8]) -> Result<(), Error> {
    let netlink = Netlink::open()?;
    let Link { index: link, mac, .. } = netlink.require_link(device)?;
    let addresses = netlink.addresses()?.into_iter().filter(|it| it.link == link && it.is_usable);
    let own = Vec::from_iter(addresses.map(|it| it.cidr));
    for lease in leases {
        let own = neighbour(&own, lease.address).or_else(|| first_ipv4(&own).map(IpAddr::V4));
        let sent = match (lease.address, own) {
            (IpAddr::V4(address), Some(IpAddr::V4(own))) => {
                send_from(own.into(), (own, 67).into(), &release_v4(lease, address, own))
            }
            (IpAddr::V6(address), Some(IpAddr::V6(own))) => {
                // dnsmasq stops for half a second to look for the MAC of a sender that has none.
                netlink.add_neighbour(link, own, mac.unwrap_or(MacAddr::ZERO))?;
                let servers = SocketAddrV6::new(ALL_DHCPV6_SERVERS, 547, 0, link);
                send_from(own.into(), servers.into(), &release_v6(lease, address, server_duid))
            }
            _ => continue,
        };
        sent.map_err(|cause| Error::kernel("release", lease.address, cause))?;
    }
    Ok(())
}

fn send_from(source: IpAddr, destination: SocketAddr, message: &[u8]) -> io::Result<()> {
    let socket = UdpSocket::bind((source, 0))?;
    if source.is_ipv6() {
        setsockopt(&socket, sockopt::Ipv6MulticastHops, &0)?;
    }
    socket.send_to(message, destination).map(drop)
}

/// RFC 2131, section 4.4.6.
fn release_v4(lease: &Lease, address: Ipv4Addr, server: Ipv4Addr) -> Vec<u8> {
    const RELEASE: u8 = 7;
    let mut options = addressed(RELEASE, server);
    if let Ok(length @ 1..) = u8::try_from(lease.client_id.len()) {
        options.extend([CLIENT_ID, length].iter().chain(&lease.client_id));
    }
    boot_request(lease.mac().unwrap_or(MacAddr::ZERO), address, Ipv4Addr::UNSPECIFIED, &options)
}

/// The options of a message of some type for this server. It would otherwise name itself to a
/// relayed subnet by whichever address comes first, so it is told its name (RFC 5107).
fn addressed(kind: u8, server: Ipv4Addr) -> Vec<u8> {
    let server = server.octets();
    let header = [MESSAGE_TYPE, 1, kind, SERVER_ID, 4];
    [&header[..], &server, &[RELAY_INFORMATION, 6, SERVER_ID_OVERRIDE, 4], &server].concat()
}

fn boot_request(mac: MacAddr, client: Ipv4Addr, relay: Ipv4Addr, options: &[u8]) -> Vec<u8> {
    const OVER_ETHERNET: [u8; 3] = [1, 1, 6];
    const MAGIC_COOKIE: [u8; 4] = [99, 130, 83, 99];
    let mut message = vec![0; 236];
    message[..3].copy_from_slice(&OVER_ETHERNET);
    message[12..16].copy_from_slice(&client.octets());
    message[24..28].copy_from_slice(&relay.octets());
    message[28..34].copy_from_slice(&mac.octets());
    message.extend(MAGIC_COOKIE.iter().chain(options).chain([&END]));
    message.resize(message.len().max(300), 0);
    message
}

/// RFC 8415, section 18.2.7.
fn release_v6(lease: &Lease, address: Ipv6Addr, server_duid: &[u8]) -> Vec<u8> {
    const RELEASE: [u8; 4] = [8, 0, 0, 1];
    const SERVER_ID: u16 = 2;
    const IA_TA: u16 = 4;
    const IA_ADDRESS: u16 = 5;
    const NO_TIMES: [u8; 8] = [0; 8];
    let option = |code: u16, value: &[u8]| {
        [&code.to_be_bytes(), &(value.len() as u16).to_be_bytes(), value].concat()
    };

    let (kind, iaid, times) = match lease.holder.strip_prefix('T') {
        Some(iaid) => (IA_TA, iaid, &[][..]),
        None => (IA_NA, lease.holder.as_str(), &NO_TIMES[..]),
    };
    let iaid = iaid.parse::<u32>().unwrap_or(0).to_be_bytes();
    let address = option(IA_ADDRESS, &[&address.octets()[..], &NO_TIMES].concat());
    [
        RELEASE.into(),
        option(DUID, &lease.client_id),
        option(SERVER_ID, server_duid),
        option(kind, &[&iaid, times, &address].concat()),
    ]
    .concat()
}
