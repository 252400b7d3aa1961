//! A learning switch, as a controller: it learns from packet-in, and forwards by flows.
//!
//! ```text
//! cargo run --example learning_switch -- unix:/run/openvswitch/db.sock br0
//! ```
//!
//! It replaces all of the bridge's flows and meters, and puts them back if the switch restarts.

use std::collections::VecDeque;
use std::error::Error;

use ovs_lib::flow::{Action, Controller, Flow, Ledger, Match, MeterId, OfPort, TableId};
use ovs_lib::openflow::{Meter, MeterUnit, Scope};
use ovs_lib::ovsdb::Client;
use ovs_lib::{Bridge, MacAddr};

const SOURCES: TableId = TableId(0);
const DESTINATIONS: TableId = TableId(1);
/// Beyond so many addresses, the oldest is forgotten.
const CAPACITY: usize = 4096;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let [database, name] = &Vec::from_iter(std::env::args().skip(1))[..] else {
        return Err("usage: learning_switch ENDPOINT BRIDGE".into());
    };
    let bridge = Bridge::new(Client::new(database.parse()?), name);
    let mut reconciler = bridge.reconciler(Scope::all().with_meters());
    let mut packets = reconciler.packets();

    // Each address owns its flows. The owner `None` has those for unknown addresses.
    let mut ledger = Ledger::default();
    let limit = Meter::new(MeterId(1), MeterUnit::Packets, 1000);
    let report = Controller::new().meter(limit.id).into();
    let unknown = |table, actions: &[Action]| Flow::new(table, 0, Match::new(), actions.to_vec());
    let source = unknown(SOURCES, &[report, Action::GotoTable(DESTINATIONS)]);
    ledger.set(None, [source, unknown(DESTINATIONS, &[Action::output(OfPort::FLOOD)])]);
    ledger.set_meters(None, [limit]);

    let mut oldest_first = VecDeque::new();
    loop {
        match reconciler.write(&mut ledger).await {
            Err(error) if !error.is_disconnect() => return Err(error.into()),
            _ => {}
        }
        let packet = tokio::select! {
            () = reconciler.changed() => continue,
            Some(packet) = packets.next() => packet,
        };
        let Some(mac) = packet.eth_src().filter(|mac| !mac.is_multicast()) else { continue };
        println!("{mac} is on port {}", packet.in_port);
        ledger.set(Some(mac), flows_for(mac, packet.in_port));
        oldest_first.retain(|&known| known != mac);
        oldest_first.push_back(mac);
        if oldest_first.len() > CAPACITY {
            ledger.remove(oldest_first.pop_front());
        }
    }
}

fn flows_for(mac: MacAddr, port: OfPort) -> [Flow; 2] {
    let from = Match::new().in_port(port).eth_src(mac);
    [
        Flow::new(SOURCES, 1, from, [Action::GotoTable(DESTINATIONS)]),
        Flow::new(DESTINATIONS, 1, Match::new().eth_dst(mac), [Action::output(port)]),
    ]
}
