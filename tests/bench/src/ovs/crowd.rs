//! The guests that fill the host.
//!
//! They are spread over five networks. Each is in the default group, which admits its own
//! members, and in one with ten rules for ranges of TCP ports.

use std::thread;
use std::time::{Duration, Instant};

use neutron_lab::{Cloud, Host, Network, Vm, eventually, id};
use serde_json::{Value, json};

use crate::timing::when;

const NETWORKS: u16 = 5;
const RULES: u16 = 10;
/// The most ports in one request to the API.
const BULK: usize = 20;
/// The `device_id` that tells their ports from the others.
const DEVICE: &str = "crowd";

pub(super) fn cidr(network: u16) -> String {
    format!("10.{network}.0.0/22")
}

/// The first of the 500 TCP ports that are open to `10.{rule}.0.0/16`.
fn first_open_port(rule: u16) -> u16 {
    1000 * rule + 1
}

pub(super) struct Crowd(Vec<Tenant>);

/// One network's part of the crowd, and two guests that are plugged before it.
pub(super) struct Tenant {
    number: u16,
    guests: Vec<Vm>,
    /// A member of the default group.
    pub(super) insider: Vm,
    /// A guest whose datagrams no rule admits.
    pub(super) outsider: Vm,
}

impl Crowd {
    /// Creates `size` guests, not yet plugged. `first` is network 0, and `member` any guest in
    /// the default group.
    pub(super) fn create(host: &Host, first: &Network, member: &Vm, size: usize) -> Self {
        let cloud = host.cloud();
        let groups = json!([id(&ranges_group(cloud)), member.port()["security_groups"][0]]);
        let outsiders = cloud.create("security_group", json!({"name": "outsiders"}));
        let kind = first.body["provider:network_type"].as_str().expect("a network's type");
        let tenant = |number: u16| {
            let network =
                if number == 0 { first.clone() } else { cloud.network(kind, &cidr(number)) };
            let count = (usize::from(number)..size).step_by(NETWORKS.into()).len();
            Tenant {
                number,
                guests: create_guests(host, &network, &groups, count),
                insider: host.vm(&network, json!({})),
                outsider: host.vm(&network, json!({"security_groups": [id(&outsiders)]})),
            }
        };
        let tenants: Vec<_> = (0..NETWORKS).map(tenant).collect();
        cloud.boot(tenants.iter().flat_map(|tenant| [&tenant.insider, &tenant.outsider]));
        Self(tenants)
    }

    /// Plugs them all in one transaction, and waits until the switch has applied it.
    pub(super) fn plug(&self, host: &Host) {
        let commands: Vec<_> = self.guests().map(|(_, vm)| vm.plug_commands("br-int")).collect();
        // They may be too long for one argument of `bash -c`.
        let file = host.write("plug-commands", commands.join(" "));
        host.vsctl(&format!("$(< {})", file.display()));
    }

    /// When the server first calls every port ACTIVE.
    pub(super) fn wait_active(&self, cloud: &Cloud) -> Instant {
        let query = format!("select distinct status from ports where device_id = '{DEVICE}'");
        when("every port to be ACTIVE", Duration::from_millis(250), || {
            cloud.sql(&query) == "ACTIVE"
        })
    }

    /// A guest of network 0.
    pub(super) fn first(&self) -> (&Tenant, &Vm) {
        self.guests().next().expect("a guest")
    }

    /// About ten guests, evenly spread from the first to be plugged to the last.
    pub(super) fn sample(&self) -> Vec<(&Tenant, &Vm)> {
        let count = self.guests().count();
        let is_picked =
            |index: usize| index.is_multiple_of(count.div_ceil(10)) || index == count - 1;
        let picked = self.guests().enumerate().filter(|&(index, _)| is_picked(index));
        picked.map(|(_, guest)| guest).collect()
    }

    pub(super) fn guests(&self) -> impl Iterator<Item = (&Tenant, &Vm)> {
        self.0.iter().flat_map(|tenant| tenant.guests.iter().map(move |guest| (tenant, guest)))
    }
}

impl Tenant {
    /// Shows that the outsider reaches an open port, so only policy stops its datagrams.
    pub(super) fn check_outsider_is_wired(&self, guest: &Vm) {
        let probe = self.outsider.probe(guest).port(first_open_port(self.number));
        eventually("an outsider to reach an open port", || probe.tcp());
    }
}

pub(crate) fn ranges_group(cloud: &Cloud) -> Value {
    let group = cloud.create("security_group", json!({"name": "ranges"}));
    let rule = |rule| {
        json!({
            "project_id": cloud.project_id(), "security_group_id": id(&group),
            "direction": "ingress", "protocol": "tcp", "remote_ip_prefix": format!("10.{rule}.0.0/16"),
            "port_range_min": first_open_port(rule), "port_range_max": first_open_port(rule) + 499,
        })
    };
    let rules = json!({"security_group_rules": Value::from_iter((0..RULES).map(rule))});
    cloud.request("POST", "security-group-rules", Some(rules));
    group
}

/// Makes the guests of one request while the server answers the next.
fn create_guests(host: &Host, network: &Network, groups: &Value, count: usize) -> Vec<Vm> {
    let cloud = host.cloud();
    let port = json!({
        "project_id": cloud.project_id(), "network_id": network.id, "security_groups": groups,
        "device_owner": "compute:nova", "device_id": DEVICE, "binding:host_id": host.name(),
    });
    let guest = |port: &Value| {
        let vm = Vm::new(host, port.clone());
        vm.configure_addresses();
        vm
    };
    thread::scope(|scope| {
        let mut makers = Vec::new();
        for ports in vec![port; count].chunks(BULK) {
            let ports = cloud.request("POST", "ports", Some(json!({"ports": ports})));
            let make = move || Vec::from_iter(ports.as_array().expect("ports").iter().map(guest));
            makers.push(scope.spawn(make));
        }
        makers.into_iter().flat_map(|maker| maker.join().expect("guests")).collect()
    })
}
