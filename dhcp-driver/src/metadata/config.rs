//! haproxy's configuration, and whether somebody else's says the same.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use super::spec::{Account, Identity, Proxy};
use crate::host::{METADATA_V4, METADATA_V6};
use crate::process::MOST_CONNECTIONS;
use crate::{Error, IpVersion, MetadataSettings, RateLimit, Settings};

/// Drops every header that the metadata agent would take for one of the proxy's. Its HTTP
/// library makes no difference between `-` and `_`.
const SCRUB: &str = "http-request del-header ^x[-_](neutron[-_]|forwarded[-_]for) -m reg";

/// haproxy keeps ten bytes of a socket's address for a suffix, even where it only connects.
const LONGEST_SOCKET_PATH: usize = 97;
/// haproxy counts milliseconds in 31 bits.
const MOST_SECONDS: u32 = i32::MAX as u32 / 1000;

/// Refuses what haproxy would reject or misread, which it would do for every network.
pub(super) fn check(settings: &Settings, account: &Account) -> Result<(), Error> {
    let MetadataSettings { socket, timeouts, rate_limit, .. } = &settings.metadata;
    let refuse = |name, reason| Err(Error::Setting { name, reason });
    let is_word = |text: &str| !text.contains(|c: char| c.is_whitespace() || "\"'#\\$".contains(c));

    for (name, path) in
        [("metadata_proxy_socket", socket), ("external_pids", &settings.external_pids)]
    {
        if !path.is_absolute() || !path.to_str().is_some_and(is_word) {
            let reason = format!("{path:?} is not an absolute path that haproxy reads as is");
            return refuse(name, reason);
        }
    }
    if socket.as_os_str().len() > LONGEST_SOCKET_PATH {
        let reason = format!("haproxy takes no path over {LONGEST_SOCKET_PATH} bytes");
        return refuse("metadata_proxy_socket", reason);
    }
    for (name, text) in
        [("metadata_proxy_user", &account.user), ("metadata_proxy_group", &account.group)]
    {
        if !is_word(text) {
            return refuse(name, format!("{text:?} is not a name that haproxy reads as is"));
        }
    }

    // It takes a timeout of 0 for none, and divides by a window's length.
    let mut durations = vec![
        ("timeout_connect", timeouts.connect),
        ("timeout_client", timeouts.client),
        ("timeout_server", timeouts.server),
        ("timeout_http_request", timeouts.http_request),
        ("timeout_http_keep_alive", timeouts.http_keep_alive),
    ];
    if let Some(limit) = rate_limit {
        durations.push(("base_window_duration", limit.base_window));
        durations.push(("burst_window_duration", limit.burst_window));
    }
    match durations.into_iter().find(|(_, seconds)| !(1..=MOST_SECONDS).contains(seconds)) {
        Some((name, _)) => refuse(name, format!("it must be 1 to {MOST_SECONDS} seconds")),
        None => Ok(()),
    }
}

