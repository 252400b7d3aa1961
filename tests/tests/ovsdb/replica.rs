//! The replica against what the server says when asked.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use neutron_lab::{Signal, Switch, eventually};
use ovs_lib::ovsdb::{
    Atom, Batch, Client, Datum, FailMode, PortSpec, QosRow, QueueRow, Replica, Row, RowId,
    StringMap, Table, Transaction, Uuid, Vlan, VlanMode,
};

use crate::{connect, patient, unix, until, with_switch};

/// A row's columns, each as its members in no order.
type Columns = BTreeMap<&'static str, BTreeSet<String>>;

fn members(datum: &Datum) -> BTreeSet<String> {
    match datum {
        Datum::Set(atoms) => atoms.iter().map(|atom| format!("{atom:?}")).collect(),
        Datum::Map(pairs) => pairs.iter().map(|pair| format!("{pair:?}")).collect(),
        other => panic!("{other:?}"),
    }
}

fn map(map: &StringMap) -> Datum {
    Datum::map(map.iter())
}

/// Every row of the replica, by table.
fn tables(replica: &Replica) -> BTreeMap<&'static str, BTreeSet<Columns>> {
    let mut tables = BTreeMap::<_, BTreeSet<_>>::new();
    macro_rules! rows {
        ($table:literal, $row:ident in $rows:expr, { $($column:literal: $value:expr,)* }) => {
            tables.entry($table).or_default().extend($rows.map(|$row| Columns::from([
                ("_uuid", members(&$row.id.into())),
                ("other_config", members(&map(&$row.other_config))),
                ("external_ids", members(&map(&$row.external_ids))),
                $(($column, members(&$value.into())),)*
            ])));
        };
    }
    rows!("Open_vSwitch", row in replica.root().into_iter(), {
        "ovs_version": Datum::set(&row.ovs_version),
        "cur_cfg": row.cur_cfg,
        "next_cfg": row.next_cfg,
        "iface_types": Datum::set(&row.iface_types),
        "datapath_types": Datum::set(&row.datapath_types),
    });
    rows!("Bridge", row in replica.bridges(), {
        "name": &row.name,
        "ports": Datum::set(replica.ports_of(row).map(|port| port.id)),
        "controller": Datum::set(row.controller.clone()),
        "fail_mode": Datum::set(row.fail_mode.map(|mode| format!("{mode:?}").to_lowercase())),
        "protocols": Datum::set(&row.protocols),
        "mcast_snooping_enable": row.mcast_snooping_enable,
    });
    rows!("Port", row in replica.ports(), {
        "name": &row.name,
        "interfaces": Datum::set(replica.interfaces_of(row).map(|interface| interface.id)),
        "tag": Datum::set(row.tag),
        "trunks": Datum::set(row.trunks.clone()),
        "vlan_mode": Datum::set(row.vlan_mode.as_ref().map(|mode| match mode {
            VlanMode::Other(name) => name.to_string(),
            known => format!("{known:?}").to_lowercase(),
        })),
        "qos": Datum::set(row.qos),
    });
    rows!("Interface", row in replica.interfaces(), {
        "name": &row.name,
        "type": &row.kind,
        "options": map(&row.options),
        "ofport": Datum::set(row.ofport.map(|ofport| ofport.get())),
        "error": Datum::set(&row.error),
        "ingress_policing_rate": row.ingress_policing_rate,
    });
    rows!("Controller", row in replica.bridges().flat_map(|b| replica.controllers_of(b)), {
        "target": &row.target,
        "inactivity_probe": Datum::set(row.inactivity_probe),
    });
    rows!("QoS", row in replica.qos_rows(), {
        "type": &row.kind,
        "queues": Datum::map(row.queues.clone()),
    });
    rows!("Queue", row in replica.queues(), { "dscp": Datum::set(row.dscp), });
    tables
}

