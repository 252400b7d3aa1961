//! The checks that say whether this host gives guests their leases.

use std::collections::BTreeMap;

use neutron_types::NetworkId;

use crate::state::{Phase, Summary};

/// Fails while the agent is disabled, unless the server is set to leave such an agent its networks.
pub(crate) fn admin_state(is_disabled: bool, networks: usize) -> Result<String, String> {
    const DISABLED: &str = "it is disabled: its admin_state_up is false";
    match (is_disabled, networks) {
        (false, _) => Ok("up".into()),
        (true, 0) => Err(DISABLED.into()),
        (true, _) => Ok(format!("{DISABLED}, but it still has networks")),
    }
}

/// Fails while a daemon does not answer, or if the host can serve none of its networks. A network
/// that fails beside sound ones, or at the server, may be its tenant's doing, and does not count.
pub(crate) fn daemons(
    networks: &BTreeMap<NetworkId, Summary>,
    faults: &[(NetworkId, String)],
) -> Result<String, String> {
    let serves_any = networks.values().any(|it| matches!(it.phase, Phase::Served | Phase::Saved));
    let unserved = networks.values().find(|it| it.fails_on_host && !serves_any);
    match (faults, unserved.and_then(|network| network.error.as_ref())) {
        ([], None) => Ok("none is dead or silent".into()),
        ([], Some(error)) => Err(format!("no network is served in full: {error}")),
        ([(_, only)], _) => Err(only.clone()),
        ([(_, first), rest @ ..], _) => Err(format!("{first}, and {} more fail", rest.len())),
    }
}