pub(super) fn render(
    proxy: &Proxy,
    settings: &MetadataSettings,
    account: &Account,
    pid_file: &Path,
) -> String {
    let id = proxy.identity;
    let timeouts = settings.timeouts;
    let (claimed, denied) = match id {
        Identity::Network(_) => ("Network", "Router"),
        Identity::Router(_) => ("Router", "Network"),
    };
    let mut text = String::new();
    let mut section = |title: &str, directives: &[String]| {
        text = directives.iter().fold(format!("{text}{title}\n"), |all, it| all + "  " + it + "\n");
    };

    section(
        "global",
        &[
            "daemon".into(),
            format!("pidfile {}", pid_file.display()),
            format!("user {}", account.user),
            format!("group {}", account.group),
            "nbthread 2".into(),
            format!("maxconn {MOST_CONNECTIONS}"),
            format!("log-tag haproxy-metadata-proxy-{id}"),
            format!("log /dev/log local0 {}", if settings.debug { "debug" } else { "info" }),
        ],
    );

    let mut guests = vec!["mode http".into(), format!("bind {METADATA_V4}:80")];
    guests.extend(
        proxy.ipv6_devices.iter().map(|it| format!("bind [{METADATA_V6}]:80 interface {it}")),
    );
    guests.extend([
        format!("timeout client {}s", timeouts.client),
        format!("timeout http-request {}s", timeouts.http_request),
        format!("timeout http-keep-alive {}s", timeouts.http_keep_alive),
    ]);
    guests.extend(["log global", "option httplog", "option dontlognull"].map(String::from));
    if let Some(limit) = settings.rate_limit {
        let RateLimit { base_window, base_limit, burst_window, burst_limit, .. } = limit;
        let key = if limit.ip_version == IpVersion::V4 { "ip" } else { "ipv6" };
        let expire = base_window.max(burst_window);
        let windows = [("base", base_window, base_limit), ("burst", burst_window, burst_limit)];
        for (counter, (table, seconds, _)) in windows.iter().enumerate() {
            let store = format!("store http_req_rate({seconds}s)");
            let definition = format!("stick-table type {key} size 10k expire {expire}s {store}");
            section(&format!("backend {table}"), &[definition]);
            guests.push(format!("http-request track-sc{counter} src table {table}"));
        }
        guests.extend(windows.map(|(table, _, most)| {
            format!(
                "http-request deny deny_status 429 if {{ src_http_req_rate({table}) gt {most} }}"
            )
        }));
    }
    // The metadata agent reads 4096 bytes, once, so a guest can pad its request to have these
    // headers cut where it likes. The id goes last: part of an address may be another guest's,
    // but it then comes with no id, and part of an id names nothing.
    guests.extend([
        SCRUB.into(),
        "http-request set-header X-Forwarded-For %[src]".into(),
        format!("http-request del-header X-Neutron-{denied}-ID"),
        format!("http-request set-header X-Neutron-{claimed}-ID {id}"),
        "default_backend agent".into(),
    ]);
    section("frontend guests", &guests);

    section(
        "backend agent",
        &[
            "mode http".into(),
            format!("server agent {}", settings.socket.display()),
            "option http-server-close".into(),
            "retries 3".into(),
            format!("timeout connect {}s", timeouts.connect),
            format!("timeout server {}s", timeouts.server),
        ],
    );
    text
}

/// Whether a configuration drops the identity headers that a guest sends.
pub(super) fn screens_guests(text: &str) -> bool {
    text.lines().any(|line| line.trim() == SCRUB)
}

/// Whether a configuration ties a socket to this device.
pub(super) fn binds_to(text: &str, device: &str) -> bool {
    text.split_whitespace().any(|word| word == device)
}

/// Whether two configurations, each of one proxy, make haproxy do the same.
pub(crate) fn same_meaning(one: &str, other: &str) -> bool {
    one == other || Meaning::of(one) == Meaning::of(other)
}

/// A configuration without its layout, its comments and the names that it made up.
#[derive(Default, PartialEq)]
struct Meaning {
    directives: BTreeSet<String>,
    /// The request rules, whose order matters.
    rules: Vec<String>,
}

impl Meaning {
    fn of(text: &str) -> Self {
        let mut section = "";
        let mut tables = HashMap::new();
        let mut lines = Vec::new();
        for line in text.lines() {
            let words = line.split_whitespace().take_while(|word| !word.starts_with('#'));
            let words = Vec::from_iter(words);
            match words[..] {
                [] | ["global" | "defaults"] | ["default_backend", _] => {}
                ["listen" | "frontend" | "backend", name] => section = name,
                ["stick-table", ..] => drop(tables.insert(section, words.join(" "))),
                ["server", _, ref rest @ ..] => lines.push([&["server"], rest].concat()),
                _ => lines.push(words),
            }
        }

        let mut meaning = Self::default();
        for words in lines {
            if words[0] == "http-request" {
                // A table is known by what it counts.
                let parts = words.iter().flat_map(|word| word.split(['(', ')']));
                let parts = parts.map(|part| tables.get(part).map_or(part, String::as_str));
                meaning.rules.push(Vec::from_iter(parts).join(" "));
            } else {
                meaning.directives.insert(words.join(" "));
            }
        }
        meaning
    }
}

