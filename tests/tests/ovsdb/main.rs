//! The OVSDB client, `Bridge` and the polling manager, against a real Open vSwitch.

mod batch;
mod bridge;
mod cluster;
mod connection;
mod control;
mod database;
mod fail_open;
mod polling;
mod replica;
mod tls;
mod transactions;

use std::time::{Duration, Instant};

use neutron_lab::{PATIENCE, Switch};
use ovs_lib::ovsdb::{Client, Endpoint, Options, Replica, Transaction};

/// Runs `test` in the network namespace of a new switch, with a client that is connected to it.
fn with_switch(test: impl AsyncFnOnce(&Switch, Client) + Send) {
    let switch = Switch::boot();
    switch.netns().enter(|| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async { test(&switch, connect(unix(&switch), patient()).await).await });
    });
}

fn unix(switch: &Switch) -> Endpoint {
    Endpoint::Unix(switch.db_socket())
}

fn patient() -> Options {
    Options::default().timeout(PATIENCE)
}

async fn connect(endpoint: Endpoint, options: Options) -> Client {
    let client = Client::with_options(endpoint, options);
    until(&client, "a connection", Replica::is_connected).await;
    client
}

/// Waits for a replica of which `holds` is true.
async fn until(client: &Client, what: &str, holds: impl Fn(&Replica) -> bool) -> Replica {
    let found = client.wait_for(PATIENCE, |replica| holds(replica).then(|| replica.clone())).await;
    found.unwrap_or_else(|| panic!("gave up waiting for {what}"))
}

/// Has the database listen on one more address, such as `ptcp:6641`.
fn listen(switch: &Switch, remote: &str) {
    switch.appctl(&format!("-t ovsdb-server ovsdb-server/add-remote '{remote}'"));
}

/// Waits until the client's calls fail with `cause`, and checks that it never got through.
async fn unavailable_because(client: &Client, cause: &str) {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let attempt = client.transact_within(Duration::from_millis(50), &Transaction::new()).await;
        let error = attempt.unwrap_err().to_string();
        if error.contains(cause) {
            break;
        }
        assert!(Instant::now() < deadline, "expected {cause:?}, got: {error}");
    }
    assert_eq!(client.replica().generation(), 0);
}
