//! The property tests' cases, against the real switch and the real iptables.

use agent_pipeline::firewall::Driver;

use crate::bench::Bench;
use crate::cases::{Coverage, World};

with_each_driver!(random_policies_give_the_reference_verdicts);

fn random_policies_give_the_reference_verdicts(driver: Driver) {
    let (mut bench, mut coverage) = (Bench::new(driver), Coverage::default());
    for seed in 0..6 {
        let mut world = World::new(driver, seed);
        bench.restart(world.policy());
        for _ in 0..3 {
            for _ in 0..40 {
                let trial = world.trial();
                bench.forget_places();
                let heard = bench.heard(&trial);
                coverage.add(&trial, trial.check(&bench.policy, &heard));
                if let Some(reply) = trial.reply(&bench.policy, &heard) {
                    if seed % 2 == 0 {
                        world.edit();
                        world.apply(&mut bench.policy);
                        bench.sync();
                    }
                    if driver != Driver::Hybrid || reply.is_settled_by_a_tracker(&bench.policy) {
                        coverage.add(&reply, reply.check(&bench.policy, &bench.heard(&reply)));
                    }
                }
                bench.forget_connections();
            }
            world.change();
            world.apply(&mut bench.policy);
            bench.sync();
            bench.assert_settled();
        }
    }
    coverage.assert_at_least(3);
}
