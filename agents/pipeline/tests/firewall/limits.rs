//! The stated limits, and rules that are rejected.

use agent_pipeline::firewall::{AddressPair, Driver, Group, Limit, Policy, RawRule, Settings};
use neutron_types::{RuleId, SecurityGroupId};

use crate::cases::{group_id, ip, mac, plain_port};

fn rules(count: usize, each_with_a_remote: bool) -> Option<Group<'static>> {
    let rule = |number: u128| {
        let mut rule = RawRule::new(RuleId::from_u128(number), "ingress", "IPv4");
        rule.remote_group = each_with_a_remote.then(|| SecurityGroupId::from_u128(number));
        rule
    };
    Some(Group::new(true, (0..count as u128).map(rule).collect()))
}

#[test]
fn each_limit_can_be_reached_but_not_passed() {
    for limit in [Limit::AddressPairs, Limit::FixedIps, Limit::Rules, Limit::Groups] {
        let [at, past] = [limit.max(), limit.max() + 1].map(|count| {
            let (mut policy, mut port) =
                (Policy::new(Settings::new(Driver::OpenFlow)), plain_port(1));
            port.groups.insert(group_id(1));
            match limit {
                Limit::AddressPairs => {
                    port.address_pairs = vec![AddressPair::new(mac(1), ip(true, 9)); count]
                }
                Limit::FixedIps => port.fixed_ips = vec![ip(true, 9); count],
                Limit::Rules => drop(policy.set_group(group_id(1), rules(count, false))),
                _ => drop(policy.set_group(group_id(1), rules(count - 1, true))),
            }
            assert_eq!(policy.check(&plain_port(2)), Ok(()));
            policy.check(&port)
        });
        assert_eq!(at, Ok(()));
        let expected =
            format!("it has {} {limit}, and the limit is {}", limit.max() + 1, limit.max());
        assert_eq!(past.unwrap_err().to_string(), expected);
    }
}

#[test]
fn a_bad_rule_is_handed_back_once() {
    let mut policy = Policy::new(Settings::new(Driver::Hybrid));
    let bad = |number| RawRule::new(RuleId::from_u128(number), "sideways", "IPv4");
    let mut newly_rejected = |rules| -> Vec<_> {
        let rejected = policy.set_group(group_id(1), Some(Group::new(true, rules)));
        rejected.into_iter().map(|rule| rule.id.as_u128()).collect()
    };
    assert_eq!(newly_rejected(vec![bad(1)]), [1]);
    assert_eq!(newly_rejected(vec![bad(1)]), []);
    assert_eq!(newly_rejected(vec![bad(1), bad(2)]), [2]);
}
