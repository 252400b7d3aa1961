//! Ending a lease as its client would: with a RELEASE message. Nothing leaves the namespace.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, UdpSocket};

use nix::sys::socket::{setsockopt, sockopt};

use super::leases::Lease;
use crate::Error;
use crate::host::Device;
use crate::host::netlink::Netlink;

/// dnsmasq's socket buffer holds this many RELEASE messages with room to spare.
pub(super) const AT_ONCE: usize = 32;

const ALL_DHCPV6_SERVERS: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 1, 2);

/// Sends a RELEASE for each lease. Must run in the device's namespace.
pub(super) fn send(device: &Device, leases: &[Lease], server_duid: &[u8]) -> Result<(), Error> {
    let netlink = Netlink::open()?;
    let link = netlink.require_link(&device.name)?.index;
    for lease in leases {
        let own = device.addresses.iter().find(|cidr| cidr.contains(&lease.address));
        let sent = match (lease.address, own.map(|cidr| cidr.addr())) {
            (IpAddr::V4(address), Some(IpAddr::V4(own))) => {
                send_from(own.into(), (own, 67).into(), &release_v4(lease, address, own))
            }
            (IpAddr::V6(address), Some(IpAddr::V6(own))) => {
                // dnsmasq stops for half a second to look for the MAC of a sender that has none.
                netlink.add_neighbour(link, own, device.mac)?;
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
    const BOOT_REQUEST_OVER_ETHERNET: [u8; 3] = [1, 1, 6];
    const MAGIC_COOKIE: [u8; 4] = [99, 130, 83, 99];
    const TYPE_RELEASE: [u8; 3] = [53, 1, 7];
    const SERVER_ID: u8 = 54;
    const CLIENT_ID: u8 = 61;
    const END: u8 = 255;

    let mut message = vec![0; 236];
    message[..3].copy_from_slice(&BOOT_REQUEST_OVER_ETHERNET);
    message[12..16].copy_from_slice(&address.octets());
    message[28..34].copy_from_slice(&lease.mac().map_or([0; 6], |mac| mac.octets()));
    message.extend(MAGIC_COOKIE.into_iter().chain(TYPE_RELEASE));
    message.extend([SERVER_ID, 4].into_iter().chain(server.octets()));
    if let Ok(length @ 1..) = u8::try_from(lease.client_id.len()) {
        message.extend([CLIENT_ID, length].iter().chain(&lease.client_id));
    }
    message.push(END);
    message.resize(message.len().max(300), 0);
    message
}

/// RFC 8415, section 18.2.7.
fn release_v6(lease: &Lease, address: Ipv6Addr, server_duid: &[u8]) -> Vec<u8> {
    const RELEASE: [u8; 4] = [8, 0, 0, 1];
    const CLIENT_ID: u16 = 1;
    const SERVER_ID: u16 = 2;
    const IA_NA: u16 = 3;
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
        option(CLIENT_ID, &lease.client_id),
        option(SERVER_ID, server_duid),
        option(kind, &[&iaid, times, &address].concat()),
    ]
    .concat()
}
