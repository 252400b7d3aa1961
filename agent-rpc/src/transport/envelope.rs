//! oslo.messaging's message format: a JSON object, as a string, inside a JSON object.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use serde_json::json;
use serde_json::value::RawValue;
use uuid::Uuid;

use super::Target;
use crate::context::Packed;
use crate::{Error, RemoteError, RequestContext, Version};

/// The longest method, namespace, id or queue name in a request. Ids outlive their messages.
const MAX_NAME: usize = 255;

/// 32 random hex digits, the form of message ids and of random queue names.
pub(super) fn random_id() -> String {
    Uuid::new_v4().simple().to_string()
}

/// Where the answer to a call goes.
#[derive(Debug, Clone, Serialize)]
pub(super) struct ReplyTo {
    #[serde(rename = "_msg_id")]
    pub(super) call_id: String,
    #[serde(rename = "_reply_q")]
    pub(super) queue: String,
}

/// One value of a message, left as text until its type is known. It owns the whole message
/// so that a large value is never copied.
pub(crate) struct Json {
    message: String,
    range: Option<Range<usize>>,
}

impl Json {
    pub(super) fn new(message: String, range: Option<Range<usize>>) -> Self {
        Self { message, range }
    }

    /// The context of the message around the value.
    pub(super) fn context(&self) -> Result<RequestContext, Error> {
        serde_json::from_str(&self.message).map(|Packed(context)| context).map_err(unreadable)
    }

    pub(crate) fn parse<'a, T: Deserialize<'a>>(&'a self) -> serde_json::Result<T> {
        serde_json::from_str(self.range.clone().map_or("null", |range| &self.message[range]))
    }
}

/// Where `value`, which was parsed out of `message`, lies in it.
pub(super) fn range_in(message: &str, value: Option<&RawValue>) -> Option<Range<usize>> {
    let text = value?.get();
    let start = text.as_ptr().addr() - message.as_ptr().addr();
    Some(start..start + text.len())
}

pub(super) fn seal(message: &impl Serialize) -> Result<Vec<u8>, Error> {
    let message = serde_json::to_string(message).map_err(|e| Error::invalid("message", e))?;
    Ok(json!({"oslo.version": "2.0", "oslo.message": message}).to_string().into_bytes())
}

pub(super) fn check_size(body: &[u8], limit: usize) -> Result<(), Error> {
    if body.len() > limit { Err(Error::TooLarge { size: body.len(), limit }) } else { Ok(()) }
}

/// The message inside an envelope, or the body itself if that has no envelope.
pub(super) fn open(body: Vec<u8>) -> Result<String, Error> {
    #[derive(Deserialize)]
    struct Envelope {
        #[serde(rename = "oslo.message")]
        message: Option<String>,
    }
    match serde_json::from_slice::<Envelope>(&body).map_err(unreadable)?.message {
        Some(message) => Ok(message),
        None => String::from_utf8(body).map_err(|_| Error::invalid("message", "not UTF-8")),
    }
}

/// serde's own text can quote the message, whose context may hold a user's token.
pub(super) fn unreadable(error: serde_json::Error) -> Error {
    Error::invalid("message", format!("{:?} error at byte {}", error.classify(), error.column()))
}

/// Writes a call, or without `reply_to` a cast.
pub(super) fn encode_request(
    context: &RequestContext,
    target: &Target,
    method: &str,
    args: &impl Serialize,
    reply_to: Option<&ReplyTo>,
) -> Result<Vec<u8>, Error> {
    #[derive(Serialize)]
    struct Message<'a, A> {
        method: &'a str,
        args: &'a A,
        version: Version,
        #[serde(skip_serializing_if = "Option::is_none")]
        namespace: Option<&'a str>,
        #[serde(flatten)]
        reply_to: Option<&'a ReplyTo>,
        _unique_id: String,
        #[serde(flatten)]
        context: Packed<&'a RequestContext>,
    }
    seal(&Message {
        method,
        args,
        version: target.version,
        namespace: target.namespace.as_deref(),
        reply_to,
        _unique_id: random_id(),
        context: Packed(context),
    })
}

/// A cast or call as it arrived. The sender's context stays in `args`' message, unread.
pub(super) struct RequestMessage {
    pub(super) method: String,
    pub(super) version: Version,
    pub(super) namespace: Option<String>,
    pub(super) unique_id: Option<String>,
    pub(super) reply_to: Option<ReplyTo>,
    pub(super) args: Json,
}

