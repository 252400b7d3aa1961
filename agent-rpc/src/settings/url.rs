//! `transport_url`: the brokers, the virtual host, and options that override the file's.

use std::fmt;
use std::str::FromStr;

use percent_encoding::percent_decode_str;

use super::SettingsError;

/// oslo.messaging uses this port even with TLS.
const DEFAULT_PORT: u16 = 5672;

/// A parsed `rabbit://user:password@host:port,user:password@host:port/vhost?option=value`.
///
/// Neither `Display` nor `Debug` shows credentials or options.
#[derive(Clone, PartialEq, Eq, derive_more::Debug)]
#[debug("{self}")]
pub struct TransportUrl {
    pub(crate) brokers: Vec<Broker>,
    pub(crate) vhost: String,
    pub(crate) options: Vec<(String, String)>,
}

/// One host of the URL. Each has its own credentials.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Broker {
    pub(crate) host: String,
    pub(crate) port: u16,
    pub(crate) user: String,
    pub(crate) password: String,
}

/// `guest` on `localhost`, as in oslo.messaging.
impl Default for TransportUrl {
    fn default() -> Self {
        let broker = Broker {
            host: "localhost".into(),
            port: DEFAULT_PORT,
            user: "guest".into(),
            password: "guest".into(),
        };
        Self { brokers: vec![broker], vhost: "/".into(), options: Vec::new() }
    }
}

impl FromStr for TransportUrl {
    type Err = SettingsError;

    fn from_str(text: &str) -> Result<Self, SettingsError> {
        let rest = ["rabbit://", "kombu://"]
            .iter()
            .find_map(|scheme| text.trim().strip_prefix(scheme))
            .ok_or_else(|| invalid("must start with rabbit://"))?;
        let rest = rest.split('#').next().unwrap_or_default();
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (hosts, vhost) = rest.split_once('/').unwrap_or((rest, ""));
        // With such a password, its start would be taken for a host and reach the log.
        if text.contains('@') && !hosts.is_empty() && !hosts.contains('@') {
            return Err(invalid("a '/', '?' or '#' in a password must be percent-encoded"));
        }

        let mut url = Self::default();
        let brokers = hosts.split(',').filter(|host| !host.is_empty()).map(parse_broker);
        let brokers = brokers.collect::<Result<Vec<_>, _>>()?;
        if !brokers.is_empty() {
            url.brokers = brokers;
        }
        if !vhost.is_empty() {
            url.vhost = decode(vhost)?;
        }
        if url.vhost.len() > usize::from(u8::MAX) {
            return Err(invalid("the virtual host is longer than 255 bytes"));
        }
        for (name, value) in query.split('&').filter_map(|pair| pair.split_once('=')) {
            // An empty value leaves the file's in force.
            if !value.is_empty() {
                url.options.push((decode(name)?, decode(&value.replace('+', " "))?));
            }
        }
        Ok(url)
    }
}

fn parse_broker(text: &str) -> Result<Broker, SettingsError> {
    let (login, address) = text.rsplit_once('@').unwrap_or(("", text));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (host, port) = match address.strip_prefix('[') {
        Some(rest) => {
            let (host, port) = rest.split_once(']').ok_or_else(|| invalid("a '[' has no ']'"))?;
            (host, port.strip_prefix(':').unwrap_or(port))
        }
        None => address.split_once(':').unwrap_or((address, "")),
    };
    let port = match port {
        "" => DEFAULT_PORT,
        port => port.parse().map_err(|_| invalid("a port is not a number up to 65535"))?,
    };
    if host.is_empty() {
        return Err(invalid("a host name is missing"));
    }
    let or_guest = |text: &str| if text.is_empty() { Ok("guest".into()) } else { decode(text) };
    Ok(Broker { host: host.into(), port, user: or_guest(user)?, password: or_guest(password)? })
}

fn decode(text: &str) -> Result<String, SettingsError> {
    let decoded = percent_decode_str(text).decode_utf8();
    Ok(decoded.map_err(|_| invalid("percent-encoded text is not UTF-8"))?.into_owned())
}

/// The reason is fixed text, since any part of a malformed URL may be a password.
fn invalid(reason: &'static str) -> SettingsError {
    SettingsError::new("transport_url", reason)
}

impl fmt::Display for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port, .. } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

impl fmt::Display for TransportUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let brokers: Vec<String> = self.brokers.iter().map(Broker::to_string).collect();
        write!(f, "rabbit://{}/{}", brokers.join(","), self.vhost)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> TransportUrl {
        text.parse().unwrap()
    }

    #[test]
    fn each_host_has_its_own_credentials() {
        let url = parse("rabbit://a:p%2Fw@d@one:5671,b:x:y@[fd00::1]:1,three/v");
        let brokers: Vec<_> =
            url.brokers.iter().map(|b| format!("{} {} {b}", b.user, b.password)).collect();
        assert_eq!(brokers, ["a p/w@d one:5671", "b x:y [fd00::1]:1", "guest guest three:5672"]);
    }

    #[test]
    fn the_virtual_host_is_all_that_follows_the_first_slash() {
        for (path, vhost) in
            [("", "/"), ("/", "/"), ("//", "/"), ("/n", "n"), ("//n", "/n"), ("/%2Fn?ssl=1", "/n")]
        {
            assert_eq!(parse(&format!("rabbit://u:p@h{path}")).vhost, vhost, "{path}");
        }
        assert_eq!(parse("rabbit://"), TransportUrl::default());
    }

    #[test]
    fn no_password_is_shown() {
        let url = parse("rabbit://u:hunter2@h/v?x=hunter2");
        assert_eq!(format!("{url} {url:?}"), "rabbit://h:5672/v rabbit://h:5672/v");
        for text in [
            "amqp://u:hunter2@h",
            "rabbit://u:hunter2/x@h",
            "rabbit://u:hunter2#x@h",
            "rabbit://u:hunter2,x@h",
            "rabbit://u:hunter2@",
            "rabbit://u:hunter2@[::1",
            "rabbit://u:hunter2%ff@h",
        ] {
            let error = text.parse::<TransportUrl>().unwrap_err();
            assert!(error.to_string().starts_with("transport_url: "), "{error}");
            assert!(!format!("{error} {error:?}").contains("hunter2"), "{error}");
        }
    }
}
