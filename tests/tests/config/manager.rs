//! Making the switch's database listen where `ovsdb_connection` says.

use agent_runtime::{Args, Config, OvsdbSettings, Program};
use neutron_lab::{PATIENCE, Switch, inside_node};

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
                let variables = [
                    ("OS_OVS__OVSDB_CONNECTION".into(), endpoint.into()),
                    ("OS_OVS__OVSDB_TIMEOUT".into(), PATIENCE.as_secs().to_string()),
                ];
                let no_files = Args::default().config_file("/dev/null").config_dir("/dev/null");
                let program = Program::new("neutron-test-agent", &[]);
                let config = Config::load_with_environment(&program, &no_files, variables).unwrap();
                OvsdbSettings::read(&config).unwrap().connect()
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
