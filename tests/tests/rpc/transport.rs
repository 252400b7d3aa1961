//! Calls, casts and subscriptions on a real broker, and what happens when it is lost.

use agent_rpc::{
    ConnectionState, Error, Event, RemoteError, Request, Source, Subscription, Target, Transport,
};
use neutron_lab::Direction;
use serde_json::{Value, json};

use crate::support::*;

fn number(request: &Request) -> u64 {
    request.args::<Value>().unwrap()["n"].as_u64().unwrap()
}

/// Expects a gap, and returns its cause.
async fn gap(subscription: &mut Subscription<Request>) -> Error {
    let Event::Interrupted(cause) = next(subscription).await else { panic!("no interruption") };
    assert!(matches!(next(subscription).await, Event::Established));
    cause
}

#[test]
fn calls_are_answered_in_any_order_and_errors_keep_their_class() {
    in_cloud(async |cloud| {
        let transport = connect(&cloud.transport_url());
        let (mut server, target) = server(&transport).await;
        let call = async |n: u64| transport.call::<u64>(&target, "echo", &json!({"n": n})).await;
        let answering = async {
            let [first, second] = [message(&mut server).await, message(&mut server).await];
            assert_eq!((number(&first), number(&second)), (1, 2));
            second.reply(&20).await.unwrap();
            first.fail(&RemoteError::new("PortNotFound", "no such port")).await.unwrap();
        };
        let (first, second, ()) = tokio::join!(biased; call(1), call(2), answering);
        assert_eq!(first, Err(RemoteError::new("PortNotFound", "no such port").into()));
        assert_eq!(second, Ok(20));

        for (target, method, class) in [
            (target.clone(), "other", "NoSuchMethod"),
            (target.clone().version(1, 3), "echo", "UnsupportedVersion"),
            (target.clone().version(2, 0), "echo", "UnsupportedVersion"),
            (target.clone().namespace("other"), "echo", "UnsupportedVersion"),
        ] {
            let error = transport.call::<()>(&target, method, &json!({})).await.unwrap_err();
            assert!(error.is_remote(class), "{error}");
        }
    });
}

#[test]
fn a_fanout_reaches_every_listener_and_a_cast_only_its_own() {
    in_cloud(async |cloud| {
        let (transport, topic) = (connect(&cloud.transport_url()), unique());
        let listen = |host| established(serve(&transport, Source::fanout_and_host(&topic, host)));
        let (mut one, mut two) = (listen("host1").await, listen("host2").await);
        let mut shared = established(serve(&transport, [Source::Shared(topic.clone())])).await;
        let any = Target::new(&topic);
        transport.cast(&any, "echo", &json!({"n": 1})).await.unwrap();
        transport.cast(&any.clone().host("host2"), "echo", &json!({"n": 2})).await.unwrap();
        assert_eq!(number(&message(&mut shared).await), 1);
        assert_eq!(number(&message(&mut two).await), 2);
        transport.fanout(&any, "echo", &json!({"n": 3})).await.unwrap();
        assert_eq!(number(&message(&mut one).await), 3);
        assert_eq!(number(&message(&mut two).await), 3);
        transport.close().await;
        Amqp::connect(cloud).await.delete(&topic).await;
    });
}

#[test]
fn a_fanout_works_again_after_its_exchange_has_gone() {
    in_cloud(async |cloud| {
        let (sender, topic) = (connect(&cloud.transport_url()), unique());
        for n in 0..2 {
            let receiver = connect(&cloud.transport_url());
            let mut listener = established(serve(&receiver, [Source::Fanout(topic.clone())])).await;
            sender.fanout(&Target::new(&topic), "echo", &json!({"n": n})).await.unwrap();
            assert_eq!(number(&message(&mut listener).await), n);
            receiver.close().await;
            sender.fanout(&Target::new(&topic), "echo", &json!({"n": 9})).await.unwrap();
        }
    });
}

#[test]
fn deadlines_hold_and_double_after_a_timeout() {
    in_cloud(async |cloud| {
        let mut settings = settings(&cloud.transport_url());
        (settings.rpc_response_timeout, settings.rpc_response_max_timeout) = (BRIEF, 3 * BRIEF);
        let transport = Transport::connect(settings).unwrap();
        let (_silent, target) = server(&transport).await;
        for after in [BRIEF, 2 * BRIEF, 3 * BRIEF] {
            let outcome = transport.call::<()>(&target, "echo", &json!({})).await;
            assert_eq!(outcome, Err(Error::Timeout { method: "echo".into(), after }));
        }
        let nobody = unique();
        let outcome = connect(&cloud.transport_url())
            .call::<()>(&Target::new(&nobody), "m", &json!({}))
            .await;
        assert_eq!(outcome, Err(Error::NoServer(nobody)));
    });
}

