//! What a switch that cannot count or sample drops still gets.

use ovs_lib::flow::Flow;

use super::Simulation;

/// Whether any flow samples, whether any counts, and the other flows.
fn outcome(refuses: fn(&Flow) -> bool) -> (bool, bool, Vec<Flow>) {
    let mut sim = Simulation::new("[securitygroup]\nfirewall_driver = openvswitch");
    sim.switch().refuses = refuses;
    sim.boot(&[1, 2]);
    assert!(sim.forwards(1) && sim.forwards(2));
    let mut flows = sim.integration_flows();
    let (samples, counts) = (flows.iter().any(samples), flows.iter().any(counts));
    flows.retain(|flow| flow.key.table.0 != 93);
    (samples, counts, flows)
}

fn samples(flow: &Flow) -> bool {
    flow.to_string().contains("controller(")
}

fn counts(flow: &Flow) -> bool {
    flow.to_string().contains("learn(table=64")
}

#[test]
fn a_refusal_costs_the_samples_or_the_counts_and_never_the_firewall() {
    let (is_sampled, is_counted, firewall) = outcome(|_| false);
    assert!(is_sampled && is_counted);
    assert_eq!(outcome(samples), (false, true, firewall.clone()));
    assert_eq!(
        outcome(|flow| (flow.key.table.0, flow.key.priority) == (93, 230)),
        (false, false, firewall)
    );
}
