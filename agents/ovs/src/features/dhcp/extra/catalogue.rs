//! The names and types of options, as tenants know them from dnsmasq.

use Kind::{Addresses, Domains, Guess, Integer, NtpServers, Routes, Seconds, SipServers, Text};

/// How an option's text becomes its bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Addresses,
    Text,
    /// Texts, each after its length in two bytes.
    Texts,
    Domains,
    /// A number of this many bytes.
    Integer(usize),
    /// A time, perhaps with a unit.
    Seconds,
    Routes,
    SipServers,
    NtpServers,
    /// Whatever its text looks like.
    Guess,
}

pub(super) type Entry = (u16, &'static str, Kind);

/// Not an option: it sets the `siaddr` field, which PXE clients load from.
pub(crate) const NEXT_SERVER: u16 = 255;

pub(super) const V4: &[Entry] = &[
    (1, "netmask", Addresses),
    (2, "time-offset", Integer(4)),
    (3, "router", Addresses),
    (6, "dns-server", Addresses),
    (7, "log-server", Addresses),
    (9, "lpr-server", Addresses),
    (12, "hostname", Text),
    (13, "boot-file-size", Integer(2)),
    (15, "domain-name", Text),
    (16, "swap-server", Addresses),
    (17, "root-path", Text),
    (18, "extension-path", Text),
    (19, "ip-forward-enable", Integer(1)),
    (20, "non-local-source-routing", Integer(1)),
    (21, "policy-filter", Addresses),
    (22, "max-datagram-reassembly", Integer(2)),
    (23, "default-ttl", Integer(1)),
    (26, "mtu", Integer(2)),
    (27, "all-subnets-local", Integer(1)),
    (28, "broadcast", Addresses),
    (31, "router-discovery", Integer(1)),
    (32, "router-solicitation", Addresses),
    (33, "static-route", Addresses),
    (34, "trailer-encapsulation", Integer(1)),
    (35, "arp-timeout", Integer(4)),
    (36, "ethernet-encap", Integer(1)),
    (37, "tcp-ttl", Integer(1)),
    (38, "tcp-keepalive", Integer(4)),
    (40, "nis-domain", Text),
    (41, "nis-server", Addresses),
    (42, "ntp-server", Addresses),
    (44, "netbios-ns", Addresses),
    (45, "netbios-dd", Addresses),
    (46, "netbios-nodetype", Integer(1)),
    (47, "netbios-scope", Guess),
    (48, "x-windows-fs", Addresses),
    (49, "x-windows-dm", Addresses),
    (58, "T1", Seconds),
    (59, "T2", Seconds),
    (60, "vendor-class", Guess),
    (64, "nis+-domain", Text),
    (65, "nis+-server", Addresses),
    (66, "tftp-server", Text),
    (67, "bootfile-name", Text),
    (68, "mobile-ip-home", Addresses),
    (69, "smtp-server", Addresses),
    (70, "pop3-server", Addresses),
    (71, "nntp-server", Addresses),
    (74, "irc-server", Addresses),
    (77, "user-class", Guess),
    (93, "client-arch", Integer(2)),
    (94, "client-interface-id", Guess),
    (97, "client-machine-id", Guess),
    (100, "posix-timezone", Text),
    (101, "tzdb-timezone", Text),
    (108, "ipv6-only", Integer(4)),
    (119, "domain-search", Domains),
    (120, "sip-server", SipServers),
    (121, "classless-static-route", Routes),
    (125, "vendor-id-encap", Guess),
    (150, "tftp-server-address", Addresses),
    (210, "path-prefix", Text),
    (249, "ms-classless-static-route", Routes),
    (252, "wpad", Text),
    (NEXT_SERVER, "server-ip-address", Addresses),
];

pub(super) const V6: &[Entry] = &[
    (21, "sip-server-domain", Domains),
    (22, "sip-server", Addresses),
    (23, "dns-server", Addresses),
    (24, "domain-search", Domains),
    (27, "nis-server", Addresses),
    (28, "nis+-server", Addresses),
    (29, "nis-domain", Domains),
    (30, "nis+-domain", Domains),
    (31, "sntp-server", Addresses),
    (32, "information-refresh-time", Seconds),
    (41, "posix-timezone", Text),
    (42, "tzdb-timezone", Text),
    (56, "ntp-server", NtpServers),
    (59, "bootfile-url", Text),
    (60, "bootfile-param", Kind::Texts),
];

/// The options that carry the protocol itself, which no port may set.
pub(super) const RESERVED_V4: &[u16] = &[0, 50, 51, 52, 53, 54, 55, 57, 61, 80, 82];
pub(super) const RESERVED_V6: &[u16] = &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 12, 13, 14, 25, 26];
