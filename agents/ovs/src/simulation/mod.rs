//! Runs the agent's real loop between a simulated server and a simulated switch, on a clock that
//! the test controls. Only the signals that the real ones give wake the loop.

mod behaviour;
mod cloud;
mod convergence;
mod database;
mod drops;
mod extensions;
mod limits;
mod log;
mod outages;
mod server;
mod switch;

use std::cell::{Cell, RefCell, RefMut};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use neutron_types::LocalVlan;
use ovs_lib::flow::Flow;
use tempfile::TempDir;
use tokio::runtime::Runtime;
use tokio::time::{Instant, timeout_at};

use self::cloud::{Cloud, port_id};
use self::server::SimulatedServer;
use self::switch::{SimulatedSwitch, Switch};
use crate::config::{BridgeId, Settings};
use crate::extension::Extension;
use crate::host::{Host, PortState};
use crate::reconciler::{EventLoop, Keeper, Reconciler, now};
use crate::server::Session;
use crate::tools::metrics::Instruments;

/// Longer than any back-off, and shorter than the time between comparisons with the server.
const A_WHILE: Duration = Duration::from_secs(35);
/// Longer than two waits for a dump of forwarding entries.
const FOR_GOOD: Duration = Duration::from_secs(700);

thread_local! {
    static SABOTAGED: Cell<Option<&'static str>> = const { Cell::new(None) };
}

/// Whether a test has removed this wake-up, or the reports of changes to this input, to show that
/// the simulation notices.
pub(crate) fn is_sabotaged(name: &str) -> bool {
    SABOTAGED.get() == Some(name)
}

type Agent = EventLoop<SimulatedSwitch, SimulatedServer>;

struct Simulation {
    runtime: Runtime,
    settings: Settings,
    cloud: Rc<RefCell<Cloud>>,
    switch: Rc<RefCell<Switch>>,
    agent: Agent,
    /// Every state file that has been sealed, by its seal.
    files: BTreeMap<String, Vec<u8>>,
    _state_path: TempDir,
}

impl Simulation {
    fn new(options: &str) -> Self {
        Self::with_extensions(options, Vec::new())
    }

    fn with_extensions(options: &str, extensions: Vec<Arc<dyn Extension>>) -> Self {
        fastrand::seed(0);
        let state_path = TempDir::new().unwrap();
        let state = format!("[DEFAULT]\nstate_path = {}\n", state_path.path().display());
        let base = "[ovs]\nlocal_ip = 192.0.2.10\nbridge_mappings = physnet1:br-phys\n\
            [securitygroup]\nfirewall_driver = noop\n\
            [agent]\ntunnel_types = vxlan,gre\narp_responder = true\n";
        let settings =
            crate::config::tests::settings_with(&format!("{state}{base}{options}"), extensions)
                .unwrap();
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.enable_time().start_paused(true).build().unwrap();
        let (cloud, switch) = (Rc::new(RefCell::new(Cloud::new())), Switch::new(&settings));
        let switch = Rc::new(RefCell::new(switch));
        let agent = runtime.block_on(start(&settings, &cloud, &switch));
        Self {
            runtime,
            settings,
            cloud,
            switch,
            agent,
            files: BTreeMap::new(),
            _state_path: state_path,
        }
    }

    fn cloud(&self) -> RefMut<'_, Cloud> {
        self.cloud.borrow_mut()
    }

    fn switch(&self) -> RefMut<'_, Switch> {
        self.switch.borrow_mut()
    }

    fn host(&mut self) -> &mut Host {
        &mut self.agent.reconciler.host
    }

    /// Replaces the agent with one that remembers nothing.
    fn restart(&mut self) {
        self.switch().seal = None;
        self.kill();
    }

    /// Replaces the agent with one that has whatever it had saved.
    fn kill(&mut self) {
        self.agent = self.runtime.block_on(start(&self.settings, &self.cloud, &self.switch));
    }

    /// Lets the agent run. It hears only what has been delivered to it.
    fn run(&mut self, time: Duration) {
        self.runtime.block_on(async {
            let end = Instant::now() + time;
            for _ in 0..5000 {
                if timeout_at(end, self.agent.wait(std::future::pending::<()>())).await.is_err() {
                    return;
                }
                self.agent.work().await.unwrap();
                if let Some(seal) = self.switch.borrow().seal.clone()
                    && !self.files.contains_key(&seal)
                    && let Ok(file) = std::fs::read(self.settings.state_file.path())
                {
                    self.files.insert(seal, file);
                }
            }
            panic!("the loop never comes to rest");
        });
    }

    /// Lets the agent run for a moment.
    fn step(&mut self) {
        self.run(Duration::from_millis(1));
    }

    /// Lets it run while the server answers at once. Returns how many flows changed meanwhile.
    fn settle_for(&mut self, time: Duration) -> usize {
        let before = self.switch().flow_changes;
        self.cloud().set_prompt(true);
        self.run(time);
        self.cloud().set_prompt(false);
        self.switch().flow_changes - before
    }

    fn settle(&mut self) -> usize {
        self.settle_for(Duration::from_secs(1))
    }

    /// Runs one round, whether or not the loop would. Returns how many flows it changed.
    fn round(&mut self) -> usize {
        let before = self.switch().flow_changes;
        self.runtime.block_on(async {
            self.agent.session.drain(&mut self.agent.reconciler.host);
            self.agent.reconciler.round(true).await.unwrap();
        });
        self.switch().flow_changes - before
    }

    /// Binds ports here, plugs them, and waits until they work.
    fn boot(&mut self, ports: &[u8]) {
        for &n in ports {
            self.cloud().bind(n, Some(0));
            self.switch().plug(n);
        }
        self.settle();
        assert!(ports.iter().all(|&n| self.forwards(n)));
        self.cloud().reports.clear();
    }

    /// Whether the switch passes a port's traffic.
    fn forwards(&self, n: u8) -> bool {
        self.switch().open_vlan(n).is_some()
    }

    fn state(&mut self, n: u8) -> Option<PortState> {
        self.host().port_states().get(&port_id(n)).cloned()
    }

    fn vlan(&self, n: u8) -> Option<LocalVlan> {
        self.switch().open_vlan(n)
    }

    fn integration_flows(&self) -> Vec<Flow> {
        self.switch().flows[BridgeId::INTEGRATION].values().cloned().collect()
    }
}

async fn start(
    settings: &Settings,
    cloud: &Rc<RefCell<Cloud>>,
    switch: &Rc<RefCell<Switch>>,
) -> Agent {
    let (instruments, _) = Instruments::new();
    let (mut host, dataplane) = (Host::new(settings, now()), SimulatedSwitch::connect(switch));
    let read_seal = async || switch.borrow().seal.clone();
    let keeper = Keeper::start(settings.state_file.clone(), &mut host, read_seal).await;
    let session = Session::new(SimulatedServer::connect(cloud), settings, instruments.clone());
    let reconciler = Reconciler::new(settings, dataplane, host, instruments);
    let mut agent = EventLoop::new(reconciler, session, keeper);
    agent.work().await.unwrap();
    agent
}
