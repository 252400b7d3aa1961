//! The channels on which one connection publishes.
//!
//! Publishing to an exchange that has been deleted closes the channel, and fails every message in
//! flight on that channel. So messages that should not share that fate have separate channels.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use lapin::{Channel, Connection};
use tokio::sync::Mutex as AsyncMutex;
use tokio::time::Instant;

use super::declare::Declarer;
use super::link::Outgoing;
use super::lock;
use crate::{Error, Settings};

/// Past this many publishing channels, the idle ones are closed.
const MAX_CHANNELS: usize = 64;

/// Which messages share a channel.
#[derive(PartialEq, Eq, Hash)]
enum Traffic {
    /// Replies, and requests on the control exchange.
    Control,
    /// Fanouts, whose exchanges vanish with their last queues.
    Fanouts,
    /// Requests on another exchange.
    Requests(String),
    /// Notifications on one exchange. Declaring their queues must not hold up a call.
    Notifications(String),
}

#[derive(Default)]
struct Publisher {
    channel: Option<Channel>,
    exchanges: HashSet<String>,
    /// When each queue was last declared.
    queues: HashMap<String, Instant>,
}

pub(super) struct Publishers {
    control_exchange: String,
    /// A message for a deleted queue is lost with no error, so queues are declared again this often.
    redeclare_after: Duration,
    by_traffic: Mutex<HashMap<Traffic, Arc<AsyncMutex<Publisher>>>>,
}

impl Publishers {
    pub(super) fn new(settings: &Settings) -> Self {
        Self {
            control_exchange: settings.control_exchange.clone(),
            redeclare_after: settings.binding_check_interval,
            by_traffic: Mutex::default(),
        }
    }

    /// An open channel with confirms on. The message's exchange and queue have been declared.
    pub(super) async fn channel_for(
        &self,
        connection: &Connection,
        message: &Outgoing<'_>,
    ) -> Result<Channel, Error> {
        let publisher = self.publisher_for(message);
        let mut publisher = publisher.lock().await;
        let channel = match publisher.channel.clone().filter(|open| open.status().connected()) {
            Some(channel) => channel,
            None => {
                let channel = connection.create_channel().await.map_err(Error::broker)?;
                channel.confirm_select(Default::default()).await.map_err(Error::broker)?;
                *publisher = Publisher { channel: Some(channel.clone()), ..Default::default() };
                channel
            }
        };
        let Some(exchange) = message.exchange else { return Ok(channel) };
        if let Some(queue) = message.queue {
            publisher.queues.retain(|_, declared| declared.elapsed() < self.redeclare_after);
            if !publisher.queues.contains_key(&queue.name) {
                let mut queue = queue.clone();
                Declarer::new(connection).bound_queue(exchange, &mut queue, message.key).await?;
                publisher.queues.insert(queue.name, Instant::now());
            }
        } else if !publisher.exchanges.contains(&exchange.name) {
            Declarer::new(connection).exchange(exchange).await?;
            publisher.exchanges.insert(exchange.name.clone());
        }
        Ok(channel)
    }

    fn publisher_for(&self, message: &Outgoing<'_>) -> Arc<AsyncMutex<Publisher>> {
        let traffic = match message.exchange {
            Some(exchange) if exchange.fanout => Traffic::Fanouts,
            Some(exchange) if message.queue.is_some() => {
                Traffic::Notifications(exchange.name.clone())
            }
            Some(exchange) if exchange.name != self.control_exchange => {
                Traffic::Requests(exchange.name.clone())
            }
            _ => Traffic::Control,
        };
        let mut publishers = lock(&self.by_traffic);
        if publishers.len() >= MAX_CHANNELS && !publishers.contains_key(&traffic) {
            // A message in flight holds its channel open until the broker confirms the message.
            publishers.clear();
        }
        publishers.entry(traffic).or_default().clone()
    }
}
