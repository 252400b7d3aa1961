use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;

use serde_json::json;
use tokio::task::spawn_blocking;

use super::call::*;
use super::listener::*;
use super::*;

/// A daemon that answers each query with its own text, and is ready unless told otherwise.
async fn start(directory: &tempfile::TempDir, is_ready: bool) -> Endpoints {
    let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let settings = crate::config::tests::load(&[""]).unwrap().in_force();
    let socket = directory.path().join("agent.sock");
    let endpoints = Endpoints { socket, http: Some(address), settings };
    let mut metrics = Metrics::new("test");
    metrics.counter("repairs", "Repairs", "kind", &["flow"]).add("flow", 2);
    let mut admin = Admin::<String>::start(&endpoints, metrics);
    tokio::spawn(async move {
        loop {
            match admin.next().await {
                Call::Status(responder) => {
                    let outcome =
                        if is_ready { Ok("up".into()) } else { Err("a secret cause".into()) };
                    responder.send(Status::default().check("switch", outcome));
                }
                Call::Query(text, responder) => responder.send(Ok(Reply::new(&text, json!(text)))),
            }
        }
    });
    while tokio::net::TcpStream::connect(address).await.is_err() || !endpoints.socket.exists() {
        tokio::task::yield_now().await;
    }
    endpoints
}

async fn http(endpoints: &Endpoints, request: &str) -> String {
    let (address, request) = (endpoints.http.unwrap(), request.to_owned());
    let exchange = move || {
        let (mut stream, mut reply) =
            (std::net::TcpStream::connect(address).unwrap(), String::new());
        stream.write_all(request.as_bytes()).unwrap();
        stream.read_to_string(&mut reply).unwrap();
        reply
    };
    spawn_blocking(exchange).await.unwrap()
}

async fn exchange(
    endpoints: &Endpoints,
    request: Request<serde_json::Value>,
) -> Result<Reply, String> {
    let client = client::Client::at(endpoints.socket.clone());
    client.ask(&request, CLIENT_DEADLINE).await.map_err(|failure| failure.to_string())
}

#[tokio::test]
async fn the_probes_agree_with_status_and_keep_causes_to_themselves() {
    for (is_ready, code) in [(true, "200"), (false, "503")] {
        let directory = tempfile::tempdir().unwrap();
        let endpoints = start(&directory, is_ready).await;
        assert_eq!(exchange(&endpoints, Request::Status).await.unwrap().is_success, is_ready);
        let ready = http(&endpoints, "GET /readyz HTTP/1.1\r\n\r\n").await;
        assert!(
            ready.starts_with(&format!("HTTP/1.1 {code}")) && !ready.contains("secret"),
            "{ready}"
        );
        assert!(
            http(&endpoints, "GET /healthz HTTP/1.1\r\n\r\n").await.starts_with("HTTP/1.1 200")
        );
        let metrics = http(&endpoints, "GET /metrics HTTP/1.1\r\n\r\n").await.replace("{}", "");
        for sample in [
            "test_repairs_total{kind=\"flow\"} 2".into(),
            format!("test_ready {}", u8::from(is_ready)),
            format!("test_check_failing{{check=\"switch\"}} {}", u8::from(!is_ready)),
        ] {
            assert!(metrics.contains(&sample), "{metrics}");
        }
    }
}

#[tokio::test]
async fn idle_and_malformed_clients_lock_nobody_out() {
    let directory = tempfile::tempdir().unwrap();
    let endpoints = start(&directory, true).await;
    assert_eq!(std::fs::metadata(&endpoints.socket).unwrap().permissions().mode() & 0o777, 0o600);
    let mut idle = Vec::new();
    for _ in 0..2 * MAX_CLIENTS {
        let unix = tokio::net::UnixStream::connect(&endpoints.socket).await.unwrap();
        idle.push((unix, tokio::net::TcpStream::connect(endpoints.http.unwrap()).await.unwrap()));
    }
    assert!(http(&endpoints, "\0\r\n").await.starts_with("HTTP/1.1 400"));
    assert!(
        exchange(&endpoints, Request::Query(json!(7)))
            .await
            .unwrap_err()
            .contains("does not understand")
    );
    assert!(http(&endpoints, "GET /readyz HTTP/1.1\r\n\r\n").await.starts_with("HTTP/1.1 200"));
    assert_eq!(exchange(&endpoints, Request::Query(json!("hello"))).await.unwrap().text, "hello");
}

#[tokio::test]
async fn an_overlong_request_is_told_the_limit() {
    let directory = tempfile::tempdir().unwrap();
    let endpoints = start(&directory, true).await;
    let get = |length| format!("GET /readyz?{} HTTP/1.1\r\n\r\n", "x".repeat(length));
    let query = |length| Request::Query(json!("x".repeat(length)));
    let (short, long) = (MAX_REQUEST - 100, 50 * MAX_REQUEST);
    assert!(http(&endpoints, &get(long)).await.contains("up to 8192 bytes"));
    assert!(exchange(&endpoints, query(long)).await.unwrap_err().contains("over 8192 bytes"));
    assert!(http(&endpoints, &get(short)).await.starts_with("HTTP/1.1 200"));
    assert_eq!(exchange(&endpoints, query(short)).await.unwrap().text.len(), short);
}

#[tokio::test(start_paused = true)]
async fn a_silent_loop_is_first_not_ready_and_then_stuck_until_it_takes_a_call() {
    let (sender, calls) = mpsc::channel::<Call<()>>(MAX_CLIENTS);
    let channel = Arc::new(LoopChannel { calls: sender, silent_since: Mutex::new(None) });
    let mut admin = Admin { calls, channel: Arc::clone(&channel), _listeners: JoinSet::new() };
    assert_eq!(channel.status().await.failed_checks(), ["loop"]);
    assert!(channel.silence() < STUCK_AFTER);
    tokio::time::advance(STUCK_AFTER).await;
    channel.status().await;
    assert!(channel.silence() >= STUCK_AFTER);

    // Nobody waits for this answer any more, but the next delay must not count from the last.
    admin.next().await;
    assert!(channel.silence().is_zero());
    tokio::spawn(async move {
        while let Call::Status(responder) = admin.next().await {
            responder.send(Status::default());
        }
    });
    assert!(channel.status().await.failed_checks().is_empty());
}

#[test]
fn a_prefix_must_name_one_id() {
    let find = |prefix| by_prefix("port", prefix, ["ab1", "ab2", "cd3", "cd3"]);
    assert_eq!(find("C"), Ok("cd3"));
    assert!(find("ab").unwrap_err().contains("ab1 or ab2") && find("e").is_err());
}

#[test]
fn a_dry_runs_warnings_are_neither_problems_nor_changes() {
    let warned = Findings { warnings: vec!["verbose is ignored".into()], ..Findings::default() };
    let Reply { text, json, is_success, .. } = warned.into_reply();
    assert!(text.starts_with("Warnings:\n  verbose is ignored\nProblems: nothing\n"), "{text}");
    assert!(is_success && json["warnings"][0] == "verbose is ignored", "{json}");
    assert!(Findings::default().into_reply().text.starts_with("Problems: nothing\n"));
}

#[test]
fn a_dry_run_that_could_not_look_does_not_say_that_nothing_would_change() {
    let stopped = Findings { problems: vec!["no switch".into()], ..Findings::default() };
    assert_eq!(stopped.into_reply().text, "Problems:\n  no switch\nIt is NOT safe to start.\n");
    assert!(Findings::default().into_reply().text.contains("Would change: nothing\n"));
}
