//! A port that should carry nothing neither sends nor receives, tagged or not.

use neutron_lab::wire::tagged;
use neutron_lab::{Cloud, Guest, Host, Ini, Network, Signal, Vm, eventually};
use serde_json::json;

use crate::{AGENT, CIDR};

const DEAD_VLAN: u16 = 4095;

/// A live guest on a network with no port security, so that only a port's state can stop frames.
struct Scene {
    host: Host,
    network: Network,
    witness: Vm,
}

impl Scene {
    fn new() -> Self {
        let cloud = Cloud::attach();
        let [host] = cloud.ovs_hosts(&Ini::new());
        let open = json!({"port_security_enabled": false});
        let network = cloud.network_with("vlan", CIDR, open, json!({}));
        let witness = host.boot_vm(&network, json!({}));
        Self { host, network, witness }
    }

    fn vlan(&self) -> u16 {
        self.host.tag(self.witness.ovs_port()).unwrap()
    }

    #[track_caller]
    fn assert_alive(&self, vm: &Vm) {
        assert_eq!(self.host.tag(vm.ovs_port()), Some(self.vlan()));
        assert!(vm.floods_to(&self.witness) && self.witness.floods_to(vm));
    }

    #[track_caller]
    fn assert_dies(&self, vm: &Vm) {
        eventually("the dead VLAN", || self.host.tag(vm.ovs_port()) == Some(DEAD_VLAN));
        self.host.wait_configured();
        eventually("the port to fall deaf", || !self.witness.floods_to(vm));
        let frame = vm.broadcast();
        let hop = tagged(&frame, self.vlan());
        for frame in [tagged(&hop, DEAD_VLAN), hop, frame] {
            assert!(!vm.frame_reaches(&self.witness, &frame), "a dead port sent {frame:02x?}");
        }
    }

    /// Plugs a guest behind the agent's back. It neither hears a network nor sends into one.
    fn plug_as_a_trunk(&self, vm: &Vm) {
        self.host.signal(AGENT, Signal::SIGSTOP);
        vm.plug();
        assert!(!self.witness.floods_to(vm));
        assert!(!vm.frame_reaches(&self.witness, &tagged(&vm.broadcast(), self.vlan())));
        self.host.signal(AGENT, Signal::SIGCONT);
    }
}

#[test]
fn unknown_and_unbound_ports_are_dead_even_to_each_other() {
    let scene = Scene::new();
    let unknown = scene.host.stranger();
    let unbound = scene.host.vm(&scene.network, json!({"binding:host_id": ""}));
    for vm in [&unknown, &unbound] {
        scene.plug_as_a_trunk(vm);
        scene.assert_dies(vm);
    }
    assert!(!unknown.floods_to(&unbound));
    assert!(!unknown.frame_reaches(&unbound, &tagged(&unknown.broadcast(), DEAD_VLAN)));

    let cloud = scene.host.cloud();
    cloud.update("port", unbound.id(), json!({"binding:host_id": scene.host.name()}));
    cloud.wait_status(unbound.id(), "ACTIVE");
    scene.assert_alive(&unbound);
}

#[test]
fn a_trunk_that_is_not_neutrons_may_send_into_a_network() {
    let scene = Scene::new();
    let monitor = Guest::new(&scene.host, "monitor", "02:00:00:00:00:77");
    scene.host.connect("br-int", &monitor);
    let frame = tagged(&monitor.broadcast(), scene.vlan());
    eventually("a tagged frame", || monitor.frame_reaches(&scene.witness, &frame));
}

#[test]
fn an_admin_down_port_is_dead_until_it_is_up() {
    let scene = Scene::new();
    let cloud = scene.host.cloud();
    let vm = scene.host.vm(&scene.network, json!({"admin_state_up": false}));
    scene.plug_as_a_trunk(&vm);
    scene.assert_dies(&vm);

    cloud.update("port", vm.id(), json!({"admin_state_up": true}));
    cloud.wait_status(vm.id(), "ACTIVE");
    scene.assert_alive(&vm);

    cloud.update("port", vm.id(), json!({"admin_state_up": false}));
    cloud.wait_status(vm.id(), "DOWN");
    scene.assert_dies(&vm);
}

#[test]
fn a_port_plugged_on_the_dead_vlan_lives_until_it_is_deleted() {
    let scene = Scene::new();
    let vm = scene.host.vm(&scene.network, json!({}));
    vm.plug_isolated();
    scene.host.cloud().wait_status(vm.id(), "ACTIVE");
    scene.assert_alive(&vm);

    scene.host.cloud().delete("port", vm.id());
    scene.assert_dies(&vm);
}

#[test]
fn a_port_that_is_bound_to_another_host_is_dead_here() {
    let scene = Scene::new();
    let [other] = scene.host.cloud().ovs_hosts(&Ini::new());
    let vm = scene.host.boot_vm(&scene.network, json!({}));
    scene.assert_alive(&vm);
    scene.host.cloud().update("port", vm.id(), json!({"binding:host_id": other.name()}));
    scene.assert_dies(&vm);
}
