//! The replicated part of the `Open_vSwitch` schema. See ovs-vswitchd.conf.db(5).
//!
//! Statistics are left out: they change all the time, and would keep an idle
//! program awake.

use std::collections::{BTreeMap, BTreeSet};
use std::marker::PhantomData;

use derive_where::derive_where;
use strum::{Display, EnumString};
use uuid::Uuid;

use super::column::{Column, FromAtom};
use super::{Atom, Datum, Row, StringMap};
use crate::flow::OfPort;

/// The id of a row of type `T`. A row that is deleted and made again has a new one.
// The standard derives would ask the same of `T`.
#[derive_where(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[derive(derive_more::Debug, derive_more::Display)]
#[debug("{_0}")]
#[display("{_0}")]
pub struct RowId<T>(Uuid, PhantomData<fn() -> T>);

impl<T> RowId<T> {
    /// The row's UUID.
    pub const fn uuid(self) -> Uuid {
        self.0
    }
}

impl<T> From<Uuid> for RowId<T> {
    fn from(id: Uuid) -> Self {
        Self(id, PhantomData)
    }
}

impl<T> From<RowId<T>> for Uuid {
    fn from(id: RowId<T>) -> Self {
        id.0
    }
}

impl<T> From<RowId<T>> for Atom {
    fn from(id: RowId<T>) -> Self {
        Self::Uuid(id.0)
    }
}

/// The type of a table's rows. Implement it for a serde type to use that with a
/// [`Database`](super::Database) or a [`Transaction`](super::Transaction).
pub trait Table {
    /// The table's name in the schema.
    const NAME: &'static str;
}

/// A row that a monitor can keep current.
pub(super) trait Replicated: Table + Clone {
    const COLUMNS: &'static [&'static str];

    fn blank(id: Uuid) -> Self;

    /// Returns `None` if the difference is of the wrong type.
    fn apply(&mut self, column: &str, difference: Datum) -> Option<()>;
}

macro_rules! column_name {
    (kind) => {
        "type"
    };
    ($field:ident) => {
        stringify!($field)
    };
}

