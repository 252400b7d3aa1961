//! Which interfaces carry a bridge's or the underlay's traffic off the host. Pure.

use std::collections::BTreeSet;
use std::net::IpAddr;

use agent_pipeline::names;
use ovs_lib::ovsdb::{BridgeRow, InterfaceRow, Replica};

use super::Endpoint;

/// The interfaces that lead out, any one of which is enough.
#[derive(Debug, Default)]
pub(super) struct Carrier {
    working: Vec<String>,
    /// A sentence for each of the others.
    broken: Vec<String>,
    /// The smallest MTU on the way, and whose that is.
    pub(super) mtu: Option<(u32, String)>,
    /// Why nothing leaves a bridge that has never had an uplink. A host that routes for the bridge
    /// needs none, and a cloud of one host needs neither.
    pub(super) dead_end: Option<String>,
    /// What an operator can do about a loss.
    advice: Option<String>,
}

pub(super) struct Survey<'a> {
    pub(super) replica: &'a Replica,
    pub(super) integration: &'a str,
}

impl Carrier {
    fn lost(cause: String) -> Self {
        Self { broken: vec![cause], ..Self::default() }
    }

    /// Why nothing is carried.
    pub(super) fn loss(&self) -> Option<String> {
        (self.working.is_empty() && !self.broken.is_empty()).then(|| self.broken.join(", and "))
    }

    /// The loss, for the host's own operator.
    pub(super) fn loss_with_advice(&self) -> Option<String> {
        let advice = self.advice.iter().map(|advice| format!("; {advice}"));
        Some(self.loss()? + &String::from_iter(advice))
    }

    /// What is wrong short of a loss, such as one member of a bond.
    pub(super) fn flaw(&self) -> Option<String> {
        let is_degraded = !self.working.is_empty() && !self.broken.is_empty();
        is_degraded.then(|| self.broken.join(", and ")).or_else(|| self.dead_end.clone())
    }

    pub(super) fn summary(&self) -> String {
        let mtu = self.mtu.as_ref().map(|(mtu, _)| format!(", MTU {mtu}")).unwrap_or_default();
        match self.working.as_slice() {
            [] => "no uplink".into(),
            working => format!("{}{mtu}", working.join(" and ")),
        }
    }

    fn narrow(&mut self, mtu: Option<(u32, String)>) {
        self.mtu = self.mtu.take().into_iter().chain(mtu).min_by_key(|(bytes, _)| *bytes);
    }
}

impl<'a> Survey<'a> {
    /// A bridge that is missing is the `switch` check's to report.
    pub(super) fn bridge(&self, name: &str) -> Carrier {
        let Some(bridge) = self.replica.bridge_named(name) else { return Carrier::default() };
        let mut carrier = Carrier::default();
        let uplinks = self.uplinks(bridge, &mut BTreeSet::new());
        for uplink in &uplinks {
            let what = format!("uplink {} of {name}", uplink.name);
            match (&uplink.error, uplink.link_state.as_deref()) {
                (Some(error), _) => carrier.broken.push(format!("{what} is gone ({error})")),
                (None, Some("down")) => {
                    carrier.broken.push(format!("{what} is down, or has no carrier"))
                }
                (None, _) => {
                    carrier.working.push(uplink.name.clone());
                    let mtu = uplink.mtu.and_then(|mtu| u32::try_from(mtu).ok());
                    carrier.narrow(mtu.filter(|&mtu| mtu > 0).map(|it| (it, uplink.name.clone())));
                }
            }
        }
        if !uplinks.is_empty() {
            return carrier;
        }
        if let Some(former) = self.former_uplinks(name) {
            carrier.broken.extend(former.map(|it| format!("uplink {it} is gone from {name}")));
            carrier.advice = Some(self.how_to_forget(name));
        } else if !self.serves_host(bridge) {
            carrier.dead_end = Some(format!("{name} has no uplink, and its internal port is down"));
        }
        carrier
    }

