//! Random changes to a cloud that stays small, so that addresses, VLANs and zones are soon reused.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::fixture::{self, BEACON, FIRST_SERIAL, PROBED_PORTS, STEADY, is_anchor};
use super::{Layout, pick};
use crate::model::{
    Action, Attachment, Direction, Family, GUEST_ADDRESSES, GroupId, Guest, GuestId, HOSTS, HostId,
    Model, Network, NetworkId, NetworkType, Operation, Peer, Protocol, QosId, Role, Router, Rule,
    Share, address, beside,
};

/// These two are beyond the fixture's.
const MAX_NETWORKS: usize = 2;
const MAX_GUESTS: usize = 8;
const MAX_RULES: usize = 26;
const GROUPS: [GroupId; 3] = [GroupId(1), GroupId(2), GroupId(3)];
const QOS_POLICIES: [QosId; 2] = [QosId(1), QosId(2)];

/// Makes one or more actions, or none if the cloud has no room or no subject for them.
type Move = fn(&mut Churn) -> Option<()>;

/// Each kind of move, and how many of it a deck holds.
const MOVES: [(&str, usize, Move); 27] = [
    ("add-network", 1, Churn::add_network),
    ("remove-network", 1, Churn::remove_network),
    ("name-server", 1, Churn::set_nameserver),
    ("add-guest", 2, Churn::add_guest),
    ("remove-guest", 1, Churn::remove_guest),
    ("admin-state", 2, Churn::toggle_port),
    ("groups", 3, Churn::set_groups),
    ("boot-file", 1, Churn::set_boot_file),
    ("add-rule", 3, Churn::add_rule),
    ("remove-rule", 2, Churn::remove_rule),
    ("port-security", 2, Churn::toggle_security),
    ("move-address", 2, Churn::move_address),
    ("remove-pair", 1, Churn::remove_pair),
    ("subport", 2, Churn::change_trunk),
    ("qos-policy", 2, Churn::set_qos),
    ("qos-rule", 1, Churn::set_mark),
    ("log", 1, Churn::toggle_logging),
    (FLOATING_IP, 3, Churn::toggle_floating_ip),
    (LOCAL_IP, 2, Churn::move_local_ip),
    ("hard-reboot", 1, |churn| churn.operate(|_| Operation::HardReboot)),
    ("stop", 1, |churn| churn.operate(|_| Operation::StopAndStart)),
    ("reattach", 1, |churn| churn.operate(|_| Operation::Reattach)),
    ("abort-migration", 1, |churn| churn.operate(Operation::AbortMigration)),
    ("migrate", 2, |churn| churn.operate(Operation::Migrate)),
    ("resize", 1, |churn| churn.operate(Operation::Resize)),
    ("evacuate", 1, |churn| churn.operate(Operation::Evacuate)),
    ("shelve", 1, |churn| churn.operate(Operation::ShelveAndUnshelve)),
];
const FLOATING_IP: &str = "floating-ip";
const LOCAL_IP: &str = "local-ip";

pub(super) fn kinds(layout: Layout) -> impl Iterator<Item = String> {
    let is_possible = move |kind: &&str| match *kind {
        FLOATING_IP => layout.router.is_some(),
        LOCAL_IP => layout.has_services,
        _ => true,
    };
    MOVES.iter().map(|&(kind, ..)| kind).filter(is_possible).map(String::from)
}

