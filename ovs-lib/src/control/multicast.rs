//! What multicast snooping has learned.

use std::net::IpAddr;

use super::{Control, Error};
use crate::flow::OfPort;

const COMMAND: &str = "mdb/show";

/// A port that multicast snooping sends to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct MulticastEntry {
    /// The port.
    pub port: OfPort,
    /// The VLAN on which it was heard, or 0 for none.
    pub vlan: u16,
    /// What it gets.
    pub interest: Interest,
}

/// Why multicast is sent to a port.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Interest {
    /// It joined this group.
    Group(IpAddr),
    /// A querier or a multicast router is behind it, so it gets every group.
    Querier,
}

impl Control {
    /// A bridge's multicast snooping table. The switch refuses if snooping is off.
    pub async fn multicast_entries(&self, bridge: &str) -> Result<Vec<MulticastEntry>, Error> {
        parse(&self.call(COMMAND, &[bridge]).await?)
    }
}

fn parse(text: &str) -> Result<Vec<MulticastEntry>, Error> {
    let rows = text.lines().skip(1);
    rows.map(|line| entry(line).ok_or_else(|| Error::unexpected(COMMAND, line))).collect()
}

/// From Open vSwitch 3.3 the protocol stands between the VLAN and the group.
fn entry(line: &str) -> Option<MulticastEntry> {
    let [port, vlan, .., group, _age] = *line.split_whitespace().collect::<Vec<_>>() else {
        return None;
    };
    let interest = match group {
        "querier" => Interest::Querier,
        address => Interest::Group(address.parse().ok()?),
    };
    Some(MulticastEntry { port: port.parse().ok()?, vlan: vlan.parse().ok()?, interest })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_is_read_with_and_without_its_protocol_column() {
        let old = " port  VLAN  GROUP  Age\n 3  7  239.1.2.3  12\nLOCAL  0  ff05::9  0\n 1  7  querier  4\n";
        let new = " port  VLAN  protocol  GROUP  Age\n 3  7  IGMPv2  239.1.2.3  12\n\
            LOCAL  0  MLDv2  ff05::9  0\n 1  7  UNKNOWN  querier  4\n";
        let group = |address: &str| Interest::Group(address.parse().unwrap());
        let expected = [
            (OfPort::new(3), 7, group("239.1.2.3")),
            (OfPort::LOCAL, 0, group("ff05::9")),
            (OfPort::new(1), 7, Interest::Querier),
        ]
        .map(|(port, vlan, interest)| MulticastEntry { port, vlan, interest });
        assert_eq!(parse(old).unwrap(), expected);
        assert_eq!(parse(new).unwrap(), expected);
        assert!(parse("header\n 3  7  nonsense  1\n").is_err());
    }
}
