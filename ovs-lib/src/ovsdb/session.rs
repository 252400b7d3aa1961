//! The task that owns the socket: connecting, JSON-RPC, echoes and the monitor.

#[cfg(fuzzing)]
pub mod fuzzing;

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use bytes::BytesMut;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, info, trace, warn};

use super::framer::Framer;
use super::transaction::DATABASE;
use super::value::parse_part;
use super::{Endpoint, Error, Options, Replica};

const FIRST_BACKOFF: Duration = Duration::from_millis(50);
/// A connection that lasted this long was a good one, and the back-off starts over.
const STABLE: Duration = Duration::from_secs(1);
/// How often the log repeats that the server is still away.
const REMINDER: Duration = Duration::from_secs(60);
/// Nothing more is queued for the socket while this many bytes wait for it.
const BACKLOG: usize = 64 << 10;
const READ_SIZE: usize = 8 << 10;

// The ids of the session's own requests. Transactions count up from the last.
const SCHEMA_ID: u64 = 0;
const MONITOR_ID: u64 = 1;
const ECHO_ID: u64 = 2;

/// What a client and its task both see.
#[derive(Debug)]
pub(super) struct Shared {
    pub(super) endpoint: Endpoint,
    pub(super) options: Options,
    pub(super) replica: watch::Sender<Replica>,
    pub(super) retry: Notify,
    /// Why there is no connection, if that is known.
    failure: Mutex<Option<String>>,
}

impl Shared {
    pub(super) fn new(endpoint: Endpoint, options: Options) -> Self {
        let replica = watch::Sender::default();
        Self { endpoint, options, replica, retry: Notify::new(), failure: Mutex::default() }
    }

    pub(super) fn unavailable(&self) -> Error {
        let failure = self.failure.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let cause = failure.unwrap_or_else(|| "it does not answer".into());
        Error::Unavailable { endpoint: self.endpoint.to_string(), cause }
    }

    /// Returns the failure that this one replaces.
    fn set_failure(&self, failure: Option<String>) -> Option<String> {
        let mut last = self.failure.lock().unwrap_or_else(PoisonError::into_inner);
        std::mem::replace(&mut last, failure)
    }
}

/// The right to decide a request's fate. The session takes it to send the request, and the caller
/// to give up on it, so a caller that wins knows that the request will never be sent.
#[derive(Debug, Clone, Default)]
pub(super) struct Claim(Arc<AtomicBool>);

impl Claim {
    pub(super) fn take(&self) -> bool {
        !self.0.swap(true, Ordering::Relaxed)
    }
}

type Reply = Result<String, Error>;

/// A transaction on its way to the socket.
#[derive(Debug)]
pub(super) struct Request {
    params: String,
    claim: Claim,
    reply: oneshot::Sender<Reply>,
}

impl Request {
    pub(super) fn new(params: String) -> (Self, Claim, oneshot::Receiver<Reply>) {
        let (reply, receiver) = oneshot::channel();
        let claim = Claim::default();
        (Self { params, claim: claim.clone(), reply }, claim, receiver)
    }
}

/// Keeps a session going until the task is aborted.
pub(super) async fn supervise(shared: Arc<Shared>, mut requests: mpsc::Receiver<Request>) {
    let endpoint = &shared.endpoint;
    let mut backoff = FIRST_BACKOFF;
    let mut warned = Instant::now();
    loop {
        let started = Instant::now();
        let mut session = Session::new(&shared);
        let Err(cause) = session.run(&mut requests).await;
        let was_connected = session.monitoring;
        drop(session);

        let cause = cause.to_string();
        let is_news = shared.set_failure(Some(cause.clone())).as_ref() != Some(&cause);
        if was_connected {
            warn!("lost OVSDB at {endpoint}: {cause}; reconnecting");
        } else if is_news || warned.elapsed() >= REMINDER {
            warn!("cannot reach OVSDB at {endpoint}: {cause}; retrying");
            warned = Instant::now();
        } else {
            debug!("still cannot reach OVSDB at {endpoint}: {cause}");
        }

        if was_connected && started.elapsed() >= STABLE {
            backoff = FIRST_BACKOFF;
        }
        let _ = timeout(backoff, shared.retry.notified()).await;
        backoff = backoff.saturating_mul(2).min(shared.options.max_backoff).max(FIRST_BACKOFF);
    }
}

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

