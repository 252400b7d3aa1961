//! The request context: on whose behalf a message is sent.

use std::fmt;

use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value};
use uuid::Uuid;

/// In a message, each of the context's keys has this prefix.
const PREFIX: &str = "_context_";

/// The keys that identify a request and its sender, and that hold no credential.
const PUBLIC_KEYS: [&str; 17] = [
    "domain",
    "domain_name",
    "global_request_id",
    "is_admin",
    "project",
    "project_domain",
    "project_domain_name",
    "project_id",
    "project_name",
    "request_id",
    "roles",
    "system_scope",
    "user",
    "user_domain",
    "user_domain_name",
    "user_id",
    "user_name",
];

/// On whose behalf a message is sent: the dictionary of an oslo.context `RequestContext`.
///
/// Services add keys of their own, so every key is kept, and a context that is passed on arrives
/// whole. A typed getter treats a value of another type as missing. `Debug` shows only what
/// [`redacted`](Self::redacted) keeps. The default is the empty context.
///
/// The broker does not check a context: any client that may publish can claim any identity.
///
/// ```
/// use agent_rpc::RequestContext;
///
/// let context = RequestContext::user("alice", "demo")
///     .with("roles", ["member"])
///     .with("auth_token", "gAAAA");
/// assert_eq!(context.project_id(), Some("demo"));
/// assert_eq!(context.auth_token(), Some("gAAAA"));
/// assert!(!format!("{context:?}").contains("gAAAA"));
/// ```
#[derive(Clone, Default, PartialEq, Eq)]
pub struct RequestContext(Map<String, Value>);

impl RequestContext {
    /// An administrator with no user or project, as services use between themselves. The request
    /// id is new.
    pub fn admin() -> Self {
        Self::fresh().with("is_admin", true).with("roles", ["admin", "member", "reader"])
    }

    /// A user of a project, with no roles and no token. The request id is new.
    pub fn user(user_id: &str, project_id: &str) -> Self {
        // oslo.context reads `user`, and most services read `user_id`.
        let user = Self::fresh().with("user", user_id).with("user_id", user_id);
        user.with("project_id", project_id).with("is_admin", false)
    }

    fn fresh() -> Self {
        Self::default().with("request_id", format!("req-{}", Uuid::new_v4()))
    }

    /// Sets a key, such as `roles`, `auth_token` or `global_request_id`.
    #[must_use]
    pub fn with(mut self, key: impl Into<String>, value: impl Into<Value>) -> Self {
        self.0.insert(key.into(), value.into());
        self
    }

    /// The value of any key.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.0.get(key)
    }

    /// The id under which the sending service logs the request.
    pub fn request_id(&self) -> Option<&str> {
        self.text("request_id")
    }

    /// The id that follows a request from one service to the next.
    pub fn global_request_id(&self) -> Option<&str> {
        self.text("global_request_id")
    }

    /// The user.
    pub fn user_id(&self) -> Option<&str> {
        self.text("user_id").or_else(|| self.text("user"))
    }

    /// The project.
    pub fn project_id(&self) -> Option<&str> {
        self.text("project_id").or_else(|| self.text("project"))
    }

    /// The user's roles.
    pub fn roles(&self) -> impl Iterator<Item = &str> {
        self.get("roles").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str)
    }

    /// Whether the sender claims an administrator's rights.
    pub fn is_admin(&self) -> bool {
        self.get("is_admin") == Some(&Value::Bool(true))
    }

    /// The user's Keystone token, which is a secret.
    pub fn auth_token(&self) -> Option<&str> {
        self.text("auth_token")
    }

    /// A copy with only the request ids, the ids and names of the user, project and domains, the
    /// roles, `system_scope` and `is_admin`. Any other key might hold a secret.
    #[must_use]
    pub fn redacted(&self) -> Self {
        let public = self.0.iter().filter(|(key, _)| PUBLIC_KEYS.contains(&key.as_str()));
        Self(public.map(|(key, value)| (key.clone(), value.clone())).collect())
    }

    fn text(&self, key: &str) -> Option<&str> {
        self.get(key)?.as_str()
    }
}

impl fmt::Debug for RequestContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut out = f.debug_struct("RequestContext");
        for (key, value) in self.redacted().0.iter().filter(|(_, value)| !value.is_null()) {
            out.field(key, &format_args!("{value}"));
        }
        out.finish_non_exhaustive()
    }
}

/// A context as the prefixed keys of a message. Reading one skips the message's other keys.
pub(crate) struct Packed<C>(pub(crate) C);

impl Serialize for Packed<&RequestContext> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self(RequestContext(entries)) = self;
        serializer.collect_map(entries.iter().map(|(key, value)| (format!("{PREFIX}{key}"), value)))
    }
}

impl<'de> Deserialize<'de> for Packed<RequestContext> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct PrefixedKeys;

        impl<'de> Visitor<'de> for PrefixedKeys {
            type Value = RequestContext;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a message")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<RequestContext, A::Error> {
                let mut entries = Map::new();
                while let Some(key) = map.next_key::<String>()? {
                    match key.strip_prefix(PREFIX) {
                        Some(key) => _ = entries.insert(key.into(), map.next_value()?),
                        None => _ = map.next_value::<IgnoredAny>()?,
                    }
                }
                Ok(RequestContext(entries))
            }
        }

        deserializer.deserialize_map(PrefixedKeys).map(Self)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn unpack(message: Value) -> RequestContext {
        serde_json::from_value::<Packed<RequestContext>>(message).unwrap().0
    }

    #[test]
    fn a_context_is_passed_on_whole_and_without_the_rest_of_its_message() {
        let packed = json!({"_context_user": "u", "_context_quota": {"a": [null]}, "_context_": 1});
        let mut message = packed.clone();
        message["args"] = json!({"_context_inner": 2});
        assert_eq!(json!(Packed(&unpack(message))), packed);
    }

    #[test]
    fn a_value_of_another_type_is_missing_and_grants_nothing() {
        let context = unpack(json!({"_context_is_admin": "false", "_context_roles": [1, "reader"],
            "_context_user_id": null, "_context_user": "u", "_context_request_id": 7}));
        assert!(!context.is_admin());
        assert_eq!(Vec::from_iter(context.roles()), ["reader"]);
        assert_eq!((context.user_id(), context.request_id()), (Some("u"), None));
    }

    #[test]
    fn only_known_keys_are_shown_and_on_one_line() {
        let context = RequestContext::user("ali\nce", "demo")
            .with("auth_token", "hunter2")
            .with("trace_info", json!({"hmac_key": "hunter2"}));
        let shown = format!("{context:?}");
        assert!(shown.contains(r#"user_id: "ali\nce""#) && !shown.contains("hunter2"), "{shown}");
        assert_eq!(context.redacted().auth_token(), None);
        assert_eq!(context.redacted().request_id(), context.request_id());
    }
}
