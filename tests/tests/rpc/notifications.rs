//! oslo.messaging's notifications, on a real broker and with a plain Python notifier and listener.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant, SystemTime};

use agent_rpc::notifications::{Format, Listener, Notification, Notifier, Priority, Topic};
use agent_rpc::{Error, Event, RequestContext, Subscription, Transport};
use neutron_lab::Cloud;
use serde_json::{Value, json};

use crate::peer::Peer;
use crate::support::*;

/// A test's topic, on an exchange of the same name.
struct Scene {
    name: String,
    amqp: Amqp,
}

impl Scene {
    async fn new(cloud: &Cloud) -> Self {
        Self { name: unique(), amqp: Amqp::connect(cloud).await }
    }

    fn topic(&self) -> [Topic; 1] {
        [Topic::new(&self.name).exchange(&self.name)]
    }

    /// The queue of a priority, or the pool with this suffix.
    fn queue(&self, suffix: &str) -> String {
        format!("{}.{suffix}", self.name)
    }

    async fn listen(
        &self,
        transport: &Transport,
        pool: Option<&str>,
    ) -> Subscription<Notification> {
        let listener = Listener::new(self.topic());
        let listener = match pool {
            Some(pool) => listener.pool(self.queue(pool)),
            None => listener.priorities([Priority::Info]),
        };
        established(listener.subscribe(transport).unwrap()).await
    }

    async fn send(&self, transport: &Transport, number: u64) {
        let (notifier, context) =
            (Notifier::new(transport, "test", self.topic()), RequestContext::default());
        notifier.notify(&context, Priority::Info, "count", &number).await.unwrap();
    }

    async fn remove(self) {
        let priorities = Priority::ALL.map(|priority| priority.to_string());
        for suffix in priorities.iter().map(String::as_str).chain(["a", "b"]) {
            self.amqp.delete(&self.queue(suffix)).await;
        }
        self.amqp.delete_exchange(&self.name).await;
    }
}

/// Acknowledges the next notification, and returns its number.
async fn take(subscription: &mut Subscription<Notification>) -> u64 {
    let notification = message(subscription).await;
    let number = notification.payload().unwrap();
    notification.ack().await.unwrap();
    number
}

async fn gap(subscription: &mut Subscription<Notification>) -> Error {
    let event = next(subscription).await;
    let Event::Interrupted(cause) = event else { panic!("{event:?}") };
    assert!(matches!(next(subscription).await, Event::Established));
    cause
}

/// Each side declares queues that the other has declared, and the broker would refuse another shape.
fn agrees_with_oslo(options: &str) {
    in_cloud(async |cloud| {
        let url = format!("{}?{options}", cloud.transport_url());
        let (mut peer, transport, scene) =
            (Peer::start(&url), connect(&url), Scene::new(cloud).await);
        let (name, payload) = (&scene.name, json!({"name": "café \"1\"", "sizes": [1, null]}));
        let priorities = Priority::ALL.map(|priority| priority.to_string());

        let mut plain =
            established(Listener::new(scene.topic()).subscribe(&transport).unwrap()).await;
        let mut pooled = scene.listen(&transport, Some("a")).await;
        for driver in ["messaging", "messagingv2"] {
            let before = SystemTime::now() - Duration::from_secs(1);
            peer.run(json!({"do": "notify", "exchange": name, "topic": name, "driver": driver,
                "priorities": priorities, "payload": payload,
                "context": {"user_id": "bob", "request_id": "req-1"}}))
                .await;
            for subscription in [&mut plain, &mut pooled] {
                let mut seen = BTreeSet::new();
                for _ in Priority::ALL {
                    let got = message(subscription).await;
                    assert_eq!(got.event_type(), format!("thing.{}", got.priority()));
                    assert_eq!((got.publisher_id(), got.message_id().len()), ("python.peer", 36));
                    assert_eq!(got.payload::<Value>().unwrap(), payload);
                    assert!((before..SystemTime::now()).contains(&got.timestamp().unwrap()));
                    let context = got.context().unwrap();
                    assert_eq!(
                        [context.user_id(), context.request_id()],
                        ["bob", "req-1"].map(Some)
                    );
                    seen.insert(got.priority().to_string());
                    got.ack().await.unwrap();
                }
                assert_eq!(seen, BTreeSet::from(priorities.clone()), "{driver}");
            }
        }
        drop((plain, pooled));
        for suffix in priorities.iter().map(String::as_str).chain(["a"]) {
            scene.amqp.wait_consumers(&scene.queue(suffix), 0).await;
        }

        for pool in [None, Some(scene.queue("a"))] {
            let target = json!({"exchange": name, "topic": name});
            peer.run(json!({"do": "listen", "target": target, "pool": pool})).await;
        }
        let context = RequestContext::user("alice", "demo").with("auth_token", "hunter2");
        for format in [Format::V1, Format::V2] {
            let notifier = Notifier::new(&transport, "rust.test", scene.topic()).format(format);
            for priority in Priority::ALL {
                notifier.notify(&context, priority, "thing.sent", &payload).await.unwrap();
                let copies = [
                    peer.run(json!({"do": "heard"})).await,
                    peer.run(json!({"do": "heard"})).await,
                ];
                let [heard, copy] = &copies;
                assert_eq!(heard, copy, "each pool gets a copy");
                assert_eq!(heard["priority"], priority.to_string());
                assert_eq!(heard["publisher_id"], "rust.test");
                assert_eq!(
                    (&heard["event_type"], &heard["payload"]),
                    (&json!("thing.sent"), &payload)
                );
                assert_eq!(
                    heard["timestamp"].as_str().unwrap().len(),
                    "2001-02-03 04:05:06.123456".len()
                );
                assert_eq!(heard["context"]["user"], "alice");
                assert_eq!(heard["context"]["auth_token"], Value::Null);
            }
        }
        drop(peer);
        scene.remove().await;
    });
}

