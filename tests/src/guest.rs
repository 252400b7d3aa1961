//! A stand-in for a virtual machine.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::Deref;
use std::sync::Mutex;
use std::time::Duration;

use ipnet::IpNet;

use crate::datapath::Datapath;
use crate::namespace::Shell;
use crate::node::Node;
use crate::probe::Probe;
use crate::wait::stretched;
use crate::wire::{Wire, arp_request};

/// What a DHCP client was given, under udhcpc's names: `ip`, `router`, `dns`, `mtu`, `serverid`,
/// `staticroutes`, `domain`, `search`, `lease` and so on.
pub type Lease = BTreeMap<String, String>;

/// A network namespace whose `eth0` is the far end of a veth pair on a node.
///
/// It dereferences to a [`Shell`], for running commands in the guest.
pub struct Guest {
    shell: Shell,
    tap: String,
    mac: String,
    addresses: Mutex<Vec<IpAddr>>,
    node: Node,
}

impl Guest {
    /// Boots a guest with no address. `tap` names the node's end of its link.
    #[track_caller]
    pub fn new(node: &Node, tap: &str, mac: &str) -> Self {
        let netns = format!("guest-{tap}");
        node.sh(&format!(
            "ip netns add {netns}
             ip link add {tap} type veth peer eth0 address {mac} mtu 1400 netns {netns}
             echo 1 > /proc/sys/net/ipv6/conf/{tap}/disable_ipv6
             ip link set {tap} up"
        ));
        let shell = node.in_netns(&netns);
        if Datapath::current() == Datapath::Userspace {
            // It does not fill in checksums that were left to the device.
            shell.sh("ethtool -K eth0 tx off");
        }
        shell.sh("ip link set lo up; ip link set eth0 up");
        let (tap, mac) = (tap.to_owned(), mac.to_owned());
        Self { shell, tap, mac, addresses: Mutex::default(), node: node.clone() }
    }

    /// Puts a Linux bridge after the guest's `tapX`, as a hybrid plug does, and returns the name
    /// of the device that goes in the switch.
    #[track_caller]
    pub fn behind_linux_bridge(&self) -> String {
        let x = self.tap.strip_prefix("tap").expect("a device named as Neutron's are");
        self.node.sh(&format!(
            "ip link add qbr{x} type bridge ageing_time 0 mcast_snooping 0
             ip link add qvb{x} type veth peer qvo{x}
             for device in {{qbr,qvb,qvo}}{x}; do
                 echo 1 > /proc/sys/net/ipv6/conf/$device/disable_ipv6
                 ip link set $device up
             done
             ip link set qvb{x} master qbr{x}
             ip link set tap{x} master qbr{x}"
        ));
        format!("qvo{x}")
    }

    /// Gives `eth0` an address, written with its prefix length.
    #[track_caller]
    pub fn add_address(&self, address: &str) {
        let ip = address.parse::<IpNet>().expect("an address with a prefix length").addr();
        let flags = if ip.is_ipv6() { "nodad" } else { "" };
        self.sh(&format!("ip address add {address} dev eth0 {flags}"));
        self.expect_address(ip);
    }

    /// Records an address as this guest's, without configuring it.
    pub(crate) fn expect_address(&self, ip: IpAddr) {
        self.addresses.lock().expect("an address list").push(ip);
    }

    /// The node's end of the link.
    pub fn tap(&self) -> &str {
        &self.tap
    }

    /// The MAC address.
    pub fn mac(&self) -> &str {
        &self.mac
    }

    /// The first IPv4 address, or else the first IPv6 address.
    #[track_caller]
    pub fn ip(&self) -> IpAddr {
        self.address(IpAddr::is_ipv4).unwrap_or_else(|| self.ip6())
    }

    /// The first IPv6 address.
    #[track_caller]
    pub fn ip6(&self) -> IpAddr {
        self.address(IpAddr::is_ipv6).expect("a guest with an address")
    }

    fn address(&self, wanted: fn(&IpAddr) -> bool) -> Option<IpAddr> {
        self.addresses.lock().expect("an address list").iter().copied().find(wanted)
    }

