//! Transports, echoes, and losing the server.

use std::time::Duration;

use neutron_lab::{PATIENCE, Signal, Switch, eventually};
use ovs_lib::ovsdb::{Batch, Client, Error, Replica, Transaction};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use crate::{connect, listen, patient, unavailable_because, unix, until, with_switch};

const BRIEF: Duration = Duration::from_millis(200);

fn bump() -> Batch {
    let mut batch = Batch::new();
    batch.bump_next_cfg();
    batch
}

fn next_cfg(client: &Client) -> i64 {
    client.replica().root().unwrap().next_cfg
}

#[test]
fn every_transport_reads_and_writes() {
    with_switch(async |switch, _| {
        listen(switch, "ptcp:6641:[::1]");
        let over_unix = unix(switch).to_string();
        let endpoints = [&over_unix, "tcp:127.0.0.1:6640", "tcp:127.0.0.1", "tcp:[::1]:6641"];
        for (number, endpoint) in endpoints.into_iter().enumerate() {
            let client = connect(endpoint.parse().unwrap(), patient()).await;
            let mut batch = Batch::new();
            let root = client.replica().root().unwrap().id;
            batch.edit(root).external_ids([("n", number.to_string())]);
            client.commit(batch).await.unwrap();
            assert_eq!(switch.vsctl("get Open_vSwitch . external_ids:n"), format!("\"{number}\""));
        }
    });
}

#[test]
fn the_replica_outlives_the_server_and_is_replaced_whole() {
    with_switch(async |switch, client| {
        switch.add_bridge("old");
        until(&client, "the bridge", |replica| replica.bridge_named("old").is_some()).await;

        switch.stop(Switch::OVSDB, Signal::SIGKILL);
        let stale = until(&client, "the loss", |replica| !replica.is_connected()).await;
        assert!(stale.generation() == 1 && stale.bridge_named("old").is_some());

        // These calls block the client's thread, so it hears of neither change.
        switch.start_again(Switch::OVSDB);
        switch.wait_database();
        switch.vsctl("--no-wait del-br old -- add-br new -- set Bridge new datapath_type=netdev");
        let fresh = until(&client, "the return", Replica::is_connected).await;
        assert_eq!(fresh.generation(), 2);
        assert!(fresh.bridges().map(|bridge| &bridge.name).eq(["new"]));
        assert!(fresh.port_named("old").is_none() && stale.port_named("old").is_some());
    });
}

#[test]
fn a_client_may_start_before_its_server() {
    with_switch(async |switch, before| {
        let count = next_cfg(&before);
        switch.stop(Switch::OVSDB, Signal::SIGTERM);
        let client = Client::with_options(unix(switch), patient());
        assert_eq!(client.replica().generation(), 0);

        let error = client.transact_within(BRIEF, bump().transaction()).await.unwrap_err();
        assert!(matches!(error, Error::Unavailable { .. }), "{error}");
        assert!(error.to_string().contains("db.sock is unavailable: No such file"), "{error}");
        assert!(tokio::time::timeout(BRIEF, client.commit(bump())).await.is_err());

        let (waited, ()) =
            tokio::join!(client.commit(bump()), async { switch.start_again(Switch::OVSDB) });
        waited.unwrap();
        assert_eq!(next_cfg(&client), count + 1, "the two that were given up are not sent");
    });
}

#[test]
fn a_transaction_in_flight_is_never_sent_again() {
    with_switch(async |switch, client| {
        let count = next_cfg(&client);
        switch.signal(Switch::OVSDB, Signal::SIGSTOP);
        let (lost, ()) = tokio::join!(client.commit(bump()), async {
            // Requests go out in order, so this timeout shows that the first has been sent too.
            let unanswered = client.transact_within(BRIEF, &Transaction::new()).await;
            assert_eq!(unanswered.unwrap_err(), Error::Timeout(BRIEF));
            switch.restart_ovsdb(Signal::SIGKILL);
        });
        assert_eq!(lost, Err(Error::Disconnected));

        client.commit(bump()).await.unwrap();
        assert_eq!(next_cfg(&client), count + 1);
    });
}

#[test]
fn the_servers_echoes_are_answered() {
    with_switch(async |switch, _| {
        switch.vsctl(
            r#"--id=@m create Manager 'target="ptcp:6641:127.0.0.1"' inactivity_probe=3000 \
               -- set Open_vSwitch . manager_options=@m"#,
        );
        listen(switch, "db:Open_vSwitch,Open_vSwitch,manager_options");
        let quiet = patient().probe_interval(PATIENCE);
        let client = connect("tcp:127.0.0.1:6641".parse().unwrap(), quiet).await;

        // A later connection that answers nothing is probed and dropped.
        let mut heard = String::new();
        let mut mute = TcpStream::connect("127.0.0.1:6641").await.unwrap();
        tokio::time::timeout(PATIENCE, mute.read_to_string(&mut heard)).await.unwrap().unwrap();
        assert!(heard.contains("echo"), "{heard}");

        client.refresh().await.unwrap();
        assert_eq!(client.replica().generation(), 1);
    });
}

#[test]
fn our_echoes_tell_a_frozen_server_from_a_quiet_one() {
    with_switch(async |switch, _| {
        let interval = Duration::from_secs(3);
        let client = connect(unix(switch), patient().probe_interval(interval)).await;
        let is_lost = |replica: &Replica| (!replica.is_connected()).then_some(());
        assert_eq!(client.wait_for(3 * interval, is_lost).await, None);

        switch.signal(Switch::OVSDB, Signal::SIGSTOP);
        assert_eq!(client.wait_for(PATIENCE, is_lost).await, Some(()));
        switch.signal(Switch::OVSDB, Signal::SIGCONT);
        assert_eq!(client.connected().await.unwrap().generation(), 2);
    });
}

#[test]
fn a_message_over_the_limit_is_named_as_the_cause() {
    with_switch(async |switch, _| {
        let client = Client::with_options(unix(switch), patient().max_message(1000));
        unavailable_because(&client, "longer than 1000 bytes").await;
    });
}

#[test]
fn the_last_clone_closes_the_connection() {
    with_switch(async |switch, client| {
        let sessions = || switch.appctl("-t ovsdb-server memory/show");
        let (clone, mut changes) = (client.clone(), client.subscribe());
        drop(client);
        clone.refresh().await.unwrap();
        eventually("two sessions, with the switch's", || sessions().contains("sessions:2"));

        drop(clone);
        while changes.changed().await.is_ok() {}
        assert!(!changes.borrow().is_connected());
        eventually("one session", || sessions().contains("sessions:1"));
    });
}