#[test]
fn a_lost_connection_fails_calls_at_once_and_is_a_gap() {
    in_cloud(async |cloud| {
        let proxy = cloud.broker_proxy();
        let transport = connect(&proxy.transport_url());
        let (mut server, target) = server(&transport).await;
        let cutting = async {
            message(&mut server).await;
            proxy.cut();
        };
        let args = json!({});
        let (outcome, ()) = tokio::join!(transport.call::<()>(&target, "echo", &args), cutting);
        assert!(matches!(outcome, Err(Error::Broker(_))), "{outcome:?}");
        reach(&transport, ConnectionState::Connecting).await;
        let outcome = transport.cast(&target.clone().timeout(BRIEF), "echo", &args).await;
        let address = proxy.address().to_string();
        assert!(
            matches!(&outcome, Err(Error::Unavailable(why)) if why.contains(&address)),
            "{outcome:?}"
        );

        proxy.restore();
        gap(&mut server).await;

        round_trip(&transport, &mut server, &target).await;
    });
}

#[test]
fn a_silent_broker_is_left_for_the_next_in_the_url() {
    in_cloud(async |cloud| {
        let proxies = [cloud.broker_proxy(), cloud.broker_proxy()];
        let [a, b] = proxies.each_ref().map(|proxy| format!("guest:guest@{}", proxy.address()));
        let transport = connect(&format!("rabbit://{a},{b}/?heartbeat_timeout_threshold=6"));
        let topic = unique();
        let mut listener = established(serve(&transport, [Source::Fanout(topic.clone())])).await;
        let used = proxies.iter().position(|proxy| proxy.connections() > 0).unwrap();
        proxies[used].stall();
        let cause = gap(&mut listener).await;
        assert!(cause.to_string().contains("heartbeat"), "{cause}");
        assert_eq!(proxies[1 - used].connections(), 1);
        for n in 0..2 {
            transport.fanout(&Target::new(&topic), "echo", &json!({"n": n})).await.unwrap();
            assert_eq!(number(&message(&mut listener).await), n);
        }
    });
}

#[test]
fn a_refused_login_is_explained_without_the_password() {
    in_cloud(async |cloud| {
        let transport = connect(&cloud.transport_url().replace(":guest@", ":hunter2@"));
        let why = failure_naming(&transport, "ACCESS_REFUSED").await;
        assert!(!format!("{why} {transport:?}").contains("hunter2"), "{why}");
        let outcome = transport.connected().await;
        assert!(matches!(&outcome, Err(Error::Unavailable(why)) if why.contains("ACCESS_REFUSED")));
        assert_eq!(connect(&cloud.transport_url()).connected().await, Ok(()));
    });
}

#[test]
fn a_deleted_queue_and_an_unreadable_message_are_gaps() {
    in_cloud(async |cloud| {
        let mut settings = settings(&cloud.transport_url());
        settings.max_request_size = 1000;
        let (transport, amqp) = (Transport::connect(settings).unwrap(), Amqp::connect(cloud).await);
        let topic = unique();
        let mut server =
            established(serve(&transport, Source::fanout_and_host(&topic, "host0"))).await;
        let queue = format!("{topic}.host0");
        amqp.delete(&queue).await;
        assert!(gap(&mut server).await.to_string().contains(&queue));

        let cast = |n: u64| {
            json!({"method": "echo", "args": {"n": n}, "_unique_id": n.to_string()}).to_string()
        };
        amqp.publish(&queue, [cast(1), cast(1), "{".into(), cast(2), " ".repeat(1001), cast(3)])
            .await;
        assert_eq!(number(&message(&mut server).await), 1);
        assert!(matches!(gap(&mut server).await, Error::Invalid { .. }), "the repeat is dropped");
        assert_eq!(number(&message(&mut server).await), 2);
        assert_eq!(gap(&mut server).await, Error::TooLarge { size: 1001, limit: 1000 });
        assert_eq!(number(&message(&mut server).await), 3);
    });
}

