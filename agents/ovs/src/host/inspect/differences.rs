//! Tells an operator which ports upstream's agent treats otherwise, and what to do about each.

use std::collections::BTreeSet;

use agent_pipeline::firewall::Difference;
use agent_runtime::admin::Findings;

use crate::host::Host;
use crate::host::vifs::access_vlan;

const FLOODS: &str = "set [securitygroup] filter_flooded_traffic = false";

impl Host {
    /// For a host that upstream's agent serves now. A port that carries nothing loses nothing.
    pub(crate) fn preview_differences(&self, findings: &mut Findings) {
        let (policy, mut listed) = (self.policy(), BTreeSet::new());
        for (id, port) in policy.ports() {
            let Some(vif) = self.view.vif(id).filter(|vif| access_vlan(&vif.vlan).is_some()) else {
                continue;
            };
            let name = format!("port {id} ({})", vif.name);
            let network = self.network_on(port.vlan).map(|id| id.to_string()).unwrap_or_default();
            for difference in policy.differences(port) {
                let line = describe(difference, &name, &network);
                if listed.insert(line.clone()) {
                    match difference.cuts_traffic() {
                        true => findings.problems.push(line),
                        false => findings.differences.push(line),
                    }
                }
            }
        }
    }
}

fn describe(difference: Difference, port: &str, network: &str) -> String {
    match difference {
        Difference::Stateless { unanswered: Some(rule) } => format!(
            "{port}: its stateless groups would stop passing replies, such as those to rule {rule}; \
             add rules for the replies, or give it stateful groups"
        ),
        Difference::Stateless { unanswered: None } => format!(
            "{port}: its stateless groups would be stateless; its rules pass the replies, \
             but ICMP errors need a rule too"
        ),
        Difference::Rejected { group, rule } => format!(
            "security group {group}: rule {rule} would grant nothing; \
             replace it with one that names only the protocol"
        ),
        Difference::Floods => format!(
            "network {network}: broadcast and multicast would need an ingress rule; \
             if guests rely on them, add one or {FLOODS}"
        ),
        Difference::Vrrp => format!(
            "{port}: it shares an address, and no rule would let it hear VRRP; \
             allow IP protocol 112 in, or {FLOODS}"
        ),
        Difference::Ethertypes => format!(
            "network {network}: protocols other than IP and ARP would be dropped; \
             list any that guests use in [securitygroup] permitted_ethertypes"
        ),
        Difference::Icmpv6 => format!(
            "{port}: it could not send ICMPv6 such as pings; add an egress rule if it needs to"
        ),
        Difference::NoAddress => format!(
            "{port}: it has no fixed address, and could no longer use any; \
             give it an allowed address pair, or turn its port security off"
        ),
        Difference::DefaultRoutePair { group } => format!(
            "security group {group}: a member's /0 pair would admit only that member's MAC address; \
             add a rule with a prefix for any other peer that relies on it"
        ),
        Difference::NoBridge => format!(
            "{port}: it has no Linux bridge, and its security groups would begin to apply; \
             make sure that they allow its traffic"
        ),
        other => format!("{port}: {other:?}"),
    }
}
