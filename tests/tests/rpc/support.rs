//! What the messaging tests share.

use std::fmt::Debug;
use std::str::FromStr;
use std::time::Duration;

use agent_rpc::{
    ConnectionState, Endpoint, Event, Request, Settings, Source, Subscription, Target, Transport,
    Version,
};
use lapin::options::QueueDeclareOptions;
use neutron_lab::{Cloud, Direction, Netns, PATIENCE, Proxy};
use serde_json::{Value, json};

/// A deadline for what is not meant to be answered.
pub(crate) const BRIEF: Duration = Duration::from_millis(300);

/// Runs a test in a network namespace, on the kind of runtime that the daemons use.
pub(crate) fn run_in(netns: &Netns, test: impl AsyncFnOnce() + Send) {
    netns.enter(|| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        runtime.unwrap().block_on(test());
    });
}

/// Runs a test beside the shared controller.
pub(crate) fn in_cloud(test: impl AsyncFnOnce(&Cloud) + Send) {
    let cloud = Cloud::attach();
    run_in(cloud.controller().netns(), async || test(&cloud).await);
}

pub(crate) async fn soon<T>(what: &str, work: impl Future<Output = T>) -> T {
    let finished = tokio::time::timeout(PATIENCE, work).await;
    finished.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

pub(crate) fn settings(url: &str) -> Settings {
    Settings::new(url.parse().unwrap())
}

pub(crate) fn connect(url: &str) -> Transport {
    Transport::connect(settings(url)).unwrap()
}

pub(crate) async fn reach(transport: &Transport, wanted: ConnectionState) {
    let mut state = transport.state();
    soon(&format!("{wanted:?}"), async {
        while state != wanted {
            state = transport.state_after(state).await;
        }
    })
    .await;
}

/// A name that no other test uses.
pub(crate) fn unique() -> String {
    format!("test-{:016x}", fastrand::u64(..))
}

/// A resource's id, or an id that is already text, as its own type.
pub(crate) fn typed<T: FromStr<Err: Debug>>(id: impl Into<Value>) -> T {
    let id = id.into();
    id.get("id").unwrap_or(&id).as_str().unwrap().parse().unwrap()
}

pub(crate) async fn next<T>(subscription: &mut Subscription<T>) -> Event<T> {
    soon("an event", subscription.next()).await.expect("an open transport")
}

pub(crate) async fn established<T: Debug>(mut subscription: Subscription<T>) -> Subscription<T> {
    let event = next(&mut subscription).await;
    assert!(matches!(event, Event::Established), "{event:?}");
    subscription
}

/// The next message, which must come without a gap.
pub(crate) async fn message<T: Debug>(subscription: &mut Subscription<T>) -> T {
    match next(subscription).await {
        Event::Message(message) => message,
        other => panic!("expected a message, not {other:?}"),
    }
}

/// The first message that `pick` takes. The others may be other tests'.
pub(crate) async fn find<T: Debug, R>(
    subscription: &mut Subscription<T>,
    pick: impl Fn(T) -> Option<R>,
) -> R {
    let finding = async {
        loop {
            if let Some(found) = pick(message(subscription).await) {
                break found;
            }
        }
    };
    soon("a certain message", finding).await
}

/// Serves the method `echo`.
pub(crate) fn serve(
    transport: &Transport,
    sources: impl IntoIterator<Item = Source>,
) -> Subscription<Request> {
    transport.subscribe(sources, Endpoint::new(Version::new(1, 2), &["echo"]))
}

/// Serves a new topic's fanout and its queue for a host, and returns that host as a target.
pub(crate) async fn server(transport: &Transport) -> (Subscription<Request>, Target) {
    // The lab's broker expires the queues of hosts with such names.
    let (topic, host) = (unique(), "host0");
    let subscription = established(serve(transport, Source::fanout_and_host(&topic, host))).await;
    (subscription, Target::new(topic).host(host))
}

/// Makes a call and answers it.
pub(crate) async fn round_trip(
    client: &Transport,
    server: &mut Subscription<Request>,
    target: &Target,
) {
    let args = json!({"text": unique()});
    let answering = async {
        let request = message(server).await;
        let args: Value = request.args().unwrap();
        request.reply(&args).await.unwrap();
    };
    let calling = async { client.call::<Value>(target, "echo", &args).await.unwrap() };
    assert_eq!(tokio::join!(calling, answering).0, args);
}

/// The queue names that have passed through a proxy and that are `prefix` and 32 hex digits.
pub(crate) fn random_queues(proxy: &Proxy, prefix: &str) -> Vec<String> {
    let transcript = proxy.transcript(Direction::Out);
    let tails = transcript.split(prefix).skip(1).filter_map(|rest| rest.get(..32));
    let tails = tails.filter(|tail| tail.bytes().all(|byte| byte.is_ascii_hexdigit()));
    let mut names: Vec<_> = tails.map(|tail| format!("{prefix}{tail}")).collect();
    names.sort();
    names.dedup();
    names
}

/// A plain AMQP client, to look at the broker and to meddle.
pub(crate) struct Amqp(lapin::Connection);

impl Amqp {
    pub(crate) async fn connect(cloud: &Cloud) -> Self {
        let url = cloud.transport_url().replace("rabbit:", "amqp:") + "%2f";
        Self(lapin::Connection::connect(&url, Default::default()).await.unwrap())
    }

    /// How many messages wait in a queue, if it exists.
    pub(crate) async fn depth(&self, queue: &str) -> Option<u32> {
        self.look_at(queue).await.map(|queue| queue.message_count())
    }

    /// Waits until a queue has this many consumers.
    pub(crate) async fn wait_consumers(&self, queue: &str, count: u32) {
        let consumers = async || self.look_at(queue).await.map(|queue| queue.consumer_count());
        let counted = async { while consumers().await != Some(count) {} };
        soon(&format!("{count} consumers"), counted).await;
    }

    async fn look_at(&self, queue: &str) -> Option<lapin::Queue> {
        let options = QueueDeclareOptions { passive: true, ..Default::default() };
        let channel = self.0.create_channel().await.unwrap();
        channel.queue_declare(queue.into(), options, Default::default()).await.ok()
    }

    pub(crate) async fn declare_durable(&self, queue: &str) {
        let options = QueueDeclareOptions { durable: true, ..Default::default() };
        let channel = self.0.create_channel().await.unwrap();
        channel.queue_declare(queue.into(), options, Default::default()).await.unwrap();
    }

    pub(crate) async fn delete(&self, queue: &str) {
        let channel = self.0.create_channel().await.unwrap();
        channel.queue_delete(queue.into(), Default::default()).await.unwrap();
    }

    pub(crate) async fn delete_exchange(&self, exchange: &str) {
        let channel = self.0.create_channel().await.unwrap();
        channel.exchange_delete(exchange.into(), Default::default()).await.unwrap();
    }

    pub(crate) async fn unbind(&self, queue: &str, exchange: &str, key: &str) {
        let channel = self.0.create_channel().await.unwrap();
        let unbound =
            channel.queue_unbind(queue.into(), exchange.into(), key.into(), Default::default());
        unbound.await.unwrap();
    }

    /// Publishes bodies straight to a queue, in order.
    pub(crate) async fn publish(&self, queue: &str, bodies: impl IntoIterator<Item = String>) {
        let channel = self.0.create_channel().await.unwrap();
        channel.confirm_select(Default::default()).await.unwrap();
        for body in bodies {
            let (options, properties) = Default::default();
            let sent = channel.basic_publish(
                "".into(),
                queue.into(),
                options,
                body.as_bytes(),
                properties,
            );
            sent.await.unwrap();
        }
        channel.wait_for_confirms().await.unwrap();
    }
}

/// Waits until the reason that a transport gives for having no broker contains `text`.
pub(crate) async fn failure_naming(transport: &Transport, text: &str) -> String {
    let (target, mut last) = (Target::new(unique()).timeout(BRIEF), String::new());
    let asking = async {
        while !last.contains(text) {
            last = transport.cast(&target, "echo", &json!({})).await.unwrap_err().to_string();
        }
    };
    let found = tokio::time::timeout(PATIENCE, asking).await;
    assert!(found.is_ok(), "expected {text:?} in: {last}");
    last
}
