//! The probes that guests send, and what should come of each.

use std::collections::BTreeSet;

use crate::clock::Moment;
use crate::model::Family::{V4, V6};
use crate::model::Protocol::{Tcp, Udp};
use crate::model::{Attachment, GuestId, HostId, Role, Share};
use crate::oracle::{Policy, Probe, Service, Target};
use crate::plan::fixture::{BEACON_PORT, PROBED_PORTS, STREAMS};

const LOW: u16 = *PROBED_PORTS.start();
const HIGH: u16 = *PROBED_PORTS.end();
const OVER_IPV4: [Service; 3] =
    [Service::Ip(V4, Udp, LOW), Service::Ip(V4, Udp, HIGH), Service::Ip(V4, Tcp, LOW)];
const OVER_IPV6: [Service; 2] = [Service::Ip(V6, Udp, LOW), Service::Ip(V6, Tcp, HIGH)];
const TO_EVERYONE: [Service; 4] = [Service::Arp, Service::Forgery, OVER_IPV4[0], OVER_IPV6[0]];

/// Something that came of a probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Effect {
    /// A guest that it was meant for heard it, with this DSCP mark.
    Heard(GuestId, u8),
    /// That guest's answer came back.
    Answered(GuestId),
}

impl Effect {
    pub(crate) fn guest(self) -> GuestId {
        let (Self::Heard(guest, _) | Self::Answered(guest)) = self;
        guest
    }
}

/// One sending of a probe.
#[derive(Clone, Debug)]
pub(crate) struct Attempt {
    pub(crate) probe: Probe,
    pub(crate) host: HostId,
    pub(crate) sent: Moment,
    pub(crate) effects: BTreeSet<Effect>,
}

pub(crate) fn effects(policy: &Policy, probe: Probe) -> BTreeSet<Effect> {
    let of_guest = |guest| {
        let answer = policy.is_answered(probe).then_some(Effect::Answered(guest));
        answer.into_iter().chain([Effect::Heard(guest, policy.mark(probe))])
    };
    policy.audience(probe).into_iter().flat_map(of_guest).collect()
}

/// A *sweep*: each guest floods its network, tries each neighbour and whatever the router leads to,
/// and tries one stranger.
pub(super) fn sweep(policy: &Policy) -> Vec<Probe> {
    let model = policy.model();
    let service = Service::Ip(V4, Udp, BEACON_PORT);
    let beacons = STREAMS.map(|(from, to)| Probe { from, target: Target::Guest(to), service });
    let mut probes = Vec::from(beacons);
    for (&from, guest) in &model.guests {
        let mut add = |target, services: &[Service]| {
            probes.extend(services.iter().map(|&service| Probe { from, target, service }));
        };
        add(Target::Everyone, &TO_EVERYONE);
        // Only port security keeps a guest without the pair from taking the address.
        let claims = guest.share != Share::Standby && guest.groups.is_some();
        if claims {
            add(Target::Everyone, &[Service::Claim]);
        }
        // A trunk's own bridge learns the forged source, and then drops that guest's frames to it.
        let misleads_its_bridge = claims && guest.attachment != Attachment::Plain;
        if !misleads_its_bridge && model.holder(guest.network).is_some_and(|it| it != from) {
            add(Target::Shared, &OVER_IPV4);
        }
        let mut stranger = None;
        for (&to, other) in model.guests.range(from..).skip(1).chain(model.guests.range(..from)) {
            let target = Target::Guest(to);
            if other.network == guest.network {
                add(target, &OVER_IPV4);
                add(target, &OVER_IPV6);
            } else if policy.is_routed(Probe { from, target, service }) {
                add(target, &OVER_IPV4);
            } else if (model.role(guest), model.role(other)) == (Role::External, Role::Routed) {
                add(Target::FloatingIp(to), &OVER_IPV4);
            } else {
                stranger.get_or_insert(target);
            }
        }
        stranger.into_iter().for_each(|target| add(target, &[OVER_IPV4[0], OVER_IPV6[0]]));
    }
    probes
}
