//! A busy host, and the traffic by which its guarantees are judged.

use std::collections::BTreeSet;
use std::time::Duration;

use neutron_lab::{
    Agent, Cloud, Connection, Direction, Host, Ini, Network, PATIENCE, Proxy, Stream, Vm,
    eventually, poll, settled,
};
use serde_json::json;

use crate::{AGENT, CIDR, firewall};

/// The host under test, behind a proxy to the broker, and a peer. Every guest is in the default
/// security group but the intruder, whom the host's policy keeps from `vm`.
pub(crate) struct Scene {
    pub(crate) cloud: Cloud,
    pub(crate) host: Host,
    pub(crate) peer: Host,
    pub(crate) proxy: Proxy,
    pub(crate) options: Ini,
    /// The VXLAN network of `vm`, `near`, `far` and the intruder.
    pub(crate) network: Network,
    pub(crate) vm: Vm,
    pub(crate) near: Vm,
    pub(crate) far: Vm,
    pub(crate) intruder: Vm,
    /// Guests on a VLAN, here and on the peer.
    pub(crate) vlan: [Vm; 2],
}

impl Scene {
    pub(crate) fn new(driver: &str) -> Self {
        Self::build(driver, Agent::Ovs, &Ini::new())
    }

    pub(crate) fn build(driver: &str, agent: Agent, more: &Ini) -> Self {
        let cloud = Cloud::attach();
        let host = cloud.host();
        let proxy = host.broker_proxy();
        let options = firewall(driver).through(&proxy).with(more);
        host.start_agent(agent, &options);
        let [peer] = cloud.ovs_hosts(&firewall(driver));
        let [network, vlan] = ["vxlan", "vlan"].map(|kind| cloud.network(kind, CIDR));
        host.wait_registered(agent);
        if agent == Agent::UpstreamOvs {
            // Its first sweep deletes flows for the group members of that pass: get it over with.
            host.boot_vm(&cloud.network("local", CIDR), json!({"security_groups": []}));
            provoke_upstream_sweep(&host);
        }
        let [vm, near, far, intruder] =
            [&host, &host, &peer, &host].map(|host| host.vm(&network, json!({})));
        let vlan = [&host, &peer].map(|host| host.vm(&vlan, json!({})));
        cloud.boot([&vm, &near, &far, &intruder, &vlan[0], &vlan[1]]);

        eventually("the intruder to get in while it may", || intruder.reaches(&vm));
        if driver == "noop" {
            intruder.sh("ip link set eth0 address 02:00:00:00:06:66");
        } else {
            cloud.update("port", intruder.id(), json!({"security_groups": [egress_only(&cloud)]}));
        }
        eventually("the intruder to be kept out", || !intruder.reaches(&vm));
        // That took only the push. The intruder's own filter changes once its new group is here.
        let is_answered = |pull| !proxy.answered(pull).contains(&false);
        eventually("every pull to be answered", || {
            ["bulk_pull", "get_ports"].into_iter().all(is_answered)
        });
        let scene =
            Self { cloud, host, peer, proxy, options, network, vm, near, far, intruder, vlan };
        scene.wait_forwarding();
        scene
    }

