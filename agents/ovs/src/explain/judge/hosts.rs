//! Where a port is, whether it works there, and the way from one host to another.

use std::net::IpAddr;

use agent_pipeline::firewall::Frame;
use agent_rpc::plugin::AgentRecord;
use agent_rpc::plugin::routers::{DISTRIBUTED_OWNER, ROUTER_OWNERS};
use agent_rpc::resources::{Port, PortStatus, Segment};
use neutron_types::{NetworkType, PortId};

use super::{Goal, Leg, Need, Origin, Place, Plugged, Stage, Step, Stop, Walk};
use crate::uplinks::LinkFaults;

impl<'a> Walk<'a> {
    pub(super) fn plug(&self, id: PortId) -> Option<&Plugged<'a>> {
        self.plugged.iter().find(|plugged| plugged.id == id)
    }

    /// The ports that are at work on this host, or should be.
    pub(super) fn local_ports(&self) -> impl Iterator<Item = &'a Port> {
        let here = self.plugged.iter().filter(|plugged| self.is_at_home(plugged));
        here.filter_map(|plugged| plugged.record)
    }

    pub(super) fn is_here(&self, port: &Port) -> bool {
        self.host_of(port) == self.local.name()
    }

    /// The host at which a port sends and receives. An unbound port's has no name.
    pub(super) fn host_of<'b>(&self, port: &'b Port) -> &'b str
    where
        'a: 'b,
    {
        match self.plug(port.id).is_some_and(|plugged| self.is_at_home(plugged)) {
            true => self.local.name(),
            false => bound_host(port),
        }
    }

    /// A migrating guest and a standby router are plugged here, but are at work elsewhere.
    fn is_at_home(&self, plugged: &Plugged<'_>) -> bool {
        plugged.record.is_none_or(|port| {
            ["", self.local.name()].contains(&bound_host(port))
                || plugged.fault.is_none() && !port.is_compute() && !is_router(port)
        })
    }

    /// Drops the packet at a VIF of this host that carries nothing.
    pub(super) fn check_plug(&self, id: PortId) -> Result<(), Stop> {
        match self.plug(id).filter(|plugged| self.is_at_home(plugged)) {
            Some(Plugged { fault: Some(fault), interface, .. }) => {
                Err(Stop::drop(Stage::Port, format!("port {id} ({interface}) is {fault}")))
            }
            _ => Ok(()),
        }
    }

    /// Drops the packet at a port that carries nothing on `host`.
    pub(super) fn check_port(&mut self, port: &Port, host: &str) -> Result<(), Stop> {
        let id = port.id;
        let dead = |why: &str| Err(Stop::drop(Stage::Port, format!("port {id} {why}")));
        if host == self.local.name() && self.plug(id).is_some() {
            return self.check_plug(id);
        }
        let binding = match is_distributed(port) {
            true => port.distributed_bindings.iter().find(|binding| binding.host == host),
            false => port.active_binding(),
        };
        let binding = binding.filter(|it| !matches!(&*it.vif_type, "unbound" | "binding_failed"));
        let Some(binding) = binding.filter(|_| port.admin_state_up) else {
            return dead(if port.admin_state_up {
                "is not bound"
            } else {
                "is administratively down"
            });
        };
        if !matches!(&*binding.vif_type, "ovs" | "vhostuser") {
            let kind = &binding.vif_type;
            return Err(Stop::Unknown(format!("port {id}, which is plugged as {kind:?}")));
        }
        match port.status {
            _ if host == self.local.name() => {
                return dead("is bound to this host, but not plugged");
            }
            _ if !binding.active => return dead(&format!("is not up on host {host}")),
            PortStatus::Active => {}
            PortStatus::Build => self.account.miss(format!("whether port {id} is wired yet")),
            _ => return dead(&format!("is down in Neutron: it is not wired on host {host}")),
        }
        self.agent(host).map(drop)
    }

    /// Another host's OVS agent. What its switch does is known only while that is alive.
    pub(super) fn agent(&mut self, host: &str) -> Result<Option<&'a AgentRecord>, Stop> {
        let pulled = self.ask(Need::Agent(host.into()));
        let Some(pulled) = self.tolerate(pulled)? else { return Ok(None) };
        if !pulled.agent.as_ref().is_some_and(|agent| agent.is_alive) {
            self.account.miss(format!("the switch of host {host}, whose agent does not report"));
        }
        Ok(pulled.agent.as_ref())
    }

    /// Takes the packet from one place to another on the network of the port `on`.
    pub(super) fn cross(&mut self, on: &Port, from: Place<'_>, to: Place<'_>) -> Result<(), Stop> {
        if from == to || from == Place::Unknown {
            return Ok(());
        }
        let (network, here) = (on.network_id, Place::Host(self.local.name()));
        let cut = |why: String| Err(Stop::drop(Stage::Network, format!("network {network} {why}")));
        let segment = self.segment_of(on);
        if segment.is_some_and(|segment| segment.network_type == NetworkType::Local) {
            return cut("is local, and never leaves its host".into());
        }
        let exit = self.local.exit(network).filter(|_| from == here || to == here);
        if let Some(cause) = exit.as_ref().and_then(|exit| exit.obstacle.as_ref()) {
            return cut(format!("is cut off on this host: {cause}"));
        }
        for place in [from, to].into_iter().filter(|&place| place != here) {
            let Place::Host(host) = place else { continue };
            let Some(agent) = self.agent(host)? else { continue };
            let mut faults = LinkFaults::reported_in(&agent.configurations);
            let fault = segment.and_then(|segment| match &segment.physical_network {
                Some(physical) => faults.uplinks.remove(physical),
                None => faults.underlay,
            });
            if let Some(cause) = fault.filter(|_| agent.is_alive) {
                return cut(format!("is cut off on host {host}: {cause}"));
            }
            if let Some((peers, far)) =
                exit.as_ref().and_then(|it| it.peers.as_ref()).zip(endpoint(agent))
                && !peers.contains(&far)
            {
                return cut(format!("has no tunnel between this host and host {host} ({far})"));
            }
        }
        let text = format!("from {} to {} on network {network}", name(from), name(to));
        let mut step = Step { text, ..Step::default() };
        if let Some(exit) = exit {
            step.details.push(format!("here, {}", exit.description));
            step.details
                .extend(exit.misfit.map(|cause| format!("large packets are lost: {cause}")));
        }
        self.account.steps.push(step);
        Ok(())
    }

    pub(super) fn segment_of<'b>(&self, port: &'b Port) -> Option<&'b Segment>
    where
        'a: 'b,
    {
        port.segment(self.host_of(port))
    }

    /// Notes the part of a frame's way that lies in this host's switch, if any does. `target` is a
    /// port on the network, and the receiver unless the frame goes to the wire. `arrives` says
    /// whether the receiver's switch is to deliver it.
    pub(super) fn note_leg(
        &mut self,
        origin: Origin<'a>,
        (target, to): (&Port, Place<'_>),
        frame: Frame,
        arrives: bool,
    ) -> Result<(), Stop> {
        let (network, here) = (target.network_id, Place::Host(self.local.name()));
        let entry = match origin.place {
            place if place == here => origin.port.and_then(|it| self.plug(it.id)?.entry.clone()),
            // Between hosts, a distributed router's frames have another source than its own.
            _ if to != here
                || origin.port.is_none_or(is_distributed) && origin.place != Place::Wire =>
            {
                None
            }
            Place::Host(host) => self.local.inlet(network, self.agent(host)?.and_then(endpoint)),
            Place::Wire => self.local.inlet(network, None),
            Place::Unknown => None,
        };
        let goal = match to == here {
            true => (self.plug(target.id).filter(|plugged| plugged.entry.is_some()))
                .map(|plugged| Goal::Interface(plugged.interface.into())),
            false => self.local.exit(network).and_then(|exit| exit.bridge).map(Goal::Uplink),
        };
        if let Some((entry, goal)) = entry.zip(goal) {
            self.account.legs.push(Leg { entry, frame, goal, passes: arrives || to != here });
        }
        Ok(())
    }
}

fn name(place: Place<'_>) -> String {
    match place {
        Place::Host(host) => format!("host {host}"),
        Place::Wire | Place::Unknown => "the physical network".into(),
    }
}

fn endpoint(agent: &AgentRecord) -> Option<IpAddr> {
    agent.configurations["tunneling_ip"].as_str()?.parse().ok()
}

pub(super) fn bound_host(port: &Port) -> &str {
    port.active_binding().map_or("", |binding| &binding.host)
}

pub(super) fn has_address(port: &Port, address: IpAddr) -> bool {
    port.fixed_ips.iter().any(|fixed| fixed.ip == address)
}

pub(super) fn is_router(port: &Port) -> bool {
    ROUTER_OWNERS.contains(&port.device_owner.as_str())
}

pub(super) fn is_distributed(port: &Port) -> bool {
    port.device_owner == DISTRIBUTED_OWNER
}

/// Whether it only reserves a floating IP's address.
pub(super) fn is_floating(port: &Port) -> bool {
    port.device_owner == "network:floatingip"
}

/// Whether it is bound to a flat or VLAN segment.
pub(super) fn is_physical(port: &Port) -> bool {
    port.levels.iter().flat_map(|level| &level.segment).any(|it| it.physical_network.is_some())
}
