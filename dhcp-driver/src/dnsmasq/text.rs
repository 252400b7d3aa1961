//! Which of a tenant's texts dnsmasq reads as they were meant, and as nothing else.

use std::net::Ipv4Addr;

use crate::{ExtraOption, IpVersion};

/// dnsmasq reads its files in pieces of 1024 bytes, and takes the rest of a longer line for a
/// line of its own, which has lost the tag that confined it to one port.
pub(super) const LONGEST_LINE: usize = 1023;

/// Why a text cannot be written.
pub(super) type Refusal = &'static str;

pub(super) const TOO_LONG: Refusal = "it is longer than a line that dnsmasq can read";

pub(super) fn is_client_id(option: &ExtraOption) -> bool {
    matches!(option.name.as_str(), "client-id" | "61")
}

/// Checks a name for `host` and `addn_hosts`.
pub(super) fn check_dns_name(name: &str) -> Result<(), Refusal> {
    let is_label = |label: &str| {
        label.len() <= 63
            && label.starts_with(|c: char| c.is_ascii_alphanumeric())
            && is_word(label, "-_")
    };
    let bare = name.strip_suffix('.').unwrap_or(name);
    if bare.len() > 253 || !bare.split('.').all(is_label) {
        return Err("it is not a DNS name");
    }
    Ok(())
}

/// Checks a name for a `host` line, whose fields dnsmasq tells apart by their looks alone.
pub(super) fn check_host_field(name: &str) -> Result<(), Refusal> {
    check_dns_name(name)?;
    let count = name.strip_suffix(|c| "smhdwSMHDW".contains(c)).unwrap_or(name);
    if is_number(count) || matches!(name, "ignore" | "infinite") || name.parse::<Ipv4Addr>().is_ok()
    {
        return Err("dnsmasq would take it for an address, a lease time or a keyword");
    }
    Ok(())
}

/// The bytes that dnsmasq compares with a client's id: the text, or its hex if it has colons.
pub(super) fn client_id_bytes(text: &str) -> Result<Vec<u8>, Refusal> {
    let bytes = if text.contains(':') {
        hex_bytes(text)
    } else {
        let plain = is_word(text, "!$%&'()+-./;<=>?@[]^_{|}~") || text == "*";
        plain.then(|| text.into())
    };
    bytes
        .filter(|bytes| bytes.len() <= 128)
        .ok_or("it is neither one short word nor hex bytes between colons")
}

/// Reads `01:a:ff`.
pub(super) fn hex_bytes(text: &str) -> Option<Vec<u8>> {
    let byte = |hex: &str| {
        u8::from_str_radix(hex, 16).ok().filter(|_| hex.len() <= 2 && !hex.starts_with('+'))
    };
    text.split(':').map(byte).collect()
}

/// An option's name or number as dnsmasq wants it.
pub(super) fn spell(version: IpVersion, name: &str) -> String {
    match version {
        IpVersion::V6 => format!("option6:{name}"),
        IpVersion::V4 if is_number(name) => name.into(),
        IpVersion::V4 => format!("option:{name}"),
    }
}

/// What follows the port's own tag on the option's line.
///
/// dnsmasq wants every tag of a line to match, so further tags can only narrow it.
pub(super) fn option_fields(option: &ExtraOption) -> Result<String, Refusal> {
    let (qualifiers, name) = option.name.split_at(option.name.rfind(',').map_or(0, |at| at + 1));
    let is_qualifier = |field: &str| {
        field.split_once(':').is_some_and(|(kind, value)| {
            matches!(kind, "tag" | "encap" | "vi-encap" | "vendor") && is_word(value, "!-._:")
        })
    };
    let led_by_tag = qualifiers.is_empty() || qualifiers.starts_with("tag:");
    if !led_by_tag || !qualifiers.split_terminator(',').all(is_qualifier) || !is_word(name, "-_") {
        return Err("its name is not tags followed by an option");
    }
    let highest = if option.ip_version == IpVersion::V4 { 255 } else { 65_535 };
    if is_number(name) && !name.parse().is_ok_and(|number: u32| (1..=highest).contains(&number)) {
        return Err("its number is out of range");
    }

    // dnsmasq reads a lone `b`, `s` or `i` as the width of an absent number, and it crashes when
    // it has to send a boot file or server option that came out empty.
    let is_empty = matches!(unquote(&option.value)?.trim_matches(' '), "" | "b" | "s" | "i");
    if is_empty && !matches!(name, "router" | "3" | "classless-static-route" | "121") {
        return Err("dnsmasq would read its value as empty");
    }
    Ok(format!("{qualifiers}{},{}", spell(option.ip_version, name), option.value))
}

/// A value without its quotes, provided that dnsmasq would read all of it.
fn unquote(value: &str) -> Result<String, Refusal> {
    if value.chars().any(char::is_control) {
        return Err("its value has a control character");
    }
    let mut plain = String::new();
    let mut quoted = false;
    let mut chars = value.chars().peekable();
    while let Some(c) = chars.next() {
        match c {
            '"' if quoted && chars.peek() == Some(&'"') => return Err("its quotes touch"),
            '"' => quoted = !quoted,
            '\\' if quoted => plain.extend(chars.next()),
            '#' if !quoted && plain.ends_with(' ') => return Err("its value has a comment"),
            _ => plain.push(c),
        }
    }
    if quoted { Err("its value has an open quote") } else { Ok(plain) }
}

fn is_word(text: &str, punctuation: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fields(name: &str, value: &str) -> Result<String, Refusal> {
        option_fields(&ExtraOption::new(name, value, IpVersion::V4))
    }

    #[test]
    fn values_in_common_use_pass_unchanged() {
        for (name, value, line) in [
            ("tag:!ipxe,67", "undionly.kpxe", "tag:!ipxe,67,undionly.kpxe"),
            ("tag:a,encap:175,190", "user", "tag:a,encap:175,190,user"),
            ("bootfile-name", "http://h/a#b", "option:bootfile-name,http://h/a#b"),
            ("252", r#""\n""#, r#"252,"\n""#),
            ("224", r#""a #b", "c\"""#, r#"224,"a #b", "c\"""#),
            ("router", "", "option:router,"),
        ] {
            assert_eq!(fields(name, value).as_deref(), Ok(line));
        }
    }

    #[test]
    fn options_that_dnsmasq_would_misread_are_refused() {
        for value in ["a\nb", "a\rb", "a\0", "\"a", "\"a\\\"", "a #b", " #", "", " ", "\"\"", "s"] {
            assert!(fields("67", value).is_err(), "{value:?}");
        }
        for name in ["", "3\n", "0", "256", "tag:a,", "tag:,3", "3,tag:a", "tag:a,67,3", "a b"] {
            assert!(fields(name, "x").is_err(), "{name:?}");
        }
    }

    #[test]
    fn a_name_cannot_pass_for_another_field() {
        for name in ["10.0.0.5", "ignore", "infinite", "300", "2h", "a,b", "a b", "-a", "a..b", ""]
        {
            assert!(check_host_field(name).is_err(), "{name:?}");
        }
        for name in ["web", "h", "web.example.org.", "300.example.org", "my_host"] {
            assert_eq!(check_host_field(name), Ok(()), "{name:?}");
        }
    }

    #[test]
    fn a_client_id_is_text_or_hex() {
        assert_eq!(client_id_bytes("ab"), client_id_bytes("61:62"));
        for id in ["", "a,b", "a b", "*a", "a:", "1:+1", "1:100", "set:x", "\"a\""] {
            assert!(client_id_bytes(id).is_err(), "{id:?}");
        }
    }
}
