//! Single stories, with the server or the switch held back at the moment that matters.

use std::time::Duration;

use agent_pipeline::tables::int;
use agent_rpc::plugin::Filter;
use agent_rpc::resources::{PortStatus, TrunkStatus};
use neutron_types::LocalVlan;

use super::cloud::{NETWORKS, PARENT, POLICY, SUBPORTS, VLAN_NETWORK, group_id, port_id};
use super::{A_WHILE, FOR_GOOD, SABOTAGED, Simulation};
use crate::host::{Answer, Request, Status};
use crate::server::News;

const OPENFLOW: &str = "l2_population = true\n[securitygroup]\nfirewall_driver = openvswitch";

/// Whether any flow admits this UDP port.
fn admits(sim: &Simulation, port: u16) -> bool {
    let wanted = format!("tp_dst={port} ");
    sim.integration_flows().iter().any(|flow| flow.to_string().replace(',', " ").contains(&wanted))
}

fn tunnels(sim: &Simulation) -> usize {
    sim.switch().replica.ports().filter(|port| port.name.starts_with("vxlan-")).count()
}

#[test]
fn a_port_is_reported_only_after_its_tag_is_confirmed() {
    let mut sim = Simulation::new(OPENFLOW);
    sim.cloud().bind(0, Some(0));
    sim.settle();
    sim.switch().plug(0);
    // The writes to the three bridges and the purge of the new VLAN pass, and the tag does not.
    sim.switch().fails_after = Some(4);
    sim.settle_for(Duration::from_millis(100));
    assert!(sim.state(0).is_some_and(|state| state.vlan().is_some()));
    assert!(!sim.forwards(0) && sim.cloud().reports.is_empty());
    sim.settle();
    assert!(sim.forwards(0));
    assert_eq!(sim.cloud().reports, [(Status::UpAndRefresh, port_id(0))]);
}

#[test]
fn a_port_waits_only_for_its_flows_unless_the_switch_does_some_of_the_switching() {
    for (snooping, is_early) in [(false, true), (true, false)] {
        let mut sim =
            Simulation::new(&format!("{OPENFLOW}\n[ovs]\nigmp_snooping_enable = {snooping}"));
        sim.boot(&[0]);
        sim.cloud().bind(NETWORKS, Some(0));
        sim.settle();
        sim.switch().plug(NETWORKS);
        let rows = sim.switch().contents();
        sim.round();
        assert_eq!((sim.forwards(NETWORKS), sim.switch().contents() == rows), (is_early, is_early));
        assert_eq!(sim.cloud().reports, []);

        // An agent that stops leaves no port without its tag.
        sim.runtime.block_on(sim.agent.stop());
        let tag = sim.vlan(0).map(LocalVlan::get);
        assert!(sim.switch().vifs().iter().all(|vif| vif.vlan.tag == tag));
    }
}

#[test]
fn a_port_that_is_plugged_again_while_passes_fail_is_reported_down_once_and_then_up() {
    let mut sim = Simulation::new(OPENFLOW);
    sim.boot(&[VLAN_NETWORK]);
    sim.switch().plug(VLAN_NETWORK);
    sim.switch().refuses = |_| true;
    sim.settle_for(A_WHILE);
    sim.switch().plug(1);
    sim.settle();
    assert_eq!(sim.cloud().reports, []);
    sim.switch().refuses = |_| false;
    sim.settle_for(A_WHILE);
    sim.cloud().reports.dedup_by(|a, b| a == b && a.0 == Status::Up);
    assert_eq!(
        sim.cloud().reports,
        [Status::Down, Status::Up].map(|it| (it, port_id(VLAN_NETWORK)))
    );
}

