//! Where a database server listens.

use std::fmt;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use derive_more::Deref;

use super::Error;

const DEFAULT_PORT: u16 = 6640;

/// The address of a server, spelled as Open vSwitch does: `unix:PATH`, `tcp:HOST[:PORT]` or
/// `ssl:HOST[:PORT]`. An IPv6 address goes in brackets. The port defaults to 6640.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Endpoint {
    /// A Unix socket.
    Unix(PathBuf),
    /// A host and port.
    Tcp(String, u16),
    /// A host and port that speak TLS. Connecting needs the `tls` feature, and `Options::tls`.
    Ssl(String, u16),
}

impl Endpoint {
    /// The directory of this switch's sockets, such as `NAME.mgmt`. It is taken to be
    /// `$OVS_RUNDIR`, or else the directory of a `unix:` database, or else `/var/run/openvswitch`.
    pub fn run_dir(&self) -> PathBuf {
        let beside_database = match self {
            Self::Unix(socket) => socket.parent(),
            Self::Tcp(..) | Self::Ssl(..) => None,
        };
        let default = || beside_database.unwrap_or(Path::new("/var/run/openvswitch")).to_owned();
        std::env::var_os("OVS_RUNDIR").map_or_else(default, PathBuf::from)
    }
}

impl FromStr for Endpoint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.split_once(':') {
            Some(("unix", "")) => Err("the path is missing"),
            Some(("unix", path)) => Ok(Self::Unix(path.into())),
            Some(("tcp", rest)) => host_and_port(rest).map(|(host, port)| Self::Tcp(host, port)),
            Some(("ssl", rest)) => host_and_port(rest).map(|(host, port)| Self::Ssl(host, port)),
            _ => Err("it must start with unix:, tcp: or ssl:"),
        }
        .map_err(|reason| Error::Endpoint { text: text.into(), reason })
    }
}

fn host_and_port(text: &str) -> Result<(String, u16), &'static str> {
    let (host, rest) = if let Some(bracketed) = text.strip_prefix('[') {
        let (host, rest) = bracketed.split_once(']').ok_or("the closing bracket is missing")?;
        let address = host.split_once('%').map_or(host, |(address, _scope)| address);
        address.parse::<Ipv6Addr>().map_err(|_| "brackets must hold an IPv6 address")?;
        (host, rest)
    } else if text.matches(':').count() > 1 {
        return Err("expected one HOST:PORT, with an IPv6 address in brackets");
    } else {
        text.split_at(text.find(':').unwrap_or(text.len()))
    };
    if host.is_empty() {
        return Err("the host is missing");
    }
    let port = match rest.strip_prefix(':') {
        None if rest.is_empty() => Some(DEFAULT_PORT),
        digits => digits.and_then(|digits| digits.parse().ok()).filter(|&port| port != 0),
    };
    Ok((host.into(), port.ok_or("the port must be a number from 1 to 65535")?))
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (scheme, host, port) = match self {
            Self::Unix(path) => return write!(f, "unix:{}", path.display()),
            Self::Tcp(host, port) => ("tcp", host, port),
            Self::Ssl(host, port) => ("ssl", host, port),
        };
        if host.contains(':') {
            write!(f, "{scheme}:[{host}]:{port}")
        } else {
            write!(f, "{scheme}:{host}:{port}")
        }
    }
}

/// One or more servers of a database, which are tried in turn. As text it is their endpoints with
/// commas between them, as OVN's tools take it.
#[derive(Debug, Clone, PartialEq, Eq, Deref)]
#[deref(forward)]
pub struct Servers(Vec<Endpoint>);

impl Servers {
    /// These servers, unless there are none.
    pub fn new(endpoints: impl IntoIterator<Item = Endpoint>) -> Option<Self> {
        Some(Self(endpoints.into_iter().collect())).filter(|servers| !servers.is_empty())
    }
}

impl From<Endpoint> for Servers {
    fn from(endpoint: Endpoint) -> Self {
        Self(vec![endpoint])
    }
}

impl FromStr for Servers {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        text.split(',').map(|endpoint| endpoint.trim().parse()).collect::<Result<_, _>>().map(Self)
    }
}

impl fmt::Display for Servers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.iter().map(Endpoint::to_string)).join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_parses_and_prints() {
        for (text, expected) in [
            ("unix:/run/a:b.sock", Endpoint::Unix("/run/a:b.sock".into())),
            ("tcp:127.0.0.1:6641", Endpoint::Tcp("127.0.0.1".into(), 6641)),
            ("tcp:[::1]:1", Endpoint::Tcp("::1".into(), 1)),
            ("ssl:[fe80::1%eth0]:2", Endpoint::Ssl("fe80::1%eth0".into(), 2)),
        ] {
            assert_eq!(text.parse(), Ok(expected.clone()));
            assert_eq!(expected.to_string(), text);
        }
        assert_eq!("tcp:localhost".parse(), Ok(Endpoint::Tcp("localhost".into(), 6640)));
        assert_eq!("tcp:[::1]".parse(), Ok(Endpoint::Tcp("::1".into(), 6640)));
    }

    #[test]
    fn a_list_has_at_least_one_server() {
        let servers: Servers = "tcp:a:1, ssl:[::1]:2".parse().unwrap();
        assert_eq!((servers.len(), servers.to_string().as_str()), (2, "tcp:a:1,ssl:[::1]:2"));
        assert!("".parse::<Servers>().is_err() && "tcp:a,".parse::<Servers>().is_err());
        assert_eq!(Servers::new([]), None);
    }

    #[test]
    fn a_bad_endpoint_says_what_is_wrong() {
        for (text, reason) in [
            ("/run/db.sock", "must start with"),
            ("ptcp:6640", "must start with"),
            ("unix:", "path"),
            ("tcp::6640", "host"),
            ("tcp:::1:6640", "in brackets"),
            ("tcp:[::1", "closing"),
            ("tcp:[host]:1", "IPv6"),
            ("tcp:[::1]6640", "port"),
            ("tcp:host:0", "port"),
            ("tcp:host:65536", "port"),
        ] {
            let error = text.parse::<Endpoint>().unwrap_err().to_string();
            assert!(error.contains(reason), "{error}");
        }
    }
}
