//! Passing an IPv6 address from a port's old DHCPv6 client to its new one.
//!
//! dnsmasq withholds an address from any client but the one that leased it, even on the same port.
//! A guest that is rebuilt or rescued has a new DUID, and would wait for the old lease to end.
//! Neutron says nothing of that, so the driver listens for the new client's Solicit, and releases
//! the old lease. The client's next Solicit then succeeds.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddrV6};
use std::os::fd::AsRawFd;
use std::time::Duration;

use net_support::netlink::Netlink;
use neutron_types::MacAddr;
use nix::sys::socket::{
    AddressFamily, SockFlag, SockProtocol, SockType, SockaddrIn6, bind, socket,
};
use tokio::net::UdpSocket;
use tokio::time::sleep;
use tracing::{info, warn};

use super::hosts::entries;
use super::leases::{self, Lease};
use super::{Instance, client, file};
use crate::Error;
use crate::netns::Namespace;
use crate::process::Process;

/// However much guests send, a server costs one look at its files, and at this many messages, in
/// each pause. That is about what a socket's buffer holds.
const MESSAGES: usize = 256;
const PAUSE: Duration = Duration::from_secs(1);

/// A client that asks for addresses.
#[derive(Debug, PartialEq, Eq)]
struct Solicit {
    duid: Vec<u8>,
    iaids: Vec<u32>,
}

impl Solicit {
    /// Reads a UDP datagram, with its header (RFC 8415, sections 8 and 21).
    fn parse(datagram: &[u8]) -> Option<Self> {
        const SERVER_PORT: [u8; 2] = 547u16.to_be_bytes();
        const SOLICIT: u8 = 1;
        let (header, mut options) = datagram.split_first_chunk::<12>()?;
        if header[2..4] != SERVER_PORT || header[8] != SOLICIT {
            return None;
        }
        let (mut duid, mut iaids) = (None, Vec::new());
        while let [a, b, c, d, rest @ ..] = options {
            let value;
            (value, options) = rest.split_at_checked(u16::from_be_bytes([*c, *d]).into())?;
            match u16::from_be_bytes([*a, *b]) {
                client::DUID => duid = Some(value.to_vec()),
                client::IA_NA => iaids.push(u32::from_be_bytes(*value.first_chunk()?)),
                _ => {}
            }
        }
        Some(Self { duid: duid?, iaids }).filter(|it| !it.iaids.is_empty())
    }

    fn holds(&self, lease: &Lease) -> bool {
        lease.client_id == self.duid
            && lease.holder.parse().is_ok_and(|iaid| self.iaids.contains(&iaid))
    }
}

/// The leases that keep these ports' clients from an address. dnsmasq takes any free address of a
/// `host` line, so only the oldest lease of a line that has none is in the way.
fn in_the_way(clients: &HashMap<MacAddr, Solicit>, leases: &str, host: &str) -> Vec<Lease> {
    let held: HashMap<_, _> = leases::all(leases).map(|lease| (lease.address, lease)).collect();
    let oldest = |line| {
        let others = entries(line).map(|entry| {
            let client = clients.get(&entry.mac).filter(|_| entry.address.is_ipv6())?;
            held.get(&entry.address).filter(|lease| !client.holds(lease))
        });
        others.collect::<Option<Vec<_>>>()?.into_iter().min_by_key(|lease| lease.expiry).cloned()
    };
    host.lines().filter_map(oldest).collect()
}

/// A socket that gets a copy of what guests send to every server. Being raw, it takes no port from
/// dnsmasq. Must run in the device's namespace.
fn listen(link: u32) -> io::Result<UdpSocket> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let raw = socket(AddressFamily::Inet6, SockType::Raw, flags, SockProtocol::Udp)?;
    let servers = SocketAddrV6::new(client::ALL_DHCPV6_SERVERS, 0, 0, link);
    bind(raw.as_raw_fd(), &SockaddrIn6::from(servers))?;
    UdpSocket::from_std(raw.into())
}

/// Waits for messages, and returns each sender's last Solicit among them.
async fn receive(socket: &UdpSocket) -> io::Result<BTreeMap<Ipv6Addr, Solicit>> {
    socket.readable().await?;
    let (mut solicits, mut buffer) = (BTreeMap::new(), vec![0; 1500]);
    for _ in 0..MESSAGES {
        let Ok((length, sender)) = socket.try_recv_from(&mut buffer) else { break };
        if let (IpAddr::V6(sender), Some(solicit)) =
            (sender.ip(), Solicit::parse(&buffer[..length]))
        {
            solicits.insert(sender, solicit);
        }
    }
    Ok(solicits)
}

