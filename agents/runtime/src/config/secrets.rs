//! Keeping secrets out of what is shown. Where text can be read in two ways, more is hidden.

use percent_encoding::percent_decode_str;

/// What is shown in place of a secret.
pub(crate) const MASK: &str = "****";

const SECRET_WORDS: [&str; 6] = ["password", "passwd", "secret", "token", "credential", "psk"];

/// A shorter secret could be a common word, and a gap wherever that word belongs would give it away.
const MIN_SCRUBBED: usize = 8;

/// Whether the name of an option or a key says that its value is a secret.
pub(crate) fn names_a_secret(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    SECRET_WORDS.iter().any(|word| name.contains(word))
}

/// A value that is no secret itself. An indented line may be another option, and so may be one.
pub(super) fn mask_value(value: &str) -> String {
    let mut lines = value.lines();
    let first = lines.next().map(mask_url);
    let rest = lines.map(|line| match line.contains('=') || names_a_secret(line) {
        true => MASK.into(),
        false => mask_url(line),
    });
    first.into_iter().chain(rest).collect::<Vec<_>>().join("\n")
}

/// A secret URL with only its users and hosts left, or nothing if a password could pass for a host.
pub(super) fn mask_secret_url(url: &str) -> String {
    let masked = mask_url(url);
    let is_scheme = |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || c == '+');
    let parts = masked.split_once("://").filter(|(scheme, _)| is_scheme(scheme));
    let hosts = parts.and_then(|(_, rest)| rest.split(['/', '?']).next());
    let is_sound = hosts.is_some_and(|hosts| {
        hosts.split(',').all(|host| is_host(host.rsplit('@').next().unwrap_or(host)))
    });
    if is_sound && !masked.contains(char::is_whitespace) { masked } else { MASK.into() }
}

/// One line of text, without the passwords and the query of any URL in it.
pub(crate) fn mask_url(line: &str) -> String {
    let Some((scheme, rest)) = line.split_once("://") else { return line.into() };
    let (logins, place) = match rest.rsplit_once('@') {
        // The `@` may be in the query, and then what follows it is no host.
        Some((logins, _)) if logins.contains(['?', '#']) => return format!("{scheme}://{MASK}"),
        Some((logins, place)) => (mask_logins(logins).unwrap_or(MASK.into()) + "@", place),
        None => (String::new(), rest),
    };
    match place.split_once(['?', '#']) {
        Some((place, _)) => format!("{scheme}://{logins}{place}?{MASK}"),
        None => format!("{scheme}://{logins}{place}"),
    }
}

/// Masks `user:password@host,user:password`, which is all that precedes a URL's last `@`.
fn mask_logins(text: &str) -> Option<String> {
    let login = |text: &str| {
        let (user, password) = text.split_once(':')?;
        let is_plain = !user.contains(['@', '/']) && !password.contains(['@', '/']);
        is_plain.then(|| format!("{user}:{MASK}"))
    };
    let mut brokers: Vec<_> = text.split(',').collect();
    let last = login(brokers.pop()?)?;
    let others = brokers.into_iter().map(|broker| {
        let (credentials, host) = broker.split_once('@').filter(|(_, host)| is_host(host))?;
        Some(format!("{}@{host},", login(credentials)?))
    });
    Some(others.collect::<Option<String>>()? + &last)
}

fn is_host(text: &str) -> bool {
    let (name, port) = match text.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        Some((_, port)) => ("", port.trim_start_matches(':')),
        None => text.split_once(':').unwrap_or((text, "")),
    };
    name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
        && (port.is_empty() || port.parse::<u16>().is_ok())
}

/// The secrets that a configuration holds, for text that may quote them, such as a log.
#[derive(Default)]
pub(crate) struct Secrets(Vec<String>);

impl Secrets {
    /// Takes in one option, whichever program it is for.
    pub(super) fn note(&mut self, is_secret: bool, value: &str) {
        let rest = value.split_once("://").map_or("", |(_, rest)| rest);
        let logins = rest.split(',').filter_map(|broker| broker.rsplit_once('@'));
        let passwords = logins.filter_map(|(login, _)| Some(login.split_once(':')?.1));
        for secret in passwords.chain(is_secret.then_some(value)) {
            let decoded = percent_decode_str(secret).decode_utf8_lossy().into_owned();
            self.0.extend([secret.replace("$$", "$"), secret.to_owned(), decoded]);
        }
        self.0.retain(|secret| secret.len() >= MIN_SCRUBBED);
        // One secret may be a part of another.
        self.0.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        self.0.dedup();
    }

    pub(crate) fn scrub(&self, text: String) -> String {
        self.0.iter().fold(text, |text, secret| match text.contains(secret) {
            true => text.replace(secret, MASK),
            false => text,
        })
    }
}

/// One line of a log, which other programs may have written to, cut after a key that names a secret.
pub(crate) fn mask_log_line(line: &str) -> String {
    let line = mask_url(line);
    let key = |end: usize| line[..end].trim_end().rsplit(' ').next().unwrap_or_default();
    match line.match_indices(['=', ':']).find(|&(at, _)| names_a_secret(key(at))) {
        Some((at, _)) => format!("{} {MASK}", &line[..=at]),
        None => line,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_keeps_its_users_and_hosts() {
        for (url, shown) in [
            ("rabbit://", "rabbit://"),
            ("rabbit://one:5671/v", "rabbit://one:5671/v"),
            ("rabbit://a:x@one,b:y@[fd00::1]:1/", "rabbit://a:****@one,b:****@[fd00::1]:1/"),
            ("rabbit://a:x@one/v?ssl_key=y", "rabbit://a:****@one/v?****"),
            ("rabbit://token@one", "rabbit://****@one"),
        ] {
            assert_eq!(mask_secret_url(url), shown);
        }
    }

    #[test]
    fn no_part_of_a_password_is_shown_however_it_is_written() {
        let marks = ["", "@", ":", "/", "?", "#", ",", " ", "%40", "://", "\n", "é"];
        for (one, other) in marks.iter().flat_map(|one| marks.map(|other| (one, other))) {
            let password = format!("QQ{one}QQ{other}QQ");
            for url in [
                format!("rabbit://user:{password}@host:5672/"),
                format!("rabbit://user:{password}@one,user:{password}@two/"),
                format!("rabbit://user:x@host/?password={password}"),
                format!("user:{password}@host"),
            ] {
                let shown = mask_secret_url(&url);
                assert!(!shown.contains('Q'), "{url:?} is shown as {shown:?}");
            }
        }
        assert_eq!(mask_secret_url("rabbit://user:QQ"), MASK);
    }

    #[test]
    fn a_log_line_is_cut_after_a_secrets_name() {
        assert_eq!(mask_log_line("10:01 nova.password  = QQ x"), "10:01 nova.password  = ****");
        assert_eq!(mask_log_line("got {'token': 'QQ'}"), "got {'token': ****");
        assert_eq!(mask_log_line("10:01 port a is up: vlan=1"), "10:01 port a is up: vlan=1");
    }
}
