//! Switching by flows.
//!
//! The switch's own forwarding (`NORMAL`) hands a frame straight to a port, past its filter, and
//! floods to every VIF that has no tag yet. So by default it is left nothing. If it must snoop, it
//! gets the segments with no filtered port, and the control traffic that every port may have.
//!
//! Unicast goes where the ports say that its address is, or where that was last heard from.

use neutron_types::{LocalVlan, MacAddr};
use ovs_lib::flow::{Action, Field, Flow, Learn, Match, OfPort, Subfield, TableId};

use super::copies::Audience;
use super::drops::refuse;
use super::outputs::List;
use super::state::{
    COPIED, Conditions, EXCEPTION, FROM_LINK, FROM_MANAGED, GENERAL, LEARNS, OTHERWISE, SPECIFIC,
    Stage,
};
use super::verdict::{arrive, record};
use super::{is_filtered, is_open, is_the_hosts_driver, multicast};
use crate::common::{self, any, from, unicast};
use crate::firewall::drops::Reason;
use crate::firewall::{FilteredPort, Policy, Settings};
use crate::tables::{COOKIE, LEARNED_SECONDS, REG_PORT, REG_VLAN, STILL_OURS, int};

// In tables 60 and 73. Neutron's agent overwrites the first kind, and its own beat the others.
const OF_PORT: u16 = 100;
const OF_UNFILTERED_PORT: u16 = 98;
const OF_ANY_ADDRESS: u16 = 96;
const OF_SEGMENT: u16 = 89;

/// The table of the stages that switch.
pub(super) const TABLE: TableId = int::EGRESS_HOOK;

/// How a segment's flows in table 60 give way when Neutron's agent takes the host back.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum HandBack {
    /// They last until it overwrites or sweeps them, so that no port is without its filter.
    PortByPort,
    /// They stop matching when it starts. It has no flows to put in their place, and its sweep can be
    /// long in coming, while ports change under them.
    AtOnce,
}

impl HandBack {
    fn applied_to(self, packets: Match) -> Match {
        if self == Self::AtOnce { packets.bits(STILL_OURS, 1) } else { packets }
    }
}

/// Switches a packet that its sender may send.
pub(super) fn accept() -> [Action; 2] {
    Stage::Accepted.run(int::EGRESS_ACCEPTED)
}

/// Notes which port of which segment a packet is from, and leads it into `table`.
pub(super) fn dispatch(
    port: OfPort,
    vlan: LocalVlan,
    begin: Action,
    table: TableId,
    hand_back: HandBack,
) -> Flow {
    let actions =
        [Action::set(REG_PORT, port), Action::set(REG_VLAN, vlan), begin, Action::resubmit(table)];
    Flow::new(int::DISPATCH, OF_PORT, hand_back.applied_to(from(port)), actions)
}

/// Direct output skips the switch's own treatment of tags on an access port, so this stands in:
/// a priority tag is removed, and any other tag is refused.
pub(super) fn access_port(table: TableId, stage: Stage) -> [Flow; 2] {
    let again = [Action::PopVlan, Action::resubmit(table)];
    [
        Flow::new(table, EXCEPTION + 1, stage.matches().vlan(0), again),
        refuse(table, EXCEPTION, stage.matches().tagged(), Reason::EtherType),
    ]
}

pub(super) fn base(settings: &Settings) -> Vec<Flow> {
    let table = int::EGRESS_ACCEPTED;
    let accepted = || Stage::Accepted.matches();
    let place = Subfield::new(REG_PORT, 0, 16);
    let learn = Learn::new(int::LEARNED, 1)
        .cookie(COOKIE)
        .hard_timeout(LEARNED_SECONDS)
        .match_field(REG_VLAN, REG_VLAN)
        .match_field(Field::ETH_DST, Field::ETH_SRC)
        .load_field(place, Field::IN_PORT);
    let learn = [learn.into(), LEARNS.clear(), Action::resubmit(table)];
    let locate = [Action::set(REG_PORT, 0), Action::resubmit(int::LEARNED)];
    let locate = locate.into_iter().chain(Stage::Located.run(TABLE));
    let mut flows = vec![
        Flow::new(table, OTHERWISE, Stage::Unfiltered.matches(), accept()),
        Flow::new(table, SPECIFIC, accepted().is(LEARNS), learn),
        Flow::new(table, OF_ANY_ADDRESS, unicast(accepted()), locate),
        Flow::new(
            table,
            OF_ANY_ADDRESS,
            common::multicast(accepted()),
            Stage::Multicast.run(TABLE),
        ),
        match settings.flows_switch_everything() {
            true => common::drop(TABLE, OTHERWISE, Stage::Unchecked.matches()),
            false => common::normal(TABLE, OTHERWISE, Stage::Unchecked.matches()),
        },
    ];
    flows.extend(access_port(table, Stage::Unfiltered));
    flows.extend(unknown_unicast(settings));
    flows
}

