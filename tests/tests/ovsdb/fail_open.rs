//! The switch's hidden fail-open flow.

use std::time::Duration;

use neutron_lab::{PATIENCE, Switch};
use ovs_lib::openflow::{Listener, Scope};
use ovs_lib::ovsdb::{Batch, FailMode};
use ovs_lib::{Bridge, BridgeSpec, ControllerPort};

use crate::with_switch;

const TARGET: &str = "tcp:127.0.0.1:6633";

fn spec(probe_ms: u64) -> BridgeSpec {
    let spec = BridgeSpec::default().datapath_type("netdev").fail_mode(FailMode::Secure);
    spec.controller(TARGET, Duration::from_millis(probe_ms))
}

fn is_open(switch: &Switch, bridge: &str) -> bool {
    switch.appctl(&format!("bridge/dump-flows {bridge}")).contains("priority=15790320")
}

fn add_stuck_bridge(switch: &Switch) {
    switch.add_bridge("br0");
    switch.vsctl(&format!(
        "set Bridge br0 fail_mode=secure controller=@c \
         -- --id=@c create Controller target='\"{TARGET}\"' inactivity_probe=0"
    ));
    switch.ofctl("add-meter br0 meter=1,pktps,band=type=drop,rate=5");
    switch.ofctl("add-group br0 group_id=1,type=all,bucket=NORMAL");
    switch.ofctl("add-flow br0 priority=3,actions=meter:1,group:1");
}

#[test]
fn a_short_probe_interval_opens_no_bridge() {
    with_switch(async |switch, client| {
        for (name, probe_ms) in [("never", 0), ("often", 500)] {
            switch.add_bridge(name);
            let mut batch = Batch::new();
            spec(probe_ms).ensure(&mut batch, &client.refresh().await.unwrap(), name);
            client.apply(batch).await.unwrap();
            assert!(!is_open(switch, name));

            Bridge::new(client.clone(), name).create(&spec(probe_ms)).await.unwrap();
            let probe = switch.vsctl(&format!("get Controller {name} inactivity_probe"));
            assert_eq!((probe, is_open(switch, name)), (probe_ms.to_string(), false));
        }
    });
}

#[test]
fn a_bridge_that_is_stuck_open_is_repaired_and_keeps_its_flows() {
    with_switch(async |switch, client| {
        add_stuck_bridge(switch);
        let (flows, bridge) = (switch.flows("br0", ""), Bridge::new(client, "br0"));
        let connection = bridge.connection().await.unwrap();
        assert!(is_open(switch, "br0") && connection.is_stuck_open().await.unwrap());

        bridge.create(&spec(0)).await.unwrap();
        assert!(!is_open(switch, "br0") && !connection.is_stuck_open().await.unwrap());
        assert_eq!(switch.flows("br0", ""), flows);
    });
}

#[test]
fn the_repair_works_through_the_controller_port() {
    with_switch(async |switch, client| {
        let port = ControllerPort::new(Listener::bind(TARGET[4..].parse().unwrap()).await.unwrap());
        add_stuck_bridge(switch);
        let flows = switch.flows("br0", "");
        let bridge = Bridge::new(client, "br0").with_run_dir(switch.dir().join("absent"));
        let bridge = bridge.with_controller_port(port);
        let mut reconciler = bridge.reconciler(Scope::all());
        tokio::time::timeout(PATIENCE, reconciler.changed()).await.unwrap();
        assert!(reconciler.refresh() && reconciler.is_stuck_open().await.unwrap());

        assert!(bridge.repair_fail_open(&spec(0)).await.unwrap());
        assert!(!is_open(switch, "br0") && !bridge.repair_fail_open(&spec(0)).await.unwrap());
        assert_eq!(switch.flows("br0", ""), flows);
    });
}

#[test]
fn a_bridge_that_fits_its_spec_is_not_edited() {
    with_switch(async |switch, client| {
        let spec = spec(5000).other_config("mac-table-size", "99").mcast_snooping(true);
        let bridge = Bridge::new(client.clone(), "br0");
        for protocol in ["OpenFlow13", "OpenFlow10"] {
            let spec = spec.clone().protocols([protocol]);
            bridge.create(&spec).await.unwrap();
            let mut batch = Batch::new();
            spec.ensure(&mut batch, &client.refresh().await.unwrap(), "br0");
            assert!(batch.is_empty(), "{batch:?}");
        }
        let row = switch.vsctl("get Bridge br0 protocols other_config mcast_snooping_enable");
        assert_eq!(row, "[OpenFlow10, OpenFlow13, OpenFlow14]\n{mac-table-size=\"99\"}\ntrue");
    });
}
