//! The complete layer 2 agent: its features, and its guarantees with each firewall driver.

/// Makes a module with one test for each firewall driver, from a function of the driver's name.
macro_rules! with_each_firewall {
    ($test:ident) => {
        with_each_firewall!($test: noop, openvswitch, iptables_hybrid);
    };
    ($test:ident: $($driver:ident),+) => {
        mod $test {
            $(
                #[test]
                fn $driver() {
                    super::$test(stringify!($driver));
                }
            )+
        }
    };
}

mod bindings;
mod cleanup;
mod drift;
mod fail_open;
mod gaps;
mod l2population;
mod learning;
mod lifecycle;
mod options;
mod outages;
mod physical;
mod reporting;
mod restarts;
mod scene;
mod tunnels;
mod untagged;
mod upgrade;

use neutron_lab::{Direction, Host, Ini, Proxy, Switch};

const AGENT: &str = "ovs-agent";
const CIDR: &str = "10.0.0.0/24";
/// A flow that no agent wants, in a table that ours owns.
const STALE_FLOW: &str = "table=0,priority=77,dl_src=02:57:a1:e0:00:00,actions=drop";

fn firewall(driver: &str) -> Ini {
    Ini::new().set("securitygroup", "firewall_driver", driver)
}

fn has_stale_flow(host: &Host, bridge: &str) -> bool {
    !host.flows(bridge, "dl_src=02:57:a1:e0:00:00").is_empty()
}

/// The tunnel ports of a host.
fn tunnel_ports(host: &Host) -> Vec<String> {
    host.ports("br-tun").into_iter().filter(|name| name != "patch-int").collect()
}

/// Options that show an agent the switch's database with one piece of text changed.
fn misreport_switch(host: &Host, truth: &str, lie: &str) -> (Proxy, Ini) {
    let proxy = Proxy::start(host.netns(), host.netns(), Switch::DB_ADDRESS);
    proxy.tamper(Direction::In, truth, lie);
    let options = Ini::new().set("ovs", "ovsdb_connection", format!("tcp:{}", proxy.address()));
    (proxy, options)
}