/// A port with port security can have no address but those that it is known by. So only the uplink
/// and open ports make it hear frames for others, as a switch would, and then through its rules.
fn unknown_unicast(settings: &Settings) -> [Flow; 3] {
    let unknown = || Stage::Located.matches();
    let is_contained = match settings.explicitly_egress_direct {
        true => unknown().unless(FROM_LINK),
        false => unknown().is(FROM_MANAGED),
    };
    let elsewhere = record().into_iter().chain(Stage::Elsewhere.run(TABLE));
    [
        Flow::new(TABLE, OTHERWISE + 1, is_contained, elsewhere),
        Flow::new(TABLE, OTHERWISE, unknown(), Stage::Flood.run(TABLE)),
        common::drop(TABLE, OTHERWISE, Stage::Elsewhere.matches()),
    ]
}

/// The ways in and out of a port with no filter in the switch.
pub(super) fn unfiltered_port(
    port: OfPort,
    vlan: LocalVlan,
    is_managed: bool,
    hand_back: HandBack,
) -> [Flow; 2] {
    let begin = Stage::Unfiltered.enter(FROM_MANAGED.when(is_managed).into_iter().chain([LEARNS]));
    let deliver = record().into_iter().chain([Action::output(port)]);
    [
        dispatch(port, vlan, begin, int::EGRESS_ACCEPTED, hand_back),
        Flow::new(TABLE, SPECIFIC, located(vlan).with(REG_PORT, port), deliver),
    ]
}

/// The places that a segment's frames can go.
pub(super) struct Segment<'a> {
    pub(super) policy: &'a Policy,
    pub(super) vlan: LocalVlan,
    pub(super) ports: Vec<&'a FilteredPort>,
}

impl Segment<'_> {
    pub(super) fn flows(&self, hand_back: HandBack) -> Vec<Flow> {
        let vlan = self.vlan;
        let at = |stage: Stage| stage.matches().with(REG_VLAN, vlan);
        let enter = [
            Action::PopVlan,
            Action::set(REG_VLAN, vlan),
            Stage::Accepted.enter([FROM_LINK, LEARNS]),
            Action::resubmit(int::EGRESS_ACCEPTED),
        ];
        let tagged = hand_back.applied_to(any().vlan(vlan));
        let mut flows = vec![Flow::new(int::DISPATCH, OF_SEGMENT, tagged, enter)];
        if self.policy.settings().flows_switch_everything() {
            let all = self.ports.iter().map(|port| port.ofport);
            let all = all.chain(self.policy.foreign_ports(vlan));
            let everywhere = List::Control.outputs(vlan, all, &mut flows);
            let everywhere = everywhere.into_iter().chain(self.tagged(self.links()));
            flows.push(Flow::new(TABLE, SPECIFIC, at(Stage::Unchecked), everywhere));
        } else {
            let normal = [Action::push_vlan(), Action::set_vlan(vlan), Action::NORMAL];
            flows.push(Flow::new(TABLE, SPECIFIC, at(Stage::Unchecked).is(FROM_LINK), normal));
        }
        flows.extend(self.links().map(|link| {
            let send = record().into_iter().chain(self.tagged([link]));
            Flow::new(TABLE, SPECIFIC, located(vlan).with(REG_PORT, link), send)
        }));
        let foreign = self.policy.foreign_ports(vlan);
        flows.extend(foreign.flat_map(|port| unfiltered_port(port, vlan, false, hand_back)));

        let open = self.ports.iter().filter(|port| gets_unknown_unicast(self.policy, port));
        let open = open.map(|port| port.ofport).chain(self.policy.foreign_ports(vlan));
        let elsewhere =
            List::Open.outputs(vlan, open, &mut flows).into_iter().chain(self.tagged(self.links()));
        flows.push(Flow::new(TABLE, SPECIFIC, at(Stage::Elsewhere), elsewhere));
        flows.extend(multicast::segment(self));
        flows
    }

    /// The actions that copy a packet to the places that `wants` picks, through any filter that
    /// each has. The flows that they need are added to `flows`.
    pub(super) fn copy(
        &self,
        audience: Audience,
        wants: impl Fn(OfPort) -> bool,
        flows: &mut Vec<Flow>,
    ) -> Vec<Action> {
        let ports = self.ports.iter().copied().filter(|port| wants(port.ofport));
        let (filtered, unfiltered): (Vec<_>, Vec<_>) =
            ports.partition(|port| is_filtered(self.policy, port));
        let foreign = self.policy.foreign_ports(self.vlan).filter(|&port| wants(port));
        let unfiltered = unfiltered.iter().map(|port| port.ofport).chain(foreign);
        let mut at_once = List::Unfiltered(audience).outputs(self.vlan, unfiltered, flows);
        at_once.extend(self.tagged(self.links().filter(|&link| wants(link))));
        let mut actions = vec![COPIED.set()];
        if !at_once.is_empty() {
            actions.extend(record().into_iter().chain(at_once));
        }
        actions.extend(audience.copy(self.policy, self.vlan, &filtered, flows));
        actions
    }

    pub(super) fn uplink(&self) -> Option<OfPort> {
        self.ports.iter().find_map(|port| port.uplink)
    }

    /// The ports that carry the segment with its tag.
    fn links(&self) -> impl Iterator<Item = OfPort> {
        self.uplink().into_iter().chain(self.policy.trunks(self.vlan))
    }

    fn tagged(&self, links: impl IntoIterator<Item = OfPort>) -> Vec<Action> {
        let outputs = Vec::from_iter(links.into_iter().map(Action::output));
        if outputs.is_empty() {
            return outputs;
        }
        let tag = [Action::push_vlan(), Action::set_vlan(self.vlan)];
        tag.into_iter().chain(outputs).chain([Action::PopVlan]).collect()
    }
}