/// The server may announce the port's removal up to 30 s after it has the broker back.
#[test]
fn a_port_is_announced_again_until_an_unanswered_down_cannot_overtake_it() {
    for (answers_to_lose, stays, is_repeated) in
        [(1, true, true), (0, true, false), (1, false, false)]
    {
        let mut sim = Simulation::new(OPENFLOW);
        sim.cloud().bind(NETWORKS, Some(1));
        sim.boot(&[0]);
        sim.cloud().answers_to_lose = answers_to_lose;
        sim.switch().plug(0);
        sim.settle_for(A_WHILE);
        assert_eq!(sim.cloud().reports.last(), Some(&(Status::Up, port_id(0))));
        if !stays {
            let device = sim.switch().device(0);
            sim.switch().delete_port(&device);
            sim.settle();
        }

        sim.cloud().reports.clear();
        sim.settle_for(FOR_GOOD);
        let repeat = is_repeated.then_some((Status::Up, port_id(0)));
        assert_eq!(
            sim.cloud().reports,
            repeat.as_slice(),
            "{answers_to_lose} lost, stays: {stays}"
        );
    }
}

#[test]
fn a_port_whose_address_is_announced_elsewhere_is_reported_once_until_the_server_agrees() {
    let mut sim = Simulation::new(OPENFLOW);
    sim.cloud().bind(NETWORKS, Some(1));
    sim.boot(&[0]);
    sim.settle_for(FOR_GOOD);
    let mut reports_after = |announcements: &[(u8, u8, u8)]| {
        sim.cloud().reports.clear();
        announcements.iter().for_each(|&(n, host, owner)| sim.cloud().announce(n, host, owner));
        sim.settle_for(A_WHILE);
        sim.cloud().reports.clone()
    };
    let (right, neighbour) = ((0, 0, 0), (NETWORKS, 1, NETWORKS));
    let (last_host, last_port, last_port_here) = ((0, 1, 0), (0, 1, 99), (0, 0, 99));
    for wrong in [last_host, last_port, last_port_here] {
        assert_eq!(reports_after(&[right, neighbour]), []);
        assert_eq!(reports_after(&[wrong, right]), [], "{wrong:?}");
        assert_eq!(reports_after(&[wrong]), [(Status::Up, port_id(0))], "{wrong:?}");
        assert_eq!(reports_after(&[wrong]), [], "{wrong:?}");
    }
}

#[test]
fn a_port_that_has_really_moved_is_not_claimed_back() {
    let mut sim = Simulation::new(OPENFLOW);
    sim.boot(&[0]);
    sim.settle_for(FOR_GOOD);
    sim.cloud().reports.clear();
    sim.cloud().announce(0, 1, 0);
    sim.settle();
    sim.cloud().bind(0, Some(1));
    sim.settle_for(FOR_GOOD);
    assert!(sim.cloud().reports.iter().all(|&(status, _)| status == Status::Down));
}

#[test]
fn a_port_that_stays_down_is_reported_three_more_times_and_no_other() {
    let mut sim = Simulation::new(OPENFLOW);
    let (stuck, other) = (VLAN_NETWORK, VLAN_NETWORK + NETWORKS);
    sim.cloud().blocked = Some(port_id(stuck));
    sim.boot(&[stuck, other]);
    sim.settle_for(A_WHILE);
    assert_eq!(sim.cloud().reports.len(), 1);
    sim.settle_for(FOR_GOOD);
    assert_eq!(sim.cloud().reports, [(Status::Up, port_id(stuck)); 3]);
}

#[test]
fn a_restart_reports_one_port_for_each_tunnel_network_and_any_that_is_not_active() {
    let mut sim = Simulation::new(OPENFLOW);
    sim.boot(&[0, NETWORKS, VLAN_NETWORK, VLAN_NETWORK + NETWORKS]);
    sim.cloud().change_port(VLAN_NETWORK, |port| port.status = PortStatus::Build);
    sim.restart();
    sim.settle();
    assert_eq!(
        sim.cloud().reports,
        [(Status::Up, port_id(VLAN_NETWORK)), (Status::UpAndRefresh, port_id(0))]
    );
}

#[test]
fn a_port_keeps_its_old_groups_while_new_ones_are_fetched_but_not_for_ever() {
    let mut sim = Simulation::new(OPENFLOW);
    sim.cloud().add_rule(0, 1111, None);
    sim.cloud().add_rule(1, 2222, None);
    sim.cloud().change_port(0, |port| port.security_groups = vec![group_id(0)]);
    sim.boot(&[0]);

    sim.cloud().change_port(0, |port| port.security_groups = vec![group_id(1)]);
    sim.cloud().deliver_pushes();
    sim.run(Duration::from_secs(9));
    assert!(admits(&sim, 1111));
    sim.run(Duration::from_secs(2));
    assert!(!admits(&sim, 1111) && !admits(&sim, 2222));
    sim.settle();
    assert!(admits(&sim, 2222));
}