macro_rules! tables {
    ($(
        $(#[$doc:meta])*
        $row:ident = $name:literal { $($(#[$field_doc:meta])* $field:ident: $type:ty,)* }
    )*) => {$(
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct $row {
            /// The row's id.
            pub id: RowId<Self>,
            $($(#[$field_doc])* pub $field: $type,)*
            /// Notes by other programs, which the switch ignores.
            pub external_ids: StringMap,
        }

        impl Table for $row {
            const NAME: &'static str = $name;
        }

        impl Replicated for $row {
            const COLUMNS: &'static [&'static str] =
                &[$(column_name!($field),)* "external_ids"];

            fn blank(id: Uuid) -> Self {
                Self {
                    id: id.into(),
                    $($field: Default::default(),)*
                    external_ids: StringMap::default(),
                }
            }

            fn apply(&mut self, column: &str, difference: Datum) -> Option<()> {
                match column {
                    $(column_name!($field) => self.$field.apply(difference),)*
                    "external_ids" => self.external_ids.apply(difference),
                    _ => Some(()),
                }
            }
        }
    )*};
}

tables! {
    /// The one row that describes the whole switch.
    RootRow = "Open_vSwitch" {
        /// The release, such as `3.1.0`. The switch's start-up script writes it.
        ovs_version: Option<String>,
        /// The last `next_cfg` that `ovs-vswitchd` has applied.
        cur_cfg: i64,
        /// Raised by a client that wants to know when its change has been applied.
        next_cfg: i64,
        /// The interface types that the switch supports.
        iface_types: BTreeSet<String>,
        /// The datapath types that the switch supports.
        datapath_types: BTreeSet<String>,
        /// Settings that have no column of their own.
        other_config: StringMap,
    }

    /// A bridge. [`Replica::ports_of`](super::Replica::ports_of) gives its ports.
    BridgeRow = "Bridge" {
        /// Its name, which is unique.
        name: String,
        /// Its OpenFlow controllers.
        controller: BTreeSet<RowId<ControllerRow>>,
        /// What it does without a controller. Unset means standalone.
        fail_mode: Option<FailMode>,
        /// `system` or `netdev`. Empty means `system`.
        datapath_type: String,
        /// Its OpenFlow datapath id, as 16 hex digits, once the switch has set it up.
        datapath_id: Option<String>,
        /// The OpenFlow versions allowed, such as `OpenFlow13`. Empty means the switch's default.
        protocols: BTreeSet<String>,
        /// Whether it snoops on IGMP and MLD.
        mcast_snooping_enable: bool,
        /// The settings of its flow tables, by table number.
        flow_tables: BTreeMap<u16, RowId<FlowTableRow>>,
        /// Settings that have no column of their own.
        other_config: StringMap,
    }

    /// A port. [`Replica::interfaces_of`](super::Replica::interfaces_of) gives its interfaces.
    PortRow = "Port" {
        /// Its name, which is unique.
        name: String,
        /// Its access or native VLAN.
        tag: Option<u16>,
        /// The VLANs that it trunks. Empty means all.
        trunks: BTreeSet<u16>,
        /// How it treats VLANs. Unset means access with a tag, and trunk without.
        vlan_mode: Option<VlanMode>,
        /// Its quality of service.
        qos: Option<RowId<QosRow>>,
        /// Settings that have no column of their own.
        other_config: StringMap,
    }

    /// A network device, or a patch or tunnel end, within a port.
    InterfaceRow = "Interface" {
        /// Its name, which is unique.
        name: String,
        /// The `type` column: `internal`, `patch`, `vxlan` and so on. Empty means `system`.
        kind: String,
        /// Settings that depend on the type.
        options: StringMap,
        /// Its OpenFlow port. `None` until the switch has opened it, and if that failed.
        ofport: Option<OfPort>,
        /// Why the switch could not open it.
        error: Option<String>,
        /// `up` or `down`, for a device that has a link.
        link_state: Option<String>,
        /// The kernel's index for the device, or 0 if it has none that the switch can see.
        ifindex: Option<i64>,
        /// The Ethernet address asked for.
        mac: Option<String>,
        /// The MTU that it has. Patches and tunnels have none.
        mtu: Option<i64>,
        /// The MTU asked for.
        mtu_request: Option<i64>,
        /// The most that it may send into the switch, in kbit/s. 0 means no limit.
        ingress_policing_rate: i64,
        /// The burst allowed above that rate, in kbit.
        ingress_policing_burst: i64,
        /// The same limit in thousands of packets a second.
        ingress_policing_kpkts_rate: i64,
        /// The burst allowed above that rate, in thousands of packets.
        ingress_policing_kpkts_burst: i64,
        /// Settings that have no column of their own.
        other_config: StringMap,
    }

    /// An OpenFlow controller of a bridge.
    ControllerRow = "Controller" {
        /// Where the switch connects or listens, such as `tcp:127.0.0.1:6633`.
        target: String,
        /// Milliseconds of silence after which the switch sends an echo.
        inactivity_probe: Option<i64>,
        /// The `type` column: `primary` or `service`. Unset is `primary`, unless the switch listens.
        kind: Option<String>,
        /// Settings that have no column of their own.
        other_config: StringMap,
    }

    /// A quality-of-service configuration.
    QosRow = "QoS" {
        /// The `type` column, such as `linux-htb`.
        kind: String,
        /// Its queues, by number.
        queues: BTreeMap<u32, RowId<QueueRow>>,
        /// Settings that have no column of their own.
        other_config: StringMap,
    }

    /// An output queue.
    QueueRow = "Queue" {
        /// The DSCP mark for its packets.
        dscp: Option<u16>,
        /// Settings that have no column of their own.
        other_config: StringMap,
    }

    /// A port mirror.
    MirrorRow = "Mirror" {
        /// The port that gets the copies. Ordinary switching sends it nothing else.
        output_port: Option<RowId<PortRow>>,
    }

    /// The settings of a flow table.
    FlowTableRow = "Flow_Table" {
        /// The most flows that the table may hold.
        flow_limit: Option<i64>,
        /// `evict` or `refuse`. Unset means `refuse`.
        overflow_policy: Option<String>,
        /// The subfields by which flows are grouped for eviction.
        groups: BTreeSet<String>,
        /// The fields that are looked up by prefix. Empty means the switch's default.
        prefixes: BTreeSet<String>,
    }
}

/// What a bridge does while it has no controller.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Display, EnumString)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum FailMode {
    /// Becomes a learning switch.
    Standalone,
    /// Keeps its flows, and adds none.
    Secure,
}

impl FromAtom for FailMode {
    fn from_atom(atom: Atom) -> Option<Self> {
        String::from_atom(atom)?.parse().ok()
    }
}

/// How a port treats VLANs.
#[derive(Debug, Clone, PartialEq, Eq, Display, EnumString)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum VlanMode {
    /// Carries one VLAN, untagged.
    Access,
    /// Carries the VLANs in `trunks`, tagged.
    Trunk,
    /// Another mode, such as `native-untagged` or `dot1q-tunnel`.
    #[strum(default)]
    Other(Box<str>),
}

impl FromAtom for VlanMode {
    fn from_atom(atom: Atom) -> Option<Self> {
        String::from_atom(atom)?.parse().ok()
    }
}

/// The three columns that decide a port's VLANs. They are written together, because a tag means
/// nothing on a port whose mode is still `trunk`.
///
/// The default has none of them set, which makes a port a trunk for every VLAN.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Vlan {
    /// The `tag` column.
    pub tag: Option<u16>,
    /// The `vlan_mode` column.
    pub mode: Option<VlanMode>,
    /// The `trunks` column.
    pub trunks: BTreeSet<u16>,
}

impl Vlan {
    /// An access port: this tag, with the mode and the trunks cleared.
    pub fn access(tag: u16) -> Self {
        Self { tag: Some(tag), ..Self::default() }
    }

    /// A trunk for this VLAN alone, which also has it as its tag. Untagged frames are dropped.
    pub fn trunk_only(tag: u16) -> Self {
        Self { tag: Some(tag), mode: Some(VlanMode::Trunk), trunks: [tag].into() }
    }

    pub(super) fn to_row(&self) -> Row {
        Row::new()
            .with("tag", Datum::set(self.tag))
            .with("vlan_mode", Datum::set(self.mode.as_ref().map(VlanMode::to_string)))
            .with("trunks", Datum::set(self.trunks.iter().copied()))
    }
}

impl PortRow {
    /// Its tag, VLAN mode and trunks.
    pub fn vlan(&self) -> Vlan {
        Vlan { tag: self.tag, mode: self.vlan_mode.clone(), trunks: self.trunks.clone() }
    }
}
