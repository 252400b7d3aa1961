//! Starting consumers, and ending them safely.

use futures_util::FutureExt;
use lapin::options::{BasicAckOptions, BasicConsumeOptions};
use lapin::protocol::constants::REPLY_SUCCESS;
use lapin::{Channel, Connection, Consumer};

use super::declare::short;
use super::topology::Queue;
use crate::{Error, RabbitOptions};

/// A channel that ends its consumers by closing when it is dropped, which must be before they are.
///
/// Left to itself, lapin cancels each dropped consumer. A quorum queue that is deleted meanwhile
/// may confirm that twice, and lapin then gives up the connection. A consumer that the broker
/// accepts after we stopped waiting for it would never be cancelled at all.
pub(super) struct ConsumerChannel(Channel);

impl ConsumerChannel {
    pub(super) async fn open(connection: &Connection) -> Result<Self, Error> {
        connection.create_channel().await.map(Self).map_err(Error::broker)
    }

    pub(super) async fn consume(
        &self,
        queue: &Queue,
        options: &RabbitOptions,
        mode: BasicConsumeOptions,
    ) -> Result<Consumer, Error> {
        let (name, arguments) = (short(&queue.name)?, queue.consumer_arguments(options));
        self.0.basic_consume(name, "".into(), mode, arguments).await.map_err(Error::broker)
    }

    pub(super) async fn prefetch(&self, count: u16) -> Result<(), Error> {
        self.0.basic_qos(count, Default::default()).await.map_err(Error::broker)
    }

    pub(super) async fn acknowledge_up_to(&self, tag: u64) -> Result<(), Error> {
        self.0.basic_ack(tag, BasicAckOptions { multiple: true }).await.map_err(Error::broker)
    }
}

impl Drop for ConsumerChannel {
    fn drop(&mut self) {
        // The first poll sends the request, or finds the channel closed already.
        let _ = self.0.close(REPLY_SUCCESS, "OK".into()).now_or_never();
    }
}
