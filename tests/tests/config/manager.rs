//! Making the switch's database listen where `ovsdb_connection` says.

use agent_runtime::connect_ovsdb;
use neutron_lab::{PATIENCE, Switch, inside_node};
use ovs_lib::ovsdb::Options;

#[test]
fn a_manager_is_added_for_each_loopback_address_that_is_silent_and_for_no_other() {
    inside_node(|node| {
        let switch = Switch::on(node);
        // A packaged switch is started with this.
        switch.appctl(
            "-t ovsdb-server ovsdb-server/add-remote db:Open_vSwitch,Open_vSwitch,manager_options",
        );

        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            let connect = |endpoint: &str| {
                connect_ovsdb((endpoint.parse().unwrap(), Options::default().timeout(PATIENCE)))
            };
            // The node has no route to the first of these.
            let _elsewhere = connect("tcp:192.0.2.1:6643");
            // Both agents of a host ask for the same address at once.
            let clients = [
                "tcp:127.0.0.1:6640",
                "tcp:127.0.0.1:6641",
                "tcp:127.0.0.1:6641",
                "tcp:[::1]:6642",
            ]
            .map(connect);
            for client in &clients {
                client.connected().await.unwrap();
            }
        });
        assert_eq!(switch.vsctl("get-manager"), "ptcp:6641:127.0.0.1\nptcp:6642:[::1]");
    });
}
