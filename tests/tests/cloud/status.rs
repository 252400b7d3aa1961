//! What the agent tells the server, and its log, about ports.

use std::time::Duration;

use neutron_lab::{Cloud, Direction, Host, Ini, Signal, Switch, eventually, throughout};
use serde_json::json;

use crate::{AGENT, CIDR};

#[test]
fn a_port_is_reported_up_only_once_the_switch_has_confirmed_it() {
    let cloud = Cloud::attach();
    let host = cloud.host();
    let proxy = host.start_proxied(&Ini::new());
    let vm = host.vm(&cloud.network("flat", CIDR), json!({}));
    let outsider = cloud.outsider(1);

    // The agent wakes to a port that is ready, on a switch that can confirm nothing.
    host.signal(AGENT, Signal::SIGSTOP);
    vm.plug_isolated();
    host.signal(Switch::VSWITCHD, Signal::SIGSTOP);
    host.signal(AGENT, Signal::SIGCONT);
    throughout(Duration::from_secs(2), "no report", || {
        proxy
            .requests(Direction::Out, "update_device_list")
            .iter()
            .all(|call| call["devices_up"] == json!([]))
    });

    host.signal(Switch::VSWITCHD, Signal::SIGCONT);
    cloud.wait_status(vm.id(), "ACTIVE");
    let calls = proxy.requests(Direction::Out, "update_device_list");
    assert!(calls.iter().any(|call| call["devices_up"] == json!([vm.id()])), "{calls:?}");
    host.signal(AGENT, Signal::SIGSTOP);
    assert!(vm.floods_to(&outsider) && outsider.floods_to(&vm));
}

/// The server drops each agent's provisioning block and looks for the other's in one transaction.
/// Two reports at once can so leave a port down with no block.
#[test]
fn a_report_that_the_server_missed_is_repeated() {
    let cloud = Cloud::attach();
    let [host] = cloud.ovs_hosts(&Ini::new());
    let vm = host.vm(&cloud.network("local", CIDR), json!({}));
    let port = cloud.sql(&format!("select standard_attr_id from ports where id = '{}'", vm.id()));
    let blocks = format!("from provisioningblocks where standard_attr_id = {port}");
    cloud.sql(&format!(
        "insert into provisioningblocks (standard_attr_id, entity) values ({port}, 'DHCP')"
    ));
    vm.plug();
    eventually("the report", || cloud.sql(&format!("select entity {blocks}")) == "DHCP");
    cloud.sql(&format!("delete {blocks}"));
    cloud.wait_status(vm.id(), "ACTIVE");
}