#[test]
fn every_priority_and_format_agrees_with_oslo_on_classic_queues() {
    agrees_with_oslo("");
}

#[test]
fn every_priority_and_format_agrees_with_oslo_on_quorum_queues() {
    agrees_with_oslo("rabbit_quorum_queue=1");
}

#[test]
fn a_pool_shares_its_notifications_and_each_pool_gets_them_all() {
    in_cloud(async |cloud| {
        let url = format!("{}?rabbit_qos_prefetch_count=1", cloud.transport_url());
        let (transport, scene) = (connect(&url), Scene::new(cloud).await);
        let mut one = scene.listen(&transport, Some("a")).await;
        let mut two = scene.listen(&transport, Some("a")).await;
        let mut other = scene.listen(&transport, Some("b")).await;
        for number in 0..3 {
            scene.send(&transport, number).await;
            assert_eq!(take(&mut other).await, number);
        }
        let held = [message(&mut one).await, message(&mut two).await];
        let numbers = held.iter().map(|notification| notification.payload::<u64>().unwrap());
        assert_eq!(BTreeSet::from_iter(numbers), [0, 1].into());
        assert_eq!(
            scene.amqp.depth(&scene.queue("a")).await,
            Some(1),
            "the prefetch holds the third"
        );

        let mut late = scene.listen(&transport, None).await;
        assert_eq!(take(&mut late).await, 0, "the notifier's queue kept it");
        scene.remove().await;
    });
}

#[test]
fn a_listener_gets_only_its_priorities_from_each_of_its_topics() {
    in_cloud(async |cloud| {
        let transport = connect(&cloud.transport_url());
        let (first, second) = (Scene::new(cloud).await, Scene::new(cloud).await);
        let topics = [first.topic(), second.topic()].concat();
        let listener = Listener::new(topics.clone()).priorities([Priority::Error]);
        let mut errors =
            established(listener.pool(first.queue("a")).subscribe(&transport).unwrap()).await;
        let (notifier, context) =
            (Notifier::new(&transport, "test", topics), RequestContext::admin());
        for priority in [Priority::Info, Priority::Error] {
            notifier.notify(&context, priority, "event", &()).await.unwrap();
        }
        let copies = [message(&mut errors).await, message(&mut errors).await];
        assert_eq!(copies.each_ref().map(Notification::priority), [Priority::Error; 2]);
        assert_eq!(copies[0].message_id(), copies[1].message_id());

        for unusable in [
            Listener::new(Vec::<Topic>::new()),
            Listener::new(first.topic()).priorities([]),
            Listener::new(first.topic()).pool(""),
            Listener::new(["x".repeat(255)]),
        ] {
            assert!(matches!(unusable.subscribe(&transport), Err(Error::Invalid { .. })));
        }
        let nowhere = Notifier::new(&transport, "test", Vec::<Topic>::new());
        let outcome = nowhere.notify(&context, Priority::Info, "event", &()).await;
        assert!(matches!(outcome, Err(Error::Invalid { .. })));
        first.remove().await;
        second.remove().await;
    });
}

