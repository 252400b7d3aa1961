//! The task that owns a connection's socket.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{broadcast, mpsc, oneshot, watch};
use tokio::time::{Instant, sleep};

use super::claims::Claims;
use super::exchange::{Exchange, WRITE_AHEAD};
use super::packets::PacketSinks;
use super::{Error, Options};
use crate::openflow::codec::{Reply, Request, message_length};
use crate::openflow::{AnnouncedPorts, FlowEvent};

/// How many exchanges may be under way. More wait their turn.
const MAX_JOBS: usize = 32;
/// Reading stops while this much waits to be written, which only unread echo replies can cause.
const MAX_UNWRITTEN: usize = 16 * WRITE_AHEAD;
const READ_SIZE: usize = 16 * 1024;
/// The xid of what no exchange asked for: flow events, and our echoes.
const UNSOLICITED: u32 = 0;

/// An exchange, handed back once the switch has answered the barrier after it.
pub(super) struct Job {
    /// The xids of its requests. The barrier has the first.
    pub(super) xids: Range<u32>,
    pub(super) exchange: Box<dyn Exchange>,
    /// How many bytes of replies it has had.
    pub(super) received: usize,
    pub(super) done: oneshot::Sender<Box<dyn Exchange>>,
}

/// Where flow events go.
#[derive(Clone, Default)]
pub(super) struct Events {
    /// It is set once someone has asked for them. The channel allocates all of its slots at once, so
    /// each holds only a pointer.
    pub(super) monitors: Arc<OnceLock<broadcast::Sender<Box<FlowEvent>>>>,
    pub(super) claims: Claims,
}

pub(super) struct Task {
    address: String,
    options: Options,
    events: Events,
    packets: PacketSinks,
    ports: watch::Sender<AnnouncedPorts>,
    /// The job whose requests are being written. Its barrier is not yet on its way.
    writing: Option<Job>,
    waiting: VecDeque<Job>,
    output: Vec<u8>,
    /// When a job last started, wrote or was answered.
    progressed: Instant,
    /// When the switch last sent anything, or was probed for having sent nothing.
    heard: Instant,
    probing: bool,
}

impl Task {
    pub(super) fn new(
        address: String,
        options: Options,
        events: Events,
        packets: PacketSinks,
        ports: watch::Sender<AnnouncedPorts>,
    ) -> Self {
        let now = Instant::now();
        Self {
            address,
            options,
            events,
            packets,
            ports,
            writing: None,
            waiting: VecDeque::new(),
            output: Vec::new(),
            progressed: now,
            heard: now,
            probing: false,
        }
    }

    /// Runs until the connection fails, or until the last handle is dropped.
    pub(super) async fn run(
        &mut self,
        stream: impl AsyncRead + AsyncWrite,
        jobs: &mut mpsc::Receiver<Job>,
    ) -> Result<(), Error> {
        // The switch stops reading while its replies go unread, so both must go on at once.
        let (mut reader, mut writer) = tokio::io::split(stream);
        let mut input = BytesMut::new();
        loop {
            self.produce();
            if !self.is_busy() && input.is_empty() && self.output.is_empty() {
                // A large dump or bundle has left large buffers.
                self.output.shrink_to(READ_SIZE);
                if input.try_reclaim(2 * READ_SIZE) {
                    input = BytesMut::new();
                }
            }
            input.reserve(READ_SIZE);
            let has_room = self.writing.is_none() && self.waiting.len() < MAX_JOBS;
            let (since, patience) = match (self.is_busy(), self.probing) {
                (true, _) => (self.progressed, self.options.timeout),
                (false, true) => (self.heard, self.options.timeout),
                (false, false) => (self.heard, self.options.probe_interval),
            };
            let remaining = patience.saturating_sub(since.elapsed());
            tokio::select! {
                // What is ready goes before the deadline, for it may be this process that stalled.
                biased;
                written = writer.write(&self.output), if !self.output.is_empty() => {
                    let written = self.transferred(written)?;
                    self.output.drain(..written);
                }
                job = jobs.recv(), if has_room => {
                    let Some(job) = job else { return Ok(()) };
                    if !self.is_busy() {
                        self.progressed = Instant::now();
                    }
                    self.writing = Some(job);
                }
                read = reader.read_buf(&mut input), if self.output.len() < MAX_UNWRITTEN => {
                    self.transferred(read)?;
                    (self.heard, self.probing) = (Instant::now(), false);
                    self.consume(&mut input)?;
                }
                () = sleep(remaining) => self.on_silence()?,
            }
        }
    }

