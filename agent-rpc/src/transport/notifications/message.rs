//! A notification on the wire.

use std::time::SystemTime;

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::Offset;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use uuid::Uuid;

use super::{Format, Priority};
use crate::context::Packed;
use crate::transport::envelope::{self, Json};
use crate::{Error, RequestContext};

/// All of a notification but its payload and context.
#[derive(Debug)]
pub(crate) struct Header {
    pub(crate) message_id: String,
    pub(crate) publisher_id: String,
    pub(crate) event_type: String,
    pub(crate) priority: Priority,
    pub(crate) timestamp: Option<Timestamp>,
}

impl Header {
    /// The header of an event that happens now.
    pub(super) fn new(publisher_id: &str, event_type: &str, priority: Priority) -> Self {
        Self {
            message_id: Uuid::new_v4().to_string(),
            publisher_id: publisher_id.into(),
            event_type: event_type.into(),
            priority,
            timestamp: Some(Timestamp::now()),
        }
    }

    pub(crate) fn time(&self) -> Option<SystemTime> {
        self.timestamp.map(SystemTime::from)
    }
}

/// Writes a notification. The context is redacted, as notifications reach many readers.
pub(crate) fn encode(
    header: &Header,
    context: &RequestContext,
    payload: &impl Serialize,
    format: Format,
) -> Result<Vec<u8>, Error> {
    #[derive(Serialize)]
    struct Message<'a, P> {
        message_id: &'a str,
        publisher_id: &'a str,
        event_type: &'a str,
        priority: String,
        payload: &'a P,
        timestamp: Option<String>,
        _unique_id: String,
        #[serde(flatten)]
        context: Packed<&'a RequestContext>,
    }
    let message = Message {
        message_id: &header.message_id,
        publisher_id: &header.publisher_id,
        event_type: &header.event_type,
        priority: header.priority.to_string().to_ascii_uppercase(),
        payload,
        timestamp: header.timestamp.map(|time| time.strftime("%Y-%m-%d %H:%M:%S.%6f").to_string()),
        _unique_id: envelope::random_id(),
        context: Packed(&context.redacted()),
    };
    match format {
        Format::V1 => serde_json::to_vec(&message).map_err(|e| Error::invalid("message", e)),
        Format::V2 => envelope::seal(&message),
    }
}

/// Reads a notification of either format, and leaves its payload as text.
pub(crate) fn decode(body: Vec<u8>) -> Result<(Header, Json), Error> {
    #[derive(Deserialize)]
    struct Fields<'a> {
        message_id: Option<String>,
        publisher_id: Option<String>,
        event_type: String,
        priority: String,
        timestamp: Option<String>,
        #[serde(borrow)]
        payload: Option<&'a RawValue>,
    }
    let message = envelope::open(body)?;
    let fields: Fields<'_> = serde_json::from_str(&message).map_err(envelope::unreadable)?;
    let header = Header {
        message_id: fields.message_id.unwrap_or_default(),
        publisher_id: fields.publisher_id.unwrap_or_default(),
        event_type: fields.event_type,
        priority: fields.priority.parse()?,
        timestamp: fields.timestamp.as_deref().and_then(parse_time),
    };
    let range = envelope::range_in(&message, fields.payload);
    Ok((header, Json::new(message, range)))
}

/// oslo.messaging writes UTC with no offset. Other senders may give an offset.
fn parse_time(text: &str) -> Option<Timestamp> {
    text.parse().ok().or_else(|| Offset::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn read(message: Value) -> Result<Header, Error> {
        decode(message.to_string().into()).map(|(header, _)| header)
    }

    #[test]
    fn only_format_2_has_an_envelope_and_neither_has_the_token() {
        let header = Header::new("me", "a.b", Priority::Warn);
        let context = RequestContext::user("u", "p").with("auth_token", "hunter2");
        for (format, key) in [(Format::V1, "event_type"), (Format::V2, "oslo.message")] {
            let body = encode(&header, &context, &json!([1]), format).unwrap();
            let sent: Value = serde_json::from_slice(&body).unwrap();
            assert!(sent[key].is_string() && !sent.to_string().contains("hunter2"), "{sent}");
            let (read, payload) = decode(body).unwrap();
            assert_eq!((&read.message_id, read.priority), (&header.message_id, Priority::Warn));
            assert_eq!(payload.parse::<Vec<u8>>().unwrap(), [1]);
            assert_eq!(payload.context().unwrap(), context.redacted());
        }
    }

    #[test]
    fn a_time_is_in_utc_unless_it_has_an_offset() {
        for (text, second) in [
            ("1970-01-01 00:01:40.000001", Some(100)),
            ("1970-01-01 00:01:40", Some(100)),
            ("1970-01-01T01:01:40+01:00", Some(100)),
            ("yesterday", None),
        ] {
            let header = read(json!({"event_type": "e", "priority": "info", "timestamp": text}));
            assert_eq!(header.unwrap().timestamp.map(Timestamp::as_second), second, "{text}");
        }
    }

    #[test]
    fn a_message_needs_an_event_type_and_a_known_priority() {
        assert!(read(json!({"event_type": "e", "priority": "INFO", "publisher_id": null})).is_ok());
        for message in [json!({"priority": "INFO"}), json!({"event_type": "e", "priority": "LOUD"})]
        {
            assert!(matches!(read(message), Err(Error::Invalid { .. })));
        }
    }
}
