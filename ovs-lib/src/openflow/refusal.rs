//! The errors that a switch sends.

use std::fmt;

/// Why a switch refused a request. It prints under the name that OpenFlow gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SwitchError {
    /// The error's type; `0xffff` for one of Open vSwitch's own.
    pub kind: u16,
    /// Its code within that type.
    pub code: u16,
}

/// Each type's prefix, and the names of its codes from 0 up.
const NAMES: [(u16, &str, &str); 8] = [
    (
        1,
        "OFPBRC",
        "BAD_VERSION BAD_TYPE BAD_MULTIPART BAD_EXPERIMENTER BAD_EXP_TYPE EPERM BAD_LEN \
         BUFFER_EMPTY BUFFER_UNKNOWN BAD_TABLE_ID IS_SECONDARY BAD_PORT BAD_PACKET",
    ),
    (
        2,
        "OFPBAC",
        "BAD_TYPE BAD_LEN BAD_EXPERIMENTER BAD_EXP_TYPE BAD_OUT_PORT BAD_ARGUMENT EPERM TOO_MANY \
         BAD_QUEUE BAD_OUT_GROUP MATCH_INCONSISTENT UNSUPPORTED_ORDER BAD_TAG BAD_SET_TYPE \
         BAD_SET_LEN BAD_SET_ARGUMENT",
    ),
    (
        3,
        "OFPBIC",
        "UNKNOWN_INST UNSUP_INST BAD_TABLE_ID UNSUP_METADATA UNSUP_METADATA_MASK BAD_EXPERIMENTER \
         BAD_EXP_TYPE BAD_LEN EPERM DUP_INST",
    ),
    (
        4,
        "OFPBMC",
        "BAD_TYPE BAD_LEN BAD_TAG BAD_DL_ADDR_MASK BAD_NW_ADDR_MASK BAD_WILDCARDS BAD_FIELD \
         BAD_VALUE BAD_MASK BAD_PREREQ DUP_FIELD EPERM",
    ),
    (
        5,
        "OFPFMFC",
        "UNKNOWN TABLE_FULL BAD_TABLE_ID OVERLAP EPERM BAD_TIMEOUT BAD_COMMAND BAD_FLAGS",
    ),
    (
        SwitchError::PORT_MOD_FAILED,
        "OFPPMFC",
        "BAD_PORT BAD_HW_ADDR BAD_CONFIG BAD_ADVERTISE EPERM",
    ),
    (
        12,
        "OFPMMFC",
        "UNKNOWN METER_EXISTS INVALID_METER UNKNOWN_METER BAD_COMMAND BAD_FLAGS BAD_RATE \
         BAD_BURST BAD_BAND BAD_BAND_VALUE OUT_OF_METERS OUT_OF_BANDS",
    ),
    (
        17,
        "OFPBFC",
        "UNKNOWN EPERM BAD_ID BUNDLE_EXIST BUNDLE_CLOSED OUT_OF_BUNDLES BAD_TYPE BAD_FLAGS \
         MSG_BAD_LEN MSG_BAD_XID MSG_UNSUP MSG_CONFLICT MSG_TOO_MANY MSG_FAILED TIMEOUT",
    ),
];

impl SwitchError {
    /// The type of every refusal to change a port.
    pub(super) const PORT_MOD_FAILED: u16 = 7;

    /// The meter to be added is there already.
    pub const METER_EXISTS: Self = Self { kind: 12, code: 1 };
    /// The meter to be changed is not there.
    pub const UNKNOWN_METER: Self = Self { kind: 12, code: 3 };
}

impl fmt::Display for SwitchError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, code } = *self;
        let standard = NAMES.iter().find(|(known, ..)| *known == kind);
        let standard = standard
            .and_then(|(_, prefix, names)| Some((*prefix, names.split(' ').nth(code.into())?)));
        let (prefix, name) = match (kind, code, standard) {
            (.., Some(name)) => name,
            (0xffff, 15, _) => ("NXBAC", "BAD_CONJUNCTION"),
            (0xffff, 42, _) => ("NXBAC", "CT_DATAPATH_SUPPORT"),
            (0xffff, 43, _) => ("NXBMC", "CT_DATAPATH_SUPPORT"),
            _ => return write!(out, "error type {kind}, code {code}"),
        };
        write!(out, "{prefix}_{name}")
    }
}

impl std::error::Error for SwitchError {}
