//! A stand-in for the Neutron server, which speaks oslo.messaging over the lab's RabbitMQ.
//!
//! It has only the calls that the agents make in these cases, and stops at any other. Like the
//! real server, it works on many calls at once.

mod message;
pub(super) mod shapes;
mod template;
mod world;

use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use lapin::options::{BasicConsumeOptions, ExchangeDeclareOptions};
use lapin::types::FieldTable;
use lapin::{BasicProperties, Channel, Connection, Consumer, ExchangeKind};
use neutron_lab::Cloud;
use serde_json::Value;
use tokio::sync::{mpsc, oneshot};

use self::message::CONTROL_EXCHANGE;
pub(super) use self::message::Message;
pub(super) use self::shapes::Type;
use self::world::Answer;
pub(super) use self::world::{World, numbers};
use super::model::Port;
use crate::timing::when;

pub(super) struct Server {
    world: Arc<Mutex<World>>,
    orders: mpsc::Sender<Order>,
    thread: JoinHandle<()>,
}

enum Order {
    Publish(Message),
    /// Answered once the broker has taken every earlier message.
    Flush(oneshot::Sender<()>),
}

impl Server {
    /// Serves until it is dropped.
    pub(super) fn start(cloud: &Cloud) -> Self {
        let url = cloud.transport_url().replacen("rabbit:", "amqp:", 1) + "%2f";
        let world = Arc::<Mutex<World>>::default();
        let (orders, inbox) = mpsc::channel(256);
        let shared = world.clone();
        let thread = cloud.controller().netns().thread(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            let served = runtime.expect("a runtime").block_on(serve(&url, &shared, inbox));
            served.expect("the stand-in's connection to the broker");
        });
        let server = Self { world, orders, thread };
        server.flush();
        server
    }

    /// No call is answered while this is held.
    #[track_caller]
    pub(super) fn world(&self) -> MutexGuard<'_, World> {
        assert!(!self.thread.is_finished(), "the stand-in has failed");
        self.world.lock().expect("the stand-in has failed")
    }

    pub(super) fn publish(&self, message: Message) {
        self.order(Order::Publish(message));
    }

    /// Adds a port, and pushes it.
    pub(super) fn create(&self, port: &Port) {
        self.world().insert([port.clone()]);
        self.publish(Message::port(port));
    }

    /// Waits until the broker has all that was published.
    pub(super) fn flush(&self) {
        let (done, waiting) = oneshot::channel();
        self.order(Order::Flush(done));
        waiting.blocking_recv().expect("the stand-in has failed");
    }

    /// Waits until the world is as `is_done` wants it.
    #[track_caller]
    pub(super) fn when(&self, what: &str, is_done: impl Fn(&World) -> bool) -> Instant {
        when(what, Duration::from_millis(2), || is_done(&self.world()))
    }

    /// Waits until every port has been reported, and says when the last one was.
    #[track_caller]
    pub(super) fn wait_reported(&self, ports: &[Port]) -> Instant {
        let reported = |port: &Port| {
            let time = || self.world().reported.get(&port.number).copied();
            time().unwrap_or_else(|| {
                self.when("a port's report", |world| world.reported.contains_key(&port.number));
                time().expect("a report")
            })
        };
        ports.iter().map(reported).max().expect("a port")
    }

    fn order(&self, order: Order) {
        assert!(self.orders.blocking_send(order).is_ok(), "the stand-in has failed");
    }
}

async fn serve(
    url: &str,
    world: &Mutex<World>,
    mut orders: mpsc::Receiver<Order>,
) -> lapin::Result<()> {
    let connection = Connection::connect(url, Default::default()).await?;
    let (channel, replies) =
        (connection.create_channel().await?, connection.create_channel().await?);
    declare_exchanges(&channel).await?;
    let plugin = listen(&replies, "q-plugin").await?;
    let reports = listen(&replies, "q-reports-plugin").await?;

    let answering = async {
        let mut calls = futures_util::stream::select(plugin, reports);
        while let Some(delivery) = calls.next().await {
            let call = open(&delivery?.data).expect("an oslo.messaging call");
            let answer = world.lock().expect("the world").answer(&call);
            tokio::spawn(deliver(replies.clone(), answer));
        }
        lapin::Result::Ok(())
    };
    let obeying = async {
        while let Some(order) = orders.recv().await {
            match order {
                Order::Publish(message) => publish(&channel, message).await?,
                // A channel's commands are carried out in order.
                Order::Flush(done) => {
                    channel.basic_qos(0, Default::default()).await?;
                    let _ = done.send(());
                }
            }
        }
        lapin::Result::Ok(())
    };
    tokio::select! {
        // The broker may end before this does, which is no fault once the orders have.
        biased;
        result = obeying => result,
        result = answering => result,
    }
}

async fn declare_exchanges(channel: &Channel) -> lapin::Result<()> {
    let declare = async |name: &str, kind, auto_delete| {
        let options = ExchangeDeclareOptions { auto_delete, ..Default::default() };
        channel.exchange_declare(name.into(), kind, options, FieldTable::default()).await
    };
    declare(CONTROL_EXCHANGE, ExchangeKind::Topic, false).await?;
    // A fanout exchange goes with its last binding. One to an exchange with no queues keeps it.
    const SINK: &str = "sink";
    declare(SINK, ExchangeKind::Fanout, false).await?;
    for name in Type::ALL.map(Type::exchange) {
        declare(&name, ExchangeKind::Fanout, true).await?;
        let (options, arguments) = Default::default();
        channel.exchange_bind(SINK.into(), name.into(), "".into(), options, arguments).await?;
    }
    Ok(())
}

async fn listen(channel: &Channel, topic: &str) -> lapin::Result<Consumer> {
    let none = FieldTable::default;
    channel.queue_declare(topic.into(), Default::default(), none()).await?;
    let exchange = CONTROL_EXCHANGE.into();
    channel.queue_bind(topic.into(), exchange, topic.into(), Default::default(), none()).await?;
    let options = BasicConsumeOptions { no_ack: true, ..Default::default() };
    channel.basic_consume(topic.into(), "".into(), options, none()).await
}

fn open(body: &[u8]) -> Option<Value> {
    let envelope: Value = serde_json::from_slice(body).ok()?;
    serde_json::from_str(envelope["oslo.message"].as_str()?).ok()
}

async fn deliver(channel: Channel, Answer { delay, messages }: Answer) -> lapin::Result<()> {
    // Even a sleep of no time lasts until the timer's next tick.
    if !delay.is_zero() {
        tokio::time::sleep(delay).await;
    }
    for message in messages {
        publish(&channel, message).await?;
    }
    Ok(())
}

async fn publish(channel: &Channel, Message { exchange, key, body }: Message) -> lapin::Result<()> {
    let properties = BasicProperties::default().with_content_type("application/json".into());
    let (exchange, key, options) = (exchange.into(), key.into(), Default::default());
    channel.basic_publish(exchange, key, options, body.as_bytes(), properties).await.map(drop)
}
