//! A stand-in for Nova with libvirt. It makes Nova's calls to Neutron and to the switch, in Nova's
//! order, and panics where Nova would give up waiting for `network-vif-plugged`.

mod events;
mod vif;

use serde_json::{Value, json};

use self::events::Events;
use self::vif::Vif;
use super::{Cloud, Host, Network, Vm, id};
use crate::ini::Ini;
use crate::wait::eventually;

/// The compute service of a cloud of its own.
pub struct Nova {
    cloud: Cloud,
    events: Option<Events>,
    isolates_vifs: bool,
}

impl Nova {
    /// Starts a controller whose server notifies this Nova. It also reads `server`.
    pub fn start(server: &Ini) -> Self {
        let notifying = Ini::new()
            .set("DEFAULT", "notify_nova_on_port_status_changes", true)
            .set("DEFAULT", "send_events_interval", 1)
            .set("nova", "auth_type", "none")
            .set("nova", "endpoint", format!("http://{}/v2.1", events::ADDRESS));
        let cloud = Cloud::private(&Ini::new(), &notifying.with(server));
        let events = Some(Events::listen(cloud.controller().netns()));
        Self { cloud, events, isolates_vifs: false }
    }

    /// A Nova for any cloud, even one that loses events. It waits for none, as with
    /// `vif_plugging_timeout = 0`, and has os-vif's `isolate_vif` on.
    pub fn impatient(cloud: &Cloud) -> Self {
        Self { cloud: cloud.clone(), events: None, isolates_vifs: true }
    }

    /// An instance that has this port, and is on no host until [`Instance::spawn_on`].
    pub fn instance(&self, port: &str) -> Instance<'_> {
        Instance { nova: self, port: port.to_owned(), vif: None }
    }

    /// Its cloud.
    pub fn cloud(&self) -> &Cloud {
        &self.cloud
    }

    /// Boots an instance with one port.
    pub fn boot<'a>(&'a self, host: &'a Host, network: &Network) -> Instance<'a> {
        let port = self.cloud.create("port", json!({"network_id": network.id}));
        let mut instance = self.instance(id(&port));
        instance.attach(host);
        instance
    }
}

/// An instance and its one port. Each method is one of Nova's operations.
pub struct Instance<'a> {
    nova: &'a Nova,
    port: String,
    vif: Option<Vif<'a>>,
}

impl<'a> Instance<'a> {
    /// The port's id.
    pub fn port(&self) -> &str {
        &self.port
    }

    /// The guest, which must be running.
    #[track_caller]
    pub fn guest(&self) -> &Vm {
        self.vif.as_ref().and_then(|vif| vif.guest.as_ref()).expect("a running guest")
    }

    /// Gives the port to an instance on `host`, as a boot does.
    pub fn attach(&mut self, host: &'a Host) {
        self.update(json!({"device_owner": "compute:nova", "device_id": uuid::Uuid::new_v4()}));
        self.spawn_on(host);
    }

    /// Takes the port from its instance.
    pub fn detach(&mut self) {
        self.destroy();
        self.update(json!({"device_owner": "", "device_id": "", "binding:host_id": null}));
    }

    /// Powers the guest off, which leaves its VIF plugged.
    pub fn stop(&mut self) {
        self.vif.as_mut().expect("a VIF").power_off();
    }

    /// Also how a stopped instance starts. It waits as Nova does with the workaround option
    /// `wait_for_vif_plugged_event_during_hard_reboot`.
    pub fn hard_reboot(&mut self) {
        let host = self.destroy();
        self.awaiting_plug("a hard reboot", |this| this.create_guest(host));
    }

    /// Moves it while it is off. Reverting a resize is the same, the other way.
    pub fn resize(&mut self, to: &'a Host) {
        self.destroy();
        self.spawn_on(to);
    }

    /// Starts it elsewhere, as its host is taken for dead. When that one's compute service is back,
    /// it calls what this returns, which removes what the instance left there.
    pub fn evacuate(&mut self, to: &'a Host) -> impl FnOnce() + use<'a> {
        self.stop();
        let left = self.vif.take().expect("a VIF");
        self.spawn_on(to);
        || left.unplug()
    }

    /// Takes it off its host.
    pub fn shelve(&mut self) {
        self.stop();
        self.update(json!({"binding:host_id": null}));
        self.destroy();
    }

    /// Binds its port to a host and starts it there, which is all that unshelving does.
    pub fn spawn_on(&mut self, host: &'a Host) {
        self.awaiting_plug("a spawn", |this| {
            this.update(json!({"binding:host_id": host.name()}));
            this.create_guest(host);
        });
    }

    /// Moves it while it runs.
    pub fn live_migrate(&mut self, to: &'a Host) {
        let mut target = self.prepare_migration(to);
        let mut source = self.vif.take().expect("a VIF");
        source.power_off();
        target.run();
        self.vif = Some(target);
        self.binding("PUT", &format!("/{}/activate", to.name()), None);
        let from = source.host;
        source.unplug();
        self.binding("DELETE", &format!("/{}", from.name()), None);
        self.update(json!({"binding:profile": {}}));
    }

    /// Prepares to, and then rolls back.
    pub fn abort_live_migration(&mut self, to: &'a Host) {
        self.prepare_migration(to).unplug();
        self.update(json!({"binding:profile": {}}));
        self.binding("DELETE", &format!("/{}", to.name()), None);
    }

    fn prepare_migration(&mut self, to: &'a Host) -> Vif<'a> {
        let binding = self.binding("POST", "", Some(json!({"binding": {"host": to.name()}})));
        let mut port = self.record();
        port["binding:vif_details"] = binding["vif_details"].clone();
        self.awaiting_plug("a migration's target", |this| {
            let target = Vif::plug(to, port, this.nova.isolates_vifs);
            this.update(json!({"binding:profile": {"migrating_to": to.name()}}));
            target
        })
    }

    fn create_guest(&mut self, host: &'a Host) {
        let vif = Vif::plug(host, self.record(), self.nova.isolates_vifs);
        self.vif.insert(vif).run();
    }

    /// Ends the guest and unplugs its VIF. Returns the host that it was on.
    pub fn destroy(&mut self) -> &'a Host {
        let vif = self.vif.take().expect("a VIF");
        let host = vif.host;
        vif.unplug();
        host
    }

    fn awaiting_plug<T>(&mut self, what: &str, work: impl FnOnce(&mut Self) -> T) -> T {
        let Some(events) = &self.nova.events else { return work(self) };
        let before = events.plugs(&self.port);
        let result = work(self);
        eventually(&format!("network-vif-plugged for {what}"), || {
            events.plugs(&self.port) > before
        });
        result
    }

    fn record(&self) -> Value {
        self.nova.cloud.get(&format!("ports/{}", self.port))
    }

    fn update(&self, fields: Value) {
        self.nova.cloud.update("port", &self.port, fields);
    }

    fn binding(&self, method: &str, path: &str, body: Option<Value>) -> Value {
        self.nova.cloud.request(method, &format!("ports/{}/bindings{path}", self.port), body)
    }
}
