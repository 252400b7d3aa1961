//! The examples of `ovs-lib` that speak OpenFlow.

use neutron_lab::{Guest, Signal, Switch, binary, eventually};

fn start(switch: &Switch, name: &str, arguments: &str) {
    switch.start(name, &format!("{} {arguments}", binary(&format!("examples/{name}")).display()));
}

#[test]
fn the_learning_switch_learns_and_flow_top_shows_its_traffic() {
    let switch = Switch::boot();
    switch.add_bridge("br0");
    switch.vsctl("set-fail-mode br0 secure");
    let [a, b, c] = [1, 2, 3].map(|number| {
        let guest =
            Guest::new(&switch, &format!("tap{number}"), &format!("02:00:00:00:00:0{number}"));
        guest.add_address(&format!("10.0.0.{number}/24"));
        switch.connect("br0", &guest);
        guest
    });
    start(&switch, "learning_switch", "unix:/run/openvswitch/db.sock br0");
    let knows = |guest: &Guest| {
        let flows = switch.flows("br0", &format!("table=1,dl_dst={}", guest.mac())).concat();
        flows.ends_with(&format!("output:{}", switch.ofport(guest.tap()).unwrap()))
    };
    eventually("both addresses", || a.pings(b.ip()) && knows(&a) && knows(&b));

    switch.restart_vswitchd(Signal::SIGKILL);
    eventually("the flows again", || knows(&a) && knows(&b));
    eventually("a third address", || c.pings(a.ip()) && knows(&c));

    start(&switch, "flow_top", "/run/openvswitch/br0.mgmt 4");
    eventually("a busy flow", || {
        let is_busy = |line: &str| {
            let rate = line.split_whitespace().next().and_then(|rate| rate.parse::<f64>().ok());
            line.ends_with("actions=output:tap2") && rate > Some(0.0)
        };
        a.pings(b.ip()) && switch.log("flow_top").lines().any(is_busy)
    });
}

#[test]
fn hold_flows_puts_back_what_others_delete() {
    let switch = Switch::boot();
    start(&switch, "hold_flows", "unix:/run/openvswitch/db.sock br0 9 'priority=7 actions=drop'");
    switch.wait_log("hold_flows", "waiting for the bridge");
    switch.add_bridge("br0");
    for _ in 0..2 {
        eventually("the flow", || {
            switch.flows("br0", "table=9") == ["table=9, priority=7 actions=drop"]
        });
        switch.ofctl("del-flows br0 table=9");
    }
}
