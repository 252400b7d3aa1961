//! A feature's calls to the server.

use std::any::Any;
use std::fmt::Debug;
use std::time::Instant;

use agent_rpc::PluginClient;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use net_support::Backoff;
use tracing::warn;

/// A call to the server, as a value. The agent makes it beside its loop.
pub trait Rpc: Debug + Send + Sync + 'static {
    /// What the server answers.
    type Output: Send + 'static;

    /// Its label in the metric `rpc_seconds`.
    const KIND: &'static str;

    /// What it does, to follow "cannot" in the log.
    fn purpose(&self) -> String;

    /// Makes the call.
    fn call(
        &self,
        server: &PluginClient,
    ) -> impl Future<Output = Result<Self::Output, agent_rpc::Error>> + Send;

    /// Gets the answer for `check`, which must change nothing on the server. By default it gets none.
    fn dry_run(
        &self,
        _server: &PluginClient,
        _host: &str,
    ) -> impl Future<Output = Result<Option<Self::Output>, agent_rpc::Error>> + Send {
        async { Ok(None) }
    }
}

/// Any [`Rpc`].
#[derive(Debug)]
pub struct Call(Box<dyn AnyRpc>);

/// A [`Call`] that has ended.
#[derive(Debug)]
pub struct Reply {
    call: Call,
    output: Option<Output>,
}

type Output = Box<dyn Any + Send>;
type Outcome<'a> = BoxFuture<'a, Result<Option<Output>, agent_rpc::Error>>;

trait AnyRpc: Any + Debug + Send + Sync {
    fn kind(&self) -> &'static str;
    fn purpose(&self) -> String;
    fn call<'a>(&'a self, server: &'a PluginClient) -> Outcome<'a>;
    fn dry_run<'a>(&'a self, server: &'a PluginClient, host: &'a str) -> Outcome<'a>;
}

impl<R: Rpc> AnyRpc for R {
    fn kind(&self) -> &'static str {
        R::KIND
    }

    fn purpose(&self) -> String {
        Rpc::purpose(self)
    }

    fn call<'a>(&'a self, server: &'a PluginClient) -> Outcome<'a> {
        async { Ok(Some(Box::new(Rpc::call(self, server).await?) as Output)) }.boxed()
    }

    fn dry_run<'a>(&'a self, server: &'a PluginClient, host: &'a str) -> Outcome<'a> {
        async { Ok(Rpc::dry_run(self, server, host).await?.map(|it| Box::new(it) as Output)) }
            .boxed()
    }
}

impl Call {
    /// Wraps a call.
    pub fn new(rpc: impl Rpc) -> Self {
        Self(Box::new(rpc))
    }

    pub(crate) fn kind(&self) -> &'static str {
        self.0.kind()
    }

    pub(crate) async fn run(self, server: &PluginClient) -> Reply {
        let output = self.0.call(server).await.unwrap_or_else(|error| {
            warn!("cannot {}, and will try again: {error}", self.0.purpose());
            None
        });
        Reply { call: self, output }
    }

    pub(crate) async fn dry_run(
        self,
        server: &PluginClient,
        host: &str,
    ) -> Result<Option<Reply>, agent_rpc::Error> {
        let output = self.0.dry_run(server, host).await?;
        Ok(output.is_some().then_some(Reply { call: self, output }))
    }

    /// Ends the call with what `serve` makes of it, if it is an `R`.
    #[cfg(test)]
    pub(crate) fn serve<R: Rpc>(
        self,
        serve: impl FnOnce(&R) -> Option<R::Output>,
    ) -> Result<Reply, Self> {
        match (&*self.0 as &dyn Any).downcast_ref().map(serve) {
            Some(output) => {
                Ok(Reply { call: self, output: output.map(|it| Box::new(it) as Output) })
            }
            None => Err(self),
        }
    }
}

impl Reply {
    pub(crate) fn is_success(&self) -> bool {
        self.output.is_some()
    }

    /// The call, and its output unless it failed. A reply to another type of call is given back.
    pub fn of<R: Rpc>(self) -> Result<(R, Option<R::Output>), Self> {
        if !(&*self.call.0 as &dyn Any).is::<R>() {
            return Err(self);
        }
        let call = (self.call.0 as Box<dyn Any>).downcast().expect("its type was just checked");
        Ok((*call, self.output.and_then(|output| output.downcast().ok()).map(|output| *output)))
    }
}

/// Says when to fetch something: at first, after news that it has changed, and with a back-off
/// after a failure. One call is under way at a time, so an answer is never older than the last.
#[derive(Debug, Clone, Default)]
pub struct Fetch {
    is_current: bool,
    is_busy: bool,
    retry: Backoff,
}

impl Fetch {
    /// Starts a fetch, if one is due.
    pub fn start(&mut self, now: Instant) -> bool {
        let is_due = !self.is_current && self.is_idle(now);
        if is_due {
            (self.is_current, self.is_busy) = (true, true);
        }
        is_due
    }

    /// Whether no call is under way, and no back-off either.
    pub fn is_idle(&self, now: Instant) -> bool {
        !self.is_busy && self.retry.is_ready(now)
    }

    /// Starts another call about the same object, which no fetch may overtake.
    pub fn start_other(&mut self) {
        self.is_busy = true;
    }

    /// Whether there has been no news since the last fetch started.
    pub fn is_current(&self) -> bool {
        self.is_current
    }

    /// Makes a fetch due.
    pub fn outdate(&mut self) {
        self.is_current = false;
    }

    /// Makes a fetch due, and ends any back-off.
    pub fn restart(&mut self) {
        self.outdate();
        self.retry.reset();
    }

    /// Ends a call, but keeps the count of failures.
    pub fn finished(&mut self) {
        self.is_busy = false;
    }

    /// Ends a call, and forgets earlier failures.
    pub fn succeeded(&mut self) {
        self.finished();
        self.retry.reset();
    }

    /// Ends a call, and makes a fetch due after a delay.
    pub fn failed(&mut self, now: Instant) {
        self.finished();
        self.outdate();
        self.retry.failed(now);
    }

    /// When that delay ends, unless it has.
    pub fn retry_at(&self, now: Instant) -> Option<Instant> {
        self.retry.pending(now)
    }
}