impl Instance {
    /// Does this for as long as it is polled. It returns at once for a server without DHCPv6.
    pub(super) async fn pass_on_addresses(&self, process: &Process) -> Result<(), Error> {
        if !self.pool.has_ipv6() {
            return Ok(());
        }
        let failed = |cause| Error::kernel("listen for", "new DHCPv6 clients", cause);
        let device = self.read(file::INTERFACE)?;
        let open = move || {
            let link = Netlink::open()?.require_link(&device)?;
            Ok((listen(link.index).map_err(failed)?, link.name))
        };
        let (socket, device) = Namespace::require(self.network)?.enter(open).await?;
        loop {
            let solicits = receive(&socket).await.map_err(failed)?;
            if !solicits.is_empty() {
                let made = self.make_way(solicits, device.clone(), process).await;
                made.unwrap_or_else(|error| warn!("{error}"));
            }
            sleep(PAUSE).await;
        }
    }

    async fn make_way(
        &self,
        mut solicits: BTreeMap<Ipv6Addr, Solicit>,
        device: String,
        process: &Process,
    ) -> Result<(), Error> {
        // By then dnsmasq has had the kernel find each sender's MAC address, which the namespace's
        // rules keep a guest from forging.
        let Ok(held) = process.when_idle(|| self.read(file::LEASES)).await else { return Ok(()) };
        let (held, host) = (held?, self.read(file::HOST)?);
        let release = move || {
            let netlink = Netlink::open()?;
            let link = netlink.require_link(&device)?;
            let neighbours = netlink.neighbours()?.into_iter().filter(|it| it.link == link.index);
            let clients = neighbours.filter_map(|it| Some((it.mac, solicits.remove(&it.address)?)));
            let mut ended = in_the_way(&clients.collect(), &held, &host);
            ended.truncate(client::AT_ONCE);
            client::release(&device, &ended, &leases::server_duid(&held).unwrap_or_default())?;
            Ok(ended)
        };
        for Lease { address, .. } in Namespace::require(self.network)?.enter(release).await? {
            info!("released {address}: its port has a new DHCPv6 client");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_solicit_for_addresses_is_read() {
        let header = [2, 34, 2, 35, 0, 0, 0, 0, 1, 9, 9, 9];
        let datagram = [&header[..], &[0, 1, 0, 2, 0, 3], &[0, 3, 0, 4, 0, 0, 0, 7]].concat();
        assert_eq!(Solicit::parse(&datagram), Some(Solicit { duid: vec![0, 3], iaids: vec![7] }));
        assert!((0..datagram.len()).all(|length| Solicit::parse(&datagram[..length]).is_none()));
        for port_or_type in [3, 8] {
            let mut other = datagram.clone();
            other[port_or_type] += 1;
            assert_eq!(Solicit::parse(&other), None);
        }
    }

    #[test]
    fn a_lease_is_in_the_way_only_of_another_client_of_its_port_that_can_have_no_other() {
        const HOST: &str = "02:00:00:00:00:01,a,10.0.0.1\n\
            02:00:00:00:00:01,tag:dhcpv6,a,[fd00::1],[fd00::2]\n\
            02:00:00:00:00:02,tag:dhcpv6,b,[fd00::3]\n";
        const ONE_FREE: &str =
            "9 02:00:00:00:00:01 10.0.0.1 a *\n9 7 fd00::1 a 00:03\n9 7 fd00::3 b 00:05\n";
        let ended = |leases: &str, duid, iaid| {
            let client = Solicit { duid: vec![0, duid], iaids: vec![iaid] };
            let clients = HashMap::from([(MacAddr::new([2, 0, 0, 0, 0, 1]), client)]);
            Vec::from_iter(
                in_the_way(&clients, leases, HOST).iter().map(|it| it.address.to_string()),
            )
        };
        let full = format!("{ONE_FREE}8 7 fd00::2 a 00:04\n");
        assert!(ended(ONE_FREE, 9, 7).is_empty() && ended(&full, 3, 7).is_empty());
        assert_eq!([ended(&full, 9, 7), ended(&full, 3, 8)], [["fd00::2"]; 2]);
    }
}
