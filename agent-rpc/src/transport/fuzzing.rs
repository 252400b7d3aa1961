//! Entry points for the targets in `fuzz/`.

use std::sync::Arc;

use futures_util::FutureExt;
use serde_json::value::RawValue;

use super::notifications::{Format, message};
use super::{Incoming, Request, Shared, Source, Target, envelope};
use crate::notify::Notification;
use crate::resources::{Primitive, Resource, ResourceVersions};
use crate::{DhcpEvent, Error, RequestContext, Settings, SettingsError, TransportUrl};

/// A cast's or call's method, and the text of its arguments.
pub fn open_request(body: &[u8]) -> Result<(String, Box<RawValue>), Error> {
    let request = cast(body)?;
    Ok((request.method().into(), request.args()?))
}

/// The cast that we would send.
pub fn seal_request(method: &str, args: &RawValue) -> Result<Vec<u8>, Error> {
    envelope::encode_request(&RequestContext::admin(), &Target::new("topic"), method, &args, None)
}

/// A reply's call id and the text of its result, or `None` for a keep-alive.
pub fn open_reply(body: &[u8]) -> Result<Option<(String, Box<RawValue>)>, Error> {
    let Some(reply) = envelope::decode_reply(body.into())? else { return Ok(None) };
    let result = reply.outcome?.parse().map_err(|error| Error::invalid("result", error))?;
    Ok(Some((reply.call_id, result)))
}

/// The reply that we would send.
pub fn seal_reply(call_id: &str, result: &RawValue) -> Result<Vec<u8>, Error> {
    envelope::encode_reply(call_id, Ok(&result))
}

/// The context of a cast or call.
pub fn open_context(body: &[u8]) -> Result<RequestContext, Error> {
    cast(body)?.context()
}

/// A cast that we would send in this context.
pub fn seal_context(context: &RequestContext) -> Result<Vec<u8>, Error> {
    envelope::encode_request(context, &Target::new("topic"), "method", &(), None)
}

/// The parts of an oslo.messaging notification, and the message that we would send for them.
pub struct RelayedNotification {
    /// The message id, publisher id, event type, priority and the payload's text.
    pub fields: [String; 5],
    /// The time of sending.
    pub timestamp: Option<std::time::SystemTime>,
    /// The context.
    pub context: RequestContext,
    /// The same notification, written again.
    pub body: Vec<u8>,
}

/// Reads an oslo.messaging notification, and writes it again.
pub fn relay_notification(body: &[u8], format: Format) -> Result<RelayedNotification, Error> {
    let (header, json) = message::decode(body.into())?;
    let payload: &RawValue = json.parse().map_err(|error| Error::invalid("payload", error))?;
    let (context, timestamp) = (json.context()?, header.time());
    let body = message::encode(&header, &context, &payload, format)?;
    let message::Header { message_id, publisher_id, event_type, priority, .. } = header;
    let fields = [message_id, publisher_id, event_type, priority.to_string(), payload.get().into()];
    Ok(RelayedNotification { fields, timestamp, context, body })
}

/// A message as a layer 2 agent receives it.
pub fn notification(body: &[u8]) -> Result<Notification, Error> {
    accept(body)
}

/// A message as a DHCP agent receives it.
pub fn dhcp_event(body: &[u8]) -> Result<DhcpEvent, Error> {
    accept(body)
}

/// The readable objects in the result of a `bulk_pull`.
pub fn pulled(result: &[u8]) -> Vec<Resource> {
    let objects: Vec<Primitive<'_>> = serde_json::from_slice(result).unwrap_or_default();
    let versions = ResourceVersions::default();
    objects.iter().for_each(|object| object.note_versions(&versions));
    objects.iter().filter_map(|object| object.read().ok()).collect()
}

/// Each broker's password, once the URL's options have been applied. It reads no TLS file.
pub fn passwords(url: TransportUrl) -> Result<Vec<String>, SettingsError> {
    let brokers = Settings::new(url).resolve()?.url.brokers;
    Ok(brokers.into_iter().map(|broker| broker.password).collect())
}

fn accept<T: Incoming>(body: &[u8]) -> Result<T, Error> {
    T::accept(cast(body)?).now_or_never().expect("a cast needs no broker")
}

/// A request that wants no answer, on a transport that never connects.
fn cast(body: &[u8]) -> Result<Request, Error> {
    let envelope::RequestMessage { method, args, .. } = envelope::decode_request(body.into())?;
    let shared = Arc::new(Shared::new(Settings::new(TransportUrl::default())));
    let source = Arc::new(Source::Fanout("topic".into()));
    Ok(Request { method, args, source, reply_to: None, shared })
}
