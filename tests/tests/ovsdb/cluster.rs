//! OVN's northbound database on three servers.

use std::time::Duration;

use neutron_lab::{Node, PATIENCE, Signal, binary, eventually};
use ovs_lib::ovsdb::{Database, Endpoint, Error, Servers, Tables, Transaction};

use crate::database::{LogicalSwitch, SCHEMA, fails_because, named, northbound, until};
use crate::patient;

const MEMBERS: [usize; 3] = [0, 1, 2];

/// Three servers, each with an address of its own on one node's loopback.
struct Cluster(Node);

impl Cluster {
    fn start() -> Self {
        let cluster = Self(Node::new("north"));
        let node = &cluster.0;
        for member in MEMBERS {
            let file = node.dir().join(format!("{member}.db")).display().to_string();
            let raft = format!("tcp:127.0.1.{member}:6643");
            node.sh(&match member {
                0 => format!("ovsdb-tool create-cluster {file} {SCHEMA} {raft}"),
                _ => format!(
                    "ovsdb-tool join-cluster {file} OVN_Northbound {raft} tcp:127.0.1.0:6643"
                ),
            });
            let sockets =
                format!("--remote=ptcp:6641:127.0.1.{member} --unixctl=/run/{member}.ctl");
            node.start(&Self::daemon(member), &format!("ovsdb-server {file} {sockets}"));
            eventually("a member", || cluster.status(member).contains("Status: cluster member"));
        }
        cluster
    }

    fn daemon(member: usize) -> String {
        format!("nb{member}")
    }

    fn endpoint(member: usize) -> Endpoint {
        Endpoint::Tcp(format!("127.0.1.{member}"), 6641)
    }

    fn servers() -> Servers {
        Servers::new(MEMBERS.into_iter().rev().map(Self::endpoint)).unwrap()
    }

    fn appctl(&self, member: usize, command: &str) -> String {
        let output = self.0.output(&format!("ovs-appctl -T 5 -t /run/{member}.ctl {command}"));
        String::from_utf8_lossy(&output.stdout).into()
    }

    fn status(&self, member: usize) -> String {
        self.appctl(member, "cluster/status OVN_Northbound")
    }

    fn leads(&self, member: usize) -> bool {
        self.status(member).contains("Role: leader")
    }

    /// Waits until the client uses the member that says that it leads, and returns that one.
    fn followed_leader(&self, north: &Database) -> usize {
        eventually("the client to use the leader", || {
            let used = MEMBERS.into_iter().find(|&it| north.server() == Some(Self::endpoint(it)));
            used.filter(|&member| self.leads(member))
        })
    }

    /// Runs `test` on the node's network. Clients go on working while it blocks.
    fn run(&self, test: impl AsyncFnOnce() + Send) {
        self.0.netns().enter(|| {
            let mut runtime = tokio::runtime::Builder::new_multi_thread();
            runtime.worker_threads(1).enable_all().build().unwrap().block_on(test());
        });
    }
}

fn has(tables: &Tables, name: &str) -> bool {
    tables.rows::<LogicalSwitch>().any(|(_, switch)| switch.name == name)
}

/// Adds a switch. A busy machine can cause an election at any time, so it may take several tries.
async fn add(north: &Database, name: &str) {
    let deadline = tokio::time::Instant::now() + PATIENCE;
    loop {
        let mut transaction = Transaction::new();
        transaction.insert_row(&named(name)).unwrap();
        match north.transact(transaction).await {
            Ok(_) => return,
            Err(Error::Disconnected) if tokio::time::Instant::now() < deadline => {}
            Err(error) => panic!("adding {name}: {error}"),
        }
    }
}

#[test]
fn the_leader_is_followed_when_it_resigns_and_when_it_dies() {
    let cluster = Cluster::start();
    cluster.run(async || {
        let north = northbound().connect(Cluster::servers());
        for round in 0..20 {
            add(&north, &round.to_string()).await;
            assert!(has(&north.replica(), &round.to_string()));
        }

        let first = cluster.followed_leader(&north);
        eventually("another leader", || {
            cluster.appctl(first, "cluster/failure-test transfer-leadership");
            cluster.followed_leader(&north) != first
        });
        add(&north, "after the transfer").await;

        let second = cluster.followed_leader(&north);
        cluster.0.stop(&Cluster::daemon(second), Signal::SIGKILL);
        add(&north, "after the death").await;
        assert_ne!(cluster.followed_leader(&north), second);
        let tables = north.replica();
        assert!(
            ["0", "after the transfer", "after the death"].iter().all(|name| has(&tables, name))
        );
    });
}

#[test]
fn a_follower_serves_only_those_who_ask_and_only_while_it_has_a_quorum() {
    let cluster = Cluster::start();
    cluster.run(async || {
        let north = northbound().connect(Cluster::servers());
        let hasty = northbound().options(patient().timeout(Duration::from_millis(500)));
        let runtime = tokio::runtime::Handle::current();
        let follower = eventually("a follower to be passed over", || {
            let follower = (cluster.followed_leader(&north) + 1) % 3;
            let strict = hasty.clone().connect(Cluster::endpoint(follower));
            let outcome = tokio::task::block_in_place(|| runtime.block_on(strict.connected()));
            outcome
                .is_err_and(|error| error.to_string().contains("not the leader"))
                .then_some(follower)
        });

        let reader = northbound().any_member().connect(Cluster::endpoint(follower));
        add(&reader, "through a follower").await;
        for client in [&north, &reader] {
            until(client, "the switch", |tables| has(tables, "through a follower")).await;
        }

        let others = MEMBERS.into_iter().filter(|&member| member != follower);
        others.clone().for_each(|it| _ = cluster.0.stop(&Cluster::daemon(it), Signal::SIGKILL));
        let stale = until(&reader, "the loss of the quorum", |tables| !tables.is_connected()).await;
        assert!(has(&stale, "through a follower"));
        fails_because(&hasty.connect(Cluster::servers()), "cut off from its cluster").await;

        others.for_each(|member| cluster.0.start_again(&Cluster::daemon(member)));
        add(&north, "afterwards").await;
        until(&reader, "the quorum", |tables| has(tables, "afterwards")).await;
    });
}

#[test]
fn the_example_follows_logical_ports_through_the_death_of_its_server() {
    let cluster = Cluster::start();
    let (node, servers) = (&cluster.0, Cluster::servers());
    // It gives up if it meets a dead server or an election.
    let nbctl = |command: &str| {
        let command = format!("ovn-nbctl --timeout=10 --db={servers} {command}");
        eventually("ovn-nbctl", || node.succeeds(&command));
    };
    nbctl("--may-exist ls-add sw -- --may-exist lsp-add sw a -- --may-exist lsp-add sw b");
    node.start("ovn_ports", &format!("{} {servers}", binary("examples/ovn_ports").display()));
    node.wait_log("ovn_ports", "added a: down, []");

    let leader = eventually("a leader", || MEMBERS.into_iter().find(|&it| cluster.leads(it)));
    node.stop(&Cluster::daemon(leader), Signal::SIGKILL);
    nbctl("set Logical_Switch_Port a up=true addresses=unknown -- --if-exists lsp-del b");
    node.wait_log("ovn_ports", "changed a: up, [\"unknown\"]");
    node.wait_log("ovn_ports", "deleted b");
    assert_eq!(node.log("ovn_ports").matches("added a").count(), 1);
}
