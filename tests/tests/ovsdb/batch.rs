//! Batches of switch-level edits.

use std::time::Duration;

use neutron_lab::{Signal, Switch};
use ovs_lib::ovsdb::{Batch, BridgeRow, Client, Error, FailMode, PortSpec, RowId, Vlan};

use crate::{connect, patient, unix, with_switch};

async fn bridge_with(client: &Client, name: &str, ports: &[PortSpec]) -> RowId<BridgeRow> {
    let mut batch = Batch::new();
    let bridge = batch.create_bridge(name);
    batch.edit(bridge).datapath_type("netdev");
    for spec in ports {
        batch.add_port(bridge, spec.clone());
    }
    client.apply(batch).await.unwrap();
    bridge
}

#[test]
fn one_batch_builds_and_links_two_bridges() {
    with_switch(async |switch, client| {
        let mut batch = Batch::new();
        for (name, patch, peer) in [("br0", "to1", "to0"), ("br1", "to0", "to1")] {
            let bridge = batch.create_bridge(name);
            batch
                .edit(bridge)
                .datapath_type("netdev")
                .fail_mode(FailMode::Secure)
                .add_protocols(["OpenFlow10", "OpenFlow14"])
                .mcast_snooping(true)
                .other_config([("disable-in-band", "true")])
                .controller("tcp:127.0.0.1:6633", Duration::from_secs(10));
            batch.add_port(bridge, PortSpec::patch(patch, peer).other_config("k", "v"));
        }
        client.apply(batch).await.unwrap();

        let replica = client.replica();
        assert!(replica.interfaces().all(|interface| interface.ofport.is_some()));
        assert_eq!(
            switch.vsctl("get Bridge br1 fail_mode protocols mcast_snooping_enable other_config"),
            "secure\n[OpenFlow10, OpenFlow14]\ntrue\n{disable-in-band=\"true\"}"
        );
        assert_eq!(
            switch.vsctl("get Controller br0 target inactivity_probe -- get Port to1 other_config"),
            "\"tcp:127.0.0.1:6633\"\n10000\n{k=v}"
        );
        assert!(switch.appctl("dpif/show").contains("(patch: peer=to0)"));
    });
}

#[test]
fn map_edits_leave_other_keys_alone() {
    with_switch(async |switch, client| {
        let bridge = bridge_with(&client, "br0", &[]).await;
        let mut batch = Batch::new();
        batch.edit(bridge).other_config([("a", "x"), ("d", "x")]).remove_other_config(["b", "z"]);
        switch.vsctl("set Bridge br0 other_config='{a=old,b=old,c=old}'");
        client.commit(batch).await.unwrap();
        assert_eq!(switch.vsctl("get Bridge br0 other_config"), "{a=x, c=old, d=x}");
    });
}

#[test]
fn an_edit_misses_a_port_that_took_its_targets_name_and_fails_nothing_else() {
    with_switch(async |switch, client| {
        let dead = |name| PortSpec::internal(name).vlan(Vlan::trunk_only(4095));
        bridge_with(&client, "br0", &[dead("reborn"), dead("steady"), dead("gone")]).await;
        let doomed = bridge_with(&client, "br1", &[]).await;
        let vlan_of = |port| switch.vsctl(&format!("get Port {port} tag vlan_mode trunks"));
        assert_eq!(vlan_of("steady"), "4095\ntrunk\n[4095]");

        let replica = client.replica();
        let id = |name| replica.port_named(name).unwrap().id;
        let mut batch = Batch::new();
        batch.edit(id("reborn")).vlan(Vlan::access(7));
        batch.delete_port(id("gone"));
        batch.add_port(doomed, dead("orphan"));
        batch.edit(id("steady")).vlan(Vlan::access(7));
        switch.vsctl("del-port reborn -- del-port gone -- del-br br1");
        switch.vsctl("add-port br0 reborn -- add-port br0 gone");

        let committed = client.commit(batch).await.unwrap();
        assert_eq!(committed.vanished, [id("reborn").uuid(), doomed.uuid()].into());
        assert_eq!((switch.tag("reborn"), vlan_of("steady").as_str()), (None, "7\n[]\n[]"));
        assert_eq!(switch.ports("br0"), ["gone", "reborn", "steady"]);
    });
}

#[test]
fn ensuring_a_port_mends_only_what_has_drifted() {
    with_switch(async |switch, client| {
        let spec = PortSpec::internal("p")
            .vif("id", "fa:16:3e:00:00:01".parse().unwrap())
            .mac("fa:16:3e:00:00:01".parse().unwrap())
            .mtu_request(1400)
            .other_config("k", "v")
            .vlan(Vlan::access(7));
        let bridge = bridge_with(&client, "br0", std::slice::from_ref(&spec)).await;
        let other = bridge_with(&client, "br1", &[]).await;
        let link = switch.sh("ip link show p");
        assert!(link.contains("mtu 1400") && link.contains("fa:16:3e:00:00:01"), "{link}");
        let plan = async |bridge| {
            client.refresh().await.unwrap();
            let mut batch = Batch::new();
            let port = batch.ensure_port(&client.replica(), bridge, spec.clone());
            (batch, port)
        };
        let state = || {
            switch.vsctl(
                "get Port p _uuid tag vlan_mode other_config \
                 -- get Interface p type options mac mtu_request external_ids",
            )
        };
        switch.vsctl("set Port p other_config:theirs=1 -- set Interface p external_ids:theirs=1");
        let (wanted, (batch, port)) = (state(), plan(bridge).await);
        assert!(batch.is_empty());

        switch.vsctl(
            "set Port p tag=8 vlan_mode=trunk other_config:k=w -- clear Interface p mac \
             -- set Interface p type=patch options:peer=x mtu_request=900 external_ids:iface-id=x",
        );
        client.apply(plan(bridge).await.0).await.unwrap();
        assert_eq!(state(), wanted);

        let (batch, moved) = plan(other).await;
        client.apply(batch).await.unwrap();
        assert!(moved != port && switch.vsctl("port-to-br p") == "br1");
    });
}

#[test]
fn a_commit_counts_as_applied_only_once_the_switch_has_acted() {
    with_switch(async |switch, client| {
        let bridge = bridge_with(&client, "br0", &[]).await;
        let limit = Duration::from_secs(1);
        let hasty = connect(unix(switch), patient().timeout(limit)).await;
        switch.signal(Switch::VSWITCHD, Signal::SIGSTOP);
        let mut batch = Batch::new();
        batch.add_port(bridge, PortSpec::internal("p"));
        batch.bump_next_cfg();
        let ticket = client.commit(batch).await.unwrap().ticket.unwrap();
        assert_eq!(hasty.wait_applied(ticket).await, Err(Error::NotApplied(limit)));
        assert_eq!(client.replica().interface_named("p").unwrap().ofport, None);

        switch.signal(Switch::VSWITCHD, Signal::SIGCONT);
        client.wait_applied(ticket).await.unwrap();
        assert!(client.replica().interface_named("p").unwrap().ofport.is_some());
    });
}

#[test]
fn an_uninitialized_database_is_an_error() {
    with_switch(async |switch, client| {
        switch.stop(Switch::VSWITCHD, Signal::SIGTERM);
        let mut batch = Batch::new();
        batch.transaction().delete("Open_vSwitch", []);
        client.commit(batch).await.unwrap();
        let mut batch = Batch::new();
        batch.create_bridge("br0");
        assert_eq!(client.commit(batch).await, Err(Error::Uninitialized));
    });
}
