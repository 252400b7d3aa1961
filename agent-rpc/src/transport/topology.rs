//! The names and shapes of oslo.messaging's exchanges and queues.
//!
//! The broker refuses to declare an object that exists in another shape, so whatever another
//! process also declares must be described here exactly as it is there.

use lapin::types::{AMQPValue, FieldTable};

use super::Source;
use super::envelope::random_id;
use crate::{RabbitOptions, Settings};

#[derive(Debug, Clone)]
pub(super) struct Exchange {
    pub(super) name: String,
    pub(super) fanout: bool,
    pub(super) durable: bool,
    pub(super) auto_delete: bool,
}

impl Exchange {
    /// An exchange that routes by topic. No name, or an empty one, means the control exchange.
    pub(super) fn topic(settings: &Settings, name: Option<&str>) -> Self {
        let options = &settings.rabbit;
        Self {
            name: name.filter(|name| !name.is_empty()).unwrap_or(&settings.control_exchange).into(),
            fanout: false,
            durable: options.amqp_durable_queues || options.rabbit_quorum_queue,
            auto_delete: options.amqp_auto_delete,
        }
    }

    pub(super) fn fanout(options: &RabbitOptions, topic: &str) -> Self {
        let durable = options.rabbit_transient_quorum_queue;
        Self { name: format!("{topic}_fanout"), fanout: true, durable, auto_delete: true }
    }

    /// The options that decide a property of this exchange.
    pub(super) fn options_for(&self, property: &str) -> &'static str {
        match (self.fanout, property) {
            (true, _) => "rabbit_transient_quorum_queue",
            (false, "durable") => "amqp_durable_queues and rabbit_quorum_queue",
            (false, "auto_delete") => "amqp_auto_delete",
            (false, _) => "control_exchange",
        }
    }
}

/// A source's queue, and how messages get there.
pub(super) struct Route {
    pub(super) source: Source,
    pub(super) exchange: Exchange,
    pub(super) key: String,
    pub(super) queue: Queue,
}

/// Who else knows a queue's name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum QueueKind {
    /// A topic's queue, which all of its servers read.
    Shared,
    /// A queue of notifications, which may hold the only copy of an event.
    Notifications,
    /// A host's queue. It outlives us.
    Host,
    /// A fanout's stream, which the whole cloud reads.
    Stream,
    /// Ours, under a name that the next process will use again.
    Managed,
    /// Ours alone. These are the only queues that we delete when we have done with them.
    Random,
}

#[derive(Debug, Clone)]
pub(super) struct Queue {
    pub(super) name: String,
    pub(super) kind: QueueKind,
    pub(super) durable: bool,
    pub(super) auto_delete: bool,
    pub(super) arguments: FieldTable,
}

impl Queue {
    /// The queue `topic`.
    pub(super) fn shared(options: &RabbitOptions, topic: &str) -> Self {
        Self {
            name: topic.into(),
            kind: QueueKind::Shared,
            durable: options.amqp_durable_queues || options.rabbit_quorum_queue,
            auto_delete: options.amqp_auto_delete,
            arguments: replication(options, options.rabbit_quorum_queue),
        }
    }

    /// The queue `topic.host`.
    pub(super) fn host(options: &RabbitOptions, topic: &str, host: &str) -> Self {
        Self { kind: QueueKind::Host, ..Self::shared(options, &format!("{topic}.{host}")) }
    }

    /// The queue `topic.priority`, or a listener pool's queue.
    pub(super) fn notifications(options: &RabbitOptions, name: &str) -> Self {
        Self { kind: QueueKind::Notifications, ..Self::shared(options, name) }
    }

    pub(super) fn reply(options: &RabbitOptions) -> Self {
        Self::private(options, "reply", 1)
    }

    /// The queue from which a process's `nth` subscription to a topic reads its fanout.
    pub(super) fn fanout(options: &RabbitOptions, topic: &str, nth: u32) -> Self {
        let name = format!("{topic}_fanout");
        if !options.rabbit_stream_fanout {
            return Self::private(options, &name, nth);
        }
        let mut arguments = FieldTable::default();
        arguments.insert("x-queue-type".into(), text("stream"));
        if let ttl @ 1.. = options.rabbit_transient_queues_ttl {
            arguments.insert("x-max-age".into(), text(&format!("{ttl}s")));
        }
        Self { name, kind: QueueKind::Stream, durable: true, auto_delete: false, arguments }
    }