#[test]
fn sharing_a_hosts_queue_is_a_gap_that_ends_when_the_other_goes() {
    in_cloud(async |cloud| {
        let ([old, new], topic) = ([(); 2].map(|()| connect(&cloud.transport_url())), unique());
        let listen =
            |transport| established(serve(transport, Source::fanout_and_host(&topic, "host0")));
        let (_rival, mut server) = (listen(&old).await, listen(&new).await);
        assert!(tokio::time::timeout(3 * BRIEF, server.next()).await.is_err());

        old.close().await;
        assert!(matches!(next(&mut server).await, Event::Established));
        round_trip(&new, &mut server, &Target::new(&topic).host("host0")).await;
    });
}

#[test]
fn sharing_a_queue_managers_queue_is_such_a_gap_too() {
    in_cloud(async |cloud| {
        let topic = unique();
        let manager = format!("use_queue_manager=1&hostname={topic}&processname=p");
        let [old, new] = [(); 2].map(|()| connect(&format!("{}?{manager}", cloud.transport_url())));
        let listen = |transport| established(serve(transport, [Source::Fanout(topic.clone())]));
        let (_rival, mut listener) = (listen(&old).await, listen(&new).await);

        old.close().await;
        assert!(matches!(next(&mut listener).await, Event::Established));
        new.fanout(&Target::new(&topic), "echo", &json!({"n": 1})).await.unwrap();
        assert_eq!(number(&message(&mut listener).await), 1);
    });
}

/// A quorum queue gives that count when its leader is slow or is being elected.
#[test]
fn a_count_of_no_consumers_does_not_mean_that_the_other_has_gone() {
    in_cloud(async |cloud| {
        let (proxy, topic) = (cloud.broker_proxy(), unique());
        let (old, new) = (connect(&cloud.transport_url()), connect(&proxy.transport_url()));
        let listen =
            |transport| established(serve(transport, Source::fanout_and_host(&topic, "host0")));
        let _rival = listen(&old).await;
        let counted = |consumers: char| format!("{topic}.host0\0\0\0\0\0\0\0{consumers}");
        proxy.tamper(Direction::In, &counted('\x02'), &counted('\0'));
        let mut server = listen(&new).await;
        soon("a second count", async {
            while proxy.transcript(Direction::In).matches(&counted('\x02')).count() < 2 {
                assert!(tokio::time::timeout(BRIEF, server.next()).await.is_err());
            }
        })
        .await;

        old.close().await;
        assert!(matches!(next(&mut server).await, Event::Established));
    });
}

#[test]
fn an_oversized_reply_fails_its_call_alone() {
    in_cloud(async |cloud| {
        let mut settings = settings(&cloud.transport_url());
        settings.max_reply_size = 1000;
        let transport = Transport::connect(settings).unwrap();
        let (mut server, target) = server(&transport).await;
        let call = async |n: u64| transport.call::<String>(&target, "echo", &json!({"n": n})).await;
        let answering = async {
            for request in [message(&mut server).await, message(&mut server).await] {
                let length = number(&request) as usize;
                request.reply(&"x".repeat(length)).await.unwrap();
            }
        };
        let (large, small, ()) = tokio::join!(biased; call(1000), call(1), answering);
        assert!(matches!(large, Err(Error::TooLarge { limit: 1000, .. })), "{large:?}");
        assert_eq!(small.unwrap(), "x");
    });
}

#[test]
fn a_flood_waits_on_the_broker_and_holds_up_no_reply() {
    const FLOOD: u64 = 3000;
    in_cloud(async |cloud| {
        let (transport, amqp) = (connect(&cloud.transport_url()), Amqp::connect(cloud).await);
        let topic = unique();
        let mut slow =
            established(serve(&transport, Source::fanout_and_host(&topic, "host0"))).await;
        let queue = format!("{topic}.host0");
        amqp.publish(
            &queue,
            (0..FLOOD).map(|n| json!({"method": "echo", "args": {"n": n}}).to_string()),
        )
        .await;

        let (mut server, target) = server(&transport).await;
        round_trip(&transport, &mut server, &target).await;
        assert!(u64::from(amqp.depth(&queue).await.unwrap()) >= FLOOD - 130);
        for n in 0..FLOOD {
            assert_eq!(number(&message(&mut slow).await), n);
        }
    });
}

