//! The action that sends a packet to a controller, with all of its arguments.

use strum::{Display, EnumString, FromRepr};

use super::{Action, MeterId};

/// The arguments of `controller(...)`.
///
/// ```
/// use ovs_lib::flow::{Action, Controller, MeterId};
///
/// let action: Action = Controller::new().userdata([1, 2]).meter(MeterId(7)).into();
/// assert_eq!(action.to_string(), "controller(userdata=01.02,meter_id=7)");
/// ```
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct Controller {
    /// How many bytes of the packet are asked for. Open vSwitch sends the whole packet regardless.
    pub max_len: u16,
    /// The id of the controllers that get the packet. A connection of this library has id 0.
    pub id: u16,
    /// The reason that the controller is given.
    pub reason: PacketInReason,
    /// Bytes that the controller gets with the packet.
    pub userdata: Vec<u8>,
    /// Whether the packet waits for the controller to resume it, which this library cannot do.
    pub pause: bool,
    /// The meter that limits what is sent to the controller. The flow's other actions are not
    /// limited.
    pub meter: Option<MeterId>,
}

impl Default for Controller {
    fn default() -> Self {
        Self {
            max_len: u16::MAX,
            id: 0,
            reason: PacketInReason::Action,
            userdata: Vec::new(),
            pause: false,
            meter: None,
        }
    }
}

impl Controller {
    /// Sends the whole packet, with no userdata and no limit.
    pub fn new() -> Self {
        Self::default()
    }

    /// Asks for so many bytes of the packet.
    #[must_use]
    pub fn max_len(self, max_len: u16) -> Self {
        Self { max_len, ..self }
    }

    /// Sends these bytes with the packet.
    #[must_use]
    pub fn userdata(self, userdata: impl Into<Vec<u8>>) -> Self {
        Self { userdata: userdata.into(), ..self }
    }

    /// Limits the packets that are sent by a meter.
    #[must_use]
    pub fn meter(self, meter: MeterId) -> Self {
        Self { meter: Some(meter), ..self }
    }
}

impl From<Controller> for Action {
    fn from(mut controller: Controller) -> Self {
        // On the wire, meter 0 stands for no meter.
        controller.meter.take_if(|meter| meter.0 == 0);
        if controller == Controller::new().max_len(controller.max_len) {
            Self::controller(controller.max_len)
        } else {
            Self::ToController(Box::new(controller))
        }
    }
}

/// Why a packet was sent to the controller.
///
/// It prints and parses as its name in `ovs-ofctl`.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Display, EnumString, FromRepr,
)]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
#[non_exhaustive]
pub enum PacketInReason {
    /// It matched a flow of priority 0 with an empty match, or no flow.
    NoMatch = 0,
    /// An action of a flow sent it.
    Action = 1,
    /// Its TTL ran out.
    InvalidTtl = 2,
    /// An action in its action set sent it.
    ActionSet = 3,
    /// An action of a group sent it.
    Group = 4,
    /// An action of a packet-out sent it.
    PacketOut = 5,
}
