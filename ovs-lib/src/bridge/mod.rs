//! One bridge, a call at a time.

mod controller_port;
mod fail_open;
mod flows;
mod spec;

use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::Mutex;

pub use self::controller_port::ControllerPort;
pub use self::fail_open::Snapshot;
pub use self::spec::BridgeSpec;
use crate::control::Control;
use crate::flow::OfPort;
use crate::openflow::{self, Connection};
use crate::ovsdb::{self, Batch, BridgeRow, Client, PortRow, PortSpec, Replica, Tunnel, Vif, Vlan};

/// A failure of a [`Bridge`] call.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BridgeError {
    /// The database failed or refused.
    #[error(transparent)]
    Ovsdb(#[from] ovsdb::Error),
    /// The OpenFlow connection failed, or the switch refused a flow.
    #[error(transparent)]
    OpenFlow(#[from] openflow::Error),
    /// The name cannot be a bridge's.
    #[error("{0:?} is not a bridge name")]
    InvalidName(String),
    /// There is no such bridge.
    #[error("bridge {0} does not exist")]
    NoBridge(String),
    /// The bridge has no such port.
    #[error("bridge {bridge} has no port {port}")]
    #[non_exhaustive]
    NoPort {
        /// The bridge.
        bridge: String,
        /// The port.
        port: String,
    },
    /// A port to be added is on another bridge.
    #[error("port {port} is already on bridge {bridge}")]
    #[non_exhaustive]
    PortElsewhere {
        /// The other bridge.
        bridge: String,
        /// The port.
        port: String,
    },
    /// The database has the bridge or port, but the switch could not set it up.
    #[error("the switch could not set up {name}: {cause}")]
    #[non_exhaustive]
    NotOpened {
        /// The bridge or port.
        name: String,
        /// What the switch said.
        cause: String,
    },
}

/// A bridge's ports and flows, by name.
///
/// Each call sees all that was committed before it, by any program.
/// Each change is one transaction or one bundle, may be repeated, and has taken effect in the
/// switch when the call returns. To change many ports at once, use a [`Batch`]. Clones share their
/// connections.
#[derive(Debug, Clone)]
pub struct Bridge {
    client: Client,
    name: String,
    run_dir: PathBuf,
    options: openflow::Options,
    controller_port: Option<ControllerPort>,
    connection: Arc<Mutex<Option<Connection>>>,
}

impl Bridge {
    /// A handle for a bridge, which need not exist yet.
    ///
    /// Flows go through the socket `NAME.mgmt` in the switch's [run directory](ovsdb::Endpoint::run_dir).
    pub fn new(client: Client, name: impl Into<String>) -> Self {
        let run_dir = client.endpoint().run_dir();
        Self {
            client,
            name: name.into(),
            run_dir,
            options: openflow::Options::default(),
            controller_port: None,
            connection: Arc::default(),
        }
    }

    /// The same bridge, with its management socket in another directory.
    #[must_use]
    pub fn with_run_dir(self, run_dir: impl Into<PathBuf>) -> Self {
        Self { run_dir: run_dir.into(), connection: Arc::default(), ..self }
    }

    /// The same bridge, with other deadlines and limits for its management socket.
    #[must_use]
    pub fn with_options(self, options: openflow::Options) -> Self {
        Self { options, connection: Arc::default(), ..self }
    }

    /// The same bridge, reached through the connection that it makes to a controller port whenever
    /// its management socket cannot be reached. That connection is shared by all who use it.
    #[must_use]
    pub fn with_controller_port(self, port: ControllerPort) -> Self {
        Self { controller_port: Some(port), connection: Arc::default(), ..self }
    }

    /// The bridge's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The database client.
    pub fn client(&self) -> &Client {
        &self.client
    }

    /// The control socket of the bridge's switch.
    pub fn control(&self) -> Control {
        Control::new(&self.run_dir)
    }

    /// Whether the bridge exists.
    pub async fn exists(&self) -> Result<bool, BridgeError> {
        Ok(self.client.refresh().await?.bridge_named(&self.name).is_some())
    }

    /// Creates the bridge if need be, and makes it fit `spec`.
    ///
    /// A bridge that already fits keeps its flows. A new datapath type, fail mode or first
    /// controller can delete them all, but is over and done when this returns.
    ///
    /// If `spec` is secure and has a controller, a bridge that is
    /// [stuck open](Connection::is_stuck_open) is repaired, and gets its permanent flows back.
    pub async fn create(&self, spec: &BridgeSpec) -> Result<(), BridgeError> {
        self.check_name()?;
        self.fit(spec).await?;
        self.opened(&self.name)?;
        // A program that uses only the database may have no way to the management socket.
        if spec.is_secure_with_controller() && self.connection().await.is_ok() {
            self.repair_fail_open(spec).await?;
        }
        Ok(())
    }

    async fn fit(&self, spec: &BridgeSpec) -> Result<(), BridgeError> {
        // The second step is for a short probe interval, and otherwise has nothing to do.
        for is_first in [true, false] {
            let mut batch = Batch::new();
            spec.ensure(&mut batch, &self.client.refresh().await?, &self.name);
            if is_first || !batch.is_empty() {
                self.client.apply(batch).await?;
            }
        }
        Ok(())
    }

    /// Deletes the bridge and its ports, if it exists.
    pub async fn delete(&self) -> Result<(), BridgeError> {
        if let Some(bridge) = self.client.refresh().await?.bridge_named(&self.name) {
            let mut batch = Batch::new();
            batch.delete_bridge(bridge.id);
            self.client.apply(batch).await?;
        }
        Ok(())
    }

    /// The names of its ports, in order, without the one that bears the bridge's own name.
    pub async fn port_names(&self) -> Result<Vec<String>, BridgeError> {
        let replica = self.client.refresh().await?;
        let names = replica.ports_of(self.row(&replica)?).map(|port| &port.name);
        let mut names: Vec<_> = names.filter(|&name| *name != self.name).cloned().collect();
        names.sort_unstable();
        Ok(names)
    }

    /// The port with this name, if it is on this bridge.
    pub async fn port(&self, name: &str) -> Result<Option<PortRow>, BridgeError> {
        let replica = self.client.refresh().await?;
        self.row(&replica)?;
        Ok(self.own_port(&replica, name).cloned())
    }

    /// The OpenFlow port of one of its ports, if the switch has opened it.
    pub async fn ofport(&self, name: &str) -> Result<Option<OfPort>, BridgeError> {
        let replica = self.client.refresh().await?;
        let port = self.own_port(&replica, name).ok_or_else(|| self.no_port(name))?;
        Ok(replica.interfaces_of(port).find_map(|interface| interface.ofport))
    }

    /// Adds a port, or makes the one that it has fit `spec`, as [`Batch::ensure_port`] does.
    ///
    /// A port that the switch cannot open is an error, but stays in the database: its device may
    /// yet appear.
    pub async fn add_port(&self, spec: PortSpec) -> Result<OfPort, BridgeError> {
        let replica = self.client.refresh().await?;
        let name = spec.name().to_owned();
        if let Some(owner) = replica.port_named(&name).and_then(|port| replica.bridge_of(port.id))
            && owner.name != self.name
        {
            return Err(BridgeError::PortElsewhere { bridge: owner.name.clone(), port: name });
        }
        let mut batch = Batch::new();
        batch.ensure_port(&replica, self.row(&replica)?.id, spec);
        self.plug(batch, &name).await
    }

    /// Adds a port afresh, in place of any of that name on any bridge.
    pub async fn replace_port(&self, spec: PortSpec) -> Result<OfPort, BridgeError> {
        let replica = self.client.refresh().await?;
        let name = spec.name().to_owned();
        let mut batch = Batch::new();
        if let Some(old) = replica.port_named(&name) {
            batch.delete_port(old.id);
        }
        batch.add_port(self.row(&replica)?.id, spec);
        self.plug(batch, &name).await
    }

    /// Adds one end of a link to another bridge. The other end need not exist yet.
    pub async fn add_patch_port(&self, name: &str, peer: &str) -> Result<OfPort, BridgeError> {
        self.add_port(PortSpec::patch(name, peer)).await
    }

    /// Adds a tunnel.
    pub async fn add_tunnel_port(
        &self,
        name: &str,
        tunnel: &Tunnel,
    ) -> Result<OfPort, BridgeError> {
        self.add_port(PortSpec::tunnel(name, tunnel)).await
    }

    /// Deletes a port if it is on this bridge, and says whether it was.
    pub async fn delete_port(&self, name: &str) -> Result<bool, BridgeError> {
        let replica = self.client.refresh().await?;
        let Some(port) = self.own_port(&replica, name) else { return Ok(false) };
        let mut batch = Batch::new();
        batch.delete_port(port.id);
        self.client.apply(batch).await?;
        Ok(true)
    }

    /// Its VIFs, whether or not they are ready.
    pub async fn vifs(&self) -> Result<Vec<Vif>, BridgeError> {
        let replica = self.client.refresh().await?;
        Ok(replica.vifs(self.row(&replica)?).collect())
    }

    /// The VIF with this `iface-id`. Among several, [`Vif::precedence`] decides.
    pub async fn vif(&self, id: &str) -> Result<Option<Vif>, BridgeError> {
        Ok(self.vifs().await?.into_iter().filter(|vif| vif.id == id).max_by_key(Vif::precedence))
    }

    /// Makes a port an access port of one VLAN.
    pub async fn set_tag(&self, port: &str, tag: u16) -> Result<(), BridgeError> {
        self.set_vlan(port, Vlan::access(tag)).await
    }

    /// Sets a port's tag, VLAN mode and trunks. The default [`Vlan`] clears all three.
    pub async fn set_vlan(&self, port: &str, vlan: Vlan) -> Result<(), BridgeError> {
        let replica = self.client.refresh().await?;
        let row = self.own_port(&replica, port).ok_or_else(|| self.no_port(port))?;
        let mut batch = Batch::new();
        batch.edit(row.id).vlan(vlan);
        let committed = self.client.apply(batch).await?;
        if committed.vanished.is_empty() { Ok(()) } else { Err(self.no_port(port)) }
    }

    /// Applies a batch that sets up the port `name`, unless there is nothing to do or to wait for.
    async fn plug(&self, batch: Batch, name: &str) -> Result<OfPort, BridgeError> {
        if !batch.is_empty() || self.opened(name).is_err() {
            self.client.apply(batch).await?;
        }
        self.opened(name)
    }

    fn opened(&self, name: &str) -> Result<OfPort, BridgeError> {
        let replica = self.client.replica();
        self.row(&replica)?;
        let interface = replica.interface_named(name).ok_or_else(|| self.no_port(name))?;
        interface.ofport.ok_or_else(|| BridgeError::NotOpened {
            name: name.into(),
            cause: interface.error.clone().unwrap_or_else(|| "see the log of ovs-vswitchd".into()),
        })
    }

    fn row<'a>(&self, replica: &'a Replica) -> Result<&'a BridgeRow, BridgeError> {
        replica.bridge_named(&self.name).ok_or_else(|| BridgeError::NoBridge(self.name.clone()))
    }

    fn own_port<'a>(&self, replica: &'a Replica, name: &str) -> Option<&'a PortRow> {
        let port = replica.port_named(name)?;
        (replica.bridge_of(port.id)?.name == self.name).then_some(port)
    }

    fn no_port(&self, port: &str) -> BridgeError {
        BridgeError::NoPort { bridge: self.name.clone(), port: port.into() }
    }

    /// The name becomes part of a path. The switch ignores a bridge whose name cannot.
    fn check_name(&self) -> Result<(), BridgeError> {
        if self.name.is_empty() || self.name.contains(['/', '\\']) {
            return Err(BridgeError::InvalidName(self.name.clone()));
        }
        Ok(())
    }
}