/// The server drops a report that crosses another change, and says that it succeeded.
#[test]
fn a_down_report_that_the_server_dropped_is_repeated() {
    let cloud = Cloud::attach();
    let host = cloud.host();
    let proxy = host.start_proxied(&Ini::new());
    let vm = host.boot_vm(&cloud.network("local", CIDR), json!({}));
    let down = |id: &str| format!(r#"\"devices_down\":[\"{id}\"]"#);
    proxy.tamper(Direction::Out, &down(vm.id()), &down("00000000-0000-4000-8000-000000000000"));
    cloud.update("port", vm.id(), json!({"admin_state_up": false}));
    eventually("the report to be answered", || {
        let calls = proxy.requests(Direction::Out, "update_device_list");
        calls.iter().any(|call| call["devices_down"] == json!([vm.id()]))
            && !proxy.answered("update_device_list").contains(&false)
    });
    assert_eq!(cloud.status(vm.id()), "ACTIVE");
    proxy.restore();
    cloud.wait_status(vm.id(), "DOWN");
}

/// The server looks whether a port is enabled some time before it makes it active.
#[test]
fn a_disabled_port_that_the_server_makes_active_is_reported_down_again() {
    let cloud = Cloud::attach();
    let [host] = cloud.ovs_hosts(&Ini::new());
    let vm = host.boot_vm(&cloud.network("local", CIDR), json!({}));
    cloud.update("port", vm.id(), json!({"admin_state_up": false}));
    // A reminder comes once, so the second time takes more than that.
    for name in ["first", "second"] {
        cloud.wait_status(vm.id(), "DOWN");
        cloud.sql(&format!("update ports set status = 'ACTIVE' where id = '{}'", vm.id()));
        cloud.update("port", vm.id(), json!({"name": name}));
    }
    cloud.wait_status(vm.id(), "DOWN");
}

fn follows_plugging(options: &Ini) {
    let cloud = Cloud::attach();
    let [host] = cloud.ovs_hosts(options);
    let network = cloud.network("vxlan", CIDR);
    let [a, b] = [(); 2].map(|()| host.vm(&network, json!({})));
    cloud.boot([&a, &b]);
    assert!(a.reaches(&b));

    b.unplug();
    cloud.wait_status(b.id(), "DOWN");
    assert_eq!(cloud.status(a.id()), "ACTIVE");
    cloud.boot([&b]);
    assert!(a.reaches(&b) && b.reaches(&a));

    // One transaction replaces the port under the same name, as a hard reboot does.
    let name = b.ovs_port();
    let plug = b.plug_commands("br-int");
    host.vsctl(&format!("del-port {name} {plug} -- set Interface {name} ofport_request=77"));
    eventually("the new port to be wired", || host.tag(name) == host.tag(a.ovs_port()));
    eventually("traffic on the new port", || b.reaches(&a) && a.reaches(&b));
    cloud.wait_status(b.id(), "ACTIVE");
}

#[test]
fn status_follows_plugging_under_the_monitor() {
    // No scan is due during the test, so only the monitor can wake the agent.
    follows_plugging(&Ini::new().set("agent", "polling_interval", 600));
}

#[test]
fn status_follows_plugging_under_periodic_polling() {
    let polling = Ini::new().set("agent", "minimize_polling", false);
    follows_plugging(&polling.set("agent", "polling_interval", 1));
}

/// The number, and the added, updated and removed counts, of each pass in the log.
fn passes(host: &Host) -> Vec<[u64; 4]> {
    let parse = |line: &str| {
        let (number, rest) = line.rsplit_once("pass ")?.1.split_once(": added ")?;
        let (added, rest) = rest.split_once(", updated ")?;
        let (updated, rest) = rest.split_once(", removed ")?;
        let (removed, rest) = rest.split_once(" in ")?;
        rest.split_once(" ms")?.0.parse::<f64>().ok()?;
        Some([number, added, updated, removed].map(|count| count.parse().unwrap()))
    };
    host.log(AGENT).lines().filter_map(parse).collect()
}

#[test]
fn each_pass_that_did_work_is_logged_with_its_counts() {
    let cloud = Cloud::attach();
    let [host] = cloud.ovs_hosts(&Ini::new());
    let total = |column: usize| passes(&host).iter().map(|pass| pass[column]).sum::<u64>();
    let network = cloud.network("local", CIDR);
    let [a, b] = [(); 2].map(|()| host.vm(&network, json!({})));

    host.vsctl(&format!("{} {}", a.plug_commands("br-int"), b.plug_commands("br-int")));
    eventually("two ports to be added", || total(1) == 2);
    cloud.wait_status(a.id(), "ACTIVE");
    let updated = total(2);
    cloud.update("port", a.id(), json!({"admin_state_up": false}));
    eventually("a port to be updated", || total(2) > updated);
    b.unplug();
    eventually("a port to be removed", || total(3) == 1);

    assert_eq!(total(1), 2);
    assert!(passes(&host).is_sorted_by(|earlier, later| earlier[0] < later[0]));
    eventually("an idle agent to log no pass", || {
        let before = passes(&host).len();
        neutron_lab::poll(Duration::from_millis(2500), || passes(&host).len() > before).is_none()
    });
}
