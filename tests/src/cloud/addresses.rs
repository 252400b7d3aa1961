//! IPv4 addresses for the ports that ask for none.
//!
//! Neutron picks at random. Now and then it would give a port an address that the test names for
//! another purpose, or that a port has on another network of the same range. A remote group admits
//! its members' addresses on every network, so such a twin would let in a guest that has left it.

use std::net::Ipv4Addr;
use std::ops::RangeInclusive;

use ipnet::Ipv4Net;
use serde_json::{Value, json};

/// The last bytes that are handed out, each once in a cloud. Tests name none of them.
const LAST_BYTES: RangeInclusive<u8> = 101..=199;

pub(super) struct Addresses {
    subnets: Vec<Subnet>,
    unused: RangeInclusive<u8>,
}

struct Subnet {
    body: Value,
    /// Whether the test has said which addresses its ports may have.
    is_restricted: bool,
}

impl Addresses {
    pub(super) fn new() -> Self {
        Self { subnets: Vec::new(), unused: LAST_BYTES }
    }

    pub(super) fn add_subnet(&mut self, request: &Value, body: Value) {
        let is_restricted =
            ["allocation_pools", "segment_id"].iter().any(|key| !request[key].is_null());
        self.subnets.push(Subnet { body, is_restricted });
    }

    pub(super) fn remove_subnet(&mut self, id: &str) {
        self.subnets.retain(|subnet| subnet.body["id"] != id);
    }

    /// The `fixed_ips` for a new port, from the subnets that Neutron would use. The choice is left to
    /// Neutron unless the network has one plain IPv4 subnet and at most one of IPv6.
    pub(super) fn next(&mut self, network: &Value) -> Option<Value> {
        let subnets = self.subnets.iter().filter(|subnet| subnet.body["network_id"] == *network);
        let (v4, v6): (Vec<_>, Vec<_>) = subnets.partition(|subnet| subnet.body["ip_version"] == 4);
        let ([v4], [] | [_]) = (&v4[..], &v6[..]) else { return None };
        let range: Ipv4Net = v4.body["cidr"].as_str()?.parse().ok()?;
        if v4.is_restricted || range.prefix_len() > 24 {
            return None;
        }
        let address = range.network() | Ipv4Addr::new(0, 0, 0, self.unused.next()?);
        let v4 = json!({"subnet_id": v4.body["id"], "ip_address": address});
        let v6 = v6.iter().map(|subnet| json!({"subnet_id": subnet.body["id"]}));
        Some([v4].into_iter().chain(v6).collect())
    }
}