    fn is_busy(&self) -> bool {
        self.writing.is_some() || !self.waiting.is_empty()
    }

    fn transferred(&self, result: std::io::Result<usize>) -> Result<usize, Error> {
        match result.map_err(|cause| Error::io(&self.address, cause))? {
            0 => Err(Error::Closed),
            count => Ok(count),
        }
    }

    fn on_silence(&mut self) -> Result<(), Error> {
        if self.is_busy() || self.probing {
            return Err(Error::Timeout(self.options.timeout));
        }
        (self.heard, self.probing) = (Instant::now(), true);
        self.send(Request::Echo(&[]), UNSOLICITED);
        Ok(())
    }

    fn produce(&mut self) {
        let Some(job) = self.writing.as_mut().filter(|_| self.output.len() < WRITE_AHEAD) else {
            return;
        };
        self.progressed = Instant::now();
        if job.exchange.produce(&mut self.output) {
            let xid = job.xids.start;
            self.send(Request::Barrier, xid);
            self.waiting.extend(self.writing.take());
        }
    }

    fn send(&mut self, request: Request<'_>, xid: u32) {
        request.encode(xid, &mut self.output).expect("a barrier or an echo fits a message");
    }

    fn consume(&mut self, input: &mut BytesMut) -> Result<(), Error> {
        while let Some(length) = message_length(input).map_err(Error::Malformed)?
            && length <= input.len()
        {
            let (xid, reply) = Reply::decode(input).map_err(Error::Malformed)?;
            input.advance(length);
            match reply {
                Reply::Echo(payload) => self.send(Request::EchoReply(&payload), xid),
                Reply::FlowEvents(events) => self.publish(events),
                Reply::PacketIn(packet) => self.packets.publish(&packet),
                Reply::PortPresent(port) => _ = self.ports.send_if_modified(|it| it.insert(port)),
                Reply::PortGone(port) => {
                    self.ports.send_if_modified(|ports| {
                        ports.remove(&port);
                        false
                    });
                }
                Reply::Other => {}
                reply => self.route(xid, reply, length)?,
            }
        }
        Ok(())
    }

    fn publish(&self, events: Vec<FlowEvent>) {
        let Some(monitors) = self.events.monitors.get() else { return };
        for event in events.into_iter().filter(|event| !self.events.claims.redeem(event)) {
            // This fails only if every monitor has been dropped.
            _ = monitors.send(Box::new(event));
        }
    }

    fn route(&mut self, xid: u32, reply: Reply, length: usize) -> Result<(), Error> {
        let mut jobs = self.waiting.iter_mut().chain(&mut self.writing).enumerate();
        let Some((index, job)) = jobs.find(|(_, job)| job.xids.contains(&xid)) else {
            // Such as the expiry of a bundle whose caller went away.
            tracing::debug!(
                address = self.address,
                xid,
                ?reply,
                "an OpenFlow reply has no request"
            );
            return Ok(());
        };
        job.received = job.received.saturating_add(length);
        if job.received > self.options.max_reply {
            return Err(Error::ReplyTooLong(self.options.max_reply));
        }
        self.progressed = Instant::now();
        if reply != Reply::Barrier {
            job.exchange.receive(xid, reply);
        } else if let Some(job) = self.waiting.remove(index) {
            // This fails only if the caller has stopped waiting.
            _ = job.done.send(job.exchange);
        }
        Ok(())
    }
}
