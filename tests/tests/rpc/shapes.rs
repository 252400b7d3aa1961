//! Queues of every shape, shared with the real oslo.messaging.

use agent_rpc::{Error, Event, Source, Target, Transport};
use neutron_lab::{Cloud, Direction, quote, venv};
use serde_json::{Value, json};

use crate::support::*;

/// Serves two topics as host `peer`, makes the call of openstack-helm's probe, calls `echo`,
/// sends a fanout, and ends once it has been called itself.
const PEER: &str = r#"
import os, sys, threading, time
import oslo_messaging as m
from oslo_config import cfg
from oslo_concurrency import lockutils
url, exchange, ours, theirs = sys.argv[1:]
cfg.CONF([])
lockutils.set_defaults("/run/lock")
m.set_transport_defaults(exchange)
transport, done = m.get_rpc_transport(cfg.CONF, url), threading.Event()
class Endpoint:
    def echo(self, context, text): return text
    def finish(self, context): done.set()
for topic in (ours, theirs):
    m.get_rpc_server(transport, m.Target(topic=topic, server="peer"), [Endpoint()], executor="threading").start()
client = m.get_rpc_client(transport, m.Target(topic=ours, server="host0"))
try: client.call({}, "pod_health_probe_method_ignore_errors")
except m.RemoteError as error: probe = error.value
answer = client.call({}, "echo", text="from oslo")
client.prepare(fanout=True, server=None).cast({}, "echo", probe=probe, answer=answer)
os._exit(0 if done.wait(60) else 1)
"#;

const QUORUM: &str = "rabbit_quorum_queue=1&rabbit_transient_quorum_queue=1";

fn connect_with(cloud: &Cloud, exchange: &str, options: &str) -> Transport {
    let mut settings = settings(&format!("{}?{options}", cloud.transport_url()));
    settings.control_exchange = exchange.into();
    Transport::connect(settings).unwrap()
}

/// Each side declares one topic's queues before the other does, and the broker would refuse
/// the second if the shapes differed.
fn agrees_with_oslo(options: &str) {
    in_cloud(async |cloud| {
        let [exchange, ours, theirs] = [(); 3].map(|()| unique());
        let with_name = |name| format!("{options}&hostname={exchange}&processname={name}");
        let transport = connect_with(cloud, &exchange, &with_name("rust"));
        let as_peer = |topic: &str| {
            let sources = Source::fanout_and_host(topic, "peer").into_iter();
            established(serve(&transport, sources.chain([Source::Shared(topic.into())])))
        };
        drop(as_peer(&ours).await);
        let mut server =
            established(serve(&transport, Source::fanout_and_host(&ours, "host0"))).await;

        let url = quote(&format!("{}?{}", cloud.transport_url(), with_name("python")));
        let script = format!(
            "{}/bin/python -c {} {url} {exchange} {ours} {theirs}",
            venv().display(),
            quote(PEER)
        );
        let controller = cloud.clone();
        let peer = tokio::task::spawn_blocking(move || controller.controller().sh(&script));
        let call = message(&mut server).await;
        assert_eq!(call.args::<Value>().unwrap(), json!({"text": "from oslo"}));
        call.reply(&"from us").await.unwrap();
        let heard: Value = message(&mut server).await.args().unwrap();
        assert_eq!(heard["answer"], "from us");
        assert!(heard["probe"].as_str().unwrap().contains("Endpoint does not support RPC method"));

        let target = Target::new(&theirs).host("peer");
        let echoed = transport.call::<String>(&target, "echo", &json!({"text": "hello"})).await;
        assert_eq!(echoed.unwrap(), "hello");
        let _bound = established(serve(&transport, [Source::Fanout(theirs.clone())])).await;
        transport.fanout(&Target::new(&theirs), "finish", &json!({})).await.unwrap();
        peer.await.unwrap();
        drop(as_peer(&theirs).await);

        transport.close().await;
        let amqp = Amqp::connect(cloud).await;
        let streamed = amqp.depth(&format!("{ours}_fanout")).await.is_some();
        assert_eq!(streamed, options.contains("stream"), "a stream outlives a clean stop");
        for topic in [ours, theirs] {
            for suffix in ["", ".peer", ".host0", "_fanout"] {
                amqp.delete(&format!("{topic}{suffix}")).await;
            }
        }
    });
}