/// Checks the replica against a `select` of every table, and its indexes against its rows.
async fn assert_equals_select(client: &Client) {
    let replica = client.refresh().await.unwrap();
    for (table, rows) in tables(&replica) {
        let names: Vec<_> = rows.first().map_or(vec!["_uuid"], |row| row.keys().copied().collect());
        let mut transaction = Transaction::new();
        let all = transaction.select(table, [], &names);
        let results = client.transact(transaction).await.unwrap();
        let columns =
            |row: &Row| names.iter().map(|&n| (n, members(row.get(n).unwrap()))).collect();
        assert_eq!(rows, results.rows(all).iter().map(columns).collect(), "{table}");
    }
    for bridge in replica.bridges() {
        assert_eq!(replica.bridge_named(&bridge.name), Some(bridge));
        for port in replica.ports_of(bridge) {
            assert_eq!(replica.port_named(&port.name), Some(port));
            assert_eq!(replica.bridge_of(port.id), Some(bridge));
            for interface in replica.interfaces_of(port) {
                assert_eq!(replica.interface_named(&interface.name), Some(interface));
                assert_eq!(replica.port_of(interface.id), Some(port));
            }
        }
    }
}

fn word(rng: &mut Rng) -> &'static str {
    ["a", "b", "c", ""][rng.usize(..4)]
}

fn some<T: Into<Atom>, const N: usize>(rng: &mut Rng, choices: [T; N]) -> Datum {
    Datum::set(choices.into_iter().filter(|_| rng.bool()))
}

fn edit_maps<T: Table>(rng: &mut Rng, batch: &mut Batch, row: RowId<T>) {
    let column = if rng.bool() { "other_config" } else { "external_ids" };
    batch.edit(row).remove_keys(column, [word(rng)]).set_keys(column, [(word(rng), word(rng))]);
}

fn pick<T>(rng: &mut Rng, rows: impl Iterator<Item = T>) -> Option<T> {
    rng.choice(rows.collect::<Vec<_>>())
}

/// Adds one random change. It returns `None` if there is nothing of the chosen kind to change.
fn random_edit(rng: &mut Rng, replica: &Replica, batch: &mut Batch) -> Option<()> {
    let (bridge_name, name) = (format!("br{}", rng.u8(..3)), format!("p{}", rng.u8(..6)));
    let bridge = replica.bridge_named(&bridge_name).map(|row| row.id);
    let port = replica.port_named(&name).map(|row| row.id);
    let interface = replica.interface_named(&name).map(|row| row.id);
    match rng.u8(..16) {
        0 | 1 if bridge.is_none() => _ = batch.create_bridge(&bridge_name),
        0 => batch.delete_bridge(bridge?),
        1..=4 => {
            let bridge = bridge?;
            port.into_iter().for_each(|old| batch.delete_port(old));
            batch.add_port(bridge, PortSpec::new(name, word(rng)).option(word(rng), word(rng)));
        }
        5 => batch.delete_port(port?),
        6 => {
            let protocols = some(rng, ["OpenFlow10", "OpenFlow13", "OpenFlow14"]);
            let mode = if rng.bool() { FailMode::Secure } else { FailMode::Standalone };
            let edit = batch.edit(bridge?).set("protocols", protocols).fail_mode(mode);
            edit.mcast_snooping(rng.bool()).controller(word(rng), std::time::Duration::ZERO);
        }
        7 => {
            let vlans = [Vlan::default(), Vlan::access(rng.u16(..3)), Vlan::trunk_only(4095)];
            batch.edit(port?).vlan(rng.choice(vlans)?).set("trunks", some(rng, [1, 2, 3]));
        }
        8 => {
            let qos = pick(rng, replica.qos_rows()).map(|row| row.id);
            batch
                .edit(port?)
                .set("vlan_mode", some(rng, ["dot1q-tunnel"]))
                .set("qos", Datum::set(qos));
        }
        9 => {
            let ofport = rng.bool().then(|| rng.u16(1..9));
            let edit = batch.edit(interface?).set("ofport", Datum::set(ofport));
            let edit = edit.set("error", some(rng, ["broken"])).kind(word(rng));
            edit.options([(word(rng), word(rng))]).set("ingress_policing_rate", rng.u16(..2));
        }
        10 => _ = batch.insert::<QueueRow>(Row::new().with("dscp", some(rng, [5]))),
        11 => {
            let queues = (0..3).filter_map(|n| Some((n, pick(rng, replica.queues().take(2))?.id)));
            let queues = Datum::map(queues.collect::<Vec<_>>().into_iter().skip(rng.usize(..3)));
            let qos = replica.qos_rows().next().map(|row| row.id);
            let qos = qos.unwrap_or_else(|| batch.insert::<QosRow>(Row::new()));
            batch.edit(qos).set("queues", queues).set("type", word(rng));
        }
        12 => edit_maps(rng, batch, bridge?),
        13 => edit_maps(rng, batch, port?),
        14 => edit_maps(rng, batch, interface?),
        _ => edit_maps(rng, batch, replica.root()?.id),
    }
    Some(())
}