#[test]
fn a_port_stays_open_until_its_first_groups_have_come() {
    let mut sim = Simulation::new(OPENFLOW);
    sim.cloud().add_rule(0, 1111, None);
    sim.cloud().change_port(0, |port| port.port_security = false);
    sim.boot(&[0]);
    sim.cloud().change_port(0, |port| {
        (port.port_security, port.security_groups) = (true, vec![group_id(0)])
    });
    sim.cloud().deliver_pushes();
    // The flow that will count its ingress drops may come first.
    let forwarding = |sim: &Simulation| {
        Vec::from_iter(sim.integration_flows().into_iter().filter(|flow| flow.key.table.0 != 93))
    };
    let flows = forwarding(&sim);
    sim.step();
    assert_eq!(forwarding(&sim), flows);
    sim.settle();
    assert!(admits(&sim, 1111));
}

#[test]
fn a_port_that_is_plugged_again_keeps_its_limits_while_a_new_policy_is_fetched() {
    let mut sim = Simulation::new("extensions = qos");
    sim.cloud().set_qos_rules(8);
    sim.cloud().change_port(0, |port| port.qos_policy_id = Some(POLICY));
    sim.boot(&[0]);
    let meters = sim.switch().meters.clone();

    let other = neutron_types::QosPolicyId::from_u128(7);
    sim.cloud().change_port(0, |port| port.qos_policy_id = Some(other));
    sim.cloud().deliver_pushes();
    sim.switch().plug(0);
    sim.step();
    // A meter's id follows from its port's number.
    let moved = sim.switch().meters.clone();
    assert!(sim.forwards(0) && moved.len() == 1 && !moved.keys().eq(meters.keys()));
    assert!(moved.values().map(|it| &it.bands).eq(meters.values().map(|it| &it.bands)));
}

#[test]
fn forwarding_entries_outlast_a_dump_that_is_minutes_late() {
    let mut sim = Simulation::new(OPENFLOW);
    sim.cloud().bind(NETWORKS, Some(1));
    sim.boot(&[0]);
    assert_eq!(tunnels(&sim), 1);

    // The peer leaves unheard, so that no dump is ever sent.
    sim.cloud().delete_port(NETWORKS);
    sim.restart();
    assert_eq!(sim.settle_for(Duration::from_secs(9 * 60)), 0);
    sim.settle_for(FOR_GOOD);
    assert_eq!(tunnels(&sim), 0);
}

#[test]
fn a_start_that_finds_no_forwarding_entries_awaits_them_unless_the_request_keeps_failing() {
    for (has_peer, fails) in [(true, false), (false, false), (true, true)] {
        let mut sim = Simulation::new(OPENFLOW);
        sim.boot(&[0]);
        sim.cloud().bind(NETWORKS, has_peer.then_some(1));
        sim.restart();
        let mut refreshes = 0;
        for _ in 0..100 {
            sim.step();
            let requests = std::mem::take(&mut sim.cloud().transit.requests);
            for request in requests {
                let is_refresh = matches!(&request, Request::Report(_, asked) if !asked.is_empty());
                if is_refresh {
                    assert_eq!(sim.host().awaits_peers(), refreshes < 3, "{has_peer}, {fails}");
                    refreshes += 1;
                }
                sim.cloud().serve(request, is_refresh && fails);
            }
            sim.cloud().set_prompt(true);
            sim.cloud().set_prompt(false);
            sim.run(Duration::from_millis(200));
        }
        assert!(if fails { refreshes > 3 } else { refreshes == 1 }, "{refreshes}");
        assert!(!sim.host().awaits_peers());
        assert_eq!(tunnels(&sim), usize::from(has_peer && !fails));
    }
}

