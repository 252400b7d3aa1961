//! The control socket. The tests run in another PID namespace than the switch does.

use std::time::Duration;

use neutron_lab::{Guest, PATIENCE, Signal, Switch, eventually};
use ovs_lib::control::{Control, Error, Interest, TraceStep};
use ovs_lib::flow::{Action, Cookie, CtState, OfPort, TableId};

use crate::with_switch;

fn control(switch: &Switch) -> Control {
    Control::new(switch.run_dir()).timeout(PATIENCE)
}

#[test]
fn a_call_is_answered_refused_or_given_up() {
    with_switch(async |switch, _| {
        let control = control(switch);
        let version = switch.appctl("version");
        assert_eq!(control.call("version", &[]).await.unwrap().trim(), version);
        let refused = control.call("fdb/show", &["nowhere"]).await.unwrap_err();
        assert!(matches!(&refused, Error::Refused { reason, .. } if reason == "no such bridge"));
        let long = control.clone().max_reply(100).call("list-commands", &[]).await;
        assert!(matches!(long, Err(Error::Malformed { .. })), "{long:?}");

        switch.signal(Switch::VSWITCHD, Signal::SIGSTOP);
        eventually("the switch to stop", || {
            !switch.output("ovs-appctl -T 1 version").status.success()
        });
        let late = control.clone().timeout(Duration::from_millis(50)).call("version", &[]).await;
        assert!(matches!(late, Err(Error::Timeout(_))), "{late:?}");

        // A killed switch leaves its socket behind.
        switch.stop(Switch::VSWITCHD, Signal::SIGKILL);
        assert!(matches!(control.call("version", &[]).await, Err(Error::Unreachable { .. })));
        switch.start_again(Switch::VSWITCHD);
        switch.wait_configured();
        assert_eq!(control.call("version", &[]).await.unwrap().trim(), version);
    });
}

#[test]
fn zone_limits_are_set_read_and_deleted() {
    with_switch(async |switch, _| {
        switch.add_bridge("br0");
        switch.appctl("dpctl/ct-set-maxconns 1234");
        let tracker = control(switch).conntrack("netdev");
        assert_eq!((tracker.capacity().await.unwrap(), tracker.count().await.unwrap()), (1234, 0));

        let zones: Vec<u16> = (1..=600).collect();
        let limits: Vec<_> = zones.iter().map(|&zone| (zone, u32::from(zone) + 7)).collect();
        tracker.set_limits(&limits).await.unwrap();
        let read = tracker.limits(&zones).await.unwrap().zones;
        assert!(read.iter().map(|(&zone, found)| (zone, found.limit)).eq(limits));

        tracker.delete_limits(&zones[1..]).await.unwrap();
        assert!(tracker.all_limits().await.unwrap().zones.into_keys().eq([1]));
        assert!(switch.appctl("dpctl/ct-get-limits").contains("zone=1,limit=8,"));
    });
}

#[test]
fn the_groups_that_a_port_joined_are_listed() {
    with_switch(async |switch, _| {
        switch.add_bridge("br0");
        let control = control(switch);
        assert!(matches!(control.multicast_entries("br0").await, Err(Error::Refused { .. })));
        let guest = Guest::new(switch, "tap1", "02:00:00:00:00:01");
        guest.add_address("10.0.0.1/24");
        switch.vsctl("set Bridge br0 mcast_snooping_enable=true -- add-port br0 tap1 tag=7");
        guest.sh("ip address add 239.1.2.3/32 dev eth0 autojoin");
        eventually("the report", || switch.appctl("mdb/show br0").contains("239.1.2.3"));

        let entries = control.multicast_entries("br0").await.unwrap();
        let group = Interest::Group([239, 1, 2, 3].into());
        let entry = entries.iter().find(|entry| entry.interest == group).unwrap();
        assert_eq!((Some(entry.port.get()), entry.vlan), (switch.ofport("tap1"), 7));
    });
}

