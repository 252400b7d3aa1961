//! What `iptables-save` and `ipset save` print, through to the commands that we would run.

use agent_pipeline::firewall::iptables::{Netfilter, Step, unlisted_table};
use agent_pipeline::firewall::{Driver, Family, FilteredPort, Group, Policy, RawRule, Settings};
use neutron_types::{LocalVlan, MacAddr, PortId, RuleId, SecurityGroupId};
use ovs_lib::flow::OfPort;

const OURS: &str = "neutron-openvswi-";
const PORT: PortId = PortId::from_u128(0x1111_1111_1000 << 80);

/// The sections are the rules, the sets, `/etc/protocols`, and a tenant's protocol and prefix.
pub(crate) fn saved(input: &[u8]) -> bool {
    let [rules, sets, protocols, protocol, prefix] = crate::sections(input);
    if unlisted_table(&rules).is_some() {
        return false;
    }
    let mut policy = policy(&protocol, &prefix);
    let mut kernel = Netfilter::read(&[(Family::V4, rules)], &sets, &protocols);
    let mut converge = || {
        let changes = policy.take_changes();
        let mut steps = kernel.plan(&policy, &[PORT], &changes).steps;
        steps.extend(kernel.sweep(&policy).steps);
        steps
    };
    let steps = converge();
    assert_eq!(converge(), [], "one pass was not enough");

    let mut removes = false;
    for step in &steps {
        match step {
            Step::Rules(_, text) => {
                let is_frame = |line: &str| line.starts_with('*') || line == "COMMIT";
                for line in text.lines().filter(|line| !is_frame(line)) {
                    let chain = line.strip_prefix(':').or(line.split(' ').nth(1)).unwrap();
                    let is_hook = !line.starts_with(':') && !line.starts_with("-X");
                    let is_ours = line.contains(OURS) || line.contains("qvb+");
                    assert!(chain.starts_with(OURS) || is_hook && is_ours, "{line:?} is not ours");
                    removes |= line.starts_with("-X");
                }
            }
            Step::Sets(text) => {
                for line in text.lines() {
                    assert!(line.split(' ').nth(1).unwrap().starts_with("NIPv"), "{line:?}");
                }
            }
            _ => {}
        }
    }
    removes
}

/// One port, whose group admits its own members and what the tenant wrote.
fn policy(protocol: &str, prefix: &str) -> Policy {
    let group = SecurityGroupId::from_u128(2);
    let [mut members, mut tenants] =
        [3, 4].map(|id| RawRule::new(RuleId::from_u128(id), "ingress", "IPv4"));
    members.remote_group = Some(group);
    (tenants.protocol, tenants.remote_ip_prefix) = (Some(protocol), Some(prefix));
    let mut port = FilteredPort::new(OfPort::new(7), LocalVlan::MIN, MacAddr::new([2; 6]));
    port.fixed_ips.push([10, 0, 0, 5].into());
    port.groups.insert(group);

    let mut policy = Policy::new(Settings::new(Driver::Hybrid));
    drop(policy.set_group(group, Some(Group::new(true, vec![members, tenants]))));
    policy.set_port(PORT, Some(port));
    policy
}
