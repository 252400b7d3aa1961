//! Entry points for the targets in `fuzz/`.

use std::net::IpAddr;

use ipnet::IpNet;

use super::arguments::{self, Coverage, Pool};
use super::history::History;
use super::leases;
use super::tables::{self, Tables};
use crate::scope::ServerScope;
use crate::{Network, Settings};

/// The first server's `host`, `addn_hosts` and `opts`, and its arguments.
pub fn render(
    network: &Network,
    settings: &Settings,
    previous: &str,
) -> Option<([String; 3], Vec<String>)> {
    let scope = ServerScope::all(network).ok()?.into_iter().next()?;
    let Tables { host, addn_hosts, opts } =
        Tables::render(&scope, settings, previous, &mut Vec::new());
    let args =
        arguments::render(&Coverage::of(&scope), &settings.dnsmasq, &settings.dhcp_confs, None);
    Some(([host, addn_hosts, opts], args))
}

/// The addresses whose leases end when `host` replaces `previous`, and the next lease file.
pub fn leases(
    file: &str,
    [previous, host]: [&str; 2],
    ranges: Vec<IpNet>,
    capacity: u32,
) -> (Vec<IpAddr>, String) {
    let reassigned = leases::Reassigned::default().after(previous, host);
    let ended = leases::stale(file, host, &reassigned);
    let seed = leases::seed(file, host, &Pool { ranges, capacity }, &reassigned);
    (ended.iter().map(|lease| lease.address).collect(), seed)
}

/// Whether dnsmasq would need no reload.
pub fn same_table(one: &str, other: &str) -> bool {
    tables::same_table(one, other)
}

/// Whether haproxy would need no reload.
pub fn same_proxy(one: &str, other: &str) -> bool {
    crate::metadata::config::same_meaning(one, other)
}

/// An `.unread` file, as it is written again after a change that reassigns nothing.
pub fn unread(file: &str, host: &str) -> String {
    leases::Reassigned::parse(file).after(host, host).to_string()
}

/// A `.leased` file, as it is written again once it has taken in a lease file.
pub fn history(file: &str, leases: &str, host: &str) -> String {
    let mut history = History::parse(file, Some(600));
    history.update(leases, host, &leases::Reassigned::default(), &[]);
    history.to_string()
}

/// The arguments for the successor of a dnsmasq that was found running with these.
pub fn successor(args: &[String], settings: &Settings) -> Option<Vec<String>> {
    let coverage = Coverage::recover(args)?;
    Some(arguments::render(&coverage, &settings.dnsmasq, &settings.dhcp_confs, None))
}