#[test]
fn the_peers_of_a_network_that_comes_after_the_start_are_not_awaited() {
    let mut sim = Simulation::new(OPENFLOW);
    sim.settle();
    sim.cloud().bind(0, Some(0));
    sim.switch().plug(0);
    for _ in 0..20 {
        sim.step();
        assert!(!sim.host().awaits_peers());
        sim.cloud().set_prompt(true);
        sim.cloud().set_prompt(false);
    }
    assert_eq!(sim.cloud().reports, [(Status::UpAndRefresh, port_id(0))]);
}

#[test]
fn one_unanswered_request_for_a_dump_removes_no_entry() {
    let mut sim = Simulation::new(OPENFLOW);
    sim.cloud().bind(NETWORKS, Some(1));
    sim.boot(&[0]);
    sim.cloud().lose_notifications();
    sim.step();
    sim.step();
    let requests = std::mem::take(&mut sim.cloud().transit.requests);
    requests.into_iter().for_each(|request| sim.cloud().serve(request, false));
    assert_eq!(sim.cloud().transit.dumps.drain(..).count(), 1);
    assert_eq!(sim.settle_for(FOR_GOOD), 0);
    assert_eq!(tunnels(&sim), 1);
}

#[test]
fn a_dump_that_a_removal_has_overtaken_does_not_bring_the_port_back() {
    let mut sim = Simulation::new(OPENFLOW);
    sim.cloud().bind(NETWORKS, Some(1));
    sim.cloud().bind(2 * NETWORKS, Some(2));
    sim.boot(&[0]);
    assert_eq!(tunnels(&sim), 2);

    let stale = sim.cloud().dump(0).expect("entries");
    sim.cloud().delete_port(NETWORKS);
    sim.settle();
    assert_eq!(tunnels(&sim), 1);
    sim.cloud().transit.inbox.push_back(News::Notification(stale));
    sim.settle();
    assert_eq!(tunnels(&sim), 1);
}

#[test]
fn a_comparison_asks_for_a_dump_only_if_an_announcement_was_lost() {
    #[derive(Debug, Clone, Copy, PartialEq)]
    enum Announcement {
        Lost,
        OvertakenByTheList,
        /// It is of a move that followed the list.
        OvertakesTheList,
    }
    use Announcement::*;
    for case in [Lost, OvertakenByTheList, OvertakesTheList] {
        let mut sim = Simulation::new(OPENFLOW);
        sim.cloud().bind(2 * NETWORKS, Some(1));
        sim.boot(&[0]);
        sim.cloud().bind(NETWORKS, Some(if case == OvertakesTheList { 1 } else { 2 }));
        let listed = Vec::from_iter(sim.cloud().listed(NETWORKS));
        match case {
            Lost => sim.cloud().transit.announcements.clear(),
            OvertakenByTheList => {}
            OvertakesTheList => {
                sim.cloud().bind(NETWORKS, Some(2));
                sim.settle();
            }
        }
        let answer = Answer::Neighbours(listed, Default::default());
        sim.cloud().transit.inbox.push_back(News::Answer(answer));
        sim.step();
        sim.settle();
        let dumps = Vec::from_iter((case == Lost).then_some((Status::UpAndRefresh, port_id(0))));
        assert_eq!(sim.cloud().reports, dumps, "{case:?}");
        assert_eq!(tunnels(&sim), 2, "{case:?}");
    }
}

#[test]
fn running_out_of_vlans_fails_one_port_until_a_vlan_is_free() {
    let mut sim = Simulation::new(OPENFLOW);
    sim.boot(&[0, 3]);
    sim.host().exhaust_vlans();
    sim.cloud().bind(1, Some(0));
    sim.switch().plug(1);
    sim.boot(&[NETWORKS]);
    assert!(!sim.forwards(1));

    let (freed, device) = (sim.vlan(3), sim.switch().device(3));
    sim.switch().delete_port(&device);
    sim.settle();
    assert_eq!(sim.vlan(1), freed);
}

