//! The resources that the host offers to the Placement service.
//!
//! The agent only checks and reports them. The server does the rest.

use std::collections::{BTreeMap, BTreeSet};

use agent_runtime::{Config, ConfigError};
use net_support::Gather;
use serde_json::{Map, Value, json};

use super::options::AgentOptions;

/// The two rates of a resource that is counted in each direction.
const BY_DIRECTION: &[&str] = &["egress", "ingress"];
/// The one rate of a resource that is not.
const ANY_DIRECTION: &[&str] = &["any"];

/// The `resource_provider_*` fields of the state report.
pub(super) fn report(
    config: &Config,
    host: &str,
    options: &AgentOptions,
) -> Result<Map<String, Value>, ConfigError> {
    let devices = options
        .bridge_mappings
        .values()
        .map(String::as_str)
        .chain([options.tunnelled_network_rp_name.as_str()]);
    let devices: BTreeSet<_> = devices.gather();
    let bandwidths = rates(&options.resource_provider_bandwidths, BY_DIRECTION, "").and_then(
        |rates| match rates.keys().find(|name| !devices.contains(name.as_str())) {
            Some(name) => Err(format!("{name:?} is not in bridge_mappings")),
            None => Ok(rates),
        },
    );
    let directed = &options.resource_provider_packet_processing_with_direction;
    let shared = match &options.resource_provider_packet_processing_without_direction {
        shared if shared.is_empty() || directed.is_empty() => rates(shared, ANY_DIRECTION, host),
        _ => Err("resource_provider_packet_processing_with_direction is set too".into()),
    };
    let hypervisor =
        options.resource_provider_default_hypervisor.clone().unwrap_or_else(hypervisor_name);
    let fields = [
        ("bandwidths", bandwidths),
        ("inventory_defaults", inventory(&options.resource_provider_inventory_defaults)),
        ("packet_processing_with_direction", rates(directed, BY_DIRECTION, host)),
        ("packet_processing_without_direction", shared),
        (
            "packet_processing_inventory_defaults",
            inventory(&options.resource_provider_packet_processing_inventory_defaults),
        ),
        (
            "hypervisors",
            Ok(hypervisors(&devices, &options.resource_provider_hypervisors, &hypervisor)),
        ),
    ];
    // Each field has the name of the option that it comes from.
    let field = |(name, value): (&str, Result<Map<_, _>, String>)| {
        let name = format!("resource_provider_{name}");
        let value = value.map_err(|problem| config.error("ovs", &name, problem))?;
        Ok((name, value.into()))
    };
    fields.into_iter().map(field).collect()
}

/// Reads `name:rate:rate` items. A bare name or an empty rate means that the rate is not limited,
/// and an empty name stands for `unnamed`.
fn rates(
    items: &[String],
    directions: &[&str],
    unnamed: &str,
) -> Result<Map<String, Value>, String> {
    let mut providers = Map::new();
    for item in items {
        let mut parts = item.split(':');
        let name = parts.next().filter(|name| !name.is_empty()).unwrap_or(unnamed);
        let rates: Vec<_> = parts.collect();
        if !rates.is_empty() && rates.len() != directions.len() {
            return Err(format!("{item:?} is not name:{}", directions.join(":")));
        }
        let mut by_direction = Map::new();
        for (index, &direction) in directions.iter().enumerate() {
            let rate = rates.get(index).filter(|rate| !rate.is_empty());
            by_direction.insert(direction.into(), json!(rate.map(|rate| count(rate)).transpose()?));
        }
        if providers.insert(name.into(), by_direction.into()).is_some() {
            return Err(format!("{name:?} is listed twice"));
        }
    }
    Ok(providers)
}

/// Reads the fields of an inventory that an operator may set.
fn inventory(fields: &BTreeMap<String, String>) -> Result<Map<String, Value>, String> {
    let field = |(name, text): (&String, &String)| {
        let value = match name.as_str() {
            "allocation_ratio" => match text.trim().parse::<f64>() {
                Ok(ratio) if ratio.is_finite() && ratio >= 0.0 => json!(ratio),
                _ => return Err(format!("{text:?} is not a ratio of 0 or more")),
            },
            "min_unit" | "max_unit" | "reserved" | "step_size" => json!(count(text)?),
            _ => return Err(format!("{name:?} is not a field of an inventory")),
        };
        Ok((name.clone(), value))
    };
    fields.iter().map(field).collect()
}

/// The hypervisor that each device belongs to.
fn hypervisors(
    devices: &BTreeSet<&str>,
    named: &BTreeMap<String, String>,
    default: &str,
) -> Map<String, Value> {
    let hypervisor =
        |device| named.get(device).filter(|name| !name.is_empty()).map_or(default, |name| name);
    devices.iter().map(|&device| (device.into(), hypervisor(device).into())).collect()
}

/// The name that libvirt, and so Nova, gives this hypervisor: its fully qualified host name.
fn hypervisor_name() -> String {
    let short = nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
    if short.contains('.') || short.starts_with("localhost") {
        return short;
    }
    let hints = dns_lookup::AddrInfoHints { flags: nix::libc::AI_CANONNAME, ..Default::default() };
    dns_lookup::getaddrinfo(Some(&short), None, Some(hints))
        .ok()
        .and_then(|mut found| found.next()?.ok()?.canonname)
        .filter(|name| !name.starts_with("localhost"))
        .unwrap_or(short)
}

fn count(text: &str) -> Result<u64, String> {
    text.trim().parse().map_err(|_| format!("{text:?} is not a whole number of 0 or more"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(items: &[&str], directions: &[&str]) -> Result<Value, String> {
        let items: Vec<_> = items.iter().map(ToString::to_string).collect();
        rates(&items, directions, "node1").map(Value::from)
    }

    #[test]
    fn missing_rates_are_null_and_a_missing_name_is_the_host() {
        assert_eq!(
            parse(&["br-a:10:20", "br-b::5", "br-c"], BY_DIRECTION).unwrap(),
            json!({
                "br-a": {"egress": 10, "ingress": 20},
                "br-b": {"egress": null, "ingress": 5},
                "br-c": {"egress": null, "ingress": null},
            })
        );
        assert_eq!(parse(&[":7"], ANY_DIRECTION).unwrap(), json!({"node1": {"any": 7}}));
    }

    #[test]
    fn bad_rates_are_refused_with_the_cause() {
        for (items, cause) in [
            (&["br-a:1"][..], "is not name:egress:ingress"),
            (&["br-a:-1:1"], "is not a whole number"),
            (&["node1", "::"], "listed twice"),
        ] {
            assert!(parse(items, BY_DIRECTION).unwrap_err().contains(cause), "{items:?}");
        }
    }

    #[test]
    fn an_inventory_takes_only_its_own_fields() {
        let one = |name: &str, value: &str| inventory(&[(name.into(), value.into())].into());
        assert_eq!(one("allocation_ratio", "1.5").unwrap()["allocation_ratio"], 1.5);
        assert_eq!(one("reserved", "3").unwrap()["reserved"], 3);
        assert!(one("total", "3").is_err() && one("allocation_ratio", "nan").is_err());
    }
}