#[test]
fn classic_queues_agree_with_oslo() {
    agrees_with_oslo("rabbit_ha_queues=1&enable_cancel_on_failover=1");
}

#[test]
fn durable_queues_agree_with_oslo() {
    agrees_with_oslo("amqp_durable_queues=1&rabbit_login_method=PLAIN");
}

#[test]
fn quorum_queues_agree_with_oslo() {
    let limits = "rabbit_quorum_delivery_limit=5&rabbit_quorum_max_memory_length=100\
        &rabbit_quorum_max_memory_bytes=1000000";
    agrees_with_oslo(&format!("{QUORUM}&{limits}&rabbit_transient_queues_ttl=60"));
}

#[test]
fn streams_and_the_queue_manager_agree_with_oslo() {
    let streams = "rabbit_stream_fanout=1&rabbit_qos_prefetch_count=1&use_queue_manager=1";
    agrees_with_oslo(&format!("{QUORUM}&{streams}"));
}

#[test]
fn a_new_process_is_not_sent_the_past() {
    in_cloud(async |cloud| {
        let amqp = Amqp::connect(cloud).await;
        for streams in [false, true] {
            let topic = unique();
            let options = format!(
                "{QUORUM}&rabbit_stream_fanout={streams}&use_queue_manager=1&hostname={topic}&processname=p"
            );
            let managed = format!("_fanout_{topic}:p:1");
            let queue = format!("{topic}{}", if streams { "_fanout" } else { &managed });
            for text in ["first", "second"] {
                let transport = connect_with(cloud, "neutron", &options);
                let mut listener =
                    established(serve(&transport, [Source::Fanout(topic.clone())])).await;
                transport
                    .fanout(&Target::new(&topic), "echo", &json!({"text": text}))
                    .await
                    .unwrap();
                assert_eq!(message(&mut listener).await.args::<Value>().unwrap()["text"], text);
                transport.close().await;
                assert!(amqp.depth(&queue).await.is_some(), "{queue} outlives a clean stop");
                amqp.publish(&queue, [json!({"method": "echo", "args": {}}).to_string()]).await;
            }
            amqp.delete(&queue).await;
            assert!(amqp.depth(&format!("reply_{topic}:p:1")).await.is_some());
        }
    });
}

/// The broker accepts a stream's consumer first, and only then looks for the stream's end.
#[test]
fn a_stream_is_established_only_once_the_broker_has_answered_a_later_request() {
    const CONSUME_OK: &str = "\0\x3c\0\x15";
    const QOS_OK: &str = "\0\x3c\0\x0b";
    in_cloud(async |cloud| {
        let (proxy, topic) = (cloud.broker_proxy(), unique());
        let transport =
            connect(&format!("{}?{QUORUM}&rabbit_stream_fanout=1", proxy.transport_url()));
        let _listener = established(serve(&transport, [Source::Fanout(topic.clone())])).await;
        let heard = proxy.transcript(Direction::In);
        transport.close().await;
        Amqp::connect(cloud).await.delete(&format!("{topic}_fanout")).await;
        assert!(heard.rsplit_once(CONSUME_OK).unwrap().1.contains(QOS_OK));
    });
}

/// A quorum queue that is deleted during a cancellation may confirm it twice, and the second
/// confirmation would cost the whole connection.
#[test]
fn consumers_end_without_being_cancelled() {
    const CONSUME: &str = "\0\x3c\0\x14";
    const CANCEL: &str = "\0\x3c\0\x1e";
    in_cloud(async |cloud| {
        let (proxy, amqp, topic) = (cloud.broker_proxy(), Amqp::connect(cloud).await, unique());
        let transport = connect(&format!("{}?{QUORUM}", proxy.transport_url()));
        let listener =
            established(serve(&transport, Source::fanout_and_host(&topic, "host0"))).await;
        let queue = format!("{topic}.host0");
        amqp.wait_consumers(&queue, 1).await;
        drop(listener);
        amqp.wait_consumers(&queue, 0).await;
        transport.close().await;
        amqp.delete(&queue).await;

        let sent = proxy.transcript(Direction::Out);
        assert_eq!([CONSUME, CANCEL].map(|method| sent.matches(method).count()), [3, 0]);
    });
}

