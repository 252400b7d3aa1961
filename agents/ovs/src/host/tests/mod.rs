//! Drives a [`Host`] between a model server and a model switch, for orders of events that the real
//! ones cannot be made to show.

mod behaviour;
mod cloud;
mod convergence;
mod limits;
mod routing;

use std::collections::BTreeMap;
use std::mem::discriminant;
use std::time::Instant;

use agent_rpc::notify::Notification;
use neutron_types::{LocalVlan, PortId, TunnelType};
use ovs_lib::flow::{Flow, FlowKey, FlowMod, OfPort};
use ovs_lib::ovsdb::{Replica, Uuid};
use serde_json::{Value, json};

use self::cloud::{Cloud, mac, port_id};
use super::{Answer, Host, LocalPort};
use crate::config::{PerBridge, Settings};
use crate::hybrid::Protection;
use crate::switch::{Ends, Peer, Topology};

type Tables = PerBridge<BTreeMap<FlowKey, Flow>>;

/// A VIF on the model switch. Its serial number is its OpenFlow port, and its rows' id.
#[derive(Debug, Clone, PartialEq)]
struct Plugged {
    serial: u32,
    tag: Option<u16>,
    other_config: Vec<(&'static str, String)>,
}

struct World {
    settings: Settings,
    cloud: Cloud,
    host: Host,
    now: Instant,
    vifs: BTreeMap<u8, Plugged>,
    plugs: u32,
    tunnels: BTreeMap<Peer, OfPort>,
    flows: Tables,
    /// Answers and dumps that the server has made, and the host has yet to get.
    answers: Vec<Answer>,
    dumps: Vec<Notification>,
}

impl World {
    fn new(options: &str) -> Self {
        let base = "[ovs]\nlocal_ip = 192.0.2.10\nbridge_mappings = physnet1:br-phys\n\
            [agent]\ntunnel_types = vxlan,gre\narp_responder = true\n";
        let settings = crate::config::tests::settings(&format!("{base}{options}")).unwrap();
        Self {
            cloud: Cloud::new(),
            host: Host::new(&settings),
            now: Instant::now(),
            vifs: BTreeMap::new(),
            plugs: 0,
            tunnels: BTreeMap::new(),
            flows: settings.layout.bridges.map(|_| BTreeMap::new()),
            answers: Vec::new(),
            dumps: Vec::new(),
            settings,
        }
    }

    fn plug(&mut self, n: u8) {
        self.plugs += 1;
        self.vifs
            .insert(n, Plugged { serial: 100 + self.plugs, tag: None, other_config: Vec::new() });
    }

    /// Replaces the agent with one that remembers nothing.
    fn restart(&mut self) {
        self.host = Host::new(&self.settings);
        self.answers.clear();
        self.dumps.clear();
        self.cloud.pushes.clear();
        self.cloud.fdb_changes.clear();
        self.cloud.reports.clear();
    }

    /// One round of a pass. Returns how many flows it changed.
    fn round(&mut self) -> usize {
        let (replica, topology) = (self.replica(), self.topology());
        self.host.observe(&replica, self.now);
        let is_first = !self.host.is_synced();
        if is_first {
            if !self.host.can_sync() {
                return 0;
            }
            let bridge = self.settings.layout.overlay.as_ref().unwrap().bridge;
            let flows: Vec<_> = self.flows[bridge].values().cloned().collect();
            self.host.adopt(&replica, &topology, &flows);
        }
        self.host.plan(&topology, self.now);
        self.host.gate(|_| Protection::Current);

        let mut changed = 0;
        for (id, ledger) in self.host.ledgers_mut().iter_mut() {
            let (installed, mut changes) = (&mut self.flows[id], ledger.take_changes());
            if is_first {
                changes = ovs_lib::openflow::diff(installed.values(), ledger.flows());
            }
            changed += changes.len();
            for change in changes {
                match change {
                    FlowMod::Add(flow) => drop(installed.insert(flow.key.clone(), flow)),
                    FlowMod::DeleteStrict(key) => assert!(installed.remove(&key).is_some()),
                    other => panic!("{other:?}"),
                }
            }
        }
        self.host.settle(|_| Protection::Current, |_| true);
        self.assert_no_port_was_overlooked();
        self.edit_database();
        changed
    }

    /// A round looks only at unsettled ports. Looking at all of them must find nothing more to do.
    fn assert_no_port_was_overlooked(&mut self) {
        let outcome = |host: &Host| {
            let state = |port: &LocalPort| (port.is_open, discriminant(&port.told));
            (Vec::from_iter(host.ports.values().map(state)), host.status.len())
        };
        let before = outcome(&self.host);
        self.host.unsettled.extend(self.host.ports.keys());
        self.host.gate(|_| Protection::Current);
        self.host.settle(|_| Protection::Current, |_| true);
        assert_eq!(outcome(&self.host), before);
        for (_, ledger) in self.host.ledgers_mut().iter_mut() {
            assert_eq!(ledger.take_changes(), []);
        }
    }