#[test]
fn a_dying_port_is_shielded_until_it_has_left_its_vlan() {
    let mut sim = Simulation::new(OPENFLOW);
    sim.boot(&[0]);
    // Flows switch its segment, and so keep frames from it, for as long as one takes the tag off.
    let is_shielded = |sim: &Simulation| {
        let mut keys = sim.integration_flows().into_iter().map(|flow| flow.key);
        keys.any(|key| {
            key.matches.get_vlan() == Some(LocalVlan::MIN.get()) && key.table == int::DISPATCH
        })
    };
    sim.cloud().change_port(0, |port| port.admin_state_up = false);
    sim.cloud().deliver_pushes();
    sim.round();
    assert!(is_shielded(&sim));
    sim.round();
    assert!(!is_shielded(&sim));
}

#[test]
fn a_pull_that_keeps_failing_holds_up_the_first_sync_only_while_no_other_succeeds() {
    let mut sim = Simulation::new(OPENFLOW);
    sim.cloud().add_rule(0, 1111, Some(1));
    sim.cloud().change_port(0, |port| port.security_groups = vec![group_id(0)]);
    sim.boot(&[0, 1]);
    sim.restart();
    sim.cloud().fails = |filter| matches!(filter, Filter::Members(_));
    let run_for_twenty_minutes = |sim: &mut Simulation| {
        for _ in 0..20 {
            sim.run(Duration::from_secs(60));
            let requests = std::mem::take(&mut sim.cloud().transit.requests);
            requests.into_iter().for_each(|request| sim.cloud().serve(request, false));
            sim.cloud().set_prompt(true);
            sim.cloud().set_prompt(false);
        }
    };
    run_for_twenty_minutes(&mut sim);
    assert!(!sim.host().is_synced());

    sim.cloud().bind(VLAN_NETWORK, Some(0));
    sim.switch().plug(VLAN_NETWORK);
    run_for_twenty_minutes(&mut sim);
    assert_eq!([0, 1, VLAN_NETWORK].map(|n| sim.forwards(n)), [false, true, true]);
}

#[test]
fn routed_packets_are_not_delivered_to_a_port_without_its_filter() {
    let mut sim = Simulation::new(
        "enable_distributed_routing = true\nl2_population = true\n\
         [securitygroup]\nfirewall_driver = iptables_hybrid\n",
    );
    let (router, guest) = (0, NETWORKS);
    let owner = "network:router_interface_distributed";
    sim.cloud().change_port(router, |port| port.device_owner = owner.into());
    sim.boot(&[router, guest]);
    let deliveries = |sim: &Simulation| {
        let flows = sim.integration_flows().into_iter();
        flows
            .filter(|flow| flow.key.table == int::DVR_FROM_TUNNEL && !flow.actions.is_empty())
            .count()
    };
    assert_eq!(deliveries(&sim), 1);
    sim.switch().is_iptables_broken = true;
    sim.switch().lose_chains();
    sim.settle();
    assert_eq!(deliveries(&sim), 0);
    sim.switch().is_iptables_broken = false;
    sim.settle_for(A_WHILE);
    assert_eq!(deliveries(&sim), 1);
}

#[test]
fn a_trunk_is_active_once_its_subports_work_and_its_empty_bridge_goes_after_a_minute() {
    let mut sim = Simulation::new("");
    sim.cloud().toggle_subport(SUBPORTS[0]);
    sim.boot(&[PARENT]);
    assert!(sim.forwards(SUBPORTS[0]));
    assert_eq!(sim.cloud().trunk.status, TrunkStatus::Active);

    let device = sim.switch().device(PARENT);
    sim.switch().delete_port(&device);
    let has_bridge =
        |sim: &Simulation| sim.switch().replica.bridges().any(|it| it.name.starts_with("tbr-"));
    sim.settle_for(Duration::from_secs(59));
    assert!(has_bridge(&sim) && !sim.forwards(SUBPORTS[0]));
    sim.settle_for(Duration::from_secs(2));
    assert!(!has_bridge(&sim));
}

#[test]
fn a_subport_is_not_bound_while_its_parent_migrates() {
    let mut sim = Simulation::new("");
    sim.boot(&[PARENT]);
    let migrate = |sim: &mut Simulation, target: Option<&str>| {
        sim.cloud().change_port(PARENT, |it| it.bindings[0].migrating_to = target.map(Into::into));
        sim.settle();
    };
    migrate(&mut sim, Some("elsewhere"));
    sim.cloud().toggle_subport(SUBPORTS[0]);
    sim.settle();
    assert!(sim.forwards(PARENT) && !sim.forwards(SUBPORTS[0]));
    migrate(&mut sim, None);
    assert!(sim.forwards(SUBPORTS[0]));
}