pub(super) struct Churn {
    rng: Rng,
    model: Model,
    /// The moves of the chosen kinds, and those of them that are still to be made.
    pack: Vec<(&'static str, Move)>,
    deck: Vec<(&'static str, Move)>,
    /// The last number given to a network, a guest or a boot file.
    serial: u16,
    actions: Vec<Action>,
}

impl Churn {
    pub(super) fn new(rng: Rng, kinds: &BTreeSet<String>) -> Self {
        let chosen = MOVES.iter().filter(|(kind, ..)| kinds.contains(*kind));
        let pack = chosen.flat_map(|&(kind, count, make)| vec![(kind, make); count]).collect();
        let (model, deck, actions) = Default::default();
        Self { rng, model, pack, deck, serial: FIRST_SERIAL - 1, actions }
    }

    /// The fixture, and something for the moves to work on.
    pub(super) fn build(&mut self, router: Option<Router>) -> Vec<Action> {
        let fixed = fixture::actions(router).into_iter().chain(GROUPS.map(Action::AddGroup));
        fixed.for_each(|action| self.act(action));
        for _ in 0..10 {
            self.add_rule();
        }
        self.add_network();
        self.add_guest();
        for anchor in [0, 2, 4].map(GuestId) {
            let groups = self.groups_for(anchor);
            self.act(Action::SetGroups(anchor, groups));
        }
        std::mem::take(&mut self.actions)
    }

    /// Makes the next move that can be made, and names its kind.
    pub(super) fn play(&mut self) -> (Option<&'static str>, Vec<Action>) {
        let kind = self.deal().or_else(|| {
            // What could not be made stays on top, so that it is made as soon as it can be.
            let mut fresh = self.pack.clone();
            fresh.retain(|(kind, _)| self.deck.iter().all(|(left, _)| left != kind));
            self.rng.shuffle(&mut fresh);
            self.deck.extend(fresh);
            self.make_way();
            self.deal()
        });
        (kind, std::mem::take(&mut self.actions))
    }

    fn deal(&mut self) -> Option<&'static str> {
        let index = self.deck.clone().into_iter().position(|(_, make)| make(self).is_some())?;
        Some(self.deck.remove(index).0)
    }

    /// Few kinds may have been chosen, and they may have used up their subjects or their room.
    fn make_way(&mut self) {
        if self.pack.is_empty() {
            return;
        }
        match self.model.guests.keys().filter(|&&id| !is_anchor(id)).count() {
            0 | 1 => drop(self.add_network().or_else(|| self.add_guest())),
            MAX_GUESTS.. => drop(self.remove_guest()),
            _ => {}
        }
    }

    pub(super) fn toggle_beacon(&mut self) -> Vec<Action> {
        let is_lit = self.model.rules.contains(&BEACON);
        self.act(if is_lit { Action::RemoveRule(BEACON) } else { Action::AddRule(BEACON) });
        std::mem::take(&mut self.actions)
    }

    fn add_network(&mut self) -> Option<()> {
        use NetworkType::{Geneve, Gre, Vlan, Vxlan};
        (self.model.networks.range(NetworkId(FIRST_SERIAL)..).count() < MAX_NETWORKS)
            .then_some(())?;
        let (id, mut hosts) = (NetworkId(self.next_serial()), HOSTS);
        self.rng.shuffle(&mut hosts);
        let kind = pick(&mut self.rng, [Vlan, Vxlan, Gre, Geneve]);
        let network = Network {
            kind,
            role: Role::Isolated,
            subnet: address(0),
            dhcp_hosts: hosts[..2].into(),
            nameserver: address(200),
        };
        self.act(Action::AddNetwork(id, network));
        for _ in 0..2 {
            self.add_guest_on(id, Attachment::Plain);
        }
        Some(())
    }

    fn remove_network(&mut self) -> Option<()> {
        let network = self.some_network(|id, _| id.0 >= FIRST_SERIAL)?;
        while let Some(guest) = self.some_guest(|_, guest| guest.network == network) {
            self.remove(guest);
        }
        self.act(Action::RemoveNetwork(network));
        Some(())
    }

    fn set_nameserver(&mut self) -> Option<()> {
        let network = self.some_network(|_, network| !network.dhcp_hosts.is_empty())?;
        let [.., last] = self.model.networks[&network].nameserver.octets();
        self.act(Action::SetNameserver(network, address(200 + (last + 1) % 50)));
        Some(())
    }

    fn add_guest(&mut self) -> Option<()> {
        self.add_guest_anywhere(Attachment::Plain).map(drop)
    }

    fn add_guest_anywhere(&mut self, attachment: Attachment) -> Option<GuestId> {
        let network = self.some_network(|_, network| network.role != Role::External)?;
        self.add_guest_on(network, attachment)
    }

    fn add_guest_on(&mut self, network: NetworkId, attachment: Attachment) -> Option<GuestId> {
        (self.model.guests.range(GuestId(FIRST_SERIAL)..).count() < MAX_GUESTS).then_some(())?;
        let all = GUEST_ADDRESSES.map(|last| beside(self.model.networks[&network].subnet, last));
        let ip =
            self.rng.choice(Vec::from_iter(all.filter(|&ip| self.model.is_free(network, ip))))?;
        let id = GuestId(self.next_serial());
        let host = match attachment {
            Attachment::SubportOf(parent) => self.model.guests[&parent].host,
            Attachment::Plain | Attachment::TrunkParent => pick(&mut self.rng, HOSTS),
        };
        let guest = Guest { attachment, ..Guest::new(network, host, ip, self.groups_for(id)) };
        self.act(Action::AddGuest(id, guest));
        Some(id)
    }

    /// There is one trunk at a time, with up to two subports.
    fn change_trunk(&mut self) -> Option<()> {
        let parent = self.some_guest(|_, guest| guest.attachment == Attachment::TrunkParent);
        let parent = parent.or_else(|| self.add_guest_anywhere(Attachment::TrunkParent))?;
        match self.model.subports(parent)[..] {
            [oldest, _] => self.remove(oldest),
            _ => drop(self.add_guest_anywhere(Attachment::SubportOf(parent))?),
        }
        Some(())
    }

    fn remove_guest(&mut self) -> Option<()> {
        self.some_guest(|id, _| !is_anchor(id)).map(|guest| self.remove(guest))
    }

    fn remove(&mut self, guest: GuestId) {
        self.model.subports(guest).into_iter().for_each(|subport| self.remove(subport));
        if self.model.guests[&guest].has_floating_ip {
            self.act(Action::SetFloatingIp(guest, false));
        }
        if self.model.guests[&guest].has_local_ip {
            self.act(Action::SetLocalIp(guest, false));
        }
        let unplug_first = self.rng.bool();
        self.act(Action::RemoveGuest { guest, unplug_first });
    }

    /// At most one port is disabled at a time.
    fn toggle_port(&mut self) -> Option<()> {
        let disabled = self.some_guest(|_, guest| !guest.is_enabled);
        let id = disabled.or_else(|| {
            self.some_guest(|id, guest| {
                !is_anchor(id) && guest.attachment != Attachment::TrunkParent
            })
        })?;
        self.act(Action::SetEnabled(id, disabled.is_some()));
        Some(())
    }

    fn set_groups(&mut self) -> Option<()> {
        let id = self.some_guest(|_, guest| guest.groups.is_some())?;
        let groups = self.groups_for(id);
        (groups != self.model.guests[&id].groups).then(|| self.act(Action::SetGroups(id, groups)))
    }

    fn set_boot_file(&mut self) -> Option<()> {
        let id = self.some_guest(|_, _| true)?;
        let is_cleared = self.model.guests[&id].boot_file.is_some() && self.rng.bool();
        let name = (!is_cleared).then(|| format!("boot{}.ipxe", self.next_serial()));
        self.act(Action::SetBootFile(id, name));
        Some(())
    }

    /// At most one port is without security at a time.
    fn toggle_security(&mut self) -> Option<()> {
        let action = match self.some_guest(|_, guest| guest.groups.is_none()) {
            Some(id) => Action::SetGroups(id, self.groups_for(id)),
            None => {
                let id = self.some_guest(|id, it| !is_anchor(id) && it.share == Share::None)?;
                Action::SetGroups(id, None)
            }
        };
        self.act(action);
        Some(())
    }

    /// Moves a shared address, on a network where one is in use if there is any.
    fn move_address(&mut self) -> Option<()> {
        let sharer = self.some_guest(|_, guest| guest.share != Share::None);
        let network = sharer.map(|id| self.model.guests[&id].network);
        let id = self.some_guest(|_, guest| {
            network.is_none_or(|network| guest.network == network)
                && guest.groups.is_some()
                && guest.share != Share::Holder
        })?;
        if self.model.guests[&id].share == Share::None {
            self.act(Action::SetPair(id, true));
        }
        self.act(Action::Claim(id));
        Some(())
    }

    fn remove_pair(&mut self) -> Option<()> {
        let sharer = self.some_guest(|_, guest| guest.share != Share::None);
        let id = sharer.or_else(|| {
            self.move_address()?;
            self.some_guest(|_, guest| guest.share != Share::None)
        })?;
        self.act(Action::SetPair(id, false));
        Some(())
    }

    fn set_qos(&mut self) -> Option<()> {
        let (id, qos) = (self.some_guest(|_, _| true)?, pick(&mut self.rng, QOS_POLICIES));
        if !self.model.marks.contains_key(&qos) {
            self.remark(qos);
        }
        let holder = self.some_guest(|_, guest| guest.qos == Some(qos)).filter(|_| self.rng.bool());
        let is_kept = holder.is_none() && self.model.guests[&id].qos != Some(qos);
        self.act(Action::SetQos(holder.unwrap_or(id), is_kept.then_some(qos)));
        Some(())
    }

    fn set_mark(&mut self) -> Option<()> {
        let qos = pick(&mut self.rng, QOS_POLICIES);
        self.remark(qos);
        Some(())
    }

    /// The API takes only some marks, such as the even ones from 8 to 40.
    fn remark(&mut self, qos: QosId) {
        let marks = (8..=40).step_by(2).filter(|mark| self.model.marks.get(&qos) != Some(mark));
        let mark = self.rng.choice(Vec::from_iter(marks)).expect("another mark");
        self.act(Action::SetMark(qos, mark));
    }

    fn toggle_logging(&mut self) -> Option<()> {
        self.act(Action::SetLogging(!self.model.is_logging));
        Some(())
    }

    fn toggle_floating_ip(&mut self) -> Option<()> {
        let network = self.some_network(|_, network| network.role == Role::Routed)?;
        let id = self.some_guest(|_, guest| guest.network == network)?;
        self.act(Action::SetFloatingIp(id, !self.model.guests[&id].has_floating_ip));
        Some(())
    }

    /// Takes a network's local IP from its guest, and most often gives it to another. That one has a
    /// neighbour on its host, to be the client.
    fn move_local_ip(&mut self) -> Option<()> {
        let places = Vec::from_iter(self.model.guests.values().map(|it| (it.network, it.host)));
        let id = self.some_guest(|_, guest| {
            guest.parent().is_none()
                && places.iter().filter(|&&it| it == (guest.network, guest.host)).count() > 1
        })?;
        let holder = self.model.local_ip_holder(self.model.guests[&id].network);
        holder.into_iter().for_each(|holder| self.act(Action::SetLocalIp(holder, false)));
        if holder != Some(id) {
            self.act(Action::SetLocalIp(id, true));
        }
        Some(())
    }

    fn operate(&mut self, operation: fn(HostId) -> Operation) -> Option<()> {
        let id =
            self.some_guest(|id, it| !is_anchor(id) && it.is_enabled && it.parent().is_none())?;
        let others = HOSTS.into_iter().filter(|&host| host != self.model.guests[&id].host);
        let host = self.rng.choice(Vec::from_iter(others))?;
        self.act(Action::Nova(id, operation(host)));
        Some(())
    }

    fn add_rule(&mut self) -> Option<()> {
        use Direction::{Egress, Ingress};
        use Protocol::{Tcp, Udp};
        let rng = &mut self.rng;
        let prefix = Peer::Prefix(address(pick(rng, [16, 20, 24])), rng.u8(30..=32));
        let remotes = [Peer::Group(pick(rng, GROUPS)), Peer::Group(STEADY)];
        let ends = [rng.u16(PROBED_PORTS), rng.u16(PROBED_PORTS)];
        let rule = Rule {
            group: pick(rng, GROUPS),
            direction: pick(rng, [Ingress, Ingress, Egress]),
            family: pick(rng, [Family::V4, Family::V4, Family::V6]),
            protocol: pick(rng, [Udp, Udp, Tcp]),
            ports: (ends[0].min(ends[1]), ends[0].max(ends[1])),
            peer: pick(rng, [Peer::Any, Peer::Any, prefix, remotes[0], remotes[0], remotes[1]]),
        };
        (self.model.rules.len() < MAX_RULES && !self.model.rules.contains(&rule))
            .then(|| self.act(Action::AddRule(rule)))
    }

    fn remove_rule(&mut self) -> Option<()> {
        let rules = self.model.rules.iter().copied().filter(|rule| rule.group != STEADY);
        let rule = self.rng.choice(Vec::from_iter(rules))?;
        self.act(Action::RemoveRule(rule));
        Some(())
    }

    fn groups_for(&mut self, guest: GuestId) -> Option<BTreeSet<GroupId>> {
        let groups = GROUPS.into_iter().chain([STEADY]).filter(|_| self.rng.bool());
        Some(groups.chain(is_anchor(guest).then_some(STEADY)).collect())
    }

    fn some_network(&mut self, fits: fn(NetworkId, &Network) -> bool) -> Option<NetworkId> {
        let fitting = self.model.networks.iter().filter(|&(&id, network)| fits(id, network));
        self.rng.choice(Vec::from_iter(fitting.map(|(&id, _)| id)))
    }

    /// Never the guest on the external network, which stands for the world outside.
    fn some_guest(&mut self, fits: impl Fn(GuestId, &Guest) -> bool) -> Option<GuestId> {
        let inside =
            self.model.guests.iter().filter(|(_, it)| self.model.role(it) != Role::External);
        let fitting = inside.filter(|&(&id, guest)| fits(id, guest));
        self.rng.choice(Vec::from_iter(fitting.map(|(&id, _)| id)))
    }

    fn next_serial(&mut self) -> u16 {
        self.serial = self.serial.checked_add(1).expect("a run shorter than a week");
        self.serial
    }

    fn act(&mut self, action: Action) {
        self.model.apply(&action);
        self.actions.push(action);
    }
}