    /// Whether a ping is answered within a second, [`stretched`].
    pub fn pings(&self, ip: IpAddr) -> bool {
        let seconds = stretched(Duration::from_secs(1)).as_secs();
        self.succeeds(&format!("ping -n -c1 -i0.1 -w{seconds} {ip}"))
    }

    /// Whether a new UDP flow to port 7000 of `target` gets through.
    pub fn reaches(&self, target: &Guest) -> bool {
        self.probe(target).udp()
    }

    /// Describes traffic to `target`, to be sent as datagrams, a connection or a stream.
    pub fn probe<'a>(&'a self, target: &'a Guest) -> Probe<'a> {
        Probe::new(self, target)
    }

    /// Opens `eth0` for raw frames.
    pub fn wire(&self) -> Wire {
        Wire::open(self.netns(), "eth0")
    }

    /// Whether a raw frame shows up at `target`, judged by its last 16 bytes.
    pub fn frame_reaches(&self, target: &Guest, frame: &[u8]) -> bool {
        let (near, far) = (self.wire(), target.wire());
        near.delivers(&far, frame) || {
            self.await_switches(target);
            far.hears(frame)
        }
    }

    /// Waits until the switches on the way to `target` have had a turn, so that a packet which is
    /// late on a busy machine is not taken for one that was dropped.
    pub(crate) fn await_switches(&self, target: &Guest) {
        let far = (target.node.pid() != self.node.pid()).then_some(&target.node);
        for node in std::iter::once(&self.node).chain(far) {
            Datapath::current().await_forwarding(node);
        }
    }

    /// A new broadcast frame that port security lets this guest send.
    pub fn broadcast(&self) -> Vec<u8> {
        let ip = self.address(IpAddr::is_ipv4).unwrap_or(Ipv4Addr::UNSPECIFIED.into());
        arp_request((&self.mac, ip), Ipv4Addr::new(192, 0, 2, 1).into())
    }

    /// Whether a broadcast from this guest shows up at `target`.
    pub fn floods_to(&self, target: &Guest) -> bool {
        self.frame_reaches(target, &self.broadcast())
    }

    /// Asks for a lease for up to two seconds. The address is not configured.
    pub fn try_lease(&self) -> Option<Lease> {
        self.try_lease_with("")
    }

    /// As [`Guest::try_lease`], with more arguments for udhcpc.
    pub fn try_lease_with(&self, arguments: &str) -> Option<Lease> {
        let output = self.output(&format!(
            "exec env -i /bin/busybox udhcpc -fqn -i eth0 -t2 -T1 -s /run/lab/print-lease \
             -O staticroutes -O mtu -O search -O bootfile {arguments}"
        ));
        let lease: Lease = String::from_utf8_lossy(&output.stdout)
            .lines()
            .filter_map(|line| line.split_once('='))
            .map(|(name, value)| (name.to_owned(), value.to_owned()))
            .collect();
        lease.contains_key("ip").then_some(lease)
    }

    /// Asks for a lease until one comes.
    #[track_caller]
    pub fn lease(&self) -> Lease {
        crate::eventually(&format!("a lease for {}", self.mac), || self.try_lease())
    }

    /// Gets a lease, and takes its address and routes from that alone, as udhcpc's script would.
    #[track_caller]
    pub fn configure_by_dhcp(&self) -> Lease {
        let lease = self.lease();
        let mut script = format!("ip address replace {}/{} dev eth0", lease["ip"], lease["mask"]);
        for route in Vec::from_iter(lease["staticroutes"].split(' ')).chunks(2) {
            script += &format!("\nip route replace {} via {} dev eth0", route[0], route[1]);
        }
        self.sh(&script);
        lease
    }

    /// The body that curl fetches within a second, [`stretched`], unless the server refuses.
    pub fn curl(&self, arguments: &str) -> Option<String> {
        let seconds = stretched(Duration::from_secs(1)).as_secs();
        let command = format!("curl --noproxy '*' -gfsS --max-time {seconds} {arguments}");
        let output = self.output(&command);
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into())
    }
}

impl Deref for Guest {
    type Target = Shell;

    fn deref(&self) -> &Shell {
        &self.shell
    }
}
