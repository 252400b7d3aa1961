//! `ovs-cleanup`.

use neutron_lab::{Guest, Switch, binary};

/// A switch as a crashed host leaves it.
fn littered_switch() -> (Switch, Vec<Guest>) {
    let switch = Switch::boot();
    for bridge in ["br-int", "br-ex"] {
        switch.add_bridge(bridge);
    }
    let vif = |name: &str| {
        format!(
            "-- set Interface {name} external_ids:iface-id={} external_ids:attached-mac=02:00:00:00:00:01",
            uuid::Uuid::new_v4()
        )
    };
    let guests = [("br-int", "vif"), ("br-int", "kept"), ("br-int", "other"), ("br-ex", "uplink")];
    let guests = guests.map(|(bridge, name)| {
        let guest = Guest::new(&switch, name, "02:00:00:00:00:01");
        switch.connect(bridge, &guest);
        guest
    });
    switch.vsctl(&format!(
        "add-port br-int dhcp -- set Interface dhcp type=internal {} {} {} external_ids:skip_cleanup=true",
        vif("dhcp"),
        vif("vif"),
        vif("kept"),
    ));
    (switch, guests.into())
}

fn clean(switch: &Switch, flags: &str) {
    let config = switch.write("neutron.conf", "[ovs]\nintegration_bridge = br-int\n");
    let program = binary("ovs-cleanup");
    switch.sh(&format!("{} --config-file {} {flags}", program.display(), config.display()));
}

fn veths(switch: &Switch) -> Vec<String> {
    let names = switch.sh("ip -brief link show type veth | cut -d@ -f1 | sort");
    names.lines().map(str::to_owned).collect()
}

#[test]
fn only_neutrons_ports_and_their_devices_go() {
    let (switch, _guests) = littered_switch();
    for _ in 0..2 {
        clean(&switch, "");
        assert_eq!(switch.ports("br-int"), ["kept", "other"]);
        assert_eq!(switch.ports("br-ex"), ["uplink"]);
        assert_eq!(veths(&switch), ["kept", "other", "uplink"]);
    }
}

#[test]
fn with_the_flag_every_port_goes_but_no_uplinks_device() {
    let (switch, _guests) = littered_switch();
    clean(&switch, "--ovs_all_ports");
    assert_eq!(switch.ports("br-int"), [""; 0]);
    assert_eq!(switch.ports("br-ex"), [""; 0]);
    assert_eq!(veths(&switch), ["other", "uplink"]);
}