#[test]
fn the_mac_table_is_read_and_edited() {
    with_switch(async |switch, _| {
        switch.add_bridge("br0");
        switch.vsctl("add-port br0 p1 tag=7 -- set Interface p1 type=internal ofport_request=4");
        switch.appctl("ofproto/trace br0 in_port=4,dl_src=02:00:00:00:00:01 -generate");
        let control = control(switch);
        let [learned, pinned] =
            ["02:00:00:00:00:01", "02:00:00:00:00:02"].map(|m| m.parse().unwrap());
        let entries = async || {
            let mut entries = control.mac_entries("br0").await.unwrap();
            entries.sort();
            Vec::from_iter(entries.iter().map(|it| (it.mac, it.vlan, it.port, it.age.is_some())))
        };
        control.add_static_mac("br0", "br0", 9, pinned).await.unwrap();
        let expected = [(learned, 7, OfPort::new(4), true), (pinned, 9, OfPort::LOCAL, false)];
        assert_eq!(entries().await, expected);

        control.forget_addresses("br0", |vlan| vlan == 7).await.unwrap();
        assert_eq!(entries().await, expected[1..]);
        control.delete_static_mac("br0", 9, pinned).await.unwrap();
        assert_eq!(entries().await, []);
        let again = control.delete_static_mac("br0", 9, pinned).await;
        assert!(matches!(again, Err(Error::Refused { .. })), "{again:?}");
    });
}

#[test]
fn a_trace_follows_a_packet_across_bridges_and_through_the_tracker() {
    with_switch(async |switch, _| {
        for (bridge, peer) in [("br0", "br1"), ("br1", "br0")] {
            switch.add_bridge(bridge);
            switch.vsctl(&format!(
                "set-fail-mode {bridge} secure -- add-port {bridge} to-{peer} \
                 -- set Interface to-{peer} type=patch options:peer=to-{bridge} ofport_request=1"
            ));
        }
        for flow in [
            "br0 'cookie=0xa,priority=5,tcp,tp_dst=22 actions=output:1,resubmit(,9),ct(table=12)'",
            "br0 'table=12,ct_state=+trk+est actions=NORMAL,resubmit(,13),load:1->reg0[]'",
            "br0 'table=13 actions=output:1'",
            "br1 'ct_state=-trk actions=resubmit(,3),LOCAL'",
            "br0 'udp actions=resubmit(,0)'",
        ] {
            switch.ofctl(&format!("add-flow {flow}"));
        }
        let control = control(switch);
        let trace = async |packet: &str, states: &[CtState]| {
            control.trace("br0", &packet.parse().unwrap(), states).await
        };
        let path = |steps: &[TraceStep]| {
            let name = |step: &TraceStep| format!("{}:{}", step.bridge, step.table);
            Vec::from_iter(steps.iter().map(name)).join(" ")
        };
        let ssh = "in_port=LOCAL,dl_vlan=3,tcp,nw_dst=10.0.0.1,tp_dst=22";
        let found = trace(ssh, &[CtState::TRACKED | CtState::ESTABLISHED]).await.unwrap();
        let [first, second] = &found.passes[..] else { panic!("{found}") };
        assert_eq!(path(&first.steps), "br0:0 br1:0 br1:3 br0:9", "{found}");
        assert_eq!(path(&second.steps), "br0:12 br1:0 br1:3 br0:13 br1:0 br1:3", "{found}");
        let key = "priority=5,tcp,tp_dst=22".parse().unwrap();
        assert_eq!(first.steps[0].flow, Some((key, Cookie(0xa))));
        assert_eq!((first.steps[0].actions.len(), &first.steps[3].flow), (3, &None), "{found}");
        assert_eq!(
            first.steps[1].actions,
            [Action::resubmit(TableId(3)), Action::output(OfPort::LOCAL)]
        );
        assert_eq!((&first.steps[2].flow, second.steps[0].actions.len()), (&None, 3), "{found}");
        assert!(second.steps[0].notes[0].starts_with("no learned MAC"), "{found}");
        assert!(first.megaflow.contains("tp_dst=22"), "{found}");
        assert_eq!(first.datapath_actions[1..], ["ct", "recirc(0x1)"]);

        let new = trace(ssh, &[]).await.unwrap();
        assert_eq!((new.steps().count(), new.passes[1].datapath_actions.len()), (5, 0), "{new}");
        let endless = trace("udp", &[]).await.unwrap();
        assert!(endless.passes[0].notes.concat().contains("Translation failed"), "{endless}");
        assert!(matches!(trace("reg0=1/1", &[]).await, Err(Error::Refused { .. })));
    });
}