async fn connect(shared: &Shared) -> io::Result<Box<dyn Stream>> {
    async fn tcp(host: &str, port: u16) -> io::Result<TcpStream> {
        let stream = TcpStream::connect((host, port)).await?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }
    match &shared.endpoint {
        Endpoint::Unix(path) => Ok(Box::new(UnixStream::connect(path).await?)),
        Endpoint::Tcp(host, port) => Ok(Box::new(tcp(host, *port).await?)),
        #[cfg(feature = "tls")]
        Endpoint::Ssl(host, port) => match &shared.options.tls {
            Some(tls) => Ok(Box::new(tls.connect(tcp(host, *port).await?).await?)),
            None => Err(io::Error::other("ssl: needs a key, a certificate and a CA certificate")),
        },
        #[cfg(not(feature = "tls"))]
        Endpoint::Ssl(..) => Err(io::Error::other("ssl: needs the tls feature of ovs-lib")),
    }
}

/// Why a session ended.
#[derive(Debug, thiserror::Error)]
enum Broken {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Database(#[from] Error),
    #[error("the server closed the connection")]
    Closed,
    #[error("no answer within {0:?}")]
    Silent(Duration),
}

#[derive(Deserialize)]
struct Message<'a> {
    #[serde(borrow)]
    id: Option<&'a RawValue>,
    method: Option<String>,
    #[serde(borrow)]
    params: Option<&'a RawValue>,
    #[serde(borrow)]
    result: Option<&'a RawValue>,
    #[serde(borrow)]
    error: Option<&'a RawValue>,
}

/// One connection. Dropping it fails the transactions in flight.
struct Session<'a> {
    shared: &'a Shared,
    /// Whether the snapshot has arrived. Transactions wait for it, so that each one's changes
    /// reach the replica, which the server sends before the transaction's own reply.
    monitoring: bool,
    output: BytesMut,
    last_id: u64,
    in_flight: HashMap<u64, oneshot::Sender<Reply>>,
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.shared.replica.send_if_modified(|replica| std::mem::take(&mut replica.connected));
    }
}

impl<'a> Session<'a> {
    fn new(shared: &'a Shared) -> Self {
        let (output, in_flight) = Default::default();
        Self { shared, monitoring: false, output, last_id: ECHO_ID, in_flight }
    }

    async fn run(&mut self, requests: &mut mpsc::Receiver<Request>) -> Result<Infallible, Broken> {
        let Options { timeout: limit, probe_interval, max_message, .. } = self.shared.options;
        // Times the whole set-up at first, and from then on the server's silence.
        let mut alarm = std::pin::pin!(sleep(limit));
        let stream = tokio::select! {
            stream = connect(self.shared) => stream?,
            () = &mut alarm => return Err(Broken::Silent(limit)),
        };
        let (mut reader, mut writer) = tokio::io::split(stream);
        let mut framer = Framer::new(max_message);
        let (mut probing, mut unflushed) = (false, false);
        self.call(SCHEMA_ID, "get_schema", &json!([DATABASE]).to_string());
        loop {
            framer.buffer.reserve(READ_SIZE);
            unflushed |= !self.output.is_empty();
            let has_room = self.monitoring && self.output.len() < BACKLOG;
            // Reading goes on during a write: the server stops reading while its own output waits.
            tokio::select! {
                biased;
                written = write(&mut writer, &mut self.output), if unflushed => {
                    written?;
                    unflushed = false;
                }
                Some(request) = requests.recv(), if has_room => self.send(request),
                read = reader.read_buf(&mut framer.buffer) => {
                    if read? == 0 {
                        return Err(Broken::Closed);
                    }
                    while let Some(message) = framer.next()? {
                        self.receive(&message)?;
                    }
                    if self.monitoring {
                        probing = false;
                        alarm.set(sleep(probe_interval));
                    }
                }
                () = &mut alarm => {
                    if !self.monitoring || probing {
                        return Err(Broken::Silent(if probing { probe_interval } else { limit }));
                    }
                    self.call(ECHO_ID, "echo", "[]");
                    probing = true;
                    alarm.set(sleep(probe_interval));
                }
            }
        }
    }