#[test]
fn a_mismatch_names_the_option_and_mends_once_the_queue_is_gone() {
    let streams = format!("{QUORUM}&rabbit_stream_fanout=1");
    let limited = format!("{QUORUM}&rabbit_quorum_delivery_limit=3");
    let brief = format!("{streams}&rabbit_transient_queues_ttl=5");
    in_cloud(async |cloud| {
        let amqp = Amqp::connect(cloud).await;
        for (existing, ours, option, queue) in [
            ("amqp_durable_queues=1", "", "amqp_durable_queues", None),
            ("", "amqp_auto_delete=1", "amqp_auto_delete", None),
            ("rabbit_transient_quorum_queue=1", "", "rabbit_transient_quorum_queue", None),
            (
                "amqp_durable_queues=1",
                "rabbit_quorum_queue=1",
                "rabbit_quorum_queue",
                Some(".host0"),
            ),
            (QUORUM, &limited, "rabbit_quorum_delivery_limit", Some(".host0")),
            (&streams, &brief, "rabbit_transient_queues_ttl", Some("_fanout")),
        ] {
            let topic = unique();
            let [first, second] =
                [existing, ours].map(|options| connect_with(cloud, &topic, options));
            let listen = |transport| serve(transport, Source::fanout_and_host(&topic, "host0"));
            let _existing = established(listen(&first)).await;
            let mut refused = listen(&second);
            let event = next(&mut refused).await;
            let Event::Interrupted(Error::Mismatch { options, .. }) = event else {
                panic!("{event:?}")
            };
            assert!(options.contains(option), "{options} for {ours} against {existing}");

            first.close().await;
            if let Some(suffix) = queue {
                amqp.delete(&format!("{topic}{suffix}")).await;
                while !matches!(next(&mut refused).await, Event::Established) {}
            }
            second.close().await;
            for suffix in [".host0", "_fanout"] {
                amqp.delete(&format!("{topic}{suffix}")).await;
            }
        }
    });
}

#[test]
fn transient_queues_are_accepted_where_durable_ones_are_configured() {
    in_cloud(async |cloud| {
        let topic = unique();
        let [first, second] =
            ["", "amqp_durable_queues=1"].map(|options| connect_with(cloud, &topic, options));
        established(serve(&first, Source::fanout_and_host(&topic, "host0"))).await;
        first.close().await;
        let mut server =
            established(serve(&second, Source::fanout_and_host(&topic, "host0"))).await;
        round_trip(&second, &mut server, &Target::new(&topic).host("host0")).await;
    });
}

/// One broker has no node to lose, so the proxy gives its refusal the code that a cluster's has.
#[test]
fn a_refused_queue_costs_no_other_and_one_whose_node_is_away_is_replaced() {
    in_cloud(async |cloud| {
        let (proxy, topic) = (cloud.broker_proxy(), unique());
        Amqp::connect(cloud).await.declare_durable(&format!("{topic}.host0")).await;
        let transport = connect(&proxy.transport_url());
        let mut server = serve(&transport, Source::fanout_and_host(&topic, "host0"));
        assert!(matches!(next(&mut server).await, Event::Interrupted(Error::Mismatch { .. })));
        let fanout_queues = || random_queues(&proxy, &format!("{topic}_fanout_")).len();
        assert_eq!(fanout_queues(), 0);

        let channel_close = |code: u16| [20, 40, code].map(u16::to_be_bytes).concat();
        proxy.tamper(Direction::In, &channel_close(406), &channel_close(404));
        soon("the subscription", async {
            while !matches!(next(&mut server).await, Event::Established) {}
        })
        .await;
        round_trip(&transport, &mut server, &Target::new(&topic).host("host0")).await;
        assert_eq!(fanout_queues(), 1);
    });
}
