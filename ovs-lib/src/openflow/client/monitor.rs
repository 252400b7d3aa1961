//! Hearing of changes that others make.

use tokio::sync::broadcast::{self, error::RecvError};

use super::Connection;
use crate::openflow::FlowEvent;

/// The changes that others make to a bridge's flows; see [`Connection::monitor_flows`].
#[derive(Debug)]
pub struct FlowMonitor {
    pub(super) events: broadcast::Receiver<Box<FlowEvent>>,
    pub(super) connection: Connection,
}

impl FlowMonitor {
    /// How many events are kept unread before they give way to [`FlowEvent::Lost`].
    pub const CAPACITY: usize = 1024;

    /// The next change, or `None` once the connection has closed. Cancelling this loses nothing.
    pub async fn next(&mut self) -> Option<FlowEvent> {
        tokio::select! {
            biased;
            event = self.events.recv() => match event {
                Ok(event) => Some(*event),
                Err(RecvError::Lagged(_)) => {
                    // Whoever reads this must look at every flow, which covers the backlog too.
                    self.events = self.events.resubscribe();
                    Some(FlowEvent::Lost)
                }
                Err(RecvError::Closed) => None,
            },
            _ = self.connection.closed() => None,
        }
    }
}
