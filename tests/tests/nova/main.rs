//! What moves between hosts: Nova's instances, and HA routers.

mod instances;
mod routers;

use neutron_lab::Ini;

fn firewall(driver: &str) -> Ini {
    Ini::new().set("securitygroup", "firewall_driver", driver)
}