#[test]
fn a_clean_stop_deletes_our_random_queues_and_no_other() {
    in_cloud(async |cloud| {
        let (proxy, amqp, topic) = (cloud.broker_proxy(), Amqp::connect(cloud).await, unique());
        let transport = connect(&proxy.transport_url());
        let sources = Source::fanout_and_host(&topic, "host0").into_iter();
        let mut server =
            established(serve(&transport, sources.chain([Source::Shared(topic.clone())]))).await;
        proxy.cut();
        proxy.restore();
        gap(&mut server).await;
        let ours =
            [random_queues(&proxy, "reply_"), random_queues(&proxy, &format!("{topic}_fanout_"))]
                .concat();
        let remaining = async || {
            let mut count = 0;
            for queue in &ours {
                count += amqp.depth(queue).await.iter().count();
            }
            count
        };
        assert_eq!(
            (ours.len(), remaining().await),
            (4, 3),
            "the first fanout queue is gone already"
        );

        transport.close().await;
        assert_eq!(remaining().await, 0);
        assert!(
            amqp.depth(&topic).await.is_some()
                && amqp.depth(&format!("{topic}.host0")).await.is_some()
        );
        assert!(server.next().await.is_none());
        assert_eq!(
            transport.cast(&Target::new(&topic), "echo", &json!({})).await,
            Err(Error::Closed)
        );
        amqp.delete(&topic).await;
    });
}

#[test]
fn a_dropped_subscription_deletes_its_fanout_queue() {
    in_cloud(async |cloud| {
        let (proxy, amqp, topic) = (cloud.broker_proxy(), Amqp::connect(cloud).await, unique());
        let transport = connect(&proxy.transport_url());
        let listener = established(serve(&transport, [Source::Fanout(topic.clone())])).await;
        let queue = random_queues(&proxy, &format!("{topic}_fanout_")).remove(0);
        assert!(amqp.depth(&queue).await.is_some());
        drop(listener);
        soon("the queue to go", async { while amqp.depth(&queue).await.is_some() {} }).await;
    });
}

/// Such a consumer would take a share of the next subscription's messages.
#[test]
fn a_subscription_dropped_before_the_broker_accepts_it_leaves_no_consumer() {
    const CONSUME: &str = "\0\x3c\0\x14";
    in_cloud(async |cloud| {
        let (proxy, amqp, topic) = (cloud.broker_proxy(), Amqp::connect(cloud).await, unique());
        let transport = connect(&proxy.transport_url());
        reach(&transport, ConnectionState::Connected).await;
        let listen =
            || serve(&transport, [Source::Host { topic: topic.clone(), host: "host0".into() }]);
        // Several times, since the broker's answer may win the race.
        for _ in 0..8 {
            proxy.forget();
            let _dropped = listen();
            soon("the request", async {
                while !proxy.transcript(Direction::Out).contains(CONSUME) {
                    tokio::task::yield_now().await;
                }
            })
            .await;
        }
        let _kept = established(listen()).await;
        amqp.wait_consumers(&format!("{topic}.host0"), 1).await;
    });
}

#[test]
fn a_deleted_binding_or_exchange_is_mended() {
    in_cloud(async |cloud| {
        let proxy = cloud.broker_proxy();
        let mut eager = settings(&proxy.transport_url());
        eager.binding_check_interval = BRIEF;
        let (transport, amqp) = (Transport::connect(eager).unwrap(), Amqp::connect(cloud).await);
        let (topic, args) = (unique(), json!({}));
        let mut server =
            established(serve(&transport, Source::fanout_and_host(&topic, "host0"))).await;
        let (everyone, exchange) = (Target::new(&topic), format!("{topic}_fanout"));

        let queue = format!("{topic}.host0");
        amqp.unbind(&queue, "neutron", &queue).await;
        assert!(gap(&mut server).await.to_string().contains("no longer feeds"));
        round_trip(&transport, &mut server, &everyone.clone().host("host0")).await;

        amqp.delete_exchange(&exchange).await;
        assert!(gap(&mut server).await.to_string().contains(&exchange));

        // Another's queue keeps the exchange, so nothing shows that this binding has gone.
        let other = connect(&cloud.transport_url());
        let _other = established(serve(&other, [Source::Fanout(topic.clone())])).await;
        for queue in random_queues(&proxy, &format!("{exchange}_")) {
            amqp.unbind(&queue, &exchange, &topic).await;
        }
        let sending = async {
            loop {
                other.fanout(&everyone, "echo", &args).await.unwrap();
                tokio::time::sleep(BRIEF).await;
            }
        };
        tokio::select! {
            _ = message(&mut server) => {}
            () = sending => {}
        }
    });
}
