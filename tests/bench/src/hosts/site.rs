//! The real part of the cloud: the controller, and one host with our agent.

use std::time::{Duration, Instant};

use neutron_lab::{Agent, Cloud, Controller, Ini, Network, Vm, id};
use serde_json::json;

use super::board::MARK;
use super::fleet::Fleet;
use crate::subject::Subject;
use crate::timing::{first_datagram, when};
use crate::usage;

pub(super) struct Site {
    network: Network,
    /// A guest that admits every datagram.
    peer: Vm,
    subject: Subject,
}

/// How long after `ovs-vsctl add-port` a guest's first datagram arrived, and its port was ACTIVE.
pub(super) struct Plug {
    pub(super) forwarding: Duration,
    pub(super) active: Duration,
}

/// The CPU time of each of [`Cpu::PARTS`].
#[derive(Clone, Copy)]
pub(super) struct Cpu([Duration; 3]);

impl Cpu {
    const PARTS: [&str; 3] = ["broker CPU", "server CPU", "simulator CPU"];

    pub(super) fn since(self, earlier: Self) -> Self {
        Self(std::array::from_fn(|part| self.0[part].saturating_sub(earlier.0[part])))
    }

    pub(super) fn parts(self) -> impl Iterator<Item = (&'static str, Duration)> {
        Self::PARTS.into_iter().zip(self.0)
    }
}

impl Site {
    pub(super) fn boot(agent_down_time: Duration) -> Self {
        let server = Ini::new().set("DEFAULT", "service_plugins", "router,trunk");
        let server = server.set("ml2_type_vlan", "network_vlan_ranges", "physnet1-0:1:4000");
        let server = server.set("DEFAULT", "agent_down_time", agent_down_time.as_secs().max(75));
        let options = Ini::new().set("securitygroup", "firewall_driver", "openvswitch");
        let subject = Subject::boot_with(Agent::Ovs, &server, |_| {
            options.set("agent", "tunnel_types", "vxlan")
        });
        let (host, cloud) = (&subject.host, subject.cloud());
        let network = cloud.network("vxlan", "10.1.0.0/22");
        let open = cloud.create("security_group", json!({"name": "open"}));
        let rule = json!({"security_group_id": id(&open), "direction": "ingress"});
        cloud.create("security_group_rule", rule);
        let peer = host.boot_vm(&network, json!({"security_groups": [id(&open)]}));
        Self { network, peer, subject }
    }

    pub(super) fn cloud(&self) -> &Cloud {
        self.subject.cloud()
    }

    pub(super) fn agent_log(&self) -> String {
        self.subject.host.log(Agent::Ovs.name())
    }

    pub(super) fn queues(&self) -> f64 {
        let count = self.cloud().controller().rabbitmqctl("eval 'rabbit_amqqueue:count().'");
        count.parse().expect("a count of queues")
    }

    pub(super) fn broker_memory(&self) -> f64 {
        usage::memory(self.cloud().controller(), Controller::BROKER)
    }

    /// The server's includes its API's and its database's.
    pub(super) fn cpu(&self) -> Cpu {
        let of = |daemon| usage::cpu(self.cloud().controller(), daemon);
        let server = [Controller::API, Controller::RPC, Controller::DATABASE].map(of);
        Cpu([of(Controller::BROKER), server.into_iter().sum(), usage::own_cpu()])
    }

    /// Plugs a port as soon as it is made. Its group is new, so the agent must ask the server first.
    pub(super) fn plug(&self) -> Plug {
        let cloud = self.cloud();
        let group = cloud.create("security_group", json!({"name": "new"}));
        let vm = self.subject.host.vm(&self.network, json!({"security_groups": [id(&group)]}));
        assert_eq!(vm.port()["binding:vif_type"], "ovs", "the server takes the agent for dead");
        let stream = vm.probe(&self.peer).stream_every(Duration::from_millis(10));
        let start = Instant::now();
        vm.plug();
        let forwarding = first_datagram(&stream, start);
        drop(stream);
        let is_active = || cloud.status(vm.id()) == "ACTIVE";
        let active = when("a port to be ACTIVE", Duration::from_millis(200), is_active) - start;
        Plug { forwarding, active }
    }

    /// From the request that changes a port to its push's arrival at the last simulated host.
    pub(super) fn change_port(&self, fleet: &Fleet) -> Duration {
        let (mark, start) = (format!("{MARK}{}", fastrand::u64(..)), Instant::now());
        self.cloud().update("port", &fleet.port.to_string(), json!({"device_id": mark}));
        let heard = || fleet.board.heard_by_all(&mark);
        when("every host to hear of a change", Duration::from_millis(20), || heard().is_some());
        heard().expect("a time") - start
    }
}
