//! An incoming cast or call.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::envelope::{self, Json, ReplyTo};
use super::link::Outgoing;
use super::{Shared, Source};
use crate::{Error, RemoteError, RequestContext};

/// A cast or call for one of an [`Endpoint`](crate::Endpoint)'s methods.
pub struct Request {
    pub(super) method: String,
    pub(super) args: Json,
    pub(super) source: Arc<Source>,
    pub(super) reply_to: Option<ReplyTo>,
    pub(super) shared: Arc<Shared>,
}

impl Request {
    /// The method's name.
    pub fn method(&self) -> &str {
        &self.method
    }

    /// The method's arguments.
    pub fn args<'a, T: Deserialize<'a>>(&'a self) -> Result<T, Error> {
        self.args.parse().map_err(|e| Error::invalid(format!("arguments of {}", self.method), e))
    }

    /// The sender's context. It is parsed on each call. To act on the sender's behalf, pass it to
    /// [`Transport::with_context`](crate::Transport::with_context).
    pub fn context(&self) -> Result<RequestContext, Error> {
        self.args.context()
    }

    /// How the request arrived.
    pub fn source(&self) -> &Source {
        &self.source
    }

    /// Whether the sender waits for an answer.
    pub fn is_call(&self) -> bool {
        self.reply_to.is_some()
    }

    /// Answers a call. For a cast it does nothing.
    pub async fn reply(self, result: &impl Serialize) -> Result<(), Error> {
        self.answer(Ok(result)).await
    }

    /// Answers a call with an exception. For a cast it does nothing.
    pub async fn fail(self, error: &RemoteError) -> Result<(), Error> {
        self.answer(Err::<&(), _>(error)).await
    }

    async fn answer(self, outcome: Result<&impl Serialize, &RemoteError>) -> Result<(), Error> {
        let Some(ReplyTo { call_id, queue }) = &self.reply_to else { return Ok(()) };
        let body = envelope::encode_reply(call_id, outcome)?;
        let message =
            Outgoing { exchange: None, key: queue, body: &body, expiry: None, queue: None };
        self.shared.send(&self.method, self.shared.settings.rpc_response_timeout, message).await
    }
}

/// Leaves out the arguments and the context, which may be large or private.
impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut out = f.debug_struct("Request");
        out.field("method", &self.method).field("source", &self.source).finish_non_exhaustive()
    }
}
