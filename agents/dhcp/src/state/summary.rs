//! One network's condition, as the operator's subcommands show it.

/// How a network is doing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    Served,
    /// It is served from saved state.
    Saved,
    /// The fetch, the DHCP port or the first call to the driver is still to come.
    Waiting,
    /// Some step is being retried. The rest may well be served.
    Failing,
    /// The network is down, or has no subnet with DHCP.
    Idle,
    Leaving,
}

impl Phase {
    pub(crate) const ALL: [Self; 6] =
        [Self::Served, Self::Saved, Self::Waiting, Self::Failing, Self::Idle, Self::Leaving];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Served => "served",
            Self::Saved => "saved",
            Self::Waiting => "waiting",
            Self::Failing => "failing",
            Self::Idle => "idle",
            Self::Leaving => "leaving",
        }
    }
}

pub(crate) struct Summary {
    pub(crate) phase: Phase,
    pub(crate) ports: usize,
    /// The latest error, while the network is failing.
    pub(crate) error: Option<String>,
    /// Whether the driver keeps failing, as opposed to the server.
    pub(crate) fails_on_host: bool,
}
