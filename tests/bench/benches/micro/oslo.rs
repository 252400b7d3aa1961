//! oslo.messaging's envelopes, and the versioned objects inside them.

use agent_rpc::fuzzing::{notification, open_request, pulled, seal_request};
use agent_rpc::notify::Notification;
use agent_rpc::resources::Push;
use criterion::{Criterion, Throughput};
use serde_json::value::to_raw_value;
use serde_json::{Value, json};

use crate::SIZES;
use crate::policy::{ip, mac, port_id};

pub(crate) fn bench(criterion: &mut Criterion) {
    let arguments = json!({"resource_list": [port(0)], "event_type": "updated"});
    let arguments = to_raw_value(&arguments).expect("JSON");
    let seal = || seal_request("push", &arguments).expect("a message");
    let push = seal();
    let ports = Value::from_iter((0..SIZES[0]).map(port)).to_string();

    let mut group = criterion.benchmark_group("oslo");
    group.throughput(Throughput::Bytes(push.len() as u64));
    group.bench_function("seal an envelope", |b| b.iter(seal));
    group.bench_function("open an envelope", |b| b.iter(|| open_request(&push).expect("a cast")));
    group.bench_function("read a port's push", |b| {
        b.iter(|| match notification(&push) {
            Ok(Notification::Pushes(pushes)) if matches!(pushes[..], [Push::Updated(_)]) => pushes,
            other => panic!("not an update: {other:?}"),
        });
    });
    group.throughput(Throughput::Bytes(ports.len() as u64));
    group.bench_function("read a host's pulled ports", |b| {
        b.iter(|| assert_eq!(pulled(ports.as_bytes()).len(), SIZES[0] as usize));
    });
}

/// A guest's port, bound to a host.
fn port(number: u32) -> Value {
    // Only the form of the other ids matters.
    let id = port_id(number).to_string();
    let segment =
        json!({"id": id, "network_id": id, "network_type": "vxlan", "segmentation_id": 7});
    let level = json!({
        "port_id": id, "host": "compute-1", "level": 0, "driver": "openvswitch",
        "segment_id": id, "segment": versioned("NetworkSegment", segment),
    });
    let binding = json!({
        "port_id": id, "host": "compute-1", "status": "ACTIVE", "vif_type": "ovs",
        "vnic_type": "normal", "profile": "{}", "vif_details": r#"{"port_filter": true}"#,
    });
    let address =
        json!({"port_id": id, "subnet_id": id, "network_id": id, "ip_address": ip(number)});
    let fields = json!({
        "id": id, "network_id": id, "project_id": id, "revision_number": 4, "status": "ACTIVE",
        "mac_address": mac(number).to_string(), "admin_state_up": true,
        "device_owner": "compute:nova", "device_id": id, "security_group_ids": [id],
        "created_at": "2026-01-01T00:00:00Z", "updated_at": "2026-01-01T00:00:05Z",
        "security": versioned("PortSecurity", json!({"id": id, "port_security_enabled": true})),
        "fixed_ips": [versioned("IPAllocation", address)],
        "bindings": [versioned("PortBinding", binding)],
        "binding_levels": [versioned("PortBindingLevel", level)],
    });
    versioned("Port", fields)
}

fn versioned(name: &str, data: Value) -> Value {
    json!({
        "versioned_object.name": name, "versioned_object.namespace": "versionedobjects",
        "versioned_object.version": "1.0", "versioned_object.data": data,
    })
}