    /// A random name is new on every connection: the broker may take the last connection for
    /// alive, and would deal half of the messages to that connection's consumer.
    fn private(options: &RabbitOptions, prefix: &str, nth: u32) -> Self {
        let (name, kind) = match (&options.hostname, &options.processname) {
            (Some(host), Some(process)) if options.use_queue_manager => {
                (format!("{prefix}_{host}:{process}:{nth}"), QueueKind::Managed)
            }
            _ => (format!("{prefix}_{}", random_id()), QueueKind::Random),
        };
        let durable = options.rabbit_transient_quorum_queue;
        let mut arguments = replication(options, durable);
        let ttl = u64::from(options.rabbit_transient_queues_ttl);
        insert_limit(&mut arguments, "x-expires", ttl * 1000);
        Self { name, kind, durable, auto_delete: false, arguments }
    }

    /// Whether it is a quorum queue or a stream, which cannot be transient.
    pub(super) fn is_replicated(&self) -> bool {
        self.arguments.contains_key("x-queue-type")
    }

    /// Whether the queue may be deleted and declared again while its cluster node is away.
    pub(super) fn is_replaceable(&self) -> bool {
        !self.is_replicated() && self.kind != QueueKind::Notifications
    }

    /// Whether the queue is for us alone, but may be left from an earlier process or connection.
    pub(super) fn is_inherited(&self) -> bool {
        matches!(self.kind, QueueKind::Host | QueueKind::Managed)
    }

    pub(super) fn consumer_arguments(&self, options: &RabbitOptions) -> FieldTable {
        let mut arguments = FieldTable::default();
        if self.kind == QueueKind::Stream {
            // Subscribers pull the present state, so a replay could only undo newer changes.
            arguments.insert("x-stream-offset".into(), text("next"));
        } else if options.enable_cancel_on_failover {
            arguments.insert("x-cancel-on-ha-failover".into(), AMQPValue::Boolean(true));
        }
        if self.is_inherited() {
            // For minutes the broker may take a lost connection for alive, and would deal that
            // connection half of our messages and replies. So the newer consumer goes first.
            let priority = jiff::Timestamp::now().as_second();
            arguments.insert("x-priority".into(), AMQPValue::LongLongInt(priority));
        }
        arguments
    }

    /// The options that decide a property of this queue.
    pub(super) fn options_for(&self, property: &str) -> &'static str {
        use QueueKind::*;
        match (self.kind, property) {
            (_, "x-expires" | "x-max-age") => "rabbit_transient_queues_ttl",
            (_, "x-delivery-limit") => "rabbit_quorum_delivery_limit",
            (_, "x-max-in-memory-length") => "rabbit_quorum_max_memory_length",
            (_, "x-max-in-memory-bytes") => "rabbit_quorum_max_memory_bytes",
            (_, "x-ha-policy") => "rabbit_ha_queues",
            (Shared | Host | Notifications, "auto_delete") => "amqp_auto_delete",
            (Shared | Host | Notifications, "durable") => {
                "amqp_durable_queues and rabbit_quorum_queue"
            }
            (Shared | Host | Notifications, _) => "rabbit_quorum_queue",
            (Stream, _) => "rabbit_stream_fanout",
            (Managed | Random, _) => "rabbit_transient_quorum_queue",
        }
    }
}

fn replication(options: &RabbitOptions, quorum: bool) -> FieldTable {
    let mut arguments = FieldTable::default();
    if options.rabbit_ha_queues {
        arguments.insert("x-ha-policy".into(), text("all"));
    }
    if quorum {
        arguments.insert("x-queue-type".into(), text("quorum"));
        for (name, limit) in [
            ("x-delivery-limit", options.rabbit_quorum_delivery_limit.into()),
            ("x-max-in-memory-length", options.rabbit_quorum_max_memory_length.into()),
            ("x-max-in-memory-bytes", options.rabbit_quorum_max_memory_bytes),
        ] {
            insert_limit(&mut arguments, name, limit);
        }
    }
    arguments
}

/// A limit of zero is left out.
fn insert_limit(arguments: &mut FieldTable, name: &str, limit: u64) {
    if limit > 0 {
        arguments.insert(name.into(), AMQPValue::LongLongInt(limit.try_into().unwrap_or(i64::MAX)));
    }
}

fn text(value: &str) -> AMQPValue {
    AMQPValue::LongString(value.into())
}
