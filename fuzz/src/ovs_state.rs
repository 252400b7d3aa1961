//! The OVS agent's state file.

use std::sync::LazyLock;

use agent_runtime::saved::decode;
use agent_runtime::{Args, Config};
use neutron_ovs_agent::fuzzing::restore;
use neutron_ovs_agent::{PROGRAM, Settings};
use serde_json::Value;

const EVERY_FEATURE: &str = "
[DEFAULT]
host = host129
[ovs]
local_ip = 192.0.2.1
resource_provider_default_hypervisor = host1
[securitygroup]
firewall_driver = openvswitch
[agent]
tunnel_types = vxlan,gre,geneve
l2_population = true
enable_distributed_routing = true
extensions = qos,local_ip,log,dhcp,dns_forwarder
[dns_forwarder]
upstream_dns_server_ports = 127.0.0.1:5353
";

static SETTINGS: LazyLock<Settings> = LazyLock::new(|| {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, EVERY_FEATURE).unwrap();
    let args = Args::default().config_file(file.path());
    Settings::read(&Config::load_with_environment(&PROGRAM, &args, []).unwrap()).unwrap()
});

/// A whole file, or else the `state` in one, which no checksum keeps the fuzzer from changing.
///
/// A whole file counts as accepted only if a host takes in all that it has. So the replay of the
/// seed `version-1`, which must never be written again, shows that old files still open whole.
pub(crate) fn file(input: &[u8]) -> bool {
    if let Ok(state) = decode::<Value>("ovs-agent", 1, input) {
        let saved = restore(&SETTINGS, state.to_string().as_bytes());
        return saved.is_some_and(|saved| holds(&serde_json::from_slice(&saved).unwrap(), &state));
    }
    let Some(saved) = restore(&SETTINGS, input) else { return false };
    assert_eq!(restore(&SETTINGS, &saved), Some(saved), "what was saved came back otherwise");
    true
}

/// Whether `new` has all that `old` has. It may have more fields.
fn holds(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Object(new), Value::Object(old)) => {
            old.iter().all(|(key, old)| new.get(key).is_some_and(|new| holds(new, old)))
        }
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| holds(new, old))
        }
        _ => new == old,
    }
}
