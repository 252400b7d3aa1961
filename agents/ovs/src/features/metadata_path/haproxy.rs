//! haproxy's configuration, and its runtime interface.
//!
//! The configuration names no guest. Those are in a map that is replaced while haproxy runs, so a
//! port that comes or goes disturbs no other's requests.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::flows::SERVICE_V6;
use super::options::Settings;
use super::table::{self, HEADERS, NOBODY, Table};
use super::tap::{self, Tap};

/// The headers that Nova takes a caller's identity from. A web server in front of it may read any
/// punctuation in a name as a dash.
const CLAIMS: &str = "^x[^a-z0-9](instance|tenant|forwarded|metadata[^a-z0-9]provider)";

// What one instance may use, from all of its addresses. A tenant chooses its ports' instance ids, so
// the project is part of the key.
const CONNECTIONS: u32 = 32;
const REQUESTS_IN_TEN_SECONDS: u32 = 1000;

/// A command must fit haproxy's buffer of 16 KiB, and a line has at most 700 bytes.
const LINES_PER_COMMAND: usize = 20;
const LONGEST_ANSWER: u64 = 1024;
const DEADLINE: Duration = Duration::from_secs(10);

pub(super) fn config(settings: &Settings, tap: Tap) -> String {
    let (socket, map) = (settings.socket(), settings.map_file());
    let (socket, map, device, index) = (socket.display(), map.display(), tap::NAME, tap.index);
    let port = settings.options.host_proxy_listen_port;
    let ipv6 = tap.has_ipv6.then(|| format!("[{SERVICE_V6}]"));
    let addresses = [settings.proxy_address().to_string()].into_iter().chain(ipv6);
    let binds = addresses.map(|it| format!("  bind {it}:{port} interface {device} tcp-ut 30s\n"));
    let headers = HEADERS.iter().zip(1..).map(|(name, field)| {
        format!("  http-request set-header {name} %[var(txn.guest),field({field},\\',\\')]\n")
    });
    let (binds, headers, nova): (String, String, _) =
        (binds.collect(), headers.collect(), server(settings));
    // Without `noreuseport`, a forgotten haproxy with an old map could share the port.
    format!(
        "\
# The sockets are bound to the device with index {index}.
global
  daemon
  nbthread 1
  maxconn 1024
  noreuseport
  log /dev/log local0 info
  log-tag haproxy-host-metadata-proxy
  stats socket {socket} mode 600 level admin

listen metadata
  mode http
{binds}  log global
  option httplog
  option dontlognull
  option http-server-close
  retries 3
  timeout connect 30s
  timeout client 32s
  timeout server 32s
  timeout http-request 30s
  timeout http-keep-alive 30s
  stick-table type string len 128 size 64k expire 60s store conn_cur,http_req_rate(10s)
  tcp-request connection track-sc0 src,map_ip({map},{NOBODY}),field(1,\\',\\',2)
  tcp-request connection reject if {{ sc0_conn_cur gt {CONNECTIONS} }}
  http-request deny deny_status 429 if {{ sc0_http_req_rate gt {REQUESTS_IN_TEN_SECONDS} }}
  http-request set-var(txn.guest) src,map_ip({map},{NOBODY})
  http-request deny if {{ var(txn.guest) -m str {NOBODY} }}
  # In a tunnel, a guest could write headers of its own.
  http-request deny if METH_CONNECT
  http-request del-header Upgrade
  http-request del-header {CLAIMS} -m reg
{headers}  server nova {nova}
"
    )
}

fn server(settings: &Settings) -> String {
    let options = &settings.options;
    let (host, port) = (&options.nova_metadata_host, options.nova_metadata_port);
    let address = host.parse::<IpAddr>().ok();
    let mut server = match address {
        Some(IpAddr::V6(_)) => format!("[{host}]:{port}"),
        _ => format!("{host}:{port}"),
    };
    if !settings.uses_tls() {
        return server;
    }
    server += &match (&options.auth_ca_cert, options.nova_metadata_insecure) {
        (_, true) => " ssl verify none".into(),
        (Some(file), _) => {
            format!(" ssl verify required verifyhost {host} ca-file {}", file.display())
        }
        (None, _) => format!(" ssl verify required verifyhost {host} ca-file @system-ca"),
    };
    if address.is_none() {
        server += &format!(" sni str({host})");
    }
    if options.nova_client_cert.is_some() {
        server += &format!(" crt {}", settings.certificate_file().display());
    }
    server
}

/// Replaces the running haproxy's map, in one step.
pub(super) async fn load(settings: &Settings, table: &Table) -> io::Result<()> {
    let map = settings.map_file().display().to_string();
    let answer = ask(settings, &format!("prepare map {map}")).await?;
    let version = answer.strip_prefix("New version created: ").and_then(|it| it.parse().ok());
    let version: u32 = version.ok_or_else(|| refusal(&answer))?;
    let lines = table::lines(table);
    let additions = lines.chunks(LINES_PER_COMMAND);
    let additions = additions.map(|it| format!("add map @{version} {map} <<\n{}", it.concat()));
    for command in Vec::from_iter(additions.chain([format!("commit map @{version} {map}")])) {
        match ask(settings, &command).await?.as_str() {
            "" | "Done." => {}
            answer => return Err(refusal(answer)),
        }
    }
    Ok(())
}

async fn ask(settings: &Settings, command: &str) -> io::Result<String> {
    let exchange = async {
        let mut socket = UnixStream::connect(settings.socket()).await?;
        socket.write_all(format!("{command}\n").as_bytes()).await?;
        let mut answer = String::new();
        socket.take(LONGEST_ANSWER).read_to_string(&mut answer).await?;
        // Every answer ends in an empty line, so silence is not consent.
        answer.strip_suffix('\n').map(|it| it.trim().into()).ok_or_else(|| refusal("nothing"))
    };
    tokio::time::timeout(DEADLINE, exchange).await?
}

fn refusal(answer: &str) -> io::Error {
    io::Error::other(format!("haproxy answered {:?}", answer.lines().next().unwrap_or_default()))
}
