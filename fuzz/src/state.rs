//! What the DHCP driver reads back: leases, dnsmasq's tables and command line, `.unread`,
//! `.leased`, and haproxy's configuration.

use std::collections::BTreeSet;
use std::net::IpAddr;

use dhcp_driver::Settings;
use dhcp_driver::fuzzing::{self, history, same_proxy, same_table, successor, unread};

const CAPACITY: u32 = 4;

/// The sections are a lease file, and the old and the new `host` file. The first two are also
/// read as configurations of haproxy, the first as `.unread` and as dnsmasq's arguments, and the
/// second as `.leased`.
pub(crate) fn files(input: &[u8]) -> bool {
    let [leases, previous, host] = crate::sections(input);
    let read = |leases: &str| {
        let ranges = ["10.0.0.0/24", "fd00::/64"].map(|range| range.parse().unwrap());
        fuzzing::leases(leases, [&previous, &host], ranges.into(), CAPACITY)
    };
    let (ended, seed) = read(&leases);
    assert_eq!(read(&seed).1, seed, "a restart changed the leases");
    let seeded = seed.split_terminator('\n').skip(usize::from(seed.starts_with("duid ")));
    assert!(seeded.count() <= CAPACITY as usize, "dnsmasq would not start");

    // dnsmasq rewrites the file in place, so we may see any start of it.
    let cut = leases.floor_char_boundary(input.len() % (leases.len() + 1));
    let ended: BTreeSet<IpAddr> = ended.into_iter().collect();
    assert!(
        read(&leases[..cut]).0.iter().all(|it| ended.contains(it)),
        "half a line ended a lease"
    );

    if same_table(&previous, &host) {
        assert_eq!(BTreeSet::from_iter(previous.lines()), BTreeSet::from_iter(host.lines()));
    }
    let annotated: String = leases.lines().map(|line| format!("\t{line} # note\n\n")).collect();
    assert!(same_proxy(&leases, &annotated), "layout or a comment counted");
    assert_eq!(same_proxy(&leases, &previous), same_proxy(&previous, &annotated));

    let mark = unread(&leases, &host);
    assert!(!mark.is_empty(), "the mark would hold no room on a full disk");
    assert_eq!(unread(&mark, &host), mark, "a restart changed the reassigned addresses");
    let times = history(&previous, &leases, &host);
    assert_eq!(history(&times, "", &host), times, "a restart changed when leases were taken");
    command_line(&leases) | !seed.is_empty()
}

fn command_line(text: &str) -> bool {
    let settings = Settings::new("host", "/state");
    let found = Vec::from_iter(text.lines().map(str::to_owned));
    let Some(args) = successor(&found, &settings) else { return false };
    assert_eq!(successor(&args, &settings).as_ref(), Some(&args), "a second death changed them");

    let fixed = successor(&["--dhcp-lease-max=0".into()], &settings).unwrap();
    let flags = ["--dhcp-range=", "--dhcp-option-force=option:mtu,", "--dhcp-lease-max="];
    for arg in args.iter().filter(|arg| !fixed.contains(arg)) {
        assert!(flags.iter().any(|flag| arg.starts_with(flag)), "{arg:?} was passed on");
        crate::assert_one_line(arg);
    }
    true
}
