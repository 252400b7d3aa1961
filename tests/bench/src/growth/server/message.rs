//! oslo.messaging's casts and replies, ready to publish.

use serde_json::{Value, json};

use super::shapes::{self, PROJECT, Type};
use super::template::{escaped, fill};
use crate::growth::model::Port;

/// The exchange that routes calls, and casts for one host.
pub(super) const CONTROL_EXCHANGE: &str = "neutron";

pub(in crate::growth) struct Message {
    pub(super) exchange: String,
    pub(super) key: String,
    pub(super) body: String,
}

impl Message {
    /// Pushes an object that one of [`shapes`] made.
    pub(in crate::growth) fn updated(kind: Type, object: &str) -> Self {
        Self::push(kind, object, "updated")
    }

    pub(in crate::growth) fn deleted(kind: Type, id: &str) -> Self {
        Self::push(kind, &shapes::deleted(kind, id), "deleted")
    }

    pub(in crate::growth) fn port(port: &Port) -> Self {
        Self::updated(Type::Port, &shapes::port(port))
    }

    /// Tells the DHCP agent on `host` of a new port.
    pub(in crate::growth) fn port_created(host: &str, port: &Port) -> Self {
        let port = shapes::api_port(port);
        let args = fill!(json!({"payload": {"port": "<port>", "priority": 0}}), port = port);
        Self::to_host("dhcp_agent", host, "port_create_end", &args)
    }

    /// The length of its body, in bytes.
    pub(in crate::growth) fn size(&self) -> usize {
        self.body.len()
    }

    /// Gives the OVS agent on `host` the whole of l2population's entries for some networks.
    pub(super) fn forwarding_entries(host: &str, entries: &Value) -> Self {
        let args = escaped(&json!({"fdb_entries": entries}));
        Self::to_host("q-agent-notifier-l2population-update", host, "add_fdb_entries", &args)
    }

    /// Answers `call` with a result.
    pub(super) fn reply(call: &Value, result: &str) -> Self {
        let text = |name: &str| call[name].as_str().expect("a call that wants a reply");
        let reply = fill!(
            json!({"result": "<result>", "failure": null, "ending": true, "_msg_id": "$call$",
                "_unique_id": "$unique$"}),
            result = result,
            call = text("_msg_id"),
            unique = unique_id(),
        );
        Self::sealed(String::new(), text("_reply_q").to_owned(), &reply)
    }

    fn push(kind: Type, object: &str, event: &str) -> Self {
        let args = fill!(
            json!({"resource_list": ["<object>"], "event_type": "$event$"}),
            object = object,
            event = event,
        );
        Self::sealed(kind.exchange(), String::new(), &cast("push", "1.1", &args))
    }

    fn to_host(topic: &str, host: &str, method: &str, args: &str) -> Self {
        let key = format!("{topic}.{host}");
        Self::sealed(CONTROL_EXCHANGE.to_owned(), key, &cast(method, "1.0", args))
    }

    fn sealed(exchange: String, key: String, message: &str) -> Self {
        let body = format!(r#"{{"oslo.version": "2.0", "oslo.message": "{message}"}}"#);
        Self { exchange, key, body }
    }
}

fn unique_id() -> String {
    format!("{:032x}", fastrand::u128(..))
}

fn cast(method: &str, version: &str, args: &str) -> String {
    fill!(cast_shape(), method = method, version = version, args = args, unique = unique_id())
}

/// A cast carries the context of the request that caused it, here a user's with a Fernet token.
fn cast_shape() -> Value {
    let user = "3f1b9c52e7a04d68b0c4a9d27e5f8136";
    let context = json!({
        "user": user, "user_id": user, "user_name": "nova", "project": PROJECT,
        "project_id": PROJECT, "project_name": "service", "system_scope": null, "domain": null,
        "user_domain": "default", "project_domain": "default", "is_admin": true,
        "is_admin_project": true, "read_only": false, "show_deleted": false,
        "auth_token": "x".repeat(183), "roles": ["admin", "member", "reader", "service"],
        "request_id": "req-5d0c7e1a-8b34-4f6e-9a21-c3d4e5f60718",
        "global_request_id": "req-0a1b2c3d-4e5f-4a6b-8c7d-9e0f1a2b3c4d", "resource_uuid": null,
        "user_identity": format!("{user} {PROJECT} - - default default"),
        "timestamp": "2026-01-05 09:30:00.000000", "has_global_access": true,
        "can_set_project_id": true,
    });
    let mut cast = json!({
        "method": "$method$", "version": "$version$", "args": "<args>", "_unique_id": "$unique$",
    });
    for (name, value) in context.as_object().into_iter().flatten() {
        cast[format!("_context_{name}")] = value.clone();
    }
    cast
}
