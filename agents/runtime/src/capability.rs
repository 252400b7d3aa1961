//! Checking Linux capabilities before they are needed.

use std::{fmt, fs, io};

/// A Linux capability that an agent may need.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Capability {
    bit: u8,
    name: &'static str,
}

impl Capability {
    /// Opens files and sockets that belong to other users.
    pub const DAC_OVERRIDE: Self = Self { bit: 1, name: "CAP_DAC_OVERRIDE" };
    /// Signals processes that belong to other users.
    pub const KILL: Self = Self { bit: 5, name: "CAP_KILL" };
    /// Changes group.
    pub const SETGID: Self = Self { bit: 6, name: "CAP_SETGID" };
    /// Changes user.
    pub const SETUID: Self = Self { bit: 7, name: "CAP_SETUID" };
    /// Binds ports below 1024.
    pub const NET_BIND_SERVICE: Self = Self { bit: 10, name: "CAP_NET_BIND_SERVICE" };
    /// Configures links, addresses, routes and netfilter.
    pub const NET_ADMIN: Self = Self { bit: 12, name: "CAP_NET_ADMIN" };
    /// Opens raw and packet sockets.
    pub const NET_RAW: Self = Self { bit: 13, name: "CAP_NET_RAW" };
    /// Inspects processes that belong to other users.
    pub const SYS_PTRACE: Self = Self { bit: 19, name: "CAP_SYS_PTRACE" };
    /// Makes and enters namespaces.
    pub const SYS_ADMIN: Self = Self { bit: 21, name: "CAP_SYS_ADMIN" };

    /// Checks that this process has every one of `needed`.
    pub fn require(needed: &[Self]) -> Result<(), CapabilityError> {
        check(needed, &fs::read_to_string("/proc/self/status")?)
    }
}

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

/// Why [`Capability::require`] failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CapabilityError {
    /// The process lacks these.
    #[error(
        "missing {}: run as root or grant the capabilities (root_helper is not used)",
        .0.iter().map(|capability| capability.name).collect::<Vec<_>>().join(", ")
    )]
    Missing(Vec<Capability>),
    /// The kernel did not say.
    #[error("cannot read this process's capabilities from /proc/self/status")]
    Unknown(#[from] io::Error),
}

fn check(needed: &[Capability], status: &str) -> Result<(), CapabilityError> {
    let effective = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok())
        .ok_or_else(|| io::Error::other("it has no CapEff line"))?;
    let missing: Vec<_> = needed.iter().filter(|c| effective >> c.bit & 1 == 0).copied().collect();
    if missing.is_empty() { Ok(()) } else { Err(CapabilityError::Missing(missing)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_missing_is_named() {
        let status = "CapPrm:\t000001ffffffffff\nCapEff:\t0000000000001000\n";
        check(&[Capability::NET_ADMIN], status).unwrap();
        let needed = [Capability::KILL, Capability::NET_ADMIN, Capability::SYS_ADMIN];
        let error = check(&needed, status).unwrap_err().to_string();
        assert!(error.starts_with("missing CAP_KILL, CAP_SYS_ADMIN:"), "{error}");
    }
}