    fn edit_database(&mut self) {
        self.tunnels =
            self.host.wanted_tunnels().into_iter().map(|peer| (peer, tunnel_port(peer))).collect();
        for (&n, vif) in &mut self.vifs {
            let is_protected =
                self.host.ports.get(&port_id(n)).is_some_and(|port| port.is_protected);
            let Some(mapping) = self.host.vlans.by_port(port_id(n)).filter(|_| is_protected) else {
                vif.tag = Some(LocalVlan::DEAD_TAG);
                continue;
            };
            vif.tag = Some(mapping.vlan.get());
            let record = super::vifs::record(mapping).into_iter();
            vif.other_config = record.filter_map(|(key, value)| Some((key, value?))).collect();
        }
        self.host.unpurged_vlans().into_iter().for_each(|vlan| self.host.confirm_purged(vlan));
    }

    /// Lets the server work through the host's requests. The answers stay on their way.
    fn serve(&mut self) {
        self.host.absorb(self.now);
        for request in self.host.start_pulls().chain(self.host.start_reports(2, self.now)) {
            let (answer, dumps) = self.cloud.serve(request);
            self.answers.push(answer);
            self.dumps.extend(dumps);
        }
    }

    fn deliver_pushes(&mut self) {
        self.host.notify(Notification::Pushes(std::mem::take(&mut self.cloud.pushes)));
    }

    /// Runs until nothing is left to do. Returns how many flows changed meanwhile.
    fn settle(&mut self) -> usize {
        let mut changed = 0;
        let mut quiet_rounds = 0;
        for _ in 0..100 {
            self.deliver_pushes();
            let news = self.cloud.fdb_changes.drain(..).chain(self.dumps.drain(..));
            news.for_each(|notification| self.host.notify(notification));
            self.answers.drain(..).for_each(|answer| self.host.answer(answer, self.now));
            changed += self.round();
            self.serve();
            quiet_rounds = if self.answers.is_empty() { quiet_rounds + 1 } else { 0 };
            if quiet_rounds == 3 {
                return changed;
            }
        }
        panic!("the host never settles");
    }

    /// As [`settle`](Self::settle), and past every deadline.
    fn settle_for_good(&mut self) -> usize {
        let mut changed = self.settle();
        while let Some(deadline) = self.host.next_deadline(self.now) {
            self.now = deadline;
            changed += self.settle();
        }
        changed
    }

    fn is_open(&self, port: PortId) -> bool {
        self.host.ports.get(&port).is_some_and(|port| port.is_open)
    }

    fn topology(&self) -> Topology {
        let mut links = self.settings.layout.bridges.map(|_| Ends::default());
        for (number, (_, ends)) in (0..).zip(links.iter_mut()).skip(1) {
            let port = Some(OfPort::new(number));
            *ends = Ends { inner: port, outer: port, is_whole: true, is_joined: true };
        }
        Topology { links, tunnels: self.tunnels.clone(), strays: Vec::new() }
    }

    fn replica(&self) -> Replica {
        let row_id =
            |kind: u128, serial: u32| Uuid::from_u128(kind << 32 | u128::from(serial)).to_string();
        let rows = |kind, row: &dyn Fn(u8, &Plugged) -> Value| -> BTreeMap<_, _> {
            self.vifs
                .iter()
                .map(|(&n, vif)| (row_id(kind, vif.serial), json!({"initial": row(n, vif)})))
                .collect()
        };
        let ports = rows(1, &|n, vif| {
            json!({
                "name": format!("tap{n}"),
                "interfaces": ["uuid", row_id(2, vif.serial)],
                "tag": ["set", vif.tag.as_slice()],
                "other_config": ["map", vif.other_config],
            })
        });
        let interfaces = rows(2, &|n, vif| {
            let ids = json!(["map", [["iface-id", port_id(n)], ["attached-mac", mac(n)]]]);
            json!({"name": format!("tap{n}"), "ofport": vif.serial, "external_ids": ids})
        });
        let members: Vec<_> = ports.keys().map(|id| json!(["uuid", id])).collect();
        let bridge =
            json!({row_id(3, 0): {"initial": {"name": "br-int", "ports": ["set", members]}}});
        let mut replica = Replica::default();
        replica
            .apply(&json!({"Bridge": bridge, "Port": ports, "Interface": interfaces}).to_string())
            .unwrap();
        replica
    }
}

fn tunnel_port((kind, remote): Peer) -> OfPort {
    let host = (0..3).find(|&host| cloud::endpoint(host) == remote).unwrap();
    OfPort::new(u32::from(host) + if kind == TunnelType::Gre { 10 } else { 20 })
}
