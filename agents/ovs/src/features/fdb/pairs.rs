//! Where the MAC addresses of address pairs are.
//!
//! Several ports may have such an address, as a VRRP group's do, and only its frames tell which one
//! uses it. An entry on any other host would keep that host's virtual functions from reaching it.
//!
//! Flows watch only for a move: for frames from its ports while an address is elsewhere, and from the
//! uplink while it is here. So an address that stays where it is sends the agent nothing.

use std::collections::{BTreeMap, BTreeSet};

use agent_pipeline::tables::{SOURCE_REPORTED, int};
use agent_rpc::resources::Port;
use net_support::Gather;
use neutron_types::{LocalVlan, MacAddr};
use ovs_lib::flow::{Action, Flow, Match, MeterId, TableId};

use super::OFFER;
use crate::extension::{Input, Meter, MeterUnit, PacketIn, Plan, View, WiredPort, to_agent};

/// Meters a frame's copy, and sends that to the agent.
pub(super) const REPORT: TableId = TableId(40);
/// Above all else in table 58, which every frame passes once it has its segment.
const PRIORITY: u16 = 120;
const FIRST_METER: u32 = 0x0fdb_0000;
const REPORTS_PER_SECOND: u32 = 20;
/// A card has room for few addresses, and a tenant chooses how many address pairs a port has.
const MAX_PER_PORT: usize = 16;

pub(super) type Address = (LocalVlan, MacAddr);

#[derive(Debug)]
pub(super) struct Whereabouts {
    /// The addresses that were last heard from a port of this host.
    here: Input<BTreeSet<Address>>,
    /// Those that an earlier agent had entries for, until the first sync gives them their segments.
    inherited: Input<BTreeSet<MacAddr>>,
}

impl Whereabouts {
    pub(super) fn new(view: &View, inherited: BTreeSet<MacAddr>) -> Self {
        Self {
            here: view.input("paired addresses", BTreeSet::new()),
            inherited: view.input("inherited entries", inherited),
        }
    }

    pub(super) fn is_here(&self, address: Address) -> bool {
        self.here.get().contains(&address) || self.inherited.get().contains(&address.1)
    }

    /// Forgets all but the addresses that ports still have.
    pub(super) fn retain(&mut self, paired: impl Iterator<Item = Address>) {
        self.here.set(paired.filter(|&address| self.is_here(address)).gather());
        self.inherited.set(BTreeSet::new());
    }

    /// Takes in what a flow of [`watch`](Self::watch) has sent.
    pub(super) fn hear(&mut self, packet: &PacketIn) {
        let [is_here, high, low, mac @ ..] = &packet.userdata[..] else { return };
        let vlan = LocalVlan::new(u16::from_be_bytes([*high, *low]));
        let (Some(vlan), Ok(mac)) = (vlan, mac.try_into().map(MacAddr::new)) else { return };
        let mut here = self.here.get().clone();
        match is_here {
            0 => here.remove(&(vlan, mac)),
            _ => here.insert((vlan, mac)),
        };
        self.here.set(here);
    }

    /// The flows that report a move of any address that a segment's `ports` have as a pair.
    pub(super) fn watch<'a>(&self, ports: impl Iterator<Item = WiredPort<'a>>) -> Plan {
        let (mut flows, mut meters, mut awaited) = (Vec::new(), BTreeMap::new(), BTreeSet::new());
        for port in ports {
            let meter = MeterId(FIRST_METER + port.ofport.get());
            for mac in of(port.mac, port.record) {
                let is_here = self.is_here((port.vlan, mac));
                let source = match (is_here, port.uplink) {
                    (false, _) => Match::new().in_port(port.ofport),
                    (true, Some(link)) if awaited.insert(mac) => {
                        Match::new().in_port(link).vlan(port.vlan)
                    }
                    (true, _) => continue,
                };
                let vlan = port.vlan.get().to_be_bytes();
                let news = [&[u8::from(!is_here)][..], &vlan, &mac.octets()].concat();
                flows.extend(report(source.eth_src(mac), meter, &news));
                let limit = Meter::new(meter, MeterUnit::Packets, REPORTS_PER_SECOND);
                meters.insert(meter, limit.with_burst(REPORTS_PER_SECOND));
            }
        }
        Plan { meters: meters.into_values().collect(), ..Plan::of(flows) }
    }
}

/// The meter sees only a copy, so the frame itself goes on whatever its rate.
fn report(frames: Match, meter: MeterId, news: &[u8]) -> [Flow; 2] {
    let copy = [
        Action::Clone(vec![Action::resubmit(REPORT)].into()),
        Action::load(SOURCE_REPORTED, 1),
        Action::resubmit(int::PACKET_RATE),
    ];
    let send = [Action::Meter(meter), to_agent(OFFER.name, news).into()];
    [
        Flow::new(int::PACKET_RATE, PRIORITY, frames.clone().bits(SOURCE_REPORTED, 0), copy),
        Flow::new(REPORT, 1, frames, send),
    ]
}

/// The addresses that a port has as pairs, besides its `own`.
pub(super) fn of(own: MacAddr, port: &Port) -> impl Iterator<Item = MacAddr> + use<> {
    let is_usable = |mac: &MacAddr| *mac != own && *mac != MacAddr::ZERO && !mac.is_multicast();
    let paired =
        port.address_pairs.iter().map(|it| it.mac).filter(is_usable).gather::<BTreeSet<_>>();
    paired.into_iter().take(MAX_PER_PORT)
}