/// Delivers the frames for a MAC address that `holders` have as their own, or in a pair.
pub(super) fn address(
    policy: &Policy,
    vlan: LocalVlan,
    mac: MacAddr,
    mut holders: Vec<&FilteredPort>,
) -> Vec<Flow> {
    // An address pair cannot draw away the traffic of the port whose own address it names.
    let is_owned = holders.iter().any(|port| port.mac == mac);
    holders.retain(|port| !is_owned || port.mac == mac);
    let is_here = is_owned && holders.iter().all(|port| !port.replicated);
    let addressed = || any().with(REG_VLAN, vlan).eth_dst(mac);
    let mut flows = Vec::new();
    let settings = policy.settings();
    if is_here && settings.explicitly_egress_direct && is_the_hosts_driver(settings) {
        // No flow of ours leads here. During a hand-back, Neutron's agent sends replies and ARP
        // from its ports this way, and without this they would leave by the uplink.
        let outputs = holders.iter().map(|port| Action::output(port.ofport));
        flows.push(Flow::new(int::EGRESS_OUTPUT, 12, addressed(), outputs));
    }
    match holders[..] {
        [] => {}
        // Nothing that anyone sends can take the address from such a port.
        [port] if is_here && is_filtered(policy, port) => {
            flows.push(Flow::new(int::EGRESS_ACCEPTED, OF_PORT, addressed(), arrive(policy, port)));
        }
        [port] if is_here && (port.port_security || port.trusted) => {
            let matches = Stage::Accepted.matches().with(REG_VLAN, vlan).eth_dst(mac);
            let deliver = record().into_iter().chain([Action::output(port.ofport)]);
            flows.push(Flow::new(int::EGRESS_ACCEPTED, OF_UNFILTERED_PORT, matches, deliver));
        }
        _ => movable(Segment { policy, vlan, ports: holders }, mac, is_here, &mut flows),
    }
    flows
}

/// An address that may move goes where it was last heard from. Until it has been heard, it goes to
/// each of its holders here and, unless it `is_here`, to every other place that could have it.
fn movable(holders: Segment<'_>, mac: MacAddr, is_here: bool, flows: &mut Vec<Flow>) {
    let Segment { policy, vlan, ref ports } = holders;
    let addressed = || located(vlan).eth_dst(mac);
    for port in ports.iter().filter(|port| is_filtered(policy, port)) {
        let heard = addressed().with(REG_PORT, port.ofport);
        flows.push(Flow::new(TABLE, SPECIFIC, heard, arrive(policy, port)));
    }
    // A frame from a migration's target does not prove that the guest has left. A quiet one would
    // otherwise be cut off for as long as that frame is remembered.
    if let [port] = ports[..]
        && let Some(uplink) = port.uplink.filter(|_| port.leaving)
    {
        // The last flow below has the same audience, and adds what that needs.
        let wants = |place| place == port.ofport || place == uplink;
        let both = holders.copy(Audience::Holders(mac), wants, &mut Vec::new());
        flows.push(Flow::new(TABLE, SPECIFIC + 1, addressed().with(REG_PORT, uplink), both));
    }
    // With only one place to go it is no copy, and so can still be changed on its way.
    if let [port] = ports[..]
        && is_here
        && !is_filtered(policy, port)
    {
        let deliver = record().into_iter().chain([Action::output(port.ofport)]);
        return flows.push(Flow::new(TABLE, GENERAL, addressed(), deliver));
    }
    let mut actions = Vec::new();
    if !is_here {
        actions.push(COPIED.set());
        actions.extend(record().into_iter().chain(Stage::Elsewhere.run(TABLE)));
    }
    let is_due = |port: &&&FilteredPort| is_here || !gets_unknown_unicast(policy, port);
    let due: Vec<_> = ports.iter().filter(is_due).map(|port| port.ofport).collect();
    actions.extend(holders.copy(Audience::Holders(mac), |port| due.contains(&port), flows));
    flows.push(Flow::new(TABLE, GENERAL, addressed(), actions));
}

/// Whether a port may use any address, and so is sent every port's frames for unknown ones.
fn gets_unknown_unicast(policy: &Policy, port: &FilteredPort) -> bool {
    let is_direct = policy.settings().explicitly_egress_direct && port.uplink.is_some();
    is_open(port) && !is_direct
}

fn located(vlan: LocalVlan) -> Match {
    Stage::Located.matches().with(REG_VLAN, vlan)
}