    pub(super) fn underlay(&self, local_ip: IpAddr, endpoint: &Endpoint) -> Carrier {
        let (device, lower) = match endpoint {
            Endpoint::Unread(cause) => {
                return Carrier { working: vec![format!("not known: {cause}")], ..<_>::default() };
            }
            Endpoint::Missing => {
                return Carrier::lost(format!("no interface has local_ip {local_ip}"));
            }
            Endpoint::On { device, lower } => (device, lower),
        };
        if !device.has_carrier {
            let state = if device.up { "has no carrier" } else { "is down" };
            return Carrier::lost(format!(
                "{}, which has local_ip {local_ip}, {state}",
                device.name
            ));
        }
        // An internal port has a carrier whatever becomes of its bridge's uplink.
        let mut stack = std::iter::once(&device.name).chain(lower);
        let bridge = stack.find_map(|name| {
            self.bridge_of(self.replica.interface_named(name).filter(|it| is_internal(it))?)
        });
        let bridge = bridge.filter(|bridge| bridge.name != self.integration);
        let mut carrier = bridge.map(|bridge| self.bridge(&bridge.name)).unwrap_or_default();
        if carrier.loss().is_none() {
            let onward = carrier.working.join(" and ");
            let by = if onward.is_empty() { onward } else { format!(", by {onward}") };
            carrier.working = vec![format!("{local_ip} on {}{by}", device.name)];
            // On a routed fabric no packet passes through the device that has the address.
            carrier.narrow((!device.is_dummy).then(|| (device.mtu, device.name.clone())));
        }
        carrier
    }

    /// Whether the host itself has a working device on a bridge.
    pub(super) fn serves_host(&self, bridge: &'a BridgeRow) -> bool {
        self.interfaces(bridge).any(|it| is_internal(it) && is_up(it))
    }

    /// A bridge's own uplinks, and those of the bridges that its patches lead to.
    pub(super) fn uplinks(
        &self,
        bridge: &'a BridgeRow,
        seen: &mut BTreeSet<&'a str>,
    ) -> Vec<&'a InterfaceRow> {
        let mut uplinks = Vec::new();
        if bridge.name == self.integration || !seen.insert(&bridge.name) {
            return uplinks;
        }
        for interface in self.interfaces(bridge) {
            let is_ours = interface.name.starts_with(names::PHYSICAL_END);
            let is_vif = interface.external_ids.get("iface-id").is_some();
            if interface.kind == "patch" {
                let peer = interface.options.get("peer");
                let far = peer.and_then(|it| self.bridge_of(self.replica.interface_named(it)?));
                uplinks.extend(far.map(|far| self.uplinks(far, seen)).unwrap_or_default());
            } else if !(is_ours || is_vif || is_internal(interface) || self.is_capture(interface)) {
                uplinks.push(interface);
            }
        }
        uplinks.sort_unstable_by_key(|interface| &interface.name);
        uplinks
    }

    /// Whether it is named as the mirror port that `ovs-tcpdump` adds while it runs.
    fn is_capture(&self, interface: &InterfaceRow) -> bool {
        let mirrored = interface.name.strip_prefix("mi");
        interface.name.starts_with("ovsmi")
            || mirrored.is_some_and(|name| self.replica.port_named(name).is_some())
    }

    fn interfaces(
        &self,
        bridge: &'a BridgeRow,
    ) -> impl Iterator<Item = &'a InterfaceRow> + use<'a> {
        let replica = self.replica;
        replica.ports_of(bridge).flat_map(move |port| replica.interfaces_of(port))
    }

    fn bridge_of(&self, interface: &InterfaceRow) -> Option<&'a BridgeRow> {
        self.replica.bridge_of(self.replica.port_of(interface.id)?.id)
    }
}

fn is_internal(interface: &InterfaceRow) -> bool {
    interface.kind == "internal"
}

fn is_up(interface: &InterfaceRow) -> bool {
    interface.link_state.as_deref() == Some("up")
}