    fn paths(&self) -> [(&'static str, &Vm, &Vm); 5] {
        [
            ("local", &self.vm, &self.near),
            ("tunnel out", &self.vm, &self.far),
            ("tunnel in", &self.far, &self.vm),
            ("VLAN out", &self.vlan[0], &self.vlan[1]),
            ("VLAN in", &self.vlan[1], &self.vlan[0]),
        ]
    }

    #[track_caller]
    pub(crate) fn wait_forwarding(&self) {
        for (name, from, to) in self.paths() {
            eventually(&format!("the {name} path to work"), || from.reaches(to));
        }
    }

    pub(crate) fn intrusion(&self) -> Stream {
        self.intruder.probe(&self.vm).port(7666).stream()
    }

    pub(crate) fn traffic(&self) -> Traffic {
        let paths = self.paths();
        let streams = paths.map(|(name, from, to)| (name, from.probe(to).port(7001).stream()));
        for (_, stream) in &streams {
            stream.wait_flowing();
        }
        let connections = paths.map(|(name, from, to)| (name, from.probe(to).tcp().expect(name)));
        Traffic { streams, connections, intrusion: self.intrusion() }
    }

    pub(crate) fn tags(&self) -> [Option<u16>; 3] {
        [&self.vm, &self.intruder, &self.vlan[0]].map(|vm| self.host.tag(vm.ovs_port()))
    }

    /// Waits until the server has sent the network's forwarding entries since the transcript was
    /// last emptied, which is the last thing that a starting agent hears, and the flows are still.
    #[track_caller]
    pub(crate) fn wait_synced(&self) {
        eventually("the server to send forwarding entries", || {
            let casts = self.proxy.requests(Direction::In, "add_fdb_entries");
            casts.iter().any(|cast| {
                cast["fdb_entries"][&self.network.id].to_string().contains(self.far.mac())
            })
        });
        self.settled_flows();
    }

    /// The host's flows, once they have been the same for a second.
    pub(crate) fn settled_flows(&self) -> Vec<String> {
        settled(Duration::from_secs(1), || self.host.all_flows())
    }

    #[track_caller]
    pub(crate) fn wait_flows(&self, wanted: &[String]) {
        self.wait_flows_for(PATIENCE, wanted);
    }

    #[track_caller]
    pub(crate) fn wait_flows_for(&self, limit: Duration, wanted: &[String]) {
        if poll(limit, || self.host.all_flows() == wanted).is_none() {
            let flows = self.host.all_flows();
            let (have, want): (BTreeSet<_>, BTreeSet<_>) =
                (flows.iter().collect(), wanted.iter().collect());
            panic!(
                "after {limit:?}, missing: {:#?}\nand unwanted: {:#?}",
                &want - &have,
                &have - &want
            );
        }
    }
}

/// A new security group, which lets everything out and nothing in.
fn egress_only(cloud: &Cloud) -> String {
    neutron_lab::id(&cloud.create("security_group", json!({"name": "intruders"}))).to_owned()
}

/// Gives upstream's agent work until it deletes old flows. It does that only on a pass that has
/// work, after one that found a port.
pub(crate) fn provoke_upstream_sweep(host: &Host) {
    eventually("upstream to sweep stale flows", || {
        host.stranger().plug_isolated();
        poll(Duration::from_secs(3), || host.log(AGENT).contains("cleanup stale flows"))
    });
}

/// Streams and TCP connections on every path of a [`Scene`], and a stream that policy denies.
pub(crate) struct Traffic {
    streams: [(&'static str, Stream); 5],
    connections: [(&'static str, Connection); 5],
    intrusion: Stream,
}

impl Traffic {
    /// Asserts that nothing was lost, nothing leaked, and the connections are alive.
    #[track_caller]
    pub(crate) fn assert_undisturbed(self) {
        self.assert_lost_at_most(|_| 0);
    }

    /// The same, with an allowance for each stream that depends on how many datagrams it sent.
    #[track_caller]
    pub(crate) fn assert_lost_at_most(self, allowance: fn(u64) -> u64) {
        self.assert_connected_and_tight();
        let tallies = self.streams.map(|(name, stream)| (name, stream.finish()));
        assert!(tallies.iter().all(|(_, it)| it.lost <= allowance(it.sent)), "{tallies:?}");
    }

    /// Asserts that the connections are alive and that nothing has leaked.
    #[track_caller]
    pub(crate) fn assert_connected_and_tight(&self) {
        for (name, connection) in &self.connections {
            assert!(connection.is_alive(), "the {name} TCP connection broke");
        }
        assert!(self.intrusion.sent() > 0);
        assert_eq!(self.intrusion.received(), 0, "datagrams got past policy");
    }
}