pub(super) fn decode_request(body: Vec<u8>) -> Result<RequestMessage, Error> {
    #[derive(Deserialize)]
    struct Fields<'a> {
        method: String,
        version: Option<String>,
        namespace: Option<String>,
        #[serde(borrow)]
        args: Option<&'a RawValue>,
        _unique_id: Option<String>,
        _msg_id: Option<String>,
        _reply_q: Option<String>,
    }
    let message = open(body)?;
    let Fields { method, version, namespace, args, _unique_id, _msg_id, _reply_q } =
        serde_json::from_str(&message).map_err(unreadable)?;
    let names = [&namespace, &_unique_id, &_msg_id, &_reply_q].into_iter().flatten();
    if names.chain([&method]).any(|name| name.len() > MAX_NAME) {
        return Err(Error::invalid("message", format!("a name or id is over {MAX_NAME} bytes")));
    }
    let range = range_in(&message, args);
    Ok(RequestMessage {
        method,
        version: version.map(|text| text.parse()).transpose()?.unwrap_or_default(),
        namespace,
        unique_id: _unique_id,
        reply_to: _msg_id.zip(_reply_q).map(|(call_id, queue)| ReplyTo { call_id, queue }),
        args: Json { message, range },
    })
}

pub(super) fn encode_reply(
    call_id: &str,
    outcome: Result<&impl Serialize, &RemoteError>,
) -> Result<Vec<u8>, Error> {
    #[derive(Serialize)]
    struct Message<'a, T> {
        _msg_id: &'a str,
        _unique_id: String,
        result: Option<&'a T>,
        failure: Option<String>,
        ending: bool,
    }
    let failure = outcome.err().map(|RemoteError { class, module, message }| {
        json!({"class": class, "module": module, "message": message, "tb": [], "args": [message],
            "kwargs": {}})
        .to_string()
    });
    let result = outcome.ok();
    seal(&Message { _msg_id: call_id, _unique_id: random_id(), result, failure, ending: true })
}

/// The answer to a call.
pub(super) struct ReplyMessage {
    pub(super) call_id: String,
    pub(super) outcome: Result<Json, Error>,
}

/// Reads a reply. A keep-alive, which only says that the call is still running, gives `None`.
pub(super) fn decode_reply(body: Vec<u8>) -> Result<Option<ReplyMessage>, Error> {
    #[derive(Deserialize)]
    struct Fields<'a> {
        _msg_id: String,
        #[serde(borrow)]
        result: Option<&'a RawValue>,
        failure: Option<String>,
        #[serde(default)]
        ending: bool,
    }
    let message = open(body)?;
    let Fields { _msg_id: call_id, result, failure, ending } =
        serde_json::from_str(&message).map_err(unreadable)?;
    let range = range_in(&message, result);
    let outcome = match failure {
        Some(failure) => Err(serde_json::from_str(&failure).map_or_else(unreadable, Error::Remote)),
        None if ending => Ok(Json { message, range }),
        None => return Ok(None),
    };
    Ok(Some(ReplyMessage { call_id, outcome }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_without_an_envelope_is_read_as_it_is() {
        let request = decode_request(br#"{"method": "m", "args": {"a": [1]}}"#.into()).unwrap();
        assert_eq!((request.method.as_str(), request.version), ("m", Version::new(1, 0)));
        assert_eq!(request.args.parse::<serde_json::Value>().unwrap(), json!({"a": [1]}));
        assert!(request.reply_to.is_none());
    }

    #[test]
    fn an_overlong_name_is_refused() {
        for key in ["method", "namespace", "_unique_id", "_msg_id", "_reply_q"] {
            let decode = |length| {
                let mut message = json!({"method": "m"});
                message[key] = "x".repeat(length).into();
                decode_request(seal(&message).unwrap()).map(drop)
            };
            assert_eq!(decode(MAX_NAME), Ok(()));
            assert!(decode(MAX_NAME + 1).unwrap_err().to_string().contains("over 255"), "{key}");
        }
    }

    #[test]
    fn deep_nesting_is_skipped_where_it_is_not_read_and_refused_where_it_is() {
        let deep = "[".repeat(100_000) + &"]".repeat(100_000);
        let body = format!(r#"{{"method": "m", "_context_x": {deep}, "args": {deep}}}"#);
        let args = decode_request(body.into()).unwrap().args;
        assert!(args.parse::<serde_json::Value>().unwrap_err().to_string().contains("recursion"));
        assert!(matches!(args.context(), Err(Error::Invalid { .. })));
    }

    #[test]
    fn a_keep_alive_is_not_an_answer() {
        let reply = |ending| {
            let message =
                json!({"_msg_id": "1", "result": null, "failure": null, "ending": ending});
            decode_reply(seal(&message).unwrap()).unwrap()
        };
        assert!(reply(false).is_none());
        assert_eq!(reply(true).unwrap().outcome.unwrap().parse::<Option<u8>>().unwrap(), None);
    }

    #[test]
    fn an_unreadable_message_is_not_quoted() {
        for body in [r#""gAAAA-token""#, r#"{"oslo.message": "\"gAAAA-token\""}"#] {
            let error = decode_request(body.into()).err().unwrap();
            assert!(!format!("{error} {error:?}").contains("token"), "{error}");
        }
    }
}