#[cfg(test)]
mod tests {
    use neutron_types::NetworkId;

    use super::*;

    fn config(change: impl FnOnce(&mut MetadataSettings, &mut Proxy)) -> String {
        let mut settings = Settings::new("host", "/state").metadata;
        settings.rate_limit = Some(RateLimit { burst_window: 2, ..RateLimit::new(IpVersion::V4) });
        let identity = Identity::Network(NetworkId::from_u128(1));
        let mut proxy = Proxy { identity, ipv6_devices: Vec::new() };
        change(&mut settings, &mut proxy);
        let account = Account { user: "u".into(), group: "g".into() };
        render(&proxy, &settings, &account, Path::new("/pid"))
    }

    #[test]
    fn what_haproxy_would_not_take_is_refused_by_name() {
        let refused = |change: fn(&mut MetadataSettings, &mut Account)| {
            let (mut settings, mut account) = (Settings::new("host", "/state"), Account::default());
            settings.metadata.rate_limit = Some(RateLimit::new(IpVersion::V4));
            change(&mut settings.metadata, &mut account);
            match check(&settings, &account) {
                Err(Error::Setting { name, .. }) => name,
                other => other.map(|()| "").unwrap(),
            }
        };
        assert_eq!(refused(|it, _| it.socket = "/".repeat(97).into()), "");
        assert_eq!(refused(|it, _| it.socket = "/".repeat(98).into()), "metadata_proxy_socket");
        assert_eq!(refused(|it, _| it.socket = "/a#b".into()), "metadata_proxy_socket");
        assert_eq!(refused(|_, it| it.group = "domain users".into()), "metadata_proxy_group");
        assert_eq!(refused(|it, _| it.timeouts.server = 2_147_483), "");
        assert_eq!(refused(|it, _| it.timeouts.server = 2_147_484), "timeout_server");
        assert_eq!(refused(|it, _| it.timeouts.client = 0), "timeout_client");
        assert_eq!(
            refused(|it, _| it.rate_limit.as_mut().unwrap().burst_window = 0),
            "burst_window_duration"
        );
    }

    #[test]
    fn layout_and_made_up_names_mean_nothing() {
        let ours = config(|_, _| ());
        let theirs = (ours.replace("frontend guests", "# one section\n\nlisten other"))
            .replace("default_backend agent\nbackend agent", "")
            .replace("server agent", "server \t other")
            .replace("burst", "short")
            .replace("  retries 3\n", "")
            .replace("backend base", "defaults\n retries 3 # as ever\nbackend base");
        assert!(same_meaning(&ours, &theirs), "{theirs}");
    }

    #[test]
    fn every_difference_in_behaviour_counts() {
        let ours = config(|_, _| ());
        for other in [
            config(|settings, _| settings.socket = "/other".into()),
            config(|settings, _| settings.timeouts.server = 1),
            config(|settings, _| settings.rate_limit = None),
            config(|settings, _| settings.rate_limit.as_mut().unwrap().burst_window = 3),
            config(|settings, _| settings.rate_limit.as_mut().unwrap().base_limit = 3),
            config(|_, proxy| proxy.identity = Identity::Network(NetworkId::from_u128(2))),
            config(|_, proxy| proxy.ipv6_devices.push("tap0".into())),
            ours.replace("http-request del-header X-Neutron-Router-ID", ""),
            ours.clone() + "http-request set-header X-Neutron-Router-ID 1",
            ours.replace(SCRUB, ""),
            ours.replace("http-request set-header X-Forwarded-For %[src]", "option forwardfor"),
            String::new(),
        ] {
            assert!(!same_meaning(&ours, &other), "{other}");
        }
    }
}