#[test]
fn a_subport_may_be_elsewhere_while_its_parent_migrates() {
    let mut sim = Simulation::new("");
    sim.cloud().toggle_subport(SUBPORTS[0]);
    sim.boot(&[PARENT]);
    for target in [Some("elsewhere"), None] {
        sim.cloud().change_port(PARENT, |it| it.bindings[0].migrating_to = target.map(Into::into));
        sim.settle();
        let subport = sim.host().policy().port(port_id(SUBPORTS[0])).unwrap();
        assert_eq!([subport.replicated, subport.leaving], [target.is_some(); 2]);
    }
}

#[test]
fn a_subport_that_could_not_be_bound_is_tried_again() {
    let mut sim = Simulation::new("");
    sim.cloud().refuses_subports = true;
    sim.cloud().toggle_subport(SUBPORTS[0]);
    sim.boot(&[PARENT]);
    assert_eq!(sim.cloud().trunk.status, TrunkStatus::Degraded);
    sim.cloud().refuses_subports = false;
    sim.settle_for(Duration::from_secs(15));
    assert!(sim.forwards(SUBPORTS[0]) && sim.cloud().trunk.status == TrunkStatus::Active);
}

#[test]
fn a_resync_waits_for_a_busy_server_and_a_new_port_does_not() {
    let mut sim = Simulation::new(OPENFLOW);
    sim.cloud().add_rule(0, 1111, None);
    sim.cloud().change_port(0, |port| port.security_groups = vec![group_id(0)]);
    sim.boot(&[0]);
    sim.cloud().set_prompt(false);
    sim.cloud().set_busy(true);
    sim.cloud().delete_oldest_rule(0);
    sim.cloud().lose_notifications();
    sim.boot(&[1]);
    assert!(admits(&sim, 1111));

    sim.cloud().set_busy(false);
    sim.settle();
    assert!(!admits(&sim, 1111));
}

#[test]
fn a_host_that_waits_to_subscribe_compares_meanwhile_and_stops_waiting_for_a_new_port() {
    let mut sim = Simulation::new(OPENFLOW);
    sim.boot(&[0]);
    sim.cloud().hold_subscription();
    sim.run(Duration::from_secs(75));
    assert!(matches!(sim.cloud().transit.requests[..], [Request::Compare(_), ..]));
    sim.settle();
    sim.boot(&[1]);
}

#[test]
fn under_l2population_only_a_revival_announces_the_endpoint_again() {
    let mut sim = Simulation::new(OPENFLOW);
    sim.boot(&[0]);
    sim.cloud().set_prompt(false);
    let announces = |sim: &mut Simulation| {
        sim.run(Duration::from_secs(1));
        let cloud = sim.cloud();
        assert!(cloud.transit.requests.iter().any(|it| matches!(it, Request::Pull(_))));
        cloud.transit.requests.iter().any(|it| matches!(it, Request::TunnelSync(..)))
    };
    sim.cloud().lose_notifications();
    assert!(!announces(&mut sim));
    sim.cloud().transit.inbox.push_back(News::Heartbeat { is_revival: true });
    assert!(announces(&mut sim));
}

#[test]
fn the_recompute_after_a_resync_corrects_a_decision_that_was_not_made_again() {
    let mut sim = Simulation::new(OPENFLOW);
    sim.cloud().add_rule(0, 1111, None);
    sim.cloud().change_port(0, |port| port.security_groups = vec![group_id(0)]);
    sim.boot(&[0]);
    sim.cloud().lose_notifications();
    assert_eq!(sim.settle(), 0);
    assert!(!sim.switch().has_corrected_a_recompute);

    SABOTAGED.set(Some("security groups"));
    sim.cloud().delete_oldest_rule(0);
    sim.settle();
    SABOTAGED.set(None);
    assert!(admits(&sim, 1111));
    sim.cloud().lose_notifications();
    sim.settle();
    assert!(sim.switch().has_corrected_a_recompute && !admits(&sim, 1111));
}
