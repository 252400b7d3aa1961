//! UDP checksums of DHCP replies.
//!
//! Linux leaves a checksum for the last device to finish, and between virtual devices none does.
//! A DHCP client reads raw frames, and a strict one drops such a reply.

use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::LazyLock;

use nix::libc;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};

use crate::Error;
use crate::netns::Namespace;
use crate::process::Invocation;

/// Neutron's name for the chain, so that its agent recognises the rule.
const CHAIN: &str = "neutron-dhcp-age-POSTROUTING";

/// Asked once, since a lookup in `/proc/sys/net` takes longer with each namespace.
static KERNEL_HAS_IPV6: LazyLock<bool> = LazyLock::new(|| Path::new("/proc/sys/net/ipv6").exists());

/// Makes the namespace's `mangle` tables finish the checksums, and do nothing else.
pub(super) async fn fill_in_replies(namespace: &Namespace) -> Result<(), Error> {
    let restore = |program, client_port: u16| {
        let rules = format!(
            "*mangle\n:{CHAIN} - [0:0]\n-A POSTROUTING -j {CHAIN}\n\
             -A {CHAIN} -p udp -m udp --dport {client_port} -j CHECKSUM --checksum-fill\nCOMMIT\n"
        );
        Invocation::new(program, ["--wait"]).input(rules).run(Some(namespace))
    };
    let ipv6 =
        async { if *KERNEL_HAS_IPV6 { restore("ip6tables-restore", 546).await } else { Ok(()) } };
    let (ipv4, ipv6) = tokio::join!(restore("iptables-restore", 68), ipv6);
    ipv4.and(ipv6)
}

/// Stops a device of this thread's namespace from leaving checksums to others.
#[expect(unsafe_code, reason = "neither nix nor rustix wraps the ethtool ioctl")]
pub(super) fn stop_offloading(device: &str) -> Result<(), Error> {
    const SET_RX_CHECKSUM: u32 = 0x15;
    const SET_TX_CHECKSUM: u32 = 0x17;
    let turn_off = |command: u32| {
        let socket = socket(AddressFamily::Inet, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
        let mut value = [command, 0];
        let mut request = libc::ifreq {
            ifr_name: [0; libc::IFNAMSIZ],
            ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: value.as_mut_ptr().cast() },
        };
        for (to, from) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(device.bytes()) {
            *to = from as libc::c_char;
        }
        // SAFETY: `request` has a terminated name and points to a `struct ethtool_value`, which
        // is two `u32`. Both outlive the call.
        let result =
            unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &mut request) };
        if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    };
    (turn_off(SET_RX_CHECKSUM).and_then(|()| turn_off(SET_TX_CHECKSUM)))
        .map_err(|cause| Error::kernel("turn off checksum offload on", device, cause))
}
