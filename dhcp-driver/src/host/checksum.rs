//! UDP checksums of DHCP replies.
//!
//! Linux leaves a checksum for the last device to finish, and between virtual devices none does.
//! A DHCP client reads raw frames, and a strict one drops such a reply.

use std::io;
use std::os::fd::AsRawFd;

use nix::libc;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};

use crate::{Error, IpVersion};

/// Neutron's name for the chain, so that its agent recognises the rule.
const CHAIN: &str = "neutron-dhcp-age-POSTROUTING";

/// The lines for one family's `mangle` table, which finish the checksums.
pub(super) fn rules(version: IpVersion) -> String {
    let client_port = if version == IpVersion::V6 { 546 } else { 68 };
    format!(
        ":{CHAIN} - [0:0]\n-A POSTROUTING -j {CHAIN}\n\
         -A {CHAIN} -p udp -m udp --dport {client_port} -j CHECKSUM --checksum-fill\n"
    )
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
