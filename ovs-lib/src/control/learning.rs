//! The addresses that a bridge's `NORMAL` action has learned.

use std::time::Duration;

use net_support::MacAddr;

use super::{Control, Error};
use crate::flow::OfPort;

const SHOW: &str = "fdb/show";
/// Each takes two calls, and has the switch check its cached flows twice.
const MOST_FORGOTTEN_SINGLY: usize = 512;

/// An entry of a bridge's MAC table.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct MacEntry {
    /// The address.
    pub mac: MacAddr,
    /// Its VLAN, or 0 for none.
    pub vlan: u16,
    /// The port that it is behind. For a bond, this is one of its members.
    pub port: OfPort,
    /// How long ago it was last seen, in whole seconds, or `None` for a static entry.
    pub age: Option<Duration>,
}

impl Control {
    /// A bridge's MAC table.
    pub async fn mac_entries(&self, bridge: &str) -> Result<Vec<MacEntry>, Error> {
        parse(&self.call(SHOW, &[bridge]).await?)
    }

    /// Pins an address to the port with this name, in place of any entry for it on that VLAN. The
    /// entry lasts until it is deleted or the switch restarts.
    pub async fn add_static_mac(
        &self,
        bridge: &str,
        port: &str,
        vlan: u16,
        mac: MacAddr,
    ) -> Result<(), Error> {
        self.call("fdb/add", &[bridge, port, &vlan.to_string(), &mac.to_string()]).await.map(drop)
    }

    /// Deletes a static entry. The switch refuses if there is none.
    pub async fn delete_static_mac(
        &self,
        bridge: &str,
        vlan: u16,
        mac: MacAddr,
    ) -> Result<(), Error> {
        self.call("fdb/del", &[bridge, &vlan.to_string(), &mac.to_string()]).await.map(drop)
    }

    /// Has a bridge forget the addresses that it has learned on some VLANs.
    ///
    /// Other VLANs keep theirs, unless there are over 512 to forget. Then the bridge forgets them
    /// all, and floods until it has learned again.
    pub async fn forget_addresses(
        &self,
        bridge: &str,
        is_on: impl Fn(u16) -> bool,
    ) -> Result<(), Error> {
        let mut doomed = self.mac_entries(bridge).await?;
        doomed.retain(|entry| is_on(entry.vlan));
        if doomed.len() > MOST_FORGOTTEN_SINGLY {
            self.call("fdb/flush", &[bridge]).await?;
            doomed.retain(|entry| entry.age.is_none());
        }
        for MacEntry { vlan, mac, .. } in doomed {
            // Only a static entry can be deleted, so each becomes one first, on the bridge's own port.
            // A slow switch makes it even after the call has timed out, and it would never expire.
            let added = self.add_static_mac(bridge, bridge, vlan, mac).await;
            added.and(self.delete_static_mac(bridge, vlan, mac).await)?;
        }
        Ok(())
    }
}

pub(super) fn parse(text: &str) -> Result<Vec<MacEntry>, Error> {
    let rows = text.lines().skip(1);
    rows.map(|line| entry(line).ok_or_else(|| Error::unexpected(SHOW, line))).collect()
}

fn entry(line: &str) -> Option<MacEntry> {
    let [port, vlan, mac, age] = *Vec::from_iter(line.split_whitespace()) else { return None };
    let age = match age {
        "static" => None,
        // An age is reckoned back from the entry's expiry, and can come out below zero.
        seconds => Some(Duration::from_secs(seconds.parse::<i64>().ok()?.max(0).unsigned_abs())),
    };
    Some(MacEntry {
        mac: mac.parse().ok()?,
        vlan: vlan.parse().ok()?,
        port: port.parse().ok()?,
        age,
    })
}
