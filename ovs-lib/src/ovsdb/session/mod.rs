//! The task that owns the socket: connecting, JSON-RPC, echoes and the monitor.

mod cluster;
#[cfg(fuzzing)]
pub mod fuzzing;
mod shared;
mod supervisor;

use std::collections::HashMap;
use std::convert::Infallible;
use std::io;
use std::time::Duration;

use bytes::BytesMut;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep;
use tracing::{info, trace};

pub(super) use self::cluster::Membership;
use self::cluster::{Progress, SERVER, Standing, Unfit};
use self::shared::Reply;
pub(super) use self::shared::{Mirror, Request, Schema, Shared, Status, Target};
pub(super) use self::supervisor::supervise;
use super::framer::Framer;
use super::value::parse_part;
use super::{Endpoint, Error, Options};

/// Nothing more is queued for the socket while this many bytes wait for it.
const BACKLOG: usize = 64 << 10;
const READ_SIZE: usize = 8 << 10;

// The ids of the session's own requests. Transactions count up from the last.
const SCHEMA_ID: u64 = 0;
const MONITOR_ID: u64 = 1;
const ECHO_ID: u64 = 2;
const STANDING_ID: u64 = 3;

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

#[cfg_attr(not(feature = "tls"), expect(unused_variables))]
async fn connect(endpoint: &Endpoint, options: &Options) -> io::Result<Box<dyn Stream>> {
    async fn tcp(host: &str, port: u16) -> io::Result<TcpStream> {
        let stream = TcpStream::connect((host, port)).await?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }
    match endpoint {
        Endpoint::Unix(path) => Ok(Box::new(UnixStream::connect(path).await?)),
        Endpoint::Tcp(host, port) => Ok(Box::new(tcp(host, *port).await?)),
        #[cfg(feature = "tls")]
        Endpoint::Ssl(host, port) => match &options.tls {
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
    #[error(transparent)]
    Unfit(#[from] Unfit),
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
struct Session<'a, M: Mirror> {
    shared: &'a Shared<M>,
    endpoint: &'a Endpoint,
    progress: &'a mut Progress,
    standing: Standing,
    /// Whether the snapshot has arrived. Transactions wait for it, so that each one's changes
    /// reach the replica, which the server sends before the transaction's own reply.
    monitoring: bool,
    output: BytesMut,
    last_id: u64,
    in_flight: HashMap<u64, oneshot::Sender<Reply>>,
}

impl<M: Mirror> Drop for Session<'_, M> {
    fn drop(&mut self) {
        self.shared.note_server(None);
        let disconnect = |replica: &mut M| std::mem::take(&mut replica.status().is_connected);
        self.shared.replica.send_if_modified(disconnect);
    }
}

impl<'a, M: Mirror> Session<'a, M> {
    fn new(shared: &'a Shared<M>, endpoint: &'a Endpoint, progress: &'a mut Progress) -> Self {
        let (standing, output, in_flight) = Default::default();
        let last_id = STANDING_ID;
        Self { shared, endpoint, progress, standing, monitoring: false, output, last_id, in_flight }
    }

    async fn run(&mut self, requests: &mut mpsc::Receiver<Request>) -> Result<Infallible, Broken> {
        let Options { timeout: limit, probe_interval, max_message, .. } = self.shared.options;
        // Times the whole set-up at first, and from then on the server's silence.
        let mut alarm = std::pin::pin!(sleep(limit));
        let stream = tokio::select! {
            stream = connect(self.endpoint, &self.shared.options) => stream?,
            () = &mut alarm => return Err(Broken::Silent(limit)),
        };
        let (mut reader, mut writer) = tokio::io::split(stream);
        let mut framer = Framer::new(max_message);
        let (mut probing, mut unflushed) = (false, false);
        match self.shared.target.membership {
            Some(_) => self.call(STANDING_ID, "monitor", &Standing::request().to_string()),
            None => self.ask_for_schema(),
        }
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

    fn receive(&mut self, bytes: &[u8]) -> Result<(), Broken> {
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
            (Some(method), _) if method == "update" || method == M::METHODS.1 => {
                let (monitor, updates): (&RawValue, &RawValue) =
                    serde_json::from_str(params).map_err(Error::protocol)?;
                if monitor.get().trim_matches('"') == SERVER {
                    self.check_standing(updates.get())?;
                } else if self.monitoring && method == M::METHODS.1 {
                    let mut replica = self.shared.replica.borrow().clone();
                    replica.apply(updates.get())?;
                    self.shared.replica.send_replace(replica);
                }
            }
            (None, Some(STANDING_ID)) => {
                self.check_standing(message.result("a monitor of the server")?)?;
                self.ask_for_schema();
            }
            (None, Some(SCHEMA_ID)) => self.monitor(message.result("get_schema")?)?,
            (None, Some(MONITOR_ID)) => self.load(message.result(M::METHODS.0)?)?,
            (None, Some(id)) => {
                if let Some(caller) = self.in_flight.remove(&id) {
                    let _ = caller.send(message.result("the transaction").map(String::from));
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn check_standing(&mut self, updates: &str) -> Result<(), Broken> {
        let Target { database, membership: Some(wanted), .. } = &self.shared.target else {
            return Ok(());
        };
        self.standing.apply(database, updates)?;
        Ok(self.standing.check(*wanted, self.progress)?)
    }

    fn ask_for_schema(&mut self) {
        self.call(SCHEMA_ID, "get_schema", &json!([self.shared.target.database]).to_string());
    }

    fn monitor(&mut self, schema: &str) -> Result<(), Error> {
        let schema: Schema = serde_json::from_str(schema).map_err(Error::protocol)?;
        let tables = self.shared.replica.borrow().request(&schema)?;
        let params = json!([self.shared.target.database, null, tables]);
        self.call(MONITOR_ID, M::METHODS.0, &params.to_string());
        Ok(())
    }

    fn load(&mut self, snapshot: &str) -> Result<(), Error> {
        let mut replica = self.shared.replica.borrow().emptied();
        replica.apply(snapshot)?;
        let status = replica.status();
        *status = Status { is_connected: true, generation: status.generation + 1 };
        self.shared.note_server(Some(self.endpoint));
        self.shared.replica.send_replace(replica);
        self.monitoring = true;
        info!("connected to OVSDB at {}", self.endpoint);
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
