//! The addresses that a bridge's `NORMAL` action has learned.

use super::{Control, Error};

const SHOW: &str = "fdb/show";
/// Each takes two calls, and has the switch check its cached flows twice.
const MOST_FORGOTTEN_SINGLY: usize = 512;

impl Control {
    /// Has a bridge forget the addresses that it has learned on some VLANs.
    ///
    /// Other VLANs keep theirs, unless there are over 512 to forget. Then the bridge forgets them
    /// all, and floods until it has learned again.
    pub async fn forget_addresses(
        &self,
        bridge: &str,
        is_on: impl Fn(u16) -> bool,
    ) -> Result<(), Error> {
        let table = self.call(SHOW, &[bridge]).await?;
        let mut doomed = Vec::new();
        for line in table.lines().skip(1) {
            let [_port, vlan, mac, _age] = *Vec::from_iter(line.split_whitespace()) else {
                return Err(Error::unexpected(SHOW, line));
            };
            doomed.extend(vlan.parse().is_ok_and(&is_on).then_some((vlan, mac)));
        }
        if doomed.len() > MOST_FORGOTTEN_SINGLY {
            return self.call("fdb/flush", &[bridge]).await.map(drop);
        }
        for (vlan, mac) in doomed {
            // Only a static entry can be deleted, so each becomes one first, on the bridge's own port.
            self.call("fdb/add", &[bridge, bridge, vlan, mac]).await?;
            self.call("fdb/del", &[bridge, vlan, mac]).await?;
        }
        Ok(())
    }
}
