//! Fuzz targets for the agents' parsers. `scripts/fuzz` runs them.
//!
//! This crate is empty without `--cfg fuzzing`, which also opens each `fuzzing` module of the
//! others. No target uses the network, or a file outside a temporary folder of its own.

#![cfg(fuzzing)]

mod admin;
mod config;
mod control;
mod dnsmasq;
mod guests;
mod iptables;
mod log;
mod openflow;
mod oslo;
mod ovs_state;
mod ovsdb;
mod state;

/// Panics if an input breaks a property, and otherwise says whether the parser accepted it.
pub type Target = fn(&[u8]) -> bool;

/// Every target, by the name of its folder in `seeds/` and of its dictionary.
pub const TARGETS: &[(&str, Target)] = &[
    ("admin_http", admin::http),
    ("admin_socket", admin::socket),
    ("config", config::files),
    ("dhcp_networks", dnsmasq::networks),
    ("dhcp_saved", dnsmasq::saved),
    ("dhcp_text", dnsmasq::tenant_text),
    ("guest_dhcp", guests::dhcp),
    ("guest_dns", guests::dns),
    ("iptables", iptables::saved),
    ("logged_frames", log::frame),
    ("openflow_bytes", openflow::bytes),
    ("openflow_dump", openflow::dump_text),
    ("openflow_group", openflow::group_text),
    ("openflow_text", openflow::text),
    ("oslo_envelopes", oslo::envelopes),
    ("oslo_notifications", oslo::notifications),
    ("oslo_objects", oslo::objects),
    ("ovs_control", control::replies),
    ("ovs_saved_state", ovs_state::file),
    ("ovsdb", ovsdb::frames),
    ("ovsdb_tables", ovsdb::tables),
    ("state_files", state::files),
    ("transport_url", config::transport_url),
];

/// Splits an input at lines of `%%`. Sections that it lacks are empty.
fn sections<const N: usize>(input: &[u8]) -> [String; N] {
    let text = String::from_utf8_lossy(input);
    let mut sections = text.splitn(N, "\n%%\n");
    std::array::from_fn(|_| sections.next().unwrap_or_default().to_owned())
}

#[track_caller]
fn assert_one_line(text: impl ToString) {
    let text = text.to_string();
    assert!(!text.contains(char::is_control), "{text:?} has a control character");
}
