//! What guests send to the `dhcp` and `dns_forwarder` extensions.

use neutron_ovs_agent::fuzzing::{answer_dhcp, read_dns_message, read_dns_segments};

/// A frame, and then a port's extra options as lines of `name=value`.
pub(crate) fn dhcp(input: &[u8]) -> bool {
    let mut parts = parts(input);
    let frame = parts.next().unwrap_or_default();
    let text = String::from_utf8_lossy(parts.next().unwrap_or_default());
    answer_dhcp(frame, &Vec::from_iter(text.lines().filter_map(|line| line.split_once('='))))
}

/// A message, or else the frames of a TCP connection.
pub(crate) fn dns(input: &[u8]) -> bool {
    read_dns_message(input) | read_dns_segments(parts(input))
}

/// Splits an input at lines of `%%`, and keeps its bytes as they are.
fn parts(input: &[u8]) -> impl Iterator<Item = &[u8]> {
    const MARK: &[u8] = b"\n%%\n";
    let mut rest = Some(input);
    std::iter::from_fn(move || {
        let bytes = rest?;
        let end = bytes.windows(MARK.len()).position(|window| window == MARK);
        rest = end.map(|end| &bytes[end + MARK.len()..]);
        Some(&bytes[..end.unwrap_or(bytes.len())])
    })
}