#[test]
fn after_random_edits_the_replica_equals_a_fresh_select() {
    with_switch(async |switch, watcher| {
        // Without the switch, rows need not make sense and only this test changes them.
        switch.stop(Switch::VSWITCHD, Signal::SIGTERM);
        let writer = connect(unix(switch), patient()).await;
        let mut rng = Rng::with_seed(1);
        let mut committed = 0;
        for round in 1..=400 {
            let mut batch = Batch::new();
            for _ in 0..rng.u8(1..5) {
                random_edit(&mut rng, &writer.replica(), &mut batch);
            }
            // A batch that adds one name twice is refused.
            committed += u32::from(writer.commit(batch).await.is_ok());
            if round % 10 == 0 {
                assert_equals_select(&watcher).await;
            }
        }
        assert!(committed > 300, "{committed}");
        assert_eq!(watcher.replica().generation(), 1, "no update was rejected");
        assert_equals_select(&connect(unix(switch), patient()).await).await;
    });
}

#[test]
fn two_thousand_ports_go_in_one_transaction_and_come_in_one_snapshot() {
    with_switch(async |switch, client| {
        switch.stop(Switch::VSWITCHD, Signal::SIGTERM);
        let mut batch = Batch::new();
        let bridge = batch.create_bridge("br0");
        for number in 0..2000 {
            let spec = PortSpec::system(format!("tap{number}")).vlan(Vlan::access(number));
            batch.add_port(bridge, spec.vif(Uuid::new_v4(), "fa:16:3e:00:00:01".parse().unwrap()));
        }
        client.commit(batch).await.unwrap();

        for client in [connect(unix(switch), patient()).await, client] {
            let replica = client.replica();
            assert_eq!(replica.vifs(replica.bridge(bridge).unwrap()).count(), 2000);
            assert_eq!(replica.port_named("tap1999").unwrap().tag, Some(1999));
        }
    });
}

#[test]
fn the_switchs_own_columns_arrive_but_its_statistics_do_not() {
    with_switch(async |switch, client| {
        switch.add_bridge("br0");
        switch.vsctl("add-port br0 absent -- set Open_vSwitch . ovs_version=3.1.0");
        let replica = client.refresh().await.unwrap();
        let (root, bridge) = (replica.root().unwrap(), replica.bridge_named("br0").unwrap());
        assert!(root.iface_types.contains("vxlan") && root.datapath_types.contains("netdev"));
        assert_eq!(root.ovs_version.as_deref(), Some("3.1.0"));
        assert_eq!(format!("{:?}", bridge.datapath_id.as_ref().unwrap()), {
            switch.vsctl("get Bridge br0 datapath_id")
        });
        let absent = replica.interface_named("absent").unwrap();
        assert!(absent.ofport.is_none() && absent.error.as_ref().unwrap().contains("absent"));

        switch.sh("ip link set br0 up");
        eventually("the link state", || switch.vsctl("get Interface br0 link_state") == "up");
        let replica = client.refresh().await.unwrap();
        assert_eq!(replica.interface_named("br0").unwrap().link_state.as_deref(), Some("up"));

        let changes = client.subscribe();
        switch.vsctl("--no-wait set Interface br0 statistics:rx_packets=7");
        client.refresh().await.unwrap();
        assert!(!changes.has_changed().unwrap());
    });
}

#[test]
fn an_older_schema_is_replicated_without_the_columns_that_it_lacks() {
    with_switch(async |switch, client| {
        switch.add_bridge("br0");
        switch.stop(Switch::VSWITCHD, Signal::SIGTERM);
        let schema = switch.sh("ovsdb-client get-schema Open_vSwitch");
        let mut schema: serde_json::Value = serde_json::from_str(&schema).unwrap();
        let columns = schema["tables"]["Interface"]["columns"].as_object_mut().unwrap();
        columns.remove("ingress_policing_kpkts_rate").unwrap();
        let file = switch.write("older.ovsschema", schema.to_string());
        switch.sh(&format!("ovsdb-client convert {}", file.display()));

        let replica = until(&client, "a new snapshot", |replica| replica.generation() == 2).await;
        assert_eq!(replica.interface_named("br0").unwrap().kind, "internal");
    });
}
