//! The conversations that a connection holds. Each is some requests, their replies, and a barrier
//! to show that no reply or error is still to come.

use std::any::Any;
use std::ops::Range;

use super::Error;
use crate::flow::{FlowMod, InvalidFlow};
use crate::openflow::SwitchError;
use crate::openflow::codec::{BundleStep, Reply, Request};

/// How much is encoded ahead of what the socket has taken.
pub(super) const WRITE_AHEAD: usize = 32 * 1024;

/// A conversation. It runs inside the connection's task, so that a slow caller holds up nobody.
pub(super) trait Exchange: Any + Send {
    /// Appends more requests, and says whether they were the last.
    fn produce(&mut self, out: &mut Vec<u8>) -> bool;

    /// Takes a reply to one of the requests.
    fn receive(&mut self, xid: u32, reply: Reply);
}

/// One request, whose replies are folded into a value.
pub(super) struct Call<T> {
    pub(super) request: Vec<u8>,
    pub(super) state: T,
    pub(super) fold: fn(&mut T, Reply),
    pub(super) refusal: Option<SwitchError>,
}

impl<T: Send + 'static> Exchange for Call<T> {
    fn produce(&mut self, out: &mut Vec<u8>) -> bool {
        out.append(&mut self.request);
        true
    }

    fn receive(&mut self, _: u32, reply: Reply) {
        match reply {
            Reply::Error(reason) => self.refusal = Some(reason),
            reply => (self.fold)(&mut self.state, reply),
        }
    }
}

/// A bundle, which takes two exchanges: one to fill it and one to end it.
///
/// They cannot be one, because the switch leaves out a change that it refuses and would commit the
/// others. Only the barrier after the last change shows that it has refused none.
pub(super) struct Bundle {
    pub(super) changes: Vec<FlowMod>,
    /// One for each change, then one for the bundle itself, which is also its id.
    pub(super) xids: Range<u32>,
    step: Option<BundleStep>,
    sent: usize,
    /// Whether it may be ended in the exchange that fills it. A long one may not: if this process
    /// stalls halfway, the switch throws the first part away, and takes the rest for a new bundle.
    may_end_unchecked: bool,
    pub(super) has_ended: bool,
    pub(super) failure: Option<Error>,
}

impl Bundle {
    pub(super) fn new(changes: Vec<FlowMod>, xids: Range<u32>) -> Self {
        let step = Some(BundleStep::Open);
        Self {
            changes,
            xids,
            step,
            sent: 0,
            may_end_unchecked: false,
            has_ended: false,
            failure: None,
        }
    }

    /// A bundle that takes one exchange, since it does not wait to hear of refusals.
    pub(super) fn unchecked(changes: Vec<FlowMod>, xids: Range<u32>) -> Self {
        Self { may_end_unchecked: true, ..Self::new(changes, xids) }
    }

    /// Prepares the second exchange.
    pub(super) fn conclude(&mut self) {
        self.has_ended = true;
        self.step =
            Some(if self.failure.is_none() { BundleStep::Commit } else { BundleStep::Discard });
    }

    fn id(&self) -> u32 {
        self.xids.end - 1
    }

    fn describe(&self, index: Option<usize>) -> String {
        /// Enough to recognise a flow by, however many actions it has.
        const LIMIT: usize = 1000;

        let Some(index) = index else { return "a bundle".to_owned() };
        let mut text = self.changes[index].to_string();
        if text.len() > LIMIT {
            text.replace_range(text.floor_char_boundary(LIMIT).., "...");
        }
        format!("\"{text}\"")
    }

    /// See [`FlowMod::DeleteGroup`].
    fn check_order(&self, index: usize) -> Result<(), InvalidFlow> {
        match self.changes[..=index] {
            [.., FlowMod::DeleteGroup(_)] => Ok(()),
            [.., FlowMod::DeleteGroup(_), _] => {
                Err(InvalidFlow::Group("deletions of a bundle must come after its other changes"))
            }
            _ => Ok(()),
        }
    }

    fn put(&mut self, request: Option<BundleStep>, out: &mut Vec<u8>) {
        let (id, index) = (self.id(), self.sent);
        let (result, index) = match request {
            Some(step) => (Request::Bundle(id, step).encode(id, out), None),
            None => {
                self.sent += 1;
                let xid = self.xids.start + index as u32;
                let request = Request::BundleAdd(id, &self.changes[index]);
                (self.check_order(index).and_then(|()| request.encode(xid, out)), Some(index))
            }
        };
        if let Err(reason) = result {
            self.failure = Some(Error::Invalid { request: self.describe(index), index, reason });
        }
    }
}

impl Exchange for Bundle {
    fn produce(&mut self, out: &mut Vec<u8>) -> bool {
        if let Some(step) = self.step.take() {
            self.put(Some(step), out);
        }
        while self.failure.is_none() && self.sent < self.changes.len() {
            if out.len() >= WRITE_AHEAD {
                self.may_end_unchecked = false;
                return false;
            }
            self.put(None, out);
        }
        if std::mem::take(&mut self.may_end_unchecked) {
            self.conclude();
            return self.produce(out);
        }
        true
    }

    fn receive(&mut self, xid: u32, reply: Reply) {
        // The first error is the cause. Later ones only say that the bundle failed.
        if let (Reply::Error(reason), None) = (reply, &self.failure) {
            let index = (xid != self.id()).then(|| (xid - self.xids.start) as usize);
            self.failure = Some(Error::Refused { request: self.describe(index), index, reason });
        }
    }
}
