//! Clients for the switch's configuration database and for any other (RFC 7047).
//!
//! A [`Client`] keeps a [`Replica`] of the switch's database current. Read from the replica, gather
//! changes in a [`Batch`], and commit them as one transaction:
//!
//! ```no_run
//! use ovs_lib::ovsdb::{Batch, Client, PortSpec, Vlan};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let client = Client::new("unix:/run/openvswitch/db.sock".parse()?);
//! let replica = client.connected().await?;
//!
//! let mut batch = Batch::new();
//! let bridge = match replica.bridge_named("br0") {
//!     Some(bridge) => bridge.id,
//!     None => batch.create_bridge("br0"),
//! };
//! batch.ensure_port(&replica, bridge, PortSpec::internal("mgmt0").vlan(Vlan::access(10)));
//! client.apply(batch).await?;
//! # Ok(())
//! # }
//! ```
//!
//! [`Transaction`] is the layer beneath, for any other table or column. A [`Database`] replicates
//! tables of any database as the caller's own types, and follows the leader of a cluster.

mod batch;
mod client;
mod column;
mod database;
mod endpoint;
mod error;
mod framer;
mod link;
mod port_spec;
mod replica;
mod rows;
mod session;
mod string_map;
#[cfg(feature = "tls")]
mod tls;
mod transaction;
mod typed;
mod value;
mod vif;

pub(crate) use batch::same_type;
pub use batch::{Batch, Committed, Edit, Ticket};
pub use client::{Client, Options};
pub use database::{Database, DatabaseSpec, RowChange, Tables};
pub use endpoint::{Endpoint, Servers};
pub use error::Error;
pub(crate) use framer::Framer;
pub use port_spec::{PortSpec, Tos, Tunnel};
pub use replica::Replica;
pub use rows::{
    BridgeRow, ControllerRow, FailMode, FlowTableRow, InterfaceRow, MirrorRow, PortRow, QosRow,
    QueueRow, RootRow, RowId, Table, Vlan, VlanMode,
};
#[cfg(fuzzing)]
#[doc(hidden)]
pub use session::fuzzing;
pub use string_map::StringMap;
#[cfg(feature = "tls")]
pub use tls::Tls;
pub use transaction::{Condition, Mutation, Results, Step, Transaction};
pub use uuid::Uuid;
pub use value::{Atom, Datum, Row};
pub use vif::Vif;
