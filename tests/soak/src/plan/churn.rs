//! Random changes to a cloud that stays small, so that addresses, VLANs and zones are soon reused.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::fixture::{self, BEACON, PROBED_PORTS, STEADY, is_anchor};
use super::pick;
use crate::model::{
    Action, Direction, GroupId, Guest, GuestId, HOSTS, Model, Network, NetworkId, NetworkType,
    Peer, Protocol, Rule, address,
};

const MAX_NETWORKS: usize = 4;
const MAX_GUESTS: usize = 15;
const MAX_RULES: usize = 16;
const GROUPS: [GroupId; 3] = [GroupId(1), GroupId(2), GroupId(3)];

/// Makes one or more actions, or none if the cloud has no room or no subject for them.
type Move = fn(&mut Churn) -> Option<()>;

/// Each kind of move, and how many of it a deck holds.
const MOVES: [(&str, usize, Move); 11] = [
    ("add network", 1, Churn::add_network),
    ("remove network", 1, Churn::remove_network),
    ("set name server", 1, Churn::set_nameserver),
    ("add guest", 2, Churn::add_guest),
    ("remove guest", 1, Churn::remove_guest),
    ("disable or enable port", 2, Churn::toggle_port),
    ("set groups", 3, Churn::set_groups),
    ("set boot file", 1, Churn::set_boot_file),
    ("migrate", 2, Churn::migrate),
    ("add rule", 3, Churn::add_rule),
    ("remove rule", 2, Churn::remove_rule),
];

pub(super) fn kinds() -> impl Iterator<Item = String> {
    MOVES.iter().map(|(kind, ..)| kind.to_string())
}

pub(super) struct Churn {
    rng: Rng,
    model: Model,
    deck: Vec<(&'static str, Move)>,
    /// The last number given to a network, a guest or a boot file.
    serial: u16,
    actions: Vec<Action>,
}

impl Churn {
    pub(super) fn new(rng: Rng) -> Self {
        Self { rng, model: Model::default(), deck: Vec::new(), serial: 9, actions: Vec::new() }
    }

    /// The fixture, and something for each kind of move to work on.
    pub(super) fn build(&mut self) -> Vec<Action> {
        let fixed = fixture::actions().into_iter().chain(GROUPS.map(Action::AddGroup));
        fixed.for_each(|action| self.act(action));
        for _ in 0..8 {
            self.add_rule();
        }
        self.add_network();
        self.add_guest();
        std::mem::take(&mut self.actions)
    }

    /// Makes the next move that can be made, and names its kind.
    pub(super) fn play(&mut self) -> (String, Vec<Action>) {
        loop {
            for (index, (kind, make)) in self.deck.clone().into_iter().enumerate() {
                if make(self).is_some() {
                    self.deck.remove(index);
                    return (kind.into(), std::mem::take(&mut self.actions));
                }
            }
            self.deck = MOVES.iter().flat_map(|&(kind, n, make)| vec![(kind, make); n]).collect();
            self.rng.shuffle(&mut self.deck);
        }
    }

    pub(super) fn toggle_beacon(&mut self) -> Vec<Action> {
        let is_lit = self.model.rules.contains(&BEACON);
        self.act(if is_lit { Action::RemoveRule(BEACON) } else { Action::AddRule(BEACON) });
        std::mem::take(&mut self.actions)
    }

    fn add_network(&mut self) -> Option<()> {
        use NetworkType::{Geneve, Gre, Vlan, Vxlan};
        (self.model.networks.len() < MAX_NETWORKS).then_some(())?;
        let (id, mut hosts) = (NetworkId(self.next_serial()), HOSTS);
        self.rng.shuffle(&mut hosts);
        let kind = pick(&mut self.rng, [Vlan, Vxlan, Gre, Geneve]);
        let network = Network { kind, dhcp_hosts: [hosts[0], hosts[1]], nameserver: address(200) };
        self.act(Action::AddNetwork(id, network));
        for _ in 0..2 {
            self.add_guest_on(id);
        }
        Some(())
    }

    fn remove_network(&mut self) -> Option<()> {
        let network = self.some_network(|id| !fixture::NETWORKS.contains(id))?;
        for guest in Vec::from_iter(self.model.guests_on(network)) {
            self.remove(guest);
        }
        self.act(Action::RemoveNetwork(network));
        Some(())
    }

    fn set_nameserver(&mut self) -> Option<()> {
        let network = self.some_network(|_| true)?;
        let [.., last] = self.model.networks[&network].nameserver.octets();
        self.act(Action::SetNameserver(network, address(200 + (last + 1) % 50)));
        Some(())
    }

    fn add_guest(&mut self) -> Option<()> {
        let network = self.some_network(|_| true)?;
        self.add_guest_on(network)
    }

    fn add_guest_on(&mut self, network: NetworkId) -> Option<()> {
        (self.model.guests.len() < MAX_GUESTS).then_some(())?;
        let free = (16..26).map(address).filter(|&ip| self.model.is_free(network, ip));
        let ip = self.rng.choice(Vec::from_iter(free))?;
        let (id, host) = (GuestId(self.next_serial()), pick(&mut self.rng, HOSTS));
        let groups = self.groups_for(id);
        let guest = Guest { network, host, ip, groups, is_enabled: true, boot_file: None };
        self.act(Action::AddGuest(id, guest));
        Some(())
    }

    fn remove_guest(&mut self) -> Option<()> {
        self.some_guest(|id, _| !is_anchor(id)).map(|guest| self.remove(guest))
    }

    fn remove(&mut self, guest: GuestId) {
        let unplug_first = self.rng.bool();
        self.act(Action::RemoveGuest { guest, unplug_first });
    }

    /// At most one port is disabled at a time.
    fn toggle_port(&mut self) -> Option<()> {
        let disabled = self.some_guest(|_, guest| !guest.is_enabled);
        let id = disabled.or_else(|| self.some_guest(|id, _| !is_anchor(id)))?;
        self.act(Action::SetEnabled(id, disabled.is_some()));
        Some(())
    }

    fn set_groups(&mut self) -> Option<()> {
        let id = self.some_guest(|_, _| true)?;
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

    fn migrate(&mut self) -> Option<()> {
        let id = self.some_guest(|id, guest| !is_anchor(id) && guest.is_enabled)?;
        let others = HOSTS.into_iter().filter(|&host| host != self.model.guests[&id].host);
        let host = self.rng.choice(Vec::from_iter(others))?;
        self.act(Action::Migrate(id, host));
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
            protocol: pick(rng, [Udp, Udp, Udp, Udp, Udp, Tcp]),
            ports: (ends[0].min(ends[1]), ends[0].max(ends[1])),
            peer: pick(rng, [Peer::Any, prefix, remotes[0], remotes[0], remotes[1]]),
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

    fn groups_for(&mut self, guest: GuestId) -> BTreeSet<GroupId> {
        let groups = GROUPS.into_iter().chain([STEADY]).filter(|_| self.rng.bool());
        groups.chain(is_anchor(guest).then_some(STEADY)).collect()
    }

    fn some_network(&mut self, fits: fn(&NetworkId) -> bool) -> Option<NetworkId> {
        self.rng.choice(Vec::from_iter(self.model.networks.keys().copied().filter(fits)))
    }

    fn some_guest(&mut self, fits: fn(GuestId, &Guest) -> bool) -> Option<GuestId> {
        let fitting = self.model.guests.iter().filter(|&(&id, guest)| fits(id, guest));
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
