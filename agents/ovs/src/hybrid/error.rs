//! What can keep the kernel from having the policy's rules.

use std::io;

/// Why the kernel is not up to date. What is left undone is done by the next call.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A program could not be started, or did not finish.
    #[error("cannot run {program}")]
    Run {
        /// The program.
        program: &'static str,
        /// The cause.
        source: io::Error,
    },
    /// A program ended with an error.
    #[error("{program} failed: {complaint}")]
    Refused {
        /// The program.
        program: &'static str,
        /// The start of the program's standard error.
        complaint: String,
    },
    /// iptables will not list a table that the agent has rules in.
    #[error("{program} cannot read the {table} table: nft, or a newer iptables, has rules there")]
    Unreadable {
        /// The program.
        program: &'static str,
        /// The table.
        table: &'static str,
    },
    /// The connection tracker could not be read or changed.
    #[error("cannot update the connection tracker")]
    Conntrack(#[source] io::Error),
    /// The rules that share out the tracker, and stop what iptables cannot see, are out of date.
    #[error("cannot update the nftables rules for Linux bridges")]
    Nftables(#[source] io::Error),
    /// The counters of dropped frames could not be read.
    #[error("cannot read the nftables counters")]
    Counters(#[source] io::Error),
    /// Linux bridges would not show their packets to iptables.
    #[error("cannot set net.bridge.{name} to 1 (is the br_netfilter module loaded?)")]
    BridgeNetfilter {
        /// The setting.
        name: &'static str,
        /// The cause.
        source: io::Error,
    },
}