    fn call(&mut self, id: u64, method: &str, params: &str) {
        trace!("sending {method} {id}: {params}");
        self.output.extend_from_slice(format!(r#"{{"id":{id},"method":"{method}","#).as_bytes());
        for part in [r#""params":"#, params, "}"] {
            self.output.extend_from_slice(part.as_bytes());
        }
    }

    fn send(&mut self, request: Request) {
        if request.reply.is_closed() || !request.claim.take() {
            return;
        }
        self.in_flight.retain(|_, caller| !caller.is_closed());
        self.last_id += 1;
        self.in_flight.insert(self.last_id, request.reply);
        self.call(self.last_id, "transact", &request.params);
    }

    fn receive(&mut self, bytes: &[u8]) -> Result<(), Error> {
        trace!("received {}", String::from_utf8_lossy(bytes));
        let message: Message<'_> = serde_json::from_slice(bytes).map_err(Error::protocol)?;
        let params = message.params.map_or("[]", RawValue::get);
        let id = message.id.map_or("null", RawValue::get);
        match (message.method.as_deref(), id.parse::<u64>().ok()) {
            // Behind a backlog an answer adds nothing: any bytes tell the server that we live.
            (Some("echo"), _) if self.output.len() < BACKLOG => {
                let reply = format!(r#"{{"id":{id},"result":{params},"error":null}}"#);
                self.output.extend_from_slice(reply.as_bytes());
            }
            (Some("update2"), _) if self.monitoring => {
                let (_, updates): (IgnoredAny, &RawValue) =
                    serde_json::from_str(params).map_err(Error::protocol)?;
                let mut replica = self.shared.replica.borrow().clone();
                replica.apply(updates.get())?;
                self.shared.replica.send_replace(replica);
            }
            (None, Some(SCHEMA_ID)) => self.monitor(message.result("get_schema")?)?,
            (None, Some(MONITOR_ID)) => self.load(message.result("monitor_cond")?)?,
            (None, Some(id)) => {
                if let Some(caller) = self.in_flight.remove(&id) {
                    let _ = caller.send(message.result("the transaction").map(String::from));
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Asks for those of our columns that the server has: an older switch lacks some, and must
    /// still be readable, if only to learn its version.
    fn monitor(&mut self, schema: &str) -> Result<(), Error> {
        #[derive(Deserialize)]
        struct Schema {
            tables: BTreeMap<String, TableSchema>,
        }
        #[derive(Deserialize)]
        struct TableSchema {
            columns: BTreeMap<String, IgnoredAny>,
        }
        let schema: Schema = serde_json::from_str(schema).map_err(Error::protocol)?;
        let mut tables = BTreeMap::new();
        for (name, mut columns) in Replica::schema() {
            if let Some(table) = schema.tables.get(name) {
                columns.retain(|&column| table.columns.contains_key(column));
                tables.insert(name, json!([{ "columns": columns }]));
            }
        }
        self.call(MONITOR_ID, "monitor_cond", &json!([DATABASE, null, tables]).to_string());
        Ok(())
    }

    fn load(&mut self, snapshot: &str) -> Result<(), Error> {
        let mut replica = Replica::default();
        replica.apply(snapshot)?;
        replica.connected = true;
        replica.generation = self.shared.replica.borrow().generation + 1;
        self.shared.set_failure(None);
        self.shared.replica.send_replace(replica);
        self.monitoring = true;
        info!("connected to OVSDB at {}", self.shared.endpoint);
        Ok(())
    }
}

impl<'a> Message<'a> {
    fn result(&self, operation: &str) -> Result<&'a str, Error> {
        match (self.error, self.result) {
            (Some(error), _) => {
                let error: Value = parse_part(error).map_err(Error::Protocol)?;
                let class = error.get("error").unwrap_or(&error);
                Err(Error::Refused {
                    operation: operation.into(),
                    error: class.as_str().map_or_else(|| class.to_string(), String::from),
                    details: error["details"].as_str().unwrap_or("no details").into(),
                })
            }
            (None, Some(result)) => Ok(result.get()),
            (None, None) => Err(Error::protocol("a reply has neither a result nor an error")),
        }
    }
}

/// Empties `output` into the socket. If cancelled, it leaves there just what is unwritten.
async fn write(writer: &mut (impl AsyncWrite + Unpin), output: &mut BytesMut) -> io::Result<()> {
    writer.write_all_buf(output).await?;
    // Gives back the memory of a large transaction.
    *output = BytesMut::new();
    writer.flush().await
}
