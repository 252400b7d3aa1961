//! Neutron's REST API.

use std::net::SocketAddr;
use std::sync::MutexGuard;
use std::time::Duration;

use serde_json::{Value, json};
use ureq::http::Request;

use super::{Addresses, Cloud, Controller};
use crate::namespace::Netns;

pub(super) const ADDRESS: SocketAddr = SocketAddr::new(Controller::IP, 9696);

/// A network with the first of its subnets.
#[derive(Clone, Debug)]
pub struct Network {
    /// The network's id.
    pub id: String,
    /// The subnet's id.
    pub subnet_id: String,
    /// The network as the API showed it.
    pub body: Value,
}

/// The `id` of a resource that the API returned.
#[track_caller]
pub fn id(resource: &Value) -> &str {
    resource["id"].as_str().expect("a resource with an id")
}

impl Cloud {
    /// Makes a request under `/v2.0/`. Returns the reply without its outer key, or the failure.
    pub fn try_request(
        &self,
        method: &str,
        path: &str,
        body: Option<Value>,
    ) -> Result<Value, String> {
        send(self.controller().netns(), method, path, body)
    }

    /// As [`Cloud::try_request`], for a request that must succeed.
    #[track_caller]
    pub fn request(&self, method: &str, path: &str, body: Option<Value>) -> Value {
        match self.try_request(method, path, body) {
            Ok(reply) => reply,
            Err(error) => panic!("{method} {path}: {error}"),
        }
    }

    /// Reads a resource or a list, such as `ports?network_id=...`.
    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.request("GET", path, None)
    }

    /// Creates a resource of a `kind` such as `security_group_rule`, in this test's project.
    #[track_caller]
    pub fn create(&self, kind: &str, fields: Value) -> Value {
        let fields = merge(json!({"project_id": self.project_id()}), fields);
        if kind == "port" && fields.get("fixed_ips").is_none() {
            return self.create_addressed_port(fields);
        }
        let body = self.request("POST", &collection(kind), Some(json!({kind: fields})));
        if kind == "subnet" {
            self.addresses().add_subnet(&fields, body.clone());
        }
        body
    }

    #[track_caller]
    fn create_addressed_port(&self, fields: Value) -> Value {
        loop {
            let Some(fixed_ips) = self.addresses().next(&fields["network_id"]) else {
                return self.request("POST", "ports", Some(json!({"port": fields})));
            };
            let port = merge(fields.clone(), json!({"fixed_ips": fixed_ips}));
            match self.try_request("POST", "ports", Some(json!({"port": port}))) {
                Ok(body) => return body,
                // Neutron has given it to a port that it made itself, such as a floating IP's.
                Err(error) if error.contains("IpAddressAlreadyAllocated") => {}
                Err(error) => panic!("POST ports: {error}"),
            }
        }
    }

    fn addresses(&self) -> MutexGuard<'_, Addresses> {
        self.0.addresses.lock().expect("the cloud's addresses")
    }

    /// Changes a resource.
    #[track_caller]
    pub fn update(&self, kind: &str, id: &str, fields: Value) -> Value {
        self.request("PUT", &format!("{}/{id}", collection(kind)), Some(json!({kind: fields})))
    }

    /// Deletes a resource.
    #[track_caller]
    pub fn delete(&self, kind: &str, id: &str) {
        self.request("DELETE", &format!("{}/{id}", collection(kind)), None);
        if kind == "subnet" {
            self.addresses().remove_subnet(id);
        }
    }

    /// Creates a network of a `kind` such as `vxlan`, with one subnet and no DHCP. Flat and VLAN
    /// networks are on physical network 1.
    #[track_caller]
    pub fn network(&self, kind: &str, cidr: &str) -> Network {
        self.network_with(kind, cidr, json!({}), json!({}))
    }

    /// As [`Cloud::network`], with more fields for the network and for the subnet.
    #[track_caller]
    pub fn network_with(&self, kind: &str, cidr: &str, network: Value, subnet: Value) -> Network {
        let mut provider = json!({"provider:network_type": kind});
        if matches!(kind, "flat" | "vlan") {
            provider["provider:physical_network"] = self.physnet(1).into();
        }
        let body = self.create("network", merge(provider, network));
        let subnet = self.subnet(id(&body), cidr, subnet);
        Network { id: id(&body).to_owned(), subnet_id: id(&subnet).to_owned(), body }
    }

    /// Adds a subnet, with no DHCP unless `fields` enables it.
    #[track_caller]
    pub fn subnet(&self, network_id: &str, cidr: &str, fields: Value) -> Value {
        let version = if cidr.contains(':') { 6 } else { 4 };
        let base = json!({
            "network_id": network_id, "cidr": cidr, "ip_version": version, "enable_dhcp": false,
        });
        self.create("subnet", merge(base, fields))
    }
}

/// `base` with the keys of `more` put over it.
pub(super) fn merge(mut base: Value, more: Value) -> Value {
    let Value::Object(more) = more else { panic!("fields must be a JSON object, not {more}") };
    base.as_object_mut().expect("an object").extend(more);
    base
}

fn collection(kind: &str) -> String {
    match kind {
        "policy" => "qos/policies".to_owned(),
        _ => format!("{}s", kind.replace('_', "-")),
    }
}

pub(super) fn send(
    netns: &Netns,
    method: &str,
    path: &str,
    body: Option<Value>,
) -> Result<Value, String> {
    let request = Request::builder()
        .method(method)
        .uri(format!("http://{ADDRESS}/v2.0/{path}"))
        .header("Content-Type", "application/json")
        .body(body.map(|body| body.to_string()).unwrap_or_default())
        .map_err(|error| error.to_string())?;
    let config = ureq::Agent::config_builder()
        .proxy(None)
        .http_status_as_error(false)
        .timeout_global(Some(Duration::from_secs(180)))
        .build();
    let mut reply =
        netns.enter(|| config.new_agent().run(request)).map_err(|error| error.to_string())?;
    let text = reply.body_mut().read_to_string().map_err(|error| error.to_string())?;
    if !reply.status().is_success() {
        return Err(format!("{}: {text}", reply.status()));
    }
    Ok(match serde_json::from_str(&text) {
        Ok(Value::Object(map)) if map.len() == 1 => map.into_iter().map(|(_, v)| v).next(),
        other => other.ok(),
    }
    .unwrap_or_default())
}