#[test]
fn only_what_was_not_acknowledged_comes_again() {
    in_cloud(async |cloud| {
        let (proxy, scene) = (cloud.broker_proxy(), Scene::new(cloud).await);
        let (sender, transport) =
            (connect(&cloud.transport_url()), connect(&proxy.transport_url()));
        let mut events = scene.listen(&transport, None).await;
        for number in 0..2 {
            scene.send(&sender, number).await;
        }
        let first = message(&mut events).await;
        assert_eq!((first.is_redelivered(), take(&mut events).await), (false, 1));
        let requeued = Instant::now();
        first.requeue();
        let again = message(&mut events).await;
        assert!(requeued.elapsed() >= Duration::from_secs(1));
        assert_eq!((again.is_redelivered(), again.payload()), (true, Ok(0)));

        // A lost connection: the old delivery's tag must not settle a new delivery.
        proxy.cut();
        scene.send(&sender, 2).await;
        proxy.restore();
        gap(&mut events).await;
        let mut held = BTreeMap::new();
        for _ in 0..2 {
            let notification = message(&mut events).await;
            held.insert(notification.payload::<u64>().unwrap(), notification);
        }
        assert!(matches!(again.ack().await, Err(Error::Broker(_))));
        held.remove(&0).unwrap().ack().await.unwrap();

        // A dropped subscription gives back what its subscriber still holds.
        drop(events);
        let mut events = scene.listen(&transport, None).await;
        assert_eq!(take(&mut events).await, 2);
        assert!(matches!(held.remove(&2).unwrap().ack().await, Err(Error::Broker(_))));

        // An acknowledgement just before a clean stop counts.
        transport.close().await;
        scene.amqp.wait_consumers(&scene.queue("info"), 0).await;
        scene.send(&sender, 3).await;
        assert_eq!(take(&mut scene.listen(&sender, None).await).await, 3);
        scene.remove().await;
    });
}

#[test]
fn an_unreadable_notification_is_a_gap_and_is_not_delivered_again() {
    in_cloud(async |cloud| {
        let mut settings =
            settings(&format!("{}?rabbit_qos_prefetch_count=1", cloud.transport_url()));
        settings.max_request_size = 1000;
        let (transport, scene) = (Transport::connect(settings).unwrap(), Scene::new(cloud).await);
        let mut events = scene.listen(&transport, None).await;
        let bodies = [r#"{"event_type": ["hunter2"]}"#.into(), " ".repeat(1001)];
        scene.amqp.publish(&scene.queue("info"), bodies).await;
        scene.send(&transport, 1).await;
        let cause = gap(&mut events).await;
        assert!(
            matches!(cause, Error::Invalid { .. }) && !format!("{cause:?}").contains("hunter2")
        );
        assert_eq!(gap(&mut events).await, Error::TooLarge { size: 1001, limit: 1000 });
        assert_eq!(take(&mut events).await, 1);
        scene.remove().await;
    });
}

#[test]
fn a_deleted_queue_or_exchange_is_declared_again_by_either_side() {
    in_cloud(async |cloud| {
        let mut eager = settings(&cloud.transport_url());
        eager.binding_check_interval = BRIEF;
        let (transport, scene) = (Transport::connect(eager).unwrap(), Scene::new(cloud).await);
        let mut events = scene.listen(&transport, Some("a")).await;
        scene.send(&transport, 0).await;
        assert_eq!(take(&mut events).await, 0);

        scene.amqp.delete(&scene.queue("a")).await;
        assert!(gap(&mut events).await.to_string().contains(&scene.queue("a")));
        scene.amqp.delete_exchange(&scene.name).await;
        assert!(gap(&mut events).await.to_string().contains("no longer feeds"));
        scene.send(&transport, 1).await;
        assert_eq!(take(&mut events).await, 1);

        scene.amqp.delete(&scene.queue("info")).await;
        soon("the notifier's queue", async {
            while scene.amqp.depth(&scene.queue("info")).await.is_none() {
                scene.send(&transport, 2).await;
            }
        })
        .await;
        transport.close().await;
        scene.remove().await;
    });
}
