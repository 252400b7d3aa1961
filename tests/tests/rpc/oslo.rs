//! Calls and casts with a plain oslo.messaging server and client, on an exchange that is not ours.

use agent_rpc::{Endpoint, Error, Event, RemoteError, RequestContext, Source, Target, Version};
use futures_util::StreamExt;
use serde_json::{Value, json};

use crate::peer::Peer;
use crate::support::*;

async fn remove(cloud: &neutron_lab::Cloud, topic: &str) {
    let amqp = Amqp::connect(cloud).await;
    amqp.delete(topic).await;
    amqp.delete_exchange(topic).await;
}

#[test]
fn a_python_server_gets_our_context_on_its_own_exchange() {
    in_cloud(async |cloud| {
        let (mut peer, topic) = (Peer::start(&cloud.transport_url()), unique());
        let address = json!({"exchange": topic, "topic": topic, "server": "host0"});
        peer.run(json!({"do": "serve", "target": address})).await;
        let (transport, none) = (connect(&cloud.transport_url()), json!({}));
        let unrouted = Target::new(&topic).namespace("plain").version(2, 0);
        let target = unrouted.clone().exchange(&topic);
        let outcome = transport.call::<Value>(&unrouted, "whoami", &none).await;
        assert_eq!(outcome, Err(Error::NoServer(topic.clone())));

        let context = RequestContext::user("alice", "demo")
            .with("roles", ["member"])
            .with("auth_token", "hunter2")
            .with("global_request_id", "req-global");
        let alice = transport.with_context(context.clone());
        assert!(!format!("{alice:?}").contains("hunter2"));
        let is_alice = |seen: &Value| {
            for key in [
                "user",
                "project_id",
                "roles",
                "is_admin",
                "auth_token",
                "request_id",
                "global_request_id",
            ] {
                assert_eq!(Some(&seen[key]), context.get(key), "{key}");
            }
        };
        is_alice(&alice.call(&target, "whoami", &none).await.unwrap());
        alice.cast(&target.clone().host("host0"), "note", &json!({"text": "cast"})).await.unwrap();
        let heard = peer.run(json!({"do": "heard"})).await;
        assert_eq!(heard["text"], "cast");
        is_alice(&heard["context"]);
        alice.fanout(&target, "note", &json!({"text": "fanout"})).await.unwrap();
        let heard = peer.run(json!({"do": "heard"})).await;
        assert_eq!(heard["text"], "fanout");
        is_alice(&heard["context"]);

        let whoami = async || transport.call::<Value>(&target, "whoami", &none).await.unwrap();
        let (first, second) = (whoami().await, whoami().await);
        assert_eq!((&first["is_admin"], &first["auth_token"]), (&json!(true), &Value::Null));
        assert_ne!(first["request_id"], second["request_id"]);

        let divide =
            async |b: u8| transport.call(&target, "divide", &json!({"a": 6, "b": b})).await;
        assert_eq!(divide(2).await, Ok(3));
        assert!(divide(0).await.unwrap_err().is_remote("ZeroDivisionError"));
        let newer = transport.call::<()>(&target.clone().version(2, 2), "whoami", &none).await;
        assert!(newer.unwrap_err().is_remote("UnsupportedVersion"));
        drop(peer);
        remove(cloud, &topic).await;
    });
}

#[test]
fn we_serve_a_python_client_and_see_its_context() {
    in_cloud(async |cloud| {
        let (mut peer, topic) = (Peer::start(&cloud.transport_url()), unique());
        let mut eager = settings(&cloud.transport_url());
        // A check of the binding on the wrong exchange would show as a gap.
        eager.binding_check_interval = BRIEF;
        let transport = agent_rpc::Transport::connect(eager).unwrap();
        let endpoint = Endpoint::new(Version::new(1, 0), &["greet"]).exchange(&topic);
        let subscription = transport.subscribe(Source::all(&topic, "host0"), endpoint);
        let mut requests = established(subscription).await.map(|event| match event {
            Event::Message(request) => request,
            gap => panic!("{gap:?}"),
        });
        let send = |how: &str, server: Option<&str>, fanout: bool| {
            json!({"do": "send", "how": how, "method": "greet", "args": {"name": "Bob"},
                "target": {"exchange": topic, "topic": topic, "server": server, "fanout": fanout},
                "context": {"user_id": "bob", "project_id": "demo", "roles": ["reader"],
                    "auth_token": "hunter2", "request_id": "req-1"}})
        };

        let [shared, host, fanout] = Source::all(&topic, "host0");
        for (command, source, answer) in [
            (send("call", None, false), shared, json!("hello")),
            (send("call", Some("host0"), false), host, json!("hello")),
            (send("cast", None, true), fanout, Value::Null),
        ] {
            let serving = async {
                let request = soon("a request", requests.next()).await.unwrap();
                assert_eq!(request.source(), &source);
                assert_eq!(request.args::<Value>().unwrap(), json!({"name": "Bob"}));
                let context = request.context().unwrap();
                assert_eq!(
                    [context.user_id(), context.project_id(), context.request_id()],
                    ["bob", "demo", "req-1"].map(Some)
                );
                assert_eq!(Vec::from_iter(context.roles()), ["reader"]);
                assert_eq!((context.auth_token(), context.is_admin()), (Some("hunter2"), false));
                assert!(!format!("{request:?} {context:?}").contains("hunter2"));
                request.reply(&"hello").await.unwrap();
            };
            assert_eq!(tokio::join!(peer.run(command), serving).0, answer);
        }

        let refusing = async {
            let mut error = RemoteError::new("ValueError", "no such name");
            error.module = "builtins".into();
            soon("a request", requests.next()).await.unwrap().fail(&error).await.unwrap();
        };
        let (raised, ()) = tokio::join!(peer.attempt(send("call", None, false)), refusing);
        assert_eq!(raised["error"], "ValueError", "{raised}");
        assert!(raised["message"].as_str().unwrap().contains("no such name"), "{raised}");

        transport.close().await;
        assert!(soon("the stream's end", requests.next()).await.is_none());
        remove(cloud, &topic).await;
    });
}

/// Each exchange has a publishing channel, and a connection keeps at most 64 of those.
#[test]
fn one_connection_sends_on_many_exchanges() {
    in_cloud(async |cloud| {
        let (transport, topic) = (connect(&cloud.transport_url()), unique());
        let (mut server, target) = server(&transport).await;
        let exchanges = Vec::from_iter((0..70).map(|n| format!("{topic}-{n}")));
        let casts = exchanges.iter().map(async |exchange| {
            transport.cast(&Target::new(&topic).exchange(exchange), "m", &json!({})).await.unwrap();
        });
        let casts = futures_util::future::join_all(casts);
        tokio::join!(round_trip(&transport, &mut server, &target), casts);

        let overlong = Target::new(&topic).exchange("x".repeat(256));
        let outcome = transport.cast(&overlong, "m", &json!({})).await;
        assert!(matches!(outcome, Err(Error::Invalid { .. })), "{outcome:?}");
        let amqp = Amqp::connect(cloud).await;
        for exchange in &exchanges {
            amqp.delete_exchange(exchange).await;
        }
    });
}
