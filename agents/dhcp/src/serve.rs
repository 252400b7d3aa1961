//! Putting the agent together.

use std::sync::Arc;
use std::time::Duration;

use agent_rpc::{AgentState, Heartbeat, HeartbeatEvent, SettingsError, Transport, dhcp};
use agent_runtime::admin::Admin;
use agent_runtime::saved::StateFile;
use agent_runtime::{Capability, CapabilityError, Daemon};
use dhcp_driver::DhcpDriver;
use futures_util::{StreamExt, stream};
use nix::sys::resource::{Resource, getrlimit, rlim_t, setrlimit};
use serde_json::json;
use tokio::sync::{Notify, watch};
use tracing::{info, warn};

use crate::agent::{self, Backends, Input};
use crate::metrics::Instruments;
use crate::neutron::{Event, Load};
use crate::operator::{Operator, Query};
use crate::saved::{self, Keeper};
use crate::state::{ExistingNetwork, HostIdentity, Pacing, State};
use crate::switch::SwitchWatch;
use crate::{PROGRAM, Settings, devices, rpc};

/// For namespaces and devices, for dnsmasq's own sockets, and for watching and signalling
/// children that have changed user.
const CAPABILITIES: [Capability; 7] = [
    Capability::NET_ADMIN,
    Capability::NET_RAW,
    Capability::NET_BIND_SERVICE,
    Capability::SYS_ADMIN,
    Capability::SYS_PTRACE,
    Capability::KILL,
    Capability::DAC_OVERRIDE,
];

/// Each dnsmasq and haproxy is watched through a descriptor.
const OPEN_FILES: rlim_t = 65_536;
/// How often an idle agent looks at the switch, for its heartbeats' sake.
const HEALTH_INTERVAL: Duration = Duration::from_secs(5);
/// How long a stop waits for the broker to delete our queues.
const CLOSE_DEADLINE: Duration = Duration::from_secs(2);

/// Why the agent could not start. Once it has, every failure is retried.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The process is not allowed to do its work.
    #[error(transparent)]
    Capabilities(#[from] CapabilityError),
    /// The broker's settings are unusable.
    #[error(transparent)]
    Broker(#[from] SettingsError),
    /// The driver's settings are unusable, or its state directory cannot be read.
    #[error(transparent)]
    Driver(#[from] dhcp_driver::Error),
}

/// Runs the agent until `daemon` is told to stop. What it has set up stays in service.
pub async fn serve(settings: Settings, daemon: Daemon) -> Result<(), Error> {
    let Settings { common, availability_zone, pacing, broker, ovsdb, chosen_driver, driver, admin } =
        settings;
    require_capabilities(&driver)?;
    raise_open_files()
        .unwrap_or_else(|error| warn!("cannot raise the limit on open files: {error}"));

    let lease_duration = driver.dnsmasq.lease_duration.map_or(-1, i64::from);
    let configurations = |Load { networks, subnets, ports }| {
        json!({
            "dhcp_driver": chosen_driver.name,
            "dhcp_lease_duration": lease_duration,
            "log_agent_heartbeats": common.log_agent_heartbeats,
            "networks": networks,
            "subnets": subnets,
            "ports": ports,
        })
    };

    let host = common.host.as_str();
    let switch = ovsdb.connect();
    let devices = devices::watch(&switch);
    let (instruments, metrics) = Instruments::new();
    let bridge = driver.integration_bridge.clone();
    let file = saved::file(&common, chosen_driver.name, &driver);
    let driver = (chosen_driver.build)(driver, switch.clone())?;
    let switch = SwitchWatch::start(switch, bridge, instruments.reconnects.clone());
    let (state, keeper) = resume(HostIdentity::new(host), pacing, file, &*driver).await?;

    let transport = Transport::connect(broker)?;
    let messages = dhcp::subscribe(&transport, host);
    // DHCP agents are few, and every new port on their networks waits for one.
    messages.set_urgent(true);
    let mut report = AgentState::new(PROGRAM.name, rpc::AGENT_TYPE, dhcp::TOPIC, host);
    report.availability_zone = Some(availability_zone);
    report.configurations = configurations(state.load());
    let heartbeat = Heartbeat::start(&transport, report, common.report_interval, None);

    let (load, loads) = watch::channel(state.load());
    let admin = Admin::<Query>::start(&admin, metrics);
    let operator = Operator::new(transport.clone(), switch, driver.clone(), instruments.clone());
    let missed = Arc::new(Notify::new());
    let sources = (messages, heartbeat, loads, admin, operator, missed.clone());
    let inputs = stream::unfold(sources, async |mut sources| {
        let (messages, heartbeat, loads, admin, operator, missed) = &mut sources;
        loop {
            heartbeat.set_obstacle(operator.fault());
            let input = tokio::select! {
                message = messages.next() => {
                    let message = message?;
                    operator.notice(&message);
                    Some(Input::Event(rpc::event(message)))
                }
                beat = heartbeat.next() => Some(Input::Event(match beat {
                    HeartbeatEvent::Registered => Event::Registered,
                    _ => Event::Resync,
                })),
                Ok(()) = loads.changed() => {
                    heartbeat.set_configurations(configurations(*loads.borrow_and_update()));
                    None
                }
                () = missed.notified() => {
                    messages.renew();
                    None
                }
                () = tokio::time::sleep(HEALTH_INTERVAL) => None,
                call = admin.next() => Some(Input::AdminQuery(operator.answer(call, heartbeat))),
            };
            if let Some(input) = input {
                return Some((input, sources));
            }
        }
    });
    let inputs = stream::select(inputs, devices.map(Input::Event));

    let backends = Backends {
        neutron: Arc::new(rpc::NeutronRpc::new(&transport, host)),
        driver,
        instruments,
        missed,
    };
    daemon.ready();
    agent::run(state, backends, keeper, inputs, load, &daemon).await;
    if tokio::time::timeout(CLOSE_DEADLINE, transport.close()).await.is_err() {
        warn!("the broker did not answer; this agent's queues are left to expire");
    }
    Ok(())
}

/// The first state: the networks that are on the host, and what was saved of them.
pub(crate) async fn resume(
    identity: HostIdentity,
    pacing: Pacing,
    file: StateFile,
    driver: &dyn DhcpDriver,
) -> Result<(State, Keeper), Error> {
    let (keeper, saved) = Keeper::open(file, driver, agent::now()).await?;
    let existing = driver.existing_networks().await?;
    let mut served = driver.supervise_existing().await?;
    served.extend(saved.iter().map(|saved| saved.network.id));
    info!("found {} networks in the state directory", existing.len());
    let found = |network| ExistingNetwork { network, is_served: served.contains(&network) };
    let mut state = State::new(identity, pacing, &Vec::from_iter(existing.into_iter().map(found)));
    state.restore(saved, keeper.age);
    Ok((state, keeper))
}

pub(crate) fn require_capabilities(driver: &dhcp_driver::Settings) -> Result<(), CapabilityError> {
    Capability::require(&CAPABILITIES)?;
    if driver.metadata.changes_account() {
        Capability::require(&[Capability::SETUID, Capability::SETGID])?;
    }
    Ok(())
}

fn raise_open_files() -> nix::Result<()> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, soft.max(hard.min(OPEN_FILES)), hard)
}
