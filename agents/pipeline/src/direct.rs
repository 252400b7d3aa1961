//! Unicast without flooding (`explicitly_egress_direct`), where the firewall's flows do not switch.
//!
//! A learning bridge floods to a destination that it has not heard from. Here a VIF's unicast goes
//! straight to a local port or else to its segment's uplink, so no other VIF ever sees it.

use neutron_types::{LocalVlan, MacAddr};
use ovs_lib::flow::{Action, Flow, OfPort};

use crate::common::{any, from, goto, normal, unicast};
use crate::tables::{REG_VLAN, int};

/// Sends a destination that is not local on to the uplinks.
pub fn base() -> Vec<Flow> {
    vec![goto(int::DIRECT_LOCAL, 0, any(), int::DIRECT_UPLINK)]
}

/// Looks for a local destination for what comes from another bridge.
pub fn link(link: OfPort) -> Flow {
    goto(int::DISPATCH, 4, from(link), int::DIRECT_LOCAL)
}

/// Direct delivery to and from one VIF. A local network has no `uplink`.
pub fn port(vif: OfPort, mac: MacAddr, vlan: LocalVlan, uplink: Option<OfPort>) -> Vec<Flow> {
    let tag = vlan.get();
    // A tag that the guest wrote must not choose a network: only ordinary switching sees such a
    // frame, and drops it.
    let sent = || from(vif).untagged().eth_src(mac);
    let enter = vec![Action::set(REG_VLAN, tag), Action::resubmit(int::DIRECT_LOCAL)];
    let mut flows = vec![
        Flow::new(int::DISPATCH, 9, sent(), enter),
        Flow::new(
            int::DIRECT_LOCAL,
            12,
            any().vlan(tag).eth_dst(mac),
            vec![Action::PopVlan, Action::output(vif)],
        ),
        Flow::new(
            int::DIRECT_LOCAL,
            12,
            any().with(REG_VLAN, tag).eth_dst(mac),
            vec![Action::output(vif)],
        ),
    ];
    flows.extend(uplink.map(|uplink| {
        let actions = vec![Action::push_vlan(), Action::set_vlan(tag), Action::output(uplink)];
        Flow::new(int::DIRECT_UPLINK, 10, unicast(sent()), actions)
    }));
    flows
}

/// Leaves the MAC address of a local address pair to ordinary switching. It may be on any port
/// that has the pair, here or on another host, and only learning can tell which.
pub fn shared_address(mac: MacAddr, vlan: LocalVlan) -> Flow {
    normal(int::DIRECT_LOCAL, 11, any().with(REG_VLAN, vlan.get()).eth_dst(mac))
}
